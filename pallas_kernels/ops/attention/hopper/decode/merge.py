"""The segments' partial softmaxes, and the combine kernel, which merges them in a fixed order.

Segment (sequence b, split s) has slot b + s. Both numbers only grow along the work, so no two have the same.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.backends.mosaic.common import gather_scatter, layouts
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, Ref, divide
from pallas_kernels.backends.mosaic.common.launch import launch
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.problem import Arrays, Specs
from pallas_kernels.ops.attention import softmax
from pallas_kernels.ops.attention.hopper.decode import pack_gqa
from pallas_kernels.ops.attention.hopper.decode.pack_gqa import NARROWEST, Pack, Partial
from pallas_kernels.ops.attention.hopper.decode.stream_k import Segment
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.attention.softmax import Rows

MOST_AT_ONCE = 9


def _row_names(problem: AttentionProblem) -> list[str]:
    """Of the arrays that hold `Rows`."""
    return [f"partial_{name}" for name in softmax.row_fields(problem)]


def partial_specs(problem: AttentionProblem, splits: int) -> Specs:
    rows = (problem.batch + splits - 1) * problem.queries * problem.heads
    return {
        **dict.fromkeys(_row_names(problem), jax.ShapeDtypeStruct((rows,), jnp.float32)),
        "outs": jax.ShapeDtypeStruct((rows * problem.value_dim,), jnp.float32),
        "splits": jax.ShapeDtypeStruct((problem.batch * 2,), jnp.int32),
    }


def store_partial(pack: Pack, segment: Segment, split: jax.Array, partial: Partial, dims: jax.Array) -> None:
    store_rows(pack, split, partial[0])
    pack.store_matrix("outs", slot_start(pack, split) + pack.rows, dims, partial[1])
    note_splits(pack, segment, split)


def store_rows(pack: Pack, split: jax.Array, rows: Rows) -> None:
    for name, x in zip(_row_names(pack.problem), jax.tree.leaves(rows), strict=True):
        pack.store_vector(name, slot_start(pack, split) + pack.rows, x)


def note_splits(pack: Pack, segment: Segment, split: jax.Array) -> None:
    @pl.when((split == segment.first_split) & (pack.number == 0))
    def _() -> None:
        pack.refs["splits"][2 * segment.batch] = segment.first_split
        pack.refs["splits"][2 * segment.batch + 1] = segment.last_split


def merge(
    problem: AttentionProblem, splits: int, chip: Chip, arrays: Arrays, results: Arrays, *, skips_whole: bool
) -> Arrays:
    """`arrays` holds the partial results. It updates `results`, or makes them if there are none yet.

    It `skips_whole` sequences if the decode kernel has finished those that lay in one split.
    """
    return launch(
        functools.partial(_body, problem, splits, skips_whole),
        arrays,
        {} if results else pack_gqa.flat_specs(problem.outputs),
        (),
        name="attention_merge",
        chip=chip,
        blocks=problem.batch * math.prod(_grid(problem)),
        updates=results,
        warpgroups=1,
        scatters=True,
    )


def _grid(problem: AttentionProblem) -> tuple[int, int]:
    """A sequence's blocks. Each takes eight rows, and a band of their value dims."""
    return pack_gqa.count_packs(problem, NARROWEST), pl.cdiv(problem.value_dim, _band(problem))


def _band(problem: AttentionProblem) -> int:
    """Wide values take fewer and larger blocks, since even one with nothing to do takes time to launch."""
    has_many_blocks = problem.value_dim > 256 and problem.batch * problem.queries * problem.heads > 2048
    return 256 if has_many_blocks else WARPGROUP_ROWS


def _body(problem: AttentionProblem, splits: int, skips_whole: bool, refs: dict[str, Ref], _: Any) -> None:
    packs, bands = _grid(problem)
    rest, band = divide(lax.axis_index("block"), bands)
    pack = Pack(problem, refs, NARROWEST, *divide(rest, packs))
    first, last = (refs["splits"][2 * pack.batch + i] for i in range(2))
    is_due = pack.first_row < pack.stored_rows if problem.has("query_rows") else True
    pl.when(is_due & (first < last) if skips_whole else is_due)(
        lambda: _merge(pack, band, splits, first, last)
    )


def _merge(pack: Pack, band: jax.Array, splits: int, first: jax.Array, last: jax.Array) -> None:
    problem = pack.problem
    # The time goes on waiting for L2, so all the segments that a sequence is likely to have load together.
    at_once = min(pl.cdiv(splits, problem.batch) + 1, splits, MOST_AT_ONCE)
    if problem.has_fixed_bits:
        at_once = min(splits // problem.batch, MOST_AT_ONCE)
    dims = band * _band(problem) + layouts.iota((_band(problem), NARROWEST), 0)
    online = pack_gqa.online_softmax(problem)

    def absorb(turn: jax.Array, merged: Partial) -> Partial:
        parts = [_load_partial(pack, first + turn * at_once + i, last, dims) for i in range(at_once)]
        return online.combine([merged, *parts])

    no_rows = online.empty(pack_gqa.per_column(NARROWEST, -jnp.inf), pack_gqa.per_column(NARROWEST, 0))
    nothing: Partial = no_rows, layouts.full(dims.shape, 0)
    turns = divide(last - first, at_once)[0] + 1
    pack.store_results(lax.fori_loop(jnp.int32(0), turns, absorb, nothing), dims, band)


def slot_start(pack: Pack, split: jax.Array) -> jax.Array:
    """The first row of the pack's key head, among all partial results."""
    key_head = (pack.batch + split) * pack.problem.kv_heads + pack.key_head
    return key_head * pack_gqa.rows_per_key_head(pack.problem)


def _load_partial(pack: Pack, split: jax.Array, last: jax.Array, dims: jax.Array) -> Partial:
    """Past the last split, it rereads the last one with zero weight."""
    rows = slot_start(pack, jnp.minimum(split, last)) + pack.rows
    row_max, *sums = (
        gather_scatter.gather(pack.refs[name], rows, layouts.PER_COLUMN) for name in _row_names(pack.problem)
    )
    positions = layouts.spread(rows * pack.problem.value_dim, dims.shape, 1) + dims
    out = gather_scatter.gather(pack.refs["outs"], positions, layouts.MATRIX)
    return Rows(jnp.where(split <= last, row_max, -jnp.inf), *sums), out
