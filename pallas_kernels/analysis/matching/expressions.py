"""Elementwise arithmetic as hashable trees, and the constants of a program."""

import dataclasses
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.analysis.matching.axes import MOVES, View, is_rounding, same_dims
from pallas_kernels.analysis.matching.graph import Node, Value

FOLDED: Mapping[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "xor")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "abs": np.abs,
    "sign": np.sign,
    "max": np.maximum,
    "min": np.minimum,
    "div": lambda x, y: np.trunc(x / y) if np.issubdtype(x.dtype, np.integer) else x / y,
    "rem": np.fmod,
    "pow": np.power,
    "sqrt": np.sqrt,
    "log": np.log,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": lambda which, *cases: cases[int(which)],
    "convert_element_type": lambda x: x,
    "stop_gradient": lambda x: x,
}
"""The elementwise primitives that are evaluated on constants, in NumPy."""
_DEEPEST = 32
_LAX_NAMES = {"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "not": "bitwise_not"}


@dataclasses.dataclass(frozen=True)
class Constant:
    value: Any
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Input:
    name: str | int


@dataclasses.dataclass(frozen=True)
class Apply:
    name: str
    """Of a primitive, or of a function in `jax.nn` that has a derivative rule."""
    arguments: tuple["Expression", ...]
    dtype: np.dtype | None = None
    """Of the result, where that matters."""


type Expression = Constant | Input | Apply


def inputs_of(expression: Expression) -> Iterator[str | int]:
    if isinstance(expression, Input):
        yield expression.name
    elif isinstance(expression, Apply):
        for argument in expression.arguments:
            yield from inputs_of(argument)


def evaluate(expression: Expression, inputs: Mapping[Any, Any]) -> Any:
    """The inputs are scalars, or have one rank and broadcast together."""
    known: dict[Expression, Any] = {}

    def visit(each: Expression) -> Any:
        if isinstance(each, Constant):
            return np.asarray(each.value, each.dtype)
        if isinstance(each, Input):
            return inputs[each.name]
        if each not in known:
            known[each] = _apply(each, [visit(argument) for argument in each.arguments])
        return known[each]

    return visit(expression)


def _apply(step: Apply, arguments: list[Any]) -> jax.Array:
    if step.name == "convert_element_type":
        return jnp.asarray(arguments[0], step.dtype)
    if step.name == "select_n":
        return jnp.where(arguments[0], arguments[2], arguments[1])
    if step.name == "integer_pow":
        return lax.integer_pow(arguments[0], int(arguments[1]))
    name = _LAX_NAMES.get(step.name, step.name)
    return getattr(lax if hasattr(lax, name) else jax.nn, name)(*arguments)


def fold(node: Node, arguments: Sequence[Any]) -> Any:
    """The result of a primitive of `FOLDED` on Python numbers."""
    arrays = [np.asarray(x, value.dtype) for x, value in zip(arguments, node.inputs, strict=True)]
    with np.errstate(all="ignore"):
        return np.asarray(FOLDED[node.name](*arrays)).astype(node.output.dtype).item()


def concrete(value: Value) -> np.ndarray | None:
    """The array, if it is known while tracing."""
    given = value.given
    if (
        given is None
        or isinstance(given, jax.core.Tracer)
        or not isinstance(value.aval, jax.core.ShapedArray)
    ):
        return None
    if not isinstance(value.dtype, np.dtype) or not getattr(given, "is_fully_addressable", True):
        return None
    return np.asarray(given, value.dtype)


def constant(value: Value, depth: int = _DEEPEST) -> Any:
    """The Python number that every element is, or None if that is not known."""
    if (node := value.node) is None:
        array = concrete(value) if all(size == 1 for size in value.shape) else None
        return None if array is None else array.item()
    if node.name in MOVES or node.name == "reshard":
        return constant(node.inputs[0], depth)
    if node.name not in FOLDED or not depth:
        return None
    arguments = []
    for each in node.inputs:
        arguments.append(constant(each, depth - 1))
        if arguments[-1] is None:
            return None
    return fold(node, arguments)


def is_same(first: View, second: View, depth: int = 4) -> bool:
    """Whether two views are equal but for rounding: one value, or the same arithmetic on the same values."""
    first, second = first.source(is_rounding), second.source(is_rounding)
    if first.value is second.value:
        return same_dims(first.dims, second.dims)
    if (number := constant(first.value)) is not None:
        return number == constant(second.value)
    if not depth or first.value.made_by != second.value.made_by or first.value.made_by not in FOLDED:
        return False
    pairs = zip(first.operands(), second.operands(), strict=True)
    return first.value.dtype == second.value.dtype and all(is_same(*pair, depth - 1) for pair in pairs)
