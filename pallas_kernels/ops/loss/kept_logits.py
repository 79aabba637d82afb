"""The backward pass of a single chunk, from the gradient of its logits.

The products then meet the true cotangent, and write their results once and in their own dtypes. Gradients
made in the forward pass wait in float32, and take another pass to scale and round.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.core.mesh import mesh_of
from pallas_kernels.core.problem import Arrays, bytes_of, describe_operands
from pallas_kernels.dispatch import sharding
from pallas_kernels.ops.loss.problem import LossProblem, split_tokens
from pallas_kernels.ops.loss.products import weight_labels
from pallas_kernels.ops.matmul.gradients import pull_back
from pallas_kernels.ops.matmul.problem import MatmulProblem
from pallas_kernels.ops.matmul.rounding import Launch

_FACTORS = {"x": "lhs", "w": "rhs"}
_LARGE_X_BYTES = 2**26
"""A pass over so many takes longer than a branch, which may wait for the host."""


def suits(problem: LossProblem, inputs: Arrays, wanted: Mapping[str, Any]) -> bool:
    """Whether the logits take at most twice the room of what they replace, which a loop keeps for each step.

    That is the `wanted` gradients of a weighted sum, and otherwise only x. float16 would need scaling.
    """
    x, vocabulary = problem.inputs["x"], problem.vocabulary
    if problem.is_symbolic or not problem.tokens or x.dtype == jnp.float16:
        return False
    mesh = mesh_of([jax.typeof(each) for each in inputs.values()])
    if any(mesh.shape[axis] > 1 for axis in mesh.auto_axes):  # XLA might move the logits to suit a product.
        return False
    replaced = [name for name in _FACTORS if name in wanted] if "weights" in inputs else ["x"]
    is_small = problem.tokens * vocabulary <= 2 * sum(problem.inputs[name].size for name in replaced)
    return is_small and split_tokens(problem, on_cpu=False)[0] == 1


def gradients(
    problem: LossProblem,
    launch: Launch,
    operands: Arrays,
    wanted: Mapping[str, Any],
    d_logits: jax.Array,
    d_losses: jax.Array,
) -> dict[str, jax.Array]:
    """`d_logits` is under a cotangent of one for each token. `wanted` has the dtype of each gradient."""
    x, labels = operands["x"], operands["labels"]
    is_invalid = (labels >= problem.vocabulary) & (not problem.objective.takes_any_label)
    is_active = ((labels >= 0) & (d_losses != 0) | is_invalid)[..., None]
    d_logits = jnp.where(is_active, d_logits * d_losses[..., None], 0)
    rounded = lax.optimization_barrier(d_logits.astype(x.dtype))  # Or each product may compute it.

    def of_factor(name: str, x: jax.Array) -> jax.Array:
        factors, side = {"lhs": x, "rhs": operands["w"]}, _FACTORS[name]
        return pull_back(_product(problem, wanted), launch, factors, [side], {"out": rounded[None]})[side]

    found = {"d_x": of_factor("x", x)} if "x" in wanted else {}
    if "bias" in wanted:
        found["d_bias"] = sharding.like(d_logits.sum(range(labels.ndim)), operands["bias"])
    if "w" in wanted:

        def masked() -> jax.Array:
            return of_factor("w", jnp.where(is_active, x, 0))

        if bytes_of(x) < _LARGE_X_BYTES or 4 * problem.vocabulary > problem.tokens:
            return found | {"d_w": masked()}
        # The other rows meet zeros, so they matter only if they are not finite. The result shows that.
        unmasked = of_factor("w", x)
        found["d_w"] = lax.cond(jnp.isfinite(unmasked).all(), lambda: unmasked, masked)
    return found


def _product(problem: LossProblem, wanted: Mapping[str, Any]) -> MatmulProblem:
    """That of the logits, with each factor in the dtype of its gradient."""
    dtype, rows = problem.inputs["x"].dtype, ("batch", *map(str, problem.axes("labels")))
    factors = {
        side: jax.ShapeDtypeStruct((1, *problem.inputs[name].shape), wanted.get(name, dtype))
        for name, side in _FACTORS.items()
    }
    return MatmulProblem(
        operands=describe_operands(factors),
        lhs_axes=(*rows, "width"),
        rhs_axes=("batch", *weight_labels(problem.vocabulary_axis)),
        out_axes=(*rows, "vocabulary"),
        out_dtype=dtype,
        compute_dtype=dtype,
        precision=problem.precision,
    )
