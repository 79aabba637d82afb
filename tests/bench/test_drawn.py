import jax
import pytest

from pallas_kernels.bench import accuracy, cases, drawn
from pallas_kernels.core.workload import standard_noise
from pallas_kernels.dispatch import registry
from pallas_kernels.dispatch.recording import record
from pallas_kernels.ops.attention.workload import Attention
from pallas_kernels.ops.matmul.workload import Matmul
from tests.support import offline


def test_a_seed_names_its_calls_and_they_cover_every_operation():
    calls = [case.call for case in cases.select(["drawn-5"])]
    assert calls == drawn.calls(5) != drawn.calls(6) and len(set(calls)) == drawn.COUNT
    assert {call.op for call in calls} == set(registry.workloads())
    assert [case.call for case in cases.select(["drawn-5-017"])] == [calls[17]]


@pytest.mark.parametrize(
    "options",
    [
        {"queries": 24, "causal": True, "soft_cap": 5.0, "sinks": True, "bias": True, "backward": True},
        {"queries": 2, "page_size": 8, "uneven": True, "cache_dtype": "int8", "alibi": True},
        {"queries": 24, "page_size": 8, "uneven": True},
        {"queries": 4, "causal": True, "alibi": True, "sinks": True, "dtype": "float32"},
        {"queries": 48, "window": 4, "backward": True},
    ],
)
def test_attention_by_hand_is_what_we_compute(options):
    call = Attention(batch=2, keys=24, heads=4, kv_heads=2, dim=16, **options)
    inputs, peer = jax.jit(call.inputs)(standard_noise()), registry.peers()["xla-by-hand"]
    got = jax.jit(call.program(lambda inputs: peer.forward(call, inputs)))(inputs)
    want = jax.tree.map(lambda x: x.astype("float32"), jax.jit(call.ours())(inputs))
    assert got["out"].dtype == call.dtype and accuracy.error(got, want) < accuracy.tolerance(call)


def test_tf32_cannot_move_a_product_across_the_step_of_relu():
    call = Matmul(m=64, n=64, k=64, dtype="float32", activation="relu", backward=True)
    inputs = jax.jit(call.inputs)(standard_noise())
    assert not any((inputs[name].view("uint32") & 0x1FFF).any() for name in ("lhs", "rhs"))


def test_the_highest_precision_reaches_our_call():
    sizes = {"batch": 1, "queries": 8, "keys": 8, "heads": 1, "kv_heads": 1, "dim": 8, "dtype": "float32"}
    call = Attention(**sizes, highest_precision=True, backward=True)
    with offline.pretending("H200"):
        assert {x.problem.precision for x in record(call.ours(), call.abstract_inputs())} == {"highest"}
