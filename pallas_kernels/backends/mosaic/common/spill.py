"""Parks a float32 matrix in global memory, for the warpgroup that wrote it to read again.

It lies there in the order of the registers, so that a warp's instruction covers four whole cache lines.
In the order of its rows, one with half as many bytes would touch eight.
"""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels.backends.mosaic.common import interpreter, layouts, ptx
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_THREADS, Ref

_WORDS, _BYTES, _STRIP = 4, 16, 8
"""Of a thread in one instruction, and the columns that this makes for a warpgroup."""
_STRIDE = _BYTES * WARPGROUP_THREADS


def store(place: Ref, matrix: jax.Array, columns: jax.Array | None = None) -> None:
    """`place` is contiguous, and has the shape of the matrix: 64 rows, and columns in eights.

    With `columns`, only so many are moved. That takes no branch, at which ptxas would wait for every wgmma.
    """
    if interpreter.is_active():
        place[...] = _first(columns, matrix, place[...])
        return

    def write(_: Any, ref: ir.Value, values: Any, *limit: ptx.Integer) -> None:
        own = _own_address(ref)
        for strip, words in enumerate(itertools.batched(map(ptx.as_integer, ptx.elements(values)), _WORDS)):
            text = f"{'@$5 ' * len(limit)}st.global.v4.b32 [$0+{strip * _STRIDE}], {{$1, $2, $3, $4}};"
            ptx.emit(text, own, *words, *(x > strip * _STRIP for x in limit))

    ptx.call(write, refs=[place], matrices=[matrix], indices=[] if columns is None else [columns])


def load(place: Ref, columns: jax.Array | None = None) -> jax.Array:
    """Zeros past any `columns`."""
    if interpreter.is_active():
        return _first(columns, place[...], 0.0)

    def read(_: Any, ref: ir.Value, *limit: ptx.Integer) -> Any:
        own, words = _own_address(ref), []
        guard = ("".join(f"mov.b32 ${i}, 0; " for i in range(_WORDS)) + "@$5 ") * len(limit)
        for strip in range(place.shape[1] // _STRIP):
            text = f"{guard}ld.global.v4.b32 {{$0, $1, $2, $3}}, [$4+{strip * _STRIDE}];"
            words += ptx.emit(text, own, *(x > strip * _STRIP for x in limit), results=[32] * _WORDS)
        return ptx.assemble(words, place.shape, place.dtype)

    result = plgpu.ShapeDtypeStruct(place.shape, place.dtype, layouts.MATRIX)
    return ptx.call(read, refs=[place], indices=[] if columns is None else [columns], returns=result)


def _first(columns: jax.Array | None, matrix: jax.Array, rest: jax.Array | float) -> jax.Array:
    return matrix if columns is None else jnp.where(jnp.arange(matrix.shape[1]) < columns, matrix, rest)


def _own_address(ref: ir.Value) -> ptx.Integer:
    return ptx.address(ref) + ptx.wide(ptx.thread() * _BYTES)
