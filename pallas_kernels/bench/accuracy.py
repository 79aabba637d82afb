"""Compares a contender's results with the operation's reference, computed in float32 at full size."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels.core.workload import Inputs, Workload
from pallas_kernels.dispatch import registry


def expected(call: Workload, inputs: Inputs) -> Inputs:
    """TF32 holds 16-bit inputs exactly, so only float32 calls need the highest precision."""
    forward = registry.OPERATIONS[call.op].reference
    assert forward is not None
    with jax.default_matmul_precision("highest" if call.dtype == "float32" else "tensorfloat32"):
        found = call.program(functools.partial(forward, call))({n: _widened(x) for n, x in inputs.items()})
    frozen = {f"d_{name}" for name, x in inputs.items() if hasattr(x, "dequantize")}
    return {name: x for name, x in found.items() if name not in frozen}


def error(got: Inputs, want: Inputs) -> jax.Array:
    """The largest relative error, in the 2-norm, among the result and the gradients."""

    def relative(name: str) -> jax.Array:
        gap = got[name].astype(jnp.float32) - want[name]
        return jnp.sqrt(jnp.sum(gap**2) / jnp.sum(want[name] ** 2))

    errors = jnp.stack([relative(name) for name in want])
    return jnp.max(jnp.where(jnp.isnan(errors), jnp.inf, errors))


def tolerance(call: Workload) -> float:
    """A few times what rounding the result costs. It catches wrong work; the tests hold the tight bounds."""
    return {"float32": 5e-3, "float8_e4m3fn": 1e-1}.get(call.narrowest_dtype, 2e-2)


def _widened(x: jax.Array) -> jax.Array:
    if hasattr(x, "dequantize"):
        return x.dequantize()
    return x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x
