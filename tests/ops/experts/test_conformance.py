"""Every implementation of the products gives the layer, and its gradients, plain JAX's accuracy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.ops.matmul.hopper import gather
from tests.support import products
from tests.support.comparing import assert_close
from tests.support.experts import arguments, converted, gradients_of, layer, routed
from tests.support.products import IMPLEMENTATIONS, assert_accurate, clamped_gate, named

SIZES = {"tokens": (2, 37), "k": 2, "count": 3, "d": 72, "f": 40}
DECODING = {"tokens": (5,), "k": 2, "count": 4, "d": 288, "f": 160}


def normalised(g, u):
    hidden = jax.nn.silu(g) * u
    return hidden * jax.lax.rsqrt(jnp.mean(hidden**2, -1, keepdims=True) + 1e-3)


def with_strangers():
    experts = routed(SIZES["tokens"], 2, 7)[0]
    experts[0, :9, 0] = -1
    return layer(arguments(**SIZES, biases=True, experts=experts), group_offset=1)


def quantized(dtype, block, **options):
    return lambda: layer(converted(arguments(**DECODING, **options), lambda w: pk.quantize(w, dtype, block)))


def asymmetric(w):
    return products.with_zero_points(np.float32(w) + 0.02, "uint4", (1, 32, 1))


CASES = {
    "swiglu": lambda: layer(arguments(**SIZES)),
    "gpt-oss": lambda: layer(arguments(**SIZES, biases=True), gate_fn=clamped_gate),
    "no-gate": lambda: layer(arguments(**SIZES, biases=True, gated=False), activation=jax.nn.gelu),
    "offset": with_strangers,
    "one-expert-twice": lambda: layer(arguments(**SIZES, experts=np.ones((2, 37, 2), np.int32))),
    "float16": lambda: layer(arguments(**SIZES, dtype="float16")),
    "float32-result": lambda: layer(arguments(**SIZES, biases=True), preferred_element_type=jnp.float32),
    "float16-to-bfloat16": lambda: layer(
        arguments(**SIZES, dtype="float16", biases=True), preferred_element_type=jnp.bfloat16
    ),
    "float16-whole-rows": lambda: layer(arguments(**SIZES, dtype="float16", biases=True), gate_fn=normalised),
    "arctan": lambda: layer(arguments(**SIZES, biases=True), activation=jnp.arctan),
    "whole-rows": lambda: layer(arguments(**SIZES, biases=True), gate_fn=normalised),
    "mxfp4": quantized("float4_e2m1fn", (1, 32, 1), biases=True),
    "e4m3-blocks": quantized("float8_e4m3fn", (1, 128, 128)),
    "int8-by-column": quantized("int8", (1, None, 1)),
    "uint4": lambda: layer(converted(arguments(**DECODING), asymmetric)),
}
CORE = {
    None: {"gpt-oss", "offset", "uint4"},
    "xla": {"offset"},
}
REFUSALS = {"triton": {"arctan", "mxfp4", "uint4", "int8-by-column"}}
"""As the products' own tests expect of it."""


@pytest.mark.parametrize(
    ("implementation", "name"),
    [
        named(implementation, name, slow=name not in CORE.get(implementation, ()))
        for implementation in (None, *IMPLEMENTATIONS)
        for name in CASES
        if implementation != "tpu" and name not in REFUSALS.get(implementation, ())
    ],
)
def test_accuracy(implementation, name):
    assert_accurate(CASES[name](), gradients=True, implementation=implementation)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["swiglu", "offset", "one-expert-twice", "float16", "mxfp4", "e4m3-blocks"])
def test_hopper_gathers_rows_inside_its_products(name, monkeypatch):
    monkeypatch.setattr(gather, "_FEWEST_ROWS", 0)
    jax.clear_caches()
    assert_accurate(CASES[name](), gradients=True, implementation="hopper")


@pytest.mark.slow
@pytest.mark.parametrize("fewest_gathered", [0, 4096])
def test_hopper_splits_the_sums_of_few_rows(fewest_gathered, monkeypatch):
    monkeypatch.setattr(gather, "_FEWEST_ROWS", fewest_gathered)
    jax.clear_caches()
    experts = routed((9,), 2, 4)[0]
    given = arguments((9,), 2, 2, 264, 256, biases=True, experts=experts)
    config = dict.fromkeys(("forward", "lhs_gradient"), products.hopper_tile(64, 64, 1, splits=2))
    assert_accurate(layer(given, group_offset=1), gradients=True, implementation="hopper", config=config)


@pytest.mark.slow
def test_hoppers_8_bit_products_compute_what_xla_emulates():
    given = arguments((70,), 2, 3, 128, 128)
    run = functools.partial(pk.expert_mlp, compute_dtype="float8_e4m3fn")
    got, wanted = (gradients_of(functools.partial(run, implementation=x), given) for x in ("hopper", "xla"))
    # A last bit of bfloat16 may move a later 8-bit rounding by a step.
    assert_close(got, wanted, 3e-2)


@pytest.mark.parametrize("implementation", [named("hopper"), named("ampere", slow=True)])
def test_the_forward_kernels_take_biases_a_gate_and_an_offset(implementation):
    experts = routed((9,), 2, 4)[0]
    given = arguments((9,), 2, 2, 64, 64, biases=True, experts=experts)
    assert_accurate(layer(given, group_offset=1, gate_fn=clamped_gate), implementation=implementation)


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_a_float16_output_need_be_in_range_only_once_it_is_weighted(implementation):
    x, w = jnp.full((8, 16), 4, jnp.float16), jnp.full((2, 16, 16), 2, jnp.float16)
    choices = np.zeros((8, 1), np.int32), np.full((8, 1), 2.0**-10, np.float32)
    out = pk.expert_mlp(x, *choices, w, w, w, implementation=implementation)
    np.testing.assert_array_equal(out, 128 * 128 * 32 * 2.0**-10)


def by_rows(g, u):
    """SwiGLU, in a form that no kernel takes."""
    return (jax.nn.silu(g) * u)[:, ::-1][:, ::-1]


def routes(*quick):
    """Both forms of the layer on every implementation."""
    return [
        named(implementation, gate_fn, slow=(implementation, gate_fn) not in quick)
        for implementation in (None, *IMPLEMENTATIONS)
        for gate_fn in (None, by_rows)
        if implementation != "tpu"
    ]


@pytest.mark.parametrize(("implementation", "gate_fn"), routes((None, None), ("xla", None)))
@pytest.mark.parametrize(
    ("cotangent", "x", "weight", "w_down"),
    [(4096, 0.25, 0.05, 2), (16384, 0.02, 1e-4, 0.01), (16384, 0.25, 1e-7, 2)],
    ids=["unweighted cotangent overflows", "weighted values underflow", "weight underflows"],
)
def test_float16_gradients_need_only_the_weighted_cotangent_in_range(
    cotangent, x, weight, w_down, implementation, gate_fn
):
    given = arguments((1,), 1, 2, 8, 4, "float16", biases=True, b_gate=None, b_up=None)
    values = {"x": x, "weights": weight, "w_gate": 0.125, "w_up": 0.125, "w_down": w_down, "b_down": 0}
    given |= {name: np.full_like(given[name], value) for name, value in values.items()}
    product, trained = layer(given, gate_fn=gate_fn), {name: given[name] for name in values}

    def gradients(run, trained):
        out, pull_back = jax.vjp(lambda own: run(*(given | own).values()), trained)
        return pull_back(jnp.full_like(out, cotangent))[0]

    ours = functools.partial(product.ours, implementation=implementation)
    got = jax.jit(gradients, static_argnums=0)(ours, trained)
    with jax.default_matmul_precision("highest"):
        exact = jax.jit(gradients, static_argnums=0)(product.plain, jax.tree.map(np.float32, trained))
    for name in trained:
        np.testing.assert_allclose(np.float32(got[name]), exact[name], rtol=2**-8, err_msg=name)


@pytest.mark.parametrize(("implementation", "gate_fn"), routes((None, by_rows), ("xla", None)))
def test_nan_in_a_bias_or_a_cotangent_stays_with_its_expert(implementation, gate_fn):
    """No token chose expert 2, token 2 is padding, and token 3 alone chose expert 1."""
    clean = arguments((4,), 1, 3, 8, 4, biases=True, experts=np.int32([[0], [0], [-1], [1]]))
    trained = {name: x for name, x in clean.items() if name != "experts"}

    @jax.jit
    def both(trained, cotangent):
        options = {"gate_fn": gate_fn, "implementation": implementation}
        out, pull_back = jax.vjp(lambda own: pk.expert_mlp(**clean | own, **options), trained)
        gradients = pull_back(cotangent)[0]
        return out, {name: x[:3] if name in ("x", "weights") else x[::2] for name, x in gradients.items()}

    poisoned, cotangent = jax.tree.map(np.copy, trained), products.normal((4, 8))
    wanted = jax.device_get(both(trained, cotangent.copy()))
    poisoned["b_gate"][2], poisoned["b_up"][2], poisoned["b_down"][2] = np.inf, np.nan, -np.inf
    cotangent[2:] = np.nan
    assert_close(both(poisoned, cotangent), wanted, 0)
