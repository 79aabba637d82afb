"""How queries, keys, values and output gradients reach shared memory."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.backends.mosaic.common.indexing import Index, Ref
from pallas_kernels.backends.mosaic.tma.tiles import Tile
from pallas_kernels.core.padding import align_rows
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention.cache import CACHED
from pallas_kernels.ops.attention.hopper import pages
from pallas_kernels.ops.attention.hopper.schedule import select

type Place = tuple[jax.Array, jax.Array, jax.Array]
"""Batch, head and block number."""

_LENGTHS = dict.fromkeys(("query", "d_out"), "query_lengths")
_LENGTHS |= dict.fromkeys(("key", "value", "d_value"), "key_lengths")


def prepare(inputs: Arrays, rows: dict[str, int], cleaned: tuple[str, ...]) -> dict[str, jax.Array]:
    """The main operands that `rows` names, which are loaded that many rows at a time.

    Zero weights do not stop a NaN past a length from spreading through a product. So those that are to
    be `cleaned` get an *edge*: a copy of the one block that straddles the length, with zeros past it.
    """
    prepared = {name: align_rows(inputs[name]) for name in rows}
    for name in cleaned:
        if _LENGTHS[name] in inputs:
            x, length = prepared[name], inputs[_LENGTHS[name]].reshape(-1, 1)
            index = length // rows[name] * rows[name] + jnp.arange(rows[name], dtype=jnp.int32)[None]
            block = x.at[jnp.arange(len(x))[:, None], index].get(mode="clip")
            prepared[f"{name}_edge"] = jnp.where((index < length)[..., None, None], block, 0)
    return prepared


def load(refs: dict[str, Ref], name: str, tile: Tile, place: Place, barrier: Ref, column: Index = 0) -> None:
    """Starts to copy the block at `place`, from `column` on."""
    batch, head, block = place
    first = block * tile.rows
    if "page_table" in refs and name in CACHED:
        return pages.load(refs, name, tile, (batch, first, head), barrier)
    if "query_rows" in refs and name == "query":
        first += select(refs["query_rows"], batch, head)[0]
        return tile.load(refs[name], (0, first, head, 0), barrier, rows_axis=1)
    whole = functools.partial(tile.load, refs[name], (batch, first, head, column), barrier, rows_axis=1)
    if f"{name}_edge" not in refs:
        return whole()
    edge = functools.partial(tile.load, refs[f"{name}_edge"], (batch, 0, head, column), barrier, rows_axis=1)
    lax.cond(first + tile.rows > select(refs[_LENGTHS[name]], batch, head)[0], edge, whole)
