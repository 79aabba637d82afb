"""The search for one problem: compile the candidates, check their numbers, and race those that are right."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import math
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np

from pallas_kernels.core.compilation import plain_settings, usable_cores
from pallas_kernels.core.kernel import Kernel, Priority
from pallas_kernels.core.problem import Arrays
from pallas_kernels.dispatch import checks
from pallas_kernels.store.lookup import TuningRequest, knobs
from pallas_kernels.store.mode import tuning_mode
from pallas_kernels.tuner import timing
from pallas_kernels.tuner.compiling import compile_candidate, lower_candidate, start_helpers
from pallas_kernels.tuner.outcome import Outcome, Trial, ranked
from pallas_kernels.tuner.worker import Link, first_line

type Breadth = Literal["quick", "grid", "exhaustive"]
type Step = Callable[[], None]

BREADTHS: dict[str, int] = {"quick": 4, "grid": 48, "exhaustive": sys.maxsize}
"""How many of a kernel's configs are tried, in the order of its cost model."""
THREADS_PER_CORE = 2
"""Many threads only wait for a helper to lower their candidate."""
CUTOFFS = (1.25, 1.10, 1.05, 1.05, math.inf)
"""One entry per round of timing: a candidate this many times slower than the leader then drops out."""


@dataclasses.dataclass
class Candidate:
    kernel: Kernel
    config: Any
    is_default: bool
    lowered: jax.stages.Lowered | None = None
    compiled: Callable[[Arrays], Arrays] | None = None
    watch: timing.Stopwatch | None = None
    rejection: str | None = None
    rounds: int = 0

    @property
    def microseconds(self) -> float:
        return self.watch.median if self.watch and not self.rejection else math.inf


def candidates(request: TuningRequest, breadth: Breadth) -> list[Candidate]:
    """The default comes first. The vendor library always runs, so that tuning cannot lose to it."""
    problem, chip = request.problem, request.chip
    priorities = {kernel: kernel.priority(problem, chip) for kernel in request.kernels}
    default, ours = request.kernels[0], [kernel for kernel in request.contenders if not kernel.is_library]
    found = []
    for kernel in request.contenders:
        if not kernel.has_cost_model:
            count = BREADTHS["exhaustive"]
        elif kernel is default or kernel in ours[:1]:
            count = BREADTHS[breadth]
        elif breadth == "exhaustive":
            count = BREADTHS["quick"]  # Its whole grid is searched only when a call names it.
        else:
            is_close = priorities[kernel] != Priority.PORTABLE and priorities[default] != Priority.SPECIALIST
            count = int(breadth == "grid" or kernel.is_library or is_close)
        configs = request.configs(kernel)[:count] if count else []
        found += [Candidate(kernel, config, index == 0) for index, config in enumerate(configs)]
    return found


class Search:
    """`run` does it all. To overlap several searches, call `compile_together` and then `race` each.

    Args:
        request: the problem, and the kernels that may run it on this process's device.
        breadth: one of `BREADTHS`.
        link: grants turns on the device, and is told of each step.
        banned: candidates not to try, by index, with the reason: they ended an earlier attempt.
        subset: the only candidates to try, by index, where others try the rest.
        deadline: by `time.monotonic`. After it, no candidate but the default and the library is started.
            The search then counts as a quick one, or as skipped if it has not tried the likeliest few.
    """

    def __init__(
        self,
        request: TuningRequest,
        breadth: Breadth,
        link: Link | None = None,
        banned: Mapping[int, str] | None = None,
        subset: Collection[int] | None = None,
        deadline: float = math.inf,
    ) -> None:
        self.request, self._breadth, self._link, self._deadline = request, breadth, link or Link(), deadline
        self.candidates = candidates(request, breadth)
        self._untried: set[int] = set()
        # What counts as a quick search. It is capped, since a user's kernel enters with all its configs.
        kernels = {entry.kernel for entry in candidates(request, "quick")}
        self._quick = {
            index
            for index, entry in enumerate(self.candidates)
            if entry.kernel in kernels and entry.config in request.configs(entry.kernel)[: BREADTHS["quick"]]
        }
        self._subset = range(len(self.candidates)) if subset is None else sorted(subset)
        for index, candidate in enumerate(self.candidates):
            candidate.rejection = (banned or {}).get(index) if index in self._subset else "not entered"

    def run(self, threads: int | None = None) -> Outcome:
        compile_together([self], self._link, threads)
        return self.race()

    def compile_stages(self) -> tuple[list[Step], list[Step]]:
        """Two stages of independent steps. The second compiles the kernels that would block XLA."""
        indices = [index for index in self._subset if not self._needs_turn(self.candidates[index])]
        indices.sort(key=lambda index: index not in self._quick)
        late = [index for index in indices if self.candidates[index].kernel.backend.blocks_xla]

        def steps(step: Callable[..., None], indices: Iterable[int]) -> list[Step]:
            return [functools.partial(self._in_context, step, index) for index in indices]

        first = steps(self._compile, (index for index in indices if index not in late))
        first += [functools.partial(self._in_context, self._compile_checks), *steps(self._lower, late)]
        return first, steps(self._compile, late)

    def race(self) -> Outcome:
        if self._untried & self._quick:  # Storing this would keep the untried ones from being timed.
            return Outcome.of(self.request, status="skipped")
        if late := [index for index in self._subset if self._needs_turn(self.candidates[index])]:
            with self._link.shared_turn():
                for index in late:
                    self._in_context(self._compile, index)
        # A new thread is outside the caller's trace and mesh, inside which nothing can run.
        with self._link.turn(), concurrent.futures.ThreadPoolExecutor(1) as executor:
            return executor.submit(self._in_context, self._race).result()

    def _in_context(self, step: Callable[..., Any], *arguments: Any) -> Any:
        """JAX's settings are thread-local, and steps run in other threads than the caller's."""
        problem, device = self.request.problem, self.request.device
        with plain_settings(problem), jax.default_device(device), tuning_mode("off"):
            return step(*arguments)

    def _needs_turn(self, candidate: Candidate) -> bool:
        return self._link.shares_device and candidate.kernel.backend.autotunes(self.request.chip)

    def _compile_checks(self) -> None:
        self._link.note(("compiling", None))
        with contextlib.suppress(Exception):  # The race meets the same fault, and reports it.
            checks.precompile(self.request.problem, self.request.device)

    def _lower(self, index: int) -> None:
        candidate, problem, chip = self.candidates[index], self.request.problem, self.request.chip
        if self._should_try(index) and not candidate.lowered:
            with self._compiling(index):
                candidate.lowered = lower_candidate(candidate.kernel, problem, candidate.config, chip)

    def _compile(self, index: int) -> None:
        candidate = self.candidates[index]
        self._lower(index)
        if self._should_try(index) and candidate.lowered:
            with self._compiling(index):
                candidate.compiled = compile_candidate(candidate.kernel, candidate.lowered, self.request.chip)
        candidate.lowered = None

    def _should_try(self, index: int) -> bool:
        candidate = self.candidates[index]
        is_needed = index == 0 or candidate.kernel.is_library or (index in self._quick and candidate.lowered)
        if not candidate.rejection and not is_needed and time.monotonic() > self._deadline:
            candidate.rejection = "not tried: the time budget ran out"
            self._untried.add(index)
        return not candidate.rejection

    @contextlib.contextmanager
    def _compiling(self, index: int) -> Iterator[None]:
        self._link.note(("compiling", index))
        try:
            yield
        except Exception as error:
            self.candidates[index].rejection = f"did not compile: {first_line(error)}"

    def _race(self) -> Outcome:
        problem, chip = self.request.problem, self.request.chip
        self._link.note(("running", None))
        copies = timing.copies_beyond_cache(checks.sample(problem, jax.random.key(0)), chip)
        clock = timing.clock_for(chip.platform)
        for index in range(len(self.candidates)):
            self._check(index, copies)
        watches = {index: entry.watch for index, entry in enumerate(self.candidates) if entry.watch}
        try:
            self._time(watches, clock)
        except RuntimeError:
            self._check_device()
            failed, clock = clock, timing.clock_after_failure(chip.platform)
            if clock.name == failed.name:
                raise
            self._time(watches, clock)
        return self._outcome(clock)

    def _time(self, watches: Mapping[int, timing.Stopwatch], clock: timing.Clock) -> None:
        for _ in range(timing.ATTEMPTS if watches else 0):
            if all(map(clock.is_steady, self._run_rounds(watches, clock))):
                break

    def _check_device(self) -> None:
        """Raises if the device has faulted."""
        jax.device_put(np.zeros(1), self.request.device).block_until_ready()

    def _run_rounds(
        self, running: Mapping[int, timing.Stopwatch], clock: timing.Clock
    ) -> list[timing.Stopwatch]:
        """Gives the finalists. Candidates drop out by their best time, which is robust to a disturbance."""
        for watch in running.values():
            watch.reset()
        for rounds, cut in enumerate(CUTOFFS, start=1):
            for index, watch in running.items():
                self._link.note(("running", index))
                clock.burst(watch)
                self.candidates[index].rounds = rounds
            limit = cut * min(watch.median for watch in running.values())
            # In reverse, so that a drifting clock favours neither end of the list.
            running = {index: x for index, x in reversed([*running.items()]) if min(x.microseconds) <= limit}
        return list(running.values())

    def _check(self, index: int, copies: Sequence[Arrays]) -> None:
        candidate = self.candidates[index]
        if candidate.rejection or not candidate.compiled:
            return
        self._link.note(("running", index))
        try:
            outputs = jax.block_until_ready(candidate.compiled(copies[0]))
            # Whether an array is committed to its device is part of `jit`'s key, and differs by candidate.
            outputs = jax.device_put(outputs, self.request.device)
            error = checks.error(self.request.problem, copies[0], outputs)
        except Exception as failure:
            self._check_device()
            candidate.rejection = f"failed to run: {first_line(failure)}"
            return
        if math.isnan(error):
            candidate.rejection = "gave NaN"
        elif error > 1:
            candidate.rejection = f"wrong: its error is {error:.3g} times the tolerance"
        else:
            candidate.watch = timing.Stopwatch(candidate.compiled, copies)

    def _winner(self, clock: timing.Clock) -> Candidate | None:
        """The default, unless another is faster by more than the clock can resolve."""
        finalists = [candidate for candidate in self.candidates if candidate.rounds == len(CUTOFFS)]
        if not finalists:
            return None
        fastest, incumbent = min(finalists, key=lambda entry: entry.microseconds), self.candidates[0]
        is_tie = incumbent.microseconds <= fastest.microseconds * (1 + clock.resolution)
        return incumbent if is_tie else fastest

    def _outcome(self, clock: timing.Clock) -> Outcome:
        winner = self._winner(clock)
        trials = [_trial(self.candidates[index], winner) for index in self._subset]
        for candidate in self.candidates:
            candidate.watch = candidate.compiled = None  # They hold the inputs' memory.
        return Outcome.of(
            self.request,
            status="tuned" if winner else "failed",
            search="quick" if self._untried else self._breadth,
            trials=ranked(trials),
        )


def compile_together(searches: Sequence[Search], link: Link, threads: int | None = None) -> None:
    # Compiling loads the CPU and now and then the GPU, so no other thread of this process may be timing.
    quiet = contextlib.nullcontext() if link.shares_device else link.turn()
    if not link.shares_device:
        kernels = (candidate.kernel for search in searches for candidate in search.candidates)
        start_helpers(sum(kernel.backend.lowers_without_device for kernel in kernels))
    threads = threads or THREADS_PER_CORE * usable_cores()
    with quiet, concurrent.futures.ThreadPoolExecutor(threads) as executor:
        try:
            for stage in zip(*(search.compile_stages() for search in searches), strict=True):
                for future in [executor.submit(step) for steps in stage for step in steps]:
                    future.result()
        finally:
            executor.shutdown(cancel_futures=True)


def _trial(candidate: Candidate, winner: Candidate | None) -> Trial:
    if candidate.rejection or not winner:
        verdict = candidate.rejection or "not timed"
    elif candidate is winner:
        verdict = "won"
    elif candidate.microseconds <= winner.microseconds:
        verdict = "tied, so the incumbent stays"
    else:
        verdict = f"{candidate.microseconds / winner.microseconds - 1:.1%} slower"
        verdict += "" if candidate.rounds == len(CUTOFFS) else f", dropped after round {candidate.rounds}"
    return Trial(
        kernel=candidate.kernel.name,
        version=candidate.kernel.version,
        config=knobs(candidate.config),
        is_default=candidate.is_default,
        is_library=candidate.kernel.is_library,
        microseconds=None if candidate.rejection else round(candidate.microseconds, 2),
        verdict=verdict,
    )
