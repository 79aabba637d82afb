"""Finds out what every kernel call of a program would run on each device, without running anything."""

import collections
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from pallas_kernels.core.chip import describe
from pallas_kernels.dispatch import counting
from pallas_kernels.dispatch.choice import Choice


@dataclasses.dataclass(eq=False)
class Recorder:
    choices: list[Choice] = dataclasses.field(default_factory=list)
    by_site: dict[Hashable, collections.Counter[int]] = dataclasses.field(default_factory=dict)
    """How often each of the primitive's equations runs each of `choices`."""
    needs_compiling: bool = False
    """Under automatic mesh axes, only the compiler knows the per-device shapes."""


current_recorder = jax.make_user_context(None)
"""Part of `jit`'s cache key, so that functions that were traced before are traced again."""


def as_program(fn: Any, args: Any, kwargs: Any) -> tuple[Callable[[Any], list[jax.Array]], dict[int, Any]]:
    """A user's call as a function of its arrays, and those arrays.

    Arrays and `jax.ShapeDtypeStruct`s are traced, a module's own included. All else is passed as it is.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, followed by its arguments, got {fn!r:.60}.")
    leaves, structure = jax.tree.flatten((fn, args, kwargs))
    traced = {
        index: leaf
        for index, leaf in enumerate(leaves)
        if isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)
    }

    def program(arrays: dict[int, jax.Array]) -> list[jax.Array]:
        fn, args, kwargs = jax.tree.unflatten(structure, [arrays.get(i, x) for i, x in enumerate(leaves)])
        # The arguments count as results, or the gradients of a step that updates a model in place are dead.
        results = jax.tree.leaves((fn(*args, **kwargs), fn, args, kwargs))
        return [leaf for leaf in results if isinstance(leaf, jax.Array)]

    return program, traced


def record(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Choice]:
    """The distinct per-device calls of `fn(*args, **kwargs)`.

    Under an abstract mesh with an `AbstractDevice`, the calls are those for that device.
    """
    return list(count(fn, *args, **kwargs))


def count(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[Choice, int]:
    """As `record`, with the times that one run is sure to make each call."""
    program, arrays = as_program(fn, args, kwargs)
    recorder = Recorder()
    device = jax.sharding.get_abstract_mesh().abstract_device
    platforms = None if device is None else (describe(device).platform,)
    with current_recorder(recorder):
        traced = jax.jit(program).trace(arrays)
        lowered = traced.lower(lowering_platforms=platforms)
        if recorder.needs_compiling:
            lowered.compile()
    counts = dict.fromkeys(recorder.choices, 0)
    for site, runs in counting.by_site(traced.jaxpr.jaxpr).items():
        for number, repeats in recorder.by_site.get(site, {}).items():
            counts[recorder.choices[number]] += runs * repeats
    return counts
