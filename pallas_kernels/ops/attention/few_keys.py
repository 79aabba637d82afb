"""What the backward kernels for few keys share. They serve short sequences and cross-attention.

A thread block holds all of a head's keys, so each block of queries has its whole gradient after one step.
It needs no float32 buffer, and `delta` no pass of its own.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.backends.mosaic.common import layouts
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, divide
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.kernel import Kernel, Priority, fastest_first
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention import lookups, scores
from pallas_kernels.ops.attention.block import Block
from pallas_kernels.ops.attention.mosaic_softmax import QueriesAsRows
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.attention.softmax import OnlineSoftmax, finite

MATRIX_REGISTERS = 200
"""Of a thread, once addresses and row statistics have theirs."""


@dataclasses.dataclass(frozen=True)
class FewKeysConfig:
    query_splits: int
    """The tiles among which a key head's blocks of queries are divided, to fill the chip."""


def _applies(problem: AttentionProblem) -> bool:
    """Whether the keys are all that the softmax has, and nothing else needs `delta`."""
    if problem.dtype not in (jnp.bfloat16, jnp.float16):
        return False
    is_whole = problem.has_all_keys and not (problem.has("sinks") or problem.has("d_log_sum"))
    others = set(problem.auxiliary_gradients) - (set() if problem.reproducible else {"bias"})
    return is_whole and not others and problem.scale is not None and problem.dim == problem.value_dim


class Variant(Protocol):
    """A module with one of the kernels."""

    def suits(self, problem: AttentionProblem, chip: Chip) -> bool:
        """Whether it has the registers and the shared memory."""

    def configs(self, problem: AttentionProblem, chip: Chip) -> Sequence[FewKeysConfig]: ...

    def backward(
        self, problem: AttentionProblem, config: FewKeysConfig, chip: Chip, inputs: Arrays
    ) -> Arrays: ...


class FewKeysKernel(Kernel[AttentionProblem, FewKeysConfig]):
    """It refuses nothing: what it cannot take goes to its backend's general kernel."""

    nearby_ranks = 4
    claim: ClassVar[Priority]
    variant: Variant

    def priority(self, problem: AttentionProblem, chip: Chip) -> Priority | None:
        if not problem.is_backward or lookups.unsupported_reason(problem, gathers=True):
            return None
        hoisted = lookups.hoisted_problem(problem, gathers=True)
        return self.claim if _applies(hoisted) and self.variant.suits(hoisted, chip) else None

    def refusal(self, problem: AttentionProblem, chip: Chip) -> str | None:
        return None

    def configs(self, problem: AttentionProblem, chip: Chip) -> Sequence[FewKeysConfig]:
        return self.variant.configs(lookups.hoisted_problem(problem, gathers=True), chip)

    def run(self, problem: AttentionProblem, config: FewKeysConfig, chip: Chip, inputs: Arrays) -> Arrays:
        problem, inputs = lookups.hoisted(problem, inputs, gathers=True)
        return self.variant.backward(problem, config, chip, inputs)


def padded_keys(problem: AttentionProblem) -> int:
    return pl.align_to(problem.keys, WARPGROUP_ROWS)


def score_registers(problem: AttentionProblem) -> int:
    """What `whole_rows` holds in each thread."""
    return padded_keys(problem) // 2 * (2 + bool(problem.soft_cap) + bool(problem.score_mod))


@dataclasses.dataclass(frozen=True)
class Steps:
    """The blocks of `rows` queries that meet one key head: those of its first query head, and so on."""

    problem: AttentionProblem
    rows: int

    @property
    def count(self) -> int:
        return self.problem.group * pl.cdiv(self.problem.queries, self.rows)

    def configs(self, tiles: int, places: int) -> tuple[FewKeysConfig, ...]:
        """For a chip that runs `places` of the `tiles` at once. Ranked by the busiest place's bytes."""
        lengths, timed = {pl.cdiv(self.count, splits) for splits in range(1, 2 * places)}, []
        for length in sorted(lengths, reverse=True):
            splits = pl.cdiv(self.count, length)
            per_tile = length + self.problem.keys / self.rows * (2 if splits > 1 else 1)
            timed.append((pl.cdiv(tiles * splits, places) * per_tile, FewKeysConfig(splits)))
        return fastest_first(timed)

    def bounds(self, config: FewKeysConfig, split: jax.Array) -> tuple[jax.Array, jax.Array]:
        length = pl.cdiv(self.count, config.query_splits)
        return split * length, jnp.minimum((split + 1) * length, self.count)

    def place(self, key_head: jax.Array, step: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The query head, and the number of its block."""
        member, block = divide(step, pl.cdiv(self.problem.queries, self.rows))
        return key_head * self.problem.group + member, block


class RowGradients(NamedTuple):
    weights: jax.Array
    """After dropout, in 16 bits."""
    d_bias: jax.Array
    high: jax.Array
    low: jax.Array
    """The dot products' gradient, as two 16-bit terms. One alone would be rounded, and its error would meet
    the part that the keys share. Memory bounds these kernels, which leaves time to multiply both."""


def whole_rows(
    problem: AttentionProblem, block: Block, dots: jax.Array, d_weights: Callable[[], jax.Array]
) -> RowGradients:
    """For a block with queries as its rows. It reads neither the output nor the statistics."""
    scored = scores.from_dots(problem, block, dots, partial=True)
    softmax = OnlineSoftmax(problem, QueriesAsRows())
    weights = softmax.weights(scored.values, finite(scored.values.max(1)))
    row_sum = layouts.fold_columns(weights).sum(1)
    weights = softmax.scaled(weights, jnp.where(row_sum == 0, 0.0, 1 / row_sum))

    of_weights, dropped = d_weights(), scores.after_dropout(problem, block, weights)
    delta = layouts.spread(layouts.fold_columns(dropped * of_weights).sum(1), dots.shape, 0)
    d_bias, d_dots = scores.gradients(problem, block, scored, weights, of_weights, delta)
    high = d_dots.astype(problem.dtype)
    low = (d_dots - layouts.widen(high)).astype(problem.dtype)
    return RowGradients(dropped.astype(problem.dtype), d_bias, high, low)
