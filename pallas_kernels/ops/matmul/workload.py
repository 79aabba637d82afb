"""A product described by its sizes, and its result in plain JAX, for the tools."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.core.precision import to_tf32
from pallas_kernels.core.quantized import quantize
from pallas_kernels.core.workload import Inputs, Workload
from pallas_kernels.ops.matmul.api import dot_general, gated_matmul, matmul, ragged_dot

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "exact_gelu": functools.partial(jax.nn.gelu, approximate=False),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "relu2": lambda x: jax.nn.relu(x) ** 2,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Matmul(Workload):
    op: ClassVar[str] = "matmul"
    example: ClassVar[str] = "8192x4096x1024,activation=gelu"
    positional: ClassVar[tuple[str, ...]] = ("m", "n", "k")

    m: int
    n: int
    k: int
    transposed: bool = False
    """The right factor is stored as [n, k]."""
    bias: bool = False
    activation: str | None = None
    gated: bool = False
    residual: bool = False
    groups: int | None = None
    """The rows fall into this many uneven groups, each with its own right factor."""
    lhs_dtype: str | None = None
    """What the left factor is quantized to."""
    rhs_dtype: str | None = None
    scale_block: int | None = None
    """How many elements along k share a scale. By default a whole factor does."""
    out_dtype: str | None = None
    compute_dtype: str | None = None

    def __post_init__(self) -> None:
        if self.activation not in (None, *ACTIVATIONS):
            raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, got {self.activation!r}.")
        has_epilogue = self.bias or self.activation or self.gated or self.residual
        if self.groups and (has_epilogue or self.transposed or self.lhs_dtype or self.rhs_dtype):
            raise ValueError("groups goes with no option but dtype, out_dtype, compute_dtype and backward.")
        if self.gated and (self.bias or self.residual or not self.activation):
            raise ValueError("gated needs an activation, and takes no bias or residual.")
        if self.scale_block and not (self.lhs_dtype or self.rhs_dtype):
            raise ValueError("scale_block needs lhs_dtype or rhs_dtype.")
        if self.transposed and has_epilogue:
            raise ValueError("transposed cannot go with bias, activation, gated or residual.")

    @classmethod
    def built_in(cls, platform: str) -> list[Self]:
        if platform == "cpu":  # There is only XLA's product, which has no knobs.
            return []
        return [cls(m=4096, n=4096, k=4096), cls(m=16384, n=4096, k=1024, bias=True, activation="gelu")]

    @property
    def narrowest_dtype(self) -> str:
        return min(self.dtype, self.compute_dtype or self.dtype, key=lambda name: jnp.dtype(name).itemsize)

    @property
    def out_shape(self) -> tuple[int, ...]:
        return self.m, self.n

    @property
    def dimension_numbers(self) -> jax.lax.DotDimensionNumbers:
        return ((1,), (int(self.transposed),)), ((), ())

    @property
    def group_sizes(self) -> np.ndarray:
        """Sizes like a trained router's: the busiest expert has a few times the mean."""
        random = np.random.default_rng(0)
        return random.multinomial(self.m, random.dirichlet(np.full(self.groups or 1, 4.0))).astype(np.int32)

    @property
    def flops(self) -> float:
        return 2.0 * self.m * self.n * self.k * (1 + self.gated) * (3 if self.backward else 1)

    def operands(self, noise: jax.Array) -> Inputs:
        weights = (self.n, self.k) if self.transposed else (self.k, self.n)
        weights_shape = (self.groups, *weights) if self.groups else weights
        inputs: Inputs = {"lhs": self._normal(noise, 0, (self.m, self.k))}
        if self.lhs_dtype:
            block = (1, self.scale_block) if self.scale_block else (None, None)
            inputs["lhs"] = quantize(inputs["lhs"], self.lhs_dtype, block)
        for index, name in enumerate(("rhs", "up")[: 1 + self.gated], start=1):
            # Scaled as weights are, so that an activation sees its whole curve.
            inputs[name] = self._normal(noise, index, weights_shape, self.k**-0.5)
            if self.rhs_dtype:
                across = self.scale_block if self.lhs_dtype or not self.scale_block else 1
                along = (across, self.scale_block) if self.transposed else (self.scale_block, across)
                inputs[name] = quantize(inputs[name], self.rhs_dtype, along)
        if self.activation == "relu" and self.backward and not self.highest_precision:
            # TF32 would move some products across the step in ReLU's slope, and so fail any contender.
            inputs = {name: _held_by_tf32(x) for name, x in inputs.items()}
        if self.bias:
            inputs["bias"] = self._normal(noise, 3, (self.n,))
        if self.residual:
            inputs["residual"] = self._normal(noise, 4, self.out_shape)
        if self.groups:
            inputs["group_sizes"] = jnp.asarray(self.group_sizes)
        return inputs

    def forward(self, inputs: Inputs, implementation: str | None = None) -> jax.Array:
        lhs, rhs = inputs["lhs"], inputs["rhs"]
        options: dict[str, Any] = {"implementation": implementation, "preferred_element_type": self.out_dtype}
        options["compute_dtype"] = self.compute_dtype
        if self.groups:
            return ragged_dot(lhs, rhs, inputs["group_sizes"], **options)
        if self.transposed:
            return dot_general(lhs, rhs, self.dimension_numbers, **options)
        options["activation"] = ACTIVATIONS[self.activation] if self.activation else None
        if self.gated:
            return gated_matmul(lhs, rhs, inputs["up"], **options)
        return matmul(lhs, rhs, bias=inputs.get("bias"), residual=inputs.get("residual"), **options)


def _held_by_tf32(x: Any) -> Any:
    is_float32 = isinstance(x, jax.Array) and x.dtype == jnp.float32
    return to_tf32(x) if is_float32 else x


def expected(call: Matmul, inputs: Inputs) -> jax.Array:
    if not call.groups:
        return plain_matmul(call, inputs)
    # Every group is padded to the largest, which makes it one batched product.
    sizes = call.group_sizes
    starts, group = np.cumsum(sizes) - sizes, np.repeat(np.arange(call.groups), sizes)
    rows = np.minimum(starts[:, None] + np.arange(sizes.max()), call.m - 1)
    return (inputs["lhs"][rows] @ inputs["rhs"])[group, np.arange(call.m) - starts[group]]


def plain_matmul(call: Matmul, inputs: Inputs) -> jax.Array:
    """As a JAX user writes it, in the dtype of the inputs unless the call asks for a wider one."""
    out_dtype = max(inputs["lhs"].dtype, jnp.dtype(call.out_dtype or call.dtype), key=lambda x: x.itemsize)
    out = lax.dot_general(
        inputs["lhs"], inputs["rhs"], call.dimension_numbers, preferred_element_type=out_dtype
    )
    if call.bias:
        out += inputs["bias"][None]
    if call.activation:
        out = ACTIVATIONS[call.activation](out)
    if call.gated:
        out *= inputs["lhs"] @ inputs["up"]
    return out + inputs["residual"] if call.residual else out
