"""Flags and output that the commands share."""

import argparse
import math
import os
import sys
import time
from pathlib import Path

import jax
import rich.console
import rich.progress
import rich.text

from pallas_kernels.core.workload import Workload
from pallas_kernels.dispatch import registry
from pallas_kernels.store import folders
from pallas_kernels.tuner import pool
from pallas_kernels.workloads import reading

PIPE_WIDTH = 170
USAGE_ERROR, INTERRUPTED = 2, 130


def console() -> rich.console.Console:
    """Prints text as it is: names from users' files are never markup."""
    width = None if sys.stdout.isatty() else PIPE_WIDTH
    return rich.console.Console(width=width, markup=False, emoji=False, highlight=False)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def time_left(deadline: float) -> str:
    """Until a time by `time.monotonic`. Empty if it never comes."""
    return f"{max(0, deadline - time.monotonic()):,.0f} s left" if deadline < math.inf else ""


class _TimeLeftColumn(rich.progress.ProgressColumn):
    def render(self, task: rich.progress.Task) -> rich.text.Text:
        return rich.text.Text(time_left(task.fields.get("deadline", math.inf)), style="progress.remaining")


def progress(output: rich.console.Console) -> rich.progress.Progress:
    """A task that is given a `deadline` also shows the time left."""
    columns = (
        rich.progress.SpinnerColumn(),
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeElapsedColumn(),
        _TimeLeftColumn(),
    )
    return rich.progress.Progress(*columns, console=output, transient=True, disable=not output.is_terminal)


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a number of seconds above 0, got {text}")
    return float(text)


def count(text: str) -> int:
    if int(text) < 0:
        raise argparse.ArgumentTypeError(f"must be 0 or more, got {text}")
    return int(text)


def path(text: str) -> Path:
    """A shell leaves the ~ of --flag=~/name as it is, and gives nothing for a variable that is not set."""
    if not text:
        raise argparse.ArgumentTypeError("is empty")
    return Path(os.path.expanduser(text))


def check_writable(file: Path) -> None:
    """Before the work, so that it is not lost for a typing error. Replacing a file needs its folder too."""
    file.parent.mkdir(parents=True, exist_ok=True)
    needed = [Path(os.path.realpath(file)).parent, *([file] if file.exists() else [])]
    if file.is_dir() or not all(os.access(each, os.W_OK) for each in needed):
        raise ValueError(f"{file} cannot be written as a file.")


def add_cache_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cache-dir", type=path, metavar="FOLDER", help="in place of the user's cache")


def store(options: argparse.Namespace) -> folders.Store:
    """The one that --cache-dir names, or else the user's."""
    return folders.at(options.cache_dir.absolute()) if options.cache_dir else folders.user()


def add_shape_arguments(parser: argparse._ActionsContainer) -> None:
    """A flag for each operation, such as --matmul."""
    for op, kind in registry.workloads().items():
        about = f"such as {reading.flag_example(kind)}"
        parser.add_argument(f"--{op}", action="append", default=[], metavar="SHAPE", help=about)


def shapes(options: argparse.Namespace) -> dict[str, Workload]:
    """The calls that those flags describe, by a name such as "matmul 64x64x64"."""
    flags = [(op, text) for op in registry.workloads() for text in getattr(options, op)]
    return {f"{op} {text}": reading.call_from_flag(op, text) for op, text in flags}


def add_worker_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--implementation", choices=registry.backends(), help="name one, in place of the default"
    )
    parser.add_argument(
        "--workers",
        type=count,
        metavar="N",
        help="processes that compile side by side; 0 works in this one, where --timeout has no effect",
    )
    parser.add_argument(
        "--timeout",
        type=seconds,
        default=60.0,
        metavar="SECONDS",
        help="after which a step on the device counts as hung (default: 60; compiling gets five times that)",
    )


def device_and_workers(options: argparse.Namespace) -> tuple[jax.Device, int]:
    """Starts the workers' fork server first, so that its imports overlap the start of JAX's backend."""
    if options.workers != 0:
        pool.start_importing()
    device = jax.local_devices()[0]
    return device, pool.default_workers(device) if options.workers is None else options.workers
