"""Tracing a user's function keeps its values and derivatives, and says truly whether kernels can lower it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_kernels as pk
from pallas_kernels.ops.attention import tracing
from tests.ops.attention import harness
from tests.support.comparing import assert_close
from tests.support.offline import compile_for_gpu
from tests.support.rules import clipping_in_training, clipping_its_gradient, reversed_gradient, with_backward

BATCH, HEADS, SIZE = 2, 3, 64
SLOPES = np.float32([0.5, 0.25, 0.125])
PREFIXES = np.int32([3, 40])
TABLE = np.arange(HEADS * 2 * SIZE, dtype=np.float32).reshape(HEADS, -1)


@jax.custom_jvp
def straight_through(x):
    return jnp.sign(x)


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), 3 * tangents[0]))


def neighbourhood(score, batch, head, query, key):
    near = (abs(query // 8 - key // 8) <= 1) & (abs(query % 8 - key % 8) <= 2)
    return jnp.where(near, score, -jnp.inf)


ELEMENTWISE = {
    "alibi": lambda s, b, h, q, k: s + jnp.asarray(SLOPES)[h] * (k - q),
    "computed slopes": lambda s, b, h, q, k: s - 2.0 ** -(h + 1.0) * abs(q - k),
    "prefix": lambda s, b, h, q, k: jnp.where((k < jnp.asarray(PREFIXES)[b]) | (k <= q), s, -1e9),
    "neighbourhood": neighbourhood,
    "bool by head": lambda s, b, h, q, k: jnp.where(h % 2 == 0, s, -s) + (q > k),
    "cap": lambda s, b, h, q, k: 5 * jnp.tanh(s / 5) + s * jax.nn.sigmoid(s),
    "library functions": lambda s, b, h, q, k: jax.nn.softplus(s) + jax.nn.relu(s) ** 2 + jnp.clip(s, -1, 1),
    "custom_vjp": lambda s, b, h, q, k: 2 * reversed_gradient(s),
    "branches": lambda s, b, h, q, k: lax.cond(q > k, lambda: s * s, lambda: -s),
    "custom derivative": lambda s, b, h, q, k: straight_through(s) + lax.stop_gradient(s),
}
OBSTRUCTED = {
    "is the same for every query and key": lambda s, b, h, q, k: h,
    "computes with arrays": lambda s, b, h, q, k: s * jnp.asarray(TABLE)[h, q - k + SIZE],
    "uses the primitive 'atan'": lambda s, b, h, q, k: jnp.arctan(s),
    "computes in bfloat16": lambda s, b, h, q, k: s.astype(jnp.bfloat16) * 2,
}


@pytest.fixture(autouse=True)
def _users_mix_dtypes():
    with jax.numpy_dtype_promotion("standard"):
        yield


def trace(function):
    return tracing.trace_score_mod(function, BATCH, HEADS, np.dtype(np.float32))


@pytest.mark.parametrize("implementation", harness.implementations(core=["hopper"]))
def test_decoding_negates_captured_bools_as_bools(implementation):
    """As an integer, `~1` would be true."""
    by_head, by_key = np.array([True, False]), np.arange(100) % 3 == 0
    arrays = harness.inputs(1, 1, 100, 2)

    def attend(**options):
        return np.float32(pk.flash_attention(**arrays, **options, implementation=implementation))

    def score_mod(score, batch, head, query, key):
        return jnp.where(~jnp.asarray(by_head)[head] & (key < 50), -jnp.inf, score)

    def mask_mod(batch, head, query, key):
        return ~jnp.asarray(by_key)[key] | ~jnp.asarray(by_head)[head]

    flagged = by_head[:, None, None]
    mask = (flagged | (np.arange(100) >= 50)) & (~by_key | ~flagged)
    np.testing.assert_allclose(attend(score_mod=score_mod, mask_mod=mask_mod), attend(mask=mask), atol=2**-8)


@pytest.mark.parametrize("implementation", harness.implementations(core=["xla"]))
def test_a_branch_that_is_not_taken_puts_no_nan_in_a_gradient(implementation):
    arrays = harness.inputs(1, 16, 16, 2)

    def branching(score, *_):
        return lax.cond(score > 1, jnp.sqrt, lambda x: x, score)

    def selecting(score, *_):
        return jnp.where(score > 1, jnp.sqrt(jnp.maximum(score, 1)), score)

    def d_query(score_mod):
        def loss(query):
            given = arrays | {"query": query, "score_mod": score_mod, "implementation": implementation}
            return jnp.float32(pk.flash_attention(**given)).sum()

        return jax.jit(jax.grad(loss))(arrays["query"])

    assert_close(d_query(branching), d_query(selecting))


def exact_inputs():
    """For two calls that a GPU gives to different kernels, which round 16 bits differently."""
    return harness.inputs(1, 16, 16, 2, dtype=jnp.float32) | {"precision": "highest"}


TABLE_IN_A_BRANCH = {
    "lookup": lambda table, head, distance: table[head] * jnp.log(distance),
    "whole": lambda table, head, distance: (table * jnp.log(distance)).mean(),
}


@pytest.mark.filterwarnings("ignore:.*computes with arrays")
@pytest.mark.parametrize("name", TABLE_IN_A_BRANCH)
def test_a_branch_that_is_not_taken_puts_no_nan_in_a_tables_gradient(name):
    arrays, bias = exact_inputs(), TABLE_IN_A_BRANCH[name]

    def branching(table, score, batch, head, q_index, kv_index):
        distance = jnp.float32(q_index - kv_index)
        return lax.cond(distance > 0, lambda: score - bias(table, head, distance), lambda: score)

    def selecting(table, score, batch, head, q_index, kv_index):
        return score - bias(table, head, jnp.maximum(jnp.float32(q_index - kv_index), 1))

    def d_table(score_mod):
        def loss(table):
            out = pk.flash_attention(**arrays, score_mod=functools.partial(score_mod, table))
            return (out**2).sum()

        return jax.jit(jax.grad(loss))(jnp.float32([0.5, 1.5]))

    assert_close(d_table(branching), d_table(selecting))


@pytest.mark.parametrize("implementation", harness.implementations(core=["xla", "hopper"]))
def test_training_sees_the_value_that_a_rule_returns(implementation):
    arrays = harness.inputs(1, 16, 16, 2)

    def trained(function):
        def attend(query):
            given = arrays | {"query": query, "implementation": implementation}
            return pk.flash_attention(**given, score_mod=lambda score, *_: function(score))

        def both_passes(query):
            out, pull_back = jax.vjp(attend, query)
            return out, pull_back(out)

        return jax.jit(both_passes)(arrays["query"])

    def by_hand(x):
        return lax.stop_gradient(jnp.clip(x, -1, 1)) + (x - lax.stop_gradient(x))

    assert_close(trained(clipping_in_training), trained(by_hand))


@pytest.mark.filterwarnings("ignore:.*not linear in its cotangent")
@pytest.mark.parametrize("has_table", [False, True])
def test_a_rule_that_clips_gradients_runs_forward_and_is_refused_in_training(has_table):
    arrays, zeros = exact_inputs(), jnp.zeros(16)

    def attend(query):
        def score_mod(score, batch, head, q_index, kv_index):
            return clipping_its_gradient(score + zeros[kv_index] if has_table else score)

        return pk.flash_attention(**arrays | {"query": query}, score_mod=score_mod)

    assert_close(attend(arrays["query"]), pk.flash_attention(**arrays))
    with pytest.raises(TypeError, match="custom_vjp that is not linear in its cotangent"):
        jax.grad(lambda query: attend(query).sum())(arrays["query"])


ZERO = jnp.zeros(())


@pytest.mark.parametrize(
    ("rule", "is_linear"),
    [
        (lambda x, d_out: jnp.where(abs(x) < 1, d_out, 0), True),
        (lambda x, d_out: (d_out + d_out * jnp.tanh(x)) / 2, True),
        (lambda x, d_out: jnp.zeros_like(d_out), True),
        (lambda x, d_out: jnp.where(x > 0, d_out, ZERO), True),
        (lambda x, d_out: lax.cond(x > 0, lambda: d_out, lambda: -d_out), True),
        (lambda x, d_out: d_out + 0.1 * x, False),
        (lambda x, d_out: d_out - jnp.clip(x, 0, 1), False),
        (lambda x, d_out: d_out + jnp.float32(x > 0), False),
        (lambda x, d_out: jnp.where(abs(x) < 1, d_out, x), False),
        (lambda x, d_out: 0.1 * x, False),
    ],
)
def test_only_a_rule_that_adds_nothing_to_the_gradient_has_slopes(rule, is_linear):
    table = jnp.ones(16)

    def score_mod(score, batch, head, q_index, kv_index):
        return with_backward(rule)((score + table[kv_index]) / table[head])

    mod, _ = tracing.trace_score_mod(score_mod, 1, 2, np.dtype("float32"))
    assert (mod.with_tangent is not None) == is_linear


@pytest.mark.parametrize("name", [*ELEMENTWISE, *OBSTRUCTED])
def test_value_and_slope_are_the_functions(name):
    function = (ELEMENTWISE | OBSTRUCTED)[name]
    scores = np.random.default_rng(0).normal(size=(BATCH, HEADS, SIZE, SIZE)).astype(np.float32)
    indices = np.indices(scores.shape, np.int32)

    @jax.jit
    def both_ways(scores):
        mod, operands = trace(function)
        assert mod.unsupported_reason is None if name in ELEMENTWISE else name in mod.unsupported_reason
        arguments = [scores, indices[2, :1, :1, :, :1], indices[3, :1, :1, :1]], list(operands.values())
        by_autodiff = jax.jvp(
            lambda x: mod.for_autodiff()([x, *arguments[0][1:]], arguments[1]),
            [scores],
            [jnp.ones_like(scores)],
        )
        direct = jax.value_and_grad(lambda *scalars: jnp.float32(function(*scalars)))
        expected = jax.vmap(direct)(scores.ravel(), *indices.reshape(4, -1))
        return (
            mod(*arguments),
            by_autodiff if mod.unsupported_reason else mod.value_and_slope(*arguments),
            by_autodiff,
            expected,
        )

    value, with_slope, by_autodiff, expected = both_ways(scores)
    np.testing.assert_allclose(value.ravel(), expected[0], rtol=1e-5, atol=1e-6)
    for pair in (with_slope, by_autodiff):
        np.testing.assert_allclose(np.reshape(pair, (2, -1)), expected, rtol=1e-5, atol=1e-6)


def test_operands_have_size_one_where_they_are_constant():
    def shapes(function):
        return [x.shape for x in trace(function)[1].values()]

    assert shapes(ELEMENTWISE["alibi"]) == [(1, HEADS, 1, 1)]
    assert shapes(ELEMENTWISE["prefix"]) == [(BATCH, 1, 1, 1)]
    assert shapes(neighbourhood) == []
    assert (1, 1, 1, 1, *TABLE.shape) in shapes(OBSTRUCTED["computes with arrays"])


def test_x64_does_not_keep_a_mod_from_kernels():
    with jax.enable_x64():
        slopes = jnp.asarray(SLOPES, jnp.float64)
        mod, operands = trace(lambda s, b, h, q, k: jax.nn.softplus(s + slopes[h]) + 0.1 * (q // 3))
    assert mod.unsupported_reason is None
    assert [x.dtype for x in operands.values()] == [np.float32]
    np.testing.assert_allclose(
        mod([np.float32(-0.5), np.int32(7), np.int32(0)], [np.float32(0.5)]), np.log(2) + 0.2, rtol=1e-6
    )


def test_mods_compare_by_what_they_compute():
    def scaled(factor):
        return trace(lambda s, b, h, q, k: s * factor)[0]

    assert scaled(2.0) == scaled(2.0)
    assert hash(scaled(2.0)) == hash(scaled(2.0))
    assert scaled(2.0) != scaled(2.000001)
    assert scaled(jnp.ones(3).sum()) == scaled(jnp.ones(4).sum()), "arrays are operands"
    assert trace(lambda s, *_: straight_through(s))[0] != trace(lambda s, *_: jnp.sign(s))[0]


@pytest.mark.quick
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_a_mod_that_is_elementwise_lowers_for_mosaic_gpu(name):
    mod, operands = trace(ELEMENTWISE[name])
    scores = jax.ShapeDtypeStruct((SIZE, 128), np.float32)
    layout = plgpu.Layout.WGMMA

    def body(scores_ref, *refs):
        *operand_refs, _, result_ref = refs
        block = plgpu.load(scores_ref, layout=layout, optimized=False)
        positions = [plgpu.broadcasted_iota(np.int32, scores.shape, axis, layout=layout) for axis in (0, 1)]
        arguments = [block, *positions], [ref[0, 0, 0, 0] for ref in operand_refs]
        result_ref[...] = mod(*arguments) + sum(mod.value_and_slope(*arguments))

    tiled = (plgpu.TilingTransform((8, 32)), plgpu.SwizzleTransform(128))
    kernel = plgpu.kernel(
        body,
        out_type=scores,
        scratch_types=[plgpu.SMEM(scores.shape, np.float32, transforms=tiled)],
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )
    lowered = jax.jit(kernel).trace(scores, *operands.values()).lower(lowering_platforms=("cuda",))
    assert "mosaic_gpu" in lowered.as_text()


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_mod_sees_the_present_value_of_what_it_reads(transform):
    """With equal scores and the identity as values, the output is the weights."""
    outer, zeros, identity = {}, np.zeros((1, 8, 1, 8), "f"), np.eye(8, dtype="f")[None, :, None]
    mods = {
        "score_mod": lambda s, b, h, q, k: s + outer["slope"] * k,
        "mask_mod": lambda b, h, q, k: k < outer["limit"],
    }
    for slope, limit in [(0.5, 3), (-1.0, 3), (-1.0, 6)]:
        outer |= {"slope": jnp.float32(slope), "limit": limit}
        got = transform(lambda: pk.flash_attention(zeros, zeros, identity, **mods))()
        weights = np.exp(slope * np.arange(8)) * (np.arange(8) < limit)
        np.testing.assert_allclose(got[0, 0, 0], weights / weights.sum(), rtol=2e-3)


def test_mods_differ_by_the_custom_derivative_of_an_operand():
    def with_gain(gain):
        scaled = jax.custom_jvp(lambda s, x: s + x)
        scaled.defjvp(lambda primals, tangents: (sum(primals), tangents[0] + gain * tangents[1]))
        return trace(lambda s, b, h, q, k: scaled(s, jnp.asarray(SLOPES)[h]))[0]

    assert with_gain(2.0) == with_gain(2.0) != with_gain(3.0)


TOKENS = 128
MASKS = {
    "quotients": lambda i, j: (j - 64) // 16 == (i - 64) // 16,
    "remainders": lambda i, j: ((j - 64) % 16 < 8) ^ ((i - 96) % 32 < 4),
    "distances": lambda i, j: (j - i) // 8 % 3 == 0,
    "negative divisors": lambda i, j: ((j - 64) // -8 + (i - 32) % -16) % 2 == 0,
    "truncated": lambda i, j: lax.div(j - 64, 16) + lax.rem(i - 64, 8) > lax.rem(j - 96, 4),
    "shifts": lambda i, j: ((0x5A5A5A5B >> (i - j)) ^ (3 << (j - i)) >> 1) & 1 == 1,
}


@pytest.mark.parametrize("implementation", harness.implementations(core=["hopper"]))
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "truncated")) for name in MASKS]
)
def test_each_pass_applies_the_mask_of_negative_numbers(name, implementation):
    """With zero queries and the identity for all else, out is P, dv its transpose, and dq is -P[i, i] * P."""
    identity = np.eye(TOKENS, dtype=jnp.bfloat16)[None, :, None]

    def mask_mod(batch, head, i, j):
        return MASKS[name](i, j) | (i == j)

    def attend(query, value):
        return pk.flash_attention(
            query, identity, value, scale=1.0, mask_mod=mask_mod, implementation=implementation
        )

    @harness.jit
    def run(query, value):
        out, pull_back = jax.vjp(attend, query, value)
        return mask_mod(0, 0, *jnp.indices((TOKENS, TOKENS))), out, *pull_back(value)

    want, *results = run(np.zeros_like(identity), identity)
    out, d_query, d_value = (np.float32(x)[0, :, 0] for x in results)
    np.testing.assert_array_equal(out > 0, want, "forward")
    np.testing.assert_array_equal(d_value.T > 0, want, "the values' gradient")
    is_seen = d_query * np.sum(want, 1, keepdims=True) ** 2 < -0.5
    np.testing.assert_array_equal(is_seen | np.eye(TOKENS, dtype=bool), want, "the queries' gradient")


FAR_MODS = {
    "cos": lambda xp, distance: 2 * xp.cos(distance + 4_000_000),
    "sin": lambda xp, distance: 2 * xp.sin(distance * 2.0**40),
    "tanh": lambda xp, distance: 4096 * xp.tanh(distance / 2**16 + 0.5),
    "log": lambda xp, distance: 2.0**17 * xp.log(1 + distance / 2**23),
    "exp and div": lambda xp, distance: 4 * (xp.exp(distance / 256 + 88) / xp.exp(distance / 512 + 88)),
}


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", harness.PALLAS)
@pytest.mark.parametrize("name", FAR_MODS)
def test_a_score_mod_is_right_where_the_fast_instructions_are_not(name, implementation):
    identity = np.eye(TOKENS, dtype=np.float16)[None, :, None]
    got = pk.flash_attention(
        np.zeros_like(identity),
        identity,
        identity,
        score_mod=lambda s, b, h, q, k: s + FAR_MODS[name](jnp, jnp.float32(q - k)),
        implementation=implementation,
    )
    scores = FAR_MODS[name](np, np.subtract(*np.indices((TOKENS, TOKENS), np.float64)))
    weights = np.exp(scores - scores.max(1, keepdims=True))
    np.testing.assert_allclose(got[0, :, 0], weights / weights.sum(1, keepdims=True), rtol=2e-3)


@pytest.mark.cuda_plugin
@pytest.mark.slow
def test_the_softmax_keeps_its_fast_instruction_and_a_mod_gets_none():
    def attend(x):
        return pk.flash_attention(x, x, x, score_mod=lambda s, b, h, q, k: jnp.tanh(s) * jnp.log(q + 2.0))

    text = compile_for_gpu(attend, jax.ShapeDtypeStruct((1, 256, 1, 64), jnp.bfloat16)).ptx
    assert "ex2.approx.ftz" in text and "tanh.approx" not in text
