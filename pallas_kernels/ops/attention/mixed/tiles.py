"""Cuts a mixed batch's queries into tiles. Each is then a sequence of its own, which any kernel can take.

The count of tiles is the most that any mix needs. Those in use come first, and the rest have no queries.
"""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.core.problem import Arrays
from pallas_kernels.dispatch.sharding import gathered
from pallas_kernels.ops.attention.cache import CachedAttention
from pallas_kernels.ops.attention.mixed.problem import MixedAttention


def owners(ends: jax.Array, count: int) -> jax.Array:
    """For each i below `count`, the index of the first of the sorted `ends` above i, or else the last."""
    return (ends[None, :-1] <= lax.iota(jnp.int32, count)[:, None]).sum(1, dtype=jnp.int32)


def take(x: jax.Array, *indices: jax.Array) -> jax.Array:
    """Along the first axes. Indices are clamped, which also broadcasts an axis of size 1."""
    x = gathered(x, range(len(indices)))
    sharding = jax.typeof(x).sharding
    placement = None
    if sharding.mesh.explicit_axes:
        kept = sharding.spec.partitions[len(indices) :]
        placement = sharding.update(spec=jax.P(*[None] * indices[0].ndim, *kept))
    return x.at[indices].get(mode="clip", wrap_negative_indices=False, out_sharding=placement)


@dataclasses.dataclass(frozen=True)
class Cut:
    """Tiles of `size` queries, for the sequences that have from `fewest` to `most`."""

    problem: MixedAttention
    size: int
    fewest: int
    most: int

    @classmethod
    def whole(cls, problem: MixedAttention) -> Self:
        """A tile for each sequence, as in a padded batch."""
        return cls(problem, problem.queries, 1, problem.queries)

    @property
    def count(self) -> int:
        sequences = jax.core.min_dim(self.problem.batch, self.problem.queries // self.fewest)
        if self.most == self.size:
            return sequences
        return (self.problem.queries + sequences * (self.size - 1)) // self.size

    def tiled_problem(self) -> CachedAttention:
        tiled = jax.eval_shape(lambda inputs: self.tiled(inputs)[1], self.problem.inputs)
        return self._described(tiled, self.count, self.size)

    def tiled(self, inputs: Arrays) -> tuple[CachedAttention, Arrays]:
        """With `query_rows`. A sequence's last tile has the most keys, so it goes first."""
        starts, lengths, ends = self._sequences(inputs)
        tile, sequence = lax.iota(jnp.int32, self.count), owners(ends, self.count)
        start, length = take(starts, sequence), take(lengths, sequence)
        skipped = jnp.maximum(take(ends, sequence) - 1 - tile, 0) * self.size
        own = jnp.where(tile < ends[-1], jnp.minimum(length - skipped, self.size), 0)
        by_sequence = self.problem.auxiliary_operands.keys() - {"query_starts", "mask"}
        tiled = {name: x for name, x in inputs.items() if name != "query_starts"}
        tiled |= {name: take(inputs[name], sequence) for name in by_sequence if inputs[name].shape[0] != 1}
        offset, keys = (take(inputs[name], sequence).ravel() for name in ("query_offset", "key_lengths"))
        per_tile = {
            "query_rows": start + skipped,
            "query_lengths": own,
            "query_offset": offset + skipped,
            "key_lengths": jnp.maximum(keys - length + skipped + own, 0),
        }
        tiled |= {name: x[:, None, None, None] for name, x in per_tile.items()}
        tiled["page_table"] = take(inputs["page_table"], sequence)
        if "mask" in inputs:
            tiled["mask"] = self._mask(tiled, start, keys - length)
        return self._described(tiled, self.count, self.size), tiled

    def uncut(self, inputs: Arrays, queries: int) -> tuple[CachedAttention, Arrays]:
        """With `query_rows`, but each sequence is one tile of so many `queries`, and stays where it is."""
        own = {"query_rows" if name == "query_starts" else name: x for name, x in inputs.items()}
        own["query_lengths"] = self._within(inputs["query_lengths"])
        return self._described(own, self.problem.batch, queries), own

    def joined(self, inputs: Arrays, x: jax.Array, others: jax.Array | float) -> jax.Array:
        """From the tiles' output or statistics to the whole batch's. Rows outside this cut get `others`."""
        starts, lengths, ends = self._sequences(inputs)
        sequence = owners(starts + inputs["query_lengths"].ravel(), self.problem.queries)
        within = lax.iota(jnp.int32, self.problem.queries) - take(starts, sequence)
        is_own = (within >= 0) & (within < take(lengths, sequence))
        place = take(ends, sequence) - 1 - within // self.size, within % self.size
        if x.ndim == 4:
            return jnp.where(is_own[None, :, None, None], take(x, *place)[None], others)
        return jnp.where(is_own[None, None], take(x.swapaxes(1, 2), *place).T[None], others)

    def _sequences(self, inputs: Arrays) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Each one's first row, its rows in this cut, and the end of its tiles."""
        starts, lengths = inputs["query_starts"].ravel(), self._within(inputs["query_lengths"].ravel())
        return starts, lengths, jnp.cumsum((lengths + (self.size - 1)) // self.size)

    def _within(self, lengths: jax.Array) -> jax.Array:
        return jnp.where((self.fewest <= lengths) & (lengths <= self.most), lengths, 0)

    def _mask(self, tiled: Arrays, start: jax.Array, first_new: jax.Array) -> jax.Array:
        """[tiles, heads, size, keys]. The key `first_new` of a tile's sequence is that of row `start`."""
        query = lax.broadcasted_iota(jnp.int32, (1, 1, self.size, 1), 2)
        key = lax.broadcasted_iota(jnp.int32, (1, 1, 1, self.problem.keys), 3)
        new = key - first_new.reshape(-1, 1, 1, 1)
        place = tiled["query_rows"] + query, start.reshape(-1, 1, 1, 1) + new
        among_new = take(jnp.moveaxis(tiled["mask"][0], 0, -1), *(index[:, 0] for index in place))
        # Another sequence's entries must not even decide which blocks are visited.
        is_own = (query < tiled["query_lengths"]) & (key < tiled["key_lengths"])
        return (jnp.moveaxis(among_new, -1, 1) | (new < 0)) & is_own

    def _described(self, tiled: Arrays, count: int, size: int) -> CachedAttention:
        query = self.problem.inputs["query"]
        as_read = query.update(shape=(count, size, *query.shape[2:]))
        return self.problem.as_type(CachedAttention).with_operands({**tiled, "query": as_read})


def with_own_queries(problem: CachedAttention, inputs: Arrays) -> tuple[CachedAttention, Arrays]:
    """Copies the tiles' queries out, for code that does not know `query_rows`."""
    rows = inputs["query_rows"].reshape(-1, 1) + lax.iota(jnp.int32, problem.queries)[None]
    own = {name: x for name, x in inputs.items() if name != "query_rows"}
    own["query"] = take(inputs["query"][0], rows)
    return problem.with_operands(own), own
