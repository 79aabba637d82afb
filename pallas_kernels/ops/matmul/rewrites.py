"""Rewrites of an activation's jaxpr, into primitives that every backend lowers and computes quickly."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from pallas_kernels.core import elementwise

_ERFC_SERIES = (
    0.0267918076, -0.0144099053, -0.196099494, 0.256719712, 0.099739576, 0.265251494, 0.279799895, 0.282210338
)  # fmt: skip
"""A least-squares fit of erfc(x) * exp(x^2) / t. Its relative error is under 4e-6 until erfc underflows."""


def _erfc(x: jax.Array) -> jax.Array:
    t = 1 / (1 + 0.5 * abs(x))
    series: Any = _ERFC_SERIES[0]
    for term in _ERFC_SERIES[1:]:
        series = series * t + term
    tail = t * series * lax.exp2(-math.log2(math.e) * x * x)
    return lax.select(x < 0, 2 - tail, tail)


def _erf(x: jax.Array) -> jax.Array:
    # Near zero the subtraction would cancel, and five terms of the series are good to 1e-6.
    square = x * x
    series = 1.1283791671 * x * (1 - square * (1 / 3 - square * (1 / 10 - square * (1 / 42 - square / 216))))
    return lax.select(abs(x) < 1 / 2, series, 1 - _erfc(x))


def _expm1(x: jax.Array) -> jax.Array:
    return lax.select(abs(x) < 1 / 32, x * (1 + x * (1 / 2 + x * (1 / 6 + x / 24))), jnp.exp(x) - 1)


_REWRITTEN = {"erf": _erf, "erfc": _erfc, "expm1": _expm1}
"""What the exact GELU and the ELUs need, in primitives that every backend lowers."""


def bind_special(equation: core.JaxprEqn, arguments: list[Any]) -> Sequence[Any]:
    rewritten = _REWRITTEN.get(equation.primitive.name)
    return elementwise.bind(equation, arguments) if rewritten is None else [rewritten(*arguments)]


def tanh_to_logistic(otherwise: elementwise.Apply = elementwise.bind) -> elementwise.Apply:
    """Rewrites GELU's `1 + tanh(x)` as `2 * logistic(2x)`, which is cheaper and does not cancel.

    Each 2 joins a constant factor beside it, if there is one. The result serves one pass over one jaxpr.
    """
    multiples: dict[Any, tuple[float, jax.Array]] = {}
    logistics: dict[Any, jax.Array] = {}  # For each tanh(x), logistic(2x).
    halves: dict[Any, jax.Array] = {}  # The same, for each 1 + tanh(x).

    def bind(equation: core.JaxprEqn, arguments: list[Any]) -> Sequence[Any]:
        name, result = equation.primitive.name, equation.outvars[0]
        literals = [atom.val for atom in equation.invars if isinstance(atom, core.Literal)]
        pairs = zip(equation.invars, arguments, strict=True)
        variables = [pair for pair in pairs if not isinstance(pair[0], core.Literal)]
        if not variables:
            return otherwise(equation, arguments)
        variable, value = variables[0]
        if name == "tanh":
            factor, base = multiples.get(variable, (1.0, value))
            logistics[result] = lax.logistic(2 * factor * base)
        elif name == "add" and literals == [1] and variable in logistics:
            halves[result] = logistics[variable]
            return [2 * halves[result]]
        elif name == "mul" and literals == [0.5] and variable in halves:
            return [halves[variable]]
        elif name == "mul" and literals and value.dtype == jnp.float32:
            multiples[result] = float(literals[0]), value
        return otherwise(equation, arguments)

    return bind
