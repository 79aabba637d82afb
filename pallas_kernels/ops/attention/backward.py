"""Plain JAX before and after the backward kernels of every backend."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.core.padding import pad_to
from pallas_kernels.core.problem import Arrays, is_symbolic
from pallas_kernels.ops.attention import scores, visibility
from pallas_kernels.ops.attention.problem import NO_WEIGHTS, AttentionProblem
from pallas_kernels.ops.attention.visibility import Blocking

ROWS = ("log2_sum", "delta", "row_max")
"""The names in `preprocess`."""
_SAMPLED_KEYS = 16
_EXPONENT_BITS = 0x7F800000


def whole_output(arrays: Arrays) -> jax.Array:
    """The output before it was rounded, as far as the forward pass kept it."""
    dtype = arrays["log_sum"].dtype
    out = arrays["out"].astype(dtype)
    return out - arrays["out_error"].astype(dtype) if "out_error" in arrays else out


def preprocess(
    problem: AttentionProblem, inputs: Arrays, rounded: Callable[[jax.Array], jax.Array] = lambda x: x
) -> dict[str, jax.Array]:
    """What the kernels need of each row, as [batch, heads, queries].

    `delta` is what the softmax subtracts from each weight's gradient. The two nearly cancel, so it must see
    `d_out` as the kernel's products do, which may have `rounded` float32.
    `log2_sum` is +inf in a row that has no weights.
    """
    log_sum = inputs["log_sum"]
    d_out = rounded(inputs["d_out"]).astype(log_sum.dtype)
    delta = (whole_output(inputs) * d_out).sum(-1).swapaxes(1, 2)
    if "d_log_sum" in inputs:
        delta -= inputs["d_log_sum"]
    is_live = log_sum != NO_WEIGHTS
    if problem.has("query_lengths"):
        is_live &= lax.broadcasted_iota(jnp.int32, log_sum.shape, 2) < inputs["query_lengths"][..., 0]
    return {
        "log2_sum": jnp.where(is_live, log_sum * scores.LOG2_E, jnp.inf),
        "delta": jnp.where(is_live, delta, 0.0),
        "row_max": inputs["row_max"],
    }


def padded_rows(rows: Arrays, block: int) -> dict[str, jax.Array]:
    """Those of `preprocess`, in whole blocks of queries. The padding has no weights."""
    return {name: pad_to(x, -1, block, jnp.inf if name == "log2_sum" else 0) for name, x in rows.items()}


def centres_keys(problem: AttentionProblem) -> bool:
    """Whether the queries' gradient is taken against keys less their `key_centre`.

    Where a row's score gradients sum to zero, that changes nothing but the error: once rounded they do
    not, and what is left gets multiplied by the part that the keys share. Masks, segments and biases are left
    out, so that a key which they hide changes no bit.
    """
    bends_scores = problem.soft_cap or problem.has_unbounded_scores
    sums_to_zero = problem.has_all_keys and not (problem.has("sinks") or problem.has("d_log_sum"))
    is_plain = not (bends_scores or visibility.is_irregular(problem))
    return sums_to_zero and is_plain and problem.dtype != jnp.float64 and not is_symbolic(problem.keys)


def key_centre(problem: AttentionProblem, inputs: Arrays) -> jax.Array:
    """[batch, kv heads, dim], from an even sample of the keys that some query sees."""
    key, seen = inputs["key"], visibility.span(problem, inputs, Blocking(problem.queries, 1))
    steps = np.arange(_SAMPLED_KEYS, dtype=np.int32)[None, None]
    positions = seen.first + (seen.stop - seen.first - 1).clip(min=0) * steps // (_SAMPLED_KEYS - 1)
    if not isinstance(positions, np.ndarray):
        gathered = jnp.take_along_axis(key, positions[:, 0, :, None, None], 1, mode="clip")
        return common_part(gathered.min(1), gathered.max(1))
    # Unrolled, it all fuses into one short kernel.
    sample = [key[:, at] for at in np.unique(positions).tolist()]
    return common_part(functools.reduce(jnp.minimum, sample), functools.reduce(jnp.maximum, sample))


def common_part(lowest: jax.Array, highest: jax.Array) -> jax.Array:
    """What the numbers in a range share. Subtracting it from one of them is exact, and makes it no larger.

    It is the middle of the range, but at most twice the end nearer to zero. So it is zero where signs differ.
    """
    low, high = lowest.astype(jnp.float32), highest.astype(jnp.float32)
    centre = jnp.clip(low / 2 + high / 2, jnp.minimum(2 * high, 0), jnp.maximum(2 * low, 0))
    largest = lax.bitcast_convert_type(jnp.maximum(-low, high), jnp.int32)
    step = lax.bitcast_convert_type(largest & _EXPONENT_BITS, jnp.float32) * float(
        jnp.finfo(lowest.dtype).eps
    )
    centre = jnp.trunc(centre / step) * step
    return jnp.where(jnp.isfinite(centre), centre, 0).astype(lowest.dtype)


def sum_splits(gradient: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Of dK or dV, where each key head is several heads in a row."""
    return gradient[..., : shape[3]].reshape(*shape[:3], -1, shape[3]).astype(jnp.float32).sum(3)


def summed_like_bias(problem: AttentionProblem, gradient: jax.Array) -> jax.Array:
    """From whole blocks, in which an axis that the bias lacks is still to be summed."""
    bias = problem.inputs["bias"]
    for axis in (2, 3):
        kept = bias.shape[axis]
        gradient = (
            lax.slice_in_dim(gradient, 0, kept, axis=axis) if kept > 1 else gradient.sum(axis, keepdims=True)
        )
    return gradient.astype(bias.dtype)


def postprocess(problem: AttentionProblem, inputs: Arrays, rows: Arrays, found: Arrays) -> Arrays:
    """The kernels apply only a static scale, and make no gradient for the sinks."""
    found = dict(found)
    if problem.scale is None:
        found["d_scale"] = _scale_gradient(problem, inputs, found["d_query"])
        found |= {name: _with_traced_scale(problem, inputs, found[name]) for name in ("d_query", "d_key")}
    if "sinks" in problem.auxiliary_gradients:
        found["d_sinks"] = sink_gradient(problem, inputs["sinks"], rows)
    return {name: found[name].astype(spec.dtype) for name, spec in problem.outputs.items()}


def _with_traced_scale(problem: AttentionProblem, inputs: Arrays, gradient: jax.Array) -> jax.Array:
    """Scales the gradient of the queries or the keys."""
    return gradient * inputs["scale"].swapaxes(1, 2)[:, :, :: problem.heads // gradient.shape[2]]


def _scale_gradient(problem: AttentionProblem, inputs: Arrays, d_query: jax.Array) -> jax.Array:
    """From the queries' gradient before it is scaled. Its zeros would not stop a NaN past a length."""
    query = inputs["query"].astype(jnp.float32)
    if problem.has("query_lengths"):
        query = jnp.where(lax.broadcasted_iota(jnp.int32, query.shape, 1) < inputs["query_lengths"], query, 0)
    # XLA would merge the two sums into one chain, which on a CPU doubles the gradient's error.
    per_row = lax.optimization_barrier((d_query * query).sum(-1, keepdims=True))
    return _summed_like(inputs["scale"], per_row.swapaxes(1, 2))


def sink_gradient(problem: AttentionProblem, sinks: jax.Array, rows: Mapping[str, jax.Array]) -> jax.Array:
    """From the rows of `preprocess`: a sink is one more key, whose value is zero."""
    values = scores.of_sinks(problem, sinks[..., 0].astype(rows["delta"].dtype))
    weights = scores.probabilities(problem, values - rows["row_max"], rows["log2_sum"])
    return -_summed_like(sinks, (weights * rows["delta"])[..., None]).astype(sinks.dtype)


def _summed_like(operand: jax.Array, terms: jax.Array) -> jax.Array:
    return terms.sum([axis for axis, size in enumerate(operand.shape) if size == 1], keepdims=True)
