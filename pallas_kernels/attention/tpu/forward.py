"""The forward pass: an online softmax, whose state stays in VMEM while a tile's keys stream past."""

import jax
import jax.numpy as jnp

from pallas_kernels.attention import scores
from pallas_kernels.attention.problem import MAIN_OPERANDS
from pallas_kernels.attention.tpu.layout import Block, Layout
from pallas_kernels.attention.tpu.sweep import Sweep
from pallas_kernels.dispatch.interface import Arrays
from pallas_kernels.hardware import tpu
from pallas_kernels.hardware.chip import Chip


def run(layout: Layout, chip: Chip, inputs: Arrays) -> Arrays:
    sweep = Sweep(layout, "queries")
    return sweep.run(_pipeline(sweep), inputs, layout.lay_out(inputs), chip)


def pipelines(layout: Layout) -> list[tpu.Pipeline]:
    return [_pipeline(Sweep(layout, "queries"))]


def _pipeline(sweep: Sweep) -> tpu.Pipeline:
    layout, problem = sweep.layout, sweep.problem
    widths = {"top": 1, "total": 1, "weighted": problem.value_dim}
    return tpu.Pipeline(
        name="attention_forward",
        body=sweep.body(_begin, _add, _end),
        windows=layout.windows([*MAIN_OPERANDS, *problem.outputs], sweep.locate),
        outputs={name: layout.spec(name) for name in problem.outputs},
        scratch={
            name: jax.ShapeDtypeStruct((layout.queries, width), jnp.float32) for name, width in widths.items()
        },
        live_bytes=layout.live_bytes(score_blocks=3),
        sequential_axes=2,
    )


def _begin(block: Block) -> None:
    for name, first in (("top", -jnp.inf), ("total", 0), ("weighted", 0)):
        block.refs[name][...] = jnp.full(block.refs[name].shape, first, jnp.float32)


def _add(block: Block, *, partial: bool) -> None:
    problem, refs = block.layout.problem, block.refs
    dots = block.dot(refs["query"][...], refs["key"][...], (1, 1))
    values = scores.from_dots(problem, block, dots, partial=partial).values
    refs["top"][...], weights, shrink = scores.raise_top(problem, refs["top"][...], values)
    refs["total"][...] = refs["total"][...] * shrink + weights.sum(1, keepdims=True)
    update = block.dot(scores.drop(problem, block, weights), refs["value"][...], (1, 0))
    refs["weighted"][...] = refs["weighted"][...] * shrink + update


def _end(block: Block) -> None:
    problem, refs = block.layout.problem, block.refs
    factor, statistics = scores.normalise(problem, block, refs["top"][...], refs["total"][...])
    refs["out"][...] = (refs["weighted"][...] * factor).astype(problem.dtype)
    for name in statistics if problem.keeps_statistics else ():
        # The transpose unit takes whole tiles.
        refs[name][...] = jnp.broadcast_to(statistics[name], (block.queries, tpu.LANES)).T[:1]
