"""The tile scheduler of the persistent kernels.

The producer draws the next tile's index from a counter that all blocks share, looks up its plan, and posts
both to the consumers through the scheduler pipeline, a ring in shared memory. Long tiles go first, so that
short ones fill the gaps at the end.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backends.mosaic.common import interpreter
from pallas_kernels.backends.mosaic.common.indexing import Ref, divide
from pallas_kernels.backends.mosaic.tma import semaphores
from pallas_kernels.backends.mosaic.tma.ring_buffer import Ring
from pallas_kernels.ops.attention.plan import Plan, Visits

TILES_DRAWN = 0
"""The place of the tile counter in "counters"."""
_NO_MORE = -1


class Work(NamedTuple):
    batch: jax.Array
    head: jax.Array
    tile: jax.Array
    visits: Visits


POST_WORDS = len(Work._fields) - 1 + len(Visits._fields)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A tile's index is a number in mixed radix, whose digits belong to "batch", "head" and "tile"."""

    digits: tuple[tuple[str, int], ...]
    """The slowest first."""
    blocks: int
    by_cost: bool
    """Tiles differ in cost, so they are sorted by it and go to whichever block is free."""
    heads_per_plan: int = 1
    draws_all: bool = False
    """A block draws its first tile too, so that no tile belongs to a block that has not started."""
    run: int = 1
    """So many tiles in a row go to one block."""

    @classmethod
    def cached(
        cls, sizes: dict[str, int], cores: int, heads_at_once: int, *, minor: str, by_cost: bool
    ) -> Self:
        """Takes the tiles of about `heads_at_once` heads together, so that what they stream stays in L2.

        `minor` is the axis, "head" or "batch", along which heads have most data in common.
        """
        major = "batch" if minor == "head" else "head"
        inner = _nearest_divisor(sizes[minor], heads_at_once)
        outer = _nearest_divisor(sizes[major], heads_at_once / inner) if inner == sizes[minor] else 1
        slow = ((major, sizes[major] // outer), (minor, sizes[minor] // inner))
        digits = (*slow, ("tile", sizes["tile"]), (major, outer), (minor, inner))
        return cls(digits, min(cores, math.prod(sizes.values())), by_cost)

    @classmethod
    def serial(cls, sizes: dict[str, int], cores: int, shared: tuple[str, ...]) -> Self:
        """Gives all tiles that differ only along the `shared` axes to one block, in a fixed order."""
        apart = math.prod(size for axis, size in sizes.items() if axis not in shared)
        blocks = max(count for count in range(1, cores + 1) if apart % count == 0)
        return cls(
            tuple(sorted(sizes.items(), key=lambda digit: digit[0] not in shared)), blocks, by_cost=False
        )

    @classmethod
    def by_heads(cls, sizes: dict[str, int], cores: int) -> Self:
        """A block takes all tiles of a head, one after another."""
        digits = tuple((axis, sizes[axis]) for axis in ("batch", "head", "tile"))
        return cls(digits, min(cores, sizes["batch"] * sizes["head"]), by_cost=False, run=sizes["tile"])

    @property
    def tile_count(self) -> int:
        return math.prod(size for _, size in self.digits)

    @property
    def _has_queue(self) -> bool:
        """Whether tiles of unequal cost wait for a block. A single wave needs no order and no counter."""
        return self.by_cost and self.tile_count > self.blocks

    @property
    def group_tiles(self) -> int:
        """The tiles of the heads that are taken together."""
        axes, sizes = zip(*self.digits, strict=True)
        return math.prod(sizes[axes.index("tile") :])

    def size(self, axis: str) -> int:
        return math.prod(size for name, size in self.digits if name == axis)

    def with_tiles(self, count: int) -> Self:
        digits = tuple((axis, count if axis == "tile" else size) for axis, size in self.digits)
        return dataclasses.replace(self, digits=digits)

    def place(self, index: Any) -> dict[str, Any]:
        place, stride = dict.fromkeys(("batch", "head", "tile"), index * 0), self.tile_count
        for axis, size in self.digits:
            stride //= size
            if size > 1:
                place[axis] = place[axis] * size + lax.rem(lax.div(index, np.int32(stride)), np.int32(size))
        return place

    def tables(self, plan: Plan) -> dict[str, jax.Array]:
        """The kernel's inputs. A row of "visits" is a tile's number, then its `Visits`."""
        numbers: Any = np if isinstance(plan.visits, np.ndarray) else jnp
        costs = plan.visits[..., :1]
        tile = numbers.broadcast_to(
            numbers.arange(costs.shape[2], dtype=np.int32)[None, None, :, None], costs.shape
        )
        rows = numbers.concatenate([tile, plan.visits], axis=-1)
        if self._has_queue:
            rows = numbers.take_along_axis(rows, numbers.argsort(-costs, axis=2, stable=True), axis=2)
        return {"visits": jnp.asarray(rows)} | ({} if plan.order is None else {"order": plan.order})

    def counter(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The tile counter, if the blocks need one."""
        return {"counters": jax.ShapeDtypeStruct((1,), jnp.int32)} if self._has_queue else {}


def _nearest_divisor(number: int, wanted: float) -> int:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return min([*small, *(number // d for d in small)], key=lambda d: abs(math.log(d / wanted)))


def costs_differ(plan: Plan) -> bool:
    return not isinstance(plan.visits, np.ndarray) or np.ptp(plan.visits[..., 0]) > 0


def allocate_pipeline(consumers: int, shape: tuple[int, int] = (2, POST_WORDS)) -> Ring:
    """Posts take the last columns of two rows of int32. The rest of `shape` is the caller's.

    Pallas rounds every buffer up to a KiB, and the largest configs have none to spare.
    """
    return Ring.allocate(plgpu.SMEM(shape, jnp.int32), stages=2, copies=1, consumers=consumers)


def in_rotation[C](
    tiles: int, blocks: int, body: Callable[[jax.Array, jax.Array, C], C], carry: C
) -> tuple[jax.Array, C]:
    """For tiles of equal cost, which need no pipeline. Returns the count of this block's, and the carry.

    `body` takes a tile's number among those, and its index among all.
    """
    first = lax.axis_index("block")
    count, _ = divide(tiles - first + blocks - 1, blocks)
    return count, lax.fori_loop(jnp.int32(0), count, lambda i, x: body(i, first + i * blocks, x), carry)


def select(ref: Ref, batch: jax.Array, head: jax.Array) -> Ref:
    """Indexes the first two axes, where size 1 means that all share one entry."""
    return ref.at[batch if ref.shape[0] > 1 else 0, head if ref.shape[1] > 1 else 0]


@dataclasses.dataclass(frozen=True)
class Queue:
    """The schedule inside the kernel. Both loops call `body(number, work, carry)` for the block's tiles."""

    schedule: Schedule
    refs: dict[str, Ref]
    pipeline: Ring

    def block(self, work: Work, step: jax.Array) -> jax.Array:
        """The block that a tile visits at a step."""
        if "order" not in self.refs:
            return work.visits.block(step)
        order = self._plan_of("order", work.batch, work.head)
        return work.visits.block(step, lambda step: order[work.tile, step])

    def produce[C](self, body: Callable[[jax.Array, Work, C], C], carry: C) -> tuple[jax.Array, C]:
        def take(state: tuple[jax.Array, jax.Array, C]) -> tuple[jax.Array, jax.Array, C]:
            index, number, carry = state
            place = self.schedule.place(index)
            rows = self._plan_of("visits", place["batch"], place["head"])
            tile, *visits = (rows[place["tile"], field] for field in range(rows.shape[-1]))
            self._post(number, [place["batch"], place["head"], tile, *visits])
            carry = body(number, Work(place["batch"], place["head"], tile, Visits(*visits)), carry)
            return self._next_index(index), number + 1, carry

        index = self._draw() if self.schedule.draws_all else lax.axis_index("block") * self.schedule.run
        first = (index, jnp.int32(0), carry)
        _, tiles, carry = lax.while_loop(lambda state: state[0] < self.schedule.tile_count, take, first)
        self._post_end(tiles)
        return tiles, carry

    def close(self, tiles: jax.Array) -> None:
        self.pipeline.close(tiles + 1)

    def consume[C](self, body: Callable[[jax.Array, Work, C], C], carry: C) -> C:
        def take(state: tuple[Work, jax.Array, C]) -> tuple[Work, jax.Array, C]:
            work, number, carry = state
            carry = body(number, work, carry)
            return self._receive(number + 1), number + 1, carry

        first = (self._receive(jnp.int32(0)), jnp.int32(0), carry)
        return lax.while_loop(lambda state: state[0].batch != _NO_MORE, take, first)[2]

    def _next_index(self, previous: jax.Array) -> jax.Array:
        """With a counter, tiles go to whichever block asks first. Without one they are dealt in rotation."""
        if (run := self.schedule.run) > 1:
            ends_run = divide(previous + 1, run)[1] == 0
            return previous + 1 + ends_run.astype(jnp.int32) * (run * (self.schedule.blocks - 1))
        if "counters" not in self.refs or interpreter.is_active():
            return previous + self.schedule.blocks
        return self._draw() + (0 if self.schedule.draws_all else self.schedule.blocks)

    def _draw(self) -> jax.Array:
        return semaphores.draw(self.refs["counters"], TILES_DRAWN)

    def _plan_of(self, table: str, batch: jax.Array, head: jax.Array) -> Ref:
        return select(self.refs[table], batch, lax.div(head, np.int32(self.schedule.heads_per_plan)))

    @property
    def _places(self) -> range:
        return range(self.pipeline.data.shape[1])[-POST_WORDS:]

    def _post(self, number: jax.Array, fields: list[jax.Array]) -> None:
        slot, posted = self.pipeline.acquire(number)
        for place, field in zip(self._places, fields, strict=True):
            self.pipeline.data[slot, place] = field
        plgpu.barrier_arrive(posted)

    def _post_end(self, tiles: jax.Array) -> None:
        self._post(tiles, [jnp.int32(_NO_MORE)] * POST_WORDS)

    def _receive(self, number: jax.Array) -> Work:
        slot = self.pipeline.wait(number)
        batch, head, tile, *visits = (self.pipeline.data[slot, i] for i in self._places)
        self.pipeline.release(number, fence=False)  # No copy writes here.
        return Work(batch, head, tile, Visits(*visits))
