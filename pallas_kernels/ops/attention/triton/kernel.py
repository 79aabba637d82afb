"""The Triton attention kernels, as the dispatcher and the tuner see them."""

from collections.abc import Sequence

import jax.numpy as jnp

from pallas_kernels.backends import TRITON, triton
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.kernel import Kernel, Priority
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention import cache, lookups
from pallas_kernels.ops.attention.problem import WIDEST_FUSED_HEAD, AttentionProblem
from pallas_kernels.ops.attention.triton import configs
from pallas_kernels.ops.attention.triton.backward import BackwardConfig, backward
from pallas_kernels.ops.attention.triton.forward import ForwardConfig, forward

type Config = ForwardConfig | BackwardConfig

_FEW_ROWS = 64


class TritonAttention(Kernel[AttentionProblem, Config]):
    name = "triton/TritonAttention"
    backend = TRITON

    def priority(self, problem: AttentionProblem, chip: Chip) -> Priority | None:
        if triton.is_superseded(chip):
            return Priority.ON_REQUEST if _is_bound_by_products(problem.as_ranked()) else Priority.FALLBACK
        return Priority.NATIVE if problem.dtype == jnp.float32 else Priority.PORTABLE

    def refusal(self, problem: AttentionProblem, chip: Chip) -> str | None:
        if reason := lookups.unsupported_reason(problem) or cache.other_dtype_reason(problem):
            return reason
        as_run = lookups.hoisted_problem(problem)
        if reason := triton.unsupported_reason(as_run, chip, problem.dtype, problem.precision or "default"):
            return reason
        if not self.configs(problem, chip):
            return (
                f"no block of head dim {problem.dim} fits in {chip.scratch_bytes >> 10} KiB of shared memory"
            )
        return triton.missing_lowering()

    def configs(self, problem: AttentionProblem, chip: Chip) -> Sequence[Config]:
        problem = problem.as_ranked()
        return (configs.backward_configs if problem.is_backward else configs.forward_configs)(problem, chip)

    def run(self, problem: AttentionProblem, config: Config, chip: Chip, inputs: Arrays) -> Arrays:
        problem, inputs = lookups.hoisted(problem, inputs)
        if isinstance(config, BackwardConfig):
            return backward(problem, config, chip, inputs)
        return forward(problem, config, chip, inputs)


KERNEL = TritonAttention()


def _is_bound_by_products(problem: AttentionProblem) -> bool:
    """Wide float32 heads leave room for only the smallest blocks, whose products XLA makes much faster."""
    is_wide = problem.dtype == jnp.float32 and max(problem.dim, problem.value_dim) > WIDEST_FUSED_HEAD
    return is_wide and problem.queries * problem.group > _FEW_ROWS
