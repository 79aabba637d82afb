"""Peers that run through PyTorch, and the peers and the target of a named implementation."""

import contextlib
import importlib.util
import sys
import types

import jax
import numpy as np
import pytest

from pallas_kernels.bench import cases, race
from pallas_kernels.bench.results import Results, Row
from pallas_kernels.cli import main
from pallas_kernels.core import compat
from pallas_kernels.core.peer import Peer
from pallas_kernels.dispatch.recording import record
from pallas_kernels.ops.attention.workload import Attention
from pallas_kernels.ops.matmul import peers as matmul_peers
from pallas_kernels.ops.matmul.workload import Matmul
from pallas_kernels.tuner import pool
from tests.support import offline


class Tensor(np.ndarray):
    """As much of a tensor as the benchmark uses."""

    requires_grad = False

    def requires_grad_(self, wanted):
        self.requires_grad = wanted

    def is_floating_point(self):
        return self.dtype.kind == "f"

    def detach(self):
        return self

    def contiguous(self):
        return np.array(self, order="C")


@pytest.fixture
def torch(monkeypatch):
    """A stand-in, which can differentiate one product."""
    torch = types.ModuleType("torch")
    torch.from_dlpack = lambda x: np.asarray(x).view(Tensor)
    torch.cuda = types.SimpleNamespace(synchronize=lambda: None)
    torch.autograd = types.SimpleNamespace(grad=lambda _, xs, d_out: (d_out @ xs[1].T, xs[0].T @ d_out))
    torch.autograd.set_multithreading_enabled = contextlib.nullcontext
    monkeypatch.setitem(sys.modules, "torch", torch)


def raced(call, *peers, **options):
    return Row(race.run(race.Job(cases.Case("small", "tiny", call, peers), peers, **options), pool.Link()))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the stand-in for PyTorch has no device")
def test_a_peer_in_pytorch_is_laid_out_checked_and_timed(torch, monkeypatch):
    def add(name, forward, layout=lambda call, inputs: inputs):
        monkeypatch.setitem(matmul_peers.PEERS, name, Peer("", forward, needs="torch", torch_layout=layout))

    def product(call, tensors):
        return tensors["lhs"] @ tensors["rhs"]

    def refuse(*_):
        raise RuntimeError("no available kernel")

    add("right", product)
    add("wrong-gradients", product, lambda call, inputs: inputs | {"cotangent": 2 * inputs["cotangent"]})
    add("refuses", refuse)
    row = raced(
        Matmul(m=8, n=16, k=24, dtype="float32", backward=True), "right", "wrong-gradients", "refuses"
    )
    assert row.ratio > 0 and row.of("right")["error"] < 1e-5
    assert row.of("wrong-gradients")["failure"].startswith("wrong result")
    assert "no available kernel" in row.of("refuses")["failure"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("peer", "module", "options"),
    [
        ("fa2", "torch", {"queries": 512, "causal": True, "backward": True}),
        ("fa3", "flash_attn3_jax", {"queries": 512, "backward": True}),
        ("fa3-fwd", "fa3_fwd_interface", {"queries": 64, "page_size": 64, "prompts": 1}),
        ("fa3-fwd", "fa3_fwd_interface", {"page_size": 64, "latent": True, "dim": 576, "value_dim": 512}),
    ],
    ids=["training", "unmasked", "mixed", "latent"],
)
def test_flash_attention_is_right_and_timed_by_its_kernels(peer, module, options):
    if importlib.util.find_spec(module) is None:
        pytest.skip(f"needs {module}")
    sizes = {"batch": 3, "queries": 1, "keys": 512, "heads": 8, "kv_heads": 1, "dim": 128}
    found = raced(Attention(**sizes | options), peer).of(peer)
    assert any("flash" in name for name in found.get("kernels", ())), found


def test_ampere_is_held_against_peers_without_wgmma():
    def baselines(implementation):
        chosen = cases.select(["gqa-8k:forward", "window-8k:forward", "moe-up:forward", "cube-1024"])
        return [cases.for_implementation(case, implementation).baseline for case in chosen]

    assert baselines("ampere") == [("fa2",), ("ours-xla",), ("ours-dense",), ("xla",)]
    assert baselines(None) == [("cudnn",), ("cudnn",), ("xla-dense",), ("xla",)]


def test_a_peer_of_our_own_runs_the_named_implementation():
    row = raced(Matmul(m=16, n=8, k=8, groups=2), "ours-dense", implementation="cudnn")
    assert "cudnn" in row.of("ours-dense")["failure"]


@pytest.mark.cuda_plugin
def test_a_newer_card_gets_an_older_ones_code_at_its_own_rates():
    call, card = Matmul(m=64, n=64, k=64), offline.named("H200")
    with compat.mosaic_target(80, card.cores, card.kind):
        (choice,) = record(call.ours("ampere"), call.abstract_inputs())
    assert (choice.chip.capability, choice.chip.scratch_bytes) == (80, offline.named("A100").scratch_bytes)
    assert (choice.chip.cores, choice.chip.flops) == (card.cores, card.flops)
    placed = jax.sharding.SingleDeviceSharding(offline.absent_gpus(card)[0])
    inputs = jax.tree.map(lambda x: x.update(sharding=placed), call.abstract_inputs())
    with compat.mosaic_target(80, card.cores, card.kind):
        assert offline.mosaic_architectures(jax.jit(call.ours("ampere")).lower(inputs)) == ["sm_80"]


@pytest.mark.gpu
def test_the_row_says_what_it_was_lowered_for(tmp_path):
    flags = ["--implementation", "ampere", "--lower-for", "sm_86", "--peers", "none", "--workers", "0"]
    assert main(["bench", "cube-1024", *flags, "--output", str(tmp_path / "results.json")]) == 0
    assert Results.read(tmp_path / "results.json").rows[0].lowered_for == "sm_86"


def test_only_ampere_is_lowered_for_another_card(tmp_path, capsys):
    assert main(["bench", "--lower-for", "sm_80", "--output", str(tmp_path / "results.json")]) == 2
    assert "needs --implementation ampere" in capsys.readouterr().err


def test_quantized_weights_have_no_gradient_to_check():
    row = raced(Matmul(m=8, n=16, k=32, rhs_dtype="int8", backward=True))
    assert row.failure is None and row.time(race.OURS)
