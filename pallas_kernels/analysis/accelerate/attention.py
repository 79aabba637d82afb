"""Proves that a score matrix and what surrounds it is attention."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from pallas_kernels.analysis.accelerate.flash import Flash, Masking
from pallas_kernels.analysis.accelerate.match import Match, check_floats, check_sizes, nodes_between
from pallas_kernels.analysis.accelerate.scores import BETWEEN, Bias, Scores
from pallas_kernels.analysis.matching.axes import (
    MOVES,
    Dim,
    Dims,
    Layout,
    View,
    atoms,
    is_float,
    is_rounding,
    is_widening,
    new_dims,
    size_of,
)
from pallas_kernels.analysis.matching.conditions import Reader, negated, operands_of
from pallas_kernels.analysis.matching.expressions import constant
from pallas_kernels.analysis.matching.graph import MismatchError, Node, Value
from pallas_kernels.analysis.matching.score_matrices import ScoreMatrices, ScoreMatrix
from pallas_kernels.analysis.matching.softmax import match_softmax, unknown_step
from pallas_kernels.core.precision import FLOAT8_ALGORITHMS, name_of

_LARGEST_GROUP = 32
_DROPPED = "its weights are changed after the softmax, as by dropout, whose pattern no kernel reproduces"


@dataclasses.dataclass(frozen=True)
class Operands:
    """Attention's arrays, and the part that each axis plays."""

    query: View
    key: View
    value: View
    out: View
    queries: Dim
    keys: Dim
    dim: Dim
    value_dim: Dim
    group: Dim
    """Along these axes, neither keys nor values change."""
    shared: Dim
    """Batch axes and key heads."""


def match_attention(found: ScoreMatrix, matrices: ScoreMatrices) -> Match:
    first, mix = found.scores, found.mix
    check_sizes(*first.inputs, *mix.inputs)
    check_floats(first, mix)
    nodes_between(first, mix, (), "scores or weights")
    out = View(mix.output, new_dims(mix.output.shape))
    factors = out.factors()
    weights, value = factors[found.weights_side], factors[1 - found.weights_side]
    keys = tuple(axis for axis in weights.axes if not out.depends_on((axis,)))

    normalized, zeroings = _before_zeroing(weights)
    softmax = match_softmax(normalized, keys)
    product, steps = _steps_back(softmax.scores, first, matrices)
    operands = _operands(product, weights, value, out, keys)
    reader = Reader(operands.queries, keys, operands.group)
    scores = Scores(reader)
    for step, side in steps:
        scores.apply(step, side)
    zeroed_unless = [
        reader.condition(x) if side == 2 else negated(reader.condition(x)) for x, side in zeroings
    ]
    if softmax.summed_where is not None:
        if not zeroings:
            raise MismatchError("its softmax sums only some of the weights")
        zeroed_unless.append(reader.condition(softmax.summed_where))
    masking, biases = scores.resolve(zeroed_unless)
    if not softmax.is_shifted and (masking.empty_rows or masking.fill is not None):
        raise MismatchError("its softmax subtracts no maximum, which matters in a row that sees no key")

    dtypes = {operands.query.value.dtype, operands.key.value.dtype, *(x.dtype for x in mix.inputs)}
    dtype = dtypes.pop() if len(dtypes) == 1 else max(np.dtype(np.float32), *dtypes, key=lambda x: x.itemsize)
    is_wide = max(x.value.dtype.itemsize for x in (operands.query, operands.key)) > 2
    precision = _precision([(first, is_wide), (mix, max(x.dtype.itemsize for x in mix.inputs) > 2)])
    recipe, inputs = build(operands, scores, masking, biases, dtype=dtype, precision=precision)
    return Match(recipe, inputs, nodes_between(first, mix, inputs, "scores or weights"))


def _before_zeroing(weights: View) -> tuple[View, list[tuple[View, int]]]:
    """The softmax's division, and the condition and side of each `where(mask, weights, 0)` after it."""
    zeroings = []
    while (weights := weights.source(is_rounding)).value.made_by == "select_n":
        zeros = [constant(x) == 0 for x in weights.node.inputs[1:]]
        if weights.node.inputs[0].dtype != bool or not any(zeros):
            raise MismatchError(_DROPPED)
        side = 2 if zeros[0] else 1
        zeroings.append((weights.operand(), side))
        weights = weights.operand(side)
    is_rescaled = weights.value.made_by == "div" and constant(weights.node.inputs[1]) is not None
    if is_rescaled or weights.value.made_by == "mul":
        raise MismatchError(_DROPPED)
    if weights.value.made_by == "exp":
        raise MismatchError("its weights are not divided by their sum before they meet the values")
    if weights.value.made_by != "div":
        raise MismatchError(unknown_step(weights, "between its softmax and its values"))
    return weights, zeroings


def _steps_back(scores: View, first: Node, matrices: ScoreMatrices) -> tuple[View, list[tuple[View, int]]]:
    """The product, and the elementwise steps from there to `scores`, each with the scores' side."""
    steps = []
    while scores.value.node is not first:
        if matrices.product_behind(scores.value) is not first:
            raise MismatchError("its softmax is not of its scores alone")
        if scores.value.made_by in MOVES:
            if (earlier := scores.before_move()) is None:
                raise MismatchError("a reshape mixes up the axes of its scores")
            scores = earlier
            continue
        inputs = scores.node.inputs
        sides = [i for i, x in enumerate(inputs) if matrices.product_behind(x) is first and is_float(x.dtype)]
        if len(sides) != 1 or inputs[sides[0]].shape != scores.value.shape:
            raise MismatchError(unknown_step(scores, BETWEEN))
        steps.append((scores, sides[0]))
        scores = scores.operand(sides[0])
    return scores, steps[::-1]


def _operands(product: View, weights: View, value: View, out: View, keys: Dim) -> Operands:
    query, key = product.factors()
    if query.depends_on(keys):
        query, key = key, query
    if query.depends_on(keys) or not keys:
        raise MismatchError("its softmax is over another axis")
    dim = tuple(axis for axis in query.axes if not product.depends_on((axis,)))
    value_dim = tuple(axis for axis in value.axes if not weights.depends_on((axis,)))
    rows = [axis for axis in weights.axes if axis not in atoms(keys)]
    free = [axis for axis in rows if axis not in (*key.axes, *value.axes)]
    # Any free axis would give the same result. The longest is the one that masks count along, unless the
    # real one has size 1.
    queries = (max(reversed(free), key=lambda axis: axis.size),) if free else ()
    unit_dims = weights.dims.count(()) - sum(out.value.shape[i] == 1 for i in range(_batch_rank(out)))
    if unit_dims > 0 and size_of(queries) <= min(_LARGEST_GROUP, size_of(keys) // 8):
        queries = ()
    query, key, value = map(smallest, (query, key, value))
    stored = key.source().axes
    others = atoms(axis for axis in rows if axis not in queries)
    group = tuple(axis for axis in others if axis not in (*key.axes, *value.axes))
    shared = tuple(axis for axis in dict.fromkeys((*stored, *others)) if axis in others and axis not in group)
    return Operands(query, key, value, out, queries, keys, dim, value_dim, group, shared)


def _batch_rank(product: View) -> int:
    return len(product.node.params["dimension_numbers"][1][0])


def smallest(view: View) -> View:
    """The array before its heads were repeated and its dtype was widened."""
    best = earlier = view
    while earlier.value.node:
        if (further := earlier.operand() if is_widening(earlier.node) else earlier.before_move()) is None:
            break
        earlier = further
        if _bytes(earlier) < _bytes(best):
            best = earlier
    return best


def _bytes(view: View) -> int:
    return size_of(view.axes) * view.value.dtype.itemsize


def _precision(products: Sequence[tuple[Node, bool]]) -> Any:
    """Of the products that have operands of more than 16 bits, the higher one."""
    if any(node.params["precision"] in FLOAT8_ALGORITHMS for node, _ in products):
        raise MismatchError("it multiplies in FP8")
    given = {node.params["precision"] for node, is_wide in products if is_wide}
    levels = ("default", "high", "highest")
    names = {name_of(each) for each in given} or {"default"}
    if names <= set(levels):
        return lax.Precision[max(names, key=levels.index).upper()]
    if len(given) > 1:
        raise MismatchError("its two products have different dot algorithms")
    return given.pop()


def build(
    operands: Operands, scores: Scores, masking: Masking, biases: Sequence[Bias], **arithmetic: Any
) -> tuple[Flash, list[Value]]:
    reader, seen = scores.reader, masking.visibility
    factors = tuple((reader.number(view), power) for view, power in scores.traced_factors)
    added = tuple((reader.number(bias.view), bias.factor) for bias in biases)
    numbers = sorted({*operands_of(masking.condition), *(number for number, _ in (*factors, *added))})

    by_batch = [reader.operands[number] for number in (*(seen.segments or ()), *(seen.length or ())[:1])]
    batch, key_heads = _batch_and_heads(operands, by_batch)
    heads = (*key_heads, *operands.group)
    per_score = (*batch, heads, operands.queries, operands.keys)
    query, key, value, out = operands.query, operands.key, operands.value, operands.out
    scale, soft_cap = scores.scale_and_cap()
    recipe = Flash(
        main=(
            Layout.between(query.dims, (*batch, operands.queries, heads, operands.dim)),
            Layout.between(key.dims, (*batch, operands.keys, key_heads, operands.dim)),
            Layout.between(value.dims, (*batch, operands.keys, key_heads, operands.value_dim)),
        ),
        auxiliary=tuple(
            (i, Layout.between(reader.operands[i].dims, per_score, sparse=True)) for i in numbers
        ),
        result=Layout.between((*batch, operands.queries, heads, operands.value_dim), out.dims),
        result_dtype=out.value.dtype,
        scale=scale,
        traced_factors=factors,
        soft_cap=soft_cap,
        biases=added,
        narrow_dtype=scores.narrow_dtype,
        masking=masking,
        **arithmetic,
    )
    return recipe, [view.value for view in (query, key, value, *(reader.operands[i] for i in numbers))]


def _batch_and_heads(operands: Operands, by_batch: Sequence[View]) -> tuple[Dims, Dim]:
    """Heads are the axes that follow the keys in memory, so that nothing is transposed, or else the last."""
    stored, shared = operands.key.source().axes, atoms(operands.shared)
    places = [place for place, axis in enumerate(stored) if axis in atoms(operands.keys)]
    heads = [axis for axis in stored[places[-1] :] if axis in shared] if places else []
    heads = heads or list(shared[1:][-1:])
    heads = [axis for axis in heads if not any(view.depends_on((axis,)) for view in by_batch)]
    return tuple((axis,) for axis in shared if axis not in heads) or ((),), tuple(heads)
