"""Attention as the docs define it: NumPy on the public arguments, sharing no code with the package.

In float64 it is the truth. Rounded as a plain model rounds, its distance from that truth is the yardstick
for a kernel's.
"""

import contextlib

import jax
import numpy as np


def _indices(arguments):
    """Batch, head, query position and key position, each along its axis of the scores."""
    batch, queries, heads, _ = arguments["query"].shape
    b, h, q, k = np.indices((batch, heads, queries, arguments["key"].shape[1]), np.int32, sparse=True)
    return b, h, q + np.reshape(arguments.get("query_offset", 0), (-1, 1, 1, 1)).astype(np.int32), k


def visible(arguments):
    """[batch, heads, queries, keys]."""
    b, h, q, k = _indices(arguments)
    seen = np.ones(np.broadcast_shapes(b.shape, h.shape, q.shape, k.shape), bool)
    window = arguments.get("local_window_size")
    before, after = window if isinstance(window, tuple) else (window, window)
    if before is not None:
        seen &= k >= q - before
    if after is not None:
        seen &= k <= q + after
    if arguments.get("is_causal"):
        seen &= k <= q
    if "query_seq_lengths" in arguments:
        seen &= np.arange(seen.shape[2])[:, None] < arguments["query_seq_lengths"][b]
    if "key_value_seq_lengths" in arguments:
        seen &= k < arguments["key_value_seq_lengths"][b]
    if "segment_ids" in arguments:
        of_keys = arguments.get("key_value_segment_ids", arguments["segment_ids"])
        seen &= arguments["segment_ids"][:, None, :, None] == of_keys[:, None, None, :]
    if "mask" in arguments:
        seen &= arguments["mask"]
    if "mask_mod" in arguments:
        seen &= _on_every_score(arguments["mask_mod"], b, h, q, k)
    return seen


@contextlib.contextmanager
def _on_cpu(is_wide):
    with jax.enable_x64(is_wide), jax.numpy_dtype_promotion("standard"), jax.default_device("cpu"):
        yield


def _on_every_score(function, *arrays):
    """A user's function can only be evaluated by JAX. This does it on the CPU, in the arrays' precision."""
    arrays = np.broadcast_arrays(*arrays)
    with _on_cpu(any(x.dtype == np.float64 for x in arrays)):
        results = jax.jit(jax.vmap(function))(*(x.ravel() for x in arrays))
    return jax.tree.map(lambda x: np.asarray(x).reshape(arrays[0].shape), results)


def _has_row(arguments):
    """[batch, 1, queries, 1]: whether a row is within its query length."""
    lengths = np.reshape(arguments.get("query_seq_lengths", np.inf), (-1, 1, 1, 1))
    return np.arange(arguments["query"].shape[1])[:, None] < lengths


def truth(arguments, d_out, d_lse, kept):
    """`out`, `lse` and the gradients, by argument name. `kept` is dropout's factor on each weight."""
    return _attention(arguments, d_out, d_lse, kept, np.float64, np.matmul, np.matmul)


def plain(arguments, d_out, d_lse, kept, *, tensor_float=False, wide_scores=False):
    """The same with a float32 softmax, and products that take and give the inputs' dtype.

    With `wide_scores` the first product gives float32, as that of `jax.nn` does.
    """
    dtype = arguments["query"].dtype
    wide = np.float64 if dtype == np.float64 else np.float32

    def operand(x):
        x = x.astype(dtype).astype(wide)
        return ((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(wide) if tensor_float else x

    def wide_product(lhs, rhs):
        return operand(lhs) @ operand(rhs)

    def product(lhs, rhs):
        return wide_product(lhs, rhs).astype(dtype).astype(wide)

    results = _attention(
        arguments, d_out, d_lse, kept, wide, wide_product if wide_scores else product, product
    )
    return {name: x.astype(getattr(arguments.get(name), "dtype", wide)) for name, x in results.items()}


def _attention(arguments, d_out, d_lse, kept, wide, score_product, product):
    query, key, value = (
        np.asarray(arguments[name], wide).swapaxes(1, 2) for name in ("query", "key", "value")
    )
    d_out, d_lse = np.asarray(d_out, wide).swapaxes(1, 2), np.asarray(d_lse, wide).swapaxes(1, 2)[..., None]
    group = query.shape[1] // key.shape[1]
    key, value = np.repeat(key, group, axis=1), np.repeat(value, group, axis=1)
    scale, cap = wide(arguments.get("scale", query.shape[-1] ** -0.5)), arguments.get("logits_soft_cap")
    bias = np.asarray(arguments.get("bias", 0), wide)
    sinks = np.asarray(arguments.get("sinks", [-np.inf]), wide)[:, None, None]
    sinks = np.where(_has_row(arguments), sinks, -np.inf)

    dots = score_product(query, key.mT)
    scores, cap_slope, mod_slope = dots * scale, 1, wide(1)
    if cap:
        scores, cap_slope = cap * np.tanh(scores / cap), 1 - np.tanh(scores / cap) ** 2
    scores = scores + bias
    mod_inputs, learned = (scores, *_indices(arguments)), _learned(arguments, wide)
    if "score_mod" in arguments:
        scores, mod_slope = _on_every_score(
            jax.value_and_grad(lambda *at: arguments["score_mod"](*at, *map(jax.numpy.asarray, learned))),
            *mod_inputs,
        )
    seen = visible(arguments)
    scores, mod_slope = np.where(seen, scores, -np.inf), np.where(seen, mod_slope, 0)

    top = np.maximum(scores.max(-1, keepdims=True), sinks)
    is_empty = top == -np.inf
    top = np.where(is_empty, 0, top)
    total = np.exp(scores - top).sum(-1, keepdims=True) + np.exp(sinks - top) + is_empty
    weights, sink_weights = np.exp(scores - top) / total, np.exp(sinks - top) / total

    d_weights = product(d_out, value.mT) * kept
    per_row = d_lse - (weights * d_weights).sum(-1, keepdims=True)
    d_bias = weights * (d_weights + per_row) * mod_slope
    d_scaled = d_bias * cap_slope

    def by_key_head(x):
        return x.reshape(len(x), -1, group, *x.shape[2:]).sum(2).swapaxes(1, 2)

    bias_shape = (1,) * (4 - bias.ndim) + bias.shape
    return {
        "out": product(weights * kept, value).swapaxes(1, 2),
        "lse": np.where(is_empty, -np.inf, top + np.log(total))[..., 0].swapaxes(1, 2),
        "query": product(d_scaled * scale, key).swapaxes(1, 2),
        "key": by_key_head(product(d_scaled.mT * scale, query)),
        "value": by_key_head(product((weights * kept).mT, d_out)),
        "bias": d_bias.sum(tuple(i for i in range(4) if bias_shape[i] == 1)).reshape(bias.shape),
        "sinks": (sink_weights * per_row).sum((0, 2, 3)),
        "scale": (d_scaled * dots).sum(),
        "learned": _learned_gradient(arguments, mod_inputs, seen, weights * (d_weights + per_row)),
    }


def _learned(arguments, wide):
    return [np.asarray(arguments["learned"], wide)] if "learned" in arguments else []


def _learned_gradient(arguments, mod_inputs, seen, d_scores):
    """Over the visible scores alone, since the function may be NaN at others."""
    if "learned" not in arguments:
        return np.zeros(())
    *at, d_scores = (np.broadcast_to(x, seen.shape)[seen] for x in (*mod_inputs, d_scores))
    function = jax.vmap(arguments["score_mod"], (0, 0, 0, 0, 0, None))
    gradient = jax.jit(jax.grad(lambda learned, d_scores, *at: function(*at, learned) @ d_scores))
    with _on_cpu(d_scores.dtype == np.float64):
        return np.asarray(gradient(*_learned(arguments, d_scores.dtype), d_scores, *at))
