"""The backward pass of wide heads on Hopper: one kernel makes a block's weights and score gradients.

It is a matmul's main loop with two accumulators. Its epilogue saves both float32 products their trip through
memory, and it skips the tiles that positions and lengths hide.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.backends.mosaic.common import layouts
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, Ref, divide
from pallas_kernels.backends.mosaic.common.launch import launch, scratch_bytes
from pallas_kernels.backends.mosaic.hopper import HOPPER, mma
from pallas_kernels.backends.mosaic.tma import tiles
from pallas_kernels.backends.mosaic.tma.ring_buffer import Ring
from pallas_kernels.backends.mosaic.tma.tiles import Tile
from pallas_kernels.backends.mosaic.tma.warp_specialization import specialise
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.kernel import Priority
from pallas_kernels.core.padding import aligned_width, pad_to
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention import lookups, scores, visibility
from pallas_kernels.ops.attention.backward import padded_rows
from pallas_kernels.ops.attention.hopper import auxiliary, schedule, sequences, wide_forward
from pallas_kernels.ops.attention.hopper.auxiliary import RegisterBlock
from pallas_kernels.ops.attention.hopper.backward.plan import CONSUMERS, TILE, width
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.attention.visibility import Blocking
from pallas_kernels.ops.attention.wide import KernelTiling, Recomputed, WideAttention
from pallas_kernels.ops.attention.xla.tiling import Block

_BLOCKING = Blocking(TILE, TILE)
_PRODUCTS = (("query", "key"), ("d_out", "value"))
_RESULTS = ("weights", "d_dots")
_PIECE = 64
"""The columns of both factors that arrive together."""


class HopperWide(WideAttention):
    name = "hopper/Wide"
    backend = HOPPER

    def priority(self, problem: AttentionProblem, chip: Chip) -> Priority | None:
        is_fused = not problem.is_backward and wide_forward.applies(problem)
        return None if is_fused else super().priority(problem, chip)

    def recomputer(self, tiling: KernelTiling, rows: Arrays) -> Callable[[Block], Recomputed]:
        problem, inputs = tiling.problem, tiling.inputs
        if not wide_forward.applies(problem):
            return super().recomputer(tiling, rows)
        problem, inputs = lookups.hoisted(problem, inputs, gathers=True)
        loaded = dict.fromkeys(sum(_PRODUCTS, ()), TILE)
        arrays = sequences.prepare(inputs, loaded, cleaned=tuple(loaded)) | padded_rows(rows, TILE)
        span = visibility.span(problem, inputs, _BLOCKING)
        for name in ("first", "stop"):
            bound = jnp.asarray(getattr(span, name)[:, 0], jnp.int32)
            arrays[name] = pad_to(bound, 1, pl.cdiv(tiling.blocking.queries, TILE))
        arrays |= auxiliary.prepare(problem, inputs, _BLOCKING)
        return functools.partial(_recompute, problem, tiling.chip, arrays)


KERNEL = HopperWide()


class Scratch(NamedTuple):
    factors: Ring
    bias: auxiliary.NoBias
    out: Ref


def _allocate(problem: AttentionProblem, chip: Chip) -> Scratch:
    def with_stages(stages: int) -> Scratch:
        factors = tiles.allocate(2 * stages, TILE, _PIECE, problem.dtype)
        return Scratch(
            Ring.allocate(factors, stages=stages, copies=2, consumers=CONSUMERS),
            auxiliary.allocate_bias(problem, _BLOCKING, 1, CONSUMERS),
            tiles.allocate(CONSUMERS, WARPGROUP_ROWS, TILE, problem.dtype),
        )

    return next(x for x in map(with_stages, (6, 5, 4)) if scratch_bytes(x) <= chip.scratch_bytes)


def _recompute(problem: AttentionProblem, chip: Chip, arrays: Arrays, block: Block) -> Recomputed:
    shape = problem.batch, problem.heads, block.queries, pl.align_to(block.keys, aligned_width(problem.dtype))
    grid = *shape[:2], pl.cdiv(block.queries, TILE), pl.cdiv(block.keys, TILE)
    blocks = min(chip.cores, math.prod(grid))

    def body(refs: dict[str, Ref], scratch: Scratch) -> None:
        parts = problem, grid, blocks, refs, scratch
        specialise(_Producer(*parts).run, lambda index: _Consumer(*parts, index).run(), consumers=CONSUMERS)

    found = launch(
        body,
        {**arrays, "corner": jnp.int32([block.row * grid[2], block.column * grid[3]])},
        dict.fromkeys(_RESULTS, jax.ShapeDtypeStruct(shape, problem.dtype)),
        _allocate(problem, chip),
        name="attention_backward_scores",
        chip=chip,
        blocks=blocks,
        warpgroups=CONSUMERS + 1,
    )
    return Recomputed(found["weights"][..., : block.keys], found["d_dots"][..., : block.keys], None)


class _Work(NamedTuple):
    batch: jax.Array
    head: jax.Array
    down: jax.Array
    across: jax.Array
    """The tile's place in the block, and then among all of its head's."""
    row: jax.Array
    column: jax.Array
    is_live: jax.Array


@dataclasses.dataclass(frozen=True)
class _Role:
    problem: AttentionProblem
    grid: tuple[int, ...]
    blocks: int
    refs: dict[str, Ref]
    scratch: Scratch

    def pieces(self, name: str) -> int:
        return pl.cdiv(width(self.problem, name), _PIECE)

    def first_item(self, live: jax.Array, product: int) -> jax.Array:
        """In the ring, after so many `live` tiles."""
        return live * (self.pieces("key") + self.pieces("value")) + product * self.pieces("key")

    def each_tile(self, body: Callable[[_Work, jax.Array], None]) -> jax.Array:
        """`body` also takes the count of live tiles so far, which is returned."""

        def tile(_: jax.Array, index: jax.Array, live: jax.Array) -> jax.Array:
            rest, across = divide(index, self.grid[3])
            rest, down = divide(rest, self.grid[2])
            batch, head = divide(rest, self.grid[1])
            row, column = self.refs["corner"][0] + down, self.refs["corner"][1] + across
            start, stop = (
                x[batch if len(x) > 1 else 0, row] for x in (self.refs["first"], self.refs["stop"])
            )
            is_live = (start <= column) & (column < stop)
            body(_Work(batch, head, down, across, row, column, is_live), live)
            return live + is_live.astype(jnp.int32)

        return schedule.in_rotation(math.prod(self.grid), self.blocks, tile, jnp.int32(0))[1]


class _Producer(_Role):
    def run(self) -> None:
        live = self.each_tile(lambda work, live: pl.when(work.is_live)(lambda: self._tile(work, live)))
        self.scratch.factors.close(self.first_item(live, 0))
        self.scratch.bias.close(live)

    def _tile(self, work: _Work, live: jax.Array) -> None:
        ring, key_head = self.scratch.factors, divide(work.head, self.problem.group)[0]
        places = (work.batch, work.head, work.row), (work.batch, key_head, work.column)

        def load(product: int, piece: jax.Array) -> None:
            slot, barrier = ring.acquire(self.first_item(live, product) + piece)
            for side, (name, place) in enumerate(zip(_PRODUCTS[product], places, strict=True)):
                sequences.load(
                    self.refs, name, Tile.of(ring.data, 2 * slot + side), place, barrier, piece * _PIECE
                )

        for product, (name, _) in enumerate(_PRODUCTS):
            pl.loop(jnp.int32(0), jnp.int32(self.pieces(name)))(functools.partial(load, product))
        self.scratch.bias.load(self.refs, live, (work.batch, work.head, work.row * TILE, work.column * TILE))


@dataclasses.dataclass(frozen=True)
class _Consumer(_Role):
    index: jax.Array

    def run(self) -> None:
        self.each_tile(self._tile)
        tiles.wait_for_stores()

    def _tile(self, work: _Work, live: jax.Array) -> None:
        def nothing() -> list[jax.Array]:
            return [layouts.full((WARPGROUP_ROWS, TILE), 0.0, self.problem.dtype) for _ in _RESULTS]

        results = lax.cond(work.is_live, lambda: self._results(work, live), nothing)
        corner = work.batch, work.head, work.down * TILE + self.index * WARPGROUP_ROWS, work.across * TILE
        for name, x in zip(_RESULTS, results, strict=True):
            Tile.of(self.scratch.out, self.index).write_through(x, self.refs[name], corner, rows_axis=2)

    def _results(self, work: _Work, live: jax.Array) -> list[jax.Array]:
        problem, corner = self.problem, (work.row * TILE + self.index * WARPGROUP_ROWS, work.column * TILE)
        block = RegisterBlock(problem, _BLOCKING, self.refs, work.batch, work.head, *corner).prefetched()

        def row(name: str) -> jax.Array:
            ref = self.refs[name].at[work.batch, work.head, pl.ds(block.first_row, WARPGROUP_ROWS)]
            return layouts.spread(layouts.load_vector(ref, 0), block.shape, 0)

        row_max, log2_sum, delta = map(row, ("row_max", "log2_sum", "delta"))
        dots, d_weights = (self._product(live, product) for product in range(len(_PRODUCTS)))
        block = self.scratch.bias.fetched(block, live, self.index)
        self.scratch.bias.release(live)
        scored = scores.from_dots(problem, block, dots, partial=True)
        weights = scores.probabilities(problem, scored.values - row_max, log2_sum)
        _, d_dots = scores.gradients(problem, block, scored, weights, d_weights, delta)
        return [x.astype(problem.dtype) for x in (scores.after_dropout(problem, block, weights), d_dots)]

    def _product(self, live: jax.Array, product: int) -> jax.Array:
        ring = self.scratch.factors
        first = self.first_item(live, product)
        count = self.pieces(_PRODUCTS[product][0])

        def start(piece: jax.Array | int, total: mma.Accumulator | None) -> mma.Accumulator:
            slot = ring.wait(first + piece)
            left = Tile.of(ring.data, 2 * slot).row_band(self.index * WARPGROUP_ROWS, WARPGROUP_ROWS)
            return mma.start(left, Tile.of(ring.data, 2 * slot + 1).T, total)

        def step(piece: jax.Array, total: mma.Accumulator) -> mma.Accumulator:
            total = start(piece, total)
            mma.drain(1)
            ring.release(first + piece - 1, fence=False)
            return total

        total = mma.wait(lax.fori_loop(jnp.int32(1), jnp.int32(count), step, start(0, None)))
        ring.release(first + count - 1, fence=False)
        return total
