"""The layer from `ragged_dot` and plain JAX, for forward mode and for gates that no kernel takes.

It keeps for the backward pass what `fused.py` keeps, and has no scatter-add either. In float16, a routing
weight applies to an expert's output, as in plain JAX: on the hidden values it would take them, or their
cotangent, out of range. The weights' gradient then makes the outputs again.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from pallas_kernels.core.precision import sum_dtype
from pallas_kernels.dispatch.checkpoint import keepable
from pallas_kernels.dispatch.registry import is_plain_jax
from pallas_kernels.dispatch.sharding import vary_together
from pallas_kernels.ops.experts.layer import Inputs, Layer
from pallas_kernels.ops.experts.routing import Routing, permute, sum_choices
from pallas_kernels.ops.matmul.api import ragged_dot

_KEPT = "expert_mlp_products"


def run(layer: Layer, inputs: Inputs) -> jax.Array:
    flat = inputs.flattened()
    policy = jax.checkpoint_policies.save_only_these_names(_KEPT)
    compute = jax.checkpoint(functools.partial(_compute, layer), policy=policy)
    return keepable(compute(*vary_together((flat, Routing.of(flat)))), "matmul").reshape(inputs.x.shape)


def _compute(layer: Layer, inputs: Inputs, routing: Routing) -> jax.Array:
    (tokens, k), parameters, options = routing.rows.shape, inputs.parameters, layer.options
    wide, rows = sum_dtype(max(layer.dtype, layer.out_dtype, key=lambda x: x.itemsize)), routing.rows.ravel()
    is_served = routing.by_row(routing.is_served)[:, None]
    is_float16 = layer.hidden_dtype == jnp.float16

    def product(lhs: jax.Array, name: str, dtype: jnp.dtype) -> jax.Array:
        rhs = layer.promoted(parameters[f"w_{name}"])
        given: dict[str, Any] = {
            x: getattr(options, x) for x in ("compute_dtype", "reproducible", "implementation", "config")
        }
        if is_float16 and dtype == jnp.float16:
            # A product could overflow that the gate or its weight brings back into range.
            dtype, given["compute_dtype"] = wide, dtype
        return ragged_dot(lhs, rhs, routing.sizes, options.precision, dtype, **given)

    def biases(name: str) -> jax.Array:
        implementation = options.implementation if is_plain_jax(options.implementation) else None
        return _biases_by_row(implementation, parameters[f"b_{name}"].astype(wide), routing)

    def to_gate(name: str) -> jax.Array:
        value = checkpoint_name(product(gathered, name, layer.hidden_dtype), _KEPT).astype(wide)
        if f"b_{name}" in parameters:
            value += biases(name)
        return jnp.where(is_served, value, 1)

    x = layer.promoted(inputs.x)
    # The repeat's transpose is a sum, which should not round at each term.
    gathered = permute(jnp.repeat(x.astype(wide), k, axis=0).astype(x.dtype), routing.choices, rows)
    products = [to_gate(name) for name in ("gate", "up") if f"w_{name}" in parameters]
    hidden = layer.hidden(products, inputs.constants)
    weights = jnp.where(routing.is_served, inputs.weights, 0).astype(wide)
    weights = permute(weights.reshape(-1, 1), routing.choices, rows)
    if is_float16:
        dtype = layer.out_dtype if layer.out_dtype == jnp.float16 else wide
        outputs = weights * product(hidden.astype(jnp.float16), "down", dtype).astype(wide)
    else:
        outputs = product((hidden * weights).astype(layer.hidden_dtype), "down", layer.out_dtype)
    if "b_down" in parameters:
        outputs = outputs.astype(wide) + weights * biases("down")
    terms = permute(outputs, rows, routing.choices).reshape(tokens, k, -1).astype(wide)
    return sum_choices(terms).astype(layer.out_dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _biases_by_row(implementation: str | None, biases: jax.Array, routing: Routing) -> jax.Array:
    """Each row's expert's, or zeros."""
    return biases.at[routing.by_row(routing.experts)].get(mode="fill", fill_value=0)


@_biases_by_row.defjvp
def _bias_tangents(implementation: str | None, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """A grouped product of ones. Its transpose is no scatter-add, and leaves a NaN with its own expert."""
    out, sizes = _biases_by_row(implementation, *primals), primals[1].sizes
    ones, exact = jnp.ones_like(out, shape=(out.shape[0], 1)), lax.Precision.HIGHEST
    return out, ragged_dot(
        ones, tangents[0][:, None], sizes, exact, forward_mode=True, implementation=implementation
    )
