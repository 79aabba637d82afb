"""`compute_dtype` rounds what the docs say, in all three products, and nothing else."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import print_saved_residuals
from jax.sharding import PartitionSpec as P

import pallas_kernels as pk
from tests.support.comparing import assert_close, normal, with_gradients
from tests.support.meshes import AXIS_TYPES, collectives, cpu_mesh, place
from tests.support.products import IMPLEMENTATIONS, named

BF16, F16, F32, FP8 = jnp.bfloat16, jnp.float16, jnp.float32, jnp.float8_e4m3fn
SUMS_ONLY = 2e-6
"""Of the largest element: what float32 sums may differ by. Rounding a result to 16 bits costs far more."""


def operands(m=160, k=256, n=136):
    """Activations with an offset and outlier channels, and cotangents whose rows differ widely in size."""
    x, w, dy = normal((m, k), (k, n), (m, n))
    x[:, ::50] *= 60
    return x + 1, w * 0.02, dy * np.geomspace(1e-2, 1, m, dtype=np.float32)[:, None]


def scale_of(largest):
    """Of the eight scales from the least power of two that fits, the one that rounds `largest` least."""
    scales = 2 ** np.ceil(np.log2(np.float64(largest) / 448 or 1)) * np.linspace(1, 2, 8, endpoint=False)
    steps = 16 * np.frexp(np.float64(largest * np.float32(1 / scales)))[0]
    return scales[np.abs(steps - steps.round()).argmin()]


def in_blocks(x, rows, columns):
    out = np.zeros(x.shape)
    for i in range(0, x.shape[0], rows):
        for j in range(0, x.shape[1], columns):
            block = np.float32(x[i : i + rows, j : j + columns])
            scale = scale_of(np.abs(block).max())
            values = (block * np.float32(1 / scale)).astype(FP8)
            out[i : i + rows, j : j + columns] = values.astype(np.float64) * scale
    return out


def factors(x, w, dy, dtype):
    """The two factors of the result, of x's gradient and of w's gradient."""
    if dtype != FP8:
        x, w, dy = (a.astype(dtype).astype(np.float64) for a in (x, w, dy))
        return (x, w), (dy, w.T), (x.T, dy)
    w, dy = in_blocks(w, 128, 128), dy.astype(BF16)
    by_rows = functools.partial(in_blocks, rows=1, columns=128)
    return (by_rows(x), w), (by_rows(dy), w.T), (by_rows(x.T), by_rows(dy.T).T)


def both_passes(fn, x, w, dy):
    out, pull_back = jax.vjp(fn, x, w)
    return out, *pull_back(dy)


def cases(dtype, without=()):
    """Every implementation but those that refuse such a product."""
    return [named(x, dtype, slow=x != "xla") for x in IMPLEMENTATIONS if x not in without]


def tolerance(dtype):
    """FP8 tensor cores cut each of a step's 128 terms off at 13 bits, which adds up to some 2**-11."""
    return 2**-9 if dtype == FP8 and jax.default_backend() == "gpu" else SUMS_ONLY


@pytest.mark.parametrize(("implementation", "dtype"), cases(BF16) + cases(FP8, ["tpu"]))
@pytest.mark.parametrize("sizes", [(160, 256, 136), (128, 256, 128)], ids=["odd", "whole blocks"])
def test_all_three_products_multiply_the_rounded_factors(implementation, dtype, sizes):
    x, w, dy = operands(*sizes)
    ours = functools.partial(pk.matmul, compute_dtype=dtype, implementation=implementation, config={})
    got = jax.jit(functools.partial(both_passes, ours))(x, w, dy)
    assert_close(got, tuple(np.float32(a @ b) for a, b in factors(x, w, dy, dtype)), tolerance(dtype))


@pytest.mark.parametrize(("implementation", "dtype"), cases(BF16, ["tpu"]) + cases(FP8, ["tpu", "triton"]))
def test_a_ragged_product_ignores_rows_past_its_groups(implementation, dtype):
    x, w, dy = operands(k=128)
    sizes, stacked = np.int32([100, 0, 40]), np.stack([w, w, 2 * w])
    x[140:], dy[140:] = 0, 0
    forward, lhs_gradient, (left, right) = factors(x, w, dy, dtype)
    x[140:], dy[140:] = np.inf, 1e9

    def ours(x, w):
        return pk.ragged_dot(x, w, sizes, compute_dtype=dtype, implementation=implementation, config={})

    got = jax.jit(functools.partial(both_passes, ours))(x, stacked, dy)
    by_row = np.repeat([1, 2, 0], [100, 40, 20])[:, None]
    groups = [slice(0, 100), slice(0), slice(100, 140)]
    want = [by_row * (a @ b) for a, b in (forward, lhs_gradient)]
    want.append(np.stack([left[:, rows] @ right[rows] for rows in groups]))
    assert_close(got, tuple(map(np.float32, want)), tolerance(dtype))


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [BF16, F16, FP8])
def test_results_and_gradients_keep_their_dtypes(dtype):
    def layer(x, gate, up, bias):
        options = {"compute_dtype": dtype, "preferred_element_type": BF16}
        return pk.matmul(pk.gated_matmul(x, gate, up, **options), up.T, bias=bias, **options)

    args = [np.zeros((2, 8, 16), BF16), *normal((16, 32), (16, 32), (16,))]
    with jax.numpy_dtype_promotion("standard"):
        out, gradients = jax.eval_shape(with_gradients(layer), *args)
    assert (out.dtype, [x.dtype for x in gradients]) == (BF16, [x.dtype for x in args])


@pytest.mark.parametrize(("dtype", "bound"), [(BF16, 2**-7), (FP8, 2**-3)])
def test_epilogues_and_several_summed_axes_stay_near_float32(dtype, bound):
    def layer(x, out, gate, up, bias, **options):
        x = pk.dot_general(x, out, (((2, 3), (1, 2)), ((), ())), **options)
        hidden = pk.gated_matmul(x / 16, gate / 6, up, **options)
        return pk.matmul(hidden / 8, up.T / 8, bias=bias, activation=jax.nn.gelu, residual=x, **options)

    def gradients(**options):
        loss = lambda *args: jnp.square(layer(*args, **options)).sum()  # noqa: E731
        return jax.jit(jax.grad(loss, range(5)))(*args)

    args = normal((2, 130, 2, 136), (40, 2, 136), (40, 64), (40, 64), (40,))
    for got, want in zip(gradients(compute_dtype=dtype), gradients(precision="highest"), strict=True):
        assert bound / 64 < np.linalg.norm(got - want) / np.linalg.norm(want) < bound


@pytest.mark.parametrize(("dtype", "name"), [(BF16, "bf16"), (FP8, "f8_e4m3fn")])
def test_the_backward_pass_keeps_only_the_narrow_copies(dtype, name, capsys):
    x, w, _ = operands()
    print_saved_residuals(functools.partial(pk.matmul, compute_dtype=dtype), x, w)
    kept = {line.split()[0] for line in capsys.readouterr().out.splitlines()}
    assert kept - {"f32[2,256]", "f32[2,2]"} == {f"{name}[160,256]", f"{name}[256,136]"}


def test_float8_keeps_tiny_and_huge_blocks_and_shows_a_nan():
    x, w, _ = operands(m=4)
    x *= np.float32([[1e-30], [1e30], [0], [1]])
    x[3, 200] = np.nan
    got = np.asarray(pk.matmul(x, w, compute_dtype=FP8))
    want = in_blocks(x[:3], 1, 128) @ in_blocks(w, 128, 128)
    assert np.all(np.abs(got[:3] - want) <= tolerance(FP8) * np.abs(want).max(1, keepdims=True))
    assert np.isnan(got[3]).all()


def test_float8_hardly_rounds_an_outlier_channel():
    """With powers of two as scales, it would err by 2.2% on average."""
    x = np.zeros((512, 128), np.float32)
    x[:, 7] = np.geomspace(100, 3000, len(x))
    got = pk.matmul(x, np.eye(128, dtype=np.float32), compute_dtype=FP8)
    assert np.abs(got[:, 7] / x[:, 7] - 1).mean() < 0.01


def test_a_quantized_operand_stays_as_it_is():
    x, w, dy = operands()
    weights = pk.quantize(w, jnp.int8, (None, 1))
    ours, pull_back = jax.vjp(lambda x: pk.matmul(x, weights, compute_dtype=BF16), x)
    assert_close(ours, pk.matmul(x.astype(BF16), weights, preferred_element_type=F32), SUMS_ONLY)
    assert_close(pull_back(dy)[0], dy @ weights.dequantize().T, 2**-7)


@pytest.mark.parametrize("kind", AXIS_TYPES)
def test_float8_is_the_same_function_when_sharded(kind):
    x, w, dy = operands(256, 256, 512)
    step = jax.jit(functools.partial(both_passes, functools.partial(pk.matmul, compute_dtype=FP8)))
    with jax.default_device(jax.devices("cpu")[0]):
        want, mesh = step(x, w, dy), cpu_mesh(kind)
    with jax.set_mesh(mesh):
        args = place(mesh, (x, w, dy), (P("data"), P(None, "model"), P("data", "model")))
        compiled = step.lower(*args).compile()
        assert_close(compiled(*args), want, SUMS_ONLY)
    assert set(collectives(compiled)) == {"all-reduce"}


def test_float8_under_vmap_scan_and_checkpoint():
    x, w, _ = operands(16, 136, 136)
    layer = functools.partial(pk.matmul, compute_dtype=FP8)

    def scanned(x, w):
        return jax.lax.scan(lambda _, row: (None, jax.checkpoint(layer)(row, w)), None, x)[1]

    runs = (jax.vmap(layer, (0, None)), scanned, lambda x, w: jnp.stack([layer(row, w) for row in x]))
    mapped, looped, want = (jax.jit(with_gradients(run))(np.stack([x, -3 * x]), w) for run in runs)
    assert_close([mapped, looped], [want, want], 2**-8)


def test_bfloat16_has_second_derivatives_and_forward_mode():
    x, w, _ = operands(8, 16, 8)

    def second(**options):
        first = jax.grad(lambda w: jnp.square(pk.matmul(x, w, **options)).sum())
        return jax.jit(jax.grad(lambda w: jnp.square(first(w)).sum()))(w)

    assert_close(second(compute_dtype=BF16), second(precision="highest"), 2**-6)
    plain = functools.partial(pk.matmul, compute_dtype=BF16, implementation="xla")
    out, tangent = jax.jvp(plain, (x, w), (x, w))
    assert_close(tangent, 2 * out, SUMS_ONLY)
    with pytest.raises(TypeError, match="8-bit compute_dtype has no second derivative"):
        second(compute_dtype=FP8)
    with pytest.raises(TypeError, match="no 8-bit compute_dtype"):
        jax.jvp(functools.partial(plain, compute_dtype=FP8), (x, w), (x, w))


@pytest.mark.parametrize(
    ("dtype", "operand", "message"),
    [(jnp.int8, F32, "must be None or one of"), (BF16, jnp.int32, "real floats, not int32")],
)
def test_what_cannot_be_rounded_is_refused(dtype, operand, message):
    with pytest.raises(TypeError, match=message):
        pk.matmul(jnp.ones((2, 2), operand), jnp.ones((2, 2), operand), compute_dtype=dtype)


@pytest.mark.parametrize(
    "implementation", [named(x, slow=x != "xla") for x in ("xla", "hopper", "ampere", "triton")]
)
@pytest.mark.parametrize("k", [128, 256])
def test_float8_does_not_overflow_on_the_way_to_a_finite_result(implementation, k):
    x, w = jnp.full((128, k), 2.0**120, BF16), jnp.eye(k, 128, dtype=BF16) / 4
    got = pk.matmul(x, w, compute_dtype=FP8, implementation=implementation)
    np.testing.assert_array_equal(np.float64(got), 2.0**118)
