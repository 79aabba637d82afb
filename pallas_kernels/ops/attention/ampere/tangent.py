"""The tangent in one pass over the keys, with an online softmax of its own.

With weights p, the scores' tangents t and their mean m under p, it is the mean of (t - m) v + dv. Keys with a
common part give all t of a row a common part, which would swamp the rest once p t is rounded to 16 bits. So
each step centres t on the mean so far, and moves the earlier sums to that centre (Welford's algorithm).
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.backends.mosaic.ampere import mma
from pallas_kernels.backends.mosaic.ampere.thread_block import ThreadBlock
from pallas_kernels.backends.mosaic.ampere.tiles import Tile
from pallas_kernels.backends.mosaic.common import layouts
from pallas_kernels.backends.mosaic.common.indexing import Ref
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention import scores
from pallas_kernels.ops.attention.ampere import operands, query_tiles
from pallas_kernels.ops.attention.ampere.block import Block
from pallas_kernels.ops.attention.ampere.stream import Stream, fold
from pallas_kernels.ops.attention.mosaic_softmax import QueriesAsRows
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.attention.route import Grid, Route
from pallas_kernels.ops.attention.softmax import OnlineSoftmax, Rows
from pallas_kernels.ops.attention.visibility import Blocking

_QUERIES, _KEYS, _VALUES = ((name, f"d_{name}") for name in ("query", "key", "value"))
_FLOAT16_ROOM = 2.0**-15


@dataclasses.dataclass(frozen=True)
class TangentConfig:
    block_q: int
    block_k: int
    warpgroups: int
    stages: int

    @property
    def blocking(self) -> Blocking:
        return Blocking(self.block_q, self.block_k)

    def scratch(self, problem: AttentionProblem) -> dict[str, Any]:
        rings = operands.allocate(problem, filter(problem.has, _KEYS + _VALUES), self.block_k, self.stages)
        return operands.allocate(problem, filter(problem.has, _QUERIES), self.block_q) | rings


def tangent(problem: AttentionProblem, config: TangentConfig, chip: Chip, inputs: Arrays) -> Arrays:
    grid = Grid.of(problem, config.blocking, chip, problem.heads, 1)
    return query_tiles.launch(_body, problem, config, chip, grid, inputs, problem.outputs)


class _WholeSums(QueriesAsRows):
    """Each step divides by its rows' sums."""

    def sum(self, block: jax.Array) -> jax.Array:
        return super().sum(block).sum(1)


class _Product(NamedTuple):
    """Some weights times the values, and the sum of those weights as the tensor cores took them."""

    weighted: jax.Array
    row_sum: jax.Array

    def plus(self, algorithm: mma.Algorithm, weights: jax.Array, values: Tile) -> "_Product":
        total = mma.product(algorithm, weights, values, self.weighted, row_sums=True)
        weighted, row_sum = mma.split_row_sums(total)
        return _Product(weighted, self.row_sum + row_sum)


class _Sums(NamedTuple):
    rows: Rows
    mean: jax.Array
    plain: _Product
    """With the weights p."""
    centred: _Product
    """With the weights p (t - mean). Its `weighted` also has p dv."""
    unit: jax.Array | None
    """In float16, what `centred` is divided by, so that its weights cannot overflow. It is usually 1."""


def _body(
    problem: AttentionProblem,
    config: TangentConfig,
    algorithm: mma.Algorithm,
    grid: Grid,
    threads: ThreadBlock,
    refs: dict[str, Ref],
    scratch: dict[str, Ref],
) -> None:
    batch, head, number = grid.place_of(threads.number)
    route = Route.of(problem, config.blocking, refs, batch, head, number)
    tile = Block(problem, config.blocking, threads, refs, batch, head, number * config.block_q, 0).holding([])

    def block_of(step: jax.Array) -> Block:
        return tile.moved(first_key=route.block(step) * tile.keys)

    stream = Stream(threads, scratch, block_of, route.stop, operands.fetch)
    online = OnlineSoftmax(problem, _WholeSums())
    for name in filter(problem.has, _QUERIES):
        operands.fetch(tile, name, Tile.of(scratch[name]))
    in_flight = 2 * config.stages - 2  # Keys and values take turns, as in the forward pass.
    for turn in range(in_flight + 1):
        stream.fetch(_VALUES if turn % 2 else _KEYS, route.start + turn // 2)

    def absorb(step: jax.Array, sums: _Sums, *, partial: bool) -> _Sums:
        def multiply(query: str, key: str, total: jax.Array | None = None) -> jax.Array:
            return mma.product(algorithm, tile.left(Tile.of(scratch[query])), stream.tile(key, step).T, total)

        threads.wait(in_flight)
        stream.fetch(_VALUES, step + config.stages - 1)
        dots, d_dots = multiply("query", "key"), layouts.full(tile.shape, 0.0)
        for pair in (("d_query", "key"), ("query", "d_key")):
            d_dots = multiply(*pair, d_dots) if all(map(problem.has, pair)) else d_dots
        threads.wait(in_flight)
        stream.fetch(_KEYS, step + config.stages)
        return _add(online, algorithm, stream, step, sums, (dots, d_dots), partial=partial)

    rows = tile.shape[0]
    zeros = layouts.full((rows,), 0.0)
    nothing = _Product(layouts.full((rows, operands.width(problem, "value")), 0.0), zeros)
    unit = layouts.full((rows,), 1.0) if problem.dtype == jnp.float16 else None
    empty = _Sums(Rows(layouts.full((rows,), -jnp.inf), zeros), zeros, nothing, nothing, unit)
    sums = fold(route, absorb, empty)
    threads.wait()  # The queries are still on their way if there was no step.
    d_out, d_log_sum = _results(online, tile, sums)
    operands.store(tile, refs["d_out"], d_out.astype(problem.dtype))
    if "d_log_sum" in problem.outputs:
        operands.store_per_row(tile, refs["d_log_sum"], d_log_sum)


def _add(
    online: OnlineSoftmax,
    algorithm: mma.Algorithm,
    stream: Stream,
    step: jax.Array,
    sums: _Sums,
    products: tuple[jax.Array, jax.Array],
    *,
    partial: bool,
) -> _Sums:
    problem, block, (dots, d_dots) = online.problem, stream.block(step), products
    found = scores.from_dots(problem, block, dots, partial=partial)
    rows, weights, rescale = online.update(sums.rows, found.values, partial=partial)
    d_scores = scores.tangents(problem, block, found, d_dots)
    if partial or problem.has_unbounded_scores:  # That of a hidden score may be NaN.
        d_scores = jnp.where(weights == 0, 0.0, d_scores)
    shift = _ratio(online.layout.sum(weights * (d_scores - block.spread(sums.mean))), rows.row_sum)
    mean = sums.mean + shift
    weights = scores.drop(problem, block, weights)
    d_weights, narrow = weights * (d_scores - block.spread(mean)), weights.astype(problem.dtype)
    plain = online.scaled(sums.plain, rescale)
    kept, moved, unit = rescale, sums.mean - mean, sums.unit
    if unit is not None:
        earlier = unit * rescale
        unit = jnp.maximum(jnp.maximum(earlier, abs(d_weights).max(1) * _FLOAT16_ROOM), 1.0)
        kept, moved = earlier / unit, moved / unit
        weights, d_weights = online.scaled((weights, d_weights), 1 / unit)
    centred: _Product = jax.tree.map(jnp.add, online.scaled(sums.centred, kept), online.scaled(plain, moved))

    values = stream.tile("value", step)
    centred = centred.plus(algorithm, d_weights.astype(problem.dtype), values)
    if problem.has("d_value"):
        left = narrow if unit is None else weights.astype(problem.dtype)
        weighted = mma.product(algorithm, left, stream.tile("d_value", step), centred.weighted)
        centred = centred._replace(weighted=weighted)
    return _Sums(rows, mean, plain.plus(algorithm, narrow, values), centred, unit)


def _results(online: OnlineSoftmax, tile: Block, sums: _Sums) -> tuple[jax.Array, jax.Array]:
    problem, (row_max, row_sum, _) = online.problem, sums.rows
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
    return jnp.where(layouts.spread(row_max, d_out.shape, 0) == -jnp.inf, 0.0, d_out), d_log_sum


def _ratio(total: jax.Array, row_sum: jax.Array | None) -> jax.Array:
    """Zero in a row that has no weight yet."""
    assert row_sum is not None
    return total / jnp.where(row_sum == 0, 1.0, row_sum)
