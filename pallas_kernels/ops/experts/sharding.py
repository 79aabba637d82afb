"""Splits the layer over explicit mesh axes, by tokens, by experts and by the hidden width.

Each device routes its own tokens to its own experts, and the devices that share tokens add their results.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.core import compat
from pallas_kernels.core.mesh import mesh_of, resharded
from pallas_kernels.core.quantized import Quantized
from pallas_kernels.ops.experts.layer import AXES, Inputs


def over_explicit_axes(run: Callable[[Inputs], jax.Array], inputs: Inputs, splits_hidden: bool) -> jax.Array:
    """`run` on each device's share. The result is sharded as the tokens are."""
    mesh = mesh_of([jax.typeof(x) for x in jax.tree.leaves(inputs)])
    if not mesh.explicit_axes:
        return run(inputs)
    of_x, of_gate = (_mesh_axes(x) for x in (inputs.x, inputs.parameters["w_gate"]))

    def if_even(axes: tuple[str, ...], label: str) -> tuple[str, ...]:
        parts = math.prod(mesh.shape[axis] for axis in axes)
        held = [(x, AXES[name].find(label)) for name, x in inputs.parameters.items()]
        return axes if all(axis < 0 or _splits(x, axis, parts) for x, axis in held) else ()

    # Experts stay in place, and tokens come to them. A hidden width gives way to the tokens, as in FSDP.
    by_expert = if_even(of_gate[0], "e")
    by_token = [tuple(axis for axis in axes if axis not in by_expert) for axes in of_x[:-1]]
    free = tuple(axis for axis in of_gate[2] if splits_hidden and all(axis not in axes for axes in by_token))
    cuts = {"e": by_expert, "f": if_even(free, "f"), "d": ()}

    def spec_of(name: str, leaf: jax.Array) -> jax.P:
        return jax.P(*(cuts[x] if size > 1 else () for x, size in zip(AXES[name], leaf.shape, strict=True)))

    def run_share(own: Inputs) -> jax.Array:
        parameters = dict(own.parameters)
        if cuts["f"] and "b_down" in parameters:
            parameters["b_down"] = jnp.where(lax.axis_index(cuts["f"]) == 0, parameters["b_down"], 0)
        before = lax.axis_index(by_expert) * parameters["w_gate"].shape[0] if by_expert else 0
        out = run(dataclasses.replace(own, parameters=parameters, offset=own.offset + before))
        return lax.psum(out, (*by_expert, *cuts["f"]))

    tokens = jax.P(*by_token, None)
    parameters = {
        name: jax.tree.map(lambda leaf, name=name: spec_of(name, leaf), x)
        for name, x in inputs.parameters.items()
    }
    specs = dataclasses.replace(
        jax.tree.map(lambda _: jax.P(), inputs),
        x=tokens,
        experts=tokens,
        weights=tokens,
        parameters=parameters,
    )
    placed = jax.tree.map(lambda x, spec: resharded(x, jax.NamedSharding(mesh, spec)), inputs, specs)
    if not (axes := set(mesh.explicit_axes) - compat.mapped_mesh_axes()):
        return run(placed)
    by_device = jax.shard_map(run_share, mesh=mesh, in_specs=(specs,), out_specs=tokens, axis_names=axes)
    out = jax.jit(by_device, inline=True)(placed)  # An eager `shard_map` refuses the layer's `custom_vjp`.
    return jax.reshard(out, jax.NamedSharding(mesh, jax.P(*of_x)))


def _mesh_axes(x: Any) -> list[tuple[str, ...]]:
    entries = jax.typeof(x.values if isinstance(x, Quantized) else x).sharding.spec.partitions
    return [() if entry is None else entry if isinstance(entry, tuple) else (entry,) for entry in entries]


def _splits(x: Any, axis: int, parts: int) -> bool:
    """Whether each part has whole blocks, or all have the same one."""
    step = x.block_shape[axis] if isinstance(x, Quantized) and x.scale.shape[axis] > 1 else 1
    return x.shape[axis] % (parts * step) == 0
