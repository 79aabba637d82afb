"""The derivative of the loss. A weighted sum's gradient is known up to one number in the forward pass."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.interpreters import ad

from pallas_kernels.core.problem import Arrays, Problem, is_symbolic
from pallas_kernels.dispatch import sharding
from pallas_kernels.ops.loss import kept_logits
from pallas_kernels.ops.loss.problem import LossProblem

_TRAINED = ("x", "w", "bias")
_BLOCK_THREADS = 512


def over_tokens(terms: jax.Array) -> jax.Array:
    """For a sum to one number. A single thread block makes it, and XLA would give it the terms' work too."""
    is_short = not is_symbolic(terms.size) and terms.size <= _BLOCK_THREADS
    return terms if is_short else lax.optimization_barrier(terms)


@dataclasses.dataclass(frozen=True)
class Head:
    problem: LossProblem
    """With x and w in the dtype that they are multiplied in."""
    launch: Callable[[Problem, Arrays], Arrays]
    """The dispatcher's `launch`, with the user's `implementation` and `config`."""
    returns_log_sum_exp: bool

    def operands(self, inputs: Arrays) -> dict[str, jax.Array]:
        return {name: inputs[name].astype(x.dtype) for name, x in self.problem.operands}

    def run(self, operands: Arrays, gradients: tuple[str, ...] = (), **cotangents: jax.Array) -> Arrays:
        inputs = {**operands, **(cotangents if gradients else {})}
        return self.launch(
            dataclasses.replace(self.problem, gradients=gradients).with_operands(inputs), inputs
        )

    def results(self, inputs: Arrays, outputs: Arrays) -> dict[str, jax.Array]:
        losses = outputs["losses"]
        results = {"loss": over_tokens(losses * inputs["weights"]).sum() if "weights" in inputs else losses}
        return results | ({"log_sum_exp": outputs["log_sum_exp"]} if self.returns_log_sum_exp else {})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Saved:
    operands: dict[str, jax.Array]
    """For a backward pass that has products of its own."""
    outputs: dict[str, jax.Array]
    weights: jax.Array | None
    wanted: tuple[tuple[str, Any], ...] = dataclasses.field(metadata={"static": True})
    """The inputs that are being differentiated, with their dtypes."""
    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def cross_entropy(head: Head, inputs: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """The "loss" of each token or, if the inputs have "weights", their weighted sum."""
    return head.results(inputs, head.run(head.operands(inputs)))


def _forward(head: Head, primals: dict[str, CustomVJPPrimal]) -> tuple[dict[str, jax.Array], _Saved]:
    inputs = {name: primal.value for name, primal in primals.items()}
    wanted = {name: primal.value.dtype for name, primal in primals.items() if primal.perturbed}
    operands, weights = head.operands(inputs), inputs.get("weights")
    if keeps_logits := kept_logits.suits(head.problem, inputs, wanted):
        ones = jnp.ones_like(operands["labels"], head.problem.outputs["losses"].dtype)
        outputs = head.run(operands, ("logits",), d_losses=ones)
    else:
        outputs = (
            head.run(operands) if weights is None else head.run(operands, _trained(wanted), d_losses=weights)
        )
    kept = {name: outputs[name] for name in outputs if name.startswith("d_")}
    kept |= {"d_weights": outputs["losses"]} if "weights" in wanted else {}
    multiplies = keeps_logits or weights is None or head.returns_log_sum_exp
    saved = _Saved(operands if multiplies else {}, kept, weights, tuple(wanted.items()), tuple(inputs))
    return head.results(inputs, outputs), saved


def _backward(head: Head, saved: _Saved, cotangents: dict[str, Any]) -> tuple[dict[str, jax.Array | None]]:
    wanted, d_loss = dict(saved.wanted), cotangents["loss"]
    d_loss = ad.instantiate_zeros(ad.Zero(d_loss.aval)) if isinstance(d_loss, SymbolicZero) else d_loss
    gradients = {name: x * d_loss for name, x in saved.outputs.items() if name != "d_logits"}
    d_residual = cotangents.get("log_sum_exp")
    others = {} if isinstance(d_residual, SymbolicZero | None) else {"d_log_sum_exp": d_residual}
    d_losses = d_loss if saved.weights is None else d_loss * saved.weights
    if "d_logits" in saved.outputs and not others:
        kept = saved.operands, wanted, saved.outputs["d_logits"]
        gradients |= kept_logits.gradients(head.problem, head.launch, *kept, d_losses)
    elif saved.weights is None or others:
        outputs = head.run(saved.operands, _trained(wanted), d_losses=d_losses, **others)
        gradients |= {f"d_{x}": sharding.like(outputs[f"d_{x}"], saved.operands[x]) for x in _trained(wanted)}
    by_input = {name: gradients[f"d_{name}"].astype(dtype) for name, dtype in wanted.items()}
    return (dict.fromkeys(saved.names) | by_input,)


cross_entropy.defvjp(_forward, _backward, symbolic_zeros=True)


def _trained(wanted: dict[str, Any]) -> tuple[str, ...]:
    return tuple(name for name in _TRAINED if name in wanted)
