"""Pack GQA: the queries of all heads that share a key head, side by side as the columns of a matrix.

Such a matrix is a *pack*. wgmma takes columns in eights but rows only in 64s, so everything is transposed:
scores are [keys, pack], and the output is [value dim, pack]. Only `latent.py` has packs that fill the rows.
"""

import dataclasses
import functools
import operator
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backends.mosaic.common import gather_scatter, layouts
from pallas_kernels.backends.mosaic.common.indexing import Index, Ref, divide
from pallas_kernels.core.problem import Arrays, Specs
from pallas_kernels.ops.attention import lookups, mosaic_tables
from pallas_kernels.ops.attention.mosaic_softmax import QueriesAsColumns
from pallas_kernels.ops.attention.problem import OUTPUT, AttentionProblem
from pallas_kernels.ops.attention.softmax import OnlineSoftmax, Rows

NARROWEST = 8

_KEY_AXIS = 3

type Partial = tuple[Rows, jax.Array]
"""Over some keys: the softmax of a pack's columns, and their weighted values."""


def online_softmax(problem: AttentionProblem) -> OnlineSoftmax:
    return OnlineSoftmax(problem, QueriesAsColumns())


def rows_per_key_head(problem: AttentionProblem) -> int:
    return problem.queries * problem.group


def count_packs(problem: AttentionProblem, width: int) -> int:
    """In one sequence."""
    return problem.kv_heads * pl.cdiv(rows_per_key_head(problem), width)


def flat_auxiliaries(problem: AttentionProblem, inputs: Arrays) -> dict[str, jax.Array]:
    """The auxiliary operands as vectors. Any shape is read in place, with neither padding nor a transpose."""
    flat = {name: inputs[name].ravel() for name in problem.auxiliary_operands}
    return {name: x.astype(jnp.int8) if x.dtype == bool else x for name, x in flat.items()}


def flat_specs(specs: Specs) -> Specs:
    return {name: jax.ShapeDtypeStruct((spec.size,), spec.dtype) for name, spec in specs.items()}


def per_column(width: int, value: float) -> jax.Array:
    return plgpu.layout_cast(jnp.full(width, value, jnp.float32), layouts.PER_COLUMN)


@dataclasses.dataclass(frozen=True)
class Pack:
    """One pack of one sequence. Its columns are *rows* of a key head, counted by query and then by head."""

    problem: AttentionProblem
    refs: dict[str, Ref]
    width: int
    batch: jax.Array
    number: jax.Array
    axis: int = 1
    """Of a matrix, along which the pack runs."""

    @property
    def layout(self) -> Any:
        return (layouts.PER_ROW, layouts.PER_COLUMN)[self.axis]

    @property
    def key_head(self) -> jax.Array:
        return divide(self.number, self._packs_per_head)[0]

    @property
    def rows(self) -> jax.Array:
        return self.first_row + plgpu.broadcasted_iota(jnp.int32, (self.width,), 0, layout=self.layout)

    @property
    def first_row(self) -> jax.Array:
        return divide(self.number, self._packs_per_head)[1] * self.width

    @property
    def stored_rows(self) -> Index:
        """Of the key head. In a mixed batch, the next ones are another sequence's."""
        if self.problem.has("query_rows"):
            return self.refs["query_lengths"][self.batch] * self.problem.group
        return rows_per_key_head(self.problem)

    @property
    def first_token(self) -> jax.Array:
        """Of the sequence, among all of the batch."""
        if self.problem.has("query_rows"):
            return self.refs["query_rows"][self.batch]
        return self.batch * self.problem.queries

    @property
    def queries_and_heads(self) -> tuple[jax.Array, jax.Array]:
        queries, within_group = divide(self.rows, self.problem.group)
        return queries, self.key_head * self.problem.group + within_group

    @property
    def _packs_per_head(self) -> int:
        return pl.cdiv(rows_per_key_head(self.problem), self.width)

    def load_queries(self, dims: jax.Array) -> jax.Array:
        """`dims` has the shape of the result, and names the element of the query that goes to each place."""
        positions = layouts.spread(self._tokens() * self.problem.dim, dims.shape, 1) + dims
        return jnp.where(
            dims < self.problem.dim, gather_scatter.gather(self.refs["query"], positions, layouts.MATRIX), 0
        )

    def store_results(self, partial: Partial, dims: jax.Array, band: Index = 0) -> None:
        """Ends a softmax over all keys. Of the bands that share out the dims, the first stores statistics."""
        for name, x in online_softmax(self.problem).finish(PackBlock(self), *partial).items():
            if name in OUTPUT:
                self.store_matrix(name, self._tokens(), dims, x)
            else:
                self.store_statistic(name, x, band)

    def store_statistic(self, name: str, values: jax.Array, band: Index = 0) -> None:
        problem, (queries, heads) = self.problem, self.queries_and_heads
        positions = (self.batch * problem.heads + heads) * problem.queries + queries
        if problem.has("query_rows"):
            positions = heads * (self.refs[name].size // problem.heads) + self.first_token + queries
        self.store_vector(name, jnp.where(band == 0, positions, gather_scatter.NOWHERE), values)

    def store_vector(self, name: str, positions: jax.Array, values: jax.Array) -> None:
        positions = jnp.where(self.rows < self.stored_rows, positions, gather_scatter.NOWHERE)
        gather_scatter.scatter(self.refs[name], positions, values, self.layout)

    def store_matrix(self, name: str, vectors: jax.Array, dims: jax.Array, values: jax.Array) -> None:
        """Each column becomes one of the target's `vectors` of the value dim."""
        length, rows = self.problem.value_dim, layouts.spread(self.rows, dims.shape, 1)
        is_inside = (rows < self.stored_rows) & (dims < length)
        positions = jnp.where(
            is_inside, layouts.spread(vectors * length, dims.shape, 1) + dims, gather_scatter.NOWHERE
        )
        gather_scatter.scatter(self.refs[name], positions, values, layouts.MATRIX)

    def _tokens(self) -> jax.Array:
        """Each column's index in [tokens, heads], flattened."""
        queries, heads = self.queries_and_heads
        return (self.first_token + queries) * self.problem.heads + heads


@dataclasses.dataclass(frozen=True)
class PackBlock:
    """A pack against some keys: the `Block` of the visibility and score modules.

    Without keys it has the shape of a vector along the pack, and reads only what is constant along them.
    """

    pack: Pack
    keys: int = 0
    first_key: Index = 0
    fetched: dict[str, jax.Array] = dataclasses.field(default_factory=dict)

    @property
    def queries(self) -> int:
        return self.pack.problem.queries

    @property
    def shape(self) -> tuple[int, int]:
        return (self.keys, self.pack.width) if self.pack.axis else (self.pack.width, self.keys)

    def query_index(self) -> jax.Array:
        return self._along_pack(self.pack.queries_and_heads[0])

    def key_index(self) -> jax.Array:
        return self._along_keys(self.positions())

    def positions(self) -> jax.Array:
        return self.first_key + plgpu.broadcasted_iota(jnp.int32, (self.keys,), 0, layout=self._key_layout)

    def read(self, operand: str) -> jax.Array:
        value = self.fetched[operand] if operand in self.fetched else self._load(operand)
        return value != 0 if operand == "mask" else value

    def fetching(self, *, along_keys: bool) -> Self:
        """Starts to load the operands that vary along the keys, or those that do not."""
        operands = self.pack.problem.auxiliary_operands.items()
        names = [name for name, x in operands if x.ndim == 4 and (x.shape[_KEY_AXIS] > 1) == along_keys]
        return dataclasses.replace(self, fetched=self.fetched | {name: self._load(name) for name in names})

    @property
    def _key_layout(self) -> Any:
        return (layouts.PER_COLUMN, layouts.PER_ROW)[self.pack.axis]

    def _along_pack(self, vector: jax.Array) -> jax.Array:
        return layouts.spread(vector, self.shape, self.pack.axis) if self.keys else vector

    def _along_keys(self, vector: jax.Array) -> jax.Array:
        return layouts.spread(vector, self.shape, 1 - self.pack.axis)

    def _load(self, operand: str) -> jax.Array:
        problem, ref = self.pack.problem, self.pack.refs[operand]
        if lookups.is_table(problem, operand):
            own_heads = self._along_pack(self.pack.queries_and_heads[1])
            return mosaic_tables.read(problem, self, operand, ref, self.pack.batch, own_heads)
        batch, heads, queries, keys = problem.inputs[operand].shape
        start = self.pack.batch * (heads * queries * keys) if batch > 1 else 0
        query, head = self.pack.queries_and_heads
        steps: list[Any] = [head * (queries * keys)] * (heads > 1) + [query * keys] * (queries > 1)
        if not steps and keys == 1:
            return ref[start]
        if not steps:
            return self._along_keys(gather_scatter.gather(ref, start + self.positions(), self._key_layout))
        starts = functools.reduce(operator.add, steps) + start
        if keys == 1:
            return self._along_pack(gather_scatter.gather(ref, starts, self.pack.layout))
        return gather_scatter.gather(ref, self._along_pack(starts) + self.key_index(), layouts.MATRIX)
