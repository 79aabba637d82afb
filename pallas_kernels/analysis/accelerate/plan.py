"""Decides which nodes of a program are replaced, and records the decisions for `explain`."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pallas_kernels.analysis.accelerate import policies
from pallas_kernels.analysis.accelerate.attention import match_attention
from pallas_kernels.analysis.accelerate.cudnn import is_cudnn_attention, match_cudnn
from pallas_kernels.analysis.accelerate.loss import after_logarithm, match_loss
from pallas_kernels.analysis.accelerate.match import DIFFERENTIATED, Match, Options
from pallas_kernels.analysis.accelerate.products import is_gate, match_products, match_ragged
from pallas_kernels.analysis.accelerate.verdict import Judge
from pallas_kernels.analysis.matching.graph import (
    PRODUCTS,
    Graph,
    MismatchError,
    Node,
    has_compiler_settings,
    is_ours,
)
from pallas_kernels.analysis.matching.score_matrices import ScoreMatrices, is_differentiated


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rewrite:
    """Code that `accelerate` replaced, or recognised and left alone."""

    kind: str
    place: str
    """The file, line and function in the user's code."""
    description: str
    reason: str | None
    """Why it was left alone. None if it was replaced."""
    count: int = 1

    def __str__(self) -> str:
        times = f", {self.count} times" if self.count > 1 else ""
        what = f"{self.kind} ({self.description})" if self.description else self.kind
        if self.reason is None:
            return f"{self.place}: replaced {what}{times}"
        return f"{self.place}: left {what} alone{times}: {self.reason}"


_collected: contextvars.ContextVar[list[Rewrite] | None] = contextvars.ContextVar("rewrites", default=None)


@contextlib.contextmanager
def collecting_rewrites() -> Iterator[list[Rewrite]]:
    """Collects what is decided inside the block."""
    rewrites: list[Rewrite] = []
    token = _collected.set(rewrites)
    try:
        yield rewrites
    finally:
        _collected.reset(token)


class Plan:
    def __init__(self, graph: Graph, options: Options) -> None:
        self.options = options
        self.matches: dict[Node, Match] = {}
        """By their roots."""
        self.opened: set[Node] = set()
        """The calls and the control flow that must be traced again, since something in them changes."""
        self._judge = Judge(options)
        self._taken: set[Node] = set()
        self._visit(graph, None)

    def _visit(self, graph: Graph, skip_reason: str | None) -> None:
        """With a `skip_reason`, nothing in the graph is replaced, and that reason is reported."""
        matrices = ScoreMatrices(graph)
        for found in matrices:
            is_live = found.mix.index >= 0 or (found.scores.index >= 0 and is_differentiated(found.scores))
            if is_live and self._taken.isdisjoint((found.scores, found.mix)):
                self._try("attention", found.scores, skip_reason, _lazily(match_attention, found, matrices))
                self._taken |= {found.scores, found.mix}
        products = [node for node in graph.nodes if node.name in PRODUCTS]
        for node in products:
            if node not in self._taken and matrices.has_softmax(node) and after_logarithm(node):
                self._try("loss", node, skip_reason, _lazily(match_loss, node))
        # In `act(x @ w) * (x @ up)`, match the activated product first, so that it can fuse the other.
        for node in products:
            if node not in self._taken and node.name == "dot_general" and is_gate(node, self._taken):
                self._product(node, skip_reason)
        for node in products:
            if node not in self._taken:
                self._product(node, skip_reason)
        for node in graph.nodes:
            if is_cudnn_attention(node):
                self._try("attention", node, skip_reason, _lazily(match_cudnn, node))
            else:
                for body in node.bodies:
                    self._visit(body, skip_reason or _skip_reason(node))

    def _product(self, node: Node, skip_reason: str | None) -> None:
        if node.name == "ragged_dot_general":
            self._try("ragged product", node, skip_reason, _lazily(match_ragged, node))
        else:
            found = match_products(node, self._taken, fuses_activation=not policies.is_kept(node))
            self._try("product", node, skip_reason, found)
        self._taken.add(node)

    def _try(self, kind: str, node: Node, skip_reason: str | None, matches: Iterable[Match]) -> None:
        """Takes the first match that has no objection."""
        if is_ours(node.equation):
            return
        description, reason = "", skip_reason
        try:
            for match in () if skip_reason else matches:
                description, reason = match.recipe.describe(), self._judge.objection(match)
                if reason is None:
                    self._take(match)
                    break
        except MismatchError as error:
            reason = str(error)
        if (rewrites := _collected.get()) is not None:
            rewrites.append(Rewrite(kind=kind, place=node.place(), description=description, reason=reason))

    def _take(self, match: Match) -> None:
        self.matches[match.root] = match
        self._taken.update(match.nodes)
        for node in match.nodes:
            self.opened.update(node.calls())
        for value in match.operands:
            self.opened.update(
                call for call in (value.node.calls() if value.node else ()) if value not in call.outputs
            )
        graph = match.root.graph
        while owner := graph.owner:
            self.opened.update([owner, *owner.calls()])
            graph = owner.graph


def _lazily(match: Callable[..., Match], *args: Any) -> Iterator[Match]:
    """Defers the match, so that `_try` catches its `MismatchError`."""
    yield match(*args)


def _skip_reason(node: Node) -> str | None:
    """Why the bodies of a node cannot be rewritten."""
    match node.name:
        case "custom_jvp_call" | "custom_vjp_call":
            return "it is inside a function with its own derivative rule"
        case "remat2" if node.params["differentiated"]:
            return DIFFERENTIATED
        case "cond" if node.params.get("branches_platforms"):
            return "it is inside lax.platform_dependent"
        case "while" if node.bodies[0].outputs[0].shape:
            return "it is inside a while_loop whose condition vmap maps"
        case "jit" if has_compiler_settings(node.equation):
            return "it is inside a jit with layouts or compiler options"
        case "jit" | "remat2" | "cond" | "scan" | "while" | "shard_map":
            return None
    return f"it is inside {node.name}"
