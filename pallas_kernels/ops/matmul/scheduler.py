"""Persistent tile schedulers for Mosaic GPU: which output tiles there are, and which block takes each."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.backends.mosaic.common.indexing import Index, Ref, divide
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.matmul.contraction import Contraction
from pallas_kernels.ops.matmul.groups import (
    FIRST_ROW,
    GROUP,
    ROW_END,
    TILES_IN_USE,
    largest_first,
    tile_table,
)

type Sizes = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class WorkTile:
    """One block's tile. It may overhang the result, or lie wholly outside it."""

    batch: Index
    out_batch: Index
    row: Index
    column: Index
    k_start: Index
    steps: Index
    """At least one: where there is nothing to add, a step multiplies zeros."""
    row_end: Index | None = None
    k_end: Index | None = None
    rows: int | None = None
    columns: int | None = None
    """How many are inside the result, where the tile is known to be at its edge."""
    row_of_tiles: tuple[Index, Index] | None = None
    """Where groups divide the rows: the tile's entry in their table, and the block's rank in its cluster."""
    is_outside: jax.Array | None = None
    """Whether its rows belong to no group. Its sums are then zero."""
    in_use: tuple[int, Index] | None = None
    """Some arrays may hold only the groups that have rows: their length, and this group's place there."""

    def batch_in(self, array: Any) -> Index:
        if array.shape[0] == 1:
            return 0
        return self.in_use[1] if self.in_use and array.shape[0] == self.in_use[0] else self.batch


class Scheduler:
    """Every tile of every matrix of the batch, once for each split of k. A cluster's tiles count as one.

    `shape` is (batch, m, n, k), `tile` a block's (m, n, k) and `cluster` its blocks along (m, n). Within a
    raster group of so many rows, tiles are taken column by column, so that a wave shares its operands in L2.
    """

    def __init__(self, shape: Sizes, tile: Sizes, cluster: Sizes, raster_group: int, k_splits: int) -> None:
        (self.batch, self.m, n, k), (self.block_m, self.block_n, self.block_k) = shape, tile
        (self.cluster_m, self.cluster_n), self.raster_group, self.k_splits = cluster, raster_group, k_splits
        self.height, self.width = self.block_m * self.cluster_m, self.block_n * self.cluster_n
        self.rows, self.columns = pl.cdiv(self.m, self.height), pl.cdiv(n, self.width)
        self.matrices = self.batch * self.k_splits  # The [m, n] results that the kernel writes.
        self.steps = pl.cdiv(k, self.block_k * self.k_splits)  # Of a tile, unless the groups divide k.

    @property
    def most_tiles(self) -> int:
        return self.matrices * self.rows * self.columns

    def clusters(self, resident_blocks: int) -> int:
        """The fewest that finish in as few waves as the whole chip would: the rest would only draw power."""
        waves = pl.cdiv(self.most_tiles, resident_blocks // (self.cluster_m * self.cluster_n))
        return pl.cdiv(self.most_tiles, waves)

    def tables(self, inputs: Arrays) -> dict[str, jax.Array]:
        """Operands that `tiles` and `work` read."""
        return {}

    def tiles(self, refs: dict[str, Ref]) -> Index:
        return self.most_tiles

    def tile_of(self, cluster: jax.Array, wave: jax.Array, clusters: int) -> jax.Array:
        """The tile that one of the persistent `clusters` takes in a wave."""
        return wave * clusters + cluster

    def work(self, refs: dict[str, Ref], tile: jax.Array, rank: Index) -> WorkTile:
        """The part of a cluster's `tile` that falls to its block `rank`."""
        matrix, within = divide(tile, self.rows * self.columns)
        row, column = self._rasterize(within, self.rows)
        split, batch = divide(matrix, self.batch) if self.k_splits > 1 else (0, matrix)
        k_start = split * (self.steps * self.block_k)
        return WorkTile(batch, matrix, *self._corner(row * self.height, column, rank), k_start, self.steps)

    def padded_row(self, work: WorkTile) -> Index:
        """The tile's first row, were every tile before it whole."""
        if work.row_of_tiles is None:
            return work.row
        row, rank = work.row_of_tiles
        return row * self.height + (rank * self.block_m if self.cluster_m > 1 else 0)

    def _rasterize(self, tile: jax.Array, rows: Index) -> tuple[jax.Array, jax.Array]:
        """A tile's row and column. Every other raster group runs backwards, to start on columns in L2."""
        size = min(self.raster_group, self.rows)
        group, within = divide(tile, size * self.columns)
        is_whole = isinstance(rows, int) and rows % size == 0
        column, row = divide(within, size if is_whole else lax.min(rows - group * size, size))
        return group * size + row, lax.select(group & 1 == 0, column, self.columns - 1 - column)

    def _corner(self, first_row: Index, column: jax.Array, rank: Index) -> tuple[Index, Index]:
        if self.cluster_m > 1:
            return first_row + rank * self.block_m, column * self.width
        return first_row, column * self.width + rank * self.block_n


class RaggedM(Scheduler):
    """A grouped GEMM in which each group of rows has its own rhs. The groups are the batch."""

    def __init__(self, shape: Sizes, tile: Sizes, cluster: Sizes, raster_group: int, k_splits: int) -> None:
        super().__init__(shape, tile, cluster, raster_group, k_splits)
        self.matrices, self.rows = k_splits, self.rows + min(self.batch, self.m)

    def tables(self, inputs: Arrays) -> dict[str, jax.Array]:
        return {"tiles": tile_table(inputs["group_sizes"][0], self.m, self.height, self.rows, _start(inputs))}

    def tiles(self, refs: dict[str, Ref]) -> Index:
        return refs["tiles"][0, TILES_IN_USE] * (self.columns * self.k_splits)

    def work(self, refs: dict[str, Ref], tile: jax.Array, rank: Index) -> WorkTile:
        tile, split = divide(tile, self.k_splits) if self.k_splits > 1 else (tile, 0)
        row, column = self._rasterize(tile, refs["tiles"][0, TILES_IN_USE])
        group, first_row, row_end = (refs["tiles"][row, field] for field in (GROUP, FIRST_ROW, ROW_END))
        # For the rows past the last group, one step beyond the end of k loads only zeros.
        is_outside = group == self.batch
        skipped = lax.select(is_outside, jnp.int32(self.k_splits * self.steps), jnp.int32(split * self.steps))
        corner, k_start = self._corner(first_row, column, rank), skipped * self.block_k
        batch, steps = (
            lax.min(group, self.batch - 1),
            lax.select(is_outside, jnp.int32(1), jnp.int32(self.steps)),
        )
        work = WorkTile(batch, split, *corner, k_start, steps, row_end=row_end, row_of_tiles=(row, rank))
        work = dataclasses.replace(work, is_outside=is_outside)
        if "places_in_use" not in refs:
            return work
        return dataclasses.replace(work, in_use=(self.m, refs["places_in_use"][0, batch]))


class RaggedMWithStart(RaggedM):
    """The rows before the first group may end in a short tile too."""

    def __init__(self, shape: Sizes, tile: Sizes, cluster: Sizes, raster_group: int, k_splits: int) -> None:
        super().__init__(shape, tile, cluster, raster_group, k_splits)
        self.rows += 1


class RaggedK(Scheduler):
    """A grouped GEMM in which each group sums its range of k to its own result. The groups are the batch.

    A tile takes as long as its group is large. So that all blocks finish together, the largest groups come
    first, and the waves are dealt out forwards and backwards in turn.
    """

    def tables(self, inputs: Arrays) -> dict[str, jax.Array]:
        return largest_first(inputs["group_sizes"][0], _start(inputs))

    def tile_of(self, cluster: jax.Array, wave: jax.Array, clusters: int) -> jax.Array:
        # The last wave may be short, and so goes forwards.
        is_backwards = (pl.cdiv(self.most_tiles, clusters) - wave) & 1 == 0
        return wave * clusters + lax.select(is_backwards, clusters - 1 - cluster, cluster)

    def work(self, refs: dict[str, Ref], tile: jax.Array, rank: Index) -> WorkTile:
        work = super().work(refs, tile, rank)
        group, start, end = (refs[name][work.batch] for name in ("group", "k_start", "k_end"))
        steps, _ = divide(lax.max(end - start, 1) + (self.block_k - 1), self.block_k)
        return dataclasses.replace(work, batch=group, out_batch=group, k_start=start, steps=steps, k_end=end)


class RaggedKInBlocks(RaggedK):
    """A group takes a step for each block of k that it has a part of. An empty one lies past all of them."""

    def work(self, refs: dict[str, Ref], tile: jax.Array, rank: Index) -> WorkTile:
        work = super().work(refs, tile, rank)
        assert work.k_end is not None
        is_empty, past = work.k_end <= work.k_start, self.steps * self.block_k
        start, end = (
            jnp.where(is_empty, past, work.k_start),
            jnp.where(is_empty, past + self.block_k, work.k_end),
        )
        steps, _ = divide(end - (start & -self.block_k) + (self.block_k - 1), self.block_k)
        return dataclasses.replace(work, k_start=start, steps=steps, k_end=end)


def scheduler_for(flat: Contraction) -> type[Scheduler]:
    if flat.ragged == "m":
        return RaggedMWithStart if flat.has("group_start") else RaggedM
    return RaggedK if flat.ragged else Scheduler


def _start(inputs: Arrays) -> jax.Array | None:
    return inputs["group_start"][0] if "group_start" in inputs else None
