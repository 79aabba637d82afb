"""A named "xla" stays outside the primitive, so that JAX can differentiate it in any mode and order."""

from typing import Any

import jax

from pallas_kernels.core.problem import Arrays
from pallas_kernels.dispatch import sharding
from pallas_kernels.dispatch.call import KernelCall
from pallas_kernels.dispatch.primitive import plain_jax_chooser
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.attention.tangent import rule
from pallas_kernels.ops.attention.xla.derivative import push_forward
from pallas_kernels.ops.attention.xla.forward import forward

_forward = jax.jit(forward, static_argnums=(0, 1))
_push_forward = jax.jit(push_forward, static_argnums=(0, 1))


def attend(problem: AttentionProblem, inputs: Arrays, config: Any) -> Arrays:
    """The outputs of the forward pass."""
    call, config_of = KernelCall(problem), plain_jax_chooser(config)

    def run(problem: AttentionProblem, inputs: Arrays) -> Arrays:
        return _forward(problem, config_of(problem), inputs)

    def push(problem: AttentionProblem, known: Arrays, moving: Arrays) -> Arrays:
        return _push_forward(problem, config_of(problem.backward_pass(moving)), known, moving)

    def on_one_device(*operands: jax.Array) -> list[jax.Array]:
        local: Any = call.on(operands).problem
        outputs = rule.attend(local, run, push, call.name_inputs(operands))
        return [outputs[name] for name in problem.outputs]

    outputs = sharding.over_axes_in_use(call, on_one_device, *(inputs[name] for name in call.input_names))
    return dict(zip(problem.outputs, outputs, strict=True))
