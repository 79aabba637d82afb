"""The forward pass: an online softmax over each row's live blocks."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.attention import scores
from pallas_kernels.attention.problem import AttentionProblem
from pallas_kernels.attention.xla.tiling import Block, Config, Tiling
from pallas_kernels.dispatch.interface import Arrays

type Softmax = tuple[jax.Array, jax.Array, jax.Array]
"""So far: each row's highest score, its sum of weights, and its weighted values."""


def forward(problem: AttentionProblem, config: Config, inputs: Arrays) -> dict[str, jax.Array]:
    return attend_rows(Tiling(problem, config, inputs))


def attend_rows(tiling: Tiling) -> dict[str, jax.Array]:
    is_live = tiling.live_blocks()
    rows = (lax.iota(jnp.int32, tiling.rows), jnp.argsort(~is_live, dtype=jnp.int32), is_live.sum(-1))
    results = tiling.join(lax.map(functools.partial(_attend_row, tiling, tiling.cut(tiling.inputs)), rows))
    return {name: results[name] for name in tiling.problem.outputs}


def _attend_row(tiling: Tiling, cut: Arrays, visits: tuple[jax.Array, ...]) -> dict[str, jax.Array]:
    problem, (row, columns, count) = tiling.problem, visits

    def step(visit: jax.Array, softmax: Softmax) -> Softmax:
        return _absorb(tiling, tiling.block(cut, row, columns[visit]), softmax)

    nothing = (tiling.per_row(1, -jnp.inf), tiling.per_row(1), tiling.per_row(problem.value_dim))
    top, total, weighted = lax.fori_loop(0, count, step, nothing)
    factor, statistics = scores.normalise(problem, tiling.block(cut, row, 0), top, total)
    # A row without keys may have met NaN in values that only other rows see.
    return {"out": jnp.where(total == 0, 0, weighted * factor).astype(problem.dtype), **statistics}


def _absorb(tiling: Tiling, block: Block, softmax: Softmax) -> Softmax:
    problem, (old_top, total, weighted) = tiling.problem, softmax
    dots = tiling.dots(block.read("query"), block.read("key"))
    values = scores.from_dots(problem, block, dots, partial=True).values
    top, weights, shrink = scores.raise_top(problem, old_top, values)
    update = tiling.weigh(scores.drop(problem, block, weights), block.read("value"))
    return top, total * shrink + weights.sum(-1, keepdims=True), weighted * shrink + update
