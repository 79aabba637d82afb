"""A forward consumer's running sums, and the ways in which a block of scores enters them."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.backends.mosaic.common import lanes, layouts, spill
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, Ref
from pallas_kernels.backends.mosaic.hopper import mma
from pallas_kernels.backends.mosaic.tma import tiles
from pallas_kernels.ops.attention.block import Block
from pallas_kernels.ops.attention.mosaic_softmax import FusedSoftmax, QueriesAsRows
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.attention.softmax import OnlineSoftmax, Rows, finite

STRIP = 8
"""The fewest columns of a matrix in registers."""
MOST_WEIGHT = 2.0**12
"""Relative to a stale maximum. It fits float16."""


class Sums(NamedTuple):
    """Between two steps. `out` still lacks the product of `weights`."""

    rows: Rows
    weights: jax.Array
    out: mma.Accumulator


def sums_in_product(problem: AttentionProblem) -> bool:
    """Whether the tensor cores sum the weights, as columns of ones that follow the values' last chunk."""
    return problem.value_dim % tiles.chunk_width(problem.dtype) == 0 and not problem.dropout_rate


def out_columns(problem: AttentionProblem) -> int:
    """Of the accumulator."""
    return pl.align_to(problem.value_dim, STRIP) + mma.ONES * sums_in_product(problem)


@dataclasses.dataclass(frozen=True)
class Accumulation:
    """Weights are narrowed only after the last product has ended, since they take its operand's registers."""

    problem: AttentionProblem

    @property
    def softmax(self) -> FusedSoftmax:
        return FusedSoftmax(self.problem, QueriesAsRows(), sums_in_product(self.problem))

    @property
    def speculates(self) -> bool:
        """Whether full blocks are weighed against a stale maximum.

        A bias often serves as a mask, and leaves its rows without a usual maximum for many steps.
        """
        return not (self.problem.has("bias") or self.problem.dropout_rate)

    def no_rows(self) -> Rows:
        row_max = layouts.full((WARPGROUP_ROWS,), -jnp.inf)
        return self.softmax.empty(row_max, layouts.full((WARPGROUP_ROWS, STRIP), 0.0))

    def no_out(self) -> jax.Array:
        return layouts.full((WARPGROUP_ROWS, out_columns(self.problem)), 0.0)

    def narrowed(self, rows: Rows, weights: jax.Array, out: jax.Array) -> Sums:
        rows = self.softmax.add_rounded(rows, weights, self.problem.dtype)
        return Sums(rows, weights.astype(self.problem.dtype), mma.accumulator(out))

    def checked(self, before: Rows, values: jax.Array, stale_weights: jax.Array, out: jax.Array) -> Sums:
        """Takes `stale_weights`, or weighs the block again if they are too large.

        A row's maximum seldom grows by much, so most steps need neither the maximum nor a rescaled output.
        Only rows that overflow take a new one, so that no row's bits depend on its neighbours.
        """
        row_sum = None if before.row_sum is None else before.row_sum + self.softmax.layout.sum(stale_weights)
        taken = self.narrowed(before._replace(row_sum=row_sum), stale_weights, out)
        # Of the narrowed weights, or the compiler would put their conversion off until after the branch.
        size = _largest(taken.weights)

        def again() -> Sums:
            raised = jnp.maximum(before.row_max, values.max(1))
            row_max = jnp.where(size.max(1) <= MOST_WEIGHT, before.row_max, raised)
            rows, weights, rescale = self.softmax.update_to(row_max, before, values, partial=False)
            return self.narrowed(rows, weights, self.softmax.scaled(out, rescale))

        return lax.cond(lanes.any_above(size, MOST_WEIGHT), again, lambda: taken)

    def promoted(self, sums: Sums, place: Ref, is_first: jax.Array, is_last: jax.Array) -> Sums:
        """Moves the output into float32 sums at `place`, after their maxima, and the last time back again."""
        out, row_max = mma.value(sums.out), sums.rows.row_max

        def with_earlier() -> jax.Array:
            earlier = spill.load(place)
            rescale = self.softmax.rescale(earlier[:, :STRIP].max(1), finite(row_max))
            return out + self.softmax.scaled(earlier[:, STRIP:], rescale)

        def moved_out() -> jax.Array:
            spill.store(
                place, jnp.concatenate([layouts.spread(row_max, (WARPGROUP_ROWS, STRIP), 0), total], 1)
            )
            return self.no_out()

        total = lax.cond(is_first, lambda: out, with_earlier)
        return sums._replace(out=mma.accumulator(lax.cond(is_last, lambda: total, moved_out)))

    def finish(self, block: Block, rows: Rows, out: jax.Array) -> dict[str, jax.Array]:
        rows = whole_sums(rows)
        if sums_in_product(self.problem):
            out, rows = out[:, : -mma.ONES], rows._replace(rounded_sum=out[:, -mma.ONES :].max(1))
        return self.softmax.finish(block, rows, out)


def whole_sums(rows: Rows) -> Rows:
    """With one number per row, from sums that stopped at a strip of columns."""
    return Rows(rows.row_max, *jax.tree.map(lambda columns: columns.sum(1), rows[1:]))


def rescaled_if_moved(softmax: OnlineSoftmax, out: jax.Array, rescale: jax.Array) -> jax.Array:
    """After a few blocks of keys, most warps have no row whose maximum has moved."""
    has_moved = lanes.any_above(layouts.spread(1 - rescale, (WARPGROUP_ROWS, STRIP), 0), 0.0)
    branches = lambda: mma.accumulator(softmax.scaled(out, rescale)), lambda: mma.accumulator(out)
    return mma.value(lax.cond(has_moved, *branches))


def _largest(weights: jax.Array) -> jax.Array:
    """In each of eight columns. One instruction compares two pairs of 16-bit numbers."""
    strips = (weights[:, first : first + STRIP] for first in range(0, weights.shape[1], STRIP))
    return functools.reduce(jnp.maximum, strips).astype(jnp.float32)
