"""Block plans against brute force: no visible score is skipped, and no hidden one goes unmasked."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pallas_kernels.ops.attention import arguments
from pallas_kernels.ops.attention.coverage import pack_bits
from pallas_kernels.ops.attention.lookups import hoisted
from pallas_kernels.ops.attention.plan import Visits, make_plan, most_partial_blocks
from pallas_kernels.ops.attention.visibility import Blocking

BATCH, HEADS, KV_HEADS = 2, 4, 2


@dataclasses.dataclass
class Pattern:
    queries: int
    keys: int
    window: tuple = (None, None)
    offset: object = 0
    query_lengths: object = None
    key_lengths: object = None
    segments: tuple = (None, None)
    mask: object = None
    mask_mod: object = None

    def canonical(self):
        keys = np.zeros((BATCH, self.keys, KV_HEADS, 1), np.float32)
        call = arguments.AttentionCall(np.zeros((BATCH, self.queries, HEADS, 1), np.float32), keys, keys)
        call.set_scale(None)
        call.set_mask(self.mask)
        call.set_lengths(self.query_lengths, self.key_lengths)
        call.set_segments(*self.segments)
        call.set_offset(self.offset)
        call.set_reach(False, self.window, self.mask_mod)
        return call.finish()

    def dense(self):
        batch, head, query, key = np.indices((BATCH, HEADS, self.queries, self.keys))
        position = query + np.broadcast_to(self.offset, BATCH)[batch]
        seen = np.ones_like(batch, bool) if self.mask is None else np.broadcast_to(self.mask, batch.shape)
        for reach, distance in zip(self.window, (position - key, key - position), strict=True):
            seen = seen if reach is None else seen & (distance <= reach)
        for lengths, index in ((self.query_lengths, query), (self.key_lengths, key)):
            seen = seen if lengths is None else seen & (index < lengths[batch])
        if self.segments[0] is not None:
            seen = seen & (self.segments[0][batch, query] == self.segments[1][batch, key])
        return seen if self.mask_mod is None else seen & np.asarray(self.mask_mod(batch, head, position, key))


def visited_blocks(plan, batch, head, tile):
    index = (batch % plan.visits.shape[0], head % plan.visits.shape[1], tile)
    visits = Visits(*np.asarray(plan.visits)[index])
    steps = np.arange(visits.total, dtype=np.int32)
    blocks = np.asarray(visits.block(steps)) if plan.order is None else np.asarray(plan.order)[index][steps]
    return blocks[: visits.partial].tolist(), blocks[visits.partial :].tolist()


def check(pattern, blocking, *, is_tight):
    problem, inputs = hoisted(*pattern.canonical())
    made, seen = make_plan(problem, inputs, blocking), pattern.dense()
    # Keys past the end are hidden. Queries past it do not matter, unless there are lengths.
    seen = np.pad(seen, [(0, 0)] * 3 + [(0, -pattern.keys % blocking.keys)])
    ending = "edge" if pattern.query_lengths is None else "constant"
    seen = np.pad(seen, [(0, 0), (0, 0), (0, -pattern.queries % blocking.queries), (0, 0)], ending)
    seen = seen.reshape(BATCH, HEADS, -1, blocking.queries, seen.shape[3] // blocking.keys, blocking.keys)
    some, every = seen.any((3, 5)), seen.all((3, 5))
    if blocking.tiles == "keys":
        some, every = (x.swapaxes(2, 3).reshape(BATCH, KV_HEADS, -1, *x.shape[:1:-1]) for x in (some, every))
        some, every = some.any(2), every.all(2)

    for place in np.ndindex(some.shape[:3]):
        partial, full = visited_blocks(made, *place)
        needed = set(np.flatnonzero(some[place]).tolist())
        assert len(set(partial + full)) == len(partial + full), place
        assert needed <= set(partial + full) <= set(range(some.shape[3])), place
        assert every[place][full].all(), place
        assert len(partial) <= most_partial_blocks(problem, blocking)
        if is_tight:
            assert needed == set(partial + full), place
            # A ragged last block may count as partial although all of it that exists is visible.
            assert not every[place][[block for block in partial if block < some.shape[3] - 1]].any(), place


sides = st.sampled_from(["queries", "keys"])
reaches = st.none() | st.integers(0, 40)


def per_batch(low, high):
    return st.lists(st.integers(low, high), min_size=BATCH, max_size=BATCH).map(np.int32)


@settings(max_examples=150)
@given(
    st.builds(
        Pattern, st.integers(1, 50), st.integers(1, 50), st.tuples(reaches, reaches), st.integers(-20, 60)
    ),
    st.builds(Blocking, st.sampled_from([1, 4, 7, 16]), st.sampled_from([1, 4, 7, 16]), sides),
)
def test_static_patterns_visit_exactly_the_blocks_that_they_need(pattern, blocking):
    check(pattern, blocking, is_tight=True)


@pytest.mark.quick
@settings(max_examples=60)
@given(
    st.builds(
        Pattern,
        st.just(37),
        st.just(45),
        st.tuples(reaches, reaches),
        per_batch(-20, 60),
        st.none() | per_batch(0, 37),
        st.none() | per_batch(0, 45),
    ),
    st.builds(Blocking, st.just(8), st.just(4), sides),
)
def test_lengths_and_offsets_known_at_run_time(pattern, blocking):
    check(pattern, blocking, is_tight=True)


@settings(max_examples=20)
@given(st.integers(0, 1000), st.booleans(), st.builds(Blocking, st.just(4), st.just(8), sides))
def test_segments_sorted_or_not(seed, is_sorted, blocking):
    ids = np.sort(np.random.default_rng(seed).integers(0, 4, (BATCH, 40), np.int32))
    ids = ids if is_sorted else np.int32([2, 0, 2, 1])[ids]
    check(Pattern(40, 40, segments=(ids, ids)), blocking, is_tight=is_sorted)


LABELS = {
    "sorted": [0, 1, 2, 3],
    "padded with 0": [1, 2, 3, 0],
    "padded with -1": [0, 7, 2**31 - 1, -1],
    "descending": [3, 2, 1, 0],
    "shuffled": [7, -(2**31), 9, 3],
    "recurring": [2, 0, 2, 1],
}


@settings(max_examples=40)
@given(
    st.integers(0, 1000),
    st.sampled_from(list(LABELS)),
    reaches,
    st.builds(Blocking, st.just(4), st.just(8), sides),
)
def test_segments_too_long_to_list(seed, labels, after, blocking):
    ids = np.int32(LABELS[labels])[np.sort(np.random.default_rng(seed).integers(0, 4, (BATCH, 40)))]
    with mock.patch("pallas_kernels.ops.attention.plan._MOST_LISTED", 0):
        check(
            Pattern(40, 40, (None, after), segments=(ids, ids)),
            blocking,
            is_tight=labels != "recurring" and after is None,
        )


@pytest.mark.parametrize("tiles", ["queries", "keys"])
def test_the_plan_of_long_packed_documents_is_linear_in_their_length(tiles):
    def compiled_for(tokens):
        labels = np.random.default_rng(0).permutation(tokens // 2048).astype(np.int32)
        ids = np.broadcast_to(labels.repeat(2048), (BATCH, tokens))
        problem, inputs = Pattern(tokens, tokens, (None, 0), segments=(ids, ids)).canonical()
        planner = jax.jit(lambda inputs: make_plan(problem, inputs, Blocking(128, 128, tiles)))
        return planner.lower(inputs).compile(), inputs

    (short, inputs), (long, _) = compiled_for(2**18), compiled_for(2**21)
    assert long.memory_analysis().temp_size_in_bytes <= 9 * short.memory_analysis().temp_size_in_bytes
    made = short(inputs)
    assert made.order is None and made.visits[..., 0].sum() == BATCH * (2**18 // 2048) * sum(range(17))


@pytest.mark.parametrize("tiles", ["queries", "keys"])
@pytest.mark.parametrize("shape", [(2, 4, 96, 64), (1, 1, 96, 64), (2, 1, 1, 64), (1, 4, 96, 1)])
def test_dense_masks_of_any_broadcast_shape(shape, tiles):
    rng = np.random.default_rng(1)
    density = rng.choice([0, 0.5, 1], (*shape[:2], -(-shape[2] // 32), -(-shape[3] // 32)))
    mask = rng.random(shape) < density.repeat(32, 2).repeat(32, 3)[:, :, : shape[2], : shape[3]]
    check(Pattern(96, 64, mask=mask), Blocking(32, 32, tiles), is_tight=True)


@pytest.mark.parametrize("tiles", ["queries", "keys"])
@pytest.mark.parametrize("looks_up_tokens", [False, True])
def test_mask_mods(looks_up_tokens, tiles):
    prefixes, chunks = jnp.array([5, 20]), jnp.arange(32) // 10

    def mask_mod(batch, head, query, key):
        near = chunks[query] == chunks[key] if looks_up_tokens else key + head <= query
        return near | (key < prefixes[batch])

    check(Pattern(32, 32, mask_mod=mask_mod), Blocking(8, 4, tiles), is_tight=True)


def test_a_tile_that_sees_nothing_can_be_given_one_masked_block():
    problem, inputs = Pattern(8, 8, window=(None, 0), offset=-100).canonical()
    assert visited_blocks(make_plan(problem, inputs, Blocking(4, 4)), 0, 0, 1) == ([], [])
    assert visited_blocks(make_plan(problem, inputs, Blocking(4, 4), at_least=1), 0, 0, 1) == ([0], [])


def test_bits_are_packed_lowest_first():
    mask = np.random.default_rng(0).random((1, 1, 3, 70)) < 0.5
    want = np.packbits(np.pad(mask, [(0, 0)] * 3 + [(0, 26)]), axis=3, bitorder="little").view(np.int32)
    np.testing.assert_array_equal(pack_bits(jnp.asarray(mask), 3), want)


def test_a_single_block_is_masked_without_a_look_at_the_mask():
    problem, inputs = Pattern(24, 24, mask=np.ones((BATCH, 1, 24, 24), bool)).canonical()
    assert np.asarray(make_plan(problem, inputs, Blocking(32, 32)).visits)[..., :2].tolist() == [[[[1, 1]]]]
    assert not make_plan(problem, inputs, Blocking(32, 8)).visits[..., 1].any()


@pytest.mark.usefixtures("short_calls_mask_every_block")
@pytest.mark.parametrize("tiles", ["queries", "keys"])
def test_a_short_call_has_a_static_plan_unless_its_bits_are_fixed(tiles):
    pattern = Pattern(
        40, 40, window=(None, 0), mask=np.random.default_rng(0).random((BATCH, 1, 40, 40)) < 0.9
    )
    problem, inputs = pattern.canonical()
    blocking = Blocking(8, 16, tiles)
    check(pattern, blocking, is_tight=False)
    made = make_plan(problem, inputs, blocking)
    assert made.order is None and isinstance(made.visits, np.ndarray)
    assert make_plan(dataclasses.replace(problem, reproducible=True), inputs, blocking).order is not None
