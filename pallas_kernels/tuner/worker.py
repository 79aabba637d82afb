"""The worker processes of sweeps, benchmarks and parallel lowering, and a job's link to its parent."""

import contextlib
import multiprocessing.reduction
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import jax

_FORK = multiprocessing.get_context("fork")
_IGNORE_INTERRUPTS = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"
"""Ctrl-C reaches the whole process group, but the parent decides what ends."""


class Link:
    """A job's connection to whoever runs it. This base class is for jobs in the caller's own process."""

    shares_device = False
    """Whether other processes may be timing on the device, outside this job's turns."""
    _device = threading.RLock()

    def turn(self) -> contextlib.AbstractContextManager[Any]:
        """Exclusive use of the device."""
        return self._device

    def shared_turn(self) -> contextlib.AbstractContextManager[Any]:
        """Use of the device while nobody is timing, for XLA's autotuning."""
        return contextlib.nullcontext()

    def note(self, step: Any) -> None:
        """Says what is about to be tried, so that a crash can be blamed on it. It restarts the timeout."""


class _PipeLink(Link):
    shares_device = True

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._sending = threading.Lock()

    def send(self, kind: str, value: Any = None) -> None:
        with self._sending:
            self._pipe.send((kind, value))

    @contextlib.contextmanager
    def turn(self, state: str = "running") -> Iterator[None]:
        self.send("ask", state)
        self._pipe.recv()
        try:
            yield
        finally:
            self.send("release")

    def shared_turn(self) -> contextlib.AbstractContextManager[Any]:
        return self.turn("autotuning")

    def note(self, step: Any) -> None:
        self.send("note", step)


def first_line(error: BaseException) -> str:
    """The error's type and the start of its message, joined into one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


class ForkServer:
    """A process that imports JAX once, with these environment `variables`, and forks workers.

    `multiprocessing`'s own fork server would run the user's main script again in every worker.
    """

    def __init__(self, **variables: str) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        self._variables = variables | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        code = f"{_IGNORE_INTERRUPTS}; from {__name__} import _fork; _fork({theirs.fileno()})"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", code], pass_fds=[theirs.fileno()], env=os.environ | self._variables
            )

    def start(self, **variables: str) -> tuple[int, Connection]:
        """A new worker's process id and pipe. It answers each `(function, job)` as `_serve` describes."""
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            return self.ask("start", os.environ | self._variables | variables, theirs), ours

    def ask(self, action: str, argument: Any, pipe: Connection | None = None) -> Any:
        """With "kill" or "join" and a worker's process id, it gives the exit code, if there is one yet."""
        try:
            self._pipe.send((action, argument))
            if pipe:
                multiprocessing.reduction.send_handle(self._pipe, pipe.fileno(), self._process.pid)
            return self._pipe.recv()
        except (EOFError, OSError):
            raise OSError(f"The process that starts workers died with code {self._process.wait()}.") from None

    def close(self) -> None:
        """Ends the server and its workers."""
        self._pipe.send(None)
        self._process.wait()


def _fork(descriptor: int) -> None:
    """The fork server's main loop. It starts no JAX backend, since that would not survive a fork."""
    import jax.experimental.pallas.mosaic_gpu  # noqa: F401

    requests, workers = Connection(descriptor), {}
    with contextlib.suppress(EOFError, OSError):
        for action, argument in iter(requests.recv, None):
            if action == "start":
                with Connection(multiprocessing.reduction.recv_handle(requests)) as pipe:
                    worker = _FORK.Process(target=_serve, args=(pipe, argument, requests), daemon=True)
                    worker.start()
                workers[worker.pid] = worker
                requests.send(worker.pid)
            else:
                getattr(workers[argument], action)()
                requests.send((workers.pop(argument) if action == "kill" else workers[argument]).exitcode)


def _serve(pipe: Connection, environment: dict[str, str], inherited: Connection) -> None:
    """A worker's main loop. It sends ("done", (result, share of device memory held)) or ("raised", text)."""
    inherited.close()
    # Importing Mosaic sets these to the paths of its libraries. The parent may not have imported it.
    kept = {name: value for name, value in os.environ.items() if name.startswith("MOSAIC_GPU_")}
    os.environ.clear()
    os.environ.update(kept | environment)
    link = _PipeLink(pipe)
    with contextlib.suppress(EOFError, OSError):
        while True:
            request = pipe.recv_bytes()
            try:
                function, job = pickle.loads(request)
                result = function(job, link)
                memory = jax.local_devices()[0].memory_stats() or {}
                link.send("done", (result, memory.get("pool_bytes", 0) / (memory.get("bytes_limit") or 1)))
            except Exception as error:
                link.send("raised", first_line(error))
