"""`pk.tune`: finds the problems in a program, and tunes each once."""

import collections
import dataclasses
import itertools
import math
import numbers
import time
from collections.abc import Callable, Iterable
from typing import Any

from pallas_kernels.core.knobs import agrees
from pallas_kernels.dispatch.choice import eligible
from pallas_kernels.dispatch.recording import count
from pallas_kernels.store import folders, hosts, mode
from pallas_kernels.store.lookup import TuningRequest, exact_result
from pallas_kernels.tuner import autotuning
from pallas_kernels.tuner.outcome import Outcome
from pallas_kernels.tuner.report import TuningReport
from pallas_kernels.tuner.search import BREADTHS, Breadth, Search
from pallas_kernels.tuner.worker import first_line

LONGEST_WAIT_SECONDS = 7 * 24 * 3600


def tune(
    fn: Callable[..., Any],
    *args: Any,
    budget_seconds: float | None = None,
    search: Breadth = "grid",
    force: bool = False,
    **kwargs: Any,
) -> TuningReport:
    """Tunes every kernel call inside `fn(*args)` for this machine's device, and stores the winners.

    `fn` is traced, never run, and the search makes inputs of its own. Each distinct per-device problem is
    tuned once, costliest first. Jitted functions compile again on their next call, to use the results.
    With several hosts, call it in every process: process 0 tunes for all.

    Args:
        fn: any JAX function, or a Flax module.
        *args: arrays, `jax.ShapeDtypeStruct`s, or pytrees of them.
        budget_seconds: no new problem or candidate is started after this long.
        search: "quick" tries the cost model's best 4 configs, "grid" its best 48, and "exhaustive" all.
        force: search again where a result is already stored.
        **kwargs: passed on to `fn`.
    """
    if search not in BREADTHS:
        raise ValueError(f"search must be 'quick', 'grid' or 'exhaustive', got {search!r}.")
    if budget_seconds is not None and not (isinstance(budget_seconds, numbers.Real) and budget_seconds >= 0):
        raise ValueError(f"budget_seconds must be None or a number of at least 0, got {budget_seconds!r}.")
    started = time.monotonic()
    deadline = math.inf if budget_seconds is None else started + budget_seconds
    found = costliest_first(requests(fn, *args, **kwargs))
    topic = f"tune {mode.current().generation}"
    hosts.barrier(topic, "With several hosts, every process must call pk.tune.")

    def tune_all() -> tuple[Outcome, ...]:
        return tuple(_tune_one(request, search, force, deadline) for request in found)

    outcomes: tuple[Outcome, ...] = ()
    try:
        outcomes = hosts.agree(topic, tune_all, fallback=outcomes, timeout=LONGEST_WAIT_SECONDS)
    finally:
        mode.next_generation()
    return TuningReport(outcomes, time.monotonic() - started, tuple(request.calls for request in found))


def requests(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> list[TuningRequest]:
    """The calls in a program whose config is the tuner's to choose."""
    with mode.tuning_mode("off"), autotuning.collecting() as users_own:
        choices = count(fn, *args, **kwargs)
    found = []
    for choice, calls in choices.items():
        problem, chip = choice.problem, choice.chip
        open_configs = sum(agrees(config, choice.knobs) for config in choice.kernel.configs(problem, chip))
        if not (chip.interpreted or problem.has_fixed_bits or (choice.knobs and open_configs == 1)):
            kernels = eligible(problem, chip, choice.implementation)
            found.append(TuningRequest(problem, chip, kernels, choice.implementation, calls=calls))
    found += [call.request for call in users_own if call.source != "config"]
    return [request for request in found if request.has_alternatives]


def costliest_first(found: Iterable[TuningRequest]) -> list[TuningRequest]:
    """Each distinct request once. One is left out if another's search covers all its kernels."""
    by_key: dict[str, list[TuningRequest]] = collections.defaultdict(list)
    for request in sorted(found, key=lambda request: -len(request.kernels)):
        same = by_key[request.key]
        for place, other in enumerate(same):
            if set(request.contenders) <= set(other.contenders):
                same[place] = dataclasses.replace(other, calls=other.calls + request.calls)
                break
        else:
            same.append(request)
    distinct = itertools.chain(*by_key.values())
    return sorted(distinct, key=lambda x: -x.chip.least_seconds(x.problem.flops, x.problem.bytes_moved))


def stored_outcome(request: TuningRequest, search: Breadth, results: folders.Store) -> Outcome | None:
    """The stored outcome, if its search was at least as wide as this one."""
    result = exact_result(request, results.results())
    is_enough = result and BREADTHS.get(result.search, 0) >= BREADTHS[search]
    return Outcome.from_result(request, result) if result and is_enough else None


def save(outcome: Outcome, request: TuningRequest, search: Breadth, results: folders.Store) -> Outcome:
    """Stores the winner. A search that was cut short does not replace a grid's result, which is returned."""
    if not outcome.winner:
        return outcome
    if outcome.search != search and (wider := stored_outcome(request, "grid", results)):
        return wider
    outcome.save(request, results)
    return outcome


def _tune_one(request: TuningRequest, search: Breadth, force: bool, deadline: float) -> Outcome:
    if not force and (known := stored_outcome(request, search, folders.user())):
        return known
    if time.monotonic() >= deadline:
        return Outcome.of(request, status="skipped")
    if request.device is None:
        return Outcome.of(request, status="failed", reason=f"this process has no {request.chip.kind}")
    try:
        outcome = Search(request, search, deadline=deadline).run()
    except Exception as error:
        return Outcome.of(request, status="failed", reason=first_line(error))
    return save(outcome, request, search, folders.user())
