"""A block of scores inside a kernel: whose rows and columns it has, and how it reads its operands."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any, Self

import jax
import jax.numpy as jnp

from pallas_kernels.backends.mosaic.ampere.thread_block import ThreadBlock
from pallas_kernels.backends.mosaic.ampere.tiles import WARP_ROWS, Tile
from pallas_kernels.backends.mosaic.ampere.windows import Window
from pallas_kernels.backends.mosaic.common import gather_scatter, layouts
from pallas_kernels.backends.mosaic.common.indexing import (
    WARPGROUP_ROWS,
    WARPGROUP_WARPS,
    Index,
    Ref,
    divide,
    ravel,
)
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention import cache, lookups, mosaic_tables
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.attention.visibility import Blocking, SizedByBlocking

_AXES = ("batch", "head", "query", "key")
_QUERY_AXIS, _KEY_AXIS = 2, 3


def flat_auxiliaries(problem: AttentionProblem, inputs: Arrays, blocking: Blocking) -> dict[str, jax.Array]:
    """As `Block.read` takes them: a matrix if it varies along a block's columns, and else a vector."""

    def flat(name: str) -> jax.Array:
        x = inputs[name].astype(jnp.int8) if inputs[name].dtype == bool else inputs[name]
        if x.shape[_column_axis(blocking)] == 1:
            return x.ravel()
        return x.reshape(-1, x.shape[_KEY_AXIS if x.shape[_KEY_AXIS] > 1 else _QUERY_AXIS])

    return {name: flat(name) for name in problem.auxiliary_operands}


def _column_axis(blocking: Blocking) -> int:
    return _KEY_AXIS if blocking.tiles == "queries" else _QUERY_AXIS


@dataclasses.dataclass(frozen=True)
class Block(SizedByBlocking):
    """The `Block` of the visibility and score modules. Its rows are the side that `blocking` tiles.

    The warpgroups divide the rows. A tile of only 16 rows has one warpgroup, whose warps divide the columns.
    With a latent cache or `shares_rows`, each warpgroup has all the rows, and a part of the head dim.
    """

    problem: AttentionProblem
    blocking: Blocking
    threads: ThreadBlock
    refs: dict[str, Ref]
    batch: jax.Array
    head: jax.Array
    first_query: Index
    first_key: Index
    packed: int = 1
    """Each query has a row for this many heads of a group, from `head` on. It is a power of two."""
    held: Arrays = dataclasses.field(default_factory=dict)
    """Auxiliary operands that were read before the loop."""
    shares_rows: bool = False

    @property
    def by_keys(self) -> bool:
        return self.blocking.tiles == "keys"

    @property
    def splits_warps(self) -> bool:
        return not self.by_keys and self.queries * self.packed == WARP_ROWS

    @property
    def value_parts(self) -> int:
        return self.threads.warpgroups if self.shares_rows or cache.is_latent(self.problem) else 1

    @property
    def value_part(self) -> Index:
        return self.threads.warpgroup if self.value_parts > 1 else 0

    @property
    def row_part(self) -> Index:
        return 0 if self.value_parts > 1 else self.threads.warpgroup

    @property
    def shape(self) -> tuple[int, int]:
        """Of one warpgroup's scores."""
        if self.splits_warps:
            return WARPGROUP_ROWS, self.keys // WARPGROUP_WARPS
        rows, columns = (self.keys, self.queries) if self.by_keys else (self.queries * self.packed, self.keys)
        return rows * self.value_parts // self.threads.warpgroups, columns

    @property
    def kv_head(self) -> jax.Array:
        return divide(self.head, self.problem.group)[0]

    @property
    def corner(self) -> tuple[Index, Index, Index, Index]:
        """Of this warpgroup's scores, unless heads are packed or the warps split."""
        down = self.row_part * self.shape[0]
        query, key = (0, down) if self.by_keys else (down, 0)
        return self.batch, self.head, self.first_query + query, self.first_key + key

    def moved(self, **positions: Any) -> Self:
        return dataclasses.replace(self, **positions)

    def own_rows(self) -> jax.Array:
        """For each row of the scores, its row of the tile."""
        rows = layouts.row_numbers(self.shape[0])
        return rows & (WARP_ROWS - 1) if self.splits_warps else rows + self.row_part * len(rows)

    def warps(self) -> jax.Array:
        """For each row of the scores, the warp that has it."""
        return layouts.row_numbers(WARPGROUP_ROWS) >> int(math.log2(WARP_ROWS))

    def left(self, tile: Tile) -> Tile:
        """This warpgroup's share of an operand of the tiled side."""
        rows = self.shape[0]
        return tile if self.splits_warps else tile.row_band(self.row_part * rows, rows)

    def right(self, tile: Tile) -> Tile:
        """Each warp's share of an operand of the other side."""
        return tile.split_among_warps() if self.splits_warps else tile

    def locate(self, row: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The query and the head of a row of the queries' tile, and whether both exist."""
        if self.packed == 1:
            return self.first_query + row, self.head, self.first_query + row < self.problem.queries
        query = self.first_query + (row >> int(math.log2(self.packed)))
        head, last = self.head + (row & (self.packed - 1)), (self.kv_head + 1) * self.problem.group - 1
        return query, jnp.minimum(head, last), (query < self.problem.queries) & (head <= last)

    def query_index(self) -> jax.Array:
        if self.by_keys:
            return layouts.ramp(jnp.int32(self.first_query), self.shape, 0, 1)
        return self.spread(self.locate(self.own_rows())[0])

    def key_index(self) -> jax.Array:
        if self.by_keys:
            return self.spread(self.first_key + self.own_rows())
        keys = layouts.ramp(jnp.int32(self.first_key), self.shape, 0, 1)
        return keys + self.spread(self.warps() * self.shape[1]) if self.splits_warps else keys

    def spread(self, per_row: jax.Array) -> jax.Array:
        return layouts.spread(per_row, self.shape, 0)

    def read(self, operand: str) -> jax.Array:
        if lookups.is_table(self.problem, operand):
            return self._table(operand)
        value = self.held[operand] if operand in self.held else self._load(operand)
        if operand == "sinks":  # They meet only the rows' sums.
            return value
        value = self.spread(value) if value.ndim == 1 else value
        if operand == "bias" and value.ndim:
            return layouts.widen(value)
        return value != 0 if self.problem.inputs[operand].dtype == bool else value

    def holding(self, moving: Collection[str]) -> Self:
        """Reads the auxiliary operands that are constant along the `moving` axes, and take few registers.

        The compiler would not hoist a load across the loop's barriers.
        """
        axes = [_column_axis(self.blocking), *map(_AXES.index, moving)]
        operands = self.problem.auxiliary_operands.items()
        names = [name for name, x in operands if x.ndim == 4 and all(x.shape[axis] == 1 for axis in axes)]
        return dataclasses.replace(self, held={name: self._load(name) for name in names})

    def gather(self, vector: Ref, shape: tuple[int, ...]) -> jax.Array:
        """From a flattened array with the axes of the scores, which is constant along the columns."""
        position = ravel(shape, self._corners())
        return gather_scatter.gather(vector, position, layouts.PER_ROW) if position.ndim else vector[position]

    def _corners(self) -> tuple[Index, ...]:
        """The batch element, head, query and key at which each row starts. A row past the end repeats one."""
        problem = self.problem
        if self.by_keys:
            keys = jnp.minimum(self.first_key + self.own_rows(), problem.keys - 1)
            return self.batch, self.head, self.first_query, keys
        query, head, _ = self.locate(self.own_rows())
        key = self.first_key + self.warps() * self.shape[1] if self.splits_warps else self.first_key
        return self.batch, head, jnp.minimum(query, problem.queries - 1), key

    def _table(self, operand: str) -> Any:
        problem, ref = self.problem, self.refs[operand]
        if lookups.is_by_distance(operand) and self.packed == 1 and not self.splits_warps:
            return mosaic_tables.read_diagonals(
                problem, operand, ref, self.corner, self.shape, by_keys=self.by_keys
            )
        head = self.head if self.packed == 1 else self.spread(self.locate(self.own_rows())[1])
        return mosaic_tables.read(problem, self, operand, ref, self.batch, head)

    def _load(self, operand: str) -> jax.Array:
        ref, shape = self.refs[operand], self.problem.inputs[operand].shape
        if ref.ndim == 1:
            return self.gather(ref, shape)
        corners, along = self._corners(), _column_axis(self.blocking)
        last = _KEY_AXIS if shape[_KEY_AXIS] > 1 else _QUERY_AXIS
        overhangs = shape[along] % (self.queries if self.by_keys else self.keys) > 0
        count = shape[along] - corners[along] if overhangs else None
        row = ravel(shape[:last], corners[:last])
        return Window(ref, self.shape, row, corners[last], count, axis=int(along == last)).load()
