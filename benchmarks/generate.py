"""Writes the figures in the docs, and the README's chart, from benchmarks/results.

    python -m benchmarks.generate

It fills each block from `<!-- generated: NAME -->` to `<!-- end -->` in docs/performance.md and README.md.
"""

import hashlib
import itertools
import json
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pallas_kernels.bench import drawn
from pallas_kernels.bench.cases import GROUPS, PASSES
from pallas_kernels.bench.race import OURS
from pallas_kernels.bench.results import Results, Row
from pallas_kernels.dispatch import registry

ROOT = Path(__file__).parents[1]
PAGES = ("docs/performance.md", "README.md")
CHART = "docs/speed.svg"
LOSS_CHART = "docs/float8.svg"
NOTHING = "Nothing has been measured yet."
BAR_STYLES = {"forward": ("forward", "#1f6feb", -0.2), "training": ("forward and backward", "#d9730d", 0.2)}
HEADLINE_PEERS = {"dense": "cuDNN", "plain": "XLA, with cuBLAS", "models": "the best library in stock JAX"}
_LEVEL, _LEVEL_MICROSECONDS = 0.95, 2
BLOCK = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def load(root: Path, kind: str = "speed") -> list[Results]:
    """The card with the most rows first. It is the one in the chart."""
    cards = [Results.read(path) for path in sorted(root.glob(f"benchmarks/results/{kind}-*.json"))]
    return sorted(cards, key=lambda results: -len(results.rows))


def _read(root: Path, kind: str) -> list[dict[str, Any]]:
    return [json.loads(path.read_text()) for path in sorted(root.glob(f"benchmarks/results/{kind}-*.json"))]


def pages(root: Path) -> dict[Path, str]:
    """What each page should hold."""
    cards = load(root)
    tuning, startup, steps, gradients = (
        _read(root, kind) for kind in ("tuner", "startup", "steps", "gradients")
    )
    blocks = {
        "headline": [_headline(results) for results in cards[:1]],
        "summary": [_summary(results) for results in cards],
        "drawn": [_drawn(results) for results in load(root, "drawn")],
        "compile": [_compile_times(results) for results in load(root, "compile")],
        "startup": [_startup(figures) for figures in startup],
        "steps": [_steps(figures) for figures in steps],
        "accelerated": [_accelerated(figures) for figures in _read(root, "accelerated")],
        "gradients": [_gradients(figures) for figures in gradients],
        "float8": [_float8(figures) for figures in _read(root, "float8")[-1:]],
        "tuner": [_tuner(figures) for figures in tuning],
        "preflight": [_preflight(figures) for figures in tuning],
    }

    def fill(match: re.Match[str]) -> str:
        return match[1] + ("\n\n".join(filter(None, blocks[match[2]])) or NOTHING) + "\n" + match[3]

    paths = [root / page for page in PAGES]
    return {path: BLOCK.sub(fill, path.read_text(encoding="utf-8")) for path in paths}


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def _sections(results: Results) -> list[tuple[str, list[Row]]]:
    """The default implementation in bursts comes first."""

    def key(row: Row) -> tuple[bool, str, str, int]:
        settings = bool(row["sustained_seconds"]), row["implementation"] or "", row.lowered_for or ""
        return *settings, list(GROUPS).index(row["group"])

    sections = []
    for (is_sustained, implementation, architecture, _), grouped in itertools.groupby(
        sorted(results.rows, key=key), key
    ):
        rows = list(grouped)
        title = GROUPS[rows[0]["group"]] + f' on `"{implementation}"`' * bool(implementation)
        title += f" for {architecture}" * bool(architecture)
        sections.append((title + ", under sustained load" * is_sustained, rows))
    return sections


def _counts(row: Row) -> bool:
    """Whether it compares a Pallas kernel of ours with someone else's."""
    return bool(row.ratio) and row.is_ours and not str(row.baseline).startswith(OURS)


def _headline(results: Results) -> str:
    def mean(group: str, pass_name: str) -> str:
        rows = dict(_sections(results)).get(GROUPS[group], [])
        ratios = [row.ratio for row in rows if row["pass"] == pass_name and row.ratio and _counts(row)]
        return f"{statistics.geometric_mean(ratios):.2f}" if ratios else "-"

    lines = [
        [GROUPS[group], peer, mean(group, "forward"), mean(group, "training")]
        for group, peer in HEADLINE_PEERS.items()
    ]
    title = f"[Geometric means](docs/performance.md) on {results.device_kind}"
    return _table([title, "Against", "Forward", "Forward and backward"], lines)


def _ratios(rows: Iterable[Row]) -> dict[str, dict[str, list[float]]]:
    """By peer and pass, for the rows in which our kernels did all of the work."""
    found: dict[str, dict[str, list[float]]] = {}
    for row in rows:
        others = (name for name in row["contenders"] if name not in (OURS, *row["baseline"]))
        for name in (row.baseline, *others):
            if row.is_ours and name and (ratio := row.ratio_to(name)):
                found.setdefault(registry.peers()[name].about, {}).setdefault(row["pass"], []).append(ratio)
    return found


def _summary(results: Results) -> str:
    def cell(ratios: Sequence[float]) -> str:
        spread = f" (worst of {len(ratios)}: {min(ratios):.2f})" if len(ratios) > 1 else ""
        return f"**{statistics.geometric_mean(ratios):.2f}**{spread}" if ratios else ""

    lines = [
        [title * (index == 0), peer, *(cell(by_pass.get(name, ())) for name in PASSES)]
        for title, rows in _sections(results)
        for index, (peer, by_pass) in enumerate(_ratios(rows).items())
    ]
    table = _table([results.device_kind, "Against", "Forward", "Training"], lines)
    return _with_settings(table, (row.entry for row in results.rows)) if lines else ""


def _drawn(results: Results) -> str:
    """Every call counts here, also one that the default hands to a library."""
    ratios = [row.ratio for row in results.rows if row.ratio]

    def is_slower(row: Row) -> bool:
        ours, theirs = row.time(OURS), row.time(row.baseline)
        return bool(ours and theirs and theirs < _LEVEL * ours and ours - theirs > _LEVEL_MICROSECONDS)

    def listed(rows: Iterable[Row]) -> str:
        return ", ".join(row["case"] + (f" ({row.ratio:.2f})" if row.ratio else "") for row in rows) or "none"

    lines = [
        ["Calls compared", f"{len(ratios)} of {drawn.COUNT}"],
        ["Geometric mean", f"**{statistics.geometric_mean(ratios):.2f}**" if ratios else "-"],
        [
            f"Under {_LEVEL}, and over {_LEVEL_MICROSECONDS} µs slower",
            listed(filter(is_slower, results.rows)),
        ],
        ["Ours failed", listed(row for row in results.rows if row.failure)],
    ]
    table = _table([results.device_kind, "Against stock JAX"], lines)
    return _with_settings(table, (row.entry for row in results.rows))


def _with_settings(table: str, entries: Iterable[dict[str, Any]]) -> str:
    """The result files have the other libraries' versions."""
    forms = ("{date}", "{versions[jax]}", "`{commit:.7}`")
    ordered = sorted(entries, key=lambda entry: entry["date"])
    dates, versions, commits = (", ".join(dict.fromkeys(map(form.format_map, ordered))) for form in forms)
    return f"{table}\n\nMeasured on {dates} with JAX {versions}, at {commits}."


def _compile_times(results: Results) -> str:
    lines = []
    for group, pass_name in dict.fromkeys((row["group"], row["pass"]) for row in results.rows):
        rows = [row for row in results.rows if (row["group"], row["pass"]) == (group, pass_name)]
        seconds = [row.of(OURS)["compile_seconds"] for row in rows]
        figures = statistics.median(seconds), max(seconds)
        lines.append([f"{GROUPS[group]}, {pass_name}", *(f"{each:.1f}" for each in figures)])
    table = _table([results.device_kind, "Median s", "Longest s"], lines)
    return _with_settings(table, (row.entry for row in results.rows))


def _startup(figures: dict[str, Any]) -> str:
    def cell(row: dict[str, Any], process: str) -> str:
        ours, stock = (row["seconds"][name][process] for name in ("ours", "stock"))
        ratio = f"**{ours / stock:.2f}**" if row["agrees"] else "results differ"
        return f"{ours:.1f} / {stock:.1f} s, {ratio}"

    rows = [
        [
            name,
            f"{row['layers']} layers, {row['batch']} by {row['length']} tokens",
            str(row["cores"]),
            cell(row, "first"),
            cell(row, "second"),
        ]
        for name, row in figures["cases"].items()
    ]
    headings = [figures["device_kind"], "Size", "Cores", "First process, ours / stock", "Second process"]
    return _with_settings(_table(headings, rows), figures["cases"].values())


def _steps(figures: dict[str, Any]) -> str:
    def cell(found: dict[str, Any]) -> str:
        times, gibibytes = found["milliseconds"], found["peak_bytes"] / 2**30
        return f"{statistics.median(times):.1f} ±{(max(times) - min(times)) / 2:.1f} ms, {gibibytes:.1f} GiB"

    rows = [
        [
            name,
            f"{row['layers']} layers, {row['batch']} by {row['length']} tokens",
            cell(row["ours"]),
            row["baseline"],
            cell(row["stock"]),
            f"**{row['ratio']:.2f}**" if row["agrees"] else "results differ",
        ]
        for name, row in figures["cases"].items()
    ]
    headings = [figures["device_kind"], "Size", "Ours", "Baseline", "Its time and memory", "Ratio"]
    return _with_settings(_table(headings, rows), figures["cases"].values())


def _accelerated(figures: dict[str, Any]) -> str:
    rows = [
        [name, row["against"], f"**{row['ratio']:.2f}**" if row["agrees"] else "results differ"]
        for name, row in figures["cases"].items()
    ]
    table = _table([figures["device_kind"], "Against", "Ratio"], rows)
    return _with_settings(table, figures["cases"].values())


def _gradients(figures: dict[str, Any]) -> str:
    models = figures["models"]
    names = list(dict.fromkeys(name for row in models.values() for name in row["contenders"]))
    rows = [
        [model, *("{cosine:.5f}, {error:.4f}".format(**row["contenders"][name]) for name in names)]
        for model, row in models.items()
    ]
    return _with_settings(_table([figures["device_kind"], *names], rows), models.values())


def _float8(figures: dict[str, Any]) -> str:
    trained = figures["steps"] * figures["batch"] * figures["length"]
    rows = [
        [row["text"], f"{row['tokens']:,}", f"{trained / row['tokens']:.1f}", f"**{row['gap']:+.2%}**"]
        for row in figures["rows"]
    ]
    about = "{model} on {device_kind}, {batch} by {length} tokens a step".format(**figures)
    table = _table([about, "Tokens", "Epochs", "FP8's loss over the last tenth of the steps"], rows)
    return _with_settings(f"![The loss of each step]({Path(LOSS_CHART).name})\n\n{table}", [figures])


def _tuner(figures: dict[str, Any]) -> str:
    lines = []
    if problems := figures.get("search", {}).get("rows"):
        for name, label in (("model", "Cost model alone"), ("online", "Online tuning")):
            speeds = [problem["grid"] / problem[name] for problem in problems]
            about = f"{label}, relative speed on {len(speeds)} problems"
            lines.append([about, f"{statistics.geometric_mean(speeds):.3f} (worst {min(speeds):.3f})"])
    for first in figures.get("layer", {}).get("rows", [])[:1]:
        about = (
            f"Online tuning of a Qwen3-30B-A3B layer, {first['searches']} problems on {first['cores']} cores"
        )
        lines.append([about, f"{first['tuning_seconds']:.1f} s"])
    parts = (figures[part] for part in ("search", "layer") if part in figures)
    return _with_settings(_table([figures["device_kind"], "Measured"], lines), parts) if lines else ""


def _preflight(figures: dict[str, Any]) -> str:
    if "preflight" not in figures:
        return ""
    ratios = [each["estimated"] / each["measured"] for each in figures["preflight"]["rows"]]
    summary = (
        f"For {len(ratios)} programs on {figures['device_kind']}, the estimated saving was "
        f"{min(ratios):.2f} to {max(ratios):.2f} times the measured one."
    )
    return _with_settings(summary, [figures["preflight"]])


def bars(results: Results) -> list[tuple[str, str, dict[str, float]]]:
    """For the chart: each case's name, its fastest peers, and its ratio by pass."""
    found: dict[str, dict[str, tuple[str, float]]] = {}
    peers = registry.peers()
    for row in results.rows:
        is_default = not (row["implementation"] or row["sustained_seconds"] or row["group"] == "models")
        if is_default and row.baseline and _counts(row):
            rivals = (name for name in row["contenders"] if name != OURS and not peers[name].is_yardstick)
            ratio, name = min((x, name) for name in (row.baseline, *rivals) if (x := row.ratio_to(name)))
            found.setdefault(row["case"], {})[row["pass"]] = peers[name].about, round(ratio, 2)
    return [
        (case, " / ".join(dict.fromkeys(peer for peer, _ in x.values())), {key: x[key][1] for key in x})
        for case, x in found.items()
    ]


def chart_digest(results: Results) -> str:
    """It is written into the chart, so that a test can tell a stale one without drawing it."""
    return hashlib.sha256(repr((results.device_kind, bars(results))).encode()).hexdigest()[:16]


def draw_chart(results: Results, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    attention = {row["case"] for row in results.rows if row["call"]["op"] == "attention"}
    panels = {
        "Attention": [bar for bar in bars(results) if bar[0] in attention],
        "Products": [bar for bar in bars(results) if bar[0] not in attention],
    }
    height = max(map(len, panels.values()))
    with matplotlib.rc_context({"svg.hashsalt": "speed", "svg.fonttype": "none", "font.size": 9}):
        figure = Figure(figsize=(11, 1.2 + 0.3 * height), layout="constrained")
        for axes, (title, panel) in zip(figure.subplots(1, 2), panels.items(), strict=True):
            _draw_panel(axes, title, panel, height)
        keys = [Patch(color=colour, label=label) for label, colour, _ in BAR_STYLES.values()]
        figure.legend(handles=keys, loc="outside lower center", ncols=2, frameon=False)
        figure.suptitle(f"Speed as a multiple of the fastest peer's, on {results.device_kind}")
        figure.savefig(path, metadata={"Date": None, "Creator": None, "Description": chart_digest(results)})


def _draw_panel(axes: Any, title: str, panel: list[tuple[str, str, dict[str, float]]], height: int) -> None:
    """The bars grow from 1 on a logarithmic axis, so a loss points left and is as long as an equal gain."""
    for pass_name, (_, colour, shift) in BAR_STYLES.items():
        shown = [
            (index + shift * (len(x) > 1), x[pass_name])
            for index, (*_, x) in enumerate(panel)
            if pass_name in x
        ]
        axes.barh([y for y, _ in shown], [x - 1 for _, x in shown], 0.38, left=1, color=colour)
        for y, ratio in shown:
            axes.text(max(ratio, 1) * 1.015, y, f"{ratio:.2f}", va="center", fontsize=7.5)
    ratios = [1.0, *(ratio for *_, by_pass in panel for ratio in by_pass.values())]
    ticks = [0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_yticks(range(len(panel)), [f"{case} vs {peer}" for case, peer, _ in panel])
    axes.set(title=title, xlim=(min(ratios) * 0.93, max(ratios) * 1.3), ylim=(height - 0.4, -0.6))
    axes.minorticks_off()
    axes.axvline(1, color="#444", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)


def draw_losses(rows: list[dict[str, Any]], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"svg.hashsalt": "losses", "svg.fonttype": "none", "font.size": 9}):
        figure = Figure(figsize=(7, 3), layout="constrained")
        for axes, row in zip(figure.subplots(1, len(rows), sharey=True, squeeze=False)[0], rows, strict=True):
            for (run, values), (_, colour, _) in zip(row["losses"].items(), BAR_STYLES.values(), strict=True):
                axes.plot(range(1, len(values) + 1), values, label=run, color=colour, linewidth=0.7)
            axes.set(title=row["text"], xlabel="step", ylabel="loss")
            axes.label_outer()
            axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main(root: Path = ROOT) -> None:
    for path, text in pages(root).items():
        path.write_text(text, encoding="utf-8")
    for figures in _read(root, "float8")[-1:]:
        draw_losses(figures["rows"], root / LOSS_CHART)
    for results in load(root)[:1]:
        draw_chart(results, root / CHART)


if __name__ == "__main__":
    main()
