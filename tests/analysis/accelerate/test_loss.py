"""The ways to write a cross-entropy, with labels outside the vocabulary too."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import pallas_kernels as pk
from tests.analysis.accelerate.checks import array, check, on, reasons, replaced, rewrites
from tests.support.comparing import assert_close, normal
from tests.support.meshes import cpu_mesh, place

pytestmark = pytest.mark.usefixtures("on_the_cpu")
WORDS = 6  # As many as the tokens and the width, so that mixed-up axes still have a shape.
X, W, BIAS = normal((2, 6, 6), (6, WORDS), (WORDS,))
LABELS = np.int32([[0, 5, -1, 2, 2, 1], [3, 4, 0, -2, 1, 5]])


def by_rows(logits, labels):
    flat = jax.nn.log_softmax(logits.reshape(-1, WORDS))
    return -flat[jnp.arange(len(flat)), labels.ravel()].reshape(labels.shape)


def shifted_by_hand(logits, labels):
    logits -= lax.stop_gradient(logits.max(-1, keepdims=True))
    return jnp.log(jnp.exp(logits).sum(-1)) - jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]


def take(x, labels, **options):
    return jnp.take_along_axis(x, labels[..., None], -1, **options).squeeze(-1)


LOSSES = {
    "optax": optax.softmax_cross_entropy_with_integer_labels,
    "optax, one-hot": lambda z, y: optax.softmax_cross_entropy(z, jax.nn.one_hot(y, WORDS)),
    "log_softmax": lambda z, y: -take(jax.nn.log_softmax(z), y),
    "clipped": lambda z, y: -(take(z, y, mode="clip") - jax.nn.logsumexp(z, -1)),
    "selected": lambda z, y: -jnp.where(y[..., None] == jnp.arange(WORDS), jax.nn.log_softmax(z), 0).sum(-1),
    "mapped": jax.vmap(jax.vmap(lambda z, y: -(z - jax.nn.logsumexp(z))[y])),
    "by rows": by_rows,
    "shifted by hand": shifted_by_hand,
}
HEADS = {
    "plain": lambda x, w, bias: x @ w,
    "tied": lambda x, w, bias: jnp.einsum("btd,vd->btv", x, w),
    "transposed, with a bias": lambda x, w, bias: bias + x @ w.T,
    "capped": lambda x, w, bias: 2 * jnp.tanh((x @ w + bias) / 2),
    "on the left": lambda x, w, bias: jax.vmap(jax.vmap(lambda row: w @ row + bias))(x),
    "flat": lambda x, w, bias: (x.reshape(-1, 6) @ w).reshape(x.shape),
}
SUMS = {
    "mean": lambda losses, weights: losses.mean(),
    "weighted": lambda losses, weights: (losses * weights).sum() / weights.sum(),
    "where": lambda losses, weights: jnp.where(weights > 0, losses, 0).sum(),
    "unless": lambda losses, weights: jnp.where(weights <= 0, 0, losses).sum(),
    "by sequence": lambda losses, weights: ((weights * losses).sum(1) / weights.sum(1)).mean(),
}


@pytest.mark.parametrize("seed", [pytest.param(i, marks=[pytest.mark.slow] * (i >= 3)) for i in range(96)])
def test_a_loss_is_replaced_and_equal(seed):
    choose = random.Random(seed)
    loss, head, total = (
        list(LOSSES)[seed % len(LOSSES)],
        choose.choice(list(HEADS)),
        choose.choice(list(SUMS)),
    )
    part = choose.choice([slice(None), slice(None), slice(None, -1), slice(2, None)])
    labels, weights = LABELS.copy(), np.float32([[1, 0.5, 2, 0, 1, 1]] * 2)
    if total != "mean":
        labels[:, 3] = choose.choice([1, WORDS, -100])
    print(f"{loss=} {head=} {total=} {part=} {labels[0, 3]=}")

    def fn(x, w, bias, labels, weights):
        return SUMS[total](LOSSES[loss](HEADS[head](x, w, bias)[:, part], labels[:, part]), weights[:, part])

    found = check(lambda *args: fn(*args, weights), X, W, BIAS, labels)
    assert len(replaced(found, "loss")) == len(found) == 1


@pytest.mark.parametrize("name", LOSSES)
def test_each_spelling_is_recognised(name):
    found = rewrites(lambda x, w, y: LOSSES[name](x @ w, y).mean(), X, W, LABELS, implementation="xla")
    assert replaced(found, "loss") == ["float32[12, 6] @ [6, 6]"]


def plain(x, w, labels):
    return optax.softmax_cross_entropy_with_integer_labels(x @ w, labels)


@pytest.mark.slow
def test_weights_have_their_gradient():
    assert replaced(check(lambda x, w, a: (plain(x, w, LABELS) * a).sum(), X, W, X[..., 0]), "loss")


@pytest.mark.parametrize("name", ["optax", "log_softmax"])
def test_a_label_outside_the_vocabulary_still_gives_nan_and_the_same_gradient(name):
    def fn(x, w, weights, labels):
        return (LOSSES[name](x @ w, labels) * weights).mean()

    args = X, W, X[..., 0], 4 * LABELS
    assert np.isnan(fn(*args)) and replaced(check(fn, *args), "loss")


def test_an_infinite_weight_still_gives_an_infinite_loss():
    weights = np.where(LABELS == 5, np.float32(np.inf), np.float32(1))
    fast = pk.accelerate(lambda x, w: (plain(x, w, LABELS) * weights).sum(), implementation="xla")
    assert jax.jit(fast)(X, W) == np.inf


def test_a_mean_of_no_tokens_is_still_nan():
    def fn(x, w, mask):
        return (jnp.where(mask, plain(x, w, LABELS), 0).sum(1) / mask.sum(1)).mean()

    mask = np.arange(6) < np.int32([[3], [0]])
    assert np.isnan(fn(X, W, mask)) and replaced(check(fn, X, W, mask), "loss")


def test_labels_may_come_from_another_softmax():
    def fn(x, student, teacher):
        return plain(x, student, jax.nn.log_softmax(x @ teacher).argmax(-1)).mean()

    found = check(fn, X, W, W.T)
    assert replaced(found, "loss") and reasons(found) == ["its logits only decide the labels of another loss"]


def test_a_head_may_be_constant():
    assert replaced(
        rewrites(lambda x: plain(x, jnp.ones_like(W), LABELS).sum(), X, implementation="xla"), "loss"
    )


def lopsided(z, y):
    top = z.max(-1)
    return jnp.log(jnp.exp(z - lax.stop_gradient(top)[..., None]).sum(-1)) + top - take(z, y)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda z, y: LOSSES["optax"](z, y), "not summed over the tokens"),
        (lambda z, y: (LOSSES["optax"](z, y).mean(), z.argmax(-1)), "are used again"),
        (lambda z, y: LOSSES["optax"](z / 2, y).mean(), "its logits are scaled"),
        (lambda z, y: LOSSES["optax"](z + z[0], y).mean(), "add is between the product and the softmax"),
        (lambda z, y: LOSSES["optax"](z[..., :5], y).mean(), "a part of the vocabulary"),
        (lambda z, y: (LOSSES["optax"](z, y) ** 2).mean(), "integer_pow is in the loss"),
        (lambda z, y: -take(jax.nn.log_softmax(z, 1), y).mean(), "over another axis"),
        (lambda z, y: (jax.nn.logsumexp(2 * z, -1) - take(z, y)).mean(), "not of the logits that it picks"),
        (lambda z, y: (lax.stop_gradient(jax.nn.logsumexp(z, -1)) - take(z, y)).mean(), "stop_gradient"),
        (lambda z, y: -take(jax.nn.log_softmax(z), y, fill_value=0).mean(), "fills in a number"),
        (lambda z, y: -take(jax.nn.log_softmax(z), z.argmax(-1)).mean(), "also decide"),
        (lambda z, y: lopsided(z, y).mean(), "adds something other than the maximum"),
        (lambda z, y: optax.softmax_cross_entropy(z, jax.nn.softmax(X)).mean(), "a label's logit"),
        (
            lambda z, y: -(jax.nn.log_softmax(z) * jax.nn.one_hot(y, WORDS) * BIAS).sum(),
            "one number for each token",
        ),
    ],
)
def test_a_near_miss_has_its_reason_and_keeps_its_product(fn, reason):
    found = rewrites(lambda x, w, y: fn(x @ w, y), X, W, LABELS, implementation="xla")
    assert reason in reasons(found, "loss")[0]
    assert replaced(found, "product")


def test_a_step_on_hopper_has_three_products_and_no_other_chip_changes():
    args = array(2, 2048, 1024), array(1024, 32768), array(2, 2048, dtype="int32")
    step = jax.grad(pk.accelerate(lambda *args: plain(*args).mean()), (0, 1))
    with on("H100"):
        found = pk.explain(step, *args)
    assert [each.kind for each in found.replacements] == ["loss"]
    assert [call.implementation for call in found] == ["hopper"] * 3
    with on("A100"):
        assert not pk.explain(step, *args).replacements


@pytest.mark.slow
def test_a_sharded_loss():
    def fn(x, w, labels):
        return plain(x, w, labels).mean()

    with jax.set_mesh(mesh := cpu_mesh("explicit", (2, 2))):
        args = place(mesh, (X, W, LABELS), (jax.P("data"), jax.P(), jax.P("data")))
        assert replaced(check(fn, *args), "loss")
        assert_close(jax.jit(pk.accelerate(fn, implementation="xla"))(*args), jax.jit(fn)(*args))
