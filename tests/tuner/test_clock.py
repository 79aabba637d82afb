import itertools
import subprocess
import sys
import types

import pytest
from jax.experimental.mosaic.gpu import profiler

import pallas_kernels as pk
from pallas_kernels.tuner import timing
from tests.support.tunable import double, spec

REAL_CLOCK_FOR = timing.clock_for


@pytest.fixture(autouse=True)
def _cupti_unchecked():
    timing._check_cupti.cache_clear()
    yield
    timing._check_cupti.cache_clear()


@pytest.mark.parametrize("starts_at", [0, 2], ids=["before a search", "during one"])
def test_the_wall_clock_stands_in_for_as_long_as_a_profiler_has_cupti(fake, monkeypatch, caplog, starts_at):
    profiled, bursts = range(0), []

    def by_cupti(watch, calls):
        bursts.append(None)
        if len(bursts) in profiled:
            raise RuntimeError("another subscriber is active")
        watch.microseconds += [1.0] * calls

    monkeypatch.setattr(timing, "clock_for", lambda _: REAL_CLOCK_FOR("cuda"))
    monkeypatch.setattr(timing, "_record_kernels", by_cupti)
    monkeypatch.setattr(timing, "_record_queued_calls", lambda watch, _: watch.microseconds.append(2.0))

    def times():
        return {trial.microseconds for trial in pk.tune(double, spec(8), force=True).outcomes[0].trials}

    assert times() == {1.0}
    profiled = range(len(bursts) + 1 + starts_at, 10**6)
    assert times() == {2.0}
    assert "Timing by the wall clock" in caplog.text
    profiled = range(0)
    assert times() == {1.0}


def test_a_fault_that_is_not_the_clocks_ends_the_search(fake, monkeypatch):
    def fail(*_):
        raise RuntimeError("a kernel did not finish")

    monkeypatch.setattr(fake, "_record", fail)
    assert "did not finish" in pk.tune(double, spec(8)).outcomes[0].explanation


def test_calls_whose_kernels_run_in_a_changing_order_are_timed(monkeypatch):
    """JAX's own profiler reads the records, which stand in for CUPTI's."""
    records, orders = [], itertools.cycle(itertools.permutations([("dq", 0.002), ("dkv", 0.003)]))
    cupti = types.SimpleNamespace(_cupti_init=records.clear, _cupti_get_timings=lambda _: list(records))
    monkeypatch.setattr(profiler, "mosaic_gpu_lib", types.SimpleNamespace(_mosaic_gpu_ext=cupti))
    watch = timing.Stopwatch(lambda _: records.extend(next(orders)), [None])
    timing._record_kernels(watch, 3)
    assert watch.microseconds == [5.0] * 3
    assert watch.by_kernel == {"dq": [2.0] * 3, "dkv": [3.0] * 3}


def run(program):
    """A trace changes its process for good."""
    child = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    return child


def test_cupti_is_left_alone_once_jaxs_profiler_has_run(tmp_path):
    program = f"""
import jax, pallas_kernels
from pallas_kernels.tuner import timing
with jax.profiler.trace({str(tmp_path)!r}):
    pass
assert timing.clock_for("cuda").name == "wall clock"
"""
    assert "would abort the process" in run(program).stderr


@pytest.mark.gpu
def test_a_search_works_before_during_and_after_a_profilers_trace(tmp_path):
    run(f"""
import contextlib, jax, pallas_kernels as pk
kernel = pk.autotune([1, 2])(lambda x, config: x * config / config + 1)
for tracing in (contextlib.nullcontext(), jax.profiler.trace({str(tmp_path)!r}), contextlib.nullcontext()):
    with tracing:
        (outcome,) = pk.tune(kernel, jax.numpy.ones(1024), force=True).outcomes
    assert outcome.status == "tuned", outcome.explanation
""")
