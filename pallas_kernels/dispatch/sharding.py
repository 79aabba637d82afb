"""Splits a call over a mesh, from the labels of `Problem.axes` alone.

A *split* says which mesh axes divide each label. Whatever sharding the operands arrive with, each device
gets a whole problem of its own, and the outputs that are sums are added up over the devices.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    CompoundFactor,
    SdyShardingRule,
    custom_partitioning,
)
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from pallas_kernels.dispatch.call import Call
from pallas_kernels.dispatch.interface import Arrays, Problem

type Run = Callable[..., Sequence[jax.Array]]


class Split:
    """How one call is divided among the devices of a mesh."""

    def __init__(self, call: Call, operands: Sequence[Any], mesh: Any, wishes: Mapping[str, Any]) -> None:
        """`wishes` has the `PartitionSpec`s of inputs and outputs. They are followed as far as possible."""
        self._call, self.mesh = call, mesh
        inputs, outputs = call.name_inputs(operands), call.outputs(operands)
        self._mesh_axes: dict[str, tuple[str, ...]] = {}
        divisors = _divisors(call, {**inputs, **outputs})

        def priority(claim: tuple[str, str, Any]) -> tuple[bool, bool, int]:
            name, label, _ = claim
            needs_sum = any(label not in call.axes(output) for output in outputs)
            return name in outputs, needs_sum, -math.prod({**inputs, **outputs}[name].shape)

        claims = [
            (name, label, entry)
            for name, spec in wishes.items()
            for label, entry in zip(call.axes(name), spec, strict=False)
            if label in divisors and entry is not None
        ]
        for _, label, entry in sorted(claims, key=priority):
            if not self._mesh_axes.get(label):
                self._mesh_axes[label] = self._usable(entry, divisors[label])

        self.in_specs = tuple(self._spec(name, x.shape) for name, x in inputs.items())
        self.out_specs = tuple(self._spec(name, x.shape) for name, x in outputs.items())

    def per_device(self, run: Run) -> Run:
        """`run` on one device's operands, followed by the sums."""

        def run_and_sum(*operands: jax.Array) -> tuple[jax.Array, ...]:
            sums = ([axis for axis in self._in_use if axis not in _flat(spec)] for spec in self.out_specs)
            outputs = zip(run(*operands), sums, strict=True)
            return tuple(jax.lax.psum(x, tuple(axes)) if axes else x for x, axes in outputs)

        return run_and_sum

    def shardings(self, specs: Sequence[PartitionSpec]) -> tuple[NamedSharding, ...]:
        return tuple(NamedSharding(self.mesh, spec) for spec in specs)

    @property
    def _in_use(self) -> list[str]:
        return [axis for axes in self._mesh_axes.values() for axis in axes]

    def _usable(self, entry: Any, divisor: int) -> tuple[str, ...]:
        """As many of the entry's mesh axes as are free and divide the label evenly."""
        usable: tuple[str, ...] = ()
        for axis in _flat([entry]):
            if axis not in self._in_use and divisor % self.mesh.shape[axis] == 0:
                usable, divisor = (*usable, axis), divisor // self.mesh.shape[axis]
        return usable

    def _spec(self, name: str, shape: tuple[int, ...]) -> PartitionSpec:
        entries = []
        for label, size in zip(self._call.axes(name), shape, strict=True):
            axes = self._mesh_axes.get(label, ()) if label else ()
            is_shared = size < math.prod(self.mesh.shape[axis] for axis in axes)
            entries.append(None if is_shared or not axes else axes)
        return PartitionSpec(*entries)


def _flat(spec: Any) -> list[str]:
    entries = (entry if isinstance(entry, tuple) else (entry,) for entry in spec if entry is not None)
    return [axis for entry in entries for axis in entry]


def _divisors(call: Call, arrays: Mapping[str, Any]) -> dict[str, int]:
    """Into how many equal parts each label can be cut at most: with 32 and 8 heads, into 8."""
    sizes: dict[str, list[int]] = {}
    for name, x in arrays.items():
        for label, size in zip(call.axes(name), x.shape, strict=True):
            if label is not None:
                sizes.setdefault(label, []).extend([size] if size != 1 else [])
    return {label: max(math.gcd(*found), 1) if all(found) else 1 for label, found in sizes.items()}


def mesh_of(types: Sequence[Any]) -> AbstractMesh:
    """The mesh that these abstract values live on, which may be empty."""
    meshes = (each.sharding.mesh for each in types if not each.sharding.mesh.empty)
    return next(meshes, jax.sharding.get_abstract_mesh())


def split_by_types(call: Call, types: Sequence[Any]) -> Split:
    """The split over explicit mesh axes, which the operands' types spell out."""
    return Split(call, types, mesh_of(types), call.name_inputs([each.sharding.spec for each in types]))


def over_explicit_axes(call: Call, run: Run, *operands: jax.Array) -> Sequence[jax.Array]:
    split = split_by_types(call, [jax.typeof(x) for x in operands])
    return jax.shard_map(
        split.per_device(run),
        mesh=split.mesh,
        in_specs=split.in_specs,
        out_specs=split.out_specs,
        axis_names=set(split.mesh.explicit_axes),
        check_vma=False,
    )(*map(_resharded, operands, split.shardings(split.in_specs)))


def on_every_device(run: Run, mesh: AbstractMesh, *operands: jax.Array) -> Sequence[jax.Array]:
    """Gathers the operands, and computes the whole call on each device."""
    whole, remaining = PartitionSpec(), set(mesh.axis_names) - set(mesh.manual_axes)
    return jax.shard_map(
        run, mesh=mesh, in_specs=whole, out_specs=whole, axis_names=remaining, check_vma=False
    )(*operands)


def over_automatic_axes(call: Call, run: Run, *operands: jax.Array) -> Sequence[jax.Array]:
    """Leaves the split to the compiler, which calls back once it has propagated the shardings."""

    def partition(mesh: Any, inputs: Any, outputs: Any) -> Any:
        # The compiler does not enforce the rule, so these shardings are only wishes.
        arrays = {**call.name_inputs(inputs), **dict(zip(call.problem.outputs, outputs, strict=True))}
        split = Split(call, inputs, mesh, {name: x.sharding.spec for name, x in arrays.items()})
        return mesh, split.per_device(run), split.shardings(split.out_specs), split.shardings(split.in_specs)

    partitioned = custom_partitioning(lambda *operands: tuple(run(*operands)))
    partitioned.def_partition(partition=partition, sharding_rule=_propagation_rule(call, operands))
    return partitioned(*operands)


def _propagation_rule(call: Call, operands: Sequence[Any]) -> SdyShardingRule:
    """Tells Shardy which axes go together. An axis longer than its label's divisor is a compound of two."""
    inputs, outputs = call.name_inputs(operands), call.outputs(operands)
    divisors = _divisors(call, {**inputs, **outputs})
    compound_sizes: dict[str, int] = {}
    factors: dict[Any, str] = {}

    def factor(*key: Any) -> str:
        return factors.setdefault(key, f"f{len(factors)}")

    def axis_factor(name: str, axis: int, label: str | None, size: int) -> Any:
        if label is None or size == 1 or divisors[label] == 1:
            return factor(name, axis)
        if size == divisors[label]:
            return factor(label)
        compound_sizes[factor(label, "rest", size)] = size // divisors[label]
        compound_sizes[factor(label)] = divisors[label]
        return CompoundFactor(factor(label), factor(label, "rest", size))

    def mappings(arrays: Mapping[str, Any]) -> tuple[ArrayMapping, ...]:
        return tuple(
            ArrayMapping(*map(functools.partial(axis_factor, name), range(x.ndim), call.axes(name), x.shape))
            for name, x in arrays.items()
        )

    operand_mappings, result_mappings = mappings(inputs), mappings(outputs)
    # JAX wants the sizes of just those factors that never make up a whole axis.
    whole = {each for mapping in (*operand_mappings, *result_mappings) for each in mapping}
    sizes: dict[str, Any] = {name: size for name, size in compound_sizes.items() if name not in whole}
    return SdyShardingRule(operand_mappings, result_mappings, **sizes)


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
    call = Call(problem)
    operands = vary_together([inputs[name] for name in call.input_names])
    types = [jax.typeof(x) for x in operands]
    if mesh_of(types).explicit_axes:
        split = split_by_types(call, types)
        operands = list(map(_resharded, operands, split.shardings(split.in_specs)))
    return call.name_inputs(operands)


def like(cotangent: jax.Array, primal: Any) -> jax.Array:
    """Reshards a cotangent as its primal is sharded over explicit axes."""
    sharding = jax.typeof(primal).sharding
    return _resharded(cotangent, sharding) if sharding.mesh.explicit_axes else cotangent


def _resharded(x: jax.Array, sharding: NamedSharding) -> jax.Array:
    return x if jax.typeof(x).sharding == sharding else jax.reshard(x, sharding)
