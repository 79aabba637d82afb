"""Products that JAX differentiates itself, in any mode: bare ones on the kernels, and the epilogue in XLA."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from pallas_kernels.core.problem import Arrays
from pallas_kernels.dispatch import sharding
from pallas_kernels.dispatch.checkpoint import keepable
from pallas_kernels.ops.matmul import epilogue
from pallas_kernels.ops.matmul.contraction import GROUPING, operands_for, parts_of
from pallas_kernels.ops.matmul.gradients import gradient_dtype, gradient_problem, gradient_sides
from pallas_kernels.ops.matmul.problem import MatmulProblem
from pallas_kernels.ops.matmul.rounding import Launch


@dataclasses.dataclass(frozen=True, kw_only=True)
class BareProduct(MatmulProblem):
    @property
    def linear_factors(self) -> tuple[str, ...]:
        return tuple(name for name in ("lhs", "rhs") if self.block(name) is None)

    def transposed_by(self, factor: str) -> tuple[MatmulProblem, Mapping[str, str]]:
        other = "rhs" if factor == "lhs" else "lhs"
        own_side, other_side = gradient_sides(self, factor, other)
        sources = {own_side: "out", **{name: name for name in GROUPING}}
        sources |= dict(zip(parts_of(other_side), parts_of(other), strict=True))
        known = {**self.inputs, **self.outputs}
        specs = {name: known[source] for name, source in sources.items() if source in known}
        for side in (own_side,) if self.block(other) else (own_side, other_side):
            specs[side] = specs[side].update(dtype=gradient_dtype(self))
        return gradient_problem(self, factor, other, specs, {other_side: self.block(other)}), sources


def multiply_unfused(problem: MatmulProblem, inputs: Arrays, launch: Launch) -> Arrays:
    """As in plain JAX, the epilogue gets a rounded product, unless that could overflow ahead of it."""
    is_narrow = problem.out_dtype.itemsize == 1 or problem.out_dtype == jnp.float16
    dtype = problem.accumulator_dtype if is_narrow and problem.has_epilogue else problem.out_dtype
    plain = dataclasses.replace(problem, activation=None, out_dtype=dtype).as_type(BareProduct)

    def product(rhs: str) -> jax.Array:
        own = operands_for(rhs, inputs)
        bare = plain.with_operands(own)
        out = keepable(launch(bare, sharding.align(bare, own)), "matmul")["out"]
        return out.astype(problem.accumulator_dtype) if problem.has_epilogue else out

    products = list(map(product, problem.rhs_names))
    return epilogue.finish(
        problem, products, lambda x: sharding.to_meet(inputs[x], products[0]), in_kernel=False
    )
