"""The forward pass: each program keeps a tile of queries and runs an online softmax over its keys.

Decoding is the same kernel. A tile's rows then come from several heads of a group, so that their keys are
read once (pack GQA), and several programs divide a tile's keys, so a small batch fills the chip (split-KV).
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.backends import triton
from pallas_kernels.backends.triton import Index, Refs, divide
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention import scores, softmax, split_kv
from pallas_kernels.ops.attention.problem import OUTPUT, AttentionProblem
from pallas_kernels.ops.attention.route import Grid, Route, plan_tables
from pallas_kernels.ops.attention.softmax import OnlineSoftmax, Rows
from pallas_kernels.ops.attention.triton import blocks
from pallas_kernels.ops.attention.triton.blocks import Block, Pieces
from pallas_kernels.ops.attention.triton.loops import fold, in_runs, own_place
from pallas_kernels.ops.attention.visibility import Blocking

type State = tuple[Rows, Pieces]
"""So far: the softmax, and the weighted values."""


@dataclasses.dataclass(frozen=True)
class ForwardConfig:
    block_q: int
    """The rows of a tile."""
    block_k: int
    warps: int
    stages: int
    heads_per_tile: int = 1
    key_splits: int = 1

    @property
    def blocking(self) -> Blocking:
        return Blocking(self.block_q // self.heads_per_tile, self.block_k)


def forward(problem: AttentionProblem, config: ForwardConfig, chip: Chip, inputs: Arrays) -> Arrays:
    heads = problem.kv_heads * pl.cdiv(problem.group, config.heads_per_tile)
    grid = Grid.of(problem, config.blocking, chip, heads, config.key_splits)
    outputs = triton.launch(
        functools.partial(_body, problem, config, chip, grid),
        {**inputs, **plan_tables(problem, inputs, config.blocking)},
        problem.outputs if config.key_splits == 1 else split_kv.partial_specs(problem, config.key_splits),
        name="attention_forward",
        chip=chip,
        grid=grid.shape,
        warps=config.warps,
        stages=config.stages,
    )
    return outputs if config.key_splits == 1 else split_kv.merge(problem, inputs, outputs)


def _body(problem: AttentionProblem, config: ForwardConfig, chip: Chip, grid: Grid, refs: Refs) -> None:
    batch, head, part = own_place(grid)
    number, split = divide(part, config.key_splits)
    tile = _tile(problem, config, chip, refs, batch, head, number).holding(["key"])
    route = Route.of(problem, config.blocking, refs, batch, head, number)
    if config.key_splits > 1:
        route = route.part(split, config.key_splits)

    online, zeros = OnlineSoftmax(problem, tile.layout), jnp.zeros(config.block_q, jnp.float32)
    nothing = online.empty(zeros - jnp.inf, zeros), blocks.zeros(config.block_q, problem.value_dim)
    absorb = functools.partial(_absorb, online, tile, tile.load("query"))
    if keys := softmax.keys_between_promotions(problem):
        rows, weighted = in_runs(
            route,
            pl.cdiv(keys, config.block_k),
            lambda run, sums: online.combine([sums, fold(run, absorb, nothing)]),
            nothing,
        )
    else:
        rows, weighted = fold(route, absorb, nothing)
    rows = jax.tree.map(lambda row: row[:, None], rows)
    # A row without keys may have met NaN in values that only other rows see.
    weighted = tuple(jnp.where(rows.row_sum == 0, 0, piece) for piece in weighted)

    if config.key_splits > 1:
        blocks.store_rows(refs["weighted"], weighted, split, batch, tile.query, tile.head)
        for name, row in rows._asdict().items():
            if row is not None:
                triton.store(refs[name], row, split, batch, tile.head, tile.query)
        return
    pieces = [online.finish(tile, rows, piece) for piece in weighted]
    for name in problem.outputs:
        if name in OUTPUT:
            blocks.store_rows(refs[name], [piece[name] for piece in pieces], batch, tile.query, tile.head)
        else:
            triton.store(refs[name], pieces[0][name], batch, tile.head, tile.query)


def _tile(
    problem: AttentionProblem,
    config: ForwardConfig,
    chip: Chip,
    refs: Refs,
    batch: jax.Array,
    head: jax.Array,
    number: jax.Array,
) -> Block:
    packed, blocking = config.heads_per_tile, config.blocking
    kv_head, pack = divide(head, pl.cdiv(problem.group, packed))
    heads: triton.Position = head
    query = Index.block(number, config.block_q, 0, problem.queries)
    if packed > 1:
        place, member = divide(Index.span(0, config.block_q, 0).values, packed)
        members = Index(pack * packed + member, 0).below(problem.group)
        heads = members.map(lambda member: kv_head * problem.group + member)
        query = Index(number * blocking.queries + place, 0).below(problem.queries)
    multiply, key = blocks.multiplier(problem, chip), Index.block(0, config.block_k, 1, problem.keys)
    return Block(problem, blocking, multiply, refs, batch, heads, kv_head, query, key)


def _absorb(
    online: OnlineSoftmax,
    tile: Block,
    query: Pieces,
    state: State,
    number: jax.Array,
    _: jax.Array,
    *,
    partial: bool,
) -> State:
    (rows, weighted), block = state, tile.at_keys(number, partial=partial)
    values = block.scores(query, block.load("key", partial=partial), partial=partial).values
    rows, weights, rescale = online.update(rows, values, partial=partial)
    weighted = block.add_weighted(
        online.scaled(weighted, rescale),
        scores.drop(tile.problem, block, weights),
        block.load("value", partial=partial),
    )
    return online.add_rounded(rows, tile.layout.as_multiplied(weights), weights.dtype), weighted
