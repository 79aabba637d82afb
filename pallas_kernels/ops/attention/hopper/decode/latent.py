"""The decode kernel for a latent cache with many heads, which is bound by arithmetic.

A pack of 64 fills wgmma's rows. Its output is too wide for one warpgroup's registers, so two each own half
of the value columns. The first makes the scores and the softmax, and hands the second its weights through
shared memory. The factors that rescale the output go ahead of them, so that the second warpgroup rescales
under the first's exponentials, and the first under the second's product.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backends.mosaic.common import gather_scatter, layouts
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, Ref
from pallas_kernels.backends.mosaic.hopper import mma
from pallas_kernels.backends.mosaic.tma import tiles
from pallas_kernels.backends.mosaic.tma.fence import proxy_fence
from pallas_kernels.backends.mosaic.tma.ring_buffer import Ring
from pallas_kernels.backends.mosaic.tma.tiles import Tile
from pallas_kernels.backends.mosaic.tma.warp_specialization import specialise
from pallas_kernels.ops.attention import cache, scores
from pallas_kernels.ops.attention.hopper import pages
from pallas_kernels.ops.attention.hopper.accumulate import STRIP, rescaled_if_moved
from pallas_kernels.ops.attention.hopper.decode import mainloop, merge
from pallas_kernels.ops.attention.hopper.decode.mainloop import DecodeConfig, Producer, Role
from pallas_kernels.ops.attention.hopper.decode.pack_gqa import Pack, PackBlock, Partial
from pallas_kernels.ops.attention.hopper.decode.stream_k import Segment
from pallas_kernels.ops.attention.mosaic_softmax import QueriesAsRows
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.attention.softmax import OnlineSoftmax, Rows, finite

PACK = WARPGROUP_ROWS
_VALUE_DIMS = (256, 384, 512)
"""Each half is whole chunks, and one product."""
_SLACK = 8
"""Storing and merging partial results of this width takes about as long as so many blocks of keys."""


class Scratch(NamedTuple):
    rings: tuple[Ring]
    queries: Ref
    queries_landed: Ref
    weights: Ring
    factors: Ring
    """These two have one slot each, and lead from the first warpgroup to the second."""


def suits(problem: AttentionProblem) -> bool:
    """With one key head, a pack's queries are neighbours in memory, and so are its outputs."""
    is_plain = problem.kv_heads == 1 and not problem.has("key_scale") and not problem.for_gradients
    return cache.is_latent(problem) and is_plain and problem.value_dim in _VALUE_DIMS


def takes(problem: AttentionProblem, config: DecodeConfig) -> bool:
    return suits(problem) and config.pack == PACK


def allocate(problem: AttentionProblem, config: DecodeConfig) -> Scratch:
    handed_over = functools.partial(Ring.allocate, stages=1, copies=1, consumers=1)
    return Scratch(
        (pages.allocate_ring(problem, "key", config.stages, config.block_k, consumers=2),),
        tiles.allocate(1, PACK, problem.dim, problem.dtype),
        plgpu.Barrier(num_arrivals=tiles.chunk_count(problem.dim, problem.dtype)),
        handed_over(tiles.allocate(1, PACK, config.block_k, problem.dtype)),
        handed_over(plgpu.SMEM((PACK,), jnp.float32)),
    )


def run(problem: AttentionProblem, config: DecodeConfig, refs: dict[str, Ref], scratch: Scratch) -> None:
    shared = (problem, config, refs, scratch, *mainloop.place(problem, config, refs, _SLACK))
    specialise(
        Producer(*shared).run,
        lambda index: lax.cond(index == 0, _Leader(*shared).run, _Follower(*shared).run),
        consumers=2,
        registers=(232, 40),
    )


class _Half(Role[Scratch]):
    """What both warpgroups do with their value columns."""

    first_column: int

    @property
    def softmax(self) -> OnlineSoftmax:
        return OnlineSoftmax(self.problem, QueriesAsRows())

    @property
    def columns(self) -> int:
        return self.problem.value_dim // 2

    def add_values(self, out: jax.Array, weights: Tile | jax.Array, item: jax.Array) -> jax.Array:
        (ring,) = self.scratch.rings
        values = Tile.of(ring.data, ring.slot(item)).column_band(self.first_column, self.columns)
        out = mma.wait(mma.start(weights, values, mma.accumulator(out)))
        ring.release(item, fence=False)
        return out

    def store(self, pack: Pack, segment: Segment, out: jax.Array, factor: jax.Array) -> None:
        """A whole sequence is finished here, which saves its partial results their trip through memory."""
        width = self.problem.value_dim

        def put(name: str, first: jax.Array, x: jax.Array) -> None:
            start, size = (first + pack.first_row) * width, (pack.stored_rows - pack.first_row, self.columns)
            gather_scatter.scatter_rows(self.refs[name], start + self.first_column, width, size, x)

        def finished() -> None:
            result = self.softmax.scaled(out, factor).astype(self.problem.dtype)
            put("out", pack.first_token * self.problem.heads, result)

        self.either(segment, finished, lambda: put("outs", merge.slot_start(pack, self.split.number), out))

    def either(self, segment: Segment, if_whole: Callable[[], None], if_split: Callable[[], None]) -> None:
        if not self.config.splits:
            return if_whole()
        lax.cond(segment.first_split == segment.last_split, if_whole, if_split)


class _Leader(_Half):
    first_column = 0

    def run(self) -> None:
        self.split.for_each_segment(self._segment)
        for ring in (self.scratch.weights, self.scratch.factors):
            ring.close(1)

    def _segment(self, segment: Segment, item: jax.Array) -> jax.Array:
        pack = self.pack(segment, axis=0)
        corner = (pack.first_token * self.problem.heads + pack.first_row, 0)
        plgpu.commit_smem()  # No warp may still wait for the last queries.
        Tile.of(self.scratch.queries).load(
            self.refs["query"], corner, self.scratch.queries_landed, rows_axis=0
        )
        block = PackBlock(pack, self.config.block_k).fetching(along_keys=False)
        plgpu.barrier_wait(self.scratch.queries_landed)

        rows = self.softmax.empty(layouts.full((PACK,), -jnp.inf), layouts.full((PACK, STRIP), 0.0))
        nothing = item, (rows, layouts.full((PACK, self.columns), 0.0))
        step = functools.partial(self._step, segment, block)
        item, (rows, out) = lax.fori_loop(segment.first_block, segment.stop_block, step, nothing)

        row_sum = rows.row_sum.sum(1)
        factor, statistics = self.softmax.normalise(PackBlock(pack), rows.row_max, row_sum)
        self._post(factor)
        self.store(pack, segment, out, factor)

        def finished() -> None:
            for name, x in statistics.items():
                pack.store_statistic(name, x)

        self.either(
            segment, finished, lambda: merge.store_rows(pack, self.split.number, Rows(rows.row_max, row_sum))
        )
        if self.config.splits:
            merge.note_splits(pack, segment, self.split.number)
        return item

    def _step(
        self, segment: Segment, block: PackBlock, number: jax.Array, state: tuple[jax.Array, Partial]
    ) -> tuple[jax.Array, Partial]:
        problem, (ring,), (item, (rows, out)) = self.problem, self.scratch.rings, state
        block = dataclasses.replace(block, first_key=number * block.keys).fetching(along_keys=True)
        depth = mma.padded_depth(problem.dim, problem.dtype)
        keys = Tile.of(ring.data, ring.wait(item), depth)
        dots = mma.wait(mma.start(Tile.of(self.scratch.queries, 0, depth), keys.T))
        values = scores.from_dots(problem, block, dots, partial=True).values

        row_max = jnp.maximum(rows.row_max, values.max(1))
        self._post(self.softmax.rescale(rows.row_max, finite(row_max)))
        rows, weights, rescale = self.softmax.update_to(row_max, rows, values, partial=True)
        weights = weights.astype(problem.dtype)

        # A weight of zero would not stop a NaN in an unused slot.
        low, high = segment.low - block.first_key, segment.high - block.first_key

        @pl.when((low > 0) | (high < block.keys))
        def clear_unused() -> None:
            plgpu.commit_smem()  # Every warp has its scores.
            keys.column_band(0, problem.value_dim).keep_rows(low, high)
            plgpu.commit_smem()

        _, written = self.scratch.weights.acquire(1)
        Tile.of(self.scratch.weights.data).write(weights)
        proxy_fence()
        plgpu.barrier_arrive(written)
        return item + 1, (rows, self.add_values(rescaled_if_moved(self.softmax, out, rescale), weights, item))

    def _post(self, factor: jax.Array) -> None:
        _, written = self.scratch.factors.acquire(1)
        self.scratch.factors.data[...] = factor
        plgpu.barrier_arrive(written)


class _Follower(_Half):
    """It starts by releasing its two slots, so that the leader need not count what has passed through."""

    @property
    def first_column(self) -> int:  # type: ignore[override]
        return self.columns

    def run(self) -> None:
        for ring in (self.scratch.weights, self.scratch.factors):
            ring.release(0, fence=False)
        self.split.for_each_segment(self._segment)

    def _segment(self, segment: Segment, item: jax.Array) -> jax.Array:
        nothing = item, layouts.full((PACK, self.columns), 0.0)
        item, out = lax.fori_loop(segment.first_block, segment.stop_block, self._step, nothing)
        self.store(self.pack(segment, axis=0), segment, out, self._receive())
        return item

    def _step(self, _: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        (item, out), weights = state, self.scratch.weights
        self.scratch.rings[0].wait(item)
        out = rescaled_if_moved(self.softmax, out, self._receive())
        out = mma.value(
            mma.Accumulator(*mma.pinned([mma.accumulator(out)]))
        )  # Before it waits for the weights.
        out = self.add_values(out, Tile.of(weights.data, weights.wait(0)), item)
        weights.release(0, fence=False)
        return item + 1, out

    def _receive(self) -> jax.Array:
        self.scratch.factors.wait(0)
        factor = layouts.load_vector(self.scratch.factors.data, 0)
        self.scratch.factors.release(0, fence=False)  # No copy writes here.
        return factor
