"""Writes the figures in the docs, and the README's chart, from benchmarks/results.

    python -m benchmarks.generate

It fills each block from `<!-- generated: NAME -->` to `<!-- end -->` in docs/performance.md and README.md.
"""

import hashlib
import itertools
import json
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pallas_kernels.bench.cases import GROUPS
from pallas_kernels.bench.race import OURS
from pallas_kernels.bench.results import Results, Row
from pallas_kernels.dispatch import registry
from pallas_kernels.tuner.outcome import three_digits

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
        "cases": [_cases(results) for results in cards],
        "drawn": [_drawn(results) for results in load(root, "drawn")],
        "compile": [_compile_times(calm, cards) for calm in load(root, "compile")],
        "startup": [_startup(figures) for figures in startup],
        "steps": [_steps(figures) for figures in steps],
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
        title = GROUPS[rows[0]["group"]] + f', `"{implementation}"` by name' * bool(implementation)
        title += f", lowered as for {architecture}" * bool(architecture)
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


def _summary(results: Results) -> str:
    lines = []
    for title, rows in _sections(results):
        for pass_name in dict.fromkeys(row["pass"] for row in rows):
            same = [row for row in rows if row["pass"] == pass_name]
            if ratios := [row.ratio for row in same if row.ratio and _counts(row)]:
                figures = (statistics.geometric_mean(ratios), min(ratios), max(ratios))
                lines.append(
                    [title, pass_name, f"{len(ratios)} of {len(same)}", *(f"{x:.2f}" for x in figures)]
                )
    headings = [results.device_kind, "Pass", "Cases counted", "Geometric mean", "Worst", "Best"]
    return _table(headings, lines) if lines else ""


def _cases(results: Results) -> str:
    parts = [
        f"### {results.device_kind}",
        "\n".join(dict.fromkeys(f"- {_setting(row.entry)}" for row in results.rows)),
    ]
    headings = ["Case", "Pass", "Ran", "Time µs", "Rate", "Baseline", "Its µs", "Ratio"]
    headings += ["Error", "Temporary MB", "Compile s", "Other peers, µs"]
    for title, rows in _sections(results):
        parts += [f"#### {title}", _table(headings, map(_cells, rows))]
    return "\n\n".join(parts)


def _drawn(results: Results) -> str:
    """Every call counts here, also one that the default hands to a library."""
    ratios = [row.ratio for row in results.rows if row.ratio]

    def is_slower(row: Row) -> bool:
        ours, theirs = row.time(OURS), row.time(row.baseline)
        return bool(ours and theirs and theirs < _LEVEL * ours and ours - theirs > _LEVEL_MICROSECONDS)

    def listed(rows: Iterable[Row]) -> str:
        return ", ".join(row["case"] + (f" ({row.ratio:.2f})" if row.ratio else "") for row in rows) or "none"

    lines = [
        ["Calls compared", f"{len(ratios)} of {len(results.rows)}"],
        ["Geometric mean", f"**{statistics.geometric_mean(ratios):.2f}**" if ratios else "-"],
        [
            f"Under {_LEVEL}, and over {_LEVEL_MICROSECONDS} µs slower",
            listed(filter(is_slower, results.rows)),
        ],
        ["Ours failed", listed(row for row in results.rows if row.failure)],
    ]
    settings = dict.fromkeys(_setting(row.entry) for row in results.rows)
    return "\n\n".join([_table([results.device_kind, "Against stock JAX"], lines), *settings])


def _setting(entry: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in entry["versions"].items())
    return f"Measured on {entry['date']} at commit `{entry['commit']}`, with {versions}."


def _cells(row: Row) -> list[str]:
    def pair(field: str, form: str, unit: float = 1) -> str:
        values = (row.of(name or "").get(field) for name in (OURS, row.baseline))
        return " / ".join("-" if value is None else format(value / unit, form) for value in values)

    def time(name: str | None) -> str:
        if microseconds := row.time(name):
            return f"{microseconds:,.1f} ±{row.of(name or '')['spread'] / 2:.1%}"
        return (
            "wrong" if row.of(name or "").get("failure", "").startswith("wrong") else "fails" if name else "-"
        )

    form = "**{:.2f}**" if row.is_ours else "{:.2f}, not a Pallas kernel"
    others = [name for name in row["contenders"] if name not in (OURS, row.baseline)]
    return [
        row["case"],
        row["pass"],
        row.implementations,
        time(OURS),
        _rate(row),
        registry.peers()[row.baseline].about if row.baseline else "none",
        time(row.baseline),
        form.format(row.ratio) if row.ratio else "",
        pair("error", ".0e"),
        pair("temporary_bytes", ",.0f", 1e6),
        pair("compile_seconds", ".1f"),
        "; ".join(f"{registry.peers()[name].about}: {time(name).split()[0]}" for name in others),
    ]


def _rate(row: Row) -> str:
    """A case that memory bounds is held against the card's own copy speed."""
    microseconds = row.time(OURS)
    if not microseconds:
        return ""
    if copying := row.entry.get("copy_bytes_per_second"):
        moved = row["bytes"] / microseconds * 1e6
        return f"{moved / 1e12:.2f} TB/s, {moved / copying:.0%} of a copy"
    return f"{three_digits(row['flops'] / microseconds / 1e6)} TFLOP/s"


def _compile_times(calm: Results, cards: Sequence[Results]) -> str:
    """A run with few workers, beside the same cases in the card's main run."""
    main = {row.key: row for card in cards if card.device_kind == calm.device_kind for row in card.rows}
    runs = [calm.rows, [main[row.key] for row in calm.rows]]

    def medians(group: str | None = None, pass_name: str | None = None) -> Iterator[str]:
        for rows in runs:
            chosen = [row for row in rows if not group or (row["group"], row["pass"]) == (group, pass_name)]
            yield f"{statistics.median(row.of(OURS)['compile_seconds'] for row in chosen):.1f}"

    kinds = dict.fromkeys((row["group"], row["pass"]) for row in calm.rows)
    lines = [[f"{GROUPS[group]}, {pass_name}", *medians(group, pass_name)] for group, pass_name in kinds]
    lines.append([f"All {len(calm.rows)} calls", *medians()])
    headings = [calm.device_kind, *(f"Median s, {rows[0]['workers']} workers" for rows in runs)]
    return "\n\n".join([_table(headings, lines), *dict.fromkeys(_setting(row.entry) for row in calm.rows)])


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
    return "\n\n".join([_table(headings, rows), *dict.fromkeys(map(_setting, figures["cases"].values()))])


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
    return "\n\n".join([_table(headings, rows), *dict.fromkeys(map(_setting, figures["cases"].values()))])


def _gradients(figures: dict[str, Any]) -> str:
    models = figures["models"]
    names = list(dict.fromkeys(name for row in models.values() for name in row["contenders"]))
    rows = [
        [model, *("{cosine:.5f}, {error:.4f}".format(**row["contenders"][name]) for name in names)]
        for model, row in models.items()
    ]
    return "\n\n".join(
        [_table([figures["device_kind"], *names], rows), *dict.fromkeys(map(_setting, models.values()))]
    )


def _float8(figures: dict[str, Any]) -> str:
    about = "{model} on {device_kind}, in steps of {batch} by {length} tokens.".format(**figures)
    gap = f"Over the last tenth of them, the loss in FP8 differs by **{figures['gap']:+.2%}**."
    return f"![The loss of each step]({Path(LOSS_CHART).name})\n\n{about} {gap}\n\n{_setting(figures)}"


def _tuner(figures: dict[str, Any]) -> str:
    lines = []
    if problems := figures.get("search", {}).get("rows"):
        for name, label in (("model", "Cost model alone"), ("online", "Online tuning")):
            speeds = [problem["grid"] / problem[name] for problem in problems]
            about = f"{label}, as a share of the exhaustive search's speed, over {len(speeds)} problems"
            lines.append([about, f"{statistics.geometric_mean(speeds):.3f} (worst {min(speeds):.3f})"])
    runs = figures.get("layer", {}).get("rows", [])
    for first in runs[:1]:
        about = (
            f"Online tuning of a Qwen3-30B-A3B layer, {first['searches']} problems on {first['cores']} cores"
        )
        lines.append([about, f"{first['tuning_seconds']:.1f} s"])
    for second in runs[1:]:
        lines.append(["Problems that the next process tunes", str(second["searches"])])
        lines.append(
            ["What a stored result adds to tracing a call", f"{second['lookup_milliseconds']:.2f} ms"]
        )
        same = "yes" if second["same_as_explicit"] else "no"
        lines.append(["It lowers to the same program as that config given by hand", same])
    settings = dict.fromkeys(_setting(figures[part]) for part in ("search", "layer") if part in figures)
    return "\n\n".join([_table([figures["device_kind"], "Measured"], lines), *settings]) if lines else ""


def _preflight(figures: dict[str, Any]) -> str:
    if "preflight" not in figures:
        return ""
    rows = [
        [each["case"], f"`{each['kind']}`", f"{each['estimated']:,.0f}", f"{each['measured']:,.0f}"]
        for each in figures["preflight"]["rows"]
    ]
    headings = [figures["device_kind"], "Finding", "Estimated saving µs", "Measured saving µs"]
    return f"{_table(headings, rows)}\n\n{_setting(figures['preflight'])}"


def bars(results: Results) -> list[tuple[str, str, dict[str, float]]]:
    """For the chart: each case's name, its baseline, and its ratio by pass."""
    found: dict[str, tuple[str, dict[str, float]]] = {}
    for row in results.rows:
        is_default = not (row["implementation"] or row["sustained_seconds"] or row["group"] == "models")
        if is_default and row.ratio and row.baseline and _counts(row):
            peer = registry.peers()[row.baseline].about
            found.setdefault(row["case"], (peer, {}))[1][row["pass"]] = round(row.ratio, 2)
    return [(case, peer, ratios) for case, (peer, ratios) in found.items()]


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
        "Matmul": [bar for bar in bars(results) if bar[0] not in attention],
    }
    height = max(map(len, panels.values()))
    with matplotlib.rc_context({"svg.hashsalt": "speed", "svg.fonttype": "none", "font.size": 9}):
        figure = Figure(figsize=(11, 1.2 + 0.3 * height), layout="constrained")
        for axes, (title, panel) in zip(figure.subplots(1, 2), panels.items(), strict=True):
            _draw_panel(axes, title, panel, height)
        keys = [Patch(color=colour, label=label) for label, colour, _ in BAR_STYLES.values()]
        figure.legend(handles=keys, loc="outside lower center", ncols=2, frameon=False)
        figure.suptitle(f"Speed as a multiple of the peer's, on {results.device_kind}")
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


def draw_losses(losses: dict[str, list[float]], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"svg.hashsalt": "losses", "svg.fonttype": "none", "font.size": 9}):
        figure = Figure(figsize=(7, 3), layout="constrained")
        axes = figure.subplots(subplot_kw={"xlabel": "step", "ylabel": "loss"})
        for (run, values), (_, colour, _) in zip(losses.items(), BAR_STYLES.values(), strict=True):
            axes.plot(range(1, len(values) + 1), values, label=run, color=colour, linewidth=0.9)
        axes.legend(frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main(root: Path = ROOT) -> None:
    for path, text in pages(root).items():
        path.write_text(text, encoding="utf-8")
    for figures in _read(root, "float8")[-1:]:
        draw_losses(figures["losses"], root / LOSS_CHART)
    for results in load(root)[:1]:
        draw_chart(results, root / CHART)


if __name__ == "__main__":
    main()
