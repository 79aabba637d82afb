"""Rewritten programs on the real kernels. The other tests put in each operation's plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pallas_kernels as pk
from tests.analysis.accelerate import programs
from tests.analysis.accelerate.checks import check, replaced, with_gradients
from tests.support.comparing import normal

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("make", [programs.attention, programs.layer])
def test_random_programs_in_float32(make, seed):
    fn, args, about = make(seed)
    print(about)
    assert replaced(check(fn, *args, implementation="ampere"))


def assert_errs_as_the_original(accelerated, fn, floats, *others):
    narrow = [jnp.asarray(x, jnp.bfloat16) for x in floats]
    with jax.default_matmul_precision("highest"):
        exact = with_gradients(fn)(*(x.astype("float32") for x in narrow), *others)[1]
    plain, ours = (with_gradients(f)(*narrow, *others)[1] for f in (fn, accelerated))
    for want, theirs, got in zip(exact, plain, ours, strict=True):
        assert np.linalg.norm(np.float32(got) - want) <= 2 * np.linalg.norm(np.float32(theirs) - want)


def test_a_label_past_the_vocabulary_keeps_its_gradient_in_bfloat16():
    def fn(x, w, labels):
        return optax.softmax_cross_entropy_with_integer_labels((x @ w).astype("float32"), labels).mean()

    x, w = normal((128, 64), (64, 200))
    labels = np.arange(0, 256, 2, dtype=np.int32)
    assert_errs_as_the_original(pk.accelerate(fn, implementation="hopper"), fn, (x, w / 8), labels)


@pytest.mark.gpu
def test_a_packed_decoder_layer_by_default():
    tokens, width = 2048, 1024

    def fn(x, qkv, gate, up, head, ids, labels):
        heads = jnp.unstack((x @ qkv).reshape(1, tokens, 3, -1, 128), axis=2)
        mask = ids[:, None] == ids[None]
        x += jax.nn.dot_product_attention(*heads, mask=mask, is_causal=True).reshape(x.shape)
        logits = (jax.nn.silu(x @ gate) * (x @ up)) @ head
        return optax.softmax_cross_entropy_with_integer_labels(logits.astype("float32"), labels).mean()

    x, *weights = normal((tokens, width), (width, 3 * width), (width, width), (width, width), (width, 5000))
    floats, ids = (x, *(w * width**-0.5 for w in weights)), np.arange(tokens, dtype=np.int32) // 700
    narrow = [x.astype(jnp.bfloat16) for x in floats]
    with jax.default_matmul_precision("default"):
        found = pk.explain(pk.accelerate(fn), *narrow, ids, ids * 9)
        assert "attention" in [each.kind for each in found.replacements]
        assert_errs_as_the_original(pk.accelerate(fn), fn, floats, ids, ids * 9)
