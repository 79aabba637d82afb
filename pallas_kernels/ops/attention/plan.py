"""The blocks that each tile visits: the partial ones first, then the full ones, and never an empty one."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention import visibility
from pallas_kernels.ops.attention.coverage import coverages, segment_span
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.attention.visibility import Blocking

_MOST_LISTED = 1 << 20
"""Blocks of a head. A table of more would take longer to sort than packed documents take to attend."""
_SHORT, _LITTLE_WORK = 256, 1 << 31
"""A length, and scores times the bytes of a key. Within both, a card needs one wave of a few steps."""


class Visits(NamedTuple):
    """One tile's row of a plan. The last three place the blocks when the plan has no `order`."""

    total: Any
    partial: Any
    partial_at_end: Any
    first: Any
    last: Any

    def block(self, step: jax.Array, order: Callable[[jax.Array], jax.Array] | None = None) -> jax.Array:
        """The block of a step. `order(step)` reads the tile's row of the plan's `order`, if it has one."""
        if order is not None:
            return order(step)
        after_end = step - self.partial_at_end
        full = self.last - self.partial_at_end - (step - self.partial)
        return jnp.where(
            after_end < 0, self.last - step, jnp.where(step < self.partial, self.first + after_end, full)
        )


class Plan(NamedTuple):
    """Int32 tables by [batch or 1, heads or 1, tiles]. Tiles of keys go by key head."""

    visits: Any
    """The fields of `Visits`, along a last axis. A NumPy array where the pattern is static."""
    order: jax.Array | None
    """For irregular patterns, the block of each step, along a last axis."""


def lists_blocks(problem: AttentionProblem, blocking: Blocking) -> bool:
    """Whether a plan has an `order`. It is quadratic in the length, so long segments get only a span."""
    if masks_every_block(problem):
        return False
    if problem.has("mask") or problem.mask_mod:
        return True
    return problem.has("query_segments") and has_few_blocks(problem, blocking)


def masks_every_block(problem: AttentionProblem) -> bool:
    """Whether that takes less time than the launches that would find an irregular pattern's empty blocks."""
    if problem.is_symbolic or problem.has_fixed_bits or problem.has("query_rows"):
        return False
    work = (
        problem.batch * problem.heads * problem.queries * problem.keys * problem.dim * problem.dtype.itemsize
    )
    is_small = max(problem.queries, problem.keys) <= _SHORT and work <= _LITTLE_WORK
    return is_small and visibility.is_irregular(problem)


def has_few_blocks(problem: AttentionProblem, blocking: Blocking) -> bool:
    blocks = -(-problem.queries // blocking.queries) * -(-problem.keys // blocking.keys)
    return problem.is_symbolic or blocks <= _MOST_LISTED


def tight_span(problem: AttentionProblem, inputs: Arrays, blocking: Blocking) -> visibility.Span:
    """It allows for segments too, unless the blocks are listed."""
    span = visibility.span(problem, inputs, blocking)
    if masks_every_block(problem):
        return span._replace(first_full=span.first, stop_full=span.first)
    if problem.has("query_segments") and not lists_blocks(problem, blocking):
        return span.intersect(segment_span(inputs, blocking))
    return span


def make_plan(problem: AttentionProblem, inputs: Arrays, blocking: Blocking, *, at_least: int = 0) -> Plan:
    """With `at_least=1`, a tile that sees nothing visits one block as if it were partial."""
    span = tight_span(problem, inputs, blocking)
    numbers: Any = np if isinstance(span.first, np.ndarray) and not lists_blocks(problem, blocking) else jnp
    total, order = span.stop - span.first, None
    partial = total - (span.stop_full - span.first_full)
    if lists_blocks(problem, blocking):
        some, every = classify(problem, inputs, blocking, span)
        total, partial = some.sum(-1), (some & ~every).sum(-1)
        order = jnp.argsort(jnp.where(some, every.astype(jnp.int8), 2), stable=True).astype(jnp.int32)
    visits = Visits(
        total=numbers.maximum(total, at_least),
        partial=numbers.where(total == 0, at_least, partial),
        partial_at_end=span.stop - span.stop_full,
        first=span.first,
        last=span.stop - 1,
    )
    columns = [column.astype(np.int32) for column in numbers.broadcast_arrays(*visits)]
    return Plan(numbers.stack(columns, axis=-1), order)


def most_partial_blocks(problem: AttentionProblem, blocking: Blocking) -> float:
    """The most that any tile can have, so that a kernel can leave out loops that never run."""
    if not visibility.is_static(problem):
        return math.inf
    return Visits(*make_plan(problem, {}, blocking).visits.T).partial.max()


def classify(
    problem: AttentionProblem, inputs: Arrays, blocking: Blocking, span: visibility.Span
) -> tuple[jax.Array, jax.Array]:
    """Whether some, and whether all, scores of each block are visible: [batch, heads, tiles, blocks]."""
    by_keys = blocking.tiles == "keys"
    size, block = (problem.queries, blocking.queries) if by_keys else (problem.keys, blocking.keys)
    index = jnp.arange(-(-size // block), dtype=jnp.int32)[None, None, None]
    some = [(span.first[..., None] <= index) & (index < span.stop[..., None])]
    every = [(span.first_full[..., None] <= index) & (index < span.stop_full[..., None])]
    if masks_every_block(problem) or _is_one_block(problem, blocking):
        return some[0], jnp.zeros_like(some[0])
    for coverage in [] if problem.is_symbolic else coverages(problem, inputs, blocking):
        some.append(_by_key_tile(coverage.some, problem.group).any(2) if by_keys else coverage.some)
        every.append(_by_key_tile(coverage.every, problem.group).all(2) if by_keys else coverage.every)
    return functools.reduce(operator.and_, some), functools.reduce(operator.and_, every)


def _is_one_block(problem: AttentionProblem, blocking: Blocking) -> bool:
    return not problem.is_symbolic and problem.queries <= blocking.queries and problem.keys <= blocking.keys


def _by_key_tile(x: jax.Array, group: int) -> jax.Array:
    """To [batch, key heads, group, key blocks, query blocks]."""
    batch, heads, *blocks = x.shape
    return x.reshape(batch, -1, min(group, heads), *blocks).swapaxes(-1, -2)
