"""Turns a tile of 4 or 8 bits into `mma`'s right operand in registers, exactly, with sm_80's instructions.

`ldmatrix` transposes 16 bits at a time. So where k runs down a tile's rows, a thread gets two or four
neighbouring columns at once, and the product's columns come out in *packed order*: within each piece, column
`run * i + j` is at `8 * j + i`. `in_order` undoes that, once, after the last step of a sum.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir

from pallas_kernels.backends.mosaic.ampere import quads, tiles
from pallas_kernels.backends.mosaic.ampere.tiles import STRIP, Addresses, Tile
from pallas_kernels.backends.mosaic.common import interpreter, layouts, ptx
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, WARPGROUP_WARPS

_AND_OR, _AND_XOR = 0xEA, 0x6A  # Truth tables for lop3.

type _Codes = Callable[[int, int], tuple[ptx.Integer, int]]
"""For a strip's first column and eight k: a word with a thread's code in each half, and their first bit."""


def loader(
    addresses: Addresses, dtype: jnp.dtype, headroom: float, exponents: Sequence[ir.Value] = ()
) -> Callable[[int, int], list[ir.Value]]:
    """A thread's registers of `dtype` for up to 16 columns, at a place along k. Floats come in pairs of k.

    The codes are divided by `headroom`, a power of four, and multiplied by 2 to their strip's exponent.
    """
    tile, is_wide = addresses.tile, dtype.itemsize == 4
    codes = _along_rows(addresses) if tile.is_transposed else _down_rows(addresses)
    target = jnp.dtype(jnp.bfloat16) if is_wide else dtype

    def decode(column: int, k: int) -> ir.Value:
        exponent = exponents[column // STRIP] if exponents else None
        return _decode(*codes(column, k), exponent, tile.dtype, target, headroom)

    def load(first: int, k: int) -> list[ir.Value]:
        columns = range(first, min(first + 2 * STRIP, tile.shape[1]), STRIP)
        if not is_wide:
            return [decode(x, at) for x in columns for at in (k, k + STRIP)]
        pairs = (ptx.integer(decode(x, k)) for x in columns)
        return [ptx.register(half) for pair in pairs for half in (pair << 16, pair & -0x10000)]

    return load


def by_strip(matrix: Any) -> list[ir.Value]:
    """Of 64 rows with a value for each of a product's columns: in each strip, that of the thread's codes.

    A quad loads the column of its own number, and one of its threads holds that column's sums.
    """
    quad, words = ptx.lane() >> 2, ptx.elements(matrix)
    text = "{ .reg .b32 x; selp.b32 x, $2, $1, $3; shfl.sync.idx.b32 $0, x, $4, 31, 0xffffffff; }"
    is_odd, holder = (quad & 1) != 0, quad * 4 + (quad >> 1)
    return [
        ptx.emit(text, even, odd, is_odd, holder, results=[32])[0]
        for even, odd, _, _ in itertools.batched(words, 4)
    ]


def columns_of(right: Tile) -> jax.Array:
    """In each of 64 rows, the tile's column for each column of a product with it."""
    place = layouts.iota((WARPGROUP_ROWS, right.shape[1]), 1)
    run = 1 if right.is_transposed else _run(right.dtype)
    return (place & -run * STRIP) + (place & STRIP - 1) * run + (place >> 3 & run - 1)


def in_order(product: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Of a product with an untransposed tile of `dtype`. Any row sums stay where they are."""
    run, (rows, columns) = _run(dtype), product.shape
    if run == 1:
        return product
    packed = columns - columns % (run * STRIP)
    if interpreter.is_active():
        ordered = product[:, :packed].reshape(rows, -1, run, STRIP).swapaxes(2, 3)
        return jnp.concatenate([ordered.reshape(rows, packed), product[:, packed:]], axis=1)

    def reorder(_: Any, matrix: Any) -> Any:
        words = np.array([ptx.as_integer(x) for x in ptx.elements(matrix)], object)
        words = words.reshape(rows // WARPGROUP_ROWS, -1, 2, 2)
        for band, piece, half in np.ndindex(len(words), packed // (run * STRIP), 2):
            own = words[band, piece * run : (piece + 1) * run, half]
            own[:] = np.array([quads.transpose(x) for x in own.T.reshape(run, 2).T], object).T
        return ptx.assemble(list(words.flat), (rows, columns), jnp.float32)

    result = plgpu.ShapeDtypeStruct(product.shape, product.dtype, layouts.MATRIX)
    return ptx.call(reorder, matrices=[plgpu.layout_cast(product, layouts.MATRIX)], returns=result)


def in_packed_order(matrix: jax.Array, right: Tile) -> jax.Array:
    """For the interpreter: the last axis, in the order of the columns of a product with `right`."""
    run = 1 if right.is_transposed else _run(right.dtype)
    return matrix if run == 1 else matrix.reshape(-1, STRIP, run).swapaxes(1, 2).reshape(matrix.shape)


def read_scales(scales: Tile | Sequence[Tile], right: Tile, rows: int) -> jax.Array:
    """Repeats a tile's one row, as float32, with its columns ordered as in a product with `right`."""
    sides = [scales] if isinstance(scales, Tile) else scales
    shape, run = (rows, len(sides) * sides[0].columns), 1 if right.is_transposed else _run(right.dtype)
    if interpreter.is_active():
        by_warp = jnp.block([[x.view(warp)[...] for x in sides] for warp in range(WARPGROUP_WARPS)])
        band = jnp.repeat(in_packed_order(by_warp, right), tiles.WARP_ROWS, axis=0)
        return jnp.tile(band, (rows // WARPGROUP_ROWS, 1)).astype(jnp.float32)

    def read(addresses: Sequence[Addresses]) -> Any:
        locators = [each.starting(ptx.thread() & 0, (ptx.thread() & 3) * (2 * run)) for each in addresses]
        strips = []
        for at, first in itertools.product(locators, range(0, sides[0].columns, run * STRIP)):
            if sides[0].dtype == jnp.bfloat16:
                pairs = map(ptx.integer, _load(*at(0, first), run))
                own = [ptx.register(half) for pair in pairs for half in (pair << 16, pair & -0x10000)]
            else:
                own = [x for i in range(2) for x in _load(*at(0, first + i * run), run)]
            strips += [own[j::run] for j in range(run)]
        words = [x for pair in strips for x in pair * 2] * (rows // WARPGROUP_ROWS)
        return ptx.assemble(words, shape, jnp.float32)

    return tiles.call(
        read, sides, returns=plgpu.ShapeDtypeStruct(shape, jnp.dtype(jnp.float32), layouts.MATRIX)
    )


def _run(dtype: DTypeLike) -> int:
    return max(16 // jax.dtypes.itemsize_bits(dtype), 1)


def _load(address: ptx.Integer, offset: int, count: int) -> list[ir.Value]:
    registers = ", ".join(f"${i}" for i in range(count))
    form = f"v{count}.b32 {{{registers}}}" if count > 1 else "b32 $0"
    return ptx.emit(f"ld.shared.{form}, [${count}+{offset}];", address, results=[32] * count)


def _down_rows(addresses: Addresses) -> _Codes:
    tile = addresses.tile
    run, depth = _run(tile.dtype), math.gcd(tile.rows, 4 * STRIP)
    assert tile.columns % (run * STRIP) == 0, tile
    at = addresses.starting(ptx.thread() & (depth - 1), ptx.thread() & 0)

    @functools.cache
    def read(k: int, column: int) -> list[ir.Value]:
        return tiles.ldmatrix(*at(k, column), depth // STRIP, transpose=True)

    def codes(column: int, k: int) -> tuple[ptx.Integer, int]:
        within = column % (run * STRIP)
        word = read(k - k % depth, column - within)[k % depth // STRIP]
        return ptx.integer(word), within // STRIP * (16 // run)

    return codes


def _along_rows(addresses: Addresses) -> _Codes:
    """The four threads of a column read the same piece, and each picks its two of every eight k."""
    tile, place = addresses.tile, ptx.thread() & 3
    run = _run(tile.dtype)
    at = addresses.starting(ptx.thread() >> 2 & 7, ptx.thread() & 0)
    read = functools.cache(lambda column, k: _load(*at(column, k), 4))

    def codes(column: int, k: int) -> tuple[ptx.Integer, int]:
        within = k % (run * STRIP)
        words = read(column, k - within)
        if run == 2:
            sources, selector, first_bit = words[within // 4 :][:2], place * 0x2222 + 0x1100, 8
        else:
            word = ptx.integer(words[within // STRIP])
            sources, selector, first_bit = [word << 4, word], place * 0x1111 + 0x4400, 12
        (picked,) = ptx.emit("prmt.b32 $0, $1, $2, $3;", *sources, selector, results=[32], pure=True)
        # Both bytes of a half are the same, so an integer needs no shift by a whole byte.
        return ptx.integer(picked), first_bit - 8 * jnp.issubdtype(tile.dtype, jnp.integer)

    return codes


def _decode(
    word: ptx.Integer,
    first_bit: int,
    exponent: ir.Value | None,
    source: jnp.dtype,
    target: jnp.dtype,
    headroom: float,
) -> ir.Value:
    """Two codes as two 16-bit floats, times 2 ** `exponent` over `headroom`.

    sm_80's only arithmetic on bfloat16 is `fma`.
    """
    bits, mantissa = jax.dtypes.itemsize_bits(source), jnp.finfo(target).nmant
    fma = f"fma.rn.{'f16' if target == jnp.float16 else 'bf16'}x2 $0, x, y, z;"
    operands: list[ptx.Integer] = []

    def both(half: int) -> str:
        return hex(half * 0x10001)

    def pattern(value: float) -> int:
        """Over the headroom."""
        return int(np.array(value / headroom, target).view(np.uint16))

    def operand(number: int, per_exponent: int) -> str:
        """An immediate if there is no exponent, since ptxas would move it to a register for every word."""
        if exponent is None:
            return hex(number)
        operands.append(ptx.integer(exponent) * per_exponent + np.uint32(number).view(np.int32).item())
        return f"${len(operands) + 1}"

    def constant(value: float, low_bits: int = 0) -> str:
        """In both halves, times what multiplies the codes."""
        return operand((pattern(value) | low_bits) * 0x10001, 0x10001 << mantissa)

    if jnp.issubdtype(source, jnp.integer):
        # From 2 ** mantissa on, a float's last bits count in ones.
        word, base, sign = word >> first_bit, 2**mantissa, 1 << bits - 1
        flip = sign * jnp.issubdtype(source, jnp.signedinteger)
        if bits <= mantissa:
            body = f"""lop3.b32 x, $1, {both(2 * sign - 1)}, {constant(base, flip)}, {_AND_XOR};
                mov.b32 z, {constant(-base - flip)};"""
        elif flip:  # The sign bit lands in the even exponent of what is taken away, and doubles it.
            body = f"""lop3.b32 x, $1, {both(sign - 1)}, {constant(base)}, {_AND_OR};
                lop3.b32 z, $1, {both(sign)}, {constant(-sign)}, {_AND_OR};"""
        else:  # With its top bit clear, a code takes away 128. With it set, nothing.
            body = f"""lop3.b32 x, $1, {both(sign - 1)}, {constant(base)}, {_AND_OR};
                lop3.b32 z, $1, {both(sign)}, {both(sign)}, {_AND_XOR};
                mul.lo.u32 z, z, {operand(pattern(-sign) // sign, 1)};"""
        body += f"mov.b32 y, {both(pattern(headroom))}; {fma}"
    elif source == jnp.float8_e5m2:  # It is the upper half of a float16.
        word, body = word << 8 - first_bit, f"and.b32 $0, $1, {both(0xFF00)};"
        if target != jnp.float16:
            body += "mov.b32 {low, high}, $0; cvt.f32.f16 x, low; cvt.f32.f16 y, high;"
            body += "prmt.b32 $0, x, y, 0x7632;"
        if headroom != 1 or exponent is not None:
            body += f"mov.b32 x, $0; mov.b32 y, {constant(1)}; mov.b32 z, 0; {fma}"
    else:
        # Its exponent becomes the bottom of the float's, and a product makes up for the larger bias.
        word, own, other = word << 16 - bits - first_bit, jnp.finfo(source), jnp.finfo(target)
        body = f"and.b32 x, $1, {both(0x8000 - (1 << 16 - bits))};"
        # Only e4m3's NaN carries into the top bit, which prmt spreads into a NaN to add.
        nan = f"add.u32 z, x, {both(0x100)}; prmt.b32 z, z, z, 0xbb99;"
        body += nan if source == jnp.float8_e4m3fn else "mov.b32 z, 0;"
        body += f"""shr.u32 x, x, {other.nexp - own.nexp}; lop3.b32 x, $1, {both(0x8000)}, x, {_AND_OR};
            mov.b32 y, {constant(2.0 ** (own.minexp - other.minexp))}; {fma}"""
    text = f"{{ .reg .b32 x, y, z; .reg .b16 low, high; {body} }}"
    return ptx.emit(text, word, *operands, results=[32], pure=True)[0]
