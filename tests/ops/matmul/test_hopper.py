"""Each kind of Hopper kernel: on the card if there is one, else in the interpreter, which looks for races."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.dispatch.recording import record
from pallas_kernels.ops.matmul.hopper.plan import HopperConfig, Plan
from pallas_kernels.ops.matmul.mosaic import driver, operands
from tests.ops.matmul.abstract import array
from tests.ops.matmul.builders import (
    E4M3,
    E5M2,
    FP4,
    NT,
    TN,
    TT,
    biased,
    case,
    fast_float8,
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
from tests.support.products import PASSES, assert_accurate, normal
from tests.support.products import hopper_tile as tile


def unpacking(block_m, consumers=2, **knobs):
    return tile(block_m, 128, consumers, unpacks=True, **knobs)


def swapping(block_n, consumers=2, **knobs):
    """Its height is the cost model's choice."""
    return {
        name: x for name, x in tile(0, block_n, consumers, swaps=True, **knobs).items() if name != "block_m"
    }


gpu, slow, quick = pytest.mark.gpu, pytest.mark.slow, pytest.mark.quick
VARIANTS = [
    case("cooperative", lambda: plain(300, 264, 328), tile(128, 128, defers_stores=True), quick),
    case("ping-pong", lambda: fused(300, 136, 200), tile(128, 64, ping_pong=True)),
    case("cluster-transposed", lambda: stored(136, 72, 72, TT), tile(64, 64, 1, cluster_m=2)),
    case("odd-sides", lambda: fused(67, 99, 75, jax.nn.elu), tile(64, 32, 1)),
    case("gated-split", lambda: gated(5, 72, 400), tile(64, 64, 1, splits=2)),
    case("float8-blocks", lambda: float8(136, 136, 272, (1, 128), (128, 128)), tile(64, 128, 1)),
    case("float8-rows", lambda: float8(72, 72, 144, (1, None), (1, None), E5M2), tile(64, 64, 1)),
    case("int4", lambda: packed(13, 160, 640, "int4", 128), unpacking(16)),
    case("swapped", lambda: biased(150, 264, 136), swapping(256, defers_stores=True), quick),
    case("pinned-height", lambda: biased(37, 136, 328), tile(104, 128, swaps=True, stages=2, band=4)),
    case("pinned-waves", lambda: plain(5000, 2104, 520), tile(224, 128, swaps=True, stages=3), gpu),
    case("pinned-splits", lambda: plain(2100, 2104, 520), tile(128, 128, splits=3, stages=3), gpu),
    case("two-stages", lambda: plain(4100, 2104, 520), tile(128, 128, defers_stores=True, stages=2), gpu),
    case("two-stages-in-turn", lambda: plain(4100, 2104, 520), tile(128, 64, ping_pong=True, stages=2), gpu),
    case("swapped-odd-sides", lambda: stored(67, 99, 75, NT), swapping(64, 1, cluster_m=2), slow),
    case("swapped-waves", lambda: biased(4917, 2104, 520), swapping(128, ping_pong=True, cluster_m=2), gpu),
    case("swapped-three", lambda: plain(1794, 4672, 200, "float16"), swapping(192, 3), gpu),
    case("swapped-gated", lambda: gated(150, 200, 136), swapping(128), slow),
    case("swapped-gated-waves", lambda: gated(2100, 1096, 264), swapping(64, ping_pong=True), gpu),
    case("swapped-float8", lambda: fast_float8(150, 136, 272, (1, None)), swapping(128), slow),
    case("swapped-one-row", lambda: biased(1, 520, 328), swapping(128), slow),
    case("wide", lambda: plain(1000, 2056, 520), tile(128, 256, cluster_m=2, defers_stores=True), gpu),
    case("many-rounds", lambda: fused(4100, 2104, 136), tile(128, 192, ping_pong=True, cluster_n=2), gpu),
    case("part-chunk-at-the-edge", lambda: plain(300, 104, 200), tile(128, 96, cluster_m=2), gpu),
    case("part-chunk-past-the-edge", lambda: plain(70, 24, 200), tile(64, 32, 1, cluster_n=2), gpu),
    case("many-deferred", lambda: plain(4100, 2099, 72), tile(128, 128, defers_stores=True), gpu),
    case("tall", lambda: stored(600, 264, 200, TN), tile(256, 192, cluster_n=2), slow),
    case("part-chunk", lambda: plain(300, 520, 200, "float16"), tile(128, 208, ping_pong=True), slow),
    case("both-edges", lambda: stored(131, 137, 72, NT), tile(64, 64, 1, cluster_n=2), slow),
    case("part-chunk-nt", lambda: stored(300, 520, 200, NT), tile(128, 160, cluster_m=2), slow),
    case("three", lambda: fused(400, 264, 200, preferred_element_type="float32"), tile(192, 128, 3), slow),
    case(
        "exact-gelu", lambda: fused(99, 136, 72, functools.partial(jax.nn.gelu, approximate=False)), {}, slow
    ),
    case("no-lowering", lambda: fused(99, 136, 72, jnp.arctan), {}, slow),
    case("gated", lambda: gated(300, 264, 200), tile(128, 128, cluster_m=2, defers_stores=True), slow),
    case("float8-tensor", lambda: fast_float8(300, 264, 400, (None, None)), tile(128, 256), slow),
    case(
        "float8-tall", lambda: float8(600, 264, 400, (1, 128), (128, 128)), tile(256, 128, cluster_n=2), slow
    ),
    case("float8-columns", lambda: float8(300, 264, 520, (1, 256), (1, 128)), tile(128, 128), slow),
    case("float8-highest", lambda: float8(99, 72, 400, (1, None), (1, None), precision="highest"), {}, slow),
    case("int4-k-minor", lambda: packed(1, 264, 1056, "int4", 32, k_minor=True), unpacking(8), slow),
    case(
        "int4-float16",
        lambda: packed(70, 300, 640, "int4", 64, activations="float16"),
        unpacking(64, 1),
        slow,
    ),
    case("fp4-split", lambda: packed(12, 288, 2100, FP4, 32), unpacking(16, splits=2), slow),
    case("fp4-k-minor", lambda: packed(9, 136, 640, FP4, 128, True, "float16"), unpacking(16, 1), slow),
    case("int8", lambda: packed(16, 272, 400, "int8", None), unpacking(16), slow),
    case("int8-k-minor", lambda: packed(16, 136, 528, "int8", 256, k_minor=True), unpacking(32), slow),
    case("e4m3-weights", lambda: packed(3, 272, 400, E4M3, 128), unpacking(8), slow),
    case("e5m2-weights", lambda: packed(3, 136, 400, E5M2, None, True, "float16"), unpacking(8, 1), slow),
    case(
        "int4-gated",
        lambda: gated(4, 288, 640, lambda w: pk.quantize(w, "int4", (128, 1))),
        unpacking(8),
        slow,
    ),
    case("uint4", lambda: shifted(13, 160, 640, "uint4", 128), unpacking(16), slow),
    case("uint4-fractions", lambda: shifted(5, 136, 288, "uint4", 32, "float32", True), unpacking(8), slow),
    case(
        "uint4-by-column", lambda: shifted(5, 160, 700, "uint4", None, "uint4"), unpacking(8, splits=1), slow
    ),
    case("uint8", lambda: shifted(5, 144, 300, "uint8", 64, activations="float16"), unpacking(8, 1), slow),
    case(
        "uint4-gated",
        lambda: gated(4, 160, 300, lambda w: pk.quantize(w, "uint4", (64, 1))),
        unpacking(8),
        slow,
    ),
    case("fp4-by-16", lambda: packed(12, 160, 528, FP4, 16), unpacking(16, scales_weights=True), slow),
    case(
        "fp4-scaled-float16",
        lambda: packed(9, 136, 320, FP4, 64, True, "float16"),
        unpacking(16, 1, scales_weights=True),
        slow,
    ),
    case("integers", lambda: integers(136, 72, 300), tile(128, 64), slow),
    case("integers-transposed", lambda: integers(70, 72, 520, TN), tile(64, 64, 1, splits=2), slow),
    case("integers-swapped", lambda: integers(40, 136, 300), swapping(128), slow),
    case("integers-waves", lambda: integers(2100, 2104, 2000), tile(128, 256, cluster_m=2), gpu),
    case("groups-split", lambda: ragged(150, 72, 330, [3, 0, 70, 64]), tile(64, 64, 1, splits=3)),
    case(
        "groups-split-waves",
        lambda: ragged(2999, 1027, 1100, [1000, 0, 1300, 600]),
        tile(128, 128, splits=8, defers_stores=True, cluster_m=2),
        gpu,
    ),
    case("float8-one-step", lambda: float8(136, 264, 120, (1, None), (1, None)), tile(128, 256), slow),
    case("float8-one-step-swapped", lambda: float8(40, 136, 11, (1, 128), (128, 128)), swapping(128), slow),
    case("half-sectors", lambda: fused(2100, 2104, 2056), {}, gpu),
    case("half-sectors-quantized", lambda: packed(200, 264, 264, "int8", 24, k_minor=True), {}, slow),
    case("groups-uint4", lambda: quantized_groups(24, 160, 288, "uint4", (1, 32, 1)), unpacking(8), slow),
    case("groups-fp4", lambda: quantized_groups(24, 160, 288, FP4, (1, 16, 1)), unpacking(8), slow),
    case("groups-int8", lambda: quantized_groups(24, 144, 96, "int8", (3, None, 1)), unpacking(16, 1), slow),
    case(
        "groups-float8",
        lambda: quantized_groups(270, 136, 272, E4M3, (1, 128, 128), (1, 128)),
        tile(64, 128, 1, cluster_m=2),
        slow,
    ),
    case(
        "groups-integers",
        lambda: quantized_groups(140, 72, 144, "int8", (1, None, 1), (1, None)),
        tile(64, 64, 1),
        slow,
    ),
    case("groups-in-use", lambda: few_rows(E4M3, (2, 128, 128)), unpacking(8), slow),
    case("groups-in-use-ahead", lambda: few_rows("uint4", (1, 24, 1)), {}, slow),
    case("groups-in-use-by-column", lambda: few_rows("int8", (1, None, 1)), unpacking(8), slow),
    case("dequantized-ahead", lambda: packed(200, 136, 200, "int4", 40), {}, slow),
]


@pytest.mark.parametrize(("build", "knobs"), VARIANTS)
def test_each_kind_of_kernel(build, knobs):
    assert_accurate(build(), implementation="hopper", config={"forward": knobs})


PING_PONG = dict.fromkeys(PASSES, tile(128, 64, ping_pong=True, cluster_n=2))
DEFERRING = dict.fromkeys(PASSES, tile(128, 128, defers_stores=True, cluster_m=2))
SWAPPING = dict.fromkeys(("forward", "lhs_gradient"), swapping(128))


@pytest.mark.parametrize(
    ("build", "config"),
    [
        case("fused", lambda: fused(301, 203, 99), None, slow),
        case(
            "ragged-ping-pong",
            lambda: ragged(3000, 1032, 1032, [0, 700, 1, 0, 1290, 513, 0]),
            PING_PONG,
            gpu,
        ),
        case("ragged-deferring", lambda: ragged(2999, 1027, 264, [1000, 0, 1300, 699]), DEFERRING, gpu),
        case("ragged-swapped", lambda: ragged(150, 72, 40, [3, 0, 70, 64]), SWAPPING, slow),
        case("ragged-swapped-waves", lambda: ragged(2999, 1027, 264, [1000, 0, 1300, 699]), SWAPPING, gpu),
        case("frozen-weights", lambda: packed(16, 256, 512, "int4", 128), None, slow),
    ],
)
def test_gradients_run_the_same_kernel(build, config):
    assert_accurate(build(), gradients=True, implementation="hopper", config=config)


@pytest.mark.parametrize(
    ("m", "n", "k", "rows"),
    [
        (8192, 4104, 4104, [4104, 4104]),
        (8192, 4099, 4099, [4160, 4160]),
        (8192, 4096, 19, [64, 4096]),
        (8192, 19, 4096, [4096, 64]),
        (256, 19, 4096, [4096, 32]),
    ],
)
def test_only_unaligned_rows_are_copied_and_then_to_whole_sectors(m, n, k, rows):
    (call,) = record(pk.matmul, array(m, k), array(k, n))
    plan = Plan(driver.launched(call.problem), HopperConfig(128, 128))
    prepared = jax.eval_shape(functools.partial(operands.prepare, plan), dict(plan.problem.inputs))
    assert [prepared[name].shape[-1] for name in ("lhs", "rhs")] == rows


def test_float32_is_rounded_to_tf32_and_not_cut():
    a, b = np.random.default_rng(0).uniform(size=(2, 64, 64)).astype(np.float32)
    error = np.asarray(pk.matmul(a, b, implementation="hopper")) / (a.astype("d") @ b.astype("d")) - 1
    # Each factor errs by up to 2**-11. Cutting off would make the mean -7e-4.
    assert np.abs(error).max() < 2**-11
    assert abs(error.mean()) < 2e-5


@pytest.mark.gpu
def test_splits_repeat_bit_for_bit():
    a, b = jnp.asarray(normal((48, 8192))), jnp.asarray(weights(8192, 512))
    knobs = {"forward": tile(64, 128, 1, splits=32)}
    multiply = jax.jit(functools.partial(pk.matmul, implementation="hopper", config=knobs))
    assert len({np.asarray(multiply(a, b)).tobytes() for _ in range(300)}) == 1
