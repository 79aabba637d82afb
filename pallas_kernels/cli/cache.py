"""List, export, merge or clear stored tuning results."""

import argparse
from collections.abc import Callable
from pathlib import Path

import rich.box
import rich.table

from pallas_kernels.cli import common
from pallas_kernels.tuner import store
from pallas_kernels.tuner.results import Result, UnreadableError, decode, describe, encode


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(action=_list, shipped=False, device="", operation="", cache_dir=None)
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--device", default="", metavar="TEXT", help="only device kinds that hold this text")
    shared.add_argument("--operation", default="", metavar="TEXT", help="only these, such as matmul")
    shared.add_argument("--cache-dir", type=Path, metavar="FOLDER", help="in place of the user's cache")
    actions = parser.add_subparsers(title="actions", metavar="ACTION")

    def add(action: Callable[[argparse.Namespace], str]) -> argparse.ArgumentParser:
        command = actions.add_parser(action.__name__.lstrip("_"), parents=[shared], help=action.__doc__)
        command.set_defaults(action=action)
        return command

    add(_list).add_argument("--shipped", action="store_true", help="the package's own tables")
    add(_export).add_argument("file", type=Path)
    add(_merge).add_argument("files", nargs="+", type=Path)
    add(_clear)


def run(options: argparse.Namespace) -> int:
    common.console().print(options.action(options), soft_wrap=True)
    return 0


def _store(options: argparse.Namespace) -> store.Store:
    if options.shipped:
        return store.at(store.TABLES)
    return store.at(options.cache_dir.absolute()) if options.cache_dir else store.user()


def _wanted(options: argparse.Namespace, result: Result) -> bool:
    return (
        options.device.lower() in result.device_kind.lower() and options.operation.lower() in result.operation
    )


def _selected(options: argparse.Namespace) -> list[Result]:
    """Of results with one key, the one that lookups find."""
    oldest_first = reversed(_store(options).results())
    return list({result.key: result for result in oldest_first if _wanted(options, result)}.values())


def _counted(number: int) -> str:
    return f"{number} result{'s' * (number != 1)}"


def _list(options: argparse.Namespace) -> str:
    """show the results (the default)"""
    selected = _selected(options)
    table = rich.table.Table(
        "Device", "Problem", "Config", "Time µs", "Search", "JAX", box=rich.box.SIMPLE_HEAD
    )
    for result in selected:
        best = result.choices[0]
        problem = f"{result.operation} {result.pass_name}: {describe(result.signature)}"
        config = f"{best.implementation} {describe(best.config)}"
        table.add_row(
            result.device_kind, problem, config, f"{best.microseconds:,.1f}", result.search, result.jax
        )
    if selected:
        common.console().print(table)
    return f"{_counted(len(selected))} in {_store(options).folder}."


def _export(options: argparse.Namespace) -> str:
    """write the results to one file"""
    common.check_writable(options.file)
    selected = _selected(options)
    if options.file.exists() and options.file.stat().st_size:
        try:
            decode(options.file.read_bytes())
        except UnreadableError as error:
            raise ValueError(f"{options.file} is not overwritten, as {error}.") from None
    store.write_atomically(options.file, encode(result.to_entry() for result in selected))
    return f"Wrote {_counted(len(selected))} to {options.file}."


def _merge(options: argparse.Namespace) -> str:
    """add the results of files or folders; they replace older ones for the same problem"""
    incoming = []
    for given in options.files:
        for path in sorted(given.glob("*.json")) if given.is_dir() else [given]:
            try:
                incoming += [result for result in store.read(path) if _wanted(options, result)]
            except UnreadableError as error:
                raise ValueError(f"{path}: {error}. Nothing was merged.") from None
    _store(options).write(incoming)
    return f"Merged {_counted(len(incoming))} into {_store(options).folder}."


def _clear(options: argparse.Namespace) -> str:
    """delete the results; files that cannot be read are left alone"""
    removed = _store(options).remove(lambda result: _wanted(options, result))
    return f"Deleted {_counted(removed)} from {_store(options).folder}."
