"""The Hopper attention kernels, as the dispatcher and the tuner see them."""

from collections.abc import Sequence
from typing import ClassVar

import jax.numpy as jnp

from pallas_kernels.attention.coverage import without_lookups
from pallas_kernels.attention.hopper import configs
from pallas_kernels.attention.hopper.backward import BackwardConfig, backward
from pallas_kernels.attention.hopper.forward import ForwardConfig, forward
from pallas_kernels.attention.problem import AttentionProblem
from pallas_kernels.dispatch.interface import Arrays, Kernel, Standing
from pallas_kernels.hardware.chip import Chip
from pallas_kernels.hardware.hopper.launch import STAND_IN

WIDEST_HEAD = 256


class _HopperKernel[C](Kernel[AttentionProblem, C]):
    implementation = "hopper"
    stand_in = STAND_IN
    pass_name: ClassVar[str]

    def standing(self, problem: AttentionProblem, chip: Chip) -> Standing | None:
        applies = chip.architecture == "sm_90" and problem.pass_name == self.pass_name
        return Standing.NATIVE if applies else None

    def refusal(self, problem: AttentionProblem, chip: Chip) -> str | None:
        if problem.dtype not in (jnp.bfloat16, jnp.float16):
            return f"it takes bfloat16 and float16, not {problem.dtype}"
        if (widest := max(problem.dim, problem.value_dim)) > WIDEST_HEAD:
            return f"it takes head dims up to {WIDEST_HEAD}, not {widest}"
        if mod := problem.score_mod:
            if mod.obstacle:
                return mod.obstacle
            if set(mod.operands) & set(problem.side_gradients):
                return "it makes no gradient for an array that score_mod closes over"
        return None if self.configs(problem, chip) else "no block shape fits in shared memory"


class _Forward(_HopperKernel[ForwardConfig]):
    pass_name = "forward"

    def configs(self, problem: AttentionProblem, chip: Chip) -> Sequence[ForwardConfig]:
        return configs.forward_configs(problem, chip)

    def run(self, problem: AttentionProblem, config: ForwardConfig, chip: Chip, inputs: Arrays) -> Arrays:
        problem, inputs = without_lookups(problem, inputs)
        return forward(problem, config, chip, inputs)


class _Backward(_HopperKernel[BackwardConfig]):
    pass_name = "backward"

    def configs(self, problem: AttentionProblem, chip: Chip) -> Sequence[BackwardConfig]:
        return configs.backward_configs(problem, chip)

    def run(self, problem: AttentionProblem, config: BackwardConfig, chip: Chip, inputs: Arrays) -> Arrays:
        problem, inputs = without_lookups(problem, inputs)
        return backward(problem, config, chip, inputs)


FORWARD, BACKWARD = _Forward(), _Backward()
