"""What each kind of mask becomes, and the cases in which attention is subtle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import subjaxprs

import pallas_kernels as pk
from pallas_kernels.core import compat
from tests.analysis.accelerate.checks import array, check, on, reasons, replaced, rewrites, with_gradients
from tests.analysis.accelerate.programs import LOWEST, MASKS
from tests.support.comparing import normal

LENGTH = 12
QKV = normal((2, LENGTH, 4, 8), (2, LENGTH, 2, 8), (2, LENGTH, 2, 8))
IDS = np.int32([[0] * 5 + [1] * 7, [3] * 12])
LENGTHS = np.int32([0, 7])


def by_hand(query, key, value, change=lambda x: x, softmax=jax.nn.softmax):
    key, value = (jnp.repeat(x, query.shape[2] // key.shape[2], 2) for x in (key, value))
    weights = softmax(change(jnp.einsum("bqhd,bkhd->bhqk", query, key) * query.shape[-1] ** -0.5))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, value)


def masked(name, fill=-1e30):
    def fn(query, key, value, given):
        mask = MASKS[name](jnp.arange(query.shape[1])[:, None], jnp.arange(key.shape[1])[None], given)
        return by_hand(query, key, value, lambda x: jnp.where(mask, x, fill))

    return fn


def largest_array(jaxpr):
    own = [x.aval.size for equation in jaxpr.eqns for x in equation.outvars]
    return max([0, *own, *map(largest_array, subjaxprs(jaxpr))])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((name, "causal") for name in ("causal", "not later", "strictly causal", "tril", "triu")),
        *(
            (name, "causal")
            for name in ("numpy", "numpy, transposed", "numpy, later", "numpy slice", "slice")
        ),
        *((name, "a window") for name in ("window", "later")),
        *((name, "a mask of positions") for name in ("chunks", "prefix", "offset", "by head", "unsigned")),
        ("key lengths", "lengths"),
        ("query lengths", "hidden rows"),
        ("segments", "segments"),
        ("both padded", "hidden rows, a mask array"),
        ("dense", "a mask array"),
    ],
)
def test_what_a_mask_becomes(name, expected):
    given = {"lengths": LENGTHS, "ids": IDS, "dense": array(2, 4, 12, 12, dtype=bool), "heads": np.zeros(4)}
    (description,) = replaced(rewrites(masked(name), *QKV, given, implementation="xla"))
    assert description == f"query float32[2, 12, 4, 8], key [2, 12, 2, 8], {expected}"


@pytest.mark.quick
def test_jaxs_own_attention_with_every_option():
    def fn(query, key, value, ids, lengths):
        mask = ids[:, None, :, None] == ids[:, None, None, :]
        options = {"is_causal": True, "local_window_size": (3, 0), "scale": 0.3}
        return jax.nn.dot_product_attention(
            query,
            key,
            value,
            mask=mask,
            query_seq_lengths=lengths + 2,
            key_value_seq_lengths=lengths,
            **options,
        )

    (description,) = replaced(check(fn, *QKV, IDS, LENGTHS))
    assert description.endswith("key [2, 12, 2, 8], a window, segments, lengths, hidden rows")


@pytest.mark.parametrize("is_added", [False, True])
def test_a_packed_step_holds_no_array_of_scores(is_added):
    length = 4096

    def loss(query, key, value, ids):
        mask = jnp.tril(ids[:, None, :, None] == ids[:, None, None, :])
        bias = jnp.where(mask, 0, -1e9).astype(query.dtype)

        @jax.checkpoint
        def layer(x, _):
            return by_hand(x, key, value, lambda x: x + bias if is_added else jnp.where(mask, x, -1e9)), None

        return jax.lax.scan(layer, query, length=2)[0].astype("float32").sum()

    args = array(1, length, 4, 64), *[array(1, length, 2, 64)] * 2, array(1, length, dtype="int32")
    with on("H100"):
        assert largest_array(jax.make_jaxpr(jax.grad(loss))(*args)) >= length**2
        assert largest_array(jax.make_jaxpr(jax.grad(pk.accelerate(loss)))(*args)) < length**2 / 4


@pytest.mark.parametrize("fill", [-np.inf, LOWEST, -5.0])
@pytest.mark.parametrize("name", ["strictly causal", pytest.param("padding", marks=pytest.mark.slow)])
def test_a_row_that_sees_no_key_gives_what_it_gave(name, fill):
    given = {"ids": np.int32([[0] * 12, [1] * 6 + [0] * 6])}
    assert replaced(check(masked(name, fill), *QKV, given), "attention")


@pytest.mark.parametrize(("dtype", "fill"), [("float16", -65504), ("bfloat16", -1e4)])
def test_an_added_fill_swallows_narrow_scores_in_a_row_that_sees_no_key(dtype, fill):
    def fn(query, key, value, lengths):
        bias = jnp.where(jnp.arange(LENGTH) < lengths[:, None, None, None], 0, fill).astype(dtype)
        return by_hand(query, key, value, lambda x: x + bias)

    assert replaced(check(fn, *(jnp.asarray(x, dtype) for x in QKV), LENGTHS, tolerance=3e-2), "attention")


@pytest.mark.parametrize("is_read_as_mask", [False, True])
def test_it_swallows_another_bias_too(is_read_as_mask):
    def fn(query, key, value, learned, padding):
        if is_read_as_mask:
            padding = jnp.where(padding < 0, -1e4, 0).astype(padding.dtype)
        return by_hand(query, key, value, lambda x: x + learned + padding)

    padding = np.where(np.arange(LENGTH) < LENGTHS[:, None, None, None], 0, -1e4)
    arrays = (*QKV, *normal((1, 1, LENGTH, LENGTH)), padding)
    assert replaced(check(fn, *(jnp.asarray(x, "bfloat16") for x in arrays), tolerance=3e-2), "attention")


@pytest.mark.parametrize("narrow_step", ["bias", "mask"])
def test_a_fill_added_after_widening_swallows_no_scores(narrow_step):
    def fn(query, key, value, learned, padding):
        def change(x):
            x = (
                x + learned
                if narrow_step == "bias"
                else jnp.where(np.tri(LENGTH, dtype=bool), x, -np.inf) / 2
            )
            return x.astype("float32") + padding

        return by_hand(query, key, value, change)

    padding = np.where(np.arange(LENGTH) < LENGTHS[:, None, None, None], 0, -1e4).astype("float32")
    arrays = (jnp.asarray(x, "bfloat16") for x in (*QKV, *normal((1, 1, LENGTH, LENGTH))))
    found = check(fn, *arrays, padding, tolerance=3e-2)
    assert bool(replaced(found, "attention")) == (narrow_step == "mask")


CAUSAL = np.tri(LENGTH, dtype=bool)
AFTER_A_NARROW_FILL = {
    "added -inf": lambda x, _: x.astype("float32") + jnp.where(CAUSAL, 0, -np.inf),
    "added -1e9": lambda x, _: x.astype("float32") + jnp.where(CAUSAL, 0, -1e9),
    "where": lambda x, _: jnp.where(CAUSAL, x, -1e9),
    "where in float32": lambda x, _: jnp.where(CAUSAL, x.astype("float32"), -1e9),
    "where with a higher fill": lambda x, _: jnp.where(CAUSAL, x, -1e4),
    "a float32 bias": lambda x, bias: x.astype("float32") + bias,
}


@pytest.mark.parametrize("name", AFTER_A_NARROW_FILL)
def test_a_narrow_fill_rounds_scores_away_whatever_follows(name):
    def fn(query, key, value, padding, bias):
        return by_hand(query, key, value, lambda x: AFTER_A_NARROW_FILL[name](x + padding, bias))

    padding = np.where(np.arange(LENGTH) < LENGTH - LENGTHS[:, None, None, None], -3e4, 0)
    arrays = [jnp.asarray(x, "bfloat16") for x in (*QKV, padding)] + list(normal((1, 1, LENGTH, LENGTH)))
    exact = {"xla_allow_excess_precision": False}  # XLA may otherwise skip a rounding that a cast undoes.
    got, want = (
        np.float32(jax.jit(each, compiler_options=exact)(*arrays))
        for each in (pk.accelerate(fn, implementation="xla"), fn)
    )
    np.testing.assert_allclose(got, want, atol=3e-2)
    found = rewrites(fn, *arrays, implementation="xla")
    assert bool(replaced(found, "attention")) == (name != "a float32 bias")


@pytest.mark.parametrize("later", [-1e9, float(jnp.finfo("bfloat16").min)])
def test_a_narrow_padding_fill_stays_above_a_lower_causal_fill(later):
    def fn(query, key, value, padding):
        causal = jnp.where(np.tri(LENGTH, dtype=bool), 0, later).astype(padding.dtype)
        return by_hand(query, key, value, lambda x: x + padding + causal)

    padding = np.where(np.arange(LENGTH) < LENGTHS[:, None, None, None], -3e4, 0)
    arrays = (jnp.asarray(x, "bfloat16") for x in (*QKV, padding))
    assert replaced(check(fn, *arrays, tolerance=3e-2), "attention")


def test_decoding_reads_only_the_filled_part_of_a_cache():
    query, key, value = normal((2, 1, 4, 8), (2, 32, 2, 8), (2, 32, 2, 8))

    def fn(query, key, value, lengths):
        return jax.nn.dot_product_attention(query, key, value, key_value_seq_lengths=lengths)

    found = check(fn, query, key, value, LENGTHS)
    assert replaced(found) == ["query float32[2, 1, 4, 8], key [2, 32, 2, 8], lengths"]


@pytest.mark.parametrize("is_dense", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_bias_below_the_masks_fill_gives_the_hidden_keys_their_weight(is_dense):
    """With padding on the left, JAX's first rows attend to the future."""
    bias = np.where(np.arange(LENGTH) < np.int32([[[[3]]], [[[0]]]]), LOWEST, 0.5).astype("float32")

    def fn(query, key, value, bias, mask):
        return jax.nn.dot_product_attention(
            query, key, value, bias, mask if is_dense else None, is_causal=not is_dense
        )

    assert replaced(check(fn, *QKV, bias, np.tril(np.ones((LENGTH, LENGTH), bool))), "attention")


@pytest.mark.slow
def test_a_row_whose_bias_is_all_minus_infinity_is_nan_if_the_mask_hides_nothing_of_it():
    bias = np.where(np.arange(LENGTH)[:, None] > 9, -np.inf, np.zeros(LENGTH)).astype("float32")
    fn = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    assert np.isnan(fn(*QKV, bias)).any((0, 2, 3)).tolist() == [False] * 11 + [True]
    assert replaced(check(fn, *QKV, bias), "attention")


@pytest.mark.slow
def test_a_softmax_with_where_gives_zeros():
    def fn(query, key, value, lengths):
        where = jnp.arange(LENGTH) < lengths[:, None, None, None]
        return by_hand(query, key, value, softmax=functools.partial(jax.nn.softmax, where=where))

    assert replaced(check(fn, *QKV, LENGTHS), "attention")


def returns_weights(query, key, value):
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", query[:, :, :2], key))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, value), weights


def dropout(x):
    return jax.nn.softmax(x) * jax.random.bernoulli(jax.random.key(1), 0.9, x.shape) / 0.9


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (returns_weights, "are also returned"),
        (functools.partial(by_hand, softmax=functools.partial(jax.nn.softmax, axis=2)), "over another axis"),
        (functools.partial(by_hand, change=jax.lax.stop_gradient), "stop_gradient is between its scores and"),
        (
            functools.partial(by_hand, softmax=lambda x: jnp.exp(jax.nn.log_softmax(x))),
            "not divided by their sum",
        ),
        (functools.partial(by_hand, softmax=dropout), "as by dropout"),
        (functools.partial(jax.nn.dot_product_attention, return_residual=True), "are used again, at"),
        (jax.grad(lambda *qkv: by_hand(*qkv).sum()), "accelerate the loss, inside jax.grad"),
        (jax.value_and_grad(lambda *qkv: by_hand(*qkv).sum()), "accelerate the loss, inside jax.grad"),
    ],
)
def test_a_near_miss_has_its_reason(fn, reason):
    (found,) = reasons(rewrites(fn, *QKV, implementation="xla"), "attention")
    assert reason in found


def test_operands_that_were_widened_are_multiplied_as_they_were_stored():
    def fn(query, key, value):
        scores = jnp.einsum("bqhd,bkhd->bhqk", query.astype("float32"), key.astype("float32"))
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(value.dtype), value)

    x = array(1, 256, 2, 64)
    assert replaced(rewrites(fn, x, x, x, implementation="xla"))[0].startswith("query bfloat16")
    wide = array(1, 256, 2, 64, dtype="float32")
    assert replaced(rewrites(fn, x, x, wide, implementation="xla"))[0].startswith("query float32")


@pytest.mark.slow
@pytest.mark.parametrize("case", ["packed", "hidden rows", "low bias", "low bias and a mask"])
def test_hoppers_kernels_err_no_more_than_twice_the_original(case):
    query, key, value, bias = normal((1, 256, 2, 64), (1, 256, 1, 64), (1, 256, 1, 64), (1, 2, 256, 256))
    key[..., 0] += 6
    value += 3
    bias[..., :5] = jnp.finfo(jnp.bfloat16).min
    ids = np.int32([[0] * 100 + [1] * 156])

    def fn(query, key, value, bias, ids):
        mask = ids[:, None, :, None] == ids[:, None, None, :]
        options = {
            "packed": {"mask": mask},
            "hidden rows": {"mask": ids[:, None, None] > 0},
            "low bias": {"bias": bias},
            "low bias and a mask": {"bias": bias, "mask": mask},
        }
        return jax.nn.dot_product_attention(query, key, value, is_causal=True, **options[case])

    narrow = [jnp.asarray(x, jnp.bfloat16) for x in (query, key, value, bias)]
    accelerated = pk.accelerate(fn, implementation="hopper")
    assert [call.implementation for call in pk.explain(accelerated, *narrow, ids)] == ["hopper"]
    runs = (fn, [x.astype("float32") for x in narrow]), (fn, narrow), (accelerated, narrow)
    exact, plain, ours = (jax.tree.leaves(with_gradients(f)(*args, ids)) for f, args in runs)
    for want, theirs, got in zip(exact, plain, ours, strict=True):
        errors = [np.linalg.norm(np.float32(x) - want) for x in (got, theirs)]
        assert errors[0] <= 2 * errors[1]


@pytest.fixture
def cudnn(monkeypatch):
    """Lets JAX trace its cuDNN call without the library."""
    monkeypatch.setattr(compat.cudnn_attention(), "check_cudnn_version", lambda: 91900)
    monkeypatch.setattr(compat.cudnn_attention(), "check_is_flash_attention", lambda *_, **__: None)
    return functools.partial(jax.nn.dot_product_attention, implementation="cudnn")


def test_cudnns_form_is_read_as_jax_defines_it(cudnn):
    def fn(attend, query, key, value, ids):
        mask = ids[:, None, :, None] == ids[:, None, None, :]
        return attend(query, key, value, mask=mask, is_causal=True, local_window_size=(2, 0), scale=0.5)

    args = *(jnp.asarray(x, jnp.float16) for x in QKV), IDS
    got = with_gradients(pk.accelerate(functools.partial(fn, cudnn), implementation="xla"))(*args)
    wide = (x.astype("float32") for x in args[:3])
    want = with_gradients(functools.partial(fn, jax.nn.dot_product_attention))(*wide, IDS)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(np.float32(x), y, atol=5e-3), got, want)


@pytest.mark.parametrize("mapped", ["sequences", "batches", "bias"])
def test_cudnn_under_vmap_is_left_alone(cudnn, mapped):
    x = array(2, 16, 2, 8)
    fn, args = {
        "sequences": (jax.vmap(cudnn), [x] * 3),
        "batches": (jax.vmap(cudnn), [array(3, *x.shape)] * 3),
        "bias": (jax.vmap(cudnn, (None, None, None, 0)), [x, x, x, array(3, 2, 2, 16, 16)]),
    }[mapped]
    assert reasons(rewrites(fn, *args)) == ["it calls cuDNN with an axis that vmap maps"]


def test_cudnn_stays_where_it_is_not_beaten_or_not_understood(cudnn):
    x = array(2, 1024, 8, 128)

    def outcome(chip, **options):
        with on(chip):
            return rewrites(lambda x, options: cudnn(x, x, x, **options), x, options)[0].reason

    assert outcome("H100") is None
    assert "no kernel is known to beat it on NVIDIA A100" in outcome("A100")
    assert "may leave a row without keys" in outcome("H100", mask=array(2, 1, 1024, 1024, dtype=bool))
    assert "with lengths" in outcome("H100", key_value_seq_lengths=array(2, dtype="int32"))
