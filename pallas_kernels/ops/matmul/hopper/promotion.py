"""Adds a step's product of 8-bit codes, times its scales, to the float32 sums.

Every instruction here delays the next product. `scaling.scaled` keeps any two scales in range, but ordinary
ones need fewer instructions. So rows with extreme scales are left out, and a rare branch adds them.
"""

import functools
import operator

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.backends.mosaic.common import lanes, layouts
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS
from pallas_kernels.ops.matmul.scaling import scaled

_SMALLEST, _LARGEST = 2.0**-126, 2.0**126
_LARGEST_FIRST_SCALE = 2.0**88
"""Even in e5m2 a step's product is under 2**39, so this cannot make it overflow."""


class Promotion:
    """Made while the product runs. `by_column` is a scalar where the tile's columns share their scale."""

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
        self._has_extremes = lanes.any_above(layouts.spread(self._is_extreme, (WARPGROUP_ROWS, 8), 0), 0.0)

    def add(self, total: jax.Array | None, product: jax.Array) -> jax.Array:
        part = functools.reduce(operator.mul, self._factors, product)
        sums = part if total is None else total + part
        if len(self._scales) < 2:
            return sums

        def with_extremes() -> jax.Array:
            is_extreme = layouts.spread(self._is_extreme, self._shape, 0) != 0
            return jnp.where(is_extreme, sums + scaled(product, self._scales), sums)

        return lax.cond(self._has_extremes, with_extremes, lambda: sums)

    def _spread(self, *by_axis: jax.Array | None) -> list[jax.Array]:
        given = ((axis, x) for axis, x in enumerate(by_axis) if x is not None)
        return [layouts.spread(x, self._shape, axis) if x.ndim else x for axis, x in given]
