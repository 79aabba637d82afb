"""The forward pass: each program keeps a tile of queries and runs an online softmax over its keys.

Decoding is the same kernel. A tile's rows then come from several heads of a group, so that their keys are
read once, and several programs share out a tile's keys, so that a small batch fills the chip.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.attention import reference, scores
from pallas_kernels.attention.problem import AttentionProblem
from pallas_kernels.attention.triton import blocks
from pallas_kernels.attention.triton.blocks import Block, Pieces
from pallas_kernels.attention.triton.route import Grid, Route, plan_tables
from pallas_kernels.attention.visibility import Blocking
from pallas_kernels.dispatch.interface import Arrays, Specs
from pallas_kernels.hardware import triton
from pallas_kernels.hardware.chip import Chip
from pallas_kernels.hardware.triton import Index, Refs, divide

type Softmax = tuple[jax.Array, jax.Array, Pieces]
"""So far: each row's highest score, its sum of weights, and its weighted values."""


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
        problem.outputs if config.key_splits == 1 else _unfinished(problem, config.key_splits),
        name="attention_forward",
        chip=chip,
        grid=grid.shape,
        warps=config.warps,
        stages=config.stages,
    )
    return outputs if config.key_splits == 1 else _merge(problem, inputs, outputs)


def _body(problem: AttentionProblem, config: ForwardConfig, chip: Chip, grid: Grid, refs: Refs) -> None:
    batch, head, part = grid.place()
    number, split = divide(part, config.key_splits)
    tile = _tile(problem, config, chip, refs, batch, head, number).holding(["key"])
    route = Route.of(problem, config.blocking, refs, batch, head, number)
    if config.key_splits > 1:
        route = route.part(split, config.key_splits)

    nothing = (
        jnp.full(config.block_q, -jnp.inf, jnp.float32),
        jnp.zeros(config.block_q, jnp.float32),
        blocks.zeros(config.block_q, problem.value_dim),
    )
    top, total, weighted = route.fold(functools.partial(_absorb, tile, tile.load("query")), nothing)

    if config.key_splits > 1:
        blocks.store_rows(refs["weighted"], weighted, split, batch, tile.query, tile.head)
        for name, row in (("top", top), ("total", total)):
            triton.store(refs[name], row, split, batch, tile.head, tile.query)
        return
    factor, statistics = scores.normalise(problem, tile, top[:, None], total[:, None])
    # A row without keys may have met NaN in values that only other rows see.
    out = [jnp.where(total[:, None] == 0, 0, piece * factor) for piece in weighted]
    blocks.store_rows(refs["out"], out, batch, tile.query, tile.head)
    for name in statistics if problem.keeps_statistics else ():
        triton.store(refs[name], statistics[name], batch, tile.head, tile.query)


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
    tile: Block, query: Pieces, softmax: Softmax, number: jax.Array, _: jax.Array, *, partial: bool
) -> Softmax:
    problem, (old_top, total, weighted) = tile.problem, softmax
    block = tile.at_keys(number, partial=partial)
    values = block.scores(query, block.load("key", partial=partial), partial=partial).values
    top = jnp.maximum(old_top, values.max(1))
    # In a full block of bounded scores, every row has a finite top.
    base = scores.finite(top) if partial or problem.has_unbounded_scores else top
    weights = block.weights(scores.exponential, values, base[:, None])
    shrink = block.weights(scores.exponential, old_top, base)
    weighted = block.add_weighted(
        [piece * shrink[:, None] for piece in weighted],
        scores.drop(problem, block, weights),
        block.load("value", partial=partial),
    )
    return top, total * shrink + weights.sum(1), weighted


def _unfinished(problem: AttentionProblem, splits: int) -> Specs:
    """The `Softmax` of each split."""
    per_row = jax.ShapeDtypeStruct((splits, problem.batch, problem.heads, problem.queries), jnp.float32)
    weighted = jax.ShapeDtypeStruct((splits, *problem.outputs["out"].shape), jnp.float32)
    return {"top": per_row, "total": per_row, "weighted": weighted}


def _merge(problem: AttentionProblem, inputs: Arrays, parts: Arrays) -> Arrays:
    top = parts["top"].max(0)
    shares = scores.exponential(problem, parts["top"], scores.finite(top))
    total = (shares * parts["total"]).sum(0)
    rows = reference.Part(inputs, jnp.arange(problem.queries), jnp.arange(1))
    factor, statistics = scores.normalise(problem, rows, top[..., None], total[..., None])
    shares = (shares * factor[..., 0]).swapaxes(2, 3)[..., None]
    out = jnp.where(shares == 0, 0, shares * parts["weighted"]).sum(0).astype(problem.dtype)
    return {"out": out, **{name: row[..., 0] for name, row in statistics.items()}}
