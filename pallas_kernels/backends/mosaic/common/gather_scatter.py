"""Gathers and scatters in global memory, with an address for each element. They suit small, odd shapes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, memref

from pallas_kernels.backends.mosaic.common import interpreter, layouts, ptx
from pallas_kernels.backends.mosaic.common.indexing import Index, Ref
from pallas_kernels.core import compat

NOWHERE = -1


def gather(source: Ref, positions: jax.Array, layout: Any) -> jax.Array:
    """`source[positions]` for a vector in global memory. Positions are clamped, and have this `layout`."""
    positions = jnp.clip(positions, 0, source.shape[0] - 1)
    if interpreter.is_active():
        return source[...][positions]

    @plgpu.inline_mgpu(
        arg_types=(compat.read_only_ref_type(), layout),
        return_type=plgpu.ShapeDtypeStruct(positions.shape, source.dtype, layout),
    )
    def load(_: Any, ref: ir.Value, places: mgpu.FragmentedArray) -> Any:
        return places.foreach(
            lambda place, _: memref.load(ref, [arith.index_castui(ir.IndexType.get(), place)]),
            create_array=True,
            is_signed=mgpu.utils.is_signed(source.dtype),
        )

    return load(source, positions)


def scatter(target: Ref, positions: jax.Array, values: jax.Array, layout: Any) -> None:
    """`target[positions] = values` for a vector in global memory, except at positions that are `NOWHERE`."""
    if interpreter.is_active():
        target[...] = target[...].at[positions].set(values, mode="drop", wrap_negative_indices=False)
        return
    bits = 8 * values.dtype.itemsize

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout, layout))
    def store(_: Any, ref: ir.Value, places: mgpu.FragmentedArray, registers: mgpu.FragmentedArray) -> None:
        base, word = mgpu.utils.memref_ptr(ref), ir.IntegerType.get_signless(bits)
        for place, value in zip(ptx.elements(places), ptx.elements(registers), strict=True):
            mgpu.utils.inline_ptx(
                f"st.global.b{bits} [$0], $1;",
                mgpu.utils.getelementptr(base, [place], word),
                arith.bitcast(word, value),
                predicate=arith.cmpi(arith.CmpIPredicate.ne, place, mgpu.c(NOWHERE, place.type)),
            )

    store(target, positions, values)


def scatter_rows(target: Ref, start: Index, stride: int, size: tuple[Index, int], matrix: jax.Array) -> None:
    """Stores the top left corner of `matrix`, of this `size`, with its rows `stride` elements apart.

    `start` counts the elements of `target`, whatever its shape. It and `stride` are even, and the
    columns come in eights.
    """
    rows, columns = size
    if interpreter.is_active():
        plgpu.wait_smem_to_gmem(0)  # It rewrites all of `target`, so no copy may be on its way there.
        row, column = (layouts.iota((len(matrix), matrix.shape[1]), axis) for axis in (0, 1))
        positions = jnp.where((row < rows) & (column < columns), start + row * stride + column, target.size)
        target[...] = target[...].ravel().at[positions].set(matrix, mode="drop").reshape(target.shape)
        return
    itemsize = matrix.dtype.itemsize

    def store(_: Any, ref: ir.Value, values: Any, start: ptx.Integer, rows: ptx.Integer) -> None:
        own_row, own_column = ptx.matrix_position()
        address = ptx.address(ref) + ptx.wide(start + own_row * stride + own_column) * itemsize
        for (row, column), pair in zip(ptx.pair_offsets(matrix.shape), values.registers.flat, strict=True):
            if column < columns:
                is_inside = own_row + row < rows
                mgpu.utils.inline_ptx(
                    f"st.global.b{16 * itemsize} [$0 + {(row * stride + column) * itemsize}], $1;",
                    ptx.register(address),
                    ptx.as_integer(pair),
                    predicate=ptx.register(is_inside),
                )

    ptx.call(store, refs=[target], matrices=[matrix], indices=[start, rows])
