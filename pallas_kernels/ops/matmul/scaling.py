"""Applies scales to sums of codes without leaving the range of the result.

bfloat16 has the range of float32 sums, so its products with whole codes can overflow or underflow on the way
to an ordinary result. So the codes take the scale's power of two, which is exact, and the sum takes the rest.
"""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

_MANTISSA_BITS, _BIAS = 23, 127
_FARTHEST = 64
"""Times 2 to this power, or divided by it, every code is still a normal bfloat16."""


def exponent_of(scale: jax.Array, most: int = _FARTHEST) -> jax.Array:
    """Of the power of two that goes into the codes, as int32. It is finite for every scale."""
    bits = lax.bitcast_convert_type(scale.astype(jnp.float32), jnp.int32)
    return jnp.clip((bits >> _MANTISSA_BITS & 0xFF) - _BIAS, -_FARTHEST, most)


def shifted(x: jax.Array, exponent: jax.Array) -> jax.Array:
    """x * 2**exponent, exactly."""
    return x * lax.bitcast_convert_type(exponent + _BIAS << _MANTISSA_BITS, jnp.float32).astype(x.dtype)


def scaled(product: jax.Array, scales: Sequence[jax.Array]) -> jax.Array:
    """The smaller of two scales goes first: the larger could overflow, and their product could underflow."""
    if len(scales) == 2:
        first, second = scales
        is_smaller = abs(first) < abs(second)
        return product * jnp.where(is_smaller, first, second) * jnp.where(is_smaller, second, first)
    return functools.reduce(operator.mul, scales, product)
