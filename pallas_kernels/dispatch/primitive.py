"""The one JAX primitive behind every kernel.

Tracing only notes what is to be computed. `vmap` and sharding then settle each device's real shapes, and the
kernel and its config are chosen last, while lowering for a known chip. JAX lowers equal calls once.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from pallas_kernels.core import compat
from pallas_kernels.core.backend import XLA
from pallas_kernels.core.chip import describe
from pallas_kernels.core.composite import Composite
from pallas_kernels.core.knobs import checked_config, knobs_for
from pallas_kernels.core.problem import Arrays, Problem
from pallas_kernels.dispatch import linear, sharding
from pallas_kernels.dispatch.call import KernelCall
from pallas_kernels.dispatch.choice import choose
from pallas_kernels.dispatch.lowering import lower
from pallas_kernels.dispatch.recording import current_recorder
from pallas_kernels.dispatch.registry import OPERATIONS, backend_named
from pallas_kernels.store import mode

kernel_p = Primitive("pallas_kernel")
kernel_p.multiple_results = True


def launch(
    problem: Problem,
    inputs: Arrays,
    *,
    implementation: str | None = None,
    config: Mapping[str, Mapping[str, Any]] | None = None,
) -> dict[str, jax.Array]:
    """Computes `problem.outputs`. It has no derivative: each operation wraps it in a rule of its own.

    `config` is the user's whole dict, with an entry for each pass.
    """
    backend = backend_named(implementation)
    if problem.is_auxiliary:
        backend, config = backend if backend in (None, *OPERATIONS[problem.operation].kernels) else XLA, None
    call = KernelCall(
        problem, backend, checked_config(problem, config), mode.current(), current_recorder.value
    )
    if not (isinstance(problem, Composite) or problem.is_auxiliary):
        mode.announce(problem, implementation)
    operands = sharding.vary_together([inputs[name] for name in call.input_names])
    return dict(zip(problem.outputs, _bind(call, *operands), strict=True))


def plain_jax_chooser(config: Any) -> Callable[[Problem], Any]:
    """Chooses configs while tracing, for an "xla" kernel that runs outside the primitive."""
    tuning = mode.current()

    def choose_config(problem: Problem) -> Any:
        chip = describe(jax.local_devices()[0])  # A guess. A wrong one costs only speed.
        choice = choose(problem, chip, implementation=XLA.name, knobs=knobs_for(problem, config), mode=tuning)
        if current_recorder.value is not None:
            current_recorder.value.choices.append(choice)
        return choice.config

    return choose_config


def _bind(call: KernelCall, *operands: Any, **changes: Any) -> Sequence[jax.Array]:
    return kernel_p.bind(*operands, call=dataclasses.replace(call, **changes).on(operands))


def _output_types(*types: Any, call: KernelCall) -> list[jax.core.ShapedArray]:
    split = sharding.split_by_types(call, types)
    varying = frozenset().union(*(each.manual_axis_type.varying for each in types))
    manual_axis_type = jax.sharding.ManualAxisType(varying=varying)
    return [
        jax.core.ShapedArray(x.shape, x.dtype, sharding=placement, manual_axis_type=manual_axis_type)
        for x, placement in zip(call.outputs(types).values(), split.shardings(split.out_specs), strict=True)
    ]


def _map(operands: Sequence[jax.Array], axes: Sequence[int | None], *, call: KernelCall) -> Any:
    """Only notes the axis. Folding it waits until sharding has been resolved, as it may itself be sharded."""
    leading = [
        jnp.expand_dims(x, 0) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    ]
    outputs = _bind(call, *leading, mapped_axes=call.mapped_axes + 1)
    return outputs, [0] * len(outputs)


def _prune(used: Sequence[bool], equation: JaxprEqn) -> JaxprEqn:
    """Stops computing unused outputs, such as gradients that `jax.checkpoint` will compute again."""
    call = equation.params["call"]
    variables = dict(zip(call.problem.outputs, equation.outvars, strict=True))
    problem = call.problem.needing_only(frozenset(itertools.compress(variables, used)))
    if problem is call.problem:
        return equation
    pruned = {"call": dataclasses.replace(call, problem=problem)}
    return equation.replace(params=pruned, outvars=[variables[name] for name in problem.outputs])


kernel_p.def_impl(compat.eager_rule(kernel_p))
kernel_p.def_abstract_eval(_output_types)
batching.primitive_batchers[kernel_p] = _map
ad.primitive_jvps[kernel_p] = functools.partial(linear.jvp, _bind)
ad.primitive_transposes[kernel_p] = functools.partial(linear.transpose, _bind)
compat.register_pruning(kernel_p, _prune)
compat.request_devices_for_lowering(kernel_p)
# One rule for each platform, so that an export for several chooses for each of them.
for _platform in ("cpu", "cuda", "rocm", "tpu"):
    mlir.register_lowering(kernel_p, functools.partial(lower, _bind), platform=_platform)
