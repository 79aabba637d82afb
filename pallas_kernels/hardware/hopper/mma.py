"""Asynchronous products on the tensor cores: `start` issues one, and `wait` gives its value.

`plgpu.wgmma` is not used because it always accumulates, which costs a move per element to zero a fresh
product, and because it wants the contraction in whole chunks, which rules out 80-wide heads and blocks.
"""

from collections.abc import Sequence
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

from pallas_kernels.hardware import compat
from pallas_kernels.hardware.hopper import interpreter, layouts, ptx
from pallas_kernels.hardware.hopper.basics import WARPGROUP_ROWS
from pallas_kernels.hardware.hopper.tiles import CHUNK_BYTES, Tile, chunk_width

Accumulator = NewType("Accumulator", jax.Array)
"""Float32 registers that a product may still be writing. Only `start` and `wait` may touch them."""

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


def accumulator(value: jax.Array) -> Accumulator:
    return Accumulator(value if interpreter.is_active() else plgpu.layout_cast(value, layouts.UNPAIRED))


def zeros(rows: int, columns: int) -> Accumulator:
    return accumulator(layouts.full((rows, columns), 0.0))


def padded_depth(depth: int, dtype: DTypeLike) -> int:
    """A contraction rounded up to whole instructions. TMA has put zeros past its end."""
    return pl.align_to(depth, _STEP_BYTES // jnp.dtype(dtype).itemsize)


def start(a: Tile | jax.Array, b: Tile, total: Accumulator | None = None) -> Accumulator:
    """Issues `total + a @ b` as one group. Tiles must stay unchanged until it has been waited for.

    `a` has a multiple of 64 rows, `b` up to 256 columns in eights, and the contraction is a multiple of 32
    bytes. Only 16-bit tiles may be stored with the contraction along their rows.
    """
    if a.shape[1] != b.shape[0] or a.shape[1] * b.dtype.itemsize % _STEP_BYTES:
        raise ValueError(f"wgmma cannot multiply {a.shape} by {b.shape} in {b.dtype}.")
    if interpreter.is_active():
        return _start_in_interpreter(a, b, total)

    in_registers = layouts.MATRIX if a.dtype.itemsize == 2 else plgpu.Layout.WGMMA_8BIT
    a_type, a_argument = (
        ((layouts.SWIZZLED, layouts.SCALAR), (a.buffer, _offset(a)))
        if isinstance(a, Tile)
        else (in_registers, a)
    )
    shape = (a.shape[0], b.shape[1])

    @plgpu.inline_mgpu(
        arg_types=(a_type, (layouts.SWIZZLED, layouts.SCALAR), None if total is None else layouts.UNPAIRED),
        return_type=plgpu.ShapeDtypeStruct(shape, jnp.dtype(jnp.float32), layouts.UNPAIRED),
    )
    def issue(_: Any, a_value: Any, b_value: Any, before: Any) -> mgpu.FragmentedArray:
        a_words = [_address(*a_value)] if isinstance(a, Tile) else _words(a_value)
        text = _instructions(a, b, accumulates=before is not None)
        return _assembly(text, shape, before, [_address(*b_value), *a_words])

    return issue(a_argument, (b.buffer, _offset(b)), total)


def wait(total: Accumulator, pending: int = 0) -> jax.Array:
    """The value of `total`, which must be older than the last `pending` groups. Those keep running."""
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


def pinned(values: Sequence[jax.Array]) -> list[jax.Array]:
    """The same values, computed before whatever product starts next."""
    if interpreter.is_active():
        return list(values)

    @plgpu.inline_mgpu()
    def end_block(_: Any) -> None:
        mgpu.utils.inline_ptx(_END_OF_BLOCK)

    values = jax.lax.optimization_barrier(values)
    end_block()
    return list(values)


def drain(pending: int = 0) -> None:
    """Waits until only the last `pending` groups still read their operands."""
    if not interpreter.is_active():
        plgpu.wgmma_wait(pending)


def _start_in_interpreter(a: Tile | jax.Array, b: Tile, total: Accumulator | None) -> Accumulator:
    """Ordinary reads, because the race detector does not follow those of `plgpu.wgmma`."""
    left, right = a.read() if isinstance(a, Tile) else a, b.read()
    plgpu.commit_smem()  # lets TMA refill the tiles once they are released, as the hardware does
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


def _words(matrix: mgpu.FragmentedArray) -> list[ir.Value]:
    return [
        mgpu.utils.bitcast(register, ir.IntegerType.get_signless(32)) for register in matrix.registers.flat
    ]


def _instructions(a: Tile | jax.Array, b: Tile, *, accumulates: bool) -> str:
    """PTX for one product. Its operands, in order: results, any old values of them, `b` and `a`."""
    (m, k), n = a.shape, b.shape[1]
    step = _STEP_BYTES // b.dtype.itemsize
    per_band, results = n // 2, m * n // 128
    b_operand = results * (1 + accumulates)
    types = f"{_PTX_TYPES[a.dtype.name]}.{_PTX_TYPES[b.dtype.name]}"
    orders = [a.transposed] if isinstance(a, Tile) else []
    flags = "".join(f", {order:d}" for order in [*orders, not b.transposed]) if b.dtype.itemsize == 2 else ""

    def listed(first: int, count: int) -> str:
        return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"

    def describe(name: str, operand: int, tile: Tile, row: int, column: int) -> str:
        distance = _distance(tile, *((column, row) if tile.transposed else (row, column)))
        return f"add.s32 low, ${operand}, {distance}; mov.b64 {name}, {{low, {_DESCRIPTOR_HIGH_WORD}}};"

    lines = ["{ .reg .b32 low; .reg .b64 a, b;", "wgmma.fence.sync.aligned;"]
    for depth in range(0, k, step):
        lines.append(describe("b", b_operand, b, depth, 0))
        for band in range(m // WARPGROUP_ROWS):
            if isinstance(a, Tile):
                lines.append(describe("a", b_operand + 1, a, band * WARPGROUP_ROWS, depth))
            left = "a" if isinstance(a, Tile) else listed(b_operand + 1 + 4 * ((band * k + depth) // step), 4)
            lines.append(
                f"wgmma.mma_async.sync.aligned.m64n{n}k{step}.f32.{types}"
                f" {listed(band * per_band, per_band)}, {left}, b, {accumulates or depth > 0:d}, 1, 1{flags};"
            )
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
