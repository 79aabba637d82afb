"""What only a real card can show: races, very large arrays, and every knob."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.dispatch import checks
from pallas_kernels.dispatch.lowering import run_kernel
from pallas_kernels.dispatch.recording import record
from tests.ops.attention.harness import PALLAS, Case, inputs, normal

pytestmark = pytest.mark.gpu
each_kernel = pytest.mark.parametrize("implementation", PALLAS)


def on_device(seed, *shape):
    """For arrays too large to make on the host."""
    return jax.jit(lambda key: jax.random.normal(key, shape).astype(jnp.bfloat16))(jax.random.key(seed))


@pytest.mark.parametrize("implementation", [*PALLAS, "xla"])
def test_a_hundred_runs_give_the_same_bits(implementation):
    options = {
        "is_causal": True,
        "reproducible": True,
        "sinks": normal((8,)),
        "bias": normal((1, 8, 1024, 1024)),
    }
    function, arguments = Case(inputs(2, 1024, heads=8, kv_heads=2) | options).program(implementation)
    function, arguments = jax.jit(function), jax.device_put(arguments)
    differs = jax.jit(lambda one, other: {name: (x != other[name]).any() for name, x in one.items()})
    first = function(*arguments)
    for _ in range(100):
        assert not any(jax.device_get(differs(function(*arguments), first)).values())


@each_kernel
@pytest.mark.parametrize(("batch", "heads"), [(66000, 1), (1, 66000)])
def test_more_batches_or_heads_than_a_grid_axis_holds(batch, heads, implementation):
    Case(inputs(batch, 4, heads=heads, dim=16) | {"is_causal": True}).check(implementation)


@each_kernel
def test_more_than_2_to_the_31_elements(implementation):
    """Every batch element is the same case, so the last one must be right too."""
    case = Case(inputs(1, 256, heads=2, kv_heads=1, dim=128) | {"is_causal": True})
    function, arguments = case.program(implementation)
    batch = 2**31 // case.arguments["query"].size + 1

    def last_of_many(*arguments):
        copies = jax.tree.map(lambda x: jnp.broadcast_to(x, (batch, *x.shape[1:])), arguments)
        return jax.tree.map(lambda x: x[-1:], jax.lax.optimization_barrier(function(*copies)))

    case.assert_close(jax.device_get(jax.jit(last_of_many)(*arguments)))


@pytest.mark.parametrize(
    ("implementation", "length"), [("hopper", 46400), pytest.param("triton", 65600, marks=pytest.mark.triton)]
)
def test_a_mask_of_more_than_2_to_the_31_elements(implementation, length):
    """The Triton kernel refuses masks between that and 2^32."""
    main = inputs(1, length, heads=1, dim=16)

    def last_rows(main):
        mask = jax.lax.optimization_barrier(
            jnp.tri(length, dtype=bool) & ~jnp.tri(length, k=-100, dtype=bool)
        )
        return pk.flash_attention(**main, mask=mask, implementation=implementation)[:, -50:]

    options = {"query": main["query"][:, -50:], "query_offset": length - 50, "local_window_size": (99, 0)}
    Case(main | options).assert_close({"out": np.asarray(jax.jit(last_rows)(main))})


def test_128k_causal_tokens_train():
    length = 128 * 1024
    main = {"query": on_device(0, 1, length, 8, 128)}
    main |= {"key": on_device(1, 1, length, 2, 128), "value": on_device(2, 1, length, 2, 128)}
    tail = Case(
        jax.device_get(main | {"query": main["query"][:, -4:]})
        | {"is_causal": True, "query_offset": length - 4}
    )

    def step(main):
        out, pull_back = jax.vjp(lambda main: pk.flash_attention(**main, is_causal=True), main)
        (gradients,) = pull_back(jnp.zeros_like(out).at[:, -4:].set(tail.cotangents[0]))
        return gradients | {"query": gradients["query"][:, -4:], "out": out[:, -4:]}

    compiled = jax.jit(step).lower(main).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10 * main["query"].nbytes
    tail.assert_close(jax.device_get(compiled(main)))


@each_kernel
def test_two_million_packed_tokens_train_in_linear_memory(implementation):
    """Every document is the same case, so the last one must be right too."""
    case, documents = Case(inputs(1, 2048, heads=1) | {"is_causal": True}), 1024

    def last_document(main, d_out):
        main, d_out = jax.tree.map(lambda x: jnp.tile(x, (1, documents, 1, 1)), (main, d_out))
        ids = jax.lax.optimization_barrier(jnp.arange(2048 * documents)[None] // 2048)
        attend = functools.partial(
            pk.flash_attention, is_causal=True, segment_ids=ids, implementation=implementation
        )
        out, pull_back = jax.vjp(lambda main: attend(**main), main)
        return jax.tree.map(lambda x: x[:, -2048:], pull_back(d_out)[0] | {"out": out})

    arguments = inputs(1, 2048, heads=1), case.cotangents[0]
    compiled = jax.jit(last_document).lower(*arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 13 * documents * case.cotangents[0].nbytes
    case.assert_close(jax.device_get(compiled(*arguments)))


@pytest.mark.parametrize(
    ("shape", "kv_heads", "dtype", "knobs", "blocks"),
    [
        ((12, 1000, 16, 128), 16, "bfloat16", {"heads_at_once": 16}, 1),
        ((3, 4100, 32, 72), 4, "float16", {"group_splits": 1}, 1),
        ((40, 333, 12, 20), 6, "bfloat16", {}, 1),
        ((12, 1000, 16, 64), 16, "bfloat16", {}, 3),
    ],
)
def test_the_backward_kernel_zeroes_and_converts_all_of_dq(shape, kv_heads, dtype, knobs, blocks):
    """Many waves of heads, in memory that the run before left dirty, and more blocks than the card holds."""
    query = jax.ShapeDtypeStruct(shape, dtype)
    key = query.update(shape=(*shape[:2], kv_heads, shape[3]))
    attend = functools.partial(pk.flash_attention, is_causal=True, implementation="hopper")
    choice = record(jax.value_and_grad(lambda *main: attend(*main).sum()), query, key, key)[1]
    problem, chip = choice.problem, dataclasses.replace(choice.chip, cores=blocks * choice.chip.cores)
    configs = choice.kernel.configs(problem, choice.chip)
    fused = dataclasses.replace(next(config for config in configs if config.sweeps == 1), **knobs)
    apart = next(config for config in configs if config.sweeps == 2)

    @jax.jit
    def error(arrays):
        got, want = (
            run_kernel(choice.kernel, problem, config, chip, arrays)["d_query"].astype(jnp.float32)
            for config in (fused, apart)
        )
        return jnp.abs(got - want).max() / jnp.abs(want).max()

    arrays = checks.sample(problem, jax.random.key(0))
    # Both add the same terms in float32, so they differ by one rounding at most.
    assert all(error(arrays) <= float(jnp.finfo(dtype).eps) for _ in range(20))


CONFIG_CASES = {
    "causal": Case(inputs(2, 700, heads=4, kv_heads=2, dim=128) | {"is_causal": True}),
    "short": Case(inputs(70, 200, heads=2, dim=72)),
    "packed": Case(inputs(2, 520) | {"segment_ids": np.sort(np.int32(abs(normal((2, 520))) * 2))}),
}
SHARES = 3


def covering(configs):
    """A few configs that between them give every knob each of its legal values."""
    knobs = [set(dataclasses.asdict(config).items()) for config in configs]
    missing, chosen = set().union(*knobs), []
    while missing:
        best = max(knobs, key=lambda values: len(values & missing))
        missing -= best
        chosen.append(dict(best))
    return chosen


@functools.cache
def varied_configs(name, implementation):
    function, arguments = CONFIG_CASES[name].program(implementation)
    by_pass = {
        choice.problem.pass_name: covering(choice.kernel.configs(choice.problem, choice.chip))
        for choice in record(function, *arguments)
    }
    return [
        {name: configs[i % len(configs)] for name, configs in by_pass.items()}
        for i in range(max(map(len, by_pass.values())))
    ]


@each_kernel
@pytest.mark.parametrize("name", CONFIG_CASES)
@pytest.mark.parametrize("share", range(SHARES))
def test_no_config_changes_the_function(share, name, implementation):
    for config in varied_configs(name, implementation)[share::SHARES]:
        CONFIG_CASES[name].check(implementation, config=config)
