"""Matrix products by warp-level `mma`, on 16-bit operands, on int8, and on float32 at every precision.

The four warps lie down the rows, so the result has `layouts.MATRIX`, and so may a left operand.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels.backends.mosaic.ampere import tiles, unpack
from pallas_kernels.backends.mosaic.ampere.tiles import PIECE_BYTES, STRIP, WARP_ROWS, Addresses, Tile
from pallas_kernels.backends.mosaic.common import interpreter, layouts, ptx
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, WARPGROUP_WARPS
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.precision import to_tf32

type _Words = list[ir.Value]
type _Loader = Callable[[int, int], _Words]
"""A thread's registers for 16 rows of a left operand, or 16 columns of a right one, at a place along k."""


@dataclasses.dataclass(frozen=True)
class Algorithm:
    """Each operand is cut into `parts` of a narrow format, and `terms` of their products are summed."""

    format: Literal["bf16", "f16", "tf32", "s8"]
    parts: int = 1
    terms: int = 1

    @classmethod
    def of(cls, dtype: jnp.dtype, precision: str | None, chip: Chip) -> Self | None:
        """None if there is none. As in XLA, "default" and "high" are TF32, but not on a CPU."""
        if dtype in (jnp.bfloat16, jnp.float16):
            own = "BF16_BF16_F32" if dtype == jnp.bfloat16 else "F16_F16_F32"
            return cls(*_FOR_FLOAT32[own]) if precision in (None, *_LEVELS, own) else None
        name = "highest" if chip.interpreted and precision in (None, *_LEVELS) else precision or "default"
        return cls(*_FOR_FLOAT32[name]) if dtype == jnp.float32 and name in _FOR_FLOAT32 else None

    @property
    def depth(self) -> int:
        """A product's k is a multiple of this."""
        return {"tf32": 8, "s8": 32}.get(self.format, 16)

    @property
    def sum_dtype(self) -> jnp.dtype:
        return jnp.dtype(jnp.int32 if self.format == "s8" else jnp.float32)

    @property
    def passes(self) -> float:
        """Its cost, in 16-bit products."""
        return self.terms * 16 / self.depth

    def rounded(self, x: jax.Array) -> jax.Array:
        """In plain JAX, what it keeps of an operand."""
        if x.itemsize < 4:
            return x
        if (self.format, self.parts) == ("tf32", 1):
            return to_tf32(x)
        mantissa_bits = min(self.parts * (9 if self.format == "bf16" else 12) - 2, 23)
        return lax.reduce_precision(x, 5 if self.format == "f16" else 8, mantissa_bits)


_LEVELS = ("default", "high", "highest")
_FOR_FLOAT32: dict[str, Any] = {
    **dict.fromkeys(("default", "high", "TF32_TF32_F32"), ("tf32",)),
    **dict.fromkeys(("highest", "BF16_BF16_F32_X6"), ("bf16", 3, 6)),
    **dict.fromkeys(("F32_F32_F32", "BF16_BF16_F32_X9"), ("bf16", 3, 9)),
    "BF16_BF16_F32": ("bf16",),
    "F16_F16_F32": ("f16",),
    "BF16_BF16_F32_X3": ("bf16", 2, 3),
    "TF32_TF32_F32_X3": ("tf32", 2, 3),
}


def peak_flops(chip: Chip) -> float:
    """From sm_90 on, warp-level `mma` reaches only part of the nominal rate."""
    return min(chip.flops, chip.cores * 4.5e12)


def product(
    algorithm: Algorithm,
    left: Tile | jax.Array,
    right: Tile | Sequence[Tile],
    total: jax.Array | None = None,
    *,
    row_sums: bool = False,
    mirrored: bool = False,
    headroom: float = 1.0,
    exponents: jax.Array | None = None,
) -> jax.Array:
    """`total + left @ right` in the algorithm's `sum_dtype`. The tensor cores' sums round towards zero.

    `left` has rows in 64s, or is a tile of 16 rows that every warp takes. `right` has columns in eights.
    With `row_sums` it gets eight more, of ones, which `total` may lack.
    `mirrored` gives the bits of `(right.T @ left.T).T`.
    Several like tiles on the right count as lying side by side. They may have 4 or 8 bits: see `unpack`.
    Such tiles, and the ones beside them, are divided by `headroom`. Unless they become float16, their columns
    can be multiplied by 2 to the `exponents`: even, from -64 to 0, and laid out as 64 rows of the product.
    For "s8", both operands are tiles with k along their stored rows.
    """
    sides = [right] if isinstance(right, Tile) else list(right)
    right, is_narrow = sides[0], sides[0].dtype.itemsize == 1 and algorithm.format != "s8"
    (rows, depth), columns = left.shape, len(sides) * right.shape[1] + STRIP * row_sums
    assert (left.dtype == right.dtype or is_narrow) and depth == right.shape[0]
    assert depth % algorithm.depth == 0 and (isinstance(left, Tile) or right.column_parts == 1)
    grid = WARPGROUP_WARPS if rows == WARP_ROWS else right.column_parts
    shape = rows * grid, columns
    total = layouts.full(shape, 0, algorithm.sum_dtype) if total is None else total
    if row_sums and total.shape[1] < columns:
        total = jnp.concatenate([total, layouts.full((shape[0], STRIP), 0.0)], axis=1)
    assert total.shape == shape and shape[0] % WARPGROUP_ROWS == 0 and columns % STRIP == 0
    if interpreter.is_active():
        return total + _interpreted(algorithm, left, sides, grid, row_sums, headroom, exponents)
    in_shared = [*sides, left] if isinstance(left, Tile) else sides
    # `mma` gives a thread the floats t and t + 4 along k, but an accumulator has 2t and 2t + 1. Any order
    # will do if both sides follow it, and the second also spares a tile with k down its rows bank conflicts.
    is_paired = is_narrow or not isinstance(left, Tile) or (left.is_transposed and not right.is_transposed)

    def lower(addresses: Sequence[Addresses], total: Any, *held: Any) -> Any:
        powers, strips = [] if exponents is None else unpack.by_strip(held[-1]), right.shape[1] // STRIP
        load_rights = [
            unpack.loader(x, left.dtype, headroom, powers[i * strips :])
            if is_narrow
            else _from_shared(x, False, is_paired)
            for i, x in enumerate(addresses[: len(sides)])
        ]
        load_left = (
            _from_shared(addresses[-1], True, is_paired, grid)
            if isinstance(left, Tile)
            else _from_registers(held[0])
        )
        sums = np.array([ptx.as_integer(x) for x in ptx.elements(total)], object)
        sums = sums.reshape(-1, columns // STRIP, 4)
        ones = np.full(4 // left.dtype.itemsize, 1 / headroom, left.dtype)
        one = ptx.register(ones.view(np.int32).item())
        cut = functools.partial(_cut, algorithm, left.dtype)
        loaders = [
            ((i * right.shape[1] + first) // STRIP, load, first)
            for i, load in enumerate(load_rights)
            for first in range(0, right.shape[1], 2 * STRIP)
        ] + [(columns // STRIP - 1, lambda *_: [one, one], 0)] * row_sums
        for k in range(0, depth, algorithm.depth):
            lefts = [cut(load_left, band * WARPGROUP_ROWS // grid, k) for band in range(len(sums))]
            for strip, load, first in loaders:
                parts = cut(load, first, k)
                for band, half in np.ndindex(len(sums), len(parts[0]) // 2):
                    rights, place = [part[2 * half : 2 * half + 2] for part in parts], (band, strip + half)
                    sums[place] = _accumulate(algorithm, lefts[band], rights, list(sums[place]), mirrored)
            if algorithm.terms > 1:
                _branch_never_taken()
        return ptx.assemble(list(sums.flat), shape, algorithm.sum_dtype)

    matrices = [
        plgpu.layout_cast(x, layouts.MATRIX) for x in (total, left, exponents) if isinstance(x, jax.Array)
    ]
    result = plgpu.ShapeDtypeStruct(shape, algorithm.sum_dtype, layouts.MATRIX)
    return tiles.call(lower, in_shared, matrices=matrices, returns=result)


def scheduling_barrier() -> None:
    """Keeps ptxas from putting off additions until after all later `mma`, which doubles the live sums."""
    if not interpreter.is_active():
        ptx.call(_branch_never_taken)


def _branch_never_taken(*_: Any) -> None:
    """No grid is 2**16 deep. Each branch has its own number, or ptxas would keep only the first."""
    number = (1 << 16) + len(ir.InsertionPoint.current.block.operations)
    ptx.emit(f"{{ .reg .pred p; .reg .b32 z; mov.u32 z, %ctaid.z; setp.eq.u32 p, z, {number}; @p trap; }}")


def places(band: int, parts: int, columns: int) -> tuple[jax.Array, jax.Array]:
    """For 64 rows of a product with `split_columns(parts)`: the true row, and first column, of each.

    Such a product is folded: it has `parts` times the rows, and a part's `columns`. A warp then reads less
    shared memory for each `mma`, and least if its share of the product is square.
    """
    rows = layouts.row_numbers(WARPGROUP_ROWS)
    warp = rows >> 4
    first_row = band * WARPGROUP_ROWS // parts + (warp >> (parts.bit_length() - 1)) * WARP_ROWS
    return first_row + (rows & (WARP_ROWS - 1)), (warp & (parts - 1)) * columns


def split_row_sums(with_sums: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A `product` with `row_sums` as the plain product, and a value per row. It costs no instruction."""
    plain, sums = with_sums[:, :-STRIP], with_sums[:, -STRIP:]
    if interpreter.is_active():
        return plain, sums[:, 0]

    def firsts(matrix: Any) -> list[ir.Value]:
        return ptx.elements(matrix)[::2]

    return plain, ptx.load(firsts, sums.shape[:1], jnp.float32, layouts.PER_ROW, matrices=[sums])


def _from_registers(matrix: Any) -> _Loader:
    pairs = matrix.registers.reshape(matrix.shape[0] // WARPGROUP_ROWS, -1, 2)

    def load(row: int, k: int) -> _Words:
        band, strip = row // WARPGROUP_ROWS, k // STRIP
        if matrix.mlir_dtype == ir.F32Type.get():
            upper, lower = map(ptx.split_pair, pairs[band, strip])
            return [ptx.as_integer(x) for x in (upper[0], lower[0], upper[1], lower[1])]
        return [ptx.as_integer(pair) for pair in pairs[band, strip : strip + 2].flat]

    return load


def _from_shared(addresses: Addresses, is_left: bool, is_paired: bool, grid: int = 1) -> _Loader:
    """The *outer* axis is the one that is not k. Each register has eight of it, and 16 bytes of k."""
    tile, lane = addresses.tile, ptx.thread() & 31
    k_is_down, piece = tile.is_transposed == is_left, PIECE_BYTES // tile.dtype.itemsize
    outer_size = tile.shape[0 if is_left else 1]
    of_warp = (ptx.thread() >> 4 + grid.bit_length()) * (WARP_ROWS * is_left)
    # The halves along the outer axis and along k, in the order of the instruction's registers.
    halves = [(i & 1, i >> 1) if is_left else (i >> 1, i & 1) for i in range(4)]

    def stored[T](outer: T, k: T) -> tuple[T, T]:
        return (k, outer) if k_is_down else (outer, k)

    def count(outer: int) -> int:
        return 4 if outer + 2 * STRIP <= outer_size else 2

    if tile.dtype.itemsize == 4 and (k_is_down or is_paired):  # `ldmatrix` transposes 16-bit elements only.
        at = addresses.starting(*stored(of_warp + (lane >> 2), (lane & 3) * (2 if is_paired else 1)))

        def load_words(outer: int, k: int) -> _Words:
            places = (stored(outer + STRIP * i, k + j * (1 if is_paired else 4)) for i, j in halves)
            found = (at(*place) for place in itertools.islice(places, count(outer)))
            return [ptx.emit(f"ld.shared.b32 $0, [$1+{offset}];", x, results=[32])[0] for x, offset in found]

        return load_words

    low, high = lane >> 3 & 1, lane >> 4
    outer_half, k_half = (low, high) if is_left else (high, low)
    row, column = stored(of_warp + outer_half * STRIP, k_half * piece)
    at = addresses.starting(row + (lane & 7), column)
    return lambda outer, k: tiles.ldmatrix(*at(*stored(outer, k)), count(outer), transpose=k_is_down)


def _cut(algorithm: Algorithm, dtype: jnp.dtype, load: _Loader, outer: int, k: int) -> list[_Words]:
    """The registers of each part of an operand, the largest part first."""
    if dtype.itemsize < 4:
        return [load(outer, k)]
    is_wide = algorithm.format == "tf32"
    floats = zip(*(load(outer, at) for at in range(k, k + algorithm.depth, STRIP)), strict=True)
    text = "cvt.rna.tf32.f32 $0, $1;" if is_wide else f"cvt.rn.{algorithm.format}x2.f32 $0, $2, $1;"

    def parts(rest: Sequence[ir.Value]) -> _Words:
        found = ptx.emit(text, *rest, results=[32], pure=True)
        while len(found) < algorithm.parts:
            word = ptx.integer(found[-1])
            taken = [word] if is_wide else [word << 16, word & -0x10000]
            rest = [_on_floats(arith.subf, x, ptx.register(y)) for x, y in zip(rest, taken, strict=True)]
            found += ptx.emit(text, *rest, results=[32], pure=True)
        return found

    return [list(part) for part in zip(*map(parts, floats), strict=True)]


def _accumulate(
    algorithm: Algorithm, lefts: list[_Words], rights: list[_Words], total: _Words, mirrored: bool
) -> _Words:
    kind, sums = algorithm.format, "s32" if algorithm.format == "s8" else "f32"
    text = f"mma.sync.aligned.m16n8k{algorithm.depth}.row.col.{sums}.{kind}.{kind}.{sums}"
    text += " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"

    def mma(addend: _Words, term: tuple[int, ...]) -> _Words:
        i, j = reversed(term) if mirrored else term
        return ptx.emit(text, *lefts[i], *rights[j], *addend, results=[32] * 4, early_results=False)

    first, *small = sorted(itertools.product(range(algorithm.parts), repeat=2), key=sum)[: algorithm.terms]
    if not small:
        return mma(total, first)
    rest = functools.reduce(mma, reversed(small), [ptx.register(0)] * 4)
    # An infinity's later parts are NaN, which this drops. The first term still has a true NaN.
    rest = [ptx.emit("max.f32 $0, $1, 0fFF7FFFFF;", x, results=[32], pure=True)[0] for x in rest]
    # Outside the tensor cores, the long sum rounds to nearest.
    return [_on_floats(arith.addf, *pair) for pair in zip(total, mma(rest, first), strict=True)]


def _on_floats(operation: Callable[..., ir.Value], *words: ir.Value) -> ir.Value:
    return ptx.as_integer(operation(*(arith.bitcast(ir.F32Type.get(), word) for word in words)))


def _interpreted(
    algorithm: Algorithm,
    left: Tile | jax.Array,
    sides: list[Tile],
    grid: int,
    row_sums: bool,
    headroom: float,
    exponents: jax.Array | None,
) -> jax.Array:
    def read(x: Tile | jax.Array, warp: int = 0) -> jax.Array:
        if isinstance(x, Tile):
            x = x.view(warp)[...].T if x.is_transposed else x.view(warp)[...]
        return algorithm.rounded(x).astype(algorithm.sum_dtype)

    def of_warp(warp: int) -> jax.Array:
        return jnp.concatenate([unpack.in_packed_order(read(x, warp), x) for x in sides], axis=1)

    lefts = jnp.repeat(read(left).reshape(-1, WARP_ROWS, left.shape[1]), grid, axis=0)
    distinct = [
        of_warp(warp) for warp in range(WARPGROUP_WARPS if sides[0].warp_stride else sides[0].column_parts)
    ]
    rights = jnp.stack(distinct * (WARPGROUP_WARPS // len(distinct)))
    if exponents is not None:
        rights = jnp.ldexp(rights, exponents[::WARP_ROWS, None])
    rights = jnp.pad(rights, [(0, 0), (0, 0), (0, STRIP * row_sums)], constant_values=1)
    rights = rights if headroom == 1 else rights / headroom
    lefts = lefts.reshape(-1, WARPGROUP_WARPS, WARP_ROWS, left.shape[1])
    return jnp.einsum("bwmk,wkn->bwmn", lefts, rights, precision="highest").reshape(-1, rights.shape[2])
