"""Register layouts of a warpgroup's matrices and vectors, and the operations that depend on them."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, math, vector

from pallas_kernels.backends.mosaic.common import interpreter
from pallas_kernels.backends.mosaic.common.indexing import Ref
from pallas_kernels.core import compat

MATRIX = plgpu.Layout.WGMMA
PER_ROW = MATRIX.reduce(1)
PER_COLUMN = MATRIX.reduce(0)
SCALAR = plgpu.Layout.WG_SPLAT(())

# MATRIX with one element per register in place of two. LLVM keeps a pair of floats in one 64-bit register,
# and ptxas serialises a wgmma whose accumulator has to be unpacked from those.
UNPAIRED = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 8), (16, 8), (8, 8), (2,), (1,))), warp_dims=(-8,), lane_dims=(-4, -3), vector_dim=-1
)

_UNPACK = "{ .reg .b32 pair; mov.b32 pair, $2; shl.b32 $0, pair, 16; and.b32 $1, pair, 0xffff0000; }"


def full(shape: tuple[int, ...], value: float | jax.Array, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """A constant matrix, or a constant per row, that a loop can carry."""
    return plgpu.layout_cast(jnp.full(shape, value, dtype), MATRIX if len(shape) == 2 else PER_ROW)


def carried[T](arrays: T, layout: Any = UNPAIRED) -> T:
    """For a loop to carry: from sm_100 on, it would move pairs of floats between registers at every step.

    With `MATRIX` it casts the matrices back.
    """
    return jax.tree.map(lambda x: plgpu.layout_cast(x, layout) if x.ndim == 2 else x, arrays)


def iota(shape: tuple[int, ...], axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=MATRIX)


def row_numbers(rows: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (rows,), 0, layout=PER_ROW)


def ramp(first: jax.Array, shape: tuple[int, int], per_row: int, per_column: int) -> jax.Array:
    """first + per_row * row + per_column * column.

    It is built as constants added to one number per thread, whose origin the compiler cannot see. So no
    register per column stays alive across a loop, and equal elements of a thread are computed once.
    """
    begun = shape if interpreter.is_active() else (64, 8)  # Mosaic is slow to lower an iota.
    plain = first + per_row * iota(begun, 0) + per_column * iota(begun, 1)
    if interpreter.is_active():
        return plain

    @plgpu.inline_mgpu(
        arg_types=(MATRIX,), return_type=plgpu.ShapeDtypeStruct(shape, jnp.dtype(jnp.int32), MATRIX)
    )
    def count(_: Any, index: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        pair = index.registers.flat[0]
        corner = mgpu.utils.inline_ptx(
            "mov.b32 $0, $1;", vector.extract(pair, [], [0]), result_types=pair.type.element_type
        )
        corners = vector.broadcast(pair.type, corner)
        registers = np.empty(index.layout.registers_shape(shape), object)
        for place, (band, strip, half) in enumerate(np.ndindex(shape[0] // 64, shape[1] // 8, 2)):
            steps = per_row * (64 * band + 8 * half) + per_column * (8 * strip + np.arange(2))
            constants = ir.DenseElementsAttr.get(steps.astype(np.int32), type=pair.type)
            offsets = arith.constant(pair.type, constants)  # type: ignore[call-arg, arg-type]
            registers.flat[place] = arith.addi(corners, offsets)
        return compat.from_registers(registers, index.layout, is_signed=True)

    return count(plain)


def spread(values: jax.Array, shape: tuple[int, ...], axis: int) -> jax.Array:
    """Repeats a vector that runs along `axis` over a matrix. It costs no instruction."""
    return plgpu.layout_cast(lax.broadcast_in_dim(values, shape, [axis]), MATRIX)


def load_vector(ref: Ref, axis: int) -> jax.Array:
    """Reads a vector that runs along `axis` of a matrix, from shared or global memory."""
    if interpreter.is_active():
        return ref[...]
    return plgpu.load(ref, layout=(PER_ROW, PER_COLUMN)[axis], optimized=False)


def fold_columns(matrix: jax.Array) -> jax.Array:
    """Sums each row down to eight columns, which takes no traffic between threads."""
    strips = [matrix[:, first : first + 8] for first in range(0, matrix.shape[1], 8)]
    return functools.reduce(operator.add, strips)


def multiply_add(x: jax.Array, y: jax.Array, z: jax.Array) -> jax.Array:
    """x * y + z with a single rounding, for float32 matrices or values per row. `y` and `z` are finite."""
    if interpreter.is_active():  # Products of halves are exact. Rounded up, a half could overflow.
        (x_high, y_high) = ((each.view(jnp.int32) & -(1 << 12)).view(jnp.float32) for each in (x, y))
        x_low, y_low = jnp.where(jnp.isinf(x), 0, x - x_high), y - y_high
        rest = jnp.where(jnp.isinf(x), 0, x_high * y_low + x_low * y_high + x_low * y_low)
        return (x_high * y_high + z) + rest
    return map_registers(math.fma, x, y, z)


def widen(matrix: jax.Array) -> jax.Array:
    """Casts to float32. A pair of bfloat16 takes two instructions, where the compiler spends three."""
    if matrix.dtype != jnp.bfloat16 or interpreter.is_active():
        return matrix.astype(jnp.float32)

    def unpack(pair: ir.Value) -> ir.Value:
        word, f32 = mgpu.utils.bitcast(pair, ir.IntegerType.get_signless(32)), ir.F32Type.get()
        halves = mgpu.utils.inline_ptx(_UNPACK, word, result_types=(f32, f32))
        return vector.from_elements(ir.VectorType.get((2,), f32), halves)

    return map_registers(unpack, matrix)


def map_registers(function: Callable[..., ir.Value], *arrays: jax.Array) -> jax.Array:
    """Applies `function` to each register of matrices, or of values per row. The result is float32."""
    layout = MATRIX if arrays[0].ndim == 2 else PER_ROW
    result = plgpu.ShapeDtypeStruct(arrays[0].shape, jnp.dtype(jnp.float32), layout)

    @plgpu.inline_mgpu(arg_types=(layout,) * len(arrays), return_type=result)
    def apply(_: Any, *values: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        registers = np.frompyfunc(function, len(values), 1)(*(each.registers for each in values))
        return compat.from_registers(registers, values[0].layout)

    return apply(*(plgpu.layout_cast(each, layout) for each in arrays))
