"""The consumers of `by_queries.py`. Each takes the whole rows of scores of 64 queries.

They then trade their weights and score gradients: one adds up dV for all rows, and the other dK.
Where a head has only one consumer's rows, a tile has a head for each, and each adds up both.
"""

import abc
import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backends.mosaic.common import layouts
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, Index, Ref
from pallas_kernels.backends.mosaic.hopper import mma
from pallas_kernels.backends.mosaic.tma import tiles
from pallas_kernels.backends.mosaic.tma.fence import proxy_fence
from pallas_kernels.backends.mosaic.tma.ring_buffer import Ring
from pallas_kernels.backends.mosaic.tma.tiles import Tile
from pallas_kernels.ops.attention import few_keys, scores
from pallas_kernels.ops.attention.few_keys import RowGradients
from pallas_kernels.ops.attention.hopper import auxiliary, sequences
from pallas_kernels.ops.attention.hopper.auxiliary import RegisterBlock
from pallas_kernels.ops.attention.hopper.backward.plan import TILE
from pallas_kernels.ops.attention.hopper.few_keys.tiling import Tiling, Work
from pallas_kernels.ops.attention.hopper.schedule import select
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.attention.visibility import Blocking

RESIDENT, STREAMED = ("key", "value"), ("d_out", "query")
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


def blocking_of(problem: AttentionProblem) -> Blocking:
    return Blocking(TILE, few_keys.padded_keys(problem))


@dataclasses.dataclass(frozen=True)
class Role:
    problem: AttentionProblem
    tiling: Tiling
    refs: dict[str, Ref]
    scratch: Scratch

    def place(self, work: Work, step: jax.Array, member: Index) -> sequences.Place:
        """Of a step's queries, in one of the tile's heads."""
        batch, key_head = self.tiling.key_head(work, member)
        return batch, *self.tiling.steps.place(key_head, step)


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
class _Consumer(Role, abc.ABC):
    index: jax.Array

    @property
    def width(self) -> int:
        return self.refs["query"].shape[-1]

    @property
    @abc.abstractmethod
    def member(self) -> Index:
        """Which of the tile's heads it works on."""

    @property
    @abc.abstractmethod
    def gradients(self) -> list[Index]:
        """Those of `_GRADIENTS` that it adds up."""

    @abc.abstractmethod
    def of_head(self, tile: Tile) -> Tile:
        """The rows that belong to its head."""

    @abc.abstractmethod
    def first_row(self, work: Work, block: Index) -> jax.Array: ...

    @abc.abstractmethod
    def trade(self, found: RowGradients) -> None:
        """Writes its rows of `Scratch.traded`, once nobody reads the last ones."""

    def await_trade(self) -> None:
        """Waits for the other rows of its head."""

    def end_trade(self) -> None:
        """Says that it has read them."""

    @abc.abstractmethod
    def store_gradients(self, work: Work, totals: list[mma.Accumulator]) -> None: ...

    def no_bias_sum(self) -> _BiasSum | None:
        return None

    @abc.abstractmethod
    def add_to_bias_sum(self, before: Any, block: RegisterBlock, d_bias: jax.Array) -> _BiasSum | None: ...

    def run(self) -> None:
        _, last = self.tiling.each_tile(self._tile, _Progress(jnp.int32(0), self.no_bias_sum(), []))
        if last.d_bias is not None:
            self._add_to_bias(*last.d_bias)
        tiles.wait_for_stores()

    def _tile(self, work: Work, progress: _Progress) -> _Progress:
        nothing = [mma.zeros(blocking_of(self.problem).keys, self.width) for _ in self.gradients]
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
        block = RegisterBlock(problem, blocking_of(problem), self.refs, batch, head, *corner)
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
            for left, right in zip(reversed(STREAMED), RESIDENT, strict=True)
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
        first = first_row + 0 * batch  # No literal, as above.
        tiles.add_in_place(target.at[pl.ds(first, WARPGROUP_ROWS)], d_bias)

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
        is_resident = name in RESIDENT
        ring, names = (self.scratch.resident, RESIDENT) if is_resident else (self.scratch.streamed, STREAMED)
        return Tile.of(ring.data, 2 * ring.slot(item) + names.index(name), columns)

    def _own_rows(self, tile: Tile) -> Tile:
        return tile.row_band(self.index * WARPGROUP_ROWS, WARPGROUP_ROWS)

    def _store(self, name: str, gradient: jax.Array, corner: tuple[Index, ...]) -> None:
        Tile.of(self.scratch.out, self.index).write_through(gradient, self.refs[name], corner, rows_axis=1)


class OwnHead(_Consumer):
    """A consumer with a head of its own. If the last tile has none for it, it stores out of bounds."""

    @property
    def member(self) -> Index:
        return self.index

    @property
    def gradients(self) -> list[Index]:
        return [0, 1]

    def of_head(self, tile: Tile) -> Tile:
        return self._own_rows(tile)

    def first_row(self, work: Work, block: Index) -> jax.Array:
        return (work.first_head + self.index >= self.tiling.key_heads).astype(jnp.int32) * WARPGROUP_ROWS

    def trade(self, found: RowGradients) -> None:
        plgpu.commit_smem()  # Every warp's last products have ended.
        self._write(found)
        plgpu.commit_smem()

    def store_gradients(self, work: Work, totals: list[mma.Accumulator]) -> None:
        for which, total in enumerate(totals):
            self._store_gradient(work, which, total, self.first_row(work, 0))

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


class SharedHead(_Consumer):
    """A consumer that shares its head with the other."""

    @property
    def member(self) -> Index:
        return 0

    @property
    def gradients(self) -> list[Index]:
        return [self.index]

    def of_head(self, tile: Tile) -> Tile:
        return tile

    def first_row(self, work: Work, block: Index) -> jax.Array:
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

    def add_to_bias_sum(self, before: None, block: RegisterBlock, d_bias: jax.Array) -> None:
        first = block.first_row * (self.problem.inputs["bias"].shape[2] > 1)
        pl.when(block.first_row < self.problem.queries)(
            lambda: self._add_to_bias(block.batch, block.head, d_bias, first)
        )

    def run(self) -> None:
        self.end_trade()
        super().run()
        plgpu.barrier_wait(self.scratch.barriers.at[_READ])
