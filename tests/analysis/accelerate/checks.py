"""Compares an accelerated function with the original, and reads what was done to it."""

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels as pk
from pallas_kernels.analysis.accelerate.plan import collecting_rewrites
from pallas_kernels.core.chip import named


def on(chip):
    """Decides as for that chip. What then runs on a CPU is each operation's "xla" kernel."""
    card = named(chip)
    device = jax.sharding.AbstractDevice(card.kind, card.cores, "gpu" if card.is_gpu else card.platform)
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


def array(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, dtype)


def rewrites(fn, *args, **options):
    with collecting_rewrites() as found:
        jax.eval_shape(pk.accelerate(fn, **options), *args)
    return found


def replaced(found, kind=None):
    return [each.description for each in found if each.reason is None and kind in (None, each.kind)]


def reasons(found, kind=None):
    return [each.reason for each in found if each.reason is not None and kind in (None, each.kind)]


def _cotangent(x):
    return jnp.ones_like(x) * np.cos(np.arange(x.size) * 1.7).reshape(x.shape).astype(x.dtype)


def with_gradients(fn):
    """The results, and the gradients by every float argument under fixed cotangents."""

    def both(*args):
        out, pull_back = jax.vjp(fn, *args)
        cotangents = jax.tree.map(_cotangent, out)
        return out, [x for x in jax.tree.leaves(pull_back(cotangents)) if x.dtype != jax.dtypes.float0]

    return jax.jit(both)


def check(fn, *args, tolerance=2e-5, implementation="xla", **options):
    """Returns the rewrites. A NaN must stay in a result, but not in a gradient."""
    with collecting_rewrites() as found:
        got = with_gradients(pk.accelerate(fn, implementation=implementation, **options))(*args)
    want = with_gradients(fn)(*args)
    for is_gradient in (False, True):
        for x, y in zip(*(jax.tree.leaves(each[is_gradient]) for each in (got, want)), strict=True):
            assert (x.shape, x.dtype) == (y.shape, y.dtype)
            x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
            x = np.where(np.isnan(y), y, x) if is_gradient else x
            scale = np.abs(y).max(initial=1.0, where=np.isfinite(y))
            np.testing.assert_allclose(
                x, y, rtol=0, atol=tolerance * scale, err_msg="\n".join(map(str, found))
            )
    return found
