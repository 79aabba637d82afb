"""The kernel's epilogue: scales, bias and activation in registers, and stores straight from them."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels.backends.mosaic.ampere import mma
from pallas_kernels.backends.mosaic.ampere.windows import Window
from pallas_kernels.backends.mosaic.common import layouts
from pallas_kernels.backends.mosaic.common.gather_scatter import gather
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, Index
from pallas_kernels.ops.matmul.ampere.plan import Plan
from pallas_kernels.ops.matmul.ampere.stack import Stack
from pallas_kernels.ops.matmul.scheduler import WorkTile


def store(
    plan: Plan, stacks: dict[str, Stack], work: WorkTile, corner: tuple[Index, Index], total: jax.Array
) -> None:
    """Finishes and writes the part of a tile that starts at `corner`, 64 folded rows at a time."""
    problem, columns = plan.problem, plan.warp_tile[1]
    shape, parts = (WARPGROUP_ROWS, columns), plan.warpgroup_tile[1] // columns
    column = corner[1] + mma.places(0, parts, columns)[1]
    inside = problem.n - column if problem.n % plan.config.block_n else None

    def window(name: str, batch: Index, row: jax.Array) -> Window:
        count = inside
        if work.row_end is not None or problem.m % plan.config.block_m:
            row_end = problem.m if work.row_end is None else work.row_end
            count = jnp.where(row < row_end, columns if inside is None else inside, 0)
        return Window(stacks[name].ref, shape, stacks[name].first_row(batch) + row, column, count)

    @functools.cache
    def read_shared(name: str) -> jax.Array:
        """What all rows have in common."""
        stack = stacks[name]
        if stack.shape[1] == 1:
            return stack.ref[stack.start_of(work), 0]
        return layouts.widen(Window(stack.ref, shape, stack.start_of(work), column, inside).load())

    def read(row: jax.Array, name: str) -> jax.Array:
        stack = stacks[name]
        if len(stack.shape) == 3:
            return layouts.widen(window(name, work.batch, row).load())
        if name == "lhs_scale" and stack.shape[1] > 1:
            by_row = gather(stack.ref.at[stack.start_of(work)], row, layouts.PER_ROW)
            return layouts.spread(by_row, shape, 0)
        return read_shared(name)

    for band in range(len(total) // WARPGROUP_ROWS):
        row = corner[0] + mma.places(band, parts, columns)[0]
        sums = total[band * WARPGROUP_ROWS : (band + 1) * WARPGROUP_ROWS]
        products = [sums[:, first : first + columns] for first in range(0, sums.shape[1], columns)]
        for name, block in plan.finish(work, products, functools.partial(read, row)).items():
            window(name, work.out_batch, row).store(block, in_pieces=True)
