"""Fine-tunes GPT-2 on two texts of Python's documentation, with products in bfloat16 and in FP8.

python -m benchmarks.fine_tuning [MODEL] [--steps N] [--output FILE]
"""

import argparse
import ast
import functools
import statistics
import sys
import sysconfig
from collections.abc import Callable, Mapping, Sequence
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

RUNS = ("bfloat16", "float8_e4m3fn")
BF16 = jnp.bfloat16


def loss_of(config: Mapping[str, Any], compute_dtype: str, weights: Weights, tokens: jax.Array) -> jax.Array:
    """The weights and the residual stream are float32. Attention and the loss head compute in bfloat16."""

    def dense(name: str, x: jax.Array, **options: Any) -> jax.Array:
        matrix, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
        narrow = {"compute_dtype": compute_dtype, "preferred_element_type": BF16}
        return pk.matmul(x.astype(BF16), matrix, bias=bias, **narrow, **options)  # type: ignore[arg-type]

    x = weights["wte.weight"][tokens[:, :-1]] + weights["wpe.weight"][None, : tokens.shape[1] - 1]
    for layer in (f"h.{index}" for index in range(config["n_layer"])):
        projected = dense(f"{layer}.attn.c_attn", layer_norm(weights, f"{layer}.ln_1", x))
        operands = jnp.unstack(projected.reshape(*x.shape[:2], 3, config["n_head"], -1), axis=2)
        x += dense(f"{layer}.attn.c_proj", pk.flash_attention(*operands, is_causal=True).reshape(x.shape))
        hidden = dense(f"{layer}.mlp.c_fc", layer_norm(weights, f"{layer}.ln_2", x), activation=jax.nn.gelu)
        x += dense(f"{layer}.mlp.c_proj", hidden)
    x, embedding = layer_norm(weights, "ln_f", x), weights["wte.weight"]
    return pk.linear_cross_entropy(x, embedding, tokens[:, 1:], vocabulary_axis=0, compute_dtype=BF16)


def language_reference() -> str:
    return "\n".join(dict.fromkeys(topics.values()))


def docstrings() -> str:
    """Of the standard library."""
    root, documented = Path(sysconfig.get_path("stdlib")), (ast.Module, ast.ClassDef, ast.FunctionDef)
    files = (
        x
        for x in sorted(root.rglob("*.py"))
        if Path(x.relative_to(root).parts[0]).stem in sys.stdlib_module_names
    )
    nodes = (
        node for x in files for node in ast.walk(ast.parse(x.read_bytes())) if isinstance(node, documented)
    )
    return "\n\n".join(dict.fromkeys(filter(None, map(ast.get_docstring, nodes))))


TEXTS = {"docstrings": docstrings, "language reference": language_reference}


def fine_tuner(
    objective: Callable[[Weights, jax.Array], jax.Array], steps: int
) -> Callable[[Weights, np.ndarray], list[float]]:
    """The function gives the loss of each batch, before the step that learns from it."""
    rate = optax.warmup_cosine_decay_schedule(0, 5e-5, steps // 10, steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate))

    @jax.jit(donate_argnums=(0, 1))
    def step(weights: Weights, moments: Any, tokens: jax.Array) -> tuple[Weights, Any, jax.Array]:
        loss, gradients = jax.value_and_grad(objective)(weights, tokens)
        updates, moments = optimizer.update(gradients, moments, weights)
        return optax.apply_updates(weights, updates), moments, loss

    def fine_tune(weights: Weights, batches: np.ndarray) -> list[float]:
        weights, moments, losses = jax.tree.map(jnp.copy, weights), optimizer.init(weights), []
        for tokens in batches:
            weights, moments, loss = step(weights, moments, tokens)
            losses.append(loss)
        return [round(float(loss), 4) for loss in losses]

    return fine_tune


def final_gap(losses: Mapping[str, Sequence[float]]) -> float:
    """How much higher the FP8 run's loss is over the last tenth of the steps, as a share of the other's."""
    wide, narrow = (statistics.mean(losses[run][-max(len(losses[run]) // 10, 1) :]) for run in RUNS)
    return narrow / wide - 1


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "model", nargs="?", default="openai-community/gpt2", help="a name on the hub, or a folder"
    )
    for name, default in {"steps": 300, "batch": 4, "length": 512}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--output", type=Path, help="a JSON file")
    options = parser.parse_args(arguments)
    saved = figures.read(options.output)
    config, weights, encode = load(options.model)
    if config["model_type"] != "gpt2":
        parser.error(f"{options.model} is a {config['model_type']} model, not a GPT-2.")
    tuners = {run: fine_tuner(functools.partial(loss_of, config, run), options.steps) for run in RUNS}
    rows = []
    for name, read in TEXTS.items():
        tokens, shape = encode(read()), (options.steps, options.batch, 1)
        starts = np.random.default_rng(0).integers(len(tokens) - options.length, size=shape)
        batches = tokens[starts + np.arange(options.length + 1)]
        losses = {run: fine_tune(weights, batches) for run, fine_tune in tuners.items()}
        rows.append({"text": name, "tokens": len(tokens), "gap": final_gap(losses), "losses": losses})
        print(f"On the {name}, the loss in FP8 ends {final_gap(losses):+.2%} from that in bfloat16.")
    if options.output:
        about = {"model": Path(options.model).name} | {
            x: getattr(options, x) for x in ("steps", "batch", "length")
        }
        figures.write(
            options.output, {"device_kind": saved["device_kind"], **about, "rows": rows} | circumstances(None)
        )


if __name__ == "__main__":
    main()
