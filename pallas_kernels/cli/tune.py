"""Tune a workload for this machine's device, and store the winners."""

import argparse
import contextlib
import dataclasses
import math
import os
import re
import time
from collections.abc import Sequence

import jax
import rich.console

from pallas_kernels.cli import common
from pallas_kernels.core.chip import describe
from pallas_kernels.core.workload import Workload
from pallas_kernels.dispatch import registry
from pallas_kernels.store import folders
from pallas_kernels.tuner.outcome import Outcome, cells
from pallas_kernels.tuner.report import TuningReport
from pallas_kernels.tuner.search import BREADTHS
from pallas_kernels.tuner.sweep import Sweep
from pallas_kernels.workloads import files
from pallas_kernels.workloads.models import FORMS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_argument_group("what to tune (by default, a small built-in workload)")
    what.add_argument(
        "files", nargs="*", type=common.path, help="workload files, or Hugging Face config.json files"
    )
    common.add_shape_arguments(what)
    model = parser.add_argument_group("how a file's model is run")
    model.add_argument("--tokens", action="append", metavar="N", help="in a step (default: 8192; repeatable)")
    model.add_argument(
        "--decode", action="append", metavar="N", help="sequences decoded at once (default: 32)"
    )
    model.add_argument("--context", metavar="N", help="the cache's length when decoding (default: 8192)")
    model.add_argument("--training", action=argparse.BooleanOptionalAction, help="the gradients too")
    model.add_argument("--dtype", help="in place of the config's")
    model.add_argument("--forms", metavar="NAMES", help=f"all (the default), none, or of {', '.join(FORMS)}")
    model.add_argument("--page-sizes", metavar="SIZES", help="such as 16+64 (default: 16+32+64+128+256)")
    parser.add_argument(
        "--search", choices=BREADTHS, default="grid", help="the best 4 configs, 48 (the default), or all"
    )
    parser.add_argument("--budget", type=common.seconds, metavar="SECONDS", help="stop after this long")
    parser.add_argument("--force", action="store_true", help="tune again what is already stored")
    parser.add_argument("--gpus", type=common.count, metavar="N", help="spread the work over N local GPUs")
    parser.add_argument("--shard", default="1/1", metavar="I/N", help="do the I-th of N machines' shares")
    common.add_cache_argument(parser)
    parser.add_argument("--html", type=common.path, metavar="FILE", help="also write a report with charts")
    common.add_worker_arguments(parser)


def run(options: argparse.Namespace) -> int:
    started, output = time.monotonic(), common.console()
    calls, shard = _calls(options), _shard(options.shard)
    results = _writable_store(options)
    if options.html:
        common.check_writable(options.html)
    device, workers = common.device_and_workers(options)
    gpus = _gpus(options.gpus)
    if options.gpus and workers < len(gpus):
        raise ValueError(f"--gpus {len(gpus)} needs as many workers, not {workers}.")
    platform = describe(device).platform
    sweep = Sweep(
        calls=calls or [call for kind in registry.workloads().values() for call in kind.built_in(platform)],
        results=results,
        search=options.search,
        implementation=options.implementation,
        force=options.force,
        deadline=started + (options.budget or math.inf),
        workload_shard=shard,
        workers=workers,
        devices=gpus,
        timeout=options.timeout,
    )
    output.print(_opening_line(sweep, device.device_kind), soft_wrap=True)
    outcomes, is_interrupted = _run_with_progress(sweep, output)
    report = TuningReport(tuple(outcomes), time.monotonic() - started)
    if outcomes:
        output.print(report)
    if outcomes and not results.has_unsaved:
        output.print(_closing_line(sweep, outcomes), soft_wrap=True)
    if options.html:
        report.save_html(options.html)
    if results.has_unsaved:
        raise ValueError(f"Cannot save results in {results.folder} any more. A new run resumes here.")
    return common.INTERRUPTED if is_interrupted else int(any(each.status == "failed" for each in outcomes))


def _run_with_progress(sweep: Sweep, output: rich.console.Console) -> tuple[list[Outcome], bool]:
    """Gives every problem's outcome however the sweep ends, and whether it was interrupted."""
    total, is_interrupted = len(sweep.requests), False
    found: dict[str, Outcome] = {}
    try:
        with common.progress(output) as progress, contextlib.closing(sweep.run()) as outcomes:
            task = progress.add_task("Tuning", total=total, deadline=sweep.deadline)
            for outcome in outcomes:
                is_second = outcome.title in found
                if outcome.winner or not is_second or found[outcome.title].status != "tuned":
                    found[outcome.title] = outcome
                progress.update(task, completed=len(found))
                place = f"{sweep.search} search" if is_second else f"{len(found)}/{total}"
                prefix = ", ".join(filter(None, [place, common.time_left(sweep.deadline)]))
                output.print(f"[{prefix}] {_progress_line(outcome)}", soft_wrap=True)
                if sweep.results.has_unsaved:
                    break
    except KeyboardInterrupt:
        is_interrupted = True
    reason = "interrupted" if is_interrupted else "results cannot be saved"
    unreached = (Outcome.of(request, status="skipped", reason=reason) for request in sweep.requests)
    return [found.get(each.title, each) for each in unreached], is_interrupted


def _writable_store(options: argparse.Namespace) -> folders.Store:
    """Before the work, as the results would end with this process."""
    results = common.store(options)
    try:
        results.check_writable()
    except OSError as error:
        why = folders.reason(error)
        raise ValueError(
            f"Cannot save results in {results.folder} ({why}). Name another --cache-dir."
        ) from None
    return results


def _opening_line(sweep: Sweep, device_kind: str) -> str:
    if total := len(sweep.requests):
        where = ", with ".join(filter(None, [device_kind, common.time_left(sweep.deadline)]))
        return f"Tuning {common.counted(total, 'problem')} on {where}."
    if dataclasses.replace(sweep, workload_shard=(0, 1)).requests:
        return "Nothing to tune: every problem belongs to one of the other shards."
    return f"Nothing to tune: on {device_kind}, these calls have no configs to choose from."


def _closing_line(sweep: Sweep, outcomes: Sequence[Outcome]) -> str:
    kept = [outcome for outcome in outcomes if outcome.winner]
    narrow = sum(BREADTHS[outcome.search] < BREADTHS[sweep.search] for outcome in kept)
    line = "No problem was finished, so nothing was saved."
    if kept:
        line = f"Results for {len(kept)} of {len(outcomes)} are kept in {sweep.results.folder}."
    if narrow:
        line += f" {narrow} had a narrower search than {sweep.search}."
    is_unfinished = narrow or any(outcome.status == "skipped" for outcome in outcomes)
    return f"{line} Run it again to go on." if kept and is_unfinished and not sweep.force else line


def _progress_line(outcome: Outcome) -> str:
    if outcome.status != "tuned":
        return f"{outcome.title}: {'already stored' if outcome.winner else outcome.explanation}"
    rejected = [trial.verdict for trial in outcome.trials if not trial.microseconds]
    note = f" ({len(rejected)} rejected; the first {rejected[0]})" if rejected else ""
    return f"{outcome.title}: {cells(outcome)[2]} µs, best of {len(outcome.trials)}{note}"


def _calls(options: argparse.Namespace) -> list[Workload]:
    given = {name: getattr(options, name) for name in files.MODEL_SETTINGS}
    overrides = {name: value for name, value in given.items() if value is not None}
    if overrides and not options.files:
        raise ValueError(
            f"--{next(iter(overrides)).replace('_', '-')} applies to a model's file. A shape takes its "
            "options after commas, as in --matmul 64x64x64,dtype=float32,backward."
        )
    calls = [call for path in options.files for call in files.read_calls(path, overrides)]
    return list(dict.fromkeys([*calls, *common.shapes(options).values()]))


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise ValueError(f"--shard must be like 2/4, counting from 1, got {text!r}.")
    return int(match[1]) - 1, int(match[2])


def _gpus(count: int | None) -> list[str | None]:
    if count is None:
        return [None]
    present = [device for device in jax.local_devices() if device.platform == "gpu"]
    if not 1 <= count <= len(present):
        raise ValueError(f"--gpus {count} was given, but this machine has {len(present)}.")
    if len({device.device_kind for device in present[:count]}) > 1:
        raise ValueError("--gpus needs GPUs of one kind. Pick them with CUDA_VISIBLE_DEVICES.")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [*(visible.split(",") if visible else map(str, range(count)))][:count]
