"""Which blocks segments, dense masks and `mask_mod` leave empty or full. Plain JAX, before a kernel."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention.block import query_position
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.attention.visibility import Blocking, Span

WORD = 32
_SCORES_AT_ONCE = 1 << 27  # bounds the memory of evaluating a `mask_mod`, wherever XLA does not fuse it


class Coverage(NamedTuple):
    """Booleans that broadcast to [batch, heads, query blocks, key blocks]. In doubt, a block is partial."""

    some: jax.Array
    every: jax.Array


def coverages(problem: AttentionProblem, inputs: Arrays, blocking: Blocking) -> list[Coverage]:
    found = []
    if problem.has("query_segments"):
        found.append(_of_segments(inputs["query_segments"], inputs["key_segments"], blocking))
    if problem.has("mask"):
        found.append(_of_mask(inputs["mask"], blocking))
    if problem.mask_mod:
        found.append(_of_mask_mod(problem, inputs, blocking))
    return found


def pack_bits(mask: jax.Array, axis: int) -> jax.Array:
    """Packs each 32 booleans along `axis` into an int32, the first one lowest."""
    # XLA reduces a few bytes at memory speed, but transposes the whole mask to reduce 32 at once.
    octets = lax.optimization_barrier(_pack(mask.astype(jnp.uint8), axis, count=8, bits=1))
    return _pack(octets.astype(jnp.int32), axis, count=WORD // 8, bits=8)


def _pack(fields: jax.Array, axis: int, *, count: int, bits: int) -> jax.Array:
    fields = _in_blocks(fields, axis, count, mode="constant")
    shifts = bits * lax.broadcasted_iota(fields.dtype, fields.shape, axis + 1)
    return jnp.sum(fields << shifts, axis + 1, dtype=fields.dtype)


def _in_blocks(x: jax.Array, axis: int, block: int, mode: str = "edge") -> jax.Array:
    """Splits `axis` into blocks and the places within one. An axis of size 1 is a broadcast one."""
    if x.shape[axis] == 1 and mode == "edge":
        return jnp.expand_dims(x, axis)
    x = jnp.pad(x, [(0, -size % block * (i == axis)) for i, size in enumerate(x.shape)], mode=mode)
    return x.reshape(*x.shape[:axis], x.shape[axis] // block, block, *x.shape[axis + 1 :])


def _of_segments(query_ids: jax.Array, key_ids: jax.Array, blocking: Blocking) -> Coverage:
    """Compares the ranges of ids, which is exact for sorted ones."""
    query_ids, key_ids = _in_blocks(query_ids, 2, blocking.queries), _in_blocks(key_ids, 3, blocking.keys)
    query_low, query_high = query_ids.min(3), query_ids.max(3)
    key_low, key_high = key_ids.min(4), key_ids.max(4)
    return Coverage(
        some=(query_low <= key_high) & (key_low <= query_high),
        every=(query_low == key_high) & (key_low == query_high),
    )


def segment_span(inputs: Arrays, blocking: Blocking) -> Span:
    """From the first to the last block that has one of a tile's ids. It is tight for contiguous documents."""
    sides = (inputs["query_segments"], blocking.queries), (inputs["key_segments"], blocking.keys)
    (own, tile), (other, block) = sides if blocking.tiles == "queries" else reversed(sides)
    own, other = (ids.reshape(len(ids), 1, -1) for ids in (own, other))
    ids, places = lax.sort_key_val(other, lax.broadcasted_iota(jnp.int32, other.shape, 2))

    def search(side: str) -> jax.Array:
        in_row = functools.partial(jnp.searchsorted, side=side)
        return jnp.vectorize(in_row, signature="(n),(m)->(m)")(ids, own).astype(jnp.int32)

    low, high = search("left"), search("right")
    first, last = (jnp.take_along_axis(places, at, 2, mode="clip") for at in (low, high - 1))
    start = _in_blocks(jnp.where(low < high, first, other.shape[2]), 2, tile).min(3)
    end = _in_blocks(jnp.where(low < high, last + 1, 0), 2, tile).max(3)
    # If each of a tile's ids fills that whole range, they are all one id.
    is_full = _in_blocks(high - low, 2, tile).min(3) == end - start
    return Span(start // block, -(-start // block), jnp.where(is_full, end // block, 0), -(-end // block))


def _of_mask(mask: jax.Array, blocking: Blocking) -> Coverage:
    blocks = {2: blocking.queries, 3: blocking.keys}
    streamed = 3 if blocking.tiles == "queries" else 2
    some = every = mask
    if 1 not in mask.shape[2:] and blocks[streamed] % WORD == 0:
        # A kernel packs the mask in this same way, so XLA reads it once for both.
        words = pack_bits(mask, streamed)
        some, every = words != 0, words == -1
        blocks[streamed] //= WORD
    return Coverage(_reduce(some, blocks).any((3, 5)), _reduce(every, blocks).all((3, 5)))


def _reduce(x: jax.Array, blocks: dict[int, int]) -> jax.Array:
    return _in_blocks(_in_blocks(x, 3, blocks[3]), 2, blocks[2])


def _of_mask_mod(problem: AttentionProblem, inputs: Arrays, blocking: Blocking) -> Coverage:
    def of_query_block(first: jax.Array) -> Coverage:
        mask = _in_blocks(evaluate_mask_mod(problem, inputs, first, blocking.queries), 3, blocking.keys)
        return Coverage(mask.any((2, 4)), mask.all((2, 4)))

    starts = jnp.arange(0, problem.queries, blocking.queries, dtype=jnp.int32)
    patterns = jax.eval_shape(of_query_block, starts[0]).some
    scores = patterns.size * blocking.queries * blocking.keys
    found = lax.map(of_query_block, starts, batch_size=max(1, min(len(starts), _SCORES_AT_ONCE // scores)))
    return Coverage(*(jnp.moveaxis(x, 0, 2) for x in found))


@dataclasses.dataclass(frozen=True)
class _Band:
    """Some queries against all keys, for every batch and head."""

    inputs: Arrays
    first: jax.Array | int
    queries: int
    keys: int

    def query_index(self) -> jax.Array:
        return self.first + lax.broadcasted_iota(jnp.int32, (1, 1, self.queries, self.keys), 2)

    def key_index(self) -> jax.Array:
        return lax.broadcasted_iota(jnp.int32, (1, 1, self.queries, self.keys), 3)

    def read(self, operand: str) -> jax.Array:
        x = self.inputs[operand]
        return x if x.shape[2] == 1 else jnp.take(x, self.query_index()[0, 0, :, 0], axis=2, mode="clip")


def evaluate_mask_mod(
    problem: AttentionProblem, inputs: Arrays, first: jax.Array | int, queries: int
) -> jax.Array:
    assert problem.mask_mod is not None
    band = _Band(inputs, first, queries, problem.keys)
    mod, arguments = problem.mask_mod, (query_position(problem, band), band.key_index())
    mask = mod(arguments, mod.looked_up(arguments, [band.read(name) for name in mod.operands])[0])
    return jnp.broadcast_to(mask, jnp.broadcast_shapes(mask.shape, (1, 1, queries, problem.keys)))
