"""The configs that fit a problem and a chip, in the order of the cost model."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp

from pallas_kernels.backends.mosaic.ampere.mma import Algorithm
from pallas_kernels.backends.mosaic.common.launch import scratch_bytes
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.kernel import fastest_first
from pallas_kernels.core.knobs import count_in
from pallas_kernels.core.quantized import FORMATS
from pallas_kernels.ops.matmul.ampere import cost, mainloop
from pallas_kernels.ops.matmul.ampere.plan import AmpereConfig, Plan
from pallas_kernels.ops.matmul.mosaic.driver import LONGEST_SIDE
from pallas_kernels.ops.matmul.problem import MatmulProblem
from pallas_kernels.ops.matmul.runs import run_depth

# (block_m, warps): the widths of the product, which a gate shares between its two weights.
_TILES = {
    (16, 4): (64, 128, 256),
    (32, 4): (64, 128, 256),
    (64, 4): (32, 64, 128, 256),
    (128, 4): (32, 64, 128),
    (64, 8): (256,),
    (128, 8): (128, 256),
    (256, 8): (128,),
}
_STEP_BYTES = (64, 128, 256, 512)
"""Of a row of lhs."""
_LIMITS = 128, 128 * 128
"""The most registers of sums, and of those times step bytes. Past either, fragments and addresses spill."""
_LIMITS_WITH_PARTS = 64, 64 * 64
"""The same, where float32 is cut into parts."""
_STAGES = (2, 3, 4, 6)
_SPLITS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128)
_RASTER_GROUPS = (4, 16)
_MOST_BLOCKS_PER_CORE = 4
_CLOSE = 1.3
"""A config within this factor of the best estimate may well be the fastest."""


def plan_for(problem: MatmulProblem, config: AmpereConfig, chip: Chip) -> Plan:
    if problem.sums_integers and not config.unpacks:
        return Plan(problem, config, Algorithm("s8"), None)
    algorithm = Algorithm.of(problem.kept_dtype, problem.precision_name, chip)
    assert algorithm is not None
    # A float32 result shows a chain's error if the products are exact, or if no split-K can shorten a chain
    # in the tensor cores, which round towards zero.
    shows = problem.out_dtype == jnp.float32 and (algorithm.parts > 1 or problem.ragged is not None)
    return Plan(problem, config, algorithm, run_depth(problem, chip) if shows else None)


@functools.lru_cache(maxsize=1024)
def ranked_configs(problem: MatmulProblem, chip: Chip) -> tuple[AmpereConfig, ...]:
    """A search may stop early, so the best of each promising tile comes near the front."""
    if 0 in problem.sizes.values():
        return (AmpereConfig(64, 64, 32),)
    plans = _steps(problem, chip)
    # A block that overhangs by half has a smaller one that does the same work.
    for knob, size in (("block_m", problem.m), ("block_n", problem.n), ("block_k", problem.k)):
        longest = max(2 * size - 1, min(getattr(plan.config, knob) for plan in plans))
        plans = [plan for plan in plans if getattr(plan.config, knob) <= longest]
    timed = _timed(chip, ((plan, _STAGES, _useful_splits(plan, chip)) for plan in plans))
    ranked, slowest = fastest_first(timed), _CLOSE * min(seconds for seconds, _ in timed)
    close = ranked[: sum(seconds <= slowest for seconds, _ in timed)]
    best_of_tile = {(x.block_m, x.block_n, x.warps, x.unpacks): x for x in reversed(close)}
    varied = sorted(best_of_tile.values(), key=ranked.index)
    scheduler = plan_for(problem, ranked[0], chip).scheduler
    has_waves = scheduler.most_tiles > chip.cores and scheduler.rows > min(_RASTER_GROUPS)
    rasters = [dataclasses.replace(ranked[0], band=band) for band in _RASTER_GROUPS if has_waves]
    return tuple(dict.fromkeys([*varied[:3], *ranked[:12], *rasters, *varied, *ranked]))


def pinned_configs(problem: MatmulProblem, chip: Chip, knobs: Mapping[str, Any]) -> list[AmpereConfig]:
    """Configs of every tile, with the user's `stages`, `splits` and `band` wherever they fit."""
    stages, splits, band = (count_in(knobs, name) for name in ("stages", "splits", "band"))
    depths = {*_STAGES, max(stages or 0, 2)}
    choices = (
        (plan, depths, [splits] if splits and splits <= _most_splits(plan) else _useful_splits(plan, chip))
        for plan in (() if 0 in problem.sizes.values() else _steps(problem, chip))
    )
    return [dataclasses.replace(x, band=band or x.band) for x in fastest_first(_timed(chip, choices))]


def _steps(problem: MatmulProblem, chip: Chip) -> list[Plan]:
    """A step's depth, and unpacking, decide the order of a sum. So `reproducible` keeps one of each."""
    plans = list(_all_steps(problem, chip))
    if not problem.reproducible:
        return plans

    def order(plan: Plan) -> tuple[bool, int]:
        return plan.config.unpacks == problem.sums_integers, plan.config.block_k

    return [plan for plan in plans if order(plan) == min(map(order, plans))]


def _all_steps(problem: MatmulProblem, chip: Chip) -> Iterator[Plan]:
    """Every legal tile with every depth of a step."""
    stored, *others = {problem.inputs[name].dtype for name in problem.rhs_names}
    can_unpack = stored in FORMATS and not others and problem.ragged != "k"
    # The rows' sums take the zero points away after the product, which would cost float32 some of its bits.
    can_unpack &= not (problem.has("rhs_zero") and problem.kept_dtype == jnp.float32)
    tiles = [(rows, width, warps) for (rows, warps), widths in _TILES.items() for width in widths]
    for (rows, width, warps), size, unpacks in itertools.product(tiles, _STEP_BYTES, {False, can_unpack}):
        itemsize = 1 if problem.sums_integers and not unpacks else problem.kept_dtype.itemsize
        columns, depth = width // len(problem.rhs_names), size // itemsize
        plan = plan_for(problem, AmpereConfig(rows, columns, depth, warps, unpacks=unpacks), chip)
        most_sums, longest = _LIMITS_WITH_PARTS if plan.algorithm.parts > 1 else _LIMITS
        fits = plan.sum_registers <= most_sums and plan.sum_registers * size <= longest
        has_slices = depth % plan.slice_depth == 0 and plan.slice_depth % plan.least_depth == 0
        if fits and has_slices and plan.column_parts:
            yield plan


def _timed(
    chip: Chip, choices: Iterable[tuple[Plan, Iterable[int], list[int]]]
) -> list[tuple[float, AmpereConfig]]:
    """The estimates for each plan with each count of stages that fits, and each of splits."""
    timed = []
    for plan, depths, splits in choices:
        for stages in depths:
            staged = dataclasses.replace(plan, config=dataclasses.replace(plan.config, stages=stages))
            if (shared_bytes := scratch_bytes(mainloop.allocate(staged))) <= chip.scratch_bytes:
                configs = [dataclasses.replace(staged.config, splits=count) for count in splits]
                plans = [dataclasses.replace(plan, config=config) for config in configs]
                timed += [(cost.seconds(each, chip, shared_bytes), each.config) for each in plans]
    return timed


def _most_splits(plan: Plan) -> int:
    """Each part has a step, and the parts' rows can be counted in 32 bits."""
    problem = plan.problem
    return min(plan.scheduler.steps, LONGEST_SIDE // (problem.batch * problem.m)) if plan.may_split else 1


def _useful_splits(plan: Plan, chip: Chip) -> list[int]:
    """None, and the largest counts that give each core at most one block, two, and so on."""
    legal = [count for count in _SPLITS if 2 * count <= _most_splits(plan)]
    limits = (blocks * chip.cores // plan.expected_tiles for blocks in range(1, _MOST_BLOCKS_PER_CORE + 1))
    return sorted({1, *(max((count for count in legal if count <= limit), default=1) for limit in limits)})
