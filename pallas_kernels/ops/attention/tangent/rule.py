"""Attention under `jax.custom_jvp`. JAX gets reverse mode by transposing the tangent's primitive."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from pallas_kernels.core.problem import Arrays
from pallas_kernels.dispatch.checkpoint import keepable
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.attention.tangent.problem import AttentionTangent


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def attend(problem: AttentionProblem, run: Any, inputs: Arrays) -> Arrays:
    """The outputs of the forward pass."""
    return run(problem, inputs)


@functools.partial(attend.defjvp, symbolic_zeros=True)
def _attend_jvp(
    problem: AttentionProblem, run: Any, primals: tuple[Arrays], tangents: tuple[Arrays]
) -> tuple[Arrays, Arrays]:
    (inputs,) = primals
    moving = {name: x for name, x in tangents[0].items() if not isinstance(x, SymbolicZero)}
    moving = {name: x for name, x in moving.items() if x.dtype != jax.dtypes.float0}
    later_gradients = {*problem.later_gradients, *problem.backward_pass(moving).auxiliary_gradients}
    forward = dataclasses.replace(problem.forward_pass(), later_gradients=tuple(sorted(later_gradients)))
    known = keepable(attend(forward, run, inputs), "attention")  # A policy cannot see into a `custom_jvp`.
    operands = {**inputs, **known, **{f"d_{name}": x for name, x in moving.items()}}
    plain = dataclasses.replace(problem, for_gradients=False, later_gradients=())
    found = run(AttentionTangent.of(plain, operands), operands)
    # `row_max` only shifts `log_sum`, which carries the whole derivative of their sum.
    outputs = {name: known[name] for name in problem.outputs}
    return outputs, {name: found.get(f"d_{name}", jnp.zeros_like(x)) for name, x in outputs.items()}
