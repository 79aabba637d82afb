"""A user's `score_mod` or `mask_mod`, traced once into a form that a kernel can evaluate on a block."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import partial_eval

from pallas_kernels.attention import elementwise
from pallas_kernels.dispatch.interface import Arrays

_INDEX = jax.ShapeDtypeStruct((), np.int32)


@dataclasses.dataclass(frozen=True)
class Mod:
    """What is left of the function once all that depends on only batch and head has been computed outside.

    Those values arrive as side operands, so a kernel never indexes a table by batch or head, and neither
    `vmap` nor sharding can change them. Mods compare by their text, so equal layers share a kernel.
    """

    text: str = dataclasses.field(repr=False)
    operands: tuple[str, ...]
    """The side operands that it reads."""
    obstacle: str | None
    """Why it is not elementwise arithmetic on scalars, which is all that a Pallas kernel can lower."""
    program: core.ClosedJaxpr = dataclasses.field(compare=False, repr=False)
    """On scalars, with the user's custom derivatives intact."""
    inlined: core.ClosedJaxpr | None = dataclasses.field(compare=False, repr=False)
    """The same without calls, for kernels. None where there is an obstacle."""
    inlined_with_slope: core.ClosedJaxpr | None = dataclasses.field(compare=False, repr=False)

    def __call__(self, arguments: Sequence[jax.Array], operands: Sequence[jax.Array]) -> jax.Array:
        """Evaluates it elementwise on ([score,] query position, key position) and its operands' values.

        Each is a scalar or broadcasts to the block's shape, and a table keeps its own axes at the end.
        """
        if self.inlined is None:
            return self._map(self._on_scalars, [*arguments, *operands])
        return _on_blocks(self.inlined, [*arguments, *operands])[0]

    def value_and_slope(
        self, arguments: Sequence[jax.Array], operands: Sequence[jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        """The value and its derivative by the score. Unlike `jax.jvp` of a call, it lowers in a kernel."""
        if self.inlined_with_slope is None:
            return self._map(jax.value_and_grad(self._on_scalars), [*arguments, *operands])
        value, slope = _on_blocks(self.inlined_with_slope, [*arguments, *operands])
        return value, slope

    def for_autodiff(self) -> Self:
        """The same function for use outside kernels, where JAX may differentiate it in any way."""
        return dataclasses.replace(self, inlined=None, inlined_with_slope=None)

    @property
    def digest(self) -> str:
        """A short name for the function that is the same in every process."""
        return hashlib.sha256(self.text.encode()).hexdigest()[:8]

    def _on_scalars(self, *scalars: Any) -> jax.Array:
        return elementwise.run(self.program, elementwise.bind, *scalars)[0]

    def _map(self, function: Callable[..., Any], values: Sequence[jax.Array]) -> Any:
        return elementwise.map_elements(function, values, [aval.ndim for aval in self.program.in_avals])


def trace_score_mod(
    function: Callable[..., Any], batch: int, heads: int, dtype: np.dtype
) -> tuple[Mod, Arrays]:
    """Splits `function(score, batch, head, q_index, kv_index)` into a `Mod` and its operands."""
    return _trace("score_mod", function, [jax.ShapeDtypeStruct((), dtype)], batch, heads)


def trace_mask_mod(function: Callable[..., Any], batch: int, heads: int) -> tuple[Mod, Arrays]:
    """Splits `function(batch, head, q_index, kv_index)` into a `Mod` and its operands."""
    mod, operands = _trace("mask_mod", function, [], batch, heads)
    return mod, lax.stop_gradient(operands)


def _trace(
    name: str, function: Callable[..., Any], score: list[jax.ShapeDtypeStruct], batch: int, heads: int
) -> tuple[Mod, Arrays]:
    whole = _trace_whole(name, function, score)
    *score_variable, batch_variable, head_variable, query_variable, key_variable = whole.jaxpr.invars
    per_score = [*score_variable, query_variable, key_variable]
    split = _Split(whole.jaxpr, per_score)

    def outside(batch_index: jax.Array, head_index: jax.Array) -> list[jax.Array]:
        values = dict(zip(whole.jaxpr.constvars, whole.consts, strict=True))
        values |= {batch_variable: batch_index, head_variable: head_index}
        values = elementwise.run_equations(split.outside, values, elementwise.bind)
        return [_to_operand(jnp.asarray(values[variable])) for variable in split.crossing]

    def inside(*scalars: jax.Array) -> jax.Array:
        values = dict(zip([*per_score, *split.crossing], scalars, strict=True))
        values |= {variable: _from_operand(values[variable], variable.aval) for variable in split.crossing}
        values = elementwise.run_equations(split.inside, values, elementwise.bind_on_one_device)
        return elementwise.read(values, whole.jaxpr.outvars[0])

    by_batch = [0 if batch_variable in split.sources[variable] else None for variable in split.crossing]
    by_head = [0 if head_variable in split.sources[variable] else None for variable in split.crossing]
    over_heads = jax.vmap(outside, (None, 0), out_axes=by_head)
    values = jax.vmap(over_heads, (0, None), out_axes=by_batch)(
        lax.iota(np.int32, batch), lax.iota(np.int32, heads)
    )
    operands = {}
    for index, value in enumerate(values):
        axes = (by_batch[index], by_head[index], None, None)
        operands[f"{name}_{index}"] = lax.expand_dims(value, [i for i, by in enumerate(axes) if by is None])
    tables = [jax.ShapeDtypeStruct(x.shape[4:], x.dtype) for x in operands.values()]
    return _build(name, inside, [*score, _INDEX, _INDEX, *tables], tuple(operands)), operands


def _trace_whole(
    name: str, function: Callable[..., Any], score: list[jax.ShapeDtypeStruct]
) -> core.ClosedJaxpr:
    """The user's function on scalars, checked, with jitted calls inlined and dead code removed."""
    parameters = f"({'score, ' * len(score)}batch, head, q_index, kv_index)"
    if not callable(function):
        raise TypeError(f"{name} must be a function of {parameters}, but got {function!r}.")
    scalars = [*score, *[_INDEX] * 4]
    try:
        traced, result = jax.make_jaxpr(function, return_shape=True)(*scalars)
    except TypeError as error:
        raise TypeError(
            f"{name} is called with traced scalars {parameters}, and failed. Use jnp.where, & and | in place"
            f" of if, and, or; and index jnp arrays, not NumPy's. The error was: {error}"
        ) from error
    kind, wanted = (jnp.number, "one number") if score else (jnp.bool_, "one bool")
    if getattr(result, "shape", None) != () or not jnp.issubdtype(result.dtype, kind):
        raise TypeError(f"{name} must return {wanted} for scalars {parameters}, but returned {result}.")

    def inlined(*scalars: jax.Array) -> jax.Array:
        (value,) = elementwise.run(traced, elementwise.bind, *scalars)
        return jnp.asarray(value, score[0].dtype if score else jnp.bool_)

    return _trace_live(inlined, scalars)


def _trace_live(function: Callable[..., Any], scalars: Sequence[jax.ShapeDtypeStruct]) -> core.ClosedJaxpr:
    traced = jax.make_jaxpr(function)(*scalars)
    live, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)
    return core.ClosedJaxpr(live, traced.consts)


class _Split:
    """Sorts equations into those to run once per batch and head, and those to run for every score."""

    def __init__(self, jaxpr: core.Jaxpr, per_score: Sequence[core.Var]) -> None:
        self.sources = {variable: {variable} for variable in (*jaxpr.constvars, *jaxpr.invars)}
        """The inputs that each variable depends on."""
        self.outside: list[core.JaxprEqn] = []
        self.inside: list[core.JaxprEqn] = []
        known_inside = set(per_score)
        for equation in jaxpr.eqns:
            inputs = _variables(equation.invars)
            sources = set().union(*(self.sources[variable] for variable in inputs))
            self.sources.update(dict.fromkeys(equation.outvars, sources))
            is_per_score = not sources.isdisjoint(per_score)
            # Arithmetic on literals goes to both sides, so that a division by a constant stays one.
            is_literal = known_inside.issuperset(inputs) and elementwise.obstacle(equation) is None
            if not is_per_score:
                self.outside.append(equation)
            if is_per_score or is_literal:
                self.inside.append(equation)
                known_inside.update(equation.outvars)
        read = _variables([*(atom for equation in self.inside for atom in equation.invars), *jaxpr.outvars])
        self.crossing = [variable for variable in dict.fromkeys(read) if variable not in known_inside]
        """What the inside reads of the outside's results."""


def _variables(atoms: Sequence[Any]) -> list[core.Var]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def _to_operand(value: jax.Array) -> jax.Array:
    """Kernels load whole words, so a bool travels as an integer."""
    return value.astype(jnp.int32) if value.dtype == jnp.bool_ and not value.shape else value


def _from_operand(value: jax.Array, original: Any) -> jax.Array:
    return value if value.dtype == original.dtype else value != 0


def _build(
    name: str,
    function: Callable[..., Any],
    scalars: Sequence[jax.ShapeDtypeStruct],
    operands: tuple[str, ...],
) -> Mod:
    program = _trace_live(function, scalars)
    inlined, with_slope = _inline(program, scalars), None
    obstacles = [*_obstacles(inlined, len(operands))]
    if name == "score_mod":
        try:
            with_slope = _inline(_trace_live(jax.value_and_grad(function), scalars), scalars)
            obstacles += _obstacles(with_slope, len(operands))
        except (TypeError, ValueError, NotImplementedError):
            obstacles.append("has no reverse-mode derivative")  # It still runs forward, on "xla".
    text = "\n".join([*_describe(inlined), *(_describe(with_slope) if with_slope else ())])
    if obstacles:
        return Mod(text, operands, f"{name} {obstacles[0]}", program, None, None)
    return Mod(text, operands, None, program, inlined, with_slope)


def _obstacles(program: core.ClosedJaxpr, operand_count: int) -> Iterator[str]:
    if any(aval.shape for aval in program.in_avals):
        yield "looks up a table by position"
    yield from filter(None, map(elementwise.obstacle, program.eqns))
    _, is_read = partial_eval.dce_jaxpr(program.jaxpr, [True] * len(program.out_avals))
    if not any(is_read[: len(is_read) - operand_count]):  # Mosaic GPU has no layout for such a block.
        yield "is the same for every query and key"


def _inline(program: core.ClosedJaxpr, scalars: Sequence[jax.ShapeDtypeStruct]) -> core.ClosedJaxpr:
    return _trace_live(functools.partial(elementwise.run, program, elementwise.bind_without_calls), scalars)


def _describe(program: core.ClosedJaxpr) -> Iterator[str]:
    """The program's text, then the arrays inside it, which that text leaves out."""
    yield str(program.jaxpr)
    pending = [program]
    while pending:
        current = pending.pop()
        literals = [
            atom.val
            for equation in current.eqns
            for atom in equation.invars
            if isinstance(atom, core.Literal) and np.ndim(atom.val)
        ]
        for array in (*getattr(current, "consts", ()), *literals):
            yield hashlib.sha256(np.asarray(array).tobytes()).hexdigest()
        for equation in current.eqns:
            pending += [x for x in jax.tree.leaves(equation.params) if isinstance(x, core.ClosedJaxpr)]


def _on_blocks(program: core.ClosedJaxpr, values: Sequence[jax.Array]) -> list[jax.Array]:
    shape = jnp.broadcast_shapes(*map(jnp.shape, values))
    return [jnp.broadcast_to(x, shape) for x in elementwise.run(program, elementwise.bind_on_blocks, *values)]
