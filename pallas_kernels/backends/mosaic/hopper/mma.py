"""Asynchronous products on the tensor cores: `start` issues one, and `wait` gives its value.

`plgpu.wgmma` is not used because it always accumulates, which costs a move per element to zero a fresh
product, and because it wants the contraction in whole chunks, which rules out 80-wide heads and blocks.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NewType

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from pallas_kernels.backends.mosaic.common import interpreter, layouts, ptx
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, Ref
from pallas_kernels.backends.mosaic.hopper import integer_mma
from pallas_kernels.backends.mosaic.tma.tiles import CHUNK_BYTES, SWIZZLED, Tile, chunk_width
from pallas_kernels.core import compat

Accumulator = NewType("Accumulator", jax.Array)
"""Float32 registers that a product may still be writing. Only `start` and `wait` may touch them."""

ONES = 8
"""The columns that `ones` adds to a product."""
ONES_SHAPE = (16, CHUNK_BYTES // 4)
"""Of the int32 buffer that holds them. The second half of its first two rows stays free."""

_STEP_BYTES = 32  # of the contraction, per instruction
_UNIT = 16  # descriptors count in units of this many bytes
_DESCRIPTOR_HIGH_WORD = 1 << 30 | 8 * CHUNK_BYTES // _UNIT  # 128-byte swizzle; stride of eight rows
_PTX_TYPES = {
    "bfloat16": "bf16",
    "float16": "f16",
    "float32": "tf32",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
}
# ptxas moves a wgmma up past anything but a branch. This one is never taken, which it cannot know.
_END_OF_BLOCK = """{
    .reg .pred never;
    .reg .b32 size;
    mov.u32 size, %dynamic_smem_size;
    setp.eq.u32 never, size, 0;
    again: @never nanosleep.u32 1;
    @never bra again;
}"""


def accumulator(matrix: jax.Array) -> Accumulator:
    return Accumulator(matrix if interpreter.is_active() else plgpu.layout_cast(matrix, layouts.UNPAIRED))


def value(total: Accumulator) -> jax.Array:
    """Of an accumulator that no product is writing."""
    return total if interpreter.is_active() else plgpu.layout_cast(total, layouts.MATRIX)


def zeros(rows: int, columns: int) -> Accumulator:
    return accumulator(layouts.full((rows, columns), 0.0))


def padded_depth(depth: int, dtype: DTypeLike) -> int:
    """A contraction rounded up to whole instructions. TMA has put zeros past its end."""
    return pl.align_to(depth, _STEP_BYTES // jnp.dtype(dtype).itemsize)


def takes_columns(columns: int, dtype: DTypeLike) -> bool:
    """Whether `b` may be so wide. Past 32 columns, wgmma on integers has only every other width."""
    return columns % (16 if columns > 32 and jnp.dtype(dtype) == jnp.int8 else 8) == 0


def write_ones(buffer: Ref, dtype: DTypeLike) -> None:
    """Prepares `ones` for this warpgroup's products, as one instruction's rows of a swizzled chunk."""
    if interpreter.is_active():
        return
    pair = int(np.ones(2, dtype).view(np.int32)[0])

    def write(_: Any, ref: ir.Value) -> None:
        row = ptx.thread() & (ONES_SHAPE[0] - 1)
        address = ptx.address(ref) + row * CHUNK_BYTES + (row & 7) * _UNIT
        ptx.emit("st.shared.v4.b32 [$0], {$1, $1, $1, $1};", address, pair)

    ptx.call(write, refs=[buffer])
    plgpu.commit_smem()


def start(
    a: Tile | jax.Array,
    b: Tile,
    total: Accumulator | None = None,
    *,
    ones: Ref | None = None,
    widest: int = 256,
) -> Accumulator:
    """Issues `total + a @ b` as one group. Tiles must stay unchanged until it has been waited for.

    `a` has a multiple of 64 rows, `b` up to 256 columns in eights, and the contraction is a multiple of 32
    bytes. Only 16-bit tiles may be stored with the contraction along their rows.
    With `ones`, which lies after it in shared memory, such a `b` of whole chunks gains columns of ones.
    An instruction takes at most `widest` columns. ptxas wants its results to fit the registers of the launch.
    """
    is_in_steps = a.shape[1] * b.dtype.itemsize % _STEP_BYTES == 0
    if a.shape[1] != b.shape[0] or not is_in_steps or not takes_columns(b.shape[1], b.dtype):
        raise ValueError(f"wgmma cannot multiply {a.shape} by {b.shape} in {b.dtype}.")
    if isinstance(a, Tile) and a.dtype == jnp.int8:
        return Accumulator(integer_mma.start(a, b, total))
    if interpreter.is_active():
        return _start_in_interpreter(a, b, total, 0 if ones is None else ONES)

    in_registers = layouts.MATRIX if a.dtype.itemsize == 2 else plgpu.Layout.WGMMA_8BIT
    a_type, a_argument = (
        ((SWIZZLED, layouts.SCALAR), (a.buffer, _offset(a))) if isinstance(a, Tile) else (in_registers, a)
    )
    shape = (a.shape[0], b.shape[1] + (0 if ones is None else ONES))

    @plgpu.inline_mgpu(
        arg_types=(
            a_type,
            (SWIZZLED, layouts.SCALAR),
            None if total is None else layouts.UNPAIRED,
            None if ones is None else plgpu.RefType(),
        ),
        return_type=plgpu.ShapeDtypeStruct(shape, jnp.dtype(jnp.float32), layouts.UNPAIRED),
    )
    def issue(_: Any, a_value: Any, b_value: Any, before: Any, ones_ref: Any) -> mgpu.FragmentedArray:
        a_words = [_address(*a_value)] if isinstance(a, Tile) else _words(a_value)
        b_words = [_address(*b_value)]
        if ones_ref is not None:
            b_words.append(_before_ones(b, b_words[0], ones_ref))
        text = _instructions(a, b, widest, accumulates=before is not None, has_ones=ones_ref is not None)
        return _assembly(text, shape, before, [*b_words, *a_words])

    return issue(a_argument, (b.buffer, _offset(b)), total, ones)


def wait(total: Accumulator, pending: int = 0) -> jax.Array:
    """The value of `total`, which must be older than the last `pending` groups. Those keep running."""
    if total.dtype == jnp.int32:
        return integer_mma.wait(total, pending)
    if interpreter.is_active():
        return total

    @plgpu.inline_mgpu(
        arg_types=(layouts.UNPAIRED,),
        return_type=plgpu.ShapeDtypeStruct(total.shape, total.dtype, layouts.UNPAIRED),
    )
    def settle(_: Any, registers: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        # Passing the registers through keeps the compiler from moving their readers above the wait.
        return _assembly(f"wgmma.wait_group.sync.aligned {pending};", total.shape, registers, [])

    return plgpu.layout_cast(settle(total), layouts.MATRIX)


def end_block() -> None:
    """Keeps ptxas from mixing the instructions before this point with those after it."""

    @plgpu.inline_mgpu()
    def branch(_: Any) -> None:
        mgpu.utils.inline_ptx(_END_OF_BLOCK)

    if not interpreter.is_active():
        branch()


def pinned(values: Sequence[jax.Array]) -> list[jax.Array]:
    """The same values, computed before whatever product starts next."""
    if interpreter.is_active():
        return list(values)
    values = jax.lax.optimization_barrier(values)
    end_block()
    return list(values)


def drain(pending: int = 0) -> None:
    """Waits until only the last `pending` groups still read their operands."""
    if not interpreter.is_active():
        plgpu.wgmma_wait(pending)


def _start_in_interpreter(a: Tile | jax.Array, b: Tile, total: Accumulator | None, ones: int) -> Accumulator:
    """Ordinary reads, because the race detector does not follow those of `plgpu.wgmma`."""
    left, right = a.read() if isinstance(a, Tile) else a, b.read()
    plgpu.commit_smem()  # lets TMA refill the tiles once they are released, as the hardware does
    right = jnp.pad(right, ((0, 0), (0, ones)), constant_values=1) if ones else right
    product = jnp.dot(left.astype(jnp.float32), right.astype(jnp.float32))
    return Accumulator(product if total is None else total + product)


def _chunk_stride(tile: Tile) -> int:
    return tile.buffer.shape[2] * CHUNK_BYTES // _UNIT


def _distance(tile: Tile, rows: Any, columns: Any) -> Any:
    """From an element on a chunk's left edge to the one `rows` and `columns` further, in descriptor units."""
    width = chunk_width(tile.dtype)
    within_chunk = (columns & (width - 1)) * tile.dtype.itemsize >> (_UNIT.bit_length() - 1)
    return (
        (columns >> (width.bit_length() - 1)) * _chunk_stride(tile)
        + rows * (CHUNK_BYTES // _UNIT)
        + within_chunk
    )


def _offset(tile: Tile) -> jax.Array:
    """The low word of the tile's descriptor, but for the address of its buffer."""
    slot = tile.slot * (tile.buffer.shape[1] * _chunk_stride(tile))
    return jnp.int32(slot + _distance(tile, tile.first_row, tile.first_column) + (_chunk_stride(tile) << 16))


def _address(buffer: ir.Value, offset: mgpu.FragmentedArray) -> ir.Value:
    return ptx.register(((ptx.address(buffer) & 0x3FFFF) >> 4) + offset)


def _before_ones(tile: Tile, descriptor: ir.Value, ones: ir.Value) -> ir.Value:
    """The low word of a descriptor for the tile's last chunk, whose stride to the next leads to `ones`."""
    last = (ptx.integer(descriptor) & 0x3FFF) + _distance(tile, 0, tile.columns - chunk_width(tile.dtype))
    return ptx.register(last + (((ptx.address(ones) & 0x3FFFF) >> 4) - last) * (1 << 16))


def _words(matrix: mgpu.FragmentedArray) -> list[ir.Value]:
    return [
        mgpu.utils.bitcast(register, ir.IntegerType.get_signless(32)) for register in matrix.registers.flat
    ]


def _instructions(a: Tile | jax.Array, b: Tile, widest: int, *, accumulates: bool, has_ones: bool) -> str:
    """PTX for one product. Its operands, in order: results, any old values of them, `b` and `a`.

    With ones, `b` has two operands: a descriptor has one stride, so its last chunk is multiplied apart.
    """
    (m, k), n = a.shape, b.shape[1] + ONES * has_ones
    step = _STEP_BYTES // b.dtype.itemsize
    b_operand = m * n // 128 * (1 + accumulates)
    a_operand = b_operand + 1 + has_ones
    apart = b.shape[1] - chunk_width(b.dtype) if has_ones else n
    types = f"{_PTX_TYPES[a.dtype.name]}.{_PTX_TYPES[b.dtype.name]}"
    orders = [a.transposed] if isinstance(a, Tile) else []
    flags = "".join(f", {order:d}" for order in [*orders, not b.transposed]) if b.dtype.itemsize == 2 else ""

    def listed(first: int, count: int) -> str:
        return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"

    def describe(name: str, operand: int, distance: int) -> str:
        return f"add.s32 low, ${operand}, {distance}; mov.b64 {name}, {{low, {_DESCRIPTOR_HIGH_WORD}}};"

    def to(tile: Tile, row: int, column: int) -> int:
        return _distance(tile, *((column, row) if tile.transposed else (row, column)))

    def multiply(depth: int, first: int, stop: int) -> Iterator[str]:
        for band in range(m // WARPGROUP_ROWS):
            if isinstance(a, Tile):
                yield describe("a", a_operand, to(a, band * WARPGROUP_ROWS, depth))
            left = "a" if isinstance(a, Tile) else listed(a_operand + 4 * ((band * k + depth) // step), 4)
            results = listed((band * n + first) // 2, (stop - first) // 2)
            yield (
                f"wgmma.mma_async.sync.aligned.m64n{stop - first}k{step}.f32.{types}"
                f" {results}, {left}, b, {accumulates or depth > 0:d}, 1, 1{flags};"
            )

    lines = ["{ .reg .b32 low; .reg .b64 a, b;", "wgmma.fence.sync.aligned;"]
    for depth in range(0, k, step):
        down = to(b, depth, 0)
        for first in range(0, apart, widest):
            stop = min(first + widest, apart)
            lines += [describe("b", b_operand, to(b, depth, first)), *multiply(depth, first, stop)]
        if has_ones:  # The stride shrinks as the chunk's address grows, so the same ones serve every step.
            lines += [describe("b", b_operand + 1, down - (down << 16)), *multiply(depth, apart, n)]
    return "\n".join([*lines, "wgmma.commit_group.sync.aligned; }"])


def _assembly(
    text: str, shape: tuple[int, ...], before: mgpu.FragmentedArray | None, words: Sequence[ir.Value]
) -> mgpu.FragmentedArray:
    """Inline PTX that gives an accumulator, in the registers of `before` if there is one."""
    layout, f32 = layouts.UNPAIRED.to_mgpu(), ir.F32Type.get()
    count = shape[0] * shape[1] // 128
    old = [] if before is None else [vector.extract(register, [], [0]) for register in before.registers.flat]
    constraints = ["=f" if old else "=&f"] * count + [str(i) for i in range(len(old))] + ["r"] * len(words)
    fields = llvm.inline_asm(
        llvm.StructType.get_literal([f32] * count),
        [*old, *words],
        text,
        ",".join([*constraints, "~{memory}"]),
        has_side_effects=True,
    )
    registers = np.empty(count, object)
    for i in range(count):
        registers[i] = vector.broadcast(ir.VectorType.get((1,), f32), llvm.extractvalue(f32, fields, [i]))
    registers = registers.reshape(layout.registers_shape(shape))
    return compat.from_registers(registers, layout)
