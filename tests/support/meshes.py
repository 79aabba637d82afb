"""Meshes of CPU devices, and what a compiled program sends between them."""

import collections
import math
import re

import jax
from jax.sharding import AxisType

AXIS_TYPES = {
    "automatic": (AxisType.Auto, AxisType.Auto),
    "explicit": (AxisType.Explicit, AxisType.Explicit),
    "mixed": (AxisType.Explicit, AxisType.Auto),
}


def cpu_mesh(kind, shape=(2, 4)):
    devices = jax.devices("cpu")[: math.prod(shape)]
    return jax.make_mesh(shape, ("data", "model"), axis_types=AXIS_TYPES[kind], devices=devices)


def place(mesh, arrays, specs):
    return [jax.device_put(x, jax.NamedSharding(mesh, spec)) for x, spec in zip(arrays, specs, strict=True)]


def collectives(compiled):
    names = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    return collections.Counter(re.findall(rf" ({names})(?:-start)?\(", compiled.as_text()))
