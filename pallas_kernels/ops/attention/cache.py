"""Attention over a KV cache that is paged, quantized or both.

It is an operation of its own, so that a kernel which knows nothing of caches is never offered one. Besides
the operands of `AttentionProblem` it may have:
    page_table                int32 [batch, pages per sequence]. Key and value are then
                              [pages, page size, kv heads, dim or value dim], and there are `key_lengths`.
    key_scale, value_scale    float32, with the axes of key and value. Each of the first three has their
                              size or 1, and the last has an entry for each block of `scale_blocks` columns.
    query_rows                int32 [batch, 1, 1, 1], only for a part of a mixed batch. The array of
                              queries is then [1, tokens, heads, dim], and each sequence's start at this row.
"""

import dataclasses
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.core import quantized
from pallas_kernels.core.padding import pad_to
from pallas_kernels.core.problem import Arrays, Specs, bytes_of
from pallas_kernels.dispatch.sharding import gathered
from pallas_kernels.ops.attention import visibility
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.attention.softmax import rounded

CACHED = ("key", "value")
STORAGE = ("page_table", "key_scale", "value_scale")
_PLAIN_PAGE = 128


@dataclasses.dataclass(frozen=True, kw_only=True)
class CachedAttention(AttentionProblem):
    operation: ClassVar[str] = "cached_attention"

    scale_blocks: tuple[int, int] = (0, 0)
    """How many columns of key and of value share a scale; 0 where there is none."""
    latent_dim: int = 0
    """If set, value is the same array as key, and so many of its first columns count."""

    @property
    def value_dim(self) -> int:
        return self.latent_dim or super().value_dim

    @property
    def keys(self) -> int:
        return super().keys * (self.inputs["page_table"].shape[1] if self.has("page_table") else 1)

    @property
    def auxiliary_operands(self) -> Specs:
        return {name: spec for name, spec in super().auxiliary_operands.items() if name not in STORAGE}

    def axes(self, name: str) -> tuple[str | None, ...]:
        if name == "page_table":
            return ("batch", None)
        if name.removesuffix("_scale") in CACHED:
            return (None if self.has("page_table") else "batch", None, "heads", None)
        return super().axes(name)

    def broadcasts(self, name: str) -> bool:
        return name.endswith("_scale") or super().broadcasts(name)

    @property
    def is_consistent(self) -> bool:
        scales = (spec for name, spec in self.operands if name.endswith("_scale"))
        return super().is_consistent and all(spec.shape[2] in (1, self.kv_heads) for spec in scales)

    @property
    def bytes_moved(self) -> float:
        """Of a pool, only as many pages as the table can name."""
        named = self._resized(plain(self))
        twice = (x for name, x in named.operands if self.latent_dim and name in ("value", "value_scale"))
        return super(CachedAttention, named).bytes_moved - sum(map(bytes_of, twice))

    def signature(self) -> dict[str, int | str | bool]:
        signature = super().signature() | ({"page_size": page_size(self)} if self.has("page_table") else {})
        for name, block in zip(CACHED, self.scale_blocks, strict=True):
            if block:
                per_token = " per token" if varies_by_token(self, name) else ""
                signature[f"{name}_format"] = f"{self.inputs[name].dtype.name}/{block}{per_token}"
            elif self.inputs[name].dtype != self.dtype:
                signature[f"{name}_format"] = self.inputs[name].dtype.name
        return signature | ({"latent": True} if self.latent_dim else {})

    def bucketed(self) -> Self:
        return self._resized(plain(self).bucketed())

    def as_ranked(self) -> Self:
        return self._resized(plain(self).as_ranked()) if self.has_fixed_bits else self

    def _resized(self, like: AttentionProblem) -> Self:
        """This kind of cache around a problem of another batch and length, with no spare pages."""
        operands, batch = dict(like.inputs), like.inputs["key"].shape[0]
        leading = (batch, like.keys)
        if size := page_size(self):
            pages = -(-like.keys // size)
            operands["page_table"] = jax.ShapeDtypeStruct((batch, pages), jnp.int32)
            leading = (batch * pages, size)
        for name, spec in self.operands:
            if name.removesuffix("_scale") in CACHED:
                sizes = zip(spec.shape, leading, strict=False)
                shape = [1 if old == 1 and name not in CACHED else new for old, new in sizes]
                operands[name] = jax.ShapeDtypeStruct((*shape, *spec.shape[2:]), spec.dtype)
        return dataclasses.replace(self.with_operands(operands), offset=like.offset)


def page_size(problem: AttentionProblem) -> int:
    """0 if the cache is contiguous."""
    return problem.inputs["key"].shape[1] if problem.has("page_table") else 0


def is_latent(problem: AttentionProblem) -> bool:
    return isinstance(problem, CachedAttention) and problem.latent_dim > 0


def stored_names(problem: AttentionProblem) -> tuple[str, ...]:
    """The arrays that a kernel has to load."""
    return CACHED[:1] if is_latent(problem) else CACHED


def varies_by_token(problem: AttentionProblem, name: str) -> bool:
    """Whether the scale of "key" or "value" may change within one sequence and head."""
    if not problem.has(f"{name}_scale"):
        return False
    first, second, *_ = problem.inputs[f"{name}_scale"].shape
    return second > 1 or (first > 1 and problem.has("page_table"))


def other_dtype_reason(problem: AttentionProblem) -> str | None:
    """Why a kernel that multiplies pages as they are stored cannot take the problem."""
    for name in CACHED:
        if not problem.has(f"{name}_scale") and (stored := problem.inputs[name].dtype) != problem.dtype:
            return f"it computes in {problem.dtype}, but {name}_pages is {stored}; convert the cache once"
    return None


def plain(problem: AttentionProblem) -> AttentionProblem:
    """The same attention on contiguous keys and values of the query's dtype."""
    if not isinstance(problem, CachedAttention):
        return problem
    operands = {name: spec for name, spec in problem.operands if name not in STORAGE}
    for name, dim in zip(CACHED, (problem.dim, problem.value_dim), strict=True):
        shape = (problem.batch, problem.keys, problem.kv_heads, dim)
        operands[name] = jax.ShapeDtypeStruct(shape, problem.dtype)
    return problem.as_type(AttentionProblem).with_operands(operands)


def unpack(problem: AttentionProblem, inputs: Arrays) -> Arrays:
    """The inputs of `plain(problem)`: a copy of the whole cache."""
    if not isinstance(problem, CachedAttention):
        return inputs
    positions = lax.iota(jnp.int32, problem.keys)[None]
    unpacked = {name: read(problem, inputs, name, positions, problem.dtype) for name in CACHED}
    return {name: x for name, x in inputs.items() if name not in STORAGE} | unpacked


def repaged[P: CachedAttention](problem: P) -> P:
    """The same attention on pages of the query's dtype, and of a size that every kernel reads in place."""
    specs = jax.eval_shape(lambda inputs: repage(problem, inputs), problem.inputs)
    return dataclasses.replace(problem, scale_blocks=(0, 0)).with_operands(specs)


def repage(problem: CachedAttention, inputs: Arrays) -> Arrays:
    """The inputs of `repaged(problem)`: a copy of the whole cache."""
    pages = -(-problem.keys // _PLAIN_PAGE)
    positions = lax.iota(jnp.int32, pages * _PLAIN_PAGE)[None]
    copied = {name: x for name, x in inputs.items() if name not in STORAGE}
    for name in CACHED:
        x = read(problem, inputs, "key" if problem.latent_dim else name, positions, problem.dtype)
        copied[name] = x.reshape(-1, _PLAIN_PAGE, *x.shape[2:])
    copied["page_table"] = lax.iota(jnp.int32, problem.batch * pages).reshape(problem.batch, pages)
    if problem.has("mask") and not problem.has("query_starts"):
        copied["mask"] = pad_to(inputs["mask"], 3, _PLAIN_PAGE)
    return copied


def copied(problem: AttentionProblem) -> AttentionProblem:
    """For a kernel that cannot read this cache in place. A latent one stays latent, as it is too wide."""
    return repaged(problem) if isinstance(problem, CachedAttention) and problem.latent_dim else plain(problem)


def copy(problem: AttentionProblem, inputs: Arrays) -> Arrays:
    """The inputs of `copied(problem)`."""
    if isinstance(problem, CachedAttention) and problem.latent_dim:
        return repage(problem, inputs)
    return unpack(problem, inputs)


def read(
    problem: CachedAttention, inputs: Arrays, name: str, positions: jax.Array, dtype: jnp.dtype
) -> jax.Array:
    """Keys or values at `positions` [batch or 1, count], as [batch, count, kv heads, dim].

    Where no query sees one it is zero, whatever the cache or the page table hold there.
    """
    if name == "value" and problem.latent_dim:
        return read(problem, inputs, "key", positions, dtype)[..., : problem.latent_dim]
    low, high = visibility.key_range(problem, lambda operand: inputs[operand].reshape(-1, 1))
    is_seen = ((low <= positions) & (positions < high))[..., None, None]
    outer, inner = lax.iota(jnp.int32, problem.batch)[:, None], positions
    if size := page_size(problem):
        outer, inner = _take(inputs["page_table"], outer, positions // size), positions % size

    if not problem.has(f"{name}_scale"):
        return jnp.where(is_seen, rounded(_take(inputs[name], outer, inner), problem.dtype).astype(dtype), 0)
    values, scale = (
        jnp.where(is_seen, _take(inputs[each], outer, inner).astype(problem.score_dtype), 0)
        for each in (name, f"{name}_scale")
    )
    block = (1, 1, 1, problem.scale_blocks[CACHED.index(name)])
    return quantized.dequantize(values, scale, block, dtype)


def _take(x: jax.Array, outer: jax.Array, inner: jax.Array) -> jax.Array:
    """Indices are clamped, which also broadcasts an axis of size 1."""
    x, outer, inner = (gathered(each, (0, 1)) for each in (x, outer, inner))
    # JAX cannot infer it where `vmap` maps the indices, and not `x`, over an explicit mesh axis.
    sharding = jax.typeof(x).sharding
    placement = sharding if sharding.mesh.explicit_axes else None
    return x.at[outer, inner].get(mode="clip", wrap_negative_indices=False, out_sharding=placement)
