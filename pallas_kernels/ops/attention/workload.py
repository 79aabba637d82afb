"""A call of attention described by its sizes, and its result in plain JAX, for the tools."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.core.quantized import Quantized, quantize
from pallas_kernels.core.workload import Forward, Inputs, Workload
from pallas_kernels.ops.attention.api import flash_attention
from pallas_kernels.ops.attention.paged import paged_attention
from pallas_kernels.ops.attention.problem import MAIN_OPERANDS

SCORES_AT_ONCE = 1 << 26


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attention(Workload):
    """With fewer queries than keys, causal queries are the sequence's last tokens."""

    op: ClassVar[str] = "attention"
    example: ClassVar[str] = "batch=4,queries=4096,heads=16,dim=128,causal,backward"

    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    dim: int
    value_dim: int | None = None
    causal: bool = False
    window: int | None = None
    """A query sees this many keys, its own position the last."""
    radius: int | None = None
    """A query sees this many keys on each side of its own position."""
    soft_cap: float | None = None
    sinks: bool = False
    bias: bool = False
    """A bias of shape [1, heads, queries, keys]."""
    alibi: bool = False
    table: int | None = None
    """A `score_mod` adds a learned bias for each head and relative position, clipped to this distance."""
    documents: tuple[int, ...] = ()
    """Where each packed document starts."""
    dense_mask: bool = False
    """The documents are given as a mask, and not as segment ids."""
    uneven: bool = False
    """The sequences' lengths are uniform between a 32nd of `keys` and all of them."""
    offset_only: bool = False
    """The lengths reach the call only as a traced `query_offset`."""
    page_size: int | None = None
    """The cache is in shuffled pages."""
    prompts: int | None = None
    """The batch is mixed: so many sequences have `queries` new tokens, and the others have one."""
    latent: bool = False
    """The values are the first `value_dim` columns of the keys."""
    cache_dtype: str | None = None
    reproducible: bool = False
    tangent: bool = False
    """The result has the output's frozen tangent added to it, as in MeanFlow's loss."""

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"heads={self.heads} must be a multiple of kv_heads={self.kv_heads}.")
        if self.documents and self.queries != self.keys:
            raise ValueError("documents need as many queries as keys.")
        if self.radius and (self.looks_back or self.queries != self.keys):
            raise ValueError("radius needs as many queries as keys, and no causal, window or page_size.")
        if self.offset_only and not (
            self.uneven and self.causal and self.queries < self.keys and not self.page_size
        ):
            raise ValueError(
                "offset_only needs uneven, causal and fewer queries than keys, and no page_size."
            )
        if self.table and (self.alibi or self.queries != self.keys):
            raise ValueError("table needs as many queries as keys, and no alibi.")
        if self.dense_mask and not self.documents:
            raise ValueError("dense_mask needs documents.")
        if self.page_size and self.keys % self.page_size:
            raise ValueError(f"keys={self.keys} must be a multiple of page_size={self.page_size}.")
        if self.page_size and (self.backward or self.bias or self.documents):
            raise ValueError("page_size cannot go with backward, bias or documents.")
        if self.tangent and (self.page_size or self.cache_dtype):
            raise ValueError("tangent cannot go with page_size or cache_dtype.")
        if self.latent and not (self.page_size and self.value_dim and self.value_dim <= self.dim):
            raise ValueError("latent needs page_size, and a value_dim of at most dim.")
        if self.prompts and (self.uneven or not self.page_size or self.prompts > self.batch):
            raise ValueError("prompts needs page_size and a batch of at least that size, and no uneven.")

    @classmethod
    def implied_options(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"batch": 1, "keys": given.get("queries"), "kv_heads": given.get("heads")}

    @classmethod
    def built_in(cls, platform: str) -> list[Self]:
        training = functools.partial(cls, causal=True, backward=True)
        if platform == "cpu":
            return [training(batch=1, queries=1024, keys=1024, heads=4, kv_heads=4, dim=64, dtype="float32")]
        return [training(batch=4, queries=4096, keys=4096, heads=16, kv_heads=16, dim=128)]

    @property
    def out_shape(self) -> tuple[int, ...]:
        rows = (int(self.query_starts[-1]),) if self.prompts else (self.batch, self.queries)
        return *rows, self.heads, self.value_dim or self.dim

    @property
    def query_starts(self) -> np.ndarray:
        counts = np.where(np.arange(self.batch) < (self.prompts or 0), self.queries, 1)
        return np.append(0, np.cumsum(counts)).astype(np.int32)

    @property
    def parts(self) -> list[Self]:
        """A mixed batch as padded ones: its prompts, and the rest."""
        sizes = (self.prompts or 0, self.queries), (self.batch - (self.prompts or 0), 1)
        return [
            dataclasses.replace(self, prompts=None, batch=n, queries=queries) for n, queries in sizes if n
        ]

    def by_parts(self, attend: Callable[[Self, Inputs], jax.Array], inputs: Inputs) -> jax.Array:
        """A mixed batch's result, from a call for each of its `parts`."""
        first, results = 0, []
        for part in self.parts:
            own = {name: inputs[name][first : first + part.batch] for name in ("page_table", "lengths")}
            query = inputs["query"][self.query_starts[first] : self.query_starts[first + part.batch]]
            own["query"] = query.reshape(part.batch, part.queries, self.heads, self.dim)
            results.append(attend(part, inputs | own).reshape(-1, *self.out_shape[1:]))
            first += part.batch
        return jnp.concatenate(results)

    @property
    def lengths(self) -> np.ndarray:
        if not self.uneven:
            return np.full(self.batch, self.keys, np.int32)
        shortest = min(max(self.keys // 32, self.queries), self.keys - 1)
        return np.random.default_rng(0).integers(shortest, self.keys, self.batch, np.int32)

    @property
    def looks_back(self) -> bool:
        return self.causal or self.window is not None or self.page_size is not None

    @property
    def slopes(self) -> np.ndarray:
        return 2 ** (-8 * np.arange(1, self.heads + 1, dtype=np.float32) / self.heads)

    @property
    def segment_ids(self) -> np.ndarray:
        return np.searchsorted(self.documents, np.arange(self.keys), side="right").astype(np.int32)

    @property
    def offsets(self) -> np.ndarray:
        """The position of each sequence's first query."""
        ends_with_the_keys = self.page_size or (self.looks_back and self.queries < self.keys)
        return self.lengths - self.queries if ends_with_the_keys else np.zeros(self.batch, np.int32)

    def visible_keys(self) -> tuple[np.ndarray, np.ndarray]:
        """For each [batch, query], the first key that it sees and the one after the last."""
        lengths = self.lengths[:, None]
        position = np.arange(self.queries) + self.offsets[:, None]
        first, stop = np.zeros((self.batch, self.queries), np.int32), lengths + 0 * position
        if self.looks_back:
            stop = np.minimum(stop, position + 1)
        if self.window:
            first = np.maximum(first, position + 1 - self.window)
        if self.radius:
            first = np.maximum(first, position - self.radius)
            stop = np.minimum(stop, position + 1 + self.radius)
        if self.documents:
            edges = np.array([0, *self.documents, self.keys])
            first = np.maximum(first, edges[self.segment_ids])
            stop = np.minimum(stop, edges[self.segment_ids + 1])
        return first.astype(np.int32), np.maximum(first, stop).astype(np.int32)

    @property
    def flops(self) -> float:
        """Only visible scores count. The backward pass counts 2.5 times the forward, and a tangent twice."""
        if self.prompts:
            return sum(part.flops for part in self.parts)
        first, stop = self.visible_keys()
        scores = float(np.sum(stop - first, dtype=np.int64)) * self.heads
        return 2 * scores * (self.dim + self.out_shape[-1]) * (1 + 2.5 * self.backward + 2 * self.tangent)

    @property
    def bytes_moved(self) -> float:
        """Leaves out the keys and values that no query sees."""
        if self.prompts:
            return sum(part.bytes_moved for part in self.parts)
        first, stop = self.visible_keys()
        unseen = self.batch * self.keys - int(np.sum(stop.max(1) - first.min(1)))
        per_key = self.kv_heads * (self.dim + (0 if self.latent else self.out_shape[-1]))
        return super().bytes_moved - unseen * per_key * jnp.dtype(self.cache_dtype or self.dtype).itemsize

    def operands(self, noise: jax.Array) -> Inputs:
        pages = self.batch * self.keys // (self.page_size or self.keys)
        cache = (pages, self.page_size or self.keys, self.kv_heads)
        inputs: Inputs = {
            "query": self._normal(noise, 0, (*self.out_shape[:-1], self.dim)),
            "key": self._normal(noise, 1, (*cache, self.dim)),
        }
        if not self.latent:
            inputs["value"] = self._normal(noise, 2, (*cache, self.out_shape[-1]))
        if self.cache_dtype:
            cached = inputs.keys() - {"query"}
            inputs |= {name: quantize(inputs[name], self.cache_dtype, [None] * 4) for name in cached}
        if self.tangent:
            for number, name in enumerate(MAIN_OPERANDS, start=6):
                inputs[f"{name}_tangent"] = self._normal(noise, number, inputs[name].shape)
        if self.prompts:
            inputs["query_starts"] = jnp.asarray(self.query_starts)
        if self.page_size:
            order = np.random.default_rng(0).permutation(pages).astype(np.int32)
            inputs["page_table"] = jnp.asarray(order.reshape(self.batch, -1))
        if self.uneven or self.page_size:
            inputs["lengths"] = jnp.asarray(self.lengths)
        if self.bias:
            inputs["bias"] = self._normal(noise, 3, (1, self.heads, self.queries, self.keys))
        if self.table:
            inputs["table"] = self._normal(noise, 5, (self.heads, 2 * self.table + 1)).astype(jnp.float32)
        if self.sinks:
            inputs["sinks"] = self._normal(noise, 4, (self.heads,)).astype(jnp.float32)
        if self.documents:
            ids = jnp.broadcast_to(self.segment_ids, (self.batch, self.keys))
            mask = ids[:, None, :, None] == ids[:, None, None, :]
            inputs |= {"mask": mask} if self.dense_mask else {"segment_ids": ids}
        return inputs

    def program(self, forward: Forward) -> Callable[[Inputs], Inputs]:
        def with_tangent(inputs: Inputs) -> jax.Array:
            primals = {name: inputs[name] for name in MAIN_OPERANDS}
            tangents = {name: inputs[f"{name}_tangent"] for name in MAIN_OPERANDS}
            out, tangent = jax.jvp(lambda moving: forward(inputs | moving), (primals,), (tangents,))
            return out + lax.stop_gradient(tangent)

        return super().program(with_tangent if self.tangent else forward)

    def forward(self, inputs: Inputs, implementation: str | None = None) -> jax.Array:
        main: tuple[Any, Any, Any]
        main, lengths = (inputs["query"], inputs["key"], inputs.get("value")), inputs.get("lengths")
        options: dict[str, Any] = {
            "local_window_size": (self.window - 1, 0) if self.window else self.radius,
            "logits_soft_cap": self.soft_cap,
            "sinks": inputs.get("sinks"),
            "reproducible": self.reproducible,
            "implementation": implementation,
        }
        if self.alibi:
            slopes = jnp.asarray(self.slopes)
            options["score_mod"] = lambda score, _, head, row, column: (
                score + slopes[head] * (column - row).astype(jnp.float32)
            )
        if reach := self.table:
            options["score_mod"] = lambda score, _, head, row, column: (
                score + inputs["table"][head, jnp.clip(column - row, -reach, reach) + reach]
            )
        if self.page_size:
            options["query_starts"] = inputs.get("query_starts") if self.prompts else None
            options["value_dim"] = self.value_dim if self.latent else None
            return paged_attention(*main, inputs["page_table"], inputs["lengths"], **options)
        if self.looks_back and self.queries < self.keys:
            options["query_offset"] = (self.keys if lengths is None else lengths) - self.queries
        return flash_attention(
            *main,
            inputs.get("bias"),
            inputs.get("mask"),
            is_causal=self.causal,
            key_value_seq_lengths=None if self.offset_only else lengths,
            segment_ids=inputs.get("segment_ids"),
            forward_mode=self.tangent,
            **options,
        )


def expected(call: Attention, inputs: Inputs) -> jax.Array:
    """Works through the queries in chunks, so that it fits in memory at any size."""
    if call.prompts:
        return call.by_parts(expected, inputs)
    rows = int(np.clip(SCORES_AT_ONCE // (call.batch * call.heads * call.keys), 1, call.queries))
    chunks = -(-call.queries // rows)
    # The last chunk repeats the last row, whose copies are cut off again below.
    indices = np.minimum(np.arange(chunks * rows), call.queries - 1).reshape(chunks, rows)
    attend = jax.checkpoint(functools.partial(_attend, call, contiguous(call, inputs)))
    out = lax.map(attend, jnp.asarray(indices, jnp.int32))
    return jnp.moveaxis(out, 0, 1).reshape(call.batch, -1, *call.out_shape[2:])[:, : call.queries]


def by_hand(call: Attention, inputs: Inputs) -> jax.Array:
    """As a JAX user writes it: all the scores at once, and their softmax in float32."""
    if call.prompts:
        return call.by_parts(by_hand, inputs)
    cache = {name: x.dequantize(call.dtype) for name, x in inputs.items() if isinstance(x, Quantized)}
    return _attend(call, contiguous(call, inputs | cache), slice(None))


def contiguous(call: Attention, inputs: Inputs) -> Inputs:
    key, value = inputs["key"], inputs["key"][..., : call.value_dim] if call.latent else inputs["value"]
    if call.page_size:
        key, value = (
            x[inputs["page_table"]].reshape(call.batch, call.keys, *x.shape[2:]) for x in (key, value)
        )
    return inputs | {"key": key, "value": value}


def _attend(call: Attention, inputs: Inputs, rows: jax.Array | slice) -> jax.Array:
    """Some rows of the result, for every sequence and head."""
    grouped = (call.kv_heads, call.heads // call.kv_heads)
    query = inputs["query"][:, rows].reshape(call.batch, -1, *grouped, call.dim)
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", query, inputs["key"]).astype(jnp.float32) * call.dim**-0.5
    scores = scores.reshape(call.batch, call.heads, -1, call.keys)
    column = jnp.arange(call.keys, dtype=jnp.int32).reshape(1, 1, 1, -1)
    if call.soft_cap:
        scores = call.soft_cap * jnp.tanh(scores / call.soft_cap)
    if call.bias:
        scores += inputs["bias"][:, :, rows].astype(jnp.float32)
    row = jnp.arange(call.queries, dtype=jnp.int32)[rows].reshape(1, 1, -1, 1)
    if call.table:
        scores += inputs["table"][None, :, jnp.clip(column - row, -call.table, call.table)[0, 0] + call.table]
    if call.alibi:
        position = row + call.offsets.reshape(-1, 1, 1, 1) if call.offsets.any() else row
        scores += call.slopes.reshape(1, -1, 1, 1) * (column - position).astype(jnp.float32)
    edges = call.visible_keys()
    first, stop = (jnp.asarray(edge)[:, rows][:, None, :, None] for edge in edges)
    scores = jnp.where((first <= column) & (column < stop), scores, -jnp.inf)
    has_empty_rows = np.equal(*edges).any()
    summed = jnp.where(first == stop, 0, scores) if has_empty_rows else scores
    log_sum = jax.nn.logsumexp(summed, axis=-1, keepdims=True)
    if call.sinks:
        log_sum = jnp.logaddexp(log_sum, inputs["sinks"].reshape(1, -1, 1, 1))
    weights = jnp.exp(scores - log_sum).reshape(call.batch, *grouped, -1, call.keys)
    out = jnp.einsum("bhgqk,bkhd->bqhgd", weights.astype(query.dtype), inputs["value"])
    return out.reshape(call.batch, -1, *call.out_shape[2:])
