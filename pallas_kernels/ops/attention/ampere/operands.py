"""Rows of the main operands and their gradients: from global to shared memory, and from registers back.

A kernel sees each such array as a matrix, with a row for each token and head.
"""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.backends.mosaic.ampere import mma, tiles
from pallas_kernels.backends.mosaic.ampere.thread_block import Source
from pallas_kernels.backends.mosaic.ampere.tiles import Tile
from pallas_kernels.backends.mosaic.ampere.windows import Window
from pallas_kernels.backends.mosaic.common import gather_scatter, lanes, layouts
from pallas_kernels.backends.mosaic.common.indexing import Index, Ref, divide
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.padding import align_rows
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention import cache, visibility
from pallas_kernels.ops.attention.ampere.block import Block, flat_auxiliaries
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.attention.visibility import Blocking

OF_QUERIES, OF_KEYS = ("query", "d_out"), ("key", "value")
_DEPTH = 16
"""The longest k of one `mma`."""


def algorithm(problem: AttentionProblem, chip: Chip) -> mma.Algorithm:
    found = mma.Algorithm.of(problem.dtype, problem.precision, chip)
    assert found is not None
    return found


def approximates(problem: AttentionProblem) -> bool:
    """Whether the hardware's functions will do. Its `tanh` has 11 bits, and the others 22."""
    return problem.dtype.itemsize == 2 or not problem.soft_cap


def column_unit(problem: AttentionProblem, name: str) -> int:
    """The fewest columns of "key" or "value" that a product takes."""
    return max(_DEPTH, tiles.piece_width(problem.inputs[name].dtype))


def width(problem: AttentionProblem, name: str) -> int:
    """In shared memory and in registers, where zeros follow the head dim."""
    partner = "key" if name.removeprefix("d_") in ("query", "key") else "value"
    return pl.align_to(problem.dim if partner == "key" else problem.value_dim, column_unit(problem, partner))


def allocate(problem: AttentionProblem, names: Iterable[str], rows: int, slots: int = 1) -> dict[str, Any]:
    return {
        name: tiles.allocate(slots, rows, width(problem, name), problem.inputs[name].dtype) for name in names
    }


def as_matrix(spec: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((spec.size // spec.shape[-1], spec.shape[-1]), spec.dtype)


def prepare(problem: AttentionProblem, inputs: Arrays, blocking: Blocking) -> dict[str, jax.Array]:
    """What every kernel takes of the `inputs`."""
    names = OF_QUERIES + cache.stored_names(problem) + problem.linear_inputs
    main = {name: x.reshape(-1, x.shape[-1]) for name, x in inputs.items() if name in names}
    aligned = {name: align_rows(x) for name, x in main.items()}
    storage = {name: x.ravel() for name, x in inputs.items() if name in cache.STORAGE}
    return aligned | storage | flat_auxiliaries(problem, inputs, blocking)


def fetch(block: Block, name: str, tile: Tile) -> None:
    """Rows that no score needs become zeros, since a weight of zero would not stop a NaN."""
    source = _keys(block) if name.removeprefix("d_") in OF_KEYS else _queries(block)
    block.threads.fetch(tile, block.refs[name], source)


def _queries(block: Block) -> Source:
    problem = block.problem

    def source(row: jax.Array) -> tuple[jax.Array, jax.Array]:
        query, head, exists = block.locate(row)
        exists = exists & (query < block.read("query_lengths")) if problem.has("query_lengths") else exists
        first = block.read("query_rows") if problem.has("query_rows") else block.batch * problem.queries
        return (first + query) * problem.heads + head, exists

    return source


def _keys(block: Block) -> Source:
    locate, shape = key_locator(block), block.problem.inputs["key"].shape

    def source(row: jax.Array) -> tuple[jax.Array, jax.Array]:
        outer, inner, is_seen = locate(row)
        return (outer * shape[1] + inner) * shape[2] + block.kv_head, is_seen

    return source


def key_locator(block: Block) -> Callable[[jax.Array], tuple[jax.Array, jax.Array, jax.Array]]:
    """From a row of the keys' tile to its place along the cache's first two axes, and whether it is seen."""
    problem = block.problem
    low, high = visibility.key_range(problem, block.read)

    def locate(row: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        key = block.first_key + row
        is_seen = key < high if problem.before is None else (low <= key) & (key < high)
        if not (size := cache.page_size(problem)):
            return block.batch, key, is_seen
        entry, slot = divide(key, size)
        page = lanes.load(block.refs["page_table"], block.batch * (problem.keys // size) + entry)
        # A bad entry must not become a stray address.
        return jnp.minimum(jnp.maximum(page, 0), problem.inputs["key"].shape[0] - 1), slot, is_seen

    return locate


def store(block: Block, array: Ref, values: jax.Array, split: Index = 0) -> None:
    """Stores a warpgroup's rows of the tiled side. An array may hold several splits, one after another."""
    problem, (token, head, exists, tokens) = block.problem, _own_tokens(block)
    head, heads = (block.kv_head, problem.kv_heads) if block.by_keys else (head, problem.heads)
    row = ((split * problem.batch + block.batch) * tokens + token) * heads + head
    column = block.value_part * values.shape[1]
    count = exists.astype(jnp.int32) * (array.shape[1] - column)
    Window(array, values.shape, row, column, count).store(values, in_pieces=True)  # type: ignore[arg-type]


def store_per_row(block: Block, vector: Ref, values: jax.Array, split: Index = 0) -> None:
    """Into a flattened [splits, batch, heads, tokens]."""
    problem, (token, head, exists, tokens) = block.problem, _own_tokens(block)
    position = ((split * problem.batch + block.batch) * problem.heads + head) * tokens + token
    exists = exists & (block.value_part == 0) if block.value_parts > 1 else exists
    position = jnp.where(exists, position, gather_scatter.NOWHERE)
    gather_scatter.scatter(vector, position, values, layouts.PER_ROW)


def _own_tokens(block: Block) -> tuple[jax.Array, jax.Array, jax.Array, int]:
    """Each row's token and head, whether they exist, and the length of their side."""
    if not block.by_keys:
        query, head, exists = block.locate(block.own_rows())
        if block.problem.has("query_rows"):  # Most of these tiles' rows are not in use, and are never read.
            exists &= query < block.read("query_lengths")
        return query, head, exists, block.problem.queries
    key = block.first_key + block.own_rows()
    return key, block.head, key < block.problem.keys, block.problem.keys
