"""`pk.explain`: what each kernel call of a program will run, and why."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

from pallas_kernels.analysis.accelerate.plan import Rewrite, collecting_rewrites
from pallas_kernels.dispatch.choice import Choice, chip_name, summary
from pallas_kernels.dispatch.recording import record
from pallas_kernels.tuner import autotuning
from pallas_kernels.tuner.autotuning import UserCall, UserKernel


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExplainedCall:
    """One pass of one call, on one device."""

    operation: str
    pass_name: str
    shapes: dict[str, tuple[int, ...]]
    """Of each operand, after `vmap` and sharding."""
    device_kind: str
    implementation: str
    config: Any
    """Pass this as `config=`, along with `implementation=`, to pin the choice. An autotuned kernel of the
    user's own takes the config alone."""
    source: str
    """Where the config came from."""
    refusals: dict[str, str]
    """Why each faster implementation could not take the call."""
    _heading: str = dataclasses.field(repr=False)

    def __str__(self) -> str:
        lines = [
            f"implementation={self.implementation!r}, config={self.config!r}",
            f"chosen by: {self.source}",
            *(f"not {name!r}: {reason}" for name, reason in self.refusals.items()),
        ]
        return "\n    ".join([self._heading, *lines])


class Explanation(tuple[ExplainedCall, ...]):
    """The distinct calls of a program. It prints as a report."""

    replacements: tuple[Rewrite, ...] = ()
    """What `accelerate` replaced."""
    near_misses: tuple[Rewrite, ...] = ()
    """What it recognised and left alone."""

    def __repr__(self) -> str:
        calls = list(map(str, self)) or ["No call reaches a kernel."]
        return "\n".join([*map(str, (*self.replacements, *self.near_misses)), *calls])


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """For each distinct kernel call in `fn(*args)`: its implementation, its config, and what decided them.

    `fn` is traced but not run, so `jax.ShapeDtypeStruct`s may stand in for arrays. Equal layers appear once,
    and the backward passes appear if `fn` takes a gradient. A call that names `implementation="xla"` without
    going through a kernel is plain JAX, and is not listed. For each `accelerate` in `fn`, the result also has
    `replacements` and `near_misses`.
    """
    with autotuning.collecting() as users_own, collecting_rewrites() as rewrites:
        choices = record(fn, *args, **kwargs)
    distinct = {(call.request.name, repr(call.config)): call for call in users_own}
    found = Explanation([*map(_explained, choices), *map(_explained_users_own, distinct.values())])
    counted = [
        dataclasses.replace(each, count=count) for each, count in collections.Counter(rewrites).items()
    ]
    found.replacements = tuple(each for each in counted if each.reason is None)
    found.near_misses = tuple(each for each in counted if each.reason is not None)
    return found


def _explained(choice: Choice) -> ExplainedCall:
    problem = choice.problem
    return ExplainedCall(
        operation=problem.operation,
        pass_name=problem.pass_name.value,
        shapes={name: spec.shape for name, spec in problem.operands},
        device_kind=choice.chip.kind,
        implementation=choice.kernel.implementation,
        config={problem.pass_name.value: dataclasses.asdict(choice.config)},
        source=choice.source,
        refusals=dict(choice.refusals),
        _heading=f"{summary(problem)} on {chip_name(choice.chip)}",
    )


def _explained_users_own(call: UserCall) -> ExplainedCall:
    problem, chip = call.request.problem, call.request.chip
    signature = problem.signature()
    arguments = " ".join(str(signature[name]) for name in ("arguments", "options") if name in signature)
    return ExplainedCall(
        operation=str(signature["kernel"]),
        pass_name=problem.pass_name.value,
        shapes={str(index): spec.shape for index, spec in enumerate(problem.inputs.values())},
        device_kind=chip.kind,
        implementation=UserKernel.backend.name,
        config=call.config,
        source=call.source,
        refusals={},
        _heading=f"{signature['kernel']} ({arguments}) on {chip_name(chip)}",
    )
