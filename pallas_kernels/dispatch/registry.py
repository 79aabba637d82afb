"""The registered operations, and through them the backends and kernels."""

import functools
import importlib
from typing import Any

from absl import logging

from pallas_kernels.core import compat
from pallas_kernels.core.backend import XLA, Backend
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.kernel import Kernel
from pallas_kernels.core.operation import Operation
from pallas_kernels.core.peer import Peer
from pallas_kernels.core.workload import Workload

# Kernels are imported inside the user's first trace, which must not change the key that it is stored under.
compat.complete_cache_key()

OPERATIONS: dict[str, Operation] = {}


def register(*operations: Operation) -> None:
    OPERATIONS.update({operation.name: operation for operation in operations})


def workloads() -> dict[str, type[Workload]]:
    return {name: operation.workload for name, operation in sorted(OPERATIONS.items()) if operation.workload}


def peers() -> dict[str, Peer]:
    """By name. Operations that share a peer's name agree on what it is and on what it needs."""
    return {name: peer for operation in OPERATIONS.values() for name, peer in operation.peers.items()}


def backends() -> dict[str, Backend]:
    """By name, every backend that some operation has a kernel for."""
    return {backend.name: backend for operation in OPERATIONS.values() for backend in operation.kernels}


def check_implementation(implementation: Any) -> None:
    if implementation not in (None, *backends()):
        raise ValueError(
            f"implementation={implementation!r} is unknown. "
            f"Use None or one of {', '.join(map(repr, backends()))}."
        )


def backend_named(implementation: Any) -> Backend | None:
    """None leaves the choice to dispatch."""
    check_implementation(implementation)
    return backends().get(implementation)


def is_plain_jax(implementation: Any) -> bool:
    return backend_named(implementation) is XLA


def kernels(
    operation: str, backend: Backend | None = None, *, on: Chip | None = None
) -> tuple[Kernel[Any, Any], ...]:
    """An operation's kernels for one backend or all, imported on first use, and only for the chip `on`."""
    listed = OPERATIONS[operation].kernels
    wanted = [each for each in listed if backend in (None, each) and (on is None or each.runs_on(on))]
    paths = [path for each in wanted for path in listed[each]]
    return tuple(kernel for path in paths if (kernel := _load(path)) is not None)


@functools.cache
def _load(path: str) -> Kernel[Any, Any] | None:
    module, attribute = path.split(":")
    try:
        return getattr(importlib.import_module(module), attribute)
    except ImportError as error:
        # A JAX release may drop one of Pallas's lowerings. The other kernels still serve.
        if not (error.name or "").startswith("jax"):
            raise
        logging.warning("pallas-kernels: %s is unavailable with this JAX: %s", module, error)
        return None
