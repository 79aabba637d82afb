"""Each block of inline PTX in the building blocks of "ampere". Only a card or the emulator runs the PTX."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.backends.mosaic.ampere import AMPERE, mma, thread_block, tiles, unpack, windows
from pallas_kernels.backends.mosaic.ampere.tiles import Tile
from pallas_kernels.backends.mosaic.ampere.windows import Window
from pallas_kernels.backends.mosaic.common import layouts
from pallas_kernels.backends.mosaic.common.layouts import row_numbers
from pallas_kernels.core import compat
from pallas_kernels.core.chip import describe
from pallas_kernels.core.quantized import FORMATS
from tests.support import emulator

pytestmark = pytest.mark.slow


@pytest.fixture
def chip():
    if jax.default_backend() == "gpu":
        return describe(jax.devices()[0])
    return emulator.chip() or dataclasses.replace(AMPERE.interpret_target, interpreted=True)


def normal(shape, dtype, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def multiply(chip, algorithm, a, b, left="rows", right="rows", *, split=False, shifts=False, **options):
    """Each operand is stored by "rows" or by "columns", or the left one is in "registers"."""
    stored = {"a": a.T if left == "columns" else a, "b": b.T if right == "columns" else b}
    columns = b.shape[1] // (4 if split and right == "columns" else 1) + 8 * options.get("row_sums", False)
    shape = max(len(a), 64), columns

    def body(threads, refs, scratch):
        x, y = (Tile.of(scratch[name], 1) for name in "ab")
        for name, tile in {"a": x, "b": y}.items():
            threads.fetch(tile, refs[name], lambda row: (row, True))
        threads.commit()
        threads.wait()
        x = x.T if left == "columns" else x
        x = Window(refs["a"], a.shape, row_numbers(len(a)), 0).load() if left == "registers" else x
        y = y.split_among_warps() if split else y
        y = y.T if right == "columns" else y
        found = mma.product(
            algorithm, x, y, exponents=-(unpack.columns_of(y) % 33 * 2) if shifts else None, **options
        )
        found = found if right == "columns" else unpack.in_order(found, y.dtype)
        Window(refs["out"], shape, row_numbers(shape[0]), 0).store(found)

    scratch = {name: tiles.allocate(2, *x.shape, x.dtype) for name, x in stored.items()}
    out = {"out": jax.ShapeDtypeStruct(shape, jnp.float32)}
    return launch(body, stored, out, scratch, chip)["out"]


def launch(body, inputs, outputs, scratch, chip, blocks=1, **options):
    def run(inputs):
        return thread_block.launch(
            body, inputs, outputs, scratch, name="block", chip=chip, blocks=blocks, **options
        )

    found = jax.tree.map(np.asarray, jax.jit(run)(inputs))
    assert not (chip.interpreted and compat.interpreter_found_race())
    return found


def integers(shape, dtype, seed=0):
    """Every algorithm multiplies and sums them exactly."""
    return np.random.default_rng([seed, *shape]).integers(-7, 8, shape).astype(dtype)


def algorithm_for(dtype, precision, chip):
    return mma.Algorithm.of(jnp.dtype(dtype), precision, chip)


OPERANDS = [(jnp.bfloat16, None), (jnp.float32, "TF32_TF32_F32"), (jnp.float32, "highest")]


@pytest.mark.parametrize(("dtype", "precision"), OPERANDS)
@pytest.mark.parametrize("left", ["rows", "columns", "registers"])
@pytest.mark.parametrize("right", ["rows", "columns"])
def test_operands_are_read_in_either_order(chip, dtype, precision, left, right):
    a, b = integers((128, 48), dtype), integers((48, 24), dtype)
    found = multiply(chip, algorithm_for(dtype, precision, chip), a, b, left, right, row_sums=True)
    np.testing.assert_array_equal(
        found, np.float32(a) @ np.pad(np.float32(b), [(0, 0), (0, 8)], constant_values=1)
    )


@pytest.mark.parametrize("narrow", FORMATS, ids=str)
@pytest.mark.parametrize(("dtype", "precision"), [*OPERANDS, (jnp.float16, None)])
@pytest.mark.parametrize("right", ["rows", "columns"])
def test_every_narrow_code_is_read_exactly(chip, narrow, dtype, precision, right):
    count = 1 << jax.dtypes.itemsize_bits(narrow)
    codes = np.random.default_rng(0).permutation(np.arange(64 * 96) % count).astype(np.uint8)
    b = codes.view(narrow).reshape(64, 96)
    special = np.unique(codes[~np.isfinite(np.float32(b)).ravel()]).view(narrow)
    b[~np.isfinite(np.float32(b))] = 0
    b[5, : len(special)] = special  # Each spoils its own column alone.
    a = np.eye(64, dtype=dtype)
    algorithm, headroom = algorithm_for(dtype, precision, chip), 1 if dtype == jnp.float16 else 4.0**11
    found = multiply(chip, algorithm, a, b, "registers", right, row_sums=True, headroom=headroom) * headroom
    np.testing.assert_array_equal(found[5, : len(special)], np.float32(special))
    expected = np.pad(np.float32(b), [(0, 0), (0, 8)], constant_values=1)
    np.testing.assert_array_equal(found[:, len(special) :], expected[:, len(special) :])


@pytest.mark.parametrize("narrow", FORMATS, ids=str)
@pytest.mark.parametrize("right", ["rows", "columns"])
def test_narrow_codes_take_the_exponent_of_their_column(chip, narrow, right):
    codes = np.random.default_rng(0).integers(1 << jax.dtypes.itemsize_bits(narrow), size=(64, 96))
    b = codes.astype(np.uint8).view(narrow)
    b[~np.isfinite(np.float32(b))] = 0
    a, algorithm = np.eye(64, dtype=jnp.bfloat16), algorithm_for(jnp.bfloat16, None, chip)
    found = multiply(chip, algorithm, a, b, "registers", right, shifts=True)
    np.testing.assert_array_equal(found, np.float32(b) * 0.25 ** (np.arange(96) % 33))


@pytest.mark.parametrize("parts", [1, 2, 4])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    ("dtype", "stored"), [("bfloat16", "bfloat16"), ("bfloat16", "int4"), ("float32", "int8")]
)
def test_a_grid_of_warps_multiplies_two_tiles_and_scales_their_columns(
    chip, parts, is_transposed, dtype, stored
):
    a, b, scales = integers((64, 32), dtype), integers((32, 128), stored), integers((3, 128), np.float32)
    inputs = {"a": a, "b": b.T if is_transposed else b, "scales": scales}

    def body(threads, refs, scratch):
        x, y, z = (Tile.of(scratch[name]) for name in inputs)
        for name, tile in zip(inputs, (x, y, z), strict=True):
            threads.fetch(tile, refs[name], lambda row: (row, True))
        threads.commit()
        threads.wait()
        y, width = (y.T if is_transposed else y).split_columns(parts), 128 // parts
        found = mma.product(algorithm_for(dtype, None, chip), x, [y, y])[:, width:]
        found *= unpack.read_scales(z.row_band(2, 1).split_columns(parts), y, len(found))
        found = found if is_transposed else unpack.in_order(found, stored)
        for band in range(parts):
            window = Window(refs["out"], (64, width), *mma.places(band, parts, width))
            window.store(found[64 * band : 64 * band + 64])

    scratch = {name: tiles.allocate(1, *x.shape, x.dtype) for name, x in inputs.items()}
    found = launch(body, inputs, {"out": jax.ShapeDtypeStruct((64, 128), jnp.float32)}, scratch, chip)["out"]
    np.testing.assert_array_equal(found, np.float32(a) @ np.float32(b) * scales[2])


@pytest.mark.parametrize("depth", [16, 32, 80, 96, 192])
def test_the_swizzle_fits_any_width(chip, depth):
    a, b = integers((64, depth), np.float16), integers((depth, 16), np.float16)
    found = multiply(chip, algorithm_for(np.float16, None, chip), a, b, right="columns")
    np.testing.assert_array_equal(found, np.float32(a) @ np.float32(b))


def test_warps_share_sixteen_rows_and_split_the_columns(chip):
    a, b = integers((16, 32), jnp.bfloat16), integers((32, 64), jnp.bfloat16)
    found = multiply(chip, algorithm_for(jnp.bfloat16, None, chip), a, b, right="columns", split=True)
    np.testing.assert_array_equal(found, np.concatenate(np.split(np.float32(a) @ np.float32(b), 4, axis=1)))


@pytest.mark.parametrize(
    ("precision", "bits"),
    {
        "BF16_BF16_F32": 8,
        "F16_F16_F32": 11,
        "TF32_TF32_F32": 11,
        "BF16_BF16_F32_X3": 16,
        "TF32_TF32_F32_X3": 21,
        "highest": 22,
        "F32_F32_F32": 22,
    }.items(),
)
def test_float32_keeps_the_bits_of_its_algorithm(chip, precision, bits):
    a, b = normal((64, 64), np.float32), normal((64, 16), np.float32)
    truth, found = np.float64(a) @ b, multiply(chip, algorithm_for(np.float32, precision, chip), a, b)
    assert np.linalg.norm(found - truth) <= 2.0**-bits * np.linalg.norm(truth)


def test_a_mirrored_product_has_the_bits_of_the_transposed_one(chip):
    a, b = normal((64, 32), np.float32), normal((32, 64), np.float32)
    algorithm = algorithm_for(np.float32, "highest", chip)
    mirrored = multiply(chip, algorithm, b.T, a.T, right="columns", mirrored=True)
    np.testing.assert_array_equal(mirrored.T, multiply(chip, algorithm, a, b, right="columns"))


def test_parts_keep_infinities_and_nans(chip):
    a, b = normal((64, 16), np.float32), normal((16, 8), np.float32)
    a[:3, 5] = np.inf, -np.inf, np.nan
    found = multiply(chip, algorithm_for(np.float32, "highest", chip), a, b)
    np.testing.assert_array_equal(found[:3], a[:3, 5:6] * b[5])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("warpgroups", [1, 2])
def test_a_fetch_gathers_rows_and_fills_the_rest_with_zeros(chip, dtype, warpgroups):
    x = integers((100, 72), dtype)

    def body(threads, refs, buffer):
        tile = Tile.of(buffer)
        threads.fetch(tile, refs["x"], lambda row: (99 - 2 * row, row < 45), threads.number * 48)
        threads.commit()
        threads.wait()
        share = 48 // warpgroups
        band, column = tile.column_band(threads.warpgroup * share, share), threads.warpgroup * share
        identity = (layouts.iota((64, 64), 0) == layouts.iota((64, 64), 1)).astype(jnp.float32).astype(dtype)
        found = mma.product(algorithm_for(dtype, None, chip), identity, band)
        Window(refs["out"], found.shape, row_numbers(64), threads.number * 48 + column).store(found)

    out, scratch = {"out": jax.ShapeDtypeStruct((64, 96), dtype)}, tiles.allocate(1, 64, 48, dtype)
    found = launch(body, {"x": x}, out, scratch, chip, blocks=2, warpgroups=warpgroups)["out"]
    np.testing.assert_array_equal(np.float32(found), np.pad(np.float32(x)[:10:-2], [(0, 19), (0, 24)]))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_a_written_tile_is_read_as_its_transpose(chip, dtype):
    x = integers((128, 64), dtype)

    def body(threads, refs, buffer):
        first = threads.warpgroup * 64
        Tile.of(buffer).row_band(first, 64).write(
            Window(refs["x"], (64, 64), first + row_numbers(64), 0).load()
        )
        threads.sync()
        half = Tile.of(buffer).column_band(threads.warpgroup * 32, 32)
        found = mma.product(algorithm_for(dtype, None, chip), Tile.of(buffer).T, half)
        Window(refs["out"], (64, 32), row_numbers(64), threads.warpgroup * 32).store(found)

    out, scratch = {"out": jax.ShapeDtypeStruct((64, 64), jnp.float32)}, tiles.allocate(1, 128, 64, dtype)
    found = launch(body, {"x": x}, out, scratch, chip, warpgroups=2)["out"]
    np.testing.assert_array_equal(found, np.float32(x).T @ np.float32(x))


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("width", [70, 71])
def test_windows_transpose_up_to_the_edges(chip, dtype, width):
    x = integers((21, width), dtype)

    def body(_, refs, __):
        rows = row_numbers(128)
        for name, shape, source, target in [
            (
                "across",
                (128, 24),
                (0, rows, jnp.where(rows < width, 21, 0), 0),
                (rows, 0, jnp.where(rows < width, 22, 0)),
            ),
            (
                "down",
                (128, 72),
                (rows, 0, jnp.where(rows < 21, width, 0)),
                (0, rows, jnp.where(rows < 22, width, 0), 0),
            ),
        ]:
            Window(refs[name], shape, *target).store(Window(refs["x"], shape, *source).load())

    wide = jnp.float32 if dtype == jnp.int8 else dtype
    out = dict.fromkeys(("across", "down"), jax.ShapeDtypeStruct((width, 22), wide))
    for found in launch(body, {"x": x}, out, (), chip).values():
        np.testing.assert_array_equal(np.float32(found), np.pad(np.float32(x).T, [(0, 0), (0, 1)]))


@pytest.mark.parametrize("width", [72, 96, 70])
def test_a_window_is_stored_in_pieces_up_to_the_edges(chip, width):
    x = normal((100, width), jnp.bfloat16)

    def body(_, refs, __):
        place = (128, 96), row_numbers(128), 0, jnp.where(row_numbers(128) < len(x), width, 0)
        Window(refs["out"], *place).store(Window(refs["x"], *place).load(), in_pieces=True)

    found = launch(body, {"x": x}, {"out": jax.ShapeDtypeStruct(x.shape, x.dtype)}, (), chip)["out"]
    np.testing.assert_array_equal(np.float32(found), np.float32(x))


def test_blocks_add_fragments_to_one_sum(chip):
    x = integers((3 * 64, 24), np.float32)

    def body(threads, refs, _):
        values = Window(refs["x"], (64, 24), threads.number * 64 + row_numbers(64), 0).load()
        windows.add_in_fragments(refs["sum"], threads.number & 1, values)

    sums = {"sum": jax.ShapeDtypeStruct((2, 64 * 24), jnp.float32)}
    found = windows.from_fragments(launch(body, {"x": x}, {}, (), chip, blocks=3, sums=sums)["sum"])
    np.testing.assert_array_equal(found, [x[:64] + x[128:], x[64:128]])


@pytest.mark.parametrize(("columns", "warpgroups"), [(16, 2), (320, 1)])
def test_a_gathered_row_has_zeros_where_there_is_no_source_and_repeats(chip, columns, warpgroups):
    x, shape = normal((1000,), np.float32), (64, columns - 8)

    def body(threads, refs, scratch):
        tile = Tile.of(scratch, 1)
        threads.gather(tile, refs["x"], lambda i: (999 - 3 * i, i & 3 > 0))
        threads.commit()
        threads.wait()
        rows = row_numbers(64) + 64 * threads.warpgroup
        Window(refs["out"], shape, rows, 0).store(tile.column_band(8, shape[1]).repeated(64))

    out = {"out": jax.ShapeDtypeStruct((64 * warpgroups, shape[1]), jnp.float32)}
    scratch = tiles.allocate(2, 1, columns, jnp.float32)
    found = launch(body, {"x": x}, out, scratch, chip, warpgroups=warpgroups)["out"]
    i = np.arange(8, columns)
    np.testing.assert_array_equal(found, np.broadcast_to(x[999 - 3 * i] * (i & 3 > 0), found.shape))


def test_row_sums_come_apart_from_a_product_across_scheduling_barriers(chip):
    a, b = integers((128, 32), jnp.bfloat16), integers((32, 16), jnp.bfloat16)

    def body(threads, refs, scratch):
        threads.fetch(Tile.of(scratch), refs["b"], lambda row: (row, True))
        threads.commit()
        threads.wait()
        left = Window(refs["a"], a.shape, row_numbers(128), 0).load()
        algorithm, ones = algorithm_for(a.dtype, None, chip), layouts.full((128, 16), 1.0)
        product, sums = mma.split_row_sums(
            mma.product(algorithm, left, Tile.of(scratch), ones, row_sums=True)
        )
        mma.scheduling_barrier()
        difference = product - layouts.spread(sums, product.shape, 0)
        Window(refs["out"], product.shape, row_numbers(128), 0).store(difference)

    out = {"out": jax.ShapeDtypeStruct((128, 16), jnp.float32)}
    found = launch(body, {"a": a, "b": b}, out, tiles.allocate(1, *b.shape, b.dtype), chip)["out"]
    np.testing.assert_array_equal(found, 1 + np.float32(a) @ (np.float32(b) - 1))
