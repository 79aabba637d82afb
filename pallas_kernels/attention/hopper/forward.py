"""The forward pass: a persistent kernel whose consumers each own 64 queries of a tile.

A step issues two products together: this block's scores, and the last block's weights times its values.
Consumers take turns, so that one's softmax runs under another's products. The pipeline never drains between
tiles: a tile's first step carries the last product of the tile before, and then stores that one.

ptxas lifts the wait for the second product above most of the softmax, which is faster than holding it down.
All exponentials stay on the special-function unit, as a polynomial would lengthen each consumer's chain.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.attention import scores
from pallas_kernels.attention.hopper import pages, schedule, sequences, sides
from pallas_kernels.attention.hopper.schedule import Queue, Schedule, Work
from pallas_kernels.attention.hopper.sides import RegisterBlock
from pallas_kernels.attention.plan import make_plan, most_partial_blocks
from pallas_kernels.attention.problem import AttentionProblem
from pallas_kernels.attention.visibility import Blocking
from pallas_kernels.dispatch.interface import Arrays
from pallas_kernels.hardware.chip import Chip
from pallas_kernels.hardware.hopper import layouts, mma, sync, tiles
from pallas_kernels.hardware.hopper.basics import WARPGROUP_ROWS, Ref
from pallas_kernels.hardware.hopper.boxes import align_rows
from pallas_kernels.hardware.hopper.launch import launch, scratch_bytes, specialise
from pallas_kernels.hardware.hopper.ring import Ring
from pallas_kernels.hardware.hopper.tiles import Tile

type Place = tuple[jax.Array, jax.Array, jax.Array]
"""Batch, head and block number."""


@dataclasses.dataclass(frozen=True)
class ForwardConfig:
    block_q: int
    """64 for each consumer."""
    block_k: int
    stages: int
    heads_at_once: int

    @property
    def consumers(self) -> int:
        return self.block_q // WARPGROUP_ROWS

    @property
    def blocking(self) -> Blocking:
        return Blocking(self.block_q, self.block_k)


class Scratch(NamedTuple):
    queries: Ring
    keys: Ring
    values: Ring
    bias: Ring | None
    out: Ref
    mailbox: Ring


def allocate(problem: AttentionProblem, config: ForwardConfig, chip: Chip) -> Scratch | None:
    """The roomiest scratch that fits: a second query slot if possible, and whole rows of the output."""
    ring = functools.partial(tiles.allocate_ring, dtype=problem.dtype, consumers=config.consumers)
    for query_stages, out_columns in ((2, problem.value_dim), (1, problem.value_dim), (1, 128), (1, 64)):
        scratch = Scratch(
            queries=ring(query_stages, config.block_q, problem.dim),
            keys=pages.allocate_ring(
                problem, "key", config.stages, config.block_k, consumers=config.consumers
            ),
            values=pages.allocate_ring(
                problem, "value", config.stages, config.block_k, consumers=config.consumers
            ),
            bias=sides.allocate_bias(problem, config.blocking, config.stages, config.consumers),
            out=tiles.allocate(config.consumers, WARPGROUP_ROWS, out_columns, problem.dtype),
            mailbox=schedule.allocate_mailbox(config.consumers),
        )
        if scratch_bytes(scratch) <= chip.scratch_bytes:
            return scratch
    return None


def forward(problem: AttentionProblem, config: ForwardConfig, chip: Chip, inputs: Arrays) -> Arrays:
    plan = make_plan(problem, inputs, config.blocking, at_least=1)
    sizes = {"batch": problem.batch, "head": problem.heads, "tile": pl.cdiv(problem.queries, config.block_q)}
    order = Schedule.cached(
        sizes,
        chip.cores,
        config.heads_at_once,
        minor=sides.most_shared_axis(problem),
        by_cost=schedule.costs_differ(plan),
    )
    rows = {"query": config.block_q, "key": config.block_k, "value": config.block_k}
    if problem.has("page_table"):
        arrays = pages.prepare(problem, inputs, config.block_k)
    else:
        arrays = sequences.prepare(inputs, rows, cleaned=("value",))
    arrays |= sides.prepare(problem, inputs, config.blocking) | order.tables(plan)
    padded = {
        name: jax.ShapeDtypeStruct((*spec.shape[:2], sizes["tile"] * config.block_q), spec.dtype)
        for name, spec in problem.outputs.items()
    } | {"out": jax.eval_shape(align_rows, problem.outputs["out"])}

    def body(refs: dict[str, Ref], scratch: Scratch) -> None:
        shared = (problem, config, refs, scratch, Queue(order, refs, scratch.mailbox))
        specialise(
            _Producer(*shared).run,
            lambda consumer: _Consumer(*shared, consumer, sync.Turns(consumer, config.consumers)).run(),
            consumers=config.consumers,
        )

    results = launch(
        body,
        arrays,
        padded,
        allocate(problem, config, chip),
        name="attention_forward",
        chip=chip,
        blocks=order.blocks,
        warpgroups=config.consumers + 1,
        sums=order.counter(),
    )
    return {name: results[name][..., : spec.shape[-1]] for name, spec in problem.outputs.items()}


@dataclasses.dataclass(frozen=True)
class _Role:
    problem: AttentionProblem
    config: ForwardConfig
    refs: dict[str, Ref]
    scratch: Scratch
    queue: Queue


class _Producer(_Role):
    """Item i of the value ring belongs to item i - 1 of the key ring. The first one is never used."""

    def run(self) -> None:
        zero = jnp.int32(0)
        tile_count, (items, last) = self.queue.produce(self._tile, (zero, (zero, zero, zero)))
        self._load("value", self.scratch.values, items, last)
        self.scratch.queries.close(tile_count)
        self.scratch.keys.close(items)
        self.scratch.values.close(items + 1)
        if self.scratch.bias:
            self.scratch.bias.close(items)
        self.queue.close(tile_count)

    def _tile(self, number: jax.Array, work: Work, carry: tuple[jax.Array, Place]) -> tuple[jax.Array, Place]:
        key_head = lax.div(work.head, jnp.int32(self.problem.group))

        def load_step(step: jax.Array, carry: tuple[jax.Array, Place]) -> tuple[jax.Array, Place]:
            item, behind = carry
            block = self.queue.block(work, step)
            self._load("key", self.scratch.keys, item, (work.batch, key_head, block))
            self._load("value", self.scratch.values, item, behind)

            @pl.when(step == 0)
            def _() -> None:
                self._load("query", self.scratch.queries, number, (work.batch, work.head, work.tile))

            if self.scratch.bias:
                corner = (work.tile * self.config.block_q, block * self.config.block_k)
                sides.load_bias(self.refs["bias"], self.scratch.bias, item, (work.batch, work.head, *corner))
            return item + 1, (work.batch, key_head, block)

        return lax.fori_loop(jnp.int32(0), work.visits.total, load_step, carry)

    def _load(self, name: str, ring: Ring, item: jax.Array, place: Place) -> None:
        slot, barrier = ring.acquire(item)
        sequences.load(self.refs, name, Tile.of(ring.data, slot), place, barrier)


class _Softmax(NamedTuple):
    """A consumer's rows between two steps. `out` still lacks the product of `weights`."""

    item: jax.Array
    top: jax.Array
    total: jax.Array
    """Of the weights so far, in eight columns that are only summed at the end."""
    weights: jax.Array
    out: mma.Accumulator


@dataclasses.dataclass(frozen=True)
class _Consumer(_Role):
    index: jax.Array
    turns: sync.Turns

    def run(self) -> None:
        zero = jnp.int32(0)
        nothing = _Softmax(
            item=zero,
            top=layouts.full((WARPGROUP_ROWS,), 0.0),
            total=layouts.full((WARPGROUP_ROWS, 8), 0.0),
            weights=layouts.full((WARPGROUP_ROWS, self.config.block_k), 0.0, self.problem.dtype),
            out=self._zeros(),
        )
        state, place = self.queue.consume(self._tile, (nothing, (zero, zero, zero)))
        out = mma.wait(self._start_values(state))
        self.scratch.values.release(state.item)
        self._store(place, state, out)
        tiles.wait_for_stores()

    def _tile(self, number: jax.Array, work: Work, carry: tuple[_Softmax, Place]) -> tuple[_Softmax, Place]:
        before, place = carry
        self.scratch.queries.wait(number)

        values, running = self._scores(number, work, jnp.int32(0), before, partial=True)
        top = values.max(1)
        weights, total = self._weigh(work, jnp.int32(0), values, scores.finite(top))
        out = mma.wait(running)
        self.scratch.values.release(before.item)
        pl.when(number > 0)(lambda: self._store(place, before, out))
        state = _Softmax(before.item + 1, top, total, weights.astype(self.problem.dtype), self._zeros())

        first_full = jnp.int32(1)
        if most_partial_blocks(self.problem, self.config.blocking) > 1:
            first_full = jnp.maximum(work.visits.partial, 1)
            masked_step = functools.partial(self._step, number, work, partial=True)
            state = lax.fori_loop(jnp.int32(1), first_full, masked_step, state)
        step = functools.partial(self._step, number, work, partial=False)
        return lax.fori_loop(first_full, work.visits.total, step, state), (work.batch, work.head, work.tile)

    def _step(
        self, number: jax.Array, work: Work, step: jax.Array, state: _Softmax, *, partial: bool
    ) -> _Softmax:
        values, running = self._scores(number, work, step, state, partial=partial)
        top = jnp.maximum(state.top, values.max(1))
        safe_top = scores.finite(top) if partial or self.problem.has_unbounded_scores else top
        shrink = scores.exponential(self.problem, state.top, safe_top)
        weights, total = self._weigh(work, step, values, safe_top)
        total += state.total * layouts.spread(shrink, total.shape, 0)
        out = mma.wait(running)
        self.scratch.values.release(state.item)
        out *= layouts.spread(shrink, out.shape, 0)
        return _Softmax(state.item + 1, top, total, weights.astype(self.problem.dtype), mma.accumulator(out))

    def _scores(
        self, number: jax.Array, work: Work, step: jax.Array, state: _Softmax, *, partial: bool
    ) -> tuple[jax.Array, mma.Accumulator]:
        """Issues a step's products. Returns its scores, and the output that is still being added to."""
        queries, keys = self.scratch.queries, self.scratch.keys
        block = self._block(work, step).prefetched()
        depth = mma.padded_depth(self.problem.dim, self.problem.dtype)
        rows = Tile.of(queries.data, queries.slot(number), depth)
        columns = Tile.of(keys.data, keys.wait(state.item), depth).T
        self.turns.wait()
        dots = mma.start(rows.row_band(self.index * WARPGROUP_ROWS, WARPGROUP_ROWS), columns)
        out = self._start_values(state)
        self.turns.hand_over()
        finished = mma.wait(dots, pending=1)
        keys.release(state.item)
        pl.when(step == work.visits.total - 1)(lambda: queries.release(number))
        block = block.with_bias(self.scratch.bias, state.item, self.index)
        if self.scratch.bias:
            tiles.fence()  # or the next copy could overtake loads that are still under way
            self.scratch.bias.release(state.item)
        return scores.from_dots(self.problem, block, finished, partial=partial).values, out

    def _start_values(self, state: _Softmax) -> mma.Accumulator:
        ring = self.scratch.values
        return mma.start(
            state.weights, Tile.of(ring.data, ring.wait(state.item), state.out.shape[1]), state.out
        )

    def _weigh(
        self, work: Work, step: jax.Array, values: jax.Array, top: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        weights = scores.exponential(self.problem, values, layouts.spread(top, values.shape, 0))
        return scores.drop(self.problem, self._block(work, step), weights), layouts.fold_columns(weights)

    def _store(self, place: Place, state: _Softmax, out: jax.Array) -> None:
        batch, head, _ = place
        block = self._rows(place, jnp.int32(0))
        factor, statistics = scores.normalise(self.problem, block, state.top, state.total.sum(1))
        out = (out * layouts.spread(factor, out.shape, 0)).astype(self.problem.dtype)
        staging = Tile.of(self.scratch.out, self.index)
        staging.write_through(out, self.refs["out"], (batch, block.first_row, head, 0), rows_axis=1)
        for name in statistics if self.problem.keeps_statistics else ():
            self.refs[name][batch, head, pl.ds(block.first_row, WARPGROUP_ROWS)] = statistics[name]

    def _block(self, work: Work, step: jax.Array) -> RegisterBlock:
        return self._rows(
            (work.batch, work.head, work.tile), self.queue.block(work, step) * self.config.block_k
        )

    def _rows(self, place: Place, first_key: jax.Array) -> RegisterBlock:
        batch, head, tile = place
        first_query = tile * self.config.block_q + self.index * WARPGROUP_ROWS
        return RegisterBlock(
            self.problem, self.config.blocking, self.refs, batch, head, first_query, first_key
        )

    def _zeros(self) -> mma.Accumulator:
        return mma.zeros(WARPGROUP_ROWS, self.refs["out"].shape[-1])
