"""Check and time the kernels beside the libraries on this machine's device."""

import argparse
import dataclasses
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import rich.box
import rich.console
import rich.table

from pallas_kernels.bench import cases, race
from pallas_kernels.bench.results import Results, Row, circumstances
from pallas_kernels.cli import common
from pallas_kernels.core.chip import Chip, describe, named
from pallas_kernels.dispatch import registry
from pallas_kernels.store import results
from pallas_kernels.tuner import pool
from pallas_kernels.tuner.outcome import three_digits


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "cases",
        nargs="*",
        help="groups or names, such as dense, matmul, 'causal-*' or gqa-8k:training "
        "(default: small on a CPU, else dense, plain and fused)",
    )
    common.add_shape_arguments(parser)
    parser.add_argument("--list", action="store_true", help="show the cases and peers, and run nothing")
    parser.add_argument(
        "--peers",
        default="baseline",
        metavar="NAMES",
        help="with commas: baseline (the default), all, none, or names of peers",
    )
    parser.add_argument(
        "--output",
        type=common.path,
        default=Path("pallas-kernels-bench.json"),
        metavar="FILE",
        help="rows that it already has for other cases are kept (default: %(default)s)",
    )
    parser.add_argument(
        "--merge", nargs="+", type=common.path, metavar="FILE", help="only join these into --output"
    )
    parser.add_argument(
        "--sustained",
        type=common.seconds,
        default=0.0,
        metavar="SECONDS",
        help="run each contender this long without rest, so that the power limit sets the clock",
    )
    parser.add_argument(
        "--kernels", action="store_true", help="also print each kernel's time and our configs"
    )
    parser.add_argument(
        "--lower-for",
        choices=("sm_80", "sm_86", "sm_89"),
        help="with --implementation ampere: use only this architecture's instructions and shared memory",
    )
    parser.add_argument("--commit", help="to record, where it cannot be found")
    common.add_worker_arguments(parser)


def run(options: argparse.Namespace) -> int:
    output = common.console()
    if options.list:
        return _list(output, _cases(options, ["*"]))
    common.check_writable(options.output)
    if options.merge:
        return _merge(output, options.merge, options.output)
    started = time.monotonic()
    device, workers = common.device_and_workers(options)
    platform = describe(device).platform
    _check_architecture(options, describe(device))
    chosen = _cases(options, ["small"] if platform == "cpu" else ["dense", "plain", "fused"])
    saved = Results.read(options.output) if options.output.exists() else Results(device.device_kind)
    saved.check_card(device.device_kind, options.output)
    runner: pool.Pool[race.Job] = pool.Pool(race.run, workers=workers, timeout=options.timeout)
    # The slowest to compile start first, so that none is left to compile alone at the end.
    for case in sorted(chosen, key=lambda case: (case.group == "dtypes", case.call.backward), reverse=True):
        peers = _peers(case, options.peers, platform)
        runner.jobs.append(
            race.Job(case, peers, options.implementation, options.sustained, options.lower_for)
        )
    about, rows = circumstances(options.commit) | {"workers": workers}, []
    output.print(f"Running {common.counted(len(chosen), 'case')} on {device.device_kind}.")
    with common.progress(output) as progress:
        task = progress.add_task("Benchmarking", total=len(chosen))
        for row in _rows(runner):
            rows.append(Row(row.entry | about))
            saved.add(rows[-1:])
            saved.write(options.output)
            progress.advance(task)
            output.print(
                f"[{len(rows)}/{len(chosen)}] {_progress_line(row, options.kernels)}", soft_wrap=True
            )
    _summarize(output, sorted(rows, key=lambda row: row.key))
    output.print(f"Wrote {options.output} in {time.monotonic() - started:.0f} s.", soft_wrap=True)
    return int(any(row.failure for row in rows))


def _cases(options: argparse.Namespace, default: Sequence[str]) -> list[cases.Case]:
    custom = [cases.custom(name, call) for name, call in common.shapes(options).items()]
    chosen = cases.select(options.cases or ([] if custom else default))
    return [cases.for_implementation(case, options.implementation) for case in chosen] + custom


def _check_architecture(options: argparse.Namespace, chip: Chip) -> None:
    if not options.lower_for:
        return
    older = named(options.lower_for)
    if options.implementation != "ampere":
        raise ValueError("--lower-for needs --implementation ampere.")
    if chip.capability < older.capability or chip.scratch_bytes < older.scratch_bytes:
        raise ValueError(f"{chip.kind} cannot run what is lowered for {options.lower_for}.")


def _rows(runner: pool.Pool[race.Job]) -> Iterator[Row]:
    """If a worker crashes or hangs in a peer, its case is run again without that peer."""
    for finished in runner.run():
        job, culprit = finished.job, finished.step
        if finished.failure is None:
            yield Row(finished.value)
        elif culprit in job.peers and culprit not in job.banned:
            runner.jobs.appendleft(dataclasses.replace(job, banned={**job.banned, culprit: finished.failure}))
        else:
            during = "" if culprit == race.OURS else ", in the benchmark's own steps"
            failed = {"ran": [], "contenders": {race.OURS: {"failure": f"{finished.failure}{during}"}}}
            yield Row(race.describe_row(job) | failed)


def _peers(case: cases.Case, text: str, platform: str) -> tuple[str, ...]:
    peers = registry.peers()
    baseline = [name for name in case.baseline if peers[name].is_available(platform)]
    # Plain XLA is the baseline where the usual library is missing.
    sets = {"baseline": baseline or (["xla"] if platform != "cuda" else []), "none": []}
    sets["all"] = [*sets["baseline"], *(name for name in case.others if peers[name].is_available(platform))]
    names = []
    for name in (part.strip().lower() for part in text.split(",")):
        if name not in (*sets, *peers):
            raise ValueError(f"Unknown peer {name!r}. Use {', '.join([*sets, *peers])}.")
        if name in peers and not peers[name].is_available(platform):
            raise ValueError(f"The peer {name!r} needs {peers[name].needs} and an accelerator.")
        names += sets.get(name, [name])
    return tuple(name for name in dict.fromkeys(names) if name in registry.OPERATIONS[case.call.op].peers)


def _progress_line(row: Row, with_kernels: bool) -> str:
    def result(name: str) -> str:
        return f"{name} {row.time(name):,.1f} µs" if row.time(name) else f"{name}: {row.of(name)['failure']}"

    lines = [f"{row['case']} {row['pass']}: {', '.join(map(result, row['contenders']))}"]
    if with_kernels:
        lines += [f"ran {each['kernel']} {results.describe(each['config'])}" for each in row["ran"]]
        for name, found in row["contenders"].items():
            times = [f"{kernel[:40]} {time:,.1f}" for kernel, time in found.get("kernels", {}).items()]
            lines += [f"{name}: {', '.join(times)}"] if times else []
    return "\n    ".join(lines)


def _summarize(output: rich.console.Console, rows: Sequence[Row]) -> None:
    table = rich.table.Table("Case", "Pass", "Ran", box=rich.box.SIMPLE_HEAD)
    for heading in ("Time µs", "Spread", "TFLOP/s", "Error", "Temp MB", "Peer", "Peer µs", "Ratio"):
        table.add_column(heading, justify="left" if heading == "Peer" else "right")
    for row in rows:
        ours, cells = row.of(race.OURS), ["failed"]
        if ours_time := row.time(race.OURS):
            cells = [
                f"{ours_time:,.1f}",
                f"{ours['spread']:.1%}",
                three_digits(row["flops"] / ours_time / 1e6),
            ]
            cells += [f"{ours['error']:.0e}", f"{ours.get('temporary_bytes', 0) / 1e6:,.0f}"]
        if row.ratio:
            cells += [str(row.baseline), f"{row.time(row.baseline):,.1f}", f"{row.ratio:.3f}"]
        table.add_row(row["case"], row["pass"], row.implementations, *cells)
    output.print(table)
    for group, pass_name in dict.fromkeys((row["group"], row["pass"]) for row in rows):
        ratios = [r.ratio for r in rows if (r["group"], r["pass"]) == (group, pass_name) and r.ratio]
        if len(ratios) > 1:
            mean = statistics.geometric_mean(ratios)
            output.print(f"{group} {pass_name}: geometric mean {mean:.3f}, worst {min(ratios):.3f}")
    output.print("Ratio is the peer's time over ours. As a peer, xla is stock JAX.")
    output.print("Where our call ran xla or cudnn, no Pallas kernel did.")


def _list(output: rich.console.Console, chosen: Sequence[cases.Case]) -> int:
    table = rich.table.Table("Group", "Case", "Call", "Baseline", "Other peers", box=rich.box.SIMPLE_HEAD)
    for case in chosen:
        call = results.describe(case.call.to_entry()).removeprefix("op=")
        name = f"{case.name}:{case.pass_name}"
        table.add_row(case.group, name, call, ", ".join(case.baseline), ", ".join(case.others))
    output.print(table, *(f"{name}: {peer.about}" for name, peer in registry.peers().items()), sep="\n")
    return 0


def _merge(output: rich.console.Console, paths: Sequence[Path], target: Path) -> int:
    """Later files win."""
    paths = [target, *paths] if target.exists() else paths
    merged = Results.read(paths[0])
    for path in paths[1:]:
        other = Results.read(path)
        other.check_card(merged.device_kind, path)
        merged.add(other.rows)
    merged.write(target)
    output.print(f"Wrote {len(merged.rows)} rows to {target}.", soft_wrap=True)
    return 0
