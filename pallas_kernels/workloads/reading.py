"""Reads the files and flags that users write, and names the cause when it cannot."""

import dataclasses
import difflib
import json
import math
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from pallas_kernels.core.workload import Workload
from pallas_kernels.dispatch import registry

MOST_FILE_BYTES = 16 << 20
MOST_SIZE = 2**31 - 1

_DTYPES = {
    "bfloat16": ("bf16",),
    "float16": ("f16", "fp16", "half"),
    "float32": ("f32", "fp32", "float"),
    "float8_e4m3fn": ("fp8", "f8", "e4m3", "float8_e4m3"),
    "float8_e5m2": ("e5m2",),
    "int8": ("i8",),
    "int4": ("i4",),
    "uint8": ("u8",),
    "uint4": ("u4",),
    "float4_e2m1fn": ("fp4", "e2m1"),
}
WIDE_DTYPES = tuple(_DTYPES)[:3]
QUANTIZED_DTYPES = tuple(_DTYPES)[3:]


def dtype_name(text: Any, name: str = "dtype", allowed: Collection[str] = tuple(_DTYPES)) -> str:
    """Takes "BF16", "torch.bfloat16" and the like."""
    spelled = re.sub(r"^(torch|jnp|np|jax\.numpy|numpy)\.", "", str(text).strip().lower())
    for dtype in allowed:
        if spelled in (dtype, *_DTYPES[dtype]):
            return dtype
    raise ValueError(f"{name} must be one of {', '.join(allowed)}, got {text!r}.")


def size(value: Any, name: str, least: int = 1) -> int:
    """A whole number, also if it was saved as 4096.0 or "4096"."""
    number = _number(value)
    if not (least <= number <= MOST_SIZE and number == int(number)):
        raise ValueError(f"{name} must be a whole number from {least} to {MOST_SIZE}, got {value!r:.40}.")
    return int(number)


def sizes(value: Any, name: str, least: int = 1) -> tuple[int, ...]:
    """A list of them, or one."""
    values = value.split("+") if isinstance(value, str) else value
    return tuple(
        size(each, name, least) for each in (values if isinstance(values, list | tuple) else [value])
    )


def positive(value: Any, name: str) -> float:
    if not 0 < _number(value) < math.inf:
        raise ValueError(f"{name} must be a number above 0, got {value!r:.40}.")
    return _number(value)


def flag(value: Any, name: str) -> bool:
    spelled = str(value).strip().lower()
    if spelled not in ("true", "false", "1", "0"):
        raise ValueError(f"{name} must be true or false, got {value!r:.40}.")
    return spelled in ("true", "1")


def _number(value: Any) -> float:
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def check_names(entry: Iterable[str], known: Collection[str], what: str) -> None:
    for name in entry:
        if name not in known:
            close = difflib.get_close_matches(name.lower(), list(known), n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"It takes {', '.join(known)}."
            raise ValueError(f"{what} has no option {name!r}. {hint}")


def read_object(path: Path) -> dict[str, Any]:
    """A JSON object. Whatever is wrong with the file is a `ValueError`, to which the caller adds its name."""
    try:
        with path.open("rb") as file:
            content = file.read(MOST_FILE_BYTES + 1)
        if len(content) > MOST_FILE_BYTES:
            raise ValueError(f"it is over {MOST_FILE_BYTES >> 20} MB, so it is no config or workload.")
        document = json.loads(content)
    except (OSError, RecursionError) as error:
        raise ValueError(error) from None
    if not isinstance(document, dict):
        raise ValueError(f"it must hold a JSON object, not {document!r:.40}.")
    return document


def call_from_entry(entry: Any) -> Workload:
    """From an object such as {"op": "matmul", "m": 64, "n": 64, "k": 64}."""
    kinds = registry.workloads()
    kind = kinds.get(str(entry.get("op")).strip().lower()) if isinstance(entry, dict) else None
    if kind is None:
        names = " or ".join(map(json.dumps, kinds))
        raise ValueError(f'a call must be an object whose "op" is {names}, got {entry!r:.60}.')
    fields = {field.name: field for field in dataclasses.fields(kind)}
    check_names(entry, ["op", *fields], kind.op)
    given = {name: value for name, value in entry.items() if name != "op" and value is not None}
    given = {name: value for name, value in kind.implied_options(given).items() if value is not None} | given
    missing = [name for name, field in fields.items() if field.default is dataclasses.MISSING]
    if missing := [name for name in missing if name not in given]:
        raise ValueError(f"{kind.op} needs {', '.join(missing)}.")
    return kind(**{name: _option(fields[name], value) for name, value in given.items()})


def call_from_flag(op: str, text: str) -> Workload:
    """From "m=64,n=64,k=64,bias", or with positional sizes from "64x64x64,bias"."""
    kind = registry.workloads()[op]
    entry: dict[str, Any] = {"op": op}
    for part in filter(None, re.split(r"[,\s]+", re.sub(r"\s*=\s*", "=", text))):
        sides = part.lower().split("x")
        if len(sides) == len(kind.positional) and all(map(str.isdecimal, sides)):
            entry |= zip(kind.positional, sides, strict=True)
        elif part[0].isdigit():
            raise ValueError(f"--{op} cannot read {part!r:.40}. Give the sizes as in {flag_example(kind)}.")
        else:
            name, equals, value = part.partition("=")
            entry[name.replace("-", "_")] = value if equals else True
    return call_from_entry(entry)


def flag_example(kind: type[Workload]) -> str:
    return kind.example + (f" (the sizes are {', '.join(kind.positional)})" if kind.positional else "")


def _option(field: dataclasses.Field, value: Any) -> Any:
    name = field.name
    if name == "compute_dtype":
        return dtype_name(value, name, (*WIDE_DTYPES, "float8_e4m3fn"))
    if name.endswith("dtype"):
        return dtype_name(value, name, WIDE_DTYPES if name in ("dtype", "out_dtype") else QUANTIZED_DTYPES)
    if field.type in (str, str | None):
        return str(value).strip().lower()
    if field.type == tuple[int, ...]:
        return tuple(sorted(sizes(value, name, least=0)))
    if field.type in (float, float | None):
        return positive(value, name)
    return flag(value, name) if field.type is bool else size(value, name)
