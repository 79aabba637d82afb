"""A float32 accumulator in global memory that TMA adds to. A single warp zeroes it, or casts it to 16 bits.

The interpreter has no warps, so a kernel must leave these out when it is interpreted.
"""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxlib.mlir import ir

from pallas_kernels.backends.mosaic.common import lanes, ptx
from pallas_kernels.backends.mosaic.common.indexing import Index, Ref
from pallas_kernels.backends.mosaic.tma.tiles import CHUNK_BYTES

_FLOATS = 4  # that a lane moves with one instruction
_STORES_AT_ONCE = 8

# One statement with a rolled loop, or the compilers would spend more registers than a spare warp has.
_NARROW = """{{
    .reg .pred p;
    .reg .b64 from, to;
    .reg .b32 left, steps, low, high, x<{floats}>;
    mov.b64 from, $0; mov.b64 to, $1; mov.b32 left, $2; mov.b32 steps, {steps};
    again: .pragma "nounroll";
    {loads}
    {stores}
    add.s64 from, from, {read}; add.s64 to, to, {written};
    sub.s32 left, left, {rows}; sub.s32 steps, steps, 1;
    setp.gt.s32 p, steps, 0;
    @p bra.uni again;
}}"""
_LOAD = "ld.global.cs.v4.b32 {{x{0}, x{1}, x{2}, x{3}}}, [from + {offset}];"
_STORE = """
    mul.f32 x{0}, x{0}, {scale}; mul.f32 x{1}, x{1}, {scale}; cvt.rn.{pair}.f32 low, x{1}, x{0};
    mul.f32 x{2}, x{2}, {scale}; mul.f32 x{3}, x{3}, {scale}; cvt.rn.{pair}.f32 high, x{3}, x{2};
    setp.gt.s32 p, left, {row};
    @p st.global.cs.v2.b32 [to + {offset}], {{low, high}};"""


def zero(sums: Ref, corner: tuple[Index, Index, Index], rows: int) -> None:
    """Clears rows of a float32 [batch, heads, rows, columns] array, for TMA to add to."""
    stride = lanes.COUNT * _FLOATS * 4

    def clear(_: Any, ref: ir.Value, *indices: ptx.Integer) -> None:
        *start, step = indices
        own = _row_address(ref, sums, start) + ptx.wide(step * (stride * _STORES_AT_ONCE) + ptx.lane() * 16)
        for i in range(_STORES_AT_ONCE):
            ptx.emit(f"st.global.v4.b32 [$0 + {i * stride}], {{0, 0, 0, 0}};", own)

    @pl.loop(0, rows * sums.shape[-1] * 4 // (stride * _STORES_AT_ONCE))
    def _(step: jax.Array) -> None:
        ptx.call(clear, refs=[sums], indices=[*corner, step])

    ptx.run("fence.proxy.async.global;")


def narrow(
    sums: Ref, target: Ref, corner: tuple[Index, Index, Index], rows: int, *, scale: float, in_flight: int
) -> None:
    """Scales rows of `sums` into a 16-bit [batch, rows, heads, columns] array, as far as that reaches.

    A lane has `in_flight` loads under way at a time, of four registers each. Neither array is needed again
    soon, so both are marked as the first to leave L2.
    """
    length, width, columns = target.shape[1], target.shape[3], sums.shape[3]
    row_lanes = pl.next_power_of_2(columns // _FLOATS)
    text = _narrowing(sums, target, rows, scale, in_flight, lanes.COUNT // row_lanes)

    def run(_: Any, source: ir.Value, sink: ir.Value, *indices: ptx.Integer) -> None:
        (batch, head, row), share = indices, rows * columns * 4 // lanes.COUNT
        wanted = _row_address(source, sums, indices) + ptx.wide(ptx.lane() * share)
        for offset in range(0, share, CHUNK_BYTES):
            ptx.emit(f"prefetch.global.L2 [$0 + {offset}];", wanted)
        row, column = (
            row + (ptx.lane() >> (row_lanes.bit_length() - 1)),
            (ptx.lane() & (row_lanes - 1)) * _FLOATS,
        )
        read_at = _row_address(source, sums, (batch, head, row)) + ptx.wide(column.min(columns - _FLOATS) * 4)
        write_at = _row_address(sink, target, (batch, row, head)) + ptx.wide(column * 2)
        ptx.emit(text, read_at, write_at, (column < width).select(length - row, ptx.integer(ptx.register(0))))

    ptx.call(run, refs=[sums, target], indices=corner)


def _narrowing(sums: Ref, target: Ref, rows: int, scale: float, in_flight: int, rows_per_load: int) -> str:
    """PTX whose operands are where a lane starts to read and to write, and its remaining rows."""
    downs = range(0, min(rows, in_flight * rows_per_load), rows_per_load)
    read, written = sums.shape[3] * 4, target.shape[2] * target.shape[3] * 2
    pair = "bf16x2" if target.dtype == jnp.bfloat16 else "f16x2"
    store = functools.partial(_STORE.format, scale=ptx.float_literal(scale), pair=pair)
    names = dict(zip(downs, itertools.batched(itertools.count(), _FLOATS), strict=False))
    return _NARROW.format(
        floats=len(downs) * _FLOATS,
        steps=rows // downs.stop,
        loads="".join(_LOAD.format(*names[row], offset=row * read) for row in downs),
        stores="".join(store(*names[row], offset=row * written, row=row) for row in downs),
        read=downs.stop * read,
        written=downs.stop * written,
        rows=downs.stop,
    )


def _row_address(ref: ir.Value, array: Ref, indices: Any) -> ptx.Integer:
    return ptx.address(ref) + ptx.row_offset(array, indices)
