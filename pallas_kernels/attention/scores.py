"""From dot products to weights and back: scale, soft cap, bias, `score_mod`, softmax, sinks and dropout.

Everything here is elementwise, so it runs in any kernel on a block of any shape. A backend does the
products and the reductions, and spreads what belongs to a row over the block.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.attention import visibility
from pallas_kernels.attention.block import Block, query_position
from pallas_kernels.attention.problem import AttentionProblem
from pallas_kernels.dispatch.interface import Arrays

LOG2_E = math.log2(math.e)


class Scores(NamedTuple):
    """A block's scores, and what their derivative needs."""

    values: jax.Array
    """In multiples of `unit(problem)`; -inf where hidden."""
    capped: jax.Array | None
    """The tanh of the soft cap."""
    mod_slope: jax.Array | None
    """The derivative of `score_mod`, in a backward pass."""


def unit(problem: AttentionProblem) -> float:
    """A positive factor left out of the scores, since the exponential's multiply-add applies it free."""
    if problem.has_unbounded_scores:
        return 1.0
    return problem.soft_cap or (problem.scale if problem.scale and problem.scale > 0 else 1.0)


def from_dots(problem: AttentionProblem, block: Block, dots: jax.Array, *, partial: bool) -> Scores:
    """`dots` are float32 or wider. Only a `partial` block is masked."""
    factor = block.read("scale").astype(dots.dtype) if problem.scale is None else problem.scale
    values, capped, mod_slope = dots, None, None
    if problem.soft_cap:
        values = capped = jnp.tanh(dots * (factor / problem.soft_cap))
        factor = problem.soft_cap
    if isinstance(factor, jax.Array) or factor != unit(problem):
        values = values * factor
    if problem.has("bias"):
        values = values + block.read("bias").astype(dots.dtype)
    if mod := problem.score_mod:
        arguments = (values, query_position(problem, block), block.key_index())
        operands = [block.read(name) for name in mod.operands]
        if problem.is_backward:
            values, mod_slope = mod.value_and_slope(arguments, operands)
        else:
            values = mod(arguments, operands)
    if partial and (visible := visibility.visible(problem, block)) is not None:
        values = jnp.where(visible, values, -jnp.inf)
    return Scores(values, capped, mod_slope)


def finite(top: jax.Array) -> jax.Array:
    """A row's highest score, made safe to subtract: -inf minus -inf would be NaN."""
    return jnp.where(top == -jnp.inf, 0.0, top)


def exponential(problem: AttentionProblem, values: jax.Array, top: jax.Array) -> jax.Array:
    """The weight of `values` relative to a finite `top`."""
    factor = unit(problem) * LOG2_E
    if problem.has_unbounded_scores:  # scaling first would overflow the lowest float
        return jnp.exp2((values - top) * factor)
    return jnp.exp2(values * factor - top * factor)


def raise_top(
    problem: AttentionProblem, old_top: jax.Array, values: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """An online softmax's step: the rows' new top, the block's weights, and the factor for earlier sums."""
    top = jnp.maximum(old_top, values.max(-1, keepdims=True))
    return top, exponential(problem, values, finite(top)), exponential(problem, old_top, finite(top))


def normalise(
    problem: AttentionProblem, block: Block, top: jax.Array, total: jax.Array
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Ends the softmax of rows whose weights relative to `top` sum to `total`.

    Returns the factor that turns their weighted values into the output, and their statistics.
    """
    top = top * unit(problem)
    share: jax.Array | float = 1 / (1 - problem.dropout_rate)
    if problem.has("sinks"):
        sink = block.read("sinks").astype(top.dtype)
        top, of_keys = finite(jnp.maximum(top, sink)), top
        shrink = jnp.exp(of_keys - top)
        share, total = share * shrink, total * shrink + jnp.exp(sink - top)
    factor = jnp.where(total == 0, 0.0, share / jnp.where(total == 0, 1.0, total))
    if problem.has_unbounded_scores:
        return factor, {"log_sum": jnp.log(total), "row_max": finite(top)}
    return factor, {"log_sum": finite(top) + jnp.log(total)}


def drop(problem: AttentionProblem, block: Block, weights: jax.Array) -> jax.Array:
    """Zeroes the weights that dropout takes. `normalise` scales the others."""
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


def row_names(problem: AttentionProblem) -> tuple[str, ...]:
    """Those of `backward_rows`."""
    return ("log2_sum", "delta", "row_max")[: 2 + problem.has_unbounded_scores]


def backward_rows(problem: AttentionProblem, inputs: Arrays) -> dict[str, jax.Array]:
    """What the backward pass needs of each row, as [batch, heads, queries]. Plain JAX, before the kernel.

    `delta` is what the softmax subtracts from each weight's gradient. `log2_sum` is +inf in a row that
    has no weights, so pad it with that. There is a `row_max` if the forward pass gave one.
    """
    log_sum = inputs["log_sum"]
    delta = (
        (inputs["out"].astype(log_sum.dtype) * inputs["d_out"].astype(log_sum.dtype)).sum(-1).swapaxes(1, 2)
    )
    if "d_log_sum" in inputs:
        delta -= inputs["d_log_sum"]
    is_live = log_sum != -jnp.inf
    if problem.has("query_lengths"):
        is_live &= lax.broadcasted_iota(jnp.int32, log_sum.shape, 2) < inputs["query_lengths"][..., 0]
    rows = {
        "log2_sum": jnp.where(is_live, log_sum * LOG2_E, jnp.inf),
        "delta": jnp.where(is_live, delta, 0.0),
    }
    return rows | ({"row_max": inputs["row_max"]} if problem.has_unbounded_scores else {})


def probabilities(problem: AttentionProblem, values: jax.Array, rows: Mapping[str, jax.Array]) -> jax.Array:
    """The softmax again, from `backward_rows` spread over the block."""
    if problem.has_unbounded_scores:
        values = values - rows["row_max"]
    return jnp.exp2(values * (unit(problem) * LOG2_E) - rows["log2_sum"])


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
    """The gradients of the bias and of the *scaled* dot products. `d_weights` is `d_out` times the values."""
    d_bias = weights * (after_dropout(problem, block, d_weights) - delta)
    if scores.mod_slope is not None:  # which may be NaN where the score is hidden
        d_bias = jnp.where(weights == 0, 0.0, d_bias * scores.mod_slope)
    return d_bias, d_bias if scores.capped is None else d_bias * (1 - scores.capped * scores.capped)


def finish_gradients(problem: AttentionProblem, inputs: Arrays, rows: Arrays, found: Arrays) -> Arrays:
    """Plain JAX, after the kernels. They apply only a static scale, and make no gradient for the sinks."""
    found = dict(found)
    if problem.scale is None:
        found["d_scale"] = scale_gradient(problem, inputs, found["d_query"])
        found |= {name: with_traced_scale(problem, inputs, found[name]) for name in ("d_query", "d_key")}
    if "sinks" in problem.side_gradients:
        found["d_sinks"] = sink_gradient(inputs["sinks"], rows)
    return {name: found[name].astype(spec.dtype) for name, spec in problem.outputs.items()}


def with_traced_scale(problem: AttentionProblem, inputs: Arrays, gradient: jax.Array) -> jax.Array:
    """Scales the gradient of the queries or the keys."""
    return gradient * inputs["scale"].swapaxes(1, 2)[:, :, :: problem.heads // gradient.shape[2]]


def scale_gradient(problem: AttentionProblem, inputs: Arrays, d_query: jax.Array) -> jax.Array:
    """From the queries' gradient before it is scaled. Its zeros would not stop a NaN past a length."""
    query = inputs["query"].astype(jnp.float32)
    if problem.has("query_lengths"):
        query = jnp.where(lax.broadcasted_iota(jnp.int32, query.shape, 1) < inputs["query_lengths"], query, 0)
    # XLA would merge the two sums into one chain, which on a CPU doubles the gradient's error.
    per_row = lax.optimization_barrier((d_query * query).sum(-1, keepdims=True))
    return _summed_like(inputs["scale"], per_row.swapaxes(1, 2))


def sink_gradient(sinks: jax.Array, rows: Mapping[str, jax.Array]) -> jax.Array:
    """From `backward_rows`: a sink is one more key, whose value is zero."""
    relative = sinks[..., 0].astype(rows["delta"].dtype) - rows.get("row_max", 0.0)
    weights = jnp.exp2(relative * LOG2_E - rows["log2_sum"])
    return -_summed_like(sinks, (weights * rows["delta"])[..., None]).astype(sinks.dtype)


def _summed_like(operand: jax.Array, terms: jax.Array) -> jax.Array:
    return terms.sum([axis for axis, size in enumerate(operand.shape) if size == 1], keepdims=True)
