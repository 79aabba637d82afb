"""The tangent in plain JAX, by any input."""

import dataclasses

import jax.numpy as jnp

from pallas_kernels.core.chip import Chip
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.attention.tangent.problem import AttentionTangent
from pallas_kernels.ops.attention.xla.derivative import push_forward
from pallas_kernels.ops.attention.xla.forward import forward
from pallas_kernels.ops.attention.xla.kernel import XlaAttention
from pallas_kernels.ops.attention.xla.tiling import Config


class XlaTangent(XlaAttention):
    name = "xla/XlaTangent"

    def run(self, problem: AttentionProblem, config: Config, chip: Chip, inputs: Arrays) -> Arrays:
        assert isinstance(problem, AttentionTangent)
        primals, tangents = {name: inputs[name] for name in problem.primal().inputs}, {}
        for name in problem.moving:  # `vmap` may have widened only one of the two.
            primals[name], tangents[name] = jnp.broadcast_arrays(inputs[name], inputs[f"d_{name}"])
        primal = problem.primal().with_operands(primals)
        # The statistics at hand may come from a kernel that rounds its scores otherwise.
        known = forward(dataclasses.replace(primal, for_gradients=True), config, primals)
        found = push_forward(primal, config, {**primals, **known}, tangents)
        return {name: found[name.removeprefix("d_")] for name in problem.outputs}


KERNEL = XlaTangent()
