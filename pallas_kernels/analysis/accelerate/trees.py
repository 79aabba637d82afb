"""Flattens arguments and results without sorting their dicts, since user code may iterate over one."""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax

type Rebuild = Callable[[Iterator[Any]], Any]
"""Builds the same tree from other leaves. It holds none of the old ones."""

_SORTED_BY_JAX = (dict, collections.defaultdict)


def flatten(tree: Any, is_leaf: Callable[[Any], bool] = lambda x: False) -> tuple[list[Any], Rebuild]:
    if type(tree) in _SORTED_BY_JAX:
        keys, (leaves, rebuild_values) = list(tree), flatten(list(tree.values()), is_leaf)
        make: Any = dict
        if isinstance(tree, collections.defaultdict):
            make = functools.partial(collections.defaultdict, tree.default_factory)
        return leaves, lambda new: make(zip(keys, rebuild_values(new), strict=True))
    children, structure = jax.tree.flatten(tree, lambda x: type(x) in _SORTED_BY_JAX or is_leaf(x))
    leaves, rebuilds = [], []
    for child in children:
        found, rebuild = flatten(child, is_leaf) if type(child) in _SORTED_BY_JAX else ([child], next)
        leaves += found
        rebuilds.append(rebuild)
    return leaves, lambda new: jax.tree.unflatten(structure, [each(new) for each in rebuilds])
