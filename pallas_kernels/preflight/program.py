"""Walks a traced program for its products, and follows values to see what they share and where they go."""

import collections
import dataclasses
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from pallas_kernels.attention.problem import AttentionProblem
from pallas_kernels.dispatch.primitive import kernel_p
from pallas_kernels.hardware.chip import Chip
from pallas_kernels.matmul.problem import MatmulProblem
from pallas_kernels.preflight import rules
from pallas_kernels.preflight.costs import Product
from pallas_kernels.preflight.rules import Finding

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = (_PACKAGE, os.path.dirname(jax.__file__) + os.sep, os.path.dirname(os.__file__) + os.sep)
_RELABELLINGS = ("convert_element_type", "reshape", "broadcast_in_dim", "squeeze", "copy")
_LARGEST_HEAD = 256


@dataclasses.dataclass(frozen=True)
class _Site:
    place: str = ""
    count: int = 1
    in_loop: bool = False


@dataclasses.dataclass(eq=False)
class _Scores:
    """The result of a product that may turn out to be attention's scores."""

    product: Product
    site: _Site
    is_summed: bool = False
    is_reported: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class _Value:
    identity: object = dataclasses.field(default_factory=object)
    """Shared by casts and reshapes of one array."""
    scores: _Scores | None = None
    steps: frozenset[str] = frozenset()
    """The operations between `scores` and this value."""


class Walk:
    def __init__(self, chip: Chip) -> None:
        self._chip = chip
        self._findings: list[tuple[Finding, str, int]] = []
        self._readers: dict[Any, list[tuple[Product, _Site, object]]] = collections.defaultdict(list)

    def findings(self, jaxpr: core.Jaxpr) -> list[Finding]:
        self._jaxpr(jaxpr, [], _Site())
        for readers in self._readers.values():
            distinct = list({weights: (product, site) for product, site, weights in readers}.values())
            if len(distinct) > 1:
                self._add([rules.of_shared_input([each for each, _ in distinct], self._chip)], distinct[0][1])
        return rules.gathered(self._findings)

    def _add(self, findings: Any, site: _Site) -> None:
        self._findings += [(finding, site.place, site.count) for finding in findings]

    def _jaxpr(self, jaxpr: core.Jaxpr, arguments: Sequence[_Value], site: _Site) -> list[_Value]:
        values: dict[Any, _Value] = collections.defaultdict(_Value)
        if len(arguments) == len(jaxpr.invars):
            values.update(zip(jaxpr.invars, arguments, strict=True))

        def read(variables: Sequence[Any]) -> list[_Value]:
            return [_Value() if isinstance(each, core.Literal) else values[each] for each in variables]

        for step in jaxpr.eqns:
            here = dataclasses.replace(site, place=_users_line(step) or site.place)
            results = self._step(step, read(step.invars), here)
            if len(results) == len(step.outvars):
                values.update(zip(step.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def _step(self, step: core.JaxprEqn, operands: list[_Value], site: _Site) -> list[_Value]:
        name = step.primitive.name
        if step.primitive is kernel_p:
            return self._kernel(step, operands, site)
        if name == "dot_general":
            return [
                self._product(step, _plain_product(step), operands, site, step.params["dimension_numbers"])
            ]
        if inner := list(_inner_jaxprs(step)) if name not in ("pallas_call", "core_map") else []:
            if name in ("scan", "while"):
                site = _Site(site.place, site.count * step.params.get("length", 1), in_loop=True)
            # Products in different branches or loops cannot be joined, so no value is followed into them.
            followed = [] if name in ("scan", "while", "cond") else operands
            return [self._jaxpr(jaxpr, followed, site) for jaxpr in inner][-1]
        return [_passed_on(step, operands)]

    def _kernel(self, step: core.JaxprEqn, operands: list[_Value], site: _Site) -> list[_Value]:
        call = step.params["call"]
        problem, mapped = call.problem, math.prod(call.mapped_shape([each.aval for each in step.invars]))
        if isinstance(problem, AttentionProblem):
            precision = problem.precision or "default"
            self._add(
                rules.of_flash_attention(problem.flops * mapped, problem.dtype, precision, self._chip), site
            )
        if not isinstance(problem, MatmulProblem):
            return []
        by_name, types = call.name_inputs(operands), call.name_inputs([each.aval for each in step.invars])
        shares_weights = math.prod(types["rhs"].shape[: call.mapped_axes]) == 1
        product = Product(
            m=problem.m * (mapped if shares_weights else 1),
            n=problem.n,
            k=problem.k,
            batch=problem.batch * (1 if shares_weights else mapped),
            groups=problem.groups if problem.ragged_role == "m" else 1,
            dtype=problem.dtype,
            precision=precision_name(problem.precision),
            minor_sides=("m" if problem.lhs_transposed else "k", "k" if problem.rhs_transposed else "n", "n"),
            is_ours=True,
        )
        form = problem.lhs_axes if problem.is_plain else None
        return [self._product(step, product, [by_name["lhs"], by_name["rhs"]], site, form)]

    def _product(
        self, step: core.JaxprEqn, product: Product, factors: list[_Value], site: _Site, form: Any
    ) -> _Value:
        """`form` is equal for products that could be joined, and None for one that cannot."""
        self._add(rules.of_product(product, self._chip), site)
        if "transpose(" in str(step.source_info.name_stack) or not product.flops:
            return _Value()  # A backward pass follows from the forward one, which is where the fix goes.
        if form is not None and product.batch == 1:
            key = factors[0].identity, form, product.m, product.k, product.dtype, product.precision
            self._readers[key].append((product, site, factors[1].identity))
        for factor in factors:
            if factor.scores and _is_softmax(factor) and not factor.scores.is_reported:
                factor.scores.is_reported = True
                self._add([rules.of_score_matrix(factor.scores.product, self._chip)], factor.scores.site)
        has_heads = product.batch > 1 or (
            product.k <= _LARGEST_HEAD and min(product.m, product.n) > product.k
        )
        return _Value(scores=_Scores(product, site) if has_heads else None)


def _is_softmax(value: _Value) -> bool:
    """Blocked attention also sums exponentials, but in a loop, and it divides only at the end."""
    assert value.scores
    is_normalized = "div after exp" in value.steps or not value.scores.site.in_loop
    return "exp" in value.steps and value.scores.is_summed and is_normalized


def _passed_on(step: core.JaxprEqn, operands: list[_Value]) -> _Value:
    name = step.primitive.name.replace("exp2", "exp")
    if not operands or not step.outvars:
        return _Value()
    sizes = [math.prod(getattr(each.aval, "shape", ())) for each in (*step.invars, step.outvars[0])]
    identity = operands[0].identity if name in _RELABELLINGS and sizes[0] == sizes[-1] else object()
    for operand, size in zip(operands, sizes, strict=False):
        if operand.scores and name == "reduce_sum" and "exp" in operand.steps:
            operand.scores.is_summed = True
        elif operand.scores and size == sizes[-1]:
            label = "div after exp" if name == "div" and "exp" in operand.steps else name
            return _Value(identity, operand.scores, operand.steps | {label})
    return _Value(identity)


def _inner_jaxprs(step: core.JaxprEqn) -> Iterator[core.Jaxpr]:
    for parameter in step.params.values():
        for each in parameter if isinstance(parameter, tuple | list) else [parameter]:
            if isinstance(each, core.Jaxpr | core.ClosedJaxpr):
                yield getattr(each, "jaxpr", each)


def _plain_product(step: core.JaxprEqn) -> Product:
    types: list[Any] = [each.aval for each in step.invars]
    (lhs, rhs), (summed, batched) = types, step.params["dimension_numbers"]
    batch, k = (math.prod(lhs.shape[axis] for axis in axes[0]) for axes in (batched, summed))
    m, n = (
        math.prod(size for axis, size in enumerate(x.shape) if axis not in (*summed[side], *batched[side]))
        for side, x in enumerate((lhs, rhs))
    )
    lhs_minor, rhs_minor = (
        "k" if x.ndim - 1 in summed[side] else "mn"[side] for side, x in enumerate((lhs, rhs))
    )
    return Product(
        m=m,
        n=n,
        k=k,
        batch=batch,
        dtype=max((jnp.dtype(x.dtype) for x in (lhs, rhs)), key=lambda dtype: dtype.itemsize),
        precision=precision_name(step.params["precision"]),
        minor_sides=(lhs_minor, rhs_minor, "n"),
    )


def precision_name(precision: Any) -> str:
    """ "default", "high" or "highest". A dot algorithm counts as the level that costs about the same."""
    if isinstance(precision, tuple):
        return max(precision, key=lambda level: level.value).name.lower()
    name = str(precision)
    if name.endswith(("X6", "X9")) or name.startswith(("F32_F32", "F64")):
        return "highest"
    return "high" if name.endswith("X3") else "default"


def _users_line(step: core.JaxprEqn) -> str | None:
    """The innermost frame outside Python's library and the installed packages, such as JAX and Flax."""
    traceback: Any = step.source_info.traceback
    for frame in traceback.frames if traceback else []:
        is_installed = f"{os.sep}site-packages{os.sep}" in frame.file_name
        if not (is_installed or frame.file_name.startswith((*_LIBRARIES, "<frozen"))):
            return f"{frame.file_name}:{frame.line_num} in {frame.function_name}"
    return None
