"""A block of scores inside a Triton kernel, and the rows of the main operands that meet in it."""

import dataclasses
import functools
import operator
from collections.abc import Collection, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.backends import triton
from pallas_kernels.backends.triton import SMALLEST_BLOCK, Index, Multiplier, Position, Refs
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.precision import to_tf32
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention import scores, softmax, visibility
from pallas_kernels.ops.attention.backward import ROWS
from pallas_kernels.ops.attention.cache import CACHED, CachedAttention
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.attention.triton import cached
from pallas_kernels.ops.attention.visibility import Blocking, SizedByBlocking

type Pieces = tuple[jax.Array, ...]
"""Rows of a main operand, cut along the head dim by `piece_widths`."""

_AXES = ("batch", "head", "query", "key")


def piece_widths(dim: int) -> tuple[int, ...]:
    """Triton's blocks are powers of two. Two pieces make 80 or 192 exactly, where one would be 128 or 256."""
    whole = max(SMALLEST_BLOCK, pl.next_power_of_2(dim))
    rest = max(SMALLEST_BLOCK, pl.next_power_of_2(max(dim - whole // 2, 1)))
    return (whole // 2, rest) if rest < whole // 2 else (whole,)


def _columns(dim: int) -> list[Index]:
    widths = piece_widths(dim)
    return [Index.block(sum(widths[:i]) // width, width, 1, dim) for i, width in enumerate(widths)]


def zeros(rows: int, dim: int) -> Pieces:
    return tuple(jnp.zeros((rows, width), jnp.float32) for width in piece_widths(dim))


def load_vector(ref: triton.Ref, *positions: Position) -> Pieces:
    return tuple(triton.load(ref, *positions, columns) for columns in _columns(ref.shape[-1]))


def store_rows(ref: triton.Ref, pieces: Sequence[jax.Array], *positions: Position) -> None:
    for piece, columns in zip(pieces, _columns(ref.shape[-1]), strict=True):
        triton.store(ref, piece, *positions, columns)


def multiplier(problem: AttentionProblem, chip: Chip) -> Multiplier:
    """Three bfloat16 parts hold all of a float32, and six products of them keep to the tensor cores."""
    return Multiplier.of(chip, problem.dtype, problem.precision or "default", highest="BF16_BF16_F32_X6")


@dataclasses.dataclass(frozen=True)
class SoftmaxLayout(softmax.Layout):
    """A value per row is a vector, which Triton can lay out to suit its users."""

    multiply: Multiplier

    def max(self, block: jax.Array) -> jax.Array:
        return block.max(1)

    def sum(self, block: jax.Array) -> jax.Array:
        return block.sum(1)

    def spread(self, per_row: jax.Array, like: jax.Array) -> jax.Array:
        return per_row[:, None] if like.ndim > per_row.ndim else per_row

    def exp2(self, x: jax.Array) -> jax.Array:
        """CUDA's own spends three more instructions on each score, to keep weights below 2^-126."""
        return triton.ptx("ex2.approx.ftz.f32", x) if triton.runs_ptx(self.multiply.chip) else jnp.exp2(x)

    def as_multiplied(self, x: jax.Array) -> jax.Array:
        """Float32 that is rounded as an operand of the products."""
        return self.rounded(self.multiply.operand(x).astype(jnp.float32), self.multiply.narrowed)


def rounded(multiply: Multiplier, x: jax.Array) -> jax.Array:
    """In plain JAX, what a product keeps of an operand."""
    if multiply.algorithm == "TF32_TF32_F32":
        return to_tf32(x)
    return x if x.itemsize == 2 else softmax.ArrayLayout().rounded(x, multiply.narrowed)


@dataclasses.dataclass(frozen=True)
class Block(SizedByBlocking):
    """The `Block` of the visibility and score modules. Its rows are the side that `blocking` tiles."""

    problem: AttentionProblem
    blocking: Blocking
    multiply: Multiplier
    refs: Refs
    batch: jax.Array
    head: Position
    """An index where the rows are of several heads."""
    kv_head: jax.Array
    query: Index
    key: Index
    held: Arrays = dataclasses.field(default_factory=dict)
    """Auxiliary operands that were read before the loop."""

    def query_index(self) -> jax.Array:
        return self.query.spread(self.query.values)

    def key_index(self) -> jax.Array:
        return self.key.spread(self.key.values)

    def read(self, operand: str) -> jax.Array:
        if operand in self.held:
            return self.held[operand]
        return triton.load_shared(self.refs[operand], self.batch, self.head, self.query, self.key)

    def holding(self, moving: Collection[str]) -> Self:
        """Reads the auxiliary operands that are constant along the `moving` axes.

        Triton would not hoist these loads, and a load that waits for another is not prefetched.
        """
        held = {
            name: self.read(name)
            for name, spec in self.problem.auxiliary_operands.items()
            if all(spec.shape[_AXES.index(axis)] == 1 for axis in moving)
        }
        return dataclasses.replace(self, held=held)

    def moved(self, **positions: Any) -> Self:
        return dataclasses.replace(self, **positions)

    def at_keys(self, number: jax.Array, *, partial: bool) -> Self:
        """This tile of queries with a block of keys. A full block never passes the end of the keys."""
        if partial:
            return self.moved(key=Index.block(number, self.keys, 1, self.problem.keys))
        return self.moved(key=Index.span(number * self.keys, self.keys, 1))

    def load(self, name: str, *, partial: bool = True) -> Pieces:
        """Rows past a length are read as zeros, since a weight of zero would not stop a NaN."""
        if isinstance(self.problem, CachedAttention) and name in CACHED:
            return self._load_cached(self.problem, name, partial=partial)
        is_key = name in ("key", "value")
        rows, head = (self.key, self.kv_head) if is_key else (self.query, self.head)
        lengths = "key_lengths" if is_key else "query_lengths"
        if partial and self.problem.has(lengths):
            rows = rows.below(self.read(lengths))
        ref = self.refs[name]
        return tuple(
            self.multiply.operand(triton.load(ref, self.batch, rows.along(0), head, columns))
            for columns in _columns(ref.shape[-1])
        )

    def _load_cached(self, problem: CachedAttention, name: str, *, partial: bool) -> Pieces:
        """Where no query looks, a cache and its page table may hold anything."""
        keys = self.key.along(0)
        if partial:
            low, high = visibility.key_range(problem, self.read)
            keys = keys.where(keys.values >= low).below(high)
        place = (*cached.locate(problem, self.refs, self.batch, keys), self.kv_head)
        return tuple(
            self.multiply.operand(cached.load(problem, self.refs, name, *place, columns=columns))
            for columns in _columns(problem.dim if name == "key" else problem.value_dim)
        )

    def load_statistics(self) -> Arrays:
        """What `backward.preprocess` made, spread over the block."""
        positions = (self.batch, self.head, self.query)
        return {
            name: triton.load(self.refs[name], *positions, other=jnp.inf if name == "log2_sum" else 0)
            for name in ROWS
        }

    def dots(self, of_queries: Pieces, of_keys: Pieces) -> jax.Array:
        rows, columns = (of_queries, of_keys) if self.query.axis == 0 else (of_keys, of_queries)
        products = (self.multiply(x, y, (1, 1)) for x, y in zip(rows, columns, strict=True))
        return functools.reduce(operator.add, products)

    def scores(self, query: Pieces, key: Pieces, *, partial: bool) -> scores.Scores:
        return scores.from_dots(self.problem, self, self.dots(query, key), partial=partial)

    @property
    def layout(self) -> SoftmaxLayout:
        return SoftmaxLayout(self.multiply)

    def add_weighted(self, sums: Sequence[jax.Array], weights: jax.Array, streamed: Pieces) -> Pieces:
        weights = self.multiply.operand(weights)
        return tuple(total + self.multiply(weights, x) for total, x in zip(sums, streamed, strict=True))
