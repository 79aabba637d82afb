"""A tile of keys' share of dQ, which a dKV kernel adds to the other tiles' in global memory."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backends.mosaic.common import spill
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, Index, Ref, divide
from pallas_kernels.backends.mosaic.hopper import mma
from pallas_kernels.backends.mosaic.tma import tiles
from pallas_kernels.backends.mosaic.tma.fence import proxy_fence
from pallas_kernels.backends.mosaic.tma.tiles import Tile
from pallas_kernels.ops.attention import scores
from pallas_kernels.ops.attention.hopper.auxiliary import RegisterBlock
from pallas_kernels.ops.attention.hopper.backward.gradients import Warpgroup
from pallas_kernels.ops.attention.hopper.backward.plan import (
    TILE,
    TILE_END,
    Exchange,
    query_part,
)
from pallas_kernels.ops.attention.hopper.schedule import Work


@dataclasses.dataclass(frozen=True)
class NoShare:
    """The interface. A kernel that makes no such share emits no code for it."""

    group: Warpgroup

    @property
    def held(self) -> tuple[str, ...]:
        """The resident operands whose slots `staging` takes."""
        return self.group.kernel.resident[:1]

    def staging(self, number: jax.Array) -> Tile:
        """The tile that stays longest: the keys that dQ is made of, and then the buffer for the epilogue."""
        ring = self.group.scratch.rings[self.held[0]]
        return Tile.of(ring.data, ring.slot(number))

    def prefetch(self, work: Work) -> Any:
        """Starts what `begin_tile` needs, before the wait for the resident operands."""

    def begin_tile(self, number: jax.Array, prefetched: Any) -> None:
        pass

    def earlier(self, block: RegisterBlock) -> Any:
        """Starts to load what `add` needs."""

    def start(self, number: jax.Array, item: jax.Array, d_scores: Any) -> Any:
        pass

    def wait(self, running: Any, pending: int) -> Any:
        """Waits for all products but the last `pending`."""
        mma.drain(pending)

    def add(self, block: RegisterBlock, d_query: Any, earlier: Any) -> None:
        pass

    def end_tile(self) -> None:
        pass


@dataclasses.dataclass(frozen=True)
class _Share(NoShare):
    exchange: Exchange

    def start(self, number: jax.Array, item: jax.Array, d_scores: Any) -> Any:
        """Trades `d_scores` with the other consumer, and multiplies half of the result.

        Two slots suffice: the other consumer wrote its last block only after it had read the one before.
        """
        shared, written = Tile.of(self.exchange.d_scores, item & 1), self.exchange.barriers.at[item & 1]
        self.group.own_rows(shared).write(d_scores)
        proxy_fence()
        plgpu.barrier_arrive(written)
        query, column = self._corner()
        keys = self.staging(number).column_band(column, query_part(self.group.problem, self.group.kernel))
        plgpu.barrier_wait(written)
        return mma.start(shared.column_band(query, WARPGROUP_ROWS).T, keys)

    def wait(self, running: Any, pending: int) -> Any:
        tiles.wait_for_stores()
        return mma.wait(running, pending)

    def end_tile(self) -> None:
        """The other consumer's last product reads this one's rows of `staging` too."""
        plgpu.barrier_arrive(self.exchange.barriers.at[TILE_END])
        plgpu.barrier_wait(self.exchange.barriers.at[TILE_END])

    def _corner(self) -> tuple[Index, Index]:
        """Where this consumer's part of a block's dQ begins."""
        if self.group.kernel.block > WARPGROUP_ROWS:
            return self.group.index * WARPGROUP_ROWS, 0
        return 0, self.group.index * query_part(self.group.problem, self.group.kernel)


class _Centred(_Share):
    """It multiplies a copy of the keys, less their centre."""

    held = ()

    def staging(self, number: jax.Array) -> Tile:
        return Tile.of(self.exchange.centred_keys)

    def prefetch(self, work: Work) -> Any:
        return self.group.key_centre(work)

    def begin_tile(self, number: jax.Array, prefetched: Any) -> None:
        keys = self.group.own_rows(self.group.operand("key", number, prefetched.shape[1])).read()
        self.group.own_rows(self.staging(number)).write(keys - prefetched)


class _Atomic(_Share):
    """TMA adds each step's share to the accumulator."""

    def add(self, block: RegisterBlock, d_query: Any, earlier: Any) -> None:
        (query, column), staging = self._corner(), Tile.of(self.exchange.d_query, self.group.index)
        staging.write(d_query)
        plgpu.commit_smem()
        corner = (block.batch, block.head, block.first_column + query, column)
        staging.add_to(self.group.refs["dq_accumulator"], corner, rows_axis=2)


class _Carried(_Share):
    """Each thread parks its sums until the head's next tile. The last tile stores them in 16 bits."""

    def earlier(self, block: RegisterBlock) -> Any:
        return spill.load(self._parked(block), self._columns(block.first_row >= TILE))

    def add(self, block: RegisterBlock, d_query: Any, earlier: Any) -> None:
        (query, column), staging = self._corner(), Tile.of(self.exchange.d_query, self.group.index)
        problem, total = self.group.problem, d_query + earlier
        is_last = block.first_row >= pl.align_to(problem.keys, TILE) - TILE
        staging.write((total * scores.late_scale(problem)).astype(staging.dtype))
        plgpu.commit_smem()
        corner = (block.batch, block.first_column + query, block.head, column)
        staging.store(self.group.refs["d_query"], corner, rows_axis=1, when=is_last)
        # After the fence, which would wait for these stores.
        spill.store(self._parked(block), total, self._columns(~is_last))

    def _parked(self, block: RegisterBlock) -> Ref:
        kernel = self.group.kernel
        place = divide(block.head, kernel.heads_per_tile)[1], divide(block.first_column, kernel.block)[0]
        return self.group.refs["carried_dq"].at[lax.axis_index("block"), *place, self.group.index]

    def _columns(self, is_moved: jax.Array) -> jax.Array:
        return is_moved.astype(jnp.int32) * (self.group.refs["d_query"].shape[-1] - self._corner()[1])


class _CentredAtomic(_Centred, _Atomic):
    pass


class _CentredCarried(_Centred, _Carried):
    pass


def share_of(group: Warpgroup) -> NoShare:
    if (exchange := group.scratch.exchange) is None:
        return NoShare(group)
    plain, centred = (_Carried, _CentredCarried) if group.kernel.carries_dq else (_Atomic, _CentredAtomic)
    return (plain if exchange.centred_keys is None else centred)(group, exchange)
