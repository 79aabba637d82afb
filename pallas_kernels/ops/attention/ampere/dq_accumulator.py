"""Atomic dQ: each step of a dKV kernel adds its share of the queries' gradient to float32 sums.

A block of queries has 64 rows, and the warpgroups divide its head dim.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.backends.mosaic.ampere import mma, windows
from pallas_kernels.backends.mosaic.ampere.tiles import STRIP, WARP_ROWS, Tile
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, WARPGROUP_WARPS
from pallas_kernels.ops.attention import scores
from pallas_kernels.ops.attention.ampere import derivative, operands
from pallas_kernels.ops.attention.ampere.block import Block
from pallas_kernels.ops.attention.problem import AttentionProblem


def spec(problem: AttentionProblem, warpgroups: int) -> jax.ShapeDtypeStruct:
    """A row for each head, block of queries and warpgroup."""
    blocks = problem.batch * problem.heads * pl.cdiv(problem.queries, WARPGROUP_ROWS)
    size = WARPGROUP_ROWS * operands.width(problem, "query") // warpgroups
    return jax.ShapeDtypeStruct((blocks * warpgroups, size), jnp.float32)


def add(block: Block, algorithm: mma.Algorithm, held: Mapping[str, Tile]) -> None:
    """Once every warp has written its part of "d_scores"."""
    threads, share = block.threads, held["key"].columns // block.threads.warpgroups

    def own(name: str) -> Tile:
        return held[name].column_band(threads.warpgroup * share, share).split_columns(_parts(share))

    d_query = mma.product(algorithm, held["d_scores"].T, own("key"), row_sums="key_centre" in held)
    if "key_centre" in held:
        d_query = derivative.centred(d_query, own("key_centre"), own("key"))
    side_by_side = jnp.concatenate(
        [d_query[row : row + WARPGROUP_ROWS] for row in range(0, len(d_query), WARPGROUP_ROWS)], axis=1
    )
    row = derivative.query_block_number(block) * threads.warpgroups + threads.warpgroup
    windows.add_in_fragments(block.refs["dq_accumulator"], row, side_by_side)


def gradient(problem: AttentionProblem, warpgroups: int, sums: jax.Array) -> jax.Array:
    found = windows.from_fragments(sums.reshape(problem.batch, problem.heads, -1, warpgroups, sums.shape[1]))
    parts = _parts(found.shape[-1])
    # A warp's 16 rows are one part of the columns, for each band of the rows. See `mma.places`.
    folded = found.reshape(*found.shape[:4], WARPGROUP_WARPS // parts, parts, WARP_ROWS, parts, -1)
    shape = problem.batch, -1, problem.heads, operands.width(problem, "query")
    padded = jnp.einsum("bhqgwprnc->bqnwrhgpc", folded).reshape(shape)
    return padded[:, : problem.queries, :, : problem.dim] * scores.late_scale(problem)


def _parts(columns: int) -> int:
    """The kernel is bound by shared memory, of which warps read least if they lie two by two."""
    return 2 if columns >= 64 and columns % (2 * STRIP) == 0 else 1
