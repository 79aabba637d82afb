"""A user's `score_mod` or `mask_mod`, traced once into a form that a kernel can evaluate on a block."""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from pallas_kernels.core import elementwise
from pallas_kernels.core.scalar_function import ScalarFunction
from pallas_kernels.dispatch.replay import bind_varying

type By = Literal["head", "query", "key", "distance", "both"]


@dataclasses.dataclass(frozen=True)
class Lookup:
    """One entry of a table, which a scalarized mod takes as an operand."""

    operand: str
    table: str
    index: ScalarFunction
    """Into the flattened table. It takes the mod's arguments, and the operands before this one."""
    by: By
    """What the index depends on, besides batch and head."""


@dataclasses.dataclass(frozen=True)
class Mod:
    """What is left of the function once all that depends on only batch and head has been computed outside.

    Those values arrive as auxiliary operands, so a kernel never indexes a table by batch or head, and neither
    `vmap` nor sharding can change them.
    """

    operands: tuple[str, ...]
    """The auxiliary operands that it reads."""
    unsupported_reason: str | None
    """Why it is not elementwise arithmetic on scalars, which is all that a Pallas kernel can lower."""
    value: ScalarFunction = dataclasses.field(repr=False)
    """These functions have no calls in them, since a call remembers the mesh that it was traced on."""
    with_tangent: ScalarFunction | None = dataclasses.field(repr=False)
    """A `score_mod`'s `jax.jvp` by all its floats, which keeps the user's custom derivatives."""
    with_slope: ScalarFunction | None = dataclasses.field(repr=False)
    """Its value and derivative by the score alone."""
    in_kernel: bool = dataclasses.field(compare=False, repr=False)
    is_gated: bool = dataclasses.field(default=False, repr=False)
    is_wide: bool = dataclasses.field(default=False, repr=False)
    """Whether it computes in 64 bits."""
    operand_slopes: ScalarFunction | None = dataclasses.field(default=None, repr=False)
    """Its derivatives by the operands that are floats."""
    scalarized: "Mod | None" = dataclasses.field(default=None, repr=False)
    """If it indexes tables, the same function with those entries as its last operands."""
    lookups: tuple[Lookup, ...] = dataclasses.field(default=(), repr=False)
    """Of a scalarized mod."""
    value_by_rules: ScalarFunction | None = dataclasses.field(default=None, repr=False)
    """If it has derivative rules of its own, the value that they return."""

    @property
    def in_training(self) -> Self:
        """Under `jax.grad` the forward pass must have the scores that the backward pass makes again."""
        scalarized = self.scalarized and self.scalarized.in_training
        return dataclasses.replace(self, value=self.value_by_rules or self.value, scalarized=scalarized)

    @property
    def for_kernels(self) -> "Mod":
        return self.scalarized or self

    def looked_up(
        self, arguments: Sequence[jax.Array], operands: Sequence[Any]
    ) -> tuple[list[jax.Array], dict[str, jax.Array]]:
        """The operands with each table replaced by its entries, and their indices.

        Inside a kernel, a table is a function of the indices.
        """
        values, indices = list(operands), {}
        for lookup in self.lookups:
            place = self.operands.index(lookup.operand)
            (index,) = lookup.index.on_blocks(*arguments, *values[:place])
            values[place] = (
                operands[place](index) if callable(operands[place]) else take(operands[place], index)
            )
            indices[lookup.operand] = index
        return values, indices

    def __call__(self, arguments: Sequence[jax.Array], operands: Sequence[jax.Array]) -> jax.Array:
        """Evaluates it elementwise on ([score,] query position, key position) and its operands' values.

        Each is a scalar or broadcasts to the block's shape, and a table keeps its own axes at the end.
        """
        if self.in_kernel:
            return self.value.on_blocks(*arguments, *operands)[0]
        own_ranks = [aval.ndim for aval in self.value.program.in_avals] + [0] * self.is_gated
        return elementwise.map_elements(
            functools.partial(_on_scalars, self), [*arguments, *operands], own_ranks
        )

    def value_and_slope(
        self, arguments: Sequence[jax.Array], operands: Sequence[jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        """The value and its derivative by the score. Unlike `jax.jvp` of a call, it lowers in a kernel."""
        assert self.in_kernel and self.with_slope is not None
        value, slope = self.with_slope.on_blocks(*arguments, *operands)
        return value, slope

    def for_autodiff(self) -> Self:
        """The same function for use outside kernels, where JAX may differentiate it in any way."""
        return dataclasses.replace(self, in_kernel=False)

    def gated(self, operand: str) -> Self:
        """Like `for_autodiff`, with a last operand of bools. Where it is false, a lookup has no tangent."""
        return dataclasses.replace(self, operands=(*self.operands, operand), in_kernel=False, is_gated=True)

    @property
    def digest(self) -> str:
        """A short name for the function that is the same in every process."""
        text = "\n".join(each.text for each in (self.value, self.with_slope or self.with_tangent) if each)
        return hashlib.sha256(text.encode()).hexdigest()[:8]


def _bind(equation: core.JaxprEqn, arguments: list[Any]) -> Sequence[Any]:
    """A table may be wider than it was traced. Entries are then rounded once they are picked, so that the
    table's gradient is not added up in 16 bits."""

    def as_traced(x: Any, variable: Any) -> Any:
        is_wider = jnp.result_type(x) == jnp.float32 and variable.aval.dtype.itemsize < 4
        return x.astype(variable.aval.dtype) if is_wider else x

    if equation.primitive.name not in elementwise.LOOKUPS:
        arguments = [
            as_traced(x, at) if np.ndim(x) else x for x, at in zip(arguments, equation.invars, strict=True)
        ]
        return bind_varying(equation, arguments)
    return list(map(as_traced, bind_varying(equation, arguments), equation.outvars))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _on_scalars(mod: Mod, *scalars: Any) -> jax.Array:
    return jnp.asarray(mod.value.run(_bind, *scalars[: len(mod.value.jaxpr.invars)])[0])


@_on_scalars.defjvp
def _on_scalars_jvp(mod: Mod, scalars: Any, tangents: Any) -> tuple[Any, Any]:
    if mod.value.program.out_avals[0].dtype == np.bool_:  # A mask_mod.
        return _on_scalars(mod, *scalars), np.zeros((), jax.dtypes.float0)
    if mod.with_tangent is None:
        raise TypeError(f"Attention cannot be differentiated, since its {mod.unsupported_reason}.")
    moving = [tangents[i] for i in floats_among(scalars)]

    def bind(equation: core.JaxprEqn, arguments: list[Any]) -> Sequence[Any]:
        results = _bind(equation, arguments)
        is_lookup = equation.primitive.name in elementwise.LOOKUPS
        if mod.is_gated and is_lookup and any(arguments[0] is x for x in moving):
            return [jnp.where(scalars[-1], x, 0) for x in results]
        return results

    value, tangent = mod.with_tangent.run(bind, *scalars[: len(mod.value.jaxpr.invars)], *moving)
    return value, tangent


def take(table: jax.Array, index: jax.Array) -> jax.Array:
    """From a flat table for each batch element and head. The indices broadcast to the scores' shape."""
    batch, head = (lax.broadcasted_iota(jnp.int32, (*table.shape[:2], 1, 1), axis) for axis in (0, 1))
    return table[:, :, 0, 0].at[batch, head, index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def floats_among(scalars: Sequence[Any]) -> list[int]:
    return [i for i, x in enumerate(scalars) if jnp.issubdtype(x.dtype, jnp.floating)]
