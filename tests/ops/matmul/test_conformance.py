"""Every registered implementation gives plain JAX's accuracy, or says why it cannot take the product.

Kernels run on the card if there is one, and otherwise in an interpreter. Two CPU cores have time only for
the pairs in `CORE`; the others are marked slow.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.dispatch import registry
from tests.support import products
from tests.support.offline import lower_for
from tests.support.products import IMPLEMENTATIONS, KERNELS, PASSES, assert_accurate, named, normal

F16, F32 = np.float16, np.float32

SMALL_TILES = {
    "hopper": products.hopper_tile(64, 64, 1),
    "ampere": {"block_m": 64, "block_n": 64, "block_k": 32, "warps": 4, "splits": 1},
    "triton": {"block_m": 16, "block_n": 16, "k_splits": 1},
    "tpu": {"block_m": 256, "block_n": 256, "block_k": 128},
}
SIZES = {"tpu": (300, 260, 200), "hopper": (301, 203, 99)}
"""An m, n and k that take several of those tiles, and end inside one."""
OTHER_SIZES = (150, 45, 70)


def dense(m, n, k, dtype=jnp.bfloat16, **options):
    return products.matmul(normal((m, k), dtype), normal((k, n), dtype, 1, scale=k**-0.5), **options)


def gated(shape, n, dtype=jnp.bfloat16):
    weights = (normal((shape[-1], n), dtype, seed, scale=0.1) for seed in (1, 2))
    return products.gated(normal(shape, dtype), *weights)


def quantized(dtype, block, k=96, n=40):
    return pk.quantize(normal((k, n), F32), dtype, block)


def asymmetric(shape, dtype, block):
    return products.with_zero_points(normal(shape, F32) + 1, dtype, block)


def sides(a, b):
    return lambda *_: products.matmul(normal(a), normal(b, seed=1), bias=normal(()))


def weights(m, dtype, block, k=96, n=40):
    return lambda *_: products.matmul(normal((m, k)), quantized(dtype, block, k, n))


WITH_GRADIENTS = {
    "epilogue": lambda m, n, k: dense(
        m, n, k, bias=normal((n,)), residual=normal((m, n)), activation=jax.nn.gelu
    ),
    "gated": lambda *_: gated((2, 9, 256), 72),
    "gated-float16": lambda *_: gated((2, 20, 64), 64, F16),
    "transposed": lambda *_: products.dot_general(
        normal((130, 270)), normal((17, 130)), (((0,), (1,)), ((), ()))
    ),
    "batched-transposed": lambda *_: products.dot_general(
        normal((3, 50, 24)), normal((3, 40, 50)), (((1,), (2,)), ((0,), (0,)))
    ),
    "batched-bias": lambda *_: products.matmul(normal((3, 40, 72)), normal((3, 72, 24)), normal((3, 1, 24))),
    "batched-float32": lambda *_: products.matmul(normal((2, 33, 130), F32), normal((2, 130, 5), F32)),
    "float32-highest": lambda *_: dense(40, 48, 72, F32, precision="highest"),
    "ragged": lambda *_: products.ragged(normal((150, 40)), normal((5, 40, 72)), [0, 70, 1, 0, 64]),
    "ragged-offset": lambda *_: products.ragged(normal((150, 40)), normal((2, 40, 72)), [3, 0, 70, 1, 64], 2),
    "ragged-int8": lambda *_: products.ragged(
        normal((90, 96)), pk.quantize(normal((3, 96, 40), F32), "int8", (1, 32, 16)), [20, 0, 61]
    ),
    "gate-fn": lambda *_: products.gated(*gated((2, 9, 256), 72).arguments, gate_fn=products.clamped_gate),
    "zero-points": lambda *_: products.matmul(normal((8, 96)), asymmetric((96, 40), "uint4", (32, 1))),
}
FORWARD = {
    "one-element": lambda *_: dense(1, 1, 1),
    "no-k": sides((4, 0), (0, 4)),
    "no-rows": sides((0, 8), (8, 8)),
    "vector-lhs": sides((64,), (64, 33)),
    "vector-rhs": sides((2, 4), (4,)),
    "outer-product": sides((33, 1), (1, 5)),
    "float32": lambda *_: dense(40, 48, 72, F32),
    "float32-result": lambda *_: dense(33, 32, 64, preferred_element_type=F32),
    "arctan": lambda *_: dense(8, 40, 96, activation=jnp.arctan),
    "int8-by-column": weights(5, "int8", (None, 1)),
    "int8-by-block": weights(20, "int8", (32, 16), k=90),
    "int8-by-24": weights(8, "int8", (24, 1)),
    "int4": weights(8, "int4", (32, 1)),
    "e4m3": weights(20, "float8_e4m3fn", (32, 8)),
    "e5m2": weights(20, "float8_e5m2", (32, 8)),
    "both-int8": lambda *_: products.matmul(
        quantized("int8", (1, 32), 20, 96), quantized("int8", (None, None))
    ),
    "lhs-zero-points": lambda *_: products.matmul(
        asymmetric((20, 96), "uint8", (1, None)), asymmetric((96, 40), "int8", (None, 1))
    ),
    "ragged-by-column": lambda *_: products.ragged(
        normal((40, 96)), pk.quantize(normal((4, 96, 40), F32), "float8_e4m3fn", (2, None, 1)), [9, 0, 20, 5]
    ),
    "ragged-both-e4m3": lambda *_: products.ragged(
        quantized("float8_e4m3fn", (1, 128), 150, 256),
        pk.quantize(normal((3, 256, 136), F32), "float8_e4m3fn", (1, 128, 128)),
        [3, 70, 66],
    ),
}
CASES = WITH_GRADIENTS | FORWARD
QUANTIZED = ("int8-by-column", "int8-by-block", "int8-by-24", "int4", "e4m3", "e5m2", "both-int8")
ZERO_POINTS = ("zero-points", "lhs-zero-points")
RAGGED = tuple(name for name in CASES if name.startswith("ragged"))

CORE = {
    None: {"gated", "gate-fn", "zero-points", "ragged-offset", "ragged-int8"},
    "xla": {"gated", "ragged-offset"},
    "hopper": {"ragged", "no-k", "no-rows"},
    "ampere": {"no-k", "int4"},
    "triton": {"epilogue", "gated-float16", "batched-transposed", "ragged", "float32-highest", "one-element",
               "float32", "float32-result", "int8-by-column", "int8-by-block", "both-int8"},
    "tpu": {"epilogue", "gated", "batched-float32", "transposed"},
}  # fmt: skip
REFUSALS = {
    "hopper": {"float32-highest": "TF32"},
    "triton": {"int4": "does not read int4", "int8-by-24": "a multiple of 16 elements along k",
               "arctan": "atan", **dict.fromkeys(("no-k", "no-rows"), "empty"),
               "zero-points": "does not read uint4", "lhs-zero-points": "does not read uint8"},
    "tpu": {"gated-float16": "not float16", "arctan": "atan", **dict.fromkeys(("no-k", "no-rows"), "empty"),
            **dict.fromkeys((*QUANTIZED, *ZERO_POINTS, *RAGGED), "neither quantized operands nor ragged")},
}  # fmt: skip
"""Any other refusal fails."""
ROUNDED_TO_TF32 = {("hopper", "float32"), ("hopper", "batched-float32")}
"""Plain JAX sets no bound for these on a CPU, where it has no TF32. `test_hopper.py` has their own."""


def _accepted():
    for implementation in (None, *IMPLEMENTATIONS):
        for name in CASES:
            if name not in REFUSALS.get(implementation, ()) and (implementation, name) not in ROUNDED_TO_TF32:
                yield named(implementation, name, slow=name not in CORE.get(implementation, ()))


@pytest.mark.parametrize(("implementation", "name"), list(_accepted()))
def test_accuracy(implementation, name):
    product, gradients = CASES[name](*SIZES.get(implementation, OTHER_SIZES)), name in WITH_GRADIENTS
    knobs = SMALL_TILES.get(implementation) if gradients else None
    config = knobs and dict.fromkeys(PASSES, knobs)
    assert_accurate(product, gradients=gradients, implementation=implementation, config=config)


@pytest.mark.parametrize(
    ("implementation", "name"),
    [named(each, name) for each in IMPLEMENTATIONS for name in REFUSALS.get(each, ())],
)
def test_refusals_say_why(implementation, name):
    product = CASES[name](*OTHER_SIZES)
    with pytest.raises(ValueError, match=REFUSALS[implementation][name]):
        jax.jit(functools.partial(product.ours, implementation=implementation)).lower(*product.arguments)


@pytest.mark.parametrize("implementation", [named(each, slow=each != "tpu") for each in IMPLEMENTATIONS])
def test_an_activation_may_close_over_a_scalar(implementation):
    a, b = (np.round(4 * normal(shape, F32)) for shape in ((8, 16), (16, 4)))  # TF32 holds them exactly.
    multiply = functools.partial(pk.matmul, a, b, implementation=implementation)
    found = jax.jit(lambda slope: multiply(activation=lambda x: x * slope))(3.0)
    np.testing.assert_array_equal(found, 3 * a @ b)


@pytest.mark.parametrize(
    "implementation",
    [
        named(each, slow=each not in ("triton", "xla"))
        for each in IMPLEMENTATIONS
        if "ragged" not in REFUSALS.get(each, ())
    ],
)
def test_nan_outside_a_group_stays_outside(implementation):
    lhs, rhs, sizes = normal((200, 72)), normal((3, 72, 40)), np.array([70, 0, 101])

    @jax.jit
    def run(lhs, rhs, cotangent):
        out, pull_back = jax.vjp(
            lambda *xs: pk.ragged_dot(*xs, sizes, implementation=implementation), lhs, rhs
        )
        return out, *pull_back(cotangent)

    def with_tail(value):
        arguments = lhs.copy(), rhs.copy(), normal((200, 40))
        arguments[0][171:] = arguments[1][1] = arguments[2][171:] = value
        return [np.asarray(x, F32) for x in run(*arguments)]

    results = with_tail(np.nan)
    np.testing.assert_equal(results, with_tail(0))
    assert all(np.isfinite(x).all() for x in results) and not results[0][171:].any()


@pytest.mark.parametrize("both", [False, True], ids=["weights", "both"])
@pytest.mark.parametrize(
    "implementation",
    [named(each, slow=each != "xla") for each in IMPLEMENTATIONS if "ragged" not in REFUSALS.get(each, ())],
)
def test_a_nan_scale_reaches_only_its_groups_rows(implementation, both):
    lhs, rhs, dtype = normal((40, 256)), normal((2, 256, 128)), "float8_e4m3fn" if both else "int8"
    lhs[30:] = rhs[1] = np.nan
    factors = pk.quantize(lhs, dtype, (1, None)) if both else lhs, pk.quantize(rhs, dtype, (1, None, 1))
    product = jax.jit(lambda *xs: pk.ragged_dot(*xs, np.array([20, 10]), implementation=implementation))
    out = np.asarray(product(*factors), F32)
    assert np.isfinite(out[:20]).all() and np.isnan(out[20:30]).all() and not out[30:].any()


@pytest.mark.parametrize("implementation", KERNELS)
def test_kernels_are_named_by_pass_and_kind(implementation):
    def step(x):
        y = pk.gated_matmul(x, x, x, implementation=implementation)
        return jax.vjp(lambda x: pk.matmul(x, y, implementation=implementation), x)[1](y)

    chip = registry.backends()[implementation].interpret_target
    text = lower_for(step, normal((64, 64)), chip=chip).as_text()
    assert "matmul_forward_gated" in text and "matmul_lhs_gradient" in text


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", ["hopper", "ampere"])
@pytest.mark.parametrize("columns", [32768, 32769])
def test_the_last_rows_of_a_result_past_two_to_the_31(implementation, columns):
    a, b = normal((65600, 64)), normal((64, columns), seed=1, scale=1 / 8)
    got = jax.jit(lambda a, b: pk.matmul(a, b, implementation=implementation)[-70:])(a, b)
    np.testing.assert_allclose(np.float32(got), np.float32(a[-70:]) @ np.float32(b), rtol=2**-8, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", ["hopper", "ampere"])
def test_a_batch_longer_than_a_grid_axis(implementation):
    product = products.matmul(normal((65537, 16, 16)), normal((65537, 16, 16), seed=1))
    assert_accurate(product, implementation=implementation)
