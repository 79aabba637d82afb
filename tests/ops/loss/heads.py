"""Loss heads like a trained model's, the loss in plain JAX, and the accuracy rule."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels as pk

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32


def head(tokens=(3, 50), width=64, vocabulary=300, dtype=BF16, *, offset=0.0, sharpness=1.0, tied=False):
    """x, w and labels. Embeddings share a part, x has an outlier channel, and most labels are likely ones.

    `offset` is added to every logit, and `sharpness` multiplies their spread.
    """
    rng = np.random.default_rng(0)
    w = (rng.normal(size=(width, vocabulary)) + 0.5 * rng.normal(size=(width, 1))) * width**-0.5
    labels = (rng.zipf(1.3, tokens) - 1) % vocabulary
    x = sharpness * (2 * rng.normal(size=(*tokens, width)) + 12 * rng.random((*tokens, 1)) * w.T[labels])
    x[..., 1] += 15
    if offset:
        x[..., 0], w[0] = 100, offset / 100
    labels[..., ::7], labels[..., -1] = -100, vocabulary - 1
    return x.astype(dtype), (w.T if tied else w).astype(dtype), labels.astype(np.int32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_gradient_in(dtype, logits):
    """Mixed precision at its best: the logits stay unrounded, and only their gradient is narrow."""
    return logits


def _rounded(dtype, _, d_logits):
    return (jax.lax.reduce_precision(d_logits, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant),)


_with_gradient_in.defvjp(lambda dtype, logits: (logits, None), _rounded)


def plain(
    x,
    w,
    labels,
    *,
    weights=None,
    reduction="mean",
    bias=None,
    vocabulary_axis=1,
    logits_soft_cap=None,
    z_loss=0.0,
    label_smoothing=0.0,
    return_residual=False,
    compute_dtype=None,
):
    if compute_dtype and x.dtype != np.float64:
        # On a GPU, XLA would cancel these casts against the next ones.
        x, w = jax.lax.optimization_barrier((x.astype(compute_dtype), w.astype(compute_dtype)))
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        wide = jnp.promote_types(x.dtype, F32)
        logits = jnp.matmul(x.astype(wide), (w if vocabulary_axis else w.T).astype(wide), precision="highest")
        logits = _with_gradient_in(x.dtype, logits if bias is None else logits + bias)
        if logits_soft_cap:
            logits = logits_soft_cap * jnp.tanh(logits / logits_soft_cap)
        log_probabilities, lse = jax.nn.log_softmax(logits), jax.nn.logsumexp(logits, -1)
        losses = -jnp.take_along_axis(log_probabilities, jnp.maximum(labels, 0)[..., None], -1)[..., 0]
        if label_smoothing:
            losses = (1 - label_smoothing) * losses - label_smoothing * log_probabilities.mean(-1)
        counted = jnp.where(labels >= 0, 1 if weights is None else weights, 0).astype(losses.dtype)
        losses = counted * (losses + z_loss * lse**2)
    loss = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / counted.sum()}[reduction]
    return (loss, lse) if return_residual else loss


def both_passes(function, labels, arrays, **options):
    """The results, and the gradient of each of `arrays` under cotangents that differ from token to token."""

    def cotangent(x):
        return (0.3 + jnp.cos(jnp.arange(x.size, dtype=F32))).astype(x.dtype).reshape(x.shape)

    def run(arrays, labels):
        results, pull_back = jax.vjp(lambda arrays: function(labels=labels, **arrays, **options), arrays)
        gradients = pull_back(jax.tree.map(cotangent, results))[0]
        return dict(zip(("loss", "residual"), jax.tree.leaves(results), strict=False)) | gradients

    return jax.device_get(jax.jit(run)(arrays, labels))


def assert_accurate(x, w, labels, *, bias=None, weights=None, ours=None, **options):
    """Our worst error against float64 is at most twice plain JAX's, plus a few units of rounding."""
    arrays = {"x": x, "w": w, "bias": bias, "weights": weights}
    arrays = {name: x for name, x in arrays.items() if x is not None}
    ours = ({"precision": "highest"} if x.dtype == F32 else {}) | (ours or {})
    got = both_passes(pk.linear_cross_entropy, labels, arrays, **options, **ours)
    usual = both_passes(plain, labels, arrays, **options)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        truth = both_passes(plain, labels, jax.tree.map(np.float64, arrays), **options)
    for name, exact in truth.items():
        assert (got[name].shape, got[name].dtype) == (usual[name].shape, usual[name].dtype), name
        error, allowed = (np.abs(x[name].astype(np.float64) - exact).max() for x in (got, usual))
        floor = (
            float(jnp.finfo(got[name].dtype).eps)
            * np.abs(exact).max()
            * (4 if got[name].itemsize > 2 else 0.5)
        )
        assert np.isfinite(allowed), f"plain JAX sets no bound for {name}"
        assert error <= 2 * allowed + floor, f"{name} errs by {error:.3g}; plain JAX by {allowed:.3g}"
    return got
