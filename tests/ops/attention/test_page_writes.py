"""`write_pages` against a loop over the tokens."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import pallas_kernels as pk
from tests.ops.attention.caches import PER_HEAD, PER_TENSOR, PER_TOKEN
from tests.ops.attention.harness import ints, jit, normal
from tests.support import offline
from tests.support.comparing import assert_close

E4M3 = jnp.float8_e4m3fn
POOL, NEW = normal((9, 4, 2, 8)), normal((12, 2, 8))
TABLE, LENGTHS, STARTS = np.int32([[3, 8, 1], [0, 5, -1], [7, 2, 6]]), ints(10, 5, 4), ints(0, 7, 8, 11)
write = jax.jit(pk.write_pages)


def by_loop(pool, new, table, lengths, starts, ends):
    pool, size = np.array(pool), pool.shape[1]
    for entries, length, start, end in zip(table, lengths.tolist(), starts, ends, strict=False):
        for position, token in enumerate(new[start:end], length - int(end - start)):
            if 0 <= position < len(entries) * size and 0 <= entries[position // size] < len(pool):
                pool[entries[position // size], position % size] = token
    return pool


def three(elements, count=3):
    return st.lists(elements, min_size=count, max_size=count).map(np.int32)


extremes = st.sampled_from([-(2**31), 2**31 - 1])
lengths = three(st.integers(-2, 18) | extremes)
tables = st.permutations([*range(9), -1, -1, 9, -(2**31), 2**31 - 1]).map(
    lambda x: np.int32(x[:9]).reshape(3, 3)
)


@given(tables, lengths, three(st.integers(-2, 14) | extremes, 4))
def test_a_mixed_batch_writes_its_own_slots_and_no_others(table, lengths, starts):
    meant = np.maximum.accumulate(starts.clip(0, len(NEW)))
    expected = by_loop(POOL, NEW, table, lengths, meant, meant[1:])
    np.testing.assert_array_equal(write(POOL, NEW, table, lengths, query_starts=starts), expected)


@given(tables, lengths, st.none() | three(st.integers(-1, 5)))
def test_a_padded_batch_writes_its_own_slots_and_no_others(table, lengths, used):
    starts = ints(0, 4, 8)
    expected = by_loop(POOL, NEW, table, lengths, starts, starts + (4 if used is None else used.clip(0, 4)))
    got = write(POOL, NEW.reshape(3, 4, 2, 8), table, lengths, query_seq_lengths=used)
    np.testing.assert_array_equal(got, expected)


def written(pool, new=NEW):
    return write(pool, new, TABLE, LENGTHS, query_starts=STARTS)


def looped(pool, new):
    return by_loop(pool, new, TABLE, LENGTHS, STARTS, STARTS[1:])


@pytest.mark.parametrize(("dtype", "block"), [(E4M3, PER_TOKEN), (jnp.int4, (1, 1, None, 3))])
def test_a_tokens_own_scale_is_made_anew(dtype, block):
    new = NEW * np.float32(10.0 ** np.arange(-6, 6))[:, None, None]
    quantize = jit(lambda x: pk.quantize(x, dtype, block))
    got, expected = written(quantize(POOL), new), quantize(looped(POOL, new))
    assert got.block_shape == expected.block_shape
    np.testing.assert_array_equal(np.float32(got.values), np.float32(expected.values))
    np.testing.assert_array_equal(got.scale, expected.scale)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float8_e8m0fnu])
def test_a_narrow_scale_cuts_off_no_value(dtype):
    empty = pk.Quantized(np.zeros(POOL.shape, np.int8), np.ones((9, 4, 2, 1), dtype), PER_TOKEN)
    got = written(empty)
    scale = np.float32(got.scale)
    assert (abs(np.float32(got.values) * scale - looped(0 * POOL, NEW)) <= 0.5001 * scale).all()


@pytest.mark.parametrize("block", [PER_HEAD, (1, None, 1, None)])
def test_a_shared_scale_stays_and_values_saturate(block):
    pool, new = jit(lambda x: pk.quantize(x, E4M3, block))(POOL), NEW.copy()
    new[0, 0, :3] = 1e6, -np.inf, np.nan
    got, scale = written(pool, new), np.asarray(pool.scale)
    values = (looped(np.float32(pool.values) * scale, new) / scale).clip(-448, 448).astype(E4M3)
    np.testing.assert_array_equal(np.float32(got.values), np.float32(values))
    np.testing.assert_array_equal(got.scale, scale)


def test_a_quantized_pool_may_be_on_the_host():
    empty = pk.Quantized(np.zeros(POOL.shape, np.int8), np.ones((9, 4, 2, 1), np.float32), PER_TOKEN)
    got = jit(lambda new: pk.write_pages(empty, new, TABLE, LENGTHS, query_starts=STARTS))(NEW)
    assert_close(got.dequantize(), looped(0 * POOL, NEW), 1e-2)


def test_a_64_bit_entry_does_not_wrap_around_to_a_page():
    table = np.int64(TABLE) + 2**32
    got = jit(lambda pool: pk.write_pages(pool, NEW, table, LENGTHS, query_starts=STARTS))(POOL)
    np.testing.assert_array_equal(got, POOL)


def layers(pool, new, table, lengths, starts):
    """All layers' pages are one pool, which the scan carries."""

    def layer(pool, own):
        first_page, new = own
        entries = jnp.where(table < 0, -1, table + first_page)
        pool = pk.write_pages(pool, new, entries, lengths, query_starts=starts)
        return pool, pk.paged_attention(new, pool, pool, entries, lengths, query_starts=starts)

    return lax.scan(layer, pool, (jnp.arange(len(new)) * (pool.shape[0] // len(new)), new))


def at_size(pages, dtype, new_dtype):
    pool = jax.ShapeDtypeStruct((pages, 64, 8, 128), dtype)
    if pool.dtype.itemsize == 1:
        pool = pk.Quantized(pool, jax.ShapeDtypeStruct((pages, 64, 8, 1), jnp.float32), PER_TOKEN)
    integers = (jax.ShapeDtypeStruct(shape, jnp.int32) for shape in [(4, 8), (4,), (5,)])
    return pool, jax.ShapeDtypeStruct((2, 64, 8, 128), new_dtype), *integers


@pytest.mark.parametrize("dtype", [jnp.bfloat16, pytest.param(jnp.int8, marks=pytest.mark.slow)])
def test_a_scan_over_layers_copies_no_pool(dtype):
    arguments = at_size(1 << 14, dtype, jnp.bfloat16)
    memory = jax.jit(layers, donate_argnums=0).lower(*arguments).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.alias_size_in_bytes / 16


@pytest.mark.slow
@pytest.mark.cuda_plugin
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a real card compiles the test above")
@pytest.mark.parametrize("dtype", [jnp.bfloat16, E4M3])
def test_nor_does_it_on_a_card(dtype):
    (device,) = offline.absent_gpus()
    alone = jax.NamedSharding(jax.sharding.Mesh(np.array([device]), ("gpu",)), jax.P())
    arguments = jax.tree.map(lambda x: x.update(sharding=alone), at_size(80_000, dtype, jnp.bfloat16))
    with jax.default_device(device):
        memory = jax.jit(layers, donate_argnums=0).lower(*arguments).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.alias_size_in_bytes / 16


def test_gradients_reach_the_tokens_that_were_written():
    of_pool, of_new = jit(jax.grad(lambda *x: (written(*x) ** 2).sum() / 2, (0, 1)))(POOL, NEW)
    assert_close(of_pool, looped(POOL, 0 * NEW))
    assert_close(of_new, NEW * np.float32(np.arange(12) < 11)[:, None, None])


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("kind", ["Explicit", "Auto", "Manual"])
def test_heads_are_sharded_without_moving_the_pool(kind):
    specs = jax.P(None, None, "heads"), jax.P(None, "heads")
    pool = jit(lambda x: pk.quantize(x, E4M3, PER_TOKEN))(POOL)
    expected = written(pool).dequantize()
    axis_type = getattr(jax.sharding.AxisType, "Explicit" if kind == "Manual" else kind)
    with jax.set_mesh(jax.make_mesh((2,), ("heads",), (axis_type,))):
        function = functools.partial(
            pk.write_pages, page_table=TABLE, key_value_seq_lengths=LENGTHS, query_starts=STARTS
        )
        function = jax.shard_map(function, out_specs=specs[0]) if kind == "Manual" else function
        placed = list(map(jax.device_put, (pool, NEW), specs))
        compiled = jit(function).lower(*placed).compile()
        assert "all-" not in compiled.as_text()
        assert_close(compiled(*placed).dequantize(), expected)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"pages": POOL[0]}, ValueError, r"pages must be \[pages, page_size"),
        ({"pages": POOL.astype(np.int8)}, ValueError, "pk.Quantized"),
        ({"pages": pk.Quantized(np.zeros(POOL.shape, np.uint8), 1.0, PER_TENSOR)}, TypeError, "not uint8"),
        ({"new": NEW[..., :4]}, ValueError, r"new must be \[tokens, kv_heads = 2, dim = 8\]"),
        ({"query_starts": None}, ValueError, r"new must be \[batch = 3, queries"),
        ({"query_starts": [0, 7, 8, 13]}, ValueError, "from 0 to the 12 rows"),
        ({"page_table": TABLE[0]}, ValueError, r"page_table must be \[batch"),
        ({"key_value_seq_lengths": LENGTHS[:2]}, ValueError, r"shape \[batch\] = \(3,\)"),
        ({"implementation": "fast"}, ValueError, "is unknown"),
        ({"config": {"forward": {"block_k": 64}}}, ValueError, "has no knobs"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    good = {"pages": POOL, "new": NEW, "page_table": TABLE, "key_value_seq_lengths": LENGTHS}
    with pytest.raises(error, match=message):
        pk.write_pages(**good | {"query_starts": STARTS} | changes)


@pytest.mark.parametrize(
    ("values", "scales", "largest"),
    [(jnp.float4_e2m1fn, E4M3, 6 * 448), (jnp.int4, jnp.float16, 7 * 65504), (E4M3, None, 448)],
)
def test_an_outlier_saturates_and_a_nan_stays(values, scales, largest):
    pool = jnp.zeros((1, 8, 1, 16), values)
    pool = pk.Quantized(pool, jnp.ones((1, 8, 1, 1), scales), (1, 1, 1, 16)) if scales else pool
    new = np.broadcast_to(np.float32([1e6, np.nan])[None, :, None, None], (1, 2, 1, 16))
    pool = write(pool, new, np.int32([[0]]), ints(2))
    found = pool.dequantize(jnp.float32) if scales else pool.astype(jnp.float32)
    np.testing.assert_array_equal(found[0, :2, 0, 0], [largest, np.nan])
