"""The backward kernels: a tile stays in shared memory while the other operands stream past it.

A dKV kernel keeps a tile of keys, and can make all three gradients from five products. dK and dV add up in
registers, and each step adds its share of dQ to global memory. Scores are held transposed, with keys as rows,
so that they feed the next products straight from registers.

In a dQ kernel the roles swap, and the same code adds up dQ in registers.

Shared memory bounds a step before the tensor cores do, so overlapping one step with the next gains nothing.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backends.mosaic.common import layouts
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, Index, Ref
from pallas_kernels.backends.mosaic.hopper import mma
from pallas_kernels.backends.mosaic.tma import tiles
from pallas_kernels.backends.mosaic.tma.tiles import Tile
from pallas_kernels.backends.mosaic.tma.warp_specialization import specialise
from pallas_kernels.core.chip import Chip
from pallas_kernels.ops.attention import mosaic_tables, scores
from pallas_kernels.ops.attention.backward import ROWS
from pallas_kernels.ops.attention.hopper import sequences
from pallas_kernels.ops.attention.hopper.auxiliary import RegisterBlock
from pallas_kernels.ops.attention.hopper.backward import dq_share, gradients, maxima
from pallas_kernels.ops.attention.hopper.backward.dq_accumulator import DqAccumulator, NoDqAccumulator
from pallas_kernels.ops.attention.hopper.backward.plan import (
    CONSUMERS,
    TILE,
    GradientKernel,
    Scratch,
    converts_dq,
    held_columns,
    prefetches_dq,
    width,
)
from pallas_kernels.ops.attention.hopper.schedule import Queue, Schedule, Work
from pallas_kernels.ops.attention.plan import most_partial_blocks
from pallas_kernels.ops.attention.problem import AttentionProblem

type Progress = tuple[jax.Array, tuple[Any, Any]]
"""The streamed blocks so far, and the totals of the two gradients in registers."""


def body(
    problem: AttentionProblem,
    kernel: GradientKernel,
    order: Schedule,
    chip: Chip,
    refs: dict[str, Ref],
    scratch: Scratch,
) -> None:
    accumulator = NoDqAccumulator()
    if converts_dq(problem, kernel, chip):
        accumulator = DqAccumulator(scores.late_scale(problem), order, chip, refs, CONSUMERS)
    shared = (problem, kernel, refs, scratch, Queue(order, refs, scratch.work), accumulator)

    def consume(index: jax.Array) -> None:
        group = gradients.Warpgroup(problem, kernel, refs, scratch, index)
        _Consumer(*shared, group, *gradients.in_registers(group), dq_share.share_of(group)).run()

    specialise(_Producer(*shared).run, consume, consumers=CONSUMERS, assist=accumulator.assist)


@dataclasses.dataclass(frozen=True)
class _Role:
    problem: AttentionProblem
    kernel: GradientKernel
    refs: dict[str, Ref]
    scratch: Scratch
    queue: Queue
    accumulator: NoDqAccumulator

    def _each_head[C](self, work: Work, body: Callable[[jax.Array, C], C], carry: C) -> C:
        """One query head streams past after another, so that neighbouring tiles meet it in L2."""
        count = self.kernel.heads_per_tile
        if count == 1:
            return body(work.head, carry)
        return lax.fori_loop(work.head * count, (work.head + 1) * count, body, carry)

    def _staged_row(self, name: str, slot: Index) -> Ref:
        """One of `ROWS`, for the streamed queries in a slot."""
        return self.scratch.work.data.at[slot, pl.ds(ROWS.index(name) * self.kernel.block, self.kernel.block)]


class _Producer(_Role):
    def run(self) -> None:
        tile_count, items = self.queue.produce(self._tile, jnp.int32(0))
        for name, ring in self.scratch.rings.items():
            ring.close(tile_count if name in self.kernel.resident else items)
        self.scratch.bias.close(items)
        self.queue.close(tile_count)

    def _tile(self, number: jax.Array, work: Work, items: jax.Array) -> jax.Array:
        def load_resident() -> None:
            for name in self.kernel.resident:
                self._load(name, number, work.batch, work.head * self.kernel.heads_per_tile, work.tile)

        def load_step(head: jax.Array, step: jax.Array, item: jax.Array) -> jax.Array:
            self._stream(work, head, self.queue.block(work, step), item)
            pl.when(item == items)(load_resident)  # after the first block, whose slot comes free sooner
            return item + 1

        def load_head(head: jax.Array, item: jax.Array) -> jax.Array:
            return lax.fori_loop(jnp.int32(0), work.visits.total, functools.partial(load_step, head), item)

        self.accumulator.before_tile(work)
        pl.when(work.visits.total == 0)(load_resident)
        return self._each_head(work, load_head, items)

    def _stream(self, work: Work, head: jax.Array, block: jax.Array, item: jax.Array) -> None:
        kernel, first = self.kernel, block * self.kernel.block
        slot, barrier = self._load(kernel.streamed[0], item, work.batch, head, block)
        for name in ROWS if kernel.by_keys else ():
            source, mode = self.refs[name].at[work.batch, head, pl.ds(first, kernel.block)], plgpu.OOBFillMode
            plgpu.copy_gmem_to_smem(
                source, self._staged_row(name, slot), barrier, oob_mode=mode.PROMISE_IN_BOUNDS
            )
        self._load(kernel.streamed[1], item, work.batch, head, block)
        corner = (first, work.tile * TILE) if kernel.by_keys else (work.tile * TILE, first)
        self.scratch.bias.load(self.refs, item, (work.batch, head, *corner))

    def _load(
        self, name: str, item: jax.Array, batch: jax.Array, query_head: jax.Array, block: jax.Array
    ) -> tuple[Index, Ref]:
        ring = self.scratch.rings[name]
        head = lax.div(query_head, jnp.int32(self.problem.group)) if name in ("key", "value") else query_head
        slot, barrier = ring.acquire(item)
        sequences.load(self.refs, name, Tile.of(ring.data, slot), (batch, head, block), barrier)
        return slot, barrier


@dataclasses.dataclass(frozen=True)
class _Consumer(_Role):
    group: gradients.Warpgroup
    d_value: gradients.NoGradient
    d_own: gradients.NoGradient
    """dK, or in a dQ kernel dQ."""
    share: dq_share.NoShare
    values: jax.Array | None = None
    """This tile's `held_columns`, in steps that need no mask."""

    def run(self) -> None:
        self.accumulator.begin()
        self.queue.consume(self._tile, jnp.int32(0))
        self.accumulator.end()

    def _tile(self, number: jax.Array, work: Work, items: jax.Array) -> jax.Array:
        rings, prefetched = self.scratch.rings, self.share.prefetch(work)
        for name in self.kernel.resident:
            rings[name].wait(number)
        self.share.begin_tile(number, prefetched)
        nothing = items, (self.d_value.zeros(), self.d_own.zeros())
        items, totals = self._each_head(work, functools.partial(self._head, number, work), nothing)
        for name in self.kernel.resident[len(self.share.held) :]:
            rings[name].release(number)

        self.share.end_tile()
        for gradient, total in zip((self.d_value, self.d_own), totals, strict=True):
            gradient.store(total, work, self.group.own_rows(self.share.staging(number)))
        self.accumulator.after_tile(work, later_stores=len(self.kernel.in_registers))
        tiles.wait_for_stores()
        for name in self.share.held:
            rings[name].release(number)
        return items

    def _head(self, number: jax.Array, work: Work, head: jax.Array, progress: Progress) -> Progress:
        def step(consumer: _Consumer, partial: bool, step: jax.Array, progress: Progress) -> Progress:
            corner = (self.group.first_row(work), self.queue.block(work, step) * self.kernel.block)
            block = RegisterBlock(self.problem, self.kernel.blocking, self.refs, work.batch, head, *corner)
            return consumer._step(number, block.prefetched(), progress, partial=partial)

        first_full = jnp.int32(0)
        if most_partial_blocks(self.problem, self.kernel.blocking):
            first_full = work.visits.partial
            progress = lax.fori_loop(jnp.int32(0), first_full, functools.partial(step, self, True), progress)
        held = held_columns(self.problem, self.kernel)
        values = self.group.own_rows(self.group.operand("value", number, held)).read() if held else None
        full_step = functools.partial(step, dataclasses.replace(self, values=values), False)
        return lax.fori_loop(first_full, work.visits.total, full_step, progress)

    def _step(
        self, number: jax.Array, block: RegisterBlock, progress: Progress, *, partial: bool
    ) -> Progress:
        """The second streamed operand is released as soon as dV has read it, or at once without dV."""
        item, (d_value, d_own) = progress
        first, second = (self.scratch.rings[name] for name in self.kernel.streamed)
        before, after = (self.d_own, gradients.NoGradient())[:: 1 if self.d_value.products else -1]

        earlier = self.share.earlier(block) if prefetches_dq(self.problem) else None
        weights, d_scores = self._recompute(number, item, block, partial=partial)
        d_value = self.d_value.start(d_value, weights, item)
        d_query = self.share.start(number, item, d_scores)
        if earlier is None:  # after the fence in `start`, which would wait for the loads
            earlier = self.share.earlier(block)
        d_own = before.start(d_own, d_scores, item)
        d_query = self.share.wait(d_query, pending=before.products)
        second.release(item, fence=False)
        d_own = after.start(d_own, d_scores, item)
        self.share.add(block, d_query, earlier)  # while the last product runs
        mma.drain()
        # A dKV kernel read the statistics by ordinary loads. Its share of dQ has fenced since.
        first.release(item, fence=self.kernel.by_keys and not self.kernel.adds_queries)
        self.scratch.bias.release(item)
        return item + 1, (d_value, d_own)

    def _recompute(
        self, number: jax.Array, item: jax.Array, block: RegisterBlock, *, partial: bool
    ) -> tuple[jax.Array, jax.Array | None]:
        """The left operands: the probabilities after dropout and, if needed, the dot products' gradient."""
        problem, kernel, products = self.problem, self.kernel, []
        for which, name in enumerate(kernel.streamed):
            self.scratch.rings[name].wait(item)
            if which < len(kernel.resident):
                products.append(self._start_dots(kernel.resident[which], number, name, item))
        has_maxima = maxima.any_left(problem, self._row_ref("row_max", block, item))
        has_registers = kernel.block <= 64 and self.values is None
        early = self._row("log2_sum", block, item) if has_registers else None
        dots = mma.wait(products[0][-1], pending=sum(map(len, products[1:])))
        block = self.scratch.bias.fetched(block, item, self.group.index)
        scored = scores.from_dots(problem, block, dots, partial=partial)
        values = maxima.subtracted(scored.values, has_maxima, lambda: self._row("row_max", block, item))
        log2_sum = self._row("log2_sum", block, item) if early is None else early
        weights, d_scores = scores.probabilities(problem, values, log2_sum), None
        if kernel.needs_score_gradient:
            d_weights, delta = mma.wait(products[1][-1]), self._row("delta", block, item)
            d_bias, d_dots = scores.gradients(problem, block, scored, weights, d_weights, delta)
            self.group.add_bias_gradient(block, d_bias)
            mosaic_tables.add_gradients(problem, block, scored, weights, d_weights, delta)
            d_scores = d_dots.astype(problem.dtype)
        return scores.after_dropout(problem, block, weights).astype(problem.dtype), d_scores

    def _start_dots(
        self, resident: str, number: jax.Array, streamed: str, item: jax.Array
    ) -> list[mma.Accumulator]:
        """One for each group of products. The last has the sum."""
        group, depth = self.group, mma.padded_depth(width(self.problem, resident), self.problem.dtype)
        left = group.own_rows(group.operand(resident, number, depth))
        right = group.operand(streamed, item, depth)
        if resident != "value" or self.values is None:
            return [mma.start(left, right.T)]
        held = min(self.values.shape[1], depth)
        first = mma.start(self.values[:, :held], right.column_band(0, held).T)
        left, right = (x.column_band(held, depth - held) for x in (left, right))
        return [first] if held == depth else [first, mma.start(left, right.T, first)]

    def _row(self, name: str, block: RegisterBlock, item: jax.Array) -> jax.Array:
        """One of `ROWS`, spread over the block."""
        row = layouts.load_vector(self._row_ref(name, block, item), block.query_axis)
        return layouts.spread(lax.bitcast_convert_type(row, jnp.float32), block.shape, block.query_axis)

    def _row_ref(self, name: str, block: RegisterBlock, item: jax.Array) -> Ref:
        if self.kernel.by_keys:
            return self._staged_row(name, self.scratch.rings["query"].slot(item))
        return self.refs[name].at[block.batch, block.head, pl.ds(block.first_row, WARPGROUP_ROWS)]
