"""The tangent on wgmma. As in the forward pass, each consumer owns 64 queries of a tile.

A step has six products and two sums to rescale, so the consumers overlap without a schedule.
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
from pallas_kernels.backends.mosaic.hopper import mma
from pallas_kernels.backends.mosaic.tma import tiles
from pallas_kernels.backends.mosaic.tma.ring_buffer import Ring
from pallas_kernels.backends.mosaic.tma.tiles import Tile
from pallas_kernels.backends.mosaic.tma.warp_specialization import specialise
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention.hopper import auxiliary, forward, schedule, sequences
from pallas_kernels.ops.attention.hopper.accumulate import STRIP
from pallas_kernels.ops.attention.hopper.auxiliary import RegisterBlock
from pallas_kernels.ops.attention.hopper.forward import ForwardConfig
from pallas_kernels.ops.attention.hopper.schedule import Queue, Work
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.attention.tangent import sums
from pallas_kernels.ops.attention.tangent.sums import KEYS, QUERIES, VALUES, Product, Sums, Weights


class Scratch(NamedTuple):
    rings: dict[str, Ring]
    bias: auxiliary.NoBias
    out: Ref
    work: Ring


def columns(problem: AttentionProblem) -> int:
    """Of each sum."""
    return pl.align_to(problem.value_dim, STRIP)


def allocate(problem: AttentionProblem, config: ForwardConfig, chip: Chip) -> Scratch | None:
    ring = functools.partial(tiles.allocate_ring, dtype=problem.dtype, consumers=config.consumers)
    shapes = dict.fromkeys(QUERIES, (1, config.block_q)) | dict.fromkeys(
        KEYS + VALUES, (config.stages, config.block_k)
    )
    scratch = Scratch(
        rings={
            name: ring(stages, rows, problem.inputs[name].shape[3])
            for name, (stages, rows) in shapes.items()
            if problem.has(name)
        },
        bias=auxiliary.allocate_bias(problem, config.blocking, 1, config.consumers),
        out=tiles.allocate(config.consumers, WARPGROUP_ROWS, tiles.chunk_width(problem.dtype), problem.dtype),
        work=schedule.allocate_pipeline(config.consumers),
    )
    return scratch if scratch_bytes(scratch) <= chip.scratch_bytes else None


def tangent(problem: AttentionProblem, config: ForwardConfig, chip: Chip, inputs: Arrays) -> Arrays:
    order, tables = forward.schedule_tiles(problem, inputs, config.blocking, config.heads_at_once, chip)
    rows = {
        x: config.block_q if x in QUERIES else config.block_k for x in QUERIES + KEYS + VALUES if x in inputs
    }
    arrays = sequences.prepare(inputs, rows, cleaned=tuple(filter(problem.has, VALUES)))

    def body(refs: dict[str, Ref], scratch: Scratch) -> None:
        parts = problem, config, refs, scratch, Queue(order, refs, scratch.work)
        specialise(
            _Producer(*parts).run, lambda index: _Consumer(*parts, index).run(), consumers=config.consumers
        )

    results = launch(
        body,
        arrays | auxiliary.prepare(problem, inputs, config.blocking) | tables,
        forward.stored_outputs(problem, config.blocking),
        allocate(problem, config, chip),
        name="attention_tangent",
        chip=chip,
        blocks=order.blocks,
        warpgroups=config.consumers + 1,
        sums=order.counter(),
    )
    return forward.given_outputs(problem, results)


@dataclasses.dataclass(frozen=True)
class _Role:
    problem: AttentionProblem
    config: ForwardConfig
    refs: dict[str, Ref]
    scratch: Scratch
    queue: Queue

    def rings(self, names: tuple[str, ...]) -> dict[str, Ring]:
        """Of those that the problem has."""
        return {name: self.scratch.rings[name] for name in names if name in self.scratch.rings}


class _Producer(_Role):
    def run(self) -> None:
        tile_count, items = self.queue.produce(self._tile, jnp.int32(0))
        for name, ring in self.scratch.rings.items():
            ring.close(tile_count if name in QUERIES else items)
        self.scratch.bias.close(items)
        self.queue.close(tile_count)

    def _tile(self, number: jax.Array, work: Work, items: jax.Array) -> jax.Array:
        def load_step(step: jax.Array, item: jax.Array) -> jax.Array:
            block = self.queue.block(work, step)
            self._load(KEYS + VALUES, item, (work.batch, divide(work.head, self.problem.group)[0], block))
            pl.when(step == 0)(lambda: self._load(QUERIES, number, (work.batch, work.head, work.tile)))
            corner = work.tile * self.config.block_q, block * self.config.block_k
            self.scratch.bias.load(self.refs, item, (work.batch, work.head, *corner))
            return item + 1

        return lax.fori_loop(jnp.int32(0), work.visits.total, load_step, items)

    def _load(self, names: tuple[str, ...], item: jax.Array, place: sequences.Place) -> None:
        for name, ring in self.rings(names).items():
            slot, barrier = ring.acquire(item)
            sequences.load(self.refs, name, Tile.of(ring.data, slot), place, barrier)


@dataclasses.dataclass(frozen=True)
class _Consumer(_Role):
    index: jax.Array

    def run(self) -> None:
        self.queue.consume(self._tile, jnp.int32(0))
        tiles.wait_for_stores()

    def _tile(self, number: jax.Array, work: Work, items: jax.Array) -> jax.Array:
        def step(partial: bool, step: jax.Array, carried: Sums) -> Sums:
            block = self._block(work, self.queue.block(work, step) * self.config.block_k).prefetched()
            found = self._step(block, items + step, layouts.carried(carried, layouts.MATRIX), partial=partial)
            return layouts.carried(found)

        self._wait(QUERIES, number)
        found = layouts.carried(sums.empty(self.problem, WARPGROUP_ROWS, columns(self.problem)))
        first_full = work.visits.partial
        found = lax.fori_loop(jnp.int32(0), first_full, functools.partial(step, True), found)
        found = lax.fori_loop(first_full, work.visits.total, functools.partial(step, False), found)
        self._release(QUERIES, number)

        tile = self._block(work, jnp.int32(0))
        d_out, d_log_sum = sums.results(self.problem, tile, layouts.carried(found, layouts.MATRIX))
        corner = work.batch, tile.first_row, work.head, 0
        Tile.of(self.scratch.out, self.index).write_through(d_out, self.refs["d_out"], corner, rows_axis=1)
        if "d_log_sum" in self.refs:
            self.refs["d_log_sum"][work.batch, work.head, pl.ds(tile.first_row, WARPGROUP_ROWS)] = d_log_sum
        return items + work.visits.total

    def _step(self, block: RegisterBlock, item: jax.Array, before: Sums, *, partial: bool) -> Sums:
        self._wait(KEYS, item)
        running, moving = self._start_dots("query", "key", item, None), None
        for pair in sums.moving_dots(self.problem):
            moving = self._start_dots(*pair, item, moving)
        dots = mma.wait(running, pending=len(sums.moving_dots(self.problem)))
        d_dots = layouts.full(block.shape, 0.0) if moving is None else mma.wait(moving)
        self._release(KEYS, item)
        block = self.scratch.bias.fetched(block, item, self.index)
        self.scratch.bias.release(item)
        found, weights = sums.update(self.problem, block, before, dots, d_dots, partial=partial)
        self._wait(VALUES, item)
        found = self._with_values(found, weights, item)
        self._release(VALUES, item)
        return found

    def _start_dots(
        self, query: str, key: str, item: jax.Array, total: mma.Accumulator | None
    ) -> mma.Accumulator:
        depth = mma.padded_depth(self.problem.dim, self.problem.dtype)
        rows = self._operand(query, item, depth).row_band(self.index * WARPGROUP_ROWS, WARPGROUP_ROWS)
        return mma.start(rows, self._operand(key, item, depth).T, total)

    def _with_values(self, found: Sums, weights: Weights, item: jax.Array) -> Sums:
        def start(left: jax.Array, name: str, total: jax.Array) -> mma.Accumulator:
            return mma.start(left, self._operand(name, item, columns(self.problem)), mma.Accumulator(total))

        def row_sum(before: Product, left: jax.Array) -> jax.Array:
            return before.row_sum + layouts.fold_columns(layouts.widen(left)).sum(1)

        # ptxas serialises products if anything writes their registers between them.
        *lefts, plain, centred = mma.pinned(
            [*weights, *(mma.accumulator(x.weighted) for x in (found.plain, found.centred))]
        )
        weights = Weights(*lefts)
        plain, centred = start(weights.plain, "value", plain), start(weights.centred, "value", centred)
        if self.problem.has("d_value"):
            centred = start(weights.of_d_value, "d_value", centred)
        row_sums = row_sum(found.plain, weights.plain), row_sum(found.centred, weights.centred)
        return found._replace(
            plain=Product(mma.wait(plain), row_sums[0]), centred=Product(mma.wait(centred), row_sums[1])
        )

    def _operand(self, name: str, item: jax.Array, width: int) -> Tile:
        ring = self.scratch.rings[name]
        return Tile.of(ring.data, ring.slot(item), width)

    def _wait(self, names: tuple[str, ...], item: jax.Array) -> None:
        for ring in self.rings(names).values():
            ring.wait(item)

    def _release(self, names: tuple[str, ...], item: jax.Array) -> None:
        for ring in self.rings(names).values():
            ring.release(item, fence=False)

    def _block(self, work: Work, first_key: jax.Array) -> RegisterBlock:
        first_query = work.tile * self.config.block_q + self.index * WARPGROUP_ROWS
        return RegisterBlock(
            self.problem, self.config.blocking, self.refs, work.batch, work.head, first_query, first_key
        )
