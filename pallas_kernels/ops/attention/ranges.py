"""Bounds on the integers of a traced mod, which tell whether a kernel may compute them in 32 bits."""

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

type Range = tuple[int, int]
"""The lowest and the highest value."""

_MONOTONIC: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "min": min,
    "max": max,
}
"""In each argument, so their extremes lie at the ends of the ranges."""
_PICK_FROM_FIRST = frozenset(
    {"convert_element_type", "copy", "stop_gradient", "reshape", "squeeze", "transpose", "broadcast_in_dim"}
    | {"slice", "dynamic_slice", "gather", "reduce_min", "reduce_max"}
)


class Ranges:
    """Of the integers and bools of a program that has no calls. In doubt, a range is that of the dtype."""

    def __init__(self, program: core.ClosedJaxpr, inputs: Mapping[core.Var, Range]) -> None:
        self._known: dict[Any, Range] = dict(inputs)
        for variable, value in zip(program.jaxpr.constvars, program.consts, strict=True):
            if _is_integer(variable) and not isinstance(value, jax.core.Tracer) and np.size(value):
                self._known[variable] = _range_of(value)
        for equation in program.jaxpr.eqns:
            result: Any = equation.outvars[0]
            found = self._infer(equation) if _is_integer(result) else None
            if found and _is_within(found, result.aval.dtype):  # If not, it may have wrapped around.
                self._known[result] = found

    def __getitem__(self, atom: Any) -> Range:
        if isinstance(atom, core.Literal):
            return _range_of(atom.val)
        return self._known.get(atom) or _limits(atom.aval.dtype)

    def fits(self, atom: Any, dtype: np.dtype) -> bool:
        return _is_within(self[atom], dtype)

    def _infer(self, equation: core.JaxprEqn) -> Range | None:
        name, atoms = equation.primitive.name, equation.invars
        sized: Any = (atoms or equation.outvars)[0].aval
        if name in ("iota", "argmin", "argmax"):
            return (0, sized.size) if isinstance(sized.size, int) else None
        if not all(map(_is_integer, atoms)):
            return None
        ranges = [self[atom] for atom in atoms]
        if name in _MONOTONIC:
            return _hull(itertools.starmap(_MONOTONIC[name], itertools.product(*ranges)))
        if name in _PICK_FROM_FIRST:
            return None if equation.params.get("mode") == lax.GatherScatterMode.FILL_OR_DROP else ranges[0]
        if name in ("select_n", "clamp", "concatenate"):
            return _hull(itertools.chain(*ranges))
        largest = [max(map(abs, each)) for each in ranges]
        if name == "div" and ranges[1][0] > 0:
            bound = largest[0] // ranges[1][0]
        elif name == "rem" and ranges[1][0] > 0:
            bound = largest[1]
        elif name in ("abs", "div", "rem", "shift_right_arithmetic"):
            bound = max(largest[0], 1)  # XLA's quotient by zero is -1.
        elif name in ("and", "or", "xor", "not"):
            bound = 1 << max(largest).bit_length()
        elif name in ("reduce_sum", "cumsum") and isinstance(sized.size, int):
            bound = largest[0] * sized.size
        else:
            return (-1, 1) if name == "sign" else None
        return -bound, bound


def _is_integer(atom: Any) -> bool:
    return atom.aval.dtype == np.bool_ or jnp.issubdtype(atom.aval.dtype, jnp.integer)


def _range_of(value: Any) -> Range:
    return int(np.asarray(value).min()), int(np.asarray(value).max())


def _hull(values: Iterable[int]) -> Range:
    ordered = sorted(values)
    return ordered[0], ordered[-1]


def _limits(dtype: np.dtype) -> Range:
    return (0, 1) if dtype == np.bool_ else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)


def _is_within(found: Range, dtype: np.dtype) -> bool:
    low, high = _limits(dtype)
    return low <= found[0] and found[1] <= high
