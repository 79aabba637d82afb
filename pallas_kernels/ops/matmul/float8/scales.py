"""The scale of a block of FP8, from its largest magnitude. Every kernel must find the same bits.

A scale has four significant bits, as a value does. So their product is exact in bfloat16, and a chip that
widens the values multiplies the same numbers. Of the eight such scales in a binade, a block takes the one
that rounds its largest value least. In a trained model that is often an outlier, whose error dominates.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

DTYPE = jnp.dtype(jnp.float8_e4m3fn)
_MANTISSA, _SMALLEST_NORMAL, _TWICE_ONE = (1 << 23) - 1, 1 << 23, 254 << 23
_CHOICES = 8
_STEP = _SMALLEST_NORMAL // _CHOICES
"""Between neighbouring FP8 numbers, in the bits of float32."""
_RECIPROCALS = [_CHOICES / (_CHOICES + choice) for choice in range(_CHOICES)]
_LARGEST_PRODUCT = 0x7F7C0000
"""The bits of the largest finite scale times a value. A block above it must not round up to infinity."""

_bits = functools.partial(lax.bitcast_convert_type, new_dtype=jnp.int32)
_float = functools.partial(lax.bitcast_convert_type, new_dtype=jnp.float32)


def magnitudes(x: jax.Array) -> jax.Array:
    """Of float32, as its bits. They sort alike, with NaN on top, which a float maximum may drop."""
    return _bits(x) & ((1 << 31) - 1)


def scale_and_inverse(largest: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For a block with this largest of `magnitudes`. Both are NaN unless it is finite.

    It takes no division, which a GPU would only approximate.
    """
    least = _float(largest) * (1 / float(jnp.finfo(DTYPE).max))
    power = jnp.maximum((_bits(least) + _MANTISSA) & ~_MANTISSA, _SMALLEST_NORMAL)
    inverse = _float(_TWICE_ONE - power)
    choice = _best_choice(_float(jnp.minimum(largest, _LARGEST_PRODUCT)) * inverse)
    chosen = inverse
    for number, reciprocal in enumerate(_RECIPROCALS[1:], 1):
        chosen = jnp.where(choice == number, inverse * reciprocal, chosen)
    scale = _float(power + choice * _STEP)
    return jnp.where(least < math.inf, scale, math.nan), jnp.where(least < math.inf, chosen, math.nan)


def _best_choice(largest: jax.Array) -> jax.Array:
    """Which of `_RECIPROCALS` brings it nearest to an FP8 number. It rides in the low bits of the error."""
    ranked = []
    for choice, reciprocal in enumerate(_RECIPROCALS):
        error = abs(((_bits(largest * reciprocal) + _STEP // 2) & (_STEP - 1)) - _STEP // 2)
        ranked.append(error * _CHOICES + choice)
    return functools.reduce(jnp.minimum, ranked) & (_CHOICES - 1)
