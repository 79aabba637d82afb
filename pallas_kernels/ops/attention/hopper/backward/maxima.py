"""Most rows' maxima are small enough to join their log-sum-exp, which saves a subtraction for each score."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.backends.mosaic.common import lanes
from pallas_kernels.backends.mosaic.common.indexing import Ref
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention import scores
from pallas_kernels.ops.attention.problem import AttentionProblem

_SMALL_EXPONENT = 2.0**10
"""Below it, rounding an exponent moves a weight by less than a tenth of float16's own rounding."""


def folded(problem: AttentionProblem, rows: Arrays) -> Arrays:
    """The rows of `preprocess`, with `row_max` moved into `log2_sum` wherever that is exact enough."""
    shift = rows["row_max"] * scores.log2_unit(problem)
    is_small = _are_all_small(problem) | (abs(shift) < _SMALL_EXPONENT)
    log2_sum = rows["log2_sum"] + jnp.where(is_small, shift, 0.0)
    return {**rows, "log2_sum": log2_sum, "row_max": jnp.where(is_small, 0.0, rows["row_max"])}


def any_left(problem: AttentionProblem, row_max: Ref) -> jax.Array | None:
    """Whether a block's queries have any to subtract, from their bits as int32. None if they never do."""
    if _are_all_small(problem):
        return None
    words = (lanes.load(row_max, lanes.index() + first) for first in range(0, row_max.shape[0], lanes.COUNT))
    return lanes.any_bits(functools.reduce(jnp.bitwise_or, words))


def subtracted(values: jax.Array, are_left: jax.Array | None, load: Callable[[], jax.Array]) -> jax.Array:
    return values if are_left is None else lax.cond(are_left, lambda: values - load(), lambda: values)


def _are_all_small(problem: AttentionProblem) -> bool:
    is_capped = bool(problem.soft_cap) and not problem.has_unbounded_scores
    return is_capped and scores.log2_unit(problem) < _SMALL_EXPONENT
