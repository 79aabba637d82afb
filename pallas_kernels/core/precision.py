"""The arguments `precision`, read as `lax.dot_general` reads it, and `compute_dtype`."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

_PRESETS = lax.DotAlgorithmPreset
FAST_ACCUMULATION = (_PRESETS.ANY_F8_ANY_F8_F32_FAST_ACCUM, _PRESETS.ANY_F8_ANY_F8_ANY_FAST_ACCUM)
FLOAT8_ALGORITHMS = (_PRESETS.ANY_F8_ANY_F8_F32, _PRESETS.ANY_F8_ANY_F8_ANY, *FAST_ACCUMULATION)


def canonical_precision(precision: lax.PrecisionLike) -> Any:
    """What `lax.dot` makes of `precision` and `jax.default_matmul_precision`; None for the default."""
    trace: Any = _traced_precision if isinstance(precision, Hashable) else _traced_precision.__wrapped__
    return trace(precision, jax.config.jax_default_matmul_precision)


@functools.cache
def _traced_precision(precision: Any, default: Any) -> Any:
    """JAX reads the `default` itself."""
    matrix = jax.ShapeDtypeStruct((1, 1), jnp.float32)
    traced = jax.make_jaxpr(lambda x: lax.dot(x, x, precision=precision))(matrix)
    canonical = next(step.params["precision"] for step in traced.eqns if "precision" in step.params)
    defaults = ((lax.Precision.DEFAULT, lax.Precision.DEFAULT), lax.DotAlgorithmPreset.DEFAULT)
    return None if canonical in defaults else canonical


def checked_compute_dtype(dtype: DTypeLike | None, *, takes_float8: bool) -> jnp.dtype | None:
    names = ["bfloat16", "float16", "float32", *(["float8_e4m3fn"] if takes_float8 else [])]
    if dtype is None:
        return None
    if jnp.dtype(dtype).name not in names:
        raise TypeError(f"compute_dtype must be None or one of {', '.join(names)}, not {jnp.dtype(dtype)}.")
    return jnp.dtype(dtype)


def sum_dtype(dtype: jnp.dtype) -> jnp.dtype:
    """In which values of `dtype` are added up: float32, or their own if that is wider."""
    return dtype if dtype.itemsize > 4 else jnp.dtype(jnp.float32)


def to_tf32(x: jax.Array) -> jax.Array:
    """Rounds float32 as PTX's `cvt.rna` does, with ties away from zero. `reduce_precision` differs there."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    return jnp.where(jnp.isnan(x), x, lax.bitcast_convert_type((bits + 0x1000) & -0x2000, jnp.float32))


def name_of(canonical: Any) -> str:
    """One of "default", "high" and "highest", or the name of a dot algorithm."""
    if isinstance(canonical, tuple) and not isinstance(canonical, lax.DotAlgorithm):
        return max(canonical, key=lambda level: level.value).name.lower()
    return "default" if canonical is None else str(canonical)
