"""A matrix in registers against a float32 or int32 vector in global memory, along its diagonals.

With `step` of 1 or -1, element (i, j) goes with `vector[corner + step * (j - i)]`. A thread's two rows are
eight apart, as its strips of columns are, so they share all but one strip's diagonals.
"""

from typing import Any

import jax
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels.backends.mosaic.common import interpreter, layouts, ptx
from pallas_kernels.backends.mosaic.common.indexing import Index, Ref


def positions(corner: Index, shape: tuple[int, ...], step: int) -> jax.Array:
    return corner + step * (layouts.iota(shape, 1) - layouts.iota(shape, 0))


def load(vector: Ref, corner: Index, shape: tuple[int, int], step: int) -> jax.Array:
    """The Toeplitz matrix of a kernel's input, which must have all its entries."""
    if interpreter.is_active():
        return vector[...][positions(corner, shape, step)]

    def read(_: Any, ref: ir.Value, first: ptx.Integer) -> Any:
        row, column = ptx.matrix_position()
        own = ptx.address(ref) + ptx.wide(first + (column - row) * step) * 4
        distances = [j + k - i for i, j in ptx.pair_offsets(shape) for k in range(2)]
        words = {
            distance: ptx.emit(f"ld.global.nc.b32 $0, [$1+{4 * step * distance}];", own, results=[32])
            for distance in dict.fromkeys(distances)
        }
        return ptx.assemble([words[distance][0] for distance in distances], shape, vector.dtype)

    result = plgpu.ShapeDtypeStruct(shape, np.dtype(vector.dtype), layouts.MATRIX)
    return ptx.call(read, inputs=[vector], indices=[corner], returns=result)
