"""What is worth a warning, what it costs, and what to do about it."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.analysis.preflight import costs
from pallas_kernels.analysis.preflight.costs import Product
from pallas_kernels.analysis.preflight.precision import Algorithm, Precision
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.padding import ALIGNMENT_BYTES

type Kind = Literal[
    "unaligned", "precision", "few_rows", "last_wave", "shared_input", "score_matrix", "expert_layer"
]

GOOD_MULTIPLE = 64
"""Whole cache lines in 16 bits, and whole blocks of most kernels."""
BYTES_PER_SCORE = 12
"""A score is written and read in float32, and then its weight in 16 bits."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finding:
    kind: Kind
    message: str
    fix: str
    wasted_microseconds: float
    """An estimate of what the fix would save, over all `count` times that it occurs."""
    place: str = ""
    count: int = 1

    def __str__(self) -> str:
        place = f"{self.place}: " if self.place else ""
        times = f" over {self.count} calls" if self.count > 1 else ""
        return f"{place}{self.message} It costs {roughly(self.wasted_microseconds)}{times}. {self.fix}"


def roughly(microseconds: float) -> str:
    return f"about {microseconds:,.0f} µs" if microseconds >= 1 else "under 1 µs"


def ranked(findings: Iterable[tuple[Finding, str, int]]) -> list[Finding]:
    """Worst first, from findings with their places and counts. Repeats at one place add up."""
    counts: dict[Finding, int] = {}
    for finding, place, count in findings:
        placed = dataclasses.replace(finding, place=place)
        counts[placed] = counts.get(placed, 0) + count
    totals = [
        dataclasses.replace(finding, count=count, wasted_microseconds=finding.wasted_microseconds * count)
        for finding, count in counts.items()
        if count and finding.wasted_microseconds > 0
    ]
    return sorted(totals, key=lambda finding: finding.wasted_microseconds, reverse=True)


def of_product(product: Product, chip: Chip) -> Iterator[Finding]:
    if not product.flops:
        return
    for rule in (_padded if chip.platform == "tpu" else _unaligned, _precision, _few_rows, _last_wave):
        yield from rule(product, chip)


def _saving(product: Product, chip: Chip, **changes: Any) -> float:
    better = dataclasses.replace(product, **changes)
    return costs.microseconds(product, chip) - costs.microseconds(better, chip)


def _unaligned(product: Product, chip: Chip) -> Iterator[Finding]:
    least = max(1, ALIGNMENT_BYTES // product.dtype.itemsize)
    sizes = {side: getattr(product, side) for side in "mnk" if product.is_unaligned(side)}
    if not sizes:
        return
    good = {side: pl.align_to(size, GOOD_MULTIPLE if size > 512 else least) for side, size in sizes.items()}
    advice = []
    for size, better in dict(zip(sizes.values(), good.values(), strict=True)).items():
        smaller = size // GOOD_MULTIPLE * GOOD_MULTIPLE
        notes = [f"at least {pl.align_to(size, least)}"] * (pl.align_to(size, least) < better)
        notes += [f"or trim it to {smaller}"] * (size - smaller < size / 100)
        advice.append(f"{size} to {better}" + (f" ({', '.join(notes)})" if notes else ""))
    sides = " and ".join(f"{side}={size}" for side, size in sizes.items())
    yield Finding(
        kind="unaligned",
        message=f"{product} has {sides}, not a multiple of {least}.",
        fix=f"Pad {' and '.join(advice)}.",
        wasted_microseconds=_saving(product, chip, **good),
    )


def _padded(product: Product, chip: Chip) -> Iterator[Finding]:
    sizes = {side: size for side, size in (("n", product.n), ("k", product.k)) if size % costs.TPU_LANES}
    if not sizes:
        return
    padded = {side: pl.align_to(size, costs.TPU_LANES) for side, size in sizes.items()}
    useful = math.prod(sizes.values()) / math.prod(padded.values())
    busy = costs.microseconds(product, chip) - costs.LAUNCH_MICROSECONDS
    advice = {
        size: f"{size} to {padded[side]}, which takes no longer"
        + (f", or trim it to {padded[side] - costs.TPU_LANES}" if size > costs.TPU_LANES else "")
        for side, size in sizes.items()
    }
    sides = " and ".join(f"{side}={size}" for side, size in sizes.items())
    yield Finding(
        kind="unaligned",
        message=f"{product} has {sides}, not a multiple of {costs.TPU_LANES}.",
        fix=f"Widen {'; and '.join(advice.values())}.",
        wasted_microseconds=busy * (1 - useful),
    )


def _narrow_dtype(chip: Chip) -> jnp.dtype:
    return jnp.dtype(jnp.float16 if chip.architecture in costs.WITHOUT_BFLOAT16 else jnp.bfloat16)


def _gains_by_narrowing(product: Product, chip: Chip) -> bool:
    """Wide operands under a fast dot algorithm are what the user asked for."""
    if chip.platform == "cpu" or not jnp.issubdtype(product.dtype, jnp.floating):
        return False
    narrow = dataclasses.replace(product, dtype=_narrow_dtype(chip), precision="default")
    is_slower = costs.flops_per_microsecond(product, chip) < costs.flops_per_microsecond(narrow, chip)
    return is_slower or (product.dtype.itemsize >= 4 and not isinstance(product.precision, Algorithm))


def _precision(product: Product, chip: Chip) -> Iterator[Finding]:
    if not _gains_by_narrowing(product, chip):
        return
    narrow = _narrow_dtype(chip)
    level = "" if product.precision == "default" else f" at precision '{product.precision}'"
    fix = f"Cast both factors to {narrow} if three digits will do; the sum stays in float32."
    if product.dtype == narrow:
        fix = "Use the default precision, which sums in float32 too."
    elif level and (saving := _saving(product, chip, precision="default")) > 0:
        fix += f" The default precision alone saves {roughly(saving)} a call."
    aligned = dataclasses.replace(product, counts_as_aligned=True)
    yield Finding(
        kind="precision",
        message=f"{product}{level} is slower than in {narrow}.",
        fix=fix,
        wasted_microseconds=_saving(aligned, chip, dtype=narrow, precision="default"),
    )


def _few_rows(product: Product, chip: Chip) -> Iterator[Finding]:
    """Below the roofline's ridge point, reading the other factor takes longer than multiplying by it."""
    rate = costs.flops_per_microsecond(product, chip)
    ridge = rate * costs.moving_microseconds(product.rhs_itemsize, chip) / 2
    rows, enough = math.ceil(product.m / product.groups), max(8, 1 << round(math.log2(max(ridge, 1))))
    if rows > enough // 4 or product.m > product.n * product.groups or product.n == 1:
        return
    aligned = dataclasses.replace(product, counts_as_aligned=True)
    fuller = costs.microseconds(dataclasses.replace(aligned, m=enough * product.groups), chip)
    each = " for each group" if product.groups > 1 else ""
    otherwise = "" if product.rhs_bits else ", or quantize the weights"
    yield Finding(
        kind="few_rows",
        message=f"{product} has {'a batch of 1 row' if rows == 1 else f'only {rows} rows'}{each}, "
        "too few to fill the chip.",
        fix=f"Batch about {enough} rows{each}, which takes little longer{otherwise}.",
        wasted_microseconds=costs.microseconds(aligned, chip) - fuller * rows / enough,
    )


def _last_wave(product: Product, chip: Chip) -> Iterator[Finding]:
    waves = costs.waves(product, chip)
    if not chip.is_gpu or not 1 < waves.count <= 8 or waves.in_last > chip.cores / 3:
        return
    whole_waves = (waves.count - 1) * chip.cores
    row_tiles = whole_waves // (product.batch * math.ceil(product.n / waves.tile[1]))
    fitting = f", as m={row_tiles * waves.tile[0]} does" if row_tiles else ""
    computing = product.flops / costs.flops_per_microsecond(product, chip)
    busy = max(computing, costs.moving_microseconds(sum(product.operand_bytes), chip))
    yield Finding(
        kind="last_wave",
        message=f"{product} takes {waves.count} waves of {waves.tile[0]}x{waves.tile[1]} tiles, and the last "
        f"fills only {waves.in_last} of {chip.cores} cores.",
        fix=f"Choose sizes that fill whole waves{fitting}.",
        wasted_microseconds=costs.waves(product, chip, costs.FITTED_TILES).microseconds - busy,
    )


def of_shared_input(products: Sequence[Product], chip: Chip) -> Finding:
    """Products with one left factor."""
    first, widths = products[0], [product.n for product in products]
    joined = dataclasses.replace(first, n=sum(widths))
    apart = sum(costs.microseconds(product, chip) for product in products)
    # XLA may join them itself, and then copies each part out of the result.
    parting = len(products) * costs.LAUNCH_MICROSECONDS + costs.moving_microseconds(
        2 * joined.operand_bytes[2], chip
    )
    return Finding(
        kind="shared_input",
        message=f"{len(products)} products read the same [{first.m}, {first.k}] input, "
        f"with widths {', '.join(map(str, widths))}.",
        fix=f"Store their weights as one [{first.k}, {joined.n}] matrix and split the result, "
        "or use pk.gated_matmul for a gated MLP.",
        wasted_microseconds=max(apart - costs.microseconds(joined, chip), parting),
    )


def of_score_matrix(scores: Product, chip: Chip) -> Finding:
    count = scores.batch * scores.m * scores.n
    return Finding(
        kind="score_matrix",
        message=f"Attention builds all {scores.batch} x {scores.m} x {scores.n} scores, "
        f"{4 * count / 1e6:,.1f} MB in float32.",
        fix="Use pk.flash_attention, which never stores them, or let pk.accelerate put it in.",
        wasted_microseconds=costs.moving_microseconds(BYTES_PER_SCORE * count, chip),
    )


def of_expert_layer(product: Product, chip: Chip) -> Finding:
    """A ragged product whose rows were gathered, as a mixture of experts starts."""
    return Finding(
        kind="expert_layer",
        message=f"{product} multiplies gathered tokens by {product.groups} experts, and stores the result.",
        fix="Use pk.expert_mlp, which gates inside the product, and keeps less for its gradient.",
        wasted_microseconds=costs.moving_microseconds(2 * product.operand_bytes[2], chip),
    )


def of_flash_attention(
    flops: float, size_bytes: float, dtype: jnp.dtype, precision: Precision, chip: Chip
) -> Iterator[Finding]:
    def microseconds(other: jnp.dtype, precision: Precision) -> float:
        rate = costs.flops_per_microsecond(Product(m=1, n=1, k=1, dtype=other, precision=precision), chip)
        return max(
            flops / rate, costs.moving_microseconds(size_bytes * other.itemsize / dtype.itemsize, chip)
        )

    narrow = _narrow_dtype(chip)
    is_unsupported = dtype == jnp.bfloat16 and chip.architecture in costs.WITHOUT_BFLOAT16
    if (dtype.itemsize >= 4 or is_unsupported) and chip.platform != "cpu":
        yield Finding(
            kind="precision",
            message=f"Attention in {dtype} is slower than in {narrow}.",
            fix=f"Cast the queries, keys and values to {narrow}; the softmax stays in float32.",
            wasted_microseconds=microseconds(dtype, precision) - microseconds(narrow, "default"),
        )
