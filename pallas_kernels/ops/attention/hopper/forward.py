"""The forward pass: a persistent kernel whose consumers each own 64 queries of a tile.

A step issues two products together: this block's scores, and the last block's weights times its values.
Consumers ping-pong, so that one's softmax runs under another's products. The pipeline never drains between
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

from pallas_kernels.backends.mosaic.common import layouts
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, Ref, divide
from pallas_kernels.backends.mosaic.common.launch import launch, scratch_bytes
from pallas_kernels.backends.mosaic.hopper import mma, ping_pong
from pallas_kernels.backends.mosaic.tma import tiles
from pallas_kernels.backends.mosaic.tma.ring_buffer import Ring
from pallas_kernels.backends.mosaic.tma.tiles import Tile
from pallas_kernels.backends.mosaic.tma.warp_specialization import specialise
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.padding import align_rows
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention import scores
from pallas_kernels.ops.attention.hopper import auxiliary, pages, prompts, schedule, sequences
from pallas_kernels.ops.attention.hopper.accumulate import (
    STRIP,
    Accumulation,
    Sums,
    out_columns,
    sums_in_product,
)
from pallas_kernels.ops.attention.hopper.auxiliary import RegisterBlock
from pallas_kernels.ops.attention.hopper.schedule import Queue, Schedule, Work
from pallas_kernels.ops.attention.hopper.sequences import Place
from pallas_kernels.ops.attention.plan import make_plan, most_partial_blocks
from pallas_kernels.ops.attention.problem import OUTPUT, AttentionProblem
from pallas_kernels.ops.attention.softmax import Rows, keys_between_promotions
from pallas_kernels.ops.attention.visibility import Blocking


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
    bias: auxiliary.NoBias
    out: Ref
    work: Ring
    """Its buffer also holds the ones of `sums_in_product`."""
    edge: Ref | None


def allocate(problem: AttentionProblem, config: ForwardConfig, chip: Chip) -> Scratch | None:
    """The roomiest scratch that fits: a second query slot, and a slot of whole rows for each output."""
    ring = functools.partial(tiles.allocate_ring, dtype=problem.dtype, consumers=config.consumers)
    whole = problem.value_dim
    apart = [(2, 2, whole)] if "out_error" in problem.outputs else []
    for query_stages, out_slots, staged in (*apart, (2, 1, whole), (1, 1, whole), (1, 1, 128), (1, 1, 64)):
        scratch = Scratch(
            queries=ring(query_stages, config.block_q, problem.dim),
            keys=pages.allocate_ring(
                problem, "key", config.stages, config.block_k, consumers=config.consumers
            ),
            values=pages.allocate_ring(
                problem, "value", config.stages, config.block_k, consumers=config.consumers
            ),
            bias=auxiliary.allocate_bias(problem, config.blocking, config.stages, config.consumers),
            out=tiles.allocate(out_slots * config.consumers, WARPGROUP_ROWS, staged, problem.dtype),
            work=schedule.allocate_pipeline(config.consumers, mma.ONES_SHAPE),
            edge=pages.allocate_edge(problem, config.block_k),
        )
        if scratch_bytes(scratch) <= chip.scratch_bytes:
            return scratch
    return None


def forward(problem: AttentionProblem, config: ForwardConfig, chip: Chip, inputs: Arrays) -> Arrays:
    """With `query_rows`, `inputs` has the outputs too, and the kernel fills in its sequences' rows."""
    is_mixed = problem.has("query_rows")
    if is_mixed:
        order, tables = prompts.schedule(problem, inputs, config.blocking, chip.cores)
    else:
        order, tables = schedule_tiles(problem, inputs, config.blocking, config.heads_at_once, chip)
    rows = {"query": config.block_q, "key": config.block_k, "value": config.block_k}
    arrays = sequences.prepare(inputs, rows, cleaned=() if problem.has("page_table") else ("value",))
    arrays |= {"page_table": inputs["page_table"]} if problem.has("page_table") else {}
    arrays |= {**auxiliary.prepare(problem, inputs, config.blocking), **tables}
    padded = stored_outputs(problem, config.blocking)
    if keys_between_promotions(problem):
        shape = (order.blocks, config.consumers, WARPGROUP_ROWS, STRIP + out_columns(problem))
        padded["spill"] = jax.ShapeDtypeStruct(shape, jnp.float32)

    def body(refs: dict[str, Ref], scratch: Scratch) -> None:
        parts = (order, refs, scratch.work)
        queue = prompts.PromptQueue(*parts, problem, config.blocking) if is_mixed else Queue(*parts)
        shared = (problem, config, refs, scratch, queue)
        specialise(
            _Producer(*shared).run,
            lambda consumer: _Consumer(
                *shared, consumer, ping_pong.PingPong(consumer, config.consumers)
            ).run(),
            consumers=config.consumers,
        )

    results = launch(
        body,
        arrays,
        {} if is_mixed else padded,
        allocate(problem, config, chip),
        name="attention_forward",
        chip=chip,
        blocks=order.blocks,
        warpgroups=config.consumers + 1,
        sums=order.counter(),
        updates=prompts.as_stored(problem, inputs) if is_mixed else None,
        scatters=is_mixed,
    )
    return prompts.as_given(problem, inputs, results) if is_mixed else given_outputs(problem, results)


def schedule_tiles(
    problem: AttentionProblem, inputs: Arrays, blocking: Blocking, heads_at_once: int, chip: Chip
) -> tuple[Schedule, dict[str, jax.Array]]:
    """Of the tiles of queries, and the tables from which a kernel reads it."""
    sizes = {
        "batch": problem.batch,
        "head": problem.heads,
        "tile": pl.cdiv(problem.queries, blocking.queries),
    }
    plan = make_plan(problem, inputs, blocking, at_least=1)
    minor, by_cost = auxiliary.most_shared_axis(problem), schedule.costs_differ(plan)
    order = Schedule.cached(sizes, chip.cores, heads_at_once, minor=minor, by_cost=by_cost)
    return order, order.tables(plan)


def stored_outputs(problem: AttentionProblem, blocking: Blocking) -> dict[str, jax.ShapeDtypeStruct]:
    """Statistics in whole tiles, and matrices in aligned rows of the output's dtype."""
    queries = pl.align_to(problem.queries, blocking.queries)

    def stored(spec: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        if spec.ndim == 4:
            return jax.eval_shape(align_rows, spec.update(dtype=problem.dtype))
        return spec.update(shape=(*spec.shape[:2], queries))

    return {name: stored(spec) for name, spec in problem.outputs.items()}


def given_outputs(problem: AttentionProblem, results: Arrays) -> Arrays:
    """From `stored_outputs`."""
    return {
        name: lax.bitcast_convert_type(results[name][..., : spec.shape[-1]], spec.dtype)
        for name, spec in problem.outputs.items()
    }


@dataclasses.dataclass(frozen=True)
class _Role:
    problem: AttentionProblem
    config: ForwardConfig
    refs: dict[str, Ref]
    scratch: Scratch
    queue: Queue

    def has_work(self, items: jax.Array) -> jax.Array | bool:
        """A mixed batch may leave a block without any tile."""
        return items > 0 if self.problem.has("query_rows") else True

    def _depth(self, name: str) -> int:
        """The columns that the products may read."""
        return mma.padded_depth(self.refs[name].shape[-1], self.problem.dtype)


class _Producer(_Role):
    """Item i of the value ring belongs to item i - 1 of the key ring. The first one is never used."""

    def run(self) -> None:
        zero = jnp.int32(0)
        tile_count, (items, last) = self.queue.produce(self._tile, (zero, (zero, zero, zero)))
        pl.when(self.has_work(items))(lambda: self._load("value", self.scratch.values, items, last))
        self.scratch.queries.close(tile_count)
        self.scratch.keys.close(items)
        self.scratch.values.close(items + jnp.int32(self.has_work(items)))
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

            corner = (work.tile * self.config.block_q, block * self.config.block_k)
            self.scratch.bias.load(self.refs, item, (work.batch, work.head, *corner))
            return item + 1, (work.batch, key_head, block)

        return lax.fori_loop(jnp.int32(0), work.visits.total, load_step, carry)

    def _load(self, name: str, ring: Ring, item: jax.Array, place: Place) -> None:
        slot, barrier = ring.acquire(item)
        columns = None if name != "query" and self.problem.has("page_table") else self._depth(name)
        tile, (batch, head, block) = Tile.of(ring.data, slot, columns), place
        if name == "value" and self.scratch.edge is not None:
            corner = (batch, block * tile.rows, head)
            pages.load_values(self.problem, self.refs, tile, corner, barrier, self.scratch.edge)
        else:
            sequences.load(self.refs, name, tile, place, barrier)


type _State = tuple[jax.Array, Sums]
"""The blocks of keys so far, and the sums."""


@dataclasses.dataclass(frozen=True)
class _Consumer(_Role):
    index: jax.Array
    ping_pong: ping_pong.PingPong

    @property
    def accumulation(self) -> Accumulation:
        return Accumulation(self.problem)

    @property
    def ones(self) -> Ref | None:
        return self.scratch.work.data if sums_in_product(self.problem) else None

    def run(self) -> None:
        if self.ones is not None:
            mma.write_ones(self.ones, self.problem.dtype)
        zero = jnp.int32(0)
        weights = layouts.full((WARPGROUP_ROWS, self.config.block_k), 0.0, self.problem.dtype)
        nothing = Sums(self.accumulation.no_rows(), weights, mma.accumulator(self.accumulation.no_out()))
        (item, sums), place = self.queue.consume(self._tile, ((zero, nothing), (zero, zero, zero)))

        @pl.when(self.has_work(item))
        def _() -> None:
            self._store(place, sums.rows, self._end_values(item, self._start_values(item, sums)))

        tiles.wait_for_stores()

    def _tile(self, number: jax.Array, work: Work, carry: tuple[_State, Place]) -> tuple[_State, Place]:
        ((item, before), place), zero, accumulation = carry, jnp.int32(0), self.accumulation
        self.scratch.queries.wait(number)

        values, running = self._scores(number, work, zero, item, before, partial=True)
        rows, weights, _ = self._weigh(work, zero, accumulation.no_rows(), values, partial=True)
        out = self._end_values(item, running)
        pl.when(number > 0)(lambda: self._store(place, before.rows, out))
        state = item + 1, accumulation.narrowed(rows, weights, accumulation.no_out())

        steps = self._promoted_steps if keys_between_promotions(self.problem) else self._steps
        return steps(number, work, jnp.int32(1), work.visits.total, state), (work.batch, work.head, work.tile)

    def _promoted_steps(
        self, number: jax.Array, work: Work, first: jax.Array, end: jax.Array, state: _State
    ) -> _State:
        length = pl.cdiv(keys_between_promotions(self.problem) or 0, self.config.block_k)
        runs, _ = divide(end - first + length - 1, length)
        spill = self.refs["spill"].at[lax.axis_index("block"), self.index]

        def run(index: jax.Array, state: _State) -> _State:
            start = first + index * length
            item, sums = self._steps(number, work, start, jnp.minimum(start + length, end), state)
            return item, self.accumulation.promoted(sums, spill, index == 0, index == runs - 1)

        return lax.fori_loop(jnp.int32(0), runs, run, state)

    def _steps(
        self, number: jax.Array, work: Work, first: jax.Array, end: jax.Array, state: _State
    ) -> _State:
        first_full = first
        if most_partial_blocks(self.problem, self.config.blocking) > 1:
            first_full = jnp.maximum(work.visits.partial, first)
            if keys_between_promotions(self.problem):
                first_full = jnp.minimum(first_full, end)
            masked_step = functools.partial(self._step, number, work, partial=True)
            state = lax.fori_loop(first, first_full, masked_step, state)
        return lax.fori_loop(
            first_full, end, functools.partial(self._step, number, work, partial=False), state
        )

    def _step(
        self, number: jax.Array, work: Work, step: jax.Array, state: _State, *, partial: bool
    ) -> _State:
        (item, sums), accumulation = state, self.accumulation
        values, running = self._scores(number, work, step, item, sums, partial=partial)
        if partial or not accumulation.speculates:
            rows, weights, rescale = self._weigh(work, step, sums.rows, values, partial=partial)
            out = accumulation.softmax.scaled(self._end_values(item, running), rescale)
            sums = accumulation.narrowed(rows, weights, out)
        else:
            weights = accumulation.softmax.stale_weights(values, sums.rows.row_max)
            sums = accumulation.checked(sums.rows, values, weights, self._end_values(item, running))
        return item + 1, sums

    def _scores(
        self, number: jax.Array, work: Work, step: jax.Array, item: jax.Array, sums: Sums, *, partial: bool
    ) -> tuple[jax.Array, mma.Accumulator]:
        """Issues a step's products. Returns its scores, and the output that is still being added to."""
        queries, keys = self.scratch.queries, self.scratch.keys
        block = self._block(work, step).prefetched()
        depth = self._depth("query")
        rows = Tile.of(queries.data, queries.slot(number), depth)
        columns = Tile.of(keys.data, keys.wait(item), depth).T
        self.ping_pong.wait()
        dots = mma.start(rows.row_band(self.index * WARPGROUP_ROWS, WARPGROUP_ROWS), columns)
        out = self._start_values(item, sums)
        self.ping_pong.hand_over()
        finished = mma.wait(dots, pending=1)
        keys.release(item, fence=False)
        pl.when(step == work.visits.total - 1)(lambda: queries.release(number, fence=False))
        block = self.scratch.bias.fetched(block, item, self.index)
        self.scratch.bias.release(item)
        return scores.from_dots(self.problem, block, finished, partial=partial).values, out

    def _start_values(self, item: jax.Array, sums: Sums) -> mma.Accumulator:
        ring = self.scratch.values
        values = Tile.of(ring.data, ring.wait(item), self.refs["out"].shape[-1])
        return mma.start(sums.weights, values, sums.out, ones=self.ones)

    def _end_values(self, item: jax.Array, running: mma.Accumulator) -> jax.Array:
        out = mma.wait(running)
        self.scratch.values.release(item, fence=False)
        return out

    def _weigh(
        self, work: Work, step: jax.Array, rows: Rows, values: jax.Array, *, partial: bool
    ) -> tuple[Rows, jax.Array, jax.Array]:
        rows, weights, rescale = self.accumulation.softmax.update(rows, values, partial=partial)
        return rows, scores.drop(self.problem, self._block(work, step), weights), rescale

    def _store(self, place: Place, rows: Rows, out: jax.Array) -> None:
        (batch, head, _), block = place, self._rows(place, jnp.int32(0))
        consumers = self.config.consumers
        for name, x in self.accumulation.finish(block, rows, out).items():
            has_own_slot = name == "out_error" and self.scratch.out.shape[0] > consumers
            staging = Tile.of(self.scratch.out, self.index + has_own_slot * consumers)
            if self.problem.has("query_rows"):
                prompts.store(block, name, x, staging)
            elif name in OUTPUT:
                x = lax.bitcast_convert_type(x, staging.dtype)
                corner = batch, block.first_row, head, 0
                staging.write_through(x, self.refs[name], corner, rows_axis=1, is_free=has_own_slot)
            else:
                self.refs[name][batch, head, pl.ds(block.first_row, WARPGROUP_ROWS)] = x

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
