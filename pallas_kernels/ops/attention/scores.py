"""The arithmetic of a score and of its derivative: scale, soft cap, bias, `score_mod` and dropout.

Everything here is elementwise, so it runs in any kernel on a block of any shape. A backend does the
products, and spreads what belongs to a row over the block.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr

from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention import visibility
from pallas_kernels.ops.attention.block import Block, query_position
from pallas_kernels.ops.attention.mods import floats_among
from pallas_kernels.ops.attention.problem import NO_WEIGHTS, AttentionProblem

LOG2_E = math.log2(math.e)


class Scores(NamedTuple):
    """A block's scores, and what their derivative needs."""

    values: jax.Array
    """In multiples of `unit(problem)`; -inf where hidden."""
    capped: jax.Array | None
    """The tanh of the soft cap."""
    mod_slope: jax.Array | None
    """The derivative of `score_mod`, in a pass that computes a derivative."""
    mod_inputs: Sequence[jax.Array] = ()
    mod_indices: Arrays | None = None
    """Of the entries that `score_mod` gathered."""


def unit(problem: AttentionProblem) -> float:
    """A positive factor left out of the scores, since the exponential's multiply-add applies it free."""
    if problem.has_unbounded_scores:
        return 1.0
    return problem.soft_cap or (problem.scale if problem.scale and problem.scale > 0 else 1.0)


def log2_unit(problem: AttentionProblem) -> float:
    return unit(problem) * LOG2_E


def from_dots(problem: AttentionProblem, block: Block, dots: jax.Array, *, partial: bool) -> Scores:
    """`dots` are float32 or wider. Only a `partial` block is masked."""
    factor = block.read("scale").astype(dots.dtype) if problem.scale is None else problem.scale
    values, capped, mod_slope, mod_inputs, mod_indices = dots, None, None, [], None
    if problem.soft_cap:
        values = capped = jnp.tanh(dots * (factor / problem.soft_cap))
        factor = problem.soft_cap
    ends_in_product = isinstance(factor, jax.Array) or factor != unit(problem)
    if ends_in_product:
        values = values * factor
    if problem.has("bias"):
        values, ends_in_product = values + block.read("bias").astype(dots.dtype), False
    if mod := problem.score_mod:
        arguments = (values, query_position(problem, block), block.key_index())
        operands, mod_indices = mod.looked_up(arguments, [block.read(name) for name in mod.operands])
        mod_inputs = [*arguments, *operands]
        if problem.is_backward or problem.linear_inputs:
            values, mod_slope = mod.value_and_slope(arguments, operands)
        else:
            values = mod(arguments, operands)
        ends_in_product = not _ends_in_sum(mod.value.jaxpr)
    values = unfused(values) if ends_in_product else values
    if partial and (visible := visibility.visible(problem, block)) is not None:
        values = jnp.where(visible, values, -jnp.inf)
    return Scores(values, capped, mod_slope, mod_inputs, mod_indices)


def _ends_in_sum(jaxpr: Jaxpr) -> bool:
    return any(step.outvars == jaxpr.outvars and step.primitive.name in ("add", "sub") for step in jaxpr.eqns)


def unfused(product: jax.Array) -> jax.Array:
    """Keeps a product from being fused into a later subtraction, where it would not equal its maximum."""
    return jnp.minimum(product, float(jnp.finfo(product.dtype).max))


def of_sinks(problem: AttentionProblem, sinks: jax.Array) -> jax.Array:
    """As `Scores.values`."""
    return unfused(sinks * (1 / unit(problem)))


def log_sum_exp(problem: AttentionProblem, statistics: Arrays) -> jax.Array:
    log_sum = statistics["log_sum"]
    return jnp.where(log_sum == NO_WEIGHTS, -jnp.inf, log_sum + statistics["row_max"] * unit(problem))


def drop(problem: AttentionProblem, block: Block, weights: jax.Array) -> jax.Array:
    """Zeroes the weights that dropout takes. The softmax's last step scales the others."""
    return jnp.where(_survives(problem, block), weights, 0.0) if problem.dropout_rate else weights


def _survives(problem: AttentionProblem, block: Block) -> jax.Array:
    """A hash of the head's two seeds and the position, so no block shape or backend can change it.

    The last two multipliers are those of MurmurHash3's finaliser.
    """
    query, key = (x.astype(jnp.uint32) for x in (query_position(problem, block), block.key_index()))
    bits = query * jnp.uint32(0x9E3779B1) + block.read("dropout_seed_0") + key * jnp.uint32(0x27D4EB2F)
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13) ^ block.read("dropout_seed_1")) * jnp.uint32(0xC2B2AE35)
    return bits >= jnp.uint32(min(round(problem.dropout_rate * 2**32), 2**32 - 1))


def probabilities(
    problem: AttentionProblem,
    below_max: jax.Array,
    log2_sum: jax.Array,
    exp2: Callable[[jax.Array], jax.Array] = jnp.exp2,
) -> jax.Array:
    """The softmax again, from the scores less their row's maximum."""
    return exp2(below_max * log2_unit(problem) - log2_sum)


def after_dropout(problem: AttentionProblem, block: Block, x: jax.Array) -> jax.Array:
    """Dropout with its scaling, for probabilities or their gradients."""
    return drop(problem, block, x) * (1 / (1 - problem.dropout_rate)) if problem.dropout_rate else x


def gradients(
    problem: AttentionProblem,
    block: Block,
    scores: Scores,
    weights: jax.Array,
    d_weights: jax.Array,
    delta: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The gradients of the bias and of the dot products. `d_weights` is `d_out` times the values.

    The second still lacks `late_scale`, and a traced scale.
    """
    d_bias = weights * (after_dropout(problem, block, d_weights) - delta)
    if (mod := problem.score_mod) and mod.with_slope and scores.mod_slope is not None:
        d_bias = _times_slope(d_bias, scores.mod_slope, weights, mod.with_slope.inputs_read(1))
    d_dots = d_bias if scores.capped is None else d_bias * (1 - scores.capped * scores.capped)
    return d_bias, d_dots if _early_scale(problem) == 1 else d_dots * _early_scale(problem)


def tangents(problem: AttentionProblem, block: Block, scores: Scores, d_dots: jax.Array) -> jax.Array:
    """Of the scores, where only the dot products move."""
    d_scores = d_dots * (block.read("scale") if problem.scale is None else problem.scale)
    d_scores = d_scores if scores.capped is None else d_scores * (1 - scores.capped * scores.capped)
    return d_scores if scores.mod_slope is None else d_scores * scores.mod_slope


def operand_gradients(
    problem: AttentionProblem, block: Block, scores: Scores, *of_softmax: jax.Array, names: Sequence[str]
) -> Iterator[tuple[str, jax.Array, jax.Array | None]]:
    """For these operands of `score_mod`: the name, each score's term of the gradient, and any indices."""
    if not names:
        return
    mod, (weights, d_weights, delta) = problem.score_mod, of_softmax
    assert mod and mod.operand_slopes and scores.mod_indices is not None
    d_values = weights * (after_dropout(problem, block, d_weights) - delta)
    slopes = mod.operand_slopes.on_blocks(*scores.mod_inputs)
    for number, place in enumerate(floats_among(scores.mod_inputs[3:])):
        if (name := mod.operands[place]) in names:
            terms = _times_slope(d_values, slopes[number], weights, mod.operand_slopes.inputs_read(number))
            yield name, terms, scores.mod_indices.get(name)


def _times_slope(d_values: jax.Array, slope: jax.Array, weights: jax.Array, reads: list[bool]) -> jax.Array:
    """Unless it is a constant, a slope may be NaN where the score is hidden."""
    return jnp.where(weights == 0, 0.0, d_values * slope) if any(reads) else d_values * slope


def _early_scale(problem: AttentionProblem) -> float:
    """Unscaled, a score's gradient could overflow float16. For a traced scale, the default stands in."""
    return abs(problem.scale or problem.dim**-0.5) if problem.dtype == jnp.float16 else 1.0


def late_scale(problem: AttentionProblem) -> float:
    """What a kernel multiplies the finished gradients of queries and keys by."""
    return (1.0 if problem.scale is None else problem.scale) / _early_scale(problem)
