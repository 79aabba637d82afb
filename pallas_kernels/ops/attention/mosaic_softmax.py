"""The online softmax in the registers of Mosaic GPU kernels."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.backends.mosaic.common import layouts
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS
from pallas_kernels.ops.attention import scores
from pallas_kernels.ops.attention.block import Block
from pallas_kernels.ops.attention.softmax import Layout, OnlineSoftmax, Rows, finite

_COARSE = 2.0**27
"""An exponent from which float32 steps by 8 or more, so that only ties with the maximum have any weight."""
_HUGE = 2.0**126


class QueriesAsRows(Layout):
    """Sums stop at eight columns, which takes no traffic between threads."""

    def max(self, block: jax.Array) -> jax.Array:
        return block.max(1)

    def sum(self, block: jax.Array) -> jax.Array:
        return layouts.fold_columns(block)

    def spread(self, per_row: jax.Array, like: jax.Array) -> jax.Array:
        return layouts.spread(per_row, like.shape, 0) if like.ndim == 2 else per_row

    def widen(self, x: jax.Array) -> jax.Array:
        return layouts.widen(x) if x.ndim == 2 else super().widen(x)


class QueriesAsColumns(Layout):
    """Sums stop at 64 rows, which takes no traffic between warps."""

    def max(self, block: jax.Array) -> jax.Array:
        return block.max(0)

    def sum(self, block: jax.Array) -> jax.Array:
        bands = (block[first : first + WARPGROUP_ROWS] for first in range(0, len(block), WARPGROUP_ROWS))
        return functools.reduce(jnp.add, bands)

    def spread(self, per_row: jax.Array, like: jax.Array) -> jax.Array:
        return layouts.spread(per_row, like.shape, 1) if like.ndim == 2 else per_row


@dataclasses.dataclass(frozen=True)
class FusedSoftmax(OnlineSoftmax):
    """Spends one multiply-add on each exponent: score * slope - shift, where the shift is row_max * slope.

    The shift is rounded, so the highest score's weight is only near 1, and `factors` divide by it. Where that
    rounding could overflow a weight, the slope is a power of two, which makes the shift exact.
    """

    sums_in_product: bool
    """Whether the tensor cores make `rounded_sum`, from columns of ones beside the values."""

    def empty(self, row_max: jax.Array, zeros: jax.Array) -> Rows:
        if self.sums_in_product:
            return Rows(row_max, zeros if self.problem.keeps_statistics else None)
        return super().empty(row_max, zeros)

    def weights(self, values: jax.Array, row_max: jax.Array) -> jax.Array:
        return self._exponentials(values, *self._line(row_max))

    def rescale(self, old_max: jax.Array, row_max: jax.Array) -> jax.Array:
        (old_slope, old_shift), (slope, shift) = self._line(old_max), self._line(row_max)
        factor = jnp.exp2(old_shift - shift)
        return jnp.where(old_slope == slope, factor, 0.0) if self.problem.has_unbounded_scores else factor

    def stale_weights(self, values: jax.Array, row_max: jax.Array) -> jax.Array:
        """Relative to the maximum before this block. They are infinite in rows that need another slope."""
        unit = scores.log2_unit(self.problem)
        shift = jnp.where(abs(row_max) < _COARSE / unit, self._line(row_max)[1], -jnp.inf)
        return self._exponentials(values, layouts.full(row_max.shape, unit), shift)

    def factors(self, block: Block, rows: Rows) -> tuple[jax.Array, jax.Array, dict[str, jax.Array]]:
        highest = self.weights(finite(rows.row_max), finite(rows.row_max))
        as_multiplied = self.layout.rounded(highest, self.problem.dtype)
        normalised = [
            self.normalise(block, rows.row_max, total / unit)
            for total, unit in ((rows.row_sum, highest), (rows.rounded_sum, as_multiplied))
            if total is not None
        ]
        factors = [factor / as_multiplied for factor, _ in normalised]
        # The output must not use a sum that exists only for gradients, or `jax.grad` would change it.
        factor = factors[-1 if self.sums_in_product else 0]
        return factor, factors[-1], normalised[0][1]

    def _line(self, row_max: jax.Array) -> tuple[jax.Array, jax.Array]:
        unit = scores.log2_unit(self.problem)
        slope = jnp.where(abs(row_max) < _COARSE / unit, np.float32(unit), 2.0 ** math.ceil(math.log2(unit)))
        if self.problem.has_unbounded_scores:  # The lowest float, which masks often are, must not overflow.
            slope = jnp.where(abs(row_max) < _HUGE, slope, 1.0)
        # As a plain product, it could be fused into the subtraction that follows, and so go unrounded.
        return slope, layouts.multiply_add(row_max, slope, layouts.full(row_max.shape, 0.0))

    def _exponentials(self, values: jax.Array, slope: jax.Array, shift: jax.Array) -> jax.Array:
        return jnp.exp2(
            layouts.multiply_add(values, *(self.layout.spread(x, values) for x in (slope, -shift)))
        )
