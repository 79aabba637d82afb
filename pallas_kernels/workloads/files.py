"""Workload files: a list of calls, or a model and the token counts that it is run at."""

import contextlib
import dataclasses
import difflib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pallas_kernels.core.notices import warn_once
from pallas_kernels.core.workload import Workload
from pallas_kernels.workloads import reading
from pallas_kernels.workloads.families import read_config
from pallas_kernels.workloads.models import FORMS, PAGE_SIZES, Model

USAGE_DEFAULTS: dict[str, Any] = {"tokens": [8192], "decode": [32], "context": 8192, "training": False}
"""How a model is run, where neither the file nor a flag says."""
MODEL_SETTINGS = ("dtype", "forms", "page_sizes", *USAGE_DEFAULTS)
_WORKLOAD_KEYS = ("about", "model", "calls", *MODEL_SETTINGS)


@contextlib.contextmanager
def _error_prefix(place: object) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def _config_path(path: Path) -> Path:
    return path / "config.json" if path.is_dir() else path


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[Mapping[str, Any], Path]]:
    """A file's workload and its path. Errors inside the block get the path as their prefix."""
    path = _config_path(path)
    with _error_prefix(path):
        yield _read_workload(path), path


def read_model(path: Path) -> Model:
    """From a `config.json`, the folder that holds one, or a workload file with a model."""
    with _opened(path) as (document, path):
        return _model_alone(document, path)


def read_model_and_tokens(path: Path) -> tuple[Model, int]:
    """Also the most tokens that a step has, in prefill or else in decoding."""
    with _opened(path) as (document, path):
        model = _model_alone(document, path)
        usage = USAGE_DEFAULTS | {name: x for name, x in document.items() if x is not None}
        for name in ("tokens", "decode"):
            if most := max(reading.sizes(usage[name], name, least=0), default=0):
                return model, most
        raise ValueError('its "tokens" and "decode" leave no step.')


def _model_alone(document: Mapping[str, Any], path: Path) -> Model:
    if "model" not in document:
        raise ValueError('it has no "model".')
    if document.get("calls"):
        warn_once(f'Only the model of {path} is read, and not its "calls".')
    return in_dtype(_model(document["model"], path), document.get("dtype"))


def in_dtype(model: Model, dtype: Any, name: str = "dtype") -> Model:
    """None keeps the config's."""
    if dtype is None:
        return model
    return dataclasses.replace(model, dtype=reading.dtype_name(dtype, name, reading.WIDE_DTYPES))


def _read_workload(path: Path) -> Mapping[str, Any]:
    """A bare config counts as a workload with nothing but a model."""
    document = reading.read_object(path)
    # If every key resembles a workload's, "calls" or "model" may be misspelt.
    resembles_one = all(difflib.get_close_matches(key.lower(), _WORKLOAD_KEYS) for key in document)
    if "model_type" in document or not (document.keys() & {"calls", "model"} or resembles_one):
        return {"model": document}
    reading.check_names(document, _WORKLOAD_KEYS, "a workload")
    return document


def _model(entry: Any, path: Path) -> Model:
    if isinstance(entry, str):
        other = _config_path(path.parent / os.path.expanduser(entry))
        with _error_prefix(other):
            return _from_config(reading.read_object(other), other)
    if not isinstance(entry, dict):
        raise ValueError(f'"model" must be a config or the path of one, got {entry!r:.40}.')
    return _from_config(entry, path)


def _from_config(config: Mapping[str, Any], path: Path) -> Model:
    if misplaced := sorted(config.keys() & {"calls", *MODEL_SETTINGS} - {"dtype"}):
        warn_once(
            f"The model in {path} is read as a config, so its {', '.join(misplaced)} are ignored. "
            'They belong in a workload file, beside "model".'
        )
    model = read_config(config)
    if config.get("quantization_config"):
        warn_once(
            f"The quantization_config of {path} is not read, so its weights count as unquantized. "
            'For quantized products, use pk.tune, or "rhs_dtype" in the calls of a workload file.'
        )
    return model


def read_calls(path: Path, overrides: Mapping[str, Any]) -> list[Workload]:
    """The calls of a workload file or a `config.json`. `overrides` replace the file's settings."""
    with _opened(path) as (document, path):
        settings = {name: value for name, value in {**document, **overrides}.items() if value is not None}
        calls = _model_calls(_model(settings["model"], path), settings) if "model" in settings else []
        if "model" not in settings and (unused := sorted(settings.keys() & MODEL_SETTINGS)):
            raise ValueError(f"{', '.join(unused)} only apply to a model, and it has none.")
        if not isinstance(entries := settings.get("calls", []), list):
            raise ValueError(f'"calls" must be a list, got {entries!r:.40}.')
        for number, entry in enumerate(entries, start=1):
            with _error_prefix(f"call {number}"):
                calls.append(reading.call_from_entry(entry))
        if not calls:
            raise ValueError("it holds no calls.")
        return list(dict.fromkeys(calls))


def _model_calls(model: Model, settings: Mapping[str, Any]) -> list[Workload]:
    model = in_dtype(model, settings.get("dtype"))
    usual_context = min(USAGE_DEFAULTS["context"], model.length.most or reading.MOST_SIZE)
    usage = USAGE_DEFAULTS | {"context": usual_context} | dict(settings)
    training, context = reading.flag(usage["training"], "training"), reading.size(usage["context"], "context")
    forms = _forms(settings.get("forms", FORMS))
    page_sizes = reading.sizes(settings.get("page_sizes", PAGE_SIZES), "page_sizes")
    if "page_sizes" in settings and "paged" not in forms:
        raise ValueError('page_sizes needs "paged" among the forms.')
    if "loss" in forms and not training and set(forms) != set(FORMS):
        warn_once('The form "loss" adds no call without training.')
    calls = []
    for tokens in filter(None, reading.sizes(usage["tokens"], "tokens", least=0)):
        calls += model.step(tokens, forms=forms) + (model.step(tokens, True, forms) if training else [])
    for batch in filter(None, reading.sizes(usage["decode"], "decode", least=0)):
        if "decode" in settings and not model.decodes:
            warn_once("decode is ignored for a model that generates no tokens, such as an encoder.")
        calls += model.decoding_step(batch, context, forms, page_sizes)
    return calls


def _forms(value: Any) -> list[str]:
    """From a list, or from "packed+paged"."""
    text = "+".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    names = re.findall(r"[^+,\s]+", text.lower())
    reading.check_names(names, [*FORMS, "all", "none"], "forms")
    return list(FORMS) if "all" in names else names
