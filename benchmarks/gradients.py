"""Compares trained models' weight gradients, with attention in bfloat16, to those in float32.

python -m benchmarks.gradients [MODEL ...] [--output FILE]
"""

import argparse
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import pallas_kernels as pk
from benchmarks import figures
from benchmarks.published import Weights, layer_norm, load
from pallas_kernels.bench.results import circumstances

MODELS = ("openai-community/gpt2", "EleutherAI/pythia-14m")
BATCH, TOKENS = 4, 1024

type Attend = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def in_bfloat16(attend: Callable[..., jax.Array], **options: Any) -> Attend:
    def run(*operands: jax.Array) -> jax.Array:
        # Or XLA may skip a rounding that the next operation undoes.
        narrow = jax.lax.optimization_barrier([x.astype(jnp.bfloat16) for x in operands])
        with jax.default_matmul_precision("default"):
            return jax.lax.optimization_barrier(attend(*narrow, is_causal=True, **options)).astype(
                jnp.float32
            )

    return run


def exact(*operands: jax.Array, is_causal: bool = True) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        out = jax.nn.dot_product_attention(*(x.astype(jnp.float32) for x in operands), is_causal=is_causal)
    return out.astype(operands[0].dtype)


CONTENDERS: dict[str, Attend] = {
    "ours": in_bfloat16(pk.flash_attention),
    "jax.nn": in_bfloat16(jax.nn.dot_product_attention),
    "cuDNN": in_bfloat16(jax.nn.dot_product_attention, implementation="cudnn"),
    "rounding alone": in_bfloat16(exact),
}


def _gpt2(config: Mapping[str, Any], attend: Attend, weights: Weights, tokens: jax.Array) -> jax.Array:
    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: tokens.shape[1]]
    for layer in (f"h.{index}" for index in range(config["n_layer"])):
        projected = dense(f"{layer}.attn.c_attn", layer_norm(weights, f"{layer}.ln_1", x))
        operands = jnp.unstack(projected.reshape(*tokens.shape, 3, config["n_head"], -1), axis=2)
        x += dense(f"{layer}.attn.c_proj", attend(*operands).reshape(x.shape))
        hidden = jax.nn.gelu(dense(f"{layer}.mlp.c_fc", layer_norm(weights, f"{layer}.ln_2", x)))
        x += dense(f"{layer}.mlp.c_proj", hidden)
    return layer_norm(weights, "ln_f", x) @ weights["wte.weight"].T


def _gpt_neox(config: Mapping[str, Any], attend: Attend, weights: Weights, tokens: jax.Array) -> jax.Array:
    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def rotate(x: jax.Array) -> jax.Array:
        half = int(x.shape[-1] * config["rotary_pct"]) // 2
        frequencies = config["rotary_emb_base"] ** (-np.arange(half) / half)
        angles = np.arange(tokens.shape[1])[:, None, None] * frequencies
        (first, second, rest), cos, sin = jnp.split(x, [half, 2 * half], -1), np.cos(angles), np.sin(angles)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)

    x = weights["gpt_neox.embed_in.weight"][tokens]
    for layer in (f"gpt_neox.layers.{index}" for index in range(config["num_hidden_layers"])):
        projected = dense(
            f"{layer}.attention.query_key_value", layer_norm(weights, f"{layer}.input_layernorm", x)
        )
        query, key, value = jnp.split(
            projected.reshape(*tokens.shape, config["num_attention_heads"], -1), 3, -1
        )
        attended = dense(
            f"{layer}.attention.dense", attend(rotate(query), rotate(key), value).reshape(x.shape)
        )
        hidden = dense(
            f"{layer}.mlp.dense_h_to_4h", layer_norm(weights, f"{layer}.post_attention_layernorm", x)
        )
        x += attended + dense(f"{layer}.mlp.dense_4h_to_h", jax.nn.gelu(hidden, approximate=False))
    return layer_norm(weights, "gpt_neox.final_layer_norm", x) @ weights["embed_out.weight"].T


ARCHITECTURES = {"gpt2": _gpt2, "gpt_neox": _gpt_neox}


def compare(model: str, contenders: Mapping[str, Attend]) -> dict[str, Any]:
    config, weights, encode = load(model)
    tokens = encode(topics["execmodel"] + topics["types"])[: BATCH * (TOKENS + 1)].reshape(BATCH, -1)
    architecture = functools.partial(ARCHITECTURES[config["model_type"]], config)

    def loss(attend: Attend, weights: Weights) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            logits = architecture(attend, weights, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    def gradient(attend: Attend) -> tuple[float, np.ndarray]:
        value, found = jax.jit(jax.value_and_grad(functools.partial(loss, attend)))(weights)
        return float(value), np.concatenate([np.float64(x).ravel() for x in found.values()])

    with ThreadPoolExecutor() as pool:
        (true_loss, truth), *results = pool.map(gradient, [exact, *contenders.values()])
    size = np.linalg.norm(truth)
    rows = {
        name: {
            "cosine": found @ truth / np.linalg.norm(found) / size,
            "error": np.linalg.norm(found - truth) / size,
        }
        for name, (_, found) in zip(contenders, results, strict=True)
    }
    return {"loss": true_loss, "contenders": rows}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "models", nargs="*", default=MODELS, metavar="MODEL", help="a name on the hub, or a folder"
    )
    parser.add_argument("--output", type=Path, help="a JSON file; other models that it has are kept")
    options = parser.parse_args(arguments)
    saved = figures.read(options.output)
    contenders = {
        name: x for name, x in CONTENDERS.items() if name != "cuDNN" or jax.default_backend() == "gpu"
    }
    for model in options.models:
        row = compare(model, contenders)
        print(model, json.dumps(row, indent=1))
        saved.setdefault("models", {})[Path(model).name] = row | circumstances(None)
        if options.output:
            figures.write(options.output, saved)


if __name__ == "__main__":
    main()
