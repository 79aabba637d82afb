"""The kernel: a block sums one tile, with all its threads keeping several steps of `cp.async` in flight."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backends.mosaic.ampere import mma, thread_block, tiles, unpack
from pallas_kernels.backends.mosaic.ampere.thread_block import ThreadBlock
from pallas_kernels.backends.mosaic.ampere.tiles import Tile
from pallas_kernels.backends.mosaic.common import layouts
from pallas_kernels.backends.mosaic.common.gather_scatter import gather
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, WARPGROUP_WARPS, Index, Ref, divide
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.matmul.ampere import epilogue
from pallas_kernels.ops.matmul.ampere.plan import Plan
from pallas_kernels.ops.matmul.ampere.stack import Stack
from pallas_kernels.ops.matmul.mosaic import operands
from pallas_kernels.ops.matmul.scaling import shifted
from pallas_kernels.ops.matmul.scheduler import WorkTile


def multiply(plan: Plan, chip: Chip, inputs: Arrays) -> dict[str, jax.Array]:
    """Computes `plan.outputs`."""
    arrays, scheduler = operands.prepare(plan, inputs), plan.scheduler
    shapes = {name: x.shape for name, x in arrays.items()}
    shapes |= dict.fromkeys(plan.outputs, (scheduler.matrices, plan.problem.m, plan.problem.n))

    def body(threads: ThreadBlock, refs: dict[str, Ref], buffers: dict[str, Ref]) -> None:
        stacks = {name: Stack(refs[name], shape) for name, shape in shapes.items()}

        @pl.when(threads.number < scheduler.tiles(refs) if plan.problem.ragged == "m" else True)
        def _() -> None:
            _Block(plan, threads, stacks, buffers, scheduler.work(refs, threads.number, 0)).run()

    outputs = thread_block.launch(
        body,
        {name: x.reshape(Stack.flattened(x.shape)) for name, x in arrays.items()} | scheduler.tables(inputs),
        {name: x.update(shape=Stack.flattened(x.shape)) for name, x in plan.outputs.items()},
        allocate(plan),
        name=plan.problem.profile_name,
        chip=chip,
        blocks=scheduler.most_tiles,
        warpgroups=plan.warpgroups,
    )
    return {name: x.reshape(shapes[name]) for name, x in outputs.items()}


def allocate(plan: Plan) -> dict[str, Any]:
    config = plan.config
    buffers = {}
    for name in ("lhs", *plan.problem.rhs_names):
        side = config.block_m if name == "lhs" else config.block_n
        shape = (side, config.block_k) if _k_is_minor(plan, name) else (config.block_k, side)
        buffers[name] = tiles.allocate(config.stages, *shape, plan.dtype_of(name))
    for name, dtype in plan.loaded_with_each_step.items():
        buffers[name] = tiles.allocate(
            config.stages, config.block_k // plan.slice_depth, config.block_n, dtype
        )
    return buffers


def _k_is_minor(plan: Plan, factor: str) -> bool:
    return not plan.lhs_transposed if factor == "lhs" else plan.rhs_transposed


class _Block:
    def __init__(
        self,
        plan: Plan,
        threads: ThreadBlock,
        stacks: dict[str, Stack],
        buffers: dict[str, Ref],
        work: WorkTile,
    ) -> None:
        self.plan, self.threads, self.stacks, self.buffers, self.work = plan, threads, stacks, buffers, work
        problem, config, (rows, columns) = plan.problem, plan.config, plan.warpgroup_tile
        self.row_end = problem.m if work.row_end is None else work.row_end
        self.k_end = problem.k if work.k_end is None else work.k_end
        if config.splits > 1:
            self.k_end = work.k_start + jnp.minimum(work.steps * config.block_k, problem.k - work.k_start)
        # Where this warpgroup's part starts in the tile.
        self.row = threads.warpgroup * rows if rows < config.block_m else 0
        self.column = threads.warpgroup * columns if columns < config.block_n else 0
        self.parts = columns // plan.warp_tile[1]
        self.exponents: jax.Array | None = None
        self.sources: list[jax.Array] = []
        if "lhs_rows" in stacks:
            tile, rows_of = Tile.of(buffers["lhs"]), stacks["lhs_rows"].ref.at[0]
            self.sources = threads.look_up(
                tile, rows_of, lambda row: (work.row + row, row < self.row_end - work.row)
            )

    def run(self) -> None:
        plan, stages, (rows, columns) = self.plan, self.plan.config.stages, self.plan.warp_tile
        for step in range(stages - 1):
            self._fetch(step, step)
        if plan.config.unpacks and plan.shifts_codes("rhs") and not plan.scaled_at_each_step:
            self.exponents = self._read_exponents()
        shape = rows * WARPGROUP_WARPS, columns * len(plan.problem.rhs_names)
        start = (
            jnp.int32(0),
            jnp.int32(stages - 1),
            layouts.carried(layouts.full(shape, 0, plan.algorithm.sum_dtype)),
        )
        if plan.run_depth is None:
            *_, total = lax.fori_loop(0, self.work.steps, self._step, start)
        else:
            length = pl.cdiv(plan.run_depth, plan.config.block_k)
            runs, _ = divide(self.work.steps + (length - 1), length)
            *_, total = lax.fori_loop(0, runs, functools.partial(self._add_run, length), start)
        total = plgpu.layout_cast(total, layouts.MATRIX).astype(jnp.float32) * plan.headroom
        if not plan.rhs_transposed:
            total = unpack.in_order(total, plan.dtype_of("rhs"))
        corner = self.work.row + self.row, self.work.column + self.column
        epilogue.store(plan, self.stacks, self.work, corner, total)
        self.threads.wait()  # The last fetches, all of zeros, must not outlive the block's shared memory.

    def _add_run(self, length: int, run: jax.Array, carry: Any) -> Any:
        (*slots, total), first = carry, run * length
        start = *slots, layouts.carried(layouts.full(total.shape, 0.0))
        *slots, part = lax.fori_loop(first, jnp.minimum(first + length, self.work.steps), self._step, start)
        return *slots, total + part

    def _step(self, step: jax.Array, carry: Any) -> Any:
        """Its one barrier says both that this slot is full and that every warp has left the one before."""
        (slot, previous, total), config = carry, self.plan.config
        total = plgpu.layout_cast(total, layouts.MATRIX)
        self.threads.wait(config.stages - 2)
        for k in range(0, config.block_k, self.plan.slice_depth):
            if k == self.plan.fetches_at:
                self._fetch(step + (config.stages - 1), previous)
            total = self._multiply(slot, k, total)
        return lax.select(slot == config.stages - 1, jnp.int32(0), slot + 1), slot, layouts.carried(total)

    def _fetch(self, step: Index, slot: Index) -> None:
        """Past the end of k it fetches zeros, so that the loop has no branch."""
        plan, work = self.plan, self.work
        k = jnp.int32(work.k_start + step * plan.config.block_k)
        for name in ("lhs", *plan.problem.rhs_names):
            first, end = (work.row, self.row_end) if name == "lhs" else (work.column, plan.problem.n)
            if name == "lhs" and self.sources:
                tile, ref = Tile.of(self.buffers[name], slot), self.stacks[name].ref
                self.threads.fetch(
                    tile, ref, lambda row: (row, (row >= 0) & (k < self.k_end)), k, self.sources
                )
            elif _k_is_minor(plan, name):
                self._fetch_rows(name, slot, first, jnp.where(k < self.k_end, end - first, 0), k)
            else:
                self._fetch_rows(name, slot, k, self.k_end - k, first)
        for name in plan.loaded_with_each_step:
            self._fetch_scales(name, slot, k)
        self.threads.commit()

    def _fetch_rows(self, name: str, slot: Index, first: Index, count: Index, column: Index) -> None:
        stack, tile = self.stacks[name], Tile.of(self.buffers[name], slot)
        start = stack.start_of(self.work) + first
        self.threads.fetch(tile, stack.ref, lambda row: (start + row, row < count), column)

    def _fetch_scales(self, name: str, slot: Index, k: jax.Array) -> None:
        stack = self.stacks[name]

        def source(row: jax.Array) -> tuple[jax.Array, jax.Array]:
            own = k + row * self.plan.slice_depth
            return stack.start_of(self.work) + divide(own, self.plan.scale_depth)[0], own < self.k_end

        self.threads.fetch(Tile.of(self.buffers[name], slot), stack.ref, source, self.work.column)

    def _multiply(self, slot: Index, k: int, total: jax.Array) -> jax.Array:
        plan, names, (rows, columns) = self.plan, self.plan.problem.rhs_names, self.plan.warpgroup_tile
        left, rights = (
            self._slice("lhs", slot, k, self.row, rows),
            [self._right(name, slot, k) for name in names],
        )
        if not plan.scaled_at_each_step:
            return mma.product(plan.algorithm, left, rights, total, exponents=self.exponents)

        def read(part: str, rows: int = len(total)) -> jax.Array:
            own = [
                Tile.of(self.buffers[f"{name}_{part}"], slot).row_band(k // plan.slice_depth, 1)
                for name in names
            ]
            bands = [x.column_band(self.column, columns).split_columns(self.parts) for x in own]
            return unpack.read_scales(bands, rights[0], rows)

        has_zeros, shifts = "rhs_zero" in self.buffers, plan.shifts_codes("rhs")
        exponents = plan.exponent_of(read("scale", WARPGROUP_ROWS)) if shifts else None
        product = mma.product(
            plan.algorithm, left, rights, row_sums=has_zeros, headroom=plan.headroom, exponents=exponents
        )
        scales = read("scale")
        if has_zeros:
            product, sums = mma.split_row_sums(product)
            zeros = shifted(read("zero"), plan.exponent_of(scales)) if shifts else read("zero")
            product -= layouts.spread(sums, product.shape, 0) * zeros
        return total + product * plan.rest_of("rhs", scales)

    def _read_exponents(self) -> jax.Array:
        """What the weights' codes take of scales that hold for all of k."""
        names, within = self.plan.problem.rhs_names, unpack.columns_of(self._right("rhs", 0, 0))
        first = self.work.column + self.column + mma.places(0, self.parts, within.shape[1])[1]
        columns, stacks = (
            layouts.spread(first, within.shape, 0) + within,
            [self.stacks[f"{x}_scale"] for x in names],
        )
        scales = [gather(x.ref.at[x.start_of(self.work)], columns, layouts.MATRIX) for x in stacks]
        return self.plan.exponent_of(jnp.concatenate(scales, axis=1))

    def _right(self, name: str, slot: Index, k: int) -> Tile:
        return self._slice(name, slot, k, self.column, self.plan.warpgroup_tile[1]).T.split_columns(
            self.parts
        )

    def _slice(self, name: str, slot: Index, k: int, first: Index, count: int) -> Tile:
        """Part of a factor's slot, seen with k last."""
        tile, depth = Tile.of(self.buffers[name], slot), self.plan.slice_depth
        if _k_is_minor(self.plan, name):
            return tile.row_band(first, count).column_band(k, depth)
        return tile.column_band(first, count).row_band(k, depth).T
