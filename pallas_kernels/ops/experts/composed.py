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

from pallas_kernels.core.mesh import replicated_like
from pallas_kernels.core.precision import sum_dtype
from pallas_kernels.dispatch.checkpoint import keepable
from pallas_kernels.dispatch.registry import is_plain_jax
from pallas_kernels.dispatch.sharding import vary_together
from pallas_kernels.ops.experts.layer import Inputs, Layer
from pallas_kernels.ops.experts.routing import Routing, permute, sum_choices
from pallas_kernels.ops.experts.sharding import Shares
from pallas_kernels.ops.matmul.api import ragged_dot
from pallas_kernels.ops.matmul.call import Operand

_KEPT = "expert_mlp_products"
_keeping_products = functools.partial(
    jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names(_KEPT)
)


def run(layer: Layer, inputs: Inputs) -> jax.Array:
    @_keeping_products
    def compute(flat: Inputs, routing: Routing) -> jax.Array:
        hidden = layer.hidden(_before_gate(layer, flat, routing), flat.constants)
        return _after_gate(layer, flat, routing, hidden)

    return keepable(compute(*_routed(inputs)), "matmul").reshape(inputs.x.shape)


def run_around_gate(layer: Layer, inputs: Inputs) -> jax.Array:
    """For a gate that closes over arrays on explicit axes, which it cannot do inside a `shard_map`."""

    def before(own: Inputs) -> list[jax.Array]:
        return _before_gate(layer, *_routed(own))

    def after(own: Inputs, hidden: jax.Array) -> jax.Array:
        return _after_gate(layer, *_routed(own), hidden).reshape(own.x.shape)

    @_keeping_products
    def compute(inputs: Inputs) -> jax.Array:
        shares = Shares(inputs, splits_hidden=False)
        return shares.summed(after, layer.hidden(shares.rows(before), []))

    return keepable(compute(inputs), "matmul")


def _routed(inputs: Inputs) -> tuple[Inputs, Routing]:
    flat = inputs.flattened()
    return vary_together((flat, Routing.of(flat)))


def _before_gate(layer: Layer, inputs: Inputs, routing: Routing) -> list[jax.Array]:
    wide, is_served = _wide_dtype(layer), routing.by_row(routing.is_served)[:, None]
    x = layer.promoted(inputs.x)
    # The repeat's transpose is a sum, which should not round at each term.
    repeated = jnp.repeat(x.astype(wide), routing.rows.shape[1], axis=0).astype(x.dtype)
    gathered = permute(repeated, routing.choices, routing.rows.ravel())

    def to_gate(name: str) -> jax.Array:
        product = _product(layer, gathered, inputs.parameters[f"w_{name}"], routing, layer.hidden_dtype)
        value = checkpoint_name(product, _KEPT).astype(wide)
        if f"b_{name}" in inputs.parameters:
            value += _biases(layer, inputs.parameters[f"b_{name}"], routing)
        return jnp.where(is_served, value, 1)

    return [to_gate(name) for name in ("gate", "up") if f"w_{name}" in inputs.parameters]


def _after_gate(layer: Layer, inputs: Inputs, routing: Routing, hidden: jax.Array) -> jax.Array:
    wide, rows, w_down = _wide_dtype(layer), routing.rows.ravel(), inputs.parameters["w_down"]
    weights = jnp.where(routing.is_served, inputs.weights, 0).astype(wide)
    weights = permute(weights.reshape(-1, 1), routing.choices, rows)
    if layer.hidden_dtype == jnp.float16:
        dtype = layer.out_dtype if layer.out_dtype == jnp.float16 else wide
        outputs = weights * _product(layer, hidden.astype(jnp.float16), w_down, routing, dtype).astype(wide)
    else:
        weighted = (hidden * weights).astype(layer.hidden_dtype)
        outputs = _product(layer, weighted, w_down, routing, layer.out_dtype)
    if "b_down" in inputs.parameters:
        outputs = outputs.astype(wide) + weights * _biases(layer, inputs.parameters["b_down"], routing)
    terms = permute(outputs, rows, routing.choices).reshape(*routing.rows.shape, -1).astype(wide)
    return sum_choices(terms).astype(layer.out_dtype)


def _wide_dtype(layer: Layer) -> jnp.dtype:
    return sum_dtype(max(layer.dtype, layer.out_dtype, key=lambda x: x.itemsize))


def _product(layer: Layer, lhs: jax.Array, rhs: Operand, routing: Routing, dtype: jnp.dtype) -> jax.Array:
    given: dict[str, Any] = {
        x: getattr(layer.options, x) for x in ("compute_dtype", "reproducible", "implementation", "config")
    }
    if layer.hidden_dtype == dtype == jnp.float16:
        # A product could overflow that the gate or its weight brings back into range.
        dtype, given["compute_dtype"] = _wide_dtype(layer), dtype
    return ragged_dot(lhs, layer.promoted(rhs), routing.sizes, layer.options.precision, dtype, **given)


def _biases(layer: Layer, biases: jax.Array, routing: Routing) -> jax.Array:
    named = layer.options.implementation
    return _biases_by_row(named if is_plain_jax(named) else None, biases.astype(_wide_dtype(layer)), routing)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _biases_by_row(implementation: str | None, biases: jax.Array, routing: Routing) -> jax.Array:
    """Each row's expert's, or zeros."""
    experts = routing.by_row(routing.experts)
    return biases.at[experts].get(mode="fill", fill_value=0, out_sharding=replicated_like(experts))


@_biases_by_row.defjvp
def _bias_tangents(implementation: str | None, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """A grouped product of ones. Its transpose is no scatter-add, and leaves a NaN with its own expert."""
    out, sizes = _biases_by_row(implementation, *primals), primals[1].sizes
    ones, exact = jnp.ones_like(out, shape=(out.shape[0], 1)), lax.Precision.HIGHEST
    return out, ragged_dot(
        ones, tangents[0][:, None], sizes, exact, forward_mode=True, implementation=implementation
    )
