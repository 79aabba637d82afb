"""Inside a Mosaic GPU kernel: reads a mod's tables, and adds up the gradients of what `score_mod` learns.

A kernel sees each table, and each gradient, as a flat vector. Gradients are made where keys are the rows.
"""

import math
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backends.mosaic.common import atomic_sums, diagonals, gather_scatter, layouts
from pallas_kernels.backends.mosaic.common.indexing import Index, Ref, divide, ravel
from pallas_kernels.core.problem import Arrays, Specs
from pallas_kernels.ops.attention import lookups, scores
from pallas_kernels.ops.attention.block import Block
from pallas_kernels.ops.attention.problem import AttentionProblem

_MOST_COPIES, _MOST_COPIED = 128, 1 << 20


class KeysAsRows(Block, Protocol):
    @property
    def refs(self) -> dict[str, Ref]: ...

    @property
    def corner(self) -> tuple[Index, Index, Index, Index]:
        """The batch element, head, query and key of this warpgroup's first score."""


def read(problem: AttentionProblem, block: Block, name: str, ref: Ref, batch: Index, head: Any) -> Any:
    """A matrix if the table is by distance, and else a function of the indices. `head` may be a matrix."""
    shape = problem.inputs[name].shape
    start = ravel(shape[:2], (batch, head)) * shape[4]

    def gather(index: jax.Array) -> jax.Array:
        return gather_scatter.gather(ref, plgpu.layout_cast(start + index, layouts.MATRIX), layouts.MATRIX)

    if not lookups.is_by_distance(name):
        return gather
    return gather(block.key_index() - block.query_index() + lookups.origin(problem))


def read_diagonals(
    problem: AttentionProblem, name: str, ref: Ref, corner: Any, shape: tuple[int, int], *, by_keys: bool
) -> jax.Array:
    """As `read`, for a table by distance and a block of consecutive tokens of one head."""
    return diagonals.load(ref, _corner_entry(problem, name, corner), shape, -1 if by_keys else 1)


def _corner_entry(problem: AttentionProblem, name: str, corner: Any) -> jax.Array:
    shape, (batch, head, query, key) = problem.inputs[name].shape, corner
    return ravel(shape[:2], (batch, head)) * shape[4] + (key - query + lookups.origin(problem))


def _sums_shape(problem: AttentionProblem, name: str) -> tuple[int, ...]:
    """[copies, batch, heads, entries]. A scalar is summed for each key.

    Many scores add to each entry of a small table, so thread blocks spread their atomics over copies of it.
    """
    batch, heads, queries, _, *table = problem.inputs[name].shape
    if not table:
        return 1, batch, heads, queries if queries > 1 else problem.keys
    copies = min(max(_MOST_COPIED // problem.inputs[name].size, 1), _MOST_COPIES)
    return 1 if lookups.is_by_distance(name) else copies, batch, heads, *table


def sums(problem: AttentionProblem) -> Specs:
    """What a kernel adds into."""
    sizes = {name: math.prod(_sums_shape(problem, name)) for name in lookups.learned(problem)}
    return {f"d_{name}": jax.ShapeDtypeStruct((size,), jnp.float32) for name, size in sizes.items()}


def gradients(problem: AttentionProblem, found: Arrays) -> dict[str, jax.Array]:
    """From `sums`."""

    def gradient(name: str) -> jax.Array:
        total = found[f"d_{name}"].reshape(_sums_shape(problem, name)).sum(0)
        shape = problem.inputs[name].shape
        return (total.sum(2) if math.prod(shape[2:]) == 1 else total).reshape(shape)

    return {f"d_{name}": gradient(name) for name in lookups.learned(problem)}


def add_gradients(
    problem: AttentionProblem, block: KeysAsRows, scored: scores.Scores, *of_softmax: jax.Array
) -> None:
    """In the kernel that has the `sums`. `of_softmax` are the last arguments of `scores.gradients`."""
    names = [name for name in lookups.learned(problem) if f"d_{name}" in block.refs]
    for name, terms, index in scores.operand_gradients(problem, block, scored, *of_softmax, names=names):
        ref = block.refs[f"d_{name}"]
        shape = _sums_shape(problem, name)
        batch, head, query, key = block.corner
        start = ravel(shape[:3], (divide(lax.axis_index("block"), shape[0])[1], batch, head)) * shape[3]
        if index is not None:
            atomic_sums.add_at(ref, start + index, terms)
        elif lookups.is_by_distance(name):
            atomic_sums.add_diagonals(ref, _corner_entry(problem, name, block.corner), terms, -1)
        elif problem.inputs[name].shape[2] > 1:
            atomic_sums.add_columns(ref, start + query, terms)
        else:
            atomic_sums.add_rows(ref, start + key, terms)
