"""The kernel for as many keys as both consumers together can hold the gradients of.

Keys are the rows of the scores, as in the general kernel. The first consumer makes `delta` from tiles of the
output. Each multiplies its own keys' share of dQ, and the second adds the first's and stores the sum. So the
second runs a little behind, and one's softmax falls under the other's products.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backends.mosaic.common import layouts
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, Index, Ref
from pallas_kernels.backends.mosaic.common.launch import scratch_bytes
from pallas_kernels.backends.mosaic.hopper import mma
from pallas_kernels.backends.mosaic.tma import tiles
from pallas_kernels.backends.mosaic.tma.ring_buffer import Ring
from pallas_kernels.backends.mosaic.tma.tiles import Tile
from pallas_kernels.backends.mosaic.tma.warp_specialization import specialise
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.padding import align_rows, pad_to
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention import few_keys, scores
from pallas_kernels.ops.attention.backward import ROWS, centres_keys, key_centre, padded_rows, preprocess
from pallas_kernels.ops.attention.few_keys import FewKeysConfig, Steps
from pallas_kernels.ops.attention.hopper import auxiliary, sequences
from pallas_kernels.ops.attention.hopper.auxiliary import RegisterBlock
from pallas_kernels.ops.attention.hopper.backward import maxima
from pallas_kernels.ops.attention.hopper.backward.plan import CONSUMERS, TILE
from pallas_kernels.ops.attention.hopper.few_keys.tiling import Tiling, Work
from pallas_kernels.ops.attention.problem import OUTPUT, AttentionProblem
from pallas_kernels.ops.attention.visibility import Blocking

_BLOCK = WARPGROUP_ROWS
_RESIDENT, _STREAMED = ("key", "value"), ("query", "d_out")
_STATISTICS = ("log2_sum", "row_max")
_STAGES = 2
_MOST_KEYS = 256
"""The rows of one TMA copy."""


class Scratch(NamedTuple):
    resident: Ring
    streamed: Ring
    rows: Ref
    """`ROWS` for each slot of the streamed operands, as their bits."""
    has_delta: Ref
    outputs: Ring
    d_scores: Ref
    share: Ring
    """The first consumer's, of dQ."""
    out: Ref
    ones: Ref


def suits(problem: AttentionProblem, chip: Chip) -> bool:
    if problem.keys > _MOST_KEYS or problem.auxiliary_gradients or auxiliary.is_dense(problem, "bias"):
        return False
    registers = _blocking(problem).keys * problem.dim // 128 + _BLOCK
    return registers <= few_keys.MATRIX_REGISTERS and scratch_bytes(_allocate(problem)) <= chip.scratch_bytes


def configs(problem: AttentionProblem, chip: Chip) -> tuple[FewKeysConfig, ...]:
    return Steps(problem, _BLOCK).configs(problem.batch * problem.kv_heads, chip.cores)


def backward(problem: AttentionProblem, config: FewKeysConfig, chip: Chip, inputs: Arrays) -> Arrays:
    tiling, blocking = Tiling(problem, config, Steps(problem, _BLOCK), 1, chip.cores), _blocking(problem)
    loaded = dict.fromkeys(_STREAMED, _BLOCK) | dict.fromkeys(_RESIDENT, blocking.keys)
    arrays = sequences.prepare(inputs, loaded, cleaned=tuple(loaded))
    arrays |= auxiliary.prepare(problem, inputs, blocking) | {x: align_rows(inputs[x]) for x in OUTPUT}
    rows = padded_rows(maxima.folded(problem, preprocess(problem, inputs)), _BLOCK)
    arrays |= {name: lax.bitcast_convert_type(rows[name], jnp.int32) for name in _STATISTICS}
    if centres_keys(problem):
        arrays["key_centre"] = pad_to(key_centre(problem, inputs), -1, tiles.chunk_width(problem.dtype))

    def body(refs: dict[str, Ref], scratch: Scratch) -> None:
        parts = problem, tiling, refs, scratch
        specialise(_Producer(*parts).run, lambda index: _Consumer(*parts, index).run(), consumers=CONSUMERS)

    return tiling.launch(body, arrays, _allocate(problem), name="attention_backward_all_keys", chip=chip)


def _blocking(problem: AttentionProblem) -> Blocking:
    return Blocking(_BLOCK, pl.align_to(problem.keys, TILE), "keys")


def _allocate(problem: AttentionProblem) -> Scratch:
    keys, dim, dtype = _blocking(problem).keys, problem.dim, problem.dtype
    copies, chunk = 2 * tiles.chunk_count(dim, dtype), tiles.chunk_width(dtype)
    outputs = [tiles.allocate(1, _BLOCK, dim, problem.inputs[name].dtype) for name in OUTPUT]
    return Scratch(
        resident=Ring.allocate(
            tiles.allocate(2, keys, dim, dtype), stages=1, copies=copies, consumers=CONSUMERS
        ),
        streamed=Ring.allocate(
            tiles.allocate(2 * _STAGES, _BLOCK, dim, dtype),
            stages=_STAGES,
            copies=copies + len(_STATISTICS),
            consumers=CONSUMERS,
        ),
        rows=plgpu.SMEM((_STAGES, len(ROWS), _BLOCK), jnp.int32),
        has_delta=plgpu.Barrier(num_barriers=_STAGES),
        outputs=Ring.allocate(outputs, stages=1, copies=copies, consumers=1),
        d_scores=tiles.allocate(CONSUMERS, keys // CONSUMERS, _BLOCK, dtype),
        share=Ring.allocate(tiles.allocate(1, _BLOCK, chunk, jnp.float32), stages=1, copies=1, consumers=1),
        out=tiles.allocate(CONSUMERS, WARPGROUP_ROWS, chunk, dtype),
        ones=plgpu.SMEM(mma.ONES_SHAPE, jnp.int32),
    )


@dataclasses.dataclass(frozen=True)
class _Role:
    problem: AttentionProblem
    tiling: Tiling
    refs: dict[str, Ref]
    scratch: Scratch

    def operand(self, name: str, item: Index = 0, columns: int | None = None) -> Tile:
        if name in _RESIDENT:
            return Tile.of(self.scratch.resident.data, _RESIDENT.index(name), columns)
        ring = self.scratch.streamed
        return Tile.of(ring.data, 2 * ring.slot(item) + _STREAMED.index(name), columns)

    def row(self, name: str, item: jax.Array) -> Ref:
        return self.scratch.rows.at[self.scratch.streamed.slot(item), ROWS.index(name)]


class _Producer(_Role):
    def run(self) -> None:
        tile_count, items = self.tiling.each_tile(self._tile, jnp.int32(0))
        self.scratch.resident.close(tile_count)
        self.scratch.streamed.close(items)
        self.scratch.outputs.close(items)

    def _tile(self, work: Work, items: jax.Array) -> jax.Array:
        batch, key_head = self.tiling.key_head(work)

        def load_resident() -> None:
            _, barrier = self.scratch.resident.acquire(work.number)
            for name in _RESIDENT:
                sequences.load(self.refs, name, self.operand(name), (batch, key_head, jnp.int32(0)), barrier)

        def load_step(step: jax.Array, item: jax.Array) -> jax.Array:
            self._stream((batch, *self.tiling.steps.place(key_head, step)), item)
            pl.when(item == items)(load_resident)  # after the first block, whose slot comes free sooner
            return item + 1

        return self.tiling.each_step(work, load_step, items)

    def _stream(self, place: sequences.Place, item: jax.Array) -> None:
        (batch, head, block), (_, barrier) = place, self.scratch.streamed.acquire(item)
        for name in _STREAMED:
            sequences.load(self.refs, name, self.operand(name, item), place, barrier)
        for name in _STATISTICS:
            source, mode = self.refs[name].at[batch, head, pl.ds(block * _BLOCK, _BLOCK)], plgpu.OOBFillMode
            plgpu.copy_gmem_to_smem(source, self.row(name, item), barrier, oob_mode=mode.PROMISE_IN_BOUNDS)
        _, barrier = self.scratch.outputs.acquire(item)
        for name, buffer in zip(OUTPUT, self.scratch.outputs.data, strict=True):
            sequences.load(self.refs, name, Tile.of(buffer), place, barrier)


type _Totals = list[mma.Accumulator]
"""dV and dK of a band of 64 keys."""


@dataclasses.dataclass(frozen=True)
class _Consumer(_Role):
    index: jax.Array

    @property
    def width(self) -> int:
        return self.refs["query"].shape[-1]

    @property
    def own_keys(self) -> int:
        return _blocking(self.problem).keys // CONSUMERS

    @property
    def chunks(self) -> range:
        """dQ is made a chunk of columns at a time."""
        return range(0, self.width, tiles.chunk_width(self.problem.dtype))

    def run(self) -> None:
        mma.write_ones(self.scratch.ones, self.problem.dtype)
        _, items = self.tiling.each_tile(self._tile, jnp.int32(0))
        pl.when(self.index == 0)(lambda: self.scratch.share.close(items * len(self.chunks)))
        tiles.wait_for_stores()

    def _tile(self, work: Work, items: jax.Array) -> jax.Array:
        bands = range(0, self.own_keys, WARPGROUP_ROWS)
        nothing = [[mma.zeros(WARPGROUP_ROWS, self.width) for _ in _RESIDENT] for _ in bands]
        batch, key_head = self.tiling.key_head(work)

        def step(
            step: jax.Array, progress: tuple[jax.Array, list[_Totals]]
        ) -> tuple[jax.Array, list[_Totals]]:
            (item, totals), (head, number) = progress, self.tiling.steps.place(key_head, step)
            slot = self.scratch.streamed.wait(item)
            pl.when(self.index == 0)(lambda: self._make_delta(item))
            plgpu.barrier_wait(self.scratch.has_delta.at[slot])
            # Each product is issued before the wait for the two ahead of it, for which there are registers.
            running = self._start_dots("key", item, 0)
            for band, first in enumerate(bands):
                corner = self.index * self.own_keys + first, number * _BLOCK
                block = RegisterBlock(self.problem, _blocking(self.problem), self.refs, batch, head, *corner)
                started = self._start_gradients(item, block.prefetched(), first, running, totals[band])
                if first == bands[-1]:
                    plgpu.commit_smem()
                    running = self._start_dq(0)
                else:
                    running = self._start_dots("key", item, first + WARPGROUP_ROWS)
                totals[band] = [mma.accumulator(mma.wait(total, pending=1)) for total in started]
            self.scratch.streamed.release(item, fence=False)
            for chunk, column in enumerate(self.chunks):
                share = self._share_of_dq(
                    self._start_dq(column) if chunk else running, batch, key_head, column
                )
                self._join(item * len(self.chunks) + chunk, share, (batch, number * _BLOCK, head, column))
            return item + 1, totals

        self.scratch.resident.wait(work.number)
        items, totals = self.tiling.each_step(work, step, (items, nothing))
        self.scratch.resident.release(work.number, fence=False)
        for first, (d_value, d_key) in zip(bands, totals, strict=True):
            corner = batch, self.index * self.own_keys + first, self.tiling.gradient_head(work, key_head), 0
            self._store("d_value", mma.value(d_value), corner)
            self._store("d_key", mma.value(d_key) * scores.late_scale(self.problem), corner)
        return items

    def _make_delta(self, item: jax.Array) -> None:
        """As `preprocess` does."""
        self.scratch.outputs.wait(item)
        sources = (*map(Tile.of, self.scratch.outputs.data), self.operand("d_out", item))
        terms = layouts.full((_BLOCK, 8), 0.0)
        for column in self.chunks:
            out, error, d_out = (
                layouts.widen(x.column_band(column, self.chunks.step).read()) for x in sources
            )
            terms += layouts.fold_columns((out - error) * d_out)
        is_live = self._load_row("log2_sum", item, 0) != jnp.inf
        self.row("delta", item)[...] = lax.bitcast_convert_type(
            jnp.where(is_live, terms.sum(1), 0.0), jnp.int32
        )
        self.scratch.outputs.release(item)
        plgpu.barrier_arrive(self.scratch.has_delta.at[self.scratch.streamed.slot(item)])

    def _load_row(self, name: str, item: jax.Array, axis: int) -> jax.Array:
        return lax.bitcast_convert_type(layouts.load_vector(self.row(name, item), axis), jnp.float32)

    def _start_dots(self, resident: str, item: jax.Array, first: int) -> mma.Accumulator:
        """Of a band of this consumer's keys with the queries, or of its values with `d_out`."""
        depth = mma.padded_depth(self.problem.dim, self.problem.dtype)
        band = self.operand(resident, columns=depth).row_band(
            self.index * self.own_keys + first, WARPGROUP_ROWS
        )
        return mma.start(band, self.operand(_STREAMED[_RESIDENT.index(resident)], item, depth).T)

    def _start_gradients(
        self, item: jax.Array, block: RegisterBlock, first: int, dots: mma.Accumulator, totals: _Totals
    ) -> _Totals:
        def row(name: str) -> jax.Array:
            return layouts.spread(self._load_row(name, item, 1), block.shape, 1)

        problem, d_weights = self.problem, self._start_dots("value", item, first)
        has_maxima = maxima.any_left(problem, self.row("row_max", item))
        scored = scores.from_dots(problem, block, mma.wait(dots, pending=1), partial=True)
        values = maxima.subtracted(scored.values, has_maxima, lambda: row("row_max"))
        weights = scores.probabilities(problem, values, row("log2_sum"))
        _, d_dots = scores.gradients(problem, block, scored, weights, mma.wait(d_weights), row("delta"))
        lefts = [x.astype(problem.dtype) for x in (scores.after_dropout(problem, block, weights), d_dots)]
        rights = (self.operand(name, item, self.width) for name in reversed(_STREAMED))
        started = list(map(mma.start, lefts, rights, totals))
        Tile.of(self.scratch.d_scores, self.index).row_band(first, WARPGROUP_ROWS).write(lefts[1])
        return started

    def _start_dq(self, column: int) -> mma.Accumulator:
        keys = self.operand("key").row_band(self.index * self.own_keys, self.own_keys)
        d_scores, ones = Tile.of(self.scratch.d_scores, self.index), self.scratch.ones
        return mma.start(
            d_scores.T,
            keys.column_band(column, self.chunks.step),
            ones=ones if "key_centre" in self.refs else None,
        )

    def _share_of_dq(
        self, running: mma.Accumulator, batch: jax.Array, key_head: jax.Array, column: int
    ) -> jax.Array:
        """With centred keys, it takes off their centre times each row's sum of rounded score gradients."""
        if "key_centre" not in self.refs:
            return mma.wait(running)
        centre = layouts.load_vector(
            self.refs["key_centre"].at[batch, key_head, pl.ds(column, self.chunks.step)], 1
        )
        with_sums = mma.wait(running)
        product, strip = with_sums[:, : -mma.ONES], with_sums[:, -mma.ONES :]
        sums = jnp.concatenate([strip] * (product.shape[1] // mma.ONES), axis=1)
        return product - sums * layouts.widen(layouts.spread(centre, product.shape, 1))

    def _join(self, item: jax.Array, share: jax.Array, corner: tuple[Index, ...]) -> None:
        ring = self.scratch.share

        def hand_over() -> None:
            _, written = ring.acquire(item)
            Tile.of(ring.data).write(share)
            plgpu.barrier_arrive(written)

        def finish() -> None:
            ring.wait(item)
            total = share + Tile.of(ring.data).read()
            self._store("d_query", total * scores.late_scale(self.problem), corner)
            ring.release(item, fence=False)  # No copy writes here.

        lax.cond(self.index == 0, hand_over, finish)

    def _store(self, name: str, gradient: jax.Array, corner: tuple[Index, ...]) -> None:
        staging = Tile.of(self.scratch.out, self.index)
        staging.write_through(gradient.astype(staging.dtype), self.refs[name], corner, rows_axis=1)
