"""Attention's derivatives: both passes under `jax.custom_vjp`, and a cache's by way of a plain copy."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from pallas_kernels.core.problem import Arrays
from pallas_kernels.dispatch import sharding
from pallas_kernels.dispatch.primitive import launch
from pallas_kernels.dispatch.registry import is_plain_jax
from pallas_kernels.dispatch.reverse_only import reverse_only
from pallas_kernels.ops.attention import cache, scores
from pallas_kernels.ops.attention.mixed import tiles
from pallas_kernels.ops.attention.mixed.problem import MixedAttention
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.attention.tangent import rule
from pallas_kernels.ops.attention.xla import differentiable

type Results = tuple[jax.Array, jax.Array | None]
"""The output and, if the problem keeps statistics, the log-sum-exp as [batch, heads, queries]."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Residuals:
    arrays: Arrays
    differentiated: tuple[str, ...] = dataclasses.field(metadata={"static": True})


def attend(problem: AttentionProblem, inputs: Arrays, implementation: str | None, config: Any) -> Results:
    inputs = sharding.align(problem, inputs)
    is_cached = isinstance(problem, cache.CachedAttention)
    run = functools.partial(launch, implementation=implementation, config=config)
    if is_cached and (problem.forward_mode or is_plain_jax(implementation)):
        out, log_sum_exp = _cache_in_any_mode(problem, implementation, config, inputs)
    elif is_cached:
        out, log_sum_exp = _cache_in_reverse(
            problem, implementation, config, reverse_only(inputs, "attention")
        )
    elif is_plain_jax(implementation):
        out, log_sum_exp = results(problem, differentiable.attend(problem, inputs, config))
    elif problem.forward_mode:
        out, log_sum_exp = results(problem, rule.on_kernels(problem, run, inputs))
    else:
        out, log_sum_exp = _attend(problem, run, reverse_only(inputs, "attention"))
    return out, None if log_sum_exp is None else hide_padding(problem, inputs, log_sum_exp)


def hide_padding(problem: AttentionProblem, inputs: Arrays, log_sum_exp: jax.Array) -> jax.Array:
    """Rows past the length get no gradient, so they must not depend on the sinks."""
    if not (problem.has("sinks") and problem.has("query_lengths")):
        return log_sum_exp
    row, lengths = lax.iota(jnp.int32, problem.queries)[None, None], inputs["query_lengths"][..., 0]
    is_inside = row < lengths
    if problem.has("query_starts"):
        starts = inputs["query_starts"][..., 0]
        is_inside = ((starts <= row) & (row < starts + lengths)).any(0, keepdims=True)
    return jnp.where(is_inside, log_sum_exp, -jnp.inf)


def results(problem: AttentionProblem, outputs: Arrays) -> Results:
    if not problem.keeps_statistics:
        return outputs["out"], None
    return outputs["out"], scores.log_sum_exp(problem, outputs)


def _read_cache(
    problem: AttentionProblem, implementation: str | None, config: Any, inputs: Arrays
) -> Results:
    return results(problem, launch(problem, inputs, implementation=implementation, config=config))


def _on_copy(
    problem: AttentionProblem, implementation: str | None, config: Any, inputs: Arrays, moving: Arrays
) -> Results:
    """A cache has no backward pass of its own. A contiguous copy of it takes the usual ones."""
    for name in cache.CACHED:
        if problem.has(f"{name}_scale") and moving.keys() & {name, f"{name}_scale"}:
            raise TypeError(  # The gradient of its values would be rounded to their own format.
                f"A Quantized {name} is not differentiable. Freeze it with jax.lax.stop_gradient, or pass its"
                " .dequantize() to train its scales."
            )
    inputs = {**inputs, **moving}
    if not isinstance(problem, MixedAttention):
        return attend(cache.plain(problem), cache.unpack(problem, inputs), implementation, config)
    cut = tiles.Cut.whole(problem)
    padded, operands = tiles.with_own_queries(*cut.tiled(inputs))
    out, log_sum_exp = _on_copy(padded, implementation, config, operands, {})
    if log_sum_exp is not None:
        log_sum_exp = cut.joined(inputs, log_sum_exp, -jnp.inf)
    return cut.joined(inputs, out, 0), log_sum_exp


def _cache_jvp(
    problem: AttentionProblem, implementation: str | None, config: Any, primals: Any, tangents: Any
) -> Any:
    moving = {name: x for name, x in tangents[0].items() if not isinstance(x, SymbolicZero)}
    on_copy = functools.partial(_on_copy, problem, implementation, config, primals[0])
    return jax.jvp(on_copy, ({name: primals[0][name] for name in moving},), (moving,))


def _cache_forward(problem: AttentionProblem, implementation: str | None, config: Any, primals: Any) -> Any:
    inputs = {name: primal.value for name, primal in primals.items()}
    on_copy = functools.partial(_on_copy, problem, implementation, config, inputs)
    return jax.vjp(on_copy, {name: primal.value for name, primal in primals.items() if primal.perturbed})


def _cache_backward(
    problem: AttentionProblem, implementation: str | None, config: Any, pull_back: Any, cotangents: Any
) -> tuple[Any]:
    (gradients,) = pull_back(jax.tree.map(_materialised, cotangents))
    return ({name: gradients.get(name) for name in problem.inputs},)


def _materialised(x: Any) -> jax.Array:
    return ad.zeros_like_aval(x.aval) if isinstance(x, SymbolicZero) else x


# Under `vmap`, JAX cannot take a `custom_jvp` through a `custom_vjp`, so a call has only one of them.
_cache_in_any_mode = jax.custom_jvp(_read_cache, nondiff_argnums=(0, 1, 2))
_cache_in_any_mode.defjvp(_cache_jvp, symbolic_zeros=True)
_cache_in_reverse = jax.custom_vjp(_read_cache, nondiff_argnums=(0, 1, 2))
_cache_in_reverse.defvjp(_cache_forward, _cache_backward, symbolic_zeros=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(problem: AttentionProblem, run: Any, inputs: Arrays) -> Results:
    return results(problem, run(problem, inputs))


def _forward(problem: AttentionProblem, run: Any, primals: dict[str, Any]) -> tuple[Results, _Residuals]:
    inputs = {name: primal.value for name, primal in primals.items()}
    differentiated = tuple(name for name, primal in primals.items() if primal.perturbed)
    later_gradients = problem.backward_pass(differentiated).auxiliary_gradients
    outputs = run(dataclasses.replace(problem.forward_pass(), later_gradients=later_gradients), inputs)
    return results(problem, outputs), _Residuals(inputs | outputs, differentiated)


def _backward(problem: AttentionProblem, run: Any, residuals: _Residuals, cotangents: Any) -> tuple[Any]:
    d_out, d_log_sum = cotangents
    inputs = dict(residuals.arrays)
    inputs["d_out"] = jnp.zeros_like(inputs["out"]) if isinstance(d_out, SymbolicZero) else d_out
    if not isinstance(d_log_sum, SymbolicZero | None):
        inputs["d_log_sum"] = d_log_sum
    outputs = run(problem.backward_pass(residuals.differentiated).with_operands(inputs), inputs)
    gradients = {name.removeprefix("d_"): x for name, x in outputs.items()}
    gradients = {name: sharding.like(x, inputs[name]) for name, x in gradients.items()}
    return ({name: gradients.get(name) for name in problem.inputs},)


_attend.defvjp(_forward, _backward, symbolic_zeros=True)
