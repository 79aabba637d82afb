"""Adds a float32 matrix in registers to a vector in global memory: by rows, columns, diagonals or indices.

Atomics on one address run one after another, so each warp first sums what it holds. Zeros are not sent, and
so may belong to places past the vector's end.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels.backends.mosaic.common import diagonals, interpreter, layouts, ptx
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, Index, Ref

type Terms = Iterable[tuple[ptx.Integer, int, ir.Value]]
"""A thread's own index, a constant to add to it, and the value that goes there."""

_ADD = "{{ .reg .pred p; setp.neu.f32 p, $1, 0f00000000; @p red.global.add.f32 [$0+{}], $1; }}"


def add_at(vector: Ref, positions: jax.Array, matrix: jax.Array) -> None:
    """Each element at its own position, with no sums beforehand."""
    if interpreter.is_active():
        vector[...] = vector[...].at[positions].add(matrix)
        return

    def add(_: Any, ref: ir.Value, places: Any, values: Any) -> None:
        pairs = zip(ptx.elements(places), ptx.elements(values), strict=True)
        _send(ref, ((ptx.integer(place), 0, value) for place, value in pairs))

    ptx.call(add, refs=[vector], matrices=[positions, matrix])


def add_rows(vector: Ref, first: Index, matrix: jax.Array) -> None:
    """Row i goes to `vector[first + i]`."""
    if interpreter.is_active():
        return add_at(vector, first + layouts.iota(matrix.shape, 0), matrix)

    def terms(held: np.ndarray, first: ptx.Integer) -> Terms:
        lane, halves = ptx.lane(), [_sum(band[:, half].flat) for band in held for half in range(2)]
        own = first + ptx.matrix_position()[0] + (lane & 1) * 8 + (lane & 2) * (WARPGROUP_ROWS // 2)
        sums = _butterfly(halves, [((lane & bit) != 0, lane ^ bit) for bit in (1, 2)])
        return ((own, 2 * WARPGROUP_ROWS * i, x) for i, x in enumerate(sums))

    return _add(terms, vector, first, matrix)


def add_columns(vector: Ref, first: Index, matrix: jax.Array) -> None:
    """Column j goes to `vector[first + j]`."""
    if interpreter.is_active():
        return add_at(vector, first + layouts.iota(matrix.shape, 1), matrix)

    def terms(held: np.ndarray, first: ptx.Integer) -> Terms:
        lane = ptx.lane()
        columns = [_sum(held[:, strip, :, k].flat) for strip in range(held.shape[1]) for k in range(2)]
        sums = _butterfly(columns, [((lane & bit) != 0, lane ^ bit) for bit in (4, 8, 16)])
        own = first + (lane & 24) + (lane & 3) * 2 + (lane >> 2 & 1)
        return ((own, 32 * i, x) for i, x in enumerate(sums))

    return _add(terms, vector, first, matrix)


def add_diagonals(vector: Ref, corner: Index, matrix: jax.Array, step: int) -> None:
    """The transpose of `diagonals.load`."""
    if interpreter.is_active():
        return add_at(vector, diagonals.positions(corner, matrix.shape, step), matrix)

    def terms(held: np.ndarray, corner: ptx.Integer) -> Terms:
        for number, band in enumerate(held):
            for own, distance, x in _diagonal_sums(band):
                yield corner + own * step, (distance - WARPGROUP_ROWS * number) * step, x

    return _add(terms, vector, corner, matrix)


def _diagonal_sums(band: np.ndarray) -> Iterator[tuple[ptx.Integer, int, ir.Value]]:
    """Of a warp's 16 rows. Lane 4g + c has row g + 8 * half and column 8 * strip + 2c + k of them."""
    lane, count = ptx.lane(), len(band)
    c, is_odd, h = lane & 3, (lane & 4) != 0, lane >> 3

    def folded(t: int, k: int) -> ir.Value:
        """The lane's own part of the diagonal 8t + 2c + k - g."""
        return _sum(band[t + half, half, k] for half in range(2) if 0 <= t + half < count)

    # Rows pair up. A lane keeps its k = 0, and takes the k = 1 of that diagonal from the other row.
    source, wraps = is_odd.select((lane & 24) + ((c + 3) & 3), lane + 4), (lane & 7) == 3
    sent = {t: _select(wraps, folded(t - 1, 1), folded(t, 1)) for t in range(-1, count + 1)}
    paired = [_sum([]), *(_sum([folded(t, 0), _shuffle(x, source)]) for t, x in sent.items()), _sum([])]
    # Lane c of the pair h has the diagonals of lane c - h of the first pair, a strip late where c < h.
    aligned = [_select(c < h, later, x) for x, later in itertools.pairwise(paired)]
    column = (c - h) & 3
    partners = [((h & bit) != 0, (h ^ bit) * 8 + (lane & 4) + ((column + (h ^ bit)) & 3)) for bit in (1, 2)]
    own = h * 8 + column * 2 - (lane >> 2 & 1) - (ptx.thread() >> 5) * 16
    return ((own, 32 * i - 16, x) for i, x in enumerate(_butterfly(aligned, partners)))


def _butterfly(values: Sequence[ir.Value], rounds: Iterable[tuple[Any, ptx.Integer]]) -> Sequence[ir.Value]:
    """Sums over lanes. In each round a lane keeps one of every two values, and sends its partner the other.

    A round is whether the lane keeps the second, and its partner.
    """
    for keeps_second, partner in rounds:
        values = [
            _sum(
                [
                    _select(keeps_second, second, first),
                    _shuffle(_select(keeps_second, first, second), partner),
                ]
            )
            for first, second in zip(values[::2], [*values[1::2], _sum([])], strict=False)
        ]
    return values


def _add(
    terms: Callable[[np.ndarray, ptx.Integer], Terms], vector: Ref, first: Index, matrix: jax.Array
) -> None:
    """`terms` gets the thread's elements as [bands, strips, two rows, two columns]."""

    def add(_: Any, ref: ir.Value, values: Any, start: ptx.Integer) -> None:
        held = np.fromiter(ptx.elements(values), object).reshape(len(matrix) // WARPGROUP_ROWS, -1, 2, 2)
        _send(ref, terms(held, start))

    ptx.call(add, refs=[vector], matrices=[matrix], indices=[first])


def _send(ref: ir.Value, terms: Terms) -> None:
    for own, constant, value in terms:
        ptx.emit(_ADD.format(4 * constant), ptx.address(ref) + ptx.wide(own) * 4, ptx.as_integer(value))


def _sum(terms: Iterable[ir.Value]) -> ir.Value:
    first, *others = list(terms) or [mgpu.c(0.0, ir.F32Type.get())]
    for term in others:
        first = arith.addf(first, term)
    return first


def _select(condition: ptx.Integer, if_true: ir.Value, if_false: ir.Value) -> ir.Value:
    return arith.select(ptx.register(condition), if_true, if_false)


def _shuffle(value: ir.Value, source: ptx.Integer) -> ir.Value:
    text = "shfl.sync.idx.b32 $0, $1, $2, 31, 0xffffffff;"
    (word,) = ptx.emit(text, ptx.as_integer(value), source, results=[32], early_results=False)
    return arith.bitcast(value.type, word)
