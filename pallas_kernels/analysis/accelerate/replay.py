"""Runs a planned program. Whatever holds no replacement is bound just as it was traced."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import source_info_util

from pallas_kernels.analysis.accelerate import policies
from pallas_kernels.analysis.accelerate.match import Match
from pallas_kernels.analysis.accelerate.plan import Plan
from pallas_kernels.analysis.accelerate.verdict import accelerated
from pallas_kernels.analysis.matching.graph import PRODUCTS, Graph, Node, Value
from pallas_kernels.core import compat

type Values = MutableMapping[Value, Any]
type Bind = Callable[[Any, Sequence[Any]], Sequence[Any]]


def bind(equation: Any, inputs: Sequence[Any]) -> Sequence[Any]:
    primitive = equation.primitive
    results = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


class Replay:
    def __init__(self, plan: Plan, graph: Graph, bind_outermost: Bind = bind) -> None:
        self._plan, self._graph, self._bind_outermost = plan, graph, bind_outermost
        self._needed: set[Value] = set()
        self._live: set[Node] = set()
        self._mark(graph)

    def run(self) -> list[Any]:
        return self._body(self._graph, {})

    def _mark(self, graph: Graph) -> None:
        self._needed.update(graph.outputs)
        self._mark_steps(graph.steps)

    def _mark_steps(self, steps: Sequence[Node]) -> None:
        """Finds what is still needed. A dense mask that became `is_causal`, for one, is not."""
        for node in reversed(steps):
            if node.steps is not None and node in self._plan.opened:
                self._mark_steps(node.steps)
            elif not (node.equation.effects or self._needed.intersection(_made_by(node))):
                continue
            elif match := self._plan.matches.get(node):
                self._needed.update(match.operands)
            elif node in self._plan.opened:
                for body in node.bodies:
                    self._mark(body)
                self._needed.update(_passed(node))
            else:
                self._needed.update(node.inputs)
            self._live.add(node)

    def _body(self, graph: Graph, outer: Mapping[Value, Any], *arguments: Any) -> list[Any]:
        """`arguments` are the graph's last inputs."""
        values: Values = dict(zip(reversed(graph.inputs), reversed(arguments), strict=False))
        values = collections.ChainMap(values, outer) if outer else values  # type: ignore[arg-type]
        self._steps(graph.steps, values)
        return _read(values, graph.outputs)

    def _steps(self, steps: Sequence[Node], values: Values) -> None:
        for node in steps:
            if node not in self._live:
                continue
            with _context_of(node):
                if node.steps is not None and node in self._plan.opened:
                    self._steps(node.steps, values)
                    continue
                if match := self._plan.matches.get(node):
                    results: Sequence[Any] = [self._replacement(match, values)]
                elif node in self._plan.opened:
                    results = self._control_flow(node, values)
                else:
                    how = self._bind_outermost if node.graph is self._graph else bind
                    results = how(node.equation, _read(values, node.inputs))
            own = _made_by(node)
            values.update((x, result) for x, result in zip(node.outputs, results, strict=True) if x in own)

    def _replacement(self, match: Match, values: Values) -> jax.Array:
        result = accelerated(match.recipe, self._plan.options, *_read(values, match.operands))
        wanted, found = match.root.output.aval, jax.typeof(result)
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        if missing := wanted.manual_axis_type.varying - found.manual_axis_type.varying:
            result = lax.pcast(result, tuple(missing), to="varying")
        if found.sharding.spec != wanted.sharding.spec:
            result = jax.reshard(result, wanted.sharding)
        first = match.nodes[0]
        if match.recipe.kind.endswith("product") and first.name in PRODUCTS and policies.is_kept(first):
            return checkpoint_name(result, policies.ProductName(first))
        return result

    def _control_flow(self, node: Node, values: Values) -> Sequence[Any]:
        params = node.params
        bodies = [functools.partial(self._body, body, values) for body in node.bodies]
        inputs = _read(values, _passed(node))
        match node.name:
            case "cond":
                return lax.switch(inputs[0], bodies)
            case "while":
                return lax.while_loop(
                    lambda carry: bodies[0](*carry)[0], lambda carry: bodies[1](*carry), inputs
                )
            case "scan":
                _, carried = compat.scan_operand_counts(params)

                def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
                    results = bodies[0](*carry, *slices)
                    return results[:carried], results[carried:]

                settings = {name: params[name] for name in ("length", "reverse", "unroll")}
                carry, stacked = lax.scan(step, inputs[:carried], inputs[carried:], **settings)
                return [*carry, *stacked]
            case "remat2":
                policy = params["policy"] and policies.Translated(params["policy"])
                return jax.checkpoint(bodies[0], prevent_cse=params["prevent_cse"], policy=policy)(*inputs)
            case "shard_map":
                settings = {name: params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")}
                body = lambda *shards: tuple(bodies[0](*shards))  # noqa: E731
                return jax.shard_map(body, axis_names=params["newly_manual_axes"], **settings)(*inputs)
        shardings: dict[str, Any] = {name: list(params[name]) for name in ("in_shardings", "out_shardings")}
        return jax.jit(bodies[0], **shardings)(*inputs)


def _passed(node: Node) -> list[Value]:
    """The inputs that control flow takes as arguments. Its bodies close over the others."""
    match node.name:
        case "cond":
            return node.inputs[:1]
        case "while":
            return node.inputs[node.params["cond_nconsts"] + node.params["body_nconsts"] :]
        case "scan":
            return node.inputs[compat.scan_operand_counts(node.params)[0] :]
        case "remat2" if isinstance(node.params["prevent_cse"], bool):
            return []
    return node.inputs


def _made_by(node: Node) -> list[Value]:
    """An inlined call may also return its own input, or a literal."""
    if node.steps is None:
        return node.outputs
    return [x for x in node.outputs if x.node and node in x.node.calls()]


def _read(values: Values, inputs: Sequence[Value]) -> list[Any]:
    return [values[x] if x.given is None else x.given for x in inputs]


@contextlib.contextmanager
def _context_of(node: Node) -> Iterator[None]:
    source = node.equation.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), node.equation.ctx.manager:
        yield
