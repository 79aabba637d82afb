"""What is particular to the Hopper kernels: their schedules, their configs and their machine code."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pallas_kernels as pk
from pallas_kernels.dispatch.recording import record
from pallas_kernels.ops.attention import softmax
from pallas_kernels.ops.attention.hopper.schedule import Schedule
from pallas_kernels.ops.attention.plan import Plan
from tests.ops.attention.harness import Case, inputs
from tests.support import offline

AXES = ("batch", "head", "tile")
sizes = st.fixed_dictionaries(dict.fromkeys(AXES, st.integers(1, 6)))


def places(schedule):
    indices = np.arange(schedule.tile_count, dtype=np.int32)
    place = jax.jit(schedule.place)(indices)
    return np.stack([place[axis] for axis in AXES], axis=1)


@settings(max_examples=25)
@given(sizes, st.integers(1, 9), st.integers(1, 40), st.sampled_from(["head", "batch"]))
def test_every_tile_gets_one_index(sizes, cores, heads_at_once, minor):
    schedule = Schedule.cached(sizes, cores, heads_at_once, minor=minor, by_cost=True)
    assert sorted(map(tuple, places(schedule))) == list(np.ndindex(*(sizes[axis] for axis in AXES)))
    assert schedule.blocks == min(cores, math.prod(sizes.values()))


@settings(max_examples=25)
@given(sizes, st.integers(1, 9), st.sets(st.sampled_from(AXES)))
def test_tiles_that_add_to_one_sum_share_a_block(sizes, cores, shared):
    schedule = Schedule.serial(sizes, cores, tuple(shared))
    assert schedule.blocks <= cores and not schedule.counter()
    found, owners = places(schedule), {}
    assert len(np.unique(found, axis=0)) == math.prod(sizes.values())
    for index, place in enumerate(found):
        target = tuple(index for axis, index in zip(AXES, place, strict=True) if axis not in shared)
        assert owners.setdefault(target, index % schedule.blocks) == index % schedule.blocks


@settings(max_examples=15)
@given(sizes, st.integers(1, 6), st.integers(1, 40), st.sampled_from(["head", "batch"]))
def test_slices_of_the_sums_meet_the_heads_in_the_order_of_the_tiles(sizes, slices, heads_at_once, minor):
    """Or a tile could wait for a slice that is held back until later tiles have been drawn."""

    def groups(schedule):
        heads = places(schedule)[:, :2].reshape(-1, schedule.group_tiles, 2)
        return [set(map(tuple, group)) for group in heads]

    schedule = Schedule.cached(sizes, 4, heads_at_once, minor=minor, by_cost=True)
    assert groups(schedule.with_tiles(slices)) == groups(schedule)
    assert sum(map(len, groups(schedule))) == sizes["batch"] * sizes["head"]


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"queries": 70, "keys": 270, "dim": 72, "heads": 2, "kv_heads": 1}, {}),
        pytest.param(
            {"queries": 130, "keys": 256, "dim": 128}, {"return_residual": True}, marks=pytest.mark.slow
        ),
        pytest.param({"queries": 40, "keys": 100, "dim": 128, "value_dim": 64}, {}, marks=pytest.mark.slow),
    ],
    ids=["groups", "two tiles", "one tile"],
)
def test_a_block_carries_dq_through_the_tiles_of_its_heads(monkeypatch, shape, options):
    """Two blocks share three heads or more, so one parks its sums where another head's were."""
    by_heads = Schedule.by_heads
    monkeypatch.setattr(Schedule, "by_heads", lambda sizes, cores: by_heads(sizes, 2))
    case = Case(inputs(3, **{"heads": 1} | shape) | options)
    case.check("hopper", config={"backward": {"carries_dq": True, "group_splits": 1}})


@pytest.mark.parametrize("as_array", [np.asarray, jnp.asarray])
def test_long_tiles_go_first(as_array):
    visits = np.zeros((1, 1, 4, 5), np.int32)
    visits[..., 0] = [2, 7, 2, 5]
    schedule = Schedule.cached({"batch": 1, "head": 1, "tile": 4}, 2, 1, minor="head", by_cost=True)
    rows = schedule.tables(Plan(as_array(visits), None))["visits"][0, 0]
    assert rows[:, :2].tolist() == [[1, 7], [3, 5], [0, 2], [2, 2]]


def training_step(tokens=2048, heads=8, kv_heads=2, dim=128, value_dim=None, arrays=(), **options):
    """A function that runs both passes, and its abstract arguments."""

    def loss(q, k, v, floats, others):
        return pk.flash_attention(q, k, v, **floats, **others, **options).astype(jnp.float32).sum()

    shapes = [(2, tokens, heads, dim), (2, tokens, kv_heads, dim), (2, tokens, kv_heads, value_dim or dim)]
    specs = {name: jax.ShapeDtypeStruct(*spec) for name, spec in dict(arrays).items()}
    floats = {name: x for name, x in specs.items() if jnp.issubdtype(x.dtype, jnp.floating)}
    others = {name: x for name, x in specs.items() if name not in floats}
    main = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    return jax.value_and_grad(loss, (0, 1, 2, 3)), *main, floats, others


LENGTHS = {"key_value_seq_lengths": ((2,), "int32"), "query_seq_lengths": ((2,), "int32")}
COMPILED = {
    "causal": pytest.param({"is_causal": True}, marks=pytest.mark.quick),
    "ragged narrow heads": pytest.param({"tokens": 577, "dim": 64}, marks=pytest.mark.slow),
    "wide heads with a cap": pytest.param(
        {"dim": 256, "is_causal": True, "logits_soft_cap": 50.0}, marks=pytest.mark.slow
    ),
    "bias": pytest.param(
        {"dim": 64, "arrays": {"bias": ((1, 8, 2048, 2048), "bfloat16")}}, marks=pytest.mark.slow
    ),
    "packed with sinks": pytest.param(
        {
            "dim": 72,
            "local_window_size": (127, 0),
            "arrays": {"segment_ids": ((2, 2048), "int32"), "sinks": ((8,), "float32")},
        },
        marks=pytest.mark.slow,
    ),
    "unequal widths": pytest.param({"dim": 192, "value_dim": 128, "arrays": LENGTHS}, marks=pytest.mark.slow),
    "mask, reproducible": pytest.param(
        {"reproducible": True, "arrays": {"mask": ((2, 1, 2048, 2048), "bool")}}, marks=pytest.mark.slow
    ),
    "mods": pytest.param(
        {
            "score_mod": lambda score, b, h, q, k: score + (k - q).astype(jnp.float32) / 16,
            "mask_mod": lambda b, h, q, k: jnp.abs(q // 64 - k // 64) < 3,
        },
        marks=pytest.mark.slow,
    ),
}


@pytest.mark.cuda_plugin
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a real card compiles them in the other tests")
@pytest.mark.parametrize("case", COMPILED.values(), ids=COMPILED)
def test_default_kernels_keep_their_products_asynchronous(case):
    report = offline.compile_for_gpu(*training_step(**case))
    assert len(report.registers) >= 2 and set(report.targets) == {"sm_90a"}
    assert not report.serialized
    assert max(report.spill_bytes) <= 160


def choices(**case):
    with offline.pretending("H100"):
        return record(*training_step(**case))


@settings(max_examples=12)
@given(
    st.integers(17, 3000),
    st.integers(1, 256),
    st.integers(1, 256),
    st.sampled_from([None, "bfloat16", "float32"]),
    st.booleans(),
)
def test_every_head_dim_up_to_256_has_a_config(tokens, dim, value_dim, bias, reproducible):
    arrays = {"bias": ((1, 8, tokens, tokens), bias)} if bias else {}
    found = choices(tokens=tokens, dim=dim, value_dim=value_dim, arrays=arrays, reproducible=reproducible)
    assert [choice.kernel.implementation for choice in found] == ["hopper", "hopper"]


@pytest.mark.parametrize("bias_dtype", [pytest.param("float32", marks=pytest.mark.slow), "float64"])
@pytest.mark.parametrize("reproducible", [False, True])
def test_the_kernels_lower_in_x64_mode(reproducible, bias_dtype):
    arrays = LENGTHS | {"mask": ((2, 1, 300, 300), "bool"), "bias": ((1, 8, 1, 300), bias_dtype)}
    step = training_step(300, dim=64, arrays=arrays, is_causal=True, reproducible=reproducible)
    with jax.enable_x64():
        assert offline.lower_for(*step).as_text().count("mosaic_gpu_v2") == 2 + reproducible


@pytest.mark.quick
def test_rows_whose_sums_move_to_float32_lower():
    """The interpreter takes a store to global memory that JAX 0.12's lowering refuses."""
    step, *arguments = training_step(8192, dim=64)
    forward = offline.lower_for(lambda *arguments: step(*arguments)[0], *arguments)
    assert softmax.keys_between_promotions(choices(tokens=8192, dim=64)[0].problem)
    assert offline.mosaic_kernels(forward)


@pytest.mark.quick
def test_a_nonlinear_score_mod_stays_on_the_kernel_under_a_mesh():
    found = choices(score_mod=lambda score, b, h, q, k: score * jax.nn.sigmoid(score) / (1.0 + score**2))
    assert [choice.kernel.implementation for choice in found] == ["hopper", "hopper"]


def test_float16_gradients_with_a_traced_scale_go_to_a_kernel_that_cannot_overflow(caplog):
    def loss(x, scale):
        return pk.flash_attention(x, x, x, scale=scale).sum()

    x = jax.ShapeDtypeStruct((1, 256, 2, 64), jnp.float16)
    with offline.pretending("H100"):
        calls = pk.explain(jax.value_and_grad(loss), x, jax.ShapeDtypeStruct((), jnp.float32))
    assert [call.implementation for call in calls] == ["ampere", "ampere"]
    assert "pass scale as a Python number" in caplog.text


def test_few_key_heads_are_shared_out_to_fill_the_chip():
    backward = choices(heads=64, kv_heads=1, is_causal=True)[1]
    assert backward.config.group_splits * 2 * (2048 // 128) >= backward.chip.cores
