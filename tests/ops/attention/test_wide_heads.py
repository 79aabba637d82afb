"""Head dims past 256."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.ops.attention import softmax
from pallas_kernels.ops.attention.hopper import wide_forward
from tests.ops.attention import test_conformance as conformance
from tests.ops.attention.harness import Case, inputs, ints, jit, normal
from tests.ops.attention.test_hopper import choices, training_step
from tests.ops.attention.test_trained_numbers import CAUSAL, Hard, common_parts, noise
from tests.support import offline

BLOCKS = {name: {"block_q": 256, "block_k": 256} for name in ("forward", "backward")}
CASES = {
    "common-parts": Hard(common_parts(260, 260, 2, kv_heads=1, dim=512) | CAUSAL),
    "options": Case(
        inputs(2, 270, 280, heads=1, dim=264, value_dim=64)
        | {"bias": normal((1, 1, 270, 280)), "sinks": normal((1,)), "logits_soft_cap": 5.0}
        | {
            "key_value_seq_lengths": ints(280, 100),
            "query_seq_lengths": ints(9, 270),
            "return_residual": True,
        }
    ),
    "past-512": Case(
        inputs(1, 70, 196, heads=1, dim=520, value_dim=8)
        | {"mask_mod": conformance.neighbourhood, "logits_soft_cap": 5.0}
    ),
    "one-block-of-queries": Hard(common_parts(25, 300, 2, kv_heads=1, dim=264)),
    "mods-dropout-float16": Case(
        inputs(1, 70, dim=320, dtype=np.float16)
        | {"score_mod": conformance.bent, "is_causal": True, "scale": np.array(0.05, np.float32)}
        | {"dropout_rate": 0.2, "dropout_rng": jax.random.key(0), "reproducible": True}
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "implementation"),
    [*((name, "ampere") for name in CASES), ("options", "hopper"), ("past-512", "hopper")],
)
def test_blocks_of_scores_are_as_accurate_as_plain_attention(name, implementation):
    CASES[name].check(implementation, config=BLOCKS)


FUSED = {name: CASES[name] for name in ("common-parts", "mods-dropout-float16")} | {
    "options": Case(CASES["options"].arguments | {"bias": normal((1, 1, 270, 280)).tolist()}),
    "short": Case(inputs(3, 20, 13, dim=264) | {"logits_soft_cap": 5.0}),
    "lengths-window-bias-as-mask": Case(
        inputs(2, 300, 330, heads=2, kv_heads=1, dim=272, value_dim=456)
        | {"key_value_seq_lengths": ints(330, 97), "query_seq_lengths": ints(131, 300)}
        | {"local_window_size": (140, 0), "bias": np.where(normal((300, 330)) > 1, -1e30, 0).tolist()}
    ),
    "segments-and-mask-mod": Case(
        inputs(2, 200, heads=1, dim=64, value_dim=384)
        | {"segment_ids": conformance.documents([37, 150, 13], [200]), "mask_mod": conformance.prefix_lm}
    ),
    "many-tiles": Case(inputs(9, 520, heads=2, dim=264) | CAUSAL),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.gpu] * (x == "many-tiles")) for x in FUSED]
)
def test_so_are_hoppers_fused_kernels(name):
    """More tiles than a card has cores would take the interpreter over ten minutes."""
    FUSED[name].check("hopper", config={"backward": BLOCKS["backward"]})


def test_two_blocks_of_keys_are_joined():
    Case(inputs(1, 24, 72, heads=1, dim=264, value_dim=8)).check(
        "hopper", config={"backward": BLOCKS["backward"]}
    )


@pytest.mark.slow
def test_sums_that_move_to_float32_follow_a_rising_maximum(monkeypatch):
    monkeypatch.setattr(softmax, "_FEWEST_PROMOTED", 128)
    monkeypatch.setattr(softmax, "_AT_LENGTH", 1)
    arrays = noise(330, dim=64, value_dim=320)
    arrays["query"][..., 0], arrays["key"][0, :, 0, 0] = 8, np.arange(330) / 32
    Hard(arrays | CAUSAL).check("hopper")


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [512, 576])
def test_both_passes_get_the_same_bits_of_a_huge_score(dim):
    @jit
    def value_gradient(x):
        attend = functools.partial(pk.flash_attention, x, x, implementation="hopper")
        return jax.grad(lambda value: attend(value).astype(jnp.float32).sum())(jnp.ones_like(x))

    np.testing.assert_array_equal(
        np.float32(value_gradient(jnp.bfloat16(3000 * normal((1, 128, 1, dim))))), 1
    )


@pytest.mark.triton
@pytest.mark.parametrize(
    ("queries", "reproducible", "implementation"),
    [(32, False, "triton"), (256, False, "xla"), (32, True, "xla")],
)
def test_float32_leaves_triton_only_a_few_queries(queries, reproducible, implementation):
    query, key = (jax.ShapeDtypeStruct((2, size, 2, 512), jnp.float32) for size in (queries, 1024))
    with offline.pretending("H100"):
        (call,) = pk.explain(lambda *xs: pk.flash_attention(*xs, reproducible=reproducible), query, key, key)
    assert call.implementation == implementation


def test_they_are_the_default_for_16_bits():
    assert [choice.kernel.name for choice in choices(dim=512)] == ["hopper/WideForward", "hopper/Wide"]


@pytest.mark.parametrize(
    "case",
    [{"dim": 576}, {"dim": 512, "arrays": {"bias": ((1, 8, 1, 256), "float32")}}],
    ids=["wider", "bias"],
)
def test_where_one_pass_leaves_its_scores_to_xla_so_does_the_other(case):
    """A kernel's tanh has fewer bits, and the passes must agree on a score."""
    calls = choices(tokens=256, logits_soft_cap=50.0, **case)
    assert [call.kernel.name for call in calls] == ["hopper/Wide"] * 2
    assert not any(wide_forward.applies(call.problem) for call in calls)


@pytest.mark.slow
@pytest.mark.cuda_plugin
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a real card compiles them in the other tests")
def test_their_products_stay_asynchronous():
    report = offline.compile_for_gpu(*training_step(dim=512, is_causal=True))
    assert "forward_wide" in report.log and "backward_scores" in report.log and not report.serialized


def test_a_table_is_refused_with_the_reason():
    step = training_step(heads=4, dim=512, score_mod=conformance.relative_bias, implementation="hopper")
    with pytest.raises(ValueError, match="past head dim 256 it takes no score_mod with tables"):
        offline.lower_for(*step)


def test_few_queries_are_refused_with_the_reason():
    with pytest.raises(ValueError, match="past head dim 256 it takes more than 16 queries, not 16"):
        offline.lower_for(*training_step(16, heads=4, dim=512, implementation="hopper"))


@pytest.mark.slow
@pytest.mark.cuda_plugin
def test_memory_is_linear_in_the_length():
    def temporary_bytes(tokens):
        report = offline.compile_for_gpu(*training_step(tokens, dim=512, is_causal=True))
        return report.compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(65536) < 4 * temporary_bytes(16384)


@pytest.mark.slow
def test_short_sequences_are_not_padded_to_whole_tiles():
    text = offline.lower_for(*training_step(20, dim=512)).as_text()
    assert "backward_scores" in text and "x128x512x" not in text
