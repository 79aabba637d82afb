"""Sorts the terms of a mask into the arguments of `flash_attention` that skip most and store least."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_kernels.analysis.matching.axes import View, atoms, size_of
from pallas_kernels.analysis.matching.conditions import (
    KEY,
    LARGEST_OFFSET,
    QUERY,
    Reader,
    operands_of,
    terms_of,
)
from pallas_kernels.analysis.matching.expressions import Apply, Constant, Expression, Input, inputs_of


@dataclasses.dataclass(frozen=True)
class Visibility:
    """A query sees a key if all of these allow it. Integers that name arrays are numbers of operands."""

    low: int | None = None
    high: int | None = None
    """Bounds on the key's position less the query's."""
    segments: tuple[int, int] | None = None
    """The queries' ids and the keys'."""
    length: tuple[int, int] | None = None
    """An operand and a constant, whose sum is the number of keys."""
    by_position: tuple[Expression, ...] = ()
    """Terms of the positions, and of operands that are constant within a head."""
    by_row: tuple[Expression, ...] = ()
    """Terms that hide a whole row or nothing."""
    dense: tuple[Expression, ...] = ()
    may_hide_rows: bool = False
    """Whether the terms other than `by_row` may leave a query without keys."""

    def describe(self) -> Iterator[str]:
        if self.high is not None:
            yield "causal" if self.low is None else "a window"
        elif self.low is not None:
            yield "a window"
        parts = {
            "segments": self.segments,
            "lengths": self.length,
            "a mask of positions": self.by_position,
            "hidden rows": self.by_row,
            "a mask array": self.dense,
        }
        yield from (name for name, part in parts.items() if part)


def classify(conditions: Sequence[Expression], reader: Reader) -> Visibility:
    queries, keys = size_of(reader.query), size_of(reader.key)
    low, high = 1 - queries, keys - 1
    last = {QUERY: queries - 1, KEY: keys - 1}
    found = Visibility()
    for term in dict.fromkeys(term for condition in conditions for term in terms_of(condition)):
        operands = [reader.operands[number] for number in operands_of(term)]
        weights, limit = _as_bound(term, reader) or ({}, 0)
        if weights and all(each in last for each in weights):
            most = sum(max(weight * last[each], 0) for each, weight in weights.items())
            if most <= limit:  # Such as `key >= 0`, which always holds.
                continue
        if weights in ({KEY: 1, QUERY: -1}, {KEY: 1} if queries == 1 else None):
            high = min(high, limit)
        elif weights in ({KEY: -1, QUERY: 1}, {KEY: -1} if queries == 1 else None):
            low = max(low, -limit)
        elif KEY.name not in inputs_of(term) and not any(x.depends_on(reader.key) for x in operands):
            found = dataclasses.replace(found, by_row=(*found.by_row, term))
        elif not found.segments and (segments := _as_segments(term, reader)):
            found = dataclasses.replace(found, segments=segments)
        elif any(x.depends_on(reader.query, reader.key) or not _fits_kernels(x) for x in operands):
            found = dataclasses.replace(found, dense=(*found.dense, term))
        elif not found.length and (length := _as_length(weights, limit, reader)):
            found = dataclasses.replace(found, length=length)
        else:
            found = dataclasses.replace(found, by_position=(*found.by_position, term))
    if low > high:
        return dataclasses.replace(
            found, by_row=(*found.by_row, Constant(False, np.dtype(bool))), may_hide_rows=True
        )
    if found.segments:  # A query is in its own segment.
        sees_a_key = low <= 0 <= high and _is_self_comparison(found.segments, reader)
    else:
        sees_a_key = high >= 0 and low + queries <= keys
    return dataclasses.replace(
        found,
        low=None if low == 1 - queries else low,
        high=None if high == keys - 1 else high,
        may_hide_rows=not sees_a_key or bool(found.length or found.by_position or found.dense),
    )


def _fits_kernels(operand: View) -> bool:
    return operand.value.dtype.itemsize <= 4 and not jnp.issubdtype(operand.value.dtype, jnp.inexact)


def _as_bound(term: Expression, reader: Reader) -> tuple[dict[Input, int], int] | None:
    """Reads a comparison as: a weighted sum of inputs is at most a constant."""
    if not isinstance(term, Apply) or term.name not in ("lt", "le", "gt", "ge"):
        return None
    smaller, larger = term.arguments if term.name[0] == "l" else term.arguments[::-1]
    weights: collections.Counter[Input | None] = collections.Counter()

    def add(each: Expression, sign: int) -> bool:
        """Unsigned and narrow integers wrap, so their arithmetic is not linear."""
        if _dtype(each, reader) not in (np.int32, np.int64):
            return False
        match each:
            case Constant(value):
                weights[None] += sign * value
                return abs(value) <= LARGEST_OFFSET
            case Input():
                weights[each] += sign
                return True
            case Apply("add" | "sub" as name, (first, second)):
                return add(first, sign) and add(second, sign if name == "add" else -sign)
            case Apply("neg", (inner,)):
                return add(inner, -sign)
            case Apply("convert_element_type", (inner,)) if not _is_operand(inner):
                return add(inner, sign)
        return False

    if not (add(smaller, 1) and add(larger, -1)):
        return None
    limit = -weights.pop(None, 0) - (term.name[1] == "t")
    if abs(limit) > LARGEST_OFFSET:
        return None
    return {each: weight for each, weight in weights.items() if each and weight}, limit


def _dtype(expression: Expression, reader: Reader) -> Any:
    if not isinstance(expression, Input):
        return expression.dtype
    return reader.operands[expression.name].value.dtype if isinstance(expression.name, int) else np.int32


def _is_operand(expression: Expression) -> bool:
    return isinstance(expression, Input) and isinstance(expression.name, int)


def _as_length(weights: dict[Input, int], limit: int, reader: Reader) -> tuple[int, int] | None:
    numbers = [each.name for each in weights if isinstance(each.name, int)]
    if len(numbers) != 1 or weights != {KEY: 1, Input(numbers[0]): -1}:
        return None
    return None if reader.operands[numbers[0]].depends_on(reader.group) else (numbers[0], limit + 1)


def _as_segments(term: Expression, reader: Reader) -> tuple[int, int] | None:
    if not isinstance(term, Apply) or term.name != "eq" or not all(map(_is_operand, term.arguments)):
        return None
    numbers = operands_of(term)
    for first, second in (numbers, numbers[::-1]):
        rows, columns = reader.operands[first], reader.operands[second]
        is_integer = _fits_kernels(rows) and jnp.issubdtype(rows.value.dtype, jnp.integer)
        if is_integer and not (
            rows.depends_on(reader.key, reader.group) or columns.depends_on(reader.query, reader.group)
        ):
            return first, second
    return None


def _is_self_comparison(segments: tuple[int, int], reader: Reader) -> bool:
    rows, columns = (reader.operands[number] for number in segments)
    query, key = atoms(reader.query), atoms(reader.key)
    if rows.value is not columns.value or size_of(query) != size_of(key):
        return False
    return [key if atoms(dim) == query else atoms(dim) for dim in rows.dims] == list(map(atoms, columns.dims))
