"""One step of the main loop, for each kind of operand: what the producer loads, and what a consumer does."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backends.mosaic.common import layouts
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, Index, Ref
from pallas_kernels.backends.mosaic.hopper import mma
from pallas_kernels.backends.mosaic.tma import copies, tiles
from pallas_kernels.backends.mosaic.tma.copies import Box
from pallas_kernels.backends.mosaic.tma.fence import proxy_fence
from pallas_kernels.backends.mosaic.tma.tiles import Tile
from pallas_kernels.ops.matmul.hopper.plan import Plan
from pallas_kernels.ops.matmul.hopper.promotion import Promotion, promote
from pallas_kernels.ops.matmul.scheduler import WorkTile

type Products = list[list[jax.Array]]
"""For each 64 rows of a consumer's accumulator, its product with each rhs."""


class Direct:
    """Both factors go from shared memory to the tensor cores, which add up all the steps.

    The two weights of a gated product lie side by side, so that one instruction multiplies both.
    """

    is_async = True
    """Whether a step's product is still reading its slot when `multiply` returns."""

    def __init__(self, plan: Plan, buffers: dict[str, Ref], refs: dict[str, Ref]) -> None:
        self.plan, self.config, self.rhs_names = plan, plan.config, plan.problem.rhs_names
        self.buffers, self.refs = buffers, refs

    @staticmethod
    def allocate(plan: Plan) -> dict[str, Any]:
        stages, rows, depth = plan.config.stages, plan.config.block_m, plan.block_k
        lhs_shape = (depth, rows) if plan.lhs_transposed else (rows, depth)
        rhs_shape = (plan.width, depth) if plan.rhs_transposed else (depth, plan.width)
        return allocate_scales(plan) | {
            "lhs": tiles.allocate(stages, *lhs_shape, plan.dtype_of("lhs")),
            "rhs": tiles.allocate(stages, *rhs_shape, plan.dtype_of("rhs")),
        }

    def with_edges(self, work: WorkTile, run: Callable[[WorkTile], None]) -> None:
        """Calls `run` with `work.rows` and `work.columns` filled in, since a TMA copy has a static size."""
        plan, problem, config = self.plan, self.plan.problem, self.config
        if not plan.lhs_transposed and (problem.ragged is None or problem.m < config.block_m):
            run = functools.partial(_at_edge, run, "rows", work.row, config.block_m, problem.m)
        if plan.rhs_transposed:
            run = functools.partial(_at_edge, run, "columns", work.column, config.block_n, problem.n)
        run(work)

    def boxes(self, work: WorkTile, k: Index, slot: Index) -> Iterator[Box]:
        plan, lhs, rhs = self.plan, Tile.of(self.buffers["lhs"], slot), Tile.of(self.buffers["rhs"], slot)
        yield from _boxes_of(
            lhs.T if plan.lhs_transposed else lhs,
            self.refs["lhs"],
            (work.batch_in(self.refs["lhs"]), work.row, k),
            start=0,
            count=self.config.block_m,
            inside=work.rows,
            row_end=work.k_end if plan.lhs_transposed else work.row_end,
            multicast=self.config.cluster_n > 1,
        )
        for number, (name, first, count) in enumerate(self._rhs_parts()):
            yield from _boxes_of(
                rhs if plan.rhs_transposed else rhs.T,
                self.refs[name],
                (work.batch_in(self.refs[name]), work.column + first, k),
                start=number * count,
                count=count,
                inside=None if work.columns is None else max(work.columns - first, 1),
                row_end=work.k_end,
                multicast=self.config.cluster_m > 1,
            )
        yield from self._scale_boxes(work, k, slot)

    def begin(self, work: WorkTile) -> None:
        """Reads what all the steps of a consumer's tile need."""

    def trim(self, work: WorkTile, step: Index, slot: Index, member: Index) -> None:
        """Clears what a slot holds beyond the tile's range of k, if TMA could not leave that out."""

    def multiply(self, slot: Index, member: Index, total: Any | None) -> Any:
        rows = self.plan.consumer_tile[0]
        return self._start(slot, member * rows, rows, total)

    def products(self, member: Index, total: Any) -> Products:
        whole = mma.wait(total)
        return [
            self._by_rhs(whole[row : row + WARPGROUP_ROWS]) for row in range(0, len(whole), WARPGROUP_ROWS)
        ]

    def _rhs_parts(self) -> list[tuple[str, int, int]]:
        """What lies side by side in a slot: which rhs, from which of the tile's columns, and how many."""
        # With A and B swapped, consumers divide n, and each one's parts of a gate's weights are neighbours.
        columns = self.plan.consumer_tile[1] if len(self.rhs_names) > 1 else self.config.block_n
        return [(name, x, columns) for x in range(0, self.config.block_n, columns) for name in self.rhs_names]

    def _rows(self, factor: str, slot: Index, first: Index, count: int) -> Tile:
        """Part of a factor's slot, seen with k last."""
        tile = Tile.of(self.buffers[factor], slot)
        is_k_minor = not self.plan.lhs_transposed if factor == "lhs" else self.plan.rhs_transposed
        return tile.row_band(first, count) if is_k_minor else tile.column_band(first, count).T

    def _start(self, slot: Index, first_row: Index, rows: int, total: Any = None) -> mma.Accumulator:
        """Issues some rows of lhs times all of rhs."""
        rhs = self._rows("rhs", slot, 0, self.plan.width).T
        return mma.start(self._rows("lhs", slot, first_row, rows), rhs, total)

    def _by_rhs(self, product: jax.Array) -> list[jax.Array]:
        width = self.config.block_n
        return [product[:, first : first + width] for first in range(0, self.plan.width, width)]

    def _scale_boxes(self, work: WorkTile, k: Index, slot: Index) -> Iterator[Box]:
        for name in self.plan.loaded_with_each_step:
            array = self.refs[name]
            first = self.plan.scheduler.padded_row(work) if name == "lhs_scale" else work.column
            corner = (work.batch_in(array), k >> (self.plan.scale_depth.bit_length() - 1), first)
            yield Box(self.buffers[name].at[slot], array, corner, is_chunk=False, swizzle=None)


class SwapAB(Direct):
    """Swaps A and B, and so computes the transposed product.

    wgmma's left operand comes in blocks of 64 rows, but its right one in any multiple of 8 columns. With the
    lhs there, tiles can be cut to fit the token count and to fill the last wave.
    """

    def multiply(self, slot: Index, member: Index, total: Any | None) -> Any:
        columns = self.plan.width // self.plan.team_size
        own = self._rows("rhs", slot, member * columns, columns)
        return mma.start(own, Tile.of(self.buffers["lhs"], slot).T, total)

    def products(self, member: Index, total: Any) -> Products:
        whole, columns = mma.wait(total), self.plan.consumer_tile[1]
        return [
            [whole[row : row + WARPGROUP_ROWS] for row in range(first, len(whole), columns)]
            for first in range(0, columns, WARPGROUP_ROWS)
        ]


class Promoted(Direct):
    """FP8 with promotion: each step's product starts from zero, and is then scaled and added in float32.

    While one consumer does that, the other has the tensor cores.
    """

    is_async = False

    def multiply(self, slot: Index, member: Index, total: Any | None) -> Products:
        first_row = member * self.plan.consumer_tile[0]
        firsts = [first_row + block * WARPGROUP_ROWS for block in range(self.plan.mma_blocks)]
        blocks, has_scales = [], bool(self.plan.scaled_at_each_step)
        for block, first in enumerate(firsts):
            started = self._start(slot, first, WARPGROUP_ROWS)
            # The scales are loaded and fenced while products run, when a consumer has nothing else to do.
            if block == 0:
                if has_scales:
                    mma.end_block()
                promotions = self._promotions(slot, firsts)
            if has_scales and block == len(firsts) - 1:
                proxy_fence()
            earlier = [None] * len(self.rhs_names) if total is None else total[block]
            blocks.append(promote(started, promotions[block], earlier))
        return blocks

    def products(self, member: Index, total: Products) -> Products:
        return total

    def _promotions(self, slot: Index, firsts: list[Index]) -> list[list[Promotion]]:
        """The columns' scales are loaded only once, since these loads compete with wgmma's own."""
        by_columns = [self._of_columns(slot, name) for name in self.rhs_names]
        by_rows = [self._of_rows(slot, first) for first in firsts]
        return [[Promotion(self.config.block_n, by_row, each) for each in by_columns] for by_row in by_rows]

    def _of_rows(self, slot: Index, first: Index) -> jax.Array | None:
        if "lhs" not in self.plan.scaled_at_each_step:
            return None
        return layouts.load_vector(self.buffers["lhs_scale"].at[slot, 0, pl.ds(first, WARPGROUP_ROWS)], 0)

    def _of_columns(self, slot: Index, name: str) -> jax.Array | None:
        if name not in self.plan.scaled_at_each_step:
            return None
        scales = self.buffers[f"{name}_scale"].at[slot, 0]
        return scales[0] if self._has_one_scale_per_tile(name) else layouts.load_vector(scales, 1)

    def _has_one_scale_per_tile(self, name: str) -> bool:
        problem, block = self.plan.problem, self.plan.problem.block(name)
        assert block is not None
        step = block[problem.rhs_axes.index("n")]
        return step % self.config.block_n == 0 or step >= problem.n


class PromotedInGroups(Promoted):
    """The same for a sum over one group's rows, which starts and ends anywhere in a block of scales.

    With k as the minor axis, TMA can start only on 16 bytes. So it loads whole blocks, and in the first and
    the last of them each consumer zeroes the other groups' part of its lhs.
    """

    def boxes(self, work: WorkTile, k: Index, slot: Index) -> Iterator[Box]:
        return super().boxes(dataclasses.replace(work, k_end=None), k & -self.plan.block_k, slot)

    def trim(self, work: WorkTile, step: Index, slot: Index, member: Index) -> None:
        assert work.k_end is not None
        depth, rows = self.plan.block_k, self.plan.consumer_tile[0]
        k = (work.k_start & -depth) + step * depth
        first, stop = work.k_start - k, work.k_end - k

        @pl.when((first > 0) | (stop < depth))
        def _() -> None:
            self._rows("lhs", slot, member * rows, rows).keep_columns(first, stop)
            plgpu.commit_smem()


def allocate_scales(plan: Plan) -> dict[str, Any]:
    config, count = plan.config, plan.block_k // plan.scale_depth
    return {
        name: plgpu.SMEM(
            (config.stages, count, config.block_m if name == "lhs_scale" else config.block_n), dtype
        )
        for name, dtype in plan.loaded_with_each_step.items()
    }


def _at_edge(
    run: Callable[[WorkTile], None], field: str, first: Index, block: int, size: int, work: WorkTile
) -> None:
    short = dataclasses.replace(work, **{field: size % block})  # type: ignore[arg-type]
    if size % block == 0:
        run(work)
    elif size < block:
        run(short)
    else:
        lax.cond(first + block > size, lambda: run(short), lambda: run(work))


def _boxes_of(
    tile: Tile,
    array: Ref,
    corner: tuple[Index, Index, Index],
    *,
    start: int,
    count: int,
    inside: int | None,
    row_end: Index | None,
    multicast: bool,
) -> Iterator[Box]:
    """Loads `count` rows of a factor into `tile` from row `start` on. All is seen with k last.

    TMA writes zeros for what lies outside the array at less than half the speed of a load. No stored result
    depends on that part, so the copy stops after the rows that are `inside`, or fetches the first ones again.
    """
    (batch, first, k), options = corner, {"row_end": row_end, "multicast": multicast}
    if tile.transposed:
        for box in copies.of_tile(tile.T.column_band(start, count), array, (batch, k, first), **options):
            yield dataclasses.replace(box, corner=(batch, k, _if_inside(box.corner[2], array.shape[2])))
        return
    # Each block of a cluster loads half of a common box, in whole periods of the swizzle.
    unit = 16 if multicast else 1
    rows = count if inside is None else min(count, pl.align_to(inside, unit))
    first = _if_inside(first, array.shape[1]) if row_end is None else first
    yield from copies.of_tile(tile.row_band(start, rows), array, (batch, first, k), **options)


def _if_inside(index: Index, size: int) -> jax.Array:
    return lax.select(index < size, index, jnp.int32(0))
