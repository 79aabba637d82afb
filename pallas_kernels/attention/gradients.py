"""Joins the forward and the backward pass under `jax.custom_vjp`."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from pallas_kernels.attention import cache
from pallas_kernels.attention.problem import AttentionProblem
from pallas_kernels.attention.xla import differentiable
from pallas_kernels.dispatch import sharding
from pallas_kernels.dispatch.choice import PLAIN_JAX
from pallas_kernels.dispatch.interface import Arrays
from pallas_kernels.dispatch.primitive import launch
from pallas_kernels.dispatch.reverse_only import reverse_only

type Results = tuple[jax.Array, jax.Array | None]
"""The output and, if the problem keeps statistics, the log-sum-exp as [batch, heads, queries]."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Residuals:
    arrays: Arrays
    differentiated: tuple[str, ...] = dataclasses.field(metadata={"static": True})


def attend(problem: AttentionProblem, inputs: Arrays, implementation: str | None, config: Any) -> Results:
    inputs = sharding.align(problem, inputs)
    if isinstance(problem, cache.CachedAttention):
        out, log_sum_exp = _attend_to_cache(problem, implementation, config, inputs)
    elif implementation == PLAIN_JAX:
        out, log_sum_exp = _results(problem, differentiable.attend(problem, inputs, config))
    else:
        run = functools.partial(launch, implementation=implementation, config=config)
        out, log_sum_exp = _attend(problem, run, reverse_only(inputs, "attention"))
    return out, None if log_sum_exp is None else hide_padding(problem, inputs, log_sum_exp)


def hide_padding(problem: AttentionProblem, inputs: Arrays, log_sum_exp: jax.Array) -> jax.Array:
    """Rows past the length get no gradient, so they must not depend on the sinks."""
    if not (problem.has("sinks") and problem.has("query_lengths")):
        return log_sum_exp
    is_inside = lax.iota(jnp.int32, problem.queries)[None, None] < inputs["query_lengths"][..., 0]
    return jnp.where(is_inside, log_sum_exp, -jnp.inf)


def _results(problem: AttentionProblem, outputs: Arrays) -> Results:
    if not problem.keeps_statistics:
        return outputs["out"], None
    return outputs["out"], outputs["log_sum"] + outputs.get("row_max", 0.0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _attend_to_cache(
    problem: AttentionProblem, implementation: str | None, config: Any, inputs: Arrays
) -> Results:
    return _results(problem, launch(problem, inputs, implementation=implementation, config=config))


@functools.partial(_attend_to_cache.defjvp, symbolic_zeros=True)
def _differentiate_copy(
    problem: AttentionProblem, implementation: str | None, config: Any, primals: Any, tangents: Any
) -> tuple[Results, Results]:
    """A cache has no backward pass of its own. A contiguous copy of it takes the usual ones."""
    moving = {name: x for name, x in tangents[0].items() if not isinstance(x, SymbolicZero)}
    for name in cache.CACHED:
        if problem.has(f"{name}_scale") and moving.keys() & {name, f"{name}_scale"}:
            raise TypeError(  # The gradient of its values would be rounded to their own format.
                f"A Quantized {name} is not differentiable. Freeze it with jax.lax.stop_gradient, or pass its"
                " .dequantize() to train its scales."
            )

    def on_copy(varied: Arrays) -> Results:
        return attend(
            cache.plain(problem), cache.unpack(problem, primals[0] | varied), implementation, config
        )

    return jax.jvp(on_copy, ({name: primals[0][name] for name in moving},), (moving,))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(problem: AttentionProblem, run: Any, inputs: Arrays) -> Results:
    return _results(problem, run(problem, inputs))


def _forward(problem: AttentionProblem, run: Any, primals: dict[str, Any]) -> tuple[Results, _Residuals]:
    inputs = {name: primal.value for name, primal in primals.items()}
    outputs = run(dataclasses.replace(problem, keeps_statistics=True), inputs)
    differentiated = tuple(name for name, primal in primals.items() if primal.perturbed)
    return _results(problem, outputs), _Residuals(inputs | outputs, differentiated)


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
