"""Adds a step's product of 8-bit codes, times its scales, to the float32 sums.

Every instruction here delays the next product. `scaling.scaled` keeps any two scales in range, but ordinary
ones need fewer instructions. So rows with extreme scales are left out, and a rare branch adds them.
"""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.backends.mosaic.common import lanes, layouts
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS
from pallas_kernels.backends.mosaic.hopper import mma
from pallas_kernels.ops.matmul.scaling import scaled

_SMALLEST, _LARGEST = 2.0**-126, 2.0**126
_LARGEST_FIRST_SCALE = 2.0**88
"""Even in e5m2 a step's product is under 2**39, so this cannot make it overflow."""


class Promotion:
    """Made while the product runs. `by_column` is a scalar where the tile's columns share their scale."""

    has_extremes: jax.Array | None = None
    """Whether this warp's rows have any. None if there are no two scales."""

    def __init__(self, columns: int, by_row: jax.Array | None, by_column: jax.Array | None) -> None:
        self._shape = (WARPGROUP_ROWS, columns)
        self._scales = self._factors = self._spread(by_row, by_column)
        if by_row is None or by_column is None:
            return
        if by_column.ndim:
            is_ordinary = abs(by_row) < _LARGEST_FIRST_SCALE
        else:
            merged = by_row * by_column
            is_normal = (abs(merged) > _SMALLEST) & (abs(merged) < _LARGEST)
            is_ordinary, by_row, by_column = is_normal | (by_row == 0), merged, None  # Padding has zeros.
        self._factors = self._spread(jnp.where(is_ordinary, by_row, 0), by_column)
        self._is_extreme = jnp.where(is_ordinary, 0.0, 1.0)
        self.has_extremes = lanes.any_above(layouts.spread(self._is_extreme, (WARPGROUP_ROWS, 8), 0), 0.0)

    def add(self, total: jax.Array | None, product: jax.Array, *, with_extremes: bool) -> jax.Array:
        part = functools.reduce(operator.mul, self._factors, product)
        sums = part if total is None else total + part
        if not with_extremes or self.has_extremes is None:
            return sums
        is_extreme = layouts.spread(self._is_extreme, self._shape, 0) != 0
        return jnp.where(is_extreme, sums + scaled(product, self._scales), sums)

    def _spread(self, *by_axis: jax.Array | None) -> list[jax.Array]:
        given = ((axis, x) for axis, x in enumerate(by_axis) if x is not None)
        return [layouts.spread(x, self._shape, axis) if x.ndim else x for axis, x in given]


def promote(
    started: mma.Accumulator, promotions: Sequence[Promotion], totals: Sequence[jax.Array | None]
) -> list[jax.Array]:
    """Waits for a product, in which those with each rhs lie side by side, and adds it to their totals."""

    def add(with_extremes: bool) -> list[jax.Array]:
        if with_extremes:
            mma.drain()  # Or both branches would begin alike, and the compiler would put their wait first.
        whole = mma.wait(started)
        width = whole.shape[1] // len(promotions)
        return [
            promotion.add(total, whole[:, i * width : (i + 1) * width], with_extremes=with_extremes)
            for i, (promotion, total) in enumerate(zip(promotions, totals, strict=True))
        ]

    if votes := [each.has_extremes for each in promotions if each.has_extremes is not None]:
        # The branch costs nothing while the product runs.
        return lax.cond(functools.reduce(operator.or_, votes), lambda: add(True), lambda: add(False))
    # Without a branch, the next product would start first, and need registers of its own.
    return mma.pinned(add(False))
