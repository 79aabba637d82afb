"""Walks a traced program for its products, and follows values to see what they share and where they go."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.extend import core

from pallas_kernels.analysis.matching.graph import KERNEL_CALLS, PRODUCTS, Graph, users_line
from pallas_kernels.analysis.matching.score_matrices import ScoreMatrices, ScoreMatrix
from pallas_kernels.analysis.preflight import rules, sharding
from pallas_kernels.analysis.preflight.costs import Product
from pallas_kernels.analysis.preflight.precision import read_precision
from pallas_kernels.analysis.preflight.rules import Finding
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.problem import is_symbolic
from pallas_kernels.dispatch.primitive import kernel_p
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.matmul import ragged
from pallas_kernels.ops.matmul.problem import MatmulPass, MatmulProblem

_RELABELLINGS = ("convert_element_type", "reshape", "broadcast_in_dim", "squeeze", "copy")
_MARKS = ("reverse_only", "pvary", "reshard")
_LARGEST_HEAD = 256


@dataclasses.dataclass(frozen=True)
class _Site:
    place: str = ""
    count: int = 1
    in_loop: bool = False


@dataclasses.dataclass(eq=False)
class _Seen:
    """A product of the program, and what its surroundings have shown about it."""

    product: Product
    site: _Site
    is_backward: bool
    is_attention: bool = False
    """Whether it makes a matrix of attention scores, or uses one."""

    def needs(self, finding: Finding) -> bool:
        if self.is_attention:
            return finding.kind == "precision"  # Flash attention replaces the product, whatever its shape.
        return not (self.is_backward and finding.kind == "few_rows")  # A gradient's rows need not be a batch.


@dataclasses.dataclass(frozen=True, eq=False)
class _Value:
    identity: object = dataclasses.field(default_factory=object)
    """Shared by casts and reshapes of one array."""
    is_activation: bool = False
    """It comes from a product or an embedding, so it is no weight."""
    is_gathered: bool = False


class Walk:
    def __init__(self, chip: Chip) -> None:
        self._chip = chip
        self._findings: list[tuple[Finding, str, int]] = []
        self._seen: list[_Seen] = []
        self._matrices: dict[int, ScoreMatrix] = {}
        """By the identity of either product's equation."""
        self._readers: dict[Any, list[tuple[Product, _Site, object]]] = collections.defaultdict(list)
        """Products that share a left factor and could be joined, each with the identity of its weights."""

    def findings(self, jaxpr: core.Jaxpr, name: str) -> list[Finding]:
        """`name` is the place of a product that no line can be found for."""
        for graph in Graph(jaxpr).with_bodies():
            for matrix in ScoreMatrices(graph):
                self._matrices |= {id(node.equation): matrix for node in (matrix.scores, matrix.mix)}
        self._jaxpr(jaxpr, [], _Site(name))
        for seen in self._seen:
            self._add(filter(seen.needs, rules.of_product(seen.product, self._chip)), seen.site)
        for readers in self._readers.values():
            distinct = list({weights: (product, site) for product, site, weights in readers}.values())
            if len(distinct) > 1:
                self._add([rules.of_shared_input([each for each, _ in distinct], self._chip)], distinct[0][1])
        return rules.ranked(self._findings)

    def _add(self, findings: Iterable[Finding], site: _Site) -> None:
        self._findings += [(finding, site.place, site.count) for finding in findings]

    def _jaxpr(self, jaxpr: core.Jaxpr, arguments: Sequence[_Value], site: _Site) -> list[_Value]:
        values: dict[Any, _Value] = collections.defaultdict(_Value)
        if len(arguments) == len(jaxpr.invars):
            values.update(zip(jaxpr.invars, arguments, strict=True))

        def read(variables: Sequence[Any]) -> list[_Value]:
            return [_Value() if isinstance(each, core.Literal) else values[each] for each in variables]

        for step in jaxpr.eqns:
            here = dataclasses.replace(site, place=users_line(step) or site.place)
            operands = read(step.invars)
            results = self._step(step, operands, here)
            if len(results) != len(step.outvars):
                is_activation = step.primitive is kernel_p or any(each.is_activation for each in operands)
                results = [_Value(is_activation=is_activation) for _ in step.outvars]
            values.update(zip(step.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def _step(self, step: core.JaxprEqn, operands: list[_Value], site: _Site) -> list[_Value]:
        name = step.primitive.name
        if step.primitive in (kernel_p, ragged.ragged_p) or name in PRODUCTS:
            _check_fixed([size for each in step.invars for size in getattr(each.aval, "shape", ())], site)
        if step.primitive is kernel_p:
            return self._kernel(step, operands, site)
        if name == "dot_general":
            numbers = step.params["dimension_numbers"]
            product = _plain_product(step, numbers)
            if _has_weights_on_the_left(step, product, operands):
                return [self._product(step, product.transposed(), operands[::-1], site, (numbers, "swapped"))]
            return [self._product(step, product, operands, site, numbers)]
        if name == "ragged_dot_general" or step.primitive is ragged.ragged_p:
            return [self._product(step, _ragged_product(step), operands[:2], site, None)]
        if name not in KERNEL_CALLS and (inner := list(core.jaxprs_in_params(step.params))):
            if name in ("scan", "while"):
                length = step.params.get("length", 1)
                _check_fixed([length], site)
                site = _Site(site.place, site.count * length, in_loop=True)
            if name in ("scan", "while", "cond"):
                operands = operands[name == "cond" :]  # A branch does not get the index that picks it.
                return [self._jaxpr(each, _unrelated(operands), site) for each in inner][-1]
            return [self._jaxpr(each, operands, site) for each in inner][-1]
        return [_passed_on(step, operands)]

    def _kernel(self, step: core.JaxprEqn, operands: list[_Value], site: _Site) -> list[_Value]:
        call = step.params["call"]
        problem, mapped = call.problem, math.prod(call.mapped_shape([each.aval for each in step.invars]))
        types = call.name_inputs([each.aval for each in step.invars])
        if isinstance(problem, AttentionProblem):
            share = mapped / sharding.count_shards((types["query"], call.axes("query")))
            work = problem.flops * share, problem.bytes_moved * share
            precision = read_precision(problem.precision)
            self._add(rules.of_flash_attention(*work, problem.dtype, precision, self._chip), site)
        if not isinstance(problem, MatmulProblem):
            return []
        by_name = call.name_inputs(operands)
        shares_weights = math.prod(types["rhs"].shape[: call.mapped_axes]) == 1
        product = Product(
            m=problem.m * (mapped if shares_weights else 1),
            n=problem.n,
            k=problem.k,
            batch=problem.batch * (1 if shares_weights else mapped),
            groups=problem.groups if problem.ragged_role == "m" else 1,
            dtype=problem.dtype,
            rhs_bits=jax.dtypes.itemsize_bits(types["rhs"].dtype) if problem.rhs_block else None,
            precision=read_precision(problem.precision),
            minor_sides=("m" if problem.lhs_transposed else "k", "k" if problem.rhs_transposed else "n", "n"),
            is_ours=True,
        )
        shards = sharding.shards(
            (types["lhs"], call.axes("lhs")), (types["rhs"], call.axes("rhs")), problem.in_role("k")
        )
        for label, count in shards.items():
            is_mapped = label not in problem.sizes
            side = ("m" if shares_weights else "batch") if is_mapped else problem.role(str(label))
            product = _divided(product, side, count)
        form = problem.lhs_axes if problem.is_plain else None
        site = dataclasses.replace(site, count=site.count * len(problem.rhs_names))  # A gated product is two.
        # Only `expert_mlp` gives a ragged product an epilogue.
        is_bare = problem.pass_name is MatmulPass.FORWARD and not problem.has_epilogue
        lhs = by_name["lhs"] if is_bare else dataclasses.replace(by_name["lhs"], is_gathered=False)
        return [self._product(step, product, [lhs, by_name["rhs"]], site, form)]

    def _product(
        self, step: core.JaxprEqn, product: Product, factors: list[_Value], site: _Site, form: Any
    ) -> _Value:
        """`form` is equal for products that could be joined, and None for one that cannot."""
        seen = _Seen(product, site, is_backward="transpose(" in str(step.source_info.name_stack))
        self._seen.append(seen)
        if seen.is_backward or not product.flops:
            # A backward pass follows from the forward one, which is where the fix goes.
            return _Value(is_activation=True)
        if product.groups > 1 and factors[0].is_gathered:
            self._add([rules.of_expert_layer(product, self._chip)], site)
        if form is not None and product.batch == 1:
            key = factors[0].identity, form, product.m, product.k, product.dtype, product.precision
            self._readers[key].append((product, site, factors[1].identity))
        if (matrix := self._matrices.get(id(step))) and _is_attention(matrix, site):
            seen.is_attention = True
            if step is matrix.scores.equation:
                self._add([rules.of_score_matrix(product, self._chip)], site)
        return _Value(is_activation=True)


def _check_fixed(sizes: Sequence[Any], site: _Site) -> None:
    if symbolic := [size for size in sizes if is_symbolic(size)]:
        raise ValueError(
            f"pk.preflight estimates times from sizes, but the size '{symbolic[0]}' at {site.place} is "
            "symbolic. Pass arguments of a typical fixed shape."
        )


def _unrelated(values: Sequence[_Value]) -> list[_Value]:
    """Products in different branches or loops cannot be joined, so values get new identities in them."""
    return [_Value(is_activation=each.is_activation) for each in values]


def _has_weights_on_the_left(step: core.JaxprEqn, product: Product, factors: list[_Value]) -> bool:
    """As in `weights @ x`, which is how Equinox writes a layer."""
    lhs, rhs = factors
    is_vector = product.n == 1 and len(getattr(step.invars[1].aval, "shape", ())) == 1
    return product.batch == 1 and not lhs.is_activation and (rhs.is_activation or is_vector)


def _is_attention(matrix: ScoreMatrix, site: _Site) -> bool:
    """Not a softmax over a vocabulary, and not blocked attention, which divides only after its loop."""
    scores = _plain_product(matrix.scores.equation, matrix.scores.params["dimension_numbers"])
    has_heads = scores.batch > 1 or (scores.k <= _LARGEST_HEAD and min(scores.m, scores.n) > scores.k)
    return has_heads and (matrix.is_normalized or not site.in_loop)


def _passed_on(step: core.JaxprEqn, operands: list[_Value]) -> _Value:
    name = step.primitive.name
    if not operands or not step.outvars:
        return _Value()
    sizes = [math.prod(getattr(each.aval, "shape", ())) for each in (*step.invars, step.outvars[0])]
    identity = operands[0].identity if name in _RELABELLINGS and sizes[0] == sizes[-1] else object()
    is_activation = name == "gather" or any(each.is_activation for each in operands)
    passes_rows = name in (*_RELABELLINGS, *_MARKS, "select_n") and any(each.is_gathered for each in operands)
    return _Value(identity, is_activation, is_gathered=name == "gather" or passes_rows)


def _ragged_product(step: core.JaxprEqn) -> Product:
    _, rhs, sizes = (cast(jax.core.ShapedArray, each.aval) for each in step.invars[:3])
    if step.primitive is ragged.ragged_p:
        numbers = ragged.dimension_numbers(step.params["axes"], sizes.ndim - 1)
    else:
        numbers = step.params["ragged_dot_dimension_numbers"]
    product = _plain_product(step, numbers.dot_dimension_numbers, numbers.rhs_group_dimensions)
    groups = max(1, math.prod(rhs.shape[axis] for axis in numbers.rhs_group_dimensions))
    return dataclasses.replace(product, n=product.n // groups, groups=groups)


def _plain_product(step: core.JaxprEqn, numbers: Any, group_axes: Sequence[int] = ()) -> Product:
    types: list[Any] = [each.aval for each in step.invars[:2]]
    (lhs, rhs), (summed, batched) = types, numbers
    batch, k = (math.prod(lhs.shape[axis] for axis in axes[0]) for axes in (batched, summed))
    m, n = (
        math.prod(size for axis, size in enumerate(x.shape) if axis not in (*summed[side], *batched[side]))
        for side, x in enumerate((lhs, rhs))
    )
    lhs_minor, rhs_minor = (
        "k" if x.ndim - 1 in summed[side] else "mn"[side] for side, x in enumerate((lhs, rhs))
    )
    product = Product(
        m=m,
        n=n,
        k=k,
        batch=batch,
        dtype=max((jnp.dtype(x.dtype) for x in (lhs, rhs)), key=lambda dtype: dtype.itemsize),
        precision=read_precision(step.params["precision"]),
        minor_sides=(lhs_minor, rhs_minor, "n"),
    )

    def labelled(side: int) -> sharding.Labelled:
        labels: dict[int, Any] = {axis: ("mn"[side], axis) for axis in range(types[side].ndim)}
        for role, axes in (("k", summed[side]), ("batch", batched[side])):
            labels |= {axis: (role, index) for index, axis in enumerate(axes)}
        return types[side], [None if side and axis in group_axes else x for axis, x in labels.items()]

    shards: Any = sharding.shards(labelled(0), labelled(1), [("k", index) for index in range(len(summed[0]))])
    for (role, _), count in shards.items():
        product = _divided(product, role, count)
    return product


def _divided(product: Product, side: str, count: int) -> Product:
    sizes: dict[str, Any] = {side: -(-getattr(product, side) // count)}
    return dataclasses.replace(product, **sizes)
