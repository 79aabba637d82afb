"""Preflight for a model that is known only by its config."""

import jax.numpy as jnp

from pallas_kernels.hardware.chip import Chip
from pallas_kernels.preflight import costs, rules
from pallas_kernels.preflight.costs import Product
from pallas_kernels.preflight.rules import Finding
from pallas_kernels.workloads.models import Model

_SIZES = {"router": "experts", "experts": "mlp", "MLP": "mlp", "logits": "vocabulary"}
"""The size that a layer has besides the model's width, by the first word of its name."""


def check_model(model: Model, tokens: int, chip: Chip, file: str) -> tuple[list[Finding], float]:
    """The findings for one forward pass in plain JAX, and the microseconds that its products take in all."""
    findings, total = [], 0.0
    for layer, call in model.products(tokens).items():
        product = Product(
            m=call.m,
            n=call.n,
            k=call.k,
            groups=call.groups or 1,
            dtype=jnp.dtype(call.dtype),
            minor_sides=("k", "k" if call.transposed else "n", "n"),
        )
        count = 1 if layer == "logits" else model.layers * (2 if call.gated or layer == "experts up" else 1)
        sizes = ("width", _SIZES.get(layer.split()[0], "heads"))
        place = f"{file}, {layer} ({', '.join(model.keys[size] for size in sizes)})"
        findings += [(finding, place, count) for finding in rules.of_product(product, chip)]
        total += count * costs.microseconds(product, chip)
    return rules.gathered(findings), total
