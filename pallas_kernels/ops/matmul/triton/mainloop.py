"""The kernel of a flat problem: each program sums one output tile over k, then applies the epilogue."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.backends import triton
from pallas_kernels.backends.triton import Index, Multiplier, Position, Refs
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.matmul import epilogue, runs, scaling
from pallas_kernels.ops.matmul.problem import MatmulProblem
from pallas_kernels.ops.matmul.triton import tiles
from pallas_kernels.ops.matmul.triton.tiles import Config, Tile


def multiplier(problem: MatmulProblem, chip: Chip) -> Multiplier:
    return Multiplier.of(chip, problem.kept_dtype, problem.precision_name)


def run_depth(problem: MatmulProblem, chip: Chip) -> int | None:
    """With products more exact than TF32, the roundings of one chain along k would be most of the error."""
    return runs.run_depth(problem, chip) if multiplier(problem, chip).passes > 2 else None


def compute(config: Config, chip: Chip, problem: MatmulProblem, inputs: Arrays) -> Arrays:
    """With split-K, the kernel stores float32 partial sums. XLA reduces them and applies the epilogue."""
    sums = jax.ShapeDtypeStruct((config.k_splits, *problem.outputs["out"].shape), jnp.float32)
    unfinished = {f"{name}_sums": sums for name in problem.rhs_names}
    outputs = triton.launch(
        functools.partial(_body, problem, config, multiplier(problem, chip)),
        {**inputs, **tiles.tables(problem, config, inputs)},
        problem.outputs if config.k_splits == 1 else unfinished,
        name=problem.profile_name,
        chip=chip,
        grid=tiles.grid(problem, config),
        warps=config.warps,
        stages=config.stages,
    )
    if config.k_splits == 1:
        return outputs
    products = [outputs[name].sum(0) for name in unfinished]
    return epilogue.finish_whole(problem, products, inputs)


def _body(problem: MatmulProblem, config: Config, multiply: Multiplier, refs: Refs) -> None:
    tile = tiles.place(problem, config, refs)

    def operand(name: str, step: jax.Array) -> jax.Array:
        x = multiply.operand(_load_factor(problem, refs, name, tile, step))
        if not _shifts_codes(problem, name):
            return x
        scale = _load_scale(problem, refs, name, tile, step * config.block_k)
        return scaling.shifted(x, scaling.exponent_of(scale))

    def add_block(step: jax.Array, sums: Sequence[jax.Array]) -> list[jax.Array]:
        lhs, added = operand("lhs", step), []
        for name, total in zip(problem.rhs_names, sums, strict=True):
            product = multiply(lhs, operand(name, step))
            added.append(total + _scaled(problem, refs, name, tile, product, step * config.block_k))
        return added

    nothing = [jnp.zeros((config.block_m, config.block_n), jnp.float32) for _ in problem.rhs_names]

    def add_run(steps: int, run: jax.Array, sums: Sequence[jax.Array]) -> list[jax.Array]:
        first = tile.first_step + run * steps
        parts = lax.fori_loop(first, jnp.minimum(first + steps, tile.stop_step), add_block, nothing)
        return [total + part for total, part in zip(sums, parts, strict=True)]

    if depth := run_depth(problem, multiply.chip):
        steps = pl.cdiv(depth, config.block_k)
        count = triton.divide(jnp.int32(tile.stop_step - tile.first_step + (steps - 1)), steps)[0]
        sums = lax.fori_loop(jnp.int32(0), count, functools.partial(add_run, steps), nothing)
    else:
        sums = lax.fori_loop(tile.first_step, tile.stop_step, add_block, nothing)
    sums = [_scaled(problem, refs, name, tile, x) for name, x in zip(problem.rhs_names, sums, strict=True)]

    place = (*_leading(problem, "out", tile), tile.rows, tile.columns)
    if config.k_splits > 1:
        for name, total in zip(problem.rhs_names, sums, strict=True):
            triton.store(refs[f"{name}_sums"], total, tile.split, *place)
        return

    def read(name: str) -> jax.Array:
        return triton.load_shared(refs[name], *_leading(problem, name, tile), tile.rows, tile.columns)

    for name, block in epilogue.finish(problem, sums, read).items():
        triton.store(refs[name], block, *place)


def _shifts_codes(problem: MatmulProblem, factor: str) -> bool:
    return problem.may_leave_range(factor, scale_waits=lambda _: True)


def _leading(problem: MatmulProblem, name: str, tile: Tile) -> tuple[Position, ...]:
    batch = tile.batch if {**problem.inputs, **problem.outputs}[name].shape[0] > 1 else 0
    return (batch, tile.group) if "group" in problem.labels(name) else (batch,)


def _load_factor(problem: MatmulProblem, refs: Refs, name: str, tile: Tile, step: jax.Array) -> jax.Array:
    """A block as [m, k] or [k, n], however it is stored: Triton sees which axis is contiguous."""
    along = {"m": tile.rows, "n": tile.columns, "k": tile.depth(step).along(1 if name == "lhs" else 0)}
    return triton.load(
        refs[name], *_leading(problem, name, tile), *(along[x] for x in problem.labels(name)[-2:])
    )


def _scaled(
    problem: MatmulProblem,
    refs: Refs,
    rhs_name: str,
    tile: Tile,
    product: jax.Array,
    k: jax.Array | None = None,
) -> jax.Array:
    """Applies the scales to the block at `k` if any of them changes along k, and else to the whole sum."""
    if any(map(problem.scale_depth, ("lhs", rhs_name))) == (k is None):
        return product
    scales = []
    for factor in ("lhs", rhs_name):
        if problem.block(factor) is None:
            continue
        scale = _load_scale(problem, refs, factor, tile, 0 if k is None else k)
        if _shifts_codes(problem, factor):
            scale = scaling.shifted(scale.astype(jnp.float32), -scaling.exponent_of(scale))
        if k is None and problem.ragged == "m":  # Rows outside the groups take no step, and stay zero.
            scale = jnp.where(tile.stop_step > 0, scale, 0)
        scales.append(scale)
    return scaling.scaled(product, scales)


def _load_scale(problem: MatmulProblem, refs: Refs, factor: str, tile: Tile, k: Position) -> jax.Array:
    block, name = problem.block(factor), f"{factor}_scale"
    assert block is not None
    along: dict[str, Position] = {"m": tile.rows, "n": tile.columns, "k": k, "group": tile.group}
    steps = zip(problem.labels(name)[1:], block[1:], strict=True)
    positions = [_block_of(along[label], size) for label, size in steps]
    return triton.load_shared(refs[name], _leading(problem, name, tile)[0], *positions)


def _block_of(position: Position, size: int) -> Position:
    if isinstance(position, Index):
        return position.map(lambda values: triton.divide(values, size)[0])
    return triton.divide(jnp.int32(position), size)[0]
