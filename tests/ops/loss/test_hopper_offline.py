"""The Hopper loss without running it: its machine code and its memory."""

import functools
import re

import jax
import pytest

import pallas_kernels as pk
from tests.ops.matmul.abstract import array
from tests.support.offline import compile_for_gpu

pytestmark = pytest.mark.cuda_plugin


def training(tokens, width, vocabulary, *, tied=False, bias=False, **options):
    def loss(x, w, bias, labels):
        return pk.linear_cross_entropy(
            x, w, labels, bias=bias, vocabulary_axis=int(not tied), **options
        ).sum()

    w = array(vocabulary, width) if tied else array(width, vocabulary)
    arguments = array(tokens, width), w, array(vocabulary) if bias else None, array(tokens, dtype="int32")
    return jax.value_and_grad(loss, (0, 1, 2)), *arguments


CALLS = {
    "llama3": functools.partial(training, 16384, 4096, 128256),
    "tied": functools.partial(training, 16384, 1024, 151936, tied=True, reduction="none"),
    "capped": functools.partial(training, 16384, 2304, 256000, tied=True, logits_soft_cap=30.0),
    "odd": functools.partial(training, 16000, 768, 50257, bias=True, label_smoothing=0.1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_training_compiles_to_clean_machine_code_in_little_memory(name):
    step, x, w, *others = CALLS[name]()
    report = compile_for_gpu(step, x, w, *others)
    assert not report.serialized
    assert max(report.spill_bytes) <= {"capped": 128, "odd": 32}.get(name, 0)  # Their epilogues are long.
    assert "cublas" not in report.hlo
    # The float32 sums of both gradients, once, and far less than the logits would take in 16 bits.
    logits = 2 * x.shape[0] * w.size // x.shape[1]
    assert report.compiled.memory_analysis().temp_size_in_bytes < 4 * (w.size + x.size) + logits / 2


@pytest.mark.slow
def test_without_stores_a_barrier_still_guards_the_bias():
    """The interpreter runs a warpgroup as one thread, so it sees no race between its warps."""

    def loss(x, w, bias, labels):
        return pk.linear_cross_entropy(x, w, labels, bias=bias)

    ptx = compile_for_gpu(loss, array(2048, 64), array(64, 8192), array(8192), array(2048, dtype="int32")).ptx
    steps = re.findall(r"ldmatrix|ld\.shared|bar\.sync|\bbra\b", ptx)
    last_read = max(i for i, step in enumerate(steps) if step.startswith("ld"))
    assert steps[last_read + 1] == "bar.sync"
