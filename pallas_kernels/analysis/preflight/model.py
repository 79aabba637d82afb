"""Preflight for a model that is known only by its config."""

import jax.numpy as jnp

from pallas_kernels.analysis.preflight import costs, rules
from pallas_kernels.analysis.preflight.costs import Product
from pallas_kernels.analysis.preflight.rules import Finding
from pallas_kernels.core.chip import Chip
from pallas_kernels.workloads.models import Model


def check_model(model: Model, tokens: int, chip: Chip, file: str) -> tuple[list[Finding], float]:
    """The findings for one forward pass in plain JAX, and the microseconds that its products take in all."""
    findings, total = [], 0.0
    for projection in model.projections(tokens):
        call, linear = projection.call, projection.linear
        product = Product(
            m=call.m,
            n=call.n,
            k=call.k,
            groups=call.groups or 1,
            dtype=jnp.dtype(call.dtype),
            minor_sides=("k", "k" if call.transposed else "n", "n"),
        )
        count = projection.count * (1 + linear.gated)
        place = f"{file}, {linear.name} ({', '.join(linear.settings)})"
        findings += [(finding, place, count) for finding in rules.of_product(product, chip)]
        total += count * costs.microseconds(product, chip)
    return rules.ranked(findings), total
