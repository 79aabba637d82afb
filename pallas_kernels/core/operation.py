"""The record of an operation: all that dispatch and the tools know about it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from pallas_kernels.core.backend import Backend
from pallas_kernels.core.peer import Peer
from pallas_kernels.core.problem import Arrays
from pallas_kernels.core.workload import Inputs, Workload


@dataclasses.dataclass(frozen=True, kw_only=True)
class Operation:
    """Each operation passes one to `dispatch.registry.register`."""

    name: str
    """Equal to `Problem.operation`."""
    kernels: Mapping[Backend, Sequence[str]]
    """Each as "module:attribute", imported on first use. Of equal priorities, the earlier kernel wins."""
    checkpoint_family: str | None = None
    """The argument of `checkpoint_policy` that keeps its results."""
    other_derivatives: str = "pass implementation='xla'"
    """How a user gets forward mode, or a derivative that the kernels lack."""
    forward_mode: str = ""
    """A sentence on how to get forward mode on the kernels, if they can give it."""

    sample: Callable[[Any, jax.Array], Arrays]
    """Makes realistic inputs for a problem from a random key, on the default device."""
    error: Callable[[Any, Arrays, Arrays], Any]
    """Of a problem, its inputs and its outputs: the error in units of the tolerance. Above 1, or NaN, is
    wrong. It must need little memory and time at any size, and no kernel."""
    jit_checks: bool = True
    """Whether `sample` and `error` can be traced."""

    workload: type[Workload] | None = None
    """Describes a call by its sizes. With it, the operation has a flag and entries in workload files."""
    reference: Callable[[Any, Inputs], jax.Array] | None = None
    """A workload's result in plain JAX, against which the benchmark checks every contender."""
    peers: Mapping[str, Peer] = dataclasses.field(default_factory=dict)
    """The first is the usual library, and the one named "xla" is stock JAX."""
    xla_note: str = ""
    """A sentence for a tuning report in which the library's time is that of the "xla" kernel."""
