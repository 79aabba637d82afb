"""Labels, refusals, the work that a call does, and how it goes with JAX's transformations and meshes."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import pallas_kernels as pk
from pallas_kernels.dispatch import checks
from pallas_kernels.dispatch.recording import record
from pallas_kernels.ops.loss import kept_logits
from tests.ops.loss.heads import BF16, F16, F32, head, plain
from tests.support.comparing import assert_close, normal
from tests.support.meshes import AXIS_TYPES, collectives, cpu_mesh, place
from tests.support.offline import lower_for, mosaic_kernels

X, W, LABELS = head((4, 24), 16, 280, F32)
(BIAS,) = normal((280,))
loss = functools.partial(pk.linear_cross_entropy, precision="highest", chunk_size=20)


@pytest.fixture(params=[False, True], ids=["chunks", "kept logits"])
def each_backward_pass(request, monkeypatch):
    monkeypatch.setattr(kept_logits, "suits", lambda *_: request.param)


def trained(function, **options):
    def total(x, w, labels, bias=None):
        return jnp.square(function(x, w, labels, bias=bias, **options)).sum()

    return lambda *args: jax.value_and_grad(total, (0, 1, 3)[: len(args) - 1])(*args)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_rows_that_are_not_counted_may_hold_anything(reduction):
    step = jax.jit(trained(loss, reduction=reduction, weights=np.where(LABELS < 0, np.nan, 2)))
    dirty = np.where((LABELS < 0)[..., None], np.float32(np.nan), X)
    jax.tree.map(np.testing.assert_array_equal, step(dirty, W, LABELS), step(X, W, LABELS))
    assert np.isfinite(step(dirty, W, LABELS)[1][1]).all()


@pytest.mark.parametrize("tokens", [0, 5])
def test_a_mean_of_nothing_is_zero(tokens):
    value, gradients = jax.value_and_grad(loss, (0, 1))(X[0, :tokens], W, np.full(tokens, -1))
    assert value == 0 and not any(x.any() for x in gradients)


@pytest.mark.parametrize("label", [np.int32(280), np.int32(2**31 - 1), np.uint32(2**32 - 1), np.uint16(300)])
def test_a_label_past_the_vocabulary_gives_nan(label):
    labels = np.array([3, label], label.dtype)
    assert np.isnan(loss(X[0, :2], W, labels, reduction="none")).tolist() == [False, True]
    value, d_w = jax.value_and_grad(loss, 1)(X[0, :2], W, labels, weights=np.float32([1, 0]))
    assert np.isnan(value) and np.isnan(d_w).all()


def test_one_token_and_weights_that_broadcast():
    assert_close(trained(loss)(X[0, 1], W, LABELS[0, 1]), trained(plain)(X[0, 1], W, LABELS[0, 1]))
    by_row = np.arange(4)[:, None] > 0
    assert_close(loss(X, W, LABELS, weights=by_row), plain(X[1:], W, LABELS[1:]))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"w": W.T}, ValueError, "Pass vocabulary_axis=0"),
        ({"w": W[:, :0]}, ValueError, "empty vocabulary"),
        ({"w": W[None]}, ValueError, "w a matrix"),
        ({"w": pk.Quantized(W.astype(np.int8), np.ones((1, 1)), W.shape)}, TypeError, "cannot be Quantized"),
        ({"x": X.astype(np.int32)}, TypeError, "x must hold real floats"),
        ({"labels": X[..., 0]}, TypeError, "labels must be integers"),
        ({"labels": LABELS[:, 1:]}, ValueError, r"has the tokens \(4, 24\)"),
        ({"bias": BIAS[:1]}, ValueError, "the vocabulary is 280"),
        ({"weights": np.ones(4)}, ValueError, "does not broadcast"),
        ({"reduction": "average"}, ValueError, "reduction must be"),
        ({"vocabulary_axis": 2}, ValueError, "must be 0 or 1"),
        ({"logits_soft_cap": 0}, ValueError, "Pass None for no cap"),
        ({"label_smoothing": 1.5}, ValueError, "from 0 to 1"),
        ({"z_loss": float("nan")}, ValueError, "z_loss must be a finite"),
        ({"z_loss": None}, TypeError, "z_loss must be one number"),
        ({"label_smoothing": None}, TypeError, "label_smoothing must be one number"),
        ({"logits_soft_cap": np.ones(2)}, TypeError, "logits_soft_cap must be one number"),
        ({"chunk_size": 0}, ValueError, "chunk_size must be"),
        ({"compute_dtype": jnp.float8_e4m3fn}, TypeError, "compute_dtype must be"),
        ({"config": {"backward": {}}}, ValueError, "the passes of loss are"),
    ],
    ids=lambda x: next(iter(x)) if isinstance(x, dict) else "",
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        pk.linear_cross_entropy(**{"x": X, "w": W, "labels": LABELS} | changes)


def test_a_float64_bias_goes_with_narrow_factors():
    x, w, labels = head(vocabulary=280, dtype=F16)
    step = trained(pk.linear_cross_entropy, chunk_size=80)
    value, (_, _, d_bias) = jax.jit(step)(x, w, labels, BIAS)
    with jax.enable_x64():
        got, (_, _, wide_d_bias) = jax.jit(step)(x, w, labels, np.float64(BIAS))
        assert_close((got, wide_d_bias), (value, np.float64(d_bias)), 1e-6)
        forward = lambda *args: pk.linear_cross_entropy(*args[:3], bias=args[3])  # noqa: E731
        assert mosaic_kernels(lower_for(forward, x, w, labels, np.float64(BIAS)))


def test_other_derivatives_are_refused():
    with pytest.raises(TypeError, match="write the loss in plain JAX"):
        jax.jvp(lambda w: loss(X, w, LABELS), (W,), (W,))
    with pytest.raises(TypeError, match="write the loss in plain JAX"):
        jax.grad(lambda w: jax.grad(loss, 1)(X, w, LABELS).sum())(W)


def logged(x, w, labels):
    value, log_sum_exp = loss(x, w, labels, return_residual=True)
    return value + jax.lax.stop_gradient(log_sum_exp).mean()


@pytest.mark.parametrize(
    ("program", "products"),
    [
        (loss, 1),
        (trained(loss), 3),
        (jax.value_and_grad(jax.jit(logged), (0, 1)), 3),
        (jax.value_and_grad(loss), 2),
        (trained(loss, reduction="none"), 4),
        (trained(lambda x, w, labels, bias: loss(x, w[:, :16], labels, reduction="none", chunk_size=96)), 3),
        (trained(lambda *args, bias: jax.checkpoint(loss)(*args)), 4),
    ],
    ids=["forward", "training", "residual only read", "frozen head", "each token", "one chunk", "checkpoint"],
)
def test_no_product_is_wasted(program, products):
    with jax.default_device(jax.devices("cpu")[0]):  # On a GPU, XLA turns some into library calls.
        compiled = jax.jit(program).lower(X, W, LABELS).compile()
    assert len(re.findall(r" dot\(", compiled.as_text())) == products


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_logits_never_exist_whole(reduction):
    tokens, vocabulary = 8192, 32000
    shapes = [((tokens, 64), BF16), ((vocabulary, 64), BF16), ((tokens,), jnp.int32)]
    step = jax.jit(trained(pk.linear_cross_entropy, reduction=reduction, vocabulary_axis=0, chunk_size=256))
    compiled = step.lower(*(jax.ShapeDtypeStruct(*x) for x in shapes)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < tokens * vocabulary * 2 / 3


@pytest.mark.parametrize("axes", [(0, None, 0), (None, 0, None), (0, 0, 0)], ids=str)
def test_vmap_inside_and_outside_grad(axes, each_backward_pass):
    others = (-X, W[::-1], LABELS[::-1])
    args = [
        x if axis is None else np.stack([x, y])
        for x, y, axis in zip((X, W, LABELS), others, axes, strict=True)
    ]

    def all_ways(function, *args):
        inside = trained(lambda *args, bias: jax.vmap(function, axes)(*args))
        return jax.vmap(function, axes)(*args), inside(*args), jax.vmap(trained(function), axes)(*args)

    assert_close(*(jax.jit(all_ways, static_argnums=0)(function, *args) for function in (loss, plain)))


def test_a_loop_over_losses_of_each_token_keeps_no_logits():
    def total(x, w, labels):
        return jax.lax.map(lambda xs: pk.linear_cross_entropy(xs[0], w, xs[1], reduction="none"), (x, labels))

    shapes = [((8, 512, 1024), BF16), ((1024, 32000), BF16), ((8, 512), jnp.int32)]
    x, w, labels = (jax.ShapeDtypeStruct(*each) for each in shapes)
    kept = jax.eval_shape(lambda x, w, labels: jax.vjp(lambda *xs: total(*xs, labels), x, w)[1], x, w, labels)
    assert max(each.size for each in jax.tree.leaves(kept)) <= w.size


def test_a_single_chunks_logits_stay_on_their_device():
    x, w, labels = head((48,), 32, 1024)
    with jax.set_mesh(mesh := cpu_mesh("automatic")):
        args = place(mesh, (x, w, labels), (P("data"), P(None, "data"), P("data")))
        compiled = jax.jit(trained(pk.linear_cross_entropy)).lower(*args).compile()
    assert "all-to-all" not in collectives(compiled)


def test_micro_batches_in_a_scan():
    def scanned(function):
        def total(x, w, labels, bias):
            return jax.lax.scan(
                lambda so_far, xs: (so_far + function(xs[0], w, xs[1]), None), 0.0, (x, labels)
            )[0]

        return jax.jit(trained(total))(X, W, LABELS)

    assert_close(scanned(loss), scanned(plain))


LAYOUTS = {
    "tokens": (P("data", "model"), P(), P("data", "model"), P()),
    "both": (P("data"), P(None, "model"), P("data"), P("model")),
    "vocabulary": (P(), P(None, ("data", "model")), P(), P(("data", "model"))),
}


@pytest.mark.parametrize(
    ("kind", "layout", "reduction"),
    [
        pytest.param(kind, layout, reduction, marks=[pytest.mark.quick] if layout == "both" else [])
        for kind in AXIS_TYPES
        for layout, reduction in (
            ("tokens", "mean"),
            ("both", "mean"),
            ("both", "none"),
            ("vocabulary", "sum"),
        )
    ],
)
def test_sharded_calls_gather_nothing(kind, layout, reduction, each_backward_pass):
    options, mesh = {"reduction": reduction, "label_smoothing": 0.1, "z_loss": 1e-2}, cpu_mesh(kind)
    want = jax.jit(trained(plain, **options))(X, W, LABELS, BIAS)
    with jax.set_mesh(mesh):
        args = place(mesh, (X, W, LABELS, BIAS), LAYOUTS[layout])
        places = (None, tuple(args[i].sharding for i in (0, 1, 3)))
        compiled = jax.jit(trained(loss, **options), out_shardings=places).lower(*args).compile()
        assert_close(compiled(*args), want)
    assert set(collectives(compiled)) == {"all-reduce"}


@pytest.mark.parametrize("kind", ["automatic", "explicit"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_fully_sharded_head(kind, reduction, each_backward_pass):
    mesh = cpu_mesh(kind)
    with jax.set_mesh(mesh):
        args = place(mesh, (X, W, LABELS), (P("data"), P("data", "model"), P()))
        got = jax.jit(trained(loss, reduction=reduction))(*args)
    assert_close(got, trained(plain, reduction=reduction)(X, W, LABELS))


def test_inside_shard_map(each_backward_pass):
    mesh, specs = cpu_mesh("explicit"), (P("data"), P(), P("data"))

    @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=P())
    def total(x, w, labels):
        return jax.lax.psum(loss(x, w, labels, reduction="sum"), "data")

    with jax.set_mesh(mesh):
        got = jax.jit(trained(lambda *args, bias: total(*args)))(*place(mesh, (X, W, LABELS), specs))
    assert_close(got, trained(plain, reduction="sum")(X, W, LABELS))


@pytest.mark.parametrize("chunk_size", [None, 20])
def test_export_with_any_number_of_tokens(chunk_size):
    tokens = jax.export.symbolic_shape("batch, length")
    specs = jax.ShapeDtypeStruct((*tokens, 16), F32), W, jax.ShapeDtypeStruct(tokens, jnp.int32)
    exported = jax.export.export(jax.jit(trained(loss, chunk_size=chunk_size)))(*specs)
    assert_close(exported.call(X, W, LABELS), trained(plain)(X, W, LABELS))


def test_export_with_any_vocabulary():
    words = jax.ShapeDtypeStruct((16, *jax.export.symbolic_shape("vocabulary")), F32)
    exported = jax.export.export(jax.jit(trained(loss)))(X, words, LABELS)
    assert_close(exported.call(X, W, LABELS), trained(plain)(X, W, LABELS))


def test_explain_names_each_product_and_config_reaches_it():
    config = {"forward": {"block_m": 64}, "rhs_gradient": {"block_m": 256}}
    step = trained(pk.linear_cross_entropy, implementation="hopper", config=config, chunk_size=64)
    calls = {x.pass_name: x for x in pk.explain(step, *head())}
    assert [x.operation for x in calls.values()] == ["loss", "matmul", "loss"]
    assert {name: {"block_m": calls[name].config[name]["block_m"]} for name in config} == config


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_the_tuners_check_passes_right_results_and_fails_wrong_ones(dtype):
    step = trained(pk.linear_cross_entropy, label_smoothing=0.1, logits_soft_cap=30.0, chunk_size=64)
    for choice in (x for x in record(step, *head(dtype=dtype)) if x.problem.operation == "loss"):
        problem = choice.problem.bucketed()
        inputs = checks.sample(problem, jax.random.key(0))
        outputs = jax.jit(functools.partial(choice.kernel.run, problem, choice.config, choice.chip))(inputs)
        assert checks.error(problem, inputs, outputs) <= 1
        for name, x in outputs.items():
            assert not checks.error(problem, inputs, outputs | {name: x * 1.1}) <= 1, name
