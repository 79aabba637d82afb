"""The PTX emulator computes what Mosaic's kernels mean, and catches each kind of fault in them."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backends.mosaic.ampere import AMPERE
from pallas_kernels.backends.mosaic.common import exact_math, gather_scatter, lanes, layouts, predicated, ptx
from pallas_kernels.backends.mosaic.common.launch import launch
from pallas_kernels.core.chip import KIB, named
from pallas_kernels.core.elementwise import bind_on_blocks, bind_without_calls, run
from pallas_kernels.dispatch import registry
from tests.backends.mosaic import test_ampere_blocks as blocks
from tests.support import emulator, toy, toy_mosaic

pytestmark = [
    pytest.mark.cuda_plugin,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="the emulator runs on a CPU"),
]

MATRIX = layouts.MATRIX


def emulate(body, inputs, outputs, scratch=(), chip="A100", **options):
    """Runs `body(*refs, scratch)`. `outputs` has arrays of the right shapes and types."""

    def specs(arrays):
        return {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in arrays.items()}

    with emulator.emulating(chip) as chip:
        start = functools.partial(
            launch,
            lambda refs, scratch: body(scratch=scratch, **refs),
            outputs=specs(outputs),
            scratch=scratch,
            sums=specs(options.pop("sums", {})),
            **{"name": "tiny", "chip": chip, "blocks": 1, "warpgroups": 1} | options,
        )
        with jax.numpy_dtype_promotion("standard"):
            return jax.tree.map(np.asarray, jax.jit(lambda inputs: start(inputs))(inputs))


def integers(shape, dtype, low=-4, high=5):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def read(ref):
    return plgpu.load(ref, layout=MATRIX, optimized=False)


def write(ref, value):
    """Straight from registers. JAX 0.12 wants to be told that this need not be coalesced."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("chip", "dtype"),
    [
        ("A100", jnp.bfloat16),
        slow("A100", jnp.int8),
        slow("A100", jnp.float16),
        slow("L4", jnp.float8_e4m3fn),
        slow("RTX 5090", jnp.float8_e5m2),
        slow("RTX 5090", jnp.bfloat16),
    ],
)
def test_a_product_in_the_fragments_that_mosaic_lays_out(chip, dtype):
    depth, total = 128 // np.dtype(dtype).itemsize, jnp.int32 if dtype == jnp.int8 else jnp.float32
    a, b = integers((64, depth), dtype), integers((16, depth), dtype)
    transforms = plgpu.TilingTransform((8, depth)), plgpu.SwizzleTransform(128)

    def body(a, b, out, scratch):
        scratch[...] = read(a)
        ptx.run("bar.sync 0;")
        left = plgpu.load(scratch, layout=plgpu.Layout.MMA_LHS(dtype))
        right = plgpu.load(b.transpose((1, 0)), layout=plgpu.Layout.MMA_RHS(dtype), optimized=False)
        ones = plgpu.layout_cast(jnp.ones((64, 16), total), plgpu.Layout.MMA_ACC(dtype))
        write(out, plgpu.mma(ones, left, right))

    want = 1 + a.astype(total) @ b.astype(total).T
    got = emulate(
        body, {"a": a, "b": b}, {"out": want}, plgpu.SMEM(a.shape, dtype, transforms=transforms), chip
    )
    np.testing.assert_array_equal(got["out"], want)


@pytest.mark.slow
def test_a_transposing_load_and_a_reduction_across_lanes():
    a, b = integers((64, 64), jnp.bfloat16, -9), integers((64, 64), jnp.bfloat16)
    transforms = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)

    def body(a, b, out, scratch):
        scratch[...] = read(b)
        ptx.run("bar.sync 0;")
        left = plgpu.load(a, layout=plgpu.Layout.MMA_LHS(a.dtype), optimized=False)
        product = plgpu.mma(
            layouts.full((64, 64), 0), left, plgpu.load(scratch, layout=plgpu.Layout.MMA_RHS(b.dtype))
        )
        write(out, product - layouts.spread(product.max(1), product.shape, 0))

    want = np.float32(a) @ np.float32(b)
    got = emulate(body, {"a": a, "b": b}, {"out": want}, plgpu.SMEM(b.shape, b.dtype, transforms=transforms))
    np.testing.assert_array_equal(got["out"], want - want.max(1, keepdims=True))


@pytest.mark.parametrize(
    ("test", "arguments"),
    [
        pytest.param(
            blocks.test_a_fetch_gathers_rows_and_fills_the_rest_with_zeros,
            (jnp.bfloat16, 2),
            marks=pytest.mark.quick,
        ),
        (blocks.test_operands_are_read_in_either_order, (jnp.float32, "TF32_TF32_F32", "registers", "rows")),
        (blocks.test_blocks_add_fragments_to_one_sum, ()),
    ],
)
def test_a_sample_of_the_building_blocks(test, arguments):
    with emulator.emulating("A100") as chip:
        test(chip, *arguments)


def elementwise(function, x, dtype, chip="A100"):
    def body(x, out, scratch):
        write(out, function(read(x)))

    return emulate(body, {"x": x}, {"out": np.empty(x.shape, dtype)}, chip=chip)["out"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["exp", "sin", "cos", "log", "tanh", "exp2"])
def test_accurate_functions_which_need_exact_rounding_and_divergent_branches(name):
    x = np.float32(np.geomspace(1e-3, 1e30 if name in ("sin", "cos", "log") else 80, 512)).reshape(64, 8)
    got = elementwise(exact_math.RULES[name], x, np.float32)
    np.testing.assert_allclose(
        got, getattr(np, name)(np.float64(x)), rtol=4e-7, atol=3e-7 * (name in ("sin", "cos"))
    )


@pytest.mark.parametrize(
    ("chip", "source", "target"),
    [
        slow("A100", jnp.float32, jnp.bfloat16),
        slow("A100", jnp.float32, jnp.float16),
        slow("A100", jnp.float32, jnp.int32),
        slow("L4", jnp.float32, jnp.float8_e4m3fn),
        slow("L4", jnp.float8_e5m2, jnp.float32),
        slow("RTX 5090", jnp.int8, jnp.bfloat16),
        slow("RTX 5090", jnp.int4, jnp.bfloat16),
    ],
)
def test_casts(chip, source, target):
    x = np.random.default_rng(0).uniform(-8, 8, (64, 32)).astype(source)
    np.testing.assert_array_equal(elementwise(lambda x: x.astype(target), x, target, chip), x.astype(target))


def mixed_bits(x):
    bits = (x * 1000).astype(jnp.int32).astype(jnp.uint32) * jnp.uint32(0x9E3779B9)
    return (bits ^ bits >> 15 | ~bits << (bits & 63)) % 1009 + bits // (bits % 7 + 1) % 4096


def divided(x):
    whole = (x * 1000).astype(jnp.int32)
    return lax.div(whole, whole % 5 + 1) + lax.rem(whole, 7) * jnp.sign(whole) + abs(whole >> 3) // 12


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["A100", "RTX 5090"])
@pytest.mark.parametrize(
    "function",
    [
        mixed_bits,
        divided,
        lambda x: jax.lax.logistic(x) / (2 + x * x),
        lambda x: lax.sqrt(abs(x)) + lax.rsqrt(1 + x**2) + jnp.log1p(abs(x)),
        lambda x: jnp.where((x > 1) != (x <= -2), jnp.clip(x, -3, 3), jnp.sign(-x)),
    ],
)
def test_users_functions(chip, function):
    x = np.float32(np.random.default_rng(0).uniform(-8, 8, (64, 8)))
    program = jax.make_jaxpr(function)(x[0, 0])
    flat = jax.make_jaxpr(lambda x: run(program, bind_without_calls, x))(x[0, 0])
    want = np.asarray(function(jnp.asarray(x)))
    got = elementwise(lambda x: run(flat, bind_on_blocks, x)[0], x, want.dtype, chip)
    np.testing.assert_allclose(got, want, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["A100", "RTX 5090"])
def test_layouts(chip):
    x, v = integers((64, 16), jnp.bfloat16), integers((64,), np.float32)

    def body(x, v, out, scratch):
        wide, down = layouts.widen(read(x)), layouts.load_vector(v, 0)
        across = layouts.spread(layouts.load_vector(v.at[:16], 1), wide.shape, 1)
        total = layouts.multiply_add(wide, layouts.spread(down, wide.shape, 0), across)
        total += layouts.ramp(lax.axis_index("block") + 3, wide.shape, 5, -1).astype(jnp.float32)
        write(out, layouts.fold_columns(total))

    want = np.float32(x) * v[:, None] + v[:16] + np.float32(3 + 5 * np.arange(64)[:, None] - np.arange(16))
    want = want[:, :8] + want[:, 8:]
    np.testing.assert_array_equal(emulate(body, {"x": x, "v": v}, {"out": want}, chip=chip)["out"], want)


@pytest.mark.slow
def test_lanes():
    x = integers((20,), np.int32, 0, 9)

    def body(x, out, scratch):
        own = lanes.load(x, lanes.index())
        found = [lanes.total(own), lanes.pick(lanes.running_total(own), 11), lanes.any_bits(own)]
        found += [lanes.any_bits(own >> 4), lanes.any_above(layouts.iota((64, 8), 1).astype(float), 6)]
        found += [lanes.any_above(layouts.iota((64, 8), 1).astype(float), 7)]
        for i, each in enumerate(found):
            write(out.at[i], layouts.full((64, 8), jnp.int32(each), jnp.int32))

    got = emulate(body, {"x": x}, {"out": np.empty((6, 64, 8), np.int32)})["out"]
    assert ([x.sum() + 12 * x[-1], x[:12].sum(), 1, 0, 1, 0] == got.T).all()


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "width"), [(jnp.bfloat16, 21), (jnp.bfloat16, 22), (jnp.float32, 22)])
def test_predicated_loads_and_gathers_stay_inside_their_arrays(dtype, width):
    x = integers((2, 50, width), dtype)

    def body(x, rows, flat, matrix, vector, gathered, scratch):
        predicated.prefetch(x, (1, 0, 8), (64, 16))
        write(matrix, predicated.load_matrix(x, (1, 0, 8), 16))
        write(vector, predicated.load_vector(rows, 99, 2, 128))
        write(gathered, gather_scatter.gather(flat, 40 * layouts.iota((64, 16), 0) - 1, MATRIX))

    inputs = {"x": x, "rows": x.reshape(100, -1), "flat": x.ravel()}
    shapes = {"matrix": (64, 16), "vector": (128,), "gathered": (64, 16)}
    got = emulate(body, inputs, {name: np.empty(shape, dtype) for name, shape in shapes.items()})
    np.testing.assert_array_equal(got["matrix"][:50, : width - 8], x[1, :, 8:])
    np.testing.assert_array_equal(got["vector"][: width - 2], x[1, -1, 2:])
    np.testing.assert_array_equal(got["gathered"][:, 9], x.take(40 * np.arange(64) - 1, mode="clip"))


@pytest.mark.slow
def test_sums_scatters_and_arguments_that_are_unused_or_out_of_order():
    x = integers((64, 8), np.float32)

    def body(a_unused, x, places, total, scratch):
        block = lax.axis_index("block")
        index = layouts.iota((64, 8), 0) * 8 + layouts.iota((64, 8), 1)
        gather_scatter.scatter(places, 3 * index + block, read(x), MATRIX)
        plgpu.atomic_add(total, read(x))

    outputs = {"places": np.empty(3 * x.size, np.float32)}
    got = emulate(body, {"a_unused": -x, "x": x}, outputs, blocks=2, sums={"total": x}, scatters=True)
    np.testing.assert_array_equal(got["total"], 2 * x)
    unwritten = np.full_like(x, np.nan)
    np.testing.assert_array_equal(got["places"], np.stack([x, x, unwritten], 2).ravel())


COPY = "cp.async.cg.shared.global [near], [far], 16; cp.async.commit_group;"
WAIT, MEET = "cp.async.wait_group 0;", "bar.sync 0;"
REVERSE = "ld.shared.v4.b32 {x0, x1, x2, x3}, [opposite]; st.global.v4.b32 [result], {x0, x1, x2, x3};"


def through_shared_memory(text, shared_bytes=2 * KIB):
    """Runs PTX in which thread i has the i-th 16 bytes of each buffer, and `opposite` is thread 127 - i's."""
    x = np.arange(512, dtype=np.float32).reshape(128, 4)
    names = (
        ".reg .b32 near, opposite, x<4>; .reg .b64 far, result;"
        "mov.b32 near, $0; mov.b32 opposite, $1; mov.b64 far, $2; mov.b64 result, $3;"
    )

    def lower(_, shared, out, x):
        offset = ptx.thread() * 16
        near, opposite = ptx.address(shared) + offset, ptx.address(shared) + (offset ^ 127 * 16)
        ptx.emit(
            f"{{ {names} {text} }}",
            near,
            opposite,
            *(ptx.address(each) + ptx.wide(offset) for each in (x, out)),
        )

    def body(x, out, scratch):
        ptx.call(lower, refs=[scratch, out], inputs=[x])

    return x, emulate(body, {"x": x}, {"out": x}, plgpu.SMEM((shared_bytes,), jnp.int8))["out"]


@pytest.mark.quick
def test_an_operation_is_dispatched_as_on_the_emulated_chip(monkeypatch):
    monkeypatch.setattr(toy_mosaic.Fill, "backend", AMPERE)
    operation = dataclasses.replace(toy.OPERATION, kernels={AMPERE: [f"{toy_mosaic.__name__}:FILL"]})
    monkeypatch.setitem(registry.OPERATIONS, operation.name, operation)
    with emulator.emulating("A100") as chip:
        out = toy.toy(**toy_mosaic.operands(), implementation="ampere")
    *_, config, chosen_for = toy.RUNS[-1]
    assert chosen_for == chip
    np.testing.assert_array_equal(out, config.block)


@pytest.mark.slow
def test_a_copy_that_is_waited_for():
    x, got = through_shared_memory(COPY + WAIT + MEET + REVERSE)
    np.testing.assert_array_equal(got, x[::-1])


@pytest.mark.slow
def test_subnormals_are_kept_although_xla_flushes_them():
    half_of_least = "mul.f32 x0, 0f00800000, 0.5; st.global.v4.b32 [result], {x0, x0, x0, x0};"
    np.testing.assert_array_equal(through_shared_memory(half_of_least)[1].view(np.int32), 0x00400000)


@pytest.mark.slow
def test_shared_memory_starts_as_nans():
    assert np.isnan(through_shared_memory(REVERSE)[1]).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            COPY + MEET + REVERSE,
            r"(?s)before thread 127 has waited for its cp.async.*ld.shared.v4.*ptx.py:\d+",
        ),
        slow(COPY + WAIT + REVERSE, "no barrier since thread 127 waited"),
        slow(COPY.replace("[far]", "[far+16]"), r"Thread 127 is out of bounds .* operand 0 of tiny"),
        slow("st.global.b32 [far], 0;", "writes to an input"),
    ],
)
def test_a_fault_in_a_kernel_raises(text, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        through_shared_memory(text)


@pytest.mark.slow
def test_more_shared_memory_than_the_chip_has():
    with pytest.raises(emulator.Fault, match=f"has {named('A100').scratch_bytes}"):
        through_shared_memory(REVERSE, 164 * KIB)


@pytest.mark.slow
def test_an_instruction_that_the_emulator_lacks_is_named():
    with pytest.raises(emulator.Unsupported, match=r"`sad\.u32 x0, x1, x2, x3`"):
        through_shared_memory("sad.u32 x0, x1, x2, x3;")


@pytest.mark.slow
def test_an_instruction_that_the_chip_lacks_does_not_compile():
    with pytest.raises(RuntimeError, match="sm_80"):
        through_shared_memory("sub.bf16x2 x0, x1, x2;")
