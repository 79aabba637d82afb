"""Every implementation of the loss against float64, on numbers like a trained model's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.dispatch import registry
from pallas_kernels.dispatch.recording import record
from pallas_kernels.ops.loss import kept_logits, products
from tests.ops.loss.heads import BF16, F16, F32, assert_accurate, both_passes, head, plain
from tests.support.comparing import assert_close, normal
from tests.support.products import IMPLEMENTATIONS, hopper_tile, named

EVERYTHING = {"logits_soft_cap": 9.0, "z_loss": 1e-2, "label_smoothing": 0.1}
BIAS, WEIGHTS = normal((300,), (3, 50))
ONE_CHUNK = {"tokens": (3, 20), "vocabulary": 256}
CASES = {
    "plain": ({}, {}),
    "every option": (
        {"tied": True},
        {"vocabulary_axis": 0, "bias": BIAS, "weights": WEIGHTS**2, **EVERYTHING},
    ),
    "each token": ({"vocabulary": 256}, {"reduction": "none", "weights": WEIGHTS, "return_residual": True}),
    "sum and residual": (
        {"vocabulary": 192},
        {"reduction": "sum", "weights": WEIGHTS, "return_residual": True},
    ),
    "logits near 1e4": ({"offset": 1e4}, {"reduction": "none", "label_smoothing": 0.1}),
    "logits near -1e4": ({"offset": -1e4}, {"reduction": "none"}),
    "logits 1e4 apart": ({"sharpness": 1e3}, {"reduction": "none"}),
    "saturated cap": ({"sharpness": 10.0}, {"logits_soft_cap": 30.0}),
    "odd sizes": ({"tokens": (87,), "width": 20, "vocabulary": 13}, {}),
    "few classes": ({"tokens": (37,), "width": 20, "vocabulary": 5}, {"reduction": "sum", "weights": 1e-20}),
    "float16": ({"dtype": F16}, {"reduction": "sum", **EVERYTHING}),
    "float32": ({"dtype": F32}, {"bias": BIAS, **EVERYTHING}),
    "float32 and odd": ({"dtype": F32, "tokens": (600,), "vocabulary": 131}, {"label_smoothing": 0.1}),
    "master weights": ({"dtype": F32}, {"compute_dtype": BF16}),
    "one chunk": ({**ONE_CHUNK, "tied": True}, {"vocabulary_axis": 0, "bias": BIAS[:256], **EVERYTHING}),
    "one chunk and odd": ({"tokens": (40,), "vocabulary": 301}, {"bias": np.append(BIAS, BIAS[0])}),
    "one chunk, tied and in eights": (
        {"tokens": (40,), "vocabulary": 328, "tied": True},
        {"vocabulary_axis": 0},
    ),
    "one chunk near 1e4": ({**ONE_CHUNK, "offset": 1e4, "vocabulary": 128}, {"reduction": "none"}),
    "one chunk of master weights": ({**ONE_CHUNK, "dtype": F32}, {"compute_dtype": BF16}),
}
QUICK = {"hopper": ("every option",)}


def test_every_backend_of_the_products_has_the_loss():
    assert set(registry.OPERATIONS["loss"].kernels) == set(registry.OPERATIONS["matmul"].kernels)


@pytest.mark.parametrize(
    ("implementation", "case"),
    [
        named(name, case, slow=name != "xla" and case not in QUICK.get(name, ()))
        for name in IMPLEMENTATIONS
        for case in CASES
        if (name, case.split()[0]) not in (("hopper", "float32"), ("tpu", "float16"))  # They refuse these.
    ],
)
def test_values_and_gradients(implementation, case):
    sizes, options = CASES[case]
    assert_accurate(*head(**sizes), **options, ours={"implementation": implementation, "chunk_size": 80})


@pytest.mark.parametrize("implementation", [named(None), named("hopper", slow=True)])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_large_x_with_few_classes_is_not_copied_unless_it_holds_nan(monkeypatch, implementation, reduction):
    monkeypatch.setattr(kept_logits, "_LARGE_X_BYTES", 0)
    x, w, labels = head((61,), 24, 7)
    options = {"reduction": reduction, "implementation": implementation}
    clean = assert_accurate(x, w, labels, reduction=reduction, ours={"implementation": implementation})
    x[labels < 0] = np.nan
    dirty = both_passes(pk.linear_cross_entropy, labels, {"x": x, "w": w}, **options)
    jax.tree.map(np.testing.assert_array_equal, dirty, clean)
    step = jax.jit(jax.grad(lambda *xs: pk.linear_cross_entropy(*xs, labels, **options).sum(), (0, 1)))
    assert "stablehlo.case" in step.lower(x, w).as_text()


@pytest.mark.quick
@pytest.mark.parametrize("chunk_size", [None, 1, 37])
def test_any_chunk_size(chunk_size):
    assert_accurate(*head(), bias=BIAS, ours={"chunk_size": chunk_size})


@pytest.mark.slow
@pytest.mark.parametrize(
    "tile",
    [
        hopper_tile(64, 128, consumers=1),
        hopper_tile(128, 256, defers_stores=True, cluster_m=2),
        hopper_tile(128, 128, ping_pong=True, cluster_n=2),
        hopper_tile(256, 128),
        hopper_tile(192, 128, consumers=3),
    ],
    ids=str,
)
def test_hopper_tiles(tile):
    ours = {
        "implementation": "hopper",
        "chunk_size": 150,
        "config": dict.fromkeys(("forward", "rhs_gradient"), tile),
    }
    (bias,) = normal((700,))
    options = {} if tile["defers_stores"] else {"bias": bias, "label_smoothing": 0.1}
    assert_accurate(*head((300,), 128, 700), **options, ours=ours)


@pytest.mark.slow
def test_few_logits_of_a_wide_head_are_summed_in_parts():
    x, w, labels = head((20,), 4096, 50)
    ours = {"implementation": "hopper"}
    (call,) = record(functools.partial(pk.linear_cross_entropy, **ours), x, w, labels)
    assert call.config.splits > 1
    assert_accurate(x, w, labels, bias=BIAS[:50], **EVERYTHING, ours=ours)


@pytest.mark.parametrize("implementation", [named("xla"), named("hopper", slow=True)])
def test_a_tied_odd_vocabulary_without_gradients(implementation):
    x, w, labels = head(vocabulary=131, tied=True)
    options = {"vocabulary_axis": 0, "bias": BIAS[:131], "reduction": "none", "label_smoothing": 0.1}
    got = pk.linear_cross_entropy(x, w, labels, **options, implementation=implementation, chunk_size=80)
    np.testing.assert_allclose(got, plain(x, w, labels, **options), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("implementation", [named("xla"), named("hopper", slow=True)])
def test_a_bias_of_minus_infinity_hides_whole_blocks(implementation):
    x, w, labels = head(vocabulary=400)
    bias = np.where(np.arange(400) < 270, 0, -np.inf).astype(np.float32)
    got = assert_accurate(x, w, np.minimum(labels, 269), bias=bias, ours={"implementation": implementation})
    assert not got["w"][:, 270:].any()


def test_one_pass_over_the_logits_agrees_with_two():
    logits = np.float32(np.random.default_rng(0).normal(size=(7, 300)) * 5)
    logits[1] += 1e4
    logits[2, :200] = logits[3] = -np.inf
    logits[4, 7], logits[5], logits[6, 9] = np.nan, np.sort(logits[5]), np.inf
    for one, two in zip(products._in_one_pass(logits), products._in_two_passes(logits), strict=True):
        np.testing.assert_allclose(one, two, rtol=1e-6)


def test_a_long_sum_over_tokens_does_not_stall():
    x, w, _ = head((8192,), 16, 64)
    assert_accurate(abs(x), w, np.full(8192, 9, np.int32), reduction="sum", ours={"chunk_size": 16})


@pytest.mark.parametrize(
    ("reduction", "weight"), [("mean", 1.0), ("sum", 1e-7), ("none", 1e-7), ("none", 1e6)]
)
def test_float16_keeps_small_probabilities_under_any_loss_scale(reduction, weight):
    """In float16, the gradient of these logits would vanish or overflow."""
    x, w, labels = head((256,), 16, 4096, F16)
    x, w = x.astype(np.float32), w.astype(np.float32)

    def gradient(**options):
        def loss(w):
            return pk.linear_cross_entropy(x, w, labels, weights=weight, reduction=reduction, **options).sum()

        return np.float64(jax.jit(jax.grad(loss))(w))

    got, want = gradient(compute_dtype=F16), gradient(precision="highest")
    by_word = np.linalg.norm(got - want, axis=0) / np.linalg.norm(want, axis=0)
    assert np.median(by_word) < 2**-9


def test_float64():
    with jax.enable_x64():
        x, w, labels = head(dtype=np.float64)
        logits = x @ w
        want = np.logaddexp.reduce(logits, axis=-1)
        _, got = pk.linear_cross_entropy(x, w, labels.astype(jnp.int64), return_residual=True)
        np.testing.assert_allclose(got, want, rtol=1e-13)


def test_an_uncounted_row_of_very_low_logits_stays_out_of_a_second_pass():
    x, w, labels = head((16,), offset=-130.0)
    x[5, 1:] *= 60  # Its log-sum-exp is far from the guess.
    assert labels[0] < 0 <= labels[5]
    assert_accurate(x, w, labels)


@pytest.mark.parametrize(
    ("implementation", "dtype"),
    [
        named(name, dtype, slow=(name, dtype) != ("xla", F16))
        for name in IMPLEMENTATIONS
        for dtype in (F16, BF16)
        if name != "tpu"
    ],
)
def test_one_tokens_cotangent_that_is_not_finite_leaves_the_others_alone(implementation, dtype):
    x, w, labels = head((6,), 16, 50, dtype)
    labels = np.where(np.arange(6) < 2, -1, labels)

    @jax.jit
    def gradients(cotangent):
        options = {"reduction": "none", "implementation": implementation}
        return jax.vjp(lambda x, w: pk.linear_cross_entropy(x, w, labels, **options), x, w)[1](cotangent)

    wanted = gradients(np.float32([0, 0, 512, 512, 512, 512]))
    assert_close(gradients(np.float32([np.nan, np.inf, 512, 512, 512, 512])), wanted, 0)
    assert_close(gradients(np.float32([0, 0, np.nan, 512, 512, 512]))[0][3:], wanted[0][3:], 0)
