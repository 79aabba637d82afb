"""A program's Mosaic kernels compile in threads while it is lowered, and only for a card that is here."""

import itertools
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.core.chip import H100, describe, named
from pallas_kernels.dispatch import ahead
from pallas_kernels.dispatch.lowering import run_kernel
from tests.support import offline, toy, toy_mosaic

pytestmark = pytest.mark.quick
_UNUSED_BATCHES = itertools.count(11)
"""Mosaic compiles each kernel once in a process."""


@pytest.fixture(autouse=True)
def _threads(_toy_operation, monkeypatch):
    toy_mosaic.register()
    monkeypatch.setenv(ahead.THREADS_VARIABLE, "3")
    monkeypatch.setattr(ahead, "_started", set())


@pytest.fixture
def absent_card(monkeypatch):
    monkeypatch.setattr(ahead, "_device_for", lambda *_: offline.absent_gpus()[0])


def new_operands(count):
    return [toy_mosaic.operands(batch) for batch in itertools.islice(_UNUSED_BATCHES, count)]


def layers(operands):
    return [toy.toy(**each) for each in operands]


def test_kernels_compile_at_once_and_lowering_waits_for_them(monkeypatch):
    together, finished = threading.Barrier(3, timeout=60), []
    monkeypatch.setattr(ahead, "_device_for", lambda *_: "a card")
    monkeypatch.setattr(ahead, "_compile", lambda call, *_: (together.wait(), finished.append(call)))
    operands = new_operands(3)
    for _ in range(2):  # A later program finds them done.
        offline.lower_for(layers, operands + operands)
        assert len(finished) == 3


def test_not_for_the_tuner_nor_without_threads(monkeypatch):
    monkeypatch.setattr(ahead, "_device_for", lambda *_: "a card")
    candidate = toy_mosaic.FILL, toy_mosaic.problem(), toy.Blocks(64, 2), H100
    offline.lower_for(lambda x: run_kernel(*candidate, x), toy_mosaic.operands())
    monkeypatch.setenv(ahead.THREADS_VARIABLE, "0")
    offline.lower_for(layers, new_operands(1))
    assert not ahead._started
    monkeypatch.setenv(ahead.THREADS_VARIABLE, "-1")
    with pytest.raises(ValueError, match=f"{ahead.THREADS_VARIABLE} must be a number of threads"):
        offline.lower_for(layers, new_operands(1))


def test_only_for_this_hosts_own_cards(monkeypatch):
    def device_for(chip=H100, backend="cuda", kinds=(H100.kind,), hosts=1, for_export=False):
        devices = [types.SimpleNamespace(device_kind=kind, client="cuda") for kind in kinds]
        monkeypatch.setattr(jax, "local_devices", lambda: devices)
        monkeypatch.setattr(jax, "process_count", lambda: hosts)
        parameters = types.SimpleNamespace(for_export=for_export)
        return ahead._device_for(chip, types.SimpleNamespace(backend=backend, lowering_parameters=parameters))

    assert device_for() and device_for(kinds=[H100.kind] * 8)
    refused = [
        {"chip": named("L4")},
        {"backend": "absent"},
        {"kinds": (H100.kind, "NVIDIA L4")},
        {"hosts": 2},
    ]
    assert not any(device_for(**each) for each in [*refused, {"for_export": True}])


def test_the_lowering_rule_is_told_the_backend(monkeypatch):
    backends = []
    monkeypatch.setattr(ahead, "_device_for", lambda _, context: backends.append(context.backend))
    offline.lower_for(layers, new_operands(1))
    assert backends == [jax.devices("cpu")[0].client]  # This folder's default device.


@pytest.mark.cuda_plugin
def test_xla_finds_them_done(absent_card, monkeypatch, tmp_path):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    report = offline.compile_for_gpu(layers, new_operands(3))
    assert len(list(tmp_path.glob("*.ptxas"))) == 3
    assert report.hlo.count('custom_call_target="mosaic_gpu') == 3 and not report.registers


@pytest.mark.slow
@pytest.mark.cuda_plugin
def test_a_failure_leaves_the_kernel_to_xla(absent_card, monkeypatch):
    monkeypatch.setattr(ahead, "_compile", lambda *_: 1 / 0)
    assert len(offline.compile_for_gpu(layers, new_operands(2)).registers) == 2


@pytest.mark.slow
@pytest.mark.cuda_plugin
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_on_a_mesh(monkeypatch, kind):
    """Under automatic axes they would start inside XLA's compilation, and race it."""
    devices, backends, done, original = offline.absent_gpus("H100", 2), [], [], ahead._compile
    monkeypatch.setattr(
        ahead, "_device_for", lambda _, context: backends.append(context.backend) or devices[0]
    )
    monkeypatch.setattr(ahead, "_compile", lambda *args: done.append(original(*args)))
    placed = jax.NamedSharding(jax.sharding.Mesh(devices, ("block",), (kind,)), jax.P("block"))
    problems = [toy_mosaic.problem(2 * batch) for batch in itertools.islice(_UNUSED_BATCHES, 2)]
    operands = [{name: x.update(sharding=placed) for name, x in problem.operands} for problem in problems]
    assert offline.compile_for_gpu(layers, operands).hlo.count('custom_call_target="mosaic_gpu') == 2
    ahead.wait()
    count = 2 * (kind == jax.sharding.AxisType.Explicit)
    assert len(done) == count and backends == [devices[0].client] * count


@pytest.mark.slow
@pytest.mark.cuda_plugin
@pytest.mark.parametrize("dtype", [jnp.int4, jnp.float8_e4m3fn])
def test_narrow_operands_and_aliased_sums(absent_card, dtype):
    def program(x, w):
        query = pk.matmul(x, pk.quantize(w, dtype, (128, 1)), implementation="hopper").reshape(1, -1, 3, 64)
        return jax.grad(lambda q: pk.flash_attention(q, q, q, implementation="hopper").sum())(query)

    x, w = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(136, 256), (256, 192)])
    report = offline.compile_for_gpu(program, x, w)
    assert len(ahead._started) >= 3 and not report.registers


@pytest.mark.gpu
def test_on_this_card():
    if describe(jax.devices()[0]).capability < 80:
        pytest.skip("needs an NVIDIA card from sm_80 on")
    options = {"config": {"forward": {"block": 64}}}
    placed = jax.device_put(new_operands(3), jax.devices()[0])
    results = jax.jit(lambda operands: [toy.toy(**each, **options) for each in operands])(placed)
    assert len(ahead._started) == 3
    for result in results:
        np.testing.assert_array_equal(result, 64)
