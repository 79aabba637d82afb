"""Published models, as their weights by name."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import load_file

from examples.generate import load_tokenizer

type Weights = Mapping[str, jax.Array]


def load(model: str) -> tuple[dict[str, Any], Weights, Callable[[str], np.ndarray]]:
    """The config, the weights with float16's precision, and a function from text to tokens."""
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    folder = Path(
        model if Path(model).is_dir() else huggingface_hub.snapshot_download(model, allow_patterns=files)
    )
    stored = load_file(folder / "model.safetensors")
    weights = {
        name.removeprefix("transformer."): jnp.asarray(np.float16(x), jnp.float32)
        for name, x in stored.items()
        if x.ndim <= 2
    }
    config, tokenizer = (
        json.loads((folder / "config.json").read_bytes()),
        load_tokenizer(folder / "tokenizer.json"),
    )
    return config, weights, lambda text: np.array(tokenizer.encode(text).ids, np.int32)


def layer_norm(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    normal = jax.nn.standardize(x, epsilon=1e-5, algorithm="stable")
    return normal * weights[f"{name}.weight"] + weights[f"{name}.bias"]
