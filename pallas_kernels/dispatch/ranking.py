"""A Mosaic kernel's ranked configs, kept beside the lowered kernels.

Once those are on disk, cost models are most of what a restarted program would still spend on lowering.
"""

import dataclasses
import functools
import json
import sys
from collections.abc import Sequence
from typing import Any

from pallas_kernels.core.chip import Chip
from pallas_kernels.core.kernel import Kernel
from pallas_kernels.core.problem import Problem
from pallas_kernels.dispatch.cache_key import key_of
from pallas_kernels.dispatch.instance import KernelInstance
from pallas_kernels.store import kernel_cache


def ranked_configs[P: Problem, C](kernel: Kernel[P, C], problem: P, chip: Chip) -> Sequence[C]:
    """`kernel.configs(problem, chip)`."""
    if chip.interpreted or not kernel.backend.lowers_without_device or not kernel_cache.is_on_disk():
        return kernel.configs(problem, chip)
    unconfigured = KernelInstance(kernel, problem, None, chip)
    key = key_of(unconfigured, "configs")
    if key and (found := kernel_cache.find(key)):
        return _decode(found)
    configs = kernel.configs(problem, chip)
    if key and all(map(_is_plain, configs)) and key == key_of(unconfigured, "configs"):
        kernel_cache.keep(key, _encode(configs))
    return configs


def _is_plain(config: Any) -> bool:
    """Whether JSON gives it back as it is."""
    values = (getattr(config, field.name) for field in dataclasses.fields(config))
    return type(config) in _classes(type(config).__module__).values() and all(
        type(value) in (int, bool, str, type(None)) for value in values
    )


def _classes(module: str) -> dict[str, type]:
    """The dataclasses of one of this package's modules. An entry can have nothing else built."""
    members = vars(sys.modules[module]).values() if module.startswith("pallas_kernels.") else ()
    return {x.__name__: x for x in members if isinstance(x, type) and dataclasses.is_dataclass(x)}


def _encode(configs: Sequence[Any]) -> bytes:
    return json.dumps(
        [[type(x).__module__, type(x).__name__, dataclasses.asdict(x)] for x in configs]
    ).encode()


def _decode(entry: bytes) -> tuple[Any, ...]:
    classes = functools.cache(_classes)
    return tuple(classes(module)[name](**knobs) for module, name, knobs in json.loads(entry))
