import itertools

import jax
import numpy as np
import pytest

from pallas_kernels.dispatch.recording import record
from tests.support.comparing import with_gradients
from tests.support.toy import reference, toy

SHAPES = {
    "full": ((2, 3, 4, 2), (2, 2, 2), (2, 3)),
    "shared": ((2, 3, 4, 2), (1, 1, 2), (1, 3)),
    "batch of one": ((1, 3, 4, 2), (1, 2, 2), (1, 3)),
}


def operands(shapes, in_axes, size=3):
    rng = np.random.default_rng(0)
    shapes = [
        s if axis is None else (*s[:axis], size, *s[axis:]) for s, axis in zip(shapes, in_axes, strict=True)
    ]
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def assert_like_reference(transform, args):
    got, want = jax.jit(lambda *args: [transform(fn)(*args) for fn in (toy, reference)])(*args)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-4, strict=True), got, want)


@pytest.mark.parametrize("shapes", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("in_axes", list(itertools.product((None, 0), (None, 2), (None, 1)))[1:], ids=str)
def test_any_subset_of_operands_can_be_mapped(shapes, in_axes):
    assert_like_reference(lambda fn: jax.vmap(with_gradients(fn), in_axes), operands(shapes, in_axes))


@pytest.mark.quick
@pytest.mark.parametrize("size", [0, 1, 2])
def test_nested_maps_over_different_operands(size):
    def nested(fn):
        return jax.vmap(jax.vmap(with_gradients(fn), (0, None, None)), (None, 0, None))

    x, _, shift = operands(SHAPES["batch of one"], (0, None, None))
    _, weight, _ = operands(SHAPES["batch of one"], (None, 0, None), size)
    assert_like_reference(nested, (x, weight, shift))


def shapes_run(fn, *args):
    return [{name: x.shape for name, x in choice.problem.operands} for choice in record(fn, *args)]


def test_a_shared_operand_of_batch_one_is_not_copied():
    args = operands(SHAPES["batch of one"], (0, None, None))
    assert shapes_run(jax.vmap(toy, (0, None, None)), *args) == [
        {"x": (3, 3, 4, 2), "weight": (1, 2, 2), "shift": (1, 3)}
    ]


def test_a_large_shared_operand_is_looped_over_and_not_copied():
    shapes = ((2, 4096, 8, 256), (100, 2, 2, 256), (2, 4096))
    args = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    assert shapes_run(jax.vmap(toy, (None, 0, None)), *args)[0]["x"] == shapes[0]
