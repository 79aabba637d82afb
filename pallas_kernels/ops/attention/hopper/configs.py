"""The legal configs of the Hopper attention kernels, ranked by a model of their time.

Times are in nanoseconds. The constants were fitted on an H200, to bfloat16 at head dims 64 to 256.
"""

import dataclasses
import functools
import itertools
import math

import numpy as np
from jax.experimental import pallas as pl

from pallas_kernels.backends.mosaic.hopper import mma
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.kernel import fastest_first
from pallas_kernels.core.padding import aligned_width
from pallas_kernels.ops.attention import cache, lookups, visibility
from pallas_kernels.ops.attention.coverage import WORD
from pallas_kernels.ops.attention.hopper import auxiliary, forward, pages, tangent, wide_forward
from pallas_kernels.ops.attention.hopper.backward import kernels, plan
from pallas_kernels.ops.attention.hopper.backward.kernels import BackwardConfig
from pallas_kernels.ops.attention.hopper.backward.plan import TILE, GradientKernel
from pallas_kernels.ops.attention.hopper.forward import ForwardConfig
from pallas_kernels.ops.attention.hopper.wide_forward import WideForwardConfig
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.attention.visibility import Blocking

# By consumers: the registers left for matrices, once addresses and row statistics have theirs.
_MATRIX_REGISTERS = {1: 212, 2: 200, 3: 128}
_OPTION_REGISTERS = 16  # that options may take on top before ptxas spills
_SPILL_PENALTY = 1.5
_STAGE_PENALTY = {2: 1.0, 3: 1.04}  # A third seldom gains, so a search tries other blocks first.
_PARTIAL_PENALTY = 0.15
_PIECE_PENALTY = 0.01  # for each piece of a page that a block is copied in


@functools.lru_cache(maxsize=256)
def forward_configs(problem: AttentionProblem, chip: Chip) -> tuple[ForwardConfig, ...]:
    timed = []
    block_ks = (32, 64, 80, 96, 128, 160, 192)
    for block_q, block_k, stages in itertools.product((64, 128, 192), block_ks, _STAGE_PENALTY):
        config = ForwardConfig(block_q, block_k, stages, heads_at_once=1)
        # Scores in float32, weights in 16 bits, and the output.
        spare = _MATRIX_REGISTERS[config.consumers] - 3 * block_k // 4 - problem.value_dim // 2
        scratch = forward.allocate(problem, config, chip)
        if spare < 0 or scratch is None or block_k % _key_multiple(problem):
            continue
        steps = _steps(problem, config.blocking)
        # Storing a tile, and waiting for the next queries if they have no slot of their own.
        between_tiles = 17 * config.consumers**2 / block_k + 0.5 * (scratch.queries.stages == 1)
        heads = problem.batch * problem.heads
        if heads * len(steps) > chip.cores and _is_bound_by_copies(problem):
            between_tiles += 1.5 / (stages - 1)
        time = _makespan(steps + between_tiles, heads, chip) * _forward_step(problem, config)
        if _option_registers(problem, config.blocking) > spare + _OPTION_REGISTERS:
            time *= _SPILL_PENALTY
        if size := cache.page_size(problem):
            time *= 1 + _PIECE_PENALTY * (block_k // pages.piece_rows(size, block_k))
        streamed = 2 * problem.keys * (problem.dim + problem.value_dim) / problem.group
        for rank, heads in enumerate(_heads_at_once(problem, steps, streamed, chip)):
            timed.append((time * (1 + 0.01 * rank), dataclasses.replace(config, heads_at_once=heads)))
    return fastest_first(timed)


@functools.lru_cache(maxsize=256)
def wide_forward_configs(problem: AttentionProblem, chip: Chip) -> tuple[WideForwardConfig, ...]:
    streamed = 2 * problem.keys * (problem.dim + problem.value_dim) / problem.group
    heads = _heads_at_once(problem, _steps(problem, wide_forward.BLOCKING), streamed, chip)
    every = itertools.starmap(WideForwardConfig, itertools.product((8, 6, 5, 4, 3), heads))
    return tuple(config for config in every if wide_forward.allocate(problem, config, chip))


@functools.lru_cache(maxsize=256)
def tangent_configs(problem: AttentionProblem, chip: Chip) -> tuple[ForwardConfig, ...]:
    """The largest blocks first, as each step rescales both sums."""
    found, streamed = [], 4 * problem.keys * (problem.dim + problem.value_dim) / problem.group
    for block_k, block_q in itertools.product((64, 32), (128, 64)):
        config = ForwardConfig(block_q, block_k, stages=2, heads_at_once=1)
        # Two sums, the scores and their tangents, and two of the weights in 16 bits.
        fits = tangent.columns(problem) + 3 * block_k // 2 <= _MATRIX_REGISTERS[config.consumers]
        if fits and block_k % _key_multiple(problem) == 0 and tangent.allocate(problem, config, chip):
            heads = _heads_at_once(problem, _steps(problem, config.blocking), streamed, chip)
            found += [dataclasses.replace(config, heads_at_once=count) for count in heads]
    return tuple(found)


@functools.lru_cache(maxsize=256)
def backward_configs(problem: AttentionProblem, chip: Chip) -> tuple[BackwardConfig, ...]:
    blocks = (32, 64, 96, 128)
    fused = [(1, block_q, TILE) for block_q in (64, 128) if block_q * problem.dim <= 64 * 128]
    apart = itertools.product(
        (2, 3) if problem.dim + problem.value_dim > 256 else (2,), blocks, blocks[:2] + blocks[3:]
    )
    shapes = [*(() if problem.reproducible else fused), *apart]
    splits = [count for count in range(1, problem.group + 1) if problem.group % count == 0]
    timed = []
    every = itertools.product(shapes, _STAGE_PENALTY, splits, (False, True))
    for (sweeps, block_q, block_k), stages, group_splits, carries_dq in every:
        config = BackwardConfig(sweeps, block_q, block_k, stages, 1, group_splits, carries_dq)
        passes = kernels.gradient_kernels(problem, config)
        if config.carries_dq and not plan.can_carry_dq(problem, passes[0]):
            continue
        time = sum(_kernel_time(problem, kernel, chip) for kernel in passes)
        if time == math.inf:
            continue
        # Queries and output gradients in 16 bits, and the dQ accumulator in float32.
        streamed = problem.queries * ((6 if sweeps == 1 else 2) * problem.dim + 2 * problem.value_dim)
        # With one kernel, the heads before and after these are in L2 too, being converted and zeroed.
        share = 0.5 if sweeps == 1 and visibility.is_static(problem) else 1
        steps = _steps(problem, passes[0].blocking)
        for rank, heads in enumerate(_heads_at_once(problem, steps, streamed, chip, share)):
            timed.append((time * (1 + 0.01 * rank), dataclasses.replace(config, heads_at_once=heads)))
    return fastest_first(timed)


def _is_bound_by_copies(problem: AttentionProblem) -> bool:
    """Rows of two chunks that start inside a sector load slowly, and a short tile never catches up."""
    return (
        problem.dim > 64
        and pl.align_to(problem.dim, aligned_width(problem.dtype)) % 16 != 0
        and problem.keys < 384
    )


def _forward_step(problem: AttentionProblem, config: ForwardConfig) -> float:
    """The longest of three: the tensor cores' work, everyone's softmax, and one consumer's chain of both."""
    widths = mma.padded_depth(problem.dim, problem.dtype) + problem.value_dim
    softmax = 3.1 * _arithmetic(problem)
    steps = 128 / config.block_k
    products = 3.62e-4 * config.block_q * widths * (0.93 + 0.07 * max(steps, 1))
    # A table's loads lengthen a consumer's chain, but take little from the others.
    has_table = problem.score_mod is not None and not lookups.is_by_token(problem.score_mod.for_kernels)
    softmaxes = config.consumers * (softmax - 1.5 * has_table + (0.005 * problem.value_dim + 0.3) * steps)
    chain = softmax + 2.9 + 0.014 * widths + 0.5 * problem.has("bias") + 2 * steps
    return max(products, softmaxes, chain) * config.block_k * _STAGE_PENALTY[config.stages]


@functools.lru_cache(maxsize=1024)
def _kernel_time(problem: AttentionProblem, kernel: GradientKernel, chip: Chip) -> float:
    """Infinite if the kernel does not fit."""
    kept = sum(plan.width(problem, name) for name in kernel.in_registers)
    spare = _MATRIX_REGISTERS[plan.CONSUMERS] - (kept + len(kernel.resident) * kernel.block) // 2
    if spare < 0 or plan.allocate(problem, kernel, chip) is None:
        return math.inf
    widths = kept + sum(plan.width(problem, name) for name in kernel.resident) + 128 * kernel.adds_queries
    widths -= 64 * (kernel.adds_queries and problem.dim <= 64)
    step = kernel.block * (0.03 * widths + 3.2 + 2.5 * _arithmetic(problem)) + (
        585 if kernel.adds_queries else 300
    )
    if _option_registers(problem, kernel.blocking) > spare + _OPTION_REGISTERS:
        step *= _SPILL_PENALTY
    steps = _steps(problem, kernel.blocking) * kernel.heads_per_tile + 1
    steps = steps.sum(keepdims=True) if kernel.carries_dq else steps
    time = _makespan(steps, problem.batch * problem.heads // kernel.heads_per_tile, chip) * step

    # Beside the steps: what zeroing and converting dQ holds up, and adding up a split group.
    moved = 7 * problem.queries * problem.heads * problem.dim * kernel.is_atomic
    if kernel.by_keys and kernel.heads_per_tile < problem.group:
        moved += 4 * problem.keys * (problem.heads // kernel.heads_per_tile) * kept
    return (time + 1e9 * problem.batch * moved / chip.bandwidth) * _STAGE_PENALTY[kernel.stages]


def _arithmetic(problem: AttentionProblem) -> float:
    """The work on each score, in plain softmaxes."""
    costs = [
        (problem.has("bias"), 0.5),
        (problem.soft_cap, 1),
        (problem.score_mod, 1),
        (problem.dropout_rate, 1.5),
    ]
    return 1 + sum(cost for is_on, cost in costs if is_on)


def _option_registers(problem: AttentionProblem, blocking: Blocking) -> int:
    """What options hold per thread while a block's scores are live."""
    axis, columns = (3, blocking.keys) if blocking.tiles == "queries" else (2, blocking.queries)
    if not problem.is_backward:  # where a 16-bit bias is consumed as it is loaded
        is_wide = problem.has("bias") and problem.inputs["bias"].dtype.itemsize > 2
        return columns // 4 if is_wide or problem.score_mod else 0
    quarters = problem.has("bias") and problem.inputs["bias"].shape[axis] > 1
    quarters += bool(problem.soft_cap) + bool(problem.dropout_rate) + problem.has_unbounded_scores
    return quarters * columns // 4


def _key_multiple(problem: AttentionProblem) -> int:
    """A dense bias comes in whole chunks, and a dense mask in whole words."""
    if auxiliary.is_dense(problem, "bias"):
        return 64 if problem.inputs["bias"].dtype.itemsize == 2 else 32
    is_masked = auxiliary.is_dense(problem, "mask") or lookups.needs_dense_mask(problem, gathers=True)
    return WORD if is_masked else 1


def _steps(problem: AttentionProblem, blocking: Blocking) -> np.ndarray:
    """The cost of each tile of a head, in full blocks. A pattern not yet known counts as half empty."""
    span = visibility.Span(*(bound.ravel() for bound in visibility.span(problem, {}, blocking)))
    total = span.stop - span.first
    steps = total + _PARTIAL_PENALTY * (total - (span.stop_full - span.first_full))
    return steps / 2 + 1.5 if visibility.is_irregular(problem) else steps


def _makespan(costs: np.ndarray, heads: int, chip: Chip) -> float:
    """When the last block ends. Equal tiles go in whole waves; unequal ones even out, but for the longest."""
    if np.ptp(costs) < 1:
        return math.ceil(heads * len(costs) / chip.cores) * costs.mean()
    return max(costs.max(), heads * costs.sum() / chip.cores + costs.mean() / 4)


def _heads_at_once(
    problem: AttentionProblem, steps: np.ndarray, streamed_bytes: float, chip: Chip, share: float = 1
) -> list[int]:
    """Candidates, the likeliest first.

    Unequal tiles need two waves of them in view to end evenly, and more if their data fits in a third of L2:
    an SM is attached to only half. Equal ones need no more than the heads that share a bias.
    `share` scales the count for unequal tiles.
    """
    fewest: float = problem.batch if auxiliary.most_shared_axis(problem) == "batch" else 1
    if np.ptp(steps) >= 1 or not visibility.is_static(problem):
        in_view = max(math.ceil(2 * chip.cores / len(steps)), chip.cache_bytes / 3 // streamed_bytes)
        fewest = max(fewest, share * in_view)
    likeliest = 1 << round(math.log2(fewest))
    everything = problem.batch * problem.heads
    candidates = (likeliest, 2 * likeliest, likeliest // 2) if fewest > 1 else (1,)
    return list(dict.fromkeys(min(max(heads, 1), everything) for heads in candidates))
