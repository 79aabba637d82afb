"""The backward pass subtracts the forward pass's maxima from scores of its own, so the two must agree."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.dispatch.lowering import run_kernel
from pallas_kernels.dispatch.recording import record
from pallas_kernels.store import lookup
from tests.ops.attention.harness import jit, normal
from tests.support.offline import pretending


def with_learned_slope(query, key, value, slope):
    def by_distance(score, batch, head, q_index, kv_index):
        return score + slope * (kv_index - q_index).astype(jnp.float32)

    return pk.flash_attention(query, key, value, score_mod=by_distance)


def with_traced_scale(query, key, value, scale):
    return pk.flash_attention(query, key, value, scale=scale)


def plain(query, key, value, unused):
    return pk.flash_attention(query, key, value)


def gradients(attend, argnums=(0, 1, 2, 3)):
    return jax.grad(lambda *arguments: attend(*arguments).astype(jnp.float32).sum(), argnums)


def passes(function, dtype, dim=72, chip="H100"):
    x = jax.ShapeDtypeStruct((1, 128, 1, dim), dtype)
    with pretending(chip):
        return record(function, x, x, x, jax.ShapeDtypeStruct((), jnp.float32))


def implementations(*arguments, **options):
    return [choice.kernel.implementation for choice in passes(*arguments, **options)]


@pytest.mark.parametrize(
    ("attend", "dtype", "chip", "dim"),
    [
        (with_learned_slope, jnp.bfloat16, "v5e", 128),
        (with_traced_scale, jnp.float16, "H100", 72),
        (with_traced_scale, jnp.bfloat16, "v5e", 128),
        pytest.param(plain, jnp.bfloat16, "MI300X", 512, marks=pytest.mark.triton),
    ],
)
def test_the_forward_pass_falls_back_with_its_backward_pass(attend, dtype, chip, dim):
    (inference,) = implementations(attend, dtype, dim, chip)
    forward, backward = implementations(gradients(attend), dtype, dim, chip)
    assert forward == backward != inference


@pytest.mark.parametrize(
    ("dim", "options", "chip", "want"),
    [
        (128, {}, "H100", "xla"),
        (128, {}, "A100", "ampere"),
        (64, {}, "H100", "ampere"),
        (128, {"is_causal": True}, "H100", "ampere"),
        (256, {"is_causal": True}, "H100", "xla"),
        (128, {"reproducible": True}, "H100", "ampere"),
        (256, {"mask_mod": lambda batch, head, i, j: i == j}, "H100", "ampere"),
        (128, {"config": {"backward": {"block_q": 32}}}, "H100", "ampere"),
        (128, {"config": {"forward": {"block_k": 32}}}, "H100", "ampere"),
        (128, {"precision": "default"}, "H100", "ampere"),
    ],
)
def test_xla_trains_wide_heads_in_exact_float32(dim, options, chip, want, caplog):
    def attend(query, key, value, unused):
        return pk.flash_attention(query, key, value, **{"precision": "highest"} | options)

    assert implementations(gradients(attend), jnp.float32, dim, chip) == [want, want]
    assert implementations(attend, jnp.float32, dim, chip) == ["ampere"]
    assert not caplog.records


def test_a_frozen_slope_stays_on_the_kernels():
    assert implementations(gradients(with_learned_slope, (0, 1, 2)), jnp.bfloat16) == ["hopper", "hopper"]


@pytest.mark.parametrize(
    ("won", "config", "want"),
    [
        ("forward", None, "hopper"),
        ("backward", None, "xla"),
        ("backward", {"backward": {"sweeps": 2}}, "hopper"),
        ("backward", {"forward": {"block_k": 64}}, "hopper"),
    ],
)
def test_tuning_moves_both_passes_or_neither(won, config, want, monkeypatch):
    def attend(query, key, value, unused):
        return pk.flash_attention(query, key, value, config=config)

    def favouring_xla(request, mode):
        last = request.kernels[-1]
        is_won = request.problem.pass_name == won and last.implementation == "xla"
        return lookup.Tuned(last, request.configs(last)[0], "a test") if is_won else None

    monkeypatch.setitem(lookup.BY_MODE, "cached", favouring_xla)
    with pk.tuning_mode("cached"):
        assert implementations(gradients(attend), jnp.bfloat16) == [want, want]


@pytest.mark.triton
def test_the_passes_that_a_card_would_run_weigh_huge_scores_alike():
    """Each query sees only its own key, by a score of about 1e5. Triton sums this head dim in two pieces."""
    x, ones = jnp.float32(100 * normal((1, 128, 1, 72))), jnp.ones((1, 128, 1, 72))
    arrays = {"query": x, "key": x, "value": ones, "d_out": ones, "score_mod_0": jnp.full((1, 1, 1, 1), 0.25)}
    for choice in passes(gradients(with_learned_slope), jnp.float32, chip="MI300X"):
        chip = dataclasses.replace(choice.chip, interpreted=True)
        inputs = {name: arrays[name] for name in choice.problem.inputs}
        arrays |= run_kernel(choice.kernel, choice.problem, choice.config, chip, inputs)
    np.testing.assert_allclose(arrays["d_value"], 1, rtol=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 72])
@pytest.mark.parametrize(
    ("attend", "dtype"), [(with_learned_slope, jnp.bfloat16), (with_traced_scale, jnp.float16)]
)
def test_huge_scores_pass_their_whole_gradient_on_where_the_backward_pass_falls_back(attend, dtype, dim):
    x = jnp.asarray(1000 * normal((1, 128, 1, dim)), dtype)
    _, _, d_value, _ = jit(gradients(attend))(x, x, jnp.ones_like(x), jnp.float32(0.11))
    np.testing.assert_array_equal(np.float32(d_value), 1)
