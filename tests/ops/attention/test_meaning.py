"""Promises that a tolerance cannot check: exact zeros, exact patterns, and NaN that stays where it is."""

import itertools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies

import pallas_kernels as pk
from pallas_kernels.ops.attention.arguments import SharedDropout
from tests.ops.attention.harness import (
    PALLAS,
    SMALL_BLOCKS,
    Case,
    assert_same_bits,
    implementations,
    inputs,
    ints,
    jit,
    named,
    normal,
)


def weights(implementation, queries, keys, batch=1, heads=1, **options):
    """[batch, heads, queries, keys]: with equal scores and one-hot values, the output shows the weights."""
    query, key = (np.zeros((batch, length, heads, 64), jnp.bfloat16) for length in (queries, keys))
    value = np.broadcast_to(
        np.eye(keys, max(keys, 64), dtype=jnp.bfloat16)[:, None], (batch, keys, heads, max(keys, 64))
    )
    out = jit(lambda *main: pk.flash_attention(*main, implementation=implementation, **options))(
        query, key, value
    )
    return np.float32(out).swapaxes(1, 2)[..., :keys]


@pytest.mark.parametrize("implementation", implementations())
@pytest.mark.parametrize(
    ("options", "picture"),
    [
        ({"is_causal": True}, "10000 11000"),
        ({"is_causal": True}, "10 11 11 11"),
        ({"is_causal": True, "query_offset": 3}, "11110 11111"),
        ({"local_window_size": 0}, "100 010 001"),
        ({"local_window_size": (1, 0)}, "1000 1100 0110 0011"),
        ({"local_window_size": [2, 1]}, "11000 11100 11110 01111 00111"),
    ],
)
def test_which_keys_are_seen(options, picture, implementation):
    expected = np.array([[digit == "1" for digit in row] for row in picture.split()])
    np.testing.assert_array_equal(weights(implementation, *expected.shape, **options)[0, 0] > 0, expected)


@pytest.mark.parametrize("implementation", implementations(cudnn=True))
def test_a_row_without_keys_gives_zeros(implementation):
    left_padding = np.arange(256) >= ints(128, 3)[:, None, None, None]
    results = Case(inputs(2, 256) | {"mask": left_padding, "is_causal": True}).check(implementation)
    for name in ("out", "query", "key", "value"):
        assert not results[name][0, :128].any() and not results[name][1, :3].any(), name


@pytest.mark.parametrize("implementation", implementations())
def test_a_huge_bias_is_a_number_and_not_a_mask(implementation):
    is_allowed = np.tri(40, dtype=bool) & (np.arange(40) != 7)[:, None]

    def with_bias(low):
        return Case(inputs(dim=32) | {"bias": np.float32(np.where(is_allowed, 0, low))})

    swallowing = with_bias(-1e30)  # It swallows the scores in float64, as the others do in float32.
    run = swallowing.runner(implementation)
    for low in (np.finfo(np.float32).min, -1e9):
        swallowing.assert_close(run(bias=with_bias(low).arguments["bias"]))
    gradients = run(cotangents=tuple(map(np.zeros_like, swallowing.cotangents)))
    assert not any(gradients[name].any() for name in ("query", "key", "value", "bias"))


@pytest.mark.parametrize("implementation", implementations())
@pytest.mark.parametrize("queries", [pytest.param(1, marks=pytest.mark.slow), 70])
def test_nothing_past_a_length_reaches_a_result(queries, implementation):
    lengths = {"query_seq_lengths": ints(1, queries // 2), "key_value_seq_lengths": ints(33, 129)}
    options = {"sinks": normal((2,)), "return_residual": True, "reproducible": True}
    case = Case(inputs(2, queries, 140, heads=2, kv_heads=1) | lengths | options)

    def padded(x, lengths, fill):
        x = x.copy()
        for row, length in zip(x, lengths, strict=True):
            row[length:] = fill
        return x

    run, (of_queries, of_keys) = case.runner(implementation), lengths.values()
    clean = run()
    dirty = run(
        cotangents=tuple(padded(x, of_queries, np.nan) for x in case.cotangents),
        query=padded(case.arguments["query"], of_queries, np.nan),
        key=padded(case.arguments["key"], of_keys, np.inf),
        value=padded(case.arguments["value"], of_keys, np.nan),
    )
    case.assert_close(clean)
    assert_same_bits(dirty, clean)
    assert not clean["key"][0, 33:].any() and not clean["value"][1, 129:].any()


@pytest.mark.parametrize("implementation", [x for x in implementations() if x.values != ("tpu",)])
def test_nor_does_a_padded_query_reach_the_gradient_of_the_scale(implementation):
    options = {"query_seq_lengths": ints(20), "scale": np.array(0.2, np.float32), "reproducible": True}
    case = Case(inputs(heads=1) | options)
    query = case.arguments["query"].copy()
    query[:, 20:] = np.nan
    run = case.runner(implementation)
    assert_same_bits(run(query=query), run())


@pytest.mark.parametrize("implementation", implementations())
def test_nor_does_a_bias_past_a_length(implementation):
    lengths = {"query_seq_lengths": ints(50), "key_value_seq_lengths": ints(33), "reproducible": True}
    case = Case(
        inputs(queries=70) | lengths | {"bias": normal((70, 70)), "score_mod": lambda s, *_: s * s / 4}
    )
    bias = case.arguments["bias"].copy()
    bias[50:], bias[:, 33:] = np.nan, np.nan
    run = case.runner(implementation)
    assert_same_bits(run(bias=bias), run())


@pytest.mark.parametrize("implementation", implementations())
def test_documents_do_not_see_each_other(implementation):
    ids = np.int32([[0] * 37 + [1] * 59])
    case = Case(inputs(queries=96, dim=32) | {"segment_ids": ids, "is_causal": True, "reproducible": True})
    is_first = (ids == 0)[..., None, None]
    changed = {name: np.where(is_first, -x, x) for name, x in inputs(queries=96, dim=32).items()}
    run = case.runner(implementation)
    assert_same_bits(
        *({name: x[:, 37:] for name, x in results.items()} for results in (run(**changed), run()))
    )


@pytest.mark.parametrize("bias_varies", list(itertools.product([False, True], repeat=4))[:8], ids=str)
@pytest.mark.parametrize("swapped", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_bias_and_mask_broadcast(bias_varies, swapped):
    """Each varies along the axes that the other does not."""
    varies, full = np.array(bias_varies) ^ swapped, (2, 4, 70, 80)
    options = {
        "bias": normal(tuple(np.where(varies, full, 1))),
        "mask": normal(tuple(np.where(varies, 1, full))) > -1,
        # Without the log-sum-exp, a bias that all keys share would have a gradient of zero.
        "return_residual": True,
        "precision": "highest",
    }
    Case(inputs(2, 70, 80, heads=4, kv_heads=2, dim=16, dtype=np.float32) | options).check("xla")


def test_dropout_is_even_and_independent():
    def pattern(rng, **options):
        return weights("xla", 128, 128, 2, 2, dropout_rate=0.25, dropout_rng=rng, **options)

    found = pattern(jax.random.key(0))
    np.testing.assert_allclose(found[found > 0], 1 / 128 / 0.75, rtol=2**-7)
    kept = found > 0
    assert abs(kept.mean() - 0.75) < 0.01
    others = [np.roll(kept, 1, axis) for axis in range(4)] + [kept.mT, pattern(jax.random.key(1)) > 0]
    assert all(abs(np.corrcoef(kept.ravel(), other.ravel())[0, 1]) < 0.025 for other in others)

    shared = pattern(SharedDropout(jax.random.key(0))) > 0
    assert (shared == shared[0, 0]).all() and not shared.all()


@pytest.mark.parametrize("implementation", implementations())
def test_dropout_depends_on_key_and_position_alone(implementation):
    options = {"dropout_rate": 0.5, "dropout_rng": jax.random.PRNGKey(0)}
    whole = weights("xla", 128, 128, 2, 2, config=SMALL_BLOCKS, **options) > 0
    last_rows = weights(implementation, 28, 128, 1, 2, query_offset=100, **options) > 0
    np.testing.assert_array_equal(last_rows, whole[:1, :, 100:])


@pytest.mark.parametrize("implementation", [None, named("triton")])
def test_float16_gradients_that_fit_only_once_they_are_scaled(implementation):
    case = Case(inputs(heads=1, dtype=np.float16) | {"scale": np.array(2.0**-10, np.float32)})
    case.arguments["query"] *= 128
    d_out, d_lse = case.cotangents
    case.cotangents = d_out * 512, d_lse
    assert np.abs(case.expected[0]["key"]).max() * 2**10 > np.finfo(np.float16).max
    results = case.runner(implementation)()
    case.assert_close({"key": results["key"]})


def test_it_equals_jax_nn_on_rows_that_see_a_key():
    arrays = inputs(2, 20, 24, heads=4, kv_heads=2, dim=8, dtype=np.float32)
    arrays |= {"bias": normal((4, 20, 24)), "mask": (normal((20, 24)) > -1) | np.eye(20, 24, dtype=bool)}
    arrays |= {
        "query_seq_lengths": ints(20, 11),
        "key_value_seq_lengths": ints(21, 12),
        "scale": np.float32(0.3),
    }
    arrays |= {"local_window_size": (np.array(5), np.array(2))}  # Traced, too.

    def both(arrays):
        with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
            return pk.flash_attention(**arrays), jax.nn.dot_product_attention(**arrays)

    np.testing.assert_allclose(*jit(both)(arrays), atol=1e-5)


@strategies.composite
def cases(draw):
    batch, kv_heads, group = (draw(strategies.integers(1, 2)) for _ in range(3))
    queries, keys = (draw(strategies.sampled_from([16, 20, 64, 65, 130, 200])) for _ in range(2))
    heads, dim = kv_heads * group, draw(strategies.sampled_from([16, 64, 72]))
    random = np.random.default_rng(draw(strategies.integers(0, 1000)))

    def per_batch(low, high, *trailing):
        return random.integers(low, high, (batch, *trailing), np.int32)

    def per_score():
        return normal((*(random.choice([1, size]) for size in (batch, heads, queries)), keys))

    options = [
        {"is_causal": True},
        {"local_window_size": (int(random.integers(keys)), int(random.integers(keys)))},
        {"query_offset": per_batch(-8, keys)},
        {"query_seq_lengths": per_batch(0, queries + 1)},
        # With one key for all rows, plain attention's roundings cancel exactly, and it is no yardstick.
        {"key_value_seq_lengths": per_batch(0, keys // 4 + 1) * 4},
        {
            "segment_ids": np.sort(per_batch(0, 3, queries)),
            "key_value_segment_ids": np.sort(per_batch(0, 3, keys)),
        },
        {"mask": per_score() > -1},
        {"bias": per_score()},
        {"logits_soft_cap": 3.0},
        {"sinks": normal((heads,))},
        {"dropout_rate": 0.2, "dropout_rng": jax.random.key(0)},
        {"score_mod": lambda s, b, h, q, k: jnp.where((q + k + h) % 3 == 0, s / 2, s)},
        {"mask_mod": lambda b, h, q, k: (q - k + b) % 5 != 2},
        {"return_residual": True},
    ]
    arguments = inputs(batch, queries, keys, heads, kv_heads, dim)
    for option in draw(
        strategies.lists(strategies.sampled_from(options), min_size=2, max_size=7, unique_by=id)
    ):
        arguments |= option
    return Case(arguments)


@hypothesis.settings(max_examples=6, phases=[hypothesis.Phase.generate])
@hypothesis.given(cases(), strategies.sampled_from(["xla", None]))
def test_random_combinations_of_options(case, implementation):
    case.check(implementation)


@pytest.mark.slow
@pytest.mark.parametrize("implementation", PALLAS)
@pytest.mark.parametrize("seed", range(3))
def test_random_combinations_of_options_in_kernels(seed, implementation):
    @hypothesis.seed(seed)
    @hypothesis.settings(max_examples=4, phases=[hypothesis.Phase.generate])
    @hypothesis.given(cases())
    def check(case):
        case.check(implementation)

    check()
