"""Sample inputs for a problem, and a check of any kernel's results that is cheap at every size."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.matmul import epilogue
from pallas_kernels.ops.matmul.contraction import FACTORS, is_by_block
from pallas_kernels.ops.matmul.flat import flat_inputs, flat_problem, flatten
from pallas_kernels.ops.matmul.groups import bounds_in
from pallas_kernels.ops.matmul.problem import MatmulProblem

ROW_STRIDE = 61
"""Checking one row in so many meets every tile of 64 rows, each at another offset."""


def sample(problem: MatmulProblem, key: jax.Array) -> Arrays:
    """Normal factors whose product has about unit size, and uneven groups."""
    keys = jax.random.split(key, len(problem.operands))
    return {name: _sample(problem, name, key) for name, key in zip(problem.inputs, keys, strict=True)}


def _sample(problem: MatmulProblem, name: str, key: jax.Array) -> jax.Array:
    spec, depth = problem.inputs[name], max(problem.k, 1)
    if name == "group_sizes":
        assert problem.ragged is not None
        shares = jnp.cumsum(jax.random.uniform(key, spec.shape, minval=0.1), axis=1)
        ends = jnp.round(shares / shares[:, -1:] * problem.sizes[problem.ragged]).astype(spec.dtype)
        return jnp.diff(ends, axis=1, prepend=0)
    if name.endswith("_rows"):
        count = problem.inputs[name.removesuffix("_rows")].shape[1]
        return jax.random.randint(key, spec.shape, 0, count, spec.dtype)
    if name == "group_start":
        return jnp.zeros(spec.shape, spec.dtype)
    if name.endswith("_zero"):
        return jax.random.randint(key, spec.shape, 0, 8).astype(spec.dtype)
    if is_by_block(name) or name.startswith("constant"):
        size = depth**-0.5 if name in ("rhs_scale", "up_scale") else 1.0
        return (size * jax.random.uniform(key, spec.shape, minval=0.5)).astype(spec.dtype)
    values = jax.random.normal(key, spec.shape, jnp.float32)
    if not jnp.issubdtype(spec.dtype, jnp.inexact):
        lowest = max(jnp.iinfo(spec.dtype).min, -7) if jnp.issubdtype(spec.dtype, jnp.integer) else -7
        return jnp.round(2 * values).clip(lowest, 7).astype(spec.dtype)
    is_weight = name in FACTORS[1:] and problem.rhs_block is None and spec.dtype.itemsize > 1
    return (values * depth**-0.5 if is_weight else values).astype(spec.dtype)


def error(problem: MatmulProblem, inputs: Arrays, outputs: Arrays) -> jax.Array:
    """The worst error in a sample of rows, over twice that of a plain product in the same dtypes."""
    flat, inputs = flat_problem(problem), flat_inputs(problem, inputs)
    rows = jnp.arange(flat.m - 1, -1, -1 if flat.m <= 256 else -ROW_STRIDE)
    truth, plain = (_rows_of_outputs(flat, inputs, rows, rounds) for rounds in (False, True))
    ratios = []
    for name, want in truth.items():
        got = flatten(problem, name, outputs[name])[..., rows, :].astype(want.dtype)
        is_exact = not jnp.issubdtype(outputs[name].dtype, jnp.inexact)
        rounding = 0.0 if is_exact else float(jnp.finfo(outputs[name].dtype).eps) + _error_of_sum(flat.k)
        tolerance = 2 * _largest(plain[name] - want) + rounding * _largest(want)
        ratios.append(_largest(got - want) / jnp.maximum(tolerance, 1e-30))
    return jnp.max(jnp.stack(ratios))


def _error_of_sum(terms: int) -> float:
    """What a float32 sum may lose, as a share of the largest.

    The truth's own roundings cancel in part. Those of tensor cores, cuBLAS's too, add up: for each 16 terms
    they cut half an ulp off a partial sum, which is half the result on average.
    """
    return max(2e-7 * terms**0.5, 2**-25 * terms / 16)


def _largest(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(x).any(), jnp.nan, jnp.max(jnp.abs(x), initial=0.0))


def _rows_of_outputs(problem: MatmulProblem, inputs: Arrays, rows: jax.Array, rounds: bool) -> Arrays:
    """With `rounds`, the factors and the product are rounded where plain JAX would round them."""
    wide = jnp.promote_types(problem.accumulator_dtype, jnp.float32)

    def factor(name: str) -> jax.Array:
        x = inputs[name] if problem.block(name) is None else problem.dequantized(inputs, name, wide)
        x = x.swapaxes(-1, -2) if (problem.lhs_transposed if name == "lhs" else problem.rhs_transposed) else x
        x = (x[:, rows] if name == "lhs" else x).astype(wide)
        return _round_factor(problem, x) if rounds else x

    def read(name: str) -> jax.Array:
        x = epilogue.by_row(problem, inputs, name)
        return x if x.shape[1] == 1 else x[:, rows]

    products = [_product(problem, factor("lhs"), factor(name), inputs, rows) for name in problem.rhs_names]
    products = [_round(x, problem.out_dtype) if rounds else x for x in products]
    outputs = epilogue.finish(problem, products, read, in_kernel=False)
    return {name: x.astype(wide) for name, x in outputs.items()}


def _product(
    problem: MatmulProblem, lhs: jax.Array, rhs: jax.Array, inputs: Arrays, rows: jax.Array
) -> jax.Array:
    multiply = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)
    if problem.ragged is None:
        return multiply(lhs, rhs)
    bounds = bounds_in(inputs)[..., None]
    indices = (rows if problem.ragged == "m" else jnp.arange(problem.k))[None, None]
    members = ((bounds[:, :-1] <= indices) & (indices < bounds[:, 1:])).swapaxes(0, 1)
    if problem.ragged == "k":
        return lax.map(lambda member: multiply(lhs * member[:, None], rhs), members).swapaxes(0, 1)

    def add_group(total: jax.Array, group: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return total + multiply(lhs * group[0][..., None], group[1]), None

    zeros = jnp.zeros((problem.batch, len(rows), problem.n), lhs.dtype)
    return lax.scan(add_group, zeros, (members, rhs.swapaxes(0, 1)))[0]


def _round_factor(problem: MatmulProblem, x: jax.Array) -> jax.Array:
    if problem.dtype == jnp.float32 and problem.precision_name != "highest":
        return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=10)  # TF32
    return _round(x, problem.kept_dtype)


def _round(x: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Rounds to `dtype`'s precision. XLA may drop a cast there and back, but never `reduce_precision`."""
    if not (jnp.issubdtype(dtype, jnp.floating) and jnp.issubdtype(x.dtype, jnp.floating)):
        return x
    return lax.reduce_precision(
        x, exponent_bits=jnp.finfo(x.dtype).nexp, mantissa_bits=jnp.finfo(dtype).nmant
    )
