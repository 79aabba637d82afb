"""The public products. Each checks its arguments as JAX's own does, and labels the axes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels.core.problem import is_symbolic
from pallas_kernels.core.quantized import Quantized
from pallas_kernels.dispatch.sharding import gathered
from pallas_kernels.ops.matmul.call import Factor, Options, as_operand, check_gate, evaluate, result_type
from pallas_kernels.ops.matmul.contraction import Labels
from pallas_kernels.ops.matmul.groups import checked_offset, cut_to, held_groups

type Config = Mapping[str, Mapping[str, Any]]


def matmul(
    a: ArrayLike | Quantized,
    b: ArrayLike | Quantized,
    *,
    bias: ArrayLike | None = None,
    activation: Callable[[jax.Array], jax.Array] | None = None,
    residual: ArrayLike | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    reduction_order: Any = None,
    compute_dtype: DTypeLike | None = None,
    reproducible: bool = False,
    forward_mode: bool = False,
    implementation: str | None = None,
    config: Config | None = None,
) -> jax.Array:
    """`activation(a @ b + bias) + residual` in one kernel, all computed in float32 and rounded once.

    Args:
        a: [..., m, k], or a vector [k].
        b: [..., k, n], or a vector [k]. Leading axes broadcast as in `jnp.matmul`.
        bias: broadcasts to the result; usually [n].
        activation: any elementwise JAX function. One that is not elementwise runs after the kernel.
        residual: broadcasts to the result.
        precision: as in `jnp.matmul`.
        preferred_element_type: the result's dtype. By default it is that of `a @ b`; with one `Quantized`
            operand that of the other, and with two bfloat16.
        out_sharding: as in `jnp.matmul`.
        reduction_order: None or "unordered", as XLA takes it. Both leave the order of the sum open.
        compute_dtype: a and b, and cotangents, are rounded to it inside the call: bfloat16, float16, float32,
            or float8_e4m3fn with a scale for each block. The result and the gradients keep their dtypes.
        reproducible: a row's result depends neither on the other rows, nor on their number, nor on tuning.
        forward_mode: makes `jax.jvp` work. The epilogue then runs after the kernel, on the rounded product.
        implementation: "hopper", "ampere", "triton", "tpu" or "xla". None picks one for the device.
        config: knobs by pass ("forward", "lhs_gradient", "rhs_gradient"), as `explain` prints them.
    """
    options = Options(
        precision,
        preferred_element_type,
        out_sharding,
        implementation,
        config,
        reduction_order,
        compute_dtype,
        reproducible,
        forward_mode,
    )
    lhs, rhs = as_operand("a", a), as_operand("b", b)
    result = result_type(jnp.matmul, lhs, rhs, options)
    lhs_axes, rhs_axes, out_axes = _matmul_labels(lhs.shape, rhs.shape)
    factors = {"lhs": Factor(lhs, lhs_axes), "rhs": Factor(rhs, rhs_axes)}
    return evaluate(factors, out_axes, result, options, bias=bias, activation=activation, residual=residual)


def gated_matmul(
    x: ArrayLike | Quantized,
    w_gate: ArrayLike | Quantized,
    w_up: ArrayLike | Quantized,
    *,
    activation: Callable[[jax.Array], jax.Array] = jax.nn.silu,
    gate_fn: Callable[[jax.Array, jax.Array], jax.Array] | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    reduction_order: Any = None,
    compute_dtype: DTypeLike | None = None,
    reproducible: bool = False,
    forward_mode: bool = False,
    implementation: str | None = None,
    config: Config | None = None,
) -> jax.Array:
    """`activation(x @ w_gate) * (x @ w_up)` in one kernel: SwiGLU by default, GeGLU with `jax.nn.gelu`.

    With `gate_fn` it is `gate_fn(x @ w_gate, x @ w_up)`. The two weights have the same shape and dtype, and
    the same blocks if they are `Quantized`. The other arguments are those of `matmul`.
    """
    options = Options(
        precision,
        preferred_element_type,
        out_sharding,
        implementation,
        config,
        reduction_order,
        compute_dtype,
        reproducible,
        forward_mode,
    )
    lhs, gate, up = as_operand("x", x), as_operand("w_gate", w_gate), as_operand("w_up", w_up)
    check_gate(gate, up, activation, gate_fn)
    result = result_type(jnp.matmul, lhs, gate, options)
    lhs_axes, rhs_axes, out_axes = _matmul_labels(lhs.shape, gate.shape)
    factors = {"lhs": Factor(lhs, lhs_axes), "rhs": Factor(gate, rhs_axes), "up": Factor(up, rhs_axes)}
    return evaluate(factors, out_axes, result, options, activation=activation, gate_fn=gate_fn)


def dot_general(
    lhs: ArrayLike | Quantized,
    rhs: ArrayLike | Quantized,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
    reduction_order: Any = None,
    compute_dtype: DTypeLike | None = None,
    reproducible: bool = False,
    forward_mode: bool = False,
    implementation: str | None = None,
    config: Config | None = None,
) -> jax.Array:
    """A drop-in for `jax.lax.dot_general`, as in `nnx.Linear(..., dot_general=pk.dot_general)`.

    Either operand may be stored transposed at no cost. The other arguments are those of `matmul`.
    """
    options = Options(
        precision,
        preferred_element_type,
        out_sharding,
        implementation,
        config,
        reduction_order,
        compute_dtype,
        reproducible,
        forward_mode,
    )
    left, right = as_operand("lhs", lhs), as_operand("rhs", rhs)
    reference = functools.partial(lax.dot_general, dimension_numbers=dimension_numbers)
    result = result_type(reference, left, right, options)
    lhs_axes, rhs_axes, out_axes = dot_labels(left.ndim, right.ndim, dimension_numbers)
    factors = {"lhs": Factor(left, lhs_axes), "rhs": Factor(right, rhs_axes)}
    return evaluate(factors, out_axes, result, options)


def ragged_dot(
    lhs: ArrayLike | Quantized,
    rhs: ArrayLike | Quantized,
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: Any = None,
    *,
    reduction_order: Any = None,
    compute_dtype: DTypeLike | None = None,
    reproducible: bool = False,
    forward_mode: bool = False,
    implementation: str | None = None,
    config: Config | None = None,
) -> jax.Array:
    """Multiplies each group of consecutive rows by its own matrix, as `jax.lax.ragged_dot` does.

    Args:
        lhs: [m, k], sorted by group.
        rhs: [groups, k, n].
        group_sizes: [groups] integers, which may be traced or zero. Rows past the last group give zeros.
            A negative size counts as zero, and groups are cut off at row m.
        group_offset: an integer, which may be traced. With it, `rhs` holds only the groups from this one on,
            `group_sizes` still lists all, and the rows of the others give zeros.

    The other arguments are those of `matmul`.
    """
    options = Options(
        precision,
        preferred_element_type,
        out_sharding,
        implementation,
        config,
        reduction_order,
        compute_dtype,
        reproducible,
        forward_mode,
    )
    left, right = as_operand("lhs", lhs), as_operand("rhs", rhs)
    if left.ndim != 2 or right.ndim != 3 or left.shape[1] != right.shape[1]:
        raise ValueError(
            f"lhs must be [m, k] and rhs [groups, k, n], but they are {left.shape} and {right.shape}."
        )
    grouping = _grouping(jnp.asarray(group_sizes), group_offset, right.shape[0], left.shape[0])
    result = result_type(lambda a, b, **given: lax.dot(a, b.sum(0, b.dtype), **given), left, right, options)
    factors = {"lhs": Factor(left, ("m", "k")), "rhs": Factor(right, ("group", "k", "n"))}
    return evaluate(factors, ("m", "n"), result, options, grouping=grouping)


def _grouping(sizes: jax.Array, offset: ArrayLike | None, groups: int, rows: int) -> dict[str, jax.Array]:
    if sizes.ndim != 1 or (offset is None and sizes.shape != (groups,)):
        raise ValueError(f"group_sizes has shape {sizes.shape}, but rhs has {groups} groups.")
    if is_symbolic(*sizes.shape):
        raise TypeError(f"The number of groups must be fixed, as in JAX, but is symbolic: {sizes.shape[0]}.")
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(f"group_sizes must be integers, not {sizes.dtype}.")
    if offset is None:
        return {"group_sizes": cut_to(sizes, rows)}
    first = checked_offset(offset)
    if (end := groups + (first if isinstance(first, int) else 0)) > len(sizes):
        raise ValueError(
            f"rhs holds groups up to number {end - 1}, but group_sizes has only {len(sizes)}. With a "
            "group_offset it lists all groups, not only those of rhs."
        )
    return held_groups(cut_to(gathered(sizes, [0]), rows), first, groups)


def _matmul_labels(a: Sequence[int], b: Sequence[int]) -> tuple[list[str | None], list[str | None], Labels]:
    """Labels for the axes of a, b and a @ b. An axis that is broadcast has none, so it is never copied."""
    rank = max(len(a), len(b), 2) - 2
    leading = [f"b{i}" for i in range(rank)]
    full = jnp.broadcast_shapes(tuple(a[:-2]), tuple(b[:-2]))

    def batch_labels(shape: Sequence[int]) -> list[str | None]:
        first = rank - len(shape[:-2])
        return [leading[i] if size == full[i] else None for i, size in enumerate(shape[:-2], first)]

    rows, columns = ["m"] * (len(a) > 1), ["n"] * (len(b) > 1)
    return [*batch_labels(a), *rows, "k"], [*batch_labels(b), "k", *columns], (*leading, *rows, *columns)


def dot_labels(
    lhs_rank: int, rhs_rank: int, numbers: lax.DotDimensionNumbers
) -> tuple[Labels, Labels, Labels]:
    """Labels for the axes of a `dot_general`'s lhs, rhs and result."""
    summed, batch = numbers

    def labels(side: int, rank: int, free: str) -> Labels:
        named = {int(axis): f"k{i}" for i, axis in enumerate(summed[side])}
        named |= {int(axis): f"b{i}" for i, axis in enumerate(batch[side])}
        return tuple(named.get(axis, f"{free}{axis}") for axis in range(rank))

    lhs, rhs = labels(0, lhs_rank, "m"), labels(1, rhs_rank, "n")
    return lhs, rhs, (*(lhs[axis] for axis in batch[0]), *(x for x in (*lhs, *rhs) if x[0] in "mn"))
