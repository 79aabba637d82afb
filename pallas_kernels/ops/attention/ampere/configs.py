"""The legal configs of the kernels, ranked by a model of their time."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

from jax.experimental import pallas as pl

from pallas_kernels.backends.costs import Loop, block_sizes, merging_seconds
from pallas_kernels.backends.mosaic.ampere import mma
from pallas_kernels.backends.mosaic.ampere.tiles import WARP_ROWS
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, WARPGROUP_WARPS
from pallas_kernels.backends.mosaic.common.launch import scratch_bytes
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.kernel import fastest_first
from pallas_kernels.ops.attention import cache, work
from pallas_kernels.ops.attention.ampere import operands, quantized
from pallas_kernels.ops.attention.ampere.backward import BackwardConfig
from pallas_kernels.ops.attention.ampere.forward import ForwardConfig
from pallas_kernels.ops.attention.ampere.sweep import Sweep
from pallas_kernels.ops.attention.ampere.tangent import TangentConfig
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.attention.tangent.problem import AttentionTangent

type Shape = tuple[int, int, int, int]
"""Tile, streamed block, warpgroups and stages."""

_MOST_REGISTERS = 280
"""By the estimate. Beyond it, a kernel spills kilobytes."""
_STAGE_COST = 0.06
"""Beside the reads of a step: with more stages, the addresses of its fragments are no constants."""
_ACCUMULATOR_BYTES = 14
"""For each element of atomic dQ: it is zeroed, added to and converted."""


@functools.lru_cache(maxsize=256)
def forward_configs(problem: AttentionProblem, chip: Chip) -> tuple[ForwardConfig, ...]:
    timed = []
    for packed in work.packings(problem):
        heads = problem.batch * problem.kv_heads * pl.cdiv(problem.group, packed)
        for shape in _forward_shapes(problem, packed):
            config = ForwardConfig(*shape, packed)
            if config.block_q < packed or not (loop := _forward_loop(problem, config, chip)):
                continue
            tiles, steps, longest = work.steps(problem, config.blocking)
            for splits in work.key_splits(heads * tiles, chip, longest):
                config = ForwardConfig(*shape, packed, splits)
                time = loop.seconds(chip, heads * tiles * splits, steps / splits, longest / splits)
                timed.append(
                    (time + merging_seconds(config.parts, problem.outputs["out"].size, chip), config)
                )
    return fastest_first(timed)


@functools.lru_cache(maxsize=256)
def backward_configs(problem: AttentionProblem, chip: Chip) -> tuple[BackwardConfig, ...]:
    seconds = functools.cache(functools.partial(_seconds, problem, chip))
    sweep_counts = (1, 2) if (problem.dim + problem.value_dim) * problem.dtype.itemsize > 512 else (1,)
    timed = []
    for by_keys, sweeps in itertools.product(_shapes(problem.keys, problem.queries), sweep_counts):
        blocks = problem.batch * problem.kv_heads * pl.cdiv(problem.keys, by_keys[0])
        atomic = [(0, 0, 0, 0)] * (by_keys[1] == WARPGROUP_ROWS and not problem.reproducible)
        for by_queries, splits in itertools.product(
            [*atomic, *_shapes(problem.queries, problem.keys)],
            work.group_splits(blocks, chip, problem.group),
        ):
            config = BackwardConfig(*by_keys, *by_queries, splits, sweeps)
            if (time := sum(map(seconds, config.sweeps))) < math.inf:
                timed.append((time, config))
    return fastest_first(timed)


@functools.lru_cache(maxsize=256)
def tangent_configs(problem: AttentionTangent, chip: Chip) -> tuple[TangentConfig, ...]:
    # Beside its two sums, a row keeps their strips of ones and five numbers, each in every thread of a quad.
    timed, summed = [], 2 * (operands.width(problem, "value") + mma.STRIP) + 5 * 4
    for tile, block, warpgroups, stages in _shapes(problem.queries, problem.keys):
        config = TangentConfig(tile, block, warpgroups, stages)
        shape, scratch = (tile, block, warpgroups, stages + 1), config.scratch(problem)
        # The weights, the scores' tangents and their product are live together.
        if loop := _loop(
            problem, chip, shape, scratch, summed=summed, multiplied=problem.multiplied, matrices=3
        ):
            tiles, steps, longest = work.steps(problem, config.blocking)
            timed.append((loop.seconds(chip, problem.batch * problem.heads * tiles, steps, longest), config))
    return fastest_first(timed)


def _forward_shapes(problem: AttentionProblem, packed: int) -> list[Shape]:
    if cache.is_latent(problem):
        blocks = [(WARP_ROWS, 64), (WARP_ROWS, 128), *((WARPGROUP_ROWS, block) for block in (16, 32, 64))]
        parts = [count for count in (1, 2) if quantized.divides_values(problem, count)]
        return [(*block, count, stages) for block in blocks for count in parts for stages in (1, 2, 3)]
    few_rows = [(WARP_ROWS, block, 1, stages) for block in (64, 128) for stages in (1, 2, 3)]
    shapes = _shapes(problem.queries * packed, problem.keys)
    return [*few_rows * (problem.queries * packed <= 2 * WARP_ROWS), *shapes]


def _shapes(kept: int, streamed: int) -> Iterator[Shape]:
    tiles = [(64, 1), (128, 1), (128, 2), (256, 2)]
    for (tile, warpgroups), block in itertools.product(tiles, block_sizes(streamed, work.LARGEST_BLOCK)):
        if tile < 2 * kept or tile == WARPGROUP_ROWS:
            yield from ((tile, block, warpgroups, stages) for stages in (1, 2))


def _forward_loop(problem: AttentionProblem, config: ForwardConfig, chip: Chip) -> Loop | None:
    dim, value_dim = (operands.width(problem, name) for name in ("key", "value"))
    # Keys and values take turns, so a copy is in flight even with one stage.
    stages, parts = (config.stages, config.warpgroups) if cache.is_latent(problem) else (config.stages + 1, 1)
    shape, scratch = (config.block_q, config.block_k, config.warpgroups, stages), config.scratch(problem)
    # Each part of the values has a copy of the scores.
    return _loop(
        problem, chip, shape, scratch, summed=value_dim, multiplied=parts * dim + value_dim, matrices=parts
    )


def _seconds(problem: AttentionProblem, chip: Chip, sweep: Sweep) -> float:
    """Infinite if it does not fit."""
    blocking, widths = sweep.blocking, {name: operands.width(problem, name) for name in sweep.makes}
    tile, block = (blocking.keys, blocking.queries) if sweep.by_keys else (blocking.queries, blocking.keys)
    added = widths["query"] if sweep.adds_dq else 0
    loop = _loop(
        problem,
        chip,
        (tile, block, sweep.warpgroups, sweep.stages + 1),  # Queries and cotangents take turns, too.
        sweep.scratch(problem),
        summed=sum(widths.values()) - added,
        multiplied=sum(widths.values()) + sum(operands.width(problem, name) for name in sweep.resident),
        matrices=len(sweep.resident),
        added=added,
    )
    if not loop:
        return math.inf
    tiles, steps, longest = work.steps(problem, blocking)
    heads = sweep.heads(problem)
    repeats = problem.heads // heads
    time = loop.seconds(chip, problem.batch * heads * tiles, steps * repeats, longest * repeats)
    time += merging_seconds(
        sweep.group_splits, sum(problem.inputs[name].size for name in sweep.resident), chip
    )
    return time + _ACCUMULATOR_BYTES * problem.inputs["query"].size * sweep.adds_dq / chip.bandwidth


def _loop(
    problem: AttentionProblem,
    chip: Chip,
    shape: Shape,
    scratch: Any,
    *,
    summed: int,
    multiplied: int,
    matrices: int = 1,
    added: int = 0,
) -> Loop | None:
    """None if it does not fit.

    For each row, `summed` columns stay in registers, beside `matrices` blocks of scores. Each score takes
    part in products of `multiplied` columns, and for each streamed token `added` columns go to global memory.
    """
    tile, block, warpgroups, stages = shape
    algorithm, itemsize = operands.algorithm(problem, chip), problem.dtype.itemsize
    rows = max(tile, WARPGROUP_ROWS)
    dense = sum(x.dtype.itemsize for x in problem.auxiliary_operands.values() if 1 not in x.shape[2:4])
    # Registers: for the scores, their narrow copy, what options keep, and float32's parts.
    keeps_slopes = problem.is_backward * (bool(problem.soft_cap) / 4 + bool(problem.score_mod))
    per_score = matrices + 0.25 + dense / 4 + keeps_slopes / 2 + 2.5 * (algorithm.parts > 1)
    # A warp reads all of a right operand, however few rows it has, and its left operand at every step.
    reading = 1 + WARPGROUP_ROWS * warpgroups / rows / 2 + WARP_ROWS / block / 2
    reading += _STAGE_COST * stages
    # Atomic dQ is made in the registers that the scores have left.
    dq_words = WARPGROUP_ROWS * max(added - block * matrices, 0)
    # For sm_100, ptxas spills far more where a warp has 32 rows.
    crowding = 1.25 if chip.capability // 10 == 10 and rows > WARPGROUP_ROWS * warpgroups else 1
    rescaled = 0 if problem.is_backward else rows * summed
    # An atomic addition costs L2 about as much as reading 12 bytes.
    streamed = problem.dim + (0 if cache.is_latent(problem) else problem.value_dim)
    loop = Loop(
        warps=WARPGROUP_WARPS * warpgroups,
        stages=stages,
        shared_bytes=scratch_bytes(scratch),
        register_words=(rows * summed + tile * block * per_score + dq_words) * crowding,
        flops=2 * tile * block * multiplied * algorithm.passes * reading * chip.flops / mma.peak_flops(chip),
        streamed_bytes=block * (streamed * itemsize + tile * dense + 12 * added),
        scalar_operations=tile * block * work.score_operations(problem) + rescaled,
        # The forward pass's scores are free again before its second product needs addresses.
        comfortable_registers=256 if itemsize == 2 and not problem.is_backward else 224,
    )
    fits = loop.shared_bytes <= chip.scratch_bytes and loop.registers(chip) <= _MOST_REGISTERS
    return loop if fits else None
