"""Reads the ways to pick each token's entry by its label: a gather, or a one-hot array."""

import math
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.analysis.matching.axes import Dim, View, atoms, new_dims, size_of
from pallas_kernels.analysis.matching.expressions import concrete, constant
from pallas_kernels.analysis.matching.graph import MismatchError, Node

type Outside = Literal["nan", "clipped", "zero"]
"""What a label outside the vocabulary picks."""


class Pick(NamedTuple):
    source: View
    vocabulary: Dim
    labels: View
    outside: Outside


def match_gather(view: View) -> Pick:
    params, (source, indices) = view.node.params, view.node.inputs
    numbers = params["dimension_numbers"]
    if set(params["slice_sizes"]) != {1}:
        raise MismatchError("it picks more than one logit for each token")
    outer = [dim for place, dim in enumerate(view.dims) if place not in numbers.offset_dims]
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    dims = {place: outer[index] for place, index in pairs}
    is_stacked = (
        indices.node and indices.made_by == "concatenate" and indices.node.params["dimension"] == len(outer)
    )
    parts = indices.node.inputs if indices.node and is_stacked else [indices]
    if len(parts) != len(numbers.start_index_map):
        raise MismatchError("it picks logits by more than their labels")
    labelled = []
    for place, part in zip(numbers.start_index_map, parts, strict=True):
        index = View(part, (*outer, ()))
        if (counted := _counted_dim(index)) is not None and size_of(counted) == source.shape[place]:
            dims[place] = counted
        else:
            labelled.append((place, index))
    unindexed = [size for place, size in enumerate(source.shape) if place not in dims and size != 1]
    if len(labelled) != 1 or len(unindexed) != 1 or source.shape[labelled[0][0]] == 1:
        raise MismatchError("it picks logits by more than their labels")
    ((place, labels),) = labelled
    dims[place] = vocabulary = new_dims(unindexed)[0]
    is_filled = params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    if is_filled and not math.isnan(params["fill_value"]):
        raise MismatchError("it fills in a number for a label outside the vocabulary")
    whole = View(source, tuple(dims.get(place, ()) for place in range(len(source.shape))))
    return Pick(whole, vocabulary, labels, "nan" if is_filled else "clipped")


def is_squeeze(node: Node) -> bool:
    """Whether a gather takes the only element along an axis, as `x.take(0, -1)` may."""
    if node.name != "gather":
        return False
    source, indices = node.inputs
    is_whole = tuple(node.params["slice_sizes"]) == source.shape and math.prod(indices.shape) == 1
    return is_whole and constant(indices) == 0


def match_one_hot(one_hot: View, source: View) -> Pick | None:
    """For `one_hot * source`, summed over the vocabulary."""
    test = one_hot.source(lambda node: node.name == "convert_element_type")
    if test.value.made_by != "eq" or not jnp.issubdtype(test.node.inputs[0].dtype, jnp.integer):
        return None
    for words, labels in (test.operands(), test.operands()[::-1]):
        if (vocabulary := _counted_dim(words)) and not labels.depends_on(vocabulary):
            return Pick(source, vocabulary, labels, "zero")
    return None


def _counted_dim(view: View) -> Dim | None:
    """The dimension along which the array counts from 0, if it is an `arange`."""
    view = view.source()
    if view.value.dtype not in (np.int32, np.int64):
        return None
    if view.value.made_by == "iota":
        return atoms(view.dims[view.node.params["dimension"]])
    if view.value.made_by == "select_n":  # Indexing wraps negative indices, of which an `arange` has none.
        test, unwrapped, _ = view.operands()
        is_wrapping = test.value.made_by == "lt" and constant(test.node.inputs[1]) == 0
        return _counted_dim(unwrapped) if is_wrapping and test.node.inputs[0] is unwrapped.value else None
    long = [dim for dim in view.dims if dim]
    array = concrete(view.value) if len(long) == 1 else None
    return (
        atoms(*long) if array is not None and np.array_equal(array.ravel(), np.arange(array.size)) else None
    )
