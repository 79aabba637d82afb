"""What the example models share: a check of their config, attention with a cache, and rotary positions."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import pallas_kernels as pk

type Read = Callable[[str], jax.Array]
"""Gives a weight by its name in the checkpoint."""


def require(config: Mapping[str, Any], **settings: Any) -> None:
    """Refuses a variant of the architecture that would load, but give other logits."""
    for name, supported in settings.items():
        if config.get(name, supported) != supported:
            raise ValueError(f"The model has {name}={config[name]!r}, but this example needs {supported!r}.")


class CausalAttention(nnx.Module):
    """Causal attention. After `start_decoding`, each call continues the one before."""

    def __init__(self) -> None:
        self.keys: nnx.Cache | None = nnx.data(None)
        self.values: nnx.Cache | None = nnx.data(None)

    def start_decoding(self, shape: tuple[int, int, int, int], dtype: jnp.dtype) -> None:
        """`shape` is [batch, most tokens, kv heads, dim]."""
        self.keys, self.values = nnx.Cache(jnp.zeros(shape, dtype)), nnx.Cache(jnp.zeros(shape, dtype))

    def __call__(self, query: jax.Array, key: jax.Array, value: jax.Array, positions: jax.Array) -> jax.Array:
        if self.keys is None or self.values is None:
            return pk.flash_attention(query, key, value, is_causal=True)
        rows = jnp.arange(len(positions))[:, None]
        self.keys[...] = self.keys[...].at[rows, positions].set(key)
        self.values[...] = self.values[...].at[rows, positions].set(value)
        # The offset is traced, so one compiled program serves every position, and reads only the filled part.
        return pk.flash_attention(
            query, self.keys[...], self.values[...], is_causal=True, query_offset=positions[:, 0]
        )


def rotate(x: jax.Array, positions: jax.Array, base: float) -> jax.Array:
    """Rotary position embedding of [batch, tokens, heads, dim], pairing each head's two halves."""
    half = x.shape[-1] // 2
    frequencies = base ** (-jnp.arange(half, dtype=jnp.float32) / half)
    angles = positions.astype(jnp.float32)[..., None, None] * frequencies[None, None, None]
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)
