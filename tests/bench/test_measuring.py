"""`benchmarks/measure.sh`, and the commit that its results name."""

import os
import subprocess
from pathlib import Path

from pallas_kernels import cli
from pallas_kernels.bench import cases, results

ROOT = Path(__file__).parents[2]


def measure(*arguments, python="echo"):
    command = [ROOT / "benchmarks/measure.sh", *arguments]
    environment = os.environ | {"PALLAS_KERNELS_PYTHON": python}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_it_measures_every_row_that_the_docs_show():
    commands = [line.split()[1:] for line in measure("h200").stdout.splitlines()]
    measured = set()
    for arguments in (arguments for module, *arguments in commands if module == "pallas_kernels"):
        options = cli.parser().parse_args(arguments)
        settings = options.implementation or "", bool(options.sustained), options.lower_for or ""
        measured |= {(case.name, case.pass_name, *settings) for case in cases.select(options.cases)}
    shown = results.Results.read(ROOT / "benchmarks/results/speed-h200.json")
    assert {row.key[1:] for row in shown.rows} <= measured
    assert {ROOT / command[-1] for command in commands} >= set(ROOT.glob("benchmarks/results/*-h200.json"))


def test_a_wrong_part_runs_nothing_and_a_failed_run_shows():
    refused = measure("h200", "steps", "stpes")
    assert (refused.returncode, refused.stdout) == (2, "") and "stpes is not one of" in refused.stderr
    assert measure("h200", "steps", python="false").returncode == 1


def test_new_results_do_not_make_the_commit_dirty(tmp_path):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=tmp_path, text=True)

    code, figures = tmp_path / "kernel.py", tmp_path / "benchmarks/results/speed.json"
    figures.parent.mkdir(parents=True)
    code.touch(), figures.touch()
    git("init"), git("add", "."), git("commit", "-m", "Start")
    commit = git("rev-parse", "HEAD")[:12]

    figures.write_text("{}")
    assert results._checked_out(tmp_path) == commit
    code.write_text("pass")
    assert results._checked_out(tmp_path) == f"{commit}-dirty"
