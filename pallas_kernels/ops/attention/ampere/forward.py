"""The forward pass: each thread block keeps a tile of queries, and runs an online softmax over its keys.

Decoding is the same kernel. A tile's rows then come from several heads of a group, so that their keys are
read once (pack GQA), and several blocks divide a tile's keys, so a small batch fills the chip (split-KV).

A latent cache's values are columns of its keys' tile. They are too many for the registers of one warpgroup.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.backends.mosaic.ampere import mma, unpack
from pallas_kernels.backends.mosaic.ampere.thread_block import ThreadBlock
from pallas_kernels.backends.mosaic.ampere.tiles import WARP_ROWS, Tile
from pallas_kernels.backends.mosaic.common import layouts
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_WARPS, Ref, divide
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention import cache, scores, softmax, split_kv
from pallas_kernels.ops.attention.ampere import operands, quantized, query_tiles
from pallas_kernels.ops.attention.ampere.block import Block
from pallas_kernels.ops.attention.ampere.stream import KeysAndValues, Stream, fold
from pallas_kernels.ops.attention.mosaic_softmax import FusedSoftmax, QueriesAsRows
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.attention.route import Grid, Route
from pallas_kernels.ops.attention.softmax import OnlineSoftmax, Rows
from pallas_kernels.ops.attention.visibility import Blocking

_FRESH_SUMS = 4096
"""The elements of a product that starts from zero: 32 registers a thread."""
_KEYS, _VALUES = ("key", "key_scale"), ("value", "value_scale")


@dataclasses.dataclass(frozen=True)
class ForwardConfig:
    block_q: int
    """The rows of a tile. With 16, each warp takes them all, and a quarter of every block's keys."""
    block_k: int
    warpgroups: int
    stages: int
    heads_per_tile: int = 1
    key_splits: int = 1

    @property
    def blocking(self) -> Blocking:
        return Blocking(self.block_q // self.heads_per_tile, self.block_k)

    @property
    def parts(self) -> int:
        """The softmaxes into which a row is split."""
        return self.key_splits * (WARPGROUP_WARPS if self.block_q == WARP_ROWS else 1)

    def scratch(self, problem: AttentionProblem) -> dict[str, Any]:
        rings = operands.allocate(problem, cache.stored_names(problem), self.block_k, self.stages)
        scales = quantized.allocate(problem, self.block_k, self.stages)
        return operands.allocate(problem, ["query"], self.block_q) | rings | scales


def forward(problem: AttentionProblem, config: ForwardConfig, chip: Chip, inputs: Arrays) -> Arrays:
    heads = problem.kv_heads * -(-problem.group // config.heads_per_tile)
    grid = Grid.of(problem, config.blocking, chip, heads, config.key_splits)
    specs = problem.outputs if config.parts == 1 else split_kv.partial_specs(problem, config.parts)
    found = query_tiles.launch(_body, problem, config, chip, grid, inputs, specs)
    return found if config.parts == 1 else split_kv.merge(problem, inputs, found)


class _Sums(NamedTuple):
    rows: Rows
    weighted: jax.Array


@dataclasses.dataclass(frozen=True)
class _Accumulation:
    """The softmax and the second product."""

    problem: AttentionProblem
    algorithm: mma.Algorithm
    is_whole: bool
    """Whether the rows are finished here, and not split."""

    @property
    def is_fused(self) -> bool:
        """Its sums are off by a factor that only its own `factors` undo, given plain 16-bit weights."""
        is_plain = self.problem.dtype.itemsize == 2 and not cache.varies_by_token(self.problem, "value")
        return self.is_whole and is_plain

    @property
    def sums_in_product(self) -> bool:
        return not self.problem.dropout_rate if self.is_fused else softmax.sums_rounded(self.problem)

    @property
    def promotes(self) -> bool:
        """Whether each product starts from zero, and is added outside the tensor cores, a band at a time."""
        return self.problem.has("value_scale") or softmax.keys_between_promotions(self.problem) is not None

    @property
    def online(self) -> OnlineSoftmax:
        if self.is_fused:
            return FusedSoftmax(self.problem, QueriesAsRows(), self.sums_in_product)
        return OnlineSoftmax(self.problem, QueriesAsRows())

    def empty(self, block: Block) -> _Sums:
        rows, columns = block.shape[0], operands.width(self.problem, "value") // block.value_parts
        state = self.online.empty(layouts.full((rows,), -jnp.inf), layouts.full((rows, mma.STRIP), 0.0))
        state = state._replace(rounded_sum=layouts.full((rows,), 0.0)) if self.sums_in_product else state
        return _Sums(state, layouts.full((rows, columns), 0.0))

    def add(self, sums: _Sums, dots: jax.Array, stream: Stream, step: jax.Array, *, partial: bool) -> _Sums:
        problem, block = self.problem, stream.block(step)
        found = scores.from_dots(problem, block, dots, partial=partial)
        rows, weights, rescale = self.online.update(sums.rows, found.values, partial=partial)
        weights, columns = scores.drop(problem, block, weights), sums.weighted.shape[1]
        values = block.right(stream.tile(cache.stored_names(problem)[-1], step))
        values = values.column_band(block.value_part * columns, columns)
        bands = []
        for group, (start, count) in enumerate(quantized.groups(problem, "value", block.value_parts)):
            left, factor = quantized.for_values(block, weights, stream, step, group)
            width = _FRESH_SUMS // len(left) if self.promotes else count
            for first in range(start, start + count, width):
                band = values.column_band(first, min(width, start + count - first))
                earlier = self.online.scaled(sums.weighted[:, first : first + band.columns], rescale)
                has_sums = first == 0 and self.sums_in_product
                total = mma.product(
                    self.algorithm, left, band, None if self.promotes else earlier, row_sums=has_sums
                )
                if has_sums:
                    total, rounded_sum = mma.split_row_sums(total)
                    rows = rows._replace(rounded_sum=jnp.add(rows.rounded_sum, rounded_sum))  # type: ignore[arg-type]
                if self.promotes:
                    total = earlier + (total if factor is None else self.online.scaled(total, factor))
                    mma.scheduling_barrier()
                bands.append(total)
        return _Sums(rows, jnp.concatenate(bands, axis=1))

    def results(self, block: Block, sums: _Sums) -> dict[str, jax.Array]:
        rows, weighted = sums.rows, unpack.in_order(sums.weighted, self.problem.inputs["value"].dtype)
        rows = rows if rows.row_sum is None else rows._replace(row_sum=rows.row_sum.sum(1))
        # A row without keys may have met NaN in values that only other rows see.
        weighted = jnp.where(layouts.spread(rows.row_max, weighted.shape, 0) == -jnp.inf, 0.0, weighted)
        if self.is_whole:
            return self.online.finish(block, rows, weighted)
        return {name: getattr(rows, name) for name in softmax.row_fields(self.problem)} | {
            "weighted": weighted
        }


def _body(
    problem: AttentionProblem,
    config: ForwardConfig,
    algorithm: mma.Algorithm,
    grid: Grid,
    threads: ThreadBlock,
    refs: dict[str, Ref],
    scratch: dict[str, Ref],
) -> None:
    batch, pack, part = grid.place_of(threads.number)
    number, split = divide(part, config.key_splits)
    route = Route.of(problem, config.blocking, refs, batch, pack, number)
    route = route.part(split, config.key_splits) if config.key_splits > 1 else route
    kv_head, within = divide(pack, grid.heads // problem.kv_heads)
    corner = batch, kv_head * problem.group + within * config.heads_per_tile, number * config.blocking.queries
    tile = Block(problem, config.blocking, threads, refs, *corner, 0, config.heads_per_tile).holding([])

    def block_of(step: jax.Array) -> Block:
        return tile.moved(first_key=route.block(step) * tile.keys)

    stream = Stream(threads, scratch, block_of, route.stop, quantized.fetch)
    accumulation, queries = _Accumulation(problem, algorithm, config.parts == 1), Tile.of(scratch["query"])

    pipeline, is_latent = KeysAndValues(stream, _KEYS, _VALUES, config.stages), cache.is_latent(problem)
    operands.fetch(tile, "query", queries)
    if is_latent:
        for ahead in range(config.stages - 1):
            stream.fetch(_KEYS, route.start + ahead)
    else:
        pipeline.prefetch(route.start)

    def absorb_latent(step: jax.Array, sums: _Sums, *, partial: bool) -> _Sums:
        threads.sync()  # The last step's products have read the slot.
        stream.fetch(_KEYS, step + config.stages - 1)
        threads.wait(config.stages - 1)
        dots = quantized.dots(algorithm, queries, stream, step)
        return accumulation.add(sums, dots, stream, step, partial=partial)

    def absorb(step: jax.Array, sums: _Sums, *, partial: bool) -> _Sums:
        pipeline.wait_for_keys(step)
        dots = quantized.dots(algorithm, queries, stream, step)
        pipeline.wait_for_values(step)
        return accumulation.add(sums, dots, stream, step, partial=partial)

    sums = fold(route, absorb_latent if is_latent else absorb, accumulation.empty(tile))
    if is_latent and config.stages == 1:
        threads.commit()
    threads.wait()  # The queries are still on their way if there was no step.
    split = split * WARPGROUP_WARPS + tile.warps() if tile.splits_warps else split
    for name, result in accumulation.results(tile, sums).items():
        store = operands.store if name in query_tiles.MATRICES else operands.store_per_row
        store(tile, refs[name], result, split)
