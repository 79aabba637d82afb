"""A ragged product as XLA's loop of dense ones, which reads and multiplies only the groups that have rows.

Except on a TPU, `lax.ragged_dot` multiplies every row by every group's matrix. XLA also orders a product's
sums by its shape, so with `reproducible` any product runs as this loop, with tiles of one size.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.core.chip import Chip
from pallas_kernels.core.padding import pad_to
from pallas_kernels.core.problem import Arrays, describe_operands
from pallas_kernels.core.quantized import picked
from pallas_kernels.dispatch.sharding import vary_together
from pallas_kernels.ops.matmul.contraction import GROUPING, factor_of, is_by_block
from pallas_kernels.ops.matmul.flat import one_by_one
from pallas_kernels.ops.matmul.groups import group_bounds, tile_table
from pallas_kernels.ops.matmul.problem import MatmulProblem

type Dense = Callable[[MatmulProblem, Arrays], Arrays]

_GPU_STEP_SECONDS = 20e-6
"""The host reads the loop's condition, and launches a few kernels."""
_CPU_STEP_SECONDS = 2e-6
_TILE_ROWS = 8, 1024
_FIXED_TILE_ROWS = 64


def is_faster(problem: MatmulProblem, chip: Chip) -> bool:
    if problem.ragged is None or chip.platform == "tpu" or problem.is_symbolic or 0 in problem.sizes.values():
        return False
    rows = problem.sizes[problem.ragged]
    used = min(problem.groups, rows)
    matrix_bytes = problem.flops / 2 / rows * problem.kept_dtype.itemsize
    # Half of the loop's rows may belong to other groups.
    spared = (problem.groups - 2) * problem.flops / chip.flops
    spared += (problem.groups - used) * matrix_bytes * (1 + 2 * problem.is_quantized) / chip.bandwidth
    steps = problem.batch * (used + rows / _tile_rows(problem))
    return spared > steps * (_GPU_STEP_SECONDS if chip.is_gpu else _CPU_STEP_SECONDS)


def compute(dense: Dense, problem: MatmulProblem, inputs: Arrays) -> Arrays:
    """Of a flat problem. `dense` computes one without groups."""
    rows, divided = problem.m, problem.ragged or "m"
    # Blocks of scales along the rows would not line up with the tiles.
    widened = [x for x in ("lhs", "rhs") if problem.block(x) and divided in problem.labels(x)]
    arrays = {name: x for name, x in inputs.items() if not (is_by_block(name) and factor_of(name) in widened)}
    arrays |= {name: problem.dequantized(inputs, name, problem.kept_dtype) for name in widened}
    if problem.reproducible and rows < _FIXED_TILE_ROWS:
        by_row = [x for x in arrays if "m" in problem.labels(x) and (x == "lhs" or arrays[x].shape[-2] > 1)]
        arrays |= {x: pad_to(arrays[x], problem.labels(x).index("m"), _FIXED_TILE_ROWS) for x in by_row}
    unscaled: dict[str, Any] = {f"{name}_block": None for name in widened}
    problem = dataclasses.replace(problem, **unscaled).with_operands(arrays)
    loop = functools.partial(_over_tiles if divided == "m" else _over_groups, dense, problem)

    outputs = one_by_one(loop, problem.batch, arrays)
    return {name: x[..., :rows, :] for name, x in outputs.items()}


def _tile_rows(problem: MatmulProblem) -> int:
    if problem.ragged is None or problem.reproducible:
        return _FIXED_TILE_ROWS
    rows, (least, most) = problem.sizes[problem.ragged], _TILE_ROWS
    return min(max(pl.next_power_of_2(pl.cdiv(rows, problem.groups)), least), most, rows)


def _over_tiles(dense: Dense, problem: MatmulProblem, inputs: Arrays) -> Arrays:
    height, grouping = _tile_rows(problem), [inputs[name][0] for name in GROUPING if name in inputs]
    grouping = grouping or [jnp.full(1, problem.m, jnp.int32)]
    count = pl.cdiv(problem.m, height) + min(problem.groups, problem.m) + 1
    groups, first_rows, row_ends, _ = tile_table(grouping[0], problem.m, height, count, *grouping[1:]).T

    def write_tile(tile: jax.Array, outputs: Arrays) -> Arrays:
        group, row, end = groups[tile], first_rows[tile], row_ends[tile]
        first, is_inside = _window(row, end, height, problem.m)
        operands = _operands(problem, inputs, group, first)
        blocks = dense(_without_groups(problem, operands), operands)
        before = {name: lax.dynamic_slice_in_dim(x, first, height, 1) for name, x in outputs.items()}
        merged = {name: jnp.where(is_inside[None, :, None], blocks[name], x) for name, x in before.items()}
        return {
            name: lax.dynamic_update_slice_in_dim(outputs[name], x, first, 1) for name, x in merged.items()
        }

    zeros = {name: jnp.zeros((1, *x.shape[1:]), x.dtype) for name, x in problem.outputs.items()}
    skipped = pl.cdiv(grouping[1], jnp.int32(height)) if len(grouping) > 1 else 0
    stop = skipped + ((groups < problem.groups) & (first_rows < row_ends)).sum(dtype=jnp.int32)
    return lax.fori_loop(skipped, stop, write_tile, vary_together((zeros, inputs))[0])


def _over_groups(dense: Dense, problem: MatmulProblem, inputs: Arrays) -> Arrays:
    depth, wide = _tile_rows(problem), dataclasses.replace(problem, out_dtype=problem.accumulator_dtype)
    bounds = group_bounds(*(inputs[name][0] for name in GROUPING if name in inputs)).astype(jnp.int32)
    zeros = vary_together((jnp.zeros((problem.m, problem.n), wide.out_dtype), inputs))[0]

    def sum_group(limits: tuple[jax.Array, jax.Array]) -> jax.Array:
        start, end = limits

        def add_step(step: jax.Array, total: jax.Array) -> jax.Array:
            first, is_inside = _window(start + step * depth, end, depth, problem.k)
            operands = _operands(problem, inputs, None, first)
            for name, x in operands.items():
                others = [axis for axis, label in enumerate(problem.labels(name)) if label != "k"]
                operands[name] = jnp.where(jnp.expand_dims(is_inside, others), x, jnp.zeros_like(x))
            return total + dense(_without_groups(wide, operands), operands)["out"][0]

        steps = pl.cdiv(end - start, jnp.int32(depth))
        return lax.fori_loop(0, steps, add_step, zeros).astype(problem.out_dtype)

    return {"out": lax.map(sum_group, (bounds[:-1], bounds[1:]))[None]}


def _window(start: jax.Array, end: jax.Array, count: int, size: int) -> tuple[jax.Array, jax.Array]:
    """The first of `count` rows that fit in the array, and which of them lie from `start` to `end`."""
    first = jnp.minimum(start, size - count)
    rows = first + jnp.arange(count, dtype=first.dtype)
    return first, (start <= rows) & (rows < end)


def _operands(problem: MatmulProblem, inputs: Arrays, group: Any, first: jax.Array) -> dict[str, jax.Array]:
    """One group's, for a tile's rows."""
    operands, divided = {}, problem.ragged or "m"
    for name, x in inputs.items():
        labels, block = problem.labels(name), problem.block(factor_of(name))
        if name in GROUPING:
            continue
        if divided in labels and x.shape[axis := labels.index(divided)] > 1:
            x = lax.dynamic_slice_in_dim(x, first, _tile_rows(problem), axis)
        if "group" in labels:
            x = lax.dynamic_index_in_dim(
                x, group // block[1] if block and is_by_block(name) else group, 1, False
            )
        operands[name] = picked(x)
    return operands


def _without_groups(problem: MatmulProblem, operands: Arrays) -> MatmulProblem:
    block = problem.rhs_block
    return dataclasses.replace(
        problem,
        operands=describe_operands(operands),
        rhs_axes=tuple(label for label in problem.rhs_axes if label != "group"),
        out_axes=("batch", "m", "n"),
        ragged=None,
        rhs_block=block and (block[0], *block[-2:]),
    )
