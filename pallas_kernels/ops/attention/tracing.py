"""Traces a user's function on scalars, and splits it into a `Mod` and the operands that it reads."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from pallas_kernels.core import elementwise
from pallas_kernels.core.problem import Arrays
from pallas_kernels.core.scalar_function import ScalarFunction
from pallas_kernels.dispatch.sharding import gathered
from pallas_kernels.ops.attention import scalarize
from pallas_kernels.ops.attention.linearity import has_slopes
from pallas_kernels.ops.attention.mods import By, Lookup, Mod, floats_among
from pallas_kernels.ops.attention.ranges import Ranges

_INDEX = jax.ShapeDtypeStruct((), np.int32)
_FURTHEST = 1 << 29
"""No position is larger, with its offset."""
_NARROWER = {np.dtype(f"{kind}64"): np.dtype(f"{kind}32") for kind in ("float", "int", "uint")}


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
    is_wide = any(x.dtype == np.float64 for x in score) or _needs_64_bits(whole)
    constants = [gathered(x, range(np.ndim(x))) for x in whole.consts]

    def outside(batch_index: jax.Array, head_index: jax.Array) -> list[jax.Array]:
        values = dict(zip(whole.jaxpr.constvars, constants, strict=True))
        values |= {batch_variable: batch_index, head_variable: head_index}
        values = elementwise.run_equations(split.outside, values, elementwise.bind)
        return [_to_operand(jnp.asarray(values[variable]), is_wide) for variable in split.crossing]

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
    scalars = [*score, _INDEX, _INDEX, *tables]
    mod = _build(name, inside, scalars, tuple(operands), is_wide=is_wide)
    if any(table.shape for table in tables) and not is_wide:
        with contextlib.suppress(scalarize.NotScalarError):
            mod = dataclasses.replace(mod, scalarized=_scalarized(name, inside, scalars, tuple(operands)))
    return mod, operands


def _trace_whole(
    name: str, function: Callable[..., Any], score: list[jax.ShapeDtypeStruct]
) -> core.ClosedJaxpr:
    """The user's function on scalars, checked, with jitted calls inlined and dead code removed."""
    parameters = f"({'score, ' * len(score)}batch, head, q_index, kv_index)"
    if not callable(function):
        raise TypeError(f"{name} must be a function of {parameters}, but got {function!r}.")
    scalars = [*score, *[_INDEX] * 4]
    try:
        # JAX remembers a trace by the function's identity, but what the function reads may have changed.
        traced, result = jax.make_jaxpr(lambda *scalars: function(*scalars), return_shape=True)(*scalars)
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

    return ScalarFunction.trace(inlined, scalars).without_dead_code().program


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
            is_literal = known_inside.issuperset(inputs) and elementwise.unsupported_reason(equation) is None
            if not is_per_score:
                self.outside.append(equation)
            if is_per_score or is_literal:
                self.inside.append(equation)
                known_inside.update(equation.outvars)
        read = _variables([*(atom for equation in self.inside for atom in equation.invars), *jaxpr.outvars])
        self.crossing = [variable for variable in dict.fromkeys(read) if variable not in known_inside]
        """What the inside reads of the outside's results."""


def _needs_64_bits(whole: core.ClosedJaxpr) -> bool:
    """Whether 32 bits could change what it computes for each score, as with long ids or timestamps.

    Single floats may be rounded if they are Python's own, or if they meet a float32 score, as a slope does.
    """
    if not jax.enable_x64.value:
        return False
    flat = ScalarFunction(whole).inlined()
    *score, batch, head, query, key = flat.jaxpr.invars
    split = _Split(flat.jaxpr, [*score, query, key])
    ranges = Ranges(flat.program, dict.fromkeys((batch, head, query, key), (-_FURTHEST, _FURTHEST)))

    def is_wide(atom: Any) -> bool:
        dtype = atom.aval.dtype
        if dtype != np.float64:
            return dtype in _NARROWER and not ranges.fits(atom, _NARROWER[dtype])
        return atom in split.crossing and bool(atom.aval.shape or not (score or atom.aval.weak_type))

    def widens_data(cast: core.JaxprEqn) -> bool:
        """From integers that may be larger than any position, to float64 by name."""
        source: Any = cast.invars[0]
        is_named = cast.params["new_dtype"] == np.float64 and not cast.params["weak_type"]
        is_integer = jnp.issubdtype(source.aval.dtype, jnp.integer)
        return is_named and is_integer and max(map(abs, ranges[source])) > 2 * _FURTHEST

    atoms = (atom for equation in split.inside for atom in (*equation.invars, *equation.outvars))
    casts = (equation for equation in split.inside if equation.primitive.name == "convert_element_type")
    return any(map(is_wide, atoms)) or any(map(widens_data, casts))


def _variables(atoms: Sequence[Any]) -> list[core.Var]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def _to_operand(value: jax.Array, is_wide: bool) -> jax.Array:
    """Kernels load whole words, so a bool travels as an integer."""
    if value.dtype == jnp.bool_ and not value.shape:
        return value.astype(jnp.int32)
    return value if is_wide else _narrowed(value)


def _from_operand(value: jax.Array, original: Any) -> jax.Array:
    return value if value.dtype == original.dtype else value.astype(original.dtype)


def _narrowed(value: Any) -> Any:
    return value.astype(_NARROWER[value.dtype]) if value.dtype in _NARROWER else value


def _bind_in_32_bits(equation: core.JaxprEqn, arguments: list[Any]) -> Sequence[Any]:
    """Under x64, Python's numbers would drag a mod into 64 bits, which no kernel has."""
    dtypes = {name: _NARROWER.get(x, x) for name, x in equation.params.items() if isinstance(x, np.dtype)}
    return elementwise.bind(
        equation.replace(params=equation.params | dtypes), list(map(_narrowed, arguments))
    )


def _build(
    name: str,
    function: Callable[..., Any],
    scalars: Sequence[jax.ShapeDtypeStruct],
    operands: tuple[str, ...],
    lookups: tuple[Lookup, ...] = (),
    *,
    is_wide: bool = False,
) -> Mod:
    inline = functools.partial(_inline, is_wide=is_wide)
    # A vector of one token is a scalar, which only a mask may be.
    spread = {x.operand for x in lookups if x.by in ("distance", "both") or name == "mask_mod"}
    varies = [True] * (len(scalars) - len(operands)) + [operand in spread for operand in operands]
    value, with_tangent, with_slope, operand_slopes = inline(function, scalars), None, None, None
    reasons = [
        "needs 64 bits; make its arrays and indices 32-bit" if is_wide else None,
        _unsupported_reason(value, varies),
        *(x.index.unsupported_reason for x in lookups if x.by == "both"),
    ]
    reason = next(filter(None, reasons), None)
    traced = ScalarFunction.trace(function, scalars)
    has_rules = name == "score_mod" and traced.has_rules
    by_rules = inline(lambda *values: jax.vjp(function, *values)[0], scalars) if has_rules else None
    if has_rules and traced.uses("custom_vjp_call") and not has_slopes(function, scalars):
        reason = "has a custom_vjp that is not linear in its cotangent"
    elif name == "score_mod":
        floats = floats_among(scalars)
        tangents = [scalars[i] for i in floats]
        jvp = functools.partial(_jvp, function, len(scalars))
        with_tangent = inline(jvp, [*scalars, *tangents], is_transposed=True)
        if reason is None:
            with_slope = inline(jax.value_and_grad(function), scalars)
            reason = _unsupported_reason(with_slope, varies)
            operand_slopes = inline(jax.grad(function, floats[1:]), scalars) if floats[1:] else None
    reason = reason and f"{name} {reason}"
    return Mod(
        operands,
        reason,
        value,
        with_tangent,
        with_slope,
        not reason,
        operand_slopes=operand_slopes,
        lookups=lookups,
        is_wide=is_wide,
        value_by_rules=by_rules,
    )


def _scalarized(
    name: str, function: Callable[..., Any], inputs: Sequence[jax.ShapeDtypeStruct], operands: tuple[str, ...]
) -> Mod:
    """Takes the tables out of the operands, and puts each entry that the function reads at their end."""
    whole, first_operand = ScalarFunction.trace(function, inputs), len(inputs) - len(operands)
    scalars = [x for x in inputs if not x.shape]
    names = [operand for operand, x in zip(operands, inputs[first_operand:], strict=True) if not x.shape]
    known = len(scalars)

    def run(*values: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        """The result, and the index of each lookup. Entries that `values` lacks are zeros."""
        indices, entries = [], iter(values[known:])
        read.clear()

        def look_up(number: int, index: jax.Array, dtype: np.dtype) -> jax.Array:
            indices.append(index)
            read.append((operands[number - first_operand], dtype))
            return next(entries, jnp.zeros((), dtype))

        return scalarize.evaluate(whole, look_up, values[:known]), indices

    read: list[tuple[str, np.dtype]] = []
    jax.eval_shape(run, *scalars)
    kinds: list[By] = ["both", "query", "key"][-first_operand:] + ["head"] * len(names)  # type: ignore[assignment]
    lookups = []
    for number, (table, dtype) in enumerate(list(read)):
        index = _inline(lambda *values: run(*values)[1][number], scalars)  # noqa: B023
        by = _depends_on(index, kinds)
        kinds.append("both" if by == "distance" and name == "mask_mod" else by)
        lookups.append(Lookup(f"{table}_{number}", table, index, kinds[-1]))
        scalars.append(jax.ShapeDtypeStruct((), dtype))
    names += [lookup.operand for lookup in lookups]
    return _build(name, lambda *values: run(*values)[0], scalars, tuple(names), tuple(lookups))


def _depends_on(index: ScalarFunction, inputs: Sequence[By]) -> By:
    """`inputs` says that of the score, both positions and the operands."""
    read = set(itertools.compress(inputs, index.inputs_read(0))) - {"head"}
    if len(read) <= 1:
        return read.pop() if read else "head"
    # What each value gains when both positions move on by one, or NaN where that is not a constant.
    gains = [0 if by in ("head", "distance") else math.nan for by in inputs]
    gains[inputs.index("query")] = gains[inputs.index("key")] = 1
    known = dict(zip(index.jaxpr.invars, gains, strict=True))
    for equation in index.jaxpr.eqns:
        name, atoms = equation.primitive.name, equation.invars
        terms = [0 if isinstance(x, core.Literal) else known.get(x, 0) for x in atoms]
        factors = [x.val for x in atoms if isinstance(x, core.Literal)]
        signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "convert_element_type": (1,)}.get(name)
        signs = (factors[0],) * 2 if name == "mul" and factors else signs
        gain = math.nan if any(terms) else 0
        if signs and equation.outvars[0].aval.dtype == np.int32:  # type: ignore[attr-defined]
            gain = sum(float(sign) * term for sign, term in zip(signs, terms, strict=True))
        known |= dict.fromkeys(equation.outvars, gain)
    return "distance" if known[index.jaxpr.outvars[0]] == 0 else "both"  # type: ignore[index]


def _jvp(function: Callable[..., Any], count: int, *scalars_and_tangents: jax.Array) -> Any:
    scalars, tangents = scalars_and_tangents[:count], scalars_and_tangents[count:]

    def of_floats(*floats: jax.Array) -> jax.Array:
        replaced = dict(zip(floats_among(scalars), floats, strict=True))
        return function(*(replaced.get(i, x) for i, x in enumerate(scalars)))

    floats = tuple(scalars[i] for i in floats_among(scalars))
    if not ScalarFunction.trace(functools.partial(jax.jvp, of_floats), [floats, tangents]).uses("custom_lin"):
        return jax.jvp(of_floats, floats, tangents)
    # A `custom_vjp` has no forward mode.
    value, gradients = jax.value_and_grad(of_floats, range(len(floats)))(*floats)
    return value, sum(jnp.sum(x * y).astype(value.dtype) for x, y in zip(gradients, tangents, strict=True))


def _unsupported_reason(function: ScalarFunction, varies: Sequence[bool]) -> str | None:
    if any(aval.shape for aval in function.program.in_avals):
        return "computes with arrays, not single entries of them"
    is_read = function.inputs_read(*range(len(function.jaxpr.outvars)))
    is_uniform = not any(itertools.compress(is_read, varies))  # Mosaic GPU has no layout for that.
    return function.unsupported_reason or ("is the same for every query and key" if is_uniform else None)


def _inline(
    function: Callable[..., Any],
    scalars: Sequence[jax.ShapeDtypeStruct],
    *,
    is_wide: bool = False,
    is_transposed: bool = False,
) -> ScalarFunction:
    inlined = ScalarFunction.trace(function, scalars).inlined(is_transposed=is_transposed)
    if jax.enable_x64.value and not is_wide:
        return inlined.rewritten(_bind_in_32_bits).without_dead_code()
    return inlined
