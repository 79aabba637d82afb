"""In x64 mode, 64-bit addends and scalars go with the kernels for 16-bit factors."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from tests.ops.matmul.abstract import array
from tests.support.comparing import assert_close
from tests.support.offline import lower_for, mosaic_kernels
from tests.support.products import normal

X = normal((64, 64))
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def addends(wide, **options):
    return pk.matmul(X, X, bias=wide[0], residual=wide, activation=jax.nn.relu, **options)


def closed_over(wide, **options):
    slope = wide[0, 0]
    return pk.matmul(X, X, activation=lambda y: y * slope.astype(y.dtype), **options)


def zero_points(wide, **options):
    rows = jax.lax.stop_gradient(wide[:2])
    weights = pk.Quantized(jnp.ones((128, 64), jnp.uint4), rows, (64, 1), rows)
    return pk.matmul(X[:16].reshape(8, 128), weights, **options)


def layer(wide, **options):
    biases, w = dict.fromkeys(("b_gate", "b_up", "b_down"), wide[:2]), jnp.stack([X, X.T]) / 8
    return pk.expert_mlp(X, np.arange(64)[:, None] % 3, wide[:, :1], w, w, w, **biases, **options)


def gated_layer(wide, **options):
    slope = wide[0, 0]
    return layer(
        wide, gate_fn=lambda g, u: u * jnp.tanh(g * slope.astype(g.dtype)), reproducible=True, **options
    )


@pytest.mark.parametrize(("implementation", "chip"), [(None, "H100"), ("ampere", "A100")])
@pytest.mark.parametrize("run", [addends, closed_over, zero_points, layer, slow(gated_layer)])
def test_the_kernels_lower(run, implementation, chip):
    def loss(wide):
        return run(wide, implementation=implementation).astype(jnp.float32).sum()

    with jax.enable_x64():
        assert mosaic_kernels(lower_for(jax.value_and_grad(loss), array(64, 64, dtype="float64"), chip=chip))


@pytest.mark.parametrize("implementation", ["hopper", slow("ampere")])
@pytest.mark.parametrize("run", [addends, *map(slow, (closed_over, zero_points, layer, gated_layer))])
def test_they_compute_what_xla_does(run, implementation):
    wide = normal((64, 64), np.float64)
    with jax.enable_x64():
        got, wanted = (
            jax.jit(functools.partial(run, implementation=x))(wide) for x in (implementation, "xla")
        )
    assert_close(got, wanted, 2e-2)


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_float64_products_keep_float64_scales_and_zero_points(implementation):
    x, scale, zero = np.ones((1, 1)), np.full((1, 1, 1), 0.1), np.full((1, 1, 1), 0.3)
    with jax.enable_x64():
        w = pk.Quantized(np.ones((1, 1, 1), np.int8), scale, (1, 1, 1), zero)
        np.testing.assert_allclose(pk.matmul(x, w, implementation=implementation), 0.07, rtol=1e-14)
        run = functools.partial(pk.expert_mlp, activation=lambda g: g, implementation=implementation)
        np.testing.assert_allclose(jax.jit(run)(x, np.int32([[0]]), x, w, None, w), 0.07**2, rtol=1e-14)


@pytest.mark.parametrize("offset", [np.int64(2**32), np.int64(-(2**32)), np.uint32(2**32 - 1)], ids=str)
def test_a_traced_offset_does_not_wrap_round_to_a_group(offset):
    with jax.enable_x64():
        run = jax.jit(lambda first: pk.ragged_dot(X, jnp.stack([X, X]), np.int32([9, 9]), group_offset=first))
        assert not run(offset).any()
