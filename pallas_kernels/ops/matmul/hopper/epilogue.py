"""The kernel's epilogue: scales, bias and activation in registers, then stores through shared memory."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backends.mosaic.common import layouts, predicated
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, WARPGROUP_THREADS, Index, Ref
from pallas_kernels.backends.mosaic.tma import copies, tiles
from pallas_kernels.backends.mosaic.tma.tiles import Tile
from pallas_kernels.core.padding import is_aligned
from pallas_kernels.ops.matmul.contraction import ADDENDS
from pallas_kernels.ops.matmul.hopper.plan import MATRIX_REGISTERS, Plan
from pallas_kernels.ops.matmul.hopper.steps import Products
from pallas_kernels.ops.matmul.mosaic.operands import auxiliary_dtype
from pallas_kernels.ops.matmul.scheduler import WorkTile


class Subtile(NamedTuple):
    """The part of a consumer's accumulator that is finished and stored at a time."""

    corner: tuple[int, int]
    shape: tuple[int, int]


class Origin(NamedTuple):
    """Where a consumer's tile starts in the outputs."""

    batch: Index
    row: Index
    column: Index
    row_end: Index | None


def allocate(plan: Plan, buffers: int) -> dict[str, Any]:
    """For each consumer: `buffers` subtiles of each output dtype, and the vectors that the epilogue reads."""
    consumers, dtypes = plan.config.consumers, {x.dtype for x in plan.outputs.values()}
    staging = {
        x.name: tiles.allocate(consumers * buffers, WARPGROUP_ROWS, _subtile_width(plan), x) for x in dtypes
    }
    return staging | {
        name: plgpu.SMEM((consumers, count), auxiliary_dtype(plan, name))
        for name, count in _vectors(plan).items()
    }


class Epilogue:
    """Finishes and writes one consumer's part of each output tile."""

    def __init__(self, plan: Plan, refs: dict[str, Ref], scratch: dict[str, Ref], consumer: Index) -> None:
        self.plan, self.refs, self.scratch, self.consumer = plan, refs, scratch, consumer
        (rows, columns), width = plan.accumulator_shape, _subtile_width(plan)
        corners = itertools.product(range(0, rows, WARPGROUP_ROWS), range(0, columns, width))
        self.subtiles = [Subtile(x, (WARPGROUP_ROWS, min(width, columns - x[1]))) for x in corners]
        self._matrices = {name: x for name, x in refs.items() if name in ADDENDS and x.ndim == 3}
        self.stores = list(itertools.product(self.subtiles, plan.outputs))
        self.immediate_stores = len(self.stores) - deferrable_stores(plan) * plan.config.defers_stores

    def prefetch(self, work: WorkTile, origin: Origin) -> dict[str, jax.Array]:
        """Starts to read what the epilogue needs, so that the main loop hides the wait."""
        for array in self._matrices.values():
            corner = (work.batch_in(array), origin.row, origin.column)
            predicated.prefetch(array, corner, self.plan.consumer_tile)
        vectors = {}
        for name, count in _vectors(self.plan).items():
            array, first = self.refs[name], origin.row if name == "lhs_scale" else origin.column
            vectors[name] = predicated.load_vector(array, work.batch_in(array), first, count)
        return vectors

    def finish(
        self, work: WorkTile, origin: Origin, products: Products, vectors: dict[str, jax.Array]
    ) -> Iterator[jax.Array]:
        """The value for each of `stores`, computed only when it is asked for."""
        for name, vector in vectors.items():
            self.scratch[name][self.consumer] = vector
        if vectors:
            plgpu.commit_smem()
        upcoming = self._load_matrices(work, origin, self.subtiles[0])
        for subtile, following in itertools.zip_longest(self.subtiles, self.subtiles[1:]):
            matrices, upcoming = upcoming, self._load_matrices(work, origin, following) if following else {}
            blocks = self._finish_subtile(
                work, subtile, products[subtile.corner[0] // WARPGROUP_ROWS], matrices
            )
            yield from (blocks[name] for name in self.plan.outputs)

    def store(self, number: int, value: jax.Array, origin: Origin) -> None:
        """Starts `stores[number]`. They must be made in order."""
        subtile, name = self.stores[number]
        array, staging = self.refs[name], self.scratch[value.dtype.name]
        buffers = staging.shape[0] // self.plan.config.consumers
        if number == 0 or number >= buffers:
            tiles.wait_for_stores(0 if number == 0 else buffers - 1)
        (row, column), (rows, columns) = self.plan.swap_ab(*subtile.corner), self.plan.swap_ab(*subtile.shape)
        tile = Tile.of(staging, self.consumer * buffers + number % buffers, columns).row_band(0, rows)
        tile.write(value, transpose=self.plan.config.swaps)
        plgpu.commit_smem()

        tile = tile.row_band(0, min(rows, self.plan.consumer_tile[0]))
        self.write_out(tile, array, (origin.batch, origin.row + row, origin.column + column), origin.row_end)

    def write_out(
        self, tile: Tile, array: Ref, corner: tuple[Index, Index, Index], row_end: Index | None
    ) -> None:
        """Starts one group of copies from shared memory."""
        chunks = list(copies.of_tile(tile, array, corner, row_end=row_end))
        if is_aligned(array):
            copies.store(chunks)
        else:
            for chunk in chunks:
                copies.store_unaligned(chunk)

    def no_deferred_stores(self, ragged: bool) -> tuple[list[jax.Array], Origin]:
        """Placeholders for the first tile. Their origin is outside the outputs, so they store nothing."""
        deferred, outputs = self.stores[self.immediate_stores :], self.plan.outputs
        values = [layouts.full(subtile.shape, 0, outputs[name].dtype) for subtile, name in deferred]
        zero, outside = jnp.int32(0), jnp.int32(self.plan.problem.m)
        return values, Origin(zero, outside, zero, zero if ragged else None)

    def _load_matrices(self, work: WorkTile, origin: Origin, subtile: Subtile) -> dict[str, jax.Array]:
        corner = (origin.row + subtile.corner[0], origin.column + subtile.corner[1])
        return {
            name: predicated.load_matrix(x, (work.batch_in(x), *corner), subtile.shape[1])
            for name, x in self._matrices.items()
        }

    def _finish_subtile(
        self, work: WorkTile, subtile: Subtile, products: list[jax.Array], matrices: dict[str, jax.Array]
    ) -> dict[str, jax.Array]:
        def read(name: str) -> jax.Array:
            if name in matrices:
                return plgpu.layout_cast(matrices[name].astype(jnp.float32), layouts.MATRIX)
            if name not in self.scratch:
                return self.refs[name][work.batch_in(self.refs[name]), 0]
            axis = self.plan.swap_ab(0, 1)[name != "lhs_scale"]
            part = self.scratch[name].at[self.consumer, pl.ds(subtile.corner[axis], subtile.shape[axis])]
            return layouts.spread(layouts.load_vector(part, axis).astype(jnp.float32), subtile.shape, axis)

        first = subtile.corner[1]
        return self.plan.finish(
            work, [product[:, first : first + subtile.shape[1]] for product in products], read
        )


def deferrable_stores(plan: Plan) -> int:
    """How many of a tile's stores can wait in the registers that the next tile's accumulators leave."""
    width = _subtile_width(plan)
    registers = width * max(x.dtype.itemsize for x in plan.outputs.values()) // 8
    stores = plan.mma_blocks * pl.cdiv(plan.accumulator_shape[1], width) * len(plan.outputs)
    return max(0, min(stores, (MATRIX_REGISTERS - plan.sum_registers) // registers))


def _subtile_width(plan: Plan) -> int:
    return max(tiles.chunk_width(x.dtype) for x in plan.outputs.values())


def _vectors(plan: Plan) -> dict[str, int]:
    """The length of a consumer's part of each operand that is one row or one column, but not one number."""
    problem, (rows, columns), lengths = plan.problem, plan.consumer_tile, {}
    for name in plan.scaled_at_the_end:
        if max(problem.inputs[f"{name}_scale"].shape[-2:]) > 1:
            lengths[f"{name}_scale"] = rows if name == "lhs" else columns
    for name in filter(problem.has, ADDENDS if plan.fuses_epilogue else ()):
        if problem.inputs[name].shape[-2] == 1:
            lengths[name] = columns
    return {name: pl.align_to(x, WARPGROUP_THREADS) for name, x in lengths.items()}
