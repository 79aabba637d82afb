"""The tangent on `mma`. As in the forward pass, each thread block keeps a tile of queries."""

import dataclasses
from typing import Any

import jax

from pallas_kernels.backends.mosaic.ampere import mma
from pallas_kernels.backends.mosaic.ampere.thread_block import ThreadBlock
from pallas_kernels.backends.mosaic.ampere.tiles import Tile
from pallas_kernels.backends.mosaic.common import layouts
from pallas_kernels.backends.mosaic.common.indexing import Ref
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention.ampere import operands, query_tiles
from pallas_kernels.ops.attention.ampere.block import Block
from pallas_kernels.ops.attention.ampere.stream import KeysAndValues, Stream, fold
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.attention.route import Grid, Route
from pallas_kernels.ops.attention.tangent import sums
from pallas_kernels.ops.attention.tangent.sums import KEYS, QUERIES, VALUES, Product, Sums
from pallas_kernels.ops.attention.visibility import Blocking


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
        rings = operands.allocate(problem, filter(problem.has, KEYS + VALUES), self.block_k, self.stages)
        return operands.allocate(problem, filter(problem.has, QUERIES), self.block_q) | rings


def tangent(problem: AttentionProblem, config: TangentConfig, chip: Chip, inputs: Arrays) -> Arrays:
    grid = Grid.of(problem, config.blocking, chip, problem.heads, 1)
    return query_tiles.launch(_body, problem, config, chip, grid, inputs, problem.outputs)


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
    for name in filter(problem.has, QUERIES):
        operands.fetch(tile, name, Tile.of(scratch[name]))
    pipeline = KeysAndValues(stream, KEYS, VALUES, config.stages)
    pipeline.prefetch(route.start)

    def absorb(step: jax.Array, before: Sums, *, partial: bool) -> Sums:
        def multiply(query: str, key: str, total: jax.Array | None = None) -> jax.Array:
            return mma.product(algorithm, tile.left(Tile.of(scratch[query])), stream.tile(key, step).T, total)

        pipeline.wait_for_keys(step)
        dots, d_dots = multiply("query", "key"), layouts.full(tile.shape, 0.0)
        for pair in sums.moving_dots(problem):
            d_dots = multiply(*pair, d_dots)
        pipeline.wait_for_values(step)
        found, weights = sums.update(problem, stream.block(step), before, dots, d_dots, partial=partial)
        centred = plus(found.centred, weights.centred, step)
        if problem.has("d_value"):
            weighted = mma.product(
                algorithm, weights.of_d_value, stream.tile("d_value", step), centred.weighted
            )
            centred = centred._replace(weighted=weighted)
        return found._replace(plain=plus(found.plain, weights.plain, step), centred=centred)

    def plus(before: Product, weights: jax.Array, step: jax.Array) -> Product:
        total = mma.product(algorithm, weights, stream.tile("value", step), before.weighted, row_sums=True)
        weighted, row_sum = mma.split_row_sums(total)
        return Product(weighted, before.row_sum + row_sum)

    found = fold(route, absorb, sums.empty(problem, tile.shape[0], operands.width(problem, "value")))
    threads.wait()  # The queries are still on their way if there was no step.
    d_out, d_log_sum = sums.results(problem, tile, found)
    operands.store(tile, refs["d_out"], d_out)
    if "d_log_sum" in problem.outputs:
        operands.store_per_row(tile, refs["d_log_sum"], d_log_sum)
