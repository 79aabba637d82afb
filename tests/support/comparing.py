"""Random operands, and comparisons of values together with their gradients."""

import jax
import jax.numpy as jnp
import numpy as np


def normal(*shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


def with_gradients(fn):
    """Also returns the gradient by every argument, under cotangents that differ from element to element."""

    def both(*args):
        out, pull_back = jax.vjp(fn, *args)
        return out, pull_back(jax.tree.map(lambda x: jnp.cos(3 * jnp.nan_to_num(x, neginf=0)), out))

    return both


def assert_close(got, want, tolerance=1e-4):
    """Of two pytrees, relative to the largest finite magnitude in each array."""

    def compare(x, y):
        x, y = np.asarray(x), np.asarray(y)
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        x, y = x.astype(np.float64), y.astype(np.float64)
        scale = np.abs(y).max(initial=1e-2, where=np.isfinite(y))
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * scale, equal_nan=False)

    jax.tree.map(compare, got, want)
