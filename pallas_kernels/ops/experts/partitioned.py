"""The layer over automatic mesh axes, where only the compiler knows each device's tokens and experts.

Each pass is one problem, which every device computes on its share. The two passes may be split differently,
so nothing in the order of a device's rows can be kept: the backward pass makes the first product again.
"""

import dataclasses
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.core.composite import Composite, Device
from pallas_kernels.core.problem import Arrays, PassName, Specs, describe_operands
from pallas_kernels.core.quantized import Quantized
from pallas_kernels.dispatch.reverse_only import reverse_only
from pallas_kernels.dispatch.sharding import align, like
from pallas_kernels.ops.experts import fused
from pallas_kernels.ops.experts.layer import AXES, Inputs, Layer
from pallas_kernels.ops.matmul.contraction import factor_of, parts_of
from pallas_kernels.ops.matmul.gradients import Launch, Saved
from pallas_kernels.ops.matmul.problem import MatmulPass

_OTHER_AXES = {"expert_numbers": "e", "hidden_numbers": "f"}
"""Split like the parameters, these tell a device which share it has."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerProblem(Composite):
    operation: ClassVar[str] = "experts"
    passes: ClassVar[type[PassName]] = MatmulPass
    joint_label: ClassVar[str] = ""
    """None: devices work together only to sum over the labels that no output has."""

    pass_name: PassName = MatmulPass.FORWARD
    layer: Layer
    blocks: tuple[tuple[str, tuple[int, ...]], ...]
    """Of the quantized matrices."""
    gradients: tuple[str, ...] = ()
    """The inputs whose gradients it gives, from `d_out`, in place of `out`."""

    @property
    def outputs(self) -> Specs:
        gradients = {f"d_{name}": self.inputs[name] for name in self.gradients}
        return gradients or {"out": self.inputs["x"].update(dtype=self.layer.out_dtype)}

    def axes(self, name: str) -> tuple[str | None, ...]:
        name = factor_of(name.removeprefix("d_"))
        if (labels := (AXES | _OTHER_AXES).get(name)) is not None:
            return tuple(label if self._can_split(label) else None for label in labels)
        tokens = (f"tokens_{axis}" for axis in range(self.inputs["x"].ndim - 1))
        return () if name.startswith("constant") else (*tokens, None)

    def _can_split(self, label: str) -> bool:
        """Not the model's width, which the gate needs summed, nor an axis with a short last block."""
        for name, block in self.blocks:
            axis = AXES[name].index(label)
            count = self.inputs[f"{name}_scale"].shape[axis]
            if count > 1 and count * block[axis] != self.inputs[name].shape[axis]:
                return False
        return label != "d"

    @property
    def flops(self) -> float:
        matrices = sum(self.inputs[name].size for name in AXES if name.startswith("w") and self.has(name))
        products = 1 + 2 * bool(self.gradients)
        return 2.0 * products * self.inputs["experts"].size * matrices / self.inputs["expert_numbers"].size

    def compose(self, inputs: Arrays, device: Device) -> Arrays:
        def run(varied: Arrays) -> jax.Array:
            return fused.run(self.layer, device.run, self._unpacked({**inputs, **varied}))

        if self.gradients:
            _, pull_back = jax.vjp(run, {name: inputs[name] for name in self.gradients})
            outputs = {f"d_{name}": x for name, x in pull_back(inputs["d_out"])[0].items()}
        else:
            outputs = {"out": run({})}
        return lax.psum(outputs, device.joint_axes)

    def _unpacked(self, arrays: Arrays) -> Inputs:
        parameters: dict[str, Any] = {name: arrays[name] for name in AXES if name in arrays}
        for name, block in self.blocks:
            values, scale, zero = parts_of(name)
            parameters[name] = Quantized(arrays[values], arrays[scale], block, arrays.get(zero))
        if "b_down" in parameters:  # Of the devices that share the hidden width, one adds it.
            parameters["b_down"] = jnp.where(arrays["hidden_numbers"][0] == 0, parameters["b_down"], 0)
        constants = [arrays[name] for name in self.layer.activation.operands] if self.layer.activation else []
        offset = arrays["expert_numbers"][0]
        return Inputs(arrays["x"], arrays["experts"], arrays["weights"], parameters, offset, constants)


def has_automatic_axes(inputs: Inputs) -> bool:
    """The compiler does not split a kernel inside a `shard_map`, so there they do not count."""
    mesh = inputs.mesh
    return not mesh.manual_axes and any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def run(layer: Layer, launch: Launch, inputs: Inputs) -> jax.Array:
    assert layer.activation is not None
    count, _, hidden = inputs.parameters["w_gate"].shape
    arrays = {"x": inputs.x, "experts": inputs.experts, "weights": inputs.weights}
    arrays |= dict(zip(layer.activation.operands, inputs.constants, strict=True))
    arrays["expert_numbers"] = inputs.offset + jnp.arange(count, dtype=jnp.int32)
    arrays["hidden_numbers"] = jnp.arange(hidden, dtype=jnp.int32)
    for name, x in inputs.parameters.items():
        arrays |= dict(zip(parts_of(name), jax.tree.leaves(x), strict=False))
    blocks = tuple((name, x.block_shape) for name, x in inputs.parameters.items() if isinstance(x, Quantized))
    # A problem compares by value. `launch` has the config, and the activation stands for the function.
    plain = dataclasses.replace(layer, function=None, options=dataclasses.replace(layer.options, config=None))
    problem = LayerProblem(operands=describe_operands(arrays), layer=plain, blocks=blocks)
    return like(_layer(problem, launch, reverse_only(align(problem, arrays), "matmul")), inputs.x)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _layer(problem: LayerProblem, launch: Launch, arrays: dict[str, jax.Array]) -> jax.Array:
    return launch(problem, arrays)["out"]


def _forward(problem: LayerProblem, launch: Launch, primals: dict[str, Any]) -> tuple[jax.Array, Saved]:
    saved = Saved.of(primals)
    activation = problem.layer.activation and problem.layer.activation.in_training
    training = dataclasses.replace(problem, layer=dataclasses.replace(problem.layer, activation=activation))
    return _layer(training, launch, saved.arrays), saved


def _backward(problem: LayerProblem, launch: Launch, saved: Saved, d_out: jax.Array) -> tuple[dict[str, Any]]:
    arrays = saved.arrays | {"d_out": d_out}
    found = launch(dataclasses.replace(problem, gradients=saved.wanted).with_operands(arrays), arrays)
    gradients = {name: like(found[f"d_{name}"], arrays[name]) for name in saved.wanted}
    return (dict.fromkeys(saved.arrays) | gradients,)


_layer.defvjp(_forward, _backward, symbolic_zeros=True)
