"""Random inputs that cost what real ones do: masks are causal, and segments are documents."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention.cache import is_latent
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.attention.tangent.problem import AttentionTangent
from pallas_kernels.ops.attention.xla.forward import forward
from pallas_kernels.ops.attention.xla.tiling import Config

_DOCUMENTS = 8


def sample(problem: AttentionProblem, key: jax.Array) -> Arrays:
    first_pass = problem.forward_pass()
    names = [name for name in problem.inputs if name not in first_pass.outputs]
    keys = jax.random.split(key, len(names))
    inputs = {name: _operand(problem, name, own) for name, own in zip(names, keys, strict=True)}
    if problem.has("query_offset") and problem.has("key_lengths"):  # The queries are the last tokens.
        offset = jnp.maximum(inputs["key_lengths"] - problem.queries, 0)
        inputs["query_offset"] = offset[: problem.inputs["query_offset"].shape[0]]
    if problem.is_backward:
        block = 512 if problem.batch * problem.heads <= 256 else 128
        inputs |= forward(
            first_pass, Config(block, block), {name: inputs[name] for name in first_pass.inputs}
        )
    return {name: jnp.broadcast_to(inputs[name], x.shape).astype(x.dtype) for name, x in problem.operands}


def sample_cached(problem: AttentionProblem, key: jax.Array) -> Arrays:
    inputs = dict(sample(problem, key))
    for name in ("key_scale", "value_scale"):
        if problem.has(name):
            inputs[name] = 0.75 + jnp.tanh(inputs[name]) / 4
    if problem.has("page_table"):
        shuffled = jax.random.permutation(key, len(inputs["key"])).astype(jnp.int32)
        inputs["page_table"] = jnp.resize(shuffled, inputs["page_table"].shape)
    if is_latent(problem):
        inputs |= {name: inputs[name.replace("value", "key")] for name in inputs if name.startswith("value")}
    return inputs


def sample_tangent(problem: AttentionTangent, key: jax.Array) -> Arrays:
    """No kernel reads the forward pass's outputs, so they are noise like the tangents."""
    keys = jax.random.split(key, len(problem.operands))
    noise = {
        name: _noise(own, x.shape, x.dtype) for (name, x), own in zip(problem.operands, keys, strict=True)
    }
    return noise | dict(sample(problem.primal(), jax.random.fold_in(key, 1 << 20)))


def sample_mixed(problem: AttentionProblem, key: jax.Array) -> Arrays:
    """Sequences decode a token each, and the first ones fill the other rows with prompts."""
    inputs = dict(sample_cached(problem, key))
    sequence = lax.iota(jnp.int32, problem.batch + 1).reshape(-1, 1, 1, 1)
    prompts = min(max(problem.queries - problem.batch, 0), problem.batch * (problem.keys - 1))
    starts = jnp.minimum(sequence + jnp.minimum(sequence * (problem.keys - 1), prompts), problem.queries)
    counts = starts[1:] - starts[:-1]
    lengths = jnp.maximum(inputs["key_lengths"], counts)
    # The only `mask_mod` here is a traced window's, whose offset is that of a query's first key.
    reach = inputs[problem.mask_mod.operands[0]].reshape(-1, 1, 1, 1) if problem.mask_mod else 0
    per_sequence = {
        "query_starts": starts[:-1],
        "query_lengths": counts,
        "key_lengths": lengths,
        "query_offset": lengths - counts - reach,
    }
    return inputs | per_sequence


def _operand(problem: AttentionProblem, name: str, key: jax.Array) -> jax.Array:
    shape, dtype = problem.inputs[name].shape, problem.inputs[name].dtype
    if name in ("query_lengths", "key_lengths"):
        size = problem.queries if name == "query_lengths" else problem.keys
        return jax.random.randint(key, shape, size // 4 + 1, size + 1, dtype)
    if name in ("query_offset", "query_starts"):
        return jnp.full(shape, max(problem.keys - problem.queries, 0), dtype)
    if name in ("query_segments", "key_segments"):
        return _documents(shape, 2 if name == "query_segments" else 3, dtype)
    if name == "mask":
        row, column = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (2, 3))
        return column <= (
            row + max(problem.keys - problem.queries, 0) if shape[2] > 1 else problem.keys * 3 // 4
        )
    if name == "scale":
        return jnp.full(shape, problem.dim**-0.5, dtype)
    if name.startswith("dropout_seed"):
        return jax.random.bits(key, shape, dtype)
    if name.startswith(("score_mod", "mask_mod")):
        return _closed_over(key, shape, dtype, problem.keys)
    return _noise(key, shape, dtype)


def _noise(key: jax.Array, shape: tuple[int, ...], dtype: jnp.dtype) -> jax.Array:
    """Drawn in float32: JAX's own 16-bit normals take only a few hundred values."""
    return jax.random.normal(key, shape, jnp.float32).astype(dtype)


def _documents(shape: tuple[int, ...], axis: int, dtype: jnp.dtype) -> jax.Array:
    """Sorted ids of documents whose lengths differ."""
    fraction = lax.broadcasted_iota(jnp.float32, shape, axis) / shape[axis]
    return (fraction**1.5 * _DOCUMENTS).astype(dtype)


def _closed_over(key: jax.Array, shape: tuple[int, ...], dtype: jnp.dtype, keys: int) -> jax.Array:
    """Nothing tells what a user's values mean. These pass for slopes, lengths and ids."""
    if dtype == jnp.bool_:
        return jax.random.bernoulli(key, 0.75, shape)
    if jnp.issubdtype(dtype, jnp.floating):
        return jax.random.uniform(key, shape, jnp.float32, 2**-8, 2**-4).astype(dtype)
    if len(shape) > 4:
        return _documents(shape, len(shape) - 1, dtype)
    return jax.random.randint(key, shape, 1, keys // 4 + 2, jnp.int32).astype(dtype)
