"""A traced program as a graph, with jitted calls inlined so that a pattern can span them."""

import dataclasses
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core

from pallas_kernels.core import compat

PRODUCTS = ("dot_general", "ragged_dot_general")
KERNEL_CALLS = ("pallas_call", "core_map")
"""Their jaxprs are the bodies of kernels, which are not searched."""
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_JAX = os.path.dirname(jax.__file__) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_INSTALLED = re.compile(r"[\\/](site|dist)-packages[\\/]")
_FRAMEWORKS = ("flax", "equinox", "haiku", "optax", "penzai")
"""Never the user's code, also where they come from `PYTHONPATH`."""
_PLAIN_RULES = ("_softmax", "_logsumexp_impl")
"""JAX's functions whose derivative rule is equal to the derivative of their body."""


class MismatchError(Exception):
    """Why some code is not proven equal to a kernel, in words for the user."""


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Value:
    aval: Any
    graph: "Graph"
    node: "Node | None" = None
    given: Any = None
    """A literal, or what the program closes over. That may be a tracer."""
    users: list["Node"] = dataclasses.field(default_factory=list)
    """The live nodes of its own graph that read it."""
    is_result: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def dtype(self) -> Any:
        return self.aval.dtype

    @property
    def made_by(self) -> str | None:
        return self.node.name if self.node else None

    @property
    def only_user(self) -> "Node | None":
        return self.users[0] if len(self.users) == 1 and not self.is_result else None


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Node:
    equation: core.JaxprEqn
    graph: "Graph"
    call: "Node | None"
    """The inlined call that it is a step of."""
    inputs: list[Value]
    outputs: list[Value] = dataclasses.field(default_factory=list)
    index: int = -1
    """Its place in `graph.nodes`, which an inlined call or dead code does not have."""
    steps: list["Node"] | None = None
    """Of an inlined call. Its outputs are its steps' values."""
    bodies: list["Graph"] = dataclasses.field(default_factory=list)
    """Of control flow, and of calls that cannot be inlined."""

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def calls(self) -> Iterator["Node"]:
        """The inlined calls around it, innermost first."""
        call = self.call
        while call:
            yield call
            call = call.call

    def place(self) -> str:
        """Its line in the user's code."""
        around = [self, *self.calls()]
        line = next(filter(None, (users_line(each.equation) for each in around)), None)
        return line or (self.graph.owner.place() if self.graph.owner else "an unknown line")


class Graph:
    """One jaxpr. An input that is the same array in every run of a body is the outer graph's own `Value`."""

    def __init__(
        self,
        jaxpr: core.Jaxpr,
        owner: Node | None = None,
        shared: Sequence[Value | None] = (),
        is_opaque: Callable[[core.JaxprEqn], bool] = lambda equation: False,
    ) -> None:
        self.owner, self._is_opaque = owner, is_opaque
        self.traced: list[Node] = []
        """The primitives, in order."""
        self.nodes: list[Node] = []
        """Those of them that are not dead code."""
        outer = [*shared, *[None] * (len(jaxpr.invars) - len(shared))]
        self.inputs = [value or Value(x.aval, self) for x, value in zip(jaxpr.invars, outer, strict=True)]
        self.steps, self.outputs = self._add(jaxpr, self.inputs, None)
        self._link()

    def with_bodies(self) -> Iterator["Graph"]:
        yield self
        for node in self.traced:
            for body in node.bodies:
                yield from body.with_bodies()

    def _add(
        self, jaxpr: core.Jaxpr, inputs: list[Value], call: Node | None
    ) -> tuple[list[Node], list[Value]]:
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, constant in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            values[variable] = Value(variable.aval, self, given=constant)

        def read(atoms: Sequence[Any]) -> list[Value]:
            return [
                Value(x.aval, self, given=x.val) if isinstance(x, core.Literal) else values[x] for x in atoms
            ]

        steps = []
        for equation in jaxpr.eqns:
            node = Node(equation, self, call, read(equation.invars))
            is_open = not self._is_opaque(equation)
            if is_open and (body := _inlined_body(equation)) is not None:
                node.steps, node.outputs = self._add(body, node.inputs, node)
            else:
                node.outputs = [Value(x.aval, self, node) for x in equation.outvars]
                node.bodies = _bodies(node) if is_open else []
                self.traced.append(node)
            values.update(zip(equation.outvars, node.outputs, strict=True))
            steps.append(node)
        return steps, read(jaxpr.outvars)

    def _link(self) -> None:
        for value in self.outputs:
            value.is_result |= value.graph is self
        live = []
        for node in reversed(self.traced):
            if node.equation.effects or any(x.users or x.is_result for x in node.outputs):
                live.append(node)
                for value in dict.fromkeys(node.inputs):
                    if value.graph is self:
                        value.users.append(node)
        self.nodes = live[::-1]
        for index, node in enumerate(self.nodes):
            node.index = index


def _inlined_body(equation: core.JaxprEqn) -> core.Jaxpr | None:
    params = equation.params
    if equation.primitive.name == "jit":
        shardings = (*params["in_shardings"], *params["out_shardings"])
        is_placed = any(isinstance(each, jax.sharding.Sharding) for each in shardings)
        return None if is_placed or has_compiler_settings(equation) else params["jaxpr"]
    return params["call_jaxpr"] if jax_function(equation) in _PLAIN_RULES else None


def has_compiler_settings(jit: core.JaxprEqn) -> bool:
    layouts = (*jit.params["in_layouts"], *jit.params["out_layouts"])
    return bool(jit.params["compiler_options_kvs"]) or any(each is not None for each in layouts)


def _bodies(node: Node) -> list[Graph]:
    params, inputs = node.params, node.inputs
    match node.name:
        case "scan":
            constants, _ = compat.scan_operand_counts(params)
            return [Graph(params["jaxpr"], node, inputs[:constants])]
        case "while":
            first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            return [
                Graph(params["cond_jaxpr"], node, inputs[:first]),
                Graph(params["body_jaxpr"], node, inputs[first:second]),
            ]
        case "cond":
            return [Graph(branch, node, inputs[1:]) for branch in params["branches"]]
        case "remat2":
            return [Graph(params["jaxpr"], node, inputs)]
    if node.name in KERNEL_CALLS:
        return []
    return [Graph(jaxpr, node) for jaxpr in core.jaxprs_in_params(params)]


def jax_function(equation: core.JaxprEqn) -> str | None:
    """The name of a function with a derivative rule, if the function and the rule are both in JAX's files."""
    rule = {"custom_jvp_call": "jvp_jaxpr_fun", "custom_vjp_call": "bwd"}.get(equation.primitive.name)
    if rule is None:
        return None
    function, derivative = (equation.params[name].debug_info for name in ("call_jaxpr", rule))
    if not all((each.func_filename or "").startswith(_JAX) for each in (function, derivative)):
        return None
    return function.func_name


def _frames(equation: core.JaxprEqn) -> list[Any]:
    traceback: Any = equation.source_info.traceback
    return [
        x for x in (traceback.frames if traceback else []) if not x.file_name.startswith((_JAX, "<frozen"))
    ]


def is_ours(equation: core.JaxprEqn) -> bool:
    """Whether an operation of this package traced it, as one does for `implementation="xla"`."""
    frames = (
        x for x in _frames(equation) if not x.file_name.startswith(_STANDARD_LIBRARY) or _is_installed(x)
    )
    return any(x.file_name.startswith(_PACKAGE + "ops" + os.sep) for x in itertools.islice(frames, 1))


def _is_installed(frame: Any) -> bool:
    folders = (path + os.sep for x in _FRAMEWORKS for path in getattr(sys.modules.get(x), "__path__", ()))
    return _INSTALLED.search(frame.file_name) is not None or frame.file_name.startswith(tuple(folders))


def users_line(equation: core.JaxprEqn) -> str | None:
    """The innermost frame outside the installed packages, or else in one of them, such as a model's."""
    frames = [x for x in _frames(equation) if not x.file_name.startswith(_PACKAGE)]
    installed = [x for x in frames if _is_installed(x)]
    own = [x for x in frames if not (_is_installed(x) or x.file_name.startswith(_STANDARD_LIBRARY))]
    return next((f"{x.file_name}:{x.line_num} in {x.function_name}" for x in (*own, *installed)), None)
