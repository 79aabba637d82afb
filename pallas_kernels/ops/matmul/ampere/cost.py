"""An estimate of the time that a config takes, from the chip's nominal rates. It only ranks them."""

import math

from pallas_kernels.backends.mosaic.ampere import mma
from pallas_kernels.backends.mosaic.ampere.tiles import STRIP, WARP_ROWS, in_bytes
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_THREADS, WARPGROUP_WARPS
from pallas_kernels.core.chip import KIB, Chip
from pallas_kernels.core.problem import bytes_of
from pallas_kernels.ops.matmul.ampere.plan import Plan
from pallas_kernels.ops.matmul.mosaic import operands

_CYCLE = 0.6e-9
# What a core does in a cycle:
_SHARED_BYTES = 128
_CACHE_BYTES = 40
_INSTRUCTIONS = 2.5
"""Of a warp each. A core issues four, but only two on integers."""
# In cycles:
_MEMORY_LATENCY = 1200
_BARRIER = 150
"""Until the first fragments of a step have arrived."""
_EXTRA_PASS = 7000

_INTERFERENCE = 0.25
"""The share of their time by which a core's other units hold up its busiest."""
_REGISTER_FILE = 65536
_OTHER_REGISTERS = 90
_CACHE_LINE_BYTES = 128
_CONVERTING = {
    "int4": 3,
    "uint4": 3,
    "int8": 4,
    "uint8": 5,
    "float8_e5m2": 5,
    "float4_e2m1fn": 6,
    "float8_e4m3fn": 7,
}
"""Instructions for a register of weights."""


def seconds(plan: Plan, chip: Chip, shared_bytes: int) -> float:
    config, per_core = plan.config, math.ceil(plan.expected_tiles / chip.cores)
    together = min(_occupancy(plan, chip, shared_bytes), per_core)
    busy, ends = _step_cycles(plan, chip), _epilogue_cycles(plan)
    arriving = (_MEMORY_LATENCY + _fetched_bytes(plan) / _CACHE_BYTES) / (config.stages - 1.25)

    def wave(blocks: int) -> float:
        """Warps that share a scheduler fill each other's stalls."""
        stalls = _BARRIER + busy / 4 / plan.warpgroups
        step = _soft_maximum(blocks * busy, busy + stalls, arriving)
        return plan.expected_steps * step + blocks * ends + _MEMORY_LATENCY / math.sqrt(blocks)

    waves, rest = divmod(per_core, together)
    computing = (waves * wave(together) + (wave(rest) if rest else 0)) * _CYCLE
    moving = operands.kernel_bytes(plan) / chip.bandwidth * (1.15 if _has_short_rows(plan) else 1)
    passes = [_EXTRA_PASS * _CYCLE + size / chip.bandwidth for size in operands.bytes_of_passes(plan)]
    if not plan.fuses_epilogue:
        passes.append(_EXTRA_PASS * _CYCLE + sum(map(bytes_of, plan.outputs.values())) / chip.bandwidth)
    return _soft_maximum(computing, moving) + sum(passes)


def _soft_maximum(*limits: float) -> float:
    """Limits that are close get in each other's way."""
    return sum(x**3 for x in limits) ** (1 / 3)


def _occupancy(plan: Plan, chip: Chip, shared_bytes: int) -> int:
    """A core has 1 KiB more than one block may ask for, and the system takes that much for each block."""
    registers = min(plan.sum_registers + _OTHER_REGISTERS * plan.algorithm.parts**0.5, 256)
    by_registers = _REGISTER_FILE / (registers * plan.warpgroups * WARPGROUP_THREADS)
    return int(min(by_registers, (chip.scratch_bytes + KIB) // (shared_bytes + KIB)))


def _fetched_bytes(plan: Plan) -> float:
    of_lhs = in_bytes(min(plan.config.block_m, plan.problem.m), plan.dtype_of("lhs"))
    return plan.config.block_k * (of_lhs + in_bytes(plan.width, plan.dtype_of("rhs")))


def _step_cycles(plan: Plan, chip: Chip) -> float:
    """The cycles that a block's step takes from its core: tensor cores, shared memory, L2 and issue."""
    config, algorithm, lhs, rhs = plan.config, plan.algorithm, plan.dtype_of("lhs"), plan.dtype_of("rhs")
    rows, columns = plan.warp_tile[0], plan.warp_tile[1] * len(plan.problem.rhs_names)
    flops = 2 * config.block_m * plan.width * config.block_k * algorithm.passes
    fetched = _fetched_bytes(plan)
    read = config.warps * config.block_k * (in_bytes(rows, lhs) + in_bytes(columns, rhs))

    products = rows // WARP_ROWS * (columns // STRIP) * (config.block_k // algorithm.depth)
    cutting = 3 * algorithm.parts if lhs.itemsize == 4 else 0
    converting = 0 if plan.sums_integers else _CONVERTING.get(rhs.name, 0) / 2
    of_warp: float = products * (algorithm.terms + 8 * (algorithm.terms > 1))
    of_warp += (rows * cutting + columns * (cutting + converting)) * config.block_k / 32
    if plan.scaled_at_each_step:
        of_warp += rows * columns / 32 * (config.block_k // plan.slice_depth)
    instructions = config.warps * (of_warp + 30) + (read + 4 * fetched) / 512
    units = (
        flops / (mma.peak_flops(chip) / chip.cores * _CYCLE),
        (read + fetched) / _SHARED_BYTES,
        fetched / _CACHE_BYTES,
        instructions / _INSTRUCTIONS,
    )
    return max(units) + _INTERFERENCE * (sum(units) - max(units))


def _epilogue_cycles(plan: Plan) -> float:
    activation = plan.problem.activation
    steps = 3 * len(plan.outputs) + (activation.steps if activation and plan.fuses_epilogue else 0)
    return plan.config.block_m * plan.width / 32 * steps / WARPGROUP_WARPS


def _has_short_rows(plan: Plan) -> bool:
    """Whether a step takes less than a cache line from each row of rhs, which device memory serves badly."""
    along_row = plan.config.block_k if plan.rhs_transposed else plan.config.block_n
    return in_bytes(along_row, plan.dtype_of("rhs")) < _CACHE_LINE_BYTES
