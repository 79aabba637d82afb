"""Finds out what every kernel call of a program would run on each device, without running anything."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from pallas_kernels.dispatch.choice import Choice
from pallas_kernels.hardware.chip import describe


@dataclasses.dataclass(eq=False)
class Recorder:
    choices: list[Choice] = dataclasses.field(default_factory=list)
    needs_compiling: bool = False
    """Under automatic mesh axes, only the compiler knows the per-device shapes."""


current_recorder = jax.make_user_context(None)
"""Part of `jit`'s cache key, so that functions that were traced before are traced again."""


def record(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Choice]:
    """The distinct per-device calls of `fn(*args, **kwargs)`.

    Arrays and `jax.ShapeDtypeStruct`s among the arguments are traced, and all else is passed as it is.
    Under an abstract mesh with an `AbstractDevice`, the calls are those for that device.
    """
    leaves, structure = jax.tree.flatten((args, kwargs))
    traced = {
        index: leaf
        for index, leaf in enumerate(leaves)
        if isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)
    }

    def program(arrays: dict[int, jax.Array]) -> list[jax.Array]:
        args, kwargs = jax.tree.unflatten(structure, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
        # The arguments count as results, or the gradients of a step that updates a model in place are dead.
        results = jax.tree.leaves((fn(*args, **kwargs), args, kwargs))
        return [leaf for leaf in results if isinstance(leaf, jax.Array)]

    recorder = Recorder()
    device = jax.sharding.get_abstract_mesh().abstract_device
    platforms = None if device is None else (describe(device).platform,)
    with current_recorder(recorder):
        lowered = jax.jit(program).trace(traced).lower(lowering_platforms=platforms)
        if recorder.needs_compiling:
            lowered.compile()
    return list(dict.fromkeys(recorder.choices))
