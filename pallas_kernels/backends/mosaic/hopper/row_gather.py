"""Loads chosen rows of an array into a tile. Hopper's TMA cannot gather, so two warps do it by `cp.async`.

Eight lanes copy the 128 bytes of a chunk's row, so the warps take eight rows at a time. That is the period
of the swizzle, which is thus a constant for each thread.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxlib.mlir import ir

from pallas_kernels.backends.mosaic.common import interpreter, lanes, ptx
from pallas_kernels.backends.mosaic.common.indexing import Index, Ref
from pallas_kernels.backends.mosaic.tma.tiles import CHUNK_BYTES, SWIZZLED, Tile, chunk_width

WARPS = 2
_PIECE_BYTES = 16
_PERIOD = 8
_ROWS_IN_A_REGISTER = WARPS * lanes.COUNT

_FROM_EIGHT_LANES = "shfl.sync.idx.b32 $0, $1, {lane}, 0x181f, 0xffffffff;"
_COPY = """{{
    .reg .pred outside;
    setp.le.s32 outside, $2, {row};
    cp.async.cg.shared.global [$0+{target}], [$1+{source}], 16, outside;
}}"""


def read_rows(numbers: Ref, first: Index, count: int, warp: Index) -> list[jax.Array]:
    """`count` of the `numbers` from `first` on, spread over the lanes as `start` takes them."""
    if interpreter.is_active():
        return [lanes.load(numbers, first + jnp.arange(count, dtype=jnp.int32))]
    lane = lanes.index()
    own = first + (lane & 7) * _PERIOD + warp * (_PERIOD // WARPS) + (lane >> 3)
    return [lanes.load(numbers, own + row) for row in range(0, count, _ROWS_IN_A_REGISTER)]


def start(
    tile: Tile, array: Ref, rows: Sequence[jax.Array], inside: Index, column: Index, warp: Index
) -> None:
    """Starts to fill a whole slot from the `rows` of `array` [1, any, columns].

    All but the first `inside` rows get zeros, and so do columns past the array's.
    """
    chunks, width, length = tile.chunks(tile.columns), chunk_width(tile.dtype), array.shape[2]
    if interpreter.is_active():
        columns = column + jnp.arange(tile.columns, dtype=jnp.int32)[None]
        is_inside = (jnp.arange(tile.rows, dtype=jnp.int32)[:, None] < inside) & (columns < length)
        values = jnp.where(is_inside, array[0].astype(jnp.float32)[rows[0][:, None], columns], 0)
        chunks[...] = values.astype(tile.dtype).reshape(tile.rows, -1, width).transpose(1, 0, 2)
        return

    def copy(_: Any, shared: ir.Value, source: ir.Value, *indices: ptx.Integer) -> None:
        (inside, column, warp, *rows), size = indices, tile.dtype.itemsize
        own_row, piece = warp * (_PERIOD // WARPS) + (ptx.thread() >> 3 & 3), ptx.thread() & 7
        target = ptx.address(shared) + own_row * CHUNK_BYTES + (piece ^ own_row) * _PIECE_BYTES
        column += piece * (_PIECE_BYTES // size)
        base, none = ptx.address(source) + ptx.wide(column) * size, ptx.integer(ptx.register(0))
        left = [(column + x < length).select(inside - own_row, none) for x in range(0, tile.columns, width)]
        for row in range(0, tile.rows, _PERIOD):
            register, lane = divmod(row // _PERIOD, _ROWS_IN_A_REGISTER // _PERIOD)
            (number,) = ptx.emit(_FROM_EIGHT_LANES.format(lane=lane), rows[register], results=[32])
            address = base + ptx.wide(ptx.integer(number)) * (length * size)
            for chunk, count in enumerate(left):
                places = {"target": (chunk * tile.rows + row) * CHUNK_BYTES, "source": chunk * CHUNK_BYTES}
                ptx.emit(_COPY.format(row=row, **places), target, address, count)

    ptx.call(copy, transformed=[(chunks, SWIZZLED)], inputs=[array], indices=[inside, column, warp, *rows])
