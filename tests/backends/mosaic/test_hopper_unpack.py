"""Hopper's conversion of weights, whose instructions the interpreter replaces, on a card or in the emulator.

Ampere's copies leave these tiles swizzled as TMA does, so the kernel needs neither TMA nor wgmma.
"""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.backends.mosaic.ampere import thread_block, tiles
from pallas_kernels.backends.mosaic.ampere.windows import Window
from pallas_kernels.backends.mosaic.common import layouts
from pallas_kernels.backends.mosaic.hopper import unpack
from pallas_kernels.core.chip import describe
from pallas_kernels.ops.matmul.hopper.unpacked import by_row
from pallas_kernels.ops.matmul.scaling import shifted
from tests.support import emulator

pytestmark = [pytest.mark.cuda_plugin, pytest.mark.slow]


@pytest.fixture
def chip():
    is_real = jax.default_backend() == "gpu"
    with (
        contextlib.nullcontext(describe(jax.devices()[0])) if is_real else emulator.emulating("H100") as found
    ):
        yield found


@pytest.mark.parametrize("k_is_minor", [False, True])
@pytest.mark.parametrize(
    ("stored", "dtype", "zero_dtype"),
    [
        ("int4", "bfloat16", "bfloat16"),
        ("uint4", "bfloat16", "bfloat16"),
        ("uint4", "float16", "float32"),
        ("uint8", "bfloat16", "bfloat16"),
        ("int8", "bfloat16", "bfloat16"),
        ("uint8", "float16", "bfloat16"),
        ("float8_e4m3fn", "bfloat16", "float32"),
        ("float8_e5m2", "bfloat16", "float32"),
        ("float8_e4m3fn", "float16", "float32"),
        ("float4_e2m1fn", "bfloat16", "float32"),
        ("float4_e2m1fn", "float16", "float32"),
    ],
)
def test_every_code_meets_its_own_zero_point_and_scales(chip, stored, dtype, zero_dtype, k_is_minor):
    stored, dtype, random = jnp.dtype(stored), jnp.dtype(dtype), np.random.default_rng(0)
    headroom = unpack.least_headroom(stored, dtype) * (4.0**6 if dtype == jnp.bfloat16 else 1)
    packing = unpack.Packing(stored, k_is_minor, headroom)
    weights = random.integers(1 << packing.bits, size=packing.shape).astype(np.uint8).view(packing.dtype)
    zeros = random.integers(8, size=(1, 128)).astype(jnp.dtype(zero_dtype))
    zeros *= not packing.is_float8  # The differences would be rounded.
    scales = {name: 2 ** random.integers(4, size=(1, 128)).astype(np.float32) for name in ("low", "high")}
    inputs = {"weights": weights, "zeros": zeros, **scales}

    def body(threads, refs, scratch):
        for name in inputs:
            threads.fetch(tiles.Tile.of(scratch[name]), refs[name], lambda row: (row, True))
        threads.commit()
        threads.wait()
        exponents = -(packing.columns() >> 1) * int(dtype == jnp.bfloat16)
        found = packing.unpack(scratch["weights"].at[0], 32, 32, dtype, exponents)
        own_zeros = shifted(packing.read_zero_points(scratch["zeros"].at[0, 0]), exponents)
        found = by_row(jax.lax.sub, found, [own_zeros], dtype)
        found = by_row(jax.lax.mul, found, [packing.read_scales(scratch[x].at[0, 0]) for x in scales], dtype)
        packing.write_transposed(found.astype(jnp.float32) * headroom, scratch["out"].at[0])
        threads.sync()
        window = Window(refs["out"], (64, 128), layouts.row_numbers(64), 0)
        window.store(unpack.read_transposed(scratch["out"].at[0], 0, 128))

    scratch = {name: tiles.allocate(1, *x.shape, x.dtype) for name, x in inputs.items()}
    scratch["out"] = unpack.allocate_transposed(1, 32)
    out = {"out": jax.ShapeDtypeStruct((64, 128), jnp.float32)}
    found = jax.jit(lambda x: thread_block.launch(body, x, out, scratch, name="unpack", chip=chip, blocks=1))(
        inputs
    )
    by_k = np.float32(weights.T if k_is_minor else weights)[32:64]
    expected = (by_k - np.float32(zeros)) * np.concatenate(list(scales.values())).repeat(16, axis=0)
    expected *= 0.5 ** (np.arange(128) // 2 * (dtype == jnp.bfloat16))
    np.testing.assert_array_equal(found["out"][:32], expected)
