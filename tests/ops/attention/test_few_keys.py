"""The backward kernels in which a thread block holds all of a head's keys."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.dispatch.recording import record
from tests.ops.attention import test_conformance as conformance
from tests.ops.attention import test_trained_numbers as trained
from tests.ops.attention.harness import ON_GPU, Case, assert_same_bits, inputs, ints, normal
from tests.ops.attention.test_hopper import choices, training_step
from tests.ops.attention.test_trained_numbers import CAUSAL, Hard, common_parts, dominant_key, offset_scores
from tests.support import offline

BY_QUERIES, BY_KEYS, ON_AMPERE = "hopper/FewKeysBackward", "hopper/AllKeysBackward", "ampere/FewKeysBackward"
WIDE_ON_HOPPER = "hopper/WideFewKeysBackward"
LENGTHS = {"query_seq_lengths": ints(300, 70, 0, 128), "key_value_seq_lengths": ints(77, 0, 40, 64)}
DROPOUT = {"dropout_rate": 0.2, "dropout_rng": jax.random.key(0)}
FEW = {
    "swin-two-heads": Case(inputs(3, 49, dim=32) | {"bias": normal((1, 2, 49, 49), jnp.bfloat16)}),
    "swin": Case(inputs(3, 49, heads=1, dim=32) | {"bias": normal((1, 1, 49, 49), jnp.bfloat16)}),
    "common-parts": Hard(common_parts(128) | {"segment_ids": np.int32([np.arange(128) // 50])}),
    "short-heads-with-biases-of-their-own": Case(
        inputs(3, 20, 30, heads=6, kv_heads=3, dim=24)
        | {"bias": normal((3, 6, 20, 30)), "key_value_seq_lengths": ints(30, 0, 7)}
    ),
    "many-short-heads": Case(inputs(91, 9, heads=3, dim=16) | {"bias": normal((1, 3, 1, 9))} | DROPOUT),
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
MORE = {
    "common-parts-of-200": Hard(common_parts(130, 200)),
    "wide-grouped-lengths": Case(inputs(4, 300, 77, heads=2, kv_heads=1, dim=72) | LENGTHS),
    "wide-common-parts": Hard(common_parts(128, dim=128) | CAUSAL, np.float16),
    "many-tiles-of-140": Case(inputs(45, 70, 140, heads=3, dim=16) | {"logits_soft_cap": 3.0}),
    "mask-and-dropout": Case(inputs(2, 140, 256, dim=40) | {"mask": normal((2, 1, 140, 256)) > 0} | DROPOUT),
    "mods-of-130": Case(
        inputs(2, 130, heads=4) | {"score_mod": conformance.relative_bias, "mask_mod": conformance.prefix_lm}
    ),
    "offset-scores-of-256": Hard(offset_scores(1e4, 200, 256)),
}
WIDE = {
    "two-parts-with-a-bias": Case(inputs(2, 24, dim=136) | {"bias": normal((1, 2, 24, 24))} | CAUSAL),
    "two-parts-with-lengths": Case(
        inputs(4, 300, 64, heads=2, kv_heads=1, dim=192)
        | LENGTHS
        | {"key_value_seq_lengths": ints(64, 0, 40, 1)}
    ),
    "two-parts-with-a-cap": Case(
        inputs(2, 50, dim=256, dtype=np.float16) | {"logits_soft_cap": 3.0} | DROPOUT
    ),
    "two-parts-of-common-parts": Hard(common_parts(64, dim=256) | CAUSAL),
}
CASES = FEW | MORE | WIDE
RUNS = [*itertools.product(FEW, [BY_QUERIES, ON_AMPERE]), *itertools.product(MORE, [BY_KEYS])]
RUNS += [*itertools.product(WIDE, [WIDE_ON_HOPPER]), ("two-parts-with-a-bias", ON_AMPERE)]
RUNS.remove(("wide-float16", ON_AMPERE))  # It has no registers for the cap.


def runs(*quick):
    return [pytest.param(*run, marks=[] if run in quick else pytest.mark.slow) for run in RUNS]


def backward_kernel(case, implementation, **extra):
    function, arguments = case.program(implementation, **extra)
    return record(function, *arguments)[-1].kernel.name


@pytest.mark.parametrize(
    ("name", "kernel"),
    runs(
        ("swin", BY_QUERIES),
        ("common-parts", BY_QUERIES),
        ("swin", ON_AMPERE),
        ("two-parts-with-a-bias", WIDE_ON_HOPPER),
        ("common-parts-of-200", BY_KEYS),
    ),
)
def test_they_are_as_accurate_as_plain_attention(name, kernel):
    implementation = kernel.partition("/")[0]
    assert backward_kernel(CASES[name], implementation) == kernel
    CASES[name].check(implementation)


@pytest.mark.skipif(ON_GPU, reason="they run there")
@pytest.mark.parametrize(
    ("name", "kernel"), runs(("common-parts", BY_QUERIES), ("common-parts-of-200", BY_KEYS))
)
def test_they_lower(name, kernel):
    function, arguments = CASES[name].program(kernel.partition("/")[0])
    text = offline.lower_for(function, *arguments, chip="L4" if kernel == ON_AMPERE else "H100").as_text()
    assert ("all_keys" if kernel == BY_KEYS else "few_keys") in text


GENERAL_KNOBS = {"hopper": {"stages": 2}, "ampere": {"key_sweeps": 1}}
ELSEWHERE = conformance.CORE | conformance.SHAPES | conformance.OPTIONS | trained.CORE | trained.MORE


def has_few_keys(case, implementation):
    _, keys, _, dim = case.arguments["key"].shape
    is_whole = (
        not case.arguments.keys() & {"sinks", "return_residual"} and case.arguments["key"].itemsize == 2
    )
    fits = max(keys, 64) * max(dim, 64) <= 128 * (128 if implementation == "hopper" else 64)
    return is_whole and (fits or (keys <= 64 and dim <= 256))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "implementation"),
    [(name, x) for name, case in ELSEWHERE.items() for x in GENERAL_KNOBS if has_few_keys(case, x)],
)
def test_the_general_kernels_pass_the_small_cases_of_the_other_suites_too(name, implementation):
    config = {"backward": GENERAL_KNOBS[implementation]}
    if (reason := ELSEWHERE[name].refusal(implementation)) and "float16" in reason:
        pytest.skip(reason)
    assert "Keys" not in backward_kernel(ELSEWHERE[name], implementation, config=config)
    ELSEWHERE[name].check(implementation, config=config)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("implementation", "dim", "splits"),
    [("hopper", 64, 1), ("hopper", 64, 3), ("hopper", 72, 3), ("ampere", 64, 1), ("ampere", 64, 3)],
)
def test_no_split_of_the_queries_lets_padding_in(implementation, dim, splits):
    case = Case(inputs(4, 600, 77, heads=1, dim=dim) | LENGTHS)
    run = case.runner(implementation, config={"backward": {"query_splits": splits}})
    case.assert_close(clean := run())

    def poisoned(x, lengths):
        return np.where((np.arange(x.shape[1]) < LENGTHS[lengths][:, None])[..., None, None], x, x * np.nan)

    arrays = {name: poisoned(case.arguments[name], "key_value_seq_lengths") for name in ("key", "value")}
    query, d_out = (poisoned(x, "query_seq_lengths") for x in (case.arguments["query"], case.cotangents[0]))
    typed = jax.tree.map(lambda x: x.astype(jnp.bfloat16), arrays | {"query": query})
    assert_same_bits(run((d_out.astype(jnp.bfloat16), case.cotangents[1]), **typed), clean)


def test_the_knobs_of_the_general_kernel_still_select_it():
    assert backward_kernel(FEW["swin"], "hopper", config={"backward": {"stages": 3}}) == "hopper/Backward"


@pytest.mark.parametrize(
    "case",
    [{"tokens": 257}, {"dim": 136}, {"arrays": {"sinks": ((8,), "float32")}}, {"value_dim": 32}],
    ids=["keys", "registers", "sinks", "widths"],
)
def test_what_they_cannot_hold_goes_to_the_general_kernel(case):
    assert choices(**{"tokens": 128, "dim": 64} | case)[1].kernel.name == "hopper/Backward"


def test_long_queries_are_split_to_fill_the_chip():
    query, key = (jax.ShapeDtypeStruct((1, tokens, 8, 64), jnp.bfloat16) for tokens in (16384, 77))
    with offline.pretending("H100"):
        _, backward = record(jax.value_and_grad(lambda q, k: pk.flash_attention(q, k, k).sum()), query, key)
    assert 8 * backward.config.query_splits > 0.9 * backward.chip.cores


@pytest.mark.cuda_plugin
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a real card compiles them in the other tests")
@pytest.mark.parametrize(
    ("kernel", "case"),
    [
        ("few_keys", {"tokens": 128, "dim": 64}),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in (
                ("all_keys", {"tokens": 256, "dim": 64}),
                ("all_keys", {"tokens": 77, "dim": 128}),
                ("few_keys", {"tokens": 64, "dim": 128, "is_causal": True}),
                ("few_keys", {"tokens": 49, "dim": 32, "arrays": {"bias": ((1, 8, 49, 49), "bfloat16")}}),
                ("few_keys", {"tokens": 100, "dim": 64} | DROPOUT),
            )
        ),
    ],
    ids=["plain", "by-keys", "wide-by-keys", "wide", "bias", "dropout"],
)
def test_their_products_stay_asynchronous(kernel, case):
    report = offline.compile_for_gpu(*training_step(**case))
    assert kernel in report.log and not report.serialized and max(report.spill_bytes) <= 160


@pytest.mark.slow
@pytest.mark.cuda_plugin
@pytest.mark.skipif(ON_GPU, reason="it needs no card")
@pytest.mark.parametrize("chip", ["A100", "L4", "B200", "RTX 5090"])
def test_amperes_fits_every_chip_and_hardly_spills(chip):
    report = offline.compile_for_gpu(*training_step(128, dim=64), chip=chip)
    assert "few_keys" in report.log and max(report.spill_bytes) <= 256, report.spill_bytes
