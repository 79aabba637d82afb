"""An estimate of the time that a config takes. It only ranks them; its constants were fitted on an H200."""

import math

from jax.experimental import pallas as pl

from pallas_kernels.core.chip import Chip
from pallas_kernels.core.padding import is_aligned
from pallas_kernels.core.problem import bytes_of
from pallas_kernels.ops.matmul.hopper.epilogue import deferrable_stores
from pallas_kernels.ops.matmul.hopper.plan import Plan
from pallas_kernels.ops.matmul.mosaic import operands

_CYCLE = 0.628e-9
"""Seconds per cycle with every tensor core busy, at the power limit."""
_FASTEST_CYCLE = 0.58e-9
_IDLE_GAIN = 0.29
"""Idle tensor cores leave power to the others: the cycle goes as this power of the busy fraction."""
_MULTIPLY_ADDS = 2048
"""16-bit multiply-adds by one core in a cycle."""
_LOAD_BYTES = 83
"""Bytes that a core can load in a cycle."""
_SPLIT_ROW = 4
"""Cycles to load a row of a tile that may start inside a sector."""
_SHORTEST_STEP = 170
_LAUNCH = 1.8e-6
_EXTRA_PASS = 1.65e-6
_CLUSTER_START = 0.3e-6
_ATTAINED_BANDWIDTH = 0.915
_UNEVEN_GROUPS = 1.1
"""The penalty of a ragged tile whose height fits the mean group, and so not the real ones."""


def seconds(plan: Plan, chip: Chip) -> float:
    config, tiles, waves = plan.config, plan.expected_tiles, count_waves(plan, chip)
    main_loop = plan.expected_steps * _step_cycles(plan)
    exposed, hidden = _epilogue_cycles(plan)
    if config.ping_pong:
        cycles = waves * (max(main_loop, (main_loop + hidden) / 2) + 0.43 * hidden) + hidden + 340
    else:
        cycles = waves * (main_loop + exposed) + hidden * (2 if config.defers_stores else 1)

    busy = tiles * plan.cluster * plan.expected_steps * _tensor_cycles(plan) / (chip.cores * cycles)
    computing = cycles * max(_CYCLE * busy**_IDLE_GAIN * _power_for_loads(plan), _FASTEST_CYCLE)
    moving = operands.kernel_bytes(plan) / (_ATTAINED_BANDWIDTH * chip.bandwidth)
    overlapped = max(computing, moving) + 0.07 * min(computing, moving)
    if config.swaps and plan.problem.ragged and plan.problem.m >= 16 * plan.problem.groups:
        overlapped *= _UNEVEN_GROUPS
    return _LAUNCH + _CLUSTER_START * (plan.cluster > 1) + overlapped + _other_passes(plan, chip)


def count_waves(plan: Plan, chip: Chip) -> int:
    return math.ceil(plan.expected_tiles / (chip.cores // plan.cluster))


def _tensor_cycles(plan: Plan) -> float:
    return plan.config.block_m * plan.width * plan.block_k * plan.dtype.itemsize / 2 / _MULTIPLY_ADDS


def _step_cycles(plan: Plan) -> float:
    config, width, tensor = plan.config, plan.width, _tensor_cycles(plan)
    if config.unpacks:
        is_cheap = "int" in plan.packing.dtype.name and not plan.packing.k_is_minor
        return (
            width * plan.block_k / (32 if is_cheap else 20) * (1.2 if config.consumers == 1 else 1)
            + tensor / 2
        )
    rows = config.block_m if plan.lhs_transposed else min(config.block_m, plan.problem.m)
    loaded_width = width if plan.rhs_transposed else pl.align_to(width, 64)
    multicast = 1.09 if config.cluster_m > 1 else 1.27 if config.cluster_n > 1 else 1
    # Neighbouring cores load the same rhs, which L2 serves once. Measured only for these tiles.
    unshared = max(rows - width, 0) if config.swaps and config.consumers == 1 else 0
    loading = (rows + unshared + loaded_width) * 128 / _LOAD_BYTES * multicast
    split = {name: operands.is_read_inside_sectors(plan, name) for name in ("lhs", "rhs")}
    if any(split.values()):  # The core's own TMA unit is the limit, so a cluster shares the cost.
        own_rows = {"lhs": rows / config.cluster_n, "rhs": loaded_width / config.cluster_m}
        issuing = sum(own_rows[x] * (_SPLIT_ROW if split[x] else 128 / _LOAD_BYTES) for x in own_rows)
        loading = max(loading, issuing)
    if plan.promotes:
        tensor *= 1.12 if plan.mma_blocks > 1 else 1.2 if config.consumers > 2 else 1.45
    # Rows a multiple of 8 KB apart load with more delay than three stages hide.
    collides = not plan.lhs_transposed and plan.problem.k * plan.dtype.itemsize % 8192 == 0
    shallow = {2: 1.35, 3: 1.08 if collides else 1.015}.get(config.stages, 1)
    # A soft maximum, since limits that are close get in each other's way.
    return sum(x**9 for x in (tensor, loading, _reading_cycles(plan), _SHORTEST_STEP)) ** (1 / 9) * shallow


def _reading_cycles(plan: Plan) -> float:
    """wgmma reads both operands from shared memory again for each 64 rows, at 128 bytes a cycle."""
    rows, columns = plan.swap_ab(plan.config.block_m, plan.width)
    return rows / 64 * (64 + columns)


def _epilogue_cycles(plan: Plan) -> tuple[float, float]:
    """A tile's epilogue cycles: those in which the tensor cores wait, and those that another tile hides."""
    problem, config, result = plan.problem, plan.config, next(iter(plan.outputs.values()))
    elements = plan.mma_blocks * plan.accumulator_shape[1] / 2  # of one thread
    steps = problem.activation.steps if problem.activation and plan.fuses_epilogue else 0
    arithmetic = elements * (1 + 1.15 * steps + 6 * (problem.has("residual") and plan.fuses_epilogue))
    per_element = 2.1 * result.dtype.itemsize if is_aligned(result) else 24
    storing = elements * len(plan.outputs) * per_element
    if config.ping_pong:
        return 0, 1.5 * arithmetic + storing
    deferred = (
        min(1, deferrable_stores(plan) * 32 / (elements * len(plan.outputs))) if config.defers_stores else 0
    )
    deferred *= 1 if is_aligned(result) else 0.3
    waiting = (1.73 if plan.team_size == 1 else 1.37) * (arithmetic + (1 - deferred) * storing)
    return plan.team_size * waiting, plan.team_size * deferred * storing


def _power_for_loads(plan: Plan) -> float:
    """Small tiles move more bytes for each product, and rows that straddle cache lines more still."""
    config = plan.config
    if config.unpacks:
        return 1
    of_lhs, of_rhs = min(128 / plan.width, 1.5) - 0.5, 128 / max(config.block_m, 64) - 1
    of_shared = min(_reading_cycles(plan) / _tensor_cycles(plan), 1) - 0.625
    straddling = 0 if config.block_n % 64 == 0 else 0.02 if plan.rhs_transposed else 0.05
    # Neighbouring blocks of a ragged product have less in common, so more of their loads miss the cache.
    weight = 0.11 if plan.problem.ragged == "m" else 0.055
    return 1 + weight * of_lhs + 0.038 * of_rhs + 0.1 * of_shared + straddling


def _other_passes(plan: Plan, chip: Chip) -> float:
    """The seconds of XLA's kernels before and after ours."""
    passes = operands.bytes_of_passes(plan)
    if not plan.fuses_epilogue:
        passes.append(0.84 * sum(map(bytes_of, plan.outputs.values())))  # Some of it is still in L2.
    return sum(_EXTRA_PASS + 1.3 * size / (_ATTAINED_BANDWIDTH * chip.bandwidth) for size in passes)
