"""Where XLA does a product badly, so that even a slower main loop than the vendor's wins."""

import jax.numpy as jnp

from pallas_kernels.core.chip import Chip
from pallas_kernels.core.problem import is_symbolic
from pallas_kernels.ops.matmul.problem import MatmulPass, MatmulProblem

THIN = 16
"""Up to so many columns or terms, a product is a pass over one factor, and wastes most of any tile."""
_SHARE_OF_LIBRARY_SPEED = 0.7
"""A main loop's speed over the vendor library's on the same instructions, at the least."""
_FEW_TERMS = 64


def has_few_terms(problem: MatmulProblem) -> bool:
    """Whether a main loop would take a single step, so that its pipeline hides nothing."""
    return not is_symbolic(problem.k) and problem.k <= _FEW_TERMS


def dequantizes_first(problem: MatmulProblem) -> bool:
    """To scale the sums, XLA would store them in float32. With few terms they outweigh the factor."""
    is_rounded_anyway = problem.out_dtype == problem.kept_dtype == jnp.bfloat16 and problem.precision is None
    return is_rounded_anyway and has_few_terms(problem) and not (problem.lhs_block and problem.rhs_block)


def is_second_term(problem: MatmulProblem) -> bool:
    """Whether it adds to a gradient that is already rounded. XLA would pass float32 sums through memory.

    In float16, the term could overflow where the sum does not.
    """
    is_added = problem.pass_name != MatmulPass.FORWARD and problem.has("residual")
    return is_added and problem.inputs["residual"].dtype == problem.out_dtype == jnp.bfloat16


def is_slow(problem: MatmulProblem, chip: Chip, peak_flops: float) -> bool:
    """XLA multiplies every row by every group, and stores both gated products.

    When k is short, those stores cost more than a main loop whose instructions reach `peak_flops`.
    """
    if problem.ragged:
        return problem.groups > 1
    if not problem.has("up") or problem.keeps_products or problem.dtype.itemsize > 2:
        return False
    moving = problem.bytes_moved / chip.bandwidth
    spilled = 4 * problem.batch * problem.m * problem.n * problem.dtype.itemsize / chip.bandwidth
    fused = max(problem.flops / peak_flops, moving) / _SHARE_OF_LIBRARY_SPEED
    return fused < max(problem.flops / chip.flops, moving) + spilled


def waits_for_quantized_weights(problem: MatmulProblem, chip: Chip, peak_flops: float) -> bool:
    """With so few rows the weights' bytes are the cost, and XLA may write them out in 16 bits first."""
    if problem.block("rhs") is None or problem.block("lhs") is not None or problem.dtype.itemsize > 2:
        return False
    is_thin = problem.n <= THIN or has_few_terms(problem)
    return not is_thin and problem.flops / peak_flops < problem.bytes_moved / chip.bandwidth
