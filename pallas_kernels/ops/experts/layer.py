"""The checked arguments of `expert_mlp`."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from pallas_kernels.core.mesh import mesh_of
from pallas_kernels.core.quantized import Quantized
from pallas_kernels.ops.matmul.activation import Activation
from pallas_kernels.ops.matmul.call import Operand, Options
from pallas_kernels.ops.matmul.epilogue import gate

AXES = {
    "w_gate": "edf",
    "w_up": "edf",
    "w_down": "efd",
    "b_gate": "ef",
    "b_up": "ef",
    "b_down": "ed",
}
"""Of each parameter: experts, the model's width d, and the hidden width f."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Inputs:
    x: jax.Array
    experts: jax.Array
    weights: jax.Array
    parameters: dict[str, Any]
    """Those of `AXES` that were given."""
    offset: jax.Array
    constants: list[jax.Array]
    """The scalars that an elementwise gate closes over."""

    @property
    def mesh(self) -> jax.sharding.AbstractMesh:
        return mesh_of([jax.typeof(x) for x in jax.tree.leaves(self)])

    def flattened(self) -> Self:
        """With one axis of tokens."""
        x, experts, weights = (
            each.reshape(-1, each.shape[-1]) for each in (self.x, self.experts, self.weights)
        )
        return dataclasses.replace(self, x=x, experts=experts, weights=weights)


@dataclasses.dataclass(frozen=True)
class Layer:
    function: Any
    arguments: int
    """The user's `activation` of one product, or `gate_fn` of two."""
    activation: Activation | None
    """The same as a product's epilogue, if it is elementwise."""
    dtype: jnp.dtype
    """What the tokens and the matrices promote to."""
    out_dtype: jnp.dtype
    compute_dtype: jnp.dtype | None
    options: Options

    @property
    def hidden_dtype(self) -> jnp.dtype:
        dtype = self.dtype if self.compute_dtype is None else self.compute_dtype
        return dtype if dtype.itemsize > 1 else jnp.dtype(jnp.bfloat16)

    def hidden(self, products: Sequence[jax.Array], constants: Sequence[jax.Array]) -> jax.Array:
        function = self.activation.on_array if self.activation else self.function
        return gate(function, self.arguments, products, constants)

    def promoted(self, x: Operand) -> Any:
        """A `compute_dtype` rounds each factor from the dtype that it has."""
        return x if isinstance(x, Quantized) or self.compute_dtype is not None else x.astype(self.dtype)
