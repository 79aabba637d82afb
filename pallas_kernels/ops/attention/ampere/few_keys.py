"""The backward kernel for few keys. A warpgroup takes the scores of 64 queries, and 64 keys' gradients.

The weights and then their scores' gradient pass between them through one buffer, which is all that the
smaller cards have room for. A wide head's gradients would not fit in a warpgroup's registers, so two
warpgroups compute the same scores, and each takes half of the head dim.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.backends.mosaic.ampere import mma, thread_block, tiles, windows
from pallas_kernels.backends.mosaic.ampere.thread_block import ThreadBlock
from pallas_kernels.backends.mosaic.ampere.tiles import Tile
from pallas_kernels.backends.mosaic.common import layouts
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, Ref, divide, ravel
from pallas_kernels.backends.mosaic.common.launch import scratch_bytes
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention import few_keys, scores
from pallas_kernels.ops.attention.ampere import operands
from pallas_kernels.ops.attention.ampere.block import Block
from pallas_kernels.ops.attention.ampere.operands import OF_KEYS, OF_QUERIES
from pallas_kernels.ops.attention.ampere.stream import Stream
from pallas_kernels.ops.attention.backward import summed_like_bias
from pallas_kernels.ops.attention.few_keys import FewKeysConfig, Steps
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.attention.visibility import Blocking

_WARPGROUPS_ON_A_CORE = 2
"""With all the registers that a thread can have."""
_WIDEST_PART = 128
_SPILLED_REGISTERS = 32
"""With a wide head, spilling so many costs less than the several sweeps of the general kernels."""


def suits(problem: AttentionProblem, chip: Chip) -> bool:
    registers = few_keys.score_registers(problem) + _columns(problem) - _SPILLED_REGISTERS * is_wide(problem)
    if registers > few_keys.MATRIX_REGISTERS or _warpgroups(problem) > _WARPGROUPS_ON_A_CORE:
        return False
    return scratch_bytes(_allocate(problem, 1)) <= chip.scratch_bytes


def is_wide(problem: AttentionProblem) -> bool:
    return problem.dim > _WIDEST_PART


def configs(problem: AttentionProblem, chip: Chip) -> tuple[FewKeysConfig, ...]:
    places = chip.cores * _WARPGROUPS_ON_A_CORE // _warpgroups(problem)
    return _steps(problem).configs(problem.batch * problem.kv_heads, places)


def backward(problem: AttentionProblem, config: FewKeysConfig, chip: Chip, inputs: Arrays) -> Arrays:
    size, splits, warpgroups, sums = _steps(problem).rows, config.query_splits, _warpgroups(problem), {}
    is_long = _steps(problem).count > splits
    room = chip.scratch_bytes * warpgroups // _WARPGROUPS_ON_A_CORE
    stages = 2 if is_long and scratch_bytes(_allocate(problem, 2)) <= room else 1
    by_split = jax.ShapeDtypeStruct(
        (splits, *inputs["key"].shape), jnp.float32 if splits > 1 else problem.dtype
    )
    specs = {"d_query": problem.outputs["d_query"], "d_key": by_split, "d_value": by_split}
    if problem.auxiliary_gradients:
        sums["d_bias"] = jax.ShapeDtypeStruct(
            (math.prod(_bias_bands(problem)), WARPGROUP_ROWS * size), jnp.float32
        )
    raw = thread_block.launch(
        functools.partial(_body, problem, config, operands.algorithm(problem, chip)),
        operands.prepare(problem, inputs, Blocking(size, size)),
        jax.tree.map(operands.as_matrix, specs),
        _allocate(problem, stages),
        name="attention_backward_few_keys",
        chip=chip,
        blocks=problem.batch * problem.kv_heads * splits,
        warpgroups=warpgroups,
        sums=sums,
    )
    found = {name: raw[name].reshape(spec.shape) for name, spec in specs.items()}
    found |= {f"d_{name}": found[f"d_{name}"].sum(0).astype(problem.dtype) for name in OF_KEYS}
    if sums:
        d_bias = windows.from_fragments(raw["d_bias"]).reshape(*_bias_bands(problem)[:2], -1, size)
        found["d_bias"] = summed_like_bias(problem, d_bias)
    return found


def _steps(problem: AttentionProblem) -> Steps:
    """A block of scores is square."""
    return Steps(problem, few_keys.padded_keys(problem))


def _warpgroups(problem: AttentionProblem) -> int:
    return few_keys.padded_keys(problem) // WARPGROUP_ROWS * _parts(problem)


def _parts(problem: AttentionProblem) -> int:
    return pl.cdiv(problem.dim, _WIDEST_PART)


def _columns(problem: AttentionProblem) -> int:
    """Of a warpgroup's gradients."""
    return pl.align_to(pl.cdiv(problem.dim, _parts(problem)), operands.column_unit(problem, "key"))


def _bias_bands(problem: AttentionProblem) -> tuple[int, int, int]:
    """The bias's batch elements and heads, and its bands of 64 queries."""
    batch, heads, queries, _ = problem.inputs["bias"].shape
    return batch, heads, pl.cdiv(queries, WARPGROUP_ROWS)


def _allocate(problem: AttentionProblem, stages: int) -> dict[str, Any]:
    size, parts = few_keys.padded_keys(problem), _parts(problem)
    slots = dict.fromkeys(OF_KEYS, 1) | dict.fromkeys(OF_QUERIES, stages)
    buffers = {
        name: tiles.allocate(x, size, parts * _columns(problem), problem.dtype) for name, x in slots.items()
    }
    return buffers | {"traded": tiles.allocate(parts, size, size, problem.dtype)}


def _body(
    problem: AttentionProblem,
    config: FewKeysConfig,
    algorithm: mma.Algorithm,
    threads: ThreadBlock,
    refs: dict[str, Ref],
    scratch: dict[str, Ref],
) -> None:
    steps, stages = _steps(problem), scratch["query"].shape[0]
    number, split = divide(threads.number, config.query_splits)
    (batch, key_head), (start, stop) = divide(number, problem.kv_heads), steps.bounds(config, split)
    tile = Block(
        problem, Blocking(steps.rows, steps.rows), threads, refs, batch, key_head * problem.group, 0, 0
    ).moved(shares_rows=is_wide(problem))
    keys, values = (Tile.of(scratch[name]) for name in OF_KEYS)
    traded, columns = Tile.of(scratch["traded"], tile.value_part), _columns(problem)

    def own_columns(operand: Tile) -> Tile:
        return operand.column_band(tile.value_part * columns, columns)

    def block_of(step: jax.Array) -> Block:
        head, block = steps.place(key_head, step)
        return tile.moved(head=head, first_query=block * steps.rows)

    stream = Stream(threads, scratch, block_of, stop, operands.fetch)
    for name in OF_KEYS:
        operands.fetch(tile, name, Tile.of(scratch[name]))
    for ahead in range(stages):
        stream.fetch(OF_QUERIES, start + ahead)

    def over_queries(matrix: jax.Array, right: Tile, total: jax.Array) -> jax.Array:
        """Adds this warpgroup's keys' share of every warpgroup's `matrix`, transposed, times `right`."""
        tile.left(traded).write(matrix)
        threads.sync()
        own = traded.column_band(tile.row_part * WARPGROUP_ROWS, WARPGROUP_ROWS)
        total = mma.product(algorithm, own.T, own_columns(right), layouts.carried(total, layouts.MATRIX))
        threads.sync()
        return layouts.carried(total)

    def take_step(step: jax.Array, sums: Arrays) -> Arrays:
        block, (query, d_out) = block_of(step), (stream.tile(name, step) for name in OF_QUERIES)
        threads.wait(stages - 1)
        dots = mma.product(algorithm, block.left(query), keys.T)
        d_weights = functools.partial(mma.product, algorithm, block.left(d_out), values.T)
        found = few_keys.whole_rows(problem, block, dots, d_weights)
        _add_bias_gradient(block, found.d_bias)
        d_value = over_queries(found.weights, d_out, sums["value"])
        d_key = over_queries(found.high, query, sums["key"])
        stream.fetch(OF_QUERIES, step + stages)
        own_keys = own_columns(keys)
        d_query = mma.product(algorithm, found.high, own_keys, mma.product(algorithm, found.low, own_keys))
        operands.store(block, refs["d_query"], d_query * scores.late_scale(problem))
        return {"key": d_key, "value": d_value}

    zeros = layouts.carried(layouts.full((WARPGROUP_ROWS, columns), 0.0))
    sums = layouts.carried(
        lax.fori_loop(start, stop, take_step, dict.fromkeys(OF_KEYS, zeros)), layouts.MATRIX
    )
    by_keys = tile.moved(blocking=Blocking(steps.rows, steps.rows, "keys"))
    operands.store(by_keys, refs["d_key"], sums["key"] * scores.late_scale(problem), split)
    operands.store(by_keys, refs["d_value"], sums["value"], split)


def _add_bias_gradient(block: Block, d_bias: jax.Array) -> None:
    """An axis that the bias lacks is summed afterwards."""
    if "d_bias" not in block.refs:
        return
    batch, head, query, _ = block.corner
    band = ravel(_bias_bands(block.problem), (batch, head, divide(query, WARPGROUP_ROWS)[0]))
    pl.when((query < block.problem.queries) & (block.value_part == 0))(
        lambda: windows.add_in_fragments(block.refs["d_bias"], band, d_bias)
    )
