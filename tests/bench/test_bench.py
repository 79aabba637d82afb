import dataclasses
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.bench import accuracy, cases, race
from pallas_kernels.bench.results import Results, Row
from pallas_kernels.cli import main
from pallas_kernels.core.chip import H100
from pallas_kernels.core.peer import Peer
from pallas_kernels.core.workload import standard_noise
from pallas_kernels.dispatch import registry
from pallas_kernels.ops.attention import workload
from pallas_kernels.ops.attention.workload import Attention
from pallas_kernels.ops.experts.workload import Experts
from pallas_kernels.ops.matmul import peers as matmul_peers
from pallas_kernels.ops.matmul.workload import Matmul
from pallas_kernels.tuner import pool, timing

attention = functools.partial(Attention, batch=2, queries=32, keys=32, heads=4, kv_heads=2, dim=16)
TINY = cases.Case("small", "tiny", Matmul(m=16, n=24, k=32, dtype="float32"), ("xla",), ("wrong", "refuses"))


def test_only_visible_scores_count_as_flops():
    row, column = np.indices((32, 32))
    seen = (column <= row) & (column > row - 5) & ((row >= 12) == (column >= 12))
    call = attention(causal=True, window=5, documents=(0, 12))
    assert call.flops == 4 * seen.sum() * 2 * 4 * 16
    assert dataclasses.replace(call, backward=True).flops == 3.5 * call.flops


def test_only_cached_keys_that_are_seen_count_as_bytes():
    call = attention(queries=1, uneven=True)
    assert call.bytes_moved == call.lengths.sum() * 2 * 2 * 16 * 2 + 2 * (2 * 4 * 16 * 2) + 2 * 4


@pytest.mark.parametrize(
    "call",
    [
        attention(causal=True, documents=(0, 12), soft_cap=2.0, bias=True, alibi=True, sinks=True),
        pytest.param(attention(causal=True, bias=True, sinks=True, backward=True), marks=pytest.mark.slow),
        attention(queries=2, causal=True, window=5, uneven=True),
        Matmul(m=40, n=16, k=24, groups=4, backward=True),
        Matmul(m=8, n=16, k=32, gated=True, activation="silu", rhs_dtype="int4", scale_block=16),
        Experts(
            tokens=9, width=16, hidden=8, experts=12, top_k=2, activation="clamped", bias=True, backward=True
        ),
    ],
    ids=["options", "training", "decoding", "groups", "quantized", "experts"],
)
def test_the_benchmarks_reference_agrees_with_the_package(call, monkeypatch):
    monkeypatch.setattr(workload, "SCORES_AT_ONCE", 2 * 4 * 32 * 12)  # Chunks of 12 rows, the last one short.

    def errors(noise):
        inputs = call.inputs(noise)
        got, want = call.ours()(inputs), accuracy.expected(call, inputs)
        return accuracy.error(got, want), accuracy.error(got | {"out": got["out"].at[-1].set(jnp.nan)}, want)

    right, broken = jax.jit(errors)(standard_noise())
    assert 0 < right < accuracy.tolerance(call) < broken


def test_the_copies_of_small_inputs_outgrow_the_cache():
    chip = dataclasses.replace(H100, cache_bytes=1000)
    copies = timing.copies_beyond_cache({"x": jax.device_put(np.ones(100, np.float32))}, chip)
    assert len({copy["x"].unsafe_buffer_pointer() for copy in copies}) == 5
    assert len(timing.copies_beyond_cache({"x": np.ones(500, np.float32)}, chip)) == 1


def test_cases_are_selected_by_group_name_and_pass():
    assert [len(cases.select([name])) for name in ("dense", "DENSE:forward", "cube-*", "models")] == [
        14,
        7,
        4,
        40,
    ]
    assert len({(case.name, case.pass_name) for case in cases.CASES}) == len(cases.CASES)
    every = [*cases.select(["drawn-0"]), *(cases.for_implementation(case, "ampere") for case in cases.CASES)]
    assert {name for case in every for name in (*case.baseline, *case.others)} == set(registry.peers())
    with pytest.raises(ValueError, match="Try gqa-8k"):
        cases.select(["gqa-8"])


@pytest.fixture
def bench(tmp_path, monkeypatch):
    wrong = Peer("", lambda call, inputs: 1.1 * inputs["lhs"] @ inputs["rhs"])
    monkeypatch.setitem(matmul_peers.PEERS, "wrong", wrong)
    monkeypatch.setitem(matmul_peers.PEERS, "refuses", Peer("", lambda call, inputs: 1 / 0))
    monkeypatch.setattr(cases, "CASES", [TINY])

    def bench(*flags, output="results.json"):
        return main(["bench", "--workers", "0", "--output", str(tmp_path / output), *flags])

    return bench


@pytest.mark.quick
def test_the_command_checks_times_and_records(bench, tmp_path, capsys):
    assert bench("tiny", "--peers", "all", "--commit", "abc123") == 0
    (row,) = Results.read(tmp_path / "results.json").rows
    assert row.ratio == row.time("xla") / row.time(race.OURS)
    assert {"spread", "error", "temporary_bytes", "compile_seconds", "kernels"} <= row.of(race.OURS).keys()
    assert (row.time("wrong"), row.of("wrong")["failure"]) == (None, "wrong result: relative error 0.1")
    assert row.of("refuses") == {"failure": "ZeroDivisionError: division by zero"}
    assert (row.implementations, row.is_ours) == ("xla", False)
    assert (row["commit"], row["versions"]["jax"]) == ("abc123", jax.__version__)
    assert f"{row.ratio:.3f}" in capsys.readouterr().out

    assert bench("tiny", "--sustained", "0.01", "--peers", "none") == 0
    assert [each["sustained_seconds"] for each in Results.read(tmp_path / "results.json").rows] == [0, 0.01]


def test_a_result_that_is_wider_than_its_inputs_is_checked(bench, tmp_path):
    assert bench("--loss", "16x8x40,backward") == 0
    (row,) = Results.read(tmp_path / "results.json").rows
    assert row.of(race.OURS)["error"] > 0 and row.ratio > 0


def test_a_failure_of_ours_is_a_row_and_an_exit_code(bench, tmp_path):
    assert bench("tiny", "--implementation", "cudnn") == 1
    assert "cudnn" in Results.read(tmp_path / "results.json").rows[0].failure


def test_runs_on_one_card_merge_and_others_are_refused(bench, tmp_path, capsys):
    def save(name, card, *entries):
        rows = [Row(race.describe_row(race.Job(TINY, ())) | entry) for entry in entries]
        Results(card, rows).write(tmp_path / name)
        return str(tmp_path / name)

    first = save("first.json", "card", {"case": "a", "run": 1}, {"case": "b", "run": 1})
    assert bench("--merge", first, save("second.json", "card", {"case": "b", "run": 2})) == 0
    assert [row["run"] for row in json.loads((tmp_path / "results.json").read_text())["rows"]] == [1, 2]
    assert bench("--merge", save("third.json", "another card")) == bench("tiny") == 2
    assert capsys.readouterr().err.count("holds results for") == 2


def test_a_row_lowered_for_another_architecture_replaces_none():
    targets, results = [None, "sm_80", "sm_86"], Results("card")
    results.add(Row(race.describe_row(race.Job(TINY, (), "ampere", lowered_for=each))) for each in targets)
    assert [row.lowered_for for row in results.rows] == targets


@pytest.mark.gpu
def test_on_a_gpu_the_times_come_from_its_kernels(tmp_path):
    assert main(["bench", "cube-1024", "--workers", "0", "--output", str(tmp_path / "results.json")]) == 0
    (row,) = Results.read(tmp_path / "results.json").rows
    assert row["clock"] == "CUPTI"
    assert row.of("xla")["kernels"]


@pytest.mark.parametrize(("disturbed", "bursts", "median"), [(0, 3, 100), (2, 6, 100), (99, 9, 5000)])
def test_a_disturbed_race_is_run_again(disturbed, bursts, median):
    made = []

    def record(watch, calls):
        made.append(calls)
        watch.microseconds += [100, 5000, 9000] if len(made) <= disturbed else [100] * 3

    watch = timing.Stopwatch(abs, [0])
    race.run_until_steady({"ours": watch}, timing.Clock("fake", 0.01, record), pool.Link())
    assert (len(made), watch.median) == (bursts, median)
