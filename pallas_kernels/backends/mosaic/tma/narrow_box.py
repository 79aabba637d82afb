"""A TMA load of only the first columns of a swizzled chunk, which Mosaic cannot express.

TMA keeps the rows of such a box a whole swizzle span apart, and leaves the other columns as they were.
Filling them with zeros takes it as long as loading them, and longest where rows start inside a sector.
"""

from collections.abc import Sequence
from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels.backends.mosaic.common import ptx
from pallas_kernels.backends.mosaic.common.indexing import Index, Ref
from pallas_kernels.core import compat

_LOAD = """{{
    .reg .pred elected;
    elect.sync _|elected, 0xffffffff;
    @elected mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [$2], {bytes};
    @elected cp.async.bulk.tensor.{rank}d.shared::cluster.global.tile.mbarrier::complete_tx::bytes
        [$0], [$1, {{{corner}}}], [$2];
    bar.warp.sync 0xffffffff;
}}"""


def load(
    source: Ref, corner: Sequence[Index], rows_axis: int, chunk: Ref, columns: int, barrier: Ref
) -> None:
    """For one warp. It arrives on `barrier` as `plgpu.copy_gmem_to_smem` does."""
    (rows, width), size = chunk.shape, chunk.dtype.itemsize
    box = (*(rows if axis == rows_axis else 1 for axis in range(source.ndim - 1)), columns)
    minor_first = ", ".join(f"${3 + axis}" for axis in reversed(range(source.ndim)))
    text = _LOAD.format(bytes=rows * columns * size, rank=source.ndim, corner=minor_first)

    def start(context: Any, shared: ir.Value, array: ir.Value, *indices: ptx.Integer) -> None:
        ptx.emit(
            text, ptx.address(shared), compat.tma_descriptor(context, array, box, width * size), *indices
        )

    swizzled = plgpu.RefType((plgpu.SwizzleTransform(width * size),))  # type: ignore[abstract]
    indices = [compat.barrier_address(barrier), *corner]
    ptx.call(start, transformed=[(chunk, swizzled)], inputs=[source], indices=indices)
    plgpu.barrier_arrive(barrier)
