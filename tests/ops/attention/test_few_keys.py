"""Hopper's backward kernel for a single block of keys."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.dispatch.recording import record
from tests.ops.attention import test_conformance as conformance
from tests.ops.attention.harness import Case, assert_same_bits, inputs, ints, normal
from tests.ops.attention.test_hopper import choices, training_step
from tests.ops.attention.test_trained_numbers import CAUSAL, Hard, common_parts, dominant_key, offset_scores
from tests.support import offline

NAME = "hopper/FewKeysBackward"
LENGTHS = {"query_seq_lengths": ints(300, 70, 0, 128), "key_value_seq_lengths": ints(77, 0, 40, 64)}
CORE = {
    "swin": Case(inputs(3, 49, dim=32) | {"bias": normal((1, 2, 49, 49), jnp.bfloat16)}),
    "common-parts": Hard(common_parts(128) | {"segment_ids": np.int32([np.arange(128) // 50])}),
}
MORE = {
    "grouped-lengths": Case(inputs(4, 300, 77, heads=2, kv_heads=1, dim=40) | LENGTHS),
    "many-tiles": Case(inputs(45, 130, 20, heads=7, dim=16) | CAUSAL),
    "wide-float16": Case(inputs(1, 200, 64, dim=128, dtype=np.float16) | {"logits_soft_cap": 3.0}),
    "bias-of-keys": Case(inputs(2, 140, 100) | {"bias": normal((2, 1, 1, 100))}),
    "dense-bias-and-mask": Case(
        inputs(2, 140, 128)
        | {"bias": normal((2, 2, 140, 128), jnp.bfloat16), "mask": normal((2, 1, 140, 128)) > 0}
    ),
    "mods": Case(
        inputs(2, 60, heads=4) | {"score_mod": conformance.relative_bias, "mask_mod": conformance.prefix_lm}
    ),
    "nonlinear-score-mod": Case(inputs(queries=60) | CAUSAL | {"score_mod": conformance.bent}),
    "offset-scores": Hard(offset_scores(1e4, 200, 128)),
    "dominant-key": Hard(dominant_key(128) | CAUSAL),
    "common-parts-float16": Hard(common_parts(128) | CAUSAL, np.float16),
}


def backward_kernel(case, **extra):
    function, arguments = case.program("hopper", **extra)
    return record(function, *arguments)[-1].kernel.name


@pytest.mark.parametrize("name", [*CORE, *(pytest.param(name, marks=pytest.mark.slow) for name in MORE)])
def test_it_is_as_accurate_as_plain_attention(name):
    case = (CORE | MORE)[name]
    assert backward_kernel(case) == NAME
    case.check("hopper")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name == "common-parts" else pytest.mark.slow) for name in CORE | MORE],
)
def test_it_lowers(name):
    function, arguments = (CORE | MORE)[name].program("hopper")
    assert "few_keys" in offline.lower_for(function, *arguments).as_text()


@pytest.mark.slow
@pytest.mark.parametrize("splits", [1, 3])
def test_no_split_of_the_queries_lets_padding_in(splits):
    case = Case(inputs(4, 600, 77, heads=1) | LENGTHS)
    run = case.runner("hopper", config={"backward": {"query_splits": splits}})
    case.assert_close(clean := run())

    def poisoned(x, lengths):
        return np.where((np.arange(x.shape[1]) < LENGTHS[lengths][:, None])[..., None, None], x, x * np.nan)

    arrays = {name: poisoned(case.arguments[name], "key_value_seq_lengths") for name in ("key", "value")}
    query, d_out = (poisoned(x, "query_seq_lengths") for x in (case.arguments["query"], case.cotangents[0]))
    typed = jax.tree.map(lambda x: x.astype(jnp.bfloat16), arrays | {"query": query})
    assert_same_bits(run((d_out.astype(jnp.bfloat16), case.cotangents[1]), **typed), clean)


def test_the_knobs_of_the_general_kernel_still_select_it():
    assert backward_kernel(CORE["swin"], config={"backward": {"stages": 3}}) == "hopper/Backward"


@pytest.mark.parametrize(
    "case",
    [{"tokens": 129}, {"dim": 128}, {"arrays": {"sinks": ((8,), "float32")}}, {"value_dim": 32}],
    ids=["keys", "registers", "sinks", "widths"],
)
def test_what_it_cannot_hold_goes_to_the_general_kernel(case):
    assert choices(**{"tokens": 128, "dim": 64} | case)[1].kernel.name == "hopper/Backward"


def test_long_queries_are_split_to_fill_the_chip():
    query, key = (jax.ShapeDtypeStruct((1, tokens, 8, 64), jnp.bfloat16) for tokens in (16384, 77))
    with offline.pretending("H100"):
        _, backward = record(jax.value_and_grad(lambda q, k: pk.flash_attention(q, k, k).sum()), query, key)
    assert 8 * backward.config.query_splits > 0.9 * backward.chip.cores


@pytest.mark.cuda_plugin
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a real card compiles them in the other tests")
@pytest.mark.parametrize(
    "case",
    [
        {"tokens": 128, "dim": 64},
        *(
            pytest.param(case, marks=pytest.mark.slow)
            for case in (
                {"tokens": 64, "dim": 128, "is_causal": True},
                {"tokens": 49, "dim": 32, "arrays": {"bias": ((1, 8, 49, 49), "bfloat16")}},
                {"tokens": 100, "dim": 64, "dropout_rate": 0.1, "dropout_rng": jax.random.key(0)},
            )
        ),
    ],
    ids=["plain", "wide", "bias", "dropout"],
)
def test_its_products_stay_asynchronous(case):
    report = offline.compile_for_gpu(*training_step(**case))
    assert "few_keys" in report.log and not report.serialized and max(report.spill_bytes) <= 160
