"""List, export, merge or clear stored tuning results."""

import argparse
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import rich.box
import rich.table

from pallas_kernels.cli import common
from pallas_kernels.store import folders
from pallas_kernels.store.results import Result, UnreadableError, brief, decode, encode
from pallas_kernels.tuner.search import BREADTHS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(action=_list, shipped=False, device="", operation="", cache_dir=None)
    _add_selection(parser)
    # Without defaults of their own, so that an action keeps the flags that came before its name.
    shared = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    _add_selection(shared)
    actions = parser.add_subparsers(title="actions", metavar="ACTION")

    def add(action: Callable[[argparse.Namespace], str]) -> argparse.ArgumentParser:
        command = actions.add_parser(action.__name__.lstrip("_"), parents=[shared], help=action.__doc__)
        command.set_defaults(action=action)
        return command

    add(_list).add_argument("--shipped", action="store_true", help="the package's own tables")
    add(_export).add_argument("file", type=common.path)
    add(_merge).add_argument("files", nargs="+", type=common.path)
    add(_clear)


def _add_selection(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", metavar="TEXT", help="only device kinds that hold this text")
    parser.add_argument("--operation", metavar="TEXT", help="only these, such as matmul")
    common.add_cache_argument(parser)


def run(options: argparse.Namespace) -> int:
    common.console().print(options.action(options), soft_wrap=True)
    return 0


def _store(options: argparse.Namespace) -> folders.Store:
    if options.shipped and options.cache_dir:
        raise ValueError("--shipped and --cache-dir name different folders. Give one of them.")
    return folders.at(folders.TABLES) if options.shipped else common.store(options)


def _wanted(options: argparse.Namespace, result: Result) -> bool:
    return (
        options.device.lower() in result.device_kind.lower() and options.operation.lower() in result.operation
    )


def _selected(options: argparse.Namespace) -> list[Result]:
    return _latest(options, reversed(_store(options).results()))


def _latest(options: argparse.Namespace, results: Iterable[Result]) -> list[Result]:
    """The wanted results. Of several with one key, the last is kept."""
    return list({result.key: result for result in results if _wanted(options, result)}.values())


def _counted(number: int) -> str:
    return common.counted(number, "result")


def _list(options: argparse.Namespace) -> str:
    """show the results (the default)"""
    selected = _selected(options)
    table = rich.table.Table(
        "Device", "Problem", "Config", "Time µs", "Search", "JAX", box=rich.box.SIMPLE_HEAD
    )
    for result in selected:
        best = result.choices[0]
        problem = f"{result.operation} {result.pass_name}: {brief(result.signature)}"
        config = f"{best.implementation} {brief(best.config)}"
        table.add_row(
            result.device_kind, problem, config, f"{best.microseconds:,.1f}", result.search, result.jax
        )
    if selected:
        common.console().print(table)
    return f"{_counted(len(selected))} in {_store(options).folder}."


def _export(options: argparse.Namespace) -> str:
    """write the results to one file"""
    common.check_writable(options.file)
    if os.path.dirname(os.path.realpath(options.file)) == os.path.realpath(_store(options).folder):
        raise ValueError(f"{options.file} is inside the cache, where it could replace other results.")
    selected = _selected(options)
    if not selected:
        raise ValueError(f"{_store(options).folder} has no results to export{_filters(options)}.")
    if options.file.exists() and not options.file.is_file():
        raise ValueError(f"{options.file} is not a regular file.")
    if options.file.exists() and options.file.stat().st_size:
        _check_nothing_is_lost(options.file, selected)
    folders.write_atomically(options.file, encode(result.to_entry() for result in selected))
    return f"Wrote {_counted(len(selected))} to {options.file}."


def _check_nothing_is_lost(file: Path, replacement: Iterable[Result]) -> None:
    try:
        held = [Result.from_entry(entry) for entry in decode(file.read_bytes())]
    except UnreadableError as error:
        raise ValueError(f"{file} is not overwritten, as {error}.") from None
    new = {result.key: result for result in replacement}
    if lost := sum(old.key not in new or _outranks(old, new[old.key]) for old in held):
        raise ValueError(
            f"{file} is not overwritten, as it holds {_counted(lost)} that would be lost. "
            "Export to a new file; `cache merge` joins results."
        )


def _filters(options: argparse.Namespace) -> str:
    given = [f"--{name} {text}" for name in ("device", "operation") if (text := getattr(options, name))]
    return f" with {' '.join(given)}" if given else ""


def _merge(options: argparse.Namespace) -> str:
    """add the results of files or folders; each replaces an earlier one, unless that searched more widely"""
    incoming = [result for path in options.files for result in _latest(options, _read(path))]
    known = {result.key: result for result in _selected(options)}
    merged = {}
    for result in incoming:
        if result.key not in known or not _outranks(known[result.key], result):
            known[result.key] = merged[result.key] = result
    try:
        _store(options).write(list(merged.values()))
    except OSError as error:
        raise ValueError(
            f"Cannot save results in {_store(options).folder} ({folders.reason(error)})."
        ) from None
    kept = len({result.key for result in incoming} - merged.keys())
    note = f" Kept {_counted(kept)} from a wider search." if kept else ""
    return f"Merged {_counted(len(merged))} into {_store(options).folder}.{note}"


def _read(path: Path) -> list[Result]:
    """In rising precedence. A folder is read as a cache is, so a damaged file in it gives only a warning."""
    try:
        results = folders.Store(path).results()[::-1] if path.is_dir() else folders.read(path)
    except (UnreadableError, OSError) as error:
        raise ValueError(f"{path}: {folders.reason(error)}. Nothing was merged.") from None
    if not results:
        raise ValueError(f"{path} holds no tuning results. Nothing was merged.")
    return results


def _outranks(old: Result, new: Result) -> bool:
    """Whether `old` comes from a wider search, of kernels that `new` does not show to have changed since."""
    versions = {choice.kernel: choice.version for choice in old.choices}
    is_stale = any(versions.get(choice.kernel, choice.version) < choice.version for choice in new.choices)
    return BREADTHS.get(old.search, 0) > BREADTHS.get(new.search, 0) and not is_stale


def _clear(options: argparse.Namespace) -> str:
    """delete the results; damaged, read-only and other users' files are left alone"""
    removed = _store(options).remove(lambda result: _wanted(options, result))
    left = len(_selected(options))
    note = f" Left {_counted(left)} in read-only or other users' files." if left else ""
    return f"Deleted {_counted(removed)} from {_store(options).folder}.{note}"
