"""The gradients that a consumer adds up in registers. One that its kernel does not make emits no code."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.backends.mosaic.common import layouts
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, Ref
from pallas_kernels.backends.mosaic.hopper import mma
from pallas_kernels.backends.mosaic.tma import tiles
from pallas_kernels.backends.mosaic.tma.tiles import Tile
from pallas_kernels.ops.attention import scores
from pallas_kernels.ops.attention.hopper.auxiliary import RegisterBlock
from pallas_kernels.ops.attention.hopper.backward.plan import (
    TILE,
    GradientKernel,
    Scratch,
)
from pallas_kernels.ops.attention.hopper.schedule import Work, select
from pallas_kernels.ops.attention.problem import AttentionProblem


@dataclasses.dataclass(frozen=True)
class Warpgroup:
    """One consumer's view of its kernel."""

    problem: AttentionProblem
    kernel: GradientKernel
    refs: dict[str, Ref]
    scratch: Scratch
    index: jax.Array

    def operand(self, name: str, item: jax.Array, columns: int | None = None) -> Tile:
        ring = self.scratch.rings[name]
        return Tile.of(ring.data, ring.slot(item), columns or self.refs[name].shape[-1])

    def own_rows(self, tile: Tile) -> Tile:
        return tile.row_band(self.index * WARPGROUP_ROWS, WARPGROUP_ROWS)

    def first_row(self, work: Work) -> jax.Array:
        return work.tile * TILE + self.index * WARPGROUP_ROWS

    def key_centre(self, work: Work) -> jax.Array:
        head = lax.div(work.head * self.kernel.heads_per_tile, jnp.int32(self.problem.group))
        centre = layouts.load_vector(self.refs["key_centre"].at[work.batch, head], 1)
        return layouts.spread(centre, (WARPGROUP_ROWS, len(centre)), 1)

    def add_bias_gradient(self, block: RegisterBlock, d_bias: jax.Array) -> None:
        """It is held as [keys, queries]. An axis that the bias lacks is left short, and summed afterwards."""
        if "bias" not in self.kernel.makes:
            return
        queries, keys = self.problem.inputs["bias"].shape[2:]
        d_bias = d_bias if queries > 1 else layouts.fold_columns(d_bias)
        rows = pl.ds(block.first_row if keys > 1 else self.index * WARPGROUP_ROWS, WARPGROUP_ROWS)
        columns = pl.ds(block.first_column if queries > 1 else 0, d_bias.shape[1])
        tiles.add_in_place(select(self.refs["d_bias"], block.batch, block.head).at[rows, columns], d_bias)


class NoGradient:
    """The interface of a gradient that adds up in registers. `total` is what a loop carries of it."""

    products = 0

    def zeros(self) -> Any:
        return None

    def start(self, total: Any, left: Any, item: jax.Array) -> Any:
        """Issues the product of `left` and a streamed block."""
        return total

    def store(self, total: Any, work: Work, staging: Tile) -> None:
        pass


@dataclasses.dataclass(frozen=True)
class InRegisters(NoGradient):
    group: Warpgroup
    name: str
    right: str
    scale: float

    products = 1

    def zeros(self) -> Any:
        return mma.zeros(WARPGROUP_ROWS, self.group.refs[self.name].shape[-1])

    def start(self, total: Any, left: Any, item: jax.Array) -> Any:
        return mma.start(left, self.group.operand(self.right, item), total)

    def store(self, total: Any, work: Work, staging: Tile) -> None:
        gradient = self._finished(total, work)
        gradient = (gradient if self.scale == 1 else gradient * self.scale).astype(staging.dtype)
        corner = (work.batch, self.group.first_row(work), work.head, 0)
        staging.write_through(gradient, self.group.refs[f"d_{self.name}"], corner, rows_axis=1)

    def _finished(self, total: Any, work: Work) -> jax.Array:
        return mma.wait(total)


class CentredDq(InRegisters):
    """It also sums each row's rounded score gradients, and takes that many times the keys' centre off."""

    def zeros(self) -> Any:
        return super().zeros(), layouts.full((WARPGROUP_ROWS, 8), 0.0)

    def start(self, total: Any, left: Any, item: jax.Array) -> Any:
        return super().start(total[0], left, item), total[1] + layouts.fold_columns(layouts.widen(left))

    def _finished(self, total: Any, work: Work) -> jax.Array:
        gradient = mma.wait(total[0])
        centre = layouts.widen(self.group.key_centre(work)[:, : gradient.shape[1]])
        return gradient - layouts.spread(total[1].sum(1), gradient.shape, 0) * centre


def in_registers(group: Warpgroup) -> tuple[NoGradient, NoGradient]:
    """dV, and the gradient that comes from the scores': dK in a dKV kernel, and dQ in a dQ kernel."""
    kernel, scale = group.kernel, scores.late_scale(group.problem)
    d_value = InRegisters(group, "value", "d_out", 1.0) if "value" in kernel.makes else NoGradient()
    if not kernel.needs_score_gradient:
        return d_value, NoGradient()
    kind = CentredDq if "key_centre" in group.refs and not kernel.by_keys else InRegisters
    return d_value, kind(group, kernel.resident[0], kernel.streamed[0], scale)
