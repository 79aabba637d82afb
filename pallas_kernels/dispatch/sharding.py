"""Splits a call over a mesh, from the labels of `Problem.axes` alone.

A *split* says which mesh axes divide each label. Whatever sharding the operands arrive with, each device
gets a whole problem of its own, and the outputs that are sums are added up over the devices.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from pallas_kernels.core import compat
from pallas_kernels.core.composite import Composite
from pallas_kernels.core.mesh import left_to_compiler, mesh_of, resharded
from pallas_kernels.core.problem import Arrays, Problem, is_symbolic
from pallas_kernels.dispatch.call import KernelCall

type Run = Callable[..., Sequence[jax.Array]]


class Split:
    """How one call is divided among the devices of a mesh."""

    def __init__(
        self, call: KernelCall, operands: Sequence[Any], mesh: Any, requests: Mapping[str, Any]
    ) -> None:
        """`requests` has the `PartitionSpec`s of inputs and outputs, which are followed where possible."""
        self._call, self.mesh = call, mesh
        self._inputs, self._outputs = call.name_inputs(operands), call.outputs(operands)
        self._mesh_axes: dict[str | None, tuple[str, ...]] = {}
        arrays = {**self._inputs, **self._outputs}
        sizes = label_sizes(call, arrays)

        claims = [
            (name, label, entry)
            for name, spec in requests.items()
            for label, entry in zip(call.axes(name), spec, strict=False)
            if label is not None and entry is not None
        ]

        def priority(claim: tuple[str, str, Any]) -> tuple[bool, int, bool, bool, float]:
            """What most arrays have already, then what needs no sum, then what keeps a large one in place.

            Last comes a sum that only some operands split: those are weights, stored in shards as in FSDP.
            """
            name, label, _ = claim
            size = math.inf if is_symbolic(*arrays[name].shape) else math.prod(arrays[name].shape)
            agreeing = {other[0] for other in claims if other[1:] == claim[1:]}
            sharing = {
                other for other, x in self._inputs.items() if _is_long(call.axes(other), x.shape, label)
            }
            is_storage = self._is_contracted(label) and not sharing <= agreeing
            return is_storage, -len(agreeing), name in self._outputs, self._is_contracted(label), -size

        for _, label, entry in sorted(claims, key=priority):
            if not self._mesh_axes.get(label):
                self._mesh_axes[label] = self._usable(entry, sizes[label])

        self.in_specs = tuple(self._spec(name, x.shape) for name, x in self._inputs.items())
        self.out_specs = tuple(self._spec(name, x.shape) for name, x in self._outputs.items())

    def per_device(self, run: Run) -> Run:
        """`run` on one device's operands, followed by the sums. It sums a contraction by itself."""
        if self._contracted_over:
            run = functools.partial(run, contracted_over=self._contracted_over)

        def run_share(*operands: jax.Array) -> tuple[jax.Array, ...]:
            outputs = run(*map(self._take_share, self._inputs, operands))
            return tuple(map(self._sum_shares, self._outputs, outputs, self.out_specs))

        return run_share

    def shardings(self, specs: Sequence[PartitionSpec]) -> tuple[NamedSharding, ...]:
        return tuple(NamedSharding(self.mesh, spec) for spec in specs)

    @property
    def in_use(self) -> list[str]:
        return [axis for axes in self._mesh_axes.values() for axis in axes]

    @property
    def _contracted_over(self) -> tuple[str, ...]:
        cuts = (axes for label, axes in self._mesh_axes.items() if self._is_contracted(label))
        return tuple(axis for axes in cuts for axis in axes)

    def _is_contracted(self, label: str | None) -> bool:
        problem = self._call.problem
        is_joint = isinstance(problem, Composite) and label == problem.joint_label
        return is_joint or all(label not in self._call.axes(name) for name in self._outputs)

    def _parts(self, axes: Sequence[str]) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def _usable(self, entry: Any, sizes: set[int]) -> tuple[str, ...]:
        """As many of the entry's mesh axes as are free and cut axes of these sizes evenly."""
        usable: tuple[str, ...] = ()
        for axis in _flat([entry]):
            parts = self._parts((*usable, axis))
            is_even = 0 not in sizes and all(size % parts == 0 or parts % size == 0 for size in sizes)
            is_free = axis not in (*self.in_use, *compat.mapped_mesh_axes())
            if is_free and is_even and any(size % parts == 0 for size in sizes):
                usable = (*usable, axis)
        return usable

    def _spec(self, name: str, shape: tuple[int, ...]) -> PartitionSpec:
        cuts = [self._mesh_axes.get(label, ()) for label in self._call.axes(name)]
        pairs = zip(cuts, shape, strict=True)
        return PartitionSpec(
            *(axes if axes and size % self._parts(axes) == 0 else None for axes, size in pairs)
        )

    def _short_axes(self, name: str, shape: tuple[int, ...]) -> Iterator[tuple[int, jax.Array]]:
        """Axes with fewer entries than parts, such as 2 key heads on 4 devices, and this device's entry."""
        for axis, (label, size) in enumerate(zip(self._call.axes(name), shape, strict=True)):
            axes = self._mesh_axes.get(label, ())
            if 1 < size < self._parts(axes):
                yield axis, jax.lax.axis_index(axes) // (self._parts(axes) // size)

    def _take_share(self, name: str, x: jax.Array) -> jax.Array:
        for axis, index in self._short_axes(name, self._inputs[name].shape):
            x = jax.lax.dynamic_slice_in_dim(x, index, 1, axis)
        return x

    def _sum_shares(self, name: str, x: jax.Array, spec: PartitionSpec) -> jax.Array:
        whole = self._outputs[name].shape
        for axis, index in self._short_axes(name, whole):
            zeros = jnp.zeros((*x.shape[:axis], whole[axis], *x.shape[axis + 1 :]), x.dtype)
            x = jax.lax.dynamic_update_slice_in_dim(zeros, x, index, axis)
        summed = tuple(axis for axis in self.in_use if axis not in (*_flat(spec), *self._contracted_over))
        return jax.lax.psum(x, summed) if summed else x


def _is_long(labels: Sequence[str | None], shape: Sequence[int], label: str) -> bool:
    return label in labels and shape[labels.index(label)] != 1


def _flat(spec: Any) -> list[str]:
    entries = (entry if isinstance(entry, tuple) else (entry,) for entry in spec if entry is not None)
    return [axis for entry in entries for axis in entry]


def label_sizes(call: KernelCall, arrays: Mapping[str, Any]) -> dict[str, set[int]]:
    """The sizes of each label's axes, such as {32, 8, 1} for query heads, key heads and a shared mask."""
    sizes: dict[str, set[int]] = {}
    for name, x in arrays.items():
        for label, size in zip(call.axes(name), x.shape, strict=True):
            if label is not None:
                sizes.setdefault(label, set()).add(size)
    return sizes


def with_axis_types(mesh: AbstractMesh, kind: AxisType) -> AbstractMesh:
    """The mesh with all axes that are not manual made this `kind`."""
    kinds = tuple(each if each == AxisType.Manual else kind for each in mesh.axis_types)
    return AbstractMesh(mesh.axis_sizes, mesh.axis_names, kinds, abstract_device=mesh.abstract_device)


def split_by_types(call: KernelCall, types: Sequence[Any]) -> Split:
    """The split over explicit mesh axes, which the operands' types spell out."""
    return Split(
        call, types, mesh_of(types), call.name_inputs([each.sharding.spec.partitions for each in types])
    )


def over_explicit_axes(call: KernelCall, run: Run, *operands: jax.Array) -> Sequence[jax.Array]:
    """A kernel must see one device's share, so every explicit axis becomes manual."""
    split = split_by_types(call, [jax.typeof(x) for x in operands])
    return _over(split.mesh.explicit_axes, split, run, operands)


def over_axes_in_use(call: KernelCall, run: Run, *operands: jax.Array) -> Sequence[jax.Array]:
    """For plain JAX. It leaves the other explicit axes free for a `vmap` around it."""
    split = split_by_types(call, [jax.typeof(x) for x in operands])
    if split.in_use and call.problem.is_symbolic:  # JAX cannot fill in the sizes inside a `shard_map`.
        return left_to_compiler(run, list(split.shardings(split.out_specs)), *operands)
    return _over(split.in_use, split, run, operands) if split.in_use else run(*operands)


def _over(axes: Sequence[str], split: Split, run: Run, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
    return jax.shard_map(
        split.per_device(run),
        mesh=split.mesh,
        in_specs=split.in_specs,
        out_specs=split.out_specs,
        axis_names=set(axes),
        check_vma=False,
    )(*map(resharded, operands, split.shardings(split.in_specs)))


def on_every_device(run: Run, mesh: AbstractMesh, *operands: jax.Array) -> Sequence[jax.Array]:
    """Gathers the operands, and computes the whole call on each device."""
    whole, remaining = PartitionSpec(), set(mesh.axis_names) - set(mesh.manual_axes)
    return jax.shard_map(
        run, mesh=mesh, in_specs=whole, out_specs=whole, axis_names=remaining, check_vma=False
    )(*operands)


def vary_together[T](arrays: T) -> T:
    """Inside `shard_map`, casts a pytree's arrays to vary over the axes that any of them varies over."""
    varying = frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(arrays)))

    def cast(x: jax.Array) -> jax.Array:
        missing = varying - jax.typeof(x).manual_axis_type.varying
        return jax.lax.pcast(x, tuple(sorted(missing, key=str)), to="varying") if missing else x

    return jax.tree.map(cast, arrays)


def align(problem: Problem, inputs: Arrays) -> dict[str, jax.Array]:
    """Gives the inputs the types that their gradients will have. To be called before a `custom_vjp`.

    The transposes of these casts are what sums the gradient of a replicated input.
    """
    call = KernelCall(problem)
    operands = vary_together([inputs[name] for name in call.input_names])
    types = [jax.typeof(x) for x in operands]
    if mesh_of(types).explicit_axes:
        split = split_by_types(call, types)
        operands = list(map(resharded, operands, split.shardings(split.in_specs)))
    return call.name_inputs(operands)


def like(cotangent: jax.Array, primal: Any) -> jax.Array:
    """Reshards a cotangent as its primal is sharded over explicit axes."""
    sharding = jax.typeof(primal).sharding
    return resharded(cotangent, sharding) if sharding.mesh.explicit_axes else cotangent


def to_meet(x: jax.Array, other: jax.Array) -> jax.Array:
    """Reshards `x` over explicit axes so that it can broadcast against `other`, which has the same rank."""
    sharding = jax.typeof(other).sharding
    if not sharding.mesh.explicit_axes:
        return x
    pairs = zip(x.shape, sharding.spec.partitions, strict=True)
    entries = (entry if size > 1 else None for size, entry in pairs)
    return resharded(x, sharding.update(spec=PartitionSpec(*entries)))


def gathered(x: Any, axes: Sequence[int]) -> Any:
    """`x` with no explicit mesh axis on these axes, where JAX would refuse to reshape or index it."""
    sharding = jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return x
    entries = (None if axis in axes else entry for axis, entry in enumerate(sharding.spec.partitions))
    return resharded(x, sharding.update(spec=PartitionSpec(*entries)))
