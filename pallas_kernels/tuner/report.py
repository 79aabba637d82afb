"""What `pk.tune` returns: a whole program's outcomes, as a table or a self-contained HTML page."""

import collections
import dataclasses
import io
import math
import os
from collections.abc import Container, Iterable, Sequence
from html import escape
from pathlib import Path

import rich.box
import rich.console
import rich.table
import rich.text

from pallas_kernels.core.chip import Chip
from pallas_kernels.dispatch import registry
from pallas_kernels.store.folders import errors_with_path
from pallas_kernels.store.results import brief
from pallas_kernels.tuner.outcome import Outcome, Trial, cells, three_digits

STYLE = """
:root { color-scheme: light dark; --ours: #1f6feb; --library: #d9730d; --line: #8884; --faint: #808080 }
body { font: 14px/1.45 system-ui, sans-serif; max-width: 76rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.2rem } h3 { font-size: 1rem; margin: 0 0 .5rem; overflow-wrap: anywhere }
section { border-top: 1px solid var(--line); padding: 1.2rem 0 .8rem } section p { margin: .5rem 0 }
.scroll { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .5rem; text-align: left; border-bottom: 1px solid var(--line) }
.number { text-align: right; white-space: nowrap } .faint, caption { color: var(--faint) }
.fault { color: #e5484d } .wide { display: block; min-width: 16rem; overflow-wrap: anywhere }
a { color: inherit; text-decoration-color: var(--line) } details table { font-size: 13px; min-width: 48rem }
caption { text-align: left; padding: .3rem 0 } summary { cursor: pointer; margin: .5rem 0 }
.bars { min-width: 7rem } .bars div { height: .45rem; margin: 2px 0; background: var(--ours) }
.bars .library { background: var(--library) }
.heat td, .heat th { text-align: center; border: 2px solid Canvas; min-width: 3.5rem; white-space: nowrap }
.heat td { background: #8881 } .heat td[style] { color: #111 }
.heat .won { outline: 2px solid CanvasText; outline-offset: -2px; font-weight: bold }
.key { display: inline-block; width: .7em; height: .7em; margin-right: .3em; background: var(--ours) }
.key.library { background: var(--library) }
svg { width: 100%; min-width: 36rem; max-width: 60rem; font-size: 12px } svg text { fill: currentColor }
"""
KEY = '<span class="key"></span>the winner &nbsp; <span class="key library"></span>the library, untuned'
HEAT_KEY = (
    "A heat map's cell is the best candidate of that block shape, with its speed as a share of the winner's. "
    "An empty cell was not tried."
)
WIDTH, HEIGHT, LEFT, BOTTOM, MARGIN = 960, 480, 64, 44, 14
LABEL_ROOM = 20
"""Points of the roofline that are closer than this share a label."""


@dataclasses.dataclass(frozen=True, repr=False)
class TuningReport:
    """One outcome per distinct problem, costliest first. Print it for a table."""

    outcomes: tuple[Outcome, ...]
    seconds: float
    calls: tuple[int, ...] = ()
    """For each outcome, how often one step makes the call. A sweep has no step."""

    def __repr__(self) -> str:
        text = io.StringIO()
        rich.console.Console(file=text, width=110).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def __rich__(self) -> rich.console.Group:
        table = rich.table.Table(box=rich.box.SIMPLE_HEAD, leading=1)
        table.add_column("Problem → Config", overflow="fold")
        for heading in ("Time µs", "TFLOP/s", "Library µs", "Ratio"):
            table.add_column(heading, justify="right", no_wrap=True)
        for outcome in self.outcomes:
            title, config, *figures = cells(outcome)
            table.add_row(rich.text.Text.assemble(title, (f"\n→ {config}", "bold")), *figures)
        return rich.console.Group(table, rich.text.Text(self.summary))

    @property
    def summary(self) -> str:
        if not self.outcomes:
            return "Nothing to tune: the program calls no kernel whose config is open."
        counts = collections.Counter(str(outcome.status) for outcome in self.outcomes)
        words = {"tuned": "tuned", "stored": "already stored", "skipped": "skipped", "failed": "failed"}
        parts = ", ".join(f"{counts[status]} {word}" for status, word in words.items() if counts[status])
        kinds = ", ".join(dict.fromkeys(outcome.chip.kind for outcome in self.outcomes))
        beside_xla = [
            each
            for each in self.outcomes
            if each.library and registry.is_plain_jax(each.library.implementation)
        ]
        notes = dict.fromkeys(registry.OPERATIONS[each.operation].xla_note for each in beside_xla)
        legend = " ".join(filter(None, ["Ratio is the untuned library's time over the winner's.", *notes]))
        return f"{parts} on {kinds} in {self.seconds:.1f} s. {self._total()}{legend}"

    def _total(self) -> str:
        ours = theirs = 0.0
        counted = []
        for outcome, calls in zip(self.outcomes, self.calls, strict=False):
            if calls and outcome.winner and outcome.library:
                ours += calls * (outcome.winner.microseconds or 0) / 1e3
                theirs += calls * (outcome.library.microseconds or 0) / 1e3
                counted.append(calls)
        if not counted:
            return ""
        calls_take = f"{sum(counted):,} tuned calls take" if sum(counted) > 1 else "tuned call takes"
        total = (
            f"A step {'saves' if ours <= theirs else 'loses'} {three_digits(abs(theirs - ours))} ms: "
            f"its {calls_take} {three_digits(ours)} ms, against the library's {three_digits(theirs)} ms. "
        )
        left_out = len(self.outcomes) - len(counted)
        return total + f"That leaves out {left_out} of the {len(self.outcomes)} problems. " * bool(left_out)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes a self-contained page: heat maps, a roofline, and why each candidate lost."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with errors_with_path(path):
            Path(path).write_text(_page(self.outcomes, self.summary), encoding="utf-8")


def _page(outcomes: Sequence[Outcome], summary: str) -> str:
    numbered = list(enumerate(outcomes, start=1))
    chips = dict.fromkeys(outcome.chip for outcome in outcomes)
    body = [
        f"<h2>Beside the library</h2><p>Speed of {KEY}</p>{_overview(numbered)}",
        *(_roofline(chip, [pair for pair in numbered if pair[1].chip == chip]) for chip in chips),
        f"<h2>Candidates</h2><p>{HEAT_KEY}</p>",
        *(_section(number, outcome) for number, outcome in numbered),
    ]
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8"><title>Tuning report</title>',
            f'<meta name="viewport" content="width=device-width, initial-scale=1"><style>{STYLE}</style>',
            f"<h1>Tuning report</h1><p>{escape(summary)}</p>",
            *(body if numbered else []),
            "</html>\n",
        ]
    )


def _span(kinds: str, text: str) -> str:
    return f'<span class="{kinds}">{escape(text)}</span>'


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], numbers: Container[int]) -> str:
    """The cells are HTML."""

    def line(tag: str, row: Sequence[str]) -> str:
        kinds = [' class="number"' * (column in numbers) for column in range(len(row))]
        return "<tr>" + "".join(f"<{tag}{kind}>{cell}</{tag}>" for kind, cell in zip(kinds, row, strict=True))

    body = "\n".join(line("td", row) for row in rows)
    return f'<div class="scroll"><table>{line("th", headings)}\n{body}</table></div>'


def _overview(numbered: Sequence[tuple[int, Outcome]]) -> str:
    rows = []
    for number, outcome in numbered:
        title, _, *figures = map(escape, cells(outcome))
        winner = escape(outcome.winner.implementation) if outcome.winner else _span("fault", outcome.status)
        times = {kind: trial.microseconds for kind, trial in _contenders(outcome) if trial.microseconds}
        bars = "".join(
            f'<div class="{kind}" style="width: {min(times.values()) / time:.0%}"></div>'
            for kind, time in times.items()
        )
        link = f'<a class="wide" href="#p{number}">{title}</a>'
        rows.append([str(number), link, winner, *figures, f'<div class="bars">{bars}</div>'])
    headings = ["", "Problem", "Winner", "Time µs", "TFLOP/s", "Library µs", "Ratio", "Speed"]
    return _table(headings, rows, numbers=(0, 3, 4, 5, 6))


def _contenders(outcome: Outcome) -> list[tuple[str, Trial]]:
    return [
        (kind, trial) for kind, trial in (("ours", outcome.winner), ("library", outcome.library)) if trial
    ]


def _roofline(chip: Chip, numbered: Sequence[tuple[int, Outcome]]) -> str:
    """Speed against operations per byte, on logarithmic axes, under the chip's two nominal limits."""
    points = [
        (outcome.flops / outcome.bytes_moved, outcome.teraflops(trial), kind, number, outcome.title)
        for number, outcome in numbered
        if outcome.flops
        for kind, trial in _contenders(outcome)
    ]
    if not points:
        return ""
    peak, ridge = chip.flops / 1e12, chip.flops / chip.bandwidth
    across = _decades([ridge / 2, ridge * 2, *(point[0] for point in points)])
    up = _decades([peak * 1.2, peak * 10 ** across[0] / ridge, *(point[1] for point in points)])

    def x(value: float) -> float:
        return round(
            LEFT + (math.log10(value) - across[0]) / (len(across) - 1) * (WIDTH - LEFT - 2 * MARGIN), 1
        )

    def y(value: float) -> float:
        share = (math.log10(value) - up[0]) / (len(up) - 1)
        return round(HEIGHT - BOTTOM - share * (HEIGHT - BOTTOM - MARGIN), 1)

    left, right, floor = 10.0 ** across[0], 10.0 ** across[-1], HEIGHT - BOTTOM
    parts = []
    for value in (10.0**power for power in across):
        parts.append(f'<path d="M{x(value)} {MARGIN}V{floor}" stroke="var(--line)"/>')
        parts.append(f'<text x="{x(value)}" y="{floor + 16}" text-anchor="middle">{value:g}</text>')
    for value in (10.0**power for power in up):
        parts.append(f'<path d="M{LEFT} {y(value)}H{x(right)}" stroke="var(--line)"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{y(value) + 4}" text-anchor="end">{value:g}</text>')
    roof = f"M{LEFT} {y(peak * left / ridge)}L{x(ridge)} {y(peak)}H{x(right)}"
    parts.append(f'<path d="{roof}" fill="none" stroke="currentColor" stroke-width="1.5"/>')
    for intensity, speed, kind, number, title in sorted(points, key=lambda point: point[2] == "ours"):
        place = f'cx="{x(intensity)}" cy="{y(speed)}" r="{4 if kind == "ours" else 6}"'
        tip = escape(f"{number}. {title}: {three_digits(speed)} TFLOP/s")
        parts.append(
            f'<a href="#p{number}"><circle {place} fill="var(--{kind})"><title>{tip}</title></circle></a>'
        )
    parts += _labels([(x(each[0]), y(each[1]), each[3]) for each in points if each[2] == "ours"])
    parts.append(f'<text x="{WIDTH / 2}" y="{HEIGHT - 6}" text-anchor="middle">operations per byte</text>')
    parts.append(
        f'<text transform="translate(12 {floor / 2}) rotate(-90)" text-anchor="middle">TFLOP/s</text>'
    )
    return (
        f"<h2>Roofline of {escape(chip.kind)}</h2><p>{KEY}. The line is the nominal limit: "
        f"{chip.bandwidth / 1e9:,.0f} GB/s, and {peak:g} TFLOP/s in 16 bits.</p>"
        f'<div class="scroll"><svg viewBox="0 0 {WIDTH} {HEIGHT}" aria-label="Roofline">'
        f"{''.join(parts)}</svg></div>"
    )


def _labels(points: Sequence[tuple[float, float, int]]) -> list[str]:
    """Each cluster of points gets the number of its costliest problem, which comes first."""
    numbers: dict[tuple[float, float], int] = {}
    for x, y, number in points:
        if all(math.dist(place, (x, y)) >= LABEL_ROOM for place in numbers):
            numbers[x, y] = number
    return [f'<text x="{x + 6:.1f}" y="{y + 18:.1f}">{number}</text>' for (x, y), number in numbers.items()]


def _decades(values: Sequence[float]) -> range:
    return range(math.floor(math.log10(min(values))), math.ceil(math.log10(max(values))) + 1)


def _section(number: int, outcome: Outcome) -> str:
    parts = [f"<h3>{number}. {escape(outcome.title)}</h3><p>{_conclusion(outcome)}</p>"]
    for kernel in dict.fromkeys(trial.kernel for trial in outcome.trials):
        parts.append(_heat_map([trial for trial in outcome.trials if trial.kernel == kernel], outcome))
    if trials := outcome.trials:
        rejected = sum(trial.was_tried and not trial.microseconds for trial in trials)
        counts = f"{len(trials)} candidate{'s' * (len(trials) > 1)}, {rejected} rejected"
        details = f"<details{' open' * (len(trials) <= 8)}><summary>{counts}</summary>"
        parts.append(f"{details}{_candidates(trials)}</details>")
    return f'<section id="p{number}">{"".join(parts)}</section>'


def _conclusion(outcome: Outcome) -> str:
    if not outcome.winner:
        return _span("fault", outcome.explanation)
    _, config, microseconds, *_ = map(escape, cells(outcome))
    note = _span("faint", " It was tuned earlier, so only the best candidates are known.")
    return f"The winner, at {microseconds} µs: {config}.{note * (outcome.status == 'stored')}"


def _candidates(trials: Sequence[Trial]) -> str:
    rows = [
        [
            escape(trial.implementation),
            escape(brief(trial.config)) + _span("faint", " (default)") * trial.is_default,
            f"{trial.microseconds:,.1f}" if trial.microseconds else "",
            _span("wide" if trial.microseconds else "wide fault", trial.verdict),
        ]
        for trial in trials
    ]
    return _table(["Kernel", "Config", "Time µs", "Verdict"], rows, numbers=(2,))


def _heat_map(trials: Sequence[Trial], outcome: Outcome) -> str:
    """Over two knobs that vary, block sizes if there are any. A cell holds the best over the other knobs."""
    values = {name: {trial.config.get(name) for trial in trials} for name in trials[0].config}
    varying = sorted((name for name in values if len(values[name]) > 1), key=lambda name: "block" not in name)
    if not varying or not outcome.winner or not outcome.winner.microseconds:
        return ""
    down, across = varying[:2] if len(varying) > 1 else ("", varying[0])
    rows, columns = (sorted(values.get(name, [None]), key=_in_order) for name in (down, across))
    lines = [f"<tr><th>{escape(f'{down} ↓ ' * bool(down) + across)} →" + "".join(map(_heading, columns))]
    for row in rows:
        in_row = [trial for trial in trials if trial.config.get(down) == row]
        found = ([trial for trial in in_row if trial.config.get(across) == column] for column in columns)
        lines.append(f"<tr>{_heading(row)}" + "".join(_cell(each, outcome.winner) for each in found))
    caption = f"<caption>{escape(trials[0].kernel)}</caption>"
    return f'<div class="scroll"><table class="heat">{caption}{"".join(lines)}</table></div>'


def _in_order(value: object) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (math.inf, str(value))


def _heading(value: object) -> str:
    return f"<th>{escape('' if value is None else str(value))}"


def _cell(trials: Sequence[Trial], winner: Trial) -> str:
    """`trials` are ranked, best first."""
    if not any(trial.was_tried for trial in trials):
        return "<td>"
    best, tip = trials[0], escape(f"{brief(trials[0].config)}: {trials[0].verdict}")
    if not best.microseconds or not winner.microseconds:
        return f'<td class="fault" title="{tip}">rejected'
    share = winner.microseconds / best.microseconds
    lightness = 97 - 40 * min(share, 1) ** 3
    marked = ' class="won"' * (best is winner)
    return f'<td{marked} style="background: hsl(212 90% {lightness:.0f}%)" title="{tip}">{share:.0%}'
