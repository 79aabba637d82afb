"""Activations are right over the whole range of float32, and no call gets another call's."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_kernels as pk
from pallas_kernels.ops.matmul.activation import trace_activation
from tests.support.comparing import assert_close
from tests.support.offline import compile_for_gpu, lower_for
from tests.support.products import KERNELS
from tests.support.rules import clipping_in_training, reversed_gradient, rounding, sign_within_a_deviation

erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)


def logistic(x):
    return 1 / (1 + np.exp(-x))


FUNCTIONS = {
    "sin": (jnp.sin, np.sin),
    "cos": (jnp.cos, np.cos),
    "exp": (jnp.exp, np.exp),
    "exp2": (jnp.exp2, np.exp2),
    "expm1": (jnp.expm1, np.expm1),
    "log": (jnp.log, np.log),
    "log1p": (jnp.log1p, np.log1p),
    "sqrt": (jnp.sqrt, np.sqrt),
    "rsqrt": (lax.rsqrt, lambda x: x**-0.5),
    "tanh": (jnp.tanh, np.tanh),
    "logistic": (jax.nn.sigmoid, logistic),
    "div": (lambda x: 3e30 / x, lambda x: 3e30 / x),
    "ratio": (lambda x: (e := jnp.exp(jnp.minimum(x, 88.0))) / (1 + e), logistic),
    "power": (lambda x: x**3, lambda x: x**3),
    "reciprocal": (lambda x: x**-1, lambda x: x**-1),
    "erf": (lax.erf, erf),
    "erfc": (lax.erfc, erfc),
    "relu": (jax.nn.relu, lambda x: np.maximum(x, 0)),
    "clamp": (lambda x: lax.clamp(-1.0, x, 6.0), lambda x: np.clip(x, -1, 6)),
    "softplus": (jax.nn.softplus, lambda x: np.logaddexp(x, 0)),
    "gelu": (jax.nn.gelu, lambda x: x * logistic((8 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "one plus tanh": (lambda x: jnp.tanh(x) + 1, lambda x: 2 * logistic(2 * x)),
}
_MAGNITUDES = [np.geomspace(1e-37, 3e38, 1024), np.linspace(0.01, 90, 768), 1 + np.linspace(-1e-3, 1e-3, 255)]
POINTS = np.outer([1, -1], np.concatenate([*_MAGNITUDES, [np.nan]])).astype(np.float32).reshape(64, 64)


def assert_right(name, got):
    """Results that underflow may be flushed. An exponent of 88 magnifies its own rounding to 1e-5."""
    with np.errstate(all="ignore"):
        want = FUNCTIONS[name][1](POINTS.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(got, want, rtol=3e-5, atol=2e-37)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_form_for_kernels_is_right_everywhere(name):
    activation, _ = trace_activation(FUNCTIONS[name][0], jax.typeof(POINTS))
    assert activation.unsupported_reason is None
    assert_right(name, jax.jit(activation.on_block)(POINTS))


@pytest.mark.quick
def test_every_elementwise_function_of_jax_nn_can_be_fused_also_after_a_rule():
    names = """celu elu gelu hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid mish relu relu6 selu
        sigmoid silu soft_sign softplus sparse_plus sparse_sigmoid squareplus tanh"""
    functions = {name: getattr(jax.nn, name) for name in names.split()}
    functions["exact gelu"] = functools.partial(jax.nn.gelu, approximate=False)
    for name, function in functions.items():
        for form in (function, jax.jit(lambda y, function=function: function(jax.nn.relu(y)))):
            assert trace_activation(form, jax.typeof(POINTS)), name


@pytest.mark.parametrize("implementation", KERNELS)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "relu")) for name in FUNCTIONS]
)
def test_kernels_are_right_everywhere(name, implementation):
    zeros = np.zeros(POINTS.shape, jnp.bfloat16)
    options = {"preferred_element_type": jnp.float32, "implementation": implementation}
    assert_right(name, pk.matmul(zeros, zeros, bias=POINTS, activation=FUNCTIONS[name][0], **options))


@pytest.mark.cuda_plugin
def test_a_narrow_result_gets_no_instruction_of_a_short_range():
    def activation(x):
        return jnp.sin(x) + jnp.cos(x) * jnp.tanh(x) / jnp.log(x)

    x = jax.ShapeDtypeStruct((32, 64), jnp.bfloat16)
    text = compile_for_gpu(lambda x: pk.matmul(x, x.T, activation=activation), x).ptx
    assert "div.full" in text
    assert not [name for name in ("sin", "cos", "tanh", "lg2") if f"{name}.approx" in text]


def test_jitted_activations_differ_by_the_scalars_that_they_hold():
    x = np.ones((32, 32), jnp.bfloat16)
    for gain in map(jnp.float32, (2, 3)):
        layer = functools.partial(pk.matmul, activation=jax.jit(lambda y, gain=gain: y * gain))
        assert layer(x, x)[0, 0] == 32 * float(gain)
    assert "mosaic_gpu" in lower_for(layer, x, x).as_text()


@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize(
    "with_rule", [rounding, reversed_gradient, clipping_in_training, sign_within_a_deviation]
)
def test_derivatives_see_the_value_that_an_activations_own_rule_returns(with_rule):
    x, w = np.random.default_rng(0).normal(size=(2, 8, 8)).astype(np.float32)

    def activation(y):
        return with_rule(y) * jnp.sin(y)

    def derivatives(layer):
        first = jax.grad(lambda x: (layer(x) ** 2).sum())
        return jax.jit(lambda x: (first(x), jax.grad(lambda x: (first(x) ** 2).sum())(x)))(x)

    got = derivatives(lambda x: pk.matmul(x, w, activation=activation))
    assert_close(got, derivatives(lambda x: activation(x @ w)), 1e-5)
