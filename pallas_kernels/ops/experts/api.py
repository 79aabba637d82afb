"""The public mixture-of-experts layer, and the checks of its arguments."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels.core.precision import checked_compute_dtype, sum_dtype
from pallas_kernels.core.problem import is_symbolic
from pallas_kernels.core.quantized import Quantized
from pallas_kernels.dispatch.primitive import launch
from pallas_kernels.dispatch.sharding import vary_together
from pallas_kernels.ops.experts import composed, fused, partitioned
from pallas_kernels.ops.experts.layer import AXES, Inputs, Layer
from pallas_kernels.ops.experts.sharding import over_explicit_axes
from pallas_kernels.ops.matmul.activation import trace_activation
from pallas_kernels.ops.matmul.api import Config
from pallas_kernels.ops.matmul.call import Options, are_too_wide, as_operand, check_gate, check_order_is_open
from pallas_kernels.ops.matmul.groups import checked_offset


def expert_mlp(
    x: ArrayLike,
    experts: ArrayLike,
    weights: ArrayLike,
    w_gate: ArrayLike | Quantized,
    w_up: ArrayLike | Quantized | None,
    w_down: ArrayLike | Quantized,
    *,
    activation: Callable[[jax.Array], jax.Array] = jax.nn.silu,
    gate_fn: Callable[[jax.Array, jax.Array], jax.Array] | None = None,
    b_gate: ArrayLike | None = None,
    b_up: ArrayLike | None = None,
    b_down: ArrayLike | None = None,
    group_offset: ArrayLike = 0,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    compute_dtype: DTypeLike | None = None,
    reproducible: bool = False,
    implementation: str | None = None,
    config: Config | None = None,
) -> jax.Array:
    """A mixture-of-experts layer: each token's weighted sum of the MLPs that it chose. None is dropped.

    Expert i gives `gate(x @ w_gate[i] + b_gate[i], x @ w_up[i] + b_up[i]) @ w_down[i] + b_down[i]`.

    Args:
        x: the tokens [..., d].
        experts: integers [..., k], each token's choices. One outside the experts, such as -1, adds nothing.
        weights: [..., k], the weight of each choice.
        w_gate: [e, d, f].
        w_up: like `w_gate`, or None for experts without a gate, which give `activation(g) @ w_down[i]`.
        w_down: [e, f, d].
        activation: the gate is `activation(g) * u`.
        gate_fn: replaces that with `gate_fn(g, u)`.
        b_gate: [e, f].
        b_up: [e, f].
        b_down: [e, d].
        group_offset: the number of the first expert in these arrays, which may be traced.
        preferred_element_type: the result's dtype. By default it is what `x` and the matrices promote to.
        config: knobs by pass, as for `matmul`. Each entry applies to all products of its pass.

    The other arguments are those of `matmul`.
    """
    options = Options(
        precision, preferred_element_type, None, implementation, config, None, compute_dtype, reproducible
    )
    given: dict[str, Any] = dict(zip(AXES, (w_gate, w_up, w_down, b_gate, b_up, b_down), strict=True))
    parameters = {
        name: as_operand(name, each) if name.startswith("w") else _array(name, each)
        for name, each in given.items()
        if each is not None or name in ("w_gate", "w_down")
    }
    if w_up is not None:
        check_gate(parameters["w_gate"], parameters["w_up"], activation, gate_fn)
    elif gate_fn is not None or b_up is not None:
        raise ValueError(f"{'b_up' if gate_fn is None else 'gate_fn'} needs w_up, which is None.")
    tokens, choices, shares = _array("x", x), _array("experts", experts), _array("weights", weights)
    offset = jnp.asarray(checked_offset(group_offset), jnp.int32)
    inputs = Inputs(tokens, choices, shares, parameters, offset, [])
    _check_shapes(inputs)
    dtype, out_dtype = _dtypes(inputs, preferred_element_type)

    function, arguments = (activation, 1) if gate_fn is None else (gate_fn, 2)
    like, shape = jax.typeof(vary_together(inputs).x), (choices.size, parameters["w_gate"].shape[2])
    whole = like.sharding.update(spec=jax.P())
    product = like.update(shape=shape, dtype=sum_dtype(dtype), weak_type=False, sharding=whole)
    epilogue, constants = trace_activation(function, product, arguments) or (None, [])
    if epilogue is None:
        check_order_is_open(options)
    rounded = checked_compute_dtype(compute_dtype, takes_float8=True)
    layer = Layer(function, arguments, epilogue, dtype, out_dtype, rounded, options)
    inputs = dataclasses.replace(inputs, constants=constants)
    if 0 in (parameters["w_gate"].shape[0], choices.size, tokens.size):
        return jnp.zeros_like(vary_together(inputs).x, out_dtype)
    if epilogue is None and inputs.mesh.explicit_axes and _closes_over_mesh(layer, product):
        return composed.run_around_gate(layer, inputs)
    if options.is_plain_jax or epilogue is None or are_too_wide(constants, product.dtype):
        return over_explicit_axes(
            functools.partial(composed.run, layer), inputs, splits_hidden=bool(epilogue)
        )
    start = functools.partial(launch, implementation=implementation, config=config)
    if partitioned.has_automatic_axes(inputs):
        return partitioned.run(layer, start, inputs)
    return over_explicit_axes(functools.partial(fused.run, layer, start), inputs, splits_hidden=True)


def _closes_over_mesh(layer: Layer, product: jax.core.ShapedArray) -> bool:
    traced = jax.make_jaxpr(layer.function)(*[product] * layer.arguments)
    return any(jax.typeof(x).sharding.mesh.explicit_axes for x in traced.consts)


def _array(name: str, x: Any) -> jax.Array:
    if isinstance(x := as_operand(name, x), Quantized):
        raise TypeError(f"{name} cannot be Quantized. Pass its .dequantize(dtype) instead.")
    return x


def _check_shapes(inputs: Inputs) -> None:
    x, experts, weights, gate = inputs.x, inputs.experts, inputs.weights, inputs.parameters["w_gate"]
    if not x.ndim or experts.ndim != x.ndim or experts.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"x must be [..., d] and experts [..., k], but they are {x.shape} and {experts.shape}."
        )
    if weights.shape != experts.shape:
        raise ValueError(
            f"weights has shape {weights.shape}, but must have that of experts, {experts.shape}."
        )
    if gate.ndim != 3 or gate.shape[1] != x.shape[-1]:
        raise ValueError(f"w_gate has shape {gate.shape}, but must be [e, d, f] with x's d of {x.shape[-1]}.")
    if is_symbolic(gate.shape[0], experts.shape[-1]):
        raise TypeError("The numbers of experts and of choices must be fixed, but one is symbolic.")
    sizes = dict(zip("edf", gate.shape, strict=True))
    for name, each in inputs.parameters.items():
        if each.shape != (wanted := tuple(sizes[axis] for axis in AXES[name])):
            raise ValueError(
                f"{name} has shape {each.shape}, but must be [{', '.join(AXES[name])}] = {wanted}."
            )


def _dtypes(inputs: Inputs, preferred: DTypeLike | None) -> tuple[jnp.dtype, jnp.dtype]:
    """That of the factors, and the result's."""
    if not jnp.issubdtype(inputs.experts.dtype, jnp.integer):
        raise TypeError(
            f"experts must be integers, not {inputs.experts.dtype}. Are they swapped with weights?"
        )
    arrays = {"x": inputs.x, "weights": inputs.weights, **inputs.parameters}
    dtypes = {name: x.dtype for name, x in arrays.items() if not isinstance(x, Quantized)}
    asked = {} if preferred is None else {"preferred_element_type": jax.dtypes.canonicalize_dtype(preferred)}
    for name, dtype in (dtypes | asked).items():
        if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize < 2:
            advice = " Wrap quantized values in a Quantized." * name.startswith("w_")
            raise TypeError(f"{name} must be floats of 16 bits or more, not {dtype}.{advice}")
    with jax.numpy_dtype_promotion("standard"):
        common = jnp.result_type(*(each for name, each in dtypes.items() if name == "x" or name[:2] == "w_"))
    return common, asked.get("preferred_element_type", common)
