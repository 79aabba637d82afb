"""Every implementation computes the same function and gradients, to the accuracy of plain attention."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.dispatch import registry
from tests.ops.attention.harness import (
    PALLAS,
    SMALL_BLOCKS,
    Case,
    assert_same_bits,
    implementations,
    in_turns,
    inputs,
    ints,
    normal,
)
from tests.support.offline import lower_for

SLOPES = np.float32([2**-2, 2**-4, 2**-6, 2**-8])
PREFIXES = np.int32([70, 5])
DOCUMENT_OF = np.int32(np.arange(200) // 45)
RELATIVE_BIAS = normal((4, 65))


def documents(*rows):
    """Segment ids, from each batch element's document lengths."""
    return np.int32([np.repeat(np.arange(len(lengths)), lengths) for lengths in rows])


def random_mask(*shape):
    """With empty, partial and full regions, and rows that see nothing."""
    mask = normal(shape, seed=6) > -0.5
    mask[..., :128, 128:], mask[..., 128:, :128] = False, True
    mask[..., 3:4, :] = False
    return mask


def alibi(score, batch, head, query, key):
    return score - jnp.asarray(SLOPES)[head] * abs(query - key).astype(jnp.float32)


def bent(score, batch, head, query, key):
    """Not linear in the score, and NaN where a causal mask hides it."""
    return score * jax.nn.sigmoid(score) / jnp.sqrt((query - key + 1).astype(jnp.float32))


def relative_bias(score, batch, head, query, key):
    return score + jnp.asarray(RELATIVE_BIAS)[head, jnp.clip(query - key, -32, 32) + 32]


def prefix_lm(batch, head, query, key):
    return (key < jnp.asarray(PREFIXES)[batch]) | (key <= query)


def neighbourhood(batch, head, query, key):
    return (abs(query // 14 - key // 14) <= 2) & (abs(query % 14 - key % 14) <= 2)


def same_document(batch, head, query, key):
    return jnp.asarray(DOCUMENT_OF)[query] == jnp.asarray(DOCUMENT_OF)[key]


# Few enough to interpret on a CPU, and between them every option.
CORE = {
    "causal-grouped": Case(inputs(1, 384, heads=2, kv_heads=1) | {"is_causal": True}),
    "cross-ragged-f16": Case(
        inputs(1, 77, 200, heads=1, dim=72, dtype=np.float16) | {"return_residual": True}
    ),
    "window-cap-sinks-offset": Case(
        inputs(1, 150, 300, heads=2, kv_heads=1, dim=128)
        | {"local_window_size": (70, 3), "logits_soft_cap": 2.0, "sinks": normal((2,))}
        | {"query_offset": ints(140), "return_residual": True}
    ),
    "segments-lengths-dropout": Case(
        inputs(2, 200, heads=1)
        | {
            "segment_ids": documents([37, 150, 13], [200]),
            "dropout_rate": 0.25,
            "dropout_rng": jax.random.key(1),
        }
        | {"query_seq_lengths": ints(190, 60), "key_value_seq_lengths": ints(180, 131)}
    ),
    "bias-mask": Case(
        inputs(2, 160, 192, heads=1)
        | {"bias": normal((1, 1, 160, 192), jnp.bfloat16), "mask": random_mask(2, 1, 160, 192)}
    ),
    "mods-reproducible": Case(
        inputs(2, 140, heads=2, kv_heads=1)
        | {"score_mod": alibi, "mask_mod": prefix_lm, "reproducible": True}
    ),
}

SHAPES = {
    "one-token": Case(inputs(queries=1, dim=16)),
    "7-tokens": Case(inputs(queries=7, dim=4) | {"is_causal": True}),
    "127-tokens": Case(inputs(queries=127, dim=24)),
    "129-tokens": Case(inputs(queries=129, dim=40) | {"is_causal": True}),
    "more-queries-than-keys": Case(inputs(2, 258, 70, dim=128, dtype=np.float16) | {"is_causal": True}),
    "one-query": Case(inputs(3, 1, 300, heads=12, kv_heads=2, dim=96)),
    "wider-values": Case(inputs(queries=33, keys=32, dim=32, value_dim=64)),
    "many-tiles": Case(inputs(2, 640, heads=3, dim=128) | {"is_causal": True, "return_residual": True}),
}

OPTIONS = {
    "zero-scale": Case(inputs(queries=130) | {"scale": 0.0, "is_causal": True}),
    "negative-scale": Case(inputs(queries=130) | {"scale": -0.2, "is_causal": True}),
    "traced-scale": Case(inputs(queries=130) | {"scale": np.array(0.3, np.float32), "logits_soft_cap": 4.0}),
    "static-offset": Case(inputs(queries=70, keys=260) | {"is_causal": True, "query_offset": 190}),
    "offsets-of-both-signs": Case(inputs(2, 130, 200) | {"is_causal": True, "query_offset": ints(-66, 70)}),
    "window-of-a-block": Case(inputs(queries=400) | {"local_window_size": (128, 0)}),
    "open-window": Case(inputs(queries=300) | {"local_window_size": (None, 127)}),
    "lengths-out-of-range": Case(
        inputs(4, 140) | {"key_value_seq_lengths": ints(400, 0, -1, 128), "is_causal": True}
    ),
    "query-lengths-and-sinks": Case(
        inputs(2, 140) | {"query_seq_lengths": ints(0, 129), "sinks": normal((2,)), "return_residual": True}
    ),
    "unsorted-cross-segments": Case(
        inputs(1, 130, 260)
        | {"segment_ids": np.arange(130, dtype=np.int32)[None] // 9 % 4}
        | {"key_value_segment_ids": np.arange(260, dtype=np.int32)[None] // 50 % 3}
    ),
    "mask-by-head": Case(inputs(1, 260, heads=4, kv_heads=2) | {"mask": random_mask(4, 260, 260)}),
    "mask-of-rows": Case(inputs(2, 140) | {"mask": random_mask(2, 1, 140, 1)}),
    "full-bias": Case(inputs(2, 130, 140) | {"bias": normal((2, 2, 130, 140)), "is_causal": True}),
    "bias-of-keys": Case(inputs(2, 130) | {"bias": normal((2, 1, 1, 130)), "return_residual": True}),
    "fixed-bias-of-rows-and-sinks": Case(
        inputs(2, 130) | {"bias": normal((130, 1)).tolist(), "sinks": normal((2,))}
    ),
    "minus-infinity-bias": Case(
        inputs(1, 260) | {"bias": np.float32(np.where(random_mask(260, 260), 0, -np.inf))}
    ),
    "nonlinear-score-mod": Case(
        inputs(queries=140) | {"score_mod": bent, "is_causal": True, "query_offset": 3}
    ),
    "neighbourhood": Case(inputs(queries=196) | {"mask_mod": neighbourhood}),
    "mask-mod-with-table": Case(inputs(queries=200) | {"mask_mod": same_document, "is_causal": True}),
    "dropout-with-offset": Case(
        inputs(2, 70, 200, heads=4, kv_heads=2)
        | {
            "dropout_rate": 0.5,
            "dropout_rng": jax.random.key(2),
            "query_offset": ints(130, 7),
            "is_causal": True,
        }
    ),
}

# Each has its model's group size, head dims and options, on fewer tokens and heads.
MODELS = {
    "llama-4": Case(
        inputs(1, 200, heads=5, kv_heads=1, dim=128)
        | {"is_causal": True, "segment_ids": documents([128, 72])}
    ),
    "qwen-2.5": Case(inputs(1, 130, heads=14, kv_heads=2, dim=128) | {"is_causal": True}),
    "gemma-2": Case(
        inputs(1, 260, heads=2, kv_heads=1, dim=256)
        | {"is_causal": True, "local_window_size": (99, 0), "logits_soft_cap": 50.0}
    ),
    "gemma-3-images": Case(
        inputs(1, 140, heads=2, kv_heads=1, dim=256)
        | {"mask": np.tri(140, dtype=bool) | (np.outer(*[np.arange(140) // 40 == 1] * 2)), "scale": 168**-0.5}
    ),
    "gpt-oss": Case(
        inputs(1, 260, heads=8, kv_heads=1)
        | {"local_window_size": (127, 0), "sinks": normal((8,), jnp.bfloat16)}
    ),
    "deepseek-v3": Case(inputs(1, 140, dim=192, value_dim=128) | {"is_causal": True, "scale": 0.1}),
    "phi-2": Case(inputs(1, 140, dim=80, dtype=np.float16) | {"is_causal": True}),
    "falcon": Case(inputs(1, 40, heads=71, kv_heads=1) | {"is_causal": True}),
    "bert": Case(
        inputs(2, 128)
        | {"mask": np.arange(128) < ints(128, 50)[:, None, None, None]}
        | {"dropout_rate": 0.1, "dropout_rng": jax.random.key(3)}
    ),
    "t5": Case(inputs(3, 70, 140) | {"scale": 1.0, "bias": normal((1, 2, 70, 140), jnp.bfloat16)}),
    "bloom": Case(
        inputs(2, 140, heads=4, dim=128)
        | {"is_causal": True, "bias": SLOPES[:, None, None] * np.arange(140, dtype=np.float32)}
    ),
    "vit": Case(inputs(2, 197)),
    "stable-diffusion": Case(inputs(1, 256, 77, dim=160, dtype=np.float16)),
    "alphafold": Case(
        inputs(6, 70, heads=4, dim=16) | {"bias": normal((1, 4, 70, 70)), "mask": normal((6, 1, 1, 70)) > -1}
    ),
}

# What some kernels may refuse. The default then falls back.
BEYOND_SOME_KERNELS = {
    "gemma-4-global": Case(inputs(1, 70, heads=2, kv_heads=1, dim=512) | {"is_causal": True}),
    "deepseek-absorbed": Case(inputs(2, 1, 130, heads=4, kv_heads=1, dim=576, value_dim=512)),
    "gpt-2-float32": Case(
        inputs(1, 130, dtype=np.float32)
        | {"is_causal": True, "dropout_rate": 0.1, "dropout_rng": jax.random.key(4)}
    ),
    "float32-highest": Case(
        inputs(2, 130, dtype=np.float32) | {"precision": "highest", "return_residual": True}
    ),
    "score-mod-with-table": Case(inputs(1, 130, heads=4) | {"score_mod": relative_bias}),
}

# The reasons for which an implementation may refuse a case. Any other refusal is a failure.
MAY_REFUSE = {
    "tpu": {"cross-ragged-f16", "more-queries-than-keys", "phi-2", "stable-diffusion", "traced-scale"},
}


def check(name, case, implementation):
    if name in MAY_REFUSE.get(implementation, ()) and (reason := case.refusal(implementation)):
        pytest.skip(reason)
    case.check(implementation)


@pytest.mark.parametrize(("name", "implementation"), in_turns(CORE))
def test_core(name, implementation):
    check(name, CORE[name], implementation)


@pytest.mark.parametrize("implementation", implementations())
@pytest.mark.parametrize(
    "name", [*SHAPES, *OPTIONS, *(pytest.param(x, marks=pytest.mark.slow) for x in MODELS)]
)
def test_shapes_options_and_models(name, implementation):
    check(name, (SHAPES | OPTIONS | MODELS)[name], implementation)


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.quick) for name in CORE])
def test_default_choice(name):
    """On a CPU this is "xla" again, but through the primitive and its own backward problem."""
    CORE[name].check(None)


@pytest.mark.parametrize("implementation", [None, *implementations()])
def test_segments_whose_blocks_are_not_listed(implementation, monkeypatch):
    monkeypatch.setattr("pallas_kernels.ops.attention.plan._MOST_LISTED", 0)
    ids = (documents([70, 290, 41], [401]) + 1) % 3
    Case(inputs(2, 401, heads=1) | {"is_causal": True, "segment_ids": ids}).check(
        implementation, config=None if implementation else SMALL_BLOCKS
    )


SHORT_AND_MASKED = {
    "segments": Case(
        inputs(2, 201, heads=1) | {"is_causal": True, "segment_ids": documents([70, 131], [201])}
    ),
    "bias-mask-lengths": Case(
        inputs(2, 170, 250, heads=2, kv_heads=1)
        | {"bias": normal((1, 1, 170, 250), jnp.bfloat16), "mask": random_mask(2, 1, 170, 250)}
        | {"query_seq_lengths": ints(170, 60), "key_value_seq_lengths": ints(131, 250)}
    ),
    "mask-mod-window": Case(inputs(2, 230) | {"mask_mod": prefix_lm, "local_window_size": (40, 20)}),
    "few-keys": Case(inputs(1, 150, 50, dim=160) | {"mask": random_mask(150, 50)}),
}


@pytest.mark.usefixtures("short_calls_mask_every_block")
@pytest.mark.parametrize("implementation", [None, *implementations()])
@pytest.mark.parametrize("name", SHORT_AND_MASKED)
def test_short_calls_that_mask_every_block(name, implementation):
    SHORT_AND_MASKED[name].check(implementation)


@pytest.mark.usefixtures("short_calls_mask_every_block")
@pytest.mark.parametrize("implementation", [None, *implementations()])
def test_short_masked_calls_keep_out_nan_past_the_lengths(implementation):
    case = SHORT_AND_MASKED["bias-mask-lengths"]
    run, dirty = case.runner(implementation), {}
    for name in ("query", "key", "value"):
        x = case.arguments[name].copy()
        lengths = case.arguments["query_seq_lengths" if name == "query" else "key_value_seq_lengths"]
        x[np.arange(x.shape[1]) >= lengths[:, None]] = np.nan
        dirty[name] = x
    assert_same_bits(run(**dirty), run())


@pytest.mark.parametrize("name", BEYOND_SOME_KERNELS)
def test_no_valid_call_fails(name):
    BEYOND_SOME_KERNELS[name].check(None)


@pytest.mark.slow
@pytest.mark.parametrize("implementation", PALLAS)
@pytest.mark.parametrize("name", BEYOND_SOME_KERNELS)
def test_a_named_kernel_is_right_or_says_why_not(name, implementation):
    case = BEYOND_SOME_KERNELS[name]
    if reason := case.refusal(implementation):
        assert f"implementation={implementation!r} cannot run" in reason
    else:
        case.check(implementation)


@pytest.mark.parametrize("implementation", ["xla", None])
def test_float64(implementation):
    with jax.enable_x64():
        options = {"is_causal": True, "logits_soft_cap": 3.0, "scale": np.array(0.3), "return_residual": True}
        options |= {"sinks": normal((2,), np.float64), "key_value_seq_lengths": np.int64([70])}
        Case(
            inputs(queries=100, dim=16, dtype=np.float64) | options | {"score_mod": lambda s, *_: s * 0.7}
        ).check(implementation)


CUDNN = {
    "plain": Case(inputs(2, 256, heads=4, kv_heads=2)),
    "causal-window": Case(inputs(1, 384, dim=128, dtype=np.float16) | {"local_window_size": (100, 0)}),
    "causal-cross": Case(inputs(1, 258, 70) | {"is_causal": True}),
    "lengths": Case(
        inputs(3, 140)
        | {
            "query_seq_lengths": ints(140, 31, 9),
            "key_value_seq_lengths": ints(77, 140, 0),
            "is_causal": True,
        }
    ),
    "odd-lengths": Case(inputs(2, 197, 77)),
    "odd-causal-lengths": Case(
        inputs(2, 577, dim=128) | {"is_causal": True, "key_value_seq_lengths": ints(301, 577)}
    ),
    "mask": Case(inputs(2, 260) | {"mask": random_mask(2, 1, 260, 260)}),
    "shared-bias": MODELS["t5"],
    "bias-and-mask": Case(
        inputs(2, 160, 192)
        | {"bias": normal((1, 1, 1, 192), jnp.bfloat16), "mask": random_mask(2, 1, 160, 192)}
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", CUDNN)
def test_cudnn(name):
    CUDNN[name].check("cudnn")


@pytest.mark.parametrize("implementation", PALLAS)
def test_kernels_are_named_by_pass(implementation):
    def step(x):
        return jax.vjp(lambda x: pk.flash_attention(x, x, x, implementation=implementation), x)[1](x)

    chip = registry.backends()[implementation].interpret_target
    text = lower_for(step, normal((1, 128, 1, 64), jnp.bfloat16), chip=chip).as_text()
    assert "attention_forward" in text and "attention_backward_" in text
