"""The tuner's check of a product as long as a vocabulary."""

import jax
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.dispatch import checks
from pallas_kernels.dispatch.recording import record

pytestmark = pytest.mark.usefixtures("on_the_cpu")

TERMS = 256000


def as_tensor_cores(lhs, rhs):
    """Adds 16 terms at a time, and rounds each sum towards zero."""
    steps = np.float64(lhs).reshape(len(lhs), -1, 16).swapaxes(0, 1) @ np.float64(rhs).reshape(-1, 16, 8)
    total = np.zeros(steps.shape[1:])
    for step in steps:
        total = ((total + step).view(np.int64) >> 29 << 29).view(np.float64)
    return np.float32(total)


def test_a_sum_that_tensor_cores_truncate_passes_and_one_that_misses_a_step_fails():
    factors = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((8, TERMS), (TERMS, 8))]
    (choice,) = record(lambda x, w: pk.matmul(x, w, preferred_element_type="float32"), *factors)
    inputs = checks.sample(choice.problem, jax.random.key(0))
    lhs, rhs = np.asarray(inputs["lhs"]).reshape(8, TERMS), np.asarray(inputs["rhs"]).reshape(TERMS, 8)

    def error(out):
        return checks.error(choice.problem, inputs, {"out": out.reshape(choice.problem.outputs["out"].shape)})

    assert error(as_tensor_cores(lhs, rhs)) < 1 < error(as_tensor_cores(lhs[:, 16:], rhs[16:]))
