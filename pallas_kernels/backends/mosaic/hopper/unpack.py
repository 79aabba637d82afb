"""Weights of 4 or 8 bits, turned into wgmma's left operand in registers.

A warpgroup takes 128 of the weights' columns n as the *rows* of a product, stored as [k, 128] or [128, k].
Which thread gets which n is whatever makes unpacking cheapest, so such a matrix has its rows out of order.
`columns`, `read_scales` and `read_zero_points` follow that order, and `write_transposed` undoes it.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref

from pallas_kernels.backends.mosaic.common import interpreter, layouts, ptx
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, Index, Ref

COLUMNS = 128
DEPTH = 32
"""`unpack` takes multiples of this many k."""

_PITCH = COLUMNS + 8  # Padding spreads the rows of the transposing buffer over the banks.
_AND_OR, _AND_XOR, _SELECT = 0xEA, 0x6A, 0xD8  # Truth tables for lop3.
_ROWS_OF_A_THREAD = tuple(itertools.product(range(2), range(2)))  # (band of 64 rows, half of a warp's 16)

type Pairs = Iterator[tuple[tuple[int, int, int], tuple[Any, int]]]
"""For a (band, k, half): a word with the codes of k and k + 1, and their first bit in each half of it."""


@dataclasses.dataclass(frozen=True)
class Packing:
    """How the weights are stored."""

    dtype: jnp.dtype
    k_is_minor: bool
    headroom: float
    """The power of two by which `unpack` falls short. It is at least `least_headroom`."""

    @property
    def bits(self) -> int:
        return jax.dtypes.itemsize_bits(self.dtype)

    @property
    def is_float8(self) -> bool:
        return self.dtype.name.startswith("float8")

    @property
    def block_k(self) -> int:
        """Four-bit floats come with many scales, so shorter steps leave room for enough stages."""
        return 128 if self.dtype == jnp.float4_e2m1fn and not self.k_is_minor else 1024 // self.bits

    @property
    def shape(self) -> tuple[int, int]:
        return (COLUMNS, self.block_k) if self.k_is_minor else (self.block_k, COLUMNS)

    @property
    def row_bytes(self) -> int:
        """The length of a stored row, which is also the swizzle that TMA must use."""
        return self.shape[1] * self.bits // 8

    def unpack(
        self, weights: Ref, first: int, depth: int, dtype: jnp.dtype, exponents: jax.Array | None = None
    ) -> jax.Array:
        """The weights [128, depth] from k = `first` on, in a 16-bit float: exact, but for `headroom`.

        In bfloat16, each row can be multiplied by 2 to its one of `exponents`, from -64 to 0.
        """
        if interpreter.is_active():
            values = weights[...].astype(jnp.float32) / self.headroom
            values = (values if self.k_is_minor else values.T)[:, first : first + depth]
            return (values if exponents is None else jnp.ldexp(values, exponents[:, None])).astype(dtype)

        def load(ref: ir.Value, *given: Any) -> Any:
            read = self._read_k_minor if self.k_is_minor else self._read_n_minor
            starts = range(first, first + depth, DEPTH)
            pairs = dict(pair for k in starts for pair in read(ptx.address(ref), k))
            by_row = dict(zip(_ROWS_OF_A_THREAD, ptx.elements(*given), strict=True)) if given else {}
            return [
                _decode(*pairs[band, k, half], by_row.get((band, half)), self, dtype)
                for band, k, half in sorted(pairs)
            ]

        per_row = [] if exponents is None else [exponents]
        return ptx.load(load, (COLUMNS, depth), dtype, layouts.MATRIX, refs=[weights], per_row=per_row)

    def columns(self) -> jax.Array:
        """The n of each of the 128 rows."""
        if interpreter.is_active():
            return jnp.arange(COLUMNS)

        def load() -> Any:
            return [ptx.register(self._column(*row)) for row in _ROWS_OF_A_THREAD]

        return ptx.load(load, (COLUMNS,), jnp.int32, layouts.PER_ROW)

    def read_scales(self, scales: Ref) -> jax.Array:
        """A float32 scale for each of the 128 rows."""
        if interpreter.is_active():
            return scales[...]

        def load(ref: ir.Value) -> Any:
            count = 1 if self.k_is_minor else 16 // self.bits  # So many of a thread's rows are neighbours.
            words = ", ".join(f"${i}" for i in range(count))
            text = f"ld.shared{f'.v{count}' * (count > 1)}.b32 {{{words}}}, [${count}];"
            places = [ptx.address(ref) + self._column(*row) * 4 for row in _ROWS_OF_A_THREAD[::count]]
            return [word for place in places for word in ptx.emit(text, place, results=[32] * count)]

        return ptx.load(load, (COLUMNS,), jnp.float32, layouts.PER_ROW, refs=[scales])

    def read_zero_points(self, zeros: Ref) -> jax.Array:
        """One for each of the 128 rows, in float32, and in the units of what `unpack` gives."""
        if interpreter.is_active():
            return zeros[...].astype(jnp.float32) / self.headroom

        def load(ref: ir.Value) -> Any:
            columns = (ptx.register(self._column(*row)) for row in _ROWS_OF_A_THREAD)
            return [memref.load(ref, [arith.index_cast(ir.IndexType.get(), x)]) for x in columns]

        found = ptx.load(load, (COLUMNS,), zeros.dtype, layouts.PER_ROW, refs=[zeros])
        return found.astype(jnp.float32) * (1 / self.headroom)

    def write_transposed(self, product: jax.Array, buffer: Ref) -> None:
        """Stores a [128, m] product of what `unpack` gave, as [m, 128]."""
        if interpreter.is_active():
            buffer[:, :COLUMNS] = product.T
            return

        def store(_: Any, ref: ir.Value, matrix: mgpu.FragmentedArray) -> None:
            _, column = ptx.matrix_position()
            places = itertools.product(range(2), range(0, product.shape[1], 8), range(2))
            for (band, group, half), pair in zip(places, matrix.registers.flat, strict=True):
                start = ptx.address(ref) + (column * _PITCH + self._column(band, half)) * 4
                for i in range(2):
                    value = llvm.extractelement(pair, ptx.register(i))
                    word = llvm.bitcast(ir.IntegerType.get_signless(32), value)
                    ptx.emit(f"st.shared.b32 [$0 + {(group + i) * _PITCH * 4}], $1;", start, word)

        ptx.call(store, refs=[buffer], matrices=[product])

    def _column(self, band: int, half: int) -> ptx.Integer:
        """The n of one of this thread's four rows."""
        by_quad, by_band, by_half = (
            (1, 16, 8) if self.k_is_minor else (4, 2, 1) if self.bits == 4 else (2, 16, 1)
        )
        return (
            (ptx.thread() >> 5) * 32 + (ptx.thread() >> 2 & 7) * by_quad + (band * by_band + half * by_half)
        )

    def _swizzled(self, offset: ptx.Integer) -> ptx.Integer:
        return offset ^ (offset >> 3 & self.row_bytes - 16)

    def _bytes(self, low: Any, high: Any, first: Any, second: Any) -> ir.Value:
        """Two of eight bytes: side by side for the conversion of 8-bit floats, else one in each half."""
        selector = first + second * (16 if self.is_float8 else 256)
        return ptx.emit("prmt.b32 $0, $1, $2, $3;", low, high, selector, results=[32], pure=True)[0]

    def _read_n_minor(self, base: ptx.Integer, k: int) -> Pairs:
        """A transposing ldmatrix gives a thread 16 bits, so 2 or 4 values of n, from k and from k + 1."""
        warp, lane, per_half = ptx.thread() >> 5, ptx.thread() & 31, 16 // self.bits
        for unit in range(self.bits // 4):
            start = base + self._swizzled(lane * self.row_bytes + warp * (4 * self.bits) + 16 * unit)
            text = "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {$0, $1, $2, $3}, [$4];"
            for group, word in enumerate(ptx.emit(text, start + k * self.row_bytes, results=[32] * 4)):
                for i in range(per_half):
                    band, half = _ROWS_OF_A_THREAD[unit * per_half + i]
                    if self.bits == 4:
                        pair = word, 8 * band + 4 * half
                    elif self.is_float8:
                        pair = word, 8 * i
                    else:
                        pair = self._bytes(word, 0, i, i + 2), 0
                    yield (band, k + 8 * group, half), pair

    def _read_k_minor(self, base: ptx.Integer, k: int) -> Pairs:
        """The four threads of a row read the same 16 bytes, and each picks its two of every eight k."""
        place = ptx.thread() & 3
        for (band, half), first in itertools.product(
            _ROWS_OF_A_THREAD, range(k, k + DEPTH, 128 // self.bits)
        ):
            start = base + self._swizzled(self._column(band, half) * self.row_bytes + first * self.bits // 8)
            words = ptx.emit("ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];", start, results=[32] * 4)
            if self.bits == 4:
                pairs = [self._bytes(ptx.integer(word) << 4, word, place, place + 4) for word in words]
            else:
                pairs = [
                    self._bytes(low, high, 2 * place, 2 * place + 1)
                    for low, high in itertools.batched(words, 2)
                ]
            yield from (
                ((band, first + 8 * group, half), (pair, 8 - self.bits)) for group, pair in enumerate(pairs)
            )


def least_headroom(stored: jnp.dtype, dtype: jnp.dtype) -> float:
    """Integers start as subnormal floats of `dtype`, and its largest power of two lifts them no further."""
    return 2.0 ** (jnp.finfo(dtype).nmant - 1) if jnp.issubdtype(stored, jnp.integer) else 1.0


def allocate_transposed(count: int, tokens: int) -> Any:
    """Scratch for `count` calls of `write_transposed`. `tokens` is a power of two."""
    return plgpu.SMEM((count, tokens, _PITCH), jnp.float32)


def read_transposed(buffer: Ref, first: Index, columns: int) -> jax.Array:
    """Some columns of what `write_transposed` stored, with its rows repeated up to 64."""
    tokens, shape = buffer.shape[0], (WARPGROUP_ROWS, columns)
    if interpreter.is_active():
        return jnp.tile(buffer[:, pl.ds(first, columns)], (WARPGROUP_ROWS // tokens, 1))

    def load(ref: ir.Value, first: ptx.Integer) -> Any:
        row, column = ptx.matrix_position()
        starts = [ptx.address(ref) + ((row + i & tokens - 1) * _PITCH + first + column) * 4 for i in (0, 8)]
        return [
            ptx.emit(f"ld.shared.b64 $0, [$1 + {group * 4}];", start, results=[64])[0]
            for group, start in itertools.product(range(0, columns, 8), starts)
        ]

    return ptx.load(load, shape, jnp.float32, layouts.MATRIX, refs=[buffer], indices=[first])


def _decode(
    word: Any, first_bit: int, exponent: ir.Value | None, packing: Packing, target: jnp.dtype
) -> ir.Value:
    """Two codes as two 16-bit floats, times 2 ** `exponent` over the headroom."""
    source, shift = packing.dtype, int(math.log2(packing.headroom))
    pair = "f16x2" if target == jnp.float16 else "bf16x2"
    mantissa, bias = jnp.finfo(target).nmant, jnp.finfo(target).maxexp - 1

    def both(half: int) -> str:
        return hex(half << 16 | half)

    def power_of_two(register: str, power: int, sign: int = 0) -> str:
        """Sets both halves to it, times what multiplies the codes."""
        pattern = sign << 15 | (power - shift + bias) << mantissa
        return f"mad.lo.u32 {register}, $2, {both(1 << mantissa)}, {both(pattern)};"

    is_short_cut = source == jnp.float4_e2m1fn and target == jnp.bfloat16
    if first_bit >= 8 and not (is_short_cut or packing.is_float8):
        word, first_bit = ptx.integer(word) >> 8, first_bit - 8
    if jnp.issubdtype(source, jnp.integer):
        # A float's lowest eight bits count evenly from zero, so a code there is already a tiny number, once
        # flipping its sign bit has made it positive.
        bits, is_signed = jax.dtypes.itemsize_bits(source), jnp.issubdtype(source, jnp.signedinteger)
        mask, sign = both((1 << bits) - 1 << first_bit), both(is_signed << bits - 1 << first_bit)
        body = f"""lop3.b32 x, $1, {mask}, {sign}, {_AND_XOR};
            {power_of_two("y", bias + mantissa - 1 - first_bit)}
            {power_of_two("z", bits - 1, sign=1) if is_signed else "mov.b32 z, 0;"}
            fma.rn.{pair} $0, x, y, z;"""
    elif is_short_cut:
        # As below, but one select moves the signs of both codes of a byte six bits from their other bits.
        whole = ptx.integer(word)
        others, signs = (whole >> 6, whole) if first_bit >= 8 else (whole << 2, whole << 8)
        text = f"lop3.b32 $0, $1, $2, {both(0x8800)}, {_SELECT};"
        word = ptx.integer(ptx.emit(text, others, signs, results=[32], pure=True)[0]) << 4 - first_bit % 8
        body = f"and.b32 x, $1, {both(0x81C0)}; {power_of_two('y', bias - 1)} mul.rn.{pair} $0, x, y;"
    elif source == jnp.float4_e2m1fn:
        # Its exponent becomes the bottom of the float's, and a product makes up for the larger bias.
        body = f"""shl.b32 x, $1, {mantissa - 1 - first_bit};
            and.b32 x, x, {both(7 << mantissa - 1)};
            shl.b32 y, $1, {12 - first_bit};
            lop3.b32 x, y, {both(1 << 15)}, x, {_AND_OR};
            {power_of_two("y", bias - 1)}
            mul.rn.{pair} $0, x, y;"""
    else:
        body = _widen_float8(first_bit, packing, target)
        if shift or exponent is not None:
            body += f"{power_of_two('y', 0)} mul.rn.{pair} $0, $0, y;"
    text = f"{{ .reg .b32 x, y, z; .reg .b16 low, high, other; {body} }}"
    return ptx.emit(text, word, 0 if exponent is None else exponent, results=[32], pure=True)[0]


def _widen_float8(first_bit: int, packing: Packing, target: jnp.dtype) -> str:
    """`cvt` takes two neighbouring bytes. Where those are two columns, ptxas shares it between them."""
    convert = f"cvt.rn.f16x2.{'e5m2' if packing.dtype == jnp.float8_e5m2 else 'e4m3'}x2"
    body = f"mov.b32 {{low, high}}, $1; {convert} x, low;"
    if packing.k_is_minor:
        body += "mov.b32 {low, high}, x;"
    else:
        first, second = (f"{{other, {x}}}" if first_bit else f"{{{x}, other}}" for x in ("low", "high"))
        body += f"{convert} y, high; mov.b32 {first}, x; mov.b32 {second}, y;"
    if target == jnp.float16:
        return body + "mov.b32 $0, {low, high};"
    return body + "cvt.f32.f16 x, low; cvt.f32.f16 y, high; cvt.rn.bf16x2.f32 $0, y, x;"
