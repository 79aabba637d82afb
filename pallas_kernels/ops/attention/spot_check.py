"""Compares a pass's results with the reference at a sample of places, so that any size can be checked."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention import cache, groups, reference, scores
from pallas_kernels.ops.attention.backward import whole_output
from pallas_kernels.ops.attention.mixed import tiles
from pallas_kernels.ops.attention.mixed.problem import MixedAttention
from pallas_kernels.ops.attention.problem import OUTPUT, AttentionProblem
from pallas_kernels.ops.attention.tangent.problem import AttentionTangent

_TOKENS = 48
_MAX_SCORES = 1 << 26  # A gradient that sums over more is only checked to be finite.


class _Places(NamedTuple):
    batch: np.ndarray
    kv_heads: np.ndarray
    heads: np.ndarray
    rows: np.ndarray
    columns: np.ndarray


def error(problem: AttentionProblem, inputs: Arrays, outputs: Arrays) -> jax.Array:
    errors = (
        _of_backward(problem, inputs, outputs)
        if problem.is_backward
        else _of_forward(problem, inputs, outputs)
    )
    is_finite = [jnp.isfinite(x).all() for x in outputs.values()]
    return jnp.where(jnp.stack(is_finite).all(), jnp.stack(errors).max() / _tolerance(problem), jnp.inf)


def cached_error(problem: cache.CachedAttention, inputs: Arrays, outputs: Arrays) -> jax.Array:
    return error(cache.plain(problem), cache.unpack(problem, inputs), outputs)


def mixed_error(problem: MixedAttention, inputs: Arrays, outputs: Arrays) -> jax.Array:
    """Of some tokens, two at a time, each as a sequence of its own."""
    singles, operands = tiles.Cut(problem, 1, 1, problem.queries).tiled(inputs)

    def of_pair(pair: cache.CachedAttention, own: Arrays) -> jax.Array:
        rows = own["query_rows"].ravel()
        found = {
            name: x[0, rows, None] if name in OUTPUT else x[0].T[rows, :, None] for name, x in outputs.items()
        }
        return cached_error(*tiles.with_own_queries(pair, own), found)

    used = (operands["query_lengths"] > 0).sum(dtype=jnp.int32)
    pairs = (jnp.linspace(0, 1, _TOKENS, dtype=jnp.float32) * (used - 1).astype(jnp.float32)).astype(
        jnp.int32
    )
    return lax.map(lambda pair: of_pair(*groups.select(singles, operands, pair)), pairs.reshape(-1, 2)).max()


def tangent_error(problem: AttentionTangent, inputs: Arrays, outputs: Arrays) -> jax.Array:
    places = _places(problem, whole={"keys"})
    part = _part({name: inputs[name] for name in problem.primal().inputs}, places)
    pairs = {
        name: jnp.broadcast_arrays(part.read(name), _take(name, inputs[f"d_{name}"], places))
        for name in problem.moving
    }
    primals, tangents = ({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))

    def attend(moving: Arrays) -> tuple[jax.Array, jax.Array]:
        return reference.attention(problem, part._replace(inputs={**part.inputs, **moving}))

    expected = dict(zip(("d_out", "d_log_sum"), jax.jvp(attend, (primals,), (tangents,))[1], strict=True))
    errors = [_relative_error(_take(name, x, places), expected[name]) for name, x in outputs.items()]
    return jnp.stack(errors).max() / _tolerance(problem)


def _tolerance(problem: AttentionProblem) -> float:
    """Of a row's relative error: several times what rounding the products' operands causes."""
    if problem.dtype == jnp.float64:
        return 2.0**-36
    if problem.precision == "highest":
        return 2.0**-13
    # By default a TPU multiplies float32 as bfloat16.
    return 2.0**-7 if problem.dtype == jnp.float16 or problem.precision == "high" else 2.0**-5


def _of_forward(problem: AttentionProblem, inputs: Arrays, outputs: Arrays) -> list[jax.Array]:
    places = _places(problem, whole={"keys"})
    out, log_sum_exp = reference.attention(problem, _part(inputs, places))
    taken = {name: _take(name, x, places) for name, x in outputs.items()}
    errors = [_relative_error(taken["out"], out)]
    if "log_sum" in outputs:
        found = scores.log_sum_exp(problem, taken)
        errors.append(_relative_error(whole_output(taken), out))
        errors.append(jnp.where(found == log_sum_exp, 0, abs(found - log_sum_exp)).max())
    return errors


def _of_backward(problem: AttentionProblem, inputs: Arrays, outputs: Arrays) -> list[jax.Array]:
    errors = []
    for name in (name.removeprefix("d_") for name in outputs):
        places = _places(problem, whole=_summed_axes(problem, name))
        if name == "sinks":
            places = places._replace(columns=places.columns[:1])
        count = math.prod(map(len, (places.batch, places.heads, places.rows, places.columns)))
        if name in problem.auxiliary_gradients and count > _MAX_SCORES:
            continue
        part = _part(inputs, places)
        point = part.read(name).astype(
            inputs["log_sum"].dtype if name in ("query", "key", "value", "bias") else inputs[name].dtype
        )
        expected = jax.grad(functools.partial(_linearised_loss, problem, part, name))(point)
        found = _take(name, outputs[f"d_{name}"], places)
        if name in problem.auxiliary_gradients:  # One row: a single sum may cancel to almost nothing.
            found, expected = found.reshape(1, -1), expected.reshape(1, -1)
        errors.append(
            _relative_error(found, expected, floor=1.0 if name in problem.auxiliary_gradients else 2.0**-8)
        )
    return errors


def _linearised_loss(problem: AttentionProblem, part: reference.Part, name: str, x: jax.Array) -> jax.Array:
    """With the rows' statistics held fixed, a sum over scores that has the true loss's gradient."""
    inputs = {**part.inputs, name: x}
    part = part._replace(inputs=inputs)
    log_sum_exp = scores.log_sum_exp(problem, inputs)
    log_sum_exp = jnp.where(log_sum_exp == -jnp.inf, jnp.inf, log_sum_exp)[..., None]
    weights = jnp.exp(reference.masked_scores(problem, part) - log_sum_exp)
    totals = weights.sum(-1)
    if problem.has("sinks"):
        is_inside = part.query_index() < inputs.get("query_lengths", problem.queries)
        totals += jnp.where(is_inside, jnp.exp(inputs["sinks"] - log_sum_exp), 0)[..., 0]
    out, d_out = whole_output(inputs), inputs["d_out"].astype(weights.dtype)
    d_totals = inputs.get("d_log_sum", 0.0) - (out * d_out).sum(-1).swapaxes(1, 2)
    return (reference.weighted_values(problem, part, weights) * d_out).sum() + (totals * d_totals).sum()


def _summed_axes(problem: AttentionProblem, name: str) -> set[str]:
    if name == "query":
        return {"keys"}
    if name in ("key", "value"):
        return {"queries"}
    sizes = zip(("batch", "heads", "queries", "keys"), problem.inputs[name].shape, strict=False)
    return {axis for axis, size in sizes if size == 1}


def _places(problem: AttentionProblem, whole: set[str]) -> _Places:
    """All of the axes in `whole`, and of the others an even spread that includes both ends."""

    def along(axis: str, size: int, count: int) -> np.ndarray:
        count = size if axis in whole else min(size, count)
        return np.linspace(0, size - 1, count).round().astype(np.int32)

    kv_heads = along("heads", problem.kv_heads, 2)
    heads = (kv_heads[:, None] * problem.group + np.arange(problem.group, dtype=np.int32)).ravel()
    rows, columns = along("queries", problem.queries, _TOKENS), along("keys", problem.keys, _TOKENS)
    return _Places(along("batch", problem.batch, 2), kv_heads, heads, rows, columns)


def _part(inputs: Arrays, places: _Places) -> reference.Part:
    taken = {name: _take(name, x, places) for name, x in inputs.items()}
    return reference.Part(taken, jnp.asarray(places.rows), jnp.asarray(places.columns))


def _take(name: str, x: jax.Array, places: _Places) -> jax.Array:
    indices = [places.batch, places.heads, places.rows, places.columns][: x.ndim]
    if name in ("query", *OUTPUT, "d_out"):
        indices = [places.batch, places.rows, places.heads]
    elif name in ("key", "value"):
        indices = [places.batch, places.columns, places.kv_heads]
    indices = [
        index if size > 1 else np.zeros(1, np.int32) for index, size in zip(indices, x.shape, strict=False)
    ]
    return x[jnp.ix_(*map(jnp.asarray, indices))]


def _relative_error(found: jax.Array, expected: jax.Array, floor: float = 2.0**-8) -> jax.Array:
    """Row by row, since a late causal row is far smaller than an early one. Samples are of unit size."""
    dtype = jnp.float64 if expected.dtype == jnp.float64 else jnp.float32
    found, expected = found.astype(dtype), expected.astype(dtype)
    size = jnp.linalg.norm(expected, axis=-1)
    return (jnp.linalg.norm(found - expected, axis=-1) / (size + size.mean() / 2 + floor)).max()
