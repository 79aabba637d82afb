"""The stream-K split of the keys. It is worked out inside the kernel, where the lengths are known.

The blocks of keys that the sequences see are laid end to end, and each split takes an equal stretch. What
it has of one sequence is a *segment*. So a long sequence spreads over many splits, and short ones share one.

Where the bits are fixed, the cuts must not depend on other sequences. Then each has splits of its own.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.backends.mosaic.common import lanes
from pallas_kernels.backends.mosaic.common.indexing import Index, Ref, divide
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention import visibility
from pallas_kernels.ops.attention.coverage import coverages
from pallas_kernels.ops.attention.problem import AttentionProblem

type _Triple = tuple[jax.Array, jax.Array, jax.Array]

_FEWEST_KEYS = 256
"""Of a sequence's own split. A shorter one would cost more to start and to merge than to read."""


class Segment(NamedTuple):
    batch: jax.Array
    low: jax.Array
    high: jax.Array
    """The sequence's queries see no key outside [low, high)."""
    first_block: jax.Array
    stop_block: jax.Array
    first_split: jax.Array
    last_split: jax.Array
    """The splits from first to last have a segment of this sequence."""


type _Body = Callable[[Segment, jax.Array], jax.Array]


def tables(problem: AttentionProblem, inputs: Arrays) -> dict[str, jax.Array]:
    """How many keys masks and segment ids hide at each end of each sequence. Plain JAX, in one reduction."""
    if not visibility.is_irregular(problem):
        return {}
    found = coverages(problem, inputs, visibility.Blocking(problem.queries, 1))
    is_seen = functools.reduce(jnp.logical_and, (each.some for each in found))
    position = lax.broadcasted_iota(jnp.int32, (1, 2, 1, 1, problem.keys), 4)
    from_end = lax.broadcasted_iota(jnp.int32, position.shape, 1) == 1
    distance = jnp.where(from_end, problem.keys - 1 - position, position)
    hidden = jnp.where(is_seen[:, None], distance, problem.keys).min((2, 3, 4))
    return {"hidden_ends": jnp.broadcast_to(hidden, (problem.batch, 2)).ravel()}


@dataclasses.dataclass(frozen=True)
class Split:
    """One of `count` splits, or of so many for each sequence. With a count of 0, split i is sequence i."""

    problem: AttentionProblem
    refs: dict[str, Ref]
    block_k: int
    count: int
    number: jax.Array
    slack: int = 0
    """The blocks by which a split may outgrow its share, if that leaves every sequence whole."""

    def for_each_segment(self, body: _Body) -> jax.Array:
        """`body(segment, steps)` returns `steps` plus the segment's blocks. The result is their total."""
        zero = jnp.int32(0)
        if not self.count:
            return self._if_used(body, self._whole(self.number), zero)
        if self.problem.has_fixed_bits:
            segment = self._of_one_sequence()
            is_used = (self.number <= segment.last_split).astype(jnp.int32)
            return lax.fori_loop(zero, is_used, lambda _, steps: self._if_used(body, segment, steps), zero)
        total = self._total(lambda lengths: lengths)
        quota, _ = divide(total + (self.count - 1), self.count)
        begin, end = self.number * quota, jnp.minimum((self.number + 1) * quota, total)

        def skip_earlier(group: jax.Array, state: _Triple) -> _Triple:
            batch, start, before = state
            lengths = self._lengths(group)
            is_earlier = before + lanes.running_total(lengths) <= begin
            batch += lanes.total(jnp.where(is_earlier, 1, zero))
            return (
                batch,
                start + lanes.total(jnp.where(is_earlier, lengths, 0)),
                before + lanes.total(lengths),
            )

        def visit(state: _Triple) -> _Triple:
            batch, start, steps = state
            whole = self._whole(batch)
            stop = start + self._length(whole)
            segment = whole._replace(
                first_block=whole.first_block + jnp.maximum(begin - start, 0),
                stop_block=jnp.minimum(whole.first_block + (end - start), whole.stop_block),
                first_split=lax.div(start, quota),
                last_split=lax.div(stop - 1, quota),
            )
            if stay_whole is not None:
                segment = jax.tree.map(functools.partial(jnp.where, stay_whole), whole, segment)
                stop = jnp.where(stay_whole, end, stop)
            return batch + 1, stop, self._if_used(body, segment, steps)

        batch, start, _ = lax.fori_loop(0, self._groups, skip_earlier, (zero, zero, zero))
        stay_whole = None
        if self.slack and self.problem.batch <= self.count:
            stay_whole = self._total(lambda lengths: jnp.where(lengths > quota + self.slack, 1, zero)) == 0
            batch = jnp.where(stay_whole, self.number, batch)
            start = jnp.where(stay_whole, end - (self.number < self.problem.batch).astype(jnp.int32), start)
        return lax.while_loop(lambda state: state[1] < end, visit, (batch, start, zero))[2]

    @property
    def _groups(self) -> int:
        return pl.cdiv(self.problem.batch, lanes.COUNT)

    def _total(self, term: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """The sum of a `term` of each sequence's length."""

        def add(group: jax.Array, so_far: jax.Array) -> jax.Array:
            return so_far + lanes.total(term(self._lengths(group)))

        return lax.fori_loop(0, self._groups, add, jnp.int32(0))

    def _if_used(self, body: _Body, segment: Segment, steps: jax.Array) -> jax.Array:
        if not self.problem.has("query_rows"):
            return body(segment, steps)
        return lax.fori_loop(
            jnp.int32(0), self._fewest(segment), lambda _, steps: body(segment, steps), steps
        )

    def _of_one_sequence(self) -> Segment:
        batch, part = divide(self.number, self.count)
        whole = self._whole(batch)
        quota, _ = divide(self._length(whole) + (self.count - 1), self.count)
        quota = jnp.maximum(quota, pl.cdiv(_FEWEST_KEYS, self.block_k))
        return whole._replace(
            first_block=whole.first_block + part * quota,
            stop_block=jnp.minimum(whole.first_block + (part + 1) * quota, whole.stop_block),
            first_split=self.number - part,
            last_split=self.number - part + lax.div(self._length(whole) - 1, quota),
        )

    def _lengths(self, group: jax.Array) -> jax.Array:
        """Those of 32 sequences, one in each lane."""
        batch = group * lanes.COUNT + lanes.index()
        return jnp.where(batch < self.problem.batch, self._length(self._whole(batch)), 0)

    def _whole(self, batch: jax.Array) -> Segment:
        low, high = visibility.key_range(self.problem, lambda name: lanes.load(self.refs[name], batch))
        if "hidden_ends" in self.refs:
            low = jnp.maximum(low, lanes.load(self.refs["hidden_ends"], 2 * batch))
            high = jnp.minimum(high, self.problem.keys - lanes.load(self.refs["hidden_ends"], 2 * batch + 1))
        shift = self.block_k.bit_length() - 1
        stop = jnp.where(low < high, (high + (self.block_k - 1)) >> shift, low >> shift)
        return Segment(batch, low, high, low >> shift, stop, self.number, self.number)

    def _length(self, segment: Segment) -> jax.Array:
        return jnp.maximum(segment.stop_block - segment.first_block, self._fewest(segment))

    def _fewest(self, segment: Segment) -> Index:
        """An empty sequence counts as one block, so that some split reports its zeros, if it has rows."""
        if not self.problem.has("query_rows"):
            return 1
        return jnp.minimum(lanes.load(self.refs["query_lengths"], segment.batch), 1)
