"""The running sums of a Mosaic GPU kernel that makes the tangent in one pass over the keys.

With weights p, the scores' tangents t and their mean m under p, it is the mean of (t - m) v + dv. Keys with a
common part give all t of a row a common part, which would swamp the rest once p t is rounded to 16 bits. So
each step centres t on the mean so far, and moves the earlier sums to that centre (Welford's algorithm).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.backends.mosaic.common import layouts
from pallas_kernels.ops.attention import scores
from pallas_kernels.ops.attention.block import Block
from pallas_kernels.ops.attention.mosaic_softmax import QueriesAsRows
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.attention.softmax import OnlineSoftmax, Rows

QUERIES, KEYS, VALUES = ((name, f"d_{name}") for name in ("query", "key", "value"))
_FLOAT16_ROOM = 2.0**-15


class _WholeSums(QueriesAsRows):
    """Each step divides by its rows' sums."""

    def sum(self, block: jax.Array) -> jax.Array:
        return super().sum(block).sum(1)


class Product(NamedTuple):
    """Some weights times the values, and the sum of those weights as the tensor cores took them."""

    weighted: jax.Array
    row_sum: jax.Array


class Sums(NamedTuple):
    rows: Rows
    mean: jax.Array
    plain: Product
    """With the weights p."""
    centred: Product
    """With the weights p (t - mean). Its `weighted` also has p dv."""
    unit: jax.Array | None
    """In float16, what `centred` is divided by, so that its weights cannot overflow. It is usually 1."""


class Weights(NamedTuple):
    """A block's left operands."""

    plain: jax.Array
    centred: jax.Array
    of_d_value: jax.Array


def moving_dots(problem: AttentionProblem) -> list[tuple[str, str]]:
    """The pairs whose products add up to the dot products' tangent."""
    return [pair for pair in (("d_query", "key"), ("query", "d_key")) if all(map(problem.has, pair))]


def empty(problem: AttentionProblem, rows: int, columns: int) -> Sums:
    zeros = layouts.full((rows,), 0.0)
    nothing = Product(layouts.full((rows, columns), 0.0), zeros)
    unit = layouts.full((rows,), 1.0) if problem.dtype == jnp.float16 else None
    return Sums(Rows(layouts.full((rows,), -jnp.inf), zeros), zeros, nothing, nothing, unit)


def update(
    problem: AttentionProblem, block: Block, sums: Sums, dots: jax.Array, d_dots: jax.Array, *, partial: bool
) -> tuple[Sums, Weights]:
    """The caller then adds the products of the weights."""
    online = OnlineSoftmax(problem, _WholeSums())
    found = scores.from_dots(problem, block, dots, partial=partial)
    rows, weights, rescale = online.update(sums.rows, found.values, partial=partial)
    d_scores = scores.tangents(problem, block, found, d_dots)
    if partial or problem.has_unbounded_scores:  # That of a hidden score may be NaN.
        d_scores = jnp.where(weights == 0, 0.0, d_scores)
    shift = _ratio(
        online.layout.sum(weights * (d_scores - layouts.spread(sums.mean, dots.shape, 0))), rows.row_sum
    )
    mean = sums.mean + shift
    weights = scores.drop(problem, block, weights)
    d_weights = weights * (d_scores - layouts.spread(mean, dots.shape, 0))
    narrow = weights.astype(problem.dtype)
    plain = online.scaled(sums.plain, rescale)
    kept, moved, unit = rescale, sums.mean - mean, sums.unit
    if unit is not None:
        earlier = unit * rescale
        unit = jnp.maximum(jnp.maximum(earlier, abs(d_weights).max(1) * _FLOAT16_ROOM), 1.0)
        kept, moved = earlier / unit, moved / unit
        weights, d_weights = online.scaled((weights, d_weights), 1 / unit)
    centred = jax.tree.map(jnp.add, online.scaled(sums.centred, kept), online.scaled(plain, moved))
    of_d_value = narrow if unit is None else weights.astype(problem.dtype)
    lefts = Weights(narrow, d_weights.astype(problem.dtype), of_d_value)
    return Sums(rows, mean, plain, centred, unit), lefts


def results(problem: AttentionProblem, tile: Block, sums: Sums) -> tuple[jax.Array, jax.Array]:
    """The tangents of the output, in its dtype, and of the log-sum-exp."""
    online, (row_max, row_sum, _) = OnlineSoftmax(problem, _WholeSums()), sums.rows
    assert row_sum is not None
    factor, _ = online.normalise(tile, row_max, row_sum)
    centred = sums.centred if sums.unit is None else online.scaled(sums.centred, sums.unit)
    d_log_sum = sums.mean
    if problem.has("sinks"):  # A sink's tangent is zero, so it draws the mean towards that.
        d_log_sum = sums.mean * (factor * row_sum * (1 - problem.dropout_rate))
    shift = sums.mean - d_log_sum
    if not problem.dropout_rate:  # The rounded weights must sum to zero, or what the values share would leak.
        shift -= _ratio(centred.row_sum, sums.plain.row_sum)
    d_out = online.scaled(centred.weighted + online.scaled(sums.plain.weighted, shift), factor)
    # A row without keys may have met NaN in values that only other rows see.
    is_empty = layouts.spread(row_max, d_out.shape, 0) == -jnp.inf
    return jnp.where(is_empty, 0.0, d_out).astype(problem.dtype), d_log_sum


def _ratio(total: jax.Array, row_sum: jax.Array | None) -> jax.Array:
    """Zero in a row that has no weight yet."""
    assert row_sum is not None
    return total / jnp.where(row_sum == 0, 1.0, row_sum)
