"""A factor's FP8 copies, from one pass over it where its blocks are whole."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from jax import lax

from pallas_kernels.core.problem import Arrays, Problem, describe_operands, is_symbolic
from pallas_kernels.core.quantized import Quantized, largest_magnitudes
from pallas_kernels.ops.matmul.float8.problem import BLOCK, Float8Cast, widened
from pallas_kernels.ops.matmul.float8.scales import DTYPE, magnitudes, scale_and_inverse


@dataclasses.dataclass(frozen=True)
class Copy:
    """How one product reads the factor."""

    block: tuple[int, ...]
    minor_axes: tuple[int, ...]
    """Those that it wants last in memory: FP8 tensor cores need the summed ones there."""


def cast(
    x: jax.Array, copies: Sequence[Copy], launch: Callable[[Problem, Arrays], Arrays] | None
) -> list[Quantized]:
    """Each has the axes of `x`, whatever its layout. Without `launch`, it is all plain JAX."""
    x = _first_order_only(x)
    kinds = [_kind(x, copy) for copy in copies]
    if launch is None or None in kinds or not _has_whole_blocks(x):
        return list(map(functools.partial(_in_passes, widened(x)), copies))
    *leading, rows, columns = x.shape
    sharding = jax.typeof(x).sharding
    *of_leading, of_rows, of_columns = sharding.spec.partitions

    def reshaped(array: jax.Array, shape: Sequence[int], *spec: Any) -> jax.Array:
        placement = sharding.update(spec=jax.P(*of_leading, *spec)) if sharding.mesh.explicit_axes else None
        return array.reshape(shape, out_sharding=placement)

    blocked = (*leading, rows // BLOCK, BLOCK, columns // BLOCK, BLOCK)
    inputs = {"x": reshaped(x, blocked, of_rows, None, of_columns, None)}
    problem = Float8Cast(
        operands=describe_operands(inputs),
        inner_axes=max(len(copy.minor_axes) for copy in copies) - 1,
        is_square=copies[0].block[-2:] == (BLOCK, BLOCK),
        copies=tuple(sorted(set(filter(None, kinds)))),
    )
    outputs = launch(problem, inputs)

    def result(kind: Any, copy: Copy) -> Quantized:
        back = np.argsort(problem.order(kind))
        scale = outputs[f"{kind}_scale"][..., None].transpose(back)
        scale = scale[..., :1, :, :1] if problem.is_square else scale
        counts = [size // step for size, step in zip(x.shape, copy.block, strict=True)]
        values = reshaped(outputs[kind].transpose(back), x.shape, of_rows, of_columns)
        return Quantized(values, reshaped(scale, counts, of_rows, of_columns), copy.block)

    return list(itertools.starmap(result, zip(kinds, copies, strict=True)))


def _kind(x: jax.Array, copy: Copy) -> str | None:
    """Which output of `Float8Cast` it is, if any."""
    last, minor = x.ndim - 1, copy.minor_axes
    if x.ndim < 2 or not minor or BLOCK in copy.block[:-2] or copy.block[minor[-1]] != BLOCK:
        return None
    return (
        "rows" if minor == (last,) else "columns" if minor == tuple(range(last - len(minor), last)) else None
    )


def _has_whole_blocks(x: jax.Array) -> bool:
    if is_symbolic(*x.shape) or x.size == 0 or x.dtype.itemsize not in (2, 4):
        return False
    return all(size % BLOCK == 0 for size in jax.typeof(x).sharding.shard_shape(x.shape)[-2:])


def _in_passes(x: jax.Array, copy: Copy) -> Quantized:
    scale, inverse = scale_and_inverse(magnitudes(largest_magnitudes(x, copy.block)))
    values = Quantized(x, lax.optimization_barrier(inverse), copy.block).dequantize(DTYPE)
    order = sorted(range(x.ndim), key=copy.minor_axes.__contains__)
    # Without the barrier XLA may skip the rounding.
    return Quantized(
        lax.optimization_barrier(values.transpose(order)).transpose(np.argsort(order)), scale, copy.block
    )


@jax.custom_jvp
def _first_order_only(x: jax.Array) -> jax.Array:
    return x


@_first_order_only.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> NoReturn:
    raise TypeError("A product with an 8-bit compute_dtype has no second derivative. Pass a wider one.")
