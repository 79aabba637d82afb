"""Numbers like a trained model's: offsets, common parts, outliers, dominant keys and long rows."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.ops.attention import softmax
from tests.ops.attention.harness import (
    ON_GPU,
    Case,
    implementations,
    in_turns,
    inputs,
    ints,
    jit,
    named,
    normal,
)
from tests.support.meshes import cpu_mesh

LONG = 128 * 1024


def distance(result, truth):
    return np.linalg.norm(np.float64(result) - truth) / np.linalg.norm(truth)


class Hard(Case):
    """Errors are relative, in the 2-norm, and plain attention keeps float32 scores as `jax.nn` does."""

    wide_scores = True

    def __init__(self, arguments, dtype=jnp.bfloat16, cotangent=lambda noise: noise):
        super().__init__(
            arguments | {name: arguments[name].astype(dtype) for name in ("query", "key", "value")}
        )
        d_out, d_lse = self.cotangents
        self.cotangents = cotangent(np.float32(d_out)).astype(dtype), d_lse

    def assert_close(self, results):
        with np.errstate(over="ignore", invalid="ignore"):
            truth, plain = self.expected
        rounding = float(jnp.finfo(self.arguments["query"].dtype).eps)
        for name, result in results.items():
            yardstick = distance(plain[name], truth[name])
            # Where plain attention overflows, or is exact by luck, one rounding is the bound.
            allowed = max(2 * yardstick, rounding / 2) if np.isfinite(yardstick) else rounding
            error = distance(result, truth[name])
            assert error <= allowed, f"{name} errs by {error:.3g}, over {allowed:.3g}, in {self}"


def noise(queries=256, keys=None, heads=1, **sizes):
    return inputs(1, queries, keys, heads, dtype=np.float32, **sizes)


def common_parts(*sizes, documents=None, **more):
    """Peaked scores, and keys and values that are mostly one vector, or one for each document."""
    arrays = noise(*sizes, **more)
    ids = np.zeros(arrays["key"].shape[1], int) if documents is None else documents[0]
    parts = [
        normal((4, 1, arrays[name].shape[-1]), seed=seed)[ids] for seed, name in enumerate(("key", "value"))
    ]
    return {
        "query": 4 * arrays["query"],
        "key": arrays["key"] + 30 * parts[0],
        "value": arrays["value"] + 10 * parts[1],
    }


def offset_scores(offset, *sizes):
    arrays = noise(*sizes)
    arrays["query"][..., 0] = arrays["key"][..., 0] = (8 * offset) ** 0.5
    return arrays


def outlier_channels():
    gains = np.where(np.arange(64) % 29 == 3, 20, 1).astype(np.float32)
    arrays = noise()
    return {"query": arrays["query"], "key": arrays["key"] * gains, "value": arrays["value"] * gains[::-1]}


def dominant_key(*sizes):
    """The first key takes all but about a hundredth of each row's weight, and has a large norm."""
    arrays = noise(*sizes)
    arrays["query"][..., 0], arrays["key"][:, 0, :, 0] = 2, 40
    return arrays


def sloping_scores():
    """From one block of keys to the next, each query's scores rise or fall by up to 20."""
    arrays = noise(128, 512)
    arrays["query"][0, :, 0, 0], arrays["key"][0, :, 0, 0] = np.linspace(-10, 10, 128), np.arange(512) / 8
    return arrays


def one_sign(*sizes):
    return {name: abs(x) for name, x in noise(*sizes).items()}


def hidden_keys(offset):
    """The queries see a dozen keys. The others have a large common part."""
    arrays = noise(4, 1024, dim=16)
    arrays["key"][:, :29] = arrays["key"][:, 41:] = 1e4
    return Hard(arrays | CAUSAL | {"local_window_size": (8, 0), "query_offset": offset})


def loss_scaled(**options):
    arrays = noise(dim=128)
    arrays = {"query": 0.3 * arrays["query"], "key": 0.3 * arrays["key"], "value": 10 * arrays["value"]}
    return Hard(arrays | CAUSAL | options, np.float16, lambda noise: 1000 * noise)


CAUSAL = {"is_causal": True}
DOCUMENTS = np.int32([np.arange(256) // 70])
COMMON_PARTS = Hard(common_parts(256, 256, 2) | CAUSAL)

CORE = {
    "common-parts-by-document": Hard(common_parts(documents=DOCUMENTS) | CAUSAL | {"segment_ids": DOCUMENTS}),
    "dominant-key": Hard(dominant_key() | CAUSAL),
    "sloping-scores": Hard(sloping_scores()),
    "loss-scaled": loss_scaled(),
}
MORE = {
    "offset-scores": Hard(offset_scores(1e4, 128, 1024)),
    "offset-scores-float16": Hard(offset_scores(1e3) | CAUSAL, np.float16),
    "sloping-scores-float16": Hard(sloping_scores() | {"return_residual": True}, np.float16),
    "outlier-channels": Hard(outlier_channels() | CAUSAL),
    "one-sign": Hard(one_sign(128, 2048), cotangent=abs),
    "common-parts-float16": Hard(common_parts() | CAUSAL, np.float16),
    "common-parts-float32": Hard(common_parts() | CAUSAL, np.float32),
    "common-parts-odd-dim": Hard(common_parts(200, dim=72)),
    "common-parts-grouped": Hard(common_parts(300, 300, 4, kv_heads=2, dim=128) | CAUSAL),
    "common-parts-wide": Hard(common_parts(dim=256) | CAUSAL),
    "common-parts-reproducible": Hard(common_parts(dim=128) | CAUSAL | {"reproducible": True}),
    "common-parts-lengths": Hard(common_parts() | {"key_value_seq_lengths": ints(150)}),
    "common-parts-bias": Hard(common_parts() | {"bias": normal((1, 1, 256, 256))}),
    "common-parts-residual": Hard(common_parts() | CAUSAL | {"return_residual": True}),
    "common-parts-few-queries": Hard(common_parts(12, 900, 4, kv_heads=1)),
    "dominant-key-few-queries": Hard(dominant_key(12, 900, 4)),
    "dominant-key-soft-cap": Hard(dominant_key() | CAUSAL | {"logits_soft_cap": 50.0}, np.float16),
    "dominant-sink": Hard(one_sign() | CAUSAL | {"sinks": np.float32([15])}),
    "huge-sink-soft-cap": Hard(
        noise(heads=2) | CAUSAL | {"logits_soft_cap": 50.0, "sinks": np.float32([3, 1e4])}
    ),
    "ties-of-tf32": Hard(common_parts(64), np.float32, lambda noise: np.full_like(noise, 1 + 2**-11)),
    "hidden-keys": hidden_keys(37),
    "hidden-keys-traced-offset": hidden_keys(ints(37)),
    "loss-scaled-reproducible": loss_scaled(reproducible=True),
    "loss-scaled-traced-scale": loss_scaled(scale=np.array(0.09, np.float32)),
}


def check(case, implementation):
    reason = case.refusal(implementation) if implementation else None
    if reason and ("float16" in reason or "float32" in reason):
        pytest.skip(reason)
    case.check(implementation)


@pytest.mark.parametrize("implementation", [None, *implementations()])
def test_keys_and_values_with_a_common_part_give_better_gradients_than_plain_attention(implementation):
    results, (truth, plain) = COMMON_PARTS.check(implementation), COMMON_PARTS.expected
    assert distance(results["query"], truth["query"]) < distance(plain["query"], truth["query"]) / 4


@pytest.mark.gpu
def test_cudnn_is_spared_the_common_parts():
    COMMON_PARTS.check("cudnn")


@pytest.mark.parametrize(
    ("name", "implementation"),
    [*((x, None) for x in CORE), *in_turns(CORE, core=["hopper", "ampere", "triton"])],
)
def test_core(name, implementation):
    check(CORE[name], implementation)


@pytest.mark.parametrize("implementation", implementations())
@pytest.mark.parametrize("name", MORE)
def test_more(name, implementation):
    check(MORE[name], implementation)


def around_a_ring(case, implementation):
    tokens = jax.P(None, "model")
    attend = functools.partial(pk.ring_attention, axis_name="model", **CAUSAL, implementation=implementation)

    def results(query, key, value, d_out):
        out, pull_back = jax.vjp(attend, query, key, value)
        return dict(zip(("out", "query", "key", "value"), (out, *pull_back(d_out)), strict=True))

    sharded = jax.shard_map(results, mesh=cpu_mesh("automatic"), in_specs=tokens, out_specs=tokens)
    main = (case.arguments[name] for name in ("query", "key", "value"))
    return jax.device_get(jit(sharded)(*main, case.cotangents[0]))


@pytest.mark.parametrize("implementation", [None, named("xla", slow=True)])
def test_a_ring_is_as_accurate(implementation):
    for case in (Hard(common_parts() | CAUSAL), CORE["dominant-key"]):
        case.assert_close(around_a_ring(case, implementation))
    x = 3000 * noise()["query"]
    huge = Hard({"query": x, "key": x, "value": x / 3000}, cotangent=np.ones_like)
    np.testing.assert_array_equal(np.float32(around_a_ring(huge, implementation)["value"]), 1)


LONG_ROWS = [None, *(implementations() if ON_GPU else [named("xla", slow=True)])]


@pytest.mark.parametrize("implementation", LONG_ROWS)
@pytest.mark.parametrize("make", [one_sign, functools.partial(offset_scores, 1e4), common_parts])
@pytest.mark.slow
def test_rows_of_128k_keys(make, implementation):
    Hard(make(32, LONG), cotangent=abs).check(implementation, config=None)


@pytest.mark.parametrize("implementation", implementations())
def test_sums_that_move_to_float32_follow_a_rising_maximum(implementation, monkeypatch):
    """As in long rows. The tiles of queries promote their sums from no times to three."""
    monkeypatch.setattr(softmax, "_FEWEST_PROMOTED", 128)
    monkeypatch.setattr(softmax, "_AT_LENGTH", 1)
    arrays = noise(520)
    arrays["query"][..., 0], arrays["key"][0, :, 0, 0] = 8, np.arange(520) / 32
    Hard(arrays | CAUSAL).check(implementation)


@pytest.mark.parametrize("implementation", [None, *implementations(core=["hopper"])])
@pytest.mark.parametrize(
    ("queries", "dim", "options"),
    [
        (128, 128, {}),
        (1, 128, {}),
        pytest.param(128, 72, {}, marks=pytest.mark.slow),
        pytest.param(128, 128, {"scale": -0.3, "sinks": [-1e30]}, marks=pytest.mark.slow),
    ],
)
def test_equal_scores_of_any_size_give_the_mean(queries, dim, options, implementation):
    keys = LONG if ON_GPU else 512
    value = jnp.zeros((1, keys, 1, dim), jnp.bfloat16).at[:, : keys // 2].set(1)

    @jit
    def attend(size):
        query, key = (jnp.full((1, count, 1, dim), size, jnp.bfloat16) for count in (queries, keys))
        return pk.flash_attention(query, key, value, **options, implementation=implementation)

    for size in (30.0, 1000.0, 10000.0, 3e9):
        np.testing.assert_array_equal(np.float32(attend(size)), 0.5, err_msg=f"{size=}")


@pytest.mark.parametrize("implementation", [None, *implementations(core=["hopper"])])
@pytest.mark.parametrize(
    "options",
    [
        {"scale": 0.11},
        *(
            pytest.param(options, marks=pytest.mark.slow)
            for options in (
                {"reproducible": True, "is_causal": True},
                {"scale": np.float32([0.11]).reshape(())},
                {"scale": 0.11, "score_mod": lambda score, *_: 0.7 * score},
                {"scale": 0.11, "bias": np.zeros((128, 128), np.float32)},
                {"scale": 0.11, "sinks": [3.0], "return_residual": True},
            )
        ),
    ],
)
def test_each_query_that_matches_one_key_hugely_passes_its_whole_gradient_on(options, implementation):
    x = normal((1, 128, 1, 64))

    @jit
    def value_gradient(x, scale):
        def loss(value):
            traced = {"scale": scale} if isinstance(options.get("scale"), np.ndarray) else {}
            out = pk.flash_attention(x, x, value, **options | traced, implementation=implementation)
            return jax.tree.leaves(out)[0].astype(jnp.float32).sum()

        return jax.grad(loss)(jnp.ones_like(x))

    for size in (5, 100, 1000, 3000, 1e6):
        gradient = value_gradient(jnp.bfloat16(size * x), jnp.float32(0.11))
        np.testing.assert_array_equal(np.float32(gradient), 1, err_msg=f"{size=}")


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["hopper", "ampere"])
@pytest.mark.parametrize("is_mod", [False, True], ids=["bias", "score-mod"])
def test_a_maximum_may_rise_from_the_lowest_float_to_the_highest(is_mod, implementation):
    """Each query's bias is constant over a third of the keys, in every order of these levels."""
    levels = np.float32([np.finfo(np.float32).min, -9e37, -8e37, -1e9, 0, 8e37, 9e37])
    bias = np.repeat(list(itertools.product(levels, repeat=3)), 128, axis=1)
    query, key, value = (x * (name == "value") for name, x in inputs(1, *bias.shape, heads=1).items())

    def add_level(score, batch, head, row, column):
        return score + jnp.asarray(bias)[row, column]

    option = {"score_mod": add_level} if is_mod else {"bias": bias}
    out = jit(lambda *main: pk.flash_attention(*main, **option, implementation=implementation))(
        query, key, value
    )
    is_highest = bias == bias.max(1, keepdims=True)
    expected = is_highest @ np.float64(value[0, :, 0]) / is_highest.sum(1, keepdims=True)
    np.testing.assert_allclose(np.float64(out[0, :, 0]), expected, rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize("options", [{"query_seq_lengths": ints(5)}, {"mask": np.arange(8)[:, None] < 5}])
def test_rows_without_keys_hold_no_infinity_to_debug(options, implementation):
    x = jnp.asarray(normal((1, 8, 1, 16), jnp.bfloat16))
    with jax.debug_infs(True), jax.debug_nans(True):
        gradient = jax.grad(
            lambda q: pk.flash_attention(q, x, x, **options, implementation=implementation).sum()
        )(x)
    assert gradient[:, :5].any() and not gradient[:, 5:].any()
