"""Sorts the tokens' choices into *rows*, one for each choice, so that each expert's rows are neighbours."""

import dataclasses
import functools
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.core.precision import sum_dtype
from pallas_kernels.ops.experts.layer import Inputs
from pallas_kernels.ops.matmul.groups import stable_order


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Routing:
    experts: jax.Array
    """[tokens, k]: each choice's number among the experts at hand, or their count if it is none of them."""
    rows: jax.Array
    """[tokens, k]: each choice's row. Those of no expert come last."""
    choices: jax.Array
    """[tokens * k]: the inverse, each row's place among all choices."""
    sizes: jax.Array
    """The rows of each expert."""

    @classmethod
    def of(cls, inputs: Inputs) -> Self:
        experts, offset, count = inputs.experts, inputs.offset, inputs.parameters["w_gate"].shape[0]
        if experts.dtype.itemsize >= 4:  # A wider number must not wrap round to an expert.
            experts = jnp.minimum(experts, jnp.iinfo(jnp.int32).max)
            experts = jnp.maximum(experts, max(jnp.iinfo(experts.dtype).min, -1))
        experts = experts.astype(jnp.int32)
        own = experts - offset
        own = jnp.where((experts >= 0) & (own >= 0) & (own < count), own, count)
        choices, rows = stable_order(own.ravel())
        sizes = (own.reshape(1, -1) == jnp.arange(count, dtype=jnp.int32)[:, None]).sum(1, dtype=jnp.int32)
        return cls(own, rows.reshape(own.shape), choices, sizes)

    @property
    def is_served(self) -> jax.Array:
        return self.experts < len(self.sizes)

    @property
    def tokens(self) -> jax.Array:
        """Each row's token."""
        return self.choices // self.rows.shape[1]

    def by_row(self, x: jax.Array) -> jax.Array:
        """From [tokens, k] to [rows]."""
        return take(x.ravel(), self.choices)

    def combine(self, rows: jax.Array, weights: jax.Array | None = None) -> jax.Array:
        """Each token's sum of its rows, in float32 or wider, in the order of its choices."""
        wide = sum_dtype(rows.dtype)
        terms = take(rows, self.rows).astype(wide)
        terms = terms if weights is None else terms * weights[..., None].astype(wide)
        return sum_choices(jnp.where(self.is_served[..., None], terms, 0))


def sum_choices(terms: jax.Array) -> jax.Array:
    """From [tokens, k, d] to [tokens, d].

    Unlike a reduction, a chain of sums has a fixed order. XLA makes one pass of it and the gathers.
    """
    return functools.reduce(lax.add, jnp.unstack(terms, axis=1))


def take(x: jax.Array, places: jax.Array) -> jax.Array:
    return x.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)


def permute(x: jax.Array, order: jax.Array, inverse: jax.Array) -> jax.Array:
    """`x[order]`. Stated as the solution of a linear system, it transposes to a gather, not a scatter-add."""
    return lax.custom_linear_solve(
        lambda y: take(y, inverse),
        x,
        solve=lambda _, y: take(y, order),
        transpose_solve=lambda _, y: take(y, inverse),
    )
