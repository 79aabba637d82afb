"""`flash_attention`."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels.core.notices import warn_once
from pallas_kernels.core.problem import Arrays
from pallas_kernels.core.quantized import Quantized
from pallas_kernels.dispatch.registry import check_implementation
from pallas_kernels.dispatch.sharding import gathered
from pallas_kernels.ops.attention import arguments, gradients, lookups
from pallas_kernels.ops.attention.cache_arguments import CachedCall
from pallas_kernels.ops.attention.problem import AttentionProblem


def flash_attention(
    query: ArrayLike,
    key: ArrayLike | Quantized,
    value: ArrayLike | Quantized,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int | None, int | None] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    query_offset: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    key_value_segment_ids: ArrayLike | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: jax.Array | arguments.SharedDropout | None = None,
    score_mod: Callable[..., ArrayLike] | None = None,
    mask_mod: Callable[..., ArrayLike] | None = None,
    precision: lax.PrecisionLike = None,
    compute_dtype: DTypeLike | None = None,
    reproducible: bool = False,
    forward_mode: bool = False,
    config: Mapping[str, Mapping[str, Any]] | None = None,
) -> Any:
    """Attention in memory linear in the length. A drop-in for `jax.nn.dot_product_attention`.

    A score is the dot product, then scale, soft cap, bias, `score_mod` and all masks. Dropout follows the
    softmax. A row that sees no key gives zeros and zero gradients.

    Args:
        query: [batch, queries, heads, dim]. There may be any number of batch axes, or none.
        key: [batch, keys, kv heads, dim]. Head n reads kv head n // (heads // kv heads).
        value: [batch, keys, kv heads, value dim]. It and `key` may each be a `Quantized` cache.
        bias: Added to the scores. Broadcasts to [batch, heads, queries, keys].
        mask: True where a query sees a key. Broadcasts like `bias`.
        scale: Multiplies the dot products; 1 / sqrt(dim) by default. May be traced.
        is_causal: Whether a query sees only the keys up to its own position.
        query_seq_lengths: [batch]. Later rows are zeros, whatever they hold.
        key_value_seq_lengths: [batch]. Later keys and values reach no result, whatever they hold.
        local_window_size: (before, after): the query at position i sees the keys from i - before to
            i + after, both included. None leaves a side open, and one int stands for both. May be traced.
        implementation: "hopper", "ampere", "triton", "tpu", "xla" or "cudnn", which then runs or raises.
            None picks for the device. Only a named "xla" has second derivatives.
        return_residual: Whether to return the log-sum-exp too.
        query_offset: The position of query row 0: an int, or [batch], which may be traced.
        segment_ids: [batch, queries]. A query sees only the keys with its id.
        key_value_segment_ids: [batch, keys]; `segment_ids` by default.
        logits_soft_cap: Turns a score s into cap * tanh(s / cap).
        sinks: [heads]. Logits that take part in the softmax and have no value.
        dropout_rate: The share of attention weights to drop.
        dropout_rng: A key. The pattern depends only on it and on the weights' positions.
        score_mod: `(score, batch, head, q_index, kv_index) -> score`, a JAX function of scalars.
        mask_mod: `(batch, head, q_index, kv_index) -> bool`. In both, `q_index` includes `query_offset`.
        precision: Of float32 products, as in `lax.dot_general`.
        compute_dtype: bfloat16, float16 or float32. Query, key and value are rounded to it inside the call,
            and may then differ in dtype. Results and gradients keep their dtypes.
        reproducible: Whether gradients too must have the same bits on every run, and a sequence's result
            the same whatever else is in the batch or is tuned.
        forward_mode: Whether `jax.jvp` must work too, beside `jax.grad` or inside it.
        config: Knobs by pass, as `explain` prints them: `{"forward": {"block_q": 128}}`.

    Returns:
        [batch, queries, heads, value dim], in the dtype of `query`. With `return_residual`, a pair of that
        and each row's log-sum-exp: [batch, queries, heads], float32 or wider, and differentiable.
    """
    check_implementation(implementation)
    is_quantized = isinstance(key, Quantized) or isinstance(value, Quantized)
    call = (CachedCall if is_quantized else arguments.AttentionCall)(query, key, value, compute_dtype)
    call.set_arithmetic(precision, reproducible)
    call.options["forward_mode"] = arguments.flag("forward_mode", forward_mode)
    call.set_scale(scale)
    call.set_soft_cap(logits_soft_cap)
    call.set_bias(bias)
    call.set_score_mod(score_mod)
    call.set_mask(mask)
    call.set_lengths(query_seq_lengths, key_value_seq_lengths)
    call.set_segments(segment_ids, key_value_segment_ids)
    call.set_offset(query_offset)
    call.set_reach(is_causal, local_window_size, mask_mod)
    call.set_sinks(sinks)
    call.set_dropout(dropout_rate, dropout_rng)
    return complete(call, return_residual, implementation, config)


def complete(
    call: arguments.AttentionCall, return_residual: bool, implementation: str | None, config: Any
) -> Any:
    """Computes a call whose options are set, and gives its results the user's shapes."""
    call.options["keeps_statistics"] = arguments.flag("return_residual", return_residual)
    problem, inputs = call.finish()

    if problem.batch * problem.heads * problem.queries * problem.keys == 0:
        return call.results(*_without_scores(problem, inputs))
    if problem.mask_mod and problem.mask_mod.is_wide:  # Its operands would make the kernels' indices 64-bit.
        warn_once(f"{problem.mask_mod.unsupported_reason}. It becomes a dense mask.")
        offset = {name: gathered(x, [0]) for name, x in inputs.items() if name == "query_offset"}
        problem, inputs = lookups.with_dense_mask(problem, {**inputs, **offset})
    return call.results(*gradients.attend(problem, inputs, implementation, config))


def _without_scores(problem: AttentionProblem, inputs: Arrays) -> gradients.Results:
    out = jnp.zeros_like(problem.outputs["out"])
    if not problem.keeps_statistics:
        return out, None
    has_sinks = problem.has("sinks") and problem.batch != 0
    sinks = inputs["sinks"][..., 0] if has_sinks else -jnp.inf
    return out, gradients.hide_padding(problem, inputs, jnp.zeros_like(problem.outputs["log_sum"]) + sinks)
