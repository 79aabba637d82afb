"""Each kind of Ampere kernel: on the card if there is one, else in the interpreter or with `--emulate`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from tests.ops.matmul.builders import (
    E4M3,
    E5M2,
    FP4,
    NT,
    TN,
    TT,
    biased,
    case,
    few_rows,
    float8,
    fused,
    gated,
    integers,
    packed,
    plain,
    quantized_groups,
    ragged,
    shifted,
    stored,
    weights,
)
from tests.support import emulator, products
from tests.support.products import PASSES, assert_accurate, normal

F32, gpu = np.float32, pytest.mark.gpu


def tile(block_m, block_n, block_k, warps=4, **knobs):
    sides = {"block_m": block_m, "block_n": block_n, "block_k": block_k}
    return {**sides, "warps": warps, "splits": 1, "unpacks": False, **knobs}


unpacking = functools.partial(tile, unpacks=True)


def float32(m, n, k, numbers, precision):
    lhs, rhs = (normal(x.shape, F32) for x in stored(m, n, k, numbers).arguments)
    return products.dot_general(lhs, rhs, numbers, precision=precision)


def batch_of_weights():
    w = pk.quantize(normal((3, 72, 40)), "int8", (1, 32, 1))
    return products.matmul(pk.quantize(normal((3, 20, 72)), E4M3, (1, 1, None)), w, normal((3, 20, 40)))


def int4(w):
    return pk.quantize(w, "int4", (32, 1))


VARIANTS = {
    "square": (lambda: fused(200, 136, 200), tile(128, 128, 32, stages=3)),
    "whole-tiles": (lambda: fused(128, 256, 128), tile(128, 128, 64, stages=2)),
    "tall": (lambda: stored(264, 72, 104, TT), tile(256, 128, 32, 8)),
    "wide": (lambda: stored(72, 264, 104, NT), tile(128, 256, 32, 8)),
    "transposed": (lambda: stored(136, 40, 75, TN), tile(128, 32, 64)),
    "odd-sides": (lambda: fused(67, 99, 75, jax.nn.elu), tile(64, 32, 32)),
    "one-column": (lambda: fused(70, 1, 40), tile(64, 32, 32)),
    "raster-groups": (lambda: plain(83, 136, 40, "float16"), tile(16, 64, 32, band=4)),
    "gated": (lambda: gated(70, 136, 72), tile(128, 128, 32, 8)),
    "gated-split": (lambda: gated(5, 72, 400), tile(16, 32, 64, splits=3)),
    "empty-split": (lambda: biased(20, 72, 160), tile(32, 64, 32, splits=4, stages=5)),
    "groups-split": (lambda: ragged(150, 72, 330, [3, 0, 70, 64]), tile(32, 64, 32, splits=3)),
    "groups-empty-split": (lambda: ragged(20, 67, 160, [3, 0, 17]), tile(16, 64, 32, splits=4)),
    "few-rows-transposed": (lambda: stored(8, 136, 200, TT), tile(16, 128, 128)),
    "int4": (lambda: packed(13, 288, 640, "int4", 128), unpacking(16, 256, 128, splits=2)),
    "int4-short-steps": (lambda: packed(40, 130, 200, "int4", 96), unpacking(32, 128, 64)),
    "int4-by-column": (lambda: packed(70, 136, 96, "int4", None), unpacking(128, 128, 32)),
    "int4-gated": (lambda: gated(4, 160, 192, int4), unpacking(16, 128, 64)),
    "fp4-by-16": (lambda: packed(9, 136, 100, FP4, 16), unpacking(64, 256, 64, 8)),
    "fp4-k-minor": (lambda: packed(9, 72, 300, FP4, 32, k_minor=True), unpacking(16, 64, 256)),
    "int8-float16": (lambda: packed(20, 72, 200, "int8", 64, activations="float16"), unpacking(32, 64, 128)),
    "int8-float32": (lambda: packed(20, 72, 100, "int8", 32, activations=F32), unpacking(32, 64, 32)),
    "uint4": (lambda: shifted(13, 288, 400, "uint4", 128), unpacking(16, 256, 128, splits=2)),
    "uint4-tall": (lambda: shifted(70, 136, 96, "uint4", 32), unpacking(64, 128, 32)),
    "uint4-fractions": (lambda: shifted(9, 72, 300, "uint4", 32, "float32", True), unpacking(16, 64, 128)),
    "uint4-k-minor": (lambda: shifted(40, 72, 200, "uint4", None, "uint4", True), unpacking(32, 64, 64)),
    "uint4-gated": (
        lambda: gated(4, 160, 192, lambda w: pk.quantize(w, "uint4", (32, 1))),
        unpacking(16, 128, 64),
    ),
    "uint8": (lambda: shifted(20, 72, 200, "uint8", 64), unpacking(32, 64, 128)),
    "integers": (lambda: integers(136, 136, 300), tile(128, 128, 64)),
    "integers-transposed": (lambda: integers(9, 72, 520, TN), tile(16, 64, 128, splits=2)),
    "groups-uint4": (lambda: quantized_groups(40, 160, 96, "uint4", (1, 32, 1)), unpacking(16, 128, 64)),
    "groups-fp4": (lambda: quantized_groups(40, 160, 96, FP4, (2, 16, 1)), unpacking(16, 128, 64)),
    "groups-integers": (
        lambda: quantized_groups(70, 72, 144, "int8", (1, None, 1), (1, None)),
        tile(32, 64, 64),
    ),
    "groups-in-use": (lambda: few_rows(E4M3, (2, 128, 128)), unpacking(16, 128, 64)),
    "groups-in-use-ahead": (lambda: few_rows("int4", (1, None, 1)), tile(16, 64, 64)),
    "e4m3-blocks": (lambda: float8(20, 136, 272, (1, 128), (128, 128)), unpacking(32, 128, 64)),
    "e5m2-rows": (lambda: float8(72, 72, 144, (1, None), (1, None), E5M2), unpacking(64, 64, 64)),
    "widened-ahead": (lambda: float8(72, 72, 144, (1, None), (None, None)), tile(64, 64, 64, splits=2)),
    "dequantized-ahead": (lambda: packed(70, 136, 200, "int4", 40), {}),
    "batch-of-weights": (batch_of_weights, unpacking(32, 64, 32)),
    "tf32": (lambda: plain(136, 72, 50, F32), tile(128, 64, 16)),
    "tf32-k-minor": (lambda: float32(70, 72, 50, NT, None), tile(64, 64, 32)),
    "tf32-transposed": (lambda: float32(70, 72, 50, TN, None), tile(64, 64, 32)),
    "highest-in-runs": (lambda: float32(20, 40, 700, NT, "highest"), tile(32, 64, 32, splits=2)),
    "highest-transposed": (lambda: float32(70, 72, 50, TT, "highest"), tile(128, 128, 16, 8)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_each_kind_of_kernel(name):
    build, knobs = VARIANTS[name]
    assert_accurate(build(), implementation="ampere", config={"forward": knobs})


@pytest.mark.cuda_plugin
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the emulator runs on a CPU")
@pytest.mark.parametrize("name", ["square", "int4", "groups-split"])
def test_a_sample_of_their_ptx(name):
    with emulator.emulating("A100"):
        test_each_kind_of_kernel(name)


def ragged_float32():
    return products.ragged(normal((90, 24), F32), normal((3, 24, 40), F32), [3, 0, 70], precision="highest")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "knobs"),
    [
        case("ragged", lambda: ragged(150, 67, 45, [3, 0, 70, 64]), tile(128, 128, 32)),
        case("ragged-few-rows", lambda: ragged(20, 72, 40, [3, 0, 17]), tile(16, 128, 64)),
        case("ragged-float32", ragged_float32, {}),
        case("frozen-weights", lambda: packed(16, 128, 256, "int4", 128), {}),
        case("many-waves", lambda: fused(4100, 2104, 520), {}, gpu),
        case("ragged-waves", lambda: ragged(2999, 1027, 264, [1000, 0, 1300, 699]), {}, gpu),
    ],
)
def test_gradients_run_the_same_kernel(build, knobs):
    assert_accurate(build(), gradients=True, implementation="ampere", config=dict.fromkeys(PASSES, knobs))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "bits"),
    {"BF16_BF16_F32": 8, "TF32_TF32_F32": 11, "BF16_BF16_F32_X3": 16, "highest": 22}.items(),
)
def test_float32_follows_its_precision(precision, bits):
    a, b = normal((40, 100), F32), normal((100, 24), F32)
    found = pk.matmul(a, b, precision=precision, implementation="ampere")
    truth = np.float64(a) @ b
    assert 2.0 ** -(bits + 4) < np.linalg.norm(found - truth) / np.linalg.norm(truth) < 2.0**-bits


@pytest.mark.slow
def test_a_batch_of_ragged_products_has_sizes_of_its_own():
    lhs, rhs = np.round(normal((2, 20, 16))), np.round(normal((3, 16, 8)))
    sizes = np.array([[3, 0, 17], [9, 9, 0]], np.int32)
    found, expected = (
        jax.vmap(functools.partial(pk.ragged_dot, implementation=name), (0, None, 0))(lhs, rhs, sizes)
        for name in ("ampere", "xla")
    )
    np.testing.assert_array_equal(F32(found), F32(expected))


@gpu
@pytest.mark.parametrize("splits", [1, 32])
def test_results_repeat_bit_for_bit(splits):
    a, b = jnp.asarray(normal((200, 8192))), jnp.asarray(weights(8192, 512))
    knobs = {"forward": tile(128, 128, 32, splits=splits)}
    multiply = jax.jit(functools.partial(pk.matmul, implementation="ampere", config=knobs))
    assert len({np.asarray(multiply(a, b)).tobytes() for _ in range(300)}) == 1
