"""The decode kernel: a block streams one split of one key head's cache past one pack of queries.

One warp keeps the rings full, and one warpgroup does a step's products and softmax in turn: with so few
queries that takes less time than the keys need to arrive. Neighbouring blocks take the same split of
neighbouring heads, so together they read whole runs of memory.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backends.mosaic.common import layouts
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, Ref, divide
from pallas_kernels.backends.mosaic.tma import tiles
from pallas_kernels.backends.mosaic.tma.ring_buffer import Ring
from pallas_kernels.backends.mosaic.tma.tiles import Tile
from pallas_kernels.backends.mosaic.tma.warp_specialization import specialise
from pallas_kernels.ops.attention import cache, scores
from pallas_kernels.ops.attention.hopper import pages
from pallas_kernels.ops.attention.hopper.decode import merge, pack_gqa
from pallas_kernels.ops.attention.hopper.decode.pack_gqa import Pack, PackBlock, Partial
from pallas_kernels.ops.attention.hopper.decode.products import Products
from pallas_kernels.ops.attention.hopper.decode.stream_k import Segment, Split
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.attention.softmax import Rows

_REDUCTION_BYTES_PER_COLUMN = 128


@dataclasses.dataclass(frozen=True)
class DecodeConfig:
    pack: int
    """Query rows (tokens times grouped heads) in a tile."""
    block_k: int
    stages: int
    splits: int
    """Split-KV: the equal parts that the batch's keys are cut into. With 0, each sequence stays whole.

    Where the bits are fixed, it is the parts of each sequence.
    """

    def all_splits(self, problem: AttentionProblem) -> int:
        return self.splits * problem.batch if problem.has_fixed_bits else self.splits


class Scratch(NamedTuple):
    rings: tuple[Ring, ...]
    """Of the keys and of the values. A latent cache has only the first."""
    queries: Ref
    weights: Ref


def allocate(problem: AttentionProblem, config: DecodeConfig) -> Scratch:
    rings = tuple(
        pages.allocate_ring(problem, name, config.stages, config.block_k, consumers=1)
        for name in cache.stored_names(problem)
    )
    products = Products(problem)
    queries = tiles.allocate(1, config.pack, problem.dim, products.dtype("key"))
    weights = tiles.allocate(products.weight_parts, config.pack, config.block_k, products.dtype("value"))
    return Scratch(rings, queries, weights)


def reduction_bytes(config: DecodeConfig) -> int:
    return _REDUCTION_BYTES_PER_COLUMN * config.pack


def run(problem: AttentionProblem, config: DecodeConfig, refs: dict[str, Ref], scratch: Scratch) -> None:
    shared = (problem, config, refs, scratch, *place(problem, config, refs))
    specialise(Producer(*shared).run, lambda _: _Consumer(*shared).run(), consumers=1)


def place(
    problem: AttentionProblem, config: DecodeConfig, refs: dict[str, Ref], slack: int = 0
) -> tuple[Split, jax.Array]:
    """This block's split, and the number of its pack."""
    number, pack = divide(lax.axis_index("block"), pack_gqa.count_packs(problem, config.pack))
    return Split(problem, refs, config.block_k, config.splits, number, slack), pack


@dataclasses.dataclass(frozen=True)
class Role[S]:
    problem: AttentionProblem
    config: DecodeConfig
    refs: dict[str, Ref]
    scratch: S
    split: Split
    pack_number: jax.Array

    def pack(self, segment: Segment, axis: int = 1) -> Pack:
        return Pack(self.problem, self.refs, self.config.pack, segment.batch, self.pack_number, axis)


class Producer(Role[Any]):
    def run(self) -> None:
        items = self.split.for_each_segment(self._segment)
        for ring in self.scratch.rings:
            ring.close(items)

    def _segment(self, segment: Segment, item: jax.Array) -> jax.Array:
        head = self.pack(segment).key_head

        def load(
            block: jax.Array, state: tuple[jax.Array, jax.Array | None]
        ) -> tuple[jax.Array, jax.Array | None]:
            item, located = state
            first, located_next = block * self.config.block_k, self._pages(segment, block + 1)
            for name, ring in zip(cache.stored_names(self.problem), self.scratch.rings, strict=True):
                slot, barrier = ring.acquire(item)
                if located is None:
                    Tile.of(ring.data, slot).load(
                        self.refs[name], (segment.batch, first, head, 0), barrier, rows_axis=1
                    )
                else:
                    pages.load_pieces(
                        self.refs[name], Tile.of(ring.data, slot), located, first, head, barrier
                    )
            return item + 1, located_next

        start = (item, self._pages(segment, segment.first_block))
        return lax.fori_loop(segment.first_block, segment.stop_block, load, start)[0]

    def _pages(self, segment: Segment, block: jax.Array) -> jax.Array | None:
        """A piece that no query sees comes from the nearest page that one does, so no other page is read."""
        if not self.problem.has("page_table"):
            return None
        starts = pages.piece_starts(self.refs, block * self.config.block_k, self.config.block_k)
        nearest = jnp.maximum(jnp.minimum(starts, segment.high - 1), segment.low)
        return pages.look_up(self.refs, segment.batch, nearest)


class _Consumer(Role[Scratch]):
    @property
    def products(self) -> Products:
        return Products(self.problem)

    def run(self) -> None:
        self.split.for_each_segment(self._segment)

    def _segment(self, segment: Segment, item: jax.Array) -> jax.Array:
        pack, products = self.pack(segment), self.products
        block = PackBlock(pack, self.config.block_k).fetching(along_keys=False)
        value_scale = products.sequence_scale(pack, "value")
        factor = products.stage_queries(pack, self.scratch.queries)
        plgpu.commit_smem()

        rows = pack_gqa.online_softmax(self.problem).empty(
            pack_gqa.per_column(pack.width, -jnp.inf), layouts.full((WARPGROUP_ROWS, pack.width), 0.0)
        )
        nothing = rows, layouts.full((products.out_rows, pack.width), 0.0)
        step = functools.partial(self._step, segment, block, factor)
        item, (rows, out) = lax.fori_loop(segment.first_block, segment.stop_block, step, (item, nothing))
        if value_scale is not None:  # That of an empty sequence may hold anything.
            out *= jnp.where(segment.low < segment.high, value_scale, 0.0)
        partial = Rows(rows.row_max, *jax.tree.map(lambda x: x.sum(0), rows[1:])), out
        if self.config.splits:
            merge.store_partial(pack, segment, self.split.number, partial, products.out_dims(pack.width))
        else:
            pack.store_results(partial, products.out_dims(pack.width))
        return item

    def _step(
        self,
        segment: Segment,
        block: PackBlock,
        factor: jax.Array | None,
        number: jax.Array,
        state: tuple[jax.Array, Partial],
    ) -> tuple[jax.Array, Partial]:
        problem, keys, (item, (rows, out)) = self.problem, self.scratch.rings[0], state
        block = dataclasses.replace(block, first_key=number * block.keys).fetching(along_keys=True)
        scales = self.products.token_scales(block, segment.low, segment.high)

        dots = self.products.dots(Tile.of(keys.data, keys.wait(item)), self.scratch.queries)
        if not cache.is_latent(problem):
            keys.release(item, fence=keys.data.dtype.itemsize == 1)
        dots = _times(_times(dots, factor, axis=1), scales.get("key"), axis=0)
        values = scores.from_dots(problem, block, dots, partial=True).values

        # This reduction makes the warps meet, so none still reads the last step's weights, or these queries.
        softmax = pack_gqa.online_softmax(problem)
        rows, weights, rescale = softmax.update(rows, values, partial=True)
        rows = softmax.add_rounded(rows, weights, problem.dtype)

        weights = _times(scores.drop(problem, block, weights), scales.get("value"), axis=0)
        return item + 1, (rows, self._add_values(segment, block, item, weights, softmax.scaled(out, rescale)))

    def _add_values(
        self, segment: Segment, block: PackBlock, item: jax.Array, weights: jax.Array, out: jax.Array
    ) -> jax.Array:
        ring = self.scratch.rings[-1]
        self.products.stage_weights(weights, self.scratch.weights)
        slot = ring.slot(item) if cache.is_latent(self.problem) else ring.wait(item)
        values = Tile.of(ring.data, slot, self.products.out_rows)
        # A weight of zero would not stop a NaN in an unused slot.
        low, high = segment.low - block.first_key, segment.high - block.first_key
        pl.when((low > 0) | (high < block.keys))(lambda: values.keep_rows(low, high))
        plgpu.commit_smem()
        out = self.products.add_weighted(out, values, self.scratch.weights)
        ring.release(item, fence=values.dtype.itemsize == 1)
        return out


def _times(matrix: jax.Array, factor: jax.Array | None, axis: int = 0) -> jax.Array:
    """`factor` is absent, a scalar, or a vector that runs along `axis`."""
    if factor is None:
        return matrix
    return matrix * (layouts.spread(factor, matrix.shape, axis) if factor.ndim else factor)
