"""Products in plain JAX, which XLA hands to the vendor's library. It takes every problem."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.core.backend import XLA
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.kernel import Kernel, Priority
from pallas_kernels.core.mesh import left_to_compiler
from pallas_kernels.core.problem import Arrays
from pallas_kernels.core.quantized import convert, spread
from pallas_kernels.ops.matmul import epilogue, ragged, scaling, xla_groups
from pallas_kernels.ops.matmul.contraction import GROUPING
from pallas_kernels.ops.matmul.flat import run_flat
from pallas_kernels.ops.matmul.library import dequantizes_first, is_second_term
from pallas_kernels.ops.matmul.problem import MatmulProblem
from pallas_kernels.ops.matmul.product import is_float8


@dataclasses.dataclass(frozen=True)
class XlaConfig:
    """XLA tunes its own products."""


class XlaMatmul(Kernel[MatmulProblem, XlaConfig]):
    name = "xla/XlaMatmul"
    backend = XLA
    is_library = True

    def priority(self, problem: MatmulProblem, chip: Chip) -> Priority:
        # On a GPU, XLA multiplies every row by every group's matrix, or launches each group's product apart.
        is_slow = problem.ragged is not None and chip.is_gpu
        return (
            Priority.FALLBACK
            if is_slow or (problem.reproducible and chip.platform != "cpu")
            else Priority.LIBRARY
        )

    def refusal(self, problem: MatmulProblem, chip: Chip) -> str | None:
        return "reproducible=True needs fixed sizes" if problem.reproducible and problem.is_symbolic else None

    def configs(self, problem: MatmulProblem, chip: Chip) -> Sequence[XlaConfig]:
        return [XlaConfig()]

    def run(self, problem: MatmulProblem, config: XlaConfig, chip: Chip, inputs: Arrays) -> Arrays:
        if (problem.reproducible and 0 not in problem.sizes.values()) or xla_groups.is_faster(problem, chip):
            return run_flat(problem, inputs, functools.partial(xla_groups.compute, compute))
        return run_flat(problem, inputs, compute)


KERNEL = XlaMatmul()


def compute(problem: MatmulProblem, inputs: Arrays) -> Arrays:
    products = [product(problem, inputs, name) for name in problem.rhs_names]
    return epilogue.finish_whole(problem, products, inputs)


def product(problem: MatmulProblem, inputs: Arrays, rhs_name: str, out_sharding: Any = None) -> jax.Array:
    """lhs times one rhs, with the scales applied. Its axes need not be flat."""
    (lhs, lhs_scale), (rhs, rhs_scale) = (_factor(problem, inputs, name) for name in ("lhs", rhs_name))
    # Asking for the result's own dtype gives the very call that `jnp.matmul` makes.
    is_dequantized = lhs_scale is None and rhs_scale is None and problem.out_dtype == problem.kept_dtype
    has_no_scales = is_dequantized or not problem.is_quantized
    is_bare = has_no_scales and (not problem.has_epilogue or is_second_term(problem))
    dtype = problem.out_dtype if is_bare else problem.accumulator_dtype
    are_float8 = is_float8(lhs.dtype) and is_float8(rhs.dtype)
    if are_float8 and not problem.fast_accumulation:
        # The cast is exact, and keeps XLA's own kernels off the FP8 tensor cores. XLA may undo it for cuBLAS,
        # which accumulates fast at the default precision.
        problem = dataclasses.replace(problem, precision=problem.precision or lax.Precision.HIGHEST)
        lhs, rhs = lhs.astype(jnp.bfloat16), rhs.astype(jnp.bfloat16)
        dtype = dtype if dtype == jnp.bfloat16 else problem.accumulator_dtype
    elif problem.sums_integers and not problem.ragged:
        problem, dtype = dataclasses.replace(problem, precision=None), jnp.dtype(jnp.int32)
    elif problem.is_quantized and not are_float8:
        lhs, rhs = convert(lhs, problem.kept_dtype), convert(rhs, problem.kept_dtype)
    if problem.ragged:
        by_groups = functools.partial(_ragged_product, problem, dtype=dtype)
        placement = out_sharding or jax.typeof(lhs).sharding.update(spec=jax.P())
        result = left_to_compiler(
            by_groups, placement, lhs, rhs, *(inputs[x] for x in GROUPING if x in inputs)
        )
    else:
        result = _dense_product(problem, lhs, rhs, dtype, out_sharding)
    scales = [x.astype(problem.accumulator_dtype) for x in (lhs_scale, rhs_scale) if x is not None]
    return scaling.scaled(result.astype(scales[0].dtype), scales) if scales else result


def _factor(problem: MatmulProblem, inputs: Arrays, name: str) -> tuple[jax.Array, jax.Array | None]:
    """The factor, and the scale of the result if that can wait: it costs less there, and rounds nothing."""
    values, block, labels = inputs[name], problem.block(name), problem.labels(name)
    if block is None:
        return values, None
    if not _scale_can_wait(problem, name):
        return problem.dequantized(inputs, name, problem.kept_dtype), None
    scale = spread(inputs[f"{name}_scale"], block, values.shape)
    if problem.may_leave_range(name, functools.partial(_scale_can_wait, problem)):
        exponent = scaling.exponent_of(scale)
        values = scaling.shifted(convert(values, problem.kept_dtype), exponent)
        scale = scaling.shifted(scale.astype(problem.accumulator_dtype), -exponent)
    scale = scale.squeeze([axis for axis, label in enumerate(labels) if label not in problem.out_axes])
    places = [problem.out_axes.index(label) for label in labels if label in problem.out_axes]
    scale = scale.transpose(sorted(range(len(places)), key=places.__getitem__))
    return values, jnp.expand_dims(scale, [i for i in range(len(problem.out_axes)) if i not in places])


def _scale_can_wait(problem: MatmulProblem, name: str) -> bool:
    if problem.block(name) is None or problem.ragged or problem.has(f"{name}_zero"):
        return False
    if dequantizes_first(problem):
        return False
    sizes = zip(problem.labels(name), problem.inputs[f"{name}_scale"].shape, strict=True)
    return all(size == 1 for label, size in sizes if label not in problem.out_axes)


def _dense_product(
    problem: MatmulProblem, lhs: jax.Array, rhs: jax.Array, dtype: jnp.dtype, out_sharding: Any
) -> jax.Array:
    lhs_axes, rhs_axes, out_axes = problem.lhs_axes, problem.rhs_axes, problem.out_axes
    # A factor that the whole batch shares loses that axis rather than being copied along it.
    if rhs.shape[0] == 1:
        rhs, rhs_axes = rhs[0], rhs_axes[1:]
    elif lhs.shape[0] == 1:
        lhs, lhs_axes = lhs[0], lhs_axes[1:]
    shared = [label for label in lhs_axes if label in rhs_axes]
    summed, batched = [x for x in shared if x not in out_axes], [x for x in shared if x in out_axes]
    numbers = [([lhs_axes.index(x) for x in xs], [rhs_axes.index(x) for x in xs]) for xs in (summed, batched)]
    order = [*batched, *(label for label in (*lhs_axes, *rhs_axes) if label not in shared)]
    if out_sharding is not None:
        spec = dict(zip(out_axes, out_sharding.spec, strict=False))
        out_sharding = out_sharding.update(spec=jax.P(*(spec.get(label) for label in order)))
    precision = problem.precision or lax.Precision.DEFAULT
    result = lax.dot_general(lhs, rhs, (numbers[0], numbers[1]), precision, dtype, out_sharding=out_sharding)
    result = result.transpose([order.index(label) for label in out_axes])
    return jnp.broadcast_to(result, problem.outputs["out"].shape)


def _ragged_product(problem: MatmulProblem, *operands: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Of the factors, the groups' sizes, and any start."""
    if problem.ragged_role == "m":
        axes = ("km" if problem.lhs_transposed else "mk", "gnk" if problem.rhs_transposed else "gkn", "mn")
    else:  # The rows that the groups share out are summed over.
        axes = ("mk" if problem.lhs_transposed else "km", "nm" if problem.rhs_transposed else "mn", "gkn")
    precision = problem.precision or lax.Precision.DEFAULT

    def one(operands: Sequence[jax.Array]) -> jax.Array:
        lhs, rhs, sizes, *start = operands

        def rolled(x: jax.Array, names: str, sign: int) -> jax.Array:
            """The rows before the first group go past the last, where they count for nothing."""
            return jnp.roll(x, sign * start[0], names.index("m")) if start and "m" in names else x

        factors = rolled(lhs, axes[0], -1), rolled(rhs, axes[1], -1)
        return rolled(
            ragged.product(*factors, sizes, axes=axes, precision=precision, dtype=dtype), axes[2], 1
        )

    if problem.batch == 1:
        return one([x[0] for x in operands])[None]
    return lax.map(one, [jnp.broadcast_to(x, (problem.batch, *x.shape[1:])) for x in operands])
