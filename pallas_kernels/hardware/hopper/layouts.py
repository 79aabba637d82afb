"""Where the elements of a value sit in a warpgroup's registers."""

import functools
import operator

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.hardware.hopper import interpreter
from pallas_kernels.hardware.hopper.launch import Ref

MATRIX = plgpu.Layout.WGMMA
PER_ROW = MATRIX.reduce(1)
PER_COLUMN = MATRIX.reduce(0)
SCALAR = plgpu.Layout.WG_SPLAT(())

# MATRIX with one element per register in place of two. LLVM keeps a pair of floats in one 64-bit register,
# and ptxas serialises a wgmma whose accumulator has to be unpacked from those.
UNPAIRED = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 8), (16, 8), (8, 8), (2,), (1,))), warp_dims=(-8,), lane_dims=(-4, -3), vector_dim=-1
)


def full(shape: tuple[int, ...], value: float | jax.Array, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """A constant matrix, or a constant per row, that a loop can carry."""
    return plgpu.layout_cast(jnp.full(shape, value, dtype), MATRIX if len(shape) == 2 else PER_ROW)


def iota(shape: tuple[int, int], axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=MATRIX)


def count_from(first: jax.Array, shape: tuple[int, int], axis: int) -> jax.Array:
    """`first + iota`, built so that the compiler keeps no register per column alive across a loop."""
    if axis == 0:
        return first + iota(shape, 0)
    strip = first + iota((shape[0], 8), 1)
    return jnp.concatenate([strip + column for column in range(0, shape[1], 8)], axis=1)


def spread(vector: jax.Array, shape: tuple[int, ...], axis: int) -> jax.Array:
    """Repeats a vector that runs along `axis` over a matrix. It costs no instruction."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, [axis]), MATRIX)


def load_vector(ref: Ref, axis: int) -> jax.Array:
    """Reads a vector that runs along `axis` of a matrix, from shared or global memory."""
    if interpreter.is_active():
        return ref[...]
    return plgpu.load(ref, layout=(PER_ROW, PER_COLUMN)[axis], optimized=False)


def fold_columns(matrix: jax.Array) -> jax.Array:
    """Sums each row down to eight columns, which takes no traffic between threads."""
    strips = [matrix[:, first : first + 8] for first in range(0, matrix.shape[1], 8)]
    return functools.reduce(operator.add, strips)
