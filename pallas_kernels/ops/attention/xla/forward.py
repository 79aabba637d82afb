"""The forward pass: an online softmax over each row's live blocks."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.core.problem import Arrays, is_symbolic
from pallas_kernels.ops.attention import scores
from pallas_kernels.ops.attention.groups import in_groups
from pallas_kernels.ops.attention.problem import FEW_QUERIES, AttentionProblem
from pallas_kernels.ops.attention.softmax import ArrayLayout, OnlineSoftmax, Rows
from pallas_kernels.ops.attention.xla.tiling import Block, Config, Tiling

type State = tuple[Rows, jax.Array]
"""So far: the softmax, and the weighted values."""

_DECODED_TOGETHER = 8
_ONES = 8  # Columns beside the values, which keep the product aligned.


def forward(problem: AttentionProblem, config: Config, inputs: Arrays) -> Arrays:
    return batch_invariant(lambda part, own: attend_rows(Tiling(part, config, own)), problem, inputs)


def batch_invariant[P: AttentionProblem](
    run: Callable[[P, Arrays], Arrays], problem: P, inputs: Arrays
) -> Arrays:
    """XLA picks a product's algorithm by its shape, so fixed bits take products of one shape."""
    return (
        in_groups(run, problem, inputs, group_size(problem))
        if problem.has_fixed_bits
        else run(problem, inputs)
    )


def group_size(problem: AttentionProblem) -> int:
    return _DECODED_TOGETHER if not is_symbolic(problem.queries) and problem.queries <= FEW_QUERIES else 1


def attend_rows(tiling: Tiling) -> dict[str, jax.Array]:
    counts, column = tiling.visits()
    attend_row = functools.partial(_attend_row, tiling, tiling.cut(tiling.inputs), column)
    return tiling.join(lax.map(attend_row, (lax.iota(jnp.int32, tiling.rows), counts)))


def _attend_row(
    tiling: Tiling, cut: Arrays, column: Callable[..., jax.Array], visits: tuple[jax.Array, jax.Array]
) -> dict[str, jax.Array]:
    problem, (row, count) = tiling.problem, visits
    softmax = OnlineSoftmax(problem, ArrayLayout())

    def step(visit: jax.Array, state: State) -> State:
        return _absorb(tiling, softmax, tiling.block(cut, row, column(row, visit)), state)

    nothing = softmax.empty(tiling.per_row(1, -jnp.inf), tiling.per_row(1)), tiling.per_row(problem.value_dim)
    rows, weighted = lax.fori_loop(0, count, step, nothing)
    # A row without keys may have met NaN in values that only other rows see.
    return softmax.finish(tiling.block(cut, row, 0), rows, jnp.where(rows.row_sum == 0, 0, weighted))


def _absorb(tiling: Tiling, softmax: OnlineSoftmax, block: Block, state: State) -> State:
    problem, (rows, weighted), value = tiling.problem, state, block.read("value")
    dots = tiling.dots(block.read("query"), block.read("key"))
    values = scores.from_dots(problem, block, dots, partial=True).values
    rows, weights, rescale = softmax.update(rows, values, partial=True)
    if rows.rounded_sum is None:
        return rows, weighted * rescale + tiling.weigh(scores.drop(problem, block, weights), value)
    if tiling.narrows:  # Without the barrier, XLA stores the weights in float32 too.
        weights = lax.optimization_barrier(weights.astype(problem.dtype))
        rounded_sum = rows.rounded_sum + softmax.layout.sum(softmax.layout.widen(weights))
        return rows._replace(rounded_sum=rounded_sum), weighted * rescale + tiling.weigh(weights, value)
    # Only the product knows how it rounds the weights on this chip, so it sums them too.
    update = tiling.weigh(weights, jnp.pad(value, [(0, 0)] * 3 + [(0, _ONES)], constant_values=1))
    rows = rows._replace(rounded_sum=rows.rounded_sum + update[..., -1:])
    return rows, weighted * rescale + update[..., :-_ONES]
