"""`compute_dtype`: a product's factors as its kernel gets them, and as its backward pass keeps them.

In FP8, scales must be constant over each 128 terms of a sum, and the three products of training sum over
different axes. So a weight has square blocks, and any other factor has a copy for each of its two products.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.core.precision import sum_dtype
from pallas_kernels.core.problem import Arrays
from pallas_kernels.core.quantized import Quantized
from pallas_kernels.ops.matmul.contraction import ADDENDS, FACTORS, Labels, Role
from pallas_kernels.ops.matmul.float8.cast import Copy, cast
from pallas_kernels.ops.matmul.float8.problem import BLOCK
from pallas_kernels.ops.matmul.problem import MatmulProblem

type Launch = Callable[[Any, Arrays], Arrays]
"""The dispatcher's `launch`, with the user's `implementation` and `config`, which apply to every pass."""

type _Cut = tuple[Role, ...]
"""The roles of a factor's axes that are cut into blocks. A product sums over the last."""

_FORWARD: dict[str, _Cut] = {"lhs": ("k",), "rhs": ("n", "k")}
_KEPT: dict[str, _Cut] = {"lhs": ("m",), "rhs": ("k", "n")}
_OF_COTANGENT: dict[str, _Cut] = {"lhs": ("n",), "rhs": ("m",)}
"""By the factor whose gradient is taken."""
_MET_BY_BFLOAT16 = ("default", "high", "BF16_BF16_BF16", "BF16_BF16_F32")


def dequantized_dtype(problem: MatmulProblem) -> jnp.dtype | None:
    """What the options ask two quantized factors to be multiplied in, unless that is the usual bfloat16."""
    if problem.lhs_block is None or problem.rhs_block is None or problem.scales_after_sum:
        return None
    if problem.compute_dtype is not None:
        return problem.compute_dtype if problem.compute_dtype in (jnp.float16, jnp.float32) else None
    return None if problem.precision_name in _MET_BY_BFLOAT16 else sum_dtype(problem.out_dtype)


def for_kernel(
    problem: MatmulProblem, inputs: Arrays, launch: Launch | None = None
) -> tuple[MatmulProblem, Arrays]:
    """The same product of rounded factors, with no `compute_dtype`."""
    sums = problem.accumulator_dtype
    # The epilogue would round them too, but a 64-bit operand has the kernel traced with 64-bit indices.
    if wide := [x for x in filter(problem.has, ADDENDS) if inputs[x].dtype.itemsize > 4 >= sums.itemsize]:
        inputs = {**inputs, **{name: inputs[name].astype(sums) for name in wide}}
        problem = problem.with_operands(inputs)
    if problem.compute_dtype is None:
        return problem, inputs
    (rounded,) = _rounded(problem, inputs, launch, _FORWARD)
    return _without_compute_dtype(problem, rounded), rounded


def for_gradients(problem: MatmulProblem, inputs: Arrays, launch: Launch | None = None) -> Arrays:
    """The inputs, with each factor as the other's gradient multiplies by it. Some may be absent."""
    return inputs if problem.compute_dtype is None else _rounded(problem, inputs, launch, _KEPT)[0]


def for_both(problem: MatmulProblem, inputs: Arrays, launch: Launch) -> tuple[MatmulProblem, Arrays, Arrays]:
    """`for_kernel` and `for_gradients`, in one pass over each factor."""
    rounded, kept = _rounded(problem, inputs, launch, _FORWARD, _KEPT)
    return _without_compute_dtype(problem, rounded), rounded, kept


def kept_block(problem: MatmulProblem, factor: str) -> tuple[int, ...] | None:
    """The blocks of a factor of `for_gradients`."""
    return _factor_block(problem, factor, _KEPT)


def cotangent_copies(
    problem: MatmulProblem, d_product: jax.Array, saved: Arrays, targets: Sequence[str], launch: Launch
) -> dict[str, jax.Array | Quantized]:
    """For the gradient of each factor in `targets`."""
    if not (problem.computes_in_float8 and targets):
        return dict.fromkeys(targets, d_product)
    cuts = [_OF_COTANGENT[_side(name)] for name in targets]
    return dict(
        zip(targets, _in_float8(problem, d_product, problem.out_axes, saved, cuts, launch), strict=True)
    )


def _side(factor: str) -> str:
    return "lhs" if factor == "lhs" else "rhs"


def _block(problem: MatmulProblem, labels: Labels, cut: _Cut) -> tuple[int, ...]:
    blocked = [label for role in cut for label in problem.in_role(role)[-1:]]
    return tuple(BLOCK if label in blocked else 1 for label in labels)


def _factor_block(problem: MatmulProblem, factor: str, cuts: dict[str, _Cut]) -> tuple[int, ...] | None:
    if problem.block(factor) is not None or not problem.computes_in_float8:
        return problem.block(factor)
    return _block(problem, problem.labels(factor), cuts[_side(factor)])


def _without_compute_dtype(problem: MatmulProblem, rounded: Arrays) -> MatmulProblem:
    blocks: dict[str, Any] = {f"{name}_block": _factor_block(problem, name, _FORWARD) for name in _FORWARD}
    specs = {
        name: jax.ShapeDtypeStruct((1, *x.shape)[-len(problem.labels(name)) :], x.dtype)
        for name, x in rounded.items()
    }
    return dataclasses.replace(problem, compute_dtype=None, **blocks).with_operands(specs)


def _rounded(
    problem: MatmulProblem, inputs: Arrays, launch: Launch | None, *uses: dict[str, _Cut]
) -> list[Arrays]:
    """The inputs for each use. One may lack its batch axis. Factors that are quantized already stay so."""
    results = [dict(inputs) for _ in uses]
    for name in (name for name in FACTORS if name in inputs and problem.block(name) is None):
        if problem.computes_in_float8:
            cuts = [use[_side(name)] for use in uses]
            copies = _in_float8(problem, inputs[name], problem.labels(name), inputs, cuts, launch)
            parts = [{name: x.values, f"{name}_scale": x.scale} for x in copies]
        else:
            parts = [{name: inputs[name].astype(problem.compute_dtype)}] * len(uses)
        for result, part in zip(results, parts, strict=True):
            result |= part
    return [*results]


def _in_float8(
    problem: MatmulProblem,
    x: jax.Array,
    labels: Labels,
    groups: Arrays,
    cuts: list[_Cut],
    launch: Launch | None,
) -> list[Quantized]:
    labels, copies = labels[len(labels) - x.ndim :], []
    for cut in cuts:
        summed = problem.in_role(cut[-1])
        minor = tuple(i for i, label in enumerate(labels) if label in summed)
        copies.append(Copy(_block(problem, labels, cut), minor))
    if any(problem.ragged in problem.in_role(cut[-1]) for cut in cuts):
        # Rows outside the groups may hold anything, and must not set a scale.
        shape = [size if label == problem.ragged else 1 for label, size in zip(labels, x.shape, strict=True)]
        rows = lax.broadcasted_iota(jnp.int32, shape, labels.index(str(problem.ragged)))
        rows -= groups["group_start"].sum() if "group_start" in groups else 0
        x = jnp.where((rows >= 0) & (rows < groups["group_sizes"].sum()), x, 0)
    return cast(x, copies, launch)
