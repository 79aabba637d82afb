"""Reads a mask as an expression of positions and small arrays, however its author spelled it."""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_kernels.analysis.matching.axes import Dim, View, atoms, same_dims, size_of
from pallas_kernels.analysis.matching.expressions import (
    FOLDED,
    Apply,
    Constant,
    Expression,
    Input,
    concrete,
    constant,
    fold,
    inputs_of,
)
from pallas_kernels.analysis.matching.graph import Graph, Node, Value
from pallas_kernels.core.problem import is_symbolic

QUERY, KEY = Input("query"), Input("key")
"""Positions, in int32. Any other `Input` is the number of an operand."""
BOOL, INT32 = np.dtype(bool), np.dtype(np.int32)
LARGEST_OFFSET = 1 << 28
"""Of a constant added to a position, so that sums of a few cannot overflow int32."""
_MOST_STEPS = 400
_OPPOSITES = {"lt": "ge", "ge": "lt", "gt": "le", "le": "gt", "eq": "ne", "ne": "eq"}


class TwoValued(NamedTuple):
    """An array that holds two constants, as masks of 0 and 1 or of 0 and -1e9 do."""

    condition: Expression
    if_false: Any
    if_true: Any


type _Read = Expression | TwoValued


class Reader:
    """Turns views of one score matrix into expressions, and numbers the operands that those need."""

    def __init__(self, query: Dim, key: Dim, group: Dim) -> None:
        self.query, self.key, self.group = query, key, group
        self.operands: list[View] = []
        self._steps_left = 0

    def number(self, view: View) -> int:
        for number, known in enumerate(self.operands):
            if known.value is view.value and same_dims(known.dims, view.dims):
                return number
        self.operands.append(view)
        return len(self.operands) - 1

    def condition(self, view: View) -> Expression:
        """Of an array of bools."""
        self._steps_left = _MOST_STEPS
        return _as_expression(self._read(view, None), BOOL)

    def two_valued(self, view: View) -> TwoValued | None:
        self._steps_left = _MOST_STEPS
        found = self._read(view, None)
        if isinstance(found, Constant):
            return TwoValued(Constant(True, BOOL), found.value, found.value)
        return found if isinstance(found, TwoValued) else None

    def _read(self, view: View, starts: Sequence[int] | None) -> _Read:
        """With `starts`, the view is of a slice that begins there, so it cannot be an operand."""
        self._steps_left -= 1
        found = self._expand(view, starts) if self._steps_left > 0 else None
        if found is not None:
            return found
        if starts is not None:
            raise _SlicedOperandError
        operand = Input(self.number(view))
        return TwoValued(operand, False, True) if view.value.dtype == BOOL else operand

    def _expand(self, view: View, starts: Sequence[int] | None) -> _Read | None:
        value, node = view.value, view.value.node
        if (number := constant(value)) is not None:
            return Constant(number, value.dtype)
        if node is None:
            return self._known_array(view, starts)
        if node.name == "iota":
            place = node.params["dimension"]
            return self._position(view.dims[place], starts[place] if starts else 0, value.dtype)
        if node.name == "slice" and set(node.params["strides"] or [1]) == {1}:
            if is_symbolic(*node.inputs[0].shape):
                return None
            inner = np.add(node.params["start_indices"], starts or 0).tolist()
            try:
                return self._read(View(node.inputs[0], view.dims), inner)
            except _SlicedOperandError:
                return None
        if starts is not None and node.name in ("broadcast_in_dim", "transpose", "reshape", "squeeze"):
            return self._sliced_move(view, starts)
        if earlier := view.operand() if node.name in ("reshard", "stop_gradient") else view.before_move():
            return self._read(earlier, starts)
        if node.name not in FOLDED or (node.name == "select_n" and node.inputs[0].dtype != BOOL):
            return None
        if not all(isinstance(x.dtype, np.dtype) for x in node.inputs):
            return None
        arguments = [self._read(each, _operand_starts(starts, each.value)) for each in view.operands()]
        if (table := _by_truth_table(node, arguments)) is not None:
            return table
        if jnp.issubdtype(value.dtype, jnp.inexact):
            return None
        typed = (_as_expression(x, each.dtype) for x, each in zip(arguments, node.inputs, strict=True))
        step = Apply(node.name, tuple(typed), value.dtype)
        if step.name in _OPPOSITES and not jnp.issubdtype(node.inputs[0].dtype, jnp.integer):
            step = Apply("eq", (step, Constant(True, BOOL)), BOOL)  # With NaN, `~(a < b)` is not `a >= b`.
        return TwoValued(step, False, True) if value.dtype == BOOL else step

    def _sliced_move(self, view: View, starts: Sequence[int]) -> _Read | None:
        source = view.node.inputs[0]
        if view.node.name == "broadcast_in_dim":
            places = list(view.node.params["broadcast_dimensions"])
        elif view.node.name == "transpose":
            places = np.argsort(view.node.params["permutation"]).tolist()
        else:
            long = [place for place, size in enumerate(view.value.shape) if size != 1]
            is_relabelling = [view.value.shape[i] for i in long] == [x for x in source.shape if x != 1]
            if not is_relabelling or view.node.params.get("dimensions") is not None:
                return None
            places = [long.pop(0) if size != 1 else 0 for size in source.shape]
        pairs = list(zip(places, source.shape, strict=True))
        dims = tuple(view.dims[place] if size != 1 else () for place, size in pairs)
        return self._read(View(source, dims), [starts[place] if size != 1 else 0 for place, size in pairs])

    def _position(self, dim: Dim, start: int, dtype: np.dtype) -> Expression | None:
        if dtype not in (np.int32, np.int64) or abs(start) > LARGEST_OFFSET:
            return None
        if not dim:
            return Constant(start, dtype)
        for position, own in ((QUERY, self.query), (KEY, self.key)):
            if atoms(dim) == atoms(own):
                shifted = Apply("add", (position, Constant(start, INT32)), INT32) if start else position
                return shifted if dtype == INT32 else Apply("convert_element_type", (shifted,), dtype)
        return None

    def _known_array(self, view: View, starts: Sequence[int] | None) -> _Read | None:
        """Recognises `np.arange` and `np.tril`, which a trace holds as plain arrays."""
        dims = [atoms(dim) for dim in view.dims if dim]
        query, key = atoms(self.query), atoms(self.key)
        if dims not in ([query], [key], [query, key], [key, query]):
            return None
        sizes = [size_of(dim) for dim in view.dims]
        window = tuple(zip(starts or [0] * len(sizes), sizes, strict=True))
        match _pattern(view.value, window):
            case _Count(start):
                return self._position(dims[0], start, view.value.dtype)
            case _Diagonals(low, high, outside, inside):
                return TwoValued(
                    band(low, high) if dims[0] == query else band(high and -high, low and -low),
                    outside,
                    inside,
                )
        return None


class _SlicedOperandError(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class _Count:
    start: int


@dataclasses.dataclass(frozen=True)
class _Diagonals:
    low: int | None
    high: int | None
    outside: Any
    inside: Any


_patterns: weakref.WeakKeyDictionary[Graph, dict[Any, Any]] = weakref.WeakKeyDictionary()


def _pattern(value: Value, window: tuple[tuple[int, int], ...]) -> _Count | _Diagonals | None:
    """Layers share a mask, which is large, so it is read once."""
    known, key = _patterns.setdefault(value.graph, {}), (id(value.given), window)
    if key not in known:
        array = concrete(value)
        part = tuple(slice(start, start + size) for start, size in window)
        known[key] = None if array is None else _find_pattern(array[part].squeeze())
    return known[key]


def _find_pattern(array: np.ndarray) -> _Count | _Diagonals | None:
    if array.ndim == 1:
        is_count = np.issubdtype(array.dtype, np.signedinteger) and (np.diff(array) == 1).all()
        return _Count(int(array[0])) if is_count else None
    if not np.array_equal(array[1:, 1:], array[:-1, :-1]):
        return None
    diagonals = np.concatenate([array[:0:-1, 0], array[0]])
    inside = diagonals.max()
    (places,) = np.nonzero(diagonals == inside)
    others = np.unique(np.delete(diagonals, places))
    if len(others) > 1 or not len(places) or len(places) != places[-1] - places[0] + 1:
        return None
    low = int(places[0]) + 1 - len(array) if places[0] else None
    high = int(places[-1]) + 1 - len(array) if places[-1] < len(diagonals) - 1 else None
    return _Diagonals(low, high, (others[0] if len(others) else inside).item(), inside.item())


def _operand_starts(starts: Sequence[int] | None, operand: Value) -> list[int] | None:
    if starts is None:
        return None
    return [start if size != 1 else 0 for start, size in zip(starts, operand.shape, strict=False)]


def _by_truth_table(node: Node, arguments: Sequence[_Read]) -> _Read | None:
    """Tries the primitive on every case of its arguments, and finds the condition that its result follows."""
    if not all(isinstance(each, Constant | TwoValued) for each in arguments):
        return None
    conditions = list(dict.fromkeys(each.condition for each in arguments if isinstance(each, TwoValued)))
    cases: dict[Any, list[tuple[bool, ...]]] = {}
    for case in itertools.product((False, True), repeat=len(conditions)):
        truth = dict(zip(conditions, case, strict=True))
        numbers = [_in_case(each, truth) for each in arguments]
        cases.setdefault(fold(node, numbers), []).append(case)
    if any(result != result for result in cases):
        return None
    if len(cases) == 1:
        return Constant(next(iter(cases)), node.output.dtype)
    (rare, rare_cases), (common, _), *others = sorted(cases.items(), key=lambda entry: len(entry[1]))
    if others or len(rare_cases) > 1:
        return None
    terms = [each if holds else negated(each) for each, holds in zip(conditions, rare_cases[0], strict=True)]
    return TwoValued(all_of(terms), common, rare)


def _in_case(argument: Any, truth: dict[Expression, bool]) -> Any:
    if isinstance(argument, Constant):
        return argument.value
    return argument.if_true if truth[argument.condition] else argument.if_false


def _as_expression(found: _Read, dtype: np.dtype) -> Expression:
    if not isinstance(found, TwoValued):
        return found
    if found.if_false == found.if_true:
        return Constant(found.if_true, dtype)
    if dtype == BOOL:
        return found.condition if found.if_true else negated(found.condition)
    cases = Constant(found.if_false, dtype), Constant(found.if_true, dtype)
    return Apply("select_n", (found.condition, *cases), dtype)


def negated(condition: Expression) -> Expression:
    match condition:
        case Constant(value):
            return Constant(not value, BOOL)
        case Apply("not", (inner,)):
            return inner
        case Apply("and" | "or" as name, arguments):
            return Apply("or" if name == "and" else "and", tuple(map(negated, arguments)), BOOL)
        case Apply(name, arguments) if name in _OPPOSITES:
            return Apply(_OPPOSITES[name], arguments, BOOL)
    return Apply("not", (condition,), BOOL)


def all_of(terms: Sequence[Expression]) -> Expression:
    if not terms:
        return Constant(True, BOOL)
    return functools.reduce(lambda first, second: Apply("and", (first, second), BOOL), terms)


def terms_of(condition: Expression) -> Iterator[Expression]:
    """The inverse of `all_of`."""
    if isinstance(condition, Apply) and condition.name == "and":
        for argument in condition.arguments:
            yield from terms_of(argument)
    elif condition != Constant(True, BOOL):
        yield condition


def operands_of(expression: Expression) -> list[int]:
    """The numbers of the operands that it reads, in order."""
    return [name for name in inputs_of(expression) if isinstance(name, int)]


def band(low: int | None, high: int | None) -> Expression:
    """The condition `low <= key - query <= high`, on positions."""
    distance = Apply("sub", (KEY, QUERY), INT32)
    limits = [(name, limit) for name, limit in (("ge", low), ("le", high)) if limit is not None]
    return all_of([Apply(name, (distance, Constant(limit, INT32)), BOOL) for name, limit in limits])
