"""Rewrites a mod that indexes arrays as arithmetic on scalars, and lookups of one table entry each."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from pallas_kernels.core import elementwise
from pallas_kernels.core.problem import is_symbolic
from pallas_kernels.core.scalar_function import ScalarFunction

type Position = Sequence[Any]
type LookUp = Callable[[int, jax.Array, np.dtype], jax.Array]
"""From an input's number and an index into it, flattened, to that entry in the given dtype."""

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_MOST_TERMS = 8
"""Of a sum, such as that over a token's coordinates. Each term is a lookup."""
_MOST_ENTRIES = 1 << 30


class NotScalarError(Exception):
    """The function does more with an array than pick entries."""


@dataclasses.dataclass(frozen=True)
class _Array:
    """It is never computed. Only the entries that reach the result are."""

    shape: tuple[int, ...]
    at: Callable[[Position], Any]


@dataclasses.dataclass(frozen=True)
class _Widened:
    """An entry of fewer than 32 bits, as a kernel holds it. Converting or comparing it needs no others."""

    value: jax.Array
    dtype: np.dtype


def evaluate(function: ScalarFunction, look_up: LookUp, scalars: Sequence[Any]) -> jax.Array:
    """`scalars` are the inputs of `function` that are not arrays."""
    given = iter(scalars)
    inputs = [
        _table(aval, functools.partial(look_up, number)) if aval.shape else next(given)
        for number, aval in enumerate(function.program.in_avals)
    ]
    return _plain(function.run(_apply, *inputs)[0])


def _table(aval: Any, look_up: Callable[..., jax.Array]) -> _Array:
    if is_symbolic(*aval.shape) or not 0 < aval.size <= _MOST_ENTRIES or jnp.iscomplexobj(aval):
        raise NotScalarError
    wide = np.dtype(np.float32 if jnp.issubdtype(aval.dtype, jnp.floating) else np.int32)

    def at(position: Position) -> Any:
        index = jnp.int32(0)
        for size, place in zip(aval.shape, position, strict=True):
            index = index * size + place
        if aval.dtype.itemsize >= 4:
            return look_up(index, aval.dtype)
        entry = look_up(index, wide)
        return entry != 0 if aval.dtype == bool else _Widened(entry, aval.dtype)

    return _Array(aval.shape, at)


def _plain(x: Any) -> Any:
    return x.value.astype(x.dtype) if isinstance(x, _Widened) else x


def _at(x: Any, position: Position) -> Any:
    if not isinstance(x, _Array):
        return x
    return x.at([0 if size == 1 else place for size, place in zip(x.shape, position, strict=True)])


def _apply(equation: core.JaxprEqn, arguments: list[Any]) -> Sequence[Any]:
    if any(np.ndim(x) for x in arguments if not isinstance(x, _Array | _Widened)):
        raise NotScalarError
    name, (first, *_) = equation.primitive.name, equation.outvars
    shape = first.aval.shape  # type: ignore[attr-defined]
    if not shape and not any(isinstance(x, _Array) for x in arguments):
        return _on_scalars(equation, arguments)
    if name in _RULES:
        at = functools.partial(_RULES[name], *arguments, **equation.params)
        return [_Array(shape, lambda position: at(position=position)) if shape else at(position=())]
    if not elementwise.is_elementwise(equation):
        raise NotScalarError
    return [_Array(shape, lambda position: _on_scalars(equation, [_at(x, position) for x in arguments])[0])]


def _on_scalars(equation: core.JaxprEqn, arguments: list[Any]) -> Sequence[Any]:
    wide = next((x.value.dtype for x in arguments if isinstance(x, _Widened)), None)
    if wide is not None and equation.primitive.name in ("convert_element_type", *_COMPARISONS):
        arguments = [x.value if isinstance(x, _Widened) else x.astype(wide) for x in arguments]
    return elementwise.bind_on_one_device(equation, list(map(_plain, arguments)))


def _as_index(x: Any) -> jax.Array:
    x = jnp.asarray(x.value if isinstance(x, _Widened) else x)
    return (jnp.minimum(x, _MOST_ENTRIES) if x.dtype == jnp.uint32 else x).astype(jnp.int32)


def _dynamic_slice(x: _Array, *starts: Any, slice_sizes: Sequence[int], position: Position) -> Any:
    """A start is clamped so that the slice fits."""
    return x.at(
        [
            place if size == part else jnp.clip(_as_index(start), 0, size - part) + place
            for start, place, size, part in zip(starts, position, x.shape, slice_sizes, strict=True)
        ]
    )


def _gather(x: _Array, indices: _Array, *, position: Position, **options: Any) -> Any:
    numbers, sizes = options["dimension_numbers"], options["slice_sizes"]
    if len(indices.shape) != 1:
        raise NotScalarError
    starts = {axis: _as_index(indices.at([i])) for i, axis in enumerate(numbers.start_index_map)}
    entry = _dynamic_slice(
        x,
        *(starts.get(axis, 0) for axis in range(len(sizes))),
        slice_sizes=sizes,
        position=_with_zeros(position, numbers.collapsed_slice_dims),
    )
    if options["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return entry
    fits = ((start >= 0) & (start <= x.shape[axis] - sizes[axis]) for axis, start in starts.items())
    value = entry.value if isinstance(entry, _Widened) else entry
    fill = np.asarray(options["fill_value"]).astype(value.dtype)
    value = jnp.where(functools.reduce(operator.and_, fits, True), value, fill)
    return _Widened(value, entry.dtype) if isinstance(entry, _Widened) else value


def _with_zeros(position: Position, axes: Sequence[int]) -> list[Any]:
    rest = iter(position)
    return [0 if axis in axes else next(rest) for axis in range(len(position) + len(axes))]


def _slice(x: _Array, *, start_indices: Any, strides: Any, position: Position, **_: Any) -> Any:
    steps = zip(start_indices, position, strides or [1] * len(position), strict=True)
    return x.at([start + place * stride for start, place, stride in steps])


def _concatenate(*parts: _Array, dimension: int, position: Position) -> Any:
    place = position[dimension]
    for part in parts if isinstance(place, int) else ():
        if place < part.shape[dimension]:
            return part.at([*position[:dimension], place, *position[dimension + 1 :]])
        place -= part.shape[dimension]
    raise NotScalarError


def _reduce_sum(x: _Array, *, axes: Sequence[int], position: Position, **_: Any) -> Any:
    sizes = [x.shape[axis] for axis in axes]
    if math.prod(sizes) > _MOST_TERMS:
        raise NotScalarError
    kept = _with_zeros(position, axes)
    summed = (dict(zip(axes, places, strict=True)) for places in np.ndindex(*sizes))
    terms = (x.at([each.get(axis, place) for axis, place in enumerate(kept)]) for each in summed)
    return functools.reduce(operator.add, map(_plain, terms))


_RULES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": lambda x, *, broadcast_dimensions, position, **_: _at(
        x, [position[axis] for axis in broadcast_dimensions]
    ),
    "concatenate": _concatenate,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "reduce_sum": _reduce_sum,
    "slice": _slice,
    "squeeze": lambda x, *, dimensions, position: x.at(_with_zeros(position, dimensions)),
}
