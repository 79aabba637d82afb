"""The forward pass for head dims up to 512, where the output of 64 queries fills two warpgroups' registers.

One warpgroup makes the scores and the softmax, and posts the weights in shared memory. Two more each multiply
them by half of the value columns. Shared memory holds hardly more than one block of each operand, so keys
arrive in pieces of their columns and values in halves of their rows, and each is replaced once it is read.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backends.mosaic.common import layouts, spill
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, Index, Ref, divide
from pallas_kernels.backends.mosaic.common.launch import launch, scratch_bytes
from pallas_kernels.backends.mosaic.hopper import mma
from pallas_kernels.backends.mosaic.tma import tiles
from pallas_kernels.backends.mosaic.tma.fence import proxy_fence
from pallas_kernels.backends.mosaic.tma.ring_buffer import Ring
from pallas_kernels.backends.mosaic.tma.tiles import Tile
from pallas_kernels.backends.mosaic.tma.warp_specialization import specialise
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention import scores
from pallas_kernels.ops.attention.hopper import auxiliary, forward, schedule, sequences
from pallas_kernels.ops.attention.hopper.accumulate import STRIP, rescaled_if_moved, whole_sums
from pallas_kernels.ops.attention.hopper.auxiliary import RegisterBlock
from pallas_kernels.ops.attention.hopper.schedule import Queue, Work
from pallas_kernels.ops.attention.mosaic_softmax import QueriesAsRows
from pallas_kernels.ops.attention.problem import FEW_QUERIES, WIDEST_FUSED_HEAD, AttentionProblem
from pallas_kernels.ops.attention.softmax import OnlineSoftmax, Rows, keys_between_promotions
from pallas_kernels.ops.attention.visibility import Blocking

WIDEST_HEAD = 512
BLOCKING = Blocking(WARPGROUP_ROWS, 64)
_OUTPUT_CONSUMERS = 2
_PIECE = 128
"""The columns of the keys that arrive together."""
_HALVES = 2
_HALF = BLOCKING.keys // _HALVES


@dataclasses.dataclass(frozen=True)
class WideForwardConfig:
    stages: int
    """The pieces of keys in shared memory."""
    heads_at_once: int


class Scratch(NamedTuple):
    queries: Ring
    keys: Ring
    bias: auxiliary.NoBias
    posts: Ring
    """A block's weights and the factor for the output so far. A tile's last post has its final factors."""
    values: Ref
    """An output consumer loads its own, and its output leaves the same way."""
    values_landed: Ref
    work: Ring


def applies(problem: AttentionProblem) -> bool:
    """Whether both passes make their scores in kernels. If not, XLA does in both: its bits differ."""
    learns_bias = "bias" in (*problem.later_gradients, *problem.auxiliary_gradients)
    is_wide = WIDEST_FUSED_HEAD < max(problem.dim, problem.value_dim) <= WIDEST_HEAD
    return is_wide and problem.queries > FEW_QUERIES and not learns_bias


def allocate(problem: AttentionProblem, config: WideForwardConfig, chip: Chip) -> Scratch | None:
    ring = functools.partial(tiles.allocate_ring, dtype=problem.dtype, consumers=1)
    weights = tiles.allocate(2, BLOCKING.queries, BLOCKING.keys, problem.dtype)
    factors = plgpu.SMEM((2, 2, BLOCKING.queries), jnp.float32)
    scratch = Scratch(
        queries=ring(1, BLOCKING.queries, problem.dim),
        keys=ring(config.stages, BLOCKING.keys, _PIECE),
        bias=auxiliary.allocate_bias(problem, BLOCKING, 1, 1),
        posts=Ring.allocate((weights, factors), stages=2, copies=1, consumers=_OUTPUT_CONSUMERS),
        values=tiles.allocate(_OUTPUT_CONSUMERS, BLOCKING.keys, _share(problem), problem.dtype),
        values_landed=plgpu.Barrier(
            num_arrivals=tiles.chunk_count(_share(problem), problem.dtype),
            num_barriers=_OUTPUT_CONSUMERS * _HALVES,
        ),
        work=schedule.allocate_pipeline(_OUTPUT_CONSUMERS + 1),
    )
    return scratch if scratch_bytes(scratch) <= chip.scratch_bytes else None


def _share(problem: AttentionProblem) -> int:
    """An output consumer's columns."""
    return pl.align_to(pl.cdiv(problem.value_dim, _OUTPUT_CONSUMERS), tiles.chunk_width(problem.dtype))


def run(problem: AttentionProblem, config: WideForwardConfig, chip: Chip, inputs: Arrays) -> Arrays:
    order, tables = forward.schedule_tiles(problem, inputs, BLOCKING, config.heads_at_once, chip)
    rows = {"query": BLOCKING.queries, "key": BLOCKING.keys, "value": _HALF}
    arrays = sequences.prepare(inputs, rows, cleaned=("value",)) | auxiliary.prepare(
        problem, inputs, BLOCKING
    )
    stored = forward.stored_outputs(problem, BLOCKING)
    if keys_between_promotions(problem):
        shape = (order.blocks, _OUTPUT_CONSUMERS, WARPGROUP_ROWS, _share(problem))
        stored["spill"] = jax.ShapeDtypeStruct(shape, jnp.float32)

    def body(refs: dict[str, Ref], scratch: Scratch) -> None:
        shared = problem, refs, scratch, Queue(order, refs, scratch.work)
        specialise(
            _Producer(*shared).run,
            lambda index: lax.cond(
                index == _OUTPUT_CONSUMERS, _ScoreConsumer(*shared).run, _OutputConsumer(*shared, index).run
            ),
            consumers=_OUTPUT_CONSUMERS + 1,
        )

    results = launch(
        body,
        arrays | tables,
        stored,
        allocate(problem, config, chip),
        name="attention_forward_wide",
        chip=chip,
        blocks=order.blocks,
        warpgroups=_OUTPUT_CONSUMERS + 2,
        sums=order.counter(),
    )
    return forward.given_outputs(problem, results)


@dataclasses.dataclass(frozen=True)
class _Role:
    problem: AttentionProblem
    refs: dict[str, Ref]
    scratch: Scratch
    queue: Queue

    @property
    def softmax(self) -> OnlineSoftmax:
        return OnlineSoftmax(self.problem, QueriesAsRows())

    @property
    def pieces(self) -> int:
        return pl.cdiv(self.problem.dim, _PIECE)

    def key_head(self, work: Work) -> jax.Array:
        return divide(work.head, self.problem.group)[0]


class _Producer(_Role):
    def run(self) -> None:
        tile_count, items = self.queue.produce(self._tile, jnp.int32(0))
        self.scratch.queries.close(tile_count)
        self.scratch.keys.close(items * self.pieces)
        self.scratch.bias.close(items)
        self.queue.close(tile_count)

    def _tile(self, number: jax.Array, work: Work, items: jax.Array) -> jax.Array:
        def load_step(step: jax.Array, item: jax.Array) -> jax.Array:
            block = self.queue.block(work, step)
            for piece in range(self.pieces):
                place = work.batch, self.key_head(work), block
                self._load("key", self.scratch.keys, item * self.pieces + piece, place, piece * _PIECE)
            corner = work.tile * BLOCKING.queries, block * BLOCKING.keys
            self.scratch.bias.load(self.refs, item, (work.batch, work.head, *corner))
            return item + 1

        self._load("query", self.scratch.queries, number, (work.batch, work.head, work.tile), 0)
        return lax.fori_loop(jnp.int32(0), work.visits.total, load_step, items)

    def _load(self, name: str, ring: Ring, item: jax.Array, place: sequences.Place, column: int) -> None:
        slot, barrier = ring.acquire(item)
        sequences.load(self.refs, name, Tile.of(ring.data, slot), place, barrier, column)


class _ScoreConsumer(_Role):
    """It counts its blocks of keys, and its posts, of which each tile has one more."""

    def run(self) -> None:
        _, posts = self.queue.consume(self._tile, (jnp.int32(0), jnp.int32(0)))
        self.scratch.posts.close(posts)

    def _tile(
        self, number: jax.Array, work: Work, counts: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        rows = self.softmax.empty(
            layouts.full((WARPGROUP_ROWS,), -jnp.inf), layouts.full((WARPGROUP_ROWS, STRIP), 0.0)
        )
        step, first_full = functools.partial(self._step, number, work, counts[0]), work.visits.partial
        self.scratch.queries.wait(number)
        rows = lax.fori_loop(jnp.int32(0), first_full, functools.partial(step, partial=True), rows)
        rows = lax.fori_loop(first_full, work.visits.total, functools.partial(step, partial=False), rows)
        self.scratch.queries.release(number, fence=False)

        block, items = self._block(work, jnp.int32(0)), counts[0] + work.visits.total
        factor, exact_factor, statistics = self.softmax.factors(block, whole_sums(rows))
        self._post(items + number, [factor, exact_factor])
        for name, x in statistics.items():
            self.refs[name][work.batch, work.head, pl.ds(block.first_row, WARPGROUP_ROWS)] = x
        return items, items + number + 1

    def _step(
        self, number: jax.Array, work: Work, items: jax.Array, step: jax.Array, rows: Rows, *, partial: bool
    ) -> Rows:
        problem, item = self.problem, items + step
        block = self._block(work, self.queue.block(work, step) * BLOCKING.keys).prefetched()
        dots = self._dots(item)
        block = self.scratch.bias.fetched(block, item, 0)
        self.scratch.bias.release(item)
        values = scores.from_dots(problem, block, dots, partial=partial).values
        rows, weights, rescale = self.softmax.update(rows, values, partial=partial)
        self._post(item + number, [rescale], scores.drop(problem, block, weights).astype(problem.dtype))
        return self.softmax.add_rounded(rows, weights, problem.dtype)

    def _dots(self, item: jax.Array) -> jax.Array:
        ring, first, running = self.scratch.keys, item * self.pieces, None
        depth = mma.padded_depth(self.problem.dim, self.problem.dtype)
        for piece, column in enumerate(range(0, depth, _PIECE)):
            keys = Tile.of(ring.data, ring.wait(first + piece), min(_PIECE, depth - column))
            queries = Tile.of(self.scratch.queries.data).column_band(column, keys.columns)
            running = mma.start(queries, keys.T, running)
            if piece:
                mma.drain(1)
                ring.release(first + piece - 1, fence=False)
        assert running is not None
        dots = mma.wait(running)
        ring.release(first + self.pieces - 1, fence=False)
        return dots

    def _post(self, post: jax.Array, factors: list[jax.Array], weights: jax.Array | None = None) -> None:
        slot, written = self.scratch.posts.acquire(post)
        for which, factor in enumerate(factors):
            self.scratch.posts.data[1][slot, which] = factor
        if weights is not None:
            Tile.of(self.scratch.posts.data[0], slot).write(weights)
        proxy_fence()
        plgpu.barrier_arrive(written)

    def _block(self, work: Work, first_key: jax.Array) -> RegisterBlock:
        first_query = work.tile * BLOCKING.queries
        return RegisterBlock(self.problem, BLOCKING, self.refs, work.batch, work.head, first_query, first_key)


type _Sums = tuple[jax.Array, jax.Array]
"""The output over a run of steps, and the factor for what came before the run."""


@dataclasses.dataclass(frozen=True)
class _OutputConsumer(_Role):
    index: jax.Array

    @property
    def values(self) -> Tile:
        return Tile.of(self.scratch.values, self.index)

    def run(self) -> None:
        self.queue.consume(self._tile, jnp.int32(0))

    def _tile(self, _: jax.Array, work: Work, posts: jax.Array) -> jax.Array:
        for half in range(_HALVES):
            self._load(work, jnp.int32(0), half)
        if keys_between_promotions(self.problem):
            out = self._promoted_steps(work, posts)
        else:
            out, _ = self._steps(work, posts, jnp.int32(0), work.visits.total)
        last = posts + work.visits.total
        slot = self.scratch.posts.wait(last)
        outputs = self.softmax.outputs(out, self._factor(slot, 0), self._factor(slot, 1))
        self.scratch.posts.release(last, fence=False)
        corner = work.batch, work.tile * BLOCKING.queries, work.head, self.index * self.values.columns
        for name, x in outputs.items():
            x = lax.bitcast_convert_type(x, self.problem.dtype)
            self.values.write_through(x, self.refs[name], corner, rows_axis=1)
        tiles.wait_for_stores()
        return last + 1

    def _promoted_steps(self, work: Work, posts: jax.Array) -> jax.Array:
        length = pl.cdiv(keys_between_promotions(self.problem) or 0, BLOCKING.keys)
        place = self.refs["spill"].at[lax.axis_index("block"), self.index]

        def run(index: jax.Array, _: jax.Array) -> jax.Array:
            stop = jnp.minimum((index + 1) * length, work.visits.total)
            out, decay = self._steps(work, posts, index * length, stop)
            total = lax.cond(
                index == 0, lambda: out, lambda: out + self.softmax.scaled(spill.load(place), decay)
            )
            pl.when(stop < work.visits.total)(lambda: spill.store(place, total))
            return total

        runs, _ = divide(work.visits.total + length - 1, length)
        return lax.fori_loop(jnp.int32(0), runs, run, layouts.full(place.shape, 0.0))

    def _steps(self, work: Work, posts: jax.Array, first: jax.Array, stop: jax.Array) -> _Sums:
        def step(step: jax.Array, sums: _Sums) -> _Sums:
            slot = self.scratch.posts.wait(posts + step)
            rescale, weights = self._factor(slot, 0), Tile.of(self.scratch.posts.data[0], slot)
            out = mma.accumulator(
                rescaled_if_moved(self.softmax, mma.value(mma.Accumulator(sums[0])), rescale)
            )
            for half in range(_HALVES):
                plgpu.barrier_wait(self._landed(half))
                out = mma.start(weights.column_band(half * _HALF, _HALF), self._half(half), out, widest=128)
                out = mma.accumulator(mma.wait(out))
                plgpu.commit_smem()  # Every warp has read this half.
                pl.when(step + 1 < work.visits.total)(functools.partial(self._load, work, step + 1, half))
            self.scratch.posts.release(posts + step, fence=False)
            return out, sums[1] * rescale

        nothing = mma.zeros(WARPGROUP_ROWS, self.values.columns), layouts.full((WARPGROUP_ROWS,), 1.0)
        out, decay = lax.fori_loop(first, stop, step, nothing)
        return mma.value(out), decay

    def _load(self, work: Work, step: jax.Array, half: int) -> None:
        place = work.batch, self.key_head(work), _HALVES * self.queue.block(work, step) + half
        column = self.index * self.values.columns
        sequences.load(self.refs, "value", self._half(half), place, self._landed(half), column)

    def _half(self, half: int) -> Tile:
        return self.values.row_band(half * _HALF, _HALF)

    def _landed(self, half: int) -> Ref:
        return self.scratch.values_landed.at[_HALVES * self.index + half]

    def _factor(self, slot: Index, which: int) -> jax.Array:
        return layouts.load_vector(self.scratch.posts.data[1].at[slot, which], 0)
