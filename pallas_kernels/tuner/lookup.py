"""Which stored result, if any, decides a call."""

import dataclasses
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from pallas_kernels.dispatch.interface import Kernel, Problem
from pallas_kernels.dispatch.notices import warn_once
from pallas_kernels.hardware.chip import Chip
from pallas_kernels.tuner import hosts, store
from pallas_kernels.tuner.mode import Mode
from pallas_kernels.tuner.results import JAX_RELEASE, Plain, Result, describe

NEARBY_FACTOR = 2


@dataclasses.dataclass(frozen=True)
class Tuned:
    kernel: Kernel
    config: Any
    source: str
    """Where the choice came from, in words for `pk.explain`."""


@dataclasses.dataclass(frozen=True)
class Question:
    """A problem on a chip, and the kernels that take it."""

    problem: Problem
    chip: Chip
    kernels: Sequence[Kernel]
    """The default first."""
    implementation: str | None = None
    """As the caller named it."""
    listed: dict[Kernel, Sequence[Any]] = dataclasses.field(default_factory=dict, compare=False)
    """The configs of kernels that have listed them. A cost model can take milliseconds over that."""

    def configs(self, kernel: Kernel) -> Sequence[Any]:
        if kernel not in self.listed:
            self.listed[kernel] = kernel.configs(self.problem, self.chip)
        return self.listed[kernel]

    @property
    def device(self) -> Any:
        """One of this process's devices that is the chip, or None."""
        devices = jax.local_devices(backend="cpu" if self.chip.platform == "cpu" else None)
        return next((device for device in devices if device.device_kind == self.chip.kind), None)

    @property
    def has_alternatives(self) -> bool:
        return len(self.kernels) > 1 or len(self.configs(self.kernels[0])) > 1

    @property
    def name(self) -> str:
        """Equal for calls that one result serves, in every process."""
        problem, kernels = self.problem, ",".join(map(kernel_name, self.kernels))
        call = f"{problem.operation} {problem.pass_name} {describe(problem.signature())}"
        return f"{call} on {self.chip.kind} by {self.implementation or 'any'} of {kernels}"


def kernel_name(kernel: Kernel) -> str:
    return f"{kernel.implementation}/{type(kernel).__name__.lstrip('_')}"


def knobs(config: Any) -> Plain:
    """A config as plain data."""
    return dict(config) if isinstance(config, Mapping) else dataclasses.asdict(config) if config else {}


def tuned(
    problem: Problem,
    chip: Chip,
    kernels: Sequence[Kernel],
    mode: Mode,
    implementation: str | None = None,
) -> Tuned | None:
    """The tuner's choice among `kernels`, or None to leave it to the cost model.

    Args:
        problem: one device's share of the call.
        chip: the device that the program is lowered for.
        kernels: those that take the problem, the default first.
        mode: as it was while the call was traced.
        implementation: as the caller named it.
    """
    if mode.name == "off" or chip.interpreted or not kernels:
        return None
    question = Question(problem, chip, kernels, implementation)
    if mode.name == "online":
        from pallas_kernels.tuner import online  # It imports the dispatcher, which imports this module.

        return online.tuned(question, mode)
    return stored(question, hosts.results(chip.kind, mode.generation))


def exact_result(question: Question, own: Sequence[Result]) -> Result | None:
    """The one of `own` for this very problem, if it is still good."""
    matches = _matches(question, own, "exact")
    return next((found for found, *_ in matches if found in own and _apply(question, found, "", True)), None)


def stored(question: Question, own: Sequence[Result], *, reach: str = "nearby") -> Tuned | None:
    """Looks in the user's `own` results, then in the shipped tables, then at nearby shapes in both.

    `reach` is "exact", "bucket" or "nearby": how far a result's shape may be from the problem's.
    """
    for result, source, is_exact in _matches(question, own, reach):
        if found := _apply(question, result, source, is_exact):
            return found
    return None


def _matches(question: Question, own: Sequence[Result], reach: str) -> Iterator[tuple[Result, str, bool]]:
    own, shipped = _relevant(question, own), _relevant(question, store.shipped())
    if not own and not shipped:
        return
    signature = question.problem.signature()
    # Another release of JAX compiles differently: its results are hints, until they are tuned again.
    current = [(result, "your tuning results") for result in own if result.jax == JAX_RELEASE]
    current += [(result, "the shipped tables") for result in shipped]
    dated = [(result, f"your results for JAX {result.jax}") for result in own if result.jax != JAX_RELEASE]
    known = current + dated if reach == "nearby" else current
    yield from ((result, place, True) for result, place in known if result.signature == signature)
    if reach == "exact":
        return
    bucket = question.problem.bucketed().signature()
    neighbours = []
    for result, place in known:
        distance = _distance(signature, bucket, result)
        if distance and (result.bucket == bucket or (reach == "nearby" and distance <= NEARBY_FACTOR)):
            neighbours.append((result.bucket != bucket, distance, result, place))
    for *_, result, place in sorted(neighbours, key=lambda neighbour: neighbour[:2]):
        theirs = {name: size for name, size in result.signature.items() if size != signature[name]}
        yield result, f"a nearby shape ({describe(theirs)}) in {place}", False


def _relevant(question: Question, results: Sequence[Result]) -> list[Result]:
    problem = question.problem
    return [
        result
        for result in results
        if result.operation == problem.operation
        and result.pass_name == problem.pass_name
        and result.device_kind == question.chip.kind
        and result.implementation in (None, question.implementation)
    ]


def _distance(signature: Mapping[str, Any], bucket: Mapping[str, Any], result: Result) -> float | None:
    """The factor between two shapes. None unless they differ in token counts, and in nothing else.

    A token count is a size that bucketing rounds, in either shape.
    """
    if signature.keys() != result.signature.keys():
        return None
    factors = []
    for name, ours in signature.items():
        theirs = result.signature[name]
        if ours == theirs:
            continue
        is_rounded = ours != bucket.get(name) or theirs != result.bucket.get(name)
        if not (is_rounded and type(ours) is type(theirs) is int and min(ours, theirs) > 0):
            return None
        factors.append(max(ours / theirs, theirs / ours))
    return math.prod(factors) if factors else None


def _apply(question: Question, result: Result, source: str, is_exact: bool) -> Tuned | None:
    """The result's best choice that is still legal. A stored config is never run unchecked."""
    kernels = {kernel_name(kernel): kernel for kernel in question.kernels}
    choices = result.choices_for(question.implementation)
    if not choices:
        return None
    best = choices[0]
    kernel = kernels.get(best.kernel)
    if kernel is None:  # Falling to the runner-up would hand the call to a library that had lost.
        if is_exact:
            _skip(result, f"its kernel {best.kernel} no longer takes the problem")
        return None
    if best.version != kernel.version:
        _skip(result, f"it is for version {best.version} of {best.kernel}, now at {kernel.version}")
        return None
    legal = question.configs(kernel)
    if is_exact:
        for config in with_knobs(legal, best.kernel, best.config):
            return Tuned(kernel, config, source)
        _skip(result, f"{describe(best.config)} is not a legal config of {best.kernel}")
        return None
    # Where the search only confirmed the cost model, the model also knows best for this shape.
    for choice in (choice for choice in choices if choice.kernel == best.kernel):
        if choice.is_default:
            break
        for config in with_knobs(legal[: kernel.nearby_ranks], choice.kernel, choice.config):
            return Tuned(kernel, config, source)
    return Tuned(kernel, legal[0], f"the cost model, for the kernel that won at {source}")


def with_knobs(configs: Sequence[Any], kernel: str, stored: Plain) -> Iterator[Any]:
    """The configs that agree with a stored one. Knobs that were added since follow the cost model."""
    known = knobs(configs[0])
    if retired := stored.keys() - known.keys():
        warn_once(f"Ignoring stored knobs that {kernel} lacks: {', '.join(sorted(retired))}.")
    wanted = [(name, value) for name, value in stored.items() if name in known]
    read: Any = operator.getitem if isinstance(configs[0], Mapping) else getattr
    return (config for config in configs if all(read(config, name) == value for name, value in wanted))


def _skip(result: Result, reason: str) -> None:
    warn_once(f"Skipping the result for {result.operation} {describe(result.signature)}: {reason}.")
