"""Quantized arrays, and what they mean as operands."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.core import quantized
from pallas_kernels.dispatch.recording import record
from tests.support import products
from tests.support.products import assert_accurate, normal

HALF_STEPS = {"float8_e4m3fn": 16 / 448, "float8_e5m2": 4096 / 57344, "int8": 0.5 / 127, "int4": 0.5 / 7,
              "float4_e2m1fn": 1 / 6, "uint8": 1 / 255, "uint4": 1 / 15}  # fmt: skip


@pytest.mark.parametrize("dtype", HALF_STEPS)
def test_round_trip_errs_by_half_a_step_of_each_block(dtype):
    x = normal((5, 20), np.float32) * np.float32(10.0) ** np.arange(-2, 3, dtype="f")[:, None]
    q = pk.quantize(x, dtype, (1, 8))
    assert (q.dtype, q.scale.shape, q.block_shape) == (jnp.dtype(dtype), (5, 3), (1, 8))
    error = np.abs(np.asarray(q.dequantize()) - x)
    for block in (slice(0, 8), slice(8, 16), slice(16, 20)):
        assert (error[:, block].max(1) <= 1.001 * HALF_STEPS[dtype] * np.abs(x[:, block]).max(1)).all()


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "int4", "uint4"])
def test_zeros_stay_zero_and_nan_stays_in_its_block(dtype):
    x = np.array([[0, 0], [np.nan, 1], [np.inf, 1], [-7, 0]], np.float32)
    want = [[0, 0], [np.nan] * 2, [np.nan] * 2, [-7, 0]]
    np.testing.assert_allclose(pk.quantize(x, dtype, (1, None)).dequantize(), want, rtol=1e-6)


@pytest.mark.parametrize(
    ("lhs_block", "rhs_block"),
    [(None, (8, 1)), (None, (None, 1)), ((1, 1, 16), None), ((None, None, None), (None, None)),
     ((1, 2, 8), (8, 8)), ((2, None, None), (16, 5))],
    ids=str,
)  # fmt: skip
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_product_equals_that_of_the_dequantized_operands(lhs_block, rhs_block, implementation):
    a, b = normal((3, 5, 20)), normal((20, 12))
    a, b = (
        pk.quantize(x, "float8_e4m3fn", block) if block else x
        for x, block in ((a, lhs_block), (b, rhs_block))
    )
    product = products.matmul(a, b, normal((12,)), activation=jax.nn.relu)
    assert_accurate(product, gradients=True, implementation=implementation)


@pytest.mark.parametrize("columns", [40, 41])
@pytest.mark.parametrize("dtype", ["int4", "float4_e2m1fn"])
def test_four_bit_weights_survive_a_transposing_pass(dtype, columns):
    """On an H200, XLA's fastest tiling of this one gave zeros for every other int4."""
    weights = pk.quantize(normal((40, columns)), dtype, (16, 1))
    assert_accurate(products.matmul(normal((3, 100, 40)), weights), implementation="xla")
    values = np.asarray(weights.values).astype(np.float32)
    want = values * np.repeat(weights.scale, 16, axis=0)[:40]
    np.testing.assert_array_equal(jax.jit(lambda w: w.dequantize().T)(weights), want.T)
    if dtype == "int4":  # What a GPU runs.
        np.testing.assert_array_equal(quantized._unpack_nibbles(weights.values), values)


def test_blocks_over_several_contracted_axes():
    weights = pk.quantize(normal((3, 6, 10)), "int8", (2, 4, 1))
    product = products.dot_general(normal((5, 3, 6)), weights, (((1, 2), (0, 1)), ((), ())))
    assert_accurate(product, gradients=True)


@pytest.mark.parametrize(
    "implementation",
    [products.named(x, slow=x not in (None, "xla")) for x in (None, *products.IMPLEMENTATIONS) if x != "tpu"],
)
@pytest.mark.parametrize(
    "options", [{"compute_dtype": "float32"}, {"compute_dtype": "float16"}, {"precision": "highest"}], ids=str
)
def test_two_quantized_operands_are_multiplied_as_the_options_ask(options, implementation):
    # The scale has 10 bits, which float16 and TF32 hold, and bfloat16 does not.
    scales = np.float32([[1 + 2**-9, -1]])
    a = pk.Quantized(np.ones((1, 64), np.int8), scales, (1, 32))
    b = pk.Quantized(np.ones((64, 1), np.int8), abs(scales.T), (32, 1))
    is_refused = implementation == "hopper" and "precision" in options
    with pytest.raises(ValueError, match="float32 as TF32") if is_refused else contextlib.nullcontext():
        got = pk.matmul(a, b, preferred_element_type="float32", implementation=implementation, **options)
        np.testing.assert_allclose(got, 32 * ((1 + 2**-9) ** 2 - 1), rtol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "block", "precision"),
    [("int8", 32, None), ("int8", None, "highest"), ("float8_e4m3fn", None, "highest")],
)
def test_two_quantized_operands_stay_so_by_default_and_where_nothing_is_rounded(dtype, block, precision):
    a = jax.eval_shape(lambda: pk.quantize(jnp.ones((64, 64)), dtype, (block, block)))
    (call,) = record(lambda a: pk.matmul(a, a, precision=precision), a)
    assert call.problem.inputs["lhs"].dtype == dtype


def test_result_has_the_other_operands_dtype():
    q = pk.quantize(normal((8, 8)), "int8", (None, 1))
    assert [pk.matmul(x, q).dtype for x in (normal((2, 8), "float16"), normal((2, 8), "float32"), q)] == [
        jnp.float16, jnp.float32, jnp.bfloat16,
    ]  # fmt: skip


@pytest.mark.parametrize("block", [(8, 1), (None, None)], ids=str)
def test_stacked_layers_can_be_mapped_and_scanned(block):
    x, weights = normal((4, 16), np.float32), normal((3, 16, 16), np.float32)
    stacked = jax.vmap(lambda w: pk.quantize(w, "int8", block))(weights)
    want = x @ np.asarray(stacked.dequantize())
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(jax.vmap(lambda w: pk.matmul(x, w))(stacked), want, atol=1e-5)
        np.testing.assert_allclose(jax.lax.map(lambda w: pk.matmul(x, w), stacked), want, atol=1e-5)


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_a_quantized_operand_refuses_a_gradient(implementation):
    def loss(w):
        quantized = pk.quantize(w, "int8", (None, 1))
        return pk.matmul(normal((2, 8), np.float32), quantized, implementation=implementation).sum()

    with pytest.raises(TypeError, match="not differentiable"):
        jax.grad(loss)(normal((8, 4), np.float32))


X = normal((4, 8))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pk.quantize(X, "float16", (1, 8)), TypeError, "dtype must be one of"),
        (lambda: pk.quantize(X, "fp8", (1, 8)), TypeError, "dtype must be one of"),
        (lambda: pk.quantize(pk.quantize(X, "int8", (1, 8)), "int4", (1, 8)), TypeError, "already Quantized"),
        (lambda: pk.matmul(X, X.T, bias=pk.quantize(X, "int8", (1, 8))), TypeError, "bias cannot be"),
        (lambda: pk.matmul(X.T, pk.Quantized(X.astype("i"), 1.0, (4, 8))), TypeError, "8 bits or fewer"),
        (lambda: pk.quantize(X.astype("int8"), "int8", (1, 8)), TypeError, "x must be floating"),
        (lambda: pk.quantize(X, "int8", (8,)), ValueError, "block_shape is"),
        (lambda: pk.quantize(X, "int8", (0, 8)), ValueError, "block_shape is"),
        (lambda: pk.quantize(X, "int8", 8), TypeError, "block_shape is"),
        (lambda: pk.Quantized(X, np.ones((4, 2), "f"), (1, 3)), ValueError, r"need one of shape \(4, 3\)"),
        (lambda: pk.Quantized(X, np.ones((4, 1), "i"), (1, 8)), TypeError, "scale must be floating"),
        (lambda: pk.matmul(X.T.astype("i"), pk.quantize(X, "int8", (1, 8))), TypeError, "16-bit or wider"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("implementation", "dtype", "block"),
    [
        ("hopper", "int8", (1, None)),
        pytest.param("hopper", "float8_e4m3fn", (1, 128), marks=pytest.mark.slow),
        pytest.param("ampere", "int8", (1, None), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_rows_outside_the_groups_give_zeros_whatever_their_scales(implementation, dtype, block):
    is_inside = (np.arange(16) >= 3) & (np.arange(16) < 12)
    lhs = pk.quantize(np.where(is_inside[:, None], normal((16, 256), np.float32), np.nan), dtype, block)
    rhs = pk.quantize(normal((2, 256, 64)), dtype, (1, None, 1))
    out = pk.ragged_dot(lhs, rhs, np.array([3, 5, 4]), group_offset=1, implementation=implementation)
    np.testing.assert_array_equal(np.float32(out).any(axis=1), is_inside)
    assert np.isfinite(np.float32(out)).all()
