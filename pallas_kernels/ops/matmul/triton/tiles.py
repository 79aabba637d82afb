"""Which tile of the result a program takes, and over which part of k."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.backends import triton
from pallas_kernels.backends.triton import Index, Refs, divide
from pallas_kernels.core.elementwise import map_elements
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.matmul.contraction import GROUPING
from pallas_kernels.ops.matmul.groups import group_bounds, tile_table
from pallas_kernels.ops.matmul.problem import MatmulProblem

_RASTER_GROUP = 8
"""Rows of tiles that are taken column by column, so that a wave shares its operands in L2."""


@dataclasses.dataclass(frozen=True)
class Config:
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    k_splits: int = 1
    """Split-K: the programs that share a tile's sum, where there are too few tiles to fill the chip."""


@dataclasses.dataclass(frozen=True)
class Tile:
    block_k: int
    batch: jax.Array
    rows: Index
    columns: Index
    first_step: jax.Array | int
    stop_step: jax.Array | int
    split: jax.Array
    group: jax.Array | int = 0
    k_start: jax.Array | None = None
    """Set where the first step may begin before the tile's part of k."""
    k_stop: jax.Array | int | None = None

    def depth(self, step: jax.Array) -> Index:
        """The positions along k of one step."""
        index = Index.span(step * self.block_k, self.block_k, 0)
        index = index if self.k_start is None else index.where(index.values >= self.k_start)
        return index if self.k_stop is None else index.below(self.k_stop)


def row_tiles(problem: MatmulProblem, config: Config) -> int:
    """The rows of tiles. For ragged rows it is an upper bound, since each group may end in a short tile."""
    short = problem.groups + problem.has("group_start") if problem.ragged == "m" else 0
    return pl.cdiv(problem.m, config.block_m) + short


def grid(problem: MatmulProblem, config: Config) -> tuple[int, int, int]:
    parts = problem.groups if problem.ragged == "k" else config.k_splits
    return row_tiles(problem, config) * pl.cdiv(problem.n, config.block_n), parts, problem.batch


def tables(problem: MatmulProblem, config: Config, inputs: Arrays) -> dict[str, jax.Array]:
    """For a ragged problem, `ranges`: the group, start and stop of each tile of rows, or of each group."""

    def ranges(sizes: jax.Array, start: jax.Array | None = None) -> jax.Array:
        if problem.ragged == "m":
            return tile_table(sizes, problem.m, config.block_m, row_tiles(problem, config), start)
        bounds = group_bounds(sizes, start)
        return jnp.stack([jnp.arange(problem.groups), bounds[:-1], bounds[1:]], -1)

    grouping = [inputs[name] for name in GROUPING if name in inputs]
    return {"ranges": map_elements(ranges, grouping, [x.ndim - 1 for x in grouping])} if grouping else {}


def place(problem: MatmulProblem, config: Config, refs: Refs) -> Tile:
    row, column = _rasterize(row_tiles(problem, config), pl.cdiv(problem.n, config.block_n))
    part, batch, steps = pl.program_id(1), pl.program_id(2), pl.cdiv(problem.k, config.block_k)
    tile = Tile(
        block_k=config.block_k,
        batch=batch,
        rows=Index.block(row, config.block_m, 0, problem.m),
        columns=Index.block(column, config.block_n, 1, problem.n),
        first_step=0,
        stop_step=steps,
        split=part,
        k_stop=problem.k if problem.k % config.block_k else None,
    )
    if config.k_splits > 1:
        per_split = pl.cdiv(steps, config.k_splits)
        stop_step = jnp.minimum((part + 1) * per_split, steps)
        return dataclasses.replace(tile, first_step=part * per_split, stop_step=stop_step)
    if problem.ragged is None:
        return tile

    entry = row if problem.ragged == "m" else part
    group, start, stop = (triton.load_shared(refs["ranges"], batch, entry, i) for i in range(3))
    if problem.ragged == "m":
        rows = Index.span(start, config.block_m, 0).below(stop)
        stop_step = steps * ((group < problem.groups) & (start < stop)).astype(jnp.int32)
        return dataclasses.replace(
            tile, rows=rows, group=jnp.minimum(group, problem.groups - 1), stop_step=stop_step
        )
    # Steps stay at multiples of the block, which keeps the loads aligned.
    first_step, stop_step = (divide(k, config.block_k)[0] for k in (start, stop + (config.block_k - 1)))
    return dataclasses.replace(
        tile, group=group, first_step=first_step, stop_step=stop_step, k_start=start, k_stop=stop
    )


def _rasterize(rows: int, columns: int) -> tuple[jax.Array, jax.Array]:
    group, within = divide(pl.program_id(0), _RASTER_GROUP * columns)
    column, row = divide(within, jnp.minimum(rows - group * _RASTER_GROUP, _RASTER_GROUP))
    return group * _RASTER_GROUP + row, column
