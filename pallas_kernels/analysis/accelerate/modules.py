"""Carries the state of Flax NNX modules into a trace and out of it, as NNX's own transformations do."""

import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from pallas_kernels.analysis.accelerate import trees

type Transformation = Callable[[Callable[[], Any]], Any]


def call_through(transformation: Transformation, fn: Any, args: Any, kwargs: Any) -> Any:
    """`transformation(lambda: fn(*args, **kwargs))`, in which `fn` may change its modules."""
    nnx: Any = sys.modules.get("flax.nnx")
    if nnx is None:
        return transformation(lambda: fn(*args, **kwargs))
    if isinstance(fn, types.MethodType):
        fn, args = fn.__func__, (fn.__self__, *args)

    def modules_in(tree: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
        """The modules, and a function that puts others in their places."""
        leaves, rebuild_tree = trees.flatten(tree, lambda x: isinstance(x, nnx.Pytree | nnx.Variable))
        places = [i for i, x in enumerate(leaves) if isinstance(x, nnx.Pytree | nnx.Variable)]

        def rebuild(modules: list[Any]) -> Any:
            replaced = dict(zip(places, modules, strict=True))
            return rebuild_tree(replaced.get(i, x) for i, x in enumerate(leaves))

        return [leaves[i] for i in places], rebuild

    modules, rebuild = modules_in((fn, args, kwargs))
    if not modules:
        return transformation(lambda: fn(*args, **kwargs))
    tag, order_before = object(), _key_order(nnx, modules)
    order_after: dict[Any, list[Any]] = {}

    def pure() -> Any:
        with nnx.merge_context(tag, True) as context:
            copies = context.merge(*before)
        _reorder(nnx, copies, order_before)
        fn, args, kwargs = rebuild(copies)
        result = fn(*args, **kwargs)
        returned, rebuild_result = modules_in(result)
        order_after.update(_key_order(nnx, [copies, returned]))
        with nnx.split_context(tag) as context:
            after = context.split([copies, returned])
        return after, rebuild_result([_Place(i) for i in range(len(returned))])

    with nnx.update_context(tag):
        with nnx.split_context(tag) as context:
            before = context.split(modules)
        after, result = transformation(pure)
        with nnx.merge_context(tag, False) as context:
            _, returned = context.merge(*after)
    _reorder(nnx, [modules, returned], order_after)
    leaves, rebuild_result = trees.flatten(result)
    return rebuild_result(returned[x.index] if isinstance(x, _Place) else x for x in leaves)


def _dicts(nnx: Any, modules: list[Any]) -> Iterator[tuple[Any, dict[Any, Any]]]:
    """By path, the modules' attributes and the dicts among them. NNX sorts both when it merges."""
    for path, node in nnx.iter_graph(modules):
        if isinstance(node, dict | nnx.Pytree):
            yield path, node if isinstance(node, dict) else vars(node)


def _key_order(nnx: Any, modules: list[Any]) -> dict[Any, list[Any]]:
    return {path: list(each) for path, each in _dicts(nnx, modules)}


def _reorder(nnx: Any, modules: list[Any], order: dict[Any, list[Any]]) -> None:
    """User code may iterate over one, as over a dict of layers."""
    for path, each in list(_dicts(nnx, modules)):
        if list(each) != (keys := [key for key in order.get(path, ()) if key in each]):
            each.update({key: each.pop(key) for key in keys})


class _Place:
    """Stands for a module in a result."""

    def __init__(self, index: int) -> None:
        self.index = index
