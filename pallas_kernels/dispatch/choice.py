"""Which kernel computes a problem on a chip, and with which config."""

import dataclasses
from typing import Any, NamedTuple

from pallas_kernels.core.backend import XLA, Backend
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.kernel import Kernel, Priority
from pallas_kernels.core.knobs import Knobs, agreeing, agrees, knob_names
from pallas_kernels.core.notices import warn_once
from pallas_kernels.core.problem import Problem, is_symbolic
from pallas_kernels.dispatch import registry
from pallas_kernels.dispatch.ranking import ranked_configs
from pallas_kernels.store import lookup
from pallas_kernels.store.mode import Mode


@dataclasses.dataclass(frozen=True)
class Choice:
    """What runs for one call on one device, and why."""

    problem: Problem
    chip: Chip
    kernel: Kernel[Any, Any]
    config: Any
    source: str
    """Where the config came from: "config", "cost model", or a tuning result."""
    refusals: tuple[tuple[str, str], ...] = ()
    """The implementations of higher priority that could not take the problem, with their reasons."""
    implementation: str | None = None
    """The user's `implementation=`, or "xla" where only that can run."""
    knobs: Knobs = ()
    """The knobs that the user set."""


class _Candidate(NamedTuple):
    kernel: Kernel[Any, Any]
    priority: Priority
    refusal: str | None


def eligible(problem: Problem, chip: Chip, implementation: str | None = None) -> list[Kernel[Any, Any]]:
    """The kernels that can take the problem, best priority first."""
    candidates = _candidates(problem, chip, registry.backend_named(implementation))
    return [each.kernel for each in candidates if each.refusal is None]


def choose(
    problem: Problem,
    chip: Chip,
    *,
    implementation: str | None = None,
    knobs: Knobs = (),
    pins_any_pass: bool = False,
    mode: Mode | None = None,
    mapped_shape: tuple[Any, ...] = (),
) -> Choice:
    """The user's knobs come first, then the tuner's result, then the kernel's cost model.

    `mode` is the tuning mode that was in force while tracing. With None the tuner is not asked.
    If the user `pins_any_pass` of a pair, neither goes to a library while a kernel takes it, and tuning moves
    neither to another implementation.
    `mapped_shape` has the axes of a `jax.vmap` around the kernel.
    """
    backend = registry.backend_named(implementation)
    is_held, mode = pins_any_pass or problem.is_reproducible, None if problem.has_fixed_bits else mode
    if problem.is_symbolic or is_symbolic(*mapped_shape):
        _check_symbolic(problem, chip, backend, mapped_shape)
        backend, mode = XLA, None
    if backend is None and not chip.kind:
        backend = XLA
    implementation = backend.name if backend else None
    candidates = _candidates(problem, chip, backend)
    able = [each for each in candidates if each.refusal is None]
    if not able:
        raise ValueError(_why_none(problem, chip, backend, candidates))
    if backend is None and (leader := problem.leading_pass) is not None:
        followed = choose(leader, chip, pins_any_pass=pins_any_pass, mode=None if is_held else mode).kernel
        able = [each for each in able if each.kernel.backend is followed.backend] or able
    if pins_any_pass and problem.is_paired:
        able.sort(key=lambda each: each.kernel.is_library)
    if is_held and problem.is_paired:
        able = [each for each in able if each.kernel.backend is able[0].kernel.backend]
    chip = _chip_for(backend, chip)
    first = _best_suited(problem, chip, able, knobs)
    kernel = first.kernel

    refusals = tuple(
        (each.kernel.implementation, each.refusal)
        for each in candidates
        if each.refusal and each.priority < first.priority
        if each.kernel.backend is not kernel.backend
    )
    configs = ranked_configs(kernel, problem, chip)
    listed = {kernel: configs}
    knobs = _known_knobs(problem, kernel, configs[0], knobs)
    if not any(agrees(config, knobs) for config in configs):
        configs = [*configs, *kernel.other_configs(problem, chip, dict(knobs))]
    context = f"{kernel.implementation!r} for {summary(problem)} on {chip_name(chip)}"
    configs = agreeing(configs, knobs, context)
    source = "config" if knobs else "cost model"
    choice = Choice(problem, chip, kernel, configs[0], source, refusals, implementation, knobs)

    if mode is not None and chip.kind and not chip.interpreted and not (knobs and len(configs) == 1):
        tuned = lookup.tuned(problem, chip, [each.kernel for each in able], mode, implementation, listed)
        if tuned is not None and (not knobs or (tuned.kernel is kernel and agrees(tuned.config, knobs))):
            source = f"config and {tuned.source}" if knobs else tuned.source
            choice = dataclasses.replace(choice, kernel=tuned.kernel, config=tuned.config, source=source)
    if refusals:
        _warn_of_fallback(choice)
    return choice


def _check_symbolic(
    problem: Problem, chip: Chip, backend: Backend | None, mapped_shape: tuple[Any, ...]
) -> None:
    """A kernel's grid, blocks and config all follow from the sizes, so only plain JAX can leave them open."""
    if backend is not None and backend is not XLA:
        mapped = f", mapped over {mapped_shape}" if mapped_shape else ""
        raise ValueError(
            f"implementation={backend.name!r} cannot run {summary(problem)}{mapped}: it is built for fixed "
            "sizes, not symbolic ones. Export each size on its own, or leave implementation=None."
        )
    if backend is None and chip.kind and chip.platform != "cpu":
        warn_once(
            f"{problem.operation} falls back to {XLA.name!r}: kernels are built for fixed sizes, not "
            "symbolic ones. Export each size on its own to get them."
        )


def _warn_of_fallback(choice: Choice) -> None:
    # An implementation's last kernel is its most general, so that reason is the one that the user can act on.
    (first, reason), *others = dict(choice.refusals).items()
    warn_once(
        f"{choice.problem.operation} falls back from {first!r} to the slower "
        f"{choice.kernel.implementation!r}: {reason}"
        + "".join(f". Nor can {name!r} take it: {why}" for name, why in others)
    )


def summary(problem: Problem) -> str:
    """Such as "attention forward (key bfloat16[1,256,2,64], ...)"."""
    operands = (f"{name} {x.dtype}[{','.join(map(str, x.shape))}]" for name, x in problem.operands)
    return f"{problem.operation} {problem.pass_name} ({', '.join(operands)})"


def _candidates(problem: Problem, chip: Chip, backend: Backend | None) -> list[_Candidate]:
    chip, found = _chip_for(backend, chip), []
    for kernel in registry.kernels(problem.operation, backend, on=chip):
        priority = kernel.priority(problem, chip)
        if priority is not None and (backend or priority != Priority.ON_REQUEST):
            found.append(_Candidate(kernel, priority, kernel.refusal(problem, chip)))
    return sorted(found, key=lambda candidate: candidate.priority)


def _chip_for(backend: Backend | None, chip: Chip) -> Chip:
    """A backend named on a CPU is interpreted. On an unknown device it compiles for its usual chip."""
    if backend is None or (target := backend.interpret_target) is None:
        return chip
    if chip.platform == "cpu":
        return dataclasses.replace(target, interpreted=True)
    return target if not chip.kind and chip.platform == target.platform else chip


def _best_suited(problem: Problem, chip: Chip, able: list[_Candidate], knobs: Knobs) -> _Candidate:
    """The first candidate, unless another kernel of its backend has more of the user's knobs."""
    if not knobs:
        return able[0]

    def knobs_known(candidate: _Candidate) -> int:
        names = knob_names(candidate.kernel.configs(problem, chip)[0])
        return sum(name in names for name, _ in knobs)

    siblings = [each for each in able if each.kernel.backend is able[0].kernel.backend]
    return max(siblings, key=knobs_known)


def _known_knobs(problem: Problem, kernel: Kernel[Any, Any], example: Any, knobs: Knobs) -> Knobs:
    names = knob_names(example)
    for name, _ in knobs:
        if name not in names:
            warn_once(
                f"config[{problem.pass_name!r}][{name!r}] is ignored: {kernel.implementation!r} "
                f"{problem.operation} has no such knob. It has {', '.join(names) or 'none'}."
            )
    return tuple(knob for knob in knobs if knob[0] in names)


def chip_name(chip: Chip) -> str:
    name = chip.kind or f"an unknown {chip.platform} device"
    return f"{name} (interpreted)" if chip.interpreted else name


def _why_none(problem: Problem, chip: Chip, backend: Backend | None, candidates: list[_Candidate]) -> str:
    reasons = [each.refusal for each in reversed(candidates)] or [
        kernel.refusal(problem, _chip_for(backend, chip))
        or "it is not written for this chip or this kind of problem"
        for kernel in registry.kernels(problem.operation, backend)
    ]
    reason = "; ".join(dict.fromkeys(str(each).rstrip(".") for each in reasons))
    reason = reason or f"it has no {problem.operation} kernel"
    if backend is None:
        return f"No implementation can run {summary(problem)} on {chip_name(chip)}: {reason}."
    return (
        f"implementation={backend.name!r} cannot run {summary(problem)} on {chip_name(chip)}: {reason}. "
        "Leave implementation=None to get one that can."
    )
