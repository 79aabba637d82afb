"""Runs one case: compiles the contenders, checks their results, and times them in turn."""

import contextlib
import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.bench import accuracy, pytorch
from pallas_kernels.bench.cases import Case
from pallas_kernels.core import compat
from pallas_kernels.core.chip import Chip, describe
from pallas_kernels.core.compilation import QUICK_COMPILATION
from pallas_kernels.core.peer import Peer
from pallas_kernels.core.workload import NOISE, Inputs, Workload, standard_noise
from pallas_kernels.dispatch import registry
from pallas_kernels.dispatch.recording import record
from pallas_kernels.store.lookup import knobs
from pallas_kernels.tuner import timing
from pallas_kernels.tuner.pool import Link, first_line

OURS = "ours"
ROUNDS = 3
REST_SECONDS = 0.02
COPY_BYTES = 1 << 29


@dataclasses.dataclass(frozen=True)
class Job:
    case: Case
    peers: tuple[str, ...]
    implementation: str | None = None
    sustained_seconds: float = 0.0
    lowered_for: str | None = None
    """An architecture such as "sm_80". Our calls get its instructions and its shared memory."""
    banned: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Contenders that crashed or hung an earlier attempt, with the reason."""


@dataclasses.dataclass
class _Contender:
    name: str
    call: Workload
    program: Callable[[Inputs], Inputs]
    peer: Peer | None = None
    autotunes: bool = False
    target: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    """The context that it is lowered in."""
    found: dict[str, Any] = dataclasses.field(default_factory=dict)
    compiled: Any = None
    watch: timing.Stopwatch | None = None


def run(job: Job, link: Link) -> dict[str, Any]:
    """One row of the results."""
    call, chip = job.case.call, describe(jax.local_devices()[0])
    ours = _Contender(OURS, call, call.ours(job.implementation))
    contenders = [ours, *(_peer(name, job) for name in job.peers)]
    for contender in contenders:
        if job.lowered_for and (contender.peer is None or contender.peer.is_ours):
            capability = int(job.lowered_for.removeprefix("sm_"))
            contender.target = functools.partial(compat.mosaic_target, capability, chip.cores, chip.kind)
    ran = _what_runs(ours)
    for contender in contenders:
        if contender.name in job.banned:
            contender.found["failure"] = job.banned[contender.name]
        elif not contender.autotunes:
            _compile(contender, link)
    link.note(None)
    harness = _Harness(call, [contender.call for contender in contenders], chip)
    if late := [contender for contender in contenders if contender.autotunes and not contender.found]:
        with link.shared_turn():
            for contender in late:
                _compile(contender, link)
    with link.turn():
        started = time.monotonic()
        extras = _race([each for each in contenders if each.compiled], harness, job, link)
        extras["turn_seconds"] = round(time.monotonic() - started, 2)
    return {
        **describe_row(job),
        "ran": ran,
        "contenders": {contender.name: contender.found for contender in contenders},
        **extras,
    }


def describe_row(job: Job) -> dict[str, Any]:
    case = job.case
    return {
        "group": case.group,
        "case": case.name,
        "pass": case.pass_name,
        "implementation": job.implementation,
        "lowered_for": job.lowered_for,
        "sustained_seconds": job.sustained_seconds,
        "call": case.call.to_entry(),
        "flops": case.call.flops,
        "baseline": [name for name in case.baseline if name in job.peers] or list(job.peers[:1]),
    }


def _peer(name: str, job: Job) -> _Contender:
    peer = registry.OPERATIONS[job.case.call.op].peers[name]
    call, named = peer.adapt(job.case.call), {"implementation": job.implementation} if peer.is_ours else {}
    program = call.program(functools.partial(peer.forward, call, **named))
    return _Contender(name, call, program, peer, peer.autotunes)


def _what_runs(ours: _Contender) -> list[dict[str, Any]]:
    """Empty if the call fails, or if it is plain JAX that never reaches a kernel."""
    try:
        with ours.target():
            choices = record(ours.program, ours.call.abstract_inputs())
    except Exception:  # Compiling it meets the same fault, and reports it.
        return []
    ours.autotunes = any(choice.kernel.backend.autotunes(choice.chip) for choice in choices)
    if any(choice.chip.interpreted for choice in choices):
        ours.found["failure"] = "it would run in an interpreter here, whose speed means nothing"
    return [
        {
            "pass": choice.problem.pass_name,
            "kernel": choice.kernel.name,
            "is_library": choice.kernel.is_library,
            "config": knobs(choice.config),
            "source": choice.source,
        }
        for choice in choices
    ]


def _compile(contender: _Contender, link: Link) -> None:
    if contender.found:
        return
    link.note(contender.name)
    peer = contender.peer
    try:
        if peer and peer.torch_layout:
            contender.compiled = pytorch.Program(peer, contender.call)
            return
        inputs = contender.call.abstract_inputs()
        started = time.monotonic()
        with contender.target():
            lowered = jax.jit(contender.program).lower(inputs)
        contender.compiled = lowered.compile(peer.compiler_options if peer else None)
    except Exception as error:
        contender.found["failure"] = first_line(error)
        return
    contender.found["compile_seconds"] = round(time.monotonic() - started, 2)
    if memory := contender.compiled.memory_analysis():
        contender.found["temporary_bytes"] = memory.temp_size_in_bytes


class _Harness:
    """The programs that make inputs and check results. They are compiled without using the device."""

    def __init__(self, call: Workload, calls: list[Workload], chip: Chip) -> None:
        self.call, self.chip = call, chip
        self.clock, self.noise = timing.clock_for(chip.platform), _noise_on_device()
        self.makers = {each: self._compiled(each.inputs, NOISE) for each in dict.fromkeys(calls)}
        inputs = call.abstract_inputs()
        self.expected = self._compiled(functools.partial(accuracy.expected, call), inputs)
        self.bytes_moved = call.bytes_moved
        like = jax.eval_shape(call.program(lambda _: jnp.zeros(call.out_shape, jnp.float32)), inputs)
        self.error = self._compiled(accuracy.error, like, self.expected.out_info)
        self.copy = None
        if call.flops / chip.flops < self.bytes_moved / chip.bandwidth and chip.platform != "cpu":
            self.fill = self._compiled(lambda: jnp.arange(COPY_BYTES // 4, dtype=jnp.uint32))
            # A plain copy would be no kernel, and so go untimed.
            self.copy = self._compiled(jnp.invert, self.fill.out_info)

    def _compiled(self, function: Callable[..., Any], *arguments: Any) -> Any:
        options = None if self.chip.platform == "tpu" else QUICK_COMPILATION
        return jax.jit(function).lower(*arguments).compile(options)


@functools.cache
def _noise_on_device() -> jax.Array:
    return jax.device_put(standard_noise())


def _race(contenders: list[_Contender], harness: _Harness, job: Job, link: Link) -> dict[str, Any]:
    link.note(None)
    inputs = {harness.call: harness.makers[harness.call](harness.noise)}
    want = jax.block_until_ready(harness.expected(inputs[harness.call]))
    for contender in contenders:
        link.note(contender.name)
        if contender.call not in inputs:
            inputs[contender.call] = harness.makers[contender.call](harness.noise)
        _check(contender, inputs[contender.call], want, harness)
    del want
    clock = dataclasses.replace(harness.clock, rest_seconds=harness.clock.rest_seconds and REST_SECONDS)
    watches = {contender.name: contender.watch for contender in contenders if contender.watch}
    if job.sustained_seconds:
        _run_sustained(watches, job.sustained_seconds, link)
    else:
        run_until_steady(watches, clock, link)
    for contender in contenders:
        if contender.watch:
            contender.found |= _times(contender.watch)
        contender.watch = contender.compiled = None
    extras = {"bytes": harness.bytes_moved, "clock": "wall clock" if job.sustained_seconds else clock.name}
    if harness.copy:
        copy = timing.Stopwatch(harness.copy, [harness.fill()])
        _run_in_bursts({None: copy}, dataclasses.replace(clock, rest_seconds=0), link, rounds=1)
        extras["copy_bytes_per_second"] = round(2 * COPY_BYTES / copy.median * 1e6)
    return extras


def _check(contender: _Contender, inputs: Inputs, want: Inputs, harness: _Harness) -> None:
    """Also warms the contender up. One that gives a wrong result is not timed."""
    program = contender.compiled
    in_torch = isinstance(program, pytorch.Program)
    try:
        got = jax.block_until_ready(
            program(program.tensors(inputs)).arrays() if in_torch else program(inputs)
        )
    except RuntimeError as failure:
        # PyTorch refuses a call only when it is made.
        if "RESOURCE_EXHAUSTED" not in str(failure) and (not in_torch or "CUDA error" in str(failure)):
            raise  # The device may be lost to this process. The case is run again without this contender.
        contender.found["failure"] = first_line(failure)
        return
    if not (contender.peer and contender.peer.is_yardstick):
        # A result need not have the dtype of the inputs: a loss does not.
        error = float(harness.error(got | {"out": got["out"].astype(jnp.float32)}, want))
        contender.found["error"] = float(f"{error:.3g}") if math.isfinite(error) else None
        if error > accuracy.tolerance(harness.call):
            contender.found["failure"] = f"wrong result: relative error {error:.2g}"
            return
    copies = timing.copies_beyond_cache(inputs, harness.chip)
    contender.watch = timing.Stopwatch(program, [*map(program.tensors, copies)] if in_torch else copies)


def run_until_steady(watches: Mapping[str, timing.Stopwatch], clock: timing.Clock, link: Link) -> None:
    """If any contender's times are disturbed, all are timed again."""
    for _ in range(timing.ATTEMPTS):
        for watch in watches.values():
            watch.reset()
        _run_in_bursts(watches, clock, link)
        if all(map(clock.is_steady, watches.values())):
            return


def _run_in_bursts(
    watches: Mapping[Any, timing.Stopwatch], clock: timing.Clock, link: Link, rounds: int = ROUNDS
) -> None:
    order = list(watches)
    for _ in range(rounds):
        for name in order:
            link.note(name)
            clock.burst(watches[name])
        order.reverse()


def _run_sustained(watches: Mapping[str, timing.Stopwatch], seconds: float, link: Link) -> None:
    """Keeps the device busy, so that its power limit sets the clock. Each contender runs twice.

    The first half of a run is not counted: the clock is still settling.
    """
    slices = 6
    for name in [*watches, *reversed(list(watches))]:
        watch = watches[name]
        kept, calls = list(watch.microseconds), 2
        for index in range(1 + slices):
            link.note(name)
            timing.record_back_to_back(watch, calls)
            calls = max(2, round(seconds * 1e6 / (2 * slices) / watch.microseconds[-1]))
            kept += watch.microseconds[-1:] if index > slices // 2 else []
        watch.microseconds = kept


def _times(watch: timing.Stopwatch) -> dict[str, Any]:
    kernels = {name[:120]: round(statistics.median(times), 2) for name, times in watch.by_kernel.items()}
    return {
        "microseconds": round(watch.median, 2),
        "spread": round(watch.spread, 4),
        "samples": len(watch.microseconds),
        "kernels": kernels,
    }
