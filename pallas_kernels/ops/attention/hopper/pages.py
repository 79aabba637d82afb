"""How keys and values reach shared memory from the pages of a cache."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backends.mosaic.common import lanes
from pallas_kernels.backends.mosaic.common.indexing import Index, Ref
from pallas_kernels.backends.mosaic.tma import tiles
from pallas_kernels.backends.mosaic.tma.fence import proxy_fence
from pallas_kernels.backends.mosaic.tma.ring_buffer import Ring
from pallas_kernels.backends.mosaic.tma.tiles import Tile
from pallas_kernels.ops.attention import cache, visibility
from pallas_kernels.ops.attention.hopper.schedule import select
from pallas_kernels.ops.attention.problem import AttentionProblem

type _Corner = tuple[jax.Array, jax.Array, jax.Array]
"""Batch, first key and key head."""

SWIZZLE_ROWS = 8
"""A copy fills a multiple of this many rows of a tile, so a page must hold such a multiple."""


def piece_rows(page_size: int, rows: int) -> int:
    """A block of `rows` keys is copied in *pieces* of this many, none of which straddles two pages."""
    return math.gcd(page_size, rows)


def allocate_ring(problem: AttentionProblem, name: str, stages: int, rows: int, *, consumers: int) -> Ring:
    """For blocks of "key" or "value"."""
    data = tiles.allocate(stages, rows, problem.inputs[name].shape[-1], problem.inputs[name].dtype)
    return Ring.allocate(data, stages=stages, copies=_copies(problem, name, rows), consumers=consumers)


def _copies(problem: AttentionProblem, name: str, rows: int) -> int:
    spec, pieces = problem.inputs[name], rows // piece_rows(cache.page_size(problem), rows)
    return pieces * tiles.chunk_count(spec.shape[-1], spec.dtype)


def look_up(refs: dict[str, Ref], batch: jax.Array, positions: jax.Array) -> jax.Array:
    """The page of each lane's key. An entry that names no page is clamped to one that exists."""
    pool, size, *_ = refs["key"].shape
    return jnp.clip(
        lanes.load(refs["page_table"].at[batch], lax.div(positions, jnp.int32(size))), 0, pool - 1
    )


def piece_starts(refs: dict[str, Ref], first: jax.Array, rows: int) -> jax.Array:
    """The first key of each lane's piece, in the block from `first` on. Spare lanes repeat the last."""
    piece = piece_rows(refs["key"].shape[1], rows)
    return first + jnp.minimum(lanes.index() * piece, rows - piece)


def load_pieces(
    source: Ref, tile: Tile, pages: jax.Array, first: jax.Array, head: Index, barrier: Ref
) -> None:
    """Starts to copy the block of keys from `first` on, whose pieces lie in the lanes' `pages`."""
    size = source.shape[1]
    piece = piece_rows(size, tile.rows)
    for number, row in enumerate(range(0, tile.rows, piece)):
        slot = 0 if piece == size else lax.rem(first + row, jnp.int32(size))
        tile.row_band(row, piece).load(
            source, (lanes.pick(pages, number), slot, head, 0), barrier, rows_axis=1
        )


def allocate_edge(problem: AttentionProblem, rows: int) -> Any:
    """The barrier of `load_values`, if the cache has pages."""
    return plgpu.Barrier(num_arrivals=_copies(problem, "value", rows)) if problem.has("page_table") else None


def load(refs: dict[str, Ref], name: str, tile: Tile, corner: _Corner, barrier: Ref) -> None:
    batch, first, head = corner
    pages = look_up(refs, batch, piece_starts(refs, first, tile.rows))
    load_pieces(refs[name], tile, pages, first, head, barrier)


def load_values(
    problem: AttentionProblem, refs: dict[str, Ref], tile: Tile, corner: _Corner, barrier: Ref, edge: Ref
) -> None:
    """A weight of zero would not stop a NaN in an unused slot, or in a page that a window has left behind.

    So a block at either end of the visible keys is copied on the barrier `edge`. The producer's warp waits
    for it, and zeroes the unseen rows.
    """
    batch, first, head = corner
    seen = visibility.key_range(problem, lambda name: select(refs[name], batch, head)[0])
    low, high = (bound - first for bound in seen)

    def cleaned() -> None:
        load(refs, "value", tile, corner, edge)
        plgpu.barrier_wait(edge)
        tile.keep_rows(low, high, threads=lanes.COUNT)
        proxy_fence()
        pl.loop(0, _copies(problem, "value", tile.rows))(lambda _: plgpu.barrier_arrive(barrier))

    lax.cond((low > 0) | (high < tile.rows), cleaned, lambda: load(refs, "value", tile, corner, barrier))
