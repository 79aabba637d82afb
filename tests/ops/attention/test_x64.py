"""Ids and timestamps that need 64 bits keep them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.core import elementwise
from pallas_kernels.core.scalar_function import ScalarFunction
from pallas_kernels.ops.attention import tracing
from pallas_kernels.ops.attention.ranges import Ranges
from tests.ops.attention import test_mods, test_tables
from tests.ops.attention.harness import implementations, inputs, jit, normal

TOKENS = 64
DOCUMENTS = np.int32([np.arange(TOKENS) // 10, np.arange(TOKENS) % 3])
IDS = (DOCUMENTS.astype(np.int64) - 2) << 32
SECONDS = np.cumsum(np.arange(TOKENS) % 5, dtype=np.int32)
NANOSECONDS = (1_700_000_000 + SECONDS.astype(np.int64)) * 10**9
ELAPSED = SECONDS[:, None] - SECONDS[None]
ARRAYS = inputs(2, TOKENS, dim=16)


@pytest.fixture(autouse=True)
def _x64():
    with jax.enable_x64(), jax.numpy_dtype_promotion("standard"):
        yield


def attend(**options):
    return np.float32(jit(functools.partial(pk.flash_attention, **options))(**ARRAYS))


def assert_same(found, expected):
    np.testing.assert_allclose(found, expected, rtol=2**-7, atol=2**-7)


@pytest.mark.parametrize("implementation", implementations())
@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_segment_ids_that_differ_only_in_their_high_bits(dtype, implementation):
    found = attend(segment_ids=IDS.astype(dtype), implementation=implementation)
    assert_same(found, attend(segment_ids=DOCUMENTS))


def test_a_query_whose_id_no_key_has_sees_nothing():
    of_keys = np.where(DOCUMENTS == 1, 2, DOCUMENTS)
    found = attend(segment_ids=IDS, key_value_segment_ids=(of_keys.astype(np.int64) - 2) << 32)
    assert_same(found, attend(segment_ids=DOCUMENTS, key_value_segment_ids=of_keys))
    assert not found[DOCUMENTS == 1].any() and found[DOCUMENTS != 1].any(-1).all()


def test_a_ring_of_devices_agrees_on_the_ids():
    mesh, split = jax.sharding.Mesh(jax.devices("cpu")[:2], "ring"), jax.P(None, "ring")

    @jax.shard_map(mesh=mesh, in_specs=split, out_specs=split)
    def ring(arrays, ids):
        return pk.ring_attention(**arrays, axis_name="ring", segment_ids=ids)

    assert_same(np.float32(jax.jit(ring)(ARRAYS, IDS)), attend(segment_ids=DOCUMENTS))


@pytest.mark.slow
@pytest.mark.parametrize("split", [jax.P("x"), jax.P(None, "x")], ids=["batch", "length"])
def test_ids_on_an_explicit_mesh_axis(split):
    expected = attend(segment_ids=DOCUMENTS)
    with jax.set_mesh(jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])):
        found = jax.jit(pk.flash_attention)(**jax.device_put(ARRAYS | {"segment_ids": IDS}, split))
    assert_same(np.float32(found), expected)


@pytest.mark.slow
def test_ids_of_a_symbolic_length():
    arrays = ARRAYS | {"segment_ids": IDS}
    specs = jax.export.symbolic_args_specs(arrays, dict.fromkeys(arrays, "b, t, ..."))
    exported = jax.export.export(jax.jit(lambda arrays: pk.flash_attention(**arrays)))(specs)
    assert_same(np.float32(exported.call(arrays)), attend(segment_ids=DOCUMENTS))


def test_without_x64_ids_that_jax_would_wrap_are_refused():
    with jax.enable_x64(False):
        with pytest.raises(ValueError, match="differ only past their 32nd bit"):
            attend(segment_ids=list(IDS))
        assert_same(attend(segment_ids=DOCUMENTS + np.int64(3 << 30)), attend(segment_ids=DOCUMENTS))


def same_id(batch, head, query, key):
    return jnp.asarray(IDS)[batch, query] == jnp.asarray(IDS)[batch, key]


def last_half_minute(batch, head, query, key):
    return abs(jnp.asarray(NANOSECONDS)[query] - jnp.asarray(NANOSECONDS)[key]) < 30 * 10**9


def last_half_minute_in_floats(batch, head, query, key):
    return abs(jnp.asarray(NANOSECONDS / 1e9)[query] - jnp.asarray(NANOSECONDS / 1e9)[key]) < 30


def last_half_minute_in_weak_floats(batch, head, query, key):
    times = jnp.asarray(NANOSECONDS) / 1e9
    return abs(times[query] - times[key]) < 29.5


def last_half_minute_of_widened_int32(batch, head, query, key):
    times = jnp.asarray(1_700_000_000 + SECONDS)
    return abs(times[query].astype(float) - times[key].astype(float)) < 30


def unlimited_prefix(batch, head, query, key):
    return (key <= query) | (key < jnp.int64([0, 2**40])[batch])


def wide_product(batch, head, query, key):
    return query.astype(jnp.int64) * 2**31 >= key.astype(jnp.int64) * 2**31


CAUSAL = np.tri(TOKENS, dtype=bool)
MASKS = {
    same_id: (DOCUMENTS[:, :, None] == DOCUMENTS[:, None])[:, None],
    last_half_minute: abs(ELAPSED) < 30,
    last_half_minute_in_floats: abs(ELAPSED) < 30,
    last_half_minute_in_weak_floats: abs(ELAPSED) < 30,
    last_half_minute_of_widened_int32: abs(ELAPSED) < 30,
    unlimited_prefix: np.stack([CAUSAL, CAUSAL | True])[:, None],
    wide_product: CAUSAL,
}


@pytest.mark.parametrize("implementation", implementations())
def test_a_float64_bias_beside_a_mask(implementation):
    bias = normal((1, 2, TOKENS, TOKENS), np.float64)
    found = attend(bias=bias, mask=CAUSAL, implementation=implementation)
    assert_same(found, attend(bias=np.float32(bias), is_causal=True))


def test_a_score_mod_that_widens_its_positions():
    def causal(score, *indices):
        return jnp.where(wide_product(*indices), score, -jnp.inf)

    assert_same(attend(score_mod=causal), attend(is_causal=True))


@pytest.mark.parametrize("implementation", implementations())
@pytest.mark.parametrize("mask_mod", MASKS)
def test_a_mask_mod(mask_mod, implementation):
    assert_same(attend(mask_mod=mask_mod, implementation=implementation), attend(mask=MASKS[mask_mod]))


@pytest.mark.parametrize("times", [NANOSECONDS, NANOSECONDS.astype(np.float64)], ids=["int64", "float64"])
def test_a_score_mod_that_decays_with_time_and_its_gradients(times):
    arrays = {name: np.float32(x) for name, x in ARRAYS.items()}

    def with_mod(rates, arrays):
        def decay(score, batch, head, query, key):
            return score - rates[head] * abs(jnp.asarray(times)[query] - jnp.asarray(times)[key]) / 1e9

        return pk.flash_attention(**arrays, score_mod=decay, precision="highest")

    def with_bias(rates, arrays):
        return pk.flash_attention(
            **arrays, bias=-rates[:, None, None] * abs(ELAPSED)[None], precision="highest"
        )

    def both_passes(function):
        out, pull_back = jax.vjp(function, np.float64([0.05, 0.2]), arrays)
        return out, pull_back(normal(out.shape))

    found, expected = (jit(functools.partial(both_passes, each))() for each in (with_mod, with_bias))
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5), found, expected)


def test_the_gradient_of_a_float64_table_of_times():
    arrays, times = {name: np.float32(x) for name, x in ARRAYS.items()}, NANOSECONDS / 1e9

    def with_mod(times):
        def decay(score, batch, head, query, key):
            return score - 0.01 * (times[query] - times[key]) ** 2

        return pk.flash_attention(**arrays, score_mod=decay, precision="highest").sum()

    def with_bias(times):
        return pk.flash_attention(
            **arrays, bias=-0.01 * (times[:, None] - times[None]) ** 2, precision="highest"
        ).sum()

    found, expected = (jit(jax.grad(each))(times) for each in (with_mod, with_bias))
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


NARROW = {
    "a NumPy window": lambda b, h, q, k: q - k < np.int64(64),
    "blocks": lambda b, h, q, k: q // np.int64(16) * 16 <= k,
    "small known ids": lambda b, h, q, k: jnp.asarray(IDS >> 32)[b, q] == jnp.asarray(IDS >> 32)[b, k],
    "a count": lambda b, h, q, k: k < (jnp.asarray(SECONDS) > 3).sum(),
}


@pytest.mark.parametrize("name", NARROW)
def test_64_bit_integers_that_are_known_to_be_small_stay_in_the_kernels(name):
    assert tracing.trace_mask_mod(NARROW[name], 2, 2)[0].for_kernels.unsupported_reason is None


@pytest.mark.slow
def test_a_wide_mask_mod_with_offsets_on_an_explicit_mesh_axis():
    arrays, expected = ARRAYS | {"query_offset": np.int32([0, 0])}, attend(segment_ids=DOCUMENTS)
    with jax.set_mesh(jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])):
        function = jax.jit(functools.partial(pk.flash_attention, mask_mod=same_id))
        assert_same(np.float32(function(**jax.device_put(arrays, jax.P("x")))), expected)


OPERATIONS = [jnp.add, jnp.subtract, jnp.multiply, jnp.floor_divide, jnp.remainder, jnp.minimum, jnp.maximum]
OPERATIONS += [
    jnp.bitwise_and,
    jnp.bitwise_xor,
    lambda x, y: jnp.where(x < y, -x, abs(y)),
    lambda x, y: x >> 3,
]


def test_ranges_hold_every_value_of_random_programs():
    random = np.random.default_rng(0)
    grid = [x.ravel() for x in np.meshgrid(np.arange(-9, 30), np.arange(0, 12))]
    for _ in range(15):
        steps = random.integers([len(OPERATIONS), 4, 4], size=(4, 3))

        def program(x, y, steps=steps):
            values = [x, y, np.int64(7), np.int64(-(2**31))]
            for operation, left, right in steps:
                values.insert(0, OPERATIONS[operation](values[left], values[right]))
            return values[:4]

        flat = ScalarFunction.trace(program, grid).rewritten(elementwise.bind_without_calls).program
        ranges = Ranges(flat, dict(zip(flat.jaxpr.invars, [(-9, 29), (0, 11)], strict=True)))
        for variable, values in zip(flat.jaxpr.outvars, jax.device_get(jit(program)(*grid)), strict=True):
            assert ranges[variable][0] <= values.min() and values.max() <= ranges[variable][1], flat


def test_mods_on_32_bit_arrays_stay_in_the_kernels():
    for name, function in test_mods.ELEMENTWISE.items():
        assert test_mods.trace(function)[0].unsupported_reason is None, name
    for function, shape in ((test_tables.t5, (32, 3)), (test_tables.every_distance, (2, 3, 600))):
        mod, _ = test_mods.trace(functools.partial(function, table=jnp.zeros(shape, jnp.float32)))
        assert mod.for_kernels.unsupported_reason is None, function
    for function in (test_tables.same_id, test_tables.ids_that_meet):
        assert tracing.trace_mask_mod(function, 2, 2)[0].for_kernels.unsupported_reason is None, function
