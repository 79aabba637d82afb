"""A few layers of real language models in Flax NNX, written once for this package and once for stock JAX."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import pallas_kernels as pk
from examples.layers import rotate

DTYPE = jnp.bfloat16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    width: int
    heads: int
    kv_heads: int
    dim: int
    hidden: int
    """Of the MLP, or of one expert."""
    vocabulary_per_layer: int
    """The real vocabulary over the real depth, so that the logits keep their usual share of a step."""
    activation: Callable[[jax.Array], jax.Array] = jax.nn.silu
    soft_cap: float | None = None
    window: int | None = None
    """Of every other layer."""
    experts: int = 0
    experts_per_token: int = 0
    normalizes_heads: bool = False
    normalizes_outputs: bool = False


class Ours:
    def attend(
        self, *qkv: jax.Array, documents: Any, window: int | None, soft_cap: float | None
    ) -> jax.Array:
        reach = (window - 1, 0) if window else None
        return pk.flash_attention(
            *qkv, is_causal=True, segment_ids=documents, local_window_size=reach, logits_soft_cap=soft_cap
        )

    def project(self, x: jax.Array, weight: jax.Array, residual: jax.Array | None = None) -> jax.Array:
        return pk.matmul(x, weight, residual=residual)

    def gate(self, x: jax.Array, gate: jax.Array, up: jax.Array, activation: Callable) -> jax.Array:
        return pk.gated_matmul(x, gate, up, activation=activation)

    def ragged_dot(self, x: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
        return pk.ragged_dot(x, weights, sizes)


@dataclasses.dataclass(frozen=True)
class Stock:
    """XLA, with the fastest attention that JAX's public API has for the model."""

    attention: Any
    """The `implementation` of `jax.nn.dot_product_attention`."""
    ragged_dot: Callable[..., jax.Array]

    def attend(
        self, *qkv: jax.Array, documents: Any, window: int | None, soft_cap: float | None
    ) -> jax.Array:
        mask = None if documents is None else documents[:, None, :, None] == documents[:, None, None, :]
        if soft_cap is None:
            reach = (window - 1, 0) if window else None
            return jax.nn.dot_product_attention(
                *qkv, mask=mask, is_causal=True, local_window_size=reach, implementation=self.attention
            )
        query, key, value = qkv
        batch, length, _, dim = query.shape
        grouped = query.reshape(batch, length, key.shape[2], -1, dim)
        scores = jnp.einsum("bqhgd,bkhd->bhgqk", grouped, key).astype(jnp.float32) * dim**-0.5
        behind = jnp.arange(length)[:, None] - jnp.arange(length)[None]
        visible = ((behind >= 0) & (behind < (window or length)))[None, None, None]
        visible = visible if mask is None else visible & mask[:, :, None]
        weights = jax.nn.softmax(jnp.where(visible, soft_cap * jnp.tanh(scores / soft_cap), -1e30))
        return jnp.einsum("bhgqk,bkhd->bqhgd", weights.astype(value.dtype), value).reshape(query.shape)

    def project(self, x: jax.Array, weight: jax.Array, residual: jax.Array | None = None) -> jax.Array:
        return x @ weight if residual is None else x @ weight + residual

    def gate(self, x: jax.Array, gate: jax.Array, up: jax.Array, activation: Callable) -> jax.Array:
        return activation(x @ gate) * (x @ up)


type Kernels = Ours | Stock


def _weight(rngs: nnx.Rngs, *shape: int) -> nnx.Param:
    return nnx.Param(jax.random.normal(rngs(), shape, DTYPE) * shape[-2] ** -0.5)


def _norm(rngs: nnx.Rngs, size: int, is_used: bool = True) -> nnx.RMSNorm | None:
    return nnx.RMSNorm(size, dtype=DTYPE, param_dtype=DTYPE, rngs=rngs) if is_used else None


@jax.custom_vjp
def _permute(x: jax.Array, order: jax.Array, inverse: jax.Array) -> jax.Array:
    """`x[order]`. Its gradient is a gather too, where JAX would derive a far slower scatter."""
    return x[order]


_permute.defvjp(lambda x, order, inverse: (x[order], inverse), lambda inverse, d: (d[inverse], None, None))


class Experts(nnx.Module):
    def __init__(self, shape: Architecture, rngs: nnx.Rngs) -> None:
        self.shape = shape
        self.router = _weight(rngs, shape.width, shape.experts)
        self.gate_and_up = _weight(rngs, shape.experts, shape.width, 2 * shape.hidden)
        self.down = _weight(rngs, shape.experts, shape.hidden, shape.width)

    def __call__(self, kernels: Kernels, x: jax.Array) -> jax.Array:
        tokens, per_token = x.reshape(-1, x.shape[-1]), self.shape.experts_per_token
        logits, chosen = jax.lax.top_k((tokens @ self.router[...]).astype(jnp.float32), per_token)
        order = jnp.argsort(chosen.ravel())
        inverse = jnp.argsort(order)
        sizes = jnp.bincount(chosen.ravel(), length=self.shape.experts)
        grouped = _permute(jnp.repeat(tokens, per_token, axis=0), order, inverse)
        gate, up = jnp.split(kernels.ragged_dot(grouped, self.gate_and_up[...], sizes), 2, axis=-1)
        outputs = kernels.ragged_dot(self.shape.activation(gate) * up, self.down[...], sizes)
        outputs = _permute(outputs, inverse, order).reshape(len(tokens), per_token, -1)
        return (outputs * jax.nn.softmax(logits).astype(DTYPE)[..., None]).sum(1).reshape(x.shape)


class Layer(nnx.Module):
    def __init__(self, shape: Architecture, window: int | None, rngs: nnx.Rngs) -> None:
        self.shape, self.window = shape, window
        self.attention_norm, self.mlp_norm = (_norm(rngs, shape.width) for _ in range(2))
        self.query_norm, self.key_norm = (_norm(rngs, shape.dim, shape.normalizes_heads) for _ in range(2))
        self.attended_norm, self.hidden_norm = (
            _norm(rngs, shape.width, shape.normalizes_outputs) for _ in range(2)
        )
        self.query = _weight(rngs, shape.width, shape.heads * shape.dim)
        self.key, self.value = (_weight(rngs, shape.width, shape.kv_heads * shape.dim) for _ in range(2))
        self.out = _weight(rngs, shape.heads * shape.dim, shape.width)
        if shape.experts:
            self.experts = Experts(shape, rngs)
        else:
            self.gate, self.up = (_weight(rngs, shape.width, shape.hidden) for _ in range(2))
            self.down = _weight(rngs, shape.hidden, shape.width)

    def __call__(self, kernels: Kernels, x: jax.Array, documents: jax.Array | None) -> jax.Array:
        def add_to(x: jax.Array, hidden: jax.Array, weight: nnx.Param, norm: Any) -> jax.Array:
            return (
                x + norm(kernels.project(hidden, weight[...]))
                if norm
                else kernels.project(hidden, weight[...], x)
            )

        normal, positions = self.attention_norm(x), jnp.arange(x.shape[1])[None]
        query, key, value = (
            kernels.project(normal, weight[...]).reshape(*x.shape[:2], -1, self.shape.dim)
            for weight in (self.query, self.key, self.value)
        )
        if self.shape.normalizes_heads:
            query, key = self.query_norm(query), self.key_norm(key)
        query, key = (rotate(each, positions, 5e5) for each in (query, key))
        attended = kernels.attend(
            query, key, value, documents=documents, window=self.window, soft_cap=self.shape.soft_cap
        )
        x = add_to(x, attended.reshape(*x.shape[:2], -1), self.out, self.attended_norm)
        if self.shape.experts:
            return x + self.experts(kernels, self.mlp_norm(x))
        hidden = kernels.gate(self.mlp_norm(x), self.gate[...], self.up[...], self.shape.activation)
        return add_to(x, hidden, self.down, self.hidden_norm)


class Model(nnx.Module):
    def __init__(self, shape: Architecture, layers: int, rngs: nnx.Rngs) -> None:
        vocabulary = -(-shape.vocabulary_per_layer * layers // 128) * 128
        self.embedding = nnx.Param(jax.random.normal(rngs(), (vocabulary, shape.width), DTYPE))
        self.layers = nnx.List(
            Layer(shape, None if index % 2 else shape.window, rngs) for index in range(layers)
        )
        self.norm, self.head = _norm(rngs, shape.width), _weight(rngs, shape.width, vocabulary)

    def __call__(self, kernels: Kernels, tokens: jax.Array, documents: jax.Array | None) -> jax.Array:
        x = self.embedding[tokens]
        for layer in self.layers:
            x = layer(kernels, x, documents)
        return kernels.project(self.norm(x), self.head[...]).astype(jnp.float32)
