"""`compute_dtype` gives the call on rounded operands, in the dtypes of the unrounded ones."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.dispatch.recording import record
from tests.ops.attention.harness import Case, assert_same_bits, inputs, ints, jit, named, normal
from tests.support import offline

BF16 = jnp.bfloat16


@pytest.mark.parametrize("implementation", [None, named("xla", slow=True), named("hopper", slow=True)])
@pytest.mark.parametrize("dtype", [BF16, pytest.param(np.float16, marks=pytest.mark.slow)])
def test_both_passes_are_those_of_the_rounded_operands(dtype, implementation):
    wide, options = inputs(dtype=np.float32), {"is_causal": True, "return_residual": True}
    wide["key"] += 3
    narrow = Case({name: x.astype(dtype) for name, x in wide.items()} | options)
    d_out, d_lse = narrow.cotangents
    found = Case(wide | options).runner(implementation, compute_dtype=dtype)((np.float32(d_out), d_lse))
    assert {x.dtype for x in found.values()} == {np.dtype(np.float32)}
    assert_same_bits(found, narrow.check(implementation))


def test_a_float32_model_gets_hoppers_kernels():
    def loss(x):
        return pk.flash_attention(x, x, x, compute_dtype=BF16).sum()

    with offline.pretending("H100"):
        choices = record(jax.grad(loss), normal((1, 512, 2, 64)))
    assert [choice.kernel.name for choice in choices] == ["hopper/Forward", "hopper/Backward"]


@pytest.mark.parametrize("stored", [BF16, np.float32])
def test_pages_are_rounded_as_they_are_read(stored):
    query, pages = normal((1, 2, 2, 64)), normal((512, 16, 1, 64), stored)
    places = np.int32([[7, 3]]), ints(20)
    # No other implementation reads float32 pages, and two of them would not agree in every bit.
    attend = functools.partial(pk.paged_attention, implementation=None if stored == BF16 else "xla")
    compiled = (
        jit(functools.partial(attend, compute_dtype=BF16)).lower(query, pages, pages, *places).compile()
    )
    assert stored == BF16 or compiled.memory_analysis().temp_size_in_bytes < pages.nbytes / 4
    out = compiled(query, pages, pages, *places)
    assert out.dtype == np.float32
    narrow = (x.astype(BF16) for x in (query, pages, pages))
    # On a GPU, XLA may leave a float32 result unrounded.
    np.testing.assert_array_equal(np.asarray(out).astype(BF16), jit(attend)(*narrow, *places))


def test_a_kernel_refuses_pages_of_another_dtype():
    query, pages = normal((1, 1, 2, 64)), normal((2, 16, 1, 64))
    with pytest.raises(ValueError, match="computes in bfloat16, but key_pages is float32"):
        pk.paged_attention(query, pages, pages, [[0]], [9], compute_dtype=BF16, implementation="hopper")


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_ring_attention_takes_it():
    def ring(x, **options):
        attend = functools.partial(pk.ring_attention, axis_name="ring", is_causal=True, **options)
        mesh, spec = jax.make_mesh((2,), ("ring",), (jax.sharding.AxisType.Auto,)), jax.P(None, "ring")
        return jit(jax.shard_map(attend, mesh=mesh, in_specs=spec, out_specs=spec))(x, x, x)

    x = normal((1, 16, 1, 8))
    out = ring(x, compute_dtype=BF16)
    assert out.dtype == np.float32
    np.testing.assert_array_equal(out, np.float32(ring(x.astype(BF16))))


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.int8])
def test_8_bits_are_refused(dtype):
    with pytest.raises(TypeError, match="compute_dtype must be None or one of bfloat16, float16, float32"):
        pk.flash_attention(**inputs(), compute_dtype=dtype)


def test_the_largest_float16_stays_finite_in_bfloat16():
    ones = jnp.ones((1, 4, 1, 8), jnp.float16)
    out = jax.jit(lambda x: pk.flash_attention(0 * x, 65504 * x, x, compute_dtype=jnp.bfloat16))(ones)
    np.testing.assert_array_equal(out, ones)
