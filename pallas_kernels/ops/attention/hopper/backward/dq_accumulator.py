"""dQ accumulator zeroing and conversion, inside the backward kernel.

As passes of their own, both are bound by memory, which the kernel leaves idle. So the producer's spare warps
do them in the background, a *slice* of rows at a time: one zeroes the heads that are about to start, and two
convert those that have ended. The consumers, idle then, zero the first heads and convert the last.

Slices and tiles are all drawn from counters. So nobody waits for a block that has not started, and the kernel
ends even where the card cannot hold all of its blocks at once.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_WARPS, Index, Ref, divide
from pallas_kernels.backends.mosaic.tma import global_accumulator, semaphores
from pallas_kernels.core.chip import Chip
from pallas_kernels.ops.attention.hopper.schedule import TILES_DRAWN, Schedule, Work

_SLICE_ROWS = 32
"""Twice as many for head dims up to 64. Every block of queries is a whole number of slices."""
_SPARE_LOADS, _CONSUMER_LOADS = 2, 16
"""In flight for each lane. A spare warp has only 24 registers."""


class _Counter(enum.IntEnum):
    """Places in "counters", a cache line apart. After them come two counts for each head of the schedule."""

    TILES = TILES_DRAWN
    ZERO_FIRST = 32
    ZERO_REST = 64
    CONVERT_EARLY = 96
    CONVERT_LAST = 128
    HEADS = 160


class _Counts(NamedTuple):
    """The places of a head's counts."""

    zeroed: Index
    """Of its slices."""
    finished: Index
    """Of its tiles, once for each consumer warp."""


def counters(order: Schedule) -> dict[str, jax.ShapeDtypeStruct]:
    """In place of `order.counter()`."""
    heads = order.tile_count // order.size("tile")
    return {"counters": jax.ShapeDtypeStruct((_Counter.HEADS + 2 * heads,), jnp.int32)}


class NoDqAccumulator:
    """The calls that a kernel makes. Where XLA does the work, or there is none, they emit nothing."""

    def before_tile(self, work: Work) -> None:
        """The producer holds a tile back until its heads' accumulator is zero."""

    def after_tile(self, work: Work, later_stores: int) -> None:
        """A consumer reports that its additions have landed. It has started `later_stores` since the last."""

    def begin(self) -> None:
        """For the consumers, before their first tile."""

    def end(self) -> None:
        """For the consumers, after their last tile. They also take what the spare warps have not reached."""

    def assist(self, warp: jax.Array) -> None:
        """For the spare warps, which count from 0."""


@dataclasses.dataclass(frozen=True)
class DqAccumulator(NoDqAccumulator):
    scale: float
    order: Schedule
    chip: Chip
    refs: dict[str, Ref]
    consumers: int

    def before_tile(self, work: Work) -> None:
        semaphores.wait(self._counters, self._counts(work.batch, work.head).zeroed, self._slices.size("tile"))

    def after_tile(self, work: Work, later_stores: int) -> None:
        plgpu.wait_smem_to_gmem(later_stores)
        semaphores.signal(self._counters, self._counts(work.batch, work.head).finished)

    def begin(self) -> None:
        plgpu.warp_map(lambda _: self._each(_Counter.ZERO_FIRST, 0, self._slices_in_a_wave, self._zero))

    def end(self) -> None:
        convert, count = functools.partial(self._convert, _CONSUMER_LOADS), self._slices.tile_count

        @plgpu.warp_map
        def _(_: jax.Array) -> None:
            self._each(_Counter.CONVERT_EARLY, 0, self._early_slices, convert)
            self._each(_Counter.CONVERT_LAST, self._early_slices, count, convert)

    def assist(self, warp: jax.Array) -> None:
        convert, count = functools.partial(self._convert, _SPARE_LOADS), self._slices.tile_count
        lax.cond(
            warp == 0,
            lambda: self._each(_Counter.ZERO_REST, self._slices_in_a_wave, count, self._zero_in_time),
            lambda: self._each(_Counter.CONVERT_EARLY, 0, self._early_slices, convert),
        )

    @property
    def _accumulator(self) -> Ref:
        return self.refs["dq_accumulator"]

    @property
    def _counters(self) -> Ref:
        return self.refs["counters"]

    @property
    def _heads_per_tile(self) -> int:
        return self._accumulator.shape[1] // self.order.size("head")

    @property
    def _rows(self) -> int:
        return _SLICE_ROWS * (2 if self._accumulator.shape[3] <= 64 else 1)

    @property
    def _slices(self) -> Schedule:
        """They take the place of the tiles, so that the heads come in the same order."""
        return self.order.with_tiles(self._heads_per_tile * self._accumulator.shape[2] // self._rows)

    @property
    def _slices_in_a_wave(self) -> int:
        """The slices of the heads that one wave of tiles touches."""
        groups = pl.cdiv(self.order.blocks, self.order.group_tiles)
        return min(groups * self._slices.group_tiles, self._slices.tile_count)

    @property
    def _early_slices(self) -> int:
        """Those converted in the background.

        Sums that have left L2 cost the main loop more to fetch than they cost in its idle last wave.
        """
        group_bytes = self._slices.group_tiles * self._rows * self._accumulator.shape[3] * 4
        return (
            self._slices.tile_count - self._slices_in_a_wave
            if group_bytes <= self.chip.cache_bytes / 4
            else 0
        )

    def _each(self, counter: _Counter, first: int, stop: int, task: Callable[[jax.Array], None]) -> None:
        def run(number: jax.Array) -> jax.Array:
            task(number)
            return first + semaphores.draw(self._counters, counter.value)

        if first < stop:
            lax.while_loop(
                lambda number: number < stop, run, first + semaphores.draw(self._counters, counter.value)
            )

    def _counts(self, batch: Index, head: Index) -> _Counts:
        first = _Counter.HEADS.value + 2 * (batch * self.order.size("head") + head)
        return _Counts(first, first + 1)

    def _locate(self, number: jax.Array) -> tuple[_Counts, tuple[Index, Index, Index]]:
        place = self._slices.place(number)
        member, part = divide(place["tile"], self._accumulator.shape[2] // self._rows)
        corner = (place["batch"], place["head"] * self._heads_per_tile + member, part * self._rows)
        return self._counts(place["batch"], place["head"]), corner

    def _zero_in_time(self, number: jax.Array) -> None:
        """Not too early, or the zeros would leave L2 before anything is added to them."""
        group, _ = divide(number, self._slices.group_tiles)
        lead = max(self.order.blocks, self.order.group_tiles)
        semaphores.wait(self._counters, _Counter.TILES.value, group * self.order.group_tiles - lead)
        self._zero(number)

    def _zero(self, number: jax.Array) -> None:
        counts, corner = self._locate(number)
        global_accumulator.zero(self._accumulator, corner, self._rows)
        semaphores.signal(self._counters, counts.zeroed)

    def _convert(self, in_flight: int, number: jax.Array) -> None:
        counts, corner = self._locate(number)
        semaphores.wait(
            self._counters, counts.finished, self.order.size("tile") * self.consumers * WARPGROUP_WARPS
        )
        global_accumulator.narrow(
            self._accumulator, self.refs["d_query"], corner, self._rows, scale=self.scale, in_flight=in_flight
        )
