import itertools
import time
import types

import jax
import pytest

import pallas_kernels as pk
from pallas_kernels.cli import main
from pallas_kernels.store import folders
from pallas_kernels.tuner import grid_shards, pool, search, sweep
from pallas_kernels.tuner.pool import Pool
from pallas_kernels.tuner.sweep import Sweep
from tests.support.tunable import Doubling, DoublingCall

FIVE = [DoublingCall(rows=rows) for rows in (8, 16, 32, 64, 128)]


def test_an_interrupted_sweep_resumes(fake):
    work = Sweep(calls=FIVE, results=folders.user(), workers=0)
    list(itertools.islice(work.run(), 2))
    assert [outcome.status for outcome in work.run()] == ["stored"] * 2 + ["tuned"] * 3
    assert fake.SAMPLED == [128, 64, 32, 16, 8]


def test_a_large_grid_is_run_in_shards_and_a_final(fake, monkeypatch):
    monkeypatch.setattr(grid_shards, "GRID_SHARD_SIZE", 2)
    monkeypatch.setattr(sweep, "Pool", lambda function, **_: Pool(function, workers=0, timeout=0))
    call = DoublingCall(rows=8, behaviours=(100, 130, "wrong", 99.5, "nan", 101, 200))
    (outcome,) = Sweep(calls=[call], results=folders.user(), workers=4).run()
    assert [(trial.microseconds, trial.verdict) for trial in outcome.trials[:5]] == [
        (20, "won"),
        (99.5, "397.5% slower, dropped after round 1"),
        (100, "400.0% slower, dropped after round 1"),
        (101, "405.0% slower, dropped after round 1"),
        (130, "550.0% slower, dropped in its grid shard"),
    ]
    assert (len(outcome.trials), len(fake.SAMPLED), folders.user().results()[0].search) == (8, 3 + 1, "grid")


@pytest.fixture
def crowd(fake, monkeypatch):
    """In the first pool, which takes a minute, the candidate of cost `victim` fails with `message`."""
    state, error = types.SimpleNamespace(sizes=[], victim=8, message="out of memory"), Doubling.error

    def make_pool(function, workers, deadline, **_):
        state.sizes.append(workers)
        return Pool(function, workers=0, timeout=0, deadline=deadline)

    def crowded_error(problem, inputs, outputs):
        if len(state.sizes) == 1 and outputs["cost"][0] == state.victim:
            raise jax.errors.JaxRuntimeError(f"RESOURCE_EXHAUSTED: {state.message}")
        return error(problem, inputs, outputs)

    def fail_in_pool(number, owner, name, failure):
        original = getattr(owner, name)

        def failing(*arguments):
            if len(state.sizes) == number:
                raise failure
            return original(*arguments)

        monkeypatch.setattr(owner, name, failing)

    state.fail_in_pool = fail_in_pool
    clock = types.SimpleNamespace(monotonic=lambda: time.monotonic() + 60 * max(len(state.sizes) - 1, 0))
    monkeypatch.setattr(pool, "time", clock)
    monkeypatch.setattr(sweep, "Pool", make_pool)
    monkeypatch.setattr(Doubling, "error", crowded_error)
    return state


@pytest.mark.parametrize(
    ("workers", "devices", "sizes", "winner"),
    [(4, [None], [4, 1], 8), (4, ["0", "1"], [4, 2], 8), (2, ["0", "1"], [2], 10)],
)
def test_a_candidate_that_lacks_memory_among_other_workers_is_tried_alone(
    crowd, workers, devices, sizes, winner
):
    work = Sweep(calls=[DoublingCall(rows=8)], results=folders.user(), workers=workers, devices=devices)
    (outcome,) = work.run()
    assert (crowd.sizes, outcome.winner.microseconds) == (sizes, winner)


@pytest.mark.parametrize(("victim", "status", "stored"), [(8, "tuned", ["quick"]), (10, "skipped", [])])
def test_with_no_time_to_try_again_a_search_that_timed_the_default_is_kept(crowd, victim, status, stored):
    crowd.victim = victim
    work = Sweep(
        calls=[DoublingCall(rows=8)], results=folders.user(), workers=4, deadline=time.monotonic() + 50
    )
    (outcome,) = work.run()
    assert (outcome.status, [result.search for result in folders.user().results()]) == (status, stored)


def test_a_second_attempt_that_fails_leaves_the_first_ones_winner(crowd):
    crowd.fail_in_pool(2, Doubling, "sample", RuntimeError("the device is lost"))
    call = DoublingCall(rows=8, behaviours=(10, 8, 9))
    (outcome,) = Sweep(calls=[call], results=folders.user(), workers=4).run()
    assert (crowd.sizes, outcome.winner.microseconds, outcome.search) == ([4, 1], 9, "quick")


def test_a_library_that_does_not_compile_among_other_workers_is_tried_alone(crowd, fake):
    failure = jax.errors.JaxRuntimeError("INTERNAL: Failed to initialize BLAS support")
    crowd.fail_in_pool(1, fake.LIBRARY, "run", failure)
    call = DoublingCall(rows=8, behaviours=(30, 25))
    (outcome,) = Sweep(calls=[call], results=folders.user(), workers=4).run()
    assert (crowd.sizes, outcome.winner.is_library) == ([4, 1], True)


def test_a_worker_that_finds_no_room_for_its_context_is_tried_alone(crowd):
    failure = RuntimeError("Unable to initialize backend 'cuda': INTERNAL: no supported devices found")
    crowd.fail_in_pool(1, sweep, "run_job", failure)
    (outcome,) = Sweep(calls=[DoublingCall(rows=8)], results=folders.user(), workers=4).run()
    assert (crowd.sizes, outcome.winner.microseconds) == ([4, 1], 8)


def test_a_kernel_with_too_much_shared_memory_is_not_tried_again(crowd):
    crowd.message = "Shared memory size limit exceeded: requested 131072, available: 101376"
    (outcome,) = Sweep(calls=[DoublingCall(rows=8)], results=folders.user(), workers=4).run()
    assert (crowd.sizes, outcome.winner.microseconds) == ([4], 10)


def test_shards_cover_the_workload_without_overlap(fake):
    shards = [
        Sweep(calls=FIVE, results=folders.user(), workload_shard=(index, 3)).requests for index in range(3)
    ]
    assert sorted(request.problem.rows for shard in shards for request in shard) == [8, 16, 32, 64, 128]
    assert max(map(len, shards)) < 5


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        ("crashes", "lost while running: its process died with exit code 4"),
        ("hangs", "lost while running: it was still running after 5 s"),
        pytest.param(
            "crashes the compiler",
            "lost while compiling: its process died with exit code 3",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_crash_or_a_hang_costs_one_candidate(fake, fault, verdict):
    call = DoublingCall(rows=8, behaviours=(10, fault, 8))
    (outcome,) = Sweep(calls=[call], results=folders.user(), timeout=5 if fault == "hangs" else 60).run()
    verdicts = {trial.config["stages"]: trial.verdict for trial in outcome.trials if not trial.is_library}
    assert verdicts == {2: "won", 0: "25.0% slower, dropped after round 2", 1: verdict}
    assert folders.user().results()[0].choices[0].config["stages"] == 2


def test_the_command_knows_its_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out.strip() == pk.__version__


def test_the_command_tunes_attention_and_ends_with_a_table(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(search.BREADTHS, "quick", 1)
    command = [
        "tune",
        "--attention",
        "queries=128,heads=1,dim=64,dtype=BF16",
        "--search",
        "quick",
        "--workers",
        "0",
    ]
    assert main([*command, "--html", str(tmp_path / "report.html")]) == 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("[1/1]", "Config", "TFLOP/s", "Library µs", "Ratio", "1 tuned"))
    assert ("package's own plain JAX" in " ".join(printed.split())) == ("on cpu" in printed)
    assert "Roofline" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert main(command) == 0
    assert "1 already stored" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--matmul", "64x64x64"], "these calls have no configs to choose from"),
        (["--attention", "queries=128,heads=1,dim=8", "--shard", "1/9999"], "other shards"),
    ],
)
def test_the_command_says_why_there_is_nothing_to_tune(flags, cause, capsys):
    assert main(["tune", *flags, "--workers", "0", "--implementation", "xla"]) == 0
    printed = capsys.readouterr().out
    assert cause in printed and "TFLOP/s" not in printed


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--shard", "0/2"], "counting from 1"),
        (["--tokens", "64"], "applies to a model's file"),
        (["--matmul", "64x64"], "as in 8192x4096x1024"),
        (["--attention", "1x64x2x8"], "as in batch=4,queries="),
        (["--gpus", "99"], "this machine has"),
        (["missing.json"], "missing.json: [Errno 2] No such file"),
        (["--html", "."], "cannot be written"),
    ],
)
def test_bad_flags_are_refused_before_any_work(flags, cause, capsys):
    assert main(["tune", *flags]) == 2
    assert cause in capsys.readouterr().err
