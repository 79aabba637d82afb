"""The tables of a ragged product (a grouped GEMM), computed from its group sizes in few XLA kernels."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import ArrayLike

from pallas_kernels.core.problem import Arrays, is_symbolic

GROUP, FIRST_ROW, ROW_END, TILES_IN_USE = range(4)
"""The columns of `tile_table`."""
_FEW_GROUPS = 1024
_NO_GROUPS = -(2**30)
"""An offset from which no array reaches group 0."""


def tile_table(
    sizes: jax.Array, rows: int, block: int, count: int, start: jax.Array | None = None
) -> jax.Array:
    """A row of int32 for each of `count` tiles. Those of spare tiles are zeros.

    Each group starts a new tile, and the rows past the last group form one more.
    The rows before `start` come first, under the same number as those past the last group.
    """
    groups = np.arange(len(sizes) + 1, dtype=np.int32)
    if start is not None:
        sizes, groups = jnp.append(start, sizes), np.insert(groups, 0, len(sizes))
    # XLA launches a kernel for each sum that waits for another. So these do not, and the columns share one.
    starts, first_tiles = (_sums_before(x, len(groups))[None] for x in (sizes, pl.cdiv(sizes, block)))
    ends = starts + jnp.minimum(jnp.pad(sizes, (0, 1), constant_values=rows)[None], rows - starts)
    tile_ends = first_tiles + pl.cdiv(ends - starts, block)
    tiles = jnp.arange(count, dtype=jnp.int32)[:, None]
    is_member = (first_tiles <= tiles) & (tiles < tile_ends)
    columns = groups[None], starts + (tiles - first_tiles) * block, ends, tile_ends[:, -1:]
    which = lax.broadcasted_iota(jnp.int32, (count, len(columns), len(groups)), 1)
    stacked = lax.select_n(which, *(jnp.broadcast_to(x[:, None], which.shape) for x in columns))
    return jnp.where(is_member[:, None], stacked, 0).sum(2, dtype=jnp.int32)


def group_bounds(sizes: jax.Array, start: jax.Array | None = None) -> jax.Array:
    """The start of each group, and then the end of the last."""
    return _sums_before(sizes, len(sizes) + 1) + (0 if start is None else start)


def largest_first(sizes: jax.Array, start: jax.Array | None = None) -> dict[str, jax.Array]:
    """Each `group`, with its `k_start` and `k_end`, in the order of falling size."""
    (order, _), bounds = stable_order(-sizes), group_bounds(sizes, start)
    return {"group": order, "k_start": bounds[:-1][order], "k_end": bounds[1:][order]}


def stable_order(keys: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The stable order, and its inverse. Comparing every pair of few keys takes fewer kernels than a sort."""
    places = jnp.arange(keys.size, dtype=jnp.int32)
    if is_symbolic(keys.size) or keys.size > _FEW_GROUPS:
        order = jnp.argsort(keys, stable=True).astype(jnp.int32)
        return order, jnp.zeros_like(order).at[order].set(
            places, unique_indices=True, mode="promise_in_bounds"
        )
    is_before = jnp.where(
        keys[None] == keys[:, None], places[None] < places[:, None], keys[None] < keys[:, None]
    )
    ranks = is_before.sum(1, dtype=jnp.int32)
    return jnp.where(ranks[None] == places[:, None], places[None], 0).sum(1, dtype=jnp.int32), ranks


def bounds_in(inputs: Arrays) -> jax.Array:
    """`group_bounds` for each of a problem's batch."""
    sizes, start = inputs["group_sizes"], inputs.get("group_start", jnp.zeros(1, jnp.int32))
    return jax.vmap(group_bounds)(sizes) + start[:, None]


def checked_offset(offset: ArrayLike) -> int | jax.Array:
    """`group_offset` as an int, or as an int32 scalar if it is traced."""
    value = offset if isinstance(offset, jax.core.Tracer) else np.asarray(offset)
    if not jnp.issubdtype(value.dtype, jnp.integer) or value.shape not in ((), (1,)):
        found = repr(offset) if value.dtype == object else f"{value.dtype}{list(value.shape)}"
        raise TypeError(f"group_offset must be one integer, not {found}.")
    if isinstance(value, jax.core.Tracer):
        return _in_32_bits(value.reshape(()))
    if value.item() < 0:
        raise ValueError(f"group_offset must not be negative, but is {value.item()}.")
    if value.item() > np.iinfo(np.int32).max:
        raise ValueError(f"group_offset must fit in 32 bits, but is {value.item()}.")
    return value.item()


def _in_32_bits(offset: jax.Array) -> jax.Array:
    """An offset that does not fit must not wrap round to a group."""
    limits, most = jnp.iinfo(offset.dtype), jnp.iinfo(jnp.int32).max
    if limits.max <= most:
        return offset.astype(jnp.int32)
    fits = (offset >= max(limits.min, _NO_GROUPS)) & (offset <= most)
    return jnp.where(fits, offset.astype(jnp.int32), _NO_GROUPS)


def held_groups(sizes: jax.Array, offset: int | jax.Array, count: int) -> dict[str, jax.Array]:
    """The operands for `count` groups from `offset` on, out of all `sizes`. Other groups have no rows."""
    places = jnp.arange(len(sizes), dtype=jnp.int32) - offset
    is_held = places[None] == jnp.arange(count, dtype=jnp.int32)[:, None]
    return {
        "group_sizes": jnp.where(is_held, sizes[None], 0).sum(1, dtype=jnp.int32),
        "group_start": jnp.where(places < 0, sizes, 0).sum(dtype=jnp.int32),
    }


def groups_in_use(sizes: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The first `count` groups that have rows, filled up with group 0, and each group's place among them."""
    places = _sums_before((sizes > 0).astype(jnp.int32), len(sizes))
    is_at = (sizes > 0)[None] & (places[None] == jnp.arange(count, dtype=jnp.int32)[:, None])
    return jnp.argmax(is_at, axis=1).astype(jnp.int32), jnp.minimum(places, count - 1)


def _sums_before(x: jax.Array, count: int) -> jax.Array:
    """The start of an exclusive scan. On a GPU `jnp.cumsum` is several kernels, and a masked sum is one."""
    if len(x) > _FEW_GROUPS:
        return jnp.cumulative_sum(x, dtype=x.dtype, include_initial=True)[:count]
    return jnp.where(jnp.tri(count, len(x), -1, dtype=bool), x[None], 0).sum(1, dtype=x.dtype)


def cut_to(sizes: jax.Array, rows: int) -> jax.Array:
    """int32 sizes that add up to at most `rows`, so that no kernel can be sent outside its arrays."""
    most = jax.core.min_dim(rows, jnp.iinfo(sizes.dtype).max)
    sizes = jnp.clip(sizes, 0, most).astype(jnp.int32)
    if not is_symbolic(rows) and len(sizes) * rows < 2**31:
        return jnp.clip(rows - _sums_before(sizes, len(sizes)), 0, sizes)
    ends = lax.associative_scan(lambda a, b: a + jnp.minimum(b, rows - a), sizes)
    return jnp.diff(ends, prepend=0)
