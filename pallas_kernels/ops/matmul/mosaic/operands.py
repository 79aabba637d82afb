"""What XLA does to the operands ahead of the kernel. For 16-bit factors with sides in eights, nothing."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.core.padding import align_rows, is_aligned, pad_to
from pallas_kernels.core.problem import Arrays, bytes_of
from pallas_kernels.core.quantized import convert, picked, repeat_along, spread
from pallas_kernels.ops.matmul import scaling
from pallas_kernels.ops.matmul.contraction import ADDENDS, ROWS_OF, factor_of, is_by_block
from pallas_kernels.ops.matmul.groups import FIRST_ROW, groups_in_use
from pallas_kernels.ops.matmul.mosaic.plan import STORABLE, MosaicPlan
from pallas_kernels.ops.matmul.problem import MatmulProblem

type Plan = MosaicPlan[Any]

_CACHE_LINE_BYTES = 128
_SECTOR_BYTES = 32
_LEAST_REUSE = 2048


def prepare(plan: Plan, inputs: Arrays) -> dict[str, jax.Array]:
    """The kernel's operands, all matrices with a batch axis, or vectors with one."""
    problem, arrays = plan.problem, _prepare(plan, inputs)
    if not (problem.ragged == "m" and problem.rhs_block and problem.m < problem.groups):
        return arrays
    # With fewer rows than groups, passes over the weights or their scales take only the groups in use.
    copied = [name for name in arrays if factor_of(name) in problem.rhs_names and _is_copied(plan, name)]
    used, places = groups_in_use(inputs["group_sizes"][0], problem.m)
    chosen = dict(inputs)
    for name in filter(lambda name: "group" in problem.labels(name), inputs):
        step = problem.rhs_block[1] if is_by_block(name) else 1
        chosen[name] = picked(jnp.take(inputs[name], used // step, axis=1, mode="clip"))
    fewer = dataclasses.replace(problem, rhs_block=(1, 1, *problem.rhs_block[2:])).with_operands(chosen)
    fewer_arrays = _prepare(dataclasses.replace(plan, problem=fewer), chosen)
    return (
        arrays
        | {name: fewer_arrays[name] for name in copied}
        | ({"places_in_use": places[None]} if copied else {})
    )


def _prepare(plan: Plan, inputs: Arrays) -> dict[str, jax.Array]:
    problem = plan.problem
    arrays = {name: _factor(plan, inputs, name) for name in ("lhs", *problem.rhs_names)}
    arrays |= {name: inputs[name] for name in ROWS_OF.values() if name in inputs}
    for name in plan.scaled_at_the_end:
        arrays[f"{name}_scale"] = _by_block(plan, inputs, f"{name}_scale")[:, 0]
    for name, dtype in plan.loaded_with_each_step.items():
        arrays[name] = _for_each_step(plan, {**inputs, name: convert(inputs[name], dtype)}, name)
    if plan.fuses_epilogue:
        for name in filter(problem.has, ADDENDS):
            x = _stacked(inputs[name].astype(auxiliary_dtype(plan, name)))
            arrays[name] = x[:, 0] if x.shape[1] == 1 else x
        for name in problem.activation.operands if problem.activation else ():
            arrays[name] = inputs[name][:, 0]
    return arrays


def auxiliary_dtype(plan: Plan, name: str) -> jnp.dtype:
    """The dtype in which the kernel reads a bias, a residual or a scale."""
    dtype = plan.problem.inputs[name].dtype
    return dtype if dtype in STORABLE else jnp.dtype(jnp.float32)


def kernel_bytes(plan: Plan) -> float:
    """The least that the kernel reads of the factors, and writes."""
    factors = [_bytes_as_read(plan, name) for name in ("lhs", *plan.problem.rhs_names)]
    return sum(factors) + sum(map(bytes_of, plan.outputs.values()))


def bytes_of_passes(plan: Plan) -> list[float]:
    """For each pass that `prepare` makes over a factor."""
    copied = [name for name in ("lhs", *plan.problem.rhs_names) if _is_copied(plan, name)]
    return [bytes_of(plan.problem.inputs[name]) + _bytes_as_read(plan, name) for name in copied]


def is_read_inside_sectors(plan: Plan, name: str) -> bool:
    """Whether the kernel gets a factor as it is stored, with rows that start inside sectors."""
    return _splits_sectors(plan, plan.problem.inputs[name]) and not _is_copied(plan, name)


def _bytes_as_read(plan: Plan, name: str) -> float:
    return bytes_of(plan.problem.inputs[name].update(dtype=plan.dtype_of(name)))


def _is_copied(plan: Plan, name: str) -> bool:
    stored = plan.problem.inputs[name]
    if is_by_block(name):
        rows = plan.problem.scale_depth(factor_of(name)) == plan.scale_depth
        is_read = plan.loaded_with_each_step.get(name) == stored.dtype and rows and is_aligned(stored)
        is_whole = stored.shape[1] == plan.problem.groups and stored.shape[-1] == plan.problem.n
        return plan.problem.rhs_transposed or not (is_read and is_whole)
    is_converted = stored.dtype != plan.dtype_of(name) or _needs_rounding(plan, name)
    return is_converted or _needs_transposing(plan, name) or not is_aligned(stored)


def _splits_sectors(plan: Plan, x: jax.Array | jax.ShapeDtypeStruct) -> bool:
    """TMA loads such rows slowly. Multicast hides that for less than a copy would cost."""
    return plan.loads_with_tma and _row_bits(x) % (8 * _SECTOR_BYTES) != 0


def _is_reused(problem: MatmulProblem, name: str) -> bool:
    rows = problem.m // problem.groups if problem.ragged == "m" else problem.m
    return (problem.n if name == "lhs" else rows) >= _LEAST_REUSE


def _row_bits(x: jax.Array | jax.ShapeDtypeStruct) -> int:
    return x.shape[-1] * jax.dtypes.itemsize_bits(x.dtype)


def _is_long(x: jax.Array | jax.ShapeDtypeStruct) -> bool:
    return _row_bits(x) > 4 * 8 * _CACHE_LINE_BYTES


def _needs_rounding(plan: Plan, name: str) -> bool:
    return plan.rounds_ahead and plan.dtype_of(name) == jnp.float32


def _needs_transposing(plan: Plan, name: str) -> bool:
    if name == "lhs":
        return plan.lhs_transposed != plan.problem.lhs_transposed
    return plan.rhs_transposed != plan.problem.rhs_transposed


def _factor(plan: Plan, inputs: Arrays, name: str) -> jax.Array:
    x, block = inputs[name], plan.problem.block(name)
    if block is not None and not plan.keeps_values(name):
        x = plan.problem.dequantized(inputs, name, plan.dtype_of(name))
    x = convert(x, plan.dtype_of(name))
    if block is not None and x.itemsize > 1 and plan.shifts_codes(name):
        x = scaling.shifted(x, spread(plan.exponent_of(inputs[f"{name}_scale"]), block, x.shape))
    if _needs_rounding(plan, name):
        # The tensor cores cut TF32 off, which would shrink every product by 0.07% on average.
        x = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=10)
    if _needs_transposing(plan, name):
        x = x.swapaxes(-1, -2)
    x = _stacked(x)
    if not (_splits_sectors(plan, x) and _is_copied(plan, name)):
        return _aligned(x)
    # Whole cache lines would bloat short rows, which matters unless the factor is small beside the result.
    return _padded(x, _CACHE_LINE_BYTES if _is_long(x) or _is_reused(plan.problem, name) else _SECTOR_BYTES)


def _stacked(x: jax.Array) -> jax.Array:
    """Groups count as more of the batch."""
    return x.reshape(-1, *x.shape[-2:])


def _aligned(x: jax.Array) -> jax.Array:
    """Pads rows that are not aligned. Long ones are padded to whole cache lines."""
    if is_aligned(x):
        return x
    return _padded(x, _CACHE_LINE_BYTES) if _is_long(x) else align_rows(x)


def _padded(x: jax.Array, unit_bytes: int) -> jax.Array:
    return pad_to(x, -1, 8 * unit_bytes // jax.dtypes.itemsize_bits(x.dtype))


def _by_block(plan: Plan, inputs: Arrays, name: str) -> jax.Array:
    """Scales or zero points as [batch, blocks of k, m or n or 1]."""
    problem, scale, block = plan.problem, inputs[name], plan.problem.block(factor_of(name))
    assert block is not None
    if scale.ndim == 4:
        groups = (1, problem.groups, *scale.shape[2:])
        scale, block = _stacked(spread(scale, block, groups)), (1, *block[2:])
    if problem.labels(name)[-1] == "k":
        scale, block = scale.swapaxes(1, 2), (block[0], block[2], block[1])
    return spread(scale, block, (*scale.shape[:2], _side(plan, name)))


def _side(plan: Plan, name: str) -> int:
    return plan.problem.m if factor_of(name) == "lhs" else plan.problem.n


def _for_each_step(plan: Plan, inputs: Arrays, name: str) -> jax.Array:
    """The same as [batch, k / `plan.scale_depth`, m or n], so that they are loaded with each step."""
    problem, scale = plan.problem, _by_block(plan, inputs, name)
    scale = jnp.broadcast_to(scale, (*scale.shape[:2], _side(plan, name)))
    depth = problem.scale_depth(factor_of(name))
    repeats = plan.scale_rows if depth is None else depth // plan.scale_depth
    scale = repeat_along(scale, 1, repeats, min(plan.scale_rows, scale.shape[1] * repeats))
    if problem.ragged is None:
        return _aligned(pad_to(scale, 1, plan.scale_rows))
    if name == "lhs_scale" and problem.ragged == "m":
        # A copy starts on 16 bytes, and a group anywhere. So each tile gets its own.
        within = jnp.arange(plan.scheduler.height, dtype=jnp.int32)[None]
        rows = plan.scheduler.tables(inputs)["tiles"][:, FIRST_ROW, None] + within
        return jnp.take(scale, rows.ravel(), axis=2, mode="clip")
    return _aligned(scale)  # Padding would copy those of every group. Past their end, loads give zeros.
