"""How auxiliary operands reach a Hopper kernel: what is prepared before it, and how a block reads them.

A block's rows are the tile's tokens, queries or keys, and its columns are the streamed ones. The operands
travel by their shape: scalars and vectors are read straight from global memory, a dense mask as packed
bits, and a dense bias through a ring in shared memory.
"""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.backends.mosaic.common import layouts
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, Index, Ref
from pallas_kernels.backends.mosaic.tma import tiles
from pallas_kernels.backends.mosaic.tma.ring_buffer import Ring
from pallas_kernels.backends.mosaic.tma.tiles import Tile
from pallas_kernels.core.padding import align_rows, pad_to
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention import lookups, mosaic_tables
from pallas_kernels.ops.attention.coverage import WORD, pack_bits
from pallas_kernels.ops.attention.hopper.schedule import select
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.attention.visibility import Blocking, SizedByBlocking

_QUERY_AXIS, _KEY_AXIS = 2, 3


def is_dense(problem: AttentionProblem, name: str) -> bool:
    """Whether an auxiliary operand varies along both the queries and the keys."""
    return problem.has(name) and 1 not in problem.inputs[name].shape[_QUERY_AXIS : _KEY_AXIS + 1]


def most_shared_axis(problem: AttentionProblem) -> str:
    """Heads of a group share keys and values, but a dense bias that the batch shares is larger."""
    return (
        "batch" if is_dense(problem, "bias") and problem.inputs["bias"].shape[0] < problem.batch else "head"
    )


def prepare(problem: AttentionProblem, inputs: Arrays, blocking: Blocking) -> dict[str, jax.Array]:
    """The auxiliary operands, padded to whole blocks where they are read without TMA."""
    blocks = {_QUERY_AXIS: blocking.queries, _KEY_AXIS: blocking.keys}
    tile_axis, streamed_axis = blocks if blocking.tiles == "queries" else reversed(blocks)
    prepared = {}
    for name in problem.auxiliary_operands:
        x = inputs[name]
        if lookups.is_table(problem, name):
            prepared[name] = x.ravel()
        elif not is_dense(problem, name):
            axis = _KEY_AXIS if x.shape[_KEY_AXIS] > 1 else _QUERY_AXIS
            x = pad_to(x, axis, blocks[axis] if x.shape[axis] > 1 else 1).reshape(*x.shape[:2], -1)
            prepared[name] = x.astype({"mask": jnp.int32, "bias": jnp.float32}.get(name, x.dtype))
        elif name == "mask":
            words = jnp.moveaxis(pack_bits(x, streamed_axis), tile_axis, -1)
            prepared[name] = pad_to(pad_to(words, 2, blocks[streamed_axis] // WORD), 3, blocks[tile_axis])
        else:
            prepared[name] = align_rows(x)
    return prepared


@dataclasses.dataclass(frozen=True)
class RegisterBlock(SizedByBlocking):
    """A consumer's 64 rows of one block: the `Block` of the visibility and score modules."""

    problem: AttentionProblem
    blocking: Blocking
    refs: dict[str, Ref]
    batch: jax.Array
    head: jax.Array
    first_row: jax.Array
    first_column: jax.Array
    fetched: dict[str, jax.Array] = dataclasses.field(default_factory=dict)

    @property
    def query_axis(self) -> int:
        return 0 if self.blocking.tiles == "queries" else 1

    @property
    def shape(self) -> tuple[int, int]:
        return WARPGROUP_ROWS, (self.keys, self.queries)[self.query_axis]

    @property
    def corner(self) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
        query, key = (
            (self.first_column, self.first_row) if self.query_axis else (self.first_row, self.first_column)
        )
        return self.batch, self.head, query, key

    def query_index(self) -> jax.Array:
        return self._index(self.query_axis)

    def key_index(self) -> jax.Array:
        return self._index(1 - self.query_axis)

    def read(self, operand: str) -> jax.Array:
        value = self.fetched[operand] if operand in self.fetched else self._load(operand)
        if operand == "bias" and value.ndim:
            return layouts.widen(value)
        return value != 0 if operand == "mask" else value

    def prefetched(self) -> Self:
        """Starts the loads that take few registers, so that they land while the products run."""
        problem = self.problem
        small = [
            name
            for name in problem.auxiliary_operands
            if (
                lookups.is_by_distance(name)
                if lookups.is_table(problem, name)
                else self._axes(name) in ((), (0,))
            )
        ]
        bits = ["mask"] if is_dense(self.problem, "mask") else []
        return dataclasses.replace(self, fetched={name: self._load(name) for name in small + bits})

    def _index(self, axis: int) -> jax.Array:
        rows = layouts.ramp(self.first_row, self.shape, 1, 0)
        if axis == 0:
            return rows
        if self.problem.mask_mod or self.problem.dropout_rate:  # these work on columns by themselves
            return layouts.ramp(self.first_column, self.shape, 0, 1)
        # Windows and most score_mods subtract the row again, and a thread's two rows share their distances.
        return rows + layouts.ramp(self.first_column - self.first_row, self.shape, -1, 1)

    def _axes(self, operand: str) -> tuple[int, ...]:
        """The axes of this block along which the operand varies."""
        sizes = self.problem.inputs[operand].shape[_QUERY_AXIS:]
        return tuple(axis for axis in (0, 1) if sizes[axis ^ self.query_axis] > 1)

    def _vector(self, ref: Ref, axis: int) -> jax.Array:
        part = ref.at[pl.ds((self.first_row, self.first_column)[axis], self.shape[axis])]
        return layouts.load_vector(part, axis)

    def _load(self, operand: str) -> jax.Array:
        problem, whole = self.problem, self.refs[operand]
        if lookups.is_by_distance(operand):
            by_keys = self.query_axis == 1
            return mosaic_tables.read_diagonals(
                problem, operand, whole, self.corner, self.shape, by_keys=by_keys
            )
        if lookups.is_table(problem, operand):
            return mosaic_tables.read(problem, self, operand, whole, self.batch, self.head)
        ref, axes = select(whole, self.batch, self.head), self._axes(operand)
        if not axes:
            return ref[0]
        if len(axes) == 1:
            return layouts.spread(self._vector(ref, axes[0]), self.shape, axes[0])
        strip, first_word = (WARPGROUP_ROWS, WORD), lax.div(self.first_column, jnp.int32(WORD))
        words = [self._vector(ref.at[first_word + i], 0) for i in range(self.shape[1] // WORD)]
        bit = 1 << layouts.iota(strip, 1)
        return jnp.concatenate([layouts.spread(word, strip, 0) & bit for word in words], axis=1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NoBias:
    """The interface of a dense bias's ring. Without such a bias it emits nothing."""

    def load(self, refs: dict[str, Ref], item: jax.Array, *corners: tuple[jax.Array, ...]) -> None:
        """For the producer. Each band of rows has a corner: batch, head, first query and first key."""

    def close(self, items: jax.Array) -> None:
        pass

    def fetched(self, block: RegisterBlock, item: jax.Array, consumer: Index) -> RegisterBlock:
        """Waits for the item, and gives the block this consumer's part of it."""
        return block

    def release(self, item: jax.Array) -> None:
        pass


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DenseBias(NoBias):
    ring: Ring

    def load(self, refs: dict[str, Ref], item: jax.Array, *corners: tuple[jax.Array, ...]) -> None:
        slot, barrier = self.ring.acquire(item)
        for band, corner in zip(Tile.of(self.ring.data, slot).row_bands(len(corners)), corners, strict=True):
            shared = tuple(i if size > 1 else 0 for i, size in zip(corner, refs["bias"].shape, strict=True))
            band.load(refs["bias"], shared, barrier, rows_axis=_QUERY_AXIS)

    def close(self, items: jax.Array) -> None:
        self.ring.close(items)

    def fetched(self, block: RegisterBlock, item: jax.Array, consumer: Index) -> RegisterBlock:
        tile = Tile.of(self.ring.data, self.ring.wait(item))
        band = consumer * WARPGROUP_ROWS, WARPGROUP_ROWS
        part = tile.column_band(*band).T if block.query_axis else tile.row_band(*band)
        return dataclasses.replace(block, fetched=block.fetched | {"bias": part.read()[:, : block.shape[1]]})

    def release(self, item: jax.Array) -> None:
        self.ring.release(item)


def allocate_bias(
    problem: AttentionProblem, blocking: Blocking, stages: int, consumers: int, bands: int = 1
) -> NoBias:
    if not is_dense(problem, "bias"):
        return NoBias()
    dtype = problem.inputs["bias"].dtype
    data = tiles.allocate(stages, blocking.queries, blocking.keys, dtype)
    copies = tiles.chunk_count(blocking.keys, dtype)
    return DenseBias(Ring.allocate(data, stages=stages, copies=bands * copies, consumers=consumers))
