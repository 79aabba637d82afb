"""Checks a paged or quantized cache, and brings it into the form that `cache.py` describes."""

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.core.mesh import left_to_compiler
from pallas_kernels.core.problem import Arrays, broadcasts, describe_operands, is_symbolic
from pallas_kernels.core.quantized import Quantized, spread
from pallas_kernels.dispatch.sharding import gathered
from pallas_kernels.ops.attention import arguments
from pallas_kernels.ops.attention.cache import CACHED, CachedAttention
from pallas_kernels.ops.attention.mixed.problem import MixedAttention
from pallas_kernels.ops.attention.softmax import rounded

_MASK_ADVICE = "For a mask of 0 and 1 pass `mask != 0`."


class CachedCall(arguments.AttentionCall):
    """A call whose keys or values are `Quantized`, or lie in pages if there is a `page_table`."""

    def __init__(
        self, query: Any, key: Any, value: Any, compute_dtype: Any = None, page_table: jax.Array | None = None
    ) -> None:
        query = arguments.array("query", query, jnp.floating)
        suffix = "" if page_table is None else "_pages"
        caches = {"key": stored(f"key{suffix}", key), "value": stored(f"value{suffix}", value)}
        shapes, padded = {name: x.shape for name, x in caches.items()}, query.shape
        if page_table is not None:
            padded = self._padded_shape(query.shape, page_table.shape)
            shapes = _through_table(page_table.shape, **shapes)
        dtypes = {name: (query if isinstance(x, Quantized) else x).dtype for name, x in caches.items()}
        of_key, of_value = (jax.ShapeDtypeStruct(shapes[name], dtypes[name]) for name in CACHED)
        self.set_sizes(jax.ShapeDtypeStruct(padded, query.dtype), of_key, of_value, compute_dtype)
        self.row_shape = query.shape[:-1]

        self.inputs = {"query": self.main_operand(query)}
        if page_table is not None:
            self.inputs["page_table"] = page_table.astype(jnp.int32).reshape(self.batch, page_table.shape[-1])
        self.options["scale_blocks"] = tuple(self._set_cache(name, x) for name, x in caches.items())

    def finish(self) -> tuple[CachedAttention, Arrays]:
        return CachedAttention(operands=describe_operands(self.inputs), **self.options), self.inputs

    def set_latent_dim(self, value_dim: Any) -> None:
        """For a call that was given its keys as values too."""
        try:
            self.options["latent_dim"] = operator.index(value_dim)
        except TypeError:
            raise TypeError(
                f"With value_pages=None, value_dim must be a Python int, but got {value_dim!r}. It says how"
                " many of the keys' first columns are the values."
            ) from None
        if isinstance(value_dim, bool) or not 0 < value_dim <= self.dim:
            raise ValueError(f"value_dim must be from 1 to the keys' dim, {self.dim}, but got {value_dim}.")

    def set_mask_among_queries(self, mask: Any) -> None:
        """Follows `set_lengths`. Kernels get a mask over all keys, in which the earlier ones are seen."""
        mask = self._per_score("mask", arguments.array("mask", mask, jnp.bool_, _MASK_ADVICE), "queries")
        first_new = self.inputs["key_lengths"] - self.inputs.get("query_lengths", self.queries)

        def over_keys(mask: jax.Array, first_new: jax.Array) -> jax.Array:
            new = lax.broadcasted_iota(jnp.int32, (1, 1, 1, self.keys), 3) - first_new
            return (new < 0) | jnp.take_along_axis(mask, jnp.maximum(new, 0), 3, mode="clip")

        placement = jax.typeof(first_new).sharding
        self.inputs["mask"] = left_to_compiler(over_keys, placement, mask, first_new)

    @staticmethod
    def _padded_shape(query: tuple[int, ...], table: tuple[int, ...]) -> tuple[int, ...]:
        if len(query) < 3 or not table or table[:-1] != query[:-3]:
            raise ValueError(
                "query must be [batch, queries, heads, dim] and page_table [batch, pages_per_sequence], but"
                f" they have shapes {query} and {table}. For one token per sequence, pass query[:, None]."
                " For all sequences' tokens end to end, pass query_starts."
            )
        return query

    def _set_cache(self, name: str, x: jax.Array | Quantized) -> int:
        """Returns how many columns share a scale."""
        if not isinstance(x, Quantized):
            # A pool is rounded as it is read. Rounding it here would copy every page at every step.
            stays = "page_table" in self.inputs and self.dtype.itemsize > 1
            self.inputs[name] = _with_four_axes(x if stays else rounded(x, self.compute_dtype))
            return 0
        scale = spread(x.scale.astype(jnp.float32), x.block_shape, (*x.shape[:-1], x.scale.shape[-1]))
        if math.prod(scale.shape[:-3]) != 1:
            scale = jnp.broadcast_to(scale, (*x.shape[:-3], *scale.shape[-3:]))
        self.inputs |= {name: _with_four_axes(x.values), f"{name}_scale": _with_four_axes(scale)}
        return jax.core.min_dim(x.block_shape[-1], x.shape[-1])


class MixedCall(CachedCall):
    """A paged call whose query is [tokens, heads, dim]."""

    def finish(self) -> tuple[MixedAttention, Arrays]:
        return MixedAttention(operands=describe_operands(self.inputs), **self.options), self.inputs

    def main_operand(self, x: jax.Array) -> jax.Array:
        return rounded(x, self.compute_dtype)[None]

    def set_mask_among_queries(self, mask: Any) -> None:
        mask, full = arguments.array("mask", mask, jnp.bool_, _MASK_ADVICE), (self.heads, *[self.queries] * 2)
        if not broadcasts(mask.shape, full):
            raise ValueError(
                f"With query_starts, mask must broadcast to [heads, tokens, tokens] = {full}, but has shape"
                f" {mask.shape}."
            )
        self.inputs["mask"] = lax.expand_dims(mask, range(4 - mask.ndim))

    @staticmethod
    def _padded_shape(query: tuple[int, ...], table: tuple[int, ...]) -> tuple[int, ...]:
        if len(query) != 3 or len(table) != 2:
            raise ValueError(
                "With query_starts, query must be [tokens, heads, dim] and page_table"
                f" [batch, pages_per_sequence], but they have shapes {query} and {table}."
            )
        return table[0], *query


def owned_rows(
    query_starts: Any, query_seq_lengths: Any, batch: int, tokens: int
) -> tuple[jax.Array, jax.Array]:
    """Each sequence's first row and its count of rows. Traced starts are forced into order and into range."""
    if query_seq_lengths is not None:
        raise ValueError("query_starts says how many rows each sequence has. Leave query_seq_lengths out.")
    starts = arguments.positions("query_starts", query_starts)
    if starts.shape != (batch + 1,):
        raise ValueError(
            f"query_starts must have shape [batch + 1] = ({batch + 1},), but has shape {starts.shape}."
        )
    if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(query_starts)):
        known = np.asarray(query_starts)
        is_past_the_end = not is_symbolic(tokens) and int(known[-1]) > tokens
        if known[0] < 0 or (known[1:] < known[:-1]).any() or is_past_the_end:
            raise ValueError(f"query_starts must be sorted, and from 0 to the {tokens} rows, but is {known}.")
    # A running maximum. As a masked reduction it is one short kernel, where `lax.cummax` is two longer ones.
    starts, ahead = arguments.clip(gathered(starts, [0]), 0, tokens), lax.iota(jnp.int32, batch + 1)
    first = jnp.where(ahead[None] <= ahead[:-1, None], starts[None], 0).max(1)
    return first, jnp.maximum(starts[1:] - first, 0)


def stored(name: str, x: Any) -> jax.Array | Quantized:
    if isinstance(x, Quantized):
        return jax.tree.map(jnp.asarray, x.checked())
    return arguments.array(name, x, jnp.floating, "Give quantized values their scale with pk.Quantized.")


def _with_four_axes(x: jax.Array) -> jax.Array:
    return x.reshape(math.prod(x.shape[:-3]), *(1, *x.shape)[-3:])


def _through_table(
    table: tuple[int, ...], key: tuple[int, ...], value: tuple[int, ...]
) -> dict[str, tuple[int, ...]]:
    """The shapes that keys and values would have if they were contiguous."""
    if len(key) != 4 or len(value) != 4 or key[:3] != value[:3] or 0 in key[:2]:
        raise ValueError(
            "key_pages and value_pages must be [pages, page_size, kv_heads, dim], alike in the first three"
            f" and with at least one slot, but have shapes {key} and {value}."
        )
    sequences = (*table[:-1], table[-1] * key[1])
    return {"key": (*sequences, *key[2:]), "value": (*sequences, *value[2:])}
