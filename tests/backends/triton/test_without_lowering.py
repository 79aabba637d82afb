"""A JAX whose Pallas cannot lower to Triton. Where this one can, that is hidden from the package."""

import sys

import jax
import pytest

import pallas_kernels as pk
from pallas_kernels.backends import triton
from pallas_kernels.core import compat
from pallas_kernels.core.chip import named
from pallas_kernels.dispatch.choice import choose
from tests.backends.triton.models import problems
from tests.support import offline

pytestmark = pytest.mark.quick

ADVICE = "has no Triton lowering; this package's triton extra installs one that has"


@pytest.fixture(autouse=True)
def _without_lowering(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    monkeypatch.setattr(triton, "plt", compat.triton_lowering())


@pytest.mark.parametrize(("chip", "model"), [("MI300X", "vit"), ("MI300X", "qwen-3-experts")])
def test_calls_fall_back_and_name_the_fix(chip, model, caplog):
    assert {choose(problem, named(chip)).kernel.implementation for problem in problems(model)} == {"xla"}
    assert ADVICE in caplog.text


@pytest.mark.parametrize(
    ("chip", "model"), [("CPU", "vit"), ("H100", "gpt-2"), ("A100", "qwen-3-experts"), ("L4", "llama-3-mlp")]
)
def test_calls_that_would_not_use_it_hear_nothing(chip, model, caplog):
    for problem in problems(model):
        assert not choose(problem, named(chip)).refusals
    assert not caplog.text


@pytest.mark.parametrize(("operation", "operands"), [(pk.flash_attention, 3), (pk.matmul, 2)])
def test_naming_it_raises_with_the_fix(operation, operands):
    arguments = [jax.ShapeDtypeStruct((1, 16, 16, 16), "bfloat16")] * operands
    with pytest.raises(ValueError) as error:
        offline.lower_for(lambda *xs: operation(*xs, implementation="triton"), *arguments, chip="A100")
    assert ADVICE in str(error.value)


def test_an_older_jax_is_not_advised_where_it_would_not_help():
    (problem, *_) = problems("vit")
    wide = problem.with_operands({name: x.update(dtype="float64") for name, x in problem.operands})
    assert "not float64" in dict(choose(wide, named("MI300X")).refusals)["triton"]
