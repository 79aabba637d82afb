"""Parks a float32 matrix in global memory, for the warpgroup that wrote it to read again.

It lies there in the order of the registers, so that a warp's instruction covers four whole cache lines.
In the order of its rows, one with half as many bytes would touch eight.
"""

import itertools
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels.backends.mosaic.common import interpreter, layouts, ptx
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_THREADS, Ref

_WORDS, _BYTES = 4, 16
"""Of a thread, in one instruction."""
_STRIDE = _BYTES * WARPGROUP_THREADS


def store(place: Ref, matrix: jax.Array) -> None:
    """`place` is contiguous, and has the shape of the matrix."""
    if interpreter.is_active():
        place[...] = matrix
        return

    def write(_: Any, ref: ir.Value, values: Any) -> None:
        own = _own_address(ref)
        for number, words in enumerate(itertools.batched(map(ptx.as_integer, ptx.elements(values)), _WORDS)):
            ptx.emit(f"st.global.v4.b32 [$0+{number * _STRIDE}], {{$1, $2, $3, $4}};", own, *words)

    ptx.call(write, refs=[place], matrices=[matrix])


def load(place: Ref) -> jax.Array:
    if interpreter.is_active():
        return place[...]

    def read(_: Any, ref: ir.Value) -> Any:
        own, words = _own_address(ref), []
        for offset in range(0, place.size * place.dtype.itemsize, _STRIDE):
            words += ptx.emit(
                f"ld.global.v4.b32 {{$0, $1, $2, $3}}, [$4+{offset}];", own, results=[32] * _WORDS
            )
        return ptx.assemble(words, place.shape, place.dtype)

    return ptx.call(
        read, refs=[place], returns=plgpu.ShapeDtypeStruct(place.shape, place.dtype, layouts.MATRIX)
    )


def _own_address(ref: ir.Value) -> ptx.Integer:
    return ptx.address(ref) + ptx.wide(ptx.thread() * _BYTES)
