"""Continues a prompt with GPT-2 or SmolLM2, from their public weights.

python -m examples.generate --model openai-community/gpt2 "The capital of France is"
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from flax import nnx
from jax.typing import DTypeLike
from tokenizers import Tokenizer

from examples.gpt2 import GPT2
from examples.llama import Llama

ARCHITECTURES = {"gpt2": GPT2, "llama": Llama}


def load(name: str, dtype: DTypeLike) -> tuple[GPT2 | Llama, Any]:
    """`name` is a model on the Hugging Face Hub, or a folder with the same files."""
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    folder = Path(
        name if Path(name).is_dir() else huggingface_hub.snapshot_download(name, allow_patterns=files)
    )
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] not in ARCHITECTURES:
        raise ValueError(f"{name} is a {config['model_type']} model. This example has {list(ARCHITECTURES)}.")
    with safetensors.safe_open(folder / "model.safetensors", "numpy") as weights:
        # Most fine-tuned GPT-2 models put a prefix before the original names.
        keys = {key.removeprefix("transformer."): key for key in weights.keys()}  # noqa: SIM118
        model = ARCHITECTURES[config["model_type"]](
            config, lambda key: jnp.asarray(weights.get_tensor(keys[key]), dtype)
        )
    return model, load_tokenizer(folder / "tokenizer.json")


def load_tokenizer(path: Path | str) -> Any:
    tokenizer = Tokenizer.from_file(str(path))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # Needed from tokenizers 1.0.


def generate(model: GPT2 | Llama, prompt: Sequence[int], count: int) -> Iterator[int]:
    """The `count` most likely next tokens, one at a time."""
    if not 0 < count < model.most_tokens:
        raise ValueError(f"Asked for {count} tokens, but this model can add 1 to {model.most_tokens - 1}.")
    if not 0 < len(prompt) <= model.most_tokens - count:
        raise ValueError(f"The prompt has {len(prompt)} tokens, but needs 1 to {model.most_tokens - count}.")
    model = nnx.clone(model)
    for block in model.blocks:
        block.attention.start_decoding((1, len(prompt) + count, *model.cached_heads), model.embedding.dtype)
    graph, cache, weights = nnx.split(model, nnx.Cache, nnx.Param)

    @jax.jit(donate_argnames="cache")
    def advance(weights: nnx.State, cache: nnx.State, tokens: jax.Array, positions: jax.Array) -> tuple:
        model = nnx.merge(graph, cache, weights)
        return model(tokens, positions)[0, -1].argmax(), nnx.state(model, nnx.Cache)

    tokens, positions = np.array([prompt]), np.arange(len(prompt))[None]
    for _ in range(count):
        token, cache = advance(weights, cache, tokens, positions)
        yield int(token)
        tokens, positions = np.array([[int(token)]]), positions[:, -1:] + 1


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the Hub, or a folder"
    )
    parser.add_argument("--tokens", type=int, default=24, help="how many to generate")
    parser.add_argument(
        "--dtype", choices=("bfloat16", "float16", "float32"), help="float32 on a CPU, else bfloat16"
    )
    options = parser.parse_args(arguments)

    dtype = options.dtype or ("float32" if jax.default_backend() == "cpu" else "bfloat16")
    model, tokenizer = load(options.model, dtype)
    prompt = tokenizer.encode(options.prompt).ids
    print(tokenizer.decode([*prompt, *generate(model, prompt, options.tokens)]))


if __name__ == "__main__":
    main()
