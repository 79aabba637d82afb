"""Matrices in shared memory, laid out so that both TMA and wgmma can use them.

A matrix is stored as *chunks* of columns, 128 bytes wide and swizzled. Each chunk is one TMA box, so a copy
may start at any row and have any row count and any width in multiples of 16 bytes: TMA reads zeros past
the edge of an array, and drops writes there.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import arith, vector

from pallas_kernels.backends.mosaic.common import interpreter, layouts, ptx
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_THREADS, Index, Ref
from pallas_kernels.backends.mosaic.tma import narrow_box
from pallas_kernels.backends.mosaic.tma.ring_buffer import Ring

CHUNK_BYTES = 128
SWIZZLE = (plgpu.SwizzleTransform(CHUNK_BYTES),)  # type: ignore[abstract]
SWIZZLED = plgpu.RefType(SWIZZLE)
_UNSWIZZLED = 16
_BITS_BETWEEN = """{
    .reg .b32 low, high;
    max.s32 low, $1, 0; shl.b32 low, 0xffffffff, low;
    max.s32 high, $2, 0; shl.b32 high, 0xffffffff, high;
    xor.b32 $0, low, high;
}"""


def chunk_width(dtype: DTypeLike) -> int:
    return CHUNK_BYTES // jnp.dtype(dtype).itemsize


def chunk_count(columns: int, dtype: DTypeLike) -> int:
    """The chunks of a matrix, and so the copies and barrier arrivals that fill it."""
    return pl.cdiv(columns, chunk_width(dtype))


def allocate(slots: int, rows: int, columns: int, dtype: DTypeLike) -> Any:
    """Scratch for `slots` matrices. `rows` is a multiple of 8, the period of the swizzle."""
    shape = (slots, chunk_count(columns, dtype), rows, chunk_width(dtype))
    return plgpu.SMEM(shape, dtype, transforms=SWIZZLE)


def allocate_ring(
    stages: int, rows: int, columns: int, *, dtype: DTypeLike, consumers: int, other_copies: int = 0
) -> Ring:
    """A ring of matrices, each of which arrives together with `other_copies` more copies."""
    copies = chunk_count(columns, dtype) + other_copies
    return Ring.allocate(
        allocate(stages, rows, columns, dtype), stages=stages, copies=copies, consumers=consumers
    )


@dataclasses.dataclass(frozen=True)
class Tile:
    """A window on one slot of `allocate`. Rows and columns are as stored, whether or not it is transposed."""

    buffer: Ref
    slot: Index
    rows: int
    columns: int
    first_row: Index = 0
    first_column: Index = 0
    transposed: bool = False

    @classmethod
    def of(cls, buffer: Ref, slot: Index = 0, columns: int | None = None) -> Self:
        _, chunks, rows, width = buffer.shape
        return cls(buffer, slot, rows, columns or chunks * width)

    @property
    def dtype(self) -> jnp.dtype:
        return self.buffer.dtype

    @property
    def shape(self) -> tuple[int, int]:
        return (self.columns, self.rows) if self.transposed else (self.rows, self.columns)

    @property
    def T(self) -> Self:
        return dataclasses.replace(self, transposed=not self.transposed)

    def row_band(self, first: Index, count: int) -> Self:
        """Some of the stored rows, starting at a multiple of 8."""
        return dataclasses.replace(self, first_row=self.first_row + first, rows=count)

    def row_bands(self, count: int) -> list[Self]:
        return [self.row_band(band * self.rows // count, self.rows // count) for band in range(count)]

    def column_band(self, first: Index, count: int) -> Self:
        """Some of the stored columns. It starts on a chunk, or lies within one and is only used by wgmma."""
        return dataclasses.replace(self, first_column=self.first_column + first, columns=count)

    def load(self, source: Ref, index: tuple[Index, ...], barrier: Ref, *, rows_axis: int) -> None:
        """Starts to copy from global memory. `index` is the first element; the last axis has the columns.

        Only a lone warp may load a tile that ends inside a chunk. The rest of that chunk is then undefined.
        """
        width = chunk_width(self.dtype)
        for number, (chunk, window) in enumerate(self._windows(source, index, rows_axis)):
            if (left := self.columns - number * width) < width and not interpreter.is_active():
                corner = *index[:-1], index[-1] + number * width
                narrow_box.load(source, corner, rows_axis, chunk, left, barrier)
            else:
                plgpu.copy_gmem_to_smem(window, chunk, barrier)

    def store(
        self, target: Ref, index: tuple[Index, ...], *, rows_axis: int, when: jax.Array | None = None
    ) -> None:
        """Starts to copy to global memory, as one group for `wait_for_stores`."""
        for chunk, window in self._windows(target, index, rows_axis):
            if interpreter.is_active():
                pl.when(when is None or when)(functools.partial(plgpu.copy_smem_to_gmem, chunk, window))
            else:
                plgpu.copy_smem_to_gmem(chunk, window, when, commit_group=False)
        if not interpreter.is_active():
            plgpu.commit_smem_to_gmem_group()

    def add_to(
        self, target: Ref, index: tuple[Index, ...], *, rows_axis: int, replaces: jax.Array | None = None
    ) -> None:
        """Adds atomically, unless it `replaces` as `store` does. No chunk may lie partly outside it."""
        for number, (chunk, window) in enumerate(self._windows(target, index, rows_axis)):
            if interpreter.is_active():
                inside = index[-1] + number * chunk_width(self.dtype) < target.shape[-1]
                inside &= index[rows_axis] < target.shape[rows_axis]
                pl.when(inside)(functools.partial(_add_or_replace, window, chunk[...], replaces))
            elif replaces is None:
                plgpu.copy_smem_to_gmem(chunk, window, commit_group=False, reduction_op="add")
            else:  # Predicated, because a branch would make ptxas wait for the wgmmas in flight.
                plgpu.copy_smem_to_gmem(chunk, window, replaces, commit_group=False)
                plgpu.copy_smem_to_gmem(chunk, window, ~replaces, commit_group=False, reduction_op="add")
        if not interpreter.is_active():
            plgpu.commit_smem_to_gmem_group()

    def write_through(
        self,
        value: jax.Array,
        target: Ref,
        index: tuple[Index, ...],
        *,
        rows_axis: int,
        is_free: bool = False,
    ) -> None:
        """Stores registers to global memory by way of this tile, in as many rounds as its width needs.

        It waits for earlier stores, which queue behind the loads, unless none reads the tile: it `is_free`.
        """
        for first in range(0, value.shape[1], self.columns):
            part = value[:, first : first + self.columns]
            if first or not is_free:
                wait_for_stores()
            self.write(part)
            plgpu.commit_smem()
            corner = (*index[:-1], index[-1] + first)
            self.column_band(0, part.shape[1]).store(target, corner, rows_axis=rows_axis)

    def write(self, value: jax.Array, *, transpose: bool = False) -> None:
        """Stores registers. Call `plgpu.commit_smem` before TMA or wgmma reads them.

        To `transpose` them, they must be 16-bit, with as many rows as whole chunks have columns.
        """
        width = chunk_width(self.dtype)
        if not transpose and (padding := -value.shape[1] % width):
            value = jnp.concatenate([value, layouts.full((value.shape[0], padding), 0, value.dtype)], axis=1)
        chunks = self.chunks(value.shape[0 if transpose else 1])
        if interpreter.is_active():
            chunks[...] = (value.T if transpose else value).reshape(self.rows, -1, width).transpose(1, 0, 2)
            return

        @plgpu.inline_mgpu(arg_types=(SWIZZLED, layouts.MATRIX))
        def store(_: Any, ref: Any, registers: mgpu.FragmentedArray) -> None:
            if transpose or self.dtype.itemsize != 2:
                registers.store_tiled(_as_tiled(ref, transpose), swizzle=CHUNK_BYTES)
            else:
                _store_matrices(ref, registers, chunk_rows=self.buffer.shape[2])

        store(chunks, value)

    def keep_rows(self, first: jax.Array, stop: jax.Array, *, threads: int = WARPGROUP_THREADS) -> None:
        """The first `threads` zero the rows outside [first, stop). A fence must follow before wgmma."""
        chunks = self.chunks(self.columns)
        if interpreter.is_active():
            row = jax.lax.broadcasted_iota(jnp.int32, chunks.shape, 1)
            chunks[...] = jnp.where((first <= row) & (row < stop), chunks[...], jnp.zeros((), self.dtype))
            return

        @plgpu.inline_mgpu(arg_types=(SWIZZLED, layouts.SCALAR, layouts.SCALAR))
        def clear(_: Any, ref: Any, low: mgpu.FragmentedArray, high: mgpu.FragmentedArray) -> None:
            # The swizzle stays within a row. Eight threads take one.
            thread = ptx.thread()
            address = ptx.register(thread * 16 + ptx.address(ref))
            for chunk, band in itertools.product(range(chunks.shape[0]), range(0, self.rows, threads // 8)):
                row, offset = (thread >> 3) + band, (chunk * self.buffer.shape[2] + band) * CHUNK_BYTES
                mgpu.utils.inline_ptx(
                    f"st.shared.v4.b32 [$0 + {offset}], {{0, 0, 0, 0}};",
                    address,
                    predicate=ptx.register((row < low) | (row >= high)),
                )

        clear(chunks, first, stop)

    def keep_columns(self, first: Index, stop: Index) -> None:
        """The same for the columns of one chunk of bytes, whose rows are a multiple of 16."""
        chunks = self.chunks(self.columns)
        if interpreter.is_active():
            column = jax.lax.broadcasted_iota(jnp.int32, chunks.shape, 2)
            chunks[...] = jnp.where(
                (first <= column) & (column < stop), chunks[...], jnp.zeros((), self.dtype)
            )
            return

        def clear(_: Any, ref: Any, low: ptx.Integer, high: ptx.Integer) -> None:
            # Eight threads take a row. The swizzle gives a thread the same 16 columns in each of its rows.
            thread = ptx.thread()
            address, column = thread * 16 + ptx.address(ref), ((thread ^ thread >> 3) & 7) * 16
            bits = [((low - column - x) * 8, (high - column - x) * 8) for x in range(0, 16, 4)]
            masks = [ptx.emit(_BITS_BETWEEN, *each, results=[32], pure=True)[0] for each in bits]
            places = [f"+ {band * CHUNK_BYTES}" for band in range(0, self.rows, 16)]
            rows = [
                ptx.emit(f"ld.shared.v4.b32 {{$0, $1, $2, $3}}, [$4 {x}];", address, results=[32] * 4)
                for x in places
            ]
            for place, words in zip(places, rows, strict=True):
                kept = map(arith.andi, words, masks)
                ptx.emit(f"st.shared.v4.b32 [$0 {place}], {{$1, $2, $3, $4}};", address, *kept)

        ptx.call(clear, transformed=[(chunks, SWIZZLED)], indices=[first, stop])

    def read(self) -> jax.Array:
        """Loads whole chunks into registers.

        An arrival on a barrier does not wait for these loads. So before TMA may refill the tile, a proxy
        fence or a finished product of their values must follow.
        """
        chunks = self.chunks(self.columns)
        if interpreter.is_active():
            stored = chunks[...].transpose(1, 0, 2).reshape(self.rows, -1)
            first = self.first_column % chunk_width(self.dtype)
            stored = jax.lax.dynamic_slice_in_dim(stored, first, self.columns, axis=1)
            return stored.T if self.transposed else stored

        # ldmatrix transposes 16-bit elements only. Wider ones are fetched one by one.
        one_by_one = self.transposed and self.dtype.itemsize == 4
        layout = layouts.UNPAIRED if one_by_one else layouts.MATRIX

        @plgpu.inline_mgpu(
            arg_types=(SWIZZLED,), return_type=plgpu.ShapeDtypeStruct(self.shape, self.dtype, layout)
        )
        def load(_: Any, ref: Any) -> mgpu.FragmentedArray:
            return mgpu.FragmentedArray.load_tiled(
                _as_tiled(ref, self.transposed),
                CHUNK_BYTES,
                layout=layout.to_mgpu(),
                optimized=not one_by_one,
                is_signed=mgpu.utils.is_signed(self.dtype),
            )

        return plgpu.layout_cast(load(chunks), layouts.MATRIX)

    def chunk(self, number: int) -> Ref:
        """One chunk's rows, as TMA copies them."""
        return self.buffer.at[self.slot, self._first_chunk() + number, pl.ds(self.first_row, self.rows)]

    def _first_chunk(self) -> Index:
        return self.first_column >> (chunk_width(self.dtype).bit_length() - 1)

    def chunks(self, columns: int) -> Ref:
        chunks = pl.ds(self._first_chunk(), chunk_count(columns, self.dtype))
        return self.buffer.at[self.slot, chunks, pl.ds(self.first_row, self.rows)]

    def _windows(self, array: Ref, index: tuple[Index, ...], rows_axis: int) -> Iterator[tuple[Ref, Ref]]:
        """Pairs each chunk with its part of `array`."""
        width = chunk_width(self.dtype)
        for chunk in range(chunk_count(self.columns, self.dtype)):
            window: list[Any] = list(index)
            window[rows_axis] = pl.ds(_traced(index[rows_axis]), self.rows)
            window[-1] = pl.ds(_traced(index[-1] + chunk * width), width)
            yield self.chunk(chunk), array.at[tuple(window)]


def wait_for_stores(pending: int = 0) -> None:
    """Waits until all but the last `pending` calls of `Tile.store` have read their shared memory."""
    plgpu.wait_smem_to_gmem(0 if interpreter.is_active() else pending, wait_read_only=True)


def add_in_place(target: Ref, value: jax.Array) -> None:
    """Adds float32 registers to global memory, atomically. One thread's additions keep their order."""
    if interpreter.is_active():
        target[...] += value
        return

    # `plgpu.atomic_add` sends the two floats of a register apart, which doubles the requests to L2.
    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layouts.MATRIX))
    def add(_: Any, ref: Any, matrix: mgpu.FragmentedArray) -> None:
        whole = mgpu.memref_unsqueeze(mgpu.memref_unsqueeze(ref, 0), 0)
        transfers = matrix.transfer_tiled(
            whole, _UNSWIZZLED, mgpu.WGMMA_LAYOUT, matrix.shape, optimized=False
        )
        for register_of, *_, pointer in transfers:
            pair = [vector.extract(register_of(matrix.registers), [], [i]) for i in range(2)]
            mgpu.utils.inline_ptx("red.relaxed.gpu.global.add.v2.f32 [$0], {$1, $2};", pointer, *pair)

    add(target, value)


def _store_matrices(chunks: Any, matrix: mgpu.FragmentedArray, chunk_rows: int) -> None:
    """stmatrix for 16 bits. Mosaic's general store emits the same, but takes five times as long to lower."""
    thread = ptx.thread()
    own = ptx.address(chunks) + ((thread >> 1 & 48) + (thread & 15)) * CHUNK_BYTES
    own += ((thread >> 4 & 1) ^ (thread & 7)) * 16
    addresses = [own ^ first for first in range(0, CHUNK_BYTES, 32)]
    corners = ptx.pair_offsets(matrix.shape)[::4]
    for (row, column), pairs in zip(corners, itertools.batched(matrix.registers.flat, 4), strict=True):
        chunk, within = divmod(2 * column, CHUNK_BYTES)
        place = f"[$0 + {(chunk * chunk_rows + row) * CHUNK_BYTES}]"
        text = f"stmatrix.sync.aligned.m8n8.x4.shared.b16 {place}, {{$1, $2, $3, $4}};"
        ptx.emit(text, addresses[within // 32], *map(ptx.as_integer, pairs))


def _add_or_replace(target: Ref, value: jax.Array, replaces: jax.Array | None) -> None:
    target[...] = value + (target[...] if replaces is None else jnp.where(replaces, 0, target[...]))


def _as_tiled(chunks: Any, transpose: bool) -> Any:
    """Chunks as the one row of tiles, or the one column, that Mosaic's tiled loads and stores take."""
    row = mgpu.memref_unsqueeze(chunks, 0)
    return mgpu.memref_transpose(row, (1, 0, 3, 2)) if transpose else row


def _traced(start: Index) -> jax.Array:
    """A box may overhang its array, which Pallas refuses when it knows the start."""
    return jax.lax.add(jnp.int32(start), jnp.int32(0))
