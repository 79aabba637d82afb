"""What a benchmark call should give, in plain float32 JAX, cheap enough to compute at full size."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.workloads.calls import ACTIVATIONS, Attention, Call, Inputs, Matmul

SCORES_AT_ONCE = 1 << 26


def expected(call: Call, inputs: Inputs) -> Inputs:
    """Ten bits hold 16-bit inputs exactly, so only float32 calls need the slowest products."""
    forward: Any = _attention if isinstance(call, Attention) else _matmul
    with jax.default_matmul_precision("highest" if call.dtype == "float32" else "tensorfloat32"):
        return call.program(functools.partial(forward, call))({n: _widened(x) for n, x in inputs.items()})


def error(got: Inputs, want: Inputs) -> jax.Array:
    """The largest relative error, in the 2-norm, among the result and the gradients."""

    def relative(name: str) -> jax.Array:
        gap = got[name].astype(jnp.float32) - want[name]
        return jnp.sqrt(jnp.sum(gap**2) / jnp.sum(want[name] ** 2))

    errors = jnp.stack([relative(name) for name in want])
    return jnp.max(jnp.where(jnp.isnan(errors), jnp.inf, errors))


def tolerance(call: Call) -> float:
    """A few times what rounding the result costs. It catches wrong work; the tests hold the tight bounds."""
    return 5e-3 if call.dtype == "float32" else 2e-2


def _widened(x: jax.Array) -> jax.Array:
    if hasattr(x, "dequantize"):
        return x.dequantize()
    return x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x


def _attention(call: Attention, inputs: Inputs) -> jax.Array:
    key, value = inputs["key"], inputs["value"]
    if call.page_size:
        key, value = (
            x[inputs["page_table"]].reshape(call.batch, call.keys, *x.shape[2:]) for x in (key, value)
        )
    rows = int(np.clip(SCORES_AT_ONCE // (call.batch * call.heads * call.keys), 1, call.queries))
    chunks = -(-call.queries // rows)
    # The last chunk repeats the last row, whose copies are cut off again below.
    indices = np.minimum(np.arange(chunks * rows), call.queries - 1).reshape(chunks, rows)
    attend = jax.checkpoint(functools.partial(_attend, call, inputs | {"key": key, "value": value}))
    out = lax.map(attend, jnp.asarray(indices, jnp.int32))
    return jnp.moveaxis(out, 0, 1).reshape(call.batch, -1, *call.out_shape[2:])[:, : call.queries]


def _attend(call: Attention, inputs: Inputs, rows: jax.Array) -> jax.Array:
    """Some rows of the result, for every sequence and head."""
    grouped = (call.kv_heads, call.heads // call.kv_heads)
    query = inputs["query"][:, rows].reshape(call.batch, len(rows), *grouped, call.dim)
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", query, inputs["key"]) * call.dim**-0.5
    scores = scores.reshape(call.batch, call.heads, len(rows), call.keys)
    column = jnp.arange(call.keys, dtype=jnp.int32).reshape(1, 1, 1, -1)
    if call.soft_cap:
        scores = call.soft_cap * jnp.tanh(scores / call.soft_cap)
    if call.bias:
        scores += inputs["bias"][:, :, rows]
    if call.alibi:
        scores += call.slopes.reshape(1, -1, 1, 1) * (column - rows.reshape(1, 1, -1, 1)).astype(jnp.float32)
    first, stop = (jnp.asarray(edge)[:, rows][:, None, :, None] for edge in call.visible_keys())
    scores = jnp.where((first <= column) & (column < stop), scores, -jnp.inf)
    log_sum = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
    if call.sinks:
        log_sum = jnp.logaddexp(log_sum, inputs["sinks"].reshape(1, -1, 1, 1))
    weights = jnp.exp(scores - log_sum).reshape(call.batch, *grouped, len(rows), call.keys)
    out = jnp.einsum("bhgqk,bkhd->bqhgd", weights, inputs["value"])
    return out.reshape(call.batch, len(rows), *call.out_shape[2:])


def _matmul(call: Matmul, inputs: Inputs) -> jax.Array:
    if not call.groups:
        return plain_matmul(call, inputs)
    # Every group is padded to the largest, which makes it one batched product.
    sizes = call.group_sizes
    starts, group = np.cumsum(sizes) - sizes, np.repeat(np.arange(call.groups), sizes)
    rows = np.minimum(starts[:, None] + np.arange(sizes.max()), call.m - 1)
    return (inputs["lhs"][rows] @ inputs["rhs"])[group, np.arange(call.m) - starts[group]]


def plain_matmul(call: Matmul, inputs: Inputs) -> jax.Array:
    """As a JAX user writes it, in the dtype of the inputs."""
    out = lax.dot_general(inputs["lhs"], inputs["rhs"], call.dimension_numbers)
    if call.bias:
        out += inputs["bias"][None]
    if call.activation:
        out = ACTIVATIONS[call.activation](out)
    if call.gated:
        out *= inputs["lhs"] @ inputs["up"]
    return out + inputs["residual"] if call.residual else out
