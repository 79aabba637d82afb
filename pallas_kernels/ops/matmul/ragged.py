"""XLA's ragged product, under every transformation.

JAX's own refuses `vmap` unless it maps all three operands, and so refuses `jacrev` and `hessian` too.
Operands are named by their axes: the groups `g` share out the rows `m`, as in "mk" times "gkn" gives "mn".
Axes that `vmap` adds come before those, in every operand.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from pallas_kernels.core import compat
from pallas_kernels.dispatch.sharding import vary_together

type Axes = tuple[str, str, str]
"""Of lhs, rhs and the result, which has any groups first and then lhs's axis. Only rhs may have groups."""

ragged_p = Primitive("ragged_product")


def product(
    lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, *, axes: Axes, precision: Any, dtype: jnp.dtype
) -> jax.Array:
    return ragged_p.bind(*vary_together((lhs, rhs, sizes)), axes=axes, precision=precision, dtype=dtype)


def dimension_numbers(axes: Axes, mapped_axes: int) -> lax.RaggedDotDimensionNumbers:
    (summed,) = set(axes[0]) & set(axes[1])
    lhs, rhs = ({name: place for place, name in enumerate(names, mapped_axes)} for names in axes[:2])
    mapped = list(range(mapped_axes))
    return lax.RaggedDotDimensionNumbers(
        (([lhs[summed]], [rhs[summed]]), (mapped, mapped)),
        lhs_ragged_dimensions=[lhs["m"]],
        rhs_group_dimensions=[rhs["g"]] if "g" in rhs else [],
    )


def _by_xla(
    lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, *, axes: Axes, precision: Any, dtype: jnp.dtype
) -> jax.Array:
    mapped, mapped_axes = sizes.shape[:-1], sizes.ndim - 1
    if mapped_axes > 1:  # JAX 0.11.2 may reverse the order of several.
        merged = (lax.collapse(x, 0, mapped_axes) for x in (lhs, rhs, sizes))
        out = _by_xla(*merged, axes=axes, precision=precision, dtype=dtype)
        return out.reshape(*mapped, *out.shape[1:])
    out = lax.ragged_dot_general(lhs, rhs, sizes, dimension_numbers(axes, mapped_axes), precision, dtype)
    return jnp.moveaxis(out, 0, mapped_axes) if "g" in axes[2] else out


def _by_selection(
    lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, *, axes: Axes, precision: Any, dtype: jnp.dtype
) -> jax.Array:
    """Every row times every group, as XLA does it except on a TPU. But XLA multiplies by zeros, and so
    spreads one group's NaN to all."""
    if sizes.ndim > 1:
        return jax.vmap(functools.partial(_by_selection, axes=axes, precision=precision, dtype=dtype))(
            lhs, rhs, sizes
        )
    ends = jnp.cumsum(sizes)[:, None]
    rows = lax.broadcasted_iota(sizes.dtype, (1, lhs.shape[axes[0].index("m")]), 1)
    is_own = (ends - sizes[:, None] <= rows) & (rows < ends)

    def own(x: jax.Array, names: str) -> jax.Array:
        """`x` has an axis for the groups before these."""
        return jnp.where(jnp.expand_dims(is_own, 2 - names.index("m")), x, jnp.zeros((), x.dtype))

    (summed,) = set(axes[0]) & set(axes[1])
    if summed == "m":
        numbers = ([1 + axes[0].index("m")], [1 + axes[1].index("m")]), ([0], [0])
        return lax.dot_general(own(lhs[None], axes[0]), own(rhs[None], axes[1]), numbers, precision, dtype)
    numbers = ([axes[0].index(summed)], [axes[1].index(summed)]), ([], [])
    every = lax.dot_general(lhs, rhs, numbers, precision, dtype).swapaxes(0, 1)
    return own(every, "mn").sum(0, dtype)


def _result_type(lhs: Any, rhs: Any, sizes: Any, *, axes: Axes, precision: Any, dtype: jnp.dtype) -> Any:
    mapped = sizes.shape[:-1]
    own = (length for x in (lhs, rhs, sizes) for length in x.shape[len(mapped) :])
    lengths = dict(zip(f"{axes[0]}{axes[1]}g", own, strict=True))
    shape = (*mapped, *(lengths[axis] for axis in axes[2]))
    return lhs.update(shape=shape, dtype=dtype, weak_type=False, sharding=lhs.sharding.update(spec=jax.P()))


def _transpose(
    cotangent: Any, lhs: Any, rhs: Any, sizes: jax.Array, *, axes: Axes, precision: Any, dtype: jnp.dtype
) -> list[jax.Array | None]:
    """The cotangent of either factor is the product of the result's and the other factor."""
    side = int(ad.is_undefined_primal(rhs))
    factors, wanted = (lhs, rhs), axes[side]
    pairs = [(ad.instantiate_zeros(cotangent), axes[2]), (factors[1 - side], axes[1 - side])]
    (left, left_axes), (right, right_axes) = sorted(pairs, key=lambda pair: wanted[-1] in pair[1])
    found = product(
        left, right, sizes, axes=(left_axes, right_axes, wanted), precision=precision, dtype=dtype
    )
    return [found.astype(factors[side].aval.dtype) if index == side else None for index in range(3)]


def _map(operands: Sequence[jax.Array], axes_in: Sequence[int | None], **options: Any) -> Any:
    pairs = list(zip(operands, axes_in, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    leading = (lax.broadcast(x, (size,)) if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs)
    return product(*leading, **options), 0


ragged_p.def_impl(compat.eager_rule(ragged_p))
ragged_p.def_abstract_eval(_result_type)
mlir.register_lowering(ragged_p, mlir.lower_fun(_by_selection, multiple_results=False))
mlir.register_lowering(ragged_p, mlir.lower_fun(_by_xla, multiple_results=False), platform="tpu")
ad.defjvp(
    ragged_p,
    lambda tangent, lhs, rhs, sizes, **options: product(tangent, rhs, sizes, **options),
    lambda tangent, lhs, rhs, sizes, **options: product(lhs, tangent, sizes, **options),
    None,
)
ad.primitive_transposes[ragged_p] = _transpose
batching.primitive_batchers[ragged_p] = _map
