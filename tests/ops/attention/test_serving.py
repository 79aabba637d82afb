"""Mixed batches, latent caches, and masks and mods on pages, against plain attention on a padded batch."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.core.workload import standard_noise
from pallas_kernels.dispatch import checks
from pallas_kernels.dispatch.lowering import run_kernel
from pallas_kernels.dispatch.recording import record
from pallas_kernels.ops.attention import workload
from tests.ops.attention.caches import PER_TOKEN, Storage
from tests.ops.attention.harness import ints, jit, named, normal
from tests.ops.attention.steps import Step, alibi, tree
from tests.support import offline
from tests.support.comparing import assert_close

E4M3 = jnp.float8_e4m3fn
WINDOW = {"local_window_size": (70, 0), "logits_soft_cap": 20.0, "sinks": normal((4,))}
LATENT = {"heads": 16, "dim": 576, "latent": 512}
without_tensor_float = jax.default_matmul_precision("highest")
"""On a card, two float32 programs that round to TF32 differ by more than `assert_close` allows."""

STEPS = {
    "mixed": Step((1, 0, 140, 3, 9), (200, 50, 250, 3, 9), heads=2),
    "latent": Step((1, 1), (130, 7), is_mixed=False, storage=Storage(64), **LATENT),
    "window-cap-sinks": Step((20, 1, 0, 2), (250, 130, 0, 2), options=WINDOW),
    "traced-window-alibi": Step(
        (1, 19), (250, 100), options={"local_window_size": np.array(40, np.int32), "score_mod": alibi}
    ),
    "only-decoding": Step((1, 1, 1), (256, 1, 77), spare=0),
    "only-prompts": Step((130, 64), (130, 64), heads=2, kv_heads=2, spare=0),
    "many-sequences": Step((0,) * 30 + (1, 70, 0, 6, 2), (4,) * 30 + (9, 150, 0, 6, 130), heads=2, spare=300),
    "nothing": Step((0, 0), (9, 0), spare=7),
    "fewer-rows-than-sequences": Step((0, 1, 0, 0, 1), (5, 100, 0, 3, 1), spare=0),
    "fp8": Step((37, 1), (100, 200), dim=128, storage=Storage(16, E4M3, PER_TOKEN)),
    "int4-in-groups": Step((20, 1), (100, 200), storage=Storage(16, jnp.int4, (1, 1, 1, 32))),
    "pages-of-1": Step((20, 1), (100, 200), storage=Storage(1)),
    "float16": Step((20, 2), (100, 200), dtype=np.float16, heads=6, kv_heads=2),
    "trees": Step((7, 1, 3), (133, 60, 3), mask=tree),
    "trees-padded": Step((7, 1, 3), (133, 60, 3), mask=tree, is_mixed=False),
    "tree-among-many": Step((140,), (250,), heads=1, mask=tree),
    "alibi-padded": Step((1, 1), (250, 9), options={"score_mod": alibi}, is_mixed=False),
    "reproducible": Step((1, 30, 2), (900, 300, 2), keys=1024, options={"reproducible": True}),
    "latent-128-heads": Step((1,), (100,), is_mixed=False, **LATENT | {"heads": 128}),
    "latent-wide-options": Step(
        (2, 0, 1, 2),
        (250, 9, 130, 2),
        storage=Storage(16),
        options=WINDOW | {"sinks": normal((40,)), "score_mod": alibi},
        **LATENT | {"heads": 40},
    ),
    "latent-drafts": Step((3, 2), (130, 2), is_mixed=False, mask=tree, **LATENT),
    "latent-chunk": Step((70,), (100,), is_mixed=False, **LATENT | {"heads": 2}),
    "latent-mixed": Step((6, 1), (130, 70), **LATENT),
    "latent-fp8": Step((1, 1), (130, 7), is_mixed=False, storage=Storage(64, E4M3), **LATENT),
    "latent-fp8-per-token": Step((2, 1), (130, 7), storage=Storage(16, E4M3, PER_TOKEN), **LATENT),
    "latent-fp8-in-groups": Step(
        (2, 1),
        (130, 7),
        keys=192,
        is_mixed=False,
        mask=tree,
        storage=Storage(16, E4M3, (1, 1, 1, 128)),
        **LATENT,
    ),
    "latent-odd-sizes": Step((17, 1), (65, 192), keys=192, heads=3, dim=600, latent=320, storage=Storage(24)),
    "latent-narrow": Step((5, 1), (130, 70), dim=72, latent=40, kv_heads=2, options=WINDOW),
}
CORE = {"hopper": ("mixed", "latent"), "ampere": (), "triton": ("latent-narrow",)}
ON_XLA = ("window-cap-sinks", "traced-window-alibi", "trees", "trees-padded", "latent-fp8-in-groups")


def every_step():
    for implementation, core in (CORE | {"xla": ON_XLA}).items():
        for name in STEPS:
            marks = named(implementation, slow=name not in core).marks
            if (implementation, name) != ("triton", "int4-in-groups"):  # It reads no 4 bits.
                yield pytest.param(implementation, name, marks=marks)


@pytest.mark.parametrize(("implementation", "name"), list(every_step()))
def test_a_step_gives_plain_attentions_results(implementation, name):
    STEPS[name].check(implementation)


@pytest.mark.slow
@pytest.mark.parametrize("knobs", [{"few": 1, "tile": 64}, {"few": 16, "tile": 64}], ids=str)
@pytest.mark.parametrize("implementation", ["hopper", "ampere", "xla"])
def test_other_configs(implementation, knobs):
    STEPS["mixed"].check(implementation, **knobs)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["latent-drafts", "latent-fp8-in-groups"])
@pytest.mark.parametrize(("block_q", "stages", "key_splits"), [(16, 1, 1), (64, 1, 2), (64, 3, 1)])
def test_amperes_latent_pipelines(name, block_q, stages, key_splits):
    STEPS[name].check("ampere", block_q=block_q, stages=stages, key_splits=key_splits)


@pytest.mark.slow
@pytest.mark.parametrize("splits", [0, 2, 4])
@pytest.mark.parametrize("lengths", [(1500, 0, 70), (200, 0, 130)], ids=["cut", "whole"])
def test_hoppers_wide_latent_packs_finish_whole_sequences_and_merge_the_rest(lengths, splits):
    step = Step((1, 0, 1), lengths, False, keys=1536, storage=Storage(64), heads=72, dim=320, latent=256)
    step.check("hopper", pack=64, splits=splits)


@pytest.mark.slow
@pytest.mark.parametrize("name", STEPS)
def test_hopper_lowers_for_the_card(name):
    """The interpreter takes shapes and layouts that lowering refuses."""
    kernels = offline.mosaic_kernels(offline.lower_for(*STEPS[name].program("hopper")))
    assert max(kernel.shared_bytes for kernel in kernels) <= 227 << 10


SMALL = Step((3, 0, 9), (20, 5, 30), dim=8, keys=32, kv_heads=2, dtype=np.float32)


@pytest.mark.parametrize("implementation", ["xla", named("hopper", slow=True), named("ampere", slow=True)])
def test_traced_starts_are_forced_into_order_and_range(implementation):
    _, arrays = dataclasses.replace(SMALL, dtype=jnp.bfloat16).program()
    arrays = jax.tree.map(lambda x: np.where(x == x, x, np.ones_like(x)), arrays)
    attend = jit(functools.partial(pk.paged_attention, implementation=implementation))
    for bad, meant in [((-5, 9, 2, 2**31 - 1), (0, 9, 9, 14)), ((4, -(2**31), 99, 0), (4, 4, 14, 14))]:
        got, expected = (np.float32(attend(**arrays | {"query_starts": ints(*x)})) for x in (bad, meant))
        np.testing.assert_array_equal(got, expected)
        assert got[meant[0] :].any() and not got[: meant[0]].any()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"query_starts": [0, 5, 3, 12]}, ValueError, "query_starts must be sorted"),
        ({"query_starts": [-1, 3, 3, 12]}, ValueError, "query_starts must be sorted"),
        ({"query_starts": jnp.array([0, 3, 3, 15])}, ValueError, "from 0 to the 14 rows"),
        ({"query_starts": [0, 3, 12]}, ValueError, r"\[batch \+ 1\] = \(4,\)"),
        ({"query_starts": [0.0, 3, 3, 12]}, ValueError, "query_starts must hold integers"),
        ({"query_starts": None}, ValueError, "pass query_starts"),
        ({"query_seq_lengths": [3, 0, 9]}, ValueError, "Leave query_seq_lengths out"),
        ({"query": normal((3, 4, 4, 8))}, ValueError, r"query must be \[tokens, heads, dim\]"),
        ({"mask": np.ones((14, 32), bool)}, ValueError, r"\[heads, tokens, tokens\]"),
        ({"mask": np.ones((14, 14))}, ValueError, "mask must hold bools"),
        ({"value_dim": 4}, ValueError, "value_dim is for a latent cache"),
        ({"value_pages": None}, TypeError, "value_dim must be a Python int"),
        ({"value_pages": None, "value_dim": 9}, ValueError, "from 1 to the keys' dim, 8"),
        ({"score_mod": 1.0}, TypeError, "score_mod must be a function"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        pk.paged_attention(**SMALL.program()[1] | changes)


def test_no_rows_or_no_sequences_give_zeros():
    _, arrays = SMALL.program()
    no_rows = {"query": arrays["query"][:0], "query_starts": ints(0, 0, 0, 0)}
    assert pk.paged_attention(**arrays | no_rows).shape == (0, 4, 8)
    nobody = {"page_table": arrays["page_table"][:0], "key_value_seq_lengths": ints(), "query_starts": [0]}
    out, lse = pk.paged_attention(**arrays | nobody, sinks=normal((4,)), return_residual=True)
    assert out.shape == (14, 4, 8) and not out.any() and (lse == -np.inf).all()


@pytest.mark.parametrize("latent", [pytest.param(0, marks=pytest.mark.slow), 5])
@without_tensor_float
def test_gradients_equal_a_padded_batchs(latent):
    def gradients(step):
        function, arrays = step.program()
        names = [name for name in ("query", "key_pages", "value_pages") if name in arrays]

        def loss(moving):
            return jnp.sin(function(arrays | moving)[0]).sum()

        found = jit(jax.grad(loss))({name: arrays[name] for name in names})
        return found | {"query": step.padded(np.asarray(found["query"]), 0)}

    step = dataclasses.replace(SMALL, latent=latent)
    assert_close(gradients(step), gradients(dataclasses.replace(step, is_mixed=False)))


@pytest.mark.slow
@pytest.mark.parametrize("mapped", [("query", "query_starts"), ("query", "key_pages", "value_pages")])
@without_tensor_float
def test_vmap_equals_a_loop(mapped):
    function, arrays = SMALL.program()
    other = arrays | {name: np.minimum(arrays[name], 3) for name in mapped}
    stacked = {name: np.stack([arrays[name], other[name]]) for name in mapped}
    got = jit(jax.vmap(lambda own: function(arrays | own)[0]))(stacked)
    alone = jit(function)
    assert_close(got, np.stack([alone(each)[0] for each in (arrays, other)]))


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("is_mixed", [True, False])
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto])
@without_tensor_float
def test_heads_are_sharded_without_moving_the_pool(kind, is_mixed):
    step = dataclasses.replace(SMALL, counts=(3, 9), lengths=(20, 30), mask=tree, is_mixed=is_mixed)
    function, arrays = step.program()
    expected = jit(function)(arrays)[0]
    specs = dict.fromkeys(("key_pages", "value_pages"), jax.P(None, None, "heads"))
    specs["query"] = jax.P(None, "heads") if is_mixed else jax.P("batch", None, "heads")
    specs |= {} if is_mixed else dict.fromkeys(("page_table", "key_value_seq_lengths"), jax.P("batch"))
    with jax.set_mesh(jax.make_mesh((2, 2), ("batch", "heads"), (kind, kind))):
        placed = {name: jax.device_put(x, specs.get(name, jax.P())) for name, x in arrays.items()}
        compiled = jit(function).lower(placed).compile()
        assert "all-gather" not in compiled.as_text() and "all-to-all" not in compiled.as_text()
        assert_close(compiled(placed)[0], expected)
        jax.eval_shape(jax.grad(lambda query: function(placed | {"query": query})[0].sum()), placed["query"])


@pytest.mark.parametrize(
    "name", ["trees", "traced-window-alibi", pytest.param("latent-fp8-per-token", marks=pytest.mark.slow)]
)
def test_the_tuner_can_make_and_check_a_mixed_batch(name):
    (choice,) = record(*STEPS[name].program())
    problem = choice.problem.bucketed()
    assert problem.bucketed() == problem
    sample = checks.sample(problem, jax.random.key(0))
    assert int(sample["query_lengths"].sum()) == problem.queries
    outputs = jit(lambda x: choice.kernel.run(problem, choice.config, choice.chip, x))(sample)
    spoilt = outputs | {"out": outputs["out"].at[0, -1].multiply(-1)}
    assert checks.error(problem, sample, outputs) < 1 < checks.error(problem, sample, spoilt)


@pytest.mark.slow
def test_hopper_takes_every_tile_in_use_when_it_skips_the_rest():
    """With a card's count of cores, each of a small batch's tiles would be some block's first."""
    (choice,) = record(*Step((300, 1, 1, 1, 1, 1), (300,) * 6, keys=512, heads=2).program("hopper"))
    problem, chip = choice.problem, dataclasses.replace(choice.chip, cores=3)
    sample = checks.sample(problem, jax.random.key(0))
    outputs = jit(functools.partial(run_kernel, choice.kernel, problem, choice.config, chip))(sample)
    assert checks.error(problem, sample, outputs) < 1


@pytest.mark.slow
@without_tensor_float
def test_a_step_exports_with_symbolic_sizes():
    def step(arrays):
        places = [arrays[name] for name in ("page_table", "key_value_seq_lengths")]
        new, starts = arrays["query"][:, :2], arrays["query_starts"]
        keys = pk.write_pages(arrays["key_pages"], new, *places, query_starts=starts)
        return pk.paged_attention(**arrays | {"key_pages": keys})

    _, arrays = SMALL.program()
    tokens, batch = jax.export.symbolic_shape("tokens, batch")
    sizes = {"query": tokens, "page_table": batch, "key_value_seq_lengths": batch, "query_starts": batch + 1}
    specs = {
        name: jax.ShapeDtypeStruct((sizes.get(name, len(x)), *x.shape[1:]), x.dtype)
        for name, x in arrays.items()
    }
    exported = jax.export.export(jax.jit(step))(specs)
    assert_close(exported.call(arrays), jit(step)(arrays))


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["hopper", "ampere"])
def test_the_kernels_lower_in_x64_mode(implementation):
    with jax.enable_x64():
        lowered = offline.lower_for(*serving(300, batch=4, reproducible=True, implementation=implementation))
    assert len(offline.mosaic_kernels(lowered)) >= 2


def serving(tokens, batch=64, heads=32, kv_heads=8, dim=128, dtype=None, **options):
    """A call at a server's sizes, and its abstract arguments. Without `tokens`, it decodes a padded batch."""
    pages = jax.ShapeDtypeStruct((batch * 64, 64, kv_heads, dim), jnp.bfloat16)
    pages = jax.eval_shape(lambda x: pk.quantize(x, dtype, PER_TOKEN), pages) if dtype else pages
    shapes = {"page_table": (batch, 64), "key_value_seq_lengths": (batch,)}
    shapes |= {"query_starts": (batch + 1,)} if tokens else {}
    arrays = {name: jax.ShapeDtypeStruct(shape, jnp.int32) for name, shape in shapes.items()}
    arrays["query"] = jax.ShapeDtypeStruct((*((tokens,) if tokens else (batch, 1)), heads, dim), jnp.bfloat16)
    arrays |= {"key_pages": pages, "value_pages": None if "value_dim" in options else pages}
    return lambda arrays: pk.paged_attention(**arrays, **options), arrays


WIDE = {"kv_heads": 1, "dim": 576, "value_dim": 512}
AT_SIZE = {
    "mixed": {"tokens": 1087},
    "mixed-fp8": {"tokens": 1087, "dtype": E4M3},
    "reproducible": {"tokens": 0, "reproducible": True},
    "latent-16": {"tokens": 0, "heads": 16, **WIDE},
    "latent-128": {"tokens": 0, "heads": 128, **WIDE},
    "latent-fp8": {"tokens": 0, "heads": 128, "dtype": E4M3, **WIDE},
    "latent-mixed": {"tokens": 256, "heads": 16, **WIDE},
}


@pytest.mark.parametrize("name", AT_SIZE)
def test_hopper_is_the_default_on_its_card(name):
    with offline.pretending("H100"):
        (choice,) = record(*serving(**AT_SIZE[name]))
    assert choice.kernel.implementation == "hopper" and choice.kernel.slow_path(choice.problem) is None


@pytest.mark.slow
@pytest.mark.cuda_plugin
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a real card compiles them in the other tests")
@pytest.mark.parametrize(
    ("implementation", "chip"), [("hopper", "H100"), ("ampere", "A100"), ("ampere", "L4")]
)
@pytest.mark.parametrize("name", AT_SIZE)
def test_the_kernels_compile_and_leave_the_pool_in_place(name, implementation, chip):
    function, arrays = serving(**AT_SIZE[name], implementation=implementation)
    report = offline.compile_for_gpu(function, arrays, chip=chip)
    assert not report.serialized and max(report.spill_bytes) <= 160, (report.registers, report.spill_bytes)
    if report.compiled:
        assert report.compiled.memory_analysis().temp_size_in_bytes < arrays["query"].size * 64 + (1 << 27)


@pytest.mark.parametrize(
    "options",
    [
        {"prompts": 1, "queries": 9, "latent": True},
        pytest.param({"queries": 2, "alibi": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
@without_tensor_float
def test_the_benchmarks_reference_agrees(options):
    sizes = {"batch": 3, "keys": 32, "heads": 2, "kv_heads": 1, "dim": 16, "value_dim": 8, "page_size": 8}
    call = workload.Attention(**sizes, **options, dtype="float32")
    arrays = jit(call.inputs)(standard_noise())
    assert_close(jit(call.forward)(arrays), jit(functools.partial(workload.expected, call))(arrays))
