"""Trains a small byte-level language model on packed documents, tuning its kernels as it compiles.

    python -m examples.train --steps 200 my-notes.txt

The model is made of stock Flax layers. `--stock` leaves them as they are, and gives the same losses.
"""

import argparse
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen

import pallas_kernels as pk
import pallas_kernels.flax

BYTES = 256


class Model(linen.Module):
    width: int
    layers: int
    is_stock: bool
    dtype: str

    @linen.compact
    def __call__(self, tokens: jax.Array, positions: jax.Array, documents: jax.Array) -> jax.Array:
        attention = functools.partial(
            linen.MultiHeadDotProductAttention, max(self.width // 64, 1), self.dtype
        )
        dense = functools.partial(linen.Dense, dtype=self.dtype)
        if self.is_stock:
            is_same_document = linen.make_attention_mask(documents, documents, jnp.equal)
            mask = linen.combine_masks(linen.make_causal_mask(tokens), is_same_document)
        else:
            # Segment ids in place of a dense mask let the kernel skip the blocks between documents.
            mask = None
            attention_fn = pallas_kernels.flax.attention_fn(is_causal=True, segment_ids=documents)
            attention = functools.partial(attention, attention_fn=attention_fn)
            dense = functools.partial(dense, dot_general=pk.dot_general)

        x = linen.Embed(BYTES, self.width)(tokens) + linen.Embed(tokens.shape[1], self.width)(positions)
        for _ in range(self.layers):
            x += attention()(linen.RMSNorm()(x), mask=mask)
            x += dense(self.width)(linen.gelu(dense(4 * self.width)(linen.RMSNorm()(x))))
        return dense(BYTES)(linen.RMSNorm()(x)).astype(jnp.float32)


def batches(text: bytes, batch: int, length: int) -> Iterator[dict[str, np.ndarray]]:
    """Each paragraph is a document. They are shuffled, and laid end to end with no padding."""
    paragraphs = [part + b"\n\n" for part in text.replace(b"\r\n", b"\n").split(b"\n\n") if part.strip()]
    if not paragraphs:
        raise ValueError("There is no text to train on.")
    rng = np.random.default_rng(0)
    while True:
        chosen, size = [], 0
        while size < batch * (length + 1):
            chosen.append(paragraphs[rng.integers(len(paragraphs))])
            size += len(chosen[-1])
        columns = (
            np.frombuffer(b"".join(chosen), np.uint8),
            np.repeat(np.arange(len(chosen)), [len(each) for each in chosen]),
            np.concatenate([np.arange(len(each)) % length for each in chosen]),
        )
        tokens, documents, positions = (
            column[: batch * (length + 1)].astype(np.int32).reshape(batch, -1) for column in columns
        )
        yield {
            "tokens": tokens[:, :-1],
            "positions": positions[:, :-1],
            "documents": documents[:, :-1],
            "labels": tokens[:, 1:],
            "counts": documents[:, 1:] == documents[:, :-1],
        }


def train(model: Model, data: Iterator[dict[str, np.ndarray]]) -> Iterator[float]:
    """Yields the loss of each step."""
    optimizer = optax.adamw(1e-3)

    def loss_of(parameters: dict, batch: dict[str, jax.Array]) -> jax.Array:
        logits = model.apply(parameters, batch["tokens"], batch["positions"], batch["documents"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean(
            where=batch["counts"]
        )

    @jax.jit(donate_argnums=(0, 1))
    def step(parameters: dict, moments: optax.OptState, batch: dict[str, jax.Array]) -> tuple:
        loss, gradients = jax.value_and_grad(loss_of)(parameters, batch)
        updates, moments = optimizer.update(gradients, moments, parameters)
        return optax.apply_updates(parameters, updates), moments, loss

    first = next(data)
    parameters = jax.jit(model.init)(
        jax.random.key(0), first["tokens"], first["positions"], first["documents"]
    )
    moments = optimizer.init(parameters)
    for batch in data:
        # The first step tunes each kernel and stores the winners. Later steps and later runs reuse them.
        with pk.tuning_mode("online"):
            parameters, moments, loss = step(parameters, moments, batch)
        yield float(loss)


def main(arguments: Sequence[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "files", nargs="*", type=Path, help="text to learn; by default the package's own source"
    )
    parser.add_argument("--stock", action="store_true", help="use Flax's own attention and products")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), help="float32 on a CPU, else bfloat16")
    for name, default in {"steps": 50, "batch": 4, "length": 512, "width": 128, "layers": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args(arguments)

    files = options.files or sorted(Path(pk.__file__).parent.rglob("*.py"))
    data = batches(b"\n\n".join(file.read_bytes() for file in files), options.batch, options.length)
    dtype = options.dtype or ("float32" if jax.default_backend() == "cpu" else "bfloat16")
    model = Model(options.width, options.layers, options.stock, dtype)
    losses = []
    for number, loss in zip(range(1, options.steps + 1), train(model, data), strict=False):
        losses.append(loss)
        if number == 1 or number % 10 == 0:
            print(f"step {number:4}  loss {loss:.4f}", flush=True)
    return losses


if __name__ == "__main__":
    main()
