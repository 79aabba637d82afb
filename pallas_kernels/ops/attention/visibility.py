"""Which keys a query sees: element by element within a block, and as bounds on whole blocks.

A *tile* is a block of queries, or in a backward pass of keys, that stays in place while blocks of the other
side stream past. Such a block is *empty*, *partial* or *full*, and only partial ones need `visible`.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention.block import Block, query_position
from pallas_kernels.ops.attention.problem import AttentionProblem

_FAR = 1 << 29  # stands for "no limit", with room in int32 to add positions


@dataclasses.dataclass(frozen=True)
class Blocking:
    """How the score matrix is cut up."""

    queries: int
    keys: int
    tiles: Literal["queries", "keys"] = "queries"


class SizedByBlocking:
    """Gives a `Block` the sizes of its `blocking`."""

    blocking: Blocking

    @property
    def queries(self) -> int:
        return self.blocking.queries

    @property
    def keys(self) -> int:
        return self.blocking.keys


class Span(NamedTuple):
    """Per tile, as [batch or 1, 1, tiles]: blocks outside [first, stop) are empty, and those in
    [first_full, stop_full) are full, as far as positions and lengths tell."""

    first: Any
    first_full: Any
    stop_full: Any
    stop: Any

    def intersect(self, other: "Span") -> "Span":
        first, stop = jnp.maximum(self.first, other.first), jnp.minimum(self.stop, other.stop)
        first, stop = (jnp.where(first < stop, bound, 0) for bound in (first, stop))
        first_full = jnp.clip(jnp.maximum(self.first_full, other.first_full), first, stop)
        return Span(
            first, first_full, jnp.clip(jnp.minimum(self.stop_full, other.stop_full), first_full, stop), stop
        )


def visible(problem: AttentionProblem, block: Block) -> jax.Array | None:
    """The mask of a partial block, or None if nothing is ever hidden."""
    query, key = block.query_index(), block.key_index()
    position = query_position(problem, block)
    conditions = []
    if problem.after is not None:
        conditions.append(key - position <= min(problem.after, _FAR))
    if problem.before is not None:
        conditions.append(key - position >= -min(problem.before, _FAR))
    if _masks_key_end(problem, block.keys):
        conditions.append(key < (block.read("key_lengths") if problem.has("key_lengths") else problem.keys))
    if _masks_query_end(problem, block.queries):
        limit = block.read("query_lengths") if problem.has("query_lengths") else problem.queries
        conditions.append(query < limit)
    if problem.has("query_segments"):
        conditions.append(block.read("query_segments") == block.read("key_segments"))
    if problem.has("mask"):
        conditions.append(block.read("mask"))
    if mod := problem.mask_mod:
        operands, _ = mod.looked_up((position, key), [block.read(name) for name in mod.operands])
        conditions.append(mod((position, key), operands))
    return functools.reduce(operator.and_, conditions) if conditions else None


def is_irregular(problem: AttentionProblem) -> bool:
    """Whether something other than positions and lengths hides keys."""
    return problem.has("query_segments") or problem.has("mask") or problem.mask_mod is not None


def is_static(problem: AttentionProblem) -> bool:
    """Whether the empty and full blocks are known while tracing."""
    traced = ("query_lengths", "key_lengths", "query_offset")
    return not is_irregular(problem) and not any(map(problem.has, traced))


def key_range(problem: AttentionProblem, read: Callable[[str], Any]) -> tuple[jax.Array, jax.Array]:
    """No query of a sequence sees a key outside [low, high). `read` gives its lengths and its offset."""

    def traced(name: str, default: int) -> Any:
        return read(name) if problem.has(name) else jnp.int32(default)

    offset, queries = problem.offset + traced("query_offset", 0), traced("query_lengths", problem.queries)
    low, high = jnp.int32(0), jnp.where(queries > 0, traced("key_lengths", problem.keys), 0)
    if problem.before is not None:
        low = jnp.maximum(offset - min(problem.before, _FAR), 0)
    if problem.after is not None:
        high = jnp.minimum(offset + queries + min(problem.after, _FAR), high)
    return low, high


def span(problem: AttentionProblem, inputs: Arrays, blocking: Blocking) -> Span:
    """NumPy arrays if `inputs` has no lengths or offsets."""
    traced = {
        name: inputs[name][..., 0]
        for name in ("query_lengths", "key_lengths", "query_offset")
        if name in inputs
    }
    queries = _Side(
        problem.queries,
        blocking.queries,
        traced.get("query_lengths", problem.queries),
        _masks_query_end(problem, blocking.queries),
    )
    keys = _Side(problem.keys, blocking.keys, traced.get("key_lengths", problem.keys), True)
    offset = problem.offset + traced.get("query_offset", 0)
    before, after = (_FAR if reach is None else min(reach, _FAR) for reach in (problem.before, problem.after))
    numbers = jnp if traced or problem.is_symbolic else np
    if blocking.tiles == "queries":
        return _span(numbers, queries, keys, offset - before, offset + after)
    return _span(numbers, keys, queries, -offset - after, before - offset)


class _Side(NamedTuple):
    size: int
    block: int
    length: Any
    masks_end: bool


def _span(numbers: Any, tiles: _Side, stream: _Side, low: Any, high: Any) -> Span:
    """Element i of the tiles' side meets the elements from i + low to i + high of the stream."""
    start = numbers.arange(-(-tiles.size // tiles.block), dtype=np.int32)[None, None] * tiles.block
    last = numbers.minimum(start + tiles.block, tiles.length) - 1
    some_start, some_end = numbers.maximum(start + low, 0), numbers.minimum(last + high + 1, stream.length)
    is_empty = (last < start) | (some_end <= some_start)
    first = numbers.where(is_empty, 0, some_start // stream.block)
    stop = numbers.where(is_empty, 0, -(-some_end // stream.block))

    all_end = numbers.minimum(start + high + 1, stream.length if stream.masks_end else _FAR)
    first_full = numbers.clip(-(-(last + low) // stream.block), first, stop)
    stop_full = numbers.clip(all_end // stream.block, first_full, stop)
    if tiles.masks_end:
        stop_full = numbers.where(start + tiles.block > tiles.length, first_full, stop_full)
    return Span(*numbers.broadcast_arrays(first, first_full, stop_full, stop))


def _masks_key_end(problem: AttentionProblem, block: int) -> bool:
    return problem.has("key_lengths") or problem.keys % block != 0


def _masks_query_end(problem: AttentionProblem, block: int) -> bool:
    """Rows past the array's end are never stored, and their statistics give any finite score no weight."""
    may_be_nan = problem.is_backward and problem.has_unbounded_scores
    return problem.has("query_lengths") or (may_be_nan and problem.queries % block != 0)
