"""The primitive's lowering: peel off the mesh, fold the mapped axes, and only then choose a kernel."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from pallas_kernels.core import compat
from pallas_kernels.core.backend import XLA
from pallas_kernels.core.chip import Chip, describe, unknown
from pallas_kernels.core.compilation import plain_settings
from pallas_kernels.core.composite import Composite, Device
from pallas_kernels.core.kernel import Kernel
from pallas_kernels.core.mesh import mesh_of
from pallas_kernels.core.notices import warn_once
from pallas_kernels.core.problem import Arrays, Problem, is_symbolic
from pallas_kernels.dispatch import counting, sharding, standalone
from pallas_kernels.dispatch.call import KernelCall
from pallas_kernels.dispatch.choice import choose
from pallas_kernels.dispatch.folding import run_mapped, run_under_vmap
from pallas_kernels.dispatch.instance import KernelInstance
from pallas_kernels.dispatch.partitioning import over_automatic_axes


def run_kernel[P: Problem, C](
    kernel: Kernel[P, C], problem: P, config: C, chip: Chip, inputs: Arrays, *, compile_ahead: bool = False
) -> Arrays:
    """Traces exactly this kernel and config, for one device."""
    if reason := kernel.slow_path(problem):  # Here, since a cached kernel is not traced.
        warn_once(f"{kernel.implementation!r} {reason}.")
    instance = KernelInstance(kernel, problem, config, chip)
    if kernel.backend.lowers_without_device and not chip.interpreted:
        return standalone.launch(instance, inputs, compile_ahead=compile_ahead)
    return instance.trace(inputs)


def lower(bind: Callable[..., Any], ctx: mlir.LoweringRuleContext, *values: Any, call: KernelCall) -> Any:
    """`bind(call, *operands)` binds the primitive again, so that this rule runs for the per-device call."""
    mesh, chip = mesh_of(ctx.avals_in), _chip(ctx)
    if call.recorder is not None and call.site is None:
        call = dataclasses.replace(call, site=counting.site(call, ctx.avals_in))
    if mesh.empty:
        return _lower_without_explicit_axes(bind, ctx, values, call, chip)
    # JAX cannot fill in symbolic sizes inside a `shard_map`.
    is_fixed = not any(is_symbolic(*getattr(each, "shape", ())) for each in ctx.avals_in)
    if mesh.explicit_axes and not mesh.auto_axes and is_fixed:
        again = functools.partial(bind, call)
        return _emit(ctx, functools.partial(sharding.over_explicit_axes, call, again), values)

    # On a mixed mesh, types show only the explicit part of a sharding. The compiler sees all of it.
    mesh = sharding.with_axis_types(mesh, AxisType.Auto)
    unstated = NamedSharding(mesh, PartitionSpec())
    ctx = ctx.replace(avals_in=[each.update(sharding=unstated) for each in ctx.avals_in])
    with jax.sharding.use_abstract_mesh(mesh):
        return _lower_without_explicit_axes(bind, ctx, values, call, chip)


def _lower_without_explicit_axes(
    bind: Callable[..., Any],
    ctx: mlir.LoweringRuleContext,
    values: Sequence[Any],
    call: KernelCall,
    chip: Chip,
) -> Any:
    again = functools.partial(bind, call)
    if not _is_per_device(ctx):
        ctx = _with_mesh(ctx)
        unsupported_reason = _why_not_partitioned(ctx, call, chip)
        if unsupported_reason is None:
            if call.recorder is not None:
                call.recorder.needs_compiling = True
            in_compiler = functools.partial(bind, dataclasses.replace(call, compiles_ahead=False))
            return _emit(ctx, functools.partial(over_automatic_axes, call, in_compiler), values)
        if call.backend not in (None, XLA):
            warn_once(f"{call.problem.operation} gathers its operands on every device: {unsupported_reason}")
            return _emit(ctx, functools.partial(sharding.on_every_device, again, _mesh(ctx)), values)
        if call.backend is None and chip.kind and chip.platform != "cpu":
            warn_once(f"{call.problem.operation} falls back to the slower {XLA.name!r}: {unsupported_reason}")
        call = dataclasses.replace(call, backend=XLA)
    with plain_settings(call.problem, call.mapped_shape(ctx.avals_in)):
        run = _on_one_device if call.recorder is None else _recorded
        return _emit(ctx, functools.partial(run, call, chip), values)


def _recorded(call: KernelCall, chip: Chip, *operands: jax.Array) -> Any:
    assert call.recorder is not None
    run = functools.partial(_on_one_device, call, chip)
    call.recorder.by_site[call.site], outputs = counting.marks(run, *operands)
    return outputs


def _on_one_device(call: KernelCall, chip: Chip, *operands: jax.Array) -> list[jax.Array]:
    inputs, mapped_shape = call.name_inputs(operands), call.mapped_shape(operands)
    can_fold = not (call.problem.is_symbolic or is_symbolic(*mapped_shape))  # Folding compares sizes.
    implementation = call.backend.name if call.backend else None
    options: dict[str, Any] = {"implementation": implementation, "mode": call.mode}
    options |= {"pins_any_pass": bool(call.config), "mapped_shape": () if can_fold else mapped_shape}

    def run(problem: Problem, inputs: Arrays) -> Arrays:
        choice = choose(problem, chip, knobs=dict(call.config).get(problem.pass_name, ()), **options)
        if call.recorder is not None:
            call.recorder.choices.append(choice)
            zeros = {name: jnp.zeros(x.shape, x.dtype) for name, x in problem.outputs.items()}
            return counting.mark(zeros, len(call.recorder.choices) - 1)
        with jax.named_scope(f"{choice.kernel.implementation}_{problem.operation}_{problem.pass_name}"):
            return run_kernel(
                choice.kernel, problem, choice.config, choice.chip, inputs, compile_ahead=call.compiles_ahead
            )

    def run_share(problem: Problem, inputs: Arrays) -> Arrays:
        if isinstance(problem, Composite):
            return problem.compose(inputs, Device(chip, run, call.contracted_over))
        if not call.contracted_over:
            return run(problem, inputs)
        return problem.around_sum(inputs, run, lambda x: jax.lax.psum(x, call.contracted_over))

    over_axes = run_mapped if can_fold else run_under_vmap
    outputs = over_axes(run_share, call.problem, inputs, mapped_shape)
    return [outputs[name] for name in call.problem.outputs]


def _emit(ctx: mlir.LoweringRuleContext, fn: Callable[..., Any], values: Sequence[Any]) -> Any:
    """Lowers `fn` in the primitive's place. Which axes a value varies over was settled while tracing."""
    invariant = jax.sharding.ManualAxisType()
    ctx = ctx.replace(avals_in=[each.update(manual_axis_type=invariant) for each in ctx.avals_in])
    with compat.unchecked_varying_axes():
        return mlir.lower_fun(fn, multiple_results=True)(ctx, *values)


def _is_per_device(ctx: mlir.LoweringRuleContext) -> bool:
    context: Any = ctx.module_context.axis_context
    if hasattr(context, "manual_axes"):
        return set(context.manual_axes) == set(context.mesh.axis_names)
    return getattr(context, "num_devices", 1) == 1


def _with_mesh(ctx: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
    """Under `jax.set_mesh`, a program that shards no array has all the devices, but JAX gives it no mesh."""
    context: Any = ctx.module_context.axis_context
    if hasattr(context, "manual_axes") or context.abstract_mesh is not None:
        return ctx
    mesh = mesh_of(ctx.avals_in)
    context = dataclasses.replace(context, abstract_mesh=None if mesh.empty else mesh)
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=context))


def _mesh(ctx: mlir.LoweringRuleContext) -> Any:
    context: Any = ctx.module_context.axis_context
    mesh = mesh_of(ctx.avals_in)
    return context.abstract_mesh if mesh.empty else mesh


def _why_not_partitioned(ctx: mlir.LoweringRuleContext, call: KernelCall, chip: Chip) -> str | None:
    """Why `custom_partitioning` cannot split the call over automatic mesh axes."""
    context: Any = ctx.module_context.axis_context
    if hasattr(context, "manual_axes"):
        place = "inside a partly manual shard_map"
    elif ctx.module_context.lowering_parameters.for_export or context.device_assignment is None:
        place = "in a program without concrete devices"
    elif chip.platform == "tpu":
        place = "on a TPU"
    elif chip.platform == "cpu" and call.backend and call.backend.interpret_target:
        place = "in the interpreter"
    else:
        return None
    return f"JAX cannot split a kernel over automatic mesh axes {place}. Use explicit axes or shard_map."


def _chip(ctx: mlir.LoweringRuleContext) -> Chip:
    """The chip that the program is lowered for, which need not be one of this machine's."""
    (platform,) = ctx.platforms or ctx.module_context.platforms
    context: Any = ctx.module_context.axis_context
    mesh = getattr(context, "mesh", None)
    if isinstance(mesh, jax.sharding.Mesh):
        concrete = mesh.devices.flat[0]
    else:
        concrete = (getattr(context, "device_assignment", None) or [None])[0]
    if ctx.module_context.lowering_parameters.for_export:
        concrete = None  # The exporting machine says nothing about where the program will run.
    abstract = mesh_of(ctx.avals_in).abstract_device or jax.sharding.get_abstract_mesh().abstract_device
    if concrete is not None and abstract is not None and concrete.device_kind != abstract.device_kind:
        concrete = None if describe(abstract).platform == platform else concrete
    devices = (concrete, abstract, jax.sharding.get_abstract_mesh().abstract_device)
    chips = (describe(device) for device in devices if device is not None)
    return next((chip for chip in chips if chip.platform == platform), unknown(platform))
