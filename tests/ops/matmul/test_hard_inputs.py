"""Inputs that look like a trained model's, on every implementation."""

import contextlib
import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.dispatch.recording import record
from tests.support import emulator, products
from tests.support.products import IMPLEMENTATIONS, KERNELS, assert_accurate, named, normal

ON_GPU = jax.default_backend() == "gpu"
M, N, K = (256, 256, 512) if ON_GPU else (24, 40, 64)
LONG = 65536 if ON_GPU else 1024
BF16, F16, F32 = map(jnp.dtype, ("bfloat16", "float16", "float32"))
E4M3, E5M2, NT = jnp.float8_e4m3fn, jnp.float8_e5m2, (((1,), (1,)), ((), ()))


def noise(*shape, seed=0):
    return normal(shape, np.float64, seed)


def whole(x):
    """Sums of such products are exact in float32, so their order does not show in a float32 result."""
    return np.round(x).astype(BF16)


def with_cotangent(product, cotangent, dtype):
    return dataclasses.replace(product, cotangent=cotangent.astype(dtype))


def one_sign(m, n, k, dtype):
    a, b = (abs(noise(*shape, seed=1) / 4).astype(dtype) for shape in ((m, k), (k, n)))
    return with_cotangent(products.matmul(a, b, bias=b[0]), abs(noise(m, n) / 4), dtype)


def outliers(dtype, size):
    x = noise(M, K) * np.where(np.arange(K) % 29 == 3, size, 1)
    return products.gated(x.astype(dtype), *((noise(K, N, seed=i) / size).astype(dtype) for i in (1, 2)))


def common_part():
    """The bias takes away what the common part of the rows adds."""
    common, w = 30 * noise(1, K, seed=1), (noise(K, N) / K**0.5).astype(BF16)
    bias = -(common @ w.astype(float))[0]
    return products.matmul((noise(M, K) + common).astype(BF16), w, bias.astype(F32), activation=jax.nn.gelu)


def logits(build):
    """The cotangent sums to zero both ways, so the common parts cancel from the gradients."""
    x, w = noise(M, K) + 30 * noise(1, K, seed=1), noise(K, N) + 30 * noise(K, 1, seed=1)
    cotangent = noise(M, N, seed=2)
    for axis in (0, 1):
        cotangent -= cotangent.mean(axis, keepdims=True)
    return with_cotangent(build(whole(x), whole(w), preferred_element_type=F32), cotangent, F32)


def large_phases():
    x, w = whole(8 * noise(M, K)), whole(8 * noise(K, N))
    return products.matmul(x, w, activation=jnp.sin, preferred_element_type=F32)


def scaled_cotangent(scale):
    x, w = (noise(M, K) / M**0.5).astype(F16), (noise(K, N) / N**0.5).astype(F16)
    product = products.matmul(x, w, bias=noise(N).astype(F32), activation=jax.nn.gelu)
    return with_cotangent(product, scale * noise(M, N, seed=2), F16)


def in_float32(product):
    """Plain JAX overflows on these, so the bound is that of its float32 products."""

    def plain(*arguments):
        wide = [x if x is None or x.dtype != F16 else x.astype(F32) for x in arguments]
        return product.plain(*wide).astype(arguments[0].dtype)

    return dataclasses.replace(product, plain=plain)


def overflowing(build):
    """A third of the products are past float16's range."""
    x, w = 256 * noise(M, K), 256 * noise(K, N) / K**0.5
    return in_float32(build(x.astype(F16), w.astype(F16)))


CASES = {
    "long-sums": lambda: one_sign(M, N, LONG, BF16),
    "long-sums-float16": lambda: one_sign(M, N, LONG, F16),
    "long-gradient-sums": lambda: one_sign(LONG, N, K, BF16),
    "outliers": lambda: outliers(BF16, 1000),
    "outliers-float16": lambda: outliers(F16, 100),
    "common-part": common_part,
    "float32-logits": lambda: logits(products.matmul),
    "float32-experts": lambda: logits(
        lambda x, w, **fixed: products.ragged(x, np.stack([w, w]), [0, M], **fixed)
    ),
    "large-phases": large_phases,
    "large-cotangent-float16": lambda: scaled_cotangent(1024),
    "small-cotangent-float16": lambda: scaled_cotangent(2**-12),
    "overflowing-epilogue-float16": lambda: overflowing(
        lambda x, w: products.matmul(x, w, activation=lambda y: y * y / 2**24)
    ),
    "overflowing-gate-float16": lambda: overflowing(
        lambda x, w: products.gated(x, w, w[::-1], activation=lambda y: jax.nn.relu(y) / 2**24)
    ),
}  # fmt: skip


def _runs():
    for name in CASES:
        yield named(None, name)
        for implementation in IMPLEMENTATIONS:
            if implementation != "tpu" or not ("float16" in name or "experts" in name):
                yield named(implementation, name, slow=True)


@pytest.mark.parametrize(("implementation", "name"), list(_runs()))
def test_values_and_gradients(name, implementation):
    assert_accurate(CASES[name](), gradients=True, implementation=implementation)


@pytest.mark.parametrize("form", ["dense", "forward mode", "ragged", "ragged forward mode"])
@pytest.mark.parametrize(
    ("dtype", "result", "cotangent"),
    [(F16, BF16, (2.0**-30, 0)), (BF16, F16, (1 + 2**-10, -1))],
    ids=["range", "digits"],
)
def test_a_cotangent_in_the_other_16_bit_dtype_is_not_rounded(dtype, result, cotangent, form):
    x, options = np.full((2, 1), 2**13, dtype), {"forward_mode": "forward" in form}

    def product(w):
        if "ragged" in form:
            return pk.ragged_dot(x, w[None], np.int32([2]), None, result, **options)
        return pk.matmul(x, w, preferred_element_type=result, **options)

    gradient = jax.jit(lambda w, d_out: jax.vjp(product, w)[1](d_out)[0])
    assert gradient(np.ones((1, 1), dtype), np.array(cotangent, result)[:, None]).item() == 2**13 * sum(
        cotangent
    )


@pytest.mark.parametrize(
    ("implementation", "forward_mode"),
    [
        named(name, mode, slow=name is not None)
        for name in (None, *IMPLEMENTATIONS)
        for mode in (False, True)
        if name not in ("tpu", "xla")
    ],
)
def test_float16_groups_keep_their_digits_under_a_bfloat16_cotangent(implementation, forward_mode):
    x = np.array([[1 + 2**-10, -1], [-1, 1 + 2**-10]], F16) * 2**12
    options = {"implementation": implementation, "forward_mode": forward_mode}
    product = functools.partial(
        pk.ragged_dot, group_sizes=np.int32([2]), preferred_element_type=BF16, **options
    )
    gradients = jax.jit(lambda *xs: jax.vjp(product, *xs)[1](jnp.full((2, 2), 2.0**-25, BF16)))(x, x[None])
    for gradient in gradients:
        np.testing.assert_array_equal(gradient, 2.0**-23)


def test_float16_parts_of_a_split_sum_do_not_overflow_ahead_of_the_epilogue():
    mesh = jax.make_mesh((2,), ("k",), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        x = jax.device_put(np.full((8, 8), 256, F16), jax.P(None, "k"))
        got = pk.matmul(x, x.T, activation=lambda y: y / 1024, out_sharding=jax.P())
    np.testing.assert_array_equal(got, 512)


def test_the_second_term_of_a_gates_float16_gradient_may_exceed_the_range():
    w_gate, w_up = (np.full((32, 32), value, F16) for value in (-60, 70))
    _, pull_back = jax.vjp(
        lambda x: pk.gated_matmul(x, w_gate, w_up, gate_fn=jnp.add), np.zeros((8, 32), F16)
    )
    np.testing.assert_array_equal(pull_back(jnp.full((8, 32), 32, F16))[0], 32 * 32 * 10)


def test_a_dot_algorithm_asks_for_gradients_in_bfloat16():
    def loss(x, precision):
        return pk.matmul(x, x, precision=precision, preferred_element_type=F32).sum()

    for precision, dtype in ((None, F32), ("BF16_BF16_F32", BF16)):
        calls = record(jax.grad(lambda x, precision=precision: loss(x, precision)), normal((8, 8)))
        assert {call.problem.dtype for call in calls if call.problem.pass_name != "forward"} == {dtype}


SCALING = [named(x, slow=x != "xla") for x in ("xla", "hopper", "ampere", "triton")]


def has_whole_range(implementation):
    """The kernels count on subnormal sums, which the interpreter flushes."""
    return ON_GPU or implementation == "xla" or (implementation == "ampere" and emulator.chip() is not None)


def _extremes():
    blocked = [(stored, 128) for stored in (E4M3, E5M2, "int8", "uint8", "int4", "uint4")]
    for stored, block in [
        *blocked,
        ("int8", 64),
        ("uint8", 64),
        (E5M2, None),
        ("int8", None),
        ("int4", None),
    ]:
        yield named("xla", None, stored, block)
        if stored not in ("int4", "uint4", "uint8"):
            yield named("triton", None, stored, block, slow=True)
        for kernel, unpacks in itertools.product(("hopper", "ampere"), (False, True)):
            yield named(kernel, {"forward": {"unpacks": unpacks}}, stored, block, slow=True)


@pytest.mark.parametrize(("implementation", "config", "stored", "block"), list(_extremes()), ids=str)
def test_codes_do_not_leave_the_range_of_the_result_before_they_are_scaled(
    implementation, config, stored, block
):
    product = jax.jit(functools.partial(pk.matmul, implementation=implementation, config=config))
    least, tiny = (2.0**-110, 2.0**-100) if has_whole_range(implementation) else (2.0**-90, 2.0**-84)
    for x, w in [(2.0**126, 2.0**-10), (2.0**-10, 2.0**126), (least, 2.0**-10), (tiny, 2.0**-24)]:
        weights = pk.quantize(np.full((256, 128), w, F32), stored, (block, 1))
        np.testing.assert_allclose(
            np.float64(product(np.full((8, 256), x, BF16), weights)), 256 * x * w, 2**-8
        )


@pytest.mark.parametrize(("implementation", "config", "stored", "block"), list(_extremes()), ids=str)
def test_the_least_activations_meet_every_code_with_all_their_bits(implementation, config, stored, block):
    random, count = np.random.default_rng(0), 1 << jax.dtypes.itemsize_bits(stored)
    codes = random.integers(count, size=(256, 128)).astype(np.uint8).view(stored)
    codes[~np.isfinite(np.float32(codes))] = 0
    scales = 2.0 ** random.integers(20, 60, (256 // (block or 256), 128))
    least = 255 * 2.0 ** (-133 if has_whole_range(implementation) else -117)
    x = np.eye(256)[::16] * least
    weights = pk.Quantized(codes, np.float32(scales), (block, 1))
    got = pk.matmul(
        x.astype(BF16), weights, implementation=implementation, config=config, preferred_element_type=F32
    )
    np.testing.assert_array_equal(got, x @ (np.float64(codes) * scales.repeat(block or 256, axis=0)))


@pytest.mark.parametrize("implementation", SCALING)
@pytest.mark.parametrize("block", [(128, 1), (None, 1), (None, None)], ids=str)
def test_a_tiny_result_of_large_codes_does_not_underflow(implementation, block):
    weights = pk.quantize(np.full((256, 128), 2.0**-24, F32), E5M2, block)
    got = pk.matmul(np.full((8, 256), 2.0**-100, BF16), weights, implementation=implementation)
    np.testing.assert_allclose(np.float64(got), 2.0**-116, 2**-8)


@pytest.mark.parametrize("implementation", ["hopper", "ampere"])
@pytest.mark.parametrize("stored", ["float8_e4m3fn", "int8", "uint8", "int4", "float4_e2m1fn"])
@pytest.mark.parametrize("block", [(128, 1), (None, 1)], ids=str)
@pytest.mark.parametrize("equation", ["mk,kn->mn", "mk,nk->mn"])
@pytest.mark.slow
def test_each_column_of_codes_takes_its_own_power_of_two(implementation, stored, block, equation):
    random = np.random.default_rng(0)
    w = np.float32(random.normal(size=(256, 272)) * 2.0 ** random.integers(-40, 40, 272))
    weights = pk.quantize(w, stored, block) if "kn" in equation else pk.quantize(w.T, stored, block[::-1])
    x, config = normal((16, 256), BF16), {"forward": {"unpacks": True}}
    got = pk.einsum(
        equation, x, weights, implementation=implementation, config=config, preferred_element_type=F32
    )
    expected = np.einsum(equation, np.float64(x), np.float64(weights.dequantize(F32)))
    assert (abs(np.float64(got) - expected) <= 1e-4 * abs(expected).max(0)).all()


@pytest.mark.parametrize("implementation", SCALING)
def test_codes_on_the_left_do_not_overflow_either(implementation):
    x = pk.quantize(np.full((8, 256), 2.0**-10, F32), "int8", (1, None))
    got = pk.matmul(x, np.full((256, 128), 2.0**126, BF16), implementation=implementation)
    np.testing.assert_allclose(np.float64(got), 2.0**124, 2**-8)


@pytest.mark.parametrize("implementation", SCALING)
def test_two_block_scales_meet_before_either_meets_the_sum(implementation):
    x = pk.quantize(np.full((64, 256), 2.0**-20, F32), E4M3, (1, 128))
    w = pk.quantize(np.full((256, 128), 2.0**124, F32), E4M3, (128, 1))
    np.testing.assert_allclose(np.float64(pk.matmul(x, w, implementation=implementation)), 2.0**112, 2**-8)


@pytest.mark.parametrize("stored", ["float8_e4m3fn", "int8"])
@pytest.mark.parametrize(("left", "right"), [(-56, -56), (-20, 124), (124, -20)])
def test_two_whole_scales_do_not_leave_the_range_of_the_result(stored, left, right):
    x = pk.quantize(np.full((8, 256), 2.0**left, F32), stored, (1, None))
    w = pk.quantize(np.full((256, 128), 2.0**right, F32), stored, (None, 1))
    np.testing.assert_allclose(np.float64(jax.jit(pk.matmul)(x, w)), 2.0 ** (8 + left + right), 2**-8)


@pytest.mark.parametrize("implementation", SCALING)
@pytest.mark.parametrize(
    "stored", list(itertools.combinations_with_replacement(["float8_e5m2", "float8_e4m3fn"], 2)), ids=str
)
@pytest.mark.parametrize(
    "blocks",
    [
        ((None, None), (None, None)),
        ((1, None), (None, 1)),
        ((1, 128), (128, 128)),
        ((1, 128), (128, 1)),
        ((1, None), (128, 128)),
        ((1, 128), (None, 1)),
        ((None, None), (128, 1)),
    ],
    ids=str,
)
def test_two_scales_of_any_blocks_keep_the_range_of_the_result(implementation, stored, blocks):
    product = jax.jit(functools.partial(pk.matmul, implementation=implementation))
    for left, right in [(-62, -62), (-20, 124), (124, -20)]:
        x = pk.quantize(np.full((64, 256), 2.0**left, F32), stored[0], blocks[0])
        w = pk.quantize(np.full((256, 256), 2.0**right, F32), stored[1], blocks[1])
        np.testing.assert_allclose(np.float64(product(x, w)), 2.0 ** (8 + left + right), 2**-8)


@pytest.mark.parametrize("rhs_block", [(128, 128), (128, 1)], ids=["one-scale", "by-column"])
@pytest.mark.parametrize("is_gated", [False, True], ids=["plain", "gated"])
def test_a_few_extreme_scales_change_no_other_row(rhs_block, is_gated):
    """Only some warps take the rare branch, and only in some steps."""
    x, w = noise(256, 384).astype(F32), pk.quantize(noise(384, 128).astype(F32) * 2**-20, E4M3, rhs_block)
    rows, huge = [3, 100, 255], x.copy()
    huge[rows, 128:256] *= 2.0**122
    x, huge = (pk.quantize(each, E4M3, (1, 128)) for each in (x, huge))

    @jax.jit
    def product(x):
        if is_gated:
            return pk.gated_matmul(x, w, w, gate_fn=jnp.add, implementation="hopper") / 2
        return pk.matmul(x, w, implementation="hopper")

    got, want = np.float64(product(huge)), np.float64(huge.dequantize()) @ np.float64(w.dequantize())
    assert (abs(got - want).max(1) < 2**-7 * abs(want).max(1)).all()
    np.testing.assert_array_equal(np.delete(got, rows, 0), np.delete(np.float64(product(x)), rows, 0))


FLOAT8 = {
    "one-scale": lambda x: pk.quantize(x, E4M3, (None, None)),
    "by-row": lambda x: pk.quantize(x, E4M3, (1, None)),
    "by-block": lambda x: pk.quantize(x, E4M3, (1, 128)),
    "e5m2": lambda x: pk.quantize(x, E5M2, (None, None)),
    "unscaled": lambda x: x.astype(E4M3),
}


def float8_error(x, **options):
    """The worst on the diagonal of x @ x.T, and the error of all of it."""
    exact = np.asarray(x.dequantize() if isinstance(x, pk.Quantized) else x).astype(np.float64)
    exact = exact @ exact.T
    error = np.asarray(pk.dot_general(x, x, NT, preferred_element_type=F32, **options)) - exact
    return max(abs(np.diag(error) / np.diag(exact)).max(), np.linalg.norm(error) / np.linalg.norm(exact))


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", [None, "xla", *KERNELS])
@pytest.mark.parametrize("form", FLOAT8)
def test_float8_sums_of_one_sign_are_within_half_a_percent(form, implementation):
    if (form, implementation) == ("unscaled", "triton"):
        pytest.skip("Triton takes FP8 only as Quantized")
    x, is_hopper = noise(256, 32768).astype(F32), implementation == "hopper"
    options = {"implementation": implementation, "config": {"forward": {"splits": 1}} if is_hopper else None}
    outlying = x * np.where(np.arange(32768) % 1000 == 0, 30, 1).astype(F32)
    for values in (x, abs(x), 1 + x / 8, outlying):
        assert float8_error(FLOAT8[form](values), **options) < 0.005


@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize("precision", ["ANY_F8_ANY_F8_F32", "ANY_F8_ANY_F8_F32_FAST_ACCUM"])
def test_float8_algorithms_run_on_every_chip(precision, implementation):
    x = FLOAT8["one-scale"](noise(32, 128).astype(F32))
    assert float8_error(x, precision=precision, implementation=implementation) < 0.005


@pytest.mark.parametrize(("precision", "stays"), [(None, False), ("ANY_F8_ANY_F8_F32_FAST_ACCUM", True)])
def test_xla_gets_float8_operands_only_for_fast_accumulation(precision, stays):
    x = np.ones((32, 32), E4M3)
    program = jax.make_jaxpr(lambda x: pk.matmul(x, x, precision=precision, implementation="xla"))(x)
    (dot,) = (step for step in program.eqns if step.primitive.name == "dot_general")
    assert (dot.invars[0].aval.dtype == E4M3) == stays
    assert (dot.params["precision"][0] == jax.lax.Precision.DEFAULT) == stays


def long_sums(rows, k):
    """Groups end inside a block, and one is empty. The gradient of the weights sums over `rows`."""
    lhs, rhs = abs(normal((rows, k), np.float32)), abs(normal((3, k, 16), np.float32, seed=1))
    return lhs, rhs, np.int32([rows // 3, 0, rows - rows // 3])


@pytest.mark.parametrize(
    "implementation",
    [named("triton"), pytest.param("ampere", marks=[pytest.mark.slow, pytest.mark.cuda_plugin])],
)
@pytest.mark.parametrize(("rows", "k"), [(16, 30_000), (40_000, 16)])
def test_a_long_float32_sum_errs_as_little_as_a_split_one(implementation, rows, k):
    """XLA splits such a sum on a GPU. Its best split errs by about two epsilons."""
    lhs, rhs, sizes = long_sums(rows, k)
    knobs = {"block_k": 16}

    def product(rhs):
        options = {"implementation": implementation, "config": {"forward": knobs, "rhs_gradient": knobs}}
        return pk.ragged_dot(lhs, rhs, sizes, precision="highest", **options)

    # The Mosaic interpreter would take too long over so many steps.
    with contextlib.nullcontext() if ON_GPU or implementation == "triton" else emulator.emulating("A100"):
        out, pull_back = jax.vjp(product, rhs)
        (gradient,) = pull_back(np.ones_like(out))
    groups = np.split(np.float64(lhs), np.cumsum(sizes)[:-1])
    exact_out = np.concatenate([x @ w for x, w in zip(groups, rhs, strict=True)])
    exact_gradient = np.stack([x.T @ np.ones((len(x), 16)) for x in groups])
    for got, exact in ((out, exact_out), (gradient, exact_gradient)):
        assert np.linalg.norm(np.float64(got) - exact) < 3 * np.finfo(np.float32).eps * np.linalg.norm(exact)
