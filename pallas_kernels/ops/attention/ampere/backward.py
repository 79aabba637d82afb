"""The backward pass. A dKV kernel keeps a tile of keys, and adds its share of dQ to global memory atomically.

Where the bits must repeat, or registers are short, dQ gets a kernel of its own that keeps a tile of queries.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from pallas_kernels.backends.mosaic.ampere import thread_block
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.padding import pad_to
from pallas_kernels.core.problem import Arrays, Specs
from pallas_kernels.ops.attention import mosaic_tables
from pallas_kernels.ops.attention.ampere import dense_bias, derivative, dq_accumulator, operands
from pallas_kernels.ops.attention.ampere.sweep import Sweep, mainloop
from pallas_kernels.ops.attention.backward import key_centre, postprocess, preprocess
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.attention.route import Grid, plan_tables
from pallas_kernels.ops.attention.visibility import Blocking


@dataclasses.dataclass(frozen=True)
class BackwardConfig:
    tile_k: int
    """The keys that a thread block keeps, while `block_q` queries at a time stream past."""
    block_q: int
    key_warpgroups: int
    key_stages: int
    tile_q: int = 0
    """The queries that a block of the dQ kernel keeps, while `block_k` keys stream past. 0 is atomic dQ."""
    block_k: int = 0
    query_warpgroups: int = 0
    query_stages: int = 0
    group_splits: int = 1
    """The blocks among which a key head's query heads are divided, to fill the chip."""
    key_sweeps: int = 1
    """2 makes the gradients of keys and of values apart. With wide heads, both would not fit in registers."""

    @property
    def sweeps(self) -> list[Sweep]:
        with_keys = ("key",) if self.tile_q else ("key", "query")
        kinds = [(*with_keys, "value")] if self.key_sweeps == 1 else [with_keys, ("value",)]
        shape = Blocking(self.block_q, self.tile_k, "keys"), self.key_warpgroups, self.key_stages
        by_queries = Sweep(
            ("query",), Blocking(self.tile_q, self.block_k), self.query_warpgroups, self.query_stages
        )
        return [Sweep(makes, *shape, self.group_splits) for makes in kinds] + [by_queries] * bool(self.tile_q)


def backward(problem: AttentionProblem, config: BackwardConfig, chip: Chip, inputs: Arrays) -> Arrays:
    rows = preprocess(problem, inputs, operands.algorithm(problem, chip).rounded)
    found: dict[str, jax.Array] = {}
    for sweep in config.sweeps:
        found |= _gradients(problem, sweep, chip, inputs, rows)
    if "bias" in problem.auxiliary_gradients:
        found["d_bias"] = _bias_gradient(problem, chip, inputs, rows)
    return postprocess(problem, inputs, rows, found)


def _bias_gradient(problem: AttentionProblem, chip: Chip, inputs: Arrays, rows: Arrays) -> jax.Array:
    """Unless it is dense, its gradient is a sum for each key or each query, which a sweep can make."""
    shape, block = inputs["bias"].shape, dense_bias.streamed_block(problem, chip)
    if 1 not in shape[2:]:
        return dense_bias.gradient(problem, chip, inputs, rows)
    if shape[3] > 1:
        sweep = Sweep(("bias",), Blocking(block, WARPGROUP_ROWS, "keys"), 1, 1, problem.group)
    else:
        sweep = Sweep(("bias",), Blocking(WARPGROUP_ROWS, block), 1, 1)
    tokens = problem.keys if sweep.by_keys else problem.queries
    spec = jax.ShapeDtypeStruct((problem.batch * problem.heads * tokens,), jnp.float32)
    sums = _launch(problem, sweep, chip, inputs, rows, {"d_bias": spec})["d_bias"]
    sums = sums.reshape(problem.batch, problem.heads, *((1, tokens) if sweep.by_keys else (tokens, 1)))
    return sums.sum([axis for axis, size in enumerate(shape) if size == 1], keepdims=True)


def _gradients(problem: AttentionProblem, sweep: Sweep, chip: Chip, inputs: Arrays, rows: Arrays) -> Arrays:
    splits = sweep.group_splits
    dtype = problem.dtype if splits == 1 and problem.scale is not None else jnp.float32
    specs = {f"d_{name}": jax.ShapeDtypeStruct((splits, *inputs[name].shape), dtype) for name in sweep.stores}
    found = _launch(problem, sweep, chip, inputs, rows, jax.tree.map(operands.as_matrix, specs))
    gradients = {name: found[name].reshape(spec.shape).sum(0) for name, spec in specs.items()}
    if sweep.adds_dq:
        gradients["d_query"] = dq_accumulator.gradient(problem, sweep.warpgroups, found["dq_accumulator"])
    return gradients | (mosaic_tables.gradients(problem, found) if "key" in sweep.makes else {})


def _launch(
    problem: AttentionProblem, sweep: Sweep, chip: Chip, inputs: Arrays, rows: Arrays, outputs: Specs
) -> Arrays:
    blocking, scratch = sweep.blocking, sweep.scratch(problem)
    grid = Grid.of(problem, blocking, chip, sweep.heads(problem))
    arrays = operands.prepare(problem, inputs, blocking) | plan_tables(problem, inputs, blocking)
    arrays |= derivative.flat_statistics(rows, blocking)
    if "key_centre" in scratch:
        centre = pad_to(key_centre(problem, inputs).astype(jnp.float32), -1, operands.width(problem, "key"))
        arrays["key_centre"] = centre.reshape(-1, centre.shape[-1])
    sums = {"dq_accumulator": dq_accumulator.spec(problem, sweep.warpgroups)} if sweep.adds_dq else {}
    return thread_block.launch(
        functools.partial(mainloop, problem, sweep, operands.algorithm(problem, chip), grid),
        arrays,
        outputs,
        scratch,
        name="attention_backward_" + "_".join(sweep.makes),
        chip=chip,
        blocks=grid.size,
        warpgroups=sweep.warpgroups,
        sums={**sums, **(mosaic_tables.sums(problem) if "key" in sweep.makes else {})},
        approximates=operands.approximates(problem),
    )
