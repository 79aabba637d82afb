"""`pk.preflight` and `pk.preflight_gemm`."""

import numbers
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.analysis.preflight import rules
from pallas_kernels.analysis.preflight.costs import Product
from pallas_kernels.analysis.preflight.precision import read_precision
from pallas_kernels.analysis.preflight.program import Walk
from pallas_kernels.analysis.preflight.rules import Finding
from pallas_kernels.core.chip import H100, Chip, describe, named
from pallas_kernels.core.notices import warn_once
from pallas_kernels.core.precision import canonical_precision
from pallas_kernels.dispatch.recording import as_program
from pallas_kernels.store.mode import tuning_mode
from pallas_kernels.workloads.reading import dtype_name


def preflight(fn: Callable[..., Any], *args: Any, chip: str | None = None, **kwargs: Any) -> list[Finding]:
    """What will be needlessly slow in `fn(*args)`, worst first. It traces `fn` and runs nothing.

    Args:
        fn: any JAX function or Flax module. Plain `jnp.matmul`, `jnp.einsum` and `lax.dot_general` count too.
        *args: arrays, `jax.ShapeDtypeStruct`s, or pytrees of them.
        chip: such as "H100", "L4" or "TPU v5e". By default this machine's accelerator, or else an H100.
        **kwargs: passed on to `fn`.
    """
    program, arrays = as_program(fn, args, kwargs)
    target = target_chip(chip)
    if any(map(_is_split_automatically, arrays.values())):
        warn_once(
            "Only the compiler knows how automatic mesh axes divide a product, so pk.preflight judges whole "
            "arrays along them. Use explicit axes, or pass one device's shapes."
        )
    with tuning_mode("off"):
        traced = jax.make_jaxpr(program)(arrays)
    return Walk(target).findings(traced.jaxpr, getattr(fn, "__qualname__", type(fn).__qualname__))


def _is_split_automatically(array: Any) -> bool:
    sharding = getattr(array, "sharding", None)
    if not isinstance(sharding, jax.NamedSharding):
        return False
    return any(axis in sharding.mesh.auto_axes for axis in jax.tree.leaves(tuple(sharding.spec)))


def preflight_gemm(
    m: int,
    n: int,
    k: int,
    dtype: DTypeLike,
    *,
    precision: jax.lax.PrecisionLike = None,
    chip: str | None = None,
) -> list[Finding]:
    """What will be needlessly slow in the plain JAX product `[m, k] @ [k, n]`, worst first."""
    for name, size in {"m": m, "n": n, "k": k}.items():
        if isinstance(size, bool) or not isinstance(size, numbers.Integral):
            raise TypeError(f"{name} must be an int, got {size!r}.")
        if size < 0:
            raise ValueError(f"{name} must be at least 0, got {size}.")
    level = read_precision(canonical_precision(precision))
    product = Product(m=int(m), n=int(n), k=int(k), dtype=_dtype(dtype), precision=level)
    place = f"m={m} n={n} k={k}"
    return rules.ranked((finding, place, 1) for finding in rules.of_product(product, target_chip(chip)))


def _dtype(dtype: DTypeLike) -> jnp.dtype:
    if isinstance(dtype, str):  # NumPy counts bytes, and would read "f16" as float128.
        is_full_name = re.fullmatch(r"(u?int|float|complex)\d+\w*", dtype) and hasattr(jnp, dtype)
        return jnp.dtype(dtype if is_full_name else dtype_name(dtype))
    checked = jnp.dtype(dtype)
    if dtype is None or not jnp.issubdtype(checked, jnp.number):
        raise TypeError(f"dtype must be a type of numbers, such as jnp.bfloat16, got {dtype!r}.")
    return checked


def target_chip(name: str | None) -> Chip:
    if isinstance(name, str):
        return named(name)
    if name is not None:
        raise TypeError(f"chip must be a name, such as 'H100', got {name!r}.")
    here = describe(jax.local_devices()[0])
    return H100 if here.platform == "cpu" else here
