"""The kernel for as many keys as one consumer has the registers for. Queries are the rows of its scores."""

import math

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, Ref
from pallas_kernels.backends.mosaic.common.launch import scratch_bytes
from pallas_kernels.backends.mosaic.tma import tiles
from pallas_kernels.backends.mosaic.tma.ring_buffer import Ring
from pallas_kernels.backends.mosaic.tma.tiles import Tile
from pallas_kernels.backends.mosaic.tma.warp_specialization import specialise
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention import few_keys
from pallas_kernels.ops.attention.backward import summed_like_bias
from pallas_kernels.ops.attention.few_keys import FewKeysConfig, Steps
from pallas_kernels.ops.attention.hopper import auxiliary, sequences
from pallas_kernels.ops.attention.hopper.backward.plan import CONSUMERS, TILE
from pallas_kernels.ops.attention.hopper.few_keys.consumers import (
    RESIDENT,
    STREAMED,
    OwnHead,
    Role,
    Scratch,
    SharedHead,
    blocking_of,
)
from pallas_kernels.ops.attention.hopper.few_keys.tiling import Tiling, Work
from pallas_kernels.ops.attention.problem import AttentionProblem


def suits(problem: AttentionProblem, chip: Chip) -> bool:
    return _registers(problem, gradients=1) <= few_keys.MATRIX_REGISTERS and bool(_allocate(problem, chip))


def configs(problem: AttentionProblem, chip: Chip) -> tuple[FewKeysConfig, ...]:
    whole = _tiling(problem, FewKeysConfig(1), chip)
    return whole.steps.configs(whole.count, chip.cores)


def backward(problem: AttentionProblem, config: FewKeysConfig, chip: Chip, inputs: Arrays) -> Arrays:
    tiling, blocking, sums = _tiling(problem, config, chip), blocking_of(problem), {}
    rows = dict.fromkeys(STREAMED, tiling.steps.rows) | dict.fromkeys(RESIDENT, blocking.keys)
    arrays = sequences.prepare(inputs, rows, cleaned=tuple(rows))
    if problem.auxiliary_gradients:
        *shared, queries, _ = problem.inputs["bias"].shape
        shape = *shared, pl.align_to(queries, tiling.steps.rows), blocking.keys
        sums["d_bias"] = jax.ShapeDtypeStruct(shape, jnp.float32)

    def body(refs: dict[str, Ref], scratch: Scratch) -> None:
        parts = problem, tiling, refs, scratch
        consumer = SharedHead if tiling.heads_per_tile == 1 else OwnHead
        specialise(_Producer(*parts).run, lambda index: consumer(*parts, index).run(), consumers=CONSUMERS)

    arrays |= auxiliary.prepare(problem, inputs, blocking)
    found = tiling.launch(
        body, arrays, _allocate(problem, chip), name="attention_backward_few_keys", chip=chip, sums=sums
    )
    return found | {name: summed_like_bias(problem, found[name]) for name in sums}


def _registers(problem: AttentionProblem, gradients: int) -> int:
    return few_keys.score_registers(problem) + gradients * few_keys.padded_keys(problem) * problem.dim // 128


def _heads_per_tile(problem: AttentionProblem) -> int:
    """Beside both gradients, a consumer needs room for dQ and for the bias's."""
    others = problem.dim // 4 + WARPGROUP_ROWS // 2 * bool(problem.auxiliary_gradients)
    fits = _registers(problem, gradients=2) + others <= few_keys.MATRIX_REGISTERS
    return CONSUMERS if fits and max(problem.queries, problem.keys) <= WARPGROUP_ROWS else 1


def _tiling(problem: AttentionProblem, config: FewKeysConfig, chip: Chip) -> Tiling:
    heads, cores = _heads_per_tile(problem), chip.cores
    period = problem.kv_heads // math.gcd(problem.kv_heads, heads)
    if heads > 1 and problem.auxiliary_gradients and period <= cores // 4:
        cores -= cores % period  # A consumer then keeps to one head of a bias that the batch shares.
    return Tiling(problem, config, Steps(problem, TILE // heads), heads, cores)


def _allocate(problem: AttentionProblem, chip: Chip) -> Scratch | None:
    blocking, dim, dtype, heads = blocking_of(problem), problem.dim, problem.dtype, _heads_per_tile(problem)

    def pairs(stages: int, rows: int) -> Ring:
        data, copies = tiles.allocate(2 * stages, rows, dim, dtype), 2 * heads * tiles.chunk_count(dim, dtype)
        return Ring.allocate(data, stages=stages, copies=copies, consumers=CONSUMERS)

    for resident_stages, bias_stages in ((2, 2), (1, 2), (1, 1)):
        scratch = Scratch(
            resident=pairs(resident_stages, heads * blocking.keys),
            streamed=pairs(2, TILE),
            bias=auxiliary.allocate_bias(problem, blocking, bias_stages, CONSUMERS, bands=heads),
            traded=tiles.allocate(2, TILE, blocking.keys, dtype),
            barriers=plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=2),
            out=tiles.allocate(CONSUMERS, WARPGROUP_ROWS, dim, dtype),
        )
        if scratch_bytes(scratch) <= chip.scratch_bytes:
            return scratch
    return None


class _Producer(Role):
    def run(self) -> None:
        tile_count, items = self.tiling.each_tile(self._tile, jnp.int32(0))
        self.scratch.resident.close(tile_count)
        self.scratch.streamed.close(items)
        self.scratch.bias.close(items)

    def _tile(self, work: Work, items: jax.Array) -> jax.Array:
        members, zero = range(self.tiling.heads_per_tile), jnp.int32(0)

        def load_resident() -> None:
            places = [(*self.tiling.key_head(work, member), zero) for member in members]
            self._load(self.scratch.resident, RESIDENT, work.number, places)

        def load_step(step: jax.Array, item: jax.Array) -> jax.Array:
            places = [self.place(work, step, member) for member in members]
            self._load(self.scratch.streamed, STREAMED, item, places)
            pl.when(item == items)(load_resident)  # after the first block, whose slot comes free sooner
            corners = [(batch, head, block * TILE, zero) for batch, head, block in places]
            self.scratch.bias.load(self.refs, item, *corners)
            return item + 1

        return self.tiling.each_step(work, load_step, items)

    def _load(
        self, ring: Ring, names: tuple[str, str], item: jax.Array, places: list[sequences.Place]
    ) -> None:
        slot, barrier = ring.acquire(item)
        for which, name in enumerate(names):
            bands = Tile.of(ring.data, 2 * slot + which).row_bands(len(places))
            for band, place in zip(bands, places, strict=True):
                sequences.load(self.refs, name, band, place, barrier)
