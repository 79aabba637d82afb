"""The Hopper attention kernels, as the dispatcher and the tuner see them."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax.numpy as jnp

from pallas_kernels.backends.mosaic.hopper import HOPPER, widening
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.kernel import Kernel, Priority
from pallas_kernels.core.knobs import count_in
from pallas_kernels.core.problem import Arrays, Pass, PassName
from pallas_kernels.ops.attention import cache, lookups
from pallas_kernels.ops.attention.ampere import kernel as ampere
from pallas_kernels.ops.attention.ampere.few_keys import is_wide
from pallas_kernels.ops.attention.few_keys import FewKeysKernel
from pallas_kernels.ops.attention.groups import in_groups, select
from pallas_kernels.ops.attention.hopper import configs, wide_forward
from pallas_kernels.ops.attention.hopper.backward.kernels import BackwardConfig, backward
from pallas_kernels.ops.attention.hopper.decode import configs as decode_configs
from pallas_kernels.ops.attention.hopper.decode.kernels import decode
from pallas_kernels.ops.attention.hopper.decode.mainloop import DecodeConfig
from pallas_kernels.ops.attention.hopper.few_keys import by_keys, by_queries
from pallas_kernels.ops.attention.hopper.forward import ForwardConfig, forward
from pallas_kernels.ops.attention.hopper.pages import SWIZZLE_ROWS
from pallas_kernels.ops.attention.hopper.tangent import tangent
from pallas_kernels.ops.attention.hopper.wide_forward import WideForwardConfig
from pallas_kernels.ops.attention.problem import (
    FEW_QUERIES,
    WIDEST_FUSED_HEAD,
    AttentionPass,
    AttentionProblem,
)
from pallas_kernels.ops.attention.tangent.problem import AttentionTangent

_WIDEST_LATENT = 768
MOST_INDEXED = 1 << 30  # elements that the decode kernel addresses one by one, in int32


class _HopperKernel[C](Kernel[AttentionProblem, C]):
    backend = HOPPER
    pass_name: ClassVar[PassName]
    widest_head: ClassVar[int] = WIDEST_FUSED_HEAD

    def priority(self, problem: AttentionProblem, chip: Chip) -> Priority | None:
        if problem.pass_name is not self.pass_name:
            return None
        # Only many queries repay a copy of the cache, which "ampere" would read in place.
        copies = problem.queries <= decode_configs.MOST_QUERIES and why_unreadable(problem, widening.FORMATS)
        return Priority.FALLBACK if copies else Priority.NATIVE

    def refusal(self, problem: AttentionProblem, chip: Chip) -> str | None:
        if problem.dtype not in (jnp.bfloat16, jnp.float16):
            return f"it takes bfloat16 and float16, not {problem.dtype}"
        limit = _WIDEST_LATENT if cache.is_latent(problem) else self.widest_head
        if (widest := max(problem.dim, problem.value_dim)) > limit:
            return f"it takes head dims up to {limit}, not {widest}"
        if reason := lookups.unsupported_reason(problem, gathers=True) or cache.other_dtype_reason(problem):
            return reason
        return None if self.configs(problem, chip) else "no block shape fits in shared memory"

    def other_configs(self, problem: AttentionProblem, chip: Chip, knobs: Mapping[str, Any]) -> list[C]:
        """Any `heads_at_once` is legal: the scheduler rounds it to a divisor of the heads."""
        listed: Sequence[Any] = self.configs(problem, chip)
        heads = count_in(knobs, "heads_at_once")
        return [dataclasses.replace(config, heads_at_once=heads) for config in listed] if heads else []


class Forward(_HopperKernel[ForwardConfig]):
    name = "hopper/Forward"
    pass_name = Pass.FORWARD

    def priority(self, problem: AttentionProblem, chip: Chip) -> Priority | None:
        return None if cache.is_latent(problem) else super().priority(problem, chip)

    def configs(self, problem: AttentionProblem, chip: Chip) -> Sequence[ForwardConfig]:
        problem = _as_read(problem, formats=())
        ranked = configs.forward_configs(problem, chip)
        if not problem.has_fixed_bits:
            return ranked
        # Only the blocks decide the bits, so the other knobs can still suit the real sizes.
        usual = [config.blocking for config in configs.forward_configs(problem.as_ranked(), chip)]
        return sorted((x for x in ranked if x.blocking in usual), key=lambda x: usual.index(x.blocking))

    def run(self, problem: AttentionProblem, config: ForwardConfig, chip: Chip, inputs: Arrays) -> Arrays:
        problem, inputs = lookups.hoisted(*_unpacked_if_needed(problem, inputs, formats=()), gathers=True)
        return forward(problem, config, chip, inputs)


class WideForward(_HopperKernel[WideForwardConfig]):
    name = "hopper/WideForward"
    pass_name = Pass.FORWARD
    widest_head = wide_forward.WIDEST_HEAD

    def priority(self, problem: AttentionProblem, chip: Chip) -> Priority | None:
        return super().priority(problem, chip) if wide_forward.applies(problem) else None

    def configs(self, problem: AttentionProblem, chip: Chip) -> Sequence[WideForwardConfig]:
        return configs.wide_forward_configs(problem, chip)

    def run(self, problem: AttentionProblem, config: WideForwardConfig, chip: Chip, inputs: Arrays) -> Arrays:
        problem, inputs = lookups.hoisted(problem, inputs, gathers=True)
        return wide_forward.run(problem, config, chip, inputs)


class Decode(_HopperKernel[DecodeConfig]):
    name = "hopper/Decode"
    pass_name = Pass.FORWARD
    # The splits that fill the chip for one batch leave it half empty for another.
    nearby_ranks = 4

    def priority(self, problem: AttentionProblem, chip: Chip) -> Priority | None:
        if (usual := super().priority(problem, chip)) is not Priority.NATIVE:
            return usual
        if problem.queries <= FEW_QUERIES or cache.is_latent(problem):
            return Priority.SPECIALIST
        return Priority.PORTABLE if problem.queries <= decode_configs.MOST_QUERIES else None

    def refusal(self, problem: AttentionProblem, chip: Chip) -> str | None:
        auxiliaries = lookups.hoisted_problem(problem, gathers=True).auxiliary_operands
        indexed = [problem.inputs["query"], problem.outputs["out"], *auxiliaries.values()]
        if max(spec.size for spec in indexed) > MOST_INDEXED:
            return f"it decodes with queries, biases and masks of at most {MOST_INDEXED} elements"
        return super().refusal(problem, chip)

    def configs(self, problem: AttentionProblem, chip: Chip) -> Sequence[DecodeConfig]:
        return decode_configs.ranked(_as_read(problem, widening.FORMATS).as_ranked(), chip)

    def other_configs(
        self, problem: AttentionProblem, chip: Chip, knobs: Mapping[str, Any]
    ) -> list[DecodeConfig]:
        splits = count_in(knobs, "splits")
        if not splits or splits * problem.queries * problem.heads * problem.value_dim > MOST_INDEXED:
            return []
        return decode_configs.with_splits(problem, self.configs(problem, chip), splits)

    def slow_path(self, problem: AttentionProblem) -> str | None:
        reason = why_unreadable(problem, widening.FORMATS)
        return reason and f"decodes from a copy of the whole cache, which is slow: {reason}"

    def run(self, problem: AttentionProblem, config: DecodeConfig, chip: Chip, inputs: Arrays) -> Arrays:
        problem, inputs = lookups.hoisted(
            *_unpacked_if_needed(problem, inputs, widening.FORMATS), gathers=True
        )
        # With fixed bits each sequence has its own splits, whose partial results can outgrow int32.
        partial_size = config.splits * problem.outputs["out"].size if problem.has_fixed_bits else 0
        if partial_size <= MOST_INDEXED:
            return decode(problem, config, chip, inputs)
        size = max(problem.batch // math.ceil(partial_size / MOST_INDEXED), 1)
        if not problem.has("query_rows"):
            return in_groups(lambda part, own: decode(part, config, chip, own), problem, inputs, size)
        for first in range(0, problem.batch, size):
            part, own = select(problem, inputs, jnp.arange(first, min(first + size, problem.batch)))
            inputs = {**inputs, **decode(part, config, chip, own)}
        return {name: inputs[name] for name in problem.outputs}


class Backward(_HopperKernel[BackwardConfig]):
    name = "hopper/Backward"
    pass_name = Pass.BACKWARD

    def refusal(self, problem: AttentionProblem, chip: Chip) -> str | None:
        if problem.scale is None and problem.dtype == jnp.float16:  # They are stored before they are scaled.
            return "its float16 gradients could overflow with a traced scale; pass scale as a Python number"
        return super().refusal(problem, chip)

    def configs(self, problem: AttentionProblem, chip: Chip) -> Sequence[BackwardConfig]:
        return configs.backward_configs(problem, chip)

    def run(self, problem: AttentionProblem, config: BackwardConfig, chip: Chip, inputs: Arrays) -> Arrays:
        return lookups.run_hoisted(lambda own, arrays: backward(own, config, chip, arrays), problem, inputs)


class Tangent(_HopperKernel[ForwardConfig]):
    name = "hopper/Tangent"
    pass_name = AttentionPass.TANGENT
    widest_head = 128

    def refusal(self, problem: AttentionProblem, chip: Chip) -> str | None:
        assert isinstance(problem, AttentionTangent)
        return problem.why_not_in_kernels or super().refusal(problem, chip)

    def configs(self, problem: AttentionProblem, chip: Chip) -> Sequence[ForwardConfig]:
        return configs.tangent_configs(problem, chip)

    def run(self, problem: AttentionProblem, config: ForwardConfig, chip: Chip, inputs: Arrays) -> Arrays:
        problem, inputs = lookups.hoisted(problem, inputs, gathers=True)
        return tangent(problem, config, chip, inputs)


class FewKeysBackward(FewKeysKernel):
    name = "hopper/FewKeysBackward"
    backend = HOPPER
    claim = Priority.SPECIALIST
    variant = by_queries


class AllKeysBackward(FewKeysKernel):
    name = "hopper/AllKeysBackward"
    backend = HOPPER
    claim = Priority.SPECIALIST
    variant = by_keys

    def priority(self, problem: AttentionProblem, chip: Chip) -> Priority | None:
        return None if FEW_KEYS.priority(problem, chip) is not None else super().priority(problem, chip)


class WideFewKeysBackward(ampere.FewKeysBackward):
    """Where `Backward` makes several sweeps, the one kernel of "ampere" is faster, even without wgmma."""

    name = "hopper/WideFewKeysBackward"
    backend = HOPPER
    claim = Priority.SPECIALIST

    def priority(self, problem: AttentionProblem, chip: Chip) -> Priority | None:
        return super().priority(problem, chip) if is_wide(problem) else None


def why_unreadable(problem: AttentionProblem, formats: tuple[jnp.dtype, ...]) -> str | None:
    """Why a kernel that widens these quantized `formats` cannot read a cache where it lies."""
    if (size := cache.page_size(problem)) % SWIZZLE_ROWS:
        return f"the page size {size} is not a multiple of {SWIZZLE_ROWS}"
    for name in cache.CACHED:
        if problem.has(f"{name}_scale") and problem.inputs[name].dtype not in formats:
            return f"the {name}s are quantized to {problem.inputs[name].dtype}, not to FP8 or int8"
        if problem.has(f"{name}_scale") and problem.inputs[f"{name}_scale"].shape[-1] > 1:
            return f"the {name}s' scale varies along the head dim"
    return None


def _as_read(problem: AttentionProblem, formats: tuple[jnp.dtype, ...]) -> AttentionProblem:
    return cache.copied(problem) if why_unreadable(problem, formats) else problem


def _unpacked_if_needed(
    problem: AttentionProblem, inputs: Arrays, formats: tuple[jnp.dtype, ...]
) -> tuple[AttentionProblem, Arrays]:
    readable = _as_read(problem, formats)
    return readable, inputs if readable is problem else cache.copy(problem, inputs)


FORWARD, WIDE_FORWARD, DECODE, TANGENT = Forward(), WideForward(), Decode(), Tangent()
BACKWARD, FEW_KEYS, ALL_KEYS = Backward(), FewKeysBackward(), AllKeysBackward()
WIDE_FEW_KEYS = WideFewKeysBackward()
