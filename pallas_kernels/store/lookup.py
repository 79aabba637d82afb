"""Which stored result, if any, decides a call."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax

from pallas_kernels.core.chip import Chip, kin_of
from pallas_kernels.core.kernel import Kernel, Priority
from pallas_kernels.core.notices import warn_once
from pallas_kernels.core.problem import Problem
from pallas_kernels.store import folders, hosts
from pallas_kernels.store.mode import Mode, ModeName
from pallas_kernels.store.results import JAX_RELEASE, Choice, Plain, Result, describe

type Reach = Literal["exact", "bucket", "nearby"]
"""Which shapes' results count: only the problem's, also the user's own in its bucket, or any nearby one."""

NEARBY_FACTOR = 2
"""Token counts within this factor of each other are nearby."""


@dataclasses.dataclass(frozen=True)
class Tuned:
    kernel: Kernel
    config: Any
    source: str
    """Where the choice came from, in words for `pk.explain`."""


class _Match(NamedTuple):
    result: Result
    source: str
    is_own: bool
    is_exact: bool = True


@dataclasses.dataclass(frozen=True)
class TuningRequest:
    """A problem on a chip, and the kernels that may run it.

    Calls with one signature can differ in their kernels: a training step's forward pass may not use cuDNN.
    """

    problem: Problem
    chip: Chip
    kernels: Sequence[Kernel]
    """The default first."""
    implementation: str | None = None
    """As the caller named it."""
    listed: dict[Kernel, Sequence[Any]] = dataclasses.field(default_factory=dict, compare=False)
    """Caches each kernel's configs, which its cost model can take milliseconds to list."""
    calls: int = dataclasses.field(default=0, compare=False)
    """How often one run of the program is known to make the call."""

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
    def contenders(self) -> list[Kernel]:
        """The kernels that a search may time: the default, and every other that is more than a fallback."""
        default, *others = self.kernels
        return [default, *(x for x in others if x.priority(self.problem, self.chip) != Priority.FALLBACK)]

    @property
    def always_raced(self) -> list[str]:
        """The kernels that even a quick search times: the default and the libraries."""
        return [x.name for x in self.contenders if x is self.kernels[0] or x.is_library]

    @property
    def key(self) -> str:
        """Equal, in every process, for requests whose results are stored as one."""
        call = f"{self.problem.operation} {self.problem.pass_name} {describe(self.problem.signature())}"
        return f"{call} on {self.chip.kind} by {self.implementation or 'any'}"

    @property
    def name(self) -> str:
        return f"{self.key} of {','.join(kernel.name for kernel in self.kernels)}"

    def choices(self, result: Result) -> list[Choice]:
        """The result's choices that this call may use, best first."""
        names = [kernel.name for kernel in self.kernels]
        return [choice for choice in result.choices_for(self.implementation) if choice.kernel in names]


def knobs(config: Any) -> Plain:
    """A config as plain data."""
    return dict(config) if isinstance(config, Mapping) else dataclasses.asdict(config) if config else {}


def tuned(
    problem: Problem,
    chip: Chip,
    kernels: Sequence[Kernel],
    mode: Mode,
    implementation: str | None = None,
    listed: Mapping[Kernel, Sequence[Any]] | None = None,
) -> Tuned | None:
    """The tuner's choice among `kernels`, or None to leave it to the cost model. See `TuningRequest`."""
    if mode.name == "off" or chip.interpreted or not kernels:
        return None
    return BY_MODE[mode.name](TuningRequest(problem, chip, kernels, implementation, dict(listed or {})), mode)


BY_MODE: dict[ModeName, Callable[[TuningRequest, Mode], Tuned | None]] = {
    "cached": lambda request, mode: stored(request, hosts.results(request.chip.kind, mode.generation))
}
"""The lookup of each tuning mode. The tuner registers "online"."""


def exact_result(request: TuningRequest, own: Sequence[Result]) -> Result | None:
    """The user's result for exactly this problem, if it is valid and a new search would add no library."""
    matches = _matches(request, own, "exact")
    matches = (match for match in matches if match.is_own and match.result.has_raced(request.always_raced))
    return next((match.result for match in matches if _apply(request, match)), None)


def stored(request: TuningRequest, own: Sequence[Result], *, reach: Reach = "nearby") -> Tuned | None:
    """Looks in the user's `own` results, the shipped tables, nearby shapes in both, and then at kin cards."""
    matches = itertools.chain(_matches(request, own, reach), _of_kin(request) if reach == "nearby" else ())
    return next(filter(None, (_apply(request, match) for match in matches)), None)


def _of_kin(request: TuningRequest) -> Iterator[_Match]:
    """Their tiles fill the chip alike. Their memory differs, so a result counts as a nearby shape's does."""
    for kind in kin_of(request.chip):
        for result in _relevant(request, folders.shipped(), kind):
            if result.signature == request.problem.signature():
                yield _Match(result, f"the shipped table of the {kind}", is_own=False, is_exact=False)


def _matches(request: TuningRequest, own: Sequence[Result], reach: Reach) -> Iterator[_Match]:
    own, shipped = _relevant(request, own), _relevant(request, folders.shipped())
    if not own and not shipped:
        return
    # Another release of JAX compiles differently: its results are hints, until they are tuned again.
    known = [_Match(result, "your tuning results", True) for result in own if result.jax == JAX_RELEASE]
    shipped.sort(key=lambda result: result.jax != JAX_RELEASE)
    known += [_Match(result, "the shipped tables", False) for result in shipped]
    if reach == "nearby":
        known += [_Match(x, f"your results for JAX {x.jax}", True) for x in own if x.jax != JAX_RELEASE]
    signature = request.problem.signature()
    yield from (match for match in known if match.result.signature == signature)
    if reach != "exact":
        yield from _neighbours(request.problem, known, reach)


def _neighbours(problem: Problem, known: Sequence[_Match], reach: Reach) -> Iterator[_Match]:
    """Those in the problem's bucket first, then the user's current ones, and then the nearest."""
    signature, bucket, found = problem.signature(), problem.bucketed().signature(), []
    for match in known:
        if factors := _factors(signature, match.result.signature, problem.token_counts):
            in_bucket = match.result.bucket == bucket
            is_near = in_bucket or max(factors) <= NEARBY_FACTOR
            is_in_reach = is_near if reach == "nearby" else in_bucket and match.is_own
            if is_in_reach:
                is_current = match.is_own and match.result.jax == JAX_RELEASE
                found.append(((not in_bucket, not is_current, math.prod(factors)), match))
    for _, match in sorted(found, key=operator.itemgetter(0)):
        theirs = _differences(signature, match.result.signature)
        yield match._replace(source=f"a nearby shape ({describe(theirs)}) in {match.source}", is_exact=False)


def _relevant(request: TuningRequest, results: Sequence[Result], kind: str | None = None) -> list[Result]:
    wanted = request.problem.operation, request.problem.pass_name, kind or request.chip.kind
    same_call = (x for x in results if (x.operation, x.pass_name, x.device_kind) == wanted)
    return [result for result in same_call if result.implementation in (None, request.implementation)]


def _differences(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of `theirs` that differ from `ours`. A missing entry counts as zero."""
    return {name: theirs.get(name, 0) for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)}


def _factors(ours: Mapping[str, Any], theirs: Mapping[str, Any], token_counts: Sequence[str]) -> list[float]:
    """How far apart two signatures' token counts are. Empty if anything else differs."""
    pairs = {name: (ours.get(name, 0), size) for name, size in _differences(ours, theirs).items()}
    for name, pair in pairs.items():
        if name not in token_counts or not all(type(count) is int for count in pair):
            return []
    # An offset may be zero or negative. Across zero, only a shared bucket makes two of them near.
    return [max(a / b, b / a) if a * b > 0 else math.inf for a, b in pairs.values()]


def _ranking(request: TuningRequest, match: _Match) -> list[Choice]:
    """The choices that the call may use. There are none unless its default kernel took part in the search."""
    result, default, choices = match.result, request.kernels[0].name, request.choices(match.result)
    if not choices or not result.has_raced([default]):
        return []
    winner = result.choices_for(request.implementation)[0]
    if winner in choices:
        return choices
    timings = sum(choice.kernel == default for choice in choices)
    if not match.is_exact:  # A runner-up says little of other shapes if the default had a single try.
        return choices if timings > 1 else []
    if timings or result.raced:
        return choices
    _skip(match, f"its kernel {winner.kernel} no longer takes the problem")
    return []


def _apply(request: TuningRequest, match: _Match) -> Tuned | None:
    """The result's best choice that is still legal. A stored config is never run unchecked."""
    if not (choices := _ranking(request, match)):
        return None
    best = choices[0]
    kernel = next(kernel for kernel in request.kernels if kernel.name == best.kernel)
    if kernel.is_library and not (match.is_exact or match.is_own):
        return None  # Shipped shapes have round token counts, which favour a library.
    if best.version != kernel.version:
        _skip(match, f"it is for version {best.version} of {best.kernel}, now at {kernel.version}")
        return None
    legal = request.configs(kernel)
    if match.is_exact:
        for config in with_knobs(legal, best.kernel, best.config):
            return Tuned(kernel, config, match.source)
        _skip(match, f"{describe(best.config)} is not a legal config of {best.kernel}")
        return None
    # If the search only confirmed the cost model's choice, the cost model decides for this shape too.
    for choice in (choice for choice in choices if choice.kernel == best.kernel):
        if choice.is_default:
            break
        for config in with_knobs(legal[: kernel.nearby_ranks], choice.kernel, choice.config):
            return Tuned(kernel, config, match.source)
    return Tuned(kernel, legal[0], f"the cost model, for the kernel that won at {match.source}")


def with_knobs(configs: Sequence[Any], kernel: str, stored: Plain) -> Iterator[Any]:
    """The configs that agree with a stored one. Knobs that were added since follow the cost model."""
    known = knobs(configs[0])
    if retired := stored.keys() - known.keys():
        warn_once(f"Ignoring stored knobs that {kernel} lacks: {', '.join(sorted(retired))}.")
    wanted = [(name, value) for name, value in stored.items() if name in known]
    read: Any = operator.getitem if isinstance(configs[0], Mapping) else getattr
    return (config for config in configs if all(read(config, name) == value for name, value in wanted))


def _skip(match: _Match, reason: str) -> None:
    """Warns only of the user's own results: the user cannot fix a shipped one."""
    if match.is_own:
        result = match.result
        warn_once(f"Skipping the result for {result.operation} {describe(result.signature)}: {reason}.")
