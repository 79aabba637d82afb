"""The kernel for as many keys as a consumer has registers for: each takes whole rows of scores.

The consumers then trade their weights and score gradients: one adds up dV for all rows, and the other dK.
Where a head has only one consumer's rows, a tile has a head for each. They then trade nothing.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backends.mosaic.common import layouts
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, Index, Ref
from pallas_kernels.backends.mosaic.common.launch import scratch_bytes
from pallas_kernels.backends.mosaic.hopper import mma
from pallas_kernels.backends.mosaic.tma import tiles
from pallas_kernels.backends.mosaic.tma.fence import proxy_fence
from pallas_kernels.backends.mosaic.tma.ring_buffer import Ring
from pallas_kernels.backends.mosaic.tma.tiles import Tile
from pallas_kernels.backends.mosaic.tma.warp_specialization import specialise
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention import few_keys, scores
from pallas_kernels.ops.attention.backward import summed_like_bias
from pallas_kernels.ops.attention.few_keys import FewKeysConfig, RowGradients, Steps
from pallas_kernels.ops.attention.hopper import auxiliary, sequences
from pallas_kernels.ops.attention.hopper.auxiliary import RegisterBlock
from pallas_kernels.ops.attention.hopper.backward.plan import CONSUMERS, TILE
from pallas_kernels.ops.attention.hopper.few_keys.tiling import Tiling, Work
from pallas_kernels.ops.attention.hopper.schedule import select
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.attention.visibility import Blocking

_RESIDENT, _STREAMED = ("key", "value"), ("d_out", "query")
"""Gradient i is slot i of `Scratch.traded` times streamed operand i."""
_GRADIENTS = ("d_value", "d_key")
_WRITTEN, _READ = range(2)


class Scratch(NamedTuple):
    resident: Ring
    streamed: Ring
    bias: auxiliary.NoBias
    traded: Ref
    """The weights, and the scores' gradient."""
    barriers: Ref
    out: Ref


def suits(problem: AttentionProblem, chip: Chip) -> bool:
    return _registers(problem, gradients=1) <= few_keys.MATRIX_REGISTERS and bool(_allocate(problem, chip))


def configs(problem: AttentionProblem, chip: Chip) -> tuple[FewKeysConfig, ...]:
    whole = _tiling(problem, FewKeysConfig(1), chip)
    return whole.steps.configs(whole.count, chip.cores)


def backward(problem: AttentionProblem, config: FewKeysConfig, chip: Chip, inputs: Arrays) -> Arrays:
    tiling, blocking, sums = _tiling(problem, config, chip), _blocking(problem), {}
    rows = dict.fromkeys(_STREAMED, tiling.steps.rows) | dict.fromkeys(_RESIDENT, blocking.keys)
    arrays = sequences.prepare(inputs, rows, cleaned=tuple(rows))
    if problem.auxiliary_gradients:
        *shared, queries, _ = problem.inputs["bias"].shape
        shape = *shared, pl.align_to(queries, tiling.steps.rows), blocking.keys
        sums["d_bias"] = jax.ShapeDtypeStruct(shape, jnp.float32)

    def body(refs: dict[str, Ref], scratch: Scratch) -> None:
        parts, consumer = (problem, tiling, refs, scratch), _Trader if tiling.heads_per_tile == 1 else _Loner
        specialise(_Producer(*parts).run, lambda index: consumer(*parts, index).run(), consumers=CONSUMERS)

    arrays |= auxiliary.prepare(problem, inputs, blocking)
    found = tiling.launch(
        body, arrays, _allocate(problem, chip), name="attention_backward_few_keys", chip=chip, sums=sums
    )
    return found | {name: summed_like_bias(problem, found[name]) for name in sums}


def _blocking(problem: AttentionProblem) -> Blocking:
    return Blocking(TILE, few_keys.padded_keys(problem))


def _registers(problem: AttentionProblem, gradients: int) -> int:
    return few_keys.score_registers(problem) + gradients * few_keys.padded_keys(problem) * problem.dim // 128


def _heads_per_tile(problem: AttentionProblem) -> int:
    """Beside both gradients, a consumer needs room for dQ and for the bias's."""
    others = problem.dim // 4 + WARPGROUP_ROWS // 2 * bool(problem.auxiliary_gradients)
    fits = _registers(problem, gradients=2) + others <= few_keys.MATRIX_REGISTERS
    return CONSUMERS if fits and max(problem.queries, problem.keys) <= WARPGROUP_ROWS else 1


def _tiling(problem: AttentionProblem, config: FewKeysConfig, chip: Chip) -> Tiling:
    heads, cores = _heads_per_tile(problem), chip.cores
    period = problem.kv_heads // math.gcd(problem.kv_heads, heads)
    if heads > 1 and problem.auxiliary_gradients and period <= cores // 4:
        cores -= cores % period  # A consumer then keeps to one head of a bias that the batch shares.
    return Tiling(problem, config, Steps(problem, TILE // heads), heads, cores)


def _allocate(problem: AttentionProblem, chip: Chip) -> Scratch | None:
    blocking, dim, dtype, heads = _blocking(problem), problem.dim, problem.dtype, _heads_per_tile(problem)

    def pairs(stages: int, rows: int) -> Ring:
        data, copies = tiles.allocate(2 * stages, rows, dim, dtype), 2 * heads * tiles.chunk_count(dim, dtype)
        return Ring.allocate(data, stages=stages, copies=copies, consumers=CONSUMERS)

    for resident_stages, bias_stages in ((2, 2), (1, 2), (1, 1)):
        scratch = Scratch(
            resident=pairs(resident_stages, heads * blocking.keys),
            streamed=pairs(2, TILE),
            bias=auxiliary.allocate_bias(problem, blocking, bias_stages, CONSUMERS, bands=heads),
            traded=tiles.allocate(2, TILE, blocking.keys, dtype),
            barriers=plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=2),
            out=tiles.allocate(CONSUMERS, WARPGROUP_ROWS, dim, dtype),
        )
        if scratch_bytes(scratch) <= chip.scratch_bytes:
            return scratch
    return None


@dataclasses.dataclass(frozen=True)
class _Role:
    problem: AttentionProblem
    tiling: Tiling
    refs: dict[str, Ref]
    scratch: Scratch

    def place(self, work: Work, step: jax.Array, member: Index) -> sequences.Place:
        """Of a step's queries, in one of the tile's heads."""
        batch, key_head = self.tiling.key_head(work, member)
        return batch, *self.tiling.steps.place(key_head, step)


class _Producer(_Role):
    def run(self) -> None:
        tile_count, items = self.tiling.each_tile(self._tile, jnp.int32(0))
        self.scratch.resident.close(tile_count)
        self.scratch.streamed.close(items)
        self.scratch.bias.close(items)

    def _tile(self, work: Work, items: jax.Array) -> jax.Array:
        members, zero = range(self.tiling.heads_per_tile), jnp.int32(0)

        def load_resident() -> None:
            places = [(*self.tiling.key_head(work, member), zero) for member in members]
            self._load(self.scratch.resident, _RESIDENT, work.number, places)

        def load_step(step: jax.Array, item: jax.Array) -> jax.Array:
            places = [self.place(work, step, member) for member in members]
            self._load(self.scratch.streamed, _STREAMED, item, places)
            pl.when(item == items)(load_resident)  # after the first block, whose slot comes free sooner
            corners = [(batch, head, block * TILE, zero) for batch, head, block in places]
            self.scratch.bias.load(self.refs, item, *corners)
            return item + 1

        return self.tiling.each_step(work, load_step, items)

    def _load(
        self, ring: Ring, names: tuple[str, str], item: jax.Array, places: list[sequences.Place]
    ) -> None:
        slot, barrier = ring.acquire(item)
        for which, name in enumerate(names):
            bands = Tile.of(ring.data, 2 * slot + which).row_bands(len(places))
            for band, place in zip(bands, places, strict=True):
                sequences.load(self.refs, name, band, place, barrier)


class _BiasSum(NamedTuple):
    """Of the bias's gradient, for a batch element and head of the bias."""

    batch: jax.Array
    head: jax.Array
    total: jax.Array


class _Progress(NamedTuple):
    steps: jax.Array
    d_bias: _BiasSum | None
    totals: list[mma.Accumulator]
    """This consumer's gradients, in this tile."""


@dataclasses.dataclass(frozen=True)
class _Loner(_Role):
    """A consumer with a head of its own. If the last tile has none for it, it stores out of bounds."""

    index: jax.Array

    @property
    def width(self) -> int:
        return self.refs["query"].shape[-1]

    @property
    def member(self) -> Index:
        return self.index

    @property
    def gradients(self) -> list[Index]:
        """Those of `_GRADIENTS` that it adds up."""
        return [0, 1]

    def of_head(self, tile: Tile) -> Tile:
        """The rows that belong to its head."""
        return self._own_rows(tile)

    def first_row(self, work: Work, block: jax.Array) -> jax.Array:
        return jnp.where(work.first_head + self.index < self.tiling.key_heads, 0 * block, WARPGROUP_ROWS)

    def trade(self, found: RowGradients) -> None:
        plgpu.commit_smem()  # Every warp's last products have ended.
        self._write(found)
        plgpu.commit_smem()

    def await_trade(self) -> None:
        pass

    def end_trade(self) -> None:
        pass

    def store_gradients(self, work: Work, totals: list[mma.Accumulator]) -> None:
        for which, total in enumerate(totals):
            self._store_gradient(work, which, total, self.first_row(work, work.number))

    def no_bias_sum(self) -> _BiasSum | None:
        if "d_bias" not in self.refs:
            return None
        return _BiasSum(jnp.int32(0), jnp.int32(0), layouts.full(self.refs["d_bias"].shape[2:], 0.0))

    def add_to_bias_sum(self, before: Any, block: RegisterBlock, d_bias: jax.Array) -> _BiasSum | None:
        """It stays in registers until the head changes. Atomics would take longer than the rest of a step."""
        batch, head = (
            x * (size > 1) for x, size in zip(block.corner[:2], self.refs["d_bias"].shape, strict=False)
        )
        has_changed = (batch != before.batch) | (head != before.head)
        pl.when(has_changed)(lambda: self._add_to_bias(*before))
        return _BiasSum(batch, head, jnp.where(has_changed, d_bias, before.total + d_bias))

    def run(self) -> None:
        _, last = self.tiling.each_tile(self._tile, _Progress(jnp.int32(0), self.no_bias_sum(), []))
        if last.d_bias is not None:
            self._add_to_bias(*last.d_bias)
        tiles.wait_for_stores()

    def _tile(self, work: Work, progress: _Progress) -> _Progress:
        nothing = [mma.zeros(_blocking(self.problem).keys, self.width) for _ in self.gradients]
        self.scratch.resident.wait(work.number)
        progress = self.tiling.each_step(
            work, functools.partial(self._step, work), progress._replace(totals=nothing)
        )
        self.scratch.resident.release(work.number, fence=False)
        self.store_gradients(work, progress.totals)
        return progress._replace(totals=[])

    def _step(self, work: Work, step: jax.Array, progress: _Progress) -> _Progress:
        problem, scratch, (item, d_bias, totals) = self.problem, self.scratch, progress
        batch, head, number = self.place(work, step, self.member)
        first_row = self.first_row(work, number)
        corner = first_row, 0 * first_row  # Mosaic fails on a slice whose start is a literal.
        block = RegisterBlock(problem, _blocking(problem), self.refs, batch, head, *corner)
        found = self._recompute(work, item, block.prefetched())
        if "d_bias" in self.refs:
            d_bias = self.add_to_bias_sum(d_bias, block, found.d_bias)

        self.trade(found)
        keys = self.of_head(self._operand("key", work.number, self.width))
        d_query = mma.start(found.high, keys, mma.start(found.low, keys))
        self.await_trade()
        for place, which in enumerate(self.gradients):
            right = Tile.of(scratch.streamed.data, 2 * scratch.streamed.slot(item) + which, self.width)
            left = self.of_head(Tile.of(scratch.traded, which)).T
            totals[place] = mma.start(left, self.of_head(right), totals[place])

        scaled = mma.wait(d_query, pending=len(totals)) * scores.late_scale(problem)
        self._store("d_query", scaled.astype(problem.dtype), (batch, first_row, head, 0))
        totals = [mma.accumulator(mma.wait(total)) for total in totals]
        scratch.streamed.release(item, fence=False)
        self.end_trade()
        return _Progress(item + 1, d_bias, totals)

    def _recompute(self, work: Work, item: jax.Array, block: RegisterBlock) -> RowGradients:
        depth = mma.padded_depth(self.problem.dim, self.problem.dtype)
        self.scratch.streamed.wait(item)
        dots, d_weights = (
            mma.start(
                self._own_rows(self._operand(left, item, depth)),
                self.of_head(self._operand(right, work.number, depth)).T,
            )
            for left, right in zip(reversed(_STREAMED), _RESIDENT, strict=True)
        )
        finished = mma.wait(dots, pending=1)
        block = self.scratch.bias.fetched(block, item, self.index)
        self.scratch.bias.release(item)
        return few_keys.whole_rows(self.problem, block, finished, functools.partial(mma.wait, d_weights))

    def _add_to_bias(
        self, batch: jax.Array, head: jax.Array, d_bias: jax.Array, first_row: Index = 0
    ) -> None:
        """An axis that the bias lacks is summed afterwards."""
        target = select(self.refs["d_bias"], batch, head)
        tiles.add_in_place(target.at[pl.ds(first_row + 0 * batch, WARPGROUP_ROWS)], d_bias)

    def _write(self, found: RowGradients) -> None:
        for slot, x in enumerate((found.weights, found.high)):
            self._own_rows(Tile.of(self.scratch.traded, slot)).write(x)

    def _store_gradient(self, work: Work, which: int, total: mma.Accumulator, first_key: Index) -> None:
        gradient = mma.value(total) * scores.late_scale(self.problem) if which else mma.value(total)
        batch, key_head = self.tiling.key_head(work, self.member)
        for first in range(0, len(gradient), WARPGROUP_ROWS):
            corner = batch, first_key + first, self.tiling.gradient_head(work, key_head), 0
            band = gradient[first : first + WARPGROUP_ROWS]
            self._store(_GRADIENTS[which], band.astype(self.problem.dtype), corner)

    def _operand(self, name: str, item: jax.Array, columns: int) -> Tile:
        is_resident = name in _RESIDENT
        ring, names = (
            (self.scratch.resident, _RESIDENT) if is_resident else (self.scratch.streamed, _STREAMED)
        )
        return Tile.of(ring.data, 2 * ring.slot(item) + names.index(name), columns)

    def _own_rows(self, tile: Tile) -> Tile:
        return tile.row_band(self.index * WARPGROUP_ROWS, WARPGROUP_ROWS)

    def _store(self, name: str, gradient: jax.Array, corner: tuple[Index, ...]) -> None:
        Tile.of(self.scratch.out, self.index).write_through(gradient, self.refs[name], corner, rows_axis=1)


class _Trader(_Loner):
    """A consumer that shares its head with the other."""

    @property
    def member(self) -> Index:
        return 0

    @property
    def gradients(self) -> list[Index]:
        return [self.index]

    def of_head(self, tile: Tile) -> Tile:
        return tile

    def first_row(self, work: Work, block: jax.Array) -> jax.Array:
        return block * TILE + self.index * WARPGROUP_ROWS

    def trade(self, found: RowGradients) -> None:
        plgpu.barrier_wait(self.scratch.barriers.at[_READ])
        self._write(found)
        proxy_fence()
        plgpu.barrier_arrive(self.scratch.barriers.at[_WRITTEN])

    def await_trade(self) -> None:
        plgpu.barrier_wait(self.scratch.barriers.at[_WRITTEN])

    def end_trade(self) -> None:
        plgpu.barrier_arrive(self.scratch.barriers.at[_READ])

    def store_gradients(self, work: Work, totals: list[mma.Accumulator]) -> None:
        lax.switch(
            self.index, [functools.partial(self._store_gradient, work, i, totals[0], 0) for i in (0, 1)]
        )

    def no_bias_sum(self) -> None:
        """Its rows change with every step."""

    def add_to_bias_sum(self, before: None, block: RegisterBlock, d_bias: jax.Array) -> None:
        first = block.first_row * (self.problem.inputs["bias"].shape[2] > 1)
        pl.when(block.first_row < self.problem.queries)(
            lambda: self._add_to_bias(block.batch, block.head, d_bias, first)
        )

    def run(self) -> None:
        self.end_trade()
        super().run()
        plgpu.barrier_wait(self.scratch.barriers.at[_READ])
