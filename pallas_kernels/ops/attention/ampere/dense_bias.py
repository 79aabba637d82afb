"""A dense bias's gradient: a thread block for each block of scores loops over the heads that share it."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.backends.mosaic.ampere import mma, thread_block
from pallas_kernels.backends.mosaic.ampere.thread_block import ThreadBlock
from pallas_kernels.backends.mosaic.ampere.tiles import Tile
from pallas_kernels.backends.mosaic.ampere.windows import Window
from pallas_kernels.backends.mosaic.common import layouts
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, Ref, divide
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention.ampere import derivative, operands
from pallas_kernels.ops.attention.ampere.block import Block
from pallas_kernels.ops.attention.ampere.operands import OF_KEYS, OF_QUERIES
from pallas_kernels.ops.attention.bias_gradient import BiasParts
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.attention.visibility import Blocking


def streamed_block(problem: AttentionProblem, chip: Chip) -> int:
    """Beside a tile of 64. Two thread blocks should share a core, since there is only one stage."""
    token_bytes = sum(operands.width(problem, name) for name in OF_KEYS) * problem.dtype.itemsize
    return next(
        (size for size in (64, 32) if 2 * (WARPGROUP_ROWS + size) * token_bytes < chip.scratch_bytes), 16
    )


def gradient(problem: AttentionProblem, chip: Chip, inputs: Arrays, rows: Arrays) -> jax.Array:
    blocking = Blocking(WARPGROUP_ROWS, streamed_block(problem, chip))
    parts = BiasParts(problem, blocking)
    spec = parts.spec if parts.spec.dtype.itemsize in (2, 4) else parts.spec.update(dtype=jnp.float32)
    is_live = jnp.broadcast_to(parts.is_live(inputs), (*spec.shape[:2], *parts.grid[1::-1])).ravel()
    arrays = {**operands.prepare(problem, inputs, blocking), **derivative.flat_statistics(rows, blocking)}
    scratch = operands.allocate(problem, OF_QUERIES, blocking.queries)
    found = thread_block.launch(
        functools.partial(_body, parts, operands.algorithm(problem, chip)),
        arrays | {"is_live": is_live},
        {"d_bias": operands.as_matrix(spec)},
        scratch | operands.allocate(problem, OF_KEYS, blocking.keys),
        name="attention_backward_bias",
        chip=chip,
        blocks=len(is_live),
        approximates=operands.approximates(problem),
    )
    return found["d_bias"].reshape(spec.shape)


def _body(
    parts: BiasParts,
    algorithm: mma.Algorithm,
    threads: ThreadBlock,
    refs: dict[str, Ref],
    scratch: dict[str, Ref],
) -> None:
    problem, blocking, (batches, heads) = parts.problem, parts.blocking, parts.spec.shape[:2]
    rest, column = divide(threads.number, parts.grid[0])
    plane, row = divide(rest, parts.grid[1])
    corner = *divide(plane, heads), row * blocking.queries, column * blocking.keys
    tile = Block(problem, blocking, threads, refs, *corner)
    held = {name: Tile.of(x) for name, x in scratch.items()}
    sharing_heads = problem.heads // heads

    def add_sharer(index: jax.Array, total: jax.Array) -> jax.Array:
        next_batch, next_head = divide(index, sharing_heads)
        block = tile.moved(batch=tile.batch + next_batch, head=tile.head + next_head)
        threads.sync()
        for name, buffer in held.items():
            operands.fetch(block, name, buffer)
        threads.commit()
        statistics = derivative.statistics_of_rows(block)
        threads.wait()
        found = derivative.weights(block, algorithm, held, statistics, partial=True)
        return total + derivative.gradients(block, algorithm, held, statistics, *found)[0]

    sharers = refs["is_live"][threads.number] * (problem.batch // batches * sharing_heads)
    total = lax.fori_loop(0, sharers, add_sharer, layouts.full(tile.shape, 0.0))
    query, _, exists = tile.locate(tile.own_rows())
    count = jnp.where(exists, problem.keys - tile.first_key, 0)
    Window(refs["d_bias"], tile.shape, plane * problem.queries + query, tile.first_key, count).store(total)
