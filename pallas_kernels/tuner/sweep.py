"""Tunes a workload in worker processes, so that a crash or a hang costs one candidate."""

import dataclasses
import functools
import math
import re
import zlib
from collections.abc import Generator, Iterator, Mapping, Sequence

from pallas_kernels.core.compilation import usable_cores
from pallas_kernels.core.workload import Workload
from pallas_kernels.store import folders
from pallas_kernels.store.lookup import TuningRequest
from pallas_kernels.tuner.grid_shards import ShardedSearch
from pallas_kernels.tuner.outcome import Outcome
from pallas_kernels.tuner.pool import Finished, Pool
from pallas_kernels.tuner.program import costliest_first, requests, save, stored_outcome
from pallas_kernels.tuner.search import Breadth, Search, candidates
from pallas_kernels.tuner.worker import Link


@dataclasses.dataclass(frozen=True)
class Job:
    """A problem may hold traced functions, which cannot be pickled, so the worker traces `call` again."""

    call: Workload
    name: str
    search: Breadth
    implementation: str | None
    threads: int
    banned: Mapping[int, str] = dataclasses.field(default_factory=dict)
    subset: tuple[int, ...] | None = None
    deadline: float = math.inf
    earlier: Outcome | None = None
    """An earlier attempt's outcome, which is used if this one times out or finds no winner."""


def requests_of(call: Workload, implementation: str | None) -> list[TuningRequest]:
    return requests(call.ours(implementation), call.abstract_inputs())


def run_job(job: Job, link: Link) -> Outcome:
    request = next(each for each in requests_of(job.call, job.implementation) if each.name == job.name)
    return Search(request, job.search, link, job.banned, job.subset, job.deadline).run(job.threads)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sweep:
    calls: Sequence[Workload]
    results: folders.Store
    search: Breadth = "grid"
    implementation: str | None = None
    force: bool = False
    deadline: float = math.inf
    """By `time.monotonic`."""
    workload_shard: tuple[int, int] = (0, 1)
    """`tune --shard`: this machine's index, and the number of machines that split the problems."""
    workers: int = 1
    devices: Sequence[str | None] = (None,)
    timeout: float = 30.0

    @functools.cached_property
    def _found(self) -> list[tuple[TuningRequest, Workload]]:
        return [(each, call) for call in self.calls for each in requests_of(call, self.implementation)]

    @functools.cached_property
    def requests(self) -> list[TuningRequest]:
        """This machine's problems, by a hash of their names, whatever results the machine has stored."""
        index, count = self.workload_shard
        everything = costliest_first(request for request, _ in self._found)
        return [each for each in everything if zlib.crc32(each.name.encode()) % count == index]

    def run(self) -> Generator[Outcome]:
        """Yields each outcome once it is saved.

        A wide search stores nothing until it ends. So with a deadline, every problem first yields a quick or
        stored outcome, and then a second one if its wider search finishes.
        """
        unsolved, first = [], []
        for request in self.requests:
            if not self.force and (known := stored_outcome(request, self.search, self.results)):
                yield known
                continue
            unsolved.append(request)
            if self.deadline < math.inf and (known := stored_outcome(request, "quick", self.results)):
                yield known
            else:
                first.append((request, self._first_breadth(request)))
        yield from self._search_all(first)
        done = {request.name for request, breadth in first if breadth == self.search}
        rest = [(request, self.search) for request in unsolved if request.name not in done]
        yield from (outcome for outcome in self._search_all(rest) if outcome.status != "skipped")

    def _first_breadth(self, request: TuningRequest) -> Breadth:
        is_wider = len(candidates(request, self.search)) > len(candidates(request, "quick"))
        return "quick" if is_wider and self.deadline < math.inf else self.search

    def _search_all(self, wanted: Sequence[tuple[TuningRequest, Breadth]]) -> Iterator[Outcome]:
        calls, threads = {request.name: call for request, call in self._found}, _threads(self.workers)
        searches: dict[str, ShardedSearch] = {}
        jobs: list[Job] = []
        for request, breadth in wanted:
            name = request.name
            job = Job(calls[name], name, breadth, self.implementation, threads, deadline=self.deadline)
            searches[name] = ShardedSearch(request, breadth, is_sharded=self.workers > 1)
            jobs.extend(dataclasses.replace(job, subset=shard) for shard in searches[name].shards)
        if jobs:
            yield from self._run_jobs(jobs, searches, self.workers)

    def _run_jobs(
        self, jobs: list[Job], searches: Mapping[str, ShardedSearch], workers: int
    ) -> Iterator[Outcome]:
        # Without a deadline all jobs are equal, which ends the whole sweep sooner and single problems later.
        places = {name: place for place, name in enumerate(searches)}
        pool: Pool[Job] = Pool(
            run_job,
            workers=workers,
            timeout=self.timeout,
            devices=self.devices,
            deadline=self.deadline,
            priority=lambda job: places[job.name] if self.deadline < math.inf else 0,
        )
        pool.jobs.extend(jobs)
        retry_alone = []
        for finished in pool.run():
            job, sharded = finished.job, searches[finished.job.name]
            if workers > len(self.devices) and _may_lack_memory(finished):
                earlier, threads = _usable_part(finished, sharded.request), _threads(len(self.devices))
                retry_alone.append(dataclasses.replace(job, earlier=earlier, threads=threads))
                continue
            if finished.failure and (again := _next_attempt(finished)):
                pool.jobs.appendleft(again)
                continue
            status = "skipped" if finished.is_out_of_time else "failed"
            reason = finished.failure or ""
            found = finished.value or Outcome.of(sharded.request, status=status, reason=reason)
            if finalists := sharded.add(found if found.winner else job.earlier or found):
                pool.jobs.appendleft(dataclasses.replace(job, subset=finalists, earlier=None))
            elif sharded.outcome:
                yield save(sharded.outcome, sharded.request, job.search, self.results)
        if retry_alone:
            yield from self._run_jobs(retry_alone, searches, workers=len(self.devices))


def _threads(workers: int) -> int:
    return max(2, usable_cores() // max(1, workers))


def _may_lack_memory(finished: Finished[Job]) -> bool:
    """Whether the job may have failed because other workers held the device's memory."""
    trials = finished.value.trials if finished.value else ()
    if any(trial.is_library and trial.verdict.startswith("did not compile") for trial in trials):
        return True  # XLA autotunes on the device while it compiles, and its error may not name memory.
    return any(
        # A new worker finds no device if there is no room for its CUDA context.
        re.search("RESOURCE_EXHAUSTED|OUT_OF_MEMORY|^failed to run|Unable to initialize backend", reason)
        for reason in [finished.failure or "", *(trial.verdict for trial in trials)]
        if "Shared memory size limit" not in reason  # XLA's words for a kernel that never fits.
    )


def _usable_part(finished: Finished[Job], request: TuningRequest) -> Outcome | None:
    """The outcome as a quick search, if it timed the default. In a grid shard, any timed trial will do."""
    trials, default = finished.value.trials if finished.value else (), request.kernels[0].name
    deciding = [trial for trial in trials if trial.kernel == default and trial.is_default] or trials
    if any(trial.microseconds for trial in deciding):
        return dataclasses.replace(finished.value, search="quick")
    return None


def _next_attempt(finished: Finished[Job]) -> Job | None:
    """The job without the candidate that ended it."""
    job, (activity, index) = finished.job, finished.step or (None, None)
    if activity == "compiling" and job.threads > 1:
        return dataclasses.replace(job, threads=1)  # Several were being compiled. One at a time shows which.
    if index is None or index in job.banned:
        return None
    reason = f"lost while {activity}: {finished.failure}"
    return dataclasses.replace(job, banned={**job.banned, index: reason})
