"""From labelled arguments to a `MatmulProblem`, and from its result back to the caller's array."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels.core.knobs import checked_config
from pallas_kernels.core.mesh import mesh_of
from pallas_kernels.core.precision import (
    FAST_ACCUMULATION,
    FLOAT8_ALGORITHMS,
    canonical_precision,
    checked_compute_dtype,
)
from pallas_kernels.core.problem import Arrays, broadcasts, describe_operands
from pallas_kernels.core.quantized import Quantized
from pallas_kernels.dispatch.checkpoint import keepable
from pallas_kernels.dispatch.primitive import launch
from pallas_kernels.dispatch.registry import check_implementation, is_plain_jax
from pallas_kernels.dispatch.reverse_only import reverse_only
from pallas_kernels.dispatch.sharding import align, to_meet, vary_together
from pallas_kernels.ops.matmul import epilogue, rounding, xla
from pallas_kernels.ops.matmul.activation import trace_activation
from pallas_kernels.ops.matmul.contraction import Labels, operands_for, parts_of
from pallas_kernels.ops.matmul.forward_mode import multiply_unfused
from pallas_kernels.ops.matmul.gradients import multiply
from pallas_kernels.ops.matmul.problem import MatmulProblem
from pallas_kernels.ops.matmul.product import is_float8

type Operand = jax.Array | Quantized


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments that every product takes."""

    precision: lax.PrecisionLike
    preferred_element_type: DTypeLike | None
    out_sharding: Any
    implementation: str | None
    config: Mapping[str, Mapping[str, Any]] | None
    reduction_order: Any
    """As in JAX, an enum's member or its name."""
    compute_dtype: DTypeLike | None
    reproducible: bool = False
    forward_mode: bool = False

    @property
    def is_plain_jax(self) -> bool:
        """Whether the call bypasses the kernels' primitive, so that it has forward mode."""
        needs_kernel = self._computes_in_float8 or self.config is not None or self.reproducible
        return is_plain_jax(self.implementation) and not needs_kernel

    @property
    def _computes_in_float8(self) -> bool:
        dtype = checked_compute_dtype(self.compute_dtype, takes_float8=True)
        return dtype is not None and is_float8(dtype)

    def __post_init__(self) -> None:
        check_implementation(self.implementation)
        checked_config(cast(Any, MatmulProblem), self.config)
        for name in ("reproducible", "forward_mode"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False; got {getattr(self, name)!r}.")
        if self.forward_mode and self._computes_in_float8:
            raise ValueError("forward_mode=True takes no 8-bit compute_dtype, whose scales are not linear.")
        order = self.reduction_order
        name = order.name if isinstance(order, enum.Enum) else order
        if name is not None and not (isinstance(name, str) and name == "unordered"):
            raise NotImplementedError(
                f"reduction_order={order!r} is not supported: the kernels, like XLA, choose the order of a "
                "sum. Pass None or 'unordered'."
            )


@dataclasses.dataclass(frozen=True)
class Factor:
    operand: Operand
    labels: Sequence[str | None]
    """None marks an axis of size 1 that is dropped."""

    @property
    def axes(self) -> Labels:
        return ("batch", *filter(None, self.labels))

    @property
    def block(self) -> tuple[int, ...] | None:
        if not isinstance(self.operand, Quantized):
            return None
        return (
            1,
            *(step for step, label in zip(self.operand.block_shape, self.labels, strict=True) if label),
        )

    def arrays(self, name: str, dtype: jnp.dtype | None, sums: jnp.dtype) -> dict[str, jax.Array]:
        """Its operands by name. They lack the batch axis, so the backward pass keeps the caller's arrays."""
        if isinstance(self.operand, Quantized):
            arrays = dict(zip(parts_of(name), _constant(*jax.tree.leaves(self.operand)), strict=False))
            for part, x in arrays.items():
                if x.dtype.itemsize > 4:
                    arrays[part] = x.astype(sums)
                elif part == f"{name}_scale":
                    arrays[part] = x.astype(jnp.float32)
        else:
            arrays = {name: self.operand if dtype is None else self.operand.astype(dtype)}
        dropped = [axis for axis, label in enumerate(self.labels) if label is None]
        return {name: lax.squeeze(x, dropped) for name, x in arrays.items()}


def as_operand(name: str, x: ArrayLike | Quantized) -> Operand:
    if isinstance(x, Quantized):
        if x.dtype.itemsize > 1:  # They are multiplied in the other operand's dtype, which must hold them.
            raise TypeError(
                f"{name} is Quantized with {x.dtype} values, but they must have 8 bits or fewer. Cast them "
                "to the dtype that they were quantized to, or pass its .dequantize()."
            )
        return jax.tree.map(jnp.asarray, x.checked(takes_zero_point=True))
    if not hasattr(x, "shape") and not hasattr(x, "__jax_array__") and not jnp.isscalar(x):
        raise TypeError(f"{name} must be an array or a Quantized, not {type(x).__name__}.")
    return jnp.asarray(x)


def check_gate(gate: Operand, up: Operand, activation: Any, gate_fn: Any) -> None:
    if _in_words(gate) != _in_words(up):
        raise ValueError(f"w_gate is {_in_words(gate)}, but w_up is {_in_words(up)}. They must be alike.")
    if gate_fn is not None and activation is not jax.nn.silu:
        raise ValueError("gate_fn is the whole gate, so it takes no activation. Apply that inside it.")
    if activation is None:
        raise TypeError("activation is None. For a bilinear gate, pass `lambda x: x`.")


def check_order_is_open(options: Options) -> None:
    """For an activation that is not elementwise."""
    if options.reproducible:
        raise ValueError(
            "reproducible=True needs an elementwise activation or gate_fn, since XLA orders any other's sums "
            "by the number of rows."
        )


def are_too_wide(constants: Sequence[jax.Array], sums: jnp.dtype) -> bool:
    """Whether an activation's scalars keep it out of the kernel, which takes nothing of 64 bits."""
    return any(x.dtype.itemsize > 4 >= sums.itemsize for x in constants)


def _in_words(operand: Operand) -> str:
    words = f"{operand.dtype}{list(operand.shape)}"
    if not isinstance(operand, Quantized):
        return words
    zeros = "" if operand.zero_point is None else f" with {operand.zero_point.dtype} zero points"
    return f"{words} in blocks of {operand.block_shape}{zeros}"


def result_type(reference: Callable[..., jax.Array], lhs: Operand, rhs: Operand, options: Options) -> Any:
    """The shape, dtype and sharding that JAX's own function gives. It also raises JAX's own errors."""
    plain = [x.dtype for x in (lhs, rhs) if not isinstance(x, Quantized)]
    stands_for = plain[0] if plain else jnp.dtype(jnp.bfloat16)
    if len(plain) == 1 and not (jnp.issubdtype(stands_for, jnp.floating) and stands_for.itemsize > 1):
        raise TypeError(
            f"Beside a Quantized operand, the other must be 16-bit or wider floats, not {stands_for}."
        )

    def product(*operands: Operand) -> jax.Array:
        arrays = [x.values.astype(stands_for) if isinstance(x, Quantized) else x for x in operands]
        dtype, sharding = options.preferred_element_type, options.out_sharding
        return reference(
            *arrays, precision=options.precision, preferred_element_type=dtype, out_sharding=sharding
        )

    return jax.make_jaxpr(product)(lhs, rhs).out_avals[0]


def evaluate(
    factors: Mapping[str, Factor],
    out_axes: Labels,
    result: Any,
    options: Options,
    *,
    bias: ArrayLike | None = None,
    activation: Callable[[jax.Array], jax.Array] | None = None,
    residual: ArrayLike | None = None,
    gate_fn: Callable[[jax.Array, jax.Array], jax.Array] | None = None,
    grouping: Arrays | None = None,
) -> jax.Array:
    """The product, with the type `result`. `grouping` holds a ragged one's operands, without a batch axis."""
    compute_dtype = _compute_dtype(options, factors, result.dtype)
    lhs, rhs = factors["lhs"].operand, factors["rhs"].operand
    dtype = _common_dtype(lhs, rhs, result.dtype) if compute_dtype is None else None
    plain = [x.operand.dtype for x in factors.values() if x.block is None and compute_dtype is None]
    sums = jnp.dtype(jnp.float64 if jnp.float64 in (*plain, result.dtype) else jnp.float32)
    inputs = {key: x for name, each in factors.items() for key, x in each.arrays(name, dtype, sums).items()}
    operands = {name: jax.ShapeDtypeStruct((1, *x.shape), x.dtype) for name, x in inputs.items()}
    addends = {
        name: _addend(name, x, result)
        for name, x in (("bias", bias), ("residual", residual))
        if x is not None
    }
    inputs |= addends if grouping is None else {name: x[None] for name, x in grouping.items()}
    # The factors may belong to no mesh yet, beside an addend that does.
    mesh = mesh_of([result, *map(jax.typeof, inputs.values())])
    result = result.update(sharding=result.sharding.update(mesh=mesh))
    problem = describe(factors, inputs | operands, out_axes, result.dtype, options)
    if isinstance(lhs, Quantized) and (asked := rounding.dequantized_dtype(problem)) is not None:
        # The other factor follows the dtype of a plain one.
        factors = {**factors, "lhs": Factor(_constant(lhs)[0].dequantize(asked), factors["lhs"].labels)}
        steps: dict[str, Any] = {"bias": bias, "activation": activation, "residual": residual}
        return evaluate(factors, out_axes, result, options, **steps, gate_fn=gate_fn, grouping=grouping)
    function, products = (activation, 1) if gate_fn is None else (gate_fn, 2)
    if function is None:
        return _run(problem, inputs, result, options)
    if not jnp.issubdtype(result.dtype, jnp.inexact):
        raise TypeError(
            f"An activation needs a floating result, not {result.dtype}. Set preferred_element_type."
        )
    varying = jax.typeof(vary_together(inputs)["lhs"]).manual_axis_type
    product = result.update(dtype=problem.accumulator_dtype, weak_type=False, manual_axis_type=varying)
    traced = trace_activation(function, product, products)
    if traced is None:
        check_order_is_open(options)
    if traced is None or are_too_wide(traced[1], product.dtype):
        return _run_then_activate(problem, inputs, function, products, result, options)
    fused, constants = traced
    inputs |= {
        name: x.reshape((1,) * len(problem.out_axes))
        for name, x in zip(fused.operands, constants, strict=True)
    }
    problem = dataclasses.replace(problem, activation=fused).with_operands(inputs | operands)
    return _run(problem, inputs, result, options)


def describe(
    factors: Mapping[str, Factor],
    operands: Mapping[str, Any],
    out_axes: Labels,
    out_dtype: jnp.dtype,
    options: Options,
) -> MatmulProblem:
    """The problem, with no activation yet. `operands` have the batch axis, and may be abstract."""
    compute_dtype = _compute_dtype(options, factors, out_dtype)
    precision = canonical_precision(options.precision)
    dtypes = [
        operands[name].dtype if compute_dtype is None or factors[name].block else compute_dtype
        for name in ("lhs", "rhs")
    ]
    if precision in FLOAT8_ALGORITHMS and not all(map(is_float8, dtypes)):
        raise ValueError(f"precision={precision} needs two FP8 operands, not {dtypes[0]} and {dtypes[1]}.")
    return MatmulProblem(
        operands=describe_operands(operands),
        lhs_axes=factors["lhs"].axes,
        rhs_axes=factors["rhs"].axes,
        out_axes=("batch", *out_axes),
        out_dtype=out_dtype,
        precision=None if precision in FLOAT8_ALGORITHMS else precision,
        fast_accumulation=precision in FAST_ACCUMULATION,
        compute_dtype=compute_dtype,
        reproducible=options.reproducible,
        ragged="m" if "group_sizes" in operands else None,
        lhs_block=factors["lhs"].block,
        rhs_block=factors["rhs"].block,
    )


def _run(problem: MatmulProblem, inputs: dict[str, jax.Array], result: Any, options: Options) -> jax.Array:
    batched = problem.with_batch_axis(inputs)
    run = functools.partial(launch, implementation=options.implementation, config=options.config)
    if options.is_plain_jax:
        outputs = _in_plain_jax(*rounding.for_kernel(problem, batched), result.sharding)
    elif options.forward_mode:
        outputs = multiply_unfused(problem, batched, run)
    else:
        aligned = {
            name: inputs[name] if x is batched[name] else x for name, x in align(problem, batched).items()
        }
        outputs = multiply(problem, run, reverse_only(aligned, "matmul"))
    out = lax.squeeze(outputs["out"], [0])
    return out if jax.typeof(out).sharding.spec == result.sharding.spec else jax.reshard(out, result.sharding)


def _in_plain_jax(problem: MatmulProblem, inputs: Arrays, sharding: jax.NamedSharding) -> Arrays:
    """Bypasses the kernels' primitive and `custom_vjp`, so that forward-mode derivatives work too."""
    placement = sharding.update(spec=jax.P(None, *sharding.spec.partitions))
    out_sharding = placement if sharding.mesh.explicit_axes else None
    products = keepable([xla.product(problem, inputs, x, out_sharding) for x in problem.rhs_names], "matmul")
    return epilogue.finish(problem, products, lambda x: to_meet(inputs[x], products[0]), in_kernel=False)


def _run_then_activate(
    problem: MatmulProblem,
    inputs: dict[str, jax.Array],
    activation: Callable[..., jax.Array],
    arguments: int,
    result: Any,
    options: Options,
) -> jax.Array:
    """Runs the products and then, in plain JAX, an activation that needs whole rows, such as a softmax."""
    wide = dataclasses.replace(problem, out_dtype=problem.accumulator_dtype)

    def product(rhs: str) -> jax.Array:
        own = operands_for(rhs, inputs, with_bias=True)
        return _run(wide.with_operands(wide.with_batch_axis(own)), own, result, options)

    value = epilogue.gate(activation, arguments, [product(name) for name in problem.rhs_names])
    if problem.has("residual"):
        value += to_meet(inputs["residual"][0], value).astype(wide.out_dtype)
    return value.astype(result.dtype)


def _compute_dtype(options: Options, factors: Mapping[str, Factor], result: jnp.dtype) -> jnp.dtype | None:
    dtype = checked_compute_dtype(options.compute_dtype, takes_float8=True)
    plain = [x.operand.dtype for x in factors.values() if x.block is None]
    for each in (*plain, result):
        if dtype is not None and not jnp.issubdtype(each, jnp.floating):
            raise TypeError(f"compute_dtype needs operands and a result of real floats, not {each}.")
    return dtype


def _common_dtype(lhs: Operand, rhs: Operand, result: jnp.dtype) -> jnp.dtype | None:
    """What both factors are cast to, or None if they stay as they are."""
    if isinstance(lhs, Quantized) or isinstance(rhs, Quantized) or lhs.dtype == rhs.dtype:
        return None
    if jnp.issubdtype(result, jnp.complexfloating):
        return result
    is_tiny = [is_float8(x.dtype) for x in (lhs, rhs)]
    if any(is_tiny):  # JAX promotes no 8-bit float, and tensor cores multiply two kinds of them as they are.
        return None if all(is_tiny) else jnp.result_type(float if result.itemsize > 2 else result)
    with jax.numpy_dtype_promotion("standard"):
        common = jnp.result_type(lhs, rhs)
        if common.itemsize > result.itemsize and not jnp.issubdtype(common, jnp.floating):
            return result  # `lax` gives int8 times uint8 a result of 8 bits, not 16.
        # Promotion may round an operand of more than a byte, as int32 to float16. `lax` rounds to the result.
        may_round = all(x.itemsize > 1 for x in (lhs.dtype, rhs.dtype, result))
        if may_round and jnp.issubdtype(result, jnp.floating):
            return jnp.promote_types(common, result)
        return common


def _addend(name: str, x: ArrayLike, result: Any) -> jax.Array:
    if isinstance(x, Quantized):
        raise TypeError(f"{name} cannot be Quantized. Pass its .dequantize() instead.")
    x = jnp.asarray(x)
    if not broadcasts(x.shape, result.shape):
        raise ValueError(
            f"{name} has shape {x.shape}, which does not broadcast to the result's {result.shape}."
        )
    for kind in (jnp.inexact, jnp.complexfloating):
        if jnp.issubdtype(x.dtype, kind) and not jnp.issubdtype(result.dtype, kind):
            raise TypeError(
                f"{name} is {x.dtype}, but the result is {result.dtype}. Set preferred_element_type."
            )
    return lax.expand_dims(x, range(1 + len(result.shape) - x.ndim))


@jax.custom_jvp
def _constant[T](*arrays: T) -> tuple[T, ...]:
    return arrays


@_constant.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> NoReturn:
    raise TypeError(
        "A Quantized operand is not differentiable. Freeze it with jax.lax.stop_gradient, or multiply by its "
        ".dequantize() to train its scales."
    )
