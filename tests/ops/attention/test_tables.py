"""Mods that index arrays or learn run inside the kernels, with their gradients and nothing quadratic."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.dispatch.recording import record
from pallas_kernels.ops.attention import tracing
from tests.ops.attention.harness import Case, inputs, ints, jit, named, normal
from tests.support.offline import lower_for

GATHERING = ["hopper", "ampere"]
IDS = np.int32(np.arange(400) * 7 // 90 % 5)
PLACES = np.int32(np.stack(np.divmod(np.arange(400), 13), 1))


def t5(score, batch, head, query, key, table):
    """Its buckets are exact near the query, and logarithmic further away."""
    distance = abs(key - query)
    far = 8 + (jnp.log(jnp.float32(distance) / 8 + 0.01) * (8 / math.log(16))).astype(jnp.int32)
    bucket = jnp.where(distance < 8, distance, jnp.minimum(far, 15)) + jnp.where(key > query, 16, 0)
    return score + table[bucket][head].astype(score.dtype)


def every_distance(score, batch, head, query, key, table):
    return score + table[batch, head, key - query + 300]


def swin(score, batch, head, query, key, table):
    apart = jnp.asarray(PLACES)[query] - jnp.asarray(PLACES)[key] + 12
    return score + table[(apart * np.int32([25, 1])).sum(), head]


def slopes(score, batch, head, query, key, learned):
    """Its derivatives are NaN where a causal mask hides the score."""
    return score * learned[-1] - jnp.exp(learned[head]) * jnp.sqrt((query - key).astype(score.dtype))


def gates(score, batch, head, query, key, learned):
    """A forget gate's running sums, and a temperature for each query."""
    return score * jax.nn.sigmoid(learned[0, batch, head, query]) - learned[1, batch, head, key]


def same_id(batch, head, query, key):
    return jnp.asarray(IDS)[query] == jnp.asarray(IDS)[key]


def ids_that_meet(batch, head, query, key):
    meets, ids = jnp.asarray(normal((2, 5, 5)) > -0.3), jnp.asarray(IDS)
    return meets[head, ids[query], ids[key]]


CASES = {
    "t5": Case(
        inputs(2, 150, 200, heads=2, kv_heads=1)
        | {"score_mod": t5, "learned": normal((32, 2), jnp.bfloat16), "query_offset": ints(50, -3)}
    ),
    "every-distance": Case(
        inputs(1, 300, 260, dim=128) | {"score_mod": every_distance, "learned": normal((1, 2, 600))}
    ),
    "swin": Case(inputs(2, 169, dim=32) | {"score_mod": swin, "learned": normal((625, 2))}),
    "slopes": Case(
        inputs(2, 140)
        | {"score_mod": slopes, "learned": np.float32([-1, -3, 0.7]), "is_causal": True}
        | {"dropout_rate": 0.25, "dropout_rng": jax.random.key(1)}
    ),
    "gates": Case(
        inputs(2, 150, 200, dtype=np.float16)
        | {"score_mod": gates, "learned": normal((2, 2, 2, 200)), "mask_mod": same_id}
        | {"query_seq_lengths": ints(150, 70), "key_value_seq_lengths": ints(131, 200)}
    ),
    "few-queries": Case(
        inputs(2, 3, 200, heads=4, kv_heads=2)
        | {"score_mod": t5, "learned": normal((32, 4)), "query_offset": ints(197, 60), "is_causal": True}
    ),
    "packed-heads": Case(
        inputs(1, 24, 200, heads=4, kv_heads=1)
        | {"score_mod": every_distance, "learned": normal((1, 4, 600)), "query_offset": 100}
    ),
    "one-key": Case(
        inputs(1, 70, 1)
        | {"score_mod": gates, "learned": normal((2, 1, 2, 70)), "sinks": normal((2,))}
        | {"mask_mod": lambda b, h, q, k: jnp.asarray(IDS)[k] == 0}
    ),
    "mask-of-pairs": Case(inputs(1, 200) | {"mask_mod": ids_that_meet, "query_offset": 9}),
}
QUICK = {("t5", "hopper"), ("gates", "ampere")}


@pytest.mark.parametrize(
    ("name", "implementation"),
    [
        pytest.param(name, kernel, marks=[pytest.mark.slow] * ((name, kernel) not in QUICK))
        for name in CASES
        for kernel in (*GATHERING, "xla")
    ],
)
def test_values_and_gradients(name, implementation):
    CASES[name].check(implementation)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["every-distance", "slopes", "gates"])
def test_warpgroups_with_two_bands_of_rows(name):
    arguments = CASES[name].arguments
    narrow = {key: arguments[key][..., :32] for key in ("query", "key", "value")}
    config = {"forward": {"block_q": 128, "warpgroups": 1}, "backward": {"tile_k": 128, "key_warpgroups": 1}}
    Case(arguments | narrow).check("ampere", config=config)


TABLE = normal((3, 7))
BYTES = np.uint8([200, 3, 200, 9])
INDEXING = {
    "by key": ("key", lambda t, h, q, k: t[h, k]),
    "negative and past the end": ("query", lambda t, h, q, k: t[h, q - 9] + t[1, q + 3]),
    "a row, and then its entry": ("distance", lambda t, h, q, k: t[:, 2 * k - 2 * q + 1][h]),
    "a strided slice": ("distance", lambda t, h, q, k: t.T[-q + k][::2][1]),
    "take, which fills": ("distance", lambda t, h, q, k: jnp.take(t[h], k - q, fill_value=5.0)),
    "two indices that clip": ("both", lambda t, h, q, k: t.at[h, k + q].get(mode="clip")),
    "a distance of rounded positions": ("both", lambda t, h, q, k: t[h, k // 2 - q // 2]),
    "unequal steps": ("both", lambda t, h, q, k: t[h, 2 * k - q]),
    "16 bits": ("key", lambda t, h, q, k: t.astype(jnp.bfloat16)[h, k]),
    "bytes": ("key", lambda t, h, q, k: jnp.asarray(BYTES)[k] > 100),
}


@pytest.mark.parametrize("name", INDEXING)
def test_a_lookup_reads_what_jax_reads(name):
    by, entry = INDEXING[name]
    _, *indices = np.indices((1, 3, 12, 12), np.int32)

    @jit
    def both_ways(table):
        def score_mod(score, batch, *at):
            return score + entry(table, *at).astype(score.dtype)

        whole, operands = tracing.trace_score_mod(score_mod, 1, 3, np.dtype(np.float32))
        mod, arguments = whole.scalarized, [jnp.zeros(indices[0].shape), *indices[1:]]
        assert mod.unsupported_reason is None and mod.lookups[-1].by == by
        dtypes = dict(zip(mod.operands, (x.dtype for x in mod.value.program.in_avals[3:]), strict=True))
        flat = {x.operand: operands[x.table].reshape(*operands[x.table].shape[:4], -1) for x in mod.lookups}
        operands |= {name: x.astype(dtypes[name]) for name, x in flat.items()}
        values, _ = mod.looked_up(arguments, [operands[name] for name in mod.operands])
        expected = jax.vmap(functools.partial(score_mod, jnp.float32(0), 0))(*(x.ravel() for x in indices))
        return mod(arguments, values).ravel(), expected

    np.testing.assert_array_equal(*both_ways(TABLE))


@pytest.mark.slow
@pytest.mark.parametrize("implementation", GATHERING)
@pytest.mark.parametrize("name", ["t5", "swin", "slopes", "gates", "mask-of-pairs"])
def test_nothing_is_quadratic(name, implementation):
    tokens = 1 << 17
    arguments = {key: x for key, x in CASES[name].arguments.items() if "mod" in key or key == "learned"}
    function, values = Case(inputs(1, tokens, dim=16) | arguments).program(implementation)
    text = lower_for(function, *values).as_text()
    sizes = [math.prod(map(int, shape.split("x"))) for shape in re.findall(r"tensor<([\dx]+)x[a-z]", text)]
    assert max(sizes) < tokens * tokens // 16


@pytest.mark.slow
@pytest.mark.parametrize("implementation", GATHERING)
def test_each_mapped_call_has_its_own_table_and_gradient(implementation):
    arrays = inputs(1, 70)

    def d_table(implementation, table):
        def loss(table):
            out = pk.flash_attention(
                **arrays, score_mod=lambda *at: t5(*at, table), implementation=implementation
            )
            return jnp.sin(out.astype(jnp.float32)).sum()

        return jax.grad(loss)(table)

    found, expected = (
        jit(jax.vmap(functools.partial(d_table, name)))(normal((2, 32, 2)))
        for name in (implementation, "xla")
    )
    np.testing.assert_allclose(found, expected, atol=np.abs(expected).max() / 64)


@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize("implementation", [*GATHERING, named("triton"), "tpu"])
def test_a_kernel_refuses_a_gradient_that_it_cannot_repeat_or_make(implementation):
    reason = Case(CASES["slopes"].arguments | {"reproducible": True}).refusal(implementation)
    assert ("not reproducible" if implementation in GATHERING else "makes no gradient") in reason


def test_a_frozen_table_costs_no_gradient():
    table, (query, key, value) = jnp.asarray(normal((32, 2))), inputs().values()

    def loss(query):
        return pk.flash_attention(query, key, value, score_mod=lambda *at: t5(*at, table)).sum()

    assert record(jax.grad(loss), query)[-1].problem.auxiliary_gradients == ()
