"""Splits the layer over explicit mesh axes, by tokens, by experts and by the hidden width.

Each device routes its own tokens to its own experts, and the devices that share tokens add their results.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.core import compat
from pallas_kernels.core.mesh import resharded
from pallas_kernels.core.quantized import Quantized
from pallas_kernels.ops.experts.layer import AXES, Inputs


def over_explicit_axes(run: Callable[[Inputs], jax.Array], inputs: Inputs, splits_hidden: bool) -> jax.Array:
    return Shares(inputs, splits_hidden).summed(run) if inputs.mesh.explicit_axes else run(inputs)


class Shares:
    """Each device's part of the inputs."""

    def __init__(self, inputs: Inputs, splits_hidden: bool) -> None:
        self._mesh = mesh = inputs.mesh
        self._axes = set(mesh.explicit_axes) - compat.mapped_mesh_axes()
        self._of_x = _mesh_axes(inputs.x)
        of_gate = [
            tuple(x for x in axes if x in self._axes) for axes in _mesh_axes(inputs.parameters["w_gate"])
        ]

        def if_even(axes: tuple[str, ...], label: str) -> tuple[str, ...]:
            parts = math.prod(mesh.shape[axis] for axis in axes)
            held = [(x, AXES[name].find(label)) for name, x in inputs.parameters.items()]
            return axes if all(axis < 0 or _splits(x, axis, parts) for x, axis in held) else ()

        # Experts stay in place, and tokens come to them. A hidden width gives way to the tokens, as in FSDP.
        by_expert = if_even(of_gate[0], "e")
        by_token = [tuple(axis for axis in axes if axis not in by_expert) for axes in self._of_x[:-1]]
        token_axes = tuple(axis for axes in by_token for axis in axes)
        free = tuple(axis for axis in of_gate[2] if splits_hidden and axis not in token_axes)
        self._cuts = cuts = {"e": by_expert, "f": if_even(free, "f"), "d": ()}
        self._tokens, self._rows = jax.P(*by_token, None), jax.P((*token_axes, *by_expert), cuts["f"])

        def spec_of(name: str, leaf: jax.Array) -> jax.P:
            pairs = zip(AXES[name], leaf.shape, strict=True)
            return jax.P(*(cuts[label] if size > 1 else () for label, size in pairs))

        self._specs = dataclasses.replace(
            jax.tree.map(lambda _: jax.P(), inputs),
            x=self._tokens,
            experts=self._tokens,
            weights=self._tokens,
            parameters={
                name: jax.tree.map(functools.partial(spec_of, name), x)
                for name, x in inputs.parameters.items()
            },
        )
        self._inputs = self._placed(inputs, self._specs)

    def rows(self, run: Callable[[Inputs], list[jax.Array]]) -> list[jax.Array]:
        """`run` gives arrays [rows, f]. In the results, one device's rows follow another's."""
        return self._on_each_device(run, [], self._rows) if self._axes else run(self._inputs)

    def summed(self, run: Callable[..., jax.Array], *rows: jax.Array) -> jax.Array:
        """`run` takes the inputs and its part of `rows`. The result is sharded as the tokens are."""
        if not self._axes:
            return run(self._inputs, *rows)

        def run_and_add(*own: Any) -> jax.Array:
            return lax.psum(run(*own), (*self._cuts["e"], *self._cuts["f"]))

        out = self._on_each_device(run_and_add, rows, self._tokens)
        return jax.reshard(out, jax.NamedSharding(self._mesh, jax.P(*self._of_x)))

    def _on_each_device[T](self, run: Callable[..., T], rows: Sequence[jax.Array], out_specs: jax.P) -> T:
        specs = (self._specs, *[self._rows] * len(rows))

        @functools.partial(jax.jit, inline=True)  # An eager `shard_map` refuses the layer's `custom_vjp`.
        @jax.shard_map(mesh=self._mesh, in_specs=specs, out_specs=out_specs, axis_names=self._axes)
        def run_share(own: Inputs, *own_rows: jax.Array) -> T:
            return run(self._localized(own), *own_rows)

        return run_share(self._inputs, *(self._placed(x, self._rows) for x in rows))

    def _localized(self, own: Inputs) -> Inputs:
        """With the number of this device's first expert, and a last bias that only one device adds."""
        parameters, by_expert, by_hidden = dict(own.parameters), self._cuts["e"], self._cuts["f"]
        if by_hidden and "b_down" in parameters:
            parameters["b_down"] = jnp.where(lax.axis_index(by_hidden) == 0, parameters["b_down"], 0)
        before = lax.axis_index(by_expert) * parameters["w_gate"].shape[0] if by_expert else 0
        return dataclasses.replace(own, parameters=parameters, offset=own.offset + before)

    def _placed[T](self, arrays: T, specs: Any) -> T:
        return jax.tree.map(lambda x, spec: resharded(x, jax.NamedSharding(self._mesh, spec)), arrays, specs)


def _mesh_axes(x: Any) -> list[tuple[str, ...]]:
    entries = jax.typeof(x.values if isinstance(x, Quantized) else x).sharding.spec.partitions
    return [() if entry is None else entry if isinstance(entry, tuple) else (entry,) for entry in entries]


def _splits(x: Any, axis: int, parts: int) -> bool:
    """Whether each part has whole blocks, or all have the same one."""
    step = x.block_shape[axis] if isinstance(x, Quantized) and x.scale.shape[axis] > 1 else 1
    return x.shape[axis] % (parts * step) == 0
