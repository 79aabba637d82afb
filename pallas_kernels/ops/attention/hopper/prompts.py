"""The forward kernel on a mixed batch: its producer finds the tiles, and its results go to their own rows.

Only the running program knows how many tiles each sequence has. Working that out in the producer's warp,
32 sequences at a time, saves a dozen small kernels before the launch.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.backends.mosaic.common import gather_scatter, lanes, layouts
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, divide
from pallas_kernels.backends.mosaic.tma.tiles import Tile
from pallas_kernels.core.padding import align_rows
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention import visibility
from pallas_kernels.ops.attention.hopper.auxiliary import RegisterBlock
from pallas_kernels.ops.attention.hopper.schedule import Queue, Schedule, Work, select
from pallas_kernels.ops.attention.plan import Visits, make_plan
from pallas_kernels.ops.attention.problem import OUTPUT, AttentionProblem
from pallas_kernels.ops.attention.visibility import Blocking


def schedule(
    problem: AttentionProblem, inputs: Arrays, blocking: Blocking, cores: int
) -> tuple[Schedule, Arrays]:
    """A schedule with room for any mix of lengths, and its tables. Only an irregular pattern has a plan."""
    spare = problem.batch * (blocking.queries - 1)
    tiles = (inputs["query"].shape[1] + spare) // blocking.queries
    order = Schedule(
        (("tile", tiles), ("head", problem.heads)), min(cores, tiles * problem.heads), by_cost=True
    )
    tables = {"rows_of_each": inputs["query_lengths"].ravel()}
    if visibility.is_irregular(problem):
        plan = make_plan(problem, inputs, blocking, at_least=1)
        tables |= {name: jnp.asarray(x) for name, x in plan._asdict().items()}
    return order, tables


def as_stored(problem: AttentionProblem, inputs: Arrays) -> Arrays:
    """The outputs, in the shapes that `store` takes."""
    given = {name: inputs[name] for name in problem.outputs}
    return {name: align_rows(x) if name in OUTPUT else x.ravel() for name, x in given.items()}


def as_given(problem: AttentionProblem, inputs: Arrays, stored: Arrays) -> Arrays:
    statistics = {name: stored[name].reshape(inputs[name].shape) for name in problem.outputs if name != "out"}
    return {"out": stored["out"][..., : problem.value_dim], **statistics}


class _Cursor(NamedTuple):
    """A group of 32 sequences, and the batch's tiles before it and up to its end."""

    group: jax.Array
    before: jax.Array
    end: jax.Array


@dataclasses.dataclass(frozen=True)
class PromptQueue(Queue):
    """Takes the sequences in order. Of each, the last tile has the most keys, so it goes first."""

    problem: AttentionProblem
    blocking: Blocking

    def produce[C](self, body: Callable[[jax.Array, Work, C], C], carry: C) -> tuple[jax.Array, C]:
        heads, zero = self.problem.heads, jnp.int32(0)

        def take(state: tuple[jax.Array, _Cursor, jax.Array, C]) -> tuple[jax.Array, _Cursor, jax.Array, C]:
            index, cursor, number, carry = state
            work = self._work(cursor, *divide(index, heads))
            self._post(number, [*work[:-1], *work.visits])
            carry, index = body(number, work, carry), self._next_index(index)
            return index, self._moved(cursor, index), number + 1, carry

        index = lax.axis_index("block")
        first = (index, self._moved(_Cursor(zero - 1, zero, zero), index), zero, carry)
        *_, tiles, carry = lax.while_loop(lambda state: state[0] < state[1].end * heads, take, first)
        self._post_end(tiles)
        return tiles, carry

    def _moved(self, cursor: _Cursor, index: jax.Array) -> _Cursor:
        """On to the group that has this index, or else the last."""
        last = (self.problem.batch - 1) // lanes.COUNT
        return lax.while_loop(
            lambda at: (at.end * self.problem.heads <= index) & (at.group < last),
            lambda at: _Cursor(at.group + 1, at.end, at.end + lanes.total(self._tiles(at.group + 1))),
            cursor,
        )

    def _tiles(self, group: jax.Array) -> jax.Array:
        batch = group * lanes.COUNT + lanes.index()
        rows = jnp.where(batch < self.problem.batch, lanes.load(self.refs["rows_of_each"], batch), 0)
        return divide(rows + (self.blocking.queries - 1), self.blocking.queries)[0]

    def _work(self, cursor: _Cursor, number: jax.Array, head: jax.Array) -> Work:
        ends = cursor.before + lanes.running_total(self._tiles(cursor.group))
        lane = lanes.total((ends <= number).astype(jnp.int32))
        batch, tile = cursor.group * lanes.COUNT + lane, lanes.pick(ends, lane) - 1 - number
        if "visits" not in self.refs:
            return Work(batch, head, tile, self._visits(batch, head, tile))
        rows = self._plan_of("visits", batch, head)
        return Work(batch, head, tile, Visits(*(rows[tile, field] for field in range(rows.shape[-1]))))

    def _visits(self, batch: jax.Array, head: jax.Array, tile: jax.Array) -> Visits:
        """As `make_plan`'s. Rows past the sequence's are never stored, so they make no block partial."""
        names = ("query_lengths", "query_offset", "key_lengths")
        queries, offset, keys = (select(self.refs[name], batch, head)[0] for name in names)

        def seen_by(query: jax.Array) -> tuple[jax.Array, jax.Array]:
            alone = dict(zip(names, (jnp.int32(1), offset + query, keys), strict=True))
            low, high = visibility.key_range(self.problem, alone.__getitem__)
            return low, jnp.maximum(high, 0)

        def blocks(position: jax.Array, rounding: int) -> jax.Array:
            return divide(position + rounding, self.blocking.keys)[0]

        start, up = tile * self.blocking.queries, self.blocking.keys - 1
        low, all_high = seen_by(start)
        all_low, high = seen_by(jnp.minimum(start + self.blocking.queries, queries) - 1)
        first = jnp.where(low < high, blocks(low, 0), 0)
        stop = jnp.where(low < high, blocks(high, up), 1)
        first_full = jnp.minimum(jnp.maximum(blocks(all_low, up), first), stop)
        stop_full = jnp.minimum(jnp.maximum(blocks(all_high, 0), first_full), stop)
        return Visits(stop - first, stop - stop_full + first_full - first, stop - stop_full, first, stop - 1)


def store(block: RegisterBlock, name: str, x: jax.Array, staging: Tile) -> None:
    """TMA stores whole bands. The rows after a sequence's last are another's, so there each thread stores."""
    target, problem = block.refs[name], block.problem
    first, rows = block.read("query_rows") + block.first_row, block.read("query_lengths") - block.first_row
    if name not in OUTPUT:
        row = layouts.row_numbers(WARPGROUP_ROWS)
        positions = block.head * (target.size // problem.heads) + first + row
        positions = jnp.where(row < rows, positions, gather_scatter.NOWHERE)
        return gather_scatter.scatter(target, positions, x, layouts.PER_ROW)
    width = target.shape[-1]
    start = (first * problem.heads + block.head) * width
    lax.cond(
        rows >= WARPGROUP_ROWS,
        lambda: staging.write_through(x, target, (0, first, block.head, 0), rows_axis=1),
        lambda: gather_scatter.scatter_rows(target, start, problem.heads * width, (rows, width), x),
    )
