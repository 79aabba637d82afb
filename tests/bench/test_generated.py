import json
import shutil

import pytest

from benchmarks import generate
from pallas_kernels.bench import cases, race
from pallas_kernels.bench.results import Results, Row

SETTING = {"date": "2000-01-01", "commit": "abc", "versions": {"jax": "1"}}


def test_the_docs_are_in_step_with_the_results():
    advice = "run `python -m benchmarks.generate`"
    for path, text in generate.pages(generate.ROOT).items():
        assert path.read_text(encoding="utf-8") == text, advice
    for results in generate.load(generate.ROOT)[:1]:
        assert generate.chart_digest(results) in (generate.ROOT / generate.CHART).read_text(), advice


def row(name, kernel, ours, **peers):
    (case,) = cases.select([name])
    contenders = {
        peer.replace("_", "-"): {"microseconds": time, "spread": 0.02}
        if time
        else {"failure": "wrong result"}
        for peer, time in {race.OURS: ours, **peers}.items()
    }
    ran = [{"kernel": kernel, "is_library": kernel.startswith("xla")}]
    return Row(
        race.describe_row(race.Job(case, case.baseline)) | {"ran": ran, "contenders": contenders} | SETTING
    )


@pytest.fixture
def project(tmp_path):
    (tmp_path / "docs").mkdir()
    for page in generate.PAGES:
        shutil.copy(generate.ROOT / page, tmp_path / page)
    rows = [
        row("cube-1024", "hopper/Matmul", 10, xla=40),
        row("cube-2048", "hopper/Matmul", 10, xla=10),
        row("cube-4096", "xla/Matmul", 10, xla=90),
        row("cube-8192", "hopper/Matmul", None, xla=90),
        row("softcap-8k:training", "hopper/Forward", 10, tokamax_mosaic=None, tokamax_triton=15),
        row("alibi-4k:forward", "hopper/Forward", 10, ours_plain=9),
    ]
    Results("A card", rows).write(tmp_path / "benchmarks/results/speed-card.json")
    search = {"rows": [{"model": 10, "online": 9, "grid": 9}], **SETTING}
    (tmp_path / "benchmarks/results/tuner-card.json").write_text(
        json.dumps({"device_kind": "A card", "search": search})
    )
    return tmp_path


def test_only_our_own_kernels_against_others_count(project):
    page = generate.pages(project)[project / "docs/performance.md"]
    assert "| Plain matmul | XLA | **2.00** (worst of 2: 1.00) |  |" in page
    assert "| Plain matmul | XLA, with cuBLAS | 2.00 | - |" in generate.pages(project)[project / "README.md"]
    assert "| our plain case | **0.90** |  |" in page
    assert "| tokamax Triton |  | **1.50** |" in page and "tokamax Mosaic" not in page
    assert "| 0.900 (worst 0.900) |" in page
    assert [case for case, *_ in generate.bars(generate.load(project)[0])] == [
        "softcap-8k",
        "cube-1024",
        "cube-2048",
    ]


def test_drawn_calls_all_count_and_losses_are_named(project):
    times = {
        "drawn-3-000": (10, 40),
        "drawn-3-001": (100, 50),
        "drawn-3-002": (2, 1),
        "drawn-3-003": (None, 5),
    }
    rows = [row(name, "xla/Any", ours, xla=theirs) for name, (ours, theirs) in times.items()]
    Results("A card", rows).write(project / "benchmarks/results/drawn-card.json")
    page = generate.pages(project)[project / "docs/performance.md"]
    assert "| 3 of 200 |" in page and "| Geometric mean | **1.00** |" in page
    assert "slower | drawn-3-001 (0.50) |" in page and "| Ours failed | drawn-3-003 |" in page


def test_seconds_to_the_first_step(project):
    seconds = {"ours": {"first": 30, "second": 3}, "stock": {"first": 20, "second": 4}}
    case = {"layers": 2, "batch": 1, "length": 8, "cores": 16, "seconds": seconds, "agrees": True, **SETTING}
    figures = {"device_kind": "A card", "cases": {"right": case, "wrong": case | {"agrees": False}}}
    (project / "benchmarks/results/startup-card.json").write_text(json.dumps(figures))
    page = generate.pages(project)[project / "docs/performance.md"]
    assert (
        "| right | 2 layers, 1 by 8 tokens | 16 | 30.0 / 20.0 s, **1.50** | 3.0 / 4.0 s, **0.75** |" in page
    )
    assert "30.0 / 20.0 s, results differ" in page


def test_the_fp8_run_gets_its_gap_and_its_chart(project):
    losses = {"bfloat16": [3.0, 2.0], "float8_e4m3fn": [3.0, 2.01]}
    figures = {"device_kind": "A card", "model": "m", "steps": 2, "batch": 1, "length": 8}
    figures["rows"] = [{"text": "t", "tokens": 4, "gap": 0.005, "losses": losses}]
    (project / "benchmarks/results/float8-card.json").write_text(json.dumps(figures | SETTING))
    assert "| t | 4 | 4.0 | **+0.50%** |" in generate.pages(project)[project / "docs/performance.md"]
    pytest.importorskip("matplotlib")
    generate.main(project)
    assert "float8_e4m3fn" in (project / generate.LOSS_CHART).read_text()


def test_compile_times(project):
    rows = [row(name, "hopper/Any", 10) for name in ("cube-1024", "cube-2048", "gqa-8k:training")]
    for each, seconds in zip(rows, (1, 2, 6), strict=True):
        each.of(race.OURS)["compile_seconds"] = seconds
    Results("A card", rows).write(project / "benchmarks/results/compile-card.json")
    assert "| Plain matmul, forward | 1.5 | 2.0 |" in generate.pages(project)[project / "docs/performance.md"]


def test_the_chart_shows_the_fastest_peer_of_each_pass():
    rows = [
        row("gqa-8k:forward", "hopper/Any", 10, cudnn=11, fa3=12, ours_xla=1),
        row("gqa-8k:training", "hopper/Any", 10, cudnn=14, fa3=13),
    ]
    ratios = {"forward": 1.1, "training": 1.3}
    assert generate.bars(Results("A card", rows)) == [("gqa-8k", "cuDNN / FlashAttention-3", ratios)]


def test_the_chart_carries_the_digest_of_its_figures(project):
    pytest.importorskip("matplotlib")
    generate.main(project)
    chart = (project / generate.CHART).read_text()
    assert generate.chart_digest(generate.load(project)[0]) in chart
    assert "cube-1024 vs XLA" in chart
