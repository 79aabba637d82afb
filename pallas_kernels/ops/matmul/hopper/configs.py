"""The configs for a problem, in the order of the cost model."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS
from pallas_kernels.backends.mosaic.hopper import mma, unpack
from pallas_kernels.backends.mosaic.tma.tiles import chunk_width
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.knobs import count_in
from pallas_kernels.ops.matmul.hopper import cost
from pallas_kernels.ops.matmul.hopper.epilogue import deferrable_stores
from pallas_kernels.ops.matmul.hopper.mainloop import shared_bytes
from pallas_kernels.ops.matmul.hopper.plan import (
    MATRIX_REGISTERS,
    HopperConfig,
    Plan,
    can_swap,
    ways_to_unpack,
)
from pallas_kernels.ops.matmul.problem import MatmulProblem

# (block_m, consumers, ping_pong): the widths of the product, which a gate shares between its two weights.
_TILES = {
    (64, 1, False): (32, 64, 128, 192, 256),
    (128, 2, False): (64, 96, 128, 160, 192, 224, 256),
    (192, 3, False): (64, 128, 192),
    (256, 2, False): (64, 128, 192),
    (64, 2, True): (128, 256),
    (128, 2, True): (64, 128, 160, 192, 208),
}
# (width, consumers, ping_pong) of the tiles that swap A and B: their greatest height, by the registers.
_SWAPPING_TILES = {
    (64, 1, False): 256,
    (128, 1, False): 192,
    (128, 2, False): 256,
    (192, 3, False): 200,
    (256, 2, False): 208,
    (128, 2, True): 208,
}
_FITTED_HEIGHTS = 3
_UNPACKING_ROWS = (8, 16, 32, 64)
_MOST_ACCUMULATORS = {1: MATRIX_REGISTERS, 2: 208, 3: 128}
"""Accumulator registers, by the number of consumers. The other registers go to addresses and the epilogue."""
_MOST_STAGES = 12
_SPLITS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128)
_RASTER_GROUPS = (4, 8, 16)


@functools.lru_cache(maxsize=1024)
def ranked_configs(problem: MatmulProblem, chip: Chip) -> tuple[HopperConfig, ...]:
    """All configs. A search may stop early, so the best of each tile shape comes near the front."""
    if 0 in problem.sizes.values():
        return (HopperConfig(64, 64, consumers=1),)
    ranked = _by_cost(problem, chip, [*_tiles(problem), *_fitted_tiles(problem, chip)])
    best_of_tile = {_tile(config): config for config in reversed(ranked)}
    varied = [config for config in ranked if best_of_tile[_tile(config)] is config]
    rasters = [other for config in ranked for other in _other_raster_groups(Plan(problem, config), chip)]
    shallower = [dataclasses.replace(x, stages=x.stages - 1) for x in varied[:3] if x.stages > 3]
    return tuple(
        dict.fromkeys([*varied[:3], *ranked[:12], *rasters[:2], *shallower, *varied, *ranked, *rasters])
    )


def pinned_configs(problem: MatmulProblem, chip: Chip, knobs: Mapping[str, Any]) -> list[HopperConfig]:
    """Configs with the user's `block_m`, `splits`, `stages` and `band`, wherever they fit."""
    height, splits, stages, band = (count_in(knobs, name) for name in ("block_m", "splits", "stages", "band"))
    if 0 in problem.sizes.values():
        return []
    swapping = [tile for tiles in _swapping_tiles(problem) for tile in tiles if tile.block_m == height]
    found = _by_cost(problem, chip, [*_tiles(problem), *(swapping or _fitted_tiles(problem, chip))], splits)
    if stages and stages > 1:
        found = [dataclasses.replace(config, stages=min(stages, config.stages)) for config in found]
    return (
        [dataclasses.replace(config, band=band) for config in found]
        if band and band in _RASTER_GROUPS
        else found
    )


def _by_cost(
    problem: MatmulProblem, chip: Chip, tiles: list[HopperConfig], splits: int | None = None
) -> list[HopperConfig]:
    if problem.reproducible:
        tiles = [tile for tile in tiles if _has_the_fixed_order(Plan(problem, tile))]
    configs = [config for tile in tiles for config in _configs_of(Plan(problem, tile), chip, splits)]
    return sorted(configs, key=lambda config: cost.seconds(Plan(problem, config), chip))


def _has_the_fixed_order(plan: Plan) -> bool:
    """Of the ways to sum and to scale, the one that `reproducible` takes. A tile's size changes neither."""
    problem, config = plan.problem, plan.config
    plain = Plan(problem, dataclasses.replace(config, unpacks=False))
    if (ways := ways_to_unpack(problem)) and not plain.is_in_bytes:
        consumers = 2 // len(problem.rhs_names)  # A stage of two weights for two consumers may not fit twice.
        return config.unpacks and config.consumers == consumers and config.scales_weights == ways[0]
    # Whether a tile has one scale or one for each column depends on its width.
    has_the_width = not plan.scaled_at_each_step or plan.width == 128
    return has_the_width and not (config.unpacks or config.swaps)


def _other_raster_groups(plan: Plan, chip: Chip) -> list[HopperConfig]:
    """The config with each other raster group that changes the order of its waves."""
    if cost.count_waves(plan, chip) == 1:
        return []
    rows = plan.scheduler.rows
    distinct = {
        min(band, rows): band for band in _RASTER_GROUPS if min(band, rows) != min(plan.config.band, rows)
    }
    return [dataclasses.replace(plan.config, band=band) for band in distinct.values()]


def _tile(config: HopperConfig) -> tuple[int, ...]:
    kind = config.ping_pong, config.unpacks, config.swaps, config.scales_weights
    return config.block_m, config.block_n, config.consumers, *kind


def _configs_of(plan: Plan, chip: Chip, pinned_splits: int | None) -> Iterator[HopperConfig]:
    """A tile's configs, with and without split-K. Each has as many stages as fit."""
    problem, tile = plan.problem, plan.config
    if whole := _with_stages(plan, chip):
        yield from _variants(Plan(problem, whole))
    splits = [count for count in _legal_splits(plan) if count == pinned_splits] or _useful_splits(plan, chip)
    if splits and (split := _with_stages(Plan(problem, dataclasses.replace(tile, splits=2)), chip)):
        for count in splits:
            yield from _variants(Plan(problem, dataclasses.replace(split, splits=count)))


def _tiles(problem: MatmulProblem) -> Iterator[HopperConfig]:
    tiles = [
        HopperConfig(rows, width // len(problem.rhs_names), consumers, ping_pong)
        for (rows, consumers, ping_pong), widths in _TILES.items()
        for width in widths
    ]
    tiles += [
        HopperConfig(rows, unpack.COLUMNS, consumers, unpacks=True, scales_weights=way)
        for way, rows, consumers in itertools.product(ways_to_unpack(problem), _UNPACKING_ROWS, (1, 2))
    ]
    return (tile for tile in tiles if _is_legal(Plan(problem, tile)))


def _swapping_tiles(problem: MatmulProblem) -> Iterator[list[HopperConfig]]:
    """The tiles that swap A and B: for each width, a list of all heights."""
    for (width, consumers, ping_pong), tallest in _SWAPPING_TILES.items():
        lowest = Plan(
            problem, HopperConfig(8, width // len(problem.rhs_names), consumers, ping_pong, swaps=True)
        )
        if can_swap(lowest) and lowest.consumer_tile[1] % WARPGROUP_ROWS == 0:
            heights = range(8, tallest + 1, 8)
            legal = [height for height in heights if mma.takes_columns(height, lowest.dtype)]
            yield [dataclasses.replace(lowest.config, block_m=height) for height in legal]


def _fitted_tiles(problem: MatmulProblem, chip: Chip) -> Iterator[HopperConfig]:
    """For each width, the few heights that waste least on the last row of tiles and the last wave."""

    def effort(plan: Plan) -> float:
        # Narrow products are bound by shared memory, and every tile has an epilogue.
        return cost.count_waves(plan, chip) * (max(plan.config.block_m, 64) + plan.config.block_m / 8 + 16)

    for tiles in _swapping_tiles(problem):
        covering = next((tile.block_m for tile in tiles if tile.block_m >= problem.m), problem.m)
        plans = [Plan(problem, tile) for tile in tiles if tile.block_m <= covering]
        yield from (plan.config for plan in sorted(plans, key=effort)[:_FITTED_HEIGHTS])


def _is_legal(plan: Plan) -> bool:
    config = plan.config
    if config.unpacks:  # The converted weights need registers too.
        return plan.sum_registers <= 128
    if plan.promotes and (config.ping_pong or config.block_n % 32 or plan.sum_registers > MATRIX_REGISTERS):
        return False
    # Two weights that are stored as [k, n] lie side by side in whole chunks.
    unit = chunk_width(plan.dtype) if plan.problem.has("up") and not plan.rhs_transposed else 16
    return config.block_n % unit == 0 and plan.sum_registers <= _MOST_ACCUMULATORS[config.consumers]


def _with_stages(plan: Plan, chip: Chip) -> HopperConfig | None:
    """With the most stages that fit. A second store buffer outranks a fifth stage, but not a fourth."""

    def needs(stages: int, store_buffers: int) -> int:
        return shared_bytes(
            Plan(plan.problem, dataclasses.replace(plan.config, stages=stages)), store_buffers
        )

    per_stage = max((needs(8, 2) - needs(4, 2)) // 4, 1)
    stages = min(4 + (chip.scratch_bytes - needs(4, 1)) // per_stage, _MOST_STAGES)
    while stages > 1 and needs(stages, 2 if stages > 4 else 1) > chip.scratch_bytes:
        stages -= 1
    return dataclasses.replace(plan.config, stages=stages) if stages > 1 else None


def _legal_splits(plan: Plan) -> list[int]:
    """The split-K counts that leave each part a few steps."""
    if not plan.may_split or plan.config.ping_pong or plan.config.swaps:
        return []
    return [count for count in _SPLITS if plan.scheduler.steps >= 2 * count]


def _useful_splits(plan: Plan, chip: Chip) -> list[int]:
    """The largest split-K counts that fill the chip at most once, and twice."""
    tiles = plan.expected_tiles
    if plan.problem.ragged and 2 * tiles > chip.cores:  # Uneven groups blur the waves that more would fill.
        return []
    deep = _legal_splits(plan)
    fitting = ([count for count in deep if count * tiles <= waves * chip.cores] for waves in (1, 2))
    halves = deep[:1] if tiles < 2 * chip.cores else []
    return sorted({*halves, *(count for counts in fitting for count in counts[-1:])})


def _variants(plan: Plan) -> Iterator[HopperConfig]:
    config = plan.config
    if config.unpacks:
        yield config
        return
    # To share the lhs, each half of it would have to be whole periods of the swizzle.
    clusters = [(1, 1), (2, 1)] if config.swaps else [(1, 1), (2, 1), (1, 2)]
    can_defer = config.consumers == 2 and not config.ping_pong and deferrable_stores(plan) > 0
    for (along_m, along_n), defers in itertools.product(clusters, (False, True)[: 1 + can_defer]):
        # With this raster group, a wave covers a roughly square part of the result.
        band = min(16, 2048 // (config.block_m * along_m))
        band = 1 << band.bit_length() - 1
        yield dataclasses.replace(
            config, cluster_m=along_m, cluster_n=along_n, band=band, defers_stores=defers
        )
