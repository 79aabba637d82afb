"""Products with the bias, activation, gate and residual that follow them, and ragged products."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence, Set
from typing import Any

import jax
import numpy as np
from jax import lax

from pallas_kernels.analysis.accelerate.activations import ARGUMENT, match_activation
from pallas_kernels.analysis.accelerate.match import Match, Options, Recipe, check_floats, check_sizes
from pallas_kernels.analysis.matching.axes import (
    MOVES,
    Dims,
    Layout,
    View,
    is_rounding,
    is_widening,
    new_dims,
    same_dims,
    size_of,
)
from pallas_kernels.analysis.matching.expressions import Expression, evaluate
from pallas_kernels.analysis.matching.graph import MismatchError, Node, Value
from pallas_kernels.core.kernel import Priority
from pallas_kernels.core.problem import is_symbolic
from pallas_kernels.ops.matmul.api import ragged_dot
from pallas_kernels.ops.matmul.einsum import fused_dot_general

SHORTEST_SIDE = 768
FEWEST_MULTIPLICATIONS = 16 * 4096 * 14336
"""The least width and the least work at which a product has been timed against XLA's."""
_BASIC_RAGGED = lax.RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), [0], [0])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Product(Recipe):
    sizes: tuple[int, int, int, int]
    """The batch, or the groups, and m, k and n."""
    dtype: np.dtype
    result_dtype: np.dtype
    precision: Any

    @property
    def least_priority(self) -> Priority:
        return Priority.NATIVE

    def size_objection(self) -> str | None:
        _, _, k, n = self.sizes
        if min(k, n) < SHORTEST_SIDE or math.prod(self.sizes) < FEWEST_MULTIPLICATIONS:
            return "no kernel is known to beat XLA on a product so small or narrow"
        return None

    def narrows(self, options: Options) -> bool:
        return options.compute_dtype is not None and options.compute_dtype.itemsize == 2 < self.dtype.itemsize

    def _keywords(self, options: Options) -> dict[str, Any]:
        return {
            "precision": self.precision or lax.Precision.DEFAULT,
            "preferred_element_type": self.result_dtype,
            "implementation": options.implementation,
            "compute_dtype": options.compute_dtype,
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dense(Product):
    kind = "product"

    numbers: Any
    orders: tuple[tuple[int, ...], ...]
    """For lhs and rhs, the transpose that the original applies first."""
    is_gated: bool
    addends: tuple[tuple[str, Layout], ...]
    activation: Expression | None
    result: Layout

    def describe(self) -> str:
        batch, m, k, n = self.sizes
        names = [name for name, _ in self.addends]
        parts = ["a bias"] * ("bias" in names) + ["an activation"] * (self.activation is not None)
        parts += ["a gate"] * self.is_gated + ["a residual"] * ("residual" in names)
        return ", ".join([f"{f'{batch} times ' * (batch > 1)}{self.dtype}[{m}, {k}] @ [{k}, {n}]", *parts])

    def __call__(self, operands: Sequence[jax.Array], options: Options) -> jax.Array:
        lhs, rhs, *others = operands
        up = others.pop(0) if self.is_gated else None
        epilogue: dict[str, Any] = {name: f(x) for (name, f), x in zip(self.addends, others, strict=True)}
        if self.activation is not None:
            epilogue["activation"] = functools.partial(_activate, self.activation)
        keywords = self._keywords(options)
        return self.result(
            fused_dot_general(lhs, rhs, self.numbers, self.orders, up=up, **epilogue, **keywords)
        )


def _activate(activation: Expression, x: jax.Array) -> jax.Array:
    return evaluate(activation, {ARGUMENT.name: x})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ragged(Product):
    kind = "ragged product"

    def size_objection(self) -> str | None:
        is_small = math.prod(self.sizes) < FEWEST_MULTIPLICATIONS  # XLA multiplies each row by each group.
        return "no kernel is known to beat XLA on a product so small" if is_small else None

    def describe(self) -> str:
        groups, m, k, n = self.sizes
        return f"{self.dtype}[{m}, {k}] @ [{groups}, {k}, {n}]"

    def __call__(self, operands: Sequence[jax.Array], options: Options) -> jax.Array:
        lhs, rhs, group_sizes = operands
        return ragged_dot(lhs, rhs, group_sizes, **self._keywords(options))


def check_product(node: Node) -> None:
    check_sizes(*node.inputs)
    check_floats(node)
    if getattr(order := node.params.get("reduction_order"), "name", order) not in (None, "unordered"):
        raise MismatchError("it fixes the order of its sum")


def operand_dtype(node: Node) -> np.dtype:
    return max((x.dtype for x in node.inputs[:2]), key=lambda dtype: dtype.itemsize)


def match_ragged(node: Node) -> Match:
    check_product(node)
    numbers, (lhs, rhs, sizes) = node.params["ragged_dot_dimension_numbers"], node.inputs
    is_basic = numbers == _BASIC_RAGGED and [len(x.shape) for x in (lhs, rhs, sizes)] == [2, 3, 1]
    if not is_basic or node.params["group_offset"] is not None:
        raise MismatchError("it is not of the form [m, k] @ [groups, k, n]")
    recipe = Ragged(
        sizes=(rhs.shape[0], lhs.shape[0], lhs.shape[1], rhs.shape[2]),
        dtype=operand_dtype(node),
        result_dtype=node.output.dtype,
        precision=node.params["precision"],
    )
    return Match(recipe, node.inputs, [node])


@dataclasses.dataclass(frozen=True)
class _Chain:
    """A product and the steps after it that one kernel can take over."""

    nodes: tuple[Node, ...]
    addends: tuple[tuple[str, Node], ...] = ()
    activation: Expression | None = None
    up: tuple[Node, ...] = ()
    """The other product of a gate, and its moves."""

    @property
    def end(self) -> Value:
        return self.nodes[-1].output

    def then(self, *nodes: Node, **changes: Any) -> "_Chain":
        return dataclasses.replace(self, nodes=(*self.nodes, *nodes), **changes)


def match_products(node: Node, taken: Set[Node], *, fuses_activation: bool) -> Iterator[Match]:
    """The matches that start at a `dot_general`, longest first. The last is the product alone."""
    check_product(node)
    summed = zip(node.inputs, node.params["dimension_numbers"][0], strict=True)
    if all(any(x.aval.sharding.spec.partitions[axis] for axis in axes) for x, axes in summed):
        raise MismatchError("both its factors split its sum over explicit mesh axes")
    for chain in reversed(_chains(node, taken, fuses_activation)):
        if (match := _dense(chain)) is not None:
            yield match


def is_gate(node: Node, taken: Set[Node]) -> bool:
    return not is_symbolic(*node.output.shape) and bool(_chains(node, taken, fuses_activation=True)[-1].up)


def _chains(product: Node, taken: Set[Node], fuses_activation: bool) -> list[_Chain]:
    chain = _Chain((product,))
    found = [chain]
    while not any(name == "residual" for name, _ in chain.addends):
        user = chain.end.only_user
        may_activate = fuses_activation and chain.activation is None
        if may_activate and (activation := match_activation(chain.end)) and taken.isdisjoint(activation[1]):
            chain = chain.then(*activation[1], activation=activation[0])
        elif user is None or user in taken or not user.outputs or _size(user.output) != _size(chain.end):
            break
        elif user.name in MOVES or is_rounding(user):
            chain = chain.then(user)
            if not is_rounding(user):
                continue
        elif user.name == "add" and user.inputs[0] is not user.inputs[1]:
            (other,) = (x for x in user.inputs if x is not chain.end)
            is_whole = _size(View(other, new_dims(other.shape)).source().value) == _size(chain.end)
            name = "residual" if chain.addends or chain.activation is not None or is_whole else "bias"
            chain = chain.then(user, addends=(*chain.addends, (name, user)))
        elif user.name == "mul" and not chain.addends and (up := _up_product(chain, user, taken)):
            return [*found, chain.then(user, up=up)]
        else:
            break
        # A wider result would have a wider cotangent, and so a slower backward pass.
        if chain.end.dtype.itemsize < product.output.dtype.itemsize:
            return [*found, chain]
        if chain.end.dtype == product.output.dtype:
            found.append(chain)
    return found


def _size(value: Value) -> int:
    return math.prod(value.shape)


def _up_product(chain: _Chain, gate: Node, taken: Set[Node]) -> tuple[Node, ...]:
    """The nodes that make the gate's other factor, if that is a product with the same parameters."""
    product, others = chain.nodes[0], [x for x in gate.inputs if x is not chain.end]
    if chain.activation is None or len(others) != 1 or gate.output.dtype != product.output.dtype:
        return ()
    value, nodes = others[0], []
    while value.node and value.only_user and value.graph is gate.graph and value.node not in taken:
        nodes.append(value.node)
        if value.node.name == "dot_general":
            return tuple(nodes[::-1]) if value.node.params == product.params else ()
        if value.node.name not in MOVES and not is_widening(value.node):
            break
        value = value.node.inputs[0]
    return ()


def _dense(chain: _Chain) -> Match | None:
    product = chain.nodes[0]
    root_dims = new_dims(chain.end.shape)
    dims = _dims_back(chain.nodes, root_dims)
    if dims is None:
        return None
    out = View(product.output, dims[product])
    lhs, rhs = product.inputs
    numbers, out_dims = product.params["dimension_numbers"], out.dims
    up: Value | None = None
    weights_side = _weights_side(product)
    if chain.up:
        up_dims = _dims_back(chain.up, root_dims)
        if up_dims is None or not same_dims(up_dims[chain.up[0]], out.dims):
            return None
        shared = [_is_same_array(*pair) for pair in zip(product.inputs, chain.up[0].inputs, strict=True)]
        weights_side = int(shared[0])
        up = chain.up[0].inputs[weights_side]
        if not any(shared) or up.aval != product.inputs[weights_side].aval:
            return None
    (lhs_summed, _), (lhs_batch, _) = numbers
    middle = len(lhs.shape) - len(lhs_summed)
    batch, rows, columns = out_dims[: len(lhs_batch)], out_dims[len(lhs_batch) : middle], out_dims[middle:]
    if weights_side == 0:
        lhs, rhs, rows, columns = rhs, lhs, columns, rows
        numbers = tuple(pair[::-1] for pair in numbers)
    out_dims = (*batch, *rows, *columns)

    (lhs, lhs_order), (rhs, rhs_order) = _untransposed(lhs), _untransposed(rhs)
    if up is not None:
        up, up_order = _untransposed(up)
        if up_order != rhs_order:
            return None
    addends = []
    for name, node in chain.addends:
        side = next(i for i, x in enumerate(node.inputs) if x.node not in chain.nodes)
        addends.append((name, _unbroadcast(View(node.output, dims[node]).operand(side))))
    summed = math.prod(product.inputs[0].shape[axis] for axis in lhs_summed)
    recipe = Dense(
        sizes=(size_of(*batch), size_of(*rows), summed, size_of(*columns)),
        dtype=operand_dtype(product),
        result_dtype=chain.end.dtype,
        precision=product.params["precision"],
        numbers=numbers,
        orders=(lhs_order, rhs_order),
        is_gated=up is not None,
        addends=tuple((name, Layout.between(view.dims, out_dims, sparse=True)) for name, view in addends),
        activation=chain.activation,
        result=Layout.between(out_dims, root_dims),
    )
    operands = [lhs, rhs, *([up] if up else []), *(view.value for _, view in addends)]
    return Match(recipe, operands, sorted((*chain.nodes, *chain.up), key=lambda node: node.index))


def _dims_back(nodes: Sequence[Node], dims: Dims) -> dict[Node, Dims] | None:
    """Of each node's output, from those of the last. All are moves or elementwise, except the first."""
    found = {}
    for node in reversed(nodes):
        found[node] = dims
        if node.name in MOVES:
            if (earlier := View(node.output, dims).before_move()) is None:
                return None
            dims = earlier.dims
    return found


def _weights_side(product: Node) -> int:
    """A kernel wants the weights on the right, where Equinox and `einsum` often do not put them."""
    lhs, rhs = product.inputs
    (summed, _), (batch, _) = product.params["dimension_numbers"]
    user = product.output.only_user
    if user and user.name == "transpose":
        return int(not len(batch) <= user.params["permutation"][-1] < len(lhs.shape) - len(summed))
    return int(len(lhs.shape) >= len(rhs.shape) and len(rhs.shape) > len(summed) + len(batch))


def _is_same_array(first: Value, second: Value) -> bool:
    """Each layer of Flax casts its input for itself."""
    if first is not second and first.node and second.node and first.aval == second.aval:
        is_alike = first.node.name == second.node.name and first.node.params == second.node.params
        if is_alike and (first.node.name in MOVES or is_rounding(first.node)):
            return _is_same_array(first.node.inputs[0], second.node.inputs[0])
    return first is second


def _untransposed(value: Value) -> tuple[Value, tuple[int, ...]]:
    """A kernel reads a transposed operand in place, but XLA would copy it first."""
    if value.node and value.node.name == "transpose":
        return value.node.inputs[0], tuple(map(int, value.node.params["permutation"]))
    return value, tuple(range(len(value.shape)))


def _unbroadcast(view: View) -> View:
    source = view.source()
    return source if size_of(source.axes) < size_of(view.axes) else view
