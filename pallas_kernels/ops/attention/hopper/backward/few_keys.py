"""The backward pass where one block holds all of a head's keys, as in short sequences and cross-attention.

Queries are the rows, so a consumer has whole rows of scores. It takes their softmax and `delta` in registers,
and stores dQ as it is. The kernel reads neither the output nor the statistics, and needs no float32 buffer.
The consumers then trade their weights and score gradients: one adds up dV for all rows, and the other dK.

Memory bounds it, which leaves time to multiply the score gradients as two 16-bit terms. So their rounding
does not meet the part that the keys share.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backends.mosaic.common import layouts
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, Ref, divide
from pallas_kernels.backends.mosaic.common.launch import launch, scratch_bytes
from pallas_kernels.backends.mosaic.hopper import mma
from pallas_kernels.backends.mosaic.tma import tiles
from pallas_kernels.backends.mosaic.tma.fence import proxy_fence
from pallas_kernels.backends.mosaic.tma.ring_buffer import Ring
from pallas_kernels.backends.mosaic.tma.tiles import Tile
from pallas_kernels.backends.mosaic.tma.warp_specialization import specialise
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.kernel import fastest_first
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention import scores
from pallas_kernels.ops.attention.hopper import auxiliary, sequences
from pallas_kernels.ops.attention.hopper.auxiliary import RegisterBlock
from pallas_kernels.ops.attention.hopper.backward.kernels import bias_gradient, sum_splits
from pallas_kernels.ops.attention.hopper.backward.plan import CONSUMERS, TILE
from pallas_kernels.ops.attention.hopper.schedule import select
from pallas_kernels.ops.attention.mosaic_softmax import QueriesAsRows
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.attention.softmax import OnlineSoftmax, finite
from pallas_kernels.ops.attention.visibility import Blocking

_RESIDENT, _STREAMED = ("key", "value"), ("d_out", "query")
"""Consumer i multiplies slot i of `Scratch.traded` by streamed operand i."""
_WRITTEN, _READ = range(2)
_MATRIX_REGISTERS = 200


@dataclasses.dataclass(frozen=True)
class FewKeysConfig:
    query_splits: int
    """The tiles among which a key head's blocks of queries are divided, to fill the chip."""


class Scratch(NamedTuple):
    resident: Ring
    streamed: Ring
    bias: auxiliary.NoBias
    traded: Ref
    """The weights, and the scores' gradient."""
    barriers: Ref
    out: Ref


def suits(problem: AttentionProblem, chip: Chip) -> bool:
    """Whether the keys are all that the softmax has, and their scores and one gradient fit in registers."""
    is_whole = problem.has_all_keys and not (problem.has("sinks") or problem.has("d_log_sum"))
    others = set(problem.auxiliary_gradients) - (set() if problem.reproducible else {"bias"})
    if not is_whole or others or problem.scale is None or problem.dim != problem.value_dim:
        return False
    keys, matrices = _blocking(problem).keys, 2 + bool(problem.soft_cap) + bool(problem.score_mod)
    registers = keys * (matrices * WARPGROUP_ROWS + problem.dim) // 128
    return registers <= _MATRIX_REGISTERS and _allocate(problem, chip) is not None


def configs(problem: AttentionProblem, chip: Chip) -> tuple[FewKeysConfig, ...]:
    """Ranked by the bytes that the busiest block moves, in blocks of queries."""
    steps, heads, timed = _steps(problem), problem.batch * problem.kv_heads, []
    for splits in dict.fromkeys(pl.cdiv(steps, pl.cdiv(steps, count)) for count in range(1, 2 * chip.cores)):
        per_tile = pl.cdiv(steps, splits) + problem.keys / TILE * (2 if splits > 1 else 1)
        timed.append((pl.cdiv(heads * splits, chip.cores) * per_tile, FewKeysConfig(splits)))
    return fastest_first(timed)


def backward(problem: AttentionProblem, config: FewKeysConfig, chip: Chip, inputs: Arrays) -> Arrays:
    blocking, heads = _blocking(problem), problem.kv_heads * config.query_splits
    rows = dict.fromkeys(_STREAMED, TILE) | dict.fromkeys(_RESIDENT, blocking.keys)
    arrays = sequences.prepare(inputs, rows, cleaned=tuple(rows)) | auxiliary.prepare(
        problem, inputs, blocking
    )
    query, sums = arrays["query"], {}
    by_split = jax.ShapeDtypeStruct((problem.batch, problem.keys, heads, query.shape[3]), problem.dtype)
    if problem.auxiliary_gradients:
        *shared, queries, _ = problem.inputs["bias"].shape
        sums["d_bias"] = jax.ShapeDtypeStruct(
            (*shared, pl.align_to(queries, TILE), blocking.keys), jnp.float32
        )
    blocks = min(chip.cores, problem.batch * heads)

    def body(refs: dict[str, Ref], scratch: Scratch) -> None:
        parts = problem, config, blocks, refs, scratch
        specialise(_Producer(*parts).run, lambda index: _Consumer(*parts, index).run(), consumers=CONSUMERS)

    raw = launch(
        body,
        arrays,
        {"d_query": jax.ShapeDtypeStruct(query.shape, problem.dtype), "d_key": by_split, "d_value": by_split},
        _allocate(problem, chip),
        name="attention_backward_few_keys",
        chip=chip,
        blocks=blocks,
        warpgroups=CONSUMERS + 1,
        sums=sums,
    )
    found = {f"d_{name}": sum_splits(raw[f"d_{name}"], inputs[name].shape) for name in _RESIDENT}
    found["d_query"] = raw["d_query"][..., : problem.dim]
    found |= {name: bias_gradient(raw[name], inputs["bias"].shape) for name in sums}
    return {name: found[name].astype(spec.dtype) for name, spec in problem.outputs.items()}


def _blocking(problem: AttentionProblem) -> Blocking:
    return Blocking(TILE, pl.align_to(problem.keys, WARPGROUP_ROWS))


def _steps(problem: AttentionProblem) -> int:
    """The blocks of queries that meet one key head."""
    return problem.group * pl.cdiv(problem.queries, TILE)


def _allocate(problem: AttentionProblem, chip: Chip) -> Scratch | None:
    blocking, dim, dtype = _blocking(problem), problem.dim, problem.dtype

    def pairs(stages: int, rows: int) -> Ring:
        data, copies = tiles.allocate(2 * stages, rows, dim, dtype), 2 * tiles.chunk_count(dim, dtype)
        return Ring.allocate(data, stages=stages, copies=copies, consumers=CONSUMERS)

    for resident_stages, bias_stages in ((2, 2), (1, 2), (1, 1)):
        scratch = Scratch(
            resident=pairs(resident_stages, blocking.keys),
            streamed=pairs(2, TILE),
            bias=auxiliary.allocate_bias(problem, blocking, bias_stages, CONSUMERS),
            traded=tiles.allocate(2, TILE, blocking.keys, dtype),
            barriers=plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=2),
            out=tiles.allocate(CONSUMERS, WARPGROUP_ROWS, dim, dtype),
        )
        if scratch_bytes(scratch) <= chip.scratch_bytes:
            return scratch
    return None


class _Work(NamedTuple):
    """A block's `number`th tile."""

    number: jax.Array
    batch: jax.Array
    key_head: jax.Array
    split: jax.Array


@dataclasses.dataclass(frozen=True)
class _Role:
    problem: AttentionProblem
    config: FewKeysConfig
    blocks: int
    refs: dict[str, Ref]
    scratch: Scratch

    def _each_tile(self, body: Callable[[_Work, jax.Array], jax.Array]) -> tuple[jax.Array, jax.Array]:
        """Tiles are dealt in rotation. Returns the counts of this block's tiles and of its steps."""
        problem, splits, first = self.problem, self.config.query_splits, lax.axis_index("block")
        count, _ = divide(problem.batch * problem.kv_heads * splits - first + self.blocks - 1, self.blocks)

        def tile(number: jax.Array, items: jax.Array) -> jax.Array:
            head, split = divide(first + number * self.blocks, splits)
            return body(_Work(number, *divide(head, problem.kv_heads), split), items)

        return count, lax.fori_loop(jnp.int32(0), count, tile, jnp.int32(0))

    def _each_step[C](self, work: _Work, body: Callable[[jax.Array, jax.Array, C], C], carry: C) -> C:
        """`body` takes the query head, and the number of its block of queries."""
        problem, steps = self.problem, _steps(self.problem)
        length = pl.cdiv(steps, self.config.query_splits)

        def step(number: jax.Array, carry: C) -> C:
            member, block = divide(number, pl.cdiv(problem.queries, TILE))
            return body(work.key_head * problem.group + member, block, carry)

        return lax.fori_loop(work.split * length, jnp.minimum((work.split + 1) * length, steps), step, carry)


class _Producer(_Role):
    def run(self) -> None:
        tile_count, items = self._each_tile(self._tile)
        self.scratch.resident.close(tile_count)
        self.scratch.streamed.close(items)
        self.scratch.bias.close(items)

    def _tile(self, work: _Work, items: jax.Array) -> jax.Array:
        def step(head: jax.Array, block: jax.Array, item: jax.Array) -> jax.Array:
            self._load(self.scratch.streamed, _STREAMED, item, (work.batch, head, block))
            pl.when(item == items)(load_resident)  # after the first block, whose slot comes free sooner
            self.scratch.bias.load(self.refs, item, (work.batch, head, block * TILE, jnp.int32(0)))
            return item + 1

        place = work.batch, work.key_head, jnp.int32(0)
        load_resident = functools.partial(self._load, self.scratch.resident, _RESIDENT, work.number, place)
        return self._each_step(work, step, items)

    def _load(self, ring: Ring, names: tuple[str, str], item: jax.Array, place: sequences.Place) -> None:
        slot, barrier = ring.acquire(item)
        for which, name in enumerate(names):
            sequences.load(self.refs, name, Tile.of(ring.data, 2 * slot + which), place, barrier)


type _Progress = tuple[jax.Array, mma.Accumulator]
"""The steps so far, and this consumer's gradient."""


@dataclasses.dataclass(frozen=True)
class _Consumer(_Role):
    index: jax.Array

    @property
    def width(self) -> int:
        return self.refs["query"].shape[-1]

    def run(self) -> None:
        plgpu.barrier_arrive(self.scratch.barriers.at[_READ])
        self._each_tile(self._tile)
        plgpu.barrier_wait(self.scratch.barriers.at[_READ])
        tiles.wait_for_stores()

    def _tile(self, work: _Work, items: jax.Array) -> jax.Array:
        keys = _blocking(self.problem).keys
        self.scratch.resident.wait(work.number)
        items, total = self._each_step(
            work, functools.partial(self._step, work), (items, mma.zeros(keys, self.width))
        )
        self.scratch.resident.release(work.number, fence=False)
        scale = jnp.where(self.index == 0, 1.0, scores.late_scale(self.problem))
        gradient = (mma.value(total) * scale).astype(self.problem.dtype)

        def store(name: str) -> None:
            head = work.key_head * self.config.query_splits + work.split
            for first in range(0, keys, WARPGROUP_ROWS):
                self._store(name, gradient[first : first + WARPGROUP_ROWS], (work.batch, first, head, 0))

        lax.cond(self.index == 0, lambda: store("d_value"), lambda: store("d_key"))
        return items

    def _step(self, work: _Work, head: jax.Array, number: jax.Array, progress: _Progress) -> _Progress:
        problem, scratch, (item, total) = self.problem, self.scratch, progress
        first_row = number * TILE + self.index * WARPGROUP_ROWS
        corner = first_row, 0 * first_row  # Mosaic fails on a slice whose start is a literal.
        block = RegisterBlock(problem, _blocking(problem), self.refs, work.batch, head, *corner)
        weights, d_scores = self._recompute(work, item, block.prefetched())
        high = d_scores.astype(problem.dtype)
        low = (d_scores - layouts.widen(high)).astype(problem.dtype)

        plgpu.barrier_wait(scratch.barriers.at[_READ])
        for slot, x in enumerate((weights, high)):
            self._own_rows(Tile.of(scratch.traded, slot)).write(x)
        proxy_fence()
        plgpu.barrier_arrive(scratch.barriers.at[_WRITTEN])
        keys = self._operand("key", work.number, self.width)
        d_query = mma.start(high, keys, mma.start(low, keys))
        plgpu.barrier_wait(scratch.barriers.at[_WRITTEN])
        right = Tile.of(scratch.streamed.data, 2 * scratch.streamed.slot(item) + self.index, self.width)
        total = mma.start(Tile.of(scratch.traded, self.index).T, right, total)

        scaled = mma.wait(d_query, pending=1) * scores.late_scale(problem)
        self._store("d_query", scaled.astype(problem.dtype), (work.batch, first_row, head, 0))
        finished = mma.wait(total)
        scratch.streamed.release(item, fence=False)
        plgpu.barrier_arrive(scratch.barriers.at[_READ])
        return item + 1, mma.accumulator(finished)

    def _recompute(self, work: _Work, item: jax.Array, block: RegisterBlock) -> tuple[jax.Array, jax.Array]:
        """The weights after dropout, in 16 bits, and the gradient of the dot products."""
        problem, depth = self.problem, mma.padded_depth(self.problem.dim, self.problem.dtype)
        self.scratch.streamed.wait(item)
        dots, d_weights = (
            mma.start(
                self._own_rows(self._operand(left, item, depth)), self._operand(right, work.number, depth).T
            )
            for left, right in zip(reversed(_STREAMED), _RESIDENT, strict=True)
        )
        finished = mma.wait(dots, pending=1)
        block = self.scratch.bias.fetched(block, item, self.index)
        self.scratch.bias.release(item)
        scored = scores.from_dots(problem, block, finished, partial=True)
        softmax = OnlineSoftmax(problem, QueriesAsRows())
        weights = softmax.weights(scored.values, finite(scored.values.max(1)))
        row_sum = layouts.fold_columns(weights).sum(1)
        weights = softmax.scaled(weights, jnp.where(row_sum == 0, 0.0, 1 / row_sum))

        finished = mma.wait(d_weights)
        dropped = scores.after_dropout(problem, block, weights)
        delta = layouts.spread(layouts.fold_columns(dropped * finished).sum(1), block.shape, 0)
        d_bias, d_dots = scores.gradients(problem, block, scored, weights, finished, delta)
        self._add_bias_gradient(block, d_bias)
        return dropped.astype(problem.dtype), d_dots

    def _add_bias_gradient(self, block: RegisterBlock, d_bias: jax.Array) -> None:
        """An axis that the bias lacks is summed afterwards."""
        if "d_bias" not in self.refs:
            return
        first = block.first_row if self.problem.inputs["bias"].shape[2] > 1 else self.index * WARPGROUP_ROWS
        target = select(self.refs["d_bias"], block.batch, block.head).at[pl.ds(first, WARPGROUP_ROWS)]
        pl.when(block.first_row < self.problem.queries)(lambda: tiles.add_in_place(target, d_bias))

    def _operand(self, name: str, item: jax.Array, columns: int) -> Tile:
        is_resident = name in _RESIDENT
        ring, names = (
            (self.scratch.resident, _RESIDENT) if is_resident else (self.scratch.streamed, _STREAMED)
        )
        return Tile.of(ring.data, 2 * ring.slot(item) + names.index(name), columns)

    def _own_rows(self, tile: Tile) -> Tile:
        return tile.row_band(self.index * WARPGROUP_ROWS, WARPGROUP_ROWS)

    def _store(self, name: str, gradient: jax.Array, corner: tuple[jax.Array | int, ...]) -> None:
        Tile.of(self.scratch.out, self.index).write_through(gradient, self.refs[name], corner, rows_axis=1)
