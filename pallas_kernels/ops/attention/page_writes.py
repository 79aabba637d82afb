"""`write_pages`."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from pallas_kernels.core import quantized
from pallas_kernels.core.mesh import left_to_compiler
from pallas_kernels.core.quantized import Quantized
from pallas_kernels.dispatch.registry import check_implementation
from pallas_kernels.dispatch.sharding import vary_together
from pallas_kernels.ops.attention import arguments, cache_arguments
from pallas_kernels.ops.attention.mixed.tiles import owners
from pallas_kernels.ops.attention.softmax import rounded

_MAX_LENGTH = 1 << 30
_WRITTEN_FORMATS = [dtype for dtype in quantized.FORMATS if not jnp.issubdtype(dtype, jnp.unsignedinteger)]
"""The others need zero points, which a cache does not have."""


def write_pages[Pages: (jax.Array, Quantized)](
    pages: Pages,
    new: ArrayLike,
    page_table: ArrayLike,
    key_value_seq_lengths: ArrayLike,
    *,
    query_starts: ArrayLike | None = None,
    query_seq_lengths: ArrayLike | None = None,
    implementation: str | None = None,
    config: Mapping[str, Mapping[str, Any]] | None = None,
) -> Pages:
    """Puts each sequence's last tokens where `paged_attention` reads them.

    It works in place if `pages` is donated, or carried by a loop. A token is dropped if its position is
    negative or past the table, or if its entry names no page, as -1 does.

    Args:
        pages: [pages, page_size, kv heads, dim], as an array or a `Quantized`. A scale that covers one token
            is made anew. One that tokens share stays. Values beyond the range of a scale or of FP8 saturate.
        new: [batch, queries, kv heads, dim], or with `query_starts` [tokens, kv heads, dim].
        page_table: [batch, pages per sequence].
        key_value_seq_lengths: [batch]: the tokens of each sequence, the new ones included.
        query_starts: [batch + 1]. Sequence b owns rows query_starts[b] to query_starts[b + 1] of `new`.
        query_seq_lengths: [batch]. Without `query_starts`, how many of the first rows are in use.
        implementation: Any. All of them write with one scatter of XLA's.
        config: It has no knobs.

    Returns:
        The pages, in the form that they came in.
    """
    check_implementation(implementation)
    if config is not None and (not isinstance(config, Mapping) or any(config.values())):
        raise ValueError(f"write_pages has no knobs, but got config={config!r}.")
    pool = cache_arguments.stored("pages", pages)
    if isinstance(pool, Quantized) and pool.dtype not in _WRITTEN_FORMATS:
        raise TypeError(
            f"Quantized pages must hold one of {', '.join(map(str, _WRITTEN_FORMATS))}, not {pool.dtype}."
        )
    new = arguments.array("new", new, jnp.floating)
    table = arguments.positions("page_table", page_table)
    _check_shapes(pool.shape, new.shape, table.shape, is_mixed=query_starts is not None)
    lengths = _per_sequence("key_value_seq_lengths", key_value_seq_lengths, table.shape[0], _MAX_LENGTH)
    if query_starts is not None:
        starts, counts = cache_arguments.owned_rows(
            query_starts, query_seq_lengths, table.shape[0], new.shape[0]
        )
    else:
        used = new.shape[1] if query_seq_lengths is None else query_seq_lengths
        starts, counts = None, _per_sequence("query_seq_lengths", used, table.shape[0], new.shape[1])
    if 0 in (new.size, table.size):
        return pool  # type: ignore[return-value]
    placement = jax.tree.map(lambda x: jax.typeof(x).sharding, pool)
    return left_to_compiler(_written, placement, *vary_together((pool, new, table, lengths, starts, counts)))


def _check_shapes(
    pages: tuple[int, ...], new: tuple[int, ...], table: tuple[int, ...], *, is_mixed: bool
) -> None:
    if len(pages) != 4 or 0 in pages[:2]:
        raise ValueError(
            f"pages must be [pages, page_size, kv_heads, dim] with a slot, but has shape {pages}."
        )
    if len(table) != 2:
        raise ValueError(f"page_table must be [batch, pages_per_sequence], but has shape {table}.")
    has_rows = len(new) == 3 if is_mixed else len(new) == 4 and new[0] == table[0]
    if not has_rows or new[-2:] != pages[2:]:
        rows = "tokens" if is_mixed else f"batch = {table[0]}, queries"
        raise ValueError(
            f"{'With' if is_mixed else 'Without'} query_starts, new must be [{rows}, kv_heads = {pages[2]},"
            f" dim = {pages[3]}], but has shape {new}."
        )


def _per_sequence(name: str, value: Any, batch: int, most: int) -> jax.Array:
    x = arguments.positions(name, value)
    if x.shape not in ((), (1,), (batch,)):
        raise ValueError(f"{name} must have shape [batch] = ({batch},), but has shape {x.shape}.")
    return jnp.broadcast_to(arguments.clip(x, 0, most), (batch,))


def _written(
    pool: Any, new: jax.Array, table: jax.Array, lengths: jax.Array, starts: Any, counts: jax.Array
) -> Any:
    (pages, size, *_), tokens = pool.shape, new.reshape(-1, *new.shape[-2:])
    row = lax.iota(jnp.int32, tokens.shape[0])
    if starts is None:
        sequence, within = jnp.divmod(row, new.shape[1])
    else:
        sequence = owners(starts + counts, tokens.shape[0])
        within = row - starts[sequence]
    entry, slot = jnp.divmod((lengths - counts)[sequence] + within, size)
    page = arguments.clip(table, -1, pages).at[sequence, entry].get(mode="clip")
    is_kept = (within >= 0) & (within < counts[sequence]) & (entry >= 0) & (entry < table.shape[1])
    # Dropped tokens go past the pool, each to a place of its own, so that the stores need not be atomic.
    page = jnp.where(is_kept & (page >= 0) & (page < pages), page, pages + row)
    # Fused into the scatter, all of this would be worked out again for each element.
    page, slot = lax.optimization_barrier((page, slot))

    def put(x: jax.Array, rows: jax.Array) -> jax.Array:
        return x.at[page, slot].set(rows, mode="drop", unique_indices=True, wrap_negative_indices=False)

    if not isinstance(pool, Quantized):
        return put(pool, _saturated(tokens, pool.dtype))
    block = (1, *pool.block_shape[2:])
    if pool.block_shape[:2] == (1, 1):
        scale = _not_below(quantized.quantize(tokens, pool.dtype, block).scale, pool.scale.dtype)
        scales = put(pool.scale, scale)
    else:
        scale = pool.scale.at[page // pool.block_shape[0], slot // pool.block_shape[1]].get(mode="clip")
        scales = pool.scale
    values = quantized.in_units_of(scale.astype(jnp.float32), block, tokens, pool.dtype)
    if pool.dtype in (jnp.float8_e4m3fn, jnp.float8_e5m2):  # A scale that stays cannot report it.
        values = jnp.where(jnp.isnan(tokens), jnp.asarray(jnp.nan, pool.dtype), values)
    return Quantized(put(pool.values, values), scales, pool.block_shape)


def _not_below(scale: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """In `dtype`. A scale that was rounded down would cut off its block's largest values."""
    if dtype.itemsize >= scale.dtype.itemsize:
        return scale.astype(dtype)
    limits = jnp.finfo(dtype)
    return rounded(
        jnp.clip(scale * (1 + float(limits.eps) / 2), float(limits.tiny), float(limits.max)), dtype
    )


def _saturated(x: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """In `dtype`. A cast to FP8 would turn an outlier into NaN."""
    if dtype.itemsize > 1 or x.dtype == dtype:
        return x.astype(dtype)
    x, largest = x.astype(jnp.float32), float(jnp.finfo(dtype).max)
    return jnp.where(jnp.isfinite(x), jnp.clip(x, -largest, largest), x).astype(dtype)
