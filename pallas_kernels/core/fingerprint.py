"""A digest of a value that is the same in every process, and differs wherever generated code could.

Unlike `==` and `repr`, it tells 1 from True and 0.0 from -0.0, and leaves out no field. It refuses a type
that it does not know.
"""

import dataclasses
import enum
import hashlib
import struct
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.extend import core

from pallas_kernels.core.elementwise import CALL_BODIES
from pallas_kernels.core.scalar_function import ScalarFunction

_VERSIONED = ("pallas_kernels", "jax", "jaxlib")
"""The packages whose classes are known by their names, since the caller adds their source or version."""


class NoFingerprintError(TypeError):
    """The value holds something that cannot be compared between processes, such as a Python function."""


def fingerprint(value: Any) -> str:
    return hashlib.sha256(repr(_plain(value)).encode()).hexdigest()


def _plain(value: Any) -> Any:
    """Nested lists of built-in values, each list tagged with what it stands for."""
    if value is None or type(value) in (bool, int, str, bytes):
        return value
    if type(value) is float:
        return ["float", struct.pack("<d", value)]
    if type(value) in (tuple, list):
        return [type(value).__name__, *map(_plain, value)]
    if isinstance(value, Mapping):
        return ["mapping", *sorted(map(_plain, value.items()), key=repr)]
    if type(value) is frozenset:
        return ["set", *sorted(map(_plain, value), key=repr)]
    match value:
        case enum.Enum():
            return ["enum", _plain(type(value)), _plain(value.value)]
        case type() if value.__module__.partition(".")[0] in _VERSIONED:
            return ["class", value.__module__, value.__qualname__]
        case np.dtype() if value.fields is None and not value.hasobject:
            return ["dtype", value.name]
        case jax.ShapeDtypeStruct() | jax.core.ShapedArray():
            return ["spec", _plain(value.shape), _plain(value.dtype), value.weak_type]
        case jax.NamedSharding():
            return ["sharding", repr(value.spec)]
        case ScalarFunction():
            return ["function", _plain(type(value)), _plain(value.program)]
        case core.Jaxpr() | core.ClosedJaxpr():
            return _plain_program(value)
        case np.ndarray() | np.generic() | jax.Array() if _is_readable(value):
            return ["array", _plain(value.dtype), value.shape, np.asarray(value).tobytes()]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return ["record", _plain(type(value)), _plain(fields)]
    raise NoFingerprintError(f"{value!r} has no fingerprint.")


def _is_readable(array: Any) -> bool:
    return not isinstance(array, jax.core.Tracer) and getattr(array, "is_fully_addressable", True)


def _plain_program(program: Any) -> list[Any]:
    """Its printed form would leave out arrays, and depend on NumPy's print options."""
    jaxpr = program.jaxpr if isinstance(program, core.ClosedJaxpr) else program
    numbers: dict[core.Var, int] = {}

    def atoms(each: Any) -> list[Any]:
        return [[_plain(x.aval), literal(x) if isinstance(x, core.Literal) else number(x)] for x in each]

    def literal(atom: core.Literal) -> Any:
        return _plain(np.asarray(atom.val))

    def number(variable: core.Var) -> int:
        return numbers.setdefault(variable, len(numbers))

    def step(equation: core.JaxprEqn) -> list[Any]:
        name, params = equation.primitive.name, equation.params
        # Only a call's body counts. A kernel is given derivatives as functions of their own, and takes none.
        settings = params[CALL_BODIES[name]] if name in CALL_BODIES else params
        return [name, _plain(settings), atoms(equation.invars), atoms(equation.outvars)]

    constants = [
        _plain(x if isinstance(x, jax.Array) else np.asarray(x)) for x in getattr(program, "consts", ())
    ]
    inputs = [atoms(jaxpr.constvars), atoms(jaxpr.invars)]
    return ["jaxpr", constants, *inputs, list(map(step, jaxpr.eqns)), atoms(jaxpr.outvars)]
