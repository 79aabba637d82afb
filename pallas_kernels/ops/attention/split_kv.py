"""Split-KV: several programs divide a tile's keys, and plain JAX merges their softmaxes."""

import operator

import jax
import jax.numpy as jnp

from pallas_kernels.core.problem import Arrays, Specs
from pallas_kernels.ops.attention import reference, softmax
from pallas_kernels.ops.attention.problem import OUTPUT, AttentionProblem
from pallas_kernels.ops.attention.softmax import OnlineSoftmax, Rows


def partial_specs(problem: AttentionProblem, splits: int) -> Specs:
    """The fields of `Rows` and the weighted values, for each split."""
    per_row = jax.ShapeDtypeStruct((splits, problem.batch, problem.heads, problem.queries), jnp.float32)
    weighted = jax.ShapeDtypeStruct((splits, *problem.outputs["out"].shape), jnp.float32)
    return dict.fromkeys(softmax.row_fields(problem), per_row) | {"weighted": weighted}


def merge(problem: AttentionProblem, inputs: Arrays, parts: Arrays) -> Arrays:
    online = OnlineSoftmax(problem, softmax.ArrayLayout())
    rows = Rows(*(parts[name][..., None] for name in Rows._fields if name in parts))
    stacked = rows, parts["weighted"].swapaxes(2, 3)
    if problem.has_fixed_bits:  # XLA orders a reduction by its whole shape.
        splits = range(len(rows.row_max))
        merged = online.combine([jax.tree.map(operator.itemgetter(split), stacked) for split in splits])
    else:
        merged = online.combine_stacked(*stacked)
    outputs = online.finish(reference.Part(inputs, jnp.arange(problem.queries), jnp.arange(1)), *merged)
    return {name: x.swapaxes(1, 2) if name in OUTPUT else x[..., 0] for name, x in outputs.items()}
