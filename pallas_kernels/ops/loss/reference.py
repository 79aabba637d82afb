"""Sample inputs for the head's products, and a check of any kernel's results that is cheap at every size."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.core.precision import sum_dtype
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.loss.products import HeadProduct, Logits
from pallas_kernels.ops.matmul import reference, xla
from pallas_kernels.ops.matmul.flat import run_flat


def sample(problem: HeadProduct, key: jax.Array) -> Arrays:
    product_key, key = jax.random.split(key)
    inputs = dict(reference.sample(problem.product, product_key))
    if isinstance(problem, Logits):
        shape, vocabulary = problem.inputs["labels"].shape, problem.columns - problem.padding
        if problem.has("reference"):
            inputs["reference"] = jax.random.normal(key, shape, jnp.float32)
        return inputs | {"labels": jax.random.randint(key, shape, -1, vocabulary, jnp.int32)}
    total = jax.random.normal(key, problem.inputs["total"].shape, sum_dtype(problem.dtype))
    return inputs | {"total": total, "is_first": jnp.zeros(1, jnp.int32)}


def error(problem: HeadProduct, inputs: Arrays, outputs: Arrays) -> jax.Array:
    if isinstance(problem, Logits):
        return _error_of_logits(problem, inputs, outputs)
    with_total = problem.product_inputs(inputs) | {"residual": inputs["total"]}
    return reference.error(problem.product.with_operands(with_total), with_total, outputs)


def _error_of_logits(problem: Logits, inputs: Arrays, outputs: Arrays) -> jax.Array:
    """The worst error in a sample of rows, over what the product's rounding may move a logit."""
    tokens, dtype = problem.product.m, sum_dtype(problem.dtype)
    rows = jnp.arange(tokens - 1, -1, -1 if tokens <= 256 else -reference.ROW_STRIDE)
    few = {**inputs, "lhs": inputs["lhs"][:, rows]}
    few |= {name: inputs[name][rows] for name in ("labels", "reference") if name in inputs}
    exact = dataclasses.replace(problem, precision=lax.Precision.HIGHEST).with_operands(few)
    factors = {name: x.astype(dtype) for name, x in exact.product_inputs(few).items()}
    logits = run_flat(exact.product.with_operands(factors), factors, xla.compute)["out"]
    is_tf32 = problem.dtype == jnp.float32 and problem.product.precision_name != "highest"
    allowed = (2**-8 if is_tf32 else 1e-6 * (8 + problem.product.k**0.5)) * abs(logits).max()
    ratios = []
    for name, want in exact.finish(logits, few).items():
        got = (outputs[name][:, rows] if want.ndim > 1 else outputs[name][rows]).astype(dtype)
        rounding = float(jnp.finfo(want.dtype).eps) * abs(want.astype(dtype))
        gains = {"block_sum": want, "exponentials": want.astype(dtype), "remainder_sum": problem.block}
        gain: Any = gains.get(name, 1)
        ratio = abs(got - want.astype(dtype)) / (2 * allowed * gain + rounding)
        ratios.append(jnp.where(got == want, 0, jnp.nan_to_num(ratio, nan=jnp.inf)).max())
    return jnp.stack(ratios).max()
