import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import P

import pallas_kernels as pk
from pallas_kernels.ops.attention.ring.schedule import LAYOUTS, Ring, chunks_by_device
from tests.support.comparing import assert_close, normal, with_gradients
from tests.support.meshes import collectives, cpu_mesh, place
from tests.support.programs import kernel_calls

TOKENS = P("data", "model")
SHAPES = [(2, 32, 4, 8), (2, 32, 2, 8), (2, 32, 2, 16), (4,)]
SEGMENTS = np.repeat([[0, 1, 2, 0], [5, 5, 6, 7]], [3, 14, 10, 5], axis=1)


@given(
    devices=st.integers(1, 6),
    layout=st.sampled_from(LAYOUTS),
    halves=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    before=st.none() | st.integers(0, 20),
    after=st.none() | st.integers(0, 20),
)
def test_the_schedule_visits_each_visible_score_once(devices, layout, halves, before, after):
    ring = Ring(devices, layout, 2 * halves[0], 2 * halves[1], before, after)
    rows, columns = ring.queries // ring.chunks, ring.keys // ring.chunks
    places = chunks_by_device(layout, devices)

    def visible(queries, keys, offset):
        ahead = np.arange(keys)[None] - np.arange(queries)[:, None] - offset
        return (ahead >= (-99 if before is None else -before)) & (ahead <= (99 if after is None else after))

    visits, distance = np.zeros((devices * ring.queries, devices * ring.keys), int), 0
    for phase, step in [(each, step) for each in ring.phases() for step in each.table]:
        for device, row in enumerate(step):
            for meeting, (query_chunk, key_chunk, offset) in zip(phase.meetings, row, strict=True):
                top = places[device, query_chunk] * rows
                left = places[(device - distance) % devices, key_chunk] * columns
                offset = offset if meeting.offset is None else meeting.offset
                seen = visible(rows, columns, offset) if meeting.is_masked else 1
                visits[top : top + rows, left : left + columns] += seen
        distance += phase.hop_out
    np.testing.assert_array_equal(visits, visible(*visits.shape, 0))


def test_zigzag_gives_every_device_two_unmasked_chunks_a_step():
    first, *others = Ring(8, "zigzag", 64, 64, None, 0).phases()
    assert [(meeting.is_masked, meeting.offset) for meeting in first.meetings] == [
        (True, 0),
        (True, 0),
        (False, 0),
    ]
    assert [[meeting.is_masked for meeting in phase.meetings] for phase in others] == [[False, False]] * 2
    assert sum(len(phase.table) for phase in others) == 7


@pytest.mark.parametrize(("layout", "steps"), [("contiguous", 2), ("zigzag", 3)])
def test_a_short_window_meets_only_the_neighbours(layout, steps):
    assert sum(len(phase.table) for phase in Ring(16, layout, 64, 64, 10, 0).phases()) == steps


def on_ring(mesh, check_vma=True, **options):
    def local(query, key, value, sinks, *segments):
        return attend(pk.ring_attention, query, key, value, sinks, *segments, axis_name="model", **options)

    def sharded(*args):
        specs = (TOKENS, TOKENS, TOKENS, P(), TOKENS)[: len(args)]
        return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=TOKENS, check_vma=check_vma)(*args)

    return sharded


def attend(fn, query, key, value, sinks, segments=None, *, has_sinks=False, **options):
    return fn(query, key, value, sinks=sinks if has_sinks else None, segment_ids=segments, **options)


EVERYTHING = {
    "is_causal": True,
    "has_sinks": True,
    "logits_soft_cap": 3.0,
    "scale": 0.5,
    "return_residual": True,
}


@pytest.mark.parametrize(
    ("layout", "check_vma", "is_packed", "options"),
    [
        pytest.param("zigzag", True, False, {}, marks=pytest.mark.slow),
        pytest.param("zigzag", True, False, {"is_causal": True, "has_sinks": True}, marks=pytest.mark.quick),
        ("contiguous", False, True, EVERYTHING),
        pytest.param("contiguous", True, True, {"local_window_size": (9, 2)}, marks=pytest.mark.slow),
        pytest.param("zigzag", False, True, {"local_window_size": (5, 0)}, marks=pytest.mark.slow),
        pytest.param("zigzag", True, True, {**EVERYTHING, "implementation": "xla"}, marks=pytest.mark.slow),
    ],
)
def test_it_equals_attention_on_the_whole_sequence(layout, check_vma, is_packed, options):
    mesh, args, segments = cpu_mesh("automatic"), normal(*SHAPES), [SEGMENTS] * is_packed
    ring = on_ring(mesh, check_vma, layout=layout, **options)
    reorder = functools.partial(pk.zigzag, devices=4) if layout == "zigzag" else lambda x, inverse=False: x

    def split(query, key, value, sinks):
        return reorder(ring(*reorder([query, key, value]), sinks, *reorder(segments)), inverse=True)

    def whole(*args):
        return attend(pk.flash_attention, *args, *segments, **options)

    assert_close(jax.jit(with_gradients(split))(*args), jax.jit(with_gradients(whole))(*args))


@pytest.mark.slow
def test_a_row_that_sees_no_key_on_any_device_is_zero():
    mesh, (query, key, value, _) = cpu_mesh("explicit", (1, 2)), normal(*SHAPES)
    of_keys = np.where(SEGMENTS == 1, 9, SEGMENTS)

    def local(fn, query, key, value, of_queries, of_keys):
        return fn(
            query, key, value, segment_ids=of_queries, key_value_segment_ids=of_keys, return_residual=True
        )

    *args, of_queries, placed_keys = place(mesh, [query, key, value, SEGMENTS, of_keys], [TOKENS] * 5)
    ring = jax.shard_map(
        functools.partial(local, functools.partial(pk.ring_attention, axis_name="model")), out_specs=TOKENS
    )
    with jax.set_mesh(mesh):
        got = jax.jit(lambda *ids: with_gradients(lambda *x: ring(*x, *ids))(*args))(of_queries, placed_keys)
    want = with_gradients(lambda *x: local(pk.flash_attention, *x, SEGMENTS, of_keys))(query, key, value)
    assert_close(got, want)
    assert not np.asarray(got[0][0])[SEGMENTS == 1].any()


@pytest.mark.slow
def test_memory_does_not_grow_with_the_ring_and_nothing_is_gathered():
    def compiled(devices):
        mesh = cpu_mesh("explicit", (1, devices))
        x = jax.ShapeDtypeStruct(
            (1, 2048 * devices, 4, 64), np.float32, sharding=jax.NamedSharding(mesh, TOKENS)
        )
        ring = functools.partial(pk.ring_attention, axis_name="model", layout="zigzag", is_causal=True)
        with jax.set_mesh(mesh):
            return jax.jit(with_gradients(jax.shard_map(ring, out_specs=TOKENS))).lower(x, x, x).compile()

    small, large = compiled(4), compiled(8)
    assert large.memory_analysis().temp_size_in_bytes < 1.05 * small.memory_analysis().temp_size_in_bytes
    assert set(collectives(large)) == {"collective-permute"}


def test_the_checkpoint_policy_saves_a_second_forward_trip():
    ring = on_ring(cpu_mesh("automatic"), is_causal=True)

    def passes(policy):
        loss = jax.checkpoint(lambda *args: jnp.sin(ring(*args)).sum(), policy=policy)
        return kernel_calls(jax.value_and_grad(loss), *normal(*SHAPES))

    assert passes(pk.checkpoint_policy()) == {"attention.forward": 3, "attention.backward": 3}
    assert passes(None)["attention.forward"] == 6


def test_forward_mode_needs_plain_jax():
    mesh, args = cpu_mesh("automatic", (1, 2)), normal(*SHAPES)

    def derivative(fn):
        return jax.jit(lambda *args: jax.jvp(fn, args, args))(*args)

    want = derivative(functools.partial(attend, pk.flash_attention, is_causal=True, implementation="xla"))
    assert_close(derivative(on_ring(mesh, is_causal=True, implementation="xla")), want)
    with pytest.raises(TypeError, match="implementation='xla'"):
        derivative(on_ring(mesh, is_causal=True))


def test_zigzag_reorders_pytrees_on_the_host_and_back():
    batch = {"tokens": np.arange(8)[None]}
    reordered = pk.zigzag(batch, 2)
    assert isinstance(reordered["tokens"], np.ndarray)
    assert reordered["tokens"].tolist() == [[0, 1, 6, 7, 2, 3, 4, 5]]
    assert pk.zigzag(reordered, 2, inverse=True)["tokens"].tolist() == batch["tokens"].tolist()
    with pytest.raises(ValueError, match="multiple of 6"):
        pk.zigzag(batch, 3)


def test_bad_arguments_are_refused():
    args = normal(*SHAPES)
    with pytest.raises(ValueError, match=r"inside a jax\.shard_map"):
        pk.ring_attention(*args[:3], axis_name="model")
    with pytest.raises(ValueError, match="'striped'"):
        pk.ring_attention(*args[:3], axis_name="model", layout="striped")
    with pytest.raises(ValueError, match="multiple of 8"):
        jax.eval_shape(
            on_ring(cpu_mesh("automatic"), layout="zigzag"), *(x[:, :12] for x in args[:3]), args[3]
        )
