"""Whether a match is worth replacing on a chip: what dispatch would run for it, against the original."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from pallas_kernels.analysis.accelerate.match import Match, Options, Recipe
from pallas_kernels.core.backend import XLA
from pallas_kernels.core.chip import Chip, describe
from pallas_kernels.core.compilation import plain_settings
from pallas_kernels.core.composite import Composite, Device
from pallas_kernels.core.kernel import Priority
from pallas_kernels.core.problem import Arrays, Problem
from pallas_kernels.dispatch import registry
from pallas_kernels.dispatch.choice import chip_name, choose, eligible
from pallas_kernels.dispatch.primitive import kernel_p
from pallas_kernels.dispatch.recording import current_recorder
from pallas_kernels.dispatch.registry import is_plain_jax
from pallas_kernels.store.mode import tuning_mode
from pallas_kernels.tuner.worker import first_line


@functools.partial(jax.jit, static_argnums=(0, 1))
def accelerated(recipe: Recipe, options: Options, *operands: jax.Array) -> jax.Array:
    """Under `jit`, equal layers are traced and differentiated once."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return recipe(operands, options)


def current_chip() -> Chip:
    """The chip that the program will be lowered for, as far as a trace can tell."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.config.jax_default_device  # type: ignore[attr-defined]
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return describe(device)


class Judge:
    def __init__(self, options: Options) -> None:
        self._options, self._chip = options, current_chip()
        self._known: dict[Any, str | None] = {}

    def objection(self, match: Match) -> str | None:
        """Why the original should stay."""
        if self._options.implementation is None:
            if self._chip.platform == "cpu":
                return "no kernel beats XLA on a CPU"
            if reason := match.recipe.size_objection():
                return reason
        result = match.root.output.aval
        if result.weak_type:
            return "its result is weakly typed, and a kernel's is not"
        if any(jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype for x in (result, *match.operands)):
            return "it has 64-bit arrays, but x64 is enabled only inside the function"
        if result.sharding.spec.unreduced or result.sharding.spec.reduced:
            return "its result is left unreduced over a mesh axis"
        mesh = result.sharding.mesh
        is_automatic = any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)
        if (
            is_automatic
            and (mesh.manual_axes or self._chip.platform == "tpu")
            and not is_plain_jax(self._options.implementation)
        ):
            return "JAX cannot split a kernel over automatic mesh axes on a TPU or inside a shard_map"
        key = match.recipe, tuple(value.aval for value in match.operands)
        if key not in self._known:
            try:
                self._known[key] = self._slower(match.recipe, self._problems(*key))
            except Exception as error:  # JAX's errors of sharding have no narrower public class.
                self._known[key] = f"the kernels refuse it: {first_line(error).rstrip('.')}"
        return self._known[key]

    def _problems(self, recipe: Recipe, types: Sequence[Any]) -> list[Problem]:
        """The replacement is traced apart from the program, and so outside any `shard_map`."""
        mesh = max((each.sharding.mesh for each in types), key=lambda each: len(each.axis_names))
        if mesh.manual_axes:
            if any(axis for each in types for axis in each.sharding.spec):
                raise ValueError("it is split over explicit mesh axes inside a shard_map")
            mesh = jax.sharding.AbstractMesh((), ())
        specs = [
            jax.ShapeDtypeStruct(
                x.shape, x.dtype, weak_type=x.weak_type, sharding=x.sharding if mesh.explicit_axes else None
            )
            for x in types
        ]

        def call(*operands: jax.Array) -> Any:
            run = functools.partial(accelerated, recipe, self._options)
            if not recipe.judges_gradient:
                return run(*operands)
            out, pull_back = jax.vjp(run, *operands)
            return pull_back(jnp.ones_like(out))

        with jax.sharding.use_abstract_mesh(mesh), tuning_mode("off"), current_recorder(None):
            found = _problems_in(jax.make_jaxpr(call)(*specs).jaxpr)
            return [part for problem in found for part in self._parts(problem)]

    def _parts(self, problem: Problem) -> list[Problem]:
        if not isinstance(problem, Composite):
            return [problem]
        parts = []

        def run(part: Problem, inputs: Arrays) -> Arrays:
            parts.append(part)
            return {name: jnp.zeros(x.shape, x.dtype) for name, x in part.outputs.items()}

        with plain_settings(problem):
            jax.eval_shape(
                lambda inputs: problem.compose(inputs, Device(self._chip, run, ())), problem.inputs
            )
        return parts

    def _slower(self, recipe: Recipe, problems: Sequence[Problem]) -> str | None:
        for problem in problems:
            if self._options.implementation is not None:
                # Raises if the named implementation cannot run it.
                choose(problem, self._chip, implementation=self._options.implementation)
                continue
            kernel, *_ = eligible(problem, self._chip)
            priority = kernel.priority(problem, self._chip)
            assert priority is not None
            if kernel.backend is not XLA and priority <= recipe.least_priority:
                continue
            if priority <= Priority.LIBRARY and recipe.narrows(self._options):
                continue
            return f"no kernel is known to beat it on {chip_name(self._chip)}{self._refusal(problem)}"
        return None

    def _refusal(self, problem: Problem) -> str:
        """Why the chip's native kernel cannot run the problem, as the end of a sentence."""
        kernels = [x for x in registry.kernels(problem.operation) if x.backend.runs_on(self._chip)]
        native = (x for x in kernels if x.priority(problem, self._chip) == Priority.NATIVE)
        reasons = (
            f" ({x.implementation!r}: {why})" for x in native if (why := x.refusal(problem, self._chip))
        )
        return next(reasons, "")


def _problems_in(jaxpr: core.Jaxpr) -> Iterator[Problem]:
    yield from (each.params["call"].problem for each in jaxpr.eqns if each.primitive is kernel_p)
    for inner in core.subjaxprs(jaxpr):
        yield from _problems_in(inner)
