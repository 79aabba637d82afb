"""`pk.autotune`: the tuner and its store for a user's own kernel."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax

from pallas_kernels.core.backend import Backend
from pallas_kernels.core.chip import Chip, describe
from pallas_kernels.core.kernel import Kernel, Priority
from pallas_kernels.core.operation import Operation
from pallas_kernels.core.problem import Arrays
from pallas_kernels.dispatch.registry import register
from pallas_kernels.store import lookup, mode
from pallas_kernels.store.lookup import TuningRequest
from pallas_kernels.tuner.user_problem import Arguments, UserFunction, UserKnobs, UserProblem, by_position


@dataclasses.dataclass(frozen=True)
class UserCall:
    """One call of an autotuned kernel, and the config that it got."""

    request: TuningRequest
    config: Any
    source: str


class UserKernel(Kernel[UserProblem, UserKnobs]):
    name = "user/UserKernel"
    backend = Backend(name="user")
    has_cost_model = False

    def priority(self, problem: UserProblem, chip: Chip) -> Priority:
        return Priority.NATIVE

    def refusal(self, problem: UserProblem, chip: Chip) -> None:
        return None

    def configs(self, problem: UserProblem, chip: Chip) -> list[UserKnobs]:
        return list(dict.fromkeys([problem.default[0], *problem.function.configs]))

    def run(self, problem: UserProblem, config: UserKnobs, chip: Chip, inputs: Arrays) -> Arrays:
        return by_position(problem.call(config, inputs))


KERNEL = UserKernel()
# It lists no kernel, since "user" is not a value of `implementation=`.
register(
    Operation(
        name=UserProblem.operation,
        kernels={},
        sample=UserProblem.sample,
        error=UserProblem.error,
        jit_checks=False,
    )
)


@dataclasses.dataclass(eq=False)
class _Collector:
    calls: list[UserCall] = dataclasses.field(default_factory=list)


_collector = jax.make_user_context(None)


@contextlib.contextmanager
def collecting() -> Iterator[list[UserCall]]:
    """Gathers the calls of autotuned kernels that are traced inside the block."""
    collector = _Collector()
    with _collector(collector):
        yield collector.calls


def autotune(
    configs: Iterable[Any],
    *,
    reference: Callable[..., Any] | None = None,
    sample: Callable[..., Sequence[Any]] | None = None,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turns `kernel(*arrays, config)` into a function of the arrays alone, whose config is tuned.

    It is tuned as the package's kernels are: by `pk.tune`, or when first traced in online mode. Until then it
    gets the first config that traces. Editing the kernel's source retires its stored results.
    Arguments that are not arrays reach the kernel as they are, and `config=` overrides the tuner.

    Args:
        configs: the candidates, such as dicts, dataclasses or ints. The kernel gets one as it is.
        reference: `reference(*arrays)` gives the right result. It may use NumPy. By default the first
            config gives it.
        sample: `sample(key, *shapes)` gives inputs to tune on. By default floats are normal, all else 1.
    """
    if isinstance(configs, Mapping | str) or not isinstance(configs, Iterable):
        raise TypeError(
            f"configs must be a list, such as [{{'block': 64}}, {{'block': 128}}], got {configs!r}."
        )
    for name, value in {"reference": reference, "sample": sample}.items():
        if value is not None and not callable(value):
            raise TypeError(f"{name} must be a function, got {value!r:.60}.")
    by_knobs = {UserKnobs.of(config): config for config in configs}
    if not by_knobs:
        raise ValueError("configs is empty: give at least one.")
    return lambda function: _tuned(function, UserFunction(function, by_knobs, reference, sample))


def _tuned(function: Callable[..., Any], tunable: UserFunction) -> Callable[..., Any]:
    @functools.wraps(function)
    def tuned_function(*args: Any, config: Any = None, **kwargs: Any) -> Any:
        call = _choose(tunable, (args, kwargs), config)
        if _collector.value is not None:
            _collector.value.calls.append(call)
        return tunable(call.config, (args, kwargs))

    return tuned_function


def _choose(function: UserFunction, arguments: Arguments, pinned: Any) -> UserCall:
    problem, chip = UserProblem.of(function, arguments), describe(_device_of(jax.tree.leaves(arguments)))
    request = TuningRequest(problem, chip, [KERNEL])
    if pinned is not None:
        return UserCall(request, pinned, "config")
    if len(function.configs) > 1 and (found := lookup.tuned(problem, chip, [KERNEL], mode.current())):
        return UserCall(request, function.configs[found.config], found.source)
    return UserCall(request, function.configs[problem.default[0]], "the first config that traces")


def _device_of(leaves: Sequence[Any]) -> Any:
    """A traced array does not know its device, so the default one stands in."""
    for leaf in leaves:
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer):
            return next(iter(leaf.devices()))
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=default)[0] if isinstance(default, str | None) else default
