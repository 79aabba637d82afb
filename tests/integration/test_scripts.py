"""What `scripts/environment.sh` installs, on machines made of stand-in programs."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(tmp_path):
    """Runs shell code after the script, in an empty checkout. Keywords give the bodies of programs."""
    (tmp_path / "scripts").mkdir()
    (tmp_path / "bin").mkdir()
    for name in ("scripts/environment.sh", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path / name)

    def run(code, **programs):
        for name, body in programs.items():
            program = tmp_path / "bin" / name.replace("_", "-")
            program.write_text(f"#!/bin/sh\n{body}\n")
            program.chmod(0o755)
        command = ["bash", "-euc", f"source scripts/environment.sh; {code}"]
        environment = {"PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(
    ("driver", "capability", "extras"),
    [
        ("580.65.06", "9.0", "cuda13"),
        ("570.1", "9.0", "cuda12"),
        ("580.65.06", "7.5", "cuda13"),
        ("580.65.06", "10.0", "cuda13"),
        ("580.65.06", "7.0", "cuda12"),
        ("580.65.06", "6.1", "cuda12"),
        ("580.65.06", "9.0 9.0", "cuda13"),
        ("580.65.06", "9.0 7.0", "cuda12"),
    ],
)
def test_the_extras_fit_the_card(run, driver, capability, extras):
    card = f"case $1 in *driver_version) echo {driver};; *) printf '%s\\n' {capability};; esac"
    assert run("cuda_extra", nvidia_smi=card).stdout.strip() == extras


def test_a_machine_without_a_working_driver_gets_no_extras(run):
    result = run("cuda_extra", nvidia_smi="echo NVIDIA-SMI has failed; exit 9")
    assert (result.returncode, result.stdout.strip()) == (0, "")


TPU_CHECK = "python=python3; if prepare_tpu; then echo compiled; else echo skipped; fi"


@pytest.mark.parametrize(
    ("unshare", "python3", "reason"), [("false", "true", "network namespace"), ("true", "false", "no libtpu")]
)
def test_the_tpu_check_says_why_it_is_left_out(run, unshare, python3, reason):
    result = run(TPU_CHECK, unshare=unshare, python3=python3)
    assert (result.returncode, result.stdout) == (0, "skipped\n") and reason in result.stderr


@pytest.mark.parametrize(("install", "outcome"), [("true", (0, "compiled\n")), ("false", (1, ""))])
def test_a_libtpu_that_is_on_offer_must_install(run, tmp_path, install, outcome):
    (tmp_path / ".venv-tpu").mkdir()
    result = run(TPU_CHECK, unshare="true", python3="true", uv=install)
    assert (result.returncode, result.stdout) == outcome


STAGES = ["imports", "mypy", "newest", "--cuda", "--oldest"]


@pytest.mark.parametrize("failing", [None, *STAGES])
def test_ci_fails_if_any_stage_does(run, tmp_path, failing):
    (tmp_path / ".ci").mkdir()
    shutil.copy(ROOT / ".ci/run", tmp_path / ".ci/run")
    with (tmp_path / "scripts/environment.sh").open("a") as script:
        script.write("prepare() { python=bin/checker; }; prepare_tpu() { false; }\n")
    (tmp_path / "scripts/test").symlink_to(tmp_path / "bin/tests")
    stage = f'echo "ran $1"; [ "$1" != {failing} ]'
    tests = f"[ $1 != --numprocesses ] || set -- newest; {stage}"
    linters = {"checker": f"shift; {stage}", "lint_imports": f"set -- imports; {stage}"}
    result = run(".ci/run", uv="true", tests=tests, **linters)
    assert (result.returncode == 0) == (failing is None)
    assert all(f"ran {name}" in result.stdout for name in ([failing] if failing else STAGES))
