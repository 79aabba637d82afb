"""A tuning result, and the versioned JSON that holds a list of them."""

import dataclasses
import json
import re
import reprlib
import sys
from collections.abc import Iterable, Mapping
from typing import Any, Self

import jax

FORMAT = "pallas-kernels tuning results"
VERSION = 1
JAX_RELEASE = ".".join(jax.__version__.split(".")[:2])

type Plain = dict[str, int | float | str | bool | None]


class UnreadableError(ValueError):
    """A file or one entry of it cannot be used. The message says why."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Choice:
    """One config of one kernel, and its time."""

    kernel: str
    version: int
    config: Plain
    microseconds: float
    is_default: bool = False
    """The cost model would have given this kernel the same config."""

    @property
    def implementation(self) -> str:
        return self.kernel.partition("/")[0]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """What one search found for one problem on one kind of device."""

    device_kind: str
    operation: str
    pass_name: str
    signature: Plain
    bucket: Plain
    """The signature with its token counts rounded up."""
    implementation: str | None = None
    """Set if the caller named one, so that no other was tried."""
    jax: str = JAX_RELEASE
    search: str
    choices: tuple[Choice, ...]
    """The winner first, then the best configs of each kernel by time."""
    raced: tuple[str, ...] | None = None
    """The kernels that were tried, rejected ones included. None where a file does not say."""

    @property
    def problem_key(self) -> tuple[str, ...]:
        return self.device_kind, self.operation, self.pass_name, json.dumps(self.signature, sort_keys=True)

    @property
    def key(self) -> tuple[Any, ...]:
        """A new result replaces an old one with the same key."""
        return *self.problem_key, self.implementation, self.jax

    def choices_for(self, implementation: str | None) -> list[Choice]:
        """The choices of a named implementation. None count if the search tried only its default config."""
        choices = [each for each in self.choices if implementation in (None, each.implementation)]
        had_one_try = implementation != self.implementation and len(choices) == 1 and choices[0].is_default
        return [] if had_one_try else choices

    def has_raced(self, kernels: Iterable[str]) -> bool:
        return self.raced is None or set(kernels) <= set(self.raced)

    @classmethod
    def from_entry(cls, entry: Any) -> Self:
        """Checks an entry of a file. Fields that a later release added are ignored."""
        _check_fields(entry, "a result", device_kind=str, operation=str, pass_name=str, jax=str, search=str)
        _check_fields(entry, "a result", signature=dict, bucket=dict, choices=list)
        _check_fields(entry, "a result", implementation=str | None, raced=list | None)
        if not entry["choices"]:
            raise UnreadableError("a result needs at least one choice")
        for choice in entry["choices"]:
            _check_fields(choice, "a choice", kernel=str, version=int, config=dict, microseconds=int | float)
            _check_fields(choice, "a choice", is_default=bool | None)
            if not 0 < choice["microseconds"] <= sys.float_info.max:
                raise UnreadableError(f"a choice has the impossible time {choice['microseconds']}")
        plain = [entry["signature"], entry["bucket"], *(choice["config"] for choice in entry["choices"])]
        for name, value in (item for each in plain for item in each.items()):
            if isinstance(value, list | dict) or not (_is_usable(name) and _is_usable(value)):
                raise UnreadableError(f"a result has {reprlib.repr(name)}={reprlib.repr(value)}")
        choices = tuple(Choice(**_known_fields(Choice, choice)) for choice in entry["choices"])
        raced = tuple(map(str, entry.get("raced") or ())) or None
        return cls(**{**_known_fields(cls, entry), "choices": choices, "raced": raced})

    def to_entry(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def _check_fields(entry: Any, what: str, **types: Any) -> None:
    if not isinstance(entry, dict):
        raise UnreadableError(f"{what} must be an object, not {reprlib.repr(entry)}")
    for name, expected in types.items():
        if not isinstance(entry.get(name), expected) or not _is_usable(entry.get(name)):
            raise UnreadableError(f"{what} has {name}={reprlib.repr(entry.get(name))}")


def _is_usable(value: Any) -> bool:
    """JSON can hold half of a surrogate pair, which cannot be printed, and integers that no float can."""
    if isinstance(value, str):
        return value.isascii() or not re.search("[\ud800-\udfff]", value)
    return not isinstance(value, int) or abs(value) <= sys.float_info.max


def _known_fields(cls: Any, entry: dict[str, Any]) -> dict[str, Any]:
    return {field.name: entry[field.name] for field in dataclasses.fields(cls) if field.name in entry}


def decode(content: bytes | str) -> list[Any]:
    """A file's entries, unchecked, so that a writer can keep those that it does not understand."""
    try:
        document = json.loads(content)  # Given bytes, it detects a byte-order mark and UTF-16.
    except (ValueError, RecursionError) as error:
        raise UnreadableError(error) from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise UnreadableError(f'it lacks "format": "{FORMAT}"')
    _check_fields(document, "it", version=int, results=list)
    if document["version"] > VERSION:
        raise UnreadableError(f"a newer release wrote it (format {document['version']}, not {VERSION})")
    return document["results"]


def encode(entries: Iterable[Any]) -> str:
    """One result a line, so that `grep` and `diff` work on the file."""
    try:
        lines = ",\n".join(json.dumps(entry) for entry in entries)
    except RecursionError:
        raise UnreadableError("an entry is nested too deeply") from None
    return f'{{"format": "{FORMAT}", "version": {VERSION}, "results": [\n{lines}\n]}}\n'


def describe(signature: Mapping[str, Any]) -> str:
    """A signature or a config in one line."""
    return " ".join(f"{name}={value}" for name, value in signature.items())


def brief(signature: Mapping[str, Any]) -> str:
    """As `describe`, for reports: a flag is named if it is on, and neighbours share an equal dtype."""
    words: list[str] = []
    for name, value in signature.items():
        if isinstance(value, str) and words and words[-1].endswith(f"={value}"):
            words[-1] = f"{words[-1].removesuffix(value)}{name}={value}"
        elif value is not False and value != "":
            words.append(name if value is True else f"{name}={value}")
    return " ".join(words)
