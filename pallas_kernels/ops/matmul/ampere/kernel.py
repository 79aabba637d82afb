"""The Ampere matmul as the dispatcher sees it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from pallas_kernels.backends.mosaic.ampere import AMPERE
from pallas_kernels.backends.mosaic.ampere.mma import Algorithm, peak_flops
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.kernel import Kernel, Priority
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.matmul import library
from pallas_kernels.ops.matmul.ampere import mainloop
from pallas_kernels.ops.matmul.ampere.configs import pinned_configs, plan_for, ranked_configs
from pallas_kernels.ops.matmul.ampere.plan import AmpereConfig
from pallas_kernels.ops.matmul.mosaic import driver
from pallas_kernels.ops.matmul.problem import MatmulProblem


class AmpereMatmul(Kernel[MatmulProblem, AmpereConfig]):
    name = "ampere/Matmul"
    backend = AMPERE

    def priority(self, problem: MatmulProblem, chip: Chip) -> Priority:
        rules = library.is_slow, library.waits_for_quantized_weights
        wins = problem.reproducible or any(rule(problem, chip, peak_flops(chip)) for rule in rules)
        return Priority.NATIVE if wins else Priority.PORTABLE

    def refusal(self, problem: MatmulProblem, chip: Chip) -> str | None:
        if reason := driver.unsupported_reason(problem):
            return reason
        if Algorithm.of(problem.kept_dtype, problem.precision_name, chip) is None:
            return f"it does not multiply {problem.kept_dtype} at precision {problem.precision_name}"
        flat = driver.launched(problem)
        arrays = (*flat.inputs.values(), *flat.outputs.values())
        if any(math.prod(x.shape[:-1]) > driver.LONGEST_SIDE for x in arrays):
            return f"no operand may have more than {driver.LONGEST_SIDE} rows in its whole batch"
        return None

    def configs(self, problem: MatmulProblem, chip: Chip) -> Sequence[AmpereConfig]:
        return ranked_configs(driver.launched(problem), chip)

    def other_configs(
        self, problem: MatmulProblem, chip: Chip, knobs: Mapping[str, Any]
    ) -> list[AmpereConfig]:
        return pinned_configs(driver.launched(problem), chip, knobs)

    def run(self, problem: MatmulProblem, config: AmpereConfig, chip: Chip, inputs: Arrays) -> Arrays:
        plan = plan_for(driver.launched(problem), config, chip)
        return driver.run(mainloop.multiply, plan, chip, problem, inputs, gathers=problem.ragged_role == "m")


KERNEL = AmpereMatmul()
