"""GPT-2, with its biases, activation and residuals fused into the products."""

from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

import pallas_kernels as pk
from examples.layers import CausalAttention, Read, require


class Dense(nnx.Module):
    def __init__(self, read: Read, name: str) -> None:
        self.weight, self.bias = nnx.Param(read(f"{name}.weight")), nnx.Param(read(f"{name}.bias"))

    def __call__(self, x: jax.Array, **epilogue: Any) -> jax.Array:
        return pk.matmul(x, self.weight[...], bias=self.bias[...], **epilogue)


class LayerNorm(nnx.Module):
    def __init__(self, read: Read, name: str, epsilon: float) -> None:
        self.scale, self.bias = nnx.Param(read(f"{name}.weight")), nnx.Param(read(f"{name}.bias"))
        self.epsilon = epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        normal = jax.nn.standardize(x.astype("float32"), epsilon=self.epsilon).astype(x.dtype)
        return normal * self.scale[None, None] + self.bias[None, None]


class Block(nnx.Module):
    def __init__(self, config: Mapping[str, Any], read: Read, name: str) -> None:
        self.heads = config["n_head"]
        self.attention_norm = LayerNorm(read, f"{name}.ln_1", config["layer_norm_epsilon"])
        self.project_in = Dense(read, f"{name}.attn.c_attn")
        self.attention = CausalAttention()
        self.project_out = Dense(read, f"{name}.attn.c_proj")
        self.mlp_norm = LayerNorm(read, f"{name}.ln_2", config["layer_norm_epsilon"])
        self.up, self.down = Dense(read, f"{name}.mlp.c_fc"), Dense(read, f"{name}.mlp.c_proj")

    def __call__(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        projected = self.project_in(self.attention_norm(x)).reshape(*x.shape[:2], 3, self.heads, -1)
        query, key, value = (projected[:, :, index] for index in range(3))
        x = self.project_out(self.attention(query, key, value, positions).reshape(x.shape), residual=x)
        return self.down(self.up(self.mlp_norm(x), activation=jax.nn.gelu), residual=x)


class GPT2(nnx.Module):
    """`config` is Hugging Face's config.json, and `read` gives a weight by its name there."""

    def __init__(self, config: Mapping[str, Any], read: Read) -> None:
        require(
            config,
            activation_function="gelu_new",
            scale_attn_weights=True,
            scale_attn_by_inverse_layer_idx=False,
            tie_word_embeddings=True,
        )
        self.most_tokens = config["n_positions"]
        self.cached_heads = (config["n_head"], config["n_embd"] // config["n_head"])
        self.embedding, self.position_embedding = nnx.Param(read("wte.weight")), nnx.Param(read("wpe.weight"))
        self.blocks = nnx.List(Block(config, read, f"h.{index}") for index in range(config["n_layer"]))
        self.norm = LayerNorm(read, "ln_f", config["layer_norm_epsilon"])

    def __call__(self, tokens: jax.Array, positions: jax.Array) -> jax.Array:
        x = self.embedding[tokens] + self.position_embedding[positions]
        for block in self.blocks:
            x = block(x, positions)
        # The embedding is read as it is stored, with no transposing copy.
        by_width = (((2,), (1,)), ((), ()))
        return pk.dot_general(self.norm(x), self.embedding[...], by_width, preferred_element_type="float32")
