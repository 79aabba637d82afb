"""The attention kernels of "ampere", as the dispatcher and the tuner see them."""

import math
from collections.abc import Sequence

from pallas_kernels.backends.mosaic.ampere import AMPERE, mma
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_WARPS
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.kernel import Kernel, Priority
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention import cache, lookups
from pallas_kernels.ops.attention.ampere import configs, few_keys, quantized
from pallas_kernels.ops.attention.ampere.backward import BackwardConfig, backward
from pallas_kernels.ops.attention.ampere.forward import ForwardConfig, forward
from pallas_kernels.ops.attention.ampere.tangent import TangentConfig, tangent
from pallas_kernels.ops.attention.few_keys import FewKeysKernel
from pallas_kernels.ops.attention.problem import WIDEST_FUSED_HEAD, AttentionProblem
from pallas_kernels.ops.attention.tangent.problem import AttentionTangent

type Config = ForwardConfig | BackwardConfig | TangentConfig

_WIDEST_LATENT = 768
_MOST_INDEXED = 1 << 30
"""Indices are int32, with room for a tile that overhangs."""


class AmpereAttention(Kernel[AttentionProblem, Config]):
    name = "ampere/AmpereAttention"
    backend = AMPERE

    def priority(self, problem: AttentionProblem, chip: Chip) -> Priority | None:
        """cuDNN stands higher only for what it does well, and takes no float32."""
        return Priority.NATIVE if problem.dtype == "float32" else Priority.PORTABLE

    def refusal(self, problem: AttentionProblem, chip: Chip) -> str | None:
        if mma.Algorithm.of(problem.dtype, problem.precision, chip) is None:
            precision = f" at precision {problem.precision}" if problem.precision else ""
            return f"it has no product for {problem.dtype}{precision}"
        limit = _WIDEST_LATENT if cache.is_latent(problem) else WIDEST_FUSED_HEAD
        if (widest := max(problem.dim, problem.value_dim)) > limit:
            return f"it takes head dims up to {limit}, not {widest}"
        if (indexed := _largest_index(problem)) > _MOST_INDEXED:
            return f"it would have to number {indexed} rows, and takes at most {_MOST_INDEXED}"
        if reason := lookups.unsupported_reason(problem, gathers=True) or cache.other_dtype_reason(problem):
            return reason
        if not self.configs(problem, chip):
            room = f"{chip.scratch_bytes >> 10} KiB of shared memory and the registers"
            return f"no block of head dim {widest} fits in {room}"
        return None

    def configs(self, problem: AttentionProblem, chip: Chip) -> Sequence[Config]:
        problem = (cache.copied(problem) if quantized.unreadable_reason(problem) else problem).as_ranked()
        return (configs.backward_configs if problem.is_backward else configs.forward_configs)(problem, chip)

    def slow_path(self, problem: AttentionProblem) -> str | None:
        if not isinstance(problem, cache.CachedAttention):
            return None
        reason = quantized.unreadable_reason(problem) or quantized.unaligned_reason(problem)
        return reason and f"reads a copy of the whole cache, which is slow: {reason}"

    def run(self, problem: AttentionProblem, config: Config, chip: Chip, inputs: Arrays) -> Arrays:
        if quantized.unreadable_reason(problem):
            problem, inputs = cache.copied(problem), cache.copy(problem, inputs)
        if isinstance(config, BackwardConfig):
            return lookups.run_hoisted(
                lambda own, arrays: backward(own, config, chip, arrays), problem, inputs
            )
        problem, inputs = lookups.hoisted(problem, inputs, gathers=True)
        if isinstance(config, TangentConfig):
            return tangent(problem, config, chip, inputs)
        return forward(problem, config, chip, inputs)


class AmpereTangent(AmpereAttention):
    name = "ampere/AmpereTangent"

    def refusal(self, problem: AttentionProblem, chip: Chip) -> str | None:
        assert isinstance(problem, AttentionTangent)
        return problem.why_not_in_kernels or super().refusal(problem, chip)

    def configs(self, problem: AttentionProblem, chip: Chip) -> Sequence[Config]:
        return configs.tangent_configs(problem, chip)


class FewKeysBackward(FewKeysKernel):
    name = "ampere/FewKeysBackward"
    backend = AMPERE
    claim = Priority.PORTABLE
    variant = few_keys

    def priority(self, problem: AttentionProblem, chip: Chip) -> Priority | None:
        return None if _largest_index(problem) > _MOST_INDEXED else super().priority(problem, chip)


def _largest_index(problem: AttentionProblem) -> int:
    """A matrix is indexed by row, and the rest by element. Only small problems are split among blocks."""
    by_row = ("query", "key", "value", "out", "out_error", "d_out", *problem.linear_inputs)
    counts = [
        math.prod(x.shape[:-1]) if name in by_row or (name in ("bias", "mask") and x.shape[2] > 1) else x.size
        for name, x in problem.operands
    ]
    per_head = max(WARPGROUP_WARPS * problem.queries, problem.keys * problem.is_backward)
    return max(*counts, problem.batch * problem.heads * per_head)


KERNEL, TANGENT, FEW_KEYS = AmpereAttention(), AmpereTangent(), FewKeysBackward()
