"""The FP8 cast on Hopper. A block loads one tile, and reads it from shared memory once for each copy.

ldmatrix transposes the second reading, so that both copies find their maxima along rows, within a warp.
Several blocks share an SM, and so hide each other's loads.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backends.mosaic.common import layouts
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, WARPGROUP_WARPS, Ref, divide
from pallas_kernels.backends.mosaic.common.launch import launch
from pallas_kernels.backends.mosaic.hopper import HOPPER
from pallas_kernels.backends.mosaic.tma import tiles
from pallas_kernels.backends.mosaic.tma.tiles import Tile
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.kernel import Kernel, Priority
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.matmul.float8.problem import BLOCK, Float8Cast, NoKnobs
from pallas_kernels.ops.matmul.float8.scales import DTYPE, magnitudes, scale_and_inverse

_BANDS = range(0, BLOCK, WARPGROUP_ROWS)
_BAND_SHAPE = (WARPGROUP_ROWS, BLOCK)


class HopperCast(Kernel[Float8Cast, NoKnobs]):
    name = "hopper/Float8Cast"
    backend = HOPPER

    def priority(self, problem: Float8Cast, chip: Chip) -> Priority | None:
        return Priority.NATIVE

    def refusal(self, problem: Float8Cast, chip: Chip) -> None:
        return None

    def configs(self, problem: Float8Cast, chip: Chip) -> Sequence[NoKnobs]:
        return [NoKnobs()]

    def run(self, problem: Float8Cast, config: NoKnobs, chip: Chip, inputs: Arrays) -> Arrays:
        (batch, rows, columns), dtype, outputs = problem.matrices, problem.x.dtype, {}
        for copy in problem.copies:
            height, width = (rows, columns) if copy == "rows" else (columns, rows)
            outputs[copy] = jax.ShapeDtypeStruct((batch, height, width), DTYPE)
            outputs[f"{copy}_scale"] = jax.ShapeDtypeStruct((batch, width // BLOCK, height), jnp.float32)
        scratch = (
            tiles.allocate(1, BLOCK, BLOCK, dtype),
            tiles.allocate(len(problem.copies), BLOCK, BLOCK, DTYPE),
            plgpu.Barrier(num_arrivals=tiles.chunk_count(BLOCK, dtype)),
        )
        results = launch(
            functools.partial(_cast_tile, problem),
            {"x": inputs["x"].reshape(problem.matrices)},
            outputs,
            scratch,
            name="float8_cast",
            chip=chip,
            blocks=problem.x.size // BLOCK**2,
            warpgroups=1,
            reduction_bytes=4 * WARPGROUP_WARPS * BLOCK * problem.is_square,
        )
        results |= {f"{copy}_scale": results[f"{copy}_scale"].swapaxes(1, 2) for copy in problem.copies}
        return {name: results[name].reshape(x.shape) for name, x in problem.outputs.items()}


KERNEL = HopperCast()


def _cast_tile(problem: Float8Cast, refs: dict[str, Ref], scratch: Any) -> None:
    (loaded, staging, arrived), (_, rows, columns) = scratch, problem.matrices
    rest, across = divide(lax.axis_index("block"), columns // BLOCK)
    batch, down = divide(rest, rows // BLOCK)
    tile = Tile.of(loaded)
    tile.load(refs["x"], (batch, down * BLOCK, across * BLOCK), arrived, rows_axis=1)
    plgpu.barrier_wait(arrived)

    shared = _largest_of(tile) if problem.is_square else None
    for slot, copy in enumerate(problem.copies):
        row, column = (down, across) if copy == "rows" else (across, down)
        out = Tile.of(staging, slot)
        for band in _BANDS:
            part = tile.row_band if copy == "rows" else tile.T.column_band
            x = layouts.widen(part(band, WARPGROUP_ROWS).read())
            scale, inverse = scale_and_inverse(magnitudes(x).max(1) if shared is None else shared)
            out.row_band(band, WARPGROUP_ROWS).write(
                (x * layouts.spread(inverse, _BAND_SHAPE, 0)).astype(DTYPE)
            )
            refs[f"{copy}_scale"][batch, column, pl.ds(row * BLOCK + band, WARPGROUP_ROWS)] = scale
        plgpu.commit_smem()
        out.store(refs[copy], (batch, row * BLOCK, column * BLOCK), rows_axis=1)
    tiles.wait_for_stores()


def _largest_of(tile: Tile) -> jax.Array:
    """The tile's largest magnitude, for each row of a band."""
    bands = [magnitudes(layouts.widen(tile.row_band(band, WARPGROUP_ROWS).read())) for band in _BANDS]
    return layouts.spread(jnp.maximum(*bands).max(0), _BAND_SHAPE, 1).max(1)
