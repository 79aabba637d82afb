"""The backward pass: one to three kernels, and the plain JAX before and after them."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.backends.mosaic.common.launch import launch
from pallas_kernels.backends.mosaic.tma import tiles
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.padding import pad_to
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention import mosaic_tables, scores
from pallas_kernels.ops.attention.backward import (
    centres_keys,
    key_centre,
    padded_rows,
    postprocess,
    preprocess,
    sum_splits,
    summed_like_bias,
)
from pallas_kernels.ops.attention.hopper import auxiliary, schedule, sequences
from pallas_kernels.ops.attention.hopper.backward import dq_accumulator, maxima
from pallas_kernels.ops.attention.hopper.backward.mainloop import body
from pallas_kernels.ops.attention.hopper.backward.plan import (
    CONSUMERS,
    TILE,
    GradientKernel,
    allocate,
    carried_shape,
    converts_dq,
)
from pallas_kernels.ops.attention.hopper.schedule import Schedule
from pallas_kernels.ops.attention.plan import Plan, make_plan
from pallas_kernels.ops.attention.problem import AttentionProblem


@dataclasses.dataclass(frozen=True)
class BackwardConfig:
    sweeps: int
    """The count of kernels. 1 makes all gradients at once. 2 has a dQ kernel and no atomics, so its bits
    repeat. 3 also parts dK from dV, which wide heads need: both would not fit in the registers."""
    block_q: int
    """The queries that stream past a tile of keys."""
    block_k: int
    """The keys that stream past a tile of queries. With one kernel it is the tile of keys itself."""
    stages: int
    heads_at_once: int
    group_splits: int
    """The tiles among which a key head's query heads are divided, to fill the chip."""
    carries_dq: bool = False
    """With one kernel and few tiles of keys: a block takes a whole head, so that dQ needs no atomics."""


def gradient_kernels(problem: AttentionProblem, config: BackwardConfig) -> list[GradientKernel]:
    bias = ("bias",) if "bias" in problem.auxiliary_gradients else ()
    by_keys = {
        1: [("query", "value", "key", *bias)],
        2: [("value", "key", *bias)],
        3: [("value",), ("key", *bias)],
    }[config.sweeps]
    heads = problem.group // config.group_splits
    found = [
        GradientKernel("keys", x, config.block_q, config.stages, heads, config.carries_dq) for x in by_keys
    ]
    return (
        found
        if config.sweeps == 1
        else [*found, GradientKernel("queries", ("query",), config.block_k, config.stages)]
    )


def backward(problem: AttentionProblem, config: BackwardConfig, chip: Chip, inputs: Arrays) -> Arrays:
    rows = preprocess(problem, inputs)
    folded = maxima.folded(problem, rows)
    raw: dict[str, jax.Array] = {}
    for kernel in gradient_kernels(problem, config):
        raw |= _run(problem, kernel, config.heads_at_once, chip, inputs, folded)

    is_summed = "d_query" not in raw
    d_query = raw["dq_accumulator"].swapaxes(1, 2) if is_summed else raw["d_query"]
    d_query = d_query[:, : problem.queries, :, : problem.dim].astype(jnp.float32)
    d_key, d_value = (sum_splits(raw[f"d_{name}"], inputs[name].shape) for name in ("key", "value"))
    found = {"d_query": d_query, "d_key": d_key, "d_value": d_value} | mosaic_tables.gradients(problem, raw)
    if is_summed:
        found["d_query"] = d_query * scores.late_scale(problem)
    if "bias" in problem.auxiliary_gradients:
        found["d_bias"] = summed_like_bias(problem, raw["d_bias"].swapaxes(2, 3))
    return postprocess(problem, inputs, rows, found)


def _run(
    problem: AttentionProblem,
    kernel: GradientKernel,
    heads_at_once: int,
    chip: Chip,
    inputs: Arrays,
    rows: Arrays,
) -> dict[str, jax.Array]:
    plan = make_plan(problem, inputs, kernel.blocking)
    order = _schedule(problem, kernel, plan, heads_at_once, chip)
    loaded = dict.fromkeys(("query", "d_out"), kernel.blocking.queries) | dict.fromkeys(
        ("key", "value"), kernel.blocking.keys
    )
    arrays = sequences.prepare(inputs, loaded, cleaned=tuple(loaded))
    arrays |= auxiliary.prepare(problem, inputs, kernel.blocking) | order.tables(plan)
    for name, row in padded_rows(rows, kernel.blocking.queries).items():
        arrays[name] = lax.bitcast_convert_type(row, jnp.int32)  # as the scheduler's, whose buffer they share
    if "query" in kernel.makes and centres_keys(problem):
        arrays["key_centre"] = pad_to(key_centre(problem, inputs), -1, tiles.chunk_width(problem.dtype))

    sums = _sums(problem, kernel)
    heads = problem.heads // kernel.heads_per_tile
    stored = {
        f"d_{name}": jax.ShapeDtypeStruct(
            (*arrays[name].shape[:2], heads, arrays[name].shape[3]), problem.dtype
        )
        for name in kernel.in_registers
    }
    if kernel.carries_dq:
        stored["carried_dq"] = jax.ShapeDtypeStruct(
            (order.blocks, *carried_shape(problem, kernel)), jnp.float32
        )
        stored["d_query"] = jax.ShapeDtypeStruct(arrays["query"].shape, problem.dtype)
    elif converts_dq(problem, kernel, chip):
        order = dataclasses.replace(order, draws_all=True)
        stored["dq_accumulator"] = sums.pop("dq_accumulator")
        stored["d_query"] = jax.ShapeDtypeStruct(arrays["query"].shape, problem.dtype)
        sums |= dq_accumulator.counters(order)
    else:
        sums |= order.counter()
    return launch(
        functools.partial(body, problem, kernel, order, chip),
        arrays,
        stored,
        allocate(problem, kernel, chip),
        name="attention_backward_" + "_".join(kernel.makes),
        chip=chip,
        blocks=order.blocks,
        warpgroups=CONSUMERS + 1,
        sums=sums,
    )


def _schedule(
    problem: AttentionProblem, kernel: GradientKernel, plan: Plan, heads_at_once: int, chip: Chip
) -> Schedule:
    sizes = {
        "batch": problem.batch,
        "head": problem.heads // kernel.heads_per_tile,
        "tile": pl.cdiv(problem.keys if kernel.by_keys else problem.queries, TILE),
    }
    if kernel.carries_dq:
        order = Schedule.by_heads(sizes, chip.cores)
    elif problem.reproducible and "bias" in kernel.makes:
        batch, heads, _, keys = problem.inputs["bias"].shape
        shared = tuple(axis for axis, size in zip(sizes, (batch, heads, keys), strict=True) if size == 1)
        order = Schedule.serial(sizes, chip.cores, shared)
    else:
        minor, by_cost = auxiliary.most_shared_axis(problem), schedule.costs_differ(plan)
        order = Schedule.cached(sizes, chip.cores, heads_at_once, minor=minor, by_cost=by_cost)
    return dataclasses.replace(
        order, heads_per_plan=problem.group // kernel.heads_per_tile if kernel.by_keys else 1
    )


def _sums(problem: AttentionProblem, kernel: GradientKernel) -> dict[str, jax.ShapeDtypeStruct]:
    """What a kernel adds into, in whole blocks."""
    queries, sums = pl.align_to(problem.queries, kernel.block), {}
    if kernel.is_atomic:
        columns = tiles.chunk_count(problem.dim, jnp.float32) * tiles.chunk_width(jnp.float32)
        shape = (problem.batch, problem.heads, queries, columns)
        sums["dq_accumulator"] = jax.ShapeDtypeStruct(shape, jnp.float32)
    if "bias" in kernel.makes:
        batch, heads, bias_queries, keys = problem.inputs["bias"].shape
        shape = (batch, heads, pl.align_to(keys, TILE), queries if bias_queries > 1 else 8)
        sums["d_bias"] = jax.ShapeDtypeStruct(shape, jnp.float32)
    return {**sums, **(mosaic_tables.sums(problem) if "key" in kernel.makes else {})}
