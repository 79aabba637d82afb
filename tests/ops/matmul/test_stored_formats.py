"""Checkpoints' packed arrays as `Quantized`, and a `Quantized` cut, turned and held by a Flax layer.

The packers here follow each format's own writer: AutoGPTQ and GPTQModel, AutoAWQ, gpt-oss and NVIDIA's
Model Optimizer. They go from codes to words, where the package goes back.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.core import quantized
from tests.support.products import normal

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def codes(shape, bits=4):
    return np.random.default_rng([bits, *shape]).integers(2**bits, size=shape, dtype=np.uint32)


def words(fields, bits=4, order=None):
    """Field i of a word holds its column `order[i]`."""
    runs = fields.reshape(*fields.shape[:-1], -1, 32 // bits)
    shifted = [runs[..., column] << bits * i for i, column in enumerate(order or range(32 // bits))]
    return np.bitwise_or.reduce(shifted).view(np.int32)


def pairs(fields):
    return (fields[..., 1::2] << 4 | fields[..., ::2]).astype(np.uint8)


def gptq(g_idx, bits=4, offset=1):
    """The stored arrays, and the weight that they stand for."""
    values, zeros, scales = codes((len(g_idx), 24), bits), codes((3, 24), bits), normal((3, 24), np.float16)
    zeros[0, :2] = 0, 2**bits - 1
    stored = words(values.T, bits).T, words((zeros - offset) % 2**bits, bits), scales, g_idx
    return stored, (np.float32(values) - np.float32(zeros[g_idx])) * scales[g_idx]


@pytest.mark.parametrize(("bits", "name", "offset"), [(4, "gptq", 1), (4, "gptq_v2", 0), (8, "gptq", 1)])
def test_gptq(bits, name, offset):
    stored, want = gptq(np.arange(80) // 32, bits, offset)
    weight = pk.Quantized.from_gptq(*stored, bits=bits, checkpoint_format=name)
    assert (weight.dtype.name, weight.block_shape) == (f"uint{bits}", (32, 1))
    np.testing.assert_array_equal(weight.dequantize(), want)


def test_gptq_in_activation_order_is_sorted_only_on_request():
    g_idx = np.random.default_rng(0).permutation(80) // 32
    stored, want = gptq(g_idx)
    with pytest.raises(ValueError, match="desc_act"):
        pk.Quantized.from_gptq(*stored)
    weight = pk.Quantized.from_gptq(*stored, sort_rows=True)
    np.testing.assert_array_equal(weight.dequantize(), want[np.argsort(g_idx, kind="stable")])


def test_awq():
    values, zeros, scales = codes((2, 64, 24)), codes((2, 4, 24)), normal((2, 4, 24), np.float16)
    stored = (words(x, order=[0, 2, 4, 6, 1, 3, 5, 7]) for x in (values, zeros))
    want = (np.float32(values) - np.float32(zeros).repeat(16, 1)) * scales.repeat(16, 1)
    np.testing.assert_array_equal(jax.jit(pk.Quantized.from_awq)(*stored, scales).dequantize(), want)


@pytest.mark.quick
@pytest.mark.parametrize("shape", [(2, 6, 3, 16), (2, 6, 48)], ids=str)
def test_mxfp4(shape):
    values, exponents = codes((2, 6, 96)), (codes((2, 6, 3)) + 115).astype(np.uint8)
    want = np.ldexp(E2M1[values], exponents.astype(int).repeat(32, -1) - 127)
    weight = pk.Quantized.from_mxfp4(pairs(values).reshape(shape), exponents)
    np.testing.assert_array_equal(weight.dequantize(), want.mT)


@pytest.mark.parametrize("overall", [np.float32(3e-4), np.float32([3e-4, 7e-5])], ids=["one", "each"])
def test_nvfp4(overall):
    values, scales = codes((2, 6, 48)), abs(normal((2, 6, 3), "float8_e4m3fn", scale=50))
    want = np.float32(E2M1[values]) * (np.float32(scales) * overall.reshape(-1, 1, 1)).repeat(16, -1)
    weight = pk.Quantized.from_nvfp4(pairs(values), scales, overall)
    np.testing.assert_array_equal(weight.dequantize(), want.mT)


def with_zero_points(shape=(3, 20, 12), block=(1, 8, 4)):
    counts = quantized.count_blocks(shape, block)
    values, zeros = (x.astype(jnp.uint4) for x in (codes(shape), codes(counts)))
    return pk.Quantized(values, normal(counts, np.float32), block, zeros)


def test_a_gpus_way_to_widen_uint4():
    values = codes((5, 7))
    np.testing.assert_array_equal(quantized._unpack_nibbles(jnp.asarray(values.astype(jnp.uint4))), values)


@pytest.mark.parametrize(
    "index",
    [np.s_[-1], np.s_[1:, 8:19], np.s_[..., 1::2], np.s_[:, 17], np.s_[None, 0, 14:9:-1], np.s_[[2, 0]],
     np.s_[:, np.array([[19, -20, 9]])], np.s_[:, 3:3], np.s_[0, -3, 5]],
    ids=str,
)  # fmt: skip
def test_indexing_commutes_with_dequantizing(index):
    q = with_zero_points()
    found = jax.jit(lambda q: q[index].dequantize())(q)
    np.testing.assert_array_equal(found, np.asarray(q.dequantize())[index], strict=True)


def test_a_traced_index_transposing_and_scanning():
    q = with_zero_points()
    want = np.asarray(q.dequantize())
    np.testing.assert_array_equal(jax.jit(lambda i: q[:, i].dequantize())(-9), want[:, -9])
    np.testing.assert_array_equal(q.transpose(1, 2, 0).dequantize(), want.transpose(1, 2, 0))
    np.testing.assert_array_equal(q.mT.dequantize(), want.mT)
    even = with_zero_points((3, 20, 16))  # On a GPU, XLA scans only whole bytes of 4-bit arrays.
    np.testing.assert_array_equal(jax.lax.map(lambda w: w.T.dequantize(), even), even.dequantize().mT)


def test_without_a_zero_point_it_has_two_children():
    assert len(jax.tree.structure(pk.quantize(normal((4, 4)), "int8", (1, 4))).children()) == 2


def test_attention_refuses_a_zero_point():
    cache = pk.Quantized(np.ones((1, 8, 1, 16), np.int8), 0.5, (None,) * 4, zero_point=3)
    with pytest.raises(TypeError, match="zero_point"):
        pk.flash_attention(normal((1, 1, 1, 16)), cache, cache)


STORED, BYTES = gptq(np.arange(80) // 32)[0], np.zeros((4, 16), np.uint8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: with_zero_points()[:, 4:], IndexError, "blocks of 8"),
        (lambda: with_zero_points()[3], IndexError, "outside axis 0"),
        (lambda: with_zero_points()[0, 0, 0, 0], IndexError, "with 3 axes"),
        (lambda: with_zero_points()[0, :, [1]], IndexError, "two steps"),
        (lambda: with_zero_points()[np.ones(3, bool)], TypeError, "not by bool"),
        (lambda: pk.Quantized(BYTES, np.ones((4, 1)), (1, 16), BYTES), ValueError, "must have scale's"),
        (lambda: pk.Quantized(BYTES, 1.0, (4, 16), True), TypeError, "integers or floats"),
        (lambda: pk.Quantized.from_gptq(*STORED, bits=8), ValueError, "40 rows of 8 bits"),
        (lambda: pk.Quantized.from_gptq(*STORED, bits=3), ValueError, "4 or 8"),
        (lambda: pk.Quantized.from_gptq(*STORED, checkpoint_format="marlin"), ValueError, "gptq_v2"),
        (lambda: pk.Quantized.from_gptq(*STORED[:3], np.arange(80) % 3 // 2 * 2), ValueError, "equally"),
        (lambda: pk.Quantized.from_awq(*STORED[:3]), ValueError, "do not divide"),
        (lambda: pk.Quantized.from_awq(BYTES, *STORED[1:3]), TypeError, "32-bit integers"),
        (lambda: pk.Quantized.from_mxfp4(BYTES, np.ones((4, 1), "f")), TypeError, "e8m0"),
        (lambda: pk.Quantized.from_nvfp4(BYTES, BYTES[:, :1], 1.0), ValueError, "need one of shape"),
        (lambda: pk.Quantized.from_nvfp4(BYTES, BYTES[:, :2], np.ones(4)), ValueError, "for each matrix"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
