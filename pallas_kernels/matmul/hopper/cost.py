"""An estimate of the time that a config takes. It only ranks them; its constants were fitted on an H200."""

import math

import jax
from jax.experimental import pallas as pl

from pallas_kernels.hardware.chip import Chip
from pallas_kernels.matmul.hopper import operands
from pallas_kernels.matmul.hopper.output import deferrable_stores
from pallas_kernels.matmul.hopper.plan import Plan
from pallas_kernels.matmul.hopper.schedule import schedule_of

_CYCLE = 0.625e-9
"""With every tensor core busy, at the power limit."""
_FASTEST_CYCLE = 0.52e-9
_IDLE_GAIN = 0.22
"""Idle tensor cores leave power to the others: the cycle goes as this power of the busy fraction."""
_MULTIPLY_ADDS = 2048
"""Of 16-bit numbers, by one core in a cycle."""
_INTAKE = 73
"""Bytes that a core can load in a cycle."""
_LAUNCH = 1.1e-6
_EXTRA_PASS = 2.3e-6
_CLUSTER_START = 0.5e-6
_ATTAINED_BANDWIDTH = 0.9


def seconds(plan: Plan, chip: Chip) -> float:
    config, tiles = plan.config, _tiles(plan)
    rounds = math.ceil(tiles / (chip.cores // plan.cluster))
    main_loop = _steps(plan) * _step_cycles(plan)
    exposed, hidden = _epilogue_cycles(plan)
    if config.ping_pong:
        cycles = rounds * (max(main_loop, (main_loop + hidden) / 2) + 0.06 * hidden) + hidden + 100
    else:
        cycles = rounds * (main_loop + 0.75 * exposed) + hidden * (2 if config.defers_stores else 1)

    busy = tiles * plan.cluster * _steps(plan) * _tensor_cycles(plan) / (chip.cores * cycles)
    computing = cycles * max(_CYCLE * busy**_IDLE_GAIN, _FASTEST_CYCLE) * _power_for_loads(plan)
    moving = _kernel_bytes(plan) / (_ATTAINED_BANDWIDTH * chip.bandwidth)
    overlapped = max(computing, moving) + 0.07 * min(computing, moving)
    return _LAUNCH + _CLUSTER_START * (plan.cluster > 1) + overlapped + _other_passes(plan, chip)


def _tiles(plan: Plan) -> float:
    """A cluster's tiles count as one. On average, half of a group's last tile is empty."""
    schedule, problem = schedule_of(plan), plan.problem
    if problem.ragged != "m":
        return schedule.most_tiles
    groups = min(problem.groups, problem.m)
    return max(groups, problem.m / schedule.height + groups / 2) * schedule.columns


def _steps(plan: Plan) -> float:
    problem = plan.problem
    return max(1, problem.k / problem.groups / plan.block_k + 0.5) if problem.ragged == "k" else plan.steps


def _width(plan: Plan) -> int:
    return plan.config.block_n * len(plan.problem.rhs_names)


def _tensor_cycles(plan: Plan) -> float:
    return plan.config.block_m * _width(plan) * plan.block_k * plan.dtype.itemsize / 2 / _MULTIPLY_ADDS


def _step_cycles(plan: Plan) -> float:
    config, width, tensor = plan.config, _width(plan), _tensor_cycles(plan)
    if config.unpacks:
        is_cheap = plan.packing.dtype.name.startswith("int") and not plan.packing.k_is_minor
        return (
            width * plan.block_k / (32 if is_cheap else 20) * (1.2 if config.consumers == 1 else 1)
            + tensor / 2
        )
    rows = config.block_m if plan.lhs_transposed else min(config.block_m, pl.cdiv(plan.problem.m, 16) * 16)
    loaded_width = width if plan.rhs_transposed else pl.cdiv(width, 64) * 64
    loading = (rows + loaded_width) * 128 / _INTAKE
    # wgmma reads both operands from shared memory again for each 64 rows, at 128 bytes a cycle.
    reading = config.block_m / 64 * (64 + width)
    if plan.promotes:
        tensor *= 1.12 if plan.bands > 1 else 1.2 if config.consumers > 2 else 1.45
    shallow = {2: 1.35, 3: 1.02}.get(config.stages, 1)
    thin_halves = 1.35 if config.cluster_n > 1 and config.block_m == 64 else 1  # of a multicast
    return max(tensor, loading, reading, 160) * shallow * thin_halves


def _epilogue_cycles(plan: Plan) -> tuple[float, float]:
    """For one tile: those during which the tensor cores wait, and those that another tile can hide."""
    problem, config, result = plan.problem, plan.config, next(iter(plan.outputs.values()))
    elements = plan.bands * plan.share[1] / 2  # of one thread
    steps = problem.activation.steps if problem.activation and plan.finishes else 0
    arithmetic = elements * (1 + 1.5 * steps + 6 * (problem.has("residual") and plan.finishes))
    per_element = 4 * result.dtype.itemsize if operands.is_aligned(result) else 24
    storing = elements * len(plan.outputs) * per_element
    if config.ping_pong:
        return 0, 1.5 * arithmetic + storing
    deferred = (
        min(1, deferrable_stores(plan) * 32 / (elements * len(plan.outputs))) if config.defers_stores else 0
    )
    deferred *= 1 if operands.is_aligned(result) else 0.3
    return plan.team_size * (arithmetic + (1 - deferred) * storing) + 200, plan.team_size * deferred * storing


def _power_for_loads(plan: Plan) -> float:
    """Small tiles move more bytes for each product, and rows that straddle cache lines more still."""
    config = plan.config
    if config.unpacks:
        return 1
    of_lhs, of_rhs = 128 / _width(plan), 128 / config.block_m
    from_cache = max(of_lhs / config.cluster_n + of_rhs / config.cluster_m - 1.5, 0)
    straddles = bool(config.block_n % 64) and not plan.rhs_transposed
    return 1 + 0.23 * (min(of_lhs, 1.5) - 0.5) + 0.078 * (of_rhs - 1) + 0.048 * from_cache + 0.11 * straddles


def _bytes(array: jax.ShapeDtypeStruct, dtype: jax.typing.DTypeLike | None = None) -> float:
    return array.size * jax.dtypes.itemsize_bits(dtype or array.dtype) / 8


def _kernel_bytes(plan: Plan) -> float:
    factors = [
        _bytes(plan.problem.inputs[name], plan.dtype_of(name)) for name in ("lhs", *plan.problem.rhs_names)
    ]
    return sum(factors) + sum(map(_bytes, plan.outputs.values()))


def _other_passes(plan: Plan, chip: Chip) -> float:
    """XLA's kernels before and after ours."""
    inputs, factors = plan.problem.inputs, ("lhs", *plan.problem.rhs_names)
    copied = [name for name in factors if operands.is_copied(plan, name)]
    passes = [_bytes(inputs[name]) + _bytes(inputs[name], plan.dtype_of(name)) for name in copied]
    if not plan.finishes:
        passes.append(sum(map(_bytes, plan.outputs.values())) / 2)  # Much of it is still in L2.
    return sum(_EXTRA_PASS + 1.3 * size / (_ATTAINED_BANDWIDTH * chip.bandwidth) for size in passes)
