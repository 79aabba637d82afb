"""The Hopper matmul as the dispatcher sees it."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from pallas_kernels.backends.mosaic.hopper import HOPPER
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.kernel import Kernel, Priority
from pallas_kernels.core.padding import is_aligned
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.matmul.hopper import gather, mainloop
from pallas_kernels.ops.matmul.hopper.configs import pinned_configs, ranked_configs
from pallas_kernels.ops.matmul.hopper.plan import HopperConfig, Plan
from pallas_kernels.ops.matmul.library import THIN, dequantizes_first, has_few_terms, is_second_term
from pallas_kernels.ops.matmul.mosaic import driver
from pallas_kernels.ops.matmul.mosaic.plan import FLOAT8S, HALVES
from pallas_kernels.ops.matmul.problem import MatmulProblem

_LARGE_RESULT = 2**21
_ROWS_THAT_REPAY_A_COPY = 256
_USES_THAT_REPAY_A_COPY = 160
_SECTOR_TERMS = 16


class HopperMatmul(Kernel[MatmulProblem, HopperConfig]):
    name = "hopper/HopperMatmul"
    backend = HOPPER
    version = 2
    # How tiles fill the chip changes from one token count to the next, by more than a search gains.
    nearby_ranks = 6

    def priority(self, problem: MatmulProblem, chip: Chip) -> Priority | None:
        wins = _beats_library(problem) and not _copies_for_few_rows(problem)
        return Priority.NATIVE if problem.reproducible or wins else Priority.PORTABLE

    def refusal(self, problem: MatmulProblem, chip: Chip) -> str | None:
        if reason := driver.unsupported_reason(problem):
            return reason
        if (precision := problem.precision_name) not in ("default", "high") and not _is_exact(problem):
            return f"it multiplies float32 as TF32 and takes no algorithm: precision is {precision}"
        if problem.ragged_role == "k" and problem.dtype == jnp.float32:
            return "its gradient of ragged_dot's rhs needs 16-bit operands, not float32"
        return None

    def configs(self, problem: MatmulProblem, chip: Chip) -> Sequence[HopperConfig]:
        return ranked_configs(driver.launched(problem), chip)

    def other_configs(
        self, problem: MatmulProblem, chip: Chip, knobs: Mapping[str, Any]
    ) -> list[HopperConfig]:
        return pinned_configs(driver.launched(problem), chip, knobs)

    def run(self, problem: MatmulProblem, config: HopperConfig, chip: Chip, inputs: Arrays) -> Arrays:
        plan = Plan(driver.launched(problem), config)
        return driver.run(
            mainloop.multiply,
            plan,
            chip,
            problem,
            inputs,
            gathers=gather.is_worthwhile(plan.problem, problem),
        )


KERNEL = HopperMatmul()


def _is_exact(problem: MatmulProblem) -> bool:
    """Whether the kernel's arithmetic already meets the precision."""
    if problem.precision_name == "BF16_BF16_F32":
        return problem.dtype == jnp.bfloat16
    return problem.precision_name == "highest" and problem.dtype != jnp.float32


def _beats_library(problem: MatmulProblem) -> bool:
    if problem.precision_name not in ("default", "high", "highest") and not _is_exact(problem):
        return False
    if problem.ragged is not None:
        is_tf32 = problem.dtype == jnp.float32 and problem.precision_name != "highest"
        return problem.dtype in HALVES or is_tf32
    # Asked for accurate sums, XLA may multiply FP8 in 16 bits.
    if problem.dtype not in HALVES and (problem.dtype not in FLOAT8S or problem.fast_accumulation):
        return False
    if problem.is_quantized:  # A few columns or rows of weights cost XLA nothing to widen.
        return problem.n > THIN and not _is_one_bare_step(problem)
    # XLA makes a reduction of a product with a very thin side, and batches of tiny ones waste our tiles.
    is_thin = min(problem.n, problem.k) <= THIN and not _spills_sums(problem)
    is_tiny = is_thin or (problem.batch > 1 and min(problem.m, problem.n) < 64)
    return not (is_tiny or _has_awkward_rows(problem))


def _is_one_bare_step(problem: MatmulProblem) -> bool:
    """With few terms the stores are the cost. XLA makes more only for the step after a large product."""
    is_scaled = problem.is_quantized and not dequantizes_first(problem)
    return has_few_terms(problem) and not (_has_large_result(problem) and (problem.has_epilogue or is_scaled))


def _has_awkward_rows(problem: MatmulProblem) -> bool:
    """XLA reads any rows in place. TMA needs a copy of unaligned ones, and is slow within sectors."""
    uses = {"lhs": problem.n, "rhs": problem.m}
    unaligned = [name for name in uses if not is_aligned(problem.inputs[name])]
    if _is_one_bare_step(problem):
        return bool(unaligned) or problem.k % _SECTOR_TERMS != 0
    return any(problem.m == 1 or uses[name] < _USES_THAT_REPAY_A_COPY for name in unaligned)


def _copies_for_few_rows(problem: MatmulProblem) -> bool:
    """wgmma needs a rounded copy of float32 weights, and "ampere" reads them in place."""
    is_grouped = problem.ragged_role == "m" and problem.groups > 1
    return (
        is_grouped and problem.dtype == jnp.float32 and problem.m < _ROWS_THAT_REPAY_A_COPY * problem.groups
    )


def _has_large_result(problem: MatmulProblem) -> bool:
    return problem.batch * problem.m * problem.n >= _LARGE_RESULT


def _spills_sums(problem: MatmulProblem) -> bool:
    """XLA stores a large product in float32 ahead of its epilogue, unless it has a single term."""
    is_large = problem.n > THIN and _has_large_result(problem)
    has_epilogue = problem.has_epilogue and not is_second_term(problem)
    return has_epilogue and problem.k > 1 and is_large and is_aligned(problem.outputs["out"])
