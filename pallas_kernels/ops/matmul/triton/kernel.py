"""The Triton product, as the dispatcher and the tuner see it."""

import functools
import itertools
import math
from collections.abc import Sequence

import jax
from jax.experimental import pallas as pl

from pallas_kernels.backends import TRITON, triton, triton_costs
from pallas_kernels.backends.costs import Loop, block_sizes, merging_seconds, warp_size
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.kernel import Kernel, Priority, fastest_first
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.matmul import library
from pallas_kernels.ops.matmul.flat import run_flat
from pallas_kernels.ops.matmul.problem import MatmulProblem
from pallas_kernels.ops.matmul.triton import mainloop
from pallas_kernels.ops.matmul.triton.tiles import Config

_IDLE_DEPTH = 4  # the cost of starting and ending a step's product, in elements of k


class TritonMatmul(Kernel[MatmulProblem, Config]):
    name = "triton/TritonMatmul"
    backend = TRITON

    def priority(self, problem: MatmulProblem, chip: Chip) -> Priority | None:
        if triton.is_superseded(chip):
            return Priority.FALLBACK
        wins = problem.reproducible or library.is_slow(problem, chip, chip.flops)
        return Priority.NATIVE if wins else Priority.PORTABLE

    def refusal(self, problem: MatmulProblem, chip: Chip) -> str | None:
        dtypes = {problem.inputs[name].dtype for name in ("lhs", "rhs") if problem.block(name) is None}
        if len(dtypes) > 1:
            return f"it takes factors of one dtype, not {' and '.join(sorted(map(str, dtypes)))}"
        if reason := triton.unsupported_reason(problem, chip, problem.dtype, problem.precision_name):
            return reason
        if problem.out_dtype not in triton.DTYPES:
            return f"it does not write {problem.out_dtype}"
        if problem.activation is not None and problem.activation.unsupported_reason:
            return problem.activation.unsupported_reason
        if 0 in problem.sizes.values():
            return "it takes no empty arrays"
        if problem.has_zero_points:
            return "it takes no zero points"
        if problem.is_quantized and not self.configs(problem, chip):
            return f"it needs scales that cover a multiple of {triton.SMALLEST_BLOCK} elements along k"
        return triton.missing_lowering()

    def configs(self, problem: MatmulProblem, chip: Chip) -> Sequence[Config]:
        return _configs(problem.as_ranked(), chip)

    def run(self, problem: MatmulProblem, config: Config, chip: Chip, inputs: Arrays) -> Arrays:
        return run_flat(problem, inputs, functools.partial(mainloop.compute, config, chip))


KERNEL = TritonMatmul()


@functools.lru_cache(maxsize=256)
def _configs(problem: MatmulProblem, chip: Chip) -> tuple[Config, ...]:
    depths = [depth for name in ("lhs", "rhs") if (depth := problem.scale_depth(name))]
    shapes = itertools.product(
        block_sizes(problem.m, 256),
        block_sizes(problem.n, 256),
        [size for size in block_sizes(problem.k, 256) if all(depth % size == 0 for depth in depths)],
        (4, 8),
        triton_costs.stage_counts(chip),
        (1,) if problem.ragged or problem.reproducible else (1, 2, 4, 8, 16),
    )
    timed = []
    for config in itertools.starmap(Config, shapes):
        tiles = problem.batch * pl.cdiv(problem.m, config.block_m) * pl.cdiv(problem.n, config.block_n)
        steps = pl.cdiv(problem.k, config.block_k)
        if config.k_splits > 1 and (tiles * config.k_splits > 8 * chip.cores or steps < config.k_splits):
            continue
        if config.warps == 8 and config.block_m * config.block_n * len(problem.rhs_names) < 128 * 128:
            continue
        if (loop := _loop(problem, config, chip)).fits(chip):
            timed.append((_seconds(problem, config, chip, loop, tiles, steps), config))
    return fastest_first(timed)


def _loop(problem: MatmulProblem, config: Config, chip: Chip) -> Loop:
    columns, itemsize = config.block_n * len(problem.rhs_names), problem.dtype.itemsize
    multiply = mainloop.multiplier(problem, chip)
    sides = {"lhs": config.block_m, "rhs": columns}
    streamed = config.block_k * sum(
        size * problem.inputs[name].dtype.itemsize for name, size in sides.items()
    )
    # What is widened, rounded or cut into parts passes through registers, and shared memory once more.
    converted = config.block_k * sum(
        size for name, size in sides.items() if problem.block(name) is not None or itemsize > 2
    )
    is_scaled = any(problem.scale_depth(name) for name in sides)
    is_scalar = multiply.algorithm == "F32_F32_F32" and triton.runs_ptx(chip)
    rows = max(config.block_m, 64) if triton_costs.multiplies_from_shared_memory(chip) else config.block_m
    return Loop(
        warps=config.warps,
        stages=config.stages,
        shared_bytes=streamed * triton_costs.buffers(chip, config.stages) + converted * itemsize,
        register_words=config.block_m * columns * (1 + is_scaled + bool(mainloop.run_depth(problem, chip)))
        + converted * itemsize / 4
        + streamed / 4 * (config.stages == 1 or not _is_aligned(problem)),
        warp_words=_words_without_tensor_cores(config, columns, chip) if is_scalar else 0,
        flops=2 * rows * columns * (config.block_k + _IDLE_DEPTH) * multiply.passes,
        streamed_bytes=streamed,
        scalar_operations=2 * converted + config.block_m * columns * is_scaled,
    )


def _words_without_tensor_cores(config: Config, columns: int, chip: Chip) -> float:
    """A warp's registers. Beside its sums, a thread holds up to four rows of a factor over the whole step."""
    lanes = warp_size(chip)
    sums = config.block_m * columns / (config.warps * lanes)
    return lanes * (sums + min(4, math.sqrt(sums)) * config.block_k)


def _is_aligned(problem: MatmulProblem) -> bool:
    """Whether rows allow wide loads. Otherwise each element is loaded by itself, into a register."""
    factors: list[jax.ShapeDtypeStruct] = [problem.inputs[name] for name in ("lhs", "rhs")]
    return all(x.shape[-1] * x.dtype.itemsize % 4 == 0 for x in factors)


def _seconds(
    problem: MatmulProblem, config: Config, chip: Chip, loop: Loop, tiles: float, steps: float
) -> float:
    if problem.ragged == "m":  # A group's last tile is half empty on average, and may be its only one.
        tiles = max(tiles + problem.groups / 2 * pl.cdiv(problem.n, config.block_n), 1)
    elif problem.ragged == "k":
        tiles, steps = tiles * problem.groups, steps / problem.groups + 1
    steps /= config.k_splits
    seconds = loop.seconds(chip, tiles * config.k_splits, steps, steps)
    sums = problem.batch * problem.m * problem.n * len(problem.rhs_names)
    return seconds + merging_seconds(config.k_splits, sums, chip)
