"""The epilogue (bias, activation, gate, residual and cast) that every backend applies to its accumulators."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.matmul.contraction import BIAS_OF
from pallas_kernels.ops.matmul.groups import bounds_in
from pallas_kernels.ops.matmul.product import Product


def finish(
    problem: Product,
    products: Sequence[jax.Array],
    read: Callable[[str], jax.Array],
    *,
    in_kernel: bool = True,
) -> dict[str, jax.Array]:
    """One block of each of `problem.outputs`.

    Args:
        problem: says which steps apply.
        products: a block of lhs @ rhs, and of lhs @ up if there is one, with any scales applied.
        read: gives the same block of a bias, `residual` or a constant, in a shape that broadcasts to it.
        in_kernel: whether this is traced inside a Pallas kernel, which lowers fewer primitives.
    """
    biased = zip(products, BIAS_OF.values(), strict=False)
    products = [x + read(bias).astype(x.dtype) if problem.has(bias) else x for x, bias in biased]
    blocks = dict(zip(("product", "up_product"), products, strict=False))
    value = activate(problem, products, read, in_kernel=in_kernel)
    if problem.has("residual"):
        value = value + read("residual").astype(value.dtype)
    blocks["out"] = value
    return {name: blocks[name].astype(spec.dtype) for name, spec in problem.outputs.items()}


def finish_whole(problem: Product, products: Sequence[jax.Array], inputs: Arrays) -> dict[str, jax.Array]:
    """`finish` in plain JAX, as a part of one device's kernel. Nothing differentiates it."""
    problem = dataclasses.replace(problem, activation=problem.activation and problem.activation.without_calls)
    return finish(problem, products, functools.partial(by_row, problem, inputs), in_kernel=False)


def by_row(problem: Product, inputs: Arrays, name: str) -> jax.Array:
    """An operand of the epilogue. A bias for each group is repeated over the group's rows."""
    x = inputs[name]
    if "group" not in problem.labels(name):
        return x
    if not problem.groups:
        return x.sum(1)
    rows = jnp.arange(problem.m, dtype=jnp.int32)[None, :, None]
    group = (bounds_in(inputs)[:, None, 1:-1] <= rows).sum(2, keepdims=True)
    return jnp.take_along_axis(x[:, :, 0], group, axis=1, mode="clip")


def activate(
    problem: Product, products: Sequence[jax.Array], read: Callable[[str], jax.Array], *, in_kernel: bool
) -> jax.Array:
    """The activation and the gate."""
    if (activation := problem.activation) is None:
        return functools.reduce(operator.mul, products)
    function = activation.on_block if in_kernel else activation.on_array
    return gate(function, activation.products, products, map(read, activation.operands))


def gate(
    function: Callable[..., ArrayLike],
    count: int,
    products: Sequence[jax.Array],
    constants: Iterable[jax.Array] = (),
) -> jax.Array:
    """`function` of the first `count` products and the constants, times any other product."""
    value = jnp.asarray(function(*products[:count], *constants)).astype(products[0].dtype)
    return functools.reduce(operator.mul, products[count:], value)
