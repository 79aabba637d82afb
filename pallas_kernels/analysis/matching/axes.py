"""Follows axes back through transposes, reshapes and broadcasts, and lays arrays out for a kernel."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.analysis.matching.graph import MismatchError, Node, Value

MOVES = frozenset({"transpose", "reshape", "squeeze", "broadcast_in_dim", "copy", "pvary"})
"""Primitives that change no element."""


@dataclasses.dataclass(eq=False)
class Axis:
    """An index that several arrays may share. A reshape that splits it gives it parts, major first."""

    size: int
    parts: tuple["Axis", ...] = ()


type Dim = tuple[Axis, ...]
"""The axes that one dimension of an array runs over, major first. It has none if its size is 1."""
type Dims = tuple[Dim, ...]


def atoms(*dims: Iterable[Axis]) -> Dim:
    """The finest parts of all these axes, in order."""
    return tuple(x for dim in dims for axis in dim for x in (atoms(axis.parts) if axis.parts else (axis,)))


def same_dims(first: Dims, second: Dims) -> bool:
    return list(map(atoms, first)) == list(map(atoms, second))


def size_of(*dims: Dim) -> int:
    return math.prod(axis.size for dim in dims for axis in dim)


def new_dims(shape: Sequence[int]) -> Dims:
    return tuple((Axis(size),) if size != 1 else () for size in shape)


@dataclasses.dataclass(frozen=True)
class View:
    """A value, with what each of its dimensions runs over. It is constant along every other axis."""

    value: Value
    dims: Dims

    @property
    def axes(self) -> Dim:
        return atoms(*self.dims)

    @property
    def node(self) -> Node:
        assert self.value.node is not None
        return self.value.node

    def depends_on(self, *dims: Dim) -> bool:
        return not set(self.axes).isdisjoint(atoms(*dims))

    def operand(self, index: int = 0) -> "View":
        """An input of the elementwise primitive that makes it."""
        value = self.node.inputs[index]
        return View(
            value, tuple(dim if size != 1 else () for dim, size in zip(self.dims, value.shape, strict=False))
        )

    def operands(self) -> list["View"]:
        return [self.operand(index) for index in range(len(self.node.inputs))]

    def before_move(self) -> "View | None":
        """The input of the move that makes it. None if there is none, or if it mixes axes up."""
        if self.value.made_by not in MOVES:
            return None
        params, source = self.node.params, self.node.inputs[0]
        dims: Dims | None
        if self.node.name == "transpose":
            dims = tuple(self.dims[params["permutation"].index(axis)] for axis in range(len(self.dims)))
        elif self.node.name == "broadcast_in_dim":
            places = zip(params["broadcast_dimensions"], source.shape, strict=True)
            dims = tuple(self.dims[place] if size != 1 else () for place, size in places)
        elif self.node.name == "reshape" and params["dimensions"] is not None:
            return None
        else:
            dims = _regrouped(self.dims, self.value.shape, source.shape)
        return None if dims is None else View(source, dims)

    def source(self, passes: Callable[[Node], bool] = lambda node: False) -> "View":
        """Goes back through all moves, and through the unary primitives that `passes`."""
        view = self
        while view.value.node:
            earlier = view.operand() if passes(view.node) else view.before_move()
            if earlier is None:
                break
            view = earlier
        return view

    def factors(self, summed: Sequence[Dim] | None = None) -> tuple["View", "View"]:
        """The inputs of the `dot_general` that makes it. By default, the summed axes are new."""
        contracted, batched = self.node.params["dimension_numbers"]
        if summed is None:
            summed = new_dims([self.node.inputs[0].shape[axis] for axis in contracted[0]])
        free = iter(self.dims[len(batched[0]) :])

        def factor(side: int) -> View:
            value = self.node.inputs[side]
            known = dict(zip(contracted[side], summed, strict=True))
            known |= dict(zip(batched[side], self.dims, strict=False))
            return View(value, tuple(known[i] if i in known else next(free) for i in range(len(value.shape))))

        return factor(0), factor(1)


def _regrouped(dims: Dims, shape: Sequence[int], new_shape: Sequence[int]) -> Dims | None:
    if [size for size in shape if size != 1] == [size for size in new_shape if size != 1]:
        kept = (dim for dim, size in zip(dims, shape, strict=True) if size != 1)
        return tuple(next(kept) if size != 1 else () for size in new_shape)
    pending, found = list(reversed(atoms(*dims))), []
    if size_of(tuple(pending)) != math.prod(new_shape) or 0 in new_shape:
        return None
    for size in new_shape:
        dim: Dim = ()
        while (missing := size // size_of(dim)) > 1:
            axis = pending.pop()
            if missing % axis.size:
                if axis.size % missing:
                    return None
                axis.parts = (Axis(missing), Axis(axis.size // missing))
                pending.append(axis.parts[1])
                axis = axis.parts[0]
            dim += (axis,)
        found.append(dim)
    return tuple(found)


def is_float(dtype: jnp.dtype) -> bool:
    """Of 16 bits or more. Rounding to fewer is quantization, which a kernel must not skip."""
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1


def is_rounding(node: Node) -> bool:
    """Whether it only changes the precision of floats."""
    return (
        node.name == "convert_element_type" and is_float(node.inputs[0].dtype) and is_float(node.output.dtype)
    )


def is_widening(node: Node) -> bool:
    if not is_rounding(node):
        return False
    old, new = node.inputs[0].dtype, node.output.dtype
    return old == new or old.itemsize < new.itemsize


@dataclasses.dataclass(frozen=True)
class Layout:
    """Takes an array from one grouping of axes to another, and is hashable.

    It reshapes to `split`, transposes by `order`, broadcasts to `spread`, and reshapes to `shape`.
    """

    split: tuple[int, ...]
    order: tuple[int, ...]
    spread: tuple[int, ...]
    places: tuple[int, ...]
    """Of the array's own axes in `spread`."""
    shape: tuple[int, ...]

    @classmethod
    def between(cls, source: Dims, target: Dims, *, sparse: bool = False) -> Self:
        """With `sparse`, a dimension along which the array is constant gets size 1."""
        source, target = (tuple(map(atoms, dims)) for dims in (source, target))
        if sparse:
            target = tuple(dim if set(dim) & set(atoms(*source)) else () for dim in target)
        # Axes that stay together are not split, since a sharded dimension may not allow it.
        pairs = [{pair for dim in dims for pair in itertools.pairwise(dim)} for dims in (source, target)]
        own, wanted = (_runs(dims, pairs[0] & pairs[1]) for dims in (source, target))
        if not set(own) <= set(wanted) or len(set(own)) < len(own) or len(set(wanted)) < len(wanted):
            raise MismatchError("the axes of its arrays do not line up as a kernel's do")
        return cls(
            split=tuple(map(size_of, own)),
            order=tuple(own.index(run) for run in wanted if run in own),
            spread=tuple(map(size_of, wanted)),
            places=tuple(place for place, run in enumerate(wanted) if run in own),
            shape=tuple(map(size_of, target)),
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.order != tuple(sorted(self.order)):
            x = lax.transpose(x.reshape(self.split), self.order)
        if len(self.places) < len(self.spread):
            x = x.reshape([self.spread[place] for place in self.places])
            x = lax.expand_dims(x, [place for place in range(len(self.spread)) if place not in self.places])
            x = jnp.broadcast_to(x, self.spread)
        return x.reshape(self.shape)


def _runs(dims: Dims, joined: set[tuple[Axis, Axis]]) -> list[Dim]:
    runs: list[Dim] = []
    for axis in atoms(*dims):
        if runs and (runs[-1][-1], axis) in joined:
            runs[-1] += (axis,)
        else:
            runs.append((axis,))
    return runs
