"""Times compiled functions: by the GPU's own record of its kernels on NVIDIA, by the wall clock elsewhere."""

import collections
import dataclasses
import functools
import itertools
import math
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from pallas_kernels.core import compat
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.notices import warn_once

MOST_COPIES = 32
BURST_MICROSECONDS = 5_000
"""A burst this short ends before a GPU's power limit lowers its clock."""
FEWEST_CALLS, MOST_CALLS = 3, 10
REST_PER_WORK = 4
ATTEMPTS = 3
"""How often a race is run if its times are disturbed."""
DISTURBED_SPREAD = 10
"""In units of the clock's resolution. Times this uneven mean that something else used the device."""


class Stopwatch:
    """One compiled function, its arguments, and the times taken so far."""

    def __init__(self, function: Callable[[Any], Any], copies: Sequence[Any]) -> None:
        self.microseconds: list[float] = []
        self.by_kernel: dict[str, list[float]] = collections.defaultdict(list)
        self._function = function
        self._copies = itertools.cycle(copies)
        self._latest: Any = None

    @property
    def median(self) -> float:
        return statistics.median(self.microseconds)

    @property
    def spread(self) -> float:
        """The interquartile range, as a share of the median."""
        low, high = np.percentile(self.microseconds, [25, 75])
        return float(high - low) / self.median

    def reset(self) -> None:
        self.microseconds.clear()
        self.by_kernel.clear()

    def __call__(self) -> "Stopwatch":
        """Starts one call. Only the latest result is kept, so a burst needs the memory of two."""
        self._latest = self._function(next(self._copies))
        return self

    def block_until_ready(self) -> None:
        jax.block_until_ready(self._latest)
        self._latest = None

    # With these it is a `jax.stages.Wrapped`, which the profiler calls as it is instead of tracing it.
    trace = lower = __call__


@dataclasses.dataclass(frozen=True)
class Clock:
    name: str
    resolution: float
    """Times closer than this share are a tie."""
    record: Callable[[Stopwatch, int], None]
    """Adds the times of so many calls."""
    rest_seconds: float = 0.0
    """The longest pause after a burst, so that this one's power draw does not slow the next."""

    def is_steady(self, watch: Stopwatch) -> bool:
        return watch.spread <= DISTURBED_SPREAD * self.resolution

    def burst(self, watch: Stopwatch) -> None:
        """A few calls in a row: more of a short function than of a long one."""
        calls = math.ceil(BURST_MICROSECONDS / watch.median) if watch.microseconds else 0
        calls = min(max(calls, FEWEST_CALLS), MOST_CALLS)
        self.record(watch, calls)
        time.sleep(min(self.rest_seconds, REST_PER_WORK * calls * watch.median / 1e6))


_was_profiled = threading.Event()
"""CUPTI then reports dropped records for good, and Mosaic's callback throws where nothing can catch it."""
compat.on_profiler_stop(_was_profiled.set)


def _launches(watch: Stopwatch, calls: int) -> list[list[tuple[str, float]]]:
    """The kernels of each call, with their milliseconds."""
    from jax.experimental.mosaic.gpu import profiler

    if _was_profiled.is_set() or compat.has_profiler_server():
        raise RuntimeError("after a trace by JAX's profiler, it would abort the process")
    # Detaching CUPTI after every burst would take longer than the burst.
    measure = profiler.Cupti(finalize=False).measure(watch, aggregate=False, iterations=calls)
    try:
        launches: Any = measure()[1]
    except RuntimeError as error:
        if "not consistent across iterations" not in str(error):
            raise
        # XLA runs independent kernels in any order, and the profiler tells calls apart by their order.
        return [call for _ in range(calls) for call in _launches(watch, 1)]
    if launches is None:
        raise RuntimeError("CUPTI saw no kernel")
    return list(launches) if calls > 1 else [launches]


def _record_kernels(watch: Stopwatch, calls: int) -> None:
    for call in _launches(watch, calls):
        if not all(milliseconds > 0 for _, milliseconds in call):
            raise RuntimeError("a kernel did not finish, so the device has probably faulted")
        totals: dict[str, float] = collections.defaultdict(float)
        for name, milliseconds in call:
            totals[name] += milliseconds * 1e3
        for name, microseconds in totals.items():
            watch.by_kernel[name].append(microseconds)
        watch.microseconds.append(sum(totals.values()))


def _record_each_call(watch: Stopwatch, calls: int) -> None:
    for _ in range(calls):
        record_back_to_back(watch, 1)


def _record_queued_calls(watch: Stopwatch, calls: int) -> None:
    """An accelerator works while the host launches the next call, so a queue hides the launches."""
    for _ in range(2):
        record_back_to_back(watch, calls)


def record_back_to_back(watch: Stopwatch, calls: int) -> None:
    """Adds one time: the wall clock's mean over `calls` calls with no pause between them."""
    start = time.perf_counter()
    for _ in range(calls):
        watch()
    watch.block_until_ready()
    watch.microseconds.append((time.perf_counter() - start) * 1e6 / calls)


@functools.cache
def _check_cupti() -> None:
    """A failure is not cached, so CUPTI is used again once it is free."""
    _record_kernels(Stopwatch(jax.jit(jax.lax.neg), [jax.device_put(np.ones(8, np.float32))]), 2)


def clock_for(platform: str) -> Clock:
    if platform == "cpu":
        return Clock("wall clock", 0.03, _record_each_call)
    if platform == "cuda":
        try:
            _check_cupti()
            return Clock("CUPTI", 0.01, _record_kernels, rest_seconds=0.01)
        except (RuntimeError, ImportError) as error:  # CUPTI takes one client, and a profiler may be it.
            warn_once(f"Timing by the wall clock, which blurs short kernels, as CUPTI failed: {error}")
    return Clock("wall clock", 0.03, _record_queued_calls)


def clock_after_failure(platform: str) -> Clock:
    """Checks afresh, since a profiler can take CUPTI at any time."""
    _check_cupti.cache_clear()
    return clock_for(platform)


def copies_beyond_cache(arguments: Any, chip: Chip) -> list[Any]:
    """Enough copies of `arguments` that, used in turn, each is read from memory and not from the cache."""
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(arguments))
    wanted = 1 if chip.platform == "cpu" else math.ceil(2 * chip.cache_bytes / max(size, 1))
    extra = [jax.device_put(arguments, may_alias=False) for _ in range(min(wanted, MOST_COPIES) - 1)]
    return [arguments, *extra]
