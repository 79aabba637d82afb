"""The head's products on Hopper's main loop. For 16-bit factors, the step after each is its epilogue."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backends.mosaic.common import layouts
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, Index, Ref
from pallas_kernels.backends.mosaic.hopper import HOPPER
from pallas_kernels.backends.mosaic.tma.tiles import Tile, chunk_width
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.kernel import Priority
from pallas_kernels.core.padding import pad_to
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.loss.kernels import HeadKernel
from pallas_kernels.ops.loss.products import BLOCK, HeadProduct, Logits
from pallas_kernels.ops.matmul.flat import flat_problem
from pallas_kernels.ops.matmul.hopper import cost, mainloop
from pallas_kernels.ops.matmul.hopper.epilogue import Epilogue, Origin
from pallas_kernels.ops.matmul.hopper.kernel import HopperMatmul
from pallas_kernels.ops.matmul.hopper.plan import HopperConfig, Plan
from pallas_kernels.ops.matmul.hopper.steps import Products
from pallas_kernels.ops.matmul.mosaic.plan import HALVES
from pallas_kernels.ops.matmul.problem import MatmulProblem
from pallas_kernels.ops.matmul.scheduler import WorkTile

_LOG2_E = math.log2(math.e)
_BY_ROW = ("labels", "reference")
_SUM_CHUNK = chunk_width(jnp.float32)
_STATISTICS_SECONDS = 4e-6


class HopperHead(HeadKernel):
    name = "hopper/Head"
    backend = HOPPER
    version = HopperMatmul.version
    nearby_ranks = HopperMatmul.nearby_ranks

    def priority(self, problem: HeadProduct, chip: Chip) -> Priority | None:
        """With the step fused, it wins even where the bare product would not."""
        wins = _fuses(problem) and not self.refusal(problem, chip)
        return Priority.NATIVE if wins else super().priority(problem, chip)

    def configs(self, problem: HeadProduct, chip: Chip) -> Sequence[HopperConfig]:
        configs = self.matmul.configs(_as_stored(problem), chip)
        suited = _suited(problem, configs)
        return [*_faster_split(problem, configs, suited[0], chip), *suited]

    def other_configs(
        self, problem: HeadProduct, chip: Chip, knobs: Mapping[str, Any]
    ) -> Sequence[HopperConfig]:
        return _suited(problem, self.matmul.other_configs(_as_stored(problem), chip, knobs))

    def run(self, problem: HeadProduct, config: HopperConfig, chip: Chip, inputs: Arrays) -> Arrays:
        if not _fuses(problem) or config.splits > 1:
            return super().run(problem, config, chip, inputs)
        product, factors = flat_problem(_as_stored(problem)), problem.product_inputs(inputs)
        if isinstance(problem, Logits):
            return _logits(problem, _UnroundedPlan(product, config), chip, factors, inputs)
        return mainloop.multiply_with(
            _Adding,
            Plan(product, config),
            chip,
            factors,
            {},
            name="loss_weight_gradient",
            extra_inputs={"is_first": inputs["is_first"]},
            updates={"out": inputs["total"]},
        )


KERNEL = HopperHead()


def _fuses(problem: HeadProduct) -> bool:
    product = problem.product
    has_whole_subtiles = product.m % WARPGROUP_ROWS == 0 and product.n % _SUM_CHUNK == 0
    is_empty = 0 in product.sizes.values()
    return problem.dtype in HALVES and not is_empty and (isinstance(problem, Logits) or has_whole_subtiles)


def _as_stored(problem: HeadProduct) -> MatmulProblem:
    """The product that has the same stores, and so the same shared memory."""
    if isinstance(problem, Logits) and _fuses(problem):
        return dataclasses.replace(problem.product, out_dtype=problem.stored_dtype)
    return problem.product


def _suited(problem: HeadProduct, configs: Sequence[HopperConfig]) -> Sequence[HopperConfig]:
    """A fused epilogue needs finished sums, with whole blocks of each row in one warp."""
    if not _fuses(problem):
        return configs
    unit, may_defer = _SUM_CHUNK, True
    if isinstance(problem, Logits):  # Any more work in the epilogue needs the registers of deferred stores.
        is_bare = not (problem.product.has_epilogue or problem.sums_remainders)
        unit, may_defer = BLOCK, bool(problem.stored) and is_bare
    whole = (x for x in configs if x.splits == 1 and not x.swaps and x.block_n % unit == 0)
    return [x for x in whole if may_defer or not x.defers_stores]


def _faster_split(
    problem: HeadProduct, configs: Sequence[HopperConfig], fused: HopperConfig, chip: Chip
) -> list[HopperConfig]:
    """Few logits leave most cores idle. Split-K may then repay XLA's launches for their statistics."""
    split = next((config for config in configs if config.splits > 1), None)
    if split is None or not (isinstance(problem, Logits) and _fuses(problem)):
        return []
    product = flat_problem(_as_stored(problem))
    saved = cost.seconds(Plan(product, fused), chip) - cost.seconds(Plan(product, split), chip)
    return [split] if saved > _STATISTICS_SECONDS else []


def _logits(problem: Logits, plan: Plan, chip: Chip, factors: Arrays, inputs: Arrays) -> Arrays:
    # The labels and the statistics cover whole tiles, so that their loads and stores need no bounds.
    scheduler, (blocks, tokens) = plan.scheduler, problem.outputs["block_max"].shape
    shape = (scheduler.columns * scheduler.width // BLOCK, scheduler.rows * scheduler.height)
    names = [name for name in problem.outputs if name != problem.stored]
    outputs = dict.fromkeys(names, jax.ShapeDtypeStruct(shape, jnp.float32))
    results = mainloop.multiply_with(
        functools.partial(_Statistics, problem),
        plan,
        chip,
        factors,
        outputs | (dict(plan.outputs) if problem.stored else {}),
        name="loss_logits",
        extra_inputs={x: pad_to(inputs[x], 0, scheduler.height, -1) for x in _BY_ROW if problem.has(x)},
    )
    found = {name: results[name][:blocks, :tokens] for name in names}
    stored = {problem.stored: results["out"]} if problem.stored else {}
    return found | stored | {"label_logit": found["label_logit"].sum(0)}


class _UnroundedPlan(Plan):
    """Leaves the logits in float32. It is their remainders or exponentials that are stored."""

    def finish(
        self, work: WorkTile, products: Sequence[jax.Array], read: Callable[[str], jax.Array]
    ) -> dict[str, jax.Array]:
        problem = dataclasses.replace(self.problem, out_dtype=jnp.dtype(jnp.float32))
        return Plan(problem, self.config).finish(work, products, read)


class _Statistics(Epilogue):
    """Reduces each block of logits in registers, as `Logits.finish` does in plain JAX."""

    def __init__(
        self, problem: Logits, plan: Plan, refs: dict[str, Ref], scratch: dict[str, Ref], consumer: Index
    ) -> None:
        super().__init__(plan, refs, scratch, consumer)
        self.problem, self.bands = problem, range(0, plan.consumer_tile[0], WARPGROUP_ROWS)
        if not problem.stored:
            self.stores, self.immediate_stores = [], 0

    def prefetch(self, work: WorkTile, origin: Origin) -> dict[str, jax.Array]:
        self.by_row = {
            (name, band): layouts.load_vector(self.refs[name].at[pl.ds(origin.row + band, WARPGROUP_ROWS)], 0)
            for name, band in itertools.product(filter(self.problem.has, _BY_ROW), self.bands)
        }
        return super().prefetch(work, origin)

    def finish(
        self, work: WorkTile, origin: Origin, products: Products, vectors: dict[str, jax.Array]
    ) -> Iterator[jax.Array]:
        stored = self._stored(origin, super().finish(work, origin, products, vectors))
        if self.stores:
            return stored
        list(stored)  # No store asks for them, and making them stores the statistics.
        if vectors:
            # Stores would have this barrier: all warps read this tile's bias before one writes the next's.
            plgpu.commit_smem()
        return iter(())

    def _stored(self, origin: Origin, logits: Iterable[jax.Array]) -> Iterator[jax.Array]:
        width = self.subtiles[0].shape[1]
        for block in itertools.batched(zip(self.subtiles, logits, strict=True), BLOCK // width):
            subtiles, parts = zip(*block, strict=True)
            band, first = subtiles[0].corner
            whole = jnp.concatenate(parts, axis=1)
            wide = self._reduce(whole, origin.row, origin.column + first, band)
            narrow = wide.astype(self.problem.stored_dtype)
            yield from (narrow[:, start : start + width] for start in range(0, BLOCK, width))

    def _reduce(self, logits: jax.Array, row: Index, column: Index, band: int) -> jax.Array:
        """Stores a block's statistics, and gives its remainders or its exponentials."""
        problem, shape = self.problem, (WARPGROUP_ROWS, BLOCK)
        vocabulary = problem.columns - problem.padding

        def columns() -> jax.Array:
            """Counted anew for each use, since keeping them would take 32 registers."""
            return layouts.ramp(jnp.int32(column), shape, 0, 1)

        def inside(x: jax.Array, otherwise: float) -> jax.Array:
            return jnp.where(columns() < vocabulary, x, otherwise) if vocabulary % BLOCK else x

        logits = inside(logits, -jnp.inf)
        labels = layouts.spread(self.by_row["labels", band], shape, 0)
        label_logit = jnp.where(columns() == labels, logits, 0).sum(1)
        block_max = jnp.maximum(logits.max(1), float(jnp.finfo(jnp.float32).min))
        remainders = logits - layouts.spread(block_max, shape, 0)
        exponentials = jnp.exp2(remainders * _LOG2_E)
        statistics = {"block_max": block_max, "block_sum": exponentials.sum(1), "label_logit": label_logit}
        if problem.sums_remainders:
            statistics["remainder_sum"] = inside(remainders, 0).sum(1)
        for name, x in statistics.items():
            self.refs[name][jax.lax.div(column, BLOCK), pl.ds(row + band, WARPGROUP_ROWS)] = x
        if not problem.has("reference"):
            return remainders
        block_scale = jnp.exp2((block_max - self.by_row["reference", band]) * _LOG2_E)
        return exponentials * layouts.spread(block_scale, shape, 0)


class _Adding(Epilogue):
    """TMA adds each tile to the total in L2, so no thread reads it. An element gets a single add."""

    def __init__(self, plan: Plan, refs: dict[str, Ref], scratch: dict[str, Ref], consumer: Index) -> None:
        super().__init__(plan, refs, scratch, consumer)
        self.is_first = refs["is_first"][0] != 0

    def write_out(
        self, tile: Tile, array: Ref, corner: tuple[Index, Index, Index], row_end: Index | None
    ) -> None:
        tile.add_to(array, corner, rows_axis=1, replaces=self.is_first)
