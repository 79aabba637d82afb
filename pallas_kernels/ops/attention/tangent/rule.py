"""Attention under `jax.custom_jvp`. JAX gets reverse mode by transposing the tangent."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from pallas_kernels.core.problem import Arrays
from pallas_kernels.dispatch.checkpoint import keepable
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.attention.tangent.problem import AttentionTangent

type Run = Callable[[AttentionProblem, Arrays], Arrays]
type Push = Callable[[AttentionProblem, Arrays, Arrays], Arrays]
"""From the inputs and outputs, and the tangents of some inputs, to those of "out" and "log_sum"."""


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def attend(problem: AttentionProblem, run: Run, push: Push, inputs: Arrays) -> Arrays:
    """The outputs of the forward pass."""
    return run(problem, inputs)


@functools.partial(attend.defjvp, symbolic_zeros=True)
def _attend_jvp(
    problem: AttentionProblem, run: Run, push: Push, primals: tuple[Arrays], tangents: tuple[Arrays]
) -> tuple[Arrays, Arrays]:
    (inputs,) = primals
    moving = {name: x for name, x in tangents[0].items() if not isinstance(x, SymbolicZero)}
    moving = {name: x for name, x in moving.items() if x.dtype != jax.dtypes.float0}
    later_gradients = {*problem.later_gradients, *problem.backward_pass(moving).auxiliary_gradients}
    forward = dataclasses.replace(problem.forward_pass(), later_gradients=tuple(sorted(later_gradients)))
    # A policy cannot see into a `custom_jvp`.
    known = keepable(attend(forward, run, push, inputs), "attention")
    found = push(dataclasses.replace(problem, score_mod=forward.score_mod), {**inputs, **known}, moving)
    # `row_max` only shifts `log_sum`, which carries the whole derivative of their sum.
    outputs = {name: known[name] for name in problem.outputs}
    return outputs, {name: found.get(name, jnp.zeros_like(x)) for name, x in outputs.items()}


def on_kernels(problem: AttentionProblem, run: Run, inputs: Arrays) -> Arrays:
    """`run` computes the tangent too, as a problem of its own."""

    def push(problem: AttentionProblem, known: Arrays, moving: Arrays) -> Arrays:
        operands = {**known, **{f"d_{name}": x for name, x in moving.items()}}
        found = run(AttentionTangent.of(problem, operands), operands)
        return {name.removeprefix("d_"): x for name, x in found.items()}

    return attend(problem, run, push, inputs)
