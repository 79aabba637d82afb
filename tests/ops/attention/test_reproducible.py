"""With `reproducible=True`, a sequence gets the same bits in any company."""

import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.dispatch.recording import record
from pallas_kernels.ops.attention.hopper import kernel as hopper
from pallas_kernels.store import lookup
from pallas_kernels.tuner.program import requests
from tests.ops.attention.harness import Case, inputs, ints, jit, named, normal
from tests.ops.attention.steps import Step
from tests.support import offline

KERNELS = [named(name, slow=True) for name in ("hopper", "ampere", "triton")]


def attend(function, implementation, **options):
    """With XLA's usual optimisations, which are what could change the bits."""
    options |= {"reproducible": True, "return_residual": True, "implementation": implementation}
    compiler_options = {"xla_backend_optimization_level": 3} if implementation == "xla" else None
    return jax.jit(functools.partial(function, **options), compiler_options=compiler_options)


def assert_same(results, others):
    for one, other in zip(results, others, strict=True):
        assert np.isfinite(np.float32(one)).all()
        np.testing.assert_array_equal(np.float32(one), np.float32(other))


def dtype_for(implementation):
    """Rounding to 16 bits hides most differences, so the log-sum-exp is compared too."""
    return np.float32 if implementation == "xla" else jnp.bfloat16


@pytest.mark.parametrize("implementation", ["xla", *KERNELS])
@pytest.mark.parametrize("queries", [1, pytest.param(40, marks=pytest.mark.slow)])
def test_a_padded_sequence_depends_on_neither_its_batch_nor_its_padding(queries, implementation):
    main = inputs(3, queries + 30 * (queries > 1), 1100, kv_heads=1, dtype=dtype_for(implementation))
    lengths = {"key_value_seq_lengths": ints(1100, 90, 700), "query_seq_lengths": ints(1, 1, queries)}
    arguments = main | lengths | {"query_offset": ints(1099, 89, 700 - queries)}
    function = attend(pk.flash_attention, implementation, is_causal=True)
    together = function(**arguments)
    own = {name: x[2:] for name, x in arguments.items()}
    own |= {"query": own["query"][:, :queries], "key": own["key"][:, :713], "value": own["value"][:, :713]}
    alone = function(**own)
    assert_same(alone, [x[2:, :queries] for x in together])
    Case(own | {"is_causal": True}).assert_close({"out": np.asarray(alone[0]), "lse": np.asarray(alone[1])})


@pytest.mark.parametrize("implementation", [named("xla", slow=True), *KERNELS])
@pytest.mark.parametrize("latent", [False, True])
def test_a_mixed_batchs_sequences_get_the_bits_that_they_get_alone(latent, implementation):
    dtype = dtype_for(implementation)
    query, pool = normal((30, 2, 64), dtype), normal((20, 64, 1, 64), dtype)
    table = np.random.default_rng(0).integers(20, size=(3, 14), dtype=np.int32)
    starts, lengths = ints(0, 2, 3, 27), ints(890, 600, 300)
    function = attend(pk.paged_attention, implementation, value_dim=32 if latent else None)
    values = None if latent else pool[::-1]
    together = function(query, pool, values, table, lengths, query_starts=starts)
    for sequence in (1, 2):
        rows, own = slice(*starts[sequence : sequence + 2]), slice(sequence, sequence + 1)
        places = table[own, :11], lengths[own]
        alone = function(query[rows], pool, values, *places, query_starts=ints(0, len(query[rows])))
        assert_same(alone, [x[rows] for x in together])


@pytest.mark.slow
@pytest.mark.parametrize("is_mixed", [False, True])
def test_hopper_decodes_a_batch_in_groups_if_int32_cannot_index_its_splits(is_mixed, monkeypatch):
    step = Step((1, 1, 1), (600, 9, 300), is_mixed, keys=640, options={"reproducible": True})
    function, arrays = step.program("hopper")
    whole = jit(function)(arrays)
    (choice,) = record(function, arrays)
    rows = choice.config.few if is_mixed else 1
    monkeypatch.setattr(hopper, "decode", recorded := mock.Mock(wraps=hopper.decode))
    monkeypatch.setattr(hopper, "MOST_INDEXED", 16 * rows * step.heads * step.dim)
    jax.clear_caches()
    assert_same([x[:3] for x in jit(function)(arrays)], [x[:3] for x in whole])
    assert {call.args[0].batch for call in recorded.call_args_list} == {1}


def test_hoppers_splits_stay_within_int32_at_a_servers_size():
    def step(query, pages, table, lengths):
        options = {"value_dim": 512, "reproducible": True, "implementation": "hopper"}
        return pk.paged_attention(query, pages, None, table, lengths, **options)

    floats = [jax.ShapeDtypeStruct(x, jnp.bfloat16) for x in [(256, 16, 128, 576), (4096, 64, 1, 576)]]
    integers = [jax.ShapeDtypeStruct(x, jnp.int32) for x in [(256, 16), (256,)]]
    text = offline.lower_for(step, *floats, *integers).as_text()
    assert 1 << 28 < max(map(int, re.findall(r"tensor<(\d+)xf32>", text))) < 1 << 31


def choices(batch, queries, keys, implementation=None, chip="H100"):
    def step(query, key, lengths):
        options = {"key_value_seq_lengths": lengths, "is_causal": True, "implementation": implementation}
        return pk.flash_attention(
            query, key, key, query_offset=lengths - queries, reproducible=True, **options
        )

    query, key = (
        jax.ShapeDtypeStruct((batch, n, h, 128), jnp.bfloat16) for n, h in ((queries, 8), (keys, 2))
    )
    with offline.pretending(chip):
        return record(step, query, key, jax.ShapeDtypeStruct((batch,), jnp.int32))


@pytest.mark.parametrize("implementation", ["hopper", "ampere"])
def test_the_config_is_the_same_at_every_size(implementation):
    for sizes in [(1, 1, 100), (200, 1, 65536)], [(1, 17, 17), (64, 5000, 9000)]:
        small, large = (choices(*each, implementation)[0] for each in sizes)
        # The order of the tiles changes no bit.
        small_knobs, large_knobs = (vars(each.config) | {"heads_at_once": 0} for each in (small, large))
        assert (small.kernel, small_knobs) == (large.kernel, large_knobs)


def test_no_tuning_result_is_used_or_made_for_the_forward_pass(monkeypatch):
    def loss(x):
        return pk.flash_attention(x, x, x, reproducible=True).astype(jnp.float32).sum()

    asked, x = [], jax.ShapeDtypeStruct((4, 4096, 16, 128), jnp.bfloat16)
    monkeypatch.setattr(lookup, "tuned", lambda problem, chip, kernels, *_: asked.append((problem, kernels)))
    with offline.pretending("H100"):
        record(jax.grad(loss), x)
        assert [request.problem.pass_name for request in requests(jax.grad(loss), x)] == ["backward"]
    assert {(problem.pass_name, kernel.name) for problem, kernels in asked for kernel in kernels} == {
        ("backward", "hopper/Backward")
    }
