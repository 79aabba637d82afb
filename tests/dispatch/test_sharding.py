import functools

import jax
import numpy as np
import pytest
from jax import P

from pallas_kernels.dispatch.recording import record
from tests.support.comparing import with_gradients
from tests.support.meshes import AXIS_TYPES, collectives, cpu_mesh, place
from tests.support.toy import RUNS, reference, toy

every_mesh = pytest.mark.parametrize("kind", AXIS_TYPES)
HEADS = P("data", None, "model")


def operands(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def check(mesh, fn, want, args, specs):
    placed = place(mesh, args, specs)
    with jax.set_mesh(mesh):
        compiled = jax.jit(with_gradients(fn)).lower(*placed).compile()
        got = compiled(*placed)
    close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-3)
    jax.tree.map(close, got, jax.jit(with_gradients(want))(*args))
    return collectives(compiled)


@pytest.mark.quick
@every_mesh
@pytest.mark.parametrize(
    ("shapes", "specs"),
    [
        ([(4, 4, 2), (4, 8)], [P("data", "model"), P("data")]),
        ([(1, 1, 2), (1, 8)], [P(), P()]),
    ],
    ids=["grouped", "shared"],
)
def test_labelled_axes_are_split_without_moving_data(kind, shapes, specs):
    sent = check(cpu_mesh(kind), toy, reference, operands((4, 8, 8, 2), *shapes), [HEADS, *specs])
    assert set(sent) == {"all-reduce"}
    assert {problem.inputs["x"].shape for _, problem, *_ in RUNS} == {(2, 8, 2, 2)}


@every_mesh
def test_heads_are_split_even_if_an_operand_has_fewer_than_there_are_devices(kind):
    check(cpu_mesh(kind), toy, reference, operands((4, 8, 8, 2), (4, 2, 2), (4, 8)), [HEADS, P("data"), P()])
    assert {problem.inputs["x"].shape for _, problem, *_ in RUNS} == {(2, 8, 2, 2)}


@every_mesh
@pytest.mark.parametrize(
    "specs",
    [
        (P(None, "model"), P(), P(None, "data")),
        (HEADS, P(), P("model")),
        (P(), P("data"), P()),
        (P(("data", "model")), P(None, None, "data"), P()),
        (P(), P(), P()),
    ],
    ids=["unsplittable", "at odds", "only a small operand", "two axes in one", "replicated"],
)
def test_any_other_sharding_gives_the_right_answer(kind, specs):
    check(cpu_mesh(kind), toy, reference, operands((8, 8, 8, 2), (8, 2, 2), (8, 8)), specs)


@every_mesh
def test_a_mapped_axis_may_be_sharded_along_with_the_batch(kind):
    args = operands((4, 4, 8, 8, 2), (1, 2, 2), (4, 8))
    mapped = [jax.vmap(fn, (0, None, None)) for fn in (toy, reference)]
    sent = check(cpu_mesh(kind), *mapped, args, [P("data", "model"), P(), P("model")])
    assert set(sent) == {"all-reduce"}


@pytest.mark.quick
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("implementation", [None, "triton"])
def test_inside_shard_map_replicated_inputs_get_summed_gradients(check_vma, implementation):
    mesh, specs = cpu_mesh("explicit"), (HEADS, P(), P("data"))
    local = functools.partial(toy, implementation=implementation)
    fn = jax.shard_map(local, in_specs=specs, out_specs=HEADS, check_vma=check_vma)
    assert set(check(mesh, fn, reference, operands((4, 8, 8, 2), (1, 1, 2), (4, 8)), specs)) == {"all-reduce"}


@every_mesh
@pytest.mark.parametrize("implementation", [None, "triton"])
def test_inside_a_partly_manual_shard_map(kind, implementation):
    local = functools.partial(toy, implementation=implementation)
    fn = jax.shard_map(local, in_specs=P("data"), out_specs=P("data"), axis_names={"data"})
    args = operands((4, 8, 8, 2), (4, 4, 2), (4, 8))
    check(cpu_mesh(kind), fn, reference, args, [HEADS, P("data", "model"), P("data")])


@every_mesh
def test_an_interpreted_kernel_runs_on_sharded_operands(kind):
    args, specs = operands((4, 8, 8, 2), (4, 4, 2), (4, 8)), [HEADS, P("data", "model"), P("data")]
    check(cpu_mesh(kind), functools.partial(toy, implementation="triton"), reference, args, specs)


@pytest.mark.quick
@every_mesh
def test_equal_sharded_layers_are_lowered_once(kind):
    def model(x, weight, shift):
        for _ in range(8):
            x = x + toy(x, weight, shift)[..., None]
        return x

    mesh, args = cpu_mesh(kind), operands((4, 8, 8, 2), (4, 4, 2), (4, 8))
    with jax.set_mesh(mesh):
        jax.jit(model)(*place(mesh, args, [HEADS, P("data", "model"), P("data")]))
    assert len(RUNS) == 1


@every_mesh
def test_sharded_arrays_need_neither_jit_nor_a_current_mesh(kind):
    args = operands((4, 8, 8, 2), (4, 4, 2), (4, 8))
    placed = place(cpu_mesh(kind), args, [HEADS, P("data", "model"), P("data")])
    for fn in (toy, jax.jit(toy)):
        got = fn(*placed)
        np.testing.assert_allclose(got, reference(*args), rtol=1e-4, atol=1e-4)
        assert got.addressable_shards[0].data.shape == (2, 8, 2)
    assert [choice.problem.inputs["x"].shape for choice in record(toy, *placed)] == [(2, 8, 2, 2)]


@pytest.mark.quick
@every_mesh
@pytest.mark.parametrize("implementation", [None, "triton"])
def test_under_a_mesh_no_array_needs_to_be_placed_on_it(kind, implementation):
    args = operands((4, 8, 8, 2), (4, 4, 2), (4, 8))
    with jax.set_mesh(cpu_mesh(kind)):
        got = jax.jit(functools.partial(toy, implementation=implementation))(*args)
    np.testing.assert_allclose(got, reference(*args), rtol=1e-4, atol=1e-4)


@every_mesh
def test_a_sharded_program_can_be_exported(kind):
    mesh, args = cpu_mesh(kind), operands((4, 8, 8, 2), (4, 4, 2), (4, 8))
    placed = place(mesh, args, [HEADS, P("data", "model"), P("data")])
    with jax.set_mesh(mesh):
        exported = jax.export.export(jax.jit(toy), platforms=["cpu"])(*placed)
        got = exported.call(*placed)
    np.testing.assert_allclose(got, reference(*args), rtol=1e-4, atol=1e-4)
