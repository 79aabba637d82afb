"""The Hopper matmul as the dispatcher sees it."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS
from pallas_kernels.backends.mosaic.hopper import HOPPER
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.kernel import Kernel, Priority
from pallas_kernels.core.padding import is_aligned
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.matmul.hopper import gather, mainloop
from pallas_kernels.ops.matmul.hopper.configs import pinned_configs, ranked_configs
from pallas_kernels.ops.matmul.hopper.plan import HopperConfig, Plan
from pallas_kernels.ops.matmul.library import THIN
from pallas_kernels.ops.matmul.mosaic import driver
from pallas_kernels.ops.matmul.mosaic.plan import FLOAT8S, HALVES
from pallas_kernels.ops.matmul.problem import MatmulProblem

_LARGE_RESULT = 2**21
_ROWS_THAT_REPAY_A_COPY = 256


class HopperMatmul(Kernel[MatmulProblem, HopperConfig]):
    name = "hopper/HopperMatmul"
    backend = HOPPER
    version = 2
    # How tiles fill the chip changes from one token count to the next, by more than a search gains.
    nearby_ranks = 6

    def priority(self, problem: MatmulProblem, chip: Chip) -> Priority | None:
        wins = _beats_library(problem) and not _copies_for_few_rows(problem, chip)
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
    if problem.is_quantized:  # A few columns of weights cost XLA nothing to widen.
        return problem.n > THIN
    # XLA makes a reduction of a product with a very thin side, and batches of tiny ones waste our tiles.
    is_thin = min(problem.n, problem.k) <= THIN and not _spills_sums(problem)
    is_tiny = is_thin or (problem.batch > 1 and min(problem.m, problem.n) < 64)
    # For a single row it reads unaligned factors in place, where TMA needs a copy of them.
    factors = (problem.inputs[name] for name in ("lhs", *problem.rhs_names))
    needs_copy = problem.m == 1 and not all(map(is_aligned, factors))
    return not (is_tiny or needs_copy)


def _copies_for_few_rows(problem: MatmulProblem, chip: Chip) -> bool:
    """wgmma needs a rounded copy of float32 weights. "ampere" reads them in place, but cannot split k."""
    if problem.ragged_role != "m" or problem.dtype != jnp.float32 or problem.groups == 1:
        return False
    fills_chip = min(problem.groups, problem.m) * problem.n >= WARPGROUP_ROWS * chip.cores
    return fills_chip and problem.m < _ROWS_THAT_REPAY_A_COPY * problem.groups


def _spills_sums(problem: MatmulProblem) -> bool:
    """XLA stores a large product in float32 ahead of its epilogue, unless it has a single term."""
    is_large = problem.n > THIN and problem.batch * problem.m * problem.n >= _LARGE_RESULT
    return problem.has_epilogue and problem.k > 1 and is_large and is_aligned(problem.outputs["out"])
