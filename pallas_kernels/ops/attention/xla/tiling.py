"""Cuts a problem into blocks that span every batch element and head."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.core.problem import Arrays, is_symbolic
from pallas_kernels.dispatch.sharding import vary_together
from pallas_kernels.ops.attention import plan, visibility
from pallas_kernels.ops.attention.problem import (
    FEW_QUERIES,
    MAIN_OPERANDS,
    OUTPUT,
    STATISTICS,
    AttentionProblem,
)


@dataclasses.dataclass(frozen=True)
class Config:
    block_q: int
    block_k: int

    def blocking(self, problem: AttentionProblem) -> visibility.Blocking:
        if problem.has_fixed_bits and not problem.is_symbolic:  # Padding must not move a block's edges.
            queries = problem.queries if problem.queries <= FEW_QUERIES else self.block_q
            return visibility.Blocking(queries, self.block_k)
        return visibility.Blocking(_even(problem.queries, self.block_q), _even(problem.keys, self.block_k))


def _even(size: int, limit: int) -> int:
    """Equal blocks of at most `limit`, so that 577 tokens pad to 600 and not to 768."""
    if is_symbolic(size):
        return limit
    count = -(-size // limit)
    return size if count == 1 else -(-size // (8 * count)) * 8


def _rounded_up(block: int, multiple: int, size: int) -> int:
    """A single block needs no padding."""
    return block if multiple == 1 or block >= size else block + -block % multiple


@dataclasses.dataclass(frozen=True)
class Block:
    """Scores as [batch, heads, queries, keys]."""

    arrays: Arrays
    queries: int
    keys: int
    row: jax.Array | int
    column: jax.Array | int

    def query_index(self) -> jax.Array:
        return self.row * self.queries + lax.broadcasted_iota(jnp.int32, (1, 1, self.queries, 1), 2)

    def key_index(self) -> jax.Array:
        return self.column * self.keys + lax.broadcasted_iota(jnp.int32, (1, 1, 1, self.keys), 3)

    def read(self, operand: str) -> jax.Array:
        return self.arrays[operand]


class Tiling:
    """Cut arrays are [rows or 1, columns or 1, batch, heads, ...], where a row is a block of queries."""

    narrows = False
    """Whether `multiply` rounds its operands to the problem's dtype."""

    def __init__(self, problem: AttentionProblem, config: Config, inputs: Arrays, multiple: int = 1) -> None:
        """Blocks start at a `multiple` of both positions."""
        self.problem = dataclasses.replace(
            problem,
            score_mod=problem.score_mod and problem.score_mod.for_autodiff(),
            mask_mod=problem.mask_mod and problem.mask_mod.for_autodiff(),
        )
        self.inputs = inputs
        even = config.blocking(problem)
        self.blocking = visibility.Blocking(
            _rounded_up(even.queries, multiple, problem.queries),
            _rounded_up(even.keys, multiple, problem.keys),
        )
        self.rows = -(-problem.queries // self.blocking.queries)
        self.columns = -(-problem.keys // self.blocking.keys)
        self.dtype = problem.score_dtype

    def live_blocks(self) -> jax.Array:
        """[rows, columns]: whether a block has a visible score in any batch element or head."""
        span = visibility.span(self.problem, self.inputs, self.blocking)
        some, _ = plan.classify(self.problem, self.inputs, self.blocking, span)
        return _in_any_mapped(some.any((0, 1)))

    def visits(self) -> tuple[jax.Array, Callable[[jax.Array, jax.Array], jax.Array]]:
        """Each row's count of live blocks, and the column of a row's visit."""
        if not self.problem.is_symbolic and self.rows == self.columns == 1:
            # A loop of traced length would wait for the host, to skip at most this one block.
            return jnp.ones(1, jnp.int32), lambda row, visit: visit
        if plan.has_few_blocks(self.problem, self.blocking) or plan.lists_blocks(self.problem, self.blocking):
            is_live = self.live_blocks()
            order = jnp.argsort(~is_live, dtype=jnp.int32)
            return is_live.sum(-1, dtype=jnp.int32), lambda row, visit: order[row, visit]
        span = plan.tight_span(self.problem, self.inputs, self.blocking)
        first = jnp.where(span.first < span.stop, span.first, self.columns).min((0, 1)).astype(jnp.int32)
        return jnp.maximum(
            span.stop.max((0, 1)).astype(jnp.int32) - first, 0
        ), lambda row, visit: first[row] + visit

    def cut(self, arrays: Arrays) -> dict[str, jax.Array]:
        return {name: self._cut(name, x) for name, x in arrays.items()}

    def _cut(self, name: str, x: jax.Array) -> jax.Array:
        if name in ("key", "value"):
            x = self._zero_past("key_lengths", x).swapaxes(1, 2)
            return _split(x, 2, self.blocking.keys)[None]
        if name in (*MAIN_OPERANDS, *OUTPUT):
            x = self._zero_past("query_lengths", x).swapaxes(1, 2)
            return _split(x, 2, self.blocking.queries)[:, None]
        if name == "bias":
            # XLA would drop a constant zero, and then fuse the scale as `scores.unfused` forbids.
            x = lax.optimization_barrier(x)
        x = x[..., None] if name in STATISTICS else x
        for block in (self.blocking.keys, self.blocking.queries):
            x = x[None] if x.shape[3] == 1 else _split(x, 3, block)
        return x

    def _zero_past(self, lengths: str, x: jax.Array) -> jax.Array:
        """A weight of zero would not stop a NaN there."""
        if lengths not in self.inputs:
            return x
        index = lax.broadcasted_iota(jnp.int32, (1, x.shape[1], 1, 1), 1)
        return jnp.where(index < self.inputs[lengths], x, 0)

    def block(self, cut: Arrays, row: jax.Array | int, column: jax.Array | int) -> Block:
        return Block(take(cut, row, column), self.blocking.queries, self.blocking.keys, row, column)

    def join(self, by_row: Arrays) -> dict[str, jax.Array]:
        """From [rows, batch, heads, queries, width] to the layouts of the forward pass's outputs."""
        joined = {}
        for name, x in by_row.items():
            x = jnp.moveaxis(x, 0, 2).reshape(*x.shape[1:3], self.rows * x.shape[3], x.shape[4])
            x = _resized(x, 2, self.problem.queries)
            joined[name] = x.swapaxes(1, 2) if name in OUTPUT else x[..., 0]
        return joined

    def per_row(self, width: int, fill: float = 0.0) -> jax.Array:
        """A loop's first value, with the type that it will have inside `shard_map`."""
        shape = (self.problem.batch, self.problem.heads, self.blocking.queries, width)
        return vary_together((jnp.full(shape, fill, self.dtype), self.inputs["query"]))[0]

    def dots(self, query: jax.Array, key: jax.Array) -> jax.Array:
        return self._product(query, key, contracted=3)

    def dots_again(self, query: jax.Array, key: jax.Array) -> jax.Array:
        """With the bits of the forward pass, which for fixed bits takes one sequence at a time."""
        problem = self.problem
        if problem.is_symbolic or not problem.has_fixed_bits or problem.queries <= FEW_QUERIES:
            return self.dots(query, key)
        return lax.map(lambda own: self.dots(own[0][None], own[1][None])[0], (query, key))

    def weigh(self, weights: jax.Array, value: jax.Array) -> jax.Array:
        return self._product(weights, value, contracted=2)

    def as_multiplied(self, x: jax.Array) -> jax.Array:
        """Rows of float32, rounded as a product's operand is on this chip."""
        identity = jnp.eye(x.shape[-1], dtype=x.dtype)
        return lax.dot_general(x, identity, (((3,), (0,)), ((), ())), self.problem.precision)

    def grouped(self, x: jax.Array) -> jax.Array:
        """A group's heads are rows of one product."""
        (batch, _, queries, width), kv_heads, group = x.shape, self.problem.kv_heads, self.problem.group
        # Where `vmap` maps an explicit mesh axis, JAX lets a reshape split or merge, but not do both.
        return x.reshape(batch, kv_heads, group, queries, width).reshape(batch, kv_heads, -1, width)

    def multiply(self, lhs: jax.Array, rhs: jax.Array, summed: tuple[int, int]) -> jax.Array:
        """For each batch element and key head. 16-bit operands widen exactly, even as TF32."""
        numbers: Any = (((summed[0],), (summed[1],)), ((0, 1), (0, 1)))
        precision = self.problem.precision or "default"
        return lax.dot_general(lhs.astype(self.dtype), rhs.astype(self.dtype), numbers, precision)

    def _product(self, lhs: jax.Array, rhs: jax.Array, contracted: int) -> jax.Array:
        (batch, heads, queries, _), kv_heads, group = lhs.shape, self.problem.kv_heads, self.problem.group
        product = self.multiply(self.grouped(lhs), rhs, (3, contracted))
        return product.reshape(batch, kv_heads, group, queries, -1).reshape(batch, heads, queries, -1)


@jax.custom_batching.custom_vmap
def _in_any_mapped(is_live: jax.Array) -> jax.Array:
    """Blocks span what `vmap` adds too. A mapped condition would skip none, and has no transpose."""
    return is_live


@_in_any_mapped.def_vmap
def _over_mapped_axis(size: int, is_mapped: Any, is_live: jax.Array) -> tuple[jax.Array, bool]:
    return _in_any_mapped(is_live.any(0)), False


def _split(x: jax.Array, axis: int, block: int) -> jax.Array:
    """Cuts `axis` into blocks, along a new first axis."""
    size = x.shape[axis]
    if size == block:
        return x[None]
    count = -(-size // block)
    x = _resized(x, axis, count * block)
    return jnp.moveaxis(x.reshape(*x.shape[:axis], count, block, *x.shape[axis + 1 :]), axis, 0)


def _resized(x: jax.Array, axis: int, size: int) -> jax.Array:
    """Pads or cuts the end of `axis`. Unlike a slice, this need not know which of two sizes is larger."""
    ends = [(0, size - old if i == axis else 0, 0) for i, old in enumerate(x.shape)]
    return lax.pad(x, jnp.zeros((), x.dtype), ends)


def take(cut: Arrays, row: jax.Array | int, column: jax.Array | int) -> dict[str, jax.Array]:
    return {name: _take(_take(x, row), column) for name, x in cut.items()}


def take_row(cut: Arrays, row: jax.Array) -> dict[str, jax.Array]:
    """The same, cut for this row alone. XLA would not move the slices out of a loop over the columns."""
    return {name: _take(x, row)[None] for name, x in cut.items()}


def add_at(cut: Arrays, row: jax.Array | int, column: jax.Array | int, parts: Arrays) -> dict[str, jax.Array]:
    """The transpose of `take`, in place."""

    def add(x: jax.Array, part: jax.Array) -> jax.Array:
        corner = [jnp.int32(0 if size == 1 else at) for at, size in zip((row, column), x.shape, strict=False)]
        total = (_take(_take(x, row), column) + part)[None, None]
        corner += [jnp.int32(0)] * part.ndim
        return lax.dynamic_update_slice(x, total, corner, allow_negative_indices=False)

    return {name: add(x, parts[name]) if name in parts else x for name, x in cut.items()}


def _take(x: jax.Array, index: jax.Array | int) -> jax.Array:
    return (
        x[0]
        if x.shape[0] == 1
        else lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)
    )
