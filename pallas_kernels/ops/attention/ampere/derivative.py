"""A block's weights and their gradients, recomputed from tiles in shared memory and the rows' statistics."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.backends.mosaic.ampere import mma, unpack
from pallas_kernels.backends.mosaic.ampere.tiles import Tile
from pallas_kernels.backends.mosaic.common import layouts
from pallas_kernels.backends.mosaic.common.indexing import divide
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention import mosaic_tables, scores
from pallas_kernels.ops.attention.ampere import operands
from pallas_kernels.ops.attention.ampere.block import Block
from pallas_kernels.ops.attention.backward import ROWS, padded_rows
from pallas_kernels.ops.attention.visibility import Blocking


def flat_statistics(rows: Arrays, blocking: Blocking) -> Arrays:
    """What `preprocess` made. Where queries stream past, each block's statistics are one row to fetch."""
    if blocking.tiles == "queries":
        return {name: rows[name].ravel() for name in ROWS}
    padded = list(map(padded_rows(rows, blocking.queries).get, ROWS))
    # Fused into the concatenation, the sums of `delta` would each be one thread's, and ten times slower.
    blocks = [x.reshape(-1, blocking.queries) for x in lax.optimization_barrier(padded)]
    return {"statistics": jnp.concatenate(blocks, 1)}


def query_block_number(block: Block) -> jax.Array:
    """Among those of every batch element and head."""
    problem = block.problem
    before = (block.batch * problem.heads + block.head) * pl.cdiv(problem.queries, block.queries)
    return before + divide(block.first_query, block.queries)[0]


def fetch(block: Block, name: str, tile: Tile) -> None:
    """A main operand, or the one row of "statistics" or of "key_centre"."""
    if name not in ("statistics", "key_centre"):
        return operands.fetch(block, name, tile)
    kv_head = block.batch * block.problem.kv_heads + block.kv_head
    row = query_block_number(block) if name == "statistics" else kv_head
    return block.threads.fetch(tile, block.refs[name], lambda _: (row, True))


def statistics_of_rows(block: Block) -> Arrays:
    shape = (block.problem.batch, block.problem.heads, block.problem.queries, 1)
    found = {name: block.gather(block.refs[name], shape) for name in ROWS}
    return {name: block.spread(x) if x.ndim else x for name, x in found.items()}


def statistics_of_columns(block: Block, fetched: Tile) -> Arrays:
    rows, columns = block.shape
    return {name: fetched.column_band(i * columns, columns).repeated(rows) for i, name in enumerate(ROWS)}


def weights(
    block: Block, algorithm: mma.Algorithm, held: Mapping[str, Tile], statistics: Arrays, *, partial: bool
) -> tuple[jax.Array, scores.Scores]:
    dots = _dots(block, algorithm, held["query"], held["key"])
    found = scores.from_dots(block.problem, block, dots, partial=partial)
    below_max = found.values - statistics["row_max"]
    return scores.probabilities(block.problem, below_max, statistics["log2_sum"]), found


def gradients(
    block: Block,
    algorithm: mma.Algorithm,
    held: Mapping[str, Tile],
    statistics: Arrays,
    weights: jax.Array,
    found: scores.Scores,
) -> tuple[jax.Array, jax.Array]:
    """Of the bias and of the dot products."""
    d_weights = _dots(block, algorithm, held["d_out"], held["value"])
    mosaic_tables.add_gradients(block.problem, block, found, weights, d_weights, statistics["delta"])
    return scores.gradients(block.problem, block, found, weights, d_weights, statistics["delta"])


def _dots(block: Block, algorithm: mma.Algorithm, of_queries: Tile, of_keys: Tile) -> jax.Array:
    """With the bits of the forward pass, or a huge score would not cancel against its row's maximum."""
    rows, columns = (of_keys, of_queries) if block.by_keys else (of_queries, of_keys)
    return mma.product(algorithm, block.left(rows), columns.T, mirrored=block.by_keys)


def centred(with_sums: jax.Array, centre: Tile, keys: Tile) -> jax.Array:
    """The score gradients times the keys less their centre, from a product with the keys as they are."""
    product, excess = mma.split_row_sums(with_sums)
    return product - layouts.spread(excess, product.shape, 0) * unpack.read_scales(centre, keys, len(product))
