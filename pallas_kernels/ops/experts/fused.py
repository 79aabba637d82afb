"""The layer as two grouped products, with the gate in the first one's epilogue.

Only the gate's inputs are kept for the backward pass, as in SonicMoE. With the routing weight w moved from
an expert's output to its hidden values h, that pass needs neither the outputs nor a copy of the tokens:

    d_hidden = d_out @ w_down.T    d_w = h . d_hidden    d_h = w * d_hidden    d_w_down = (w * h).T @ d_out

In float16, only the weighted cotangent is sure to be in range. So d_hidden stays in float32, and d_w_down is
h.T @ (w * d_out).
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.core.mesh import replicated_like
from pallas_kernels.core.precision import sum_dtype
from pallas_kernels.core.problem import Arrays, Specs
from pallas_kernels.dispatch.checkpoint import keepable
from pallas_kernels.dispatch.reverse_only import reverse_only
from pallas_kernels.dispatch.sharding import vary_together
from pallas_kernels.ops.experts.layer import Inputs, Layer
from pallas_kernels.ops.experts.routing import Routing, take
from pallas_kernels.ops.matmul import call, gradients, rounding
from pallas_kernels.ops.matmul.contraction import BIAS_OF, parts_of
from pallas_kernels.ops.matmul.problem import MatmulProblem


@dataclasses.dataclass(frozen=True)
class _Products:
    up: MatmulProblem
    down: MatmulProblem
    launch: gradients.Launch


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Operands:
    x: Any
    weights: Any
    up: dict[str, Any]
    down: dict[str, Any]
    """Each product's inputs, but for its rows and their groups."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Saved:
    operands: _Operands
    routing: Routing
    wanted: tuple[tuple[str, ...], ...] = dataclasses.field(metadata={"static": True})
    """What is being differentiated: of the tokens and weights, and of each product's inputs."""


def run(layer: Layer, launch: gradients.Launch, inputs: Inputs) -> jax.Array:
    assert layer.activation is not None
    shape, inputs = inputs.x.shape, inputs.flattened()
    routing = Routing.of(inputs)
    x, rows, hidden = layer.promoted(inputs.x), routing.rows.size, inputs.parameters["w_gate"].shape[2]
    constants = dict(zip(layer.activation.operands, inputs.constants, strict=True))

    def product(
        lhs: jax.ShapeDtypeStruct, sources: dict[str, str], dtype: jnp.dtype, scalars: Arrays
    ) -> tuple[MatmulProblem, dict[str, jax.Array]]:
        factors = {"lhs": call.Factor(x, ("m", "k"))}
        arrays = {name: scalar.reshape(1, 1) for name, scalar in scalars.items()}
        for name, source in sources.items():
            if (matrix := inputs.parameters.get(f"w_{source}")) is not None:
                factors[name] = call.Factor(layer.promoted(matrix), ("group", "k", "n"))
                arrays |= factors[name].arrays(name, None, sum_dtype(layer.hidden_dtype))
            if (bias := inputs.parameters.get(f"b_{source}")) is not None:
                arrays[BIAS_OF[name]] = bias[:, None]
        specs = _with_batch_axis({**arrays, "lhs": lhs, "group_sizes": routing.sizes})
        return call.describe(factors, specs, ("m", "n"), dtype, layer.options), arrays

    tokens = jax.ShapeDtypeStruct((rows, x.shape[1]), x.dtype)
    up, of_up = product(tokens, {"rhs": "gate", "up": "up"}, layer.hidden_dtype, constants)
    values = jax.ShapeDtypeStruct((rows, hidden), layer.hidden_dtype)
    down, of_down = product(values, {"rhs": "down"}, layer.out_dtype, {})
    products = _Products(dataclasses.replace(up, activation=layer.activation), down, launch)
    operands, routing = vary_together((_Operands(x, inputs.weights, of_up, of_down), routing))
    return _layer(products, reverse_only(operands, "matmul"), routing).reshape(shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _layer(products: _Products, operands: _Operands, routing: Routing) -> jax.Array:
    up, inputs = _first_product(products, operands, routing)
    return _project_down(products, operands, routing, gradients.multiply(up, products.launch, inputs))


def _first_product(
    products: _Products, operands: _Operands, routing: Routing
) -> tuple[MatmulProblem, dict[str, jax.Array]]:
    """A kernel that can gathers the tokens itself. FP8's scales are made from the gathered rows."""
    if products.up.computes_in_float8:
        return products.up, operands.up | _rows(take(operands.x, routing.tokens), routing)
    inputs = operands.up | _rows(operands.x, routing) | {"lhs_rows": routing.tokens}
    return products.up.with_operands(_with_batch_axis({**inputs, "group_sizes": routing.sizes})), inputs


def _with_batch_axis(arrays: Mapping[str, Any]) -> Specs:
    return {name: jax.ShapeDtypeStruct((1, *x.shape), x.dtype) for name, x in arrays.items()}


def _rows(lhs: jax.Array, routing: Routing) -> dict[str, jax.Array]:
    return {"lhs": lhs, "group_sizes": routing.sizes[None]}


def _project_down(products: _Products, operands: _Operands, routing: Routing, hidden: Arrays) -> jax.Array:
    down = products.down
    if down.out_dtype == jnp.float16:  # An output could overflow that its weight brings back into range.
        down = dataclasses.replace(down, out_dtype=jnp.dtype(jnp.float32))
    outputs = gradients.multiply(down, products.launch, operands.down | _rows(hidden["out"], routing))
    return routing.combine(outputs["out"][0], operands.weights).astype(products.down.out_dtype)


def _forward(products: _Products, primals: _Operands, routing: Routing) -> tuple[jax.Array, _Saved]:
    operands, routing = jax.tree.map(lambda primal: primal.value, (primals, routing))
    groups = {"x": primals.x, "weights": primals.weights}, primals.up, primals.down
    wanted = tuple(tuple(name for name, primal in group.items() if primal.perturbed) for group in groups)

    up, inputs = _first_product(products, operands, routing)
    hidden, saved = gradients.multiply_and_save(up, products.launch, inputs)
    out = keepable(_project_down(products, operands, routing, hidden), "matmul")
    kept = dataclasses.replace(
        operands,
        up={name: x for name, x in saved.items() if name not in (*parts_of("lhs"), "lhs_rows")},
        down=dict(rounding.for_gradients(products.down, operands.down, products.launch)),
    )
    return out, _Saved(kept, routing, wanted)


def _backward(products: _Products, saved: _Saved, d_out: jax.Array) -> tuple[_Operands, None]:
    (own, of_up, of_down), routing, kept = saved.wanted, saved.routing, saved.operands
    # Without the barrier XLA would see that the forward pass made the same rows, and keep those.
    sums = {name: x for name, x in kept.up.items() if name.endswith("product")}
    d_out, routing, sums = lax.optimization_barrier((d_out, routing, sums))
    up, down, wide = products.up, products.down, sum_dtype(products.down.out_dtype)
    is_served = routing.by_row(routing.is_served)[None, :, None]
    # Other rows have no cotangent, but must not be where the gate's derivative is infinite, as 0 may be.
    of_gate = kept.up | {name: jnp.where(is_served, x, 1) for name, x in sums.items()}
    weights = routing.by_row(kept.weights)[None, :, None].astype(wide)
    hidden = gradients.activated(up, up.with_batch_axis(of_gate)).astype(wide)

    wanted = [*["lhs"] * bool(own or of_up), *of_down]
    pull_back = _pull_back_down_in_float16 if down.inputs["lhs"].dtype == jnp.float16 else _pull_back_down
    d_down = pull_back(products, kept.down, routing, wanted, hidden, weights, d_out)
    d_hidden, d_up, d_x, d_weights = d_down.pop("lhs", None), {}, None, None
    if d_hidden is not None and "weights" in own:
        d_weights = take((hidden * d_hidden.astype(wide)).sum(2)[0], routing.rows)
        if "bias" in kept.down:
            biases, experts = kept.down["bias"][:, 0], routing.experts
            chosen = biases.at[experts].get(mode="clip", out_sharding=replicated_like(experts))
            d_weights += (chosen.astype(wide) * d_out[:, None].astype(wide)).sum(2)
        d_weights = jnp.where(routing.is_served, d_weights, 0).astype(kept.weights.dtype)
    if d_hidden is not None and (wanted := [*["lhs"] * ("x" in own), *of_up]):
        tokens = _rows(take(kept.x, routing.tokens), routing)
        arrays = of_gate | dict(rounding.for_gradients(up, tokens, products.launch))
        cotangent = jnp.where(is_served, weights * d_hidden.astype(wide), 0)
        sources = {"lhs": (kept.x, routing.tokens)}
        d_up = gradients.pull_back(up, products.launch, arrays, wanted, {"out": cotangent}, sources)
        d_x = routing.combine(d_up.pop("lhs")).astype(kept.x.dtype) if "x" in own else None

    def in_full(problem: MatmulProblem, found: Arrays) -> dict[str, Any]:
        return {name: found.get(name) for name in problem.inputs if name not in ("lhs", "group_sizes")}

    return _Operands(d_x, d_weights, in_full(up, d_up), in_full(down, d_down)), None


def _pull_back_down(
    products: _Products,
    kept: dict[str, jax.Array],
    routing: Routing,
    wanted: list[str],
    hidden: jax.Array,
    weights: jax.Array,
    d_out: jax.Array,
) -> dict[str, jax.Array]:
    """The gradients of the second product's inputs. That of "lhs" is d_hidden, which lacks the weights."""
    down, launch = products.down, products.launch
    d_rows = take(d_out, routing.tokens)[None]
    weighted = _rows((weights * hidden).astype(down.inputs["lhs"].dtype), routing)
    arrays = kept | dict(rounding.for_gradients(down, weighted, launch))
    factors, sources = [name for name in wanted if name != "bias"], {"out": (d_out, routing.tokens)}
    found = gradients.pull_back(down, launch, arrays, factors, {"out": d_rows}, sources)
    if "bias" in wanted:
        totals = gradients.sum_by_group(down, launch, weighted, d_rows, weights)
        found["bias"] = totals[0].astype(kept["bias"].dtype)
    return found


def _pull_back_down_in_float16(
    products: _Products,
    kept: dict[str, jax.Array],
    routing: Routing,
    wanted: list[str],
    hidden: jax.Array,
    weights: jax.Array,
    d_out: jax.Array,
) -> dict[str, jax.Array]:
    down, launch = products.down, products.launch
    d_rows = take(d_out, routing.tokens)[None]
    arrays = kept | _rows(hidden.astype(jnp.float16), routing)
    parameters, weighted = [name for name in wanted if name != "lhs"], weights * d_rows.astype(weights.dtype)
    found = gradients.pull_back(down, launch, arrays, parameters, {"out": weighted})
    if "lhs" in wanted:
        # As for a master weight, the gradient is then the float32 sums of the same 16-bit product.
        mixed = dataclasses.replace(down, compute_dtype=gradients.gradient_dtype(down))
        mixed = mixed.with_operands({**down.inputs, "lhs": down.inputs["lhs"].update(dtype=jnp.float32)})
        sources = {"out": (d_out, routing.tokens)}
        found |= gradients.pull_back(mixed, launch, arrays, ["lhs"], {"out": d_rows}, sources)
    return found


_layer.defvjp(_forward, _backward, symbolic_zeros=True)
