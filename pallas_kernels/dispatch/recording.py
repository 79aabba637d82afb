"""Finds out what every kernel call of a program would run on each device, without running anything."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from pallas_kernels.dispatch.choice import Choice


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
    """
    leaves, structure = jax.tree.flatten((args, kwargs))
    traced = {
        index: leaf
        for index, leaf in enumerate(leaves)
        if isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)
    }

    def program(arrays: dict[int, jax.Array]) -> list[jax.Array]:
        args, kwargs = jax.tree.unflatten(structure, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
        return [leaf for leaf in jax.tree.leaves(fn(*args, **kwargs)) if isinstance(leaf, jax.Array)]

    recorder = Recorder()
    with current_recorder(recorder):
        lowered = jax.jit(program).lower(traced)
        if recorder.needs_compiling:
            lowered.compile()
    return list(dict.fromkeys(recorder.choices))
