"""The step of the main loop for weights of 4 or 8 bits against 16-bit activations."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backends.mosaic.common import layouts
from pallas_kernels.backends.mosaic.common.gather_scatter import gather
from pallas_kernels.backends.mosaic.common.indexing import Index, Ref
from pallas_kernels.backends.mosaic.hopper import mma, unpack
from pallas_kernels.backends.mosaic.tma import copies, tiles
from pallas_kernels.backends.mosaic.tma.copies import Box
from pallas_kernels.backends.mosaic.tma.tiles import Tile
from pallas_kernels.ops.matmul.hopper.plan import SCALE_DEPTH, Plan
from pallas_kernels.ops.matmul.hopper.steps import Direct, Products, allocate_scales
from pallas_kernels.ops.matmul.scaling import scaled, shifted
from pallas_kernels.ops.matmul.scheduler import WorkTile


class Unpacked(Direct):
    """Quantized weights are converted in registers, where only wgmma's left operand may be.

    So it computes the transposed product. That also lets the few rows of decoding be wgmma's narrow side.
    Each consumer takes its own part of a step's k.
    """

    is_async = False
    _exponents: dict[str, jax.Array]
    """What each weight's codes take of scales that hold for all of the tile's k."""

    @staticmethod
    def allocate(plan: Plan) -> dict[str, Any]:
        stages, rows = plan.config.stages, plan.config.block_m
        weights = plgpu.SMEM((stages, plan.team_size, *plan.packing.shape), plan.packing.dtype)
        return allocate_scales(plan) | {
            "lhs": tiles.allocate(stages, rows, plan.block_k, plan.dtype),
            **dict.fromkeys(plan.problem.rhs_names, weights),
            "transposed": unpack.allocate_transposed(plan.team_size, rows),
            "exchange": plgpu.Barrier(num_arrivals=plan.team_size),
        }

    def with_edges(self, work: WorkTile, run: Callable[[WorkTile], None]) -> None:
        run(work)

    def boxes(self, work: WorkTile, k: Index, slot: Index) -> Iterator[Box]:
        packing = self.plan.packing
        for name, member in itertools.product(self.rhs_names, range(self.plan.team_size)):
            array, shared, first = (
                self.refs[name],
                self.buffers[name].at[slot, member],
                k + member * packing.block_k,
            )
            batch = work.batch_in(array)
            corner = (work.column, first) if packing.k_is_minor else (first, work.column)
            yield Box(shared, array, (batch, *corner), is_chunk=False, swizzle=packing.row_bytes)
        lhs, tile = self.refs["lhs"], Tile.of(self.buffers["lhs"], slot)
        yield from copies.of_tile(tile, lhs, (work.batch_in(lhs), work.row, k))
        yield from self._scale_boxes(work, k, slot)

    def begin(self, work: WorkTile) -> None:
        plan, self._exponents = self.plan, {}
        for name in filter(plan.shifts_codes, plan.scaled_at_the_end):
            array, columns = self.refs[f"{name}_scale"], work.column + plan.packing.columns()
            self._exponents[name] = plan.exponent_of(
                gather(array.at[work.batch_in(array)], columns, layouts.PER_ROW)
            )

    def multiply(self, slot: Index, member: Index, total: Any | None) -> list[jax.Array]:
        """A block's sums are scaled only once the next block's products have been issued."""
        sums: list[Any] = [None] * len(self.rhs_names) if total is None else list(total)
        running: list[tuple[int, mma.Accumulator, list[jax.Array]]] = []

        def add_oldest() -> None:
            i, started, scales = running.pop(0)
            part = scaled(mma.wait(started, len(running) * self._block_depth // unpack.DEPTH), scales)
            sums[i] = part if sums[i] is None else sums[i] + part

        for i, name in enumerate(self.rhs_names):
            for first in range(0, self.plan.packing.block_k, self._block_depth):
                running.append((i, *self._start_block(slot, member, name, first)))
                if len(running) > 1:
                    add_oldest()
        while running:
            add_oldest()
        return sums

    def products(self, member: Index, total: Any) -> Products:
        """The consumers exchange partial sums through shared memory, and each reduces its own columns."""
        plan, transposed, products = self.plan, self.buffers["transposed"], []
        columns = plan.consumer_tile[1]

        def synchronise() -> None:
            plgpu.barrier_arrive(self.buffers["exchange"])
            plgpu.barrier_wait(self.buffers["exchange"])

        for product in total:
            synchronise()
            plan.packing.write_transposed(product, transposed.at[member])
            synchronise()
            parts = [
                unpack.read_transposed(transposed.at[i], member * columns, columns)
                for i in range(plan.team_size)
            ]
            products.append(functools.reduce(lax.add, parts) * plan.headroom)
        return [products]

    @property
    def _block_depth(self) -> int:
        """The k that the tensor cores sum at a time."""
        return SCALE_DEPTH if self.config.scales_weights else self.plan.scale_depth

    def _start_block(
        self, slot: Index, member: Index, name: str, start: int
    ) -> tuple[mma.Accumulator, list[jax.Array]]:
        """Multiplies in small parts, so that converting overlaps multiplying."""
        plan, depth, started, scales = self.plan, self.plan.packing.block_k, None, []
        lhs = Tile.of(self.buffers["lhs"], slot).column_band(member * depth, depth)

        def at(k: int, part: str) -> Ref:
            row = member * (depth // plan.scale_depth) + k // plan.scale_depth
            return self.buffers[f"{name}_{part}"].at[slot, row]

        exponents, zeros = self._exponents.get(name), None
        if name in plan.scaled_at_each_step and plan.shifts_codes(name):
            exponents = plan.exponent_of(plan.packing.read_scales(at(start, "scale")))
        if f"{name}_zero" in self.buffers:
            zeros = plan.packing.read_zero_points(at(start, "zero"))
            zeros = zeros if exponents is None else shifted(zeros, exponents)
        for first in range(start, start + self._block_depth, unpack.DEPTH):
            packed = self.buffers[name].at[slot, member]
            weights = plan.packing.unpack(packed, first, unpack.DEPTH, plan.dtype, exponents)
            if zeros is not None:
                is_narrow = self.buffers[f"{name}_zero"].dtype == jnp.bfloat16
                weights = by_row(lax.sub, weights, [zeros], plan.dtype if is_narrow else jnp.float32)
            if self.config.scales_weights:
                ks = range(first, first + unpack.DEPTH, plan.scale_depth)
                own = [plan.packing.read_scales(at(k, "scale")) for k in ks]
                # Powers of two are exact in bfloat16. In float16 a scale could underflow before its weights.
                weights = by_row(
                    lax.mul, weights, own, jnp.float32 if plan.dtype == jnp.float16 else plan.dtype
                )
            started = mma.start(weights, lhs.column_band(first, unpack.DEPTH).T, started)
        assert started is not None
        if name in plan.scaled_at_each_step and not self.config.scales_weights:
            rest = plan.rest_of(name, plan.packing.read_scales(at(start, "scale")))
            scales = [layouts.spread(rest, started.shape, 0)]
        return started, scales


def by_row(
    operation: Callable[..., jax.Array], matrix: jax.Array, vectors: list[jax.Array], dtype: Any
) -> jax.Array:
    """Applies it in `dtype` to each of the matrix's bands of columns and that band's value for each row."""
    rows, width = len(matrix), matrix.shape[1] // len(vectors)
    bands = [
        operation(
            matrix[:, i * width : (i + 1) * width].astype(dtype),
            layouts.spread(x.astype(dtype), (rows, width), 0),
        )
        for i, x in enumerate(vectors)
    ]
    return jnp.concatenate(bands, axis=1).astype(matrix.dtype)
