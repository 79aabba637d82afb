"""The layer as the tools describe it."""

import functools

import jax
import pytest

from pallas_kernels.bench import accuracy
from pallas_kernels.core.compilation import plain_settings
from pallas_kernels.core.workload import standard_noise
from pallas_kernels.dispatch import checks
from pallas_kernels.dispatch.recording import record
from pallas_kernels.ops.experts.peers import PEERS
from pallas_kernels.ops.experts.workload import Experts
from pallas_kernels.workloads.reading import call_from_flag

SIZES = "9x16x8,experts=12,top_k=2"


@pytest.mark.parametrize(
    "options",
    [
        "gated=false,activation=relu2,bias=true,weight_dtype=uint4,scale_block=8",
        pytest.param("collapsed=true,compute_dtype=bf16,dtype=f32,backward=true", marks=pytest.mark.slow),
    ],
)
def test_the_peers_compute_the_same_layer(options):
    call = call_from_flag("experts", f"{SIZES},{options}")

    @jax.jit
    def errors(noise):
        inputs = call.inputs(noise)
        forwards = [functools.partial(x.forward, call) for x in PEERS.values() if not x.is_yardstick]
        wanted = accuracy.expected(call, inputs)
        return [accuracy.error(call.program(each)(inputs), wanted) for each in (call.forward, *forwards)]

    assert max(errors(standard_noise())) < accuracy.tolerance(call)


@pytest.mark.slow
@pytest.mark.parametrize("options", ["bias=true,activation=clamped", "weight_dtype=uint4,scale_block=8"])
def test_the_tuner_can_check_and_bucket_each_of_its_products(options):
    call = call_from_flag("experts", f"70x16x8,experts=3,top_k=2,backward=true,{options}")
    for choice in record(call.ours(), call.abstract_inputs()):
        assert 192 in choice.problem.bucketed().sizes.values()
        for problem in (choice.problem, choice.problem.bucketed()):
            inputs = checks.sample(problem, jax.random.key(0))
            run = functools.partial(choice.kernel.run, problem, choice.config, choice.chip)
            with plain_settings(problem):
                outputs = jax.jit(run)(inputs)
            assert checks.error(problem, inputs, outputs) < 1, problem
            assert checks.error(problem, inputs, {**outputs, "out": outputs["out"][..., ::-1]}) > 1, problem


def test_the_yardsticks_do_as_much_work():
    training = Experts(tokens=16384, width=2048, hidden=768, experts=128, top_k=8, backward=True)
    assert PEERS["xla-mlp-up"].adapt(training).flops == pytest.approx(training.flops, rel=1e-3)
    decoding = Experts(tokens=1, width=2048, hidden=768, experts=128, top_k=8)
    assert decoding.bytes_moved == pytest.approx(8 * 3 * 2048 * 768 * 2, rel=1e-3)
    assert PEERS["xla-read"].adapt(decoding).experts == 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("9x16x8,experts=2,top_k=3", "only 2 experts"),
        (f"{SIZES},scale_block=32", "needs weight_dtype"),
        (f"{SIZES},activation=clamped,gated=false", "needs gated"),
        (f"{SIZES},activation=swish", "must be one of"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        call_from_flag("experts", options)
