"""A mixed batch on the Hopper kernels, which read and write its rows where they lie."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.backends.mosaic.common import gather_scatter, layouts
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, Ref
from pallas_kernels.backends.mosaic.common.launch import launch
from pallas_kernels.backends.mosaic.hopper import HOPPER, widening
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.kernel import Kernel, Priority
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention import visibility
from pallas_kernels.ops.attention.cache import CachedAttention
from pallas_kernels.ops.attention.hopper.decode import pack_gqa
from pallas_kernels.ops.attention.hopper.kernel import DECODE, FORWARD, MOST_INDEXED, why_unreadable
from pallas_kernels.ops.attention.mixed.kernel import MixedKernel
from pallas_kernels.ops.attention.mixed.problem import MixedAttention
from pallas_kernels.ops.attention.mixed.tiles import Cut
from pallas_kernels.ops.attention.problem import NO_WEIGHTS

_CHUNK = (WARPGROUP_ROWS, 16)


class Mixed(MixedKernel):
    name = "hopper/Mixed"
    backend = HOPPER

    def priority(self, problem: MixedAttention, chip: Chip) -> Priority:
        return Priority.FALLBACK if self.unreadable_reason(problem) else Priority.NATIVE

    def unreadable_reason(self, problem: MixedAttention) -> str | None:
        return why_unreadable(problem, widening.FORMATS)

    def refusal(self, problem: MixedAttention, chip: Chip) -> str | None:
        if max(problem.inputs["query"].size, problem.outputs["out"].size) > MOST_INDEXED:
            return f"it takes a mixed batch of at most {MOST_INDEXED} elements"
        return super().refusal(problem, chip)

    def run_cuts(self, problem: MixedAttention, cuts: list[Cut], chip: Chip, inputs: Arrays) -> Arrays:
        outputs = _with_spare_rows(problem, chip, inputs)
        for cut in cuts:
            decodes = cut.fewest == 1
            # The forward kernel finds its own tiles. But a pattern that is not regular needs a plan for each.
            if visibility.is_irregular(problem) or (not decodes and _needs_decode(problem)):
                part, operands = cut.tiled(inputs)
            else:
                part, operands = cut.uncut(inputs, cut.most)
            config = self.config_for(part if decodes else cut.tiled_problem(), chip, decodes=decodes)
            outputs = self.kernel_for(part, decodes=decodes).run(part, config, chip, {**operands, **outputs})
        return outputs

    def tile_sizes(self, problem: MixedAttention) -> tuple[int, ...]:
        return (max(WARPGROUP_ROWS // problem.group, 1),) if _needs_decode(problem) else (128, 192, 64)

    def kernel_for(self, tiled: CachedAttention, *, decodes: bool) -> Kernel[Any, Any]:
        return DECODE if decodes or _needs_decode(tiled) else FORWARD

    def config_for(self, tiled: CachedAttention, chip: Chip, *, decodes: bool) -> Any:
        if decodes or _needs_decode(tiled):
            return next(config for config in DECODE.configs(tiled, chip) if decodes or not config.splits)
        # The cost model would take a tile for the start of its sequence, which has few keys.
        ranked = FORWARD.configs(dataclasses.replace(tiled, offset=max(tiled.keys - tiled.queries, 1)), chip)
        return next((config for config in ranked if config.block_q == tiled.queries), ranked[0])


def _needs_decode(problem: CachedAttention) -> bool:
    """Only the decode kernel reads a latent or quantized cache in place."""
    return bool(problem.latent_dim) or any(problem.scale_blocks)


def _with_spare_rows(problem: MixedAttention, chip: Chip, inputs: Arrays) -> Arrays:
    """The outputs, with only the rows before the first sequence and after the last one written.

    Filling all of them would take a twentieth as long as a prompt's attention.
    """
    tokens, width, size = problem.queries, problem.heads * problem.value_dim, math.prod(_CHUNK)
    blocks = min(chip.cores, pl.cdiv(tokens * width, size))

    def body(refs: dict[str, Ref], _: Any) -> None:
        first = refs["starts"][0]
        stop = refs["starts"][problem.batch - 1] + refs["lengths"][problem.batch - 1]
        spare = tokens - (stop - first)

        def fill(name: str, runs: int, per_row: int) -> None:
            """Each of an output's `runs` has all the rows."""
            count, value = runs * spare * per_row, NO_WEIGHTS if name == "log_sum" else 0

            @pl.loop(lax.axis_index("block") * size, count, step=blocks * size)
            def _(start: jax.Array) -> None:
                index = layouts.ramp(start, _CHUNK, _CHUNK[1], 1)
                run, within = (0, index) if runs == 1 else (lax.div(index, spare), lax.rem(index, spare))
                skipped = jnp.where(within < first * per_row, 0, (stop - first) * per_row)
                positions = jnp.where(index < count, run * tokens + within + skipped, gather_scatter.NOWHERE)
                values = layouts.full(_CHUNK, value, refs[name].dtype)
                gather_scatter.scatter(refs[name], positions, values, layouts.MATRIX)

        for name in problem.outputs:
            fill(name, *((1, width) if name == "out" else (problem.heads, 1)))

    flat = launch(
        body,
        {"starts": inputs["query_starts"].ravel(), "lengths": inputs["query_lengths"].ravel()},
        pack_gqa.flat_specs(problem.outputs),
        (),
        name="attention_spare_rows",
        chip=chip,
        blocks=blocks,
        warpgroups=1,
        scatters=True,
    )
    return {name: flat[name].reshape(spec.shape) for name, spec in problem.outputs.items()}


KERNEL = Mixed()
