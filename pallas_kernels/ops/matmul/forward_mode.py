"""Products that JAX differentiates itself, in any mode: bare ones on the kernels, and the epilogue in XLA."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.core.composite import Composite, Device
from pallas_kernels.core.problem import Arrays
from pallas_kernels.dispatch import sharding
from pallas_kernels.dispatch.checkpoint import keepable
from pallas_kernels.ops.matmul import epilogue, gradients, rounding
from pallas_kernels.ops.matmul.contraction import GROUPING, operands_for, parts_of
from pallas_kernels.ops.matmul.problem import MatmulProblem


@dataclasses.dataclass(frozen=True, kw_only=True)
class BareProduct(MatmulProblem, Composite):
    """It rounds its factors itself. After a cast ahead of it, JAX would round their gradients too."""

    joint_label: ClassVar[str] = ""

    gradient_dtype: jnp.dtype | None = None
    """The `compute_dtype` of its gradients, where that is not its own."""
    splits_gradients: bool = False
    split_factor: str | None = None
    """The one that is multiplied as `gradients.in_two_parts` does."""

    @property
    def linear_factors(self) -> tuple[str, ...]:
        return tuple(name for name in ("lhs", "rhs") if self.block(name) is None)

    def transposed_by(self, factor: str) -> tuple[Self, Mapping[str, str]]:
        other = "rhs" if factor == "lhs" else "lhs"
        own_side, other_side = gradients.gradient_sides(self, factor, other)
        sources = {own_side: "out", **{name: name for name in GROUPING}}
        sources |= dict(zip(parts_of(other_side), parts_of(other), strict=True))
        known = {**self.inputs, **self.outputs}
        specs = {name: known[source] for name, source in sources.items() if source in known}
        gradient = gradients.gradient_problem(self, factor, other, specs, {other_side: self.block(other)})
        return dataclasses.replace(
            gradient.as_type(type(self)),
            compute_dtype=self.compute_dtype if self.gradient_dtype is None else self.gradient_dtype,
            split_factor=gradients.split_side(self, own_side, other_side) if self.splits_gradients else None,
        ), sources

    def compose(self, inputs: Arrays, device: Device) -> Arrays:
        def product(problem: MatmulProblem, inputs: Arrays) -> jax.Array:
            if not device.joint_axes:
                return device.run(problem, inputs)["out"]
            return problem.around_sum(inputs, device.run, lambda x: lax.psum(x, device.joint_axes))["out"]

        problem = self.as_type(MatmulProblem)
        if self.split_factor is None:
            return {"out": product(*rounding.for_kernel(problem, inputs))}
        both = gradients.in_two_parts(
            dataclasses.replace(problem, compute_dtype=None), product, inputs, self.split_factor
        )
        return {"out": both.astype(self.out_dtype)}


def multiply_unfused(problem: MatmulProblem, inputs: Arrays, launch: rounding.Launch) -> Arrays:
    plain = dataclasses.replace(
        problem.as_type(BareProduct),
        activation=None,
        out_dtype=problem.unfused_dtype,
        gradient_dtype=gradients.gradient_dtype(problem),
        splits_gradients=gradients.needs_two_parts(problem),
    )

    def product(rhs: str) -> jax.Array:
        own = operands_for(rhs, inputs)
        bare = plain.with_operands(own)
        out = keepable(launch(bare, sharding.align(bare, own)), "matmul")["out"]
        return out.astype(problem.accumulator_dtype) if problem.has_epilogue else out

    products = list(map(product, problem.rhs_names))
    return epilogue.finish(
        problem, products, lambda x: sharding.to_meet(inputs[x], products[0]), in_kernel=False
    )
