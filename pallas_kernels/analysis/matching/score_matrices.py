"""Finds what looks like attention: a product, a softmax of it, and a product with that. Nothing is proven."""

import dataclasses
import math
from collections.abc import Iterator

from pallas_kernels.analysis.matching.graph import Graph, Node, Value

_CONTROL_FLOW = ("scan", "while", "cond")
_RESIZINGS = ("slice", "pad", "concatenate")


@dataclasses.dataclass(frozen=True)
class _Trail:
    """The product that a value is computed from element by element, and the primitives in between."""

    product: Node
    steps: frozenset[str] = frozenset()


@dataclasses.dataclass(frozen=True)
class ScoreMatrix:
    scores: Node
    """The product of queries and keys."""
    mix: Node
    """The product of weights and values."""
    weights_side: int
    is_normalized: bool
    """Blocked attention also sums exponentials, but it divides only after `mix`."""


class ScoreMatrices:
    def __init__(self, graph: Graph) -> None:
        self._trails: dict[Value, _Trail] = {}
        self._summed: set[Node] = set()
        self._mixes: list[tuple[Node, int, _Trail]] = []
        for node in graph.traced:
            self._visit(node)

    def __iter__(self) -> Iterator[ScoreMatrix]:
        for mix, side, trail in self._mixes:
            if trail.product in self._summed:
                yield ScoreMatrix(trail.product, mix, side, "div after exp" in trail.steps)

    def has_softmax(self, product: Node) -> bool:
        return product in self._summed

    def product_behind(self, value: Value) -> Node | None:
        return self._trails[value].product if value in self._trails else None

    def _visit(self, node: Node) -> None:
        trails = [(side, self._trails[x]) for side, x in enumerate(node.inputs) if x in self._trails]
        if node.name == "dot_general":
            if not is_backward(node):
                self._mixes += [(node, side, trail) for side, trail in trails if "exp" in trail.steps]
                self._trails[node.output] = _Trail(node)
            return
        if not trails or not node.outputs or node.name in _CONTROL_FLOW:
            return
        inner = (x.name for body in node.bodies for graph in body.with_bodies() for x in graph.nodes)
        names = {name.replace("exp2", "exp") for name in (node.name, *inner)}
        if "dot_general" in names:
            return
        for _, trail in trails:
            if "reduce_sum" in names and "exp" in trail.steps | names:
                self._summed.add(trail.product)
        size = math.prod(node.output.shape)
        whole = [trail for side, trail in trails if math.prod(node.inputs[side].shape) == size]
        if whole := whole or [trail for _, trail in trails if node.name in _RESIZINGS]:
            # A bias may come from a product too, but by way of a gather or a shift.
            trail = min(whole, key=lambda each: len(each.steps & {"gather", *_RESIZINGS}))
            if "div" in names and "exp" in trail.steps | names:
                names.add("div after exp")
            self._trails[node.output] = _Trail(trail.product, trail.steps | names)


def is_backward(node: Node) -> bool:
    return _is_under("transpose", node)


def is_differentiated(node: Node) -> bool:
    return _is_under("jvp", node)


def _is_under(transformation: str, node: Node) -> bool:
    return any(
        f"{transformation}(" in str(each.equation.source_info.name_stack) for each in (node, *node.calls())
    )
