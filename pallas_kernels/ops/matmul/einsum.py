"""`einsum`, and the `dot_general` with an epilogue that `accelerate` calls."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels.core import elementwise
from pallas_kernels.core.precision import checked_compute_dtype
from pallas_kernels.core.quantized import Quantized
from pallas_kernels.ops.matmul.api import Config, dot_general, dot_labels
from pallas_kernels.ops.matmul.call import Factor, Options, evaluate, result_type


def einsum(
    subscripts: Any,
    /,
    *operands: Any,
    out: None = None,
    optimize: str | bool | list[tuple[int, ...]] = "auto",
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
    """A drop-in for `jnp.einsum`, as in `nnx.Einsum(..., einsum_op=pk.einsum)`.

    JAX plans the contractions, and each one runs as `dot_general`. In a single product without sums or
    diagonals of one operand, either operand may be `Quantized`. The last six arguments are those of
    `matmul`, and apply to every product.
    """
    # They are checked here, since some subscripts have no product.
    Options(
        None, None, None, implementation, config, reduction_order, compute_dtype, reproducible, forward_mode
    )
    dtype = checked_compute_dtype(compute_dtype, takes_float8=True)
    product = _Product(dtype, reproducible, forward_mode, implementation, repr(config), copy.deepcopy(config))
    planned = functools.partial(
        jnp.einsum,
        out=out,
        optimize=optimize,
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )
    if any(isinstance(x, Quantized) for x in (subscripts, *operands)):
        return _with_quantized(planned, product, (subscripts, *operands))
    arguments = [subscripts, *operands]
    if dtype is not None and len(places := _operand_places(arguments)) == 1:  # No product will round it.
        arguments[places[0]] = _rounded(jnp.asarray(arguments[places[0]]), dtype)
    return planned(*arguments, _dot_general=product)


def _operand_places(arguments: Sequence[Any]) -> range:
    return range(1, len(arguments)) if isinstance(arguments[0], str) else range(0, len(arguments) - 1, 2)


def _rounded(x: jax.Array, dtype: jnp.dtype) -> jax.Array:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"compute_dtype needs operands and a result of real floats, not {x.dtype}.")
    if dtype.itemsize == 1:
        raise ValueError(f"compute_dtype={dtype} scales the blocks of a product, but this einsum has none.")
    return lax.optimization_barrier(x.astype(dtype)).astype(x.dtype)  # Or XLA may drop both casts.


@dataclasses.dataclass(frozen=True)
class _Product:
    """`jnp.einsum` makes it a static argument, so equal options must compare equal."""

    compute_dtype: Any
    reproducible: bool
    forward_mode: bool
    implementation: str | None
    config_text: str
    config: Config | None = dataclasses.field(compare=False)

    def __call__(self, *args: Any, **kwargs: Any) -> jax.Array:
        return dot_general(
            *args,
            **kwargs,
            compute_dtype=self.compute_dtype,
            reproducible=self.reproducible,
            forward_mode=self.forward_mode,
            implementation=self.implementation,
            config=self.config,
        )


def _with_quantized(
    planned: Callable[..., jax.Array], product: _Product, arguments: Sequence[Any]
) -> jax.Array:
    """Traces JAX's plan on plain arrays, and runs it on the real operands."""
    places = _operand_places(arguments)
    operands = [x if isinstance(x := arguments[i], Quantized) else jnp.asarray(x) for i in places]
    dtype = next((x.dtype for x in operands if not isinstance(x, Quantized)), jnp.bfloat16)

    def plan(*arrays: jax.Array) -> jax.Array:
        replaced = dict(zip(places, arrays, strict=True))
        return planned(*(replaced.get(i, x) for i, x in enumerate(arguments)))

    types = [jax.typeof(x.values).update(dtype=dtype) if isinstance(x, Quantized) else x for x in operands]

    def bind(equation: Any, inputs: list[Any]) -> Sequence[Any]:
        if equation.primitive.name == "dot_general":
            names = ("dimension_numbers", "precision", "preferred_element_type", "out_sharding")
            return [product(*inputs, **{name: equation.params[name] for name in names})]
        if any(isinstance(x, Quantized) for x in inputs):
            raise ValueError(
                "A Quantized operand must go into a product as it is, but these subscripts sum, repeat, "
                "broadcast or only move its axes. Pass its .dequantize() instead."
            )
        return elementwise.bind(equation, inputs)

    (result,) = elementwise.run(jax.make_jaxpr(plan)(*types), bind, *operands)
    return result.dequantize(dtype) if isinstance(result, Quantized) else result


def fused_dot_general(
    lhs: jax.Array,
    rhs: jax.Array,
    numbers: lax.DotDimensionNumbers,
    orders: Sequence[Sequence[int]],
    *,
    up: jax.Array | None,
    precision: lax.PrecisionLike,
    preferred_element_type: DTypeLike,
    compute_dtype: DTypeLike | None,
    implementation: str | None,
    **epilogue: Any,
) -> jax.Array:
    """`dot_general` of the operands transposed by `orders`, with `matmul`'s epilogue or a gate."""
    options = Options(precision, preferred_element_type, None, implementation, None, None, compute_dtype)

    def reference(lhs: jax.Array, rhs: jax.Array, **given: Any) -> jax.Array:
        return lax.dot_general(lax.transpose(lhs, orders[0]), lax.transpose(rhs, orders[1]), numbers, **given)

    left, right, out_axes = dot_labels(lhs.ndim, rhs.ndim, numbers)
    stored = [
        [labels[order.index(axis)] for axis in range(len(order))]
        for labels, order in zip((left, right), orders, strict=True)
    ]
    factors = {"lhs": Factor(lhs, stored[0]), "rhs": Factor(rhs, stored[1])}
    if up is not None:
        factors["up"] = Factor(up, stored[1])
    return evaluate(factors, out_axes, result_type(reference, lhs, rhs, options), options, **epilogue)
