"""The legal configs of the decode kernel, ranked by a model of their time.

Times are in nanoseconds.
"""

import dataclasses
import functools
import itertools
import math
import statistics
from collections.abc import Iterable

from pallas_kernels.core.chip import KIB, Chip
from pallas_kernels.ops.attention import cache, visibility
from pallas_kernels.ops.attention.hopper.decode import kernels, latent, merge, pack_gqa
from pallas_kernels.ops.attention.hopper.decode.mainloop import DecodeConfig
from pallas_kernels.ops.attention.hopper.decode.products import WIDENED_AT_ONCE, Products
from pallas_kernels.ops.attention.problem import AttentionProblem

MOST_QUERIES = 64
"""With at most so many queries, decoding may beat the forward kernel, so tuning tries it."""

_BLOCKS_AND_STAGES = ((64, 2), (64, 3), (64, 4), (128, 2), (128, 3), (256, 2), (256, 3))
_MOST_REGISTERS = 255
_REGISTERS_PER_THREAD = 256  # of an SM, when one block of two warpgroups has it to itself
_RESERVED_BYTES = 1 * KIB  # of shared memory for each block, which an SM has on top of the most for one

_LATENCY = 900
_SM_BYTES_PER_NANOSECOND = 60
_SEGMENT = 1500
_MERGE, _MERGE_TURN = 1600, 1200
_SPLITS_OF_A_SEQUENCE = (8, 16, 4, 2, 0)  # The likeliest first. Few would let a long one finish alone.
_FILLS = (1 / 2, 1 / 32)  # of the cache, in all sequences but one


@functools.lru_cache(maxsize=256)
def ranked(problem: AttentionProblem, chip: Chip) -> tuple[DecodeConfig, ...]:
    configs = []
    for pack, (block_k, stages) in itertools.product(_packs(problem), _BLOCKS_AND_STAGES):
        whole = DecodeConfig(pack, block_k, stages, splits=0)
        if occupancy := _occupancy(problem, whole, chip):
            filling = max(chip.cores * occupancy // pack_gqa.count_packs(problem, pack), 1)
            most = problem.batch * _longest(problem, block_k)
            splits = {0, 1, 2, 4, 8, 16, 32, 64, filling, 2 * filling}
            counts = _SPLITS_OF_A_SEQUENCE if problem.has_fixed_bits else sorted(splits)
            # Each split of a latent cache's long queries would take the memory of their output, in float32.
            counts = counts if problem.queries <= MOST_QUERIES else [0]
            configs += [DecodeConfig(pack, block_k, stages, min(count, most)) for count in counts]
    timed = sorted(dict.fromkeys(configs), key=lambda config: _time(problem, config, chip))
    if problem.has_fixed_bits:
        timed.sort(key=lambda config: config.splits != _SPLITS_OF_A_SEQUENCE[0])
    return tuple(timed)


def with_splits(
    problem: AttentionProblem, configs: Iterable[DecodeConfig], splits: int
) -> list[DecodeConfig]:
    """`configs` with their splits set, without those that have fewer blocks of keys than that."""
    fitting = (config for config in configs if splits <= problem.batch * _longest(problem, config.block_k))
    return [dataclasses.replace(config, splits=splits) for config in fitting]


def _packs(problem: AttentionProblem) -> list[int]:
    """A key head's rows in equal parts, once for each limit on their width."""
    rows, step = pack_gqa.rows_per_key_head(problem), pack_gqa.NARROWEST
    widths = (8, 16, 32, 64) if cache.is_latent(problem) else (32, 64)  # Its output takes more registers.
    packs = {math.ceil(rows / math.ceil(rows / widest) / step) * step for widest in widths}
    return sorted(packs | {latent.PACK} if latent.suits(problem) and 2 * rows > latent.PACK else packs)


def _longest(problem: AttentionProblem, block_k: int) -> int:
    """The most blocks that a sequence can see."""
    blocks = math.ceil(problem.keys / block_k)
    if problem.before is None or problem.after is None:
        return blocks
    return min(blocks, math.ceil((problem.before + problem.queries + problem.after) / block_k) + 1)


def _registers(problem: AttentionProblem, config: DecodeConfig) -> float:
    if latent.takes(problem, config):  # Its block has the SM to itself.
        return _MOST_REGISTERS if config.block_k == latent.PACK else math.inf
    rows = Products(problem).out_rows
    widened = max(problem.dim * problem.has("key_scale"), rows * problem.has("value_scale"))
    widened = min(widened, WIDENED_AT_ONCE)
    per_column = (rows + (1.5 + problem.has("bias")) * config.block_k) / 128 + 1.5
    return 36 + config.pack * per_column + config.block_k * widened / 256


@functools.lru_cache(maxsize=1024)
def _occupancy(problem: AttentionProblem, config: DecodeConfig, chip: Chip) -> int:
    """How many blocks an SM holds at once; 0 if one does not fit."""
    if (registers := _registers(problem, config)) > _MOST_REGISTERS:
        return 0
    by_memory = (chip.scratch_bytes + _RESERVED_BYTES) // (
        kernels.shared_bytes(problem, config) + _RESERVED_BYTES
    )
    return min(by_memory, int(_REGISTERS_PER_THREAD / registers))


def _time(problem: AttentionProblem, config: DecodeConfig, chip: Chip) -> float:
    """Lengths that are not known yet may be alike, or one may dwarf the others. Both cases count."""
    longest = _longest(problem, config.block_k)
    totals: list[float] = [problem.batch * longest]
    if not visibility.is_static(problem):
        totals = [longest + (problem.batch - 1) * max(longest * fill, 1) for fill in _FILLS]
    return statistics.geometric_mean(_time_of(total, problem, config, chip) for total in totals)


def _time_of(total: float, problem: AttentionProblem, config: DecodeConfig, chip: Chip) -> float:
    """For `total` blocks of keys in each head: the memory's time, or the longest that any one block takes."""
    specs = [problem.inputs[name] for name in cache.stored_names(problem)]
    step_bytes = config.block_k * sum(spec.shape[-1] * spec.dtype.itemsize for spec in specs)
    splits = config.all_splits(problem) or problem.batch
    blocks = splits * pack_gqa.count_packs(problem, config.pack)
    occupancy = _occupancy(problem, dataclasses.replace(config, splits=0), chip)
    together = min(occupancy, math.ceil(blocks / chip.cores))
    arithmetic = 400 + config.block_k * ((problem.dim + problem.value_dim) / 160 + 0.12 * config.pack)
    waiting = (_LATENCY + arithmetic / 2) / config.stages
    step = max(arithmetic, waiting, together * step_bytes / _SM_BYTES_PER_NANOSECOND)

    chain = math.ceil(total / splits) * step + math.ceil(problem.batch / splits) * _SEGMENT
    chain *= math.ceil(blocks / (chip.cores * occupancy))
    if not config.splits:
        chain = max(chain, _longest(problem, config.block_k) * step)
    memory = total * problem.kv_heads * step_bytes / chip.bandwidth * 1e9
    turns = math.ceil((config.all_splits(problem) / problem.batch + 1) / merge.MOST_AT_ONCE)
    return max(memory, chain) + 0.02 * chain + bool(config.splits) * (_MERGE + turns * _MERGE_TURN)
