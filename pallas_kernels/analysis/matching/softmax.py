"""Proves that a value is a softmax, or a log-sum-exp, along given axes."""

import math
from typing import NamedTuple

from pallas_kernels.analysis.matching.axes import Dim, View, atoms, is_rounding, size_of
from pallas_kernels.analysis.matching.expressions import constant, is_same
from pallas_kernels.analysis.matching.graph import MismatchError, Node


class Softmax(NamedTuple):
    scores: View
    is_shifted: bool
    """Whether the row's maximum is subtracted."""
    summed_where: View | None
    """The `where` of `jax.nn.softmax`."""


def match_softmax(weights: View, axis: Dim) -> Softmax:
    """`weights` is made by a `div`."""
    exponentials, row_sum = (each.source(is_rounding) for each in weights.operands())
    if exponentials.value.made_by != "exp":
        raise MismatchError(unknown_step(exponentials, "inside the softmax"))
    summed, where = reduced(row_sum, "reduce_sum", axis).source(is_rounding), None
    if summed.value.made_by == "select_n" and constant(summed.operand(1).value) == 0:
        where, _, summed = summed.operands()
    if not is_same(summed, exponentials):
        raise MismatchError("its weights are not divided by their own sum over the keys")
    scores, shift = without_shift(exponentials.operand(), axis)
    return Softmax(scores, shift is not None, where)


def without_shift(exponent: View, axis: Dim) -> tuple[View, View | None]:
    """Splits `x - max(x)` into its two terms. Any other value is returned as it is."""
    difference = exponent.source(is_rounding)
    if difference.value.made_by != "sub":
        return exponent, None
    x, shift = difference.operands()
    row_max = _maximum(shift)
    if row_max.value.made_by != "reduce_max":
        return exponent, None
    if not is_same(reduced(row_max, "reduce_max", axis), x):
        raise MismatchError("its softmax subtracts the maximum of something else")
    return x, shift


def _maximum(view: View) -> View:
    """Goes back through what `jnp.max` and `jax.nn.logsumexp` do to a finite maximum."""
    while True:
        view = view.source(_keeps_value)
        if view.value.made_by == "max" and -math.inf in (found := [constant(x) for x in view.node.inputs]):
            view = view.operand(1 - found.index(-math.inf))
        elif (
            view.value.made_by == "select_n"
            and (test := view.operand().source()).value.made_by == "is_finite"
        ):
            if not is_same(test.operand(), view.operand(2)):
                return view
            view = view.operand(2)
        else:
            return view


def _keeps_value(node: Node) -> bool:
    """A shift cancels out of a softmax, so it does not matter whether a gradient reaches it."""
    return is_rounding(node) or node.name == "stop_gradient"


def reduced(view: View, name: str, axis: Dim) -> View:
    """The input of the reduction that makes `view`, which must run along `axis`."""
    if view.value.made_by != name:
        raise MismatchError(unknown_step(view, "inside the softmax"))
    source, places = view.node.inputs[0], view.node.params["axes"]
    summed = [place for place in places if source.shape[place] != 1]
    if view.depends_on(axis) or [source.shape[place] for place in summed] != [size_of(axis)]:
        raise MismatchError("its softmax is over another axis")
    kept = iter(view.dims)
    dims = (
        atoms(axis) if i in summed else () if i in places else next(kept) for i in range(len(source.shape))
    )
    return View(source, tuple(dims))


def unknown_step(view: View, where: str) -> str:
    name = view.value.made_by
    if name in ("custom_jvp_call", "custom_vjp_call"):
        return f"a function with its own derivative rule is {where}"
    step = {"name": "checkpoint_name", "remat2": "checkpoint", None: "an argument"}.get(name, name)
    if name == "convert_element_type":
        step = f"a cast from {view.node.inputs[0].dtype} to {view.value.dtype}"
    return f"{step} is {where}"


def match_log_sum_exp(view: View, axis: Dim) -> View:
    """The array of which `view` is the log-sum-exp."""
    view = view.source(is_rounding)
    if view.value.made_by == "add":
        logarithm, shift = sorted(view.operands(), key=lambda x: x.source(is_rounding).value.made_by != "log")
        x, subtracted = without_shift(match_log_sum_exp(logarithm, axis), axis)
        if subtracted is None or not is_same(shift, subtracted):
            raise MismatchError("its log-sum-exp adds something other than the maximum that it subtracted")
        return x
    if view.value.made_by != "log":
        raise MismatchError(unknown_step(view, "where a log-sum-exp should be"))
    row_sum = view.operand().source(lambda node: is_rounding(node) or node.name == "abs")
    exponentials = reduced(row_sum, "reduce_sum", axis).source(is_rounding)
    if exponentials.value.made_by != "exp":
        raise MismatchError(unknown_step(exponentials, "inside the softmax"))
    return exponentials.operand()
