"""Measures the tuner itself, and checks preflight's estimates, on this machine's device.

    python -m benchmarks.tuner [search] [layer] [preflight] --output benchmarks/results/tuner-h100.json

search     the cost model's and online tuning's choices against the exhaustive grid's winner, timed afresh
layer      what online tuning of one Qwen3-30B-A3B layer costs once, and what a stored result costs afterwards
preflight  each kind of finding's estimated saving against the measured one
"""

import argparse
import collections
import concurrent.futures
import dataclasses
import functools
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import pallas_kernels as pk
from pallas_kernels.bench.results import circumstances
from pallas_kernels.dispatch.choice import choose
from pallas_kernels.dispatch.primitive import run_kernel
from pallas_kernels.dispatch.recording import record
from pallas_kernels.hardware.chip import Chip, describe
from pallas_kernels.tuner import lookup, online, pool, store, timing
from pallas_kernels.tuner.mode import Mode
from pallas_kernels.tuner.outcome import Outcome
from pallas_kernels.tuner.search import Breadth
from pallas_kernels.tuner.sweep import Sweep, questions_of
from pallas_kernels.workloads import files
from pallas_kernels.workloads.calls import Attention, Call, Matmul

ROUNDS = 5
QWEN = Path(__file__).parents[1] / "tuning" / "qwen3-30b-a3b.json"

UNSEEN: list[Call] = [
    Attention(batch=3, queries=3000, keys=3000, heads=28, kv_heads=4, dim=128, causal=True),
    Attention(batch=6, queries=1500, keys=1500, heads=20, kv_heads=20, dim=64, backward=True),
    Attention(batch=12, queries=1, keys=5000, heads=40, kv_heads=8, dim=128, uneven=True),
    Matmul(m=3000, n=5120, k=5120),
    Matmul(m=700, n=3072, k=8192),
    Matmul(m=6000, n=4304, k=1152, bias=True, activation="gelu"),
    Matmul(m=2500, n=9728, k=2560, gated=True, activation="silu"),
    Matmul(m=24, n=12288, k=4096),
    Matmul(m=18000, n=1408, k=2048, groups=64),
]
"""Of models that have no workload in tuning/, so that no shipped result is near them."""


def race(functions: Sequence[Any], arguments: Sequence[Any], chip: Chip) -> list[float]:
    """Each compiled function's microseconds, interleaved."""
    clock = timing.clock_for(chip.platform)
    pairs = zip(functions, arguments, strict=True)
    watches = [timing.Stopwatch(function, timing.copies_beyond_cache(each, chip)) for function, each in pairs]
    for index in range(ROUNDS):
        for watch in watches[:: -1 if index % 2 else 1]:
            clock.burst(watch)
    return [round(watch.median, 2) for watch in watches]


def time_afresh(job: tuple[Call, dict[str, Outcome]], link: pool.Link) -> dict[str, Any]:
    call, outcomes = job
    grid = outcomes["grid"]
    question = next(each for each in questions_of(call, None) if each.problem.pass_name == grid.pass_name)
    problem, chip = question.problem, question.chip
    picks = {"model": (question.kernels[0], question.kernels[0].configs(problem, chip)[0])}
    for name, outcome in outcomes.items():
        found = lookup.stored(question, [outcome.result()], reach="exact")
        assert found
        picks[name] = found.kernel, found.config
    programs = {
        pick: jax.jit(functools.partial(run_kernel, pick[0], problem, pick[1], chip))
        .lower(problem.inputs)
        .compile()
        for pick in dict.fromkeys(picks.values())
    }
    with link.turn():
        inputs = problem.sample(jax.random.key(1))
        times = dict(
            zip(programs, race(list(programs.values()), [inputs] * len(programs), chip), strict=True)
        )
    return {
        "problem": grid.title,
        "candidates": len(grid.trials),
        "rejected": [trial.verdict for trial in grid.trials if not trial.microseconds],
        **{name: times[pick] for name, pick in picks.items()},
        "configs": {name: lookup.knobs(config) for name, (_, config) in picks.items()},
    }


def run_jobs(function: Callable[[Any, pool.Link], Any], jobs: Sequence[Any], workers: int) -> Iterator[Any]:
    runner: pool.Pool[Any] = pool.Pool(function, workers=workers, timeout=60)
    runner.jobs.extend(jobs)
    for finished in runner.run():
        if finished.failure:
            raise RuntimeError(f"{finished.job}: {finished.failure}")
        print(finished.value, flush=True)
        yield finished.value


def measure_search(calls: Sequence[Call] = UNSEEN, workers: int | None = None) -> dict[str, Any]:
    workers = pool.default_workers(jax.local_devices()[0]) if workers is None else workers
    found: dict[str, dict[str, Outcome]] = collections.defaultdict(dict)
    breadths: dict[str, Breadth] = {"online": "quick", "grid": "grid"}
    for name, breadth in breadths.items():
        with tempfile.TemporaryDirectory() as cache:
            for outcome in Sweep(
                calls=calls, results=store.at(Path(cache)), search=breadth, workers=workers
            ).run():
                found[outcome.title][name] = outcome
    asked = [
        (call, Outcome.of(each, status="skipped")) for call in calls for each in questions_of(call, None)
    ]
    jobs = [(call, found[blank.title]) for call, blank in asked]
    return {"problems": list(run_jobs(time_afresh, jobs, workers))}


def compile_layer(job: tuple[Sequence[Sequence[Call]], str], link: pool.Link) -> dict[str, Any]:
    """Lowers one program for each step, in online mode, with the shipped tables out of reach."""
    steps, os.environ[store.CACHE_VARIABLE] = job
    store.shipped = list  # type: ignore[assignment]
    with pk.tuning_mode("online"):
        for calls in steps:
            step = jax.jit(
                lambda inputs, calls=calls: [c.ours()(x) for c, x in zip(calls, inputs, strict=True)]
            )
            step.lower([call.abstract_inputs() for call in calls])
    return {
        "cores": pool.usable_cores(),
        "searches": len(online.session.searched),
        "tuning_seconds": round(online.session.seconds, 1),
        "results": len(store.user().results()),
        **({} if online.session.searched else _cost_of_a_stored_result(steps[0])),
    }


def _cost_of_a_stored_result(calls: Sequence[Call]) -> dict[str, Any]:
    def milliseconds(choice: Any, mode: Mode) -> float:
        started = time.perf_counter()
        choose(choice.problem, choice.chip, mode=mode)
        return 1e3 * (time.perf_counter() - started)

    choices = [choice for call in calls for choice in record(call.ours(), call.abstract_inputs())]
    added = [
        statistics.median(
            milliseconds(each, Mode("cached")) - milliseconds(each, Mode("off")) for _ in range(9)
        )
        for each in choices
    ]
    return {"lookup_milliseconds": round(max(added), 3), "same_as_explicit": _lowers_alike(calls[0])}


def _lowers_alike(call: Call) -> bool:
    """Whether a stored result leaves no trace in the program: the same config by hand gives the same text."""
    inputs = call.abstract_inputs()
    main = inputs["query"], inputs["key"], inputs["value"]
    (stored,) = pk.explain(call.ours(), inputs)

    def text(**options: Any) -> str:
        return (
            jax.jit(lambda *main: pk.flash_attention(*main, is_causal=True, **options)).lower(*main).as_text()
        )

    with_result = text()
    with pk.tuning_mode("off"):
        return with_result == text(implementation=stored.implementation, config=stored.config)


def measure_layer(steps: Sequence[Sequence[Call]] | None = None) -> dict[str, Any]:
    if steps is None:
        model = dataclasses.replace(files.read_model(QWEN), vocabulary=None)
        steps = [model.step(4096), model.decoding_step(32, 8192)]
    with tempfile.TemporaryDirectory() as cache:
        (first,), (second,) = (list(run_jobs(compile_layer, [(steps, cache)], workers=1)) for _ in range(2))
    return {"first": first, "second": second}


@dataclasses.dataclass(frozen=True)
class Advice:
    """A program that preflight warns of, and the program that follows its advice."""

    case: str
    kind: str
    before: tuple[Any, ...]
    after: tuple[Any, ...]
    work: float = 1.0
    """The first one's share of the second one's useful work."""


def _array(*shape: int, dtype: str = "bfloat16") -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def _product(
    m: int, n: int, k: int, dtype: str = "bfloat16", precision: str | None = None
) -> tuple[Any, ...]:
    return (
        functools.partial(jnp.matmul, precision=precision),
        _array(m, k, dtype=dtype),
        _array(k, n, dtype=dtype),
    )


def _apart(x: jax.Array, *weights: jax.Array) -> list[jax.Array]:
    return [x @ each for each in weights]


_QKV = [_array(4, 2048, 16, 64)] * 3
ADVICE = [
    Advice("width 2051 at 6000 rows", "unaligned", _product(6000, 2051, 2051), _product(6000, 2112, 2112)),
    Advice("vocabulary 32001", "unaligned", _product(4096, 32001, 2048), _product(4096, 32064, 2048)),
    Advice("float32", "precision", _product(4096, 3072, 2048, "float32"), _product(4096, 3072, 2048)),
    Advice(
        "highest", "precision", _product(4096, 3072, 2048, "float32", "highest"), _product(4096, 3072, 2048)
    ),
    Advice("one row", "few_rows", _product(1, 12288, 4096), _product(256, 12288, 4096), 1 / 256),
    Advice("133 row tiles", "last_wave", _product(17024, 256, 8192), _product(16896, 256, 8192), 133 / 132),
    Advice(
        "three projections of 512 rows",
        "shared_input",
        (_apart, _array(512, 4096), _array(4096, 4096), _array(4096, 1024), _array(4096, 1024)),
        _product(512, 6144, 4096),
    ),
    Advice("2048 tokens", "score_matrix", (jax.nn.dot_product_attention, *_QKV), (pk.flash_attention, *_QKV)),
]


def measure_preflight(advice: Sequence[Advice] = ADVICE) -> dict[str, Any]:
    def prepare(program: tuple[Any, ...]) -> tuple[Any, list[jax.Array]]:
        function, *specs = program
        arrays = [jax.random.normal(jax.random.key(i), x.shape, x.dtype) for i, x in enumerate(specs)]
        return jax.jit(lambda arrays: function(*arrays)).lower(arrays).compile(), arrays

    chip, cases = describe(jax.local_devices()[0]), []
    programs = list(dict.fromkeys(program for each in advice for program in (each.before, each.after)))
    with concurrent.futures.ThreadPoolExecutor(pool.usable_cores()) as threads:
        prepared = dict(zip(programs, threads.map(prepare, programs), strict=True))
    for each in advice:
        before, after = race(*zip(prepared[each.before], prepared[each.after], strict=True), chip)
        estimated = sum(x.wasted_microseconds for x in pk.preflight(*each.before) if x.kind == each.kind)
        figures = {
            "estimated": estimated,
            "measured": before - after * each.work,
            "before": before,
            "after": after,
        }
        cases.append(
            {"case": each.case, "kind": each.kind, **{name: round(x, 1) for name, x in figures.items()}}
        )
        print(cases[-1], flush=True)
    return {"cases": cases}


PARTS: dict[str, Callable[[], dict[str, Any]]] = {
    "search": measure_search,
    "layer": measure_layer,
    "preflight": measure_preflight,
}


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", choices=list(PARTS), help="by default, all")
    parser.add_argument("--output", type=Path, required=True, help="parts that it already has are kept")
    options = parser.parse_args()
    kind = jax.local_devices()[0].device_kind
    figures = json.loads(options.output.read_text()) if options.output.exists() else {"device_kind": kind}
    if figures["device_kind"] != kind:
        parser.error(f"{options.output} holds figures for {figures['device_kind']}, not {kind}.")
    for part in options.parts or PARTS:
        figures[part] = PARTS[part]() | circumstances(None)
        store.write_atomically(options.output, json.dumps(figures, indent=1) + "\n")


if __name__ == "__main__":
    from benchmarks import tuner  # Under its own name, so that workers can import its functions.

    tuner.main()
