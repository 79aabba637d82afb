import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.backends import TPU, TRITON
from pallas_kernels.core.chip import H100
from pallas_kernels.core.kernel import Priority
from pallas_kernels.dispatch import registry
from pallas_kernels.dispatch.choice import eligible
from pallas_kernels.dispatch.recording import record
from pallas_kernels.store import lookup
from tests.support import offline
from tests.support.toy import NATIVE, PLAIN, RUNS, Blocks, reference, toy


def operands(dim=2):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in ((2, 3, 4, dim), (2, 2, dim), (2, 3))]


def chosen(dim=2, chip=None, **options):
    call = functools.partial(toy, **options)
    if chip is None:
        return record(call, *operands(dim))[0]
    with offline.pretending(chip):
        return record(call, *operands(dim))[0]


@pytest.mark.quick
def test_the_default_follows_the_device_that_the_program_is_lowered_for():
    assert chosen().kernel is PLAIN
    assert chosen(chip="MI300X").kernel is PLAIN
    on_h100 = chosen(chip="H100")
    assert (on_h100.kernel, on_h100.chip, on_h100.source) == (NATIVE, H100, "cost model")


def test_falling_back_warns_once_with_the_reason(caplog):
    assert [chosen(dim, "H100").kernel for dim in (3, 5)] == [PLAIN, PLAIN]
    assert caplog.messages == [
        "pallas-kernels: toy falls back from 'triton' to the slower 'xla': the last axis must be even"
    ]


@pytest.mark.parametrize("spoil", [lambda x: x[:1], lambda x: x.astype(jnp.bfloat16)])
def test_a_kernel_must_give_the_shape_and_dtype_that_were_traced(monkeypatch, spoil):
    monkeypatch.setattr(
        type(PLAIN), "run", lambda self, problem, config, chip, inputs: {"out": spoil(reference(**inputs))}
    )
    with pytest.raises(AssertionError, match="differ in leaves 'out'"):
        jax.jit(lambda *arrays: toy(*arrays)).lower(*operands())


def test_a_ragged_product_at_high_precision_goes_where_the_default_goes(caplog):
    specs = [jax.ShapeDtypeStruct(shape, "float32") for shape in ((2048, 256), (4, 256, 256))]
    with offline.pretending("H100"):
        (call,) = pk.explain(lambda *args: pk.ragged_dot(*args, np.full(4, 512), "high"), *specs)
    assert call.implementation == "hopper" and not caplog.messages


def test_the_first_choice_does_not_warn(caplog):
    chosen(3), chosen(2, "H100"), chosen(3, "H100", implementation="xla")
    assert not caplog.messages


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim": 3, "implementation": "triton"}, "'triton' cannot run toy forward .* must be even"),
        ({"chip": "TPU v5e", "implementation": "triton"}, "TPU v5 lite: it is not written for this chip"),
        ({"implementation": "cudnn"}, "has no toy kernel"),
        ({"implementation": "Triton"}, "'Triton' is unknown. Use None or one of 'hopper'"),
    ],
)
def test_a_named_implementation_runs_or_raises(options, message):
    with pytest.raises(ValueError, match=message):
        chosen(**options)


@pytest.mark.quick
def test_a_kernel_named_on_a_cpu_is_interpreted_even_under_checkpoint():
    def gradient(fn):
        return jax.jit(jax.grad(jax.checkpoint(lambda *args: (fn(*args) ** 2).sum())))(*operands())

    got = gradient(functools.partial(toy, implementation="triton"))
    np.testing.assert_allclose(got, gradient(reference), rtol=1e-5)
    assert {chip for *_, chip in RUNS} == {dataclasses.replace(TRITON.interpret_target, interpreted=True)}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, Blocks(128, 2)),
        ({"forward": {"block": 64}}, Blocks(64, 4)),
        ({"forward": {"block": np.int64(64), "stages": 2}}, Blocks(64, 2)),
        ({"backward": {"block": 64}}, Blocks(128, 2)),
    ],
)
def test_a_partial_config_gets_the_best_that_agrees_with_it(config, expected):
    assert chosen(config=config).config == expected


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        (
            {"forward": {"block": 0}},
            ValueError,
            r"block=0, which 'xla' .* cannot use. .* Among those that it takes are \[64, 128\]",
        ),
        ({"forward": {"block": "64"}}, ValueError, "block='64'"),
        ({"forward": {"block": 128, "stages": 4}}, ValueError, r"with \{'block': 128\}. .* are \[2\]"),
        ({"forwards": {"block": 64}}, ValueError, "'forwards', but the passes of toy are 'forward'"),
        ({"block": 64}, TypeError, "dict of knobs by pass"),
        ({"backward": {"block": [64]}}, TypeError, "must be a Python int, bool or string"),
    ],
)
def test_a_bad_config_is_refused(config, error, message):
    with pytest.raises(error, match=message):
        chosen(config=config)


def test_a_retired_knob_is_ignored_with_a_warning(caplog):
    assert chosen(config={"forward": {"block": 64, "swizzle": 1}}).config == Blocks(64, 4)
    assert "['swizzle'] is ignored" in caplog.text


@pytest.mark.parametrize(
    ("winner", "knobs", "expected"),
    [
        (PLAIN, {}, (PLAIN, Blocks(64, 2), "the store")),
        (PLAIN, {"block": 64}, (NATIVE, Blocks(64, 4), "config")),
        (NATIVE, {"block": 64}, (NATIVE, Blocks(64, 2), "config and the store")),
        (NATIVE, {"stages": 4}, (NATIVE, Blocks(64, 4), "config")),
    ],
)
def test_the_tuner_comes_after_the_config_and_before_the_cost_model(monkeypatch, winner, knobs, expected):
    monkeypatch.setattr(lookup, "tuned", lambda *_: lookup.Tuned(winner, Blocks(64, 2), "the store"))
    choice = chosen(chip="H100", config={"forward": knobs})
    assert (choice.kernel, choice.config, choice.source) == expected


@pytest.mark.quick
def test_equal_layers_are_lowered_once():
    def model(x, weight, shift):
        for _ in range(32):
            x = x + toy(x, weight, shift)[..., None]
        return x.sum()

    jax.jit(jax.value_and_grad(model)).lower(*operands())
    assert [problem.pass_name for _, problem, *_ in RUNS] == ["forward", "backward"]


def test_explain_gives_a_config_that_can_be_passed_back():
    step = jax.jit(jax.value_and_grad(lambda *args: toy(*args, config={"backward": {"block": 64}}).sum()))
    step(*operands(3))  # A function that has been compiled already is explained all the same.
    with offline.pretending("H100"):
        forward, backward = explanation = pk.explain(step, *operands(3))
    assert (forward.config, forward.source) == ({"forward": {"block": 128, "stages": 2}}, "cost model")
    assert (backward.config, backward.source) == ({"backward": {"block": 64, "stages": 4}}, "config")
    assert "not 'triton': the last axis must be even" in str(explanation)
    assert chosen(implementation=forward.implementation, config=forward.config).config == Blocks(128, 2)
    assert str(pk.explain(jnp.sin, 1.0)) == "No call reaches a kernel."


@pytest.mark.quick
def test_export_uses_plain_jax_unless_it_is_told_the_device():
    exported = jax.export.export(jax.jit(toy), platforms=("cpu", "cuda", "rocm", "tpu"))(*operands())
    assert [(name, chip.platform) for name, *_, chip in RUNS] == [
        ("xla", each) for each in exported.platforms
    ]
    got = jax.export.deserialize(exported.serialize()).call(*operands())
    np.testing.assert_allclose(got, reference(*operands()), rtol=1e-5)

    RUNS.clear()
    with offline.pretending("H100"):
        jax.export.export(jax.jit(toy), platforms=("cpu", "cuda"))(*operands())
    assert [(name, chip.kind) for name, *_, chip in RUNS] == [("xla", "cpu"), ("triton", H100.kind)]


def test_a_backend_that_jax_has_dropped_is_left_out(monkeypatch, tmp_path, caplog):
    (tmp_path / "dropped_backend.py").write_text("from jax.experimental.pallas import no_such_lowering")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(registry.OPERATIONS["toy"].kernels, TPU, ["dropped_backend:KERNEL"])
    assert registry.kernels("toy") == (PLAIN, NATIVE)
    assert "dropped_backend is unavailable" in caplog.text


def test_a_kernel_on_request_is_neither_the_default_nor_tuned_until_it_is_named(monkeypatch, caplog):
    asked = []
    monkeypatch.setattr(type(NATIVE), "priority", lambda *_: Priority.ON_REQUEST)
    monkeypatch.setattr(lookup, "tuned", lambda problem, chip, kernels, *_: asked.append(kernels))
    for implementation, kernel in {None: PLAIN, "triton": NATIVE}.items():
        choice = chosen(chip="H100", implementation=implementation)
        assert choice.kernel is kernel and not caplog.messages
        assert asked[-1] == eligible(choice.problem, H100, implementation) == [kernel]
