"""The derivative of a product. The gradient of each factor is another product, with a config of its own."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from pallas_kernels.core.problem import Arrays, describe_operands
from pallas_kernels.core.quantized import Quantized
from pallas_kernels.dispatch import sharding
from pallas_kernels.dispatch.checkpoint import keepable
from pallas_kernels.dispatch.reverse_only import reverse_only
from pallas_kernels.ops.matmul import epilogue, rounding
from pallas_kernels.ops.matmul.contraction import BIAS_OF, GROUPING, ROWS_OF, gather, parts_of
from pallas_kernels.ops.matmul.problem import MatmulPass, MatmulProblem
from pallas_kernels.ops.matmul.rounding import Launch

type Sources = Mapping[str, tuple[jax.Array, jax.Array]]
"""For a saved "lhs" or the cotangent of "out": an array, and which of its rows that is."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Saved:
    arrays: dict[str, jax.Array]
    wanted: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    """The inputs that are being differentiated."""

    @classmethod
    def of(cls, primals: dict[str, CustomVJPPrimal]) -> Self:
        wanted = tuple(name for name, primal in primals.items() if primal.perturbed)
        return cls({name: primal.value for name, primal in primals.items()}, wanted)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def multiply(problem: MatmulProblem, launch: Launch, inputs: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """`problem.outputs`, differentiable in reverse mode to any order. An input may lack its batch axis."""
    return dict(launch(*rounding.for_kernel(problem, problem.with_batch_axis(inputs), launch)))


def _forward(
    problem: MatmulProblem, launch: Launch, primals: dict[str, CustomVJPPrimal]
) -> tuple[dict[str, jax.Array], Saved]:
    given = Saved.of(primals)
    outputs, saved = multiply_and_save(problem, launch, given.arrays)
    return outputs, Saved(saved, given.wanted)


def _backward(
    problem: MatmulProblem, launch: Launch, saved: Saved, cotangents: dict[str, Any]
) -> tuple[dict[str, jax.Array | None]]:
    given = {name: x for name, x in cotangents.items() if not isinstance(x, SymbolicZero)}
    return (dict.fromkeys(problem.inputs) | pull_back(problem, launch, saved.arrays, saved.wanted, given),)


multiply.defvjp(_forward, _backward, symbolic_zeros=True)


def multiply_and_save(
    problem: MatmulProblem, launch: Launch, inputs: dict[str, jax.Array]
) -> tuple[dict[str, jax.Array], dict[str, jax.Array]]:
    """The outputs, and what `pull_back` needs."""
    activation = problem.activation and problem.activation.in_training
    keeping = dataclasses.replace(problem, activation=activation, keeps_products=activation is not None)
    if problem.computes_in_float8:
        keeping, rounded, kept = rounding.for_both(keeping, inputs, launch)
    else:
        rounded, kept = inputs, rounding.for_gradients(problem, inputs)
    outputs = keepable(multiply(keeping, launch, reverse_only(dict(rounded), "matmul")), "matmul")
    saved = {name: x for name, x in {**kept, **outputs}.items() if name != "out"}
    return {name: outputs[name] for name in problem.outputs}, saved


def pull_back(
    problem: MatmulProblem,
    launch: Launch,
    saved: Arrays,
    wanted: Collection[str],
    cotangents: Arrays,
    sources: Sources | None = None,
) -> dict[str, jax.Array]:
    """The gradients of the `wanted` inputs. An output without a cotangent has one of zeros."""
    if problem.gathers:  # Only a second derivative comes here: `expert_mlp` sums its rows by itself.
        (factor,) = (name for name, rows in ROWS_OF.items() if rows in saved)
        rows, scatter = jax.vjp(lambda x: gather({**saved, factor: x})[factor], saved[factor])
        found = pull_back(problem.gathered, launch, gather(saved), wanted, cotangents)
        if factor in found:
            found[factor] = scatter(found[factor].astype(rows.dtype))[0].astype(found[factor].dtype)
        return found
    arrays, d_out = problem.with_batch_axis(saved), cotangents.get("out")
    d_out = jnp.zeros_like(arrays["product"], problem.out_dtype) if d_out is None else d_out
    d_products, gradients = _through_activation(problem, arrays, d_out)
    for i, name in enumerate(("product", "up_product")):
        if name in cotangents:
            d_products[i] += cotangents[name].astype(d_products[i].dtype)
    gradients["residual"] = d_out

    for name, d_product in zip(problem.rhs_names, d_products, strict=True):
        if (bias := BIAS_OF[name]) in wanted and problem.ragged:
            gradients[bias] = sum_by_group(problem, launch, arrays, d_product)
        elif bias in wanted:
            if problem.activation is not None:
                # Otherwise XLA writes it to memory in float32, for the sum that gives the bias's gradient.
                d_product = lax.optimization_barrier(d_product.astype(_summed_dtype(problem)))
            gradients[bias] = d_product
        d_product = d_product.astype(gradient_dtype(problem))
        targets = [target for target in ("lhs", name) if target in wanted]
        for target, copy in rounding.cotangent_copies(problem, d_product, arrays, targets, launch).items():
            other, so_far = name if target == "lhs" else "lhs", gradients.get(target)
            gradients[target] = _factor_gradient(
                problem, launch, target, other, arrays, copy, so_far, sources or {}
            )
    return {
        name: _like(gradients[name], arrays[name], problem.inputs[name].dtype).reshape(saved[name].shape)
        for name in wanted
    }


def activated(problem: MatmulProblem, saved: Arrays) -> jax.Array:
    """The activation's value, made again from the saved products."""
    products = [saved[x].astype(problem.accumulator_dtype) for x in ("product", "up_product") if x in saved]
    activation = problem.activation and problem.activation.in_training
    return _activate(dataclasses.replace(problem, activation=activation), products, saved)


def _activate(problem: MatmulProblem, products: list[jax.Array], constants: Arrays) -> jax.Array:
    activation = problem.activation and dataclasses.replace(problem.activation, avoids_tanh=True)
    problem = dataclasses.replace(problem, activation=activation)
    return epilogue.activate(problem, products, constants.__getitem__, in_kernel=False)


def sum_by_group(
    problem: MatmulProblem, launch: Launch, saved: Arrays, rows: jax.Array, weights: jax.Array | None = None
) -> jax.Array:
    """Each group's sum of its `rows` [batch, m, n], in float32 or wider, as one more product."""
    dtype = gradient_dtype(problem)
    if weights is None:
        weights = jnp.ones_like(rows, shape=(*rows.shape[:-1], 1))
    else:  # A second column costs nothing, and holds what rounding takes from the first.
        weights = jnp.concatenate(_split(weights.astype(problem.accumulator_dtype)), axis=-1)
    inputs = {"lhs": weights.astype(dtype), "rhs": rows.astype(dtype)}
    inputs |= {name: saved[name] for name in GROUPING if name in saved}
    sums = MatmulProblem(
        operands=describe_operands(inputs),
        pass_name=MatmulPass.RHS_GRADIENT,
        lhs_axes=(*problem.out_axes[:-1], "part"),
        rhs_axes=problem.out_axes,
        out_axes=("batch", "group", "part", problem.out_axes[-1]),
        out_dtype=problem.accumulator_dtype,
        precision=problem.precision,
        ragged=problem.ragged,
    )
    product = functools.partial(_product, launch)
    found = in_two_parts(sums, product, inputs, "rhs") if needs_two_parts(problem) else product(sums, inputs)
    return found.sum(2, keepdims=True)


def _through_activation(
    problem: MatmulProblem, saved: Arrays, d_out: jax.Array
) -> tuple[list[jax.Array], dict[str, jax.Array]]:
    """The cotangent of each product and of each constant. XLA fuses all this into one pass over memory."""
    activation, wide = problem.activation, problem.accumulator_dtype
    if activation is None:
        return [d_out], {}
    products = [saved[name].astype(wide) for name in ("product", "up_product") if name in saved]
    constants = {name: saved[name] for name in activation.operands}
    _, transposed = jax.vjp(functools.partial(_activate, problem), products, constants)
    return transposed(d_out.astype(wide))


def _summed_dtype(problem: MatmulProblem) -> jnp.dtype:
    """The dtype of the terms of the bias's gradient: the result's, as in plain JAX, but at least 16 bits."""
    return problem.out_dtype if problem.out_dtype.itemsize > 1 else problem.kept_dtype


def gradient_dtype(problem: MatmulProblem) -> jnp.dtype:
    """The dtype in which the backward pass multiplies."""
    if problem.compute_dtype is not None:  # FP8 copies are made from bfloat16.
        return jnp.dtype(jnp.bfloat16) if problem.computes_in_float8 else problem.compute_dtype
    # Rounding a float32 cotangent would show wherever its terms cancel, as those of a cross entropy do.
    may_narrow = problem.kept_dtype == jnp.bfloat16 and problem.precision_name == "BF16_BF16_F32"
    if {problem.dtype.name, problem.out_dtype.name} == {"float16", "bfloat16"} and not may_narrow:
        return jnp.dtype(jnp.float32)  # Neither holds the other.
    is_wider = problem.out_dtype.itemsize > problem.kept_dtype.itemsize
    return problem.out_dtype if is_wider and not may_narrow else problem.kept_dtype


def _factor_gradient(
    problem: MatmulProblem,
    launch: Launch,
    target: str,
    other: str,
    saved: Arrays,
    d_product: jax.Array | Quantized,
    addend: jax.Array | None,
    sources: Sources,
) -> jax.Array:
    """The product of `d_product` and the factor `other` that has the axes of the factor `target`."""
    own_side, other_side = gradient_sides(problem, target, other)
    blocks = {own_side: None, other_side: rounding.kept_block(problem, other)}
    if isinstance(d_product, Quantized):
        inputs = {own_side: d_product.values, f"{own_side}_scale": d_product.scale}
        blocks[own_side] = d_product.block_shape
    else:
        inputs = {own_side: d_product, other_side: saved[other].astype(d_product.dtype)}
    if blocks[other_side] is not None:
        parts = zip(parts_of(other_side), parts_of(other), strict=True)
        inputs |= {name: saved[source] for name, source in parts if source in saved}
    inputs |= {name: saved[name] for name in GROUPING if name in saved}
    if addend is not None:
        inputs["residual"] = addend
    gradient = gradient_problem(problem, target, other, inputs, blocks)
    product = functools.partial(_product, launch)
    if needs_two_parts(problem):
        wide = split_side(problem, own_side, other_side)
        both = in_two_parts(gradient, product, inputs | {other_side: saved[other]}, wide)
        return both if addend is None else both + addend
    for side, name in ((own_side, "out"), (other_side, other)):
        if name in sources and blocks[side] is None:
            source, rows = sources[name]
            inputs |= {side: source[None].astype(inputs[side].dtype), ROWS_OF[side]: rows[None]}
    return product(gradient.with_operands(inputs), inputs)


def gradient_sides(problem: MatmulProblem, target: str, other: str) -> tuple[str, str]:
    """The sides that the cotangent and the factor `other` take in the gradient of `target`."""
    # The result's last axis must come from the right-hand factor, or the result would need transposing.
    return ("lhs", "rhs") if problem.labels(target)[-1] in problem.labels(other) else ("rhs", "lhs")


def gradient_problem(
    problem: MatmulProblem, target: str, other: str, inputs: Any, blocks: Mapping[str, tuple[int, ...] | None]
) -> MatmulProblem:
    """`inputs` and `blocks` go by `gradient_sides`."""
    sides = gradient_sides(problem, target, other)
    axes = dict(zip(sides, (problem.out_axes, problem.labels(other)), strict=True))
    return MatmulProblem(
        operands=describe_operands(inputs),
        pass_name=MatmulPass.LHS_GRADIENT if target == "lhs" else MatmulPass.RHS_GRADIENT,
        lhs_axes=axes["lhs"],
        rhs_axes=axes["rhs"],
        out_axes=problem.labels(target),
        out_dtype=problem.inputs[target].dtype,
        precision=problem.precision,
        compute_dtype=None if problem.computes_in_float8 else problem.compute_dtype,
        ragged=problem.ragged,
        lhs_block=blocks.get("lhs"),
        rhs_block=blocks.get("rhs"),
    )


def _product(launch: Launch, problem: MatmulProblem, inputs: Arrays) -> jax.Array:
    return multiply(problem, launch, reverse_only(sharding.align(problem, inputs), "matmul"))["out"]


def needs_two_parts(problem: MatmulProblem) -> bool:
    """Whether a ragged product's gradients multiply bfloat16 by something that it does not hold."""
    splits_factor = problem.dtype == jnp.float16 and problem.out_dtype == jnp.bfloat16
    has_bfloat16 = problem.kept_dtype == jnp.bfloat16 or (splits_factor and not problem.is_quantized)
    is_widened = has_bfloat16 and gradient_dtype(problem) == jnp.float32
    return bool(problem.ragged) and is_widened and problem.precision is None and problem.compute_dtype is None


def split_side(problem: MatmulProblem, own_side: str, other_side: str) -> str:
    """The one of `gradient_sides` that is not bfloat16."""
    return own_side if problem.kept_dtype == jnp.bfloat16 else other_side


def _split(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """What bfloat16 holds of it, and the rest."""
    high = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
    return high, x - high


def in_two_parts(
    problem: MatmulProblem, product: Callable[[MatmulProblem, Arrays], jax.Array], inputs: Arrays, wide: str
) -> jax.Array:
    """Multiplies the factor `wide` as two of bfloat16, which keep more of it than TF32 would.

    The fast ragged kernels need 16 bits, and no expert has to be copied to float32.
    """
    narrow = {name: x for name, x in inputs.items() if name != "residual"}
    narrow |= {name: inputs[name].astype(jnp.bfloat16) for name in ("lhs", "rhs") if not problem.block(name)}
    problem = dataclasses.replace(problem, out_dtype=jnp.dtype(jnp.float32)).with_operands(narrow)
    parts = (x.astype(jnp.bfloat16) for x in _split(inputs[wide].astype(jnp.float32)))
    first, second = (product(problem, narrow | {wide: x}) for x in parts)
    return first + second


def _like(gradient: jax.Array, primal: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Sums over the axes along which `primal` was broadcast, and takes its sharding."""
    spread = [axis for axis, size in enumerate(primal.shape) if size != gradient.shape[axis]]
    if spread:
        is_narrow = gradient.dtype.itemsize < 4
        gradient = gradient.sum(spread, dtype=jnp.float32 if is_narrow else None, keepdims=True)
    if not jnp.issubdtype(dtype, jnp.complexfloating):
        gradient = gradient.real
    return sharding.like(gradient.astype(dtype), primal)
