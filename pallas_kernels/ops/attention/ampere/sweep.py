"""One backward kernel: a tile stays in shared memory, and blocks of the other side stream past.

The tile's tokens are the rows of the scores, so that the weights stay in registers as left operands.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.backends.mosaic.ampere import mma, tiles
from pallas_kernels.backends.mosaic.ampere.thread_block import ThreadBlock
from pallas_kernels.backends.mosaic.ampere.tiles import Tile
from pallas_kernels.backends.mosaic.common import layouts
from pallas_kernels.backends.mosaic.common.indexing import Ref, divide
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention import scores
from pallas_kernels.ops.attention.ampere import derivative, dq_accumulator, operands
from pallas_kernels.ops.attention.ampere.block import Block
from pallas_kernels.ops.attention.ampere.operands import OF_KEYS, OF_QUERIES
from pallas_kernels.ops.attention.ampere.stream import Stream, fold
from pallas_kernels.ops.attention.backward import ROWS, centres_keys
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.attention.route import Grid, Route
from pallas_kernels.ops.attention.visibility import Blocking


class Sweep(NamedTuple):
    """One kernel."""

    makes: tuple[str, ...]
    """The main operands whose gradients it makes. Or "bias": the sum of each row's score gradients."""
    blocking: Blocking
    warpgroups: int
    stages: int
    group_splits: int = 1

    @property
    def by_keys(self) -> bool:
        return self.blocking.tiles == "keys"

    @property
    def adds_dq(self) -> bool:
        return self.by_keys and "query" in self.makes

    @property
    def stores(self) -> tuple[str, ...]:
        """The gradients that add up in registers."""
        return tuple(name for name in self.makes if not (name == "query" and self.adds_dq))

    @property
    def resident(self) -> tuple[str, ...]:
        """dV alone needs no values."""
        return (("key",) if self.makes == ("value",) else OF_KEYS) if self.by_keys else OF_QUERIES

    @property
    def streamed(self) -> tuple[str, ...]:
        return (*OF_QUERIES, "statistics") if self.by_keys else OF_KEYS

    def heads(self, problem: AttentionProblem) -> int:
        """Those of its grid. A key head's group is one, or `group_splits`."""
        return problem.kv_heads * self.group_splits if self.by_keys else problem.heads

    def scratch(self, problem: AttentionProblem) -> dict[str, Any]:
        queries, keys = self.blocking.queries, self.blocking.keys
        if not self.by_keys:
            buffers = operands.allocate(problem, OF_QUERIES, queries)
            buffers |= operands.allocate(problem, OF_KEYS, keys, self.stages)
        else:
            buffers = operands.allocate(problem, self.resident, keys)
            buffers |= operands.allocate(problem, OF_QUERIES, queries, self.stages)
            buffers["statistics"] = tiles.allocate(self.stages, 1, len(ROWS) * queries, jnp.float32)
        if self.adds_dq:
            buffers["d_scores"] = tiles.allocate(1, keys, queries, problem.dtype)
        if "query" in self.makes and centres_keys(problem):
            buffers["key_centre"] = tiles.allocate(1, 1, operands.width(problem, "key"), jnp.float32)
        return buffers


def mainloop(
    problem: AttentionProblem,
    sweep: Sweep,
    algorithm: mma.Algorithm,
    grid: Grid,
    threads: ThreadBlock,
    refs: dict[str, Ref],
    scratch: dict[str, Ref],
) -> None:
    blocking, (batch, part, number) = sweep.blocking, grid.place_of(threads.number)
    heads, (planned_head, split) = problem.heads // grid.heads, divide(part, sweep.group_splits)
    route = Route.of(problem, blocking, refs, batch, planned_head, number)
    corner = (0, number * blocking.keys) if sweep.by_keys else (number * blocking.queries, 0)
    tile = Block(problem, blocking, threads, refs, batch, part * heads, *corner)
    tile = tile.holding(["head"] if heads > 1 else [])

    def block_of(step: jax.Array) -> Block:
        if not sweep.by_keys:
            return tile.moved(first_key=route.block(step) * blocking.keys)
        visit, member = divide(step, heads)
        return tile.moved(head=tile.head + member, first_query=route.block(visit) * blocking.queries)

    stream = Stream(threads, scratch, block_of, route.stop * heads, derivative.fetch)
    for name in filter(scratch.__contains__, (*sweep.resident, "key_centre")):
        derivative.fetch(tile, name, Tile.of(scratch[name]))
    for step in range(sweep.stages):
        stream.fetch(sweep.streamed, step)
    own_statistics = None if sweep.by_keys else derivative.statistics_of_rows(tile)

    def take_step(step: jax.Array, sums: Arrays, *, partial: bool) -> Arrays:
        block, held = stream.block(step), {name: stream.tile(name, step) for name in scratch}
        threads.wait(sweep.stages - 1)
        statistics = own_statistics or derivative.statistics_of_columns(block, held["statistics"])
        sums = _add_block(sums, block, algorithm, held, statistics, partial=partial)
        threads.sync()
        stream.fetch(sweep.streamed, step + sweep.stages)
        if sweep.adds_dq:  # It reads no streamed operand, so even one stage loads during a product.
            dq_accumulator.add(block, algorithm, held)
        return sums

    def zeros(name: str) -> jax.Array:
        row_sums = mma.STRIP if name == "query" and "key_centre" in scratch else 0
        columns = mma.STRIP if name == "bias" else operands.width(problem, name) + row_sums
        return layouts.full((tile.shape[0], columns), 0.0)

    nothing: Arrays = {name: zeros(name) for name in sweep.stores}
    sums = fold(route, take_step, nothing, heads)
    threads.wait()  # The resident operands are still on their way if there was no step.
    if "bias" in sums:
        operands.store_per_row(tile, refs["d_bias"], sums["bias"].sum(1))
        return
    for name, total in sums.items():
        if name == "query" and "key_centre" in scratch:
            total = derivative.centred(total, Tile.of(scratch["key_centre"]), Tile.of(scratch["key"]))
        total = total if name == "value" else total * scores.late_scale(problem)
        operands.store(tile, refs[f"d_{name}"], total, split)


def _add_block(
    sums: Arrays,
    block: Block,
    algorithm: mma.Algorithm,
    held: dict[str, Tile],
    statistics: Arrays,
    *,
    partial: bool,
) -> Arrays:
    problem, sums = block.problem, dict(sums)
    weights, found = derivative.weights(block, algorithm, held, statistics, partial=partial)
    if "value" in sums:
        dropped = scores.after_dropout(problem, block, weights).astype(problem.dtype)
        sums["value"] = mma.product(algorithm, dropped, held["d_out"], sums["value"])
    if "value" not in held:
        return sums
    d_bias, d_dots = derivative.gradients(block, algorithm, held, statistics, weights, found)
    if "bias" in sums:
        return {"bias": sums["bias"] + layouts.fold_columns(d_bias)}
    d_dots = d_dots.astype(problem.dtype)
    if "d_scores" in held:
        block.left(held["d_scores"]).write(d_dots)
    if "key" in sums:
        return sums | {"key": mma.product(algorithm, d_dots, held["query"], sums["key"])}
    is_centred = "key_centre" in held
    return {"query": mma.product(algorithm, d_dots, held["key"], sums["query"], row_sums=is_centred)}
