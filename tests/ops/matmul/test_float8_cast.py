"""One pass gives a factor's two FP8 copies, with the numbers that separate passes give."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.dispatch.primitive import launch
from pallas_kernels.dispatch.recording import record
from pallas_kernels.ops.matmul.float8.cast import Copy, cast
from tests.ops.matmul.abstract import array
from tests.support.comparing import normal
from tests.support.offline import compile_for_gpu

FP8 = jnp.float8_e4m3fn
FACTORS = {
    "activations": ((2, 128, 256), [Copy((1, 1, 128), (2,)), Copy((1, 128, 1), (0, 1))]),
    "weights": ((256, 128), [Copy((128, 128), (0,)), Copy((128, 128), (1,))]),
    "stacked weights": ((2, 128, 256), [Copy((1, 128, 128), (1,)), Copy((1, 128, 128), (2,))]),
}


@pytest.mark.parametrize("implementation", [pytest.param("xla", marks=pytest.mark.quick), "hopper"])
@pytest.mark.parametrize(
    ("factor", "dtype"),
    [("activations", jnp.bfloat16), ("weights", jnp.float32), ("stacked weights", jnp.float16)],
)
def test_one_pass_gives_what_separate_ones_do(implementation, factor, dtype):
    shape, copies = FACTORS[factor]
    (x,) = normal(shape)
    x *= (
        np.geomspace(1e-3, 100, shape[-1], dtype=np.float32)
        * np.geomspace(1, 9, shape[-2], dtype=np.float32)[:, None]
    )
    x[..., 5, :], x.flat[-1] = 0, np.inf if factor == "weights" else np.nan
    run = functools.partial(launch, implementation=implementation)

    def dequantized(x, run):
        return [copy.dequantize() for copy in cast(x, copies, run)]

    x = x.astype(dtype)
    assert [call.implementation for call in pk.explain(dequantized, x, run)] == [implementation]
    got, want = (jax.jit(dequantized, static_argnums=1)(x, each) for each in (run, None))
    np.testing.assert_array_equal(got, want)
    assert all(0 < np.isnan(each).mean() <= 0.5 for each in got)


@pytest.mark.parametrize("implementation", ["xla", "hopper"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_the_largest_finite_values_stay_finite(implementation, dtype):
    shape, copies = FACTORS["activations"]
    largest = float(jnp.finfo(dtype).max) * np.linspace(-1, -0.5, shape[1])[:, None]
    x = np.broadcast_to(largest, shape).astype(dtype)
    run = functools.partial(launch, implementation=implementation)
    by_row = jax.jit(lambda x: cast(x, copies, run)[0].dequantize(jnp.bfloat16))(x)
    np.testing.assert_allclose(np.float64(by_row), np.float64(x), rtol=0.03)


@pytest.mark.parametrize(
    ("trained", "copies"), [((0, 1), [2, 2, 2]), ((0,), [1, 1, 2]), ((1,), [1, 1, 2]), ((), [1, 1])], ids=str
)
def test_each_array_is_cast_once_and_only_for_the_products_that_run(trained, copies):
    def loss(x, w):
        return jnp.square(pk.matmul(x, w, compute_dtype=FP8)).sum()

    calls = record(jax.grad(loss, trained) if trained else loss, array(2, 128, 384), array(384, 256))
    assert sorted(len(x.problem.copies) for x in calls if x.problem.is_auxiliary) == copies


@pytest.mark.slow
@pytest.mark.cuda_plugin
@pytest.mark.parametrize("weights", ["bfloat16", "float32"])
def test_training_on_hopper_moves_no_factor_outside_our_kernels(weights):
    def step(x, w, d_out):
        layer = functools.partial(pk.matmul, compute_dtype=FP8, preferred_element_type=x.dtype)
        out, pull_back = jax.vjp(layer, x, w)
        return out, pull_back(d_out)

    report = compile_for_gpu(
        step, array(2, 8192, 4096), array(4096, 2048, dtype=weights), array(2, 8192, 2048)
    )
    assert not report.serialized and max(report.spill_bytes) <= 16
    assert len(report.shared_bytes) == 6
    assert not [
        line
        for line in report.hlo.splitlines()
        if " fusion(" in line and "f8e4m3fn[" in line.split(" fusion(")[0]
    ]
