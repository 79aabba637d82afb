"""The persistent kernel: a producer warp loads the operands by TMA, and consumer warpgroups run wgmma."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.backends.mosaic.common import interpreter, lanes, ptx
from pallas_kernels.backends.mosaic.common.indexing import Index, Ref
from pallas_kernels.backends.mosaic.common.launch import launch, scratch_bytes
from pallas_kernels.backends.mosaic.hopper import mma, row_gather
from pallas_kernels.backends.mosaic.hopper.ping_pong import PingPong, arrive_if, wait_if
from pallas_kernels.backends.mosaic.tma import tiles
from pallas_kernels.backends.mosaic.tma.cluster_pipeline import ClusterPipeline
from pallas_kernels.backends.mosaic.tma.copies import Box
from pallas_kernels.backends.mosaic.tma.warp_specialization import specialise
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.problem import Arrays, Specs
from pallas_kernels.ops.matmul.hopper import epilogue
from pallas_kernels.ops.matmul.hopper.epilogue import Epilogue, Origin
from pallas_kernels.ops.matmul.hopper.gather import Gather
from pallas_kernels.ops.matmul.hopper.plan import MATRIX_REGISTERS, MOST_DEFERRING_STEPS, Plan
from pallas_kernels.ops.matmul.hopper.steps import Direct, Promoted, PromotedInGroups, SwapAB
from pallas_kernels.ops.matmul.hopper.unpacked import Unpacked
from pallas_kernels.ops.matmul.mosaic import operands
from pallas_kernels.ops.matmul.scheduler import WorkTile

_MOST_STORE_BUFFERS = 4

type MakeEpilogue = Callable[[Plan, dict[str, Ref], dict[str, Ref], Index], Epilogue]


def multiply(plan: Plan, chip: Chip, inputs: Arrays) -> dict[str, jax.Array]:
    """Computes `plan.outputs`."""
    return multiply_with(Epilogue, plan, chip, inputs, plan.outputs, name=plan.problem.profile_name)


def multiply_with(
    make_epilogue: MakeEpilogue,
    plan: Plan,
    chip: Chip,
    inputs: Arrays,
    outputs: Specs,
    *,
    name: str,
    extra_inputs: Arrays | None = None,
    updates: Arrays | None = None,
) -> dict[str, jax.Array]:
    """The same main loop, with an epilogue that has arrays of its own."""
    clusters = plan.scheduler.clusters(chip.cores)
    fitting = (n for n in range(_MOST_STORE_BUFFERS, 1, -1) if shared_bytes(plan, n) <= chip.scratch_bytes)
    return launch(
        lambda refs, scratch: _Block(plan, clusters, refs, scratch).run(make_epilogue),
        operands.prepare(plan, inputs) | plan.scheduler.tables(inputs) | dict(extra_inputs or {}),
        outputs,
        _allocate(plan, next(fitting, 1), chip.interpreted),
        name=name,
        chip=chip,
        blocks=clusters,
        warpgroups=plan.config.consumers + 1,
        cluster=plan.cluster if plan.cluster > 1 else None,
        updates=updates,
    )


def shared_bytes(plan: Plan, store_buffers: int) -> int:
    return scratch_bytes(_allocate(plan, store_buffers, interpreted=False))


def steps_of(plan: Plan) -> type[Direct]:
    if plan.config.swaps:
        return SwapAB
    if plan.promotes and plan.problem.ragged == "k":
        return PromotedInGroups
    return Unpacked if plan.config.unpacks else Promoted if plan.promotes else Direct


def _allocate(plan: Plan, store_buffers: int, interpreted: bool) -> tuple[Any, ...]:
    stages = plan.config.stages
    pipeline = ClusterPipeline.allocate(
        stages=stages, teams=plan.teams, readers=plan.team_size, cluster=plan.cluster, interpreted=interpreted
    )
    return steps_of(plan).allocate(plan), epilogue.allocate(plan, store_buffers), pipeline


class _Block:
    """One persistent block. Its cluster takes every `clusters`-th tile; each step of those is one item."""

    def __init__(self, plan: Plan, clusters: int, refs: dict[str, Ref], scratch: Any) -> None:
        self.plan, self.clusters, self.refs = plan, clusters, refs
        buffers, self.staging, self.pipeline = scratch
        self.scheduler, self.steps = plan.scheduler, steps_of(plan)(plan, buffers, refs)
        self.gather = Gather.of(refs, buffers)
        self.first_tile = lax.axis_index("block")
        self.rank = lax.axis_index("cluster") if plan.cluster > 1 else 0
        self.waves = lax.div(self.scheduler.tiles(refs) - self.first_tile + (clusters - 1), clusters)

    def run(self, make_epilogue: MakeEpilogue) -> None:
        self.pipeline.initialise(row_gather.WARPS * lanes.COUNT if self.gather else 0)
        consumers = self.plan.config.consumers
        # Where the consumers can spare them, the producer gets more registers for its schedule and addresses.
        can_spare = self.plan.sum_registers <= MATRIX_REGISTERS and not self.plan.promotes
        registers = (232, 40) if consumers == 2 and can_spare else None
        consume = functools.partial(self._consume, make_epilogue)
        assist = self._gather_all if self.gather else None
        specialise(self._produce, consume, consumers=consumers, registers=registers, assist=assist)

    def _work(self, number: jax.Array) -> WorkTile:
        tile = self.scheduler.tile_of(self.first_tile, number, self.clusters)
        return self.scheduler.work(self.refs, tile, self.rank)

    def _produce(self) -> None:
        def load_tile(number: jax.Array, item: jax.Array) -> jax.Array:
            work = self._work(number)
            load = functools.partial(self._load, item, number & (self.plan.teams - 1))
            self.steps.with_edges(work, load)
            return item + work.steps

        self.pipeline.close(lax.fori_loop(0, self.waves, load_tile, jnp.int32(0)))

    def _load(self, item: jax.Array, team: jax.Array, work: WorkTile) -> None:
        def load_step(step: jax.Array, _: None) -> None:
            k = work.k_start + step * self.plan.block_k
            self.pipeline.fill(item + step, team, functools.partial(self._boxes, work, k))

        lax.fori_loop(0, work.steps, load_step, None)

    def _boxes(self, work: WorkTile, k: Index, slot: Index) -> Iterator[Box]:
        gather = self.gather
        if gather and interpreter.is_active():  # It runs only one warp of the producer's warpgroup.
            gather.start(work, k, gather.read_rows(work, k, 0), 0, slot)
        return (box for box in self.steps.boxes(work, k, slot) if not (gather and box.array is gather.array))

    def _gather_all(self, warp: jax.Array) -> None:
        @pl.when(warp < row_gather.WARPS)
        def _() -> None:
            lax.fori_loop(0, self.waves, functools.partial(self._gather_tile, warp), jnp.int32(0))
            ptx.run("cp.async.wait_all;")

    def _gather_tile(self, warp: jax.Array, number: jax.Array, item: jax.Array) -> jax.Array:
        gather, work, depth = self.gather, self._work(number), self.plan.block_k
        assert gather is not None

        def gather_step(step: jax.Array, rows: list[jax.Array]) -> list[jax.Array]:
            k = work.k_start + step * depth
            # Read a step ahead, so that the copies need not wait for them.
            following = gather.read_rows(work, k + depth, warp) if self.plan.problem.ragged == "k" else rows
            self.pipeline.copy(item + step, functools.partial(gather.start, work, k, rows, warp))
            return following

        lax.fori_loop(0, work.steps, gather_step, gather.read_rows(work, work.k_start, warp))
        return item + work.steps

    def _consume(self, make_epilogue: MakeEpilogue, consumer: jax.Array) -> None:
        plan, teams = self.plan, self.plan.teams
        team, member = (consumer, 0) if plan.config.ping_pong else (0, consumer)
        out, ping_pong = make_epilogue(plan, self.refs, self.staging, consumer), PingPong(consumer, teams)

        def run_tile(own: jax.Array, carry: Any) -> Any:
            (item, deferred), number = carry, own * teams + team
            if teams > 1:  # The other team's items are skipped.
                item += jnp.where(number > 0, self._work(lax.max(number - 1, 0)).steps, 0)
            work = self._work(number)
            origin = self._origin(work, member)
            vectors = out.prefetch(work, origin)
            self.steps.begin(work)
            ping_pong.wait()
            total = self._accumulate(work, item, team, member, self._deferred_stores(out, deferred))
            ping_pong.hand_over()
            products = self.steps.products(member, total)
            if self.steps.is_async:
                self._release(item + work.steps - 1)
            values = out.finish(work, origin, products, vectors)
            for store in range(out.immediate_stores):
                out.store(store, next(values), origin)
            return item + work.steps, deferred and (list(values), origin)

        deferred = out.no_deferred_stores(plan.problem.ragged == "m") if plan.config.defers_stores else None
        own_tiles = lax.div(self.waves - team + (teams - 1), teams)
        _, deferred = lax.fori_loop(0, own_tiles, run_tile, (jnp.int32(0), deferred))
        for store in self._deferred_stores(out, deferred):
            store()
        tiles.wait_for_stores()

    def _release(self, item: Index) -> None:
        self.pipeline.release(item, fence=self.plan.config.unpacks)  # `Promoted` fences its own loads.

    def _origin(self, work: WorkTile, member: Index) -> Origin:
        (rows, columns), config = self.plan.consumer_tile, self.plan.config
        row, column = (0, member * columns) if config.swaps or config.unpacks else (member * rows, 0)
        if work.row_end is not None and config.splits > 1:
            above = work.out_batch * self.plan.problem.m
            return Origin(jnp.int32(0), above + work.row + row, work.column + column, above + work.row_end)
        return Origin(jnp.int32(work.out_batch), work.row + row, work.column + column, work.row_end)

    def _deferred_stores(self, out: Epilogue, deferred: Any) -> list[Callable[[], None]]:
        """The stores of the tile before, if they were deferred."""
        if deferred is None:
            return []
        values, origin = deferred
        numbered = enumerate(values, out.immediate_stores)
        return [functools.partial(out.store, number, value, origin) for number, value in numbered]

    def _accumulate(self, work: WorkTile, item: Index, team: Index, member: Index, stores: list[Any]) -> Any:
        """A tile's main loop. The deferred stores are spread over its first steps."""
        stagger = self.plan.stagger

        def step(number: Index, total: Any) -> Any:
            if stagger and not isinstance(number, int):
                wait_if((member == 1) & (number == work.steps - stagger))
            slot = self.pipeline.wait(item + number, team)
            self.steps.trim(work, number, slot, member)
            if self.gather and not interpreter.is_active():  # To wgmma, `cp.async` is an ordinary store.
                ptx.run("fence.proxy.async.shared::cta;")
            is_first, total = total is None, self.steps.multiply(slot, member, total)
            if not self.steps.is_async:
                self._release(item + number)
            elif not is_first:
                mma.drain(1)
                self._release(item + number - 1)
            return total

        sure_steps = work.steps if isinstance(work.steps, int) else 1
        peeled, total = max(1, min(len(stores), sure_steps, MOST_DEFERRING_STEPS)), None
        for number in range(peeled):
            total = step(number, total)
            for store in stores[number * len(stores) // peeled : (number + 1) * len(stores) // peeled]:
                store()
        total = lax.fori_loop(peeled, work.steps, step, total)
        if stagger:
            arrive_if(jnp.equal(member, 0))
        return total
