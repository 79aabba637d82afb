"""The full and empty mbarriers of a multi-stage pipeline, in inline PTX, for a GEMM main loop.

Unlike with `ring_buffer.Ring`, a stage costs the producer one arrival and a consumer one for each warp, the
blocks of a cluster can share multicast loads, and ping-pong consumers can skip each other's items.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backends.mosaic.common import interpreter, ptx
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_WARPS, Index, divide
from pallas_kernels.backends.mosaic.tma import copies
from pallas_kernels.backends.mosaic.tma.fence import proxy_fence

_FILLED, _EMPTIED = 0, 1

_INITIALISE = """{{
    .reg .pred elected, first;
    elect.sync _|elected, 0xffffffff;
    setp.eq.and.u32 first, $1, 0, elected;
    {barriers}
    fence.mbarrier_init.release.cluster;
    {synchronise}
}}"""
_WAIT = """{
    .reg .pred done;
    again: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1, 10000000;
    @!done bra again;
}"""
_EXPECT = """{
    .reg .pred elected;
    elect.sync _|elected, 0xffffffff;
    @elected mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;
}"""
_ARRIVE = """{
    .reg .pred elected;
    elect.sync _|elected, 0xffffffff;
    @elected mbarrier.arrive.shared::cta.b64 _, [$0];
}"""
_ARRIVE_AFTER_COPIES = "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];"
_ARRIVE_IN_CLUSTER = """{
    .reg .pred signals;
    .reg .b32 remote;
    setp.lt.u32 signals, $1, $2;
    @signals mapa.shared::cluster.u32 remote, $0, $1;
    @signals mbarrier.arrive.shared::cluster.b64 _, [remote];
}"""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ClusterPipeline:
    """Producer and consumers number the items that pass through it from 0.

    Each item is read by one *team* of `readers` warpgroups. With two teams, one must have waited for all its
    earlier items before the other waits for a later one, since a barrier remembers only its parity.
    """

    barriers: Any
    stages: int = dataclasses.field(metadata={"static": True})
    readers: int = dataclasses.field(metadata={"static": True})
    cluster: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def allocate(cls, *, stages: int, teams: int, readers: int, cluster: int, interpreted: bool) -> Self:
        barriers: Any = plgpu.SMEM((2, stages, 2), jnp.int32)
        if interpreted:  # Its waiters must see every phase, so each team gets barriers of its own.
            filled = plgpu.Barrier(num_barriers=teams * stages)
            barriers = (filled, plgpu.Barrier(num_arrivals=readers, num_barriers=stages))
        return cls(barriers, stages, readers, cluster)

    def initialise(self, copying_threads: int = 0) -> None:
        """Every thread of the cluster calls this first. So many of a block's will `copy` into each item."""
        if interpreter.is_active():
            return
        in_cluster = "barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;"
        arrivals = [1 + copying_threads] * self.stages
        arrivals += [self.readers * WARPGROUP_WARPS * self.cluster] * self.stages
        lines = (f"@first mbarrier.init.shared::cta.b64 [$0 + {8 * i}], {n};" for i, n in enumerate(arrivals))
        text = _INITIALISE.format(
            barriers="".join(lines), synchronise=in_cluster if self.cluster > 1 else "bar.sync 0;"
        )
        ptx.call(
            lambda _, words: ptx.emit(text, ptx.address(words), mgpu.warp_idx()) or None, refs=[self.barriers]
        )

    def fill(self, item: Index, team: Index, boxes_of: Callable[[Index], Iterable[copies.Box]]) -> None:
        """The producer waits for the item's slot, and starts to load `boxes_of(slot)`."""
        slot = self._wait_until_empty(item)
        wanted = list(boxes_of(slot))
        if interpreter.is_active():
            for box in wanted:
                copies.load_in_interpreter(box)
            plgpu.barrier_arrive(self.barriers[_FILLED].at[team * self.stages + slot])
            return
        filled = self.barriers.at[_FILLED, slot]
        ptx.run(_EXPECT, sum(box.bytes for box in wanted), at=filled)
        for box in wanted:
            copies.load(box, filled)

    def copy(self, item: Index, start: Callable[[Index], None]) -> None:
        """Another warp waits for the item's slot, and adds to it by the `cp.async` of `start(slot)`."""
        slot = self._wait_until_empty(item)
        start(slot)
        ptx.run(_ARRIVE_AFTER_COPIES, at=self.barriers.at[_FILLED, slot])

    def close(self, items: Index) -> None:
        """The producer waits until its `items` are released, or the other block could signal a dead one."""
        if self.cluster > 1 or interpreter.is_active():

            @pl.loop(0, self.stages)
            def _(extra: jax.Array) -> None:
                self._wait_until_empty(items + extra)

    def wait(self, item: Index, team: Index) -> Index:
        """A consumer waits for the item, and gets its slot."""
        lap, slot = divide(item, self.stages)
        if interpreter.is_active():
            plgpu.barrier_wait(self.barriers[_FILLED].at[team * self.stages + slot])
        else:
            ptx.run(_WAIT, lap & 1, at=self.barriers.at[_FILLED, slot])
        return slot

    def release(self, item: Index, *, fence: bool = True) -> None:
        """A consumer gives the item's slot back. `ring_buffer.Ring.release` says when it needs a `fence`."""
        if fence:
            proxy_fence()
        _, slot = divide(item, self.stages)
        if interpreter.is_active():
            plgpu.barrier_arrive(self.barriers[_EMPTIED].at[slot])
        elif self.cluster == 1:
            ptx.run(_ARRIVE, at=self.barriers.at[_EMPTIED, slot])
        else:  # Each block's producer writes into both blocks, so lane i tells block i.

            def arrive(_: Any, words: Any) -> None:
                ptx.emit(_ARRIVE_IN_CLUSTER, ptx.address(words), ptx.thread() & 31, self.cluster)

            ptx.call(arrive, refs=[self.barriers.at[_EMPTIED, slot]])

    def _wait_until_empty(self, item: Index) -> Index:
        lap, slot = divide(item, self.stages)
        if interpreter.is_active():
            pl.when(lap > 0)(lambda: plgpu.barrier_wait(self.barriers[_EMPTIED].at[slot]))
        else:  # A fresh barrier counts as having completed a phase of parity 1.
            ptx.run(_WAIT, (lap + 1) & 1, at=self.barriers.at[_EMPTIED, slot])
        return slot
