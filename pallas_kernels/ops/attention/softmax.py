"""The online softmax of every forward kernel. A backend gives its register layout, and does the products.

Weights are rounded before they meet the values. The backward pass needs the output as a mean whose weights
sum to exactly one, or a part that all values share would leak into every gradient. So for gradients the
rounded weights are summed too, and `out_error` keeps how far `out` is from that mean.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.ops.attention import scores
from pallas_kernels.ops.attention.block import Block
from pallas_kernels.ops.attention.problem import NO_WEIGHTS, AttentionProblem

_FEWEST_PROMOTED, _AT_LENGTH = 1024, 128 * 1024
"""On an H200, a flat row of that length then errs about as plain attention does."""


class Rows(NamedTuple):
    """The state of some rows, over the keys so far. A sum that is not needed is None."""

    row_max: jax.Array
    """In multiples of `scores.unit`; -inf until a row has seen a key."""
    row_sum: jax.Array | None
    rounded_sum: jax.Array | None = None
    """Of the weights as the product with the values took them."""


class Layout:
    """How a backend holds a block. Here the keys are the last axis, and a value per row keeps that axis."""

    def max(self, block: jax.Array) -> jax.Array:
        return block.max(-1, keepdims=True)

    def sum(self, block: jax.Array) -> jax.Array:
        """It may stop short of one number per row, to spare traffic between threads until the end."""
        return block.sum(-1, keepdims=True)

    def spread(self, per_row: jax.Array, like: jax.Array) -> jax.Array:
        """`per_row` in a form that broadcasts against `like`."""
        return per_row

    def exp2(self, x: jax.Array) -> jax.Array:
        return jnp.exp2(x)

    def narrow(self, x: jax.Array, dtype: jnp.dtype) -> jax.Array:
        return x.astype(dtype)

    def widen(self, x: jax.Array) -> jax.Array:
        return x.astype(jnp.float32)

    def rounded(self, x: jax.Array, dtype: jnp.dtype) -> jax.Array:
        """Float32 with the precision of `dtype`."""
        return self.widen(self.narrow(x, dtype))


class ArrayLayout(Layout):
    """For plain JAX, where XLA drops a cast that another undoes, even one in the backward pass."""

    def narrow(self, x: jax.Array, dtype: jnp.dtype) -> jax.Array:
        return lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(dtype).nmant).astype(dtype)


def rounded(x: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """`astype` in plain JAX, such that a later cast cannot bring the lost bits back."""
    if jnp.finfo(dtype).nmant >= jnp.finfo(x.dtype).nmant:
        return x.astype(dtype)
    # The largest float16 round up to a number that only a wider exponent holds.
    return ArrayLayout().narrow(x.astype(jnp.float32) if x.dtype == jnp.float16 else x, dtype)


def finite(row_max: jax.Array) -> jax.Array:
    """Made safe to subtract: -inf minus -inf would be NaN."""
    return jnp.where(row_max == -jnp.inf, 0.0, row_max)


def sums_rounded(problem: AttentionProblem) -> bool:
    """Whether `Rows.rounded_sum` is needed. Under dropout, what the values share does not cancel anyway."""
    return "out_error" in problem.outputs and not problem.dropout_rate


def row_fields(problem: AttentionProblem) -> tuple[str, ...]:
    """The fields of `Rows` that a split of the keys must keep."""
    return Rows._fields if sums_rounded(problem) else Rows._fields[:-1]


def keys_between_promotions(problem: AttentionProblem) -> int | None:
    """How many keys a tensor core may add up before their sum moves to float32, or None if all of a row's.

    It rounds towards zero, so a long sum of one sign comes out too small. Rounding hides that in the output,
    but not in the gradients of a flat row, which shrink with the root of its length.
    """
    longest = problem.keys
    if not sums_rounded(problem):
        return None
    if problem.before is not None and problem.after is not None:
        longest = min(longest, problem.before + problem.after + 1)
    keys = int(_FEWEST_PROMOTED * math.sqrt(max(_AT_LENGTH / longest, 1)))
    return keys if keys < longest else None


@dataclasses.dataclass(frozen=True)
class OnlineSoftmax:
    problem: AttentionProblem
    layout: Layout

    def empty(self, row_max: jax.Array, zeros: jax.Array) -> Rows:
        """Before the first block. `row_max` is all -inf, and `zeros` are shaped like `Layout.sum`."""
        return Rows(row_max, zeros, zeros if sums_rounded(self.problem) else None)

    def update(self, rows: Rows, values: jax.Array, *, partial: bool) -> tuple[Rows, jax.Array, jax.Array]:
        """Takes in a block of scores. Returns the rows, its weights, and the factor for earlier products.

        The caller then adds the weights to `rounded_sum`, with `add_rounded` or in its product.
        """
        return self.update_to(
            jnp.maximum(rows.row_max, self.layout.max(values)), rows, values, partial=partial
        )

    def update_to(
        self, row_max: jax.Array, rows: Rows, values: jax.Array, *, partial: bool
    ) -> tuple[Rows, jax.Array, jax.Array]:
        """As `update`, with the new `row_max` given."""
        # In a full block of bounded scores, every row has a finite maximum.
        base = finite(row_max) if partial or self.problem.has_unbounded_scores else row_max
        weights, rescale = self.weights(values, base), self.rescale(rows.row_max, base)
        row_sum, rounded_sum = self.scaled(rows[1:], rescale)
        row_sum = None if row_sum is None else row_sum + self.layout.sum(weights)
        return Rows(row_max, row_sum, rounded_sum), weights, rescale

    def add_rounded(self, rows: Rows, weights: jax.Array, dtype: jnp.dtype) -> Rows:
        """`dtype` is the one in which the weights are multiplied."""
        if rows.rounded_sum is None:
            return rows
        rounded = self.layout.rounded(weights, dtype)
        return rows._replace(rounded_sum=rows.rounded_sum + self.layout.sum(rounded))

    def weights(self, values: jax.Array, row_max: jax.Array) -> jax.Array:
        """Subtracting first makes the highest score's weight exactly 1, however large it is."""
        return self._exp(values - self.layout.spread(row_max, values))

    def rescale(self, old_max: jax.Array, row_max: jax.Array) -> jax.Array:
        """It must be exactly 1 while the maximum stays, or its error would compound with every block."""
        return self._exp(old_max - row_max)

    def scaled[T](self, arrays: T, per_row: jax.Array) -> T:
        return jax.tree.map(lambda x: x * self.layout.spread(per_row, x), arrays)

    def combine[T](self, parts: Sequence[tuple[Rows, T]]) -> tuple[Rows, T]:
        """Joins the rows and the weighted values of several splits of the keys."""
        row_max = functools.reduce(jnp.maximum, (rows.row_max for rows, _ in parts))
        rescaled = (self._rescaled(*part, row_max) for part in parts)
        *sums, weighted = jax.tree.map(lambda *terms: functools.reduce(jnp.add, terms), *rescaled)
        return Rows(row_max, *sums), weighted

    def combine_stacked(self, rows: Rows, weighted: jax.Array) -> tuple[Rows, jax.Array]:
        """As `combine`, for parts along a first axis."""
        row_max = rows.row_max.max(0, keepdims=True)
        *sums, weighted = jax.tree.map(lambda terms: terms.sum(0), self._rescaled(rows, weighted, row_max))
        return Rows(row_max[0], *sums), weighted

    def _rescaled(self, rows: Rows, weighted: Any, row_max: jax.Array) -> tuple[Any, ...]:
        rescale = self.rescale(rows.row_max, finite(row_max))
        return *(None if x is None else x * rescale for x in rows[1:]), self.scaled(weighted, rescale)

    def finish(self, block: Block, rows: Rows, weighted: jax.Array) -> dict[str, jax.Array]:
        """The problem's outputs, from sums that are one number per row."""
        factor, exact_factor, statistics = self.factors(block, rows)
        return self.outputs(weighted, factor, exact_factor) | statistics

    def factors(self, block: Block, rows: Rows) -> tuple[jax.Array, jax.Array, dict[str, jax.Array]]:
        """The two that `outputs` takes, and the statistics that are kept."""
        assert rows.row_sum is not None
        factor, statistics = self.normalise(block, rows.row_max, rows.row_sum)
        rounded = rows.rounded_sum
        exact_factor = factor if rounded is None else self.normalise(block, rows.row_max, rounded)[0]
        return factor, exact_factor, statistics

    def normalise(
        self, block: Block, row_max: jax.Array, row_sum: jax.Array
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        """The factor that turns weighted values into the output, and the statistics that are kept."""
        share: jax.Array | float = 1 / (1 - self.problem.dropout_rate)
        if self.problem.has("sinks"):
            sink = scores.of_sinks(self.problem, block.read("sinks").astype(row_max.dtype))
            of_keys, row_max = row_max, finite(jnp.maximum(row_max, sink))
            rescale = self._exp(of_keys - row_max)
            share, row_sum = share * rescale, row_sum * rescale + self._exp(sink - row_max)
        is_empty = row_sum == 0
        row_sum = jnp.where(is_empty, 1.0, row_sum)
        statistics = {
            "log_sum": jnp.where(is_empty, NO_WEIGHTS, jnp.log(row_sum)),
            "row_max": finite(row_max),
        }
        factor = jnp.where(is_empty, 0.0, share / row_sum)
        return factor, {name: x for name, x in statistics.items() if name in self.problem.outputs}

    def outputs(
        self, weighted: jax.Array, factor: jax.Array, exact_factor: jax.Array
    ) -> dict[str, jax.Array]:
        """`exact_factor` is the one from `rounded_sum`."""
        specs, out = self.problem.outputs, self.scaled(weighted, factor)
        if "out_error" not in specs:
            return {"out": out.astype(specs["out"].dtype)}
        out = self.layout.narrow(out, specs["out"].dtype)
        error = self.layout.widen(out) + self.scaled(weighted, -exact_factor)
        return {"out": out, "out_error": error.astype(specs["out_error"].dtype)}

    def _exp(self, difference: jax.Array) -> jax.Array:
        return self.layout.exp2(difference * scores.log2_unit(self.problem))
