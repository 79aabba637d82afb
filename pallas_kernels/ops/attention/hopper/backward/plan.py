"""What one kernel of the backward pass computes, and the shared memory that it needs."""

import dataclasses
import functools
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, Ref
from pallas_kernels.backends.mosaic.common.launch import scratch_bytes
from pallas_kernels.backends.mosaic.tma import tiles
from pallas_kernels.backends.mosaic.tma.ring_buffer import Ring
from pallas_kernels.core.chip import Chip
from pallas_kernels.ops.attention import visibility
from pallas_kernels.ops.attention.backward import ROWS, centres_keys
from pallas_kernels.ops.attention.hopper import auxiliary, schedule
from pallas_kernels.ops.attention.hopper.auxiliary import NoBias
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.attention.visibility import Blocking

CONSUMERS = 2
TILE = CONSUMERS * WARPGROUP_ROWS
TILE_END = 2
"""Of the barriers in `Exchange`. Those before it guard the two slots of `d_scores`."""
_WORK_WORDS = 32  # After a slot's statistics. This count keeps the next slot aligned for TMA.


@dataclasses.dataclass(frozen=True)
class GradientKernel:
    """A dKV kernel, which keeps a tile of keys, or a dQ kernel, which keeps a tile of queries."""

    tiles: Literal["queries", "keys"]
    makes: tuple[str, ...]
    """The operands whose gradients it makes: "query", "key", "value", "bias"."""
    block: int
    """The rows of a streamed block."""
    stages: int
    heads_per_tile: int = 1
    """The query heads that stream past a tile of keys."""
    carries_dq: bool = False
    """A block takes all tiles of a head, and carries dQ from one to the next. So it needs no atomics."""

    @property
    def by_keys(self) -> bool:
        return self.tiles == "keys"

    @property
    def blocking(self) -> Blocking:
        return Blocking(*((self.block, TILE) if self.by_keys else (TILE, self.block)), self.tiles)

    @property
    def needs_score_gradient(self) -> bool:
        return self.makes != ("value",)

    @property
    def resident(self) -> tuple[str, ...]:
        """The left operands of the scores' product and, if needed, of their gradient's."""
        return (("key", "value") if self.by_keys else ("query", "d_out"))[: 1 + self.needs_score_gradient]

    @property
    def streamed(self) -> tuple[str, ...]:
        """The right operands of both."""
        return ("query", "d_out") if self.by_keys else ("key", "value")

    @property
    def in_registers(self) -> tuple[str, ...]:
        """The gradients of the tile's own operands."""
        return tuple(
            name for name in self.makes if name in (("key", "value") if self.by_keys else ("query",))
        )

    @property
    def adds_queries(self) -> bool:
        """Whether it sums dQ in global memory."""
        return self.by_keys and "query" in self.makes

    @property
    def is_atomic(self) -> bool:
        return self.adds_queries and not self.carries_dq


class Exchange(NamedTuple):
    """For a dKV kernel's dQ. Each consumer's part of it needs the score gradients of both."""

    d_scores: Ref
    barriers: Ref
    d_query: Ref
    centred_keys: Ref | None


class Scratch(NamedTuple):
    rings: dict[str, Ring]
    bias: NoBias
    exchange: Exchange | None
    work: Ring
    """Its buffer also holds the statistics of the streamed queries, which arrive with them."""


def width(problem: AttentionProblem, name: str) -> int:
    return problem.dim if name in ("query", "key") else problem.value_dim


def held_columns(problem: AttentionProblem, kernel: GradientKernel) -> int:
    """The columns of the values that stay in registers. Shared memory bounds the kernel, and gets read less.

    They take the last spare registers, which options need, and so do all masks but windows and segments.
    """
    is_plain = not (problem.has_unbounded_scores or problem.soft_cap or problem.dropout_rate)
    is_whole = problem.keys % TILE == 0 and not (
        problem.has("key_lengths") or problem.has("mask") or problem.mask_mod
    )
    has_room = kernel.is_atomic and kernel.block == WARPGROUP_ROWS and is_plain and is_whole
    return tiles.chunk_width(problem.dtype) if has_room else 0


def query_part(problem: AttentionProblem, kernel: GradientKernel) -> int:
    """The columns of a consumer's 64 rows of dQ. The two split it by rows if they can."""
    return 32 if kernel.block == WARPGROUP_ROWS and problem.dim <= 64 else 64


def allocate(problem: AttentionProblem, kernel: GradientKernel, chip: Chip) -> Scratch | None:
    """The roomiest scratch that fits. The second streamed operand is released soonest, so it needs least."""
    ring = functools.partial(tiles.allocate_ring, dtype=problem.dtype, consumers=CONSUMERS)
    statistics, (first, second) = len(ROWS) * kernel.by_keys, kernel.streamed
    exchange = _allocate_exchange(problem, kernel) if kernel.adds_queries else None
    # Gradients leave through the centred keys or, without those, through a second resident slot.
    most = 2 if exchange is None or exchange.centred_keys is None else 1
    for resident_stages, second_stages in ((most, kernel.stages), (1, kernel.stages), (1, kernel.stages - 1)):
        rings = {
            name: ring(stages, TILE, width(problem, name))
            for name, stages in zip(kernel.resident, (resident_stages, 1), strict=False)
        }
        rings[first] = ring(kernel.stages, kernel.block, width(problem, first), other_copies=statistics)
        rings[second] = ring(second_stages, kernel.block, width(problem, second))
        bias = auxiliary.allocate_bias(problem, kernel.blocking, second_stages, CONSUMERS)
        work = schedule.allocate_pipeline(CONSUMERS, (kernel.stages, statistics * kernel.block + _WORK_WORDS))
        if scratch_bytes(scratch := Scratch(rings, bias, exchange, work)) <= chip.scratch_bytes:
            return scratch
    return None


def _allocate_exchange(problem: AttentionProblem, kernel: GradientKernel) -> Exchange:
    staged = problem.dtype if kernel.carries_dq else jnp.float32
    return Exchange(
        d_scores=tiles.allocate(2, TILE, kernel.block, problem.dtype),
        barriers=plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=TILE_END + 1),
        d_query=tiles.allocate(CONSUMERS, WARPGROUP_ROWS, query_part(problem, kernel), staged),
        centred_keys=tiles.allocate(1, TILE, problem.dim, problem.dtype) if centres_keys(problem) else None,
    )


def converts_dq(problem: AttentionProblem, kernel: GradientKernel, chip: Chip) -> bool:
    """Otherwise XLA zeroes and converts the dQ accumulator. The gradient of a traced scale needs it whole."""
    return kernel.is_atomic and problem.scale is not None and not chip.interpreted


def can_carry_dq(problem: AttentionProblem, kernel: GradientKernel) -> bool:
    """The first and the last tile must meet every query, and each consumer store a chunk of columns.

    A tile between them both loads and stores the sums, so with more tiles atomics are faster.
    """
    sees_all = visibility.is_static(problem) and problem.before is None and problem.after is None
    is_short = problem.keys <= (3 if prefetches_dq(problem) else 2) * TILE
    has_chunks = problem.dim > tiles.chunk_width(problem.dtype)
    return kernel.adds_queries and sees_all and is_short and has_chunks and problem.scale is not None


def prefetches_dq(problem: AttentionProblem) -> bool:
    """Whether the carried sums fit in the registers beside the scores."""
    return problem.dim + problem.value_dim <= 192


def carried_shape(problem: AttentionProblem, kernel: GradientKernel) -> tuple[int, ...]:
    """Of one block's float32 dQ: by query head, block of queries and consumer."""
    blocks = pl.cdiv(problem.queries, kernel.block)
    return kernel.heads_per_tile, blocks, CONSUMERS, WARPGROUP_ROWS, query_part(problem, kernel)
