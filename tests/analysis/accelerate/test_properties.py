"""Seeded random programs keep their values and gradients, and the right ones are replaced."""

import pytest

from tests.analysis.accelerate import programs
from tests.analysis.accelerate.checks import check, reasons, replaced, rewrites

pytestmark = pytest.mark.usefixtures("on_the_cpu")


def seeds(everywhere, in_all):
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= everywhere)) for seed in range(in_all)]


@pytest.mark.parametrize("seed", seeds(2, 200))
def test_attention_is_replaced_and_equal(seed):
    fn, args, about = programs.attention(seed)
    print(about)
    found = check(fn, *args)
    assert replaced(found, "attention") or "a row that sees no key" in reasons(found)[0]


@pytest.mark.parametrize(
    "change",
    [{"of_scores": x} for x in programs.OF_SCORES.values()]
    + [{"softmax": x} for x in programs.SOFTMAXES.values()],
    ids=[*programs.OF_SCORES, *programs.SOFTMAXES],
)
@pytest.mark.parametrize("seed", seeds(1, 8))
def test_a_near_miss_of_attention_is_left_alone(change, seed):
    fn, args, about = programs.attention(seed, **change)
    found = rewrites(fn, *args, implementation="xla")
    assert reasons(found, "attention") and not replaced(found), about


@pytest.mark.parametrize("seed", seeds(3, 200))
def test_products_are_replaced_and_equal(seed):
    fn, args, about = programs.layer(seed)
    print(about)
    found = check(fn, *args)
    assert replaced(found, "product") and not reasons(found)
