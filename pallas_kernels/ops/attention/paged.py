"""`paged_attention`."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels.core.quantized import Quantized
from pallas_kernels.dispatch.registry import check_implementation
from pallas_kernels.ops.attention import api, arguments
from pallas_kernels.ops.attention.cache_arguments import CachedCall, MixedCall, owned_rows


def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike | Quantized,
    value_pages: ArrayLike | Quantized | None,
    page_table: ArrayLike,
    key_value_seq_lengths: ArrayLike,
    *,
    query_starts: ArrayLike | None = None,
    query_seq_lengths: ArrayLike | None = None,
    value_dim: int | None = None,
    mask: ArrayLike | None = None,
    score_mod: Callable[..., ArrayLike] | None = None,
    scale: ArrayLike | None = None,
    local_window_size: int | tuple[int | None, int | None] | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    return_residual: bool = False,
    compute_dtype: DTypeLike | None = None,
    reproducible: bool = False,
    implementation: str | None = None,
    config: Mapping[str, Mapping[str, Any]] | None = None,
) -> Any:
    """Causal attention of each sequence's last tokens, over a KV cache that is kept in pages.

    Slots and table entries that no query sees may hold anything, NaN and -1 included. The table, the
    lengths and the starts may be traced, so a whole generation compiles once.

    Args:
        query: [batch, queries, heads, dim], or with `query_starts` [tokens, heads, dim]. The queries' own
            keys and values are already in the cache: see `write_pages`.
        key_pages: [pages, page_size, kv heads, dim], as an array or a `Quantized`.
        value_pages: [pages, page_size, kv heads, value dim], likewise. None for a latent cache.
        page_table: [batch, pages per sequence]. Token t of sequence b lies in slot t % page_size of page
            page_table[b, t // page_size]. Sequences may share pages.
        key_value_seq_lengths: [batch]: the tokens of each sequence, the queries included. A length is
            clamped to what the table can hold.
        query_starts: [batch + 1], sorted. Sequence b owns rows query_starts[b] to query_starts[b + 1] of
            `query`, and may own none. Rows that no sequence owns give zeros.
        query_seq_lengths: [batch]. Without `query_starts`, how many of the first rows of `query` are in use.
            The others give zeros.
        value_dim: In a latent cache, the values are this many of the keys' first columns.
        mask: False hides one new token from another, on top of causality, as in a tree of drafts. Broadcasts
            to [batch, heads, queries, queries], or with `query_starts` to [heads, tokens, tokens].
        score_mod: As in `flash_attention`. Its indices are the sequence and the positions in it.
        scale: Multiplies the dot products; 1 / sqrt(dim) by default.
        local_window_size: (before, after), or one int: a query sees itself and `before` earlier keys.
            Causality leaves `after` nothing to hide. May be traced.
        logits_soft_cap: Turns a score s into cap * tanh(s / cap).
        sinks: [heads]. Logits that take part in the softmax and have no value.
        return_residual: Whether to return the log-sum-exp too.
        compute_dtype: As in `flash_attention`. Only "xla" reads unquantized pages of another dtype than this.
        reproducible: Whether a sequence must get the same bits whatever else is in the batch or is tuned.
        implementation: "hopper", "ampere", "triton" or "xla", which then runs or raises. None picks for the
            device.
        config: Knobs by pass, as `explain` prints them: `{"forward": {"splits": 16}}`.

    Returns:
        As `flash_attention`: the shape of `query` with the value dim, and perhaps the log-sum-exp.
    """
    check_implementation(implementation)
    table = arguments.array("page_table", page_table, jnp.integer)
    if value_pages is not None and value_dim is not None:
        raise ValueError("value_dim is for a latent cache. Pass value_pages=None, or leave value_dim out.")
    kind = CachedCall if query_starts is None else MixedCall
    call = kind(query, key_pages, key_pages if value_pages is None else value_pages, compute_dtype, table)
    if value_pages is None:
        call.set_latent_dim(value_dim)
    if query_starts is not None:
        starts, query_seq_lengths = owned_rows(query_starts, query_seq_lengths, call.batch, call.queries)
        call.inputs["query_starts"] = starts[:, None, None, None]
    call.set_arithmetic(precision=None, reproducible=reproducible)
    call.set_scale(scale)
    call.set_soft_cap(logits_soft_cap)
    key_lengths = arguments.positions("key_value_seq_lengths", key_value_seq_lengths)
    call.set_lengths(query_seq_lengths, key_lengths)
    if mask is not None:
        call.set_mask_among_queries(mask)
    _set_positions(call, local_window_size, score_mod)
    call.set_sinks(sinks)
    return api.complete(call, return_residual, implementation, config)


def _set_positions(call: CachedCall, window: Any, score_mod: Any) -> None:
    """All that depends on where the queries are."""
    before, _ = arguments.window_sides(window)
    is_lone = call.queries == 1 and not isinstance(call, MixedCall)
    if is_lone and before is None and score_mod is None:  # It sees all of its sequence, wherever it is.
        return
    offset = call.inputs["key_lengths"] - call.inputs.get("query_lengths", call.queries)
    if not isinstance(before, jax.Array):
        call.inputs["query_offset"] = offset
        call.set_reach(is_causal=True, window=(before, None), mask_mod=None)
        call.set_score_mod(score_mod)
        return
    # As a `mask_mod`, a traced window would not keep kernels from reading the freed pages before it.
    # So a query's position becomes that of its first key, and causality becomes the `mask_mod`.
    reach = jnp.clip(before, -1, call.keys)
    call.inputs["query_offset"] = offset - reach

    def causal(batch: jax.Array, head: jax.Array, first_key: jax.Array, key: jax.Array) -> jax.Array:
        return key <= first_key + reach

    def moved_back(score: jax.Array, batch: jax.Array, head: jax.Array, first_key: Any, key: Any) -> Any:
        return score_mod(score, batch, head, first_key + reach, key)

    call.set_reach(is_causal=False, window=(0, None), mask_mod=None if is_lone else causal)
    call.set_score_mod(moved_back if callable(score_mod) else score_mod)
