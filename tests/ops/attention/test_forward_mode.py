"""`forward_mode=True`: tangents against differences of the float64 oracle, and JAX's transformations."""

import collections
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.core.chip import named as chip_named
from pallas_kernels.core.workload import standard_noise
from pallas_kernels.dispatch import registry
from pallas_kernels.dispatch.lowering import run_kernel
from pallas_kernels.dispatch.recording import count, record
from pallas_kernels.ops.attention.ampere.kernel import TANGENT
from pallas_kernels.ops.attention.problem import MAIN_OPERANDS
from pallas_kernels.ops.attention.workload import Attention
from tests.backends.tpu.models import array
from tests.ops.attention import oracle
from tests.ops.attention.harness import ON_GPU, Case, _dropout_factor, inputs, ints, jit, named, normal
from tests.ops.attention.test_trained_numbers import common_parts, distance, offset_scores, outlier_channels
from tests.support import emulator, offline

ON_KERNELS = [named(None), named("ampere", slow=True), named("hopper", slow=True)]
each_kernel = pytest.mark.parametrize("implementation", ["ampere", "hopper"])
attend = functools.partial(pk.flash_attention, forward_mode=True)


def tangents_of(arguments, names=MAIN_OPERANDS):
    return {name: normal(arguments[name].shape, arguments[name].dtype, 9 + i) for i, name in enumerate(names)}


def true_tangents(arguments, tangents, step=1e-6):
    def moved(sign):
        changed = {
            name: np.float64(arguments[name]) + sign * step * np.float64(x) for name, x in tangents.items()
        }
        return oracle.truth(arguments | changed, *Case(arguments).cotangents, _dropout_factor(arguments))

    ahead, behind = moved(1), moved(-1)
    return [
        (np.nan_to_num(ahead[name]) - np.nan_to_num(behind[name])) / (2 * step) for name in ("out", "lse")
    ]


def found_tangents(function, arguments, tangents, **options):
    arrays = {name: x for name, x in arguments.items() if isinstance(x, np.ndarray)}

    def run(arrays, tangents):
        primals = {name: arrays[name] for name in tangents}
        return jax.jvp(
            lambda moving: function(**arguments | arrays | moving, **options), (primals,), (tangents,)
        )[1]

    return jit(run)(arrays, tangents)


def check(arguments, implementation, names=MAIN_OPERANDS, **options):
    """On normal noise, plain attention errs by a little over one rounding of its products' operands."""
    tangents = tangents_of(arguments, names)
    options |= {"implementation": implementation, "return_residual": True}
    found = found_tangents(attend, arguments, tangents, **options)
    is_exact = arguments.get("precision") == "highest"
    rounding = 2.0**-19 if is_exact else max(float(jnp.finfo(arguments["query"].dtype).eps), 2.0**-10)
    for result, truth in zip(found, true_tangents(arguments, tangents), strict=True):
        assert np.linalg.norm(np.float64(result) - truth) <= rounding * max(np.linalg.norm(truth), 1e-3)


def small(**sizes):
    return inputs(2, 70, 90, heads=2, kv_heads=1, **{"dim": 24, "value_dim": 40} | sizes)


OPTIONS = {
    "causal": small() | {"is_causal": True, "query_offset": ints(20, -9)},
    "window": small(dtype=np.float16) | {"local_window_size": (17, 3), "scale": -0.3},
    "lengths": small() | {"query_seq_lengths": ints(70, 5), "key_value_seq_lengths": ints(0, 33)},
    "segments": inputs(1, 150, dim=16) | {"segment_ids": np.int32(np.arange(150)[None] // 47)},
    "capped": small() | {"logits_soft_cap": 2.0, "scale": np.array(0.4, np.float32)},
    "bias": small() | {"bias": np.where(normal((1, 2, 70, 90)) > 1, -np.inf, normal((1, 2, 70, 90), seed=1))},
    "sinks": small() | {"sinks": 3 + normal((2,)), "mask": normal((2, 1, 70, 90)) > 0},
    "dropout": small() | {"dropout_rate": 0.25, "dropout_rng": jax.random.key(0), "sinks": normal((2,))},
    "mods": small()
    | {
        "score_mod": lambda s, b, h, q, k: s * jnp.log(jnp.float32(q - k + 2)),
        "mask_mod": lambda b, h, q, k: k <= q,
    },
    "float32": small(dtype=np.float32) | {"precision": "highest", "is_causal": True},
}
SMALL_TILES = {"tangent": {"block_q": 64, "block_k": 32}}


@pytest.mark.parametrize(
    ("name", "implementation"),
    [
        pytest.param(name, each, marks=[pytest.mark.slow] * (name not in quick))
        for each, quick in {None: ("causal", "sinks"), "ampere": ("sinks",), "hopper": ("sinks",)}.items()
        for name in OPTIONS
        if (name, each) != ("float32", "hopper")
    ],
)
def test_every_option(name, implementation):
    check(OPTIONS[name], implementation, config=SMALL_TILES if implementation else None)


@pytest.mark.slow
@pytest.mark.parametrize("names", [("query",), ("key",), ("value",), ("query", "value")])
@each_kernel
def test_only_some_operands_move(names, implementation):
    check(OPTIONS["causal"], implementation, names)


@pytest.mark.slow
@pytest.mark.parametrize("dim", [64, 72, 128])
def test_hoppers_default_tiles(dim):
    check(inputs(2, 260, heads=2, kv_heads=1, dim=dim) | {"is_causal": True}, "hopper")


@pytest.mark.slow
@each_kernel
def test_nothing_past_a_length_reaches_the_tangent(implementation):
    arguments = small() | {"key_value_seq_lengths": ints(90, 33), "query_seq_lengths": ints(70, 41)}
    tangents = tangents_of(arguments)

    def poisoned(arrays):
        changed = {name: arrays[name].copy() for name in MAIN_OPERANDS}
        changed["query"][1, 41:] = changed["key"][1, 33:] = changed["value"][1, 33:] = np.nan
        return arrays | changed

    clean, found = (
        np.float32(found_tangents(attend, change(arguments), change(tangents), implementation=implementation))
        for change in (dict, poisoned)
    )
    assert np.isfinite(clean).all() and (found == clean).all()


@pytest.mark.slow
@pytest.mark.parametrize("knobs", [(128, 16, 1, 2), (128, 64, 2, 1), (256, 32, 2, 2)])
def test_no_config_changes_the_function(knobs):
    config = dict(zip(("block_q", "block_k", "warpgroups", "stages"), knobs, strict=True))
    check(inputs(1, 200, heads=1, dim=16) | {"is_causal": True}, "ampere", config={"tangent": config})


def test_other_operands_move_on_plain_jax():
    arguments = small() | {
        "bias": normal((2, 1, 90)),
        "sinks": normal((2,)),
        "scale": np.array(0.2, np.float32),
    }
    check(arguments, None, ("key", "bias", "sinks", "scale"))
    with pytest.raises(ValueError, match="but none of sinks"):
        check(arguments, "ampere", ("key", "sinks"))


@pytest.mark.parametrize("implementation", ON_KERNELS)
@pytest.mark.parametrize("make", [common_parts, outlier_channels, functools.partial(offset_scores, 1000)])
def test_numbers_like_a_trained_models(make, implementation):
    arguments = {name: x.astype(jnp.bfloat16) for name, x in make().items()}
    tangents = tangents_of(arguments)
    truth, _ = true_tangents(arguments, tangents)
    with jax.numpy_dtype_promotion("standard"):
        plain = found_tangents(jax.nn.dot_product_attention, arguments, tangents)
    options = {"implementation": implementation, "config": SMALL_TILES if implementation else None}
    assert distance(found_tangents(attend, arguments, tangents, **options), truth) <= 2 * distance(
        plain, truth
    )


@pytest.mark.slow
@each_kernel
def test_what_all_keys_and_values_share_costs_the_kernel_no_accuracy(implementation):
    arguments = {name: x.astype(jnp.bfloat16) for name, x in common_parts().items()}
    check(arguments, implementation, config=SMALL_TILES)


@pytest.mark.slow
@each_kernel
def test_float16_scores_whose_tangents_pass_its_range(implementation):
    arguments = inputs(1, 16, 80, heads=1, dtype=np.float16)
    arguments |= {
        name: arguments[name] * np.float16(gain)
        for name, gain in {"query": 1 / 8, "key": 16, "value": 0.01}.items()
    }
    tangents = {
        name: x * np.float16(2**13 if name == "query" else 100)
        for name, x in tangents_of(arguments, ("query", "value")).items()
    }
    truth, _ = true_tangents(arguments, tangents, step=1e-10)
    found = found_tangents(attend, arguments, tangents, implementation=implementation, config=SMALL_TILES)
    assert distance(found, truth) <= jnp.finfo(jnp.float16).eps


@pytest.mark.slow
@pytest.mark.cuda_plugin
@pytest.mark.skipif(ON_GPU, reason="the other tests run the PTX there")
@pytest.mark.parametrize("name", ["causal", "window", "sinks", "float32"])
def test_the_ptx(name):
    with emulator.emulating("A100"):
        check(OPTIONS[name], "ampere", config=SMALL_TILES)


@pytest.mark.parametrize("implementation", ON_KERNELS)
def test_gradients_are_those_of_the_backward_pass(implementation):
    case = Case(OPTIONS["sinks"] | {"bias": normal((2, 1, 90)), "return_residual": True})
    case.check(implementation, forward_mode=True)


def layer(attention, weight, x):
    return x + attention(x * weight[None, None, None], x, jnp.sin(x), is_causal=True)


def mean_flow_loss(model, frozen, weight, x):
    out, tangent = jax.jvp(functools.partial(model, weight), (x,), (jnp.cos(x),))
    return ((out - frozen(tangent)) ** 2).mean()


def mean_flow(model, frozen=jax.lax.stop_gradient):
    return jax.grad(functools.partial(mean_flow_loss, model, frozen))


def scanned(model):
    return lambda w, x: jax.lax.scan(lambda x, w: (jax.checkpoint(model)(w, x), None), x, jnp.stack([w, -w]))[
        0
    ]


def per_example(function):
    return lambda w, x: jax.vmap(function, (None, 0))(w, x[:, None])


TRANSFORMS = {
    "mean flow": mean_flow,
    "of scan and remat": lambda model: mean_flow(scanned(model)),
    "of jit": lambda model: mean_flow(jax.jit(model)),
    "of vmap": lambda model: mean_flow(per_example(model)),
    "under vmap": lambda model: per_example(mean_flow(model)),
    "grad of scan": lambda model: jax.grad(lambda w, x: scanned(model)(w, x).var()),
    "grad of a shared operand": lambda model: jax.grad(
        lambda w, x: jax.vmap(model, (0, None))(jnp.stack([w, -w]), x).var(), 1
    ),
    "jacfwd of its loss": lambda model: jax.jacfwd(
        functools.partial(mean_flow_loss, model, jax.lax.stop_gradient)
    ),
    "grad by the tangent": lambda model: jax.grad(
        lambda dw, x: jax.jvp(model, (WEIGHT, x), (dw, x))[1].var()
    ),
    "jacfwd": lambda model: jax.jacfwd(lambda w, x: model(w, x)[:, -1]),
    "linearize": lambda model: lambda w, x: jax.linearize(model, w, x)[1](-w, jnp.cos(x)),
}
WEIGHT, X = normal((8,)), normal((2, 12, 2, 8))


def assert_as_in_jax(transform, *arguments, compile=jit):
    with jax.default_matmul_precision("highest"):
        found, expected = (
            compile(transform(functools.partial(layer, each)))(*arguments)
            for each in (attend, jax.nn.dot_product_attention)
        )
    assert distance(found, np.float64(expected)) < 1e-5


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (i > 1)) for i, name in enumerate(TRANSFORMS)]
)
def test_transformations(name):
    assert_as_in_jax(TRANSFORMS[name], WEIGHT, X)


@pytest.mark.slow
def test_without_jit():
    assert_as_in_jax(mean_flow, WEIGHT, X, compile=lambda function: function)


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", ["Explicit", "Auto", "Manual"])
def test_on_a_mesh(axis_type):
    def transform(model):
        spec = jax.P("data")
        return mean_flow(
            jax.shard_map(model, in_specs=(jax.P(), spec), out_specs=spec) if is_manual else model
        )

    is_manual = axis_type == "Manual"
    kind = getattr(jax.sharding.AxisType, "Explicit" if is_manual else axis_type)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (kind,), devices=jax.devices("cpu")[:2])):
        assert_as_in_jax(transform, WEIGHT, jax.device_put(X, jax.P("data")))


def test_training_runs_each_pass_once():
    def passes(function):
        found = count(function, WEIGHT, X).items()
        return collections.Counter(str(each.problem.pass_name) for each, calls in found for _ in range(calls))

    model = functools.partial(layer, attend)
    assert passes(mean_flow(model)) == {"forward": 1, "tangent": 1, "backward": 1}
    assert passes(jax.grad(lambda *args: model(*args).sum())) == {"forward": 1, "backward": 1}

    kept = functools.partial(jax.checkpoint, policy=pk.checkpoint_policy())
    loss = functools.partial(mean_flow_loss, model, jax.lax.stop_gradient)
    for step in (mean_flow(kept(model)), jax.value_and_grad(kept(loss))):
        assert passes(step) == {"forward": 1, "tangent": 1, "backward": 1}
    assert passes(jax.value_and_grad(kept(lambda *args: model(*args).var()))) == {"forward": 1, "backward": 1}


@pytest.mark.parametrize(
    "transform",
    [
        functools.partial(mean_flow, frozen=lambda x: x),
        lambda model: jax.hessian(lambda *args: model(*args).sum()),
        lambda model: jax.jacfwd(jax.jacfwd(model)),
    ],
)
def test_a_second_derivative_is_refused(transform):
    with pytest.raises(TypeError, match=r"first derivative only.*implementation='xla'"):
        jax.jit(transform(functools.partial(layer, attend))).lower(WEIGHT, X)


def test_without_the_option_the_error_names_it():
    with pytest.raises(TypeError, match="forward_mode=True"):
        jax.jit(mean_flow(functools.partial(layer, pk.flash_attention))).lower(WEIGHT, X)


@pytest.mark.slow
def test_a_quantized_cache():
    def tangent(cache):
        return jax.jvp(lambda query: attend(query, cache, cache, precision="highest"), (X,), (np.cos(X),))[1]

    cache = pk.quantize(X, jnp.int8, (1, 1, 1, None))
    assert distance(jit(tangent)(cache), np.float64(jit(tangent)(cache.dequantize(X.dtype)))) < 1e-5


def tangent_problem(x, **options):
    def tangent(x, dx):
        return jax.jvp(lambda x: attend(x, x, x, **options), (x,), (dx,))[1]

    return next(each.problem for each in record(tangent, x, x) if each.problem.linear_inputs)


@pytest.mark.slow
def test_the_tuners_check_tells_right_from_wrong():
    problem, operation = (
        tangent_problem(array(1, 64, 2, 16), is_causal=True),
        registry.OPERATIONS["attention_tangent"],
    )
    kernel, chip = registry.kernels(operation.name)[-1], chip_named("A100")
    operands = operation.sample(problem, jax.random.key(0))
    right = kernel.run(problem, kernel.configs(problem, chip)[0], chip, operands)
    assert operation.error(problem, operands, right) < 1
    assert operation.error(problem, operands, {"d_out": right["d_out"].at[:, -1].multiply(1.25)}) > 1


@pytest.mark.slow
def test_the_benchmark_differentiates_around_a_frozen_tangent():
    sizes = {"batch": 1, "queries": 32, "keys": 32, "heads": 2, "kv_heads": 2, "dim": 8}
    call = Attention(**sizes, dtype="float32", highest_precision=True, backward=True, tangent=True)
    operands = call.inputs(jnp.asarray(standard_noise()))
    found, plain = (jit(each.ours())(operands) for each in (call, dataclasses.replace(call, tangent=False)))
    arguments = {name: np.asarray(operands[name]) for name in MAIN_OPERANDS}
    tangent, _ = true_tangents(arguments, {name: operands[f"{name}_tangent"] for name in MAIN_OPERANDS})
    assert distance(found.pop("out") - plain.pop("out"), tangent) < 1e-5
    assert list(found) == ["d_key", "d_query", "d_value"]
    assert all(distance(x, np.float64(plain[name])) < 1e-5 for name, x in found.items())


@pytest.mark.slow
@pytest.mark.cuda_plugin
@pytest.mark.parametrize("chip", ["H200", "A100", "L4", "B200"])
def test_defaults_fit_and_hardly_spill(chip):
    shapes = [array(8, 2048, 16, dim) for dim in (64, 72, 128)] + [
        array(8, 1024, 16, 64, dtype=x) for x in (jnp.float32, jnp.float16)
    ]
    card, problems = chip_named(chip), list(map(tangent_problem, shapes))

    def run(operands):
        pairs = zip(problems, operands, strict=True)
        return [run_kernel(TANGENT, x, TANGENT.configs(x, card)[0], card, own) for x, own in pairs]

    report = offline.compile_for_gpu(run, [dict(x.inputs) for x in problems], chip=chip)
    assert report.spill_bytes and max(report.spill_bytes) <= 256, report.log
