"""Worker processes that compile side by side and take turns on a device.

The parent hands out jobs and turns, and watches the time. So a worker that crashes or hangs loses its own job
and nothing else: a wrong barrier in a GPU kernel can only be ended by killing its process.
"""

import collections
import contextlib
import dataclasses
import multiprocessing.connection
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

COMPILE_PATIENCE = 5
"""A worker may be silent this many times longer while it compiles than while it holds the device."""
MOST_GPU_WORKERS = 14
"""Each has a CUDA context of over half a gigabyte."""
GIB = 1 << 30


class Link:
    """A job's line to whoever runs it. This one is for jobs run in the caller's own process."""

    has_rivals = False
    """Other processes may be timing on the device, whenever it is not this job's turn."""
    _device = threading.RLock()

    def turn(self) -> contextlib.AbstractContextManager[Any]:
        """Sole use of the device."""
        return self._device

    def note(self, step: Any) -> None:
        """Says what is about to be tried, so that a crash can be blamed on it. It restarts the timeout."""


class _PipeLink(Link):
    has_rivals = True

    def __init__(self, pipe: multiprocessing.connection.Connection) -> None:
        self._pipe = pipe
        self._sending = threading.Lock()

    def send(self, kind: str, value: Any = None) -> None:
        with self._sending:
            self._pipe.send((kind, value))

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        self.send("ask")
        self._pipe.recv()
        try:
            yield
        finally:
            self.send("release")

    def note(self, step: Any) -> None:
        self.send("note", step)


@dataclasses.dataclass(frozen=True)
class Finished[Job]:
    job: Job
    value: Any = None
    failure: str | None = None
    step: Any = None
    """The job's last note before it failed."""


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def default_workers(device: jax.Device) -> int:
    """None on a TPU, which one process owns. One on a CPU, where compiling would disturb the timing."""
    if device.platform != "gpu":
        return int(device.platform == "cpu")
    memory = (device.memory_stats() or {}).get("bytes_limit", 0)
    return max(1, min(usable_cores() - 1, MOST_GPU_WORKERS, memory // (4 * GIB)))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Worker:
    def __init__(self, device: str | None, peers: int) -> None:
        self.device = device
        self.pipe, theirs = multiprocessing.Pipe()
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            **({} if device is None else {"CUDA_VISIBLE_DEVICES": device}),
        }
        # Not `multiprocessing`'s own start, which would run the user's main script again.
        program = f"from {__name__} import serve; serve({theirs.fileno()}, {peers})"
        self.process = subprocess.Popen(
            [sys.executable, "-c", program], pass_fds=[theirs.fileno()], env=environment
        )
        theirs.close()
        self.job: Any = None
        self.step: Any = None
        self.state = "compiling"
        self.heard = time.monotonic()

    def send(self, message: Any, state: str) -> None:
        self.state, self.heard = state, time.monotonic()
        with contextlib.suppress(OSError):  # A dead worker is noticed when its pipe is next read.
            self.pipe.send(message)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.pipe.close()


class Pool[Job]:
    """Runs `function(job, link)` for each job. Both must be picklable.

    Args:
        workers: processes in all. With none, the jobs run in this process, unprotected.
        timeout: the seconds that one step may take on the device.
        devices: values of CUDA_VISIBLE_DEVICES to spread the workers over.
    """

    def __init__(
        self,
        function: Callable[[Job, Link], Any],
        *,
        workers: int,
        timeout: float,
        devices: Sequence[str | None] = (None,),
    ) -> None:
        self.jobs: collections.deque[Job] = collections.deque()
        """What has not been started. The caller may change it between results."""
        self._function, self._size, self._timeout, self._devices = function, workers, timeout, devices
        self._workers: list[_Worker] = []

    def run(self) -> Iterator[Finished[Job]]:
        """Each job's end, as it comes."""
        if not self._size:
            yield from self._run_here()
        try:
            while self.jobs or self._workers:
                self._hire()
                self._grant_turns()
                pipes = [worker.pipe for worker in self._workers]
                ready = multiprocessing.connection.wait(pipes, timeout=0.2)
                for worker in list(self._workers):
                    yield from self._listen(worker) if worker.pipe in ready else self._check_time(worker)
        finally:
            for worker in list(self._workers):
                self._dismiss(worker)

    def _run_here(self) -> Iterator[Finished[Job]]:
        while self.jobs:
            job = self.jobs.popleft()
            try:
                finished = Finished(job, self._function(job, Link()))
            except Exception as error:
                finished = Finished(job, failure=first_line(error))
            yield finished

    def _hire(self) -> None:
        while self.jobs and len(self._workers) < self._size:
            device = min(self._devices, key=lambda name: sum(w.device == name for w in self._workers))
            self._workers.append(_Worker(device, peers=-(-self._size // len(self._devices))))
            self._assign(self._workers[-1])

    def _assign(self, worker: _Worker) -> None:
        worker.job, worker.step = self.jobs.popleft(), None
        worker.send((self._function, worker.job), "compiling")

    def _grant_turns(self) -> None:
        for device in self._devices:
            sharing = [worker for worker in self._workers if worker.device == device]
            waiting = [worker for worker in sharing if worker.state == "waiting"]
            if waiting and not any(worker.state == "running" for worker in sharing):
                min(waiting, key=lambda worker: worker.heard).send(None, "running")

    def _listen(self, worker: _Worker) -> Iterator[Finished[Job]]:
        try:
            kind, value = worker.pipe.recv()
        except (EOFError, OSError):
            yield self._fail(worker, f"its process died with exit code {worker.process.wait()}")
            return
        worker.heard = time.monotonic()
        if kind == "note":
            worker.step = value
        elif kind in ("ask", "release"):
            worker.state = "waiting" if kind == "ask" else "compiling"
        elif kind == "raised":  # After a fault on a GPU, all that the process runs there fails.
            yield self._fail(worker, value)
        else:
            yield Finished(worker.job, value)
            if kind == "done" and self.jobs:
                self._assign(worker)
            else:
                self._dismiss(worker)

    def _check_time(self, worker: _Worker) -> Iterator[Finished[Job]]:
        limit = self._timeout * (1 if worker.state == "running" else COMPILE_PATIENCE)
        if worker.state != "waiting" and time.monotonic() - worker.heard > limit and not worker.pipe.poll():
            yield self._fail(worker, f"it was still {worker.state} after {limit:g} s")

    def _fail(self, worker: _Worker, reason: str) -> Finished[Job]:
        self._dismiss(worker)
        return Finished(worker.job, failure=reason, step=worker.step)

    def _dismiss(self, worker: _Worker) -> None:
        # Freeing a CUDA context takes a while, which the other workers' turns need not wait for.
        worker.process.kill()
        threading.Thread(target=worker.stop).start()
        self._workers.remove(worker)


def serve(descriptor: int, peers: int) -> None:
    """A worker's life. It shares its device with `peers` workers, itself included."""
    pipe = multiprocessing.connection.Connection(descriptor)
    link = _PipeLink(pipe)
    with contextlib.suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        while True:
            function, job = pipe.recv()
            try:
                value = function(job, link)
            except Exception as error:
                link.send("raised", first_line(error))
            else:
                link.send("done and full" if _exceeds_share(peers) else "done", value)


def _exceeds_share(peers: int) -> bool:
    """JAX's allocator never returns memory to the device, so a worker that has grown must be replaced."""
    memory = jax.local_devices()[0].memory_stats() or {}
    return memory.get("pool_bytes", 0) > memory.get("bytes_limit", 0) / peers
