"""What NVIDIA cards run by default, with every JAX."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from pallas_kernels.core.chip import named
from pallas_kernels.dispatch.choice import choose, eligible
from pallas_kernels.dispatch.recording import record
from pallas_kernels.ops.matmul.workload import Matmul
from pallas_kernels.store import lookup
from pallas_kernels.store.results import Choice
from tests.backends.triton.models import problems
from tests.support.stored import result


@pytest.mark.quick
@pytest.mark.parametrize(
    ("chip", "model", "implementation"),
    [
        ("H100", "llama-3", "hopper"),
        ("H100", "qwen-3-experts", "hopper"),
        ("H100", "gpt-2", "ampere"),
        ("A100", "llama-3", "ampere"),
        ("A10", "llama-3-decoding", "ampere"),
        ("B200", "qwen-3-experts", "ampere"),
        ("L4", "deepseek-v3-int8", "ampere"),
        ("A100", "llama-3-logits", "xla"),
        ("L4", "llama-3-mlp", "xla"),
        ("T4", "llama-3", "xla"),
    ],
)
def test_the_library_keeps_what_it_does_well(chip, model, implementation):
    assert {choose(each, named(chip)).kernel.implementation for each in problems(model)} == {implementation}


def request_for(model, chip):
    problem = problems(model)[0]
    return lookup.TuningRequest(problem, named(chip), eligible(problem, named(chip)))


def test_the_tuner_races_ampere_against_the_library():
    assert [each.implementation for each in request_for("llama-3-logits", "A100").contenders] == [
        "xla",
        "ampere",
    ]


@pytest.mark.triton
def test_a_stored_result_that_triton_won_still_runs_it():
    request = request_for("llama-3-logits", "A100")
    library, _, triton = request.kernels
    config = request.configs(triton)[1]
    won = Choice(kernel=triton.name, version=triton.version, config=lookup.knobs(config), microseconds=1)
    about = {
        "device_kind": request.chip.kind,
        "operation": "matmul",
        "signature": request.problem.signature(),
    }
    tuned = lookup.stored(request, [result(1, **about, choices=(won,), raced=(library.name, triton.name))])
    assert (tuned.kernel, tuned.config) == (triton, config)


@pytest.mark.slow
@pytest.mark.cuda_plugin
def test_the_script_builds_a_models_kernels():
    command = [sys.executable, "-m", "tests.backends.mosaic.compile_models", "A10", "qwen-3-experts"]
    report = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert len(re.findall("compiled", report)) == len(problems("qwen-3-experts"))


@pytest.mark.parametrize(
    ("sizes", "implementation"),
    [
        ({"m": 4096, "n": 16, "k": 4096}, "xla"),
        ({"m": 4096, "n": 4096, "k": 16}, "xla"),
        ({"m": 4096, "n": 4096, "k": 16, "residual": True}, "hopper"),
        ({"m": 4096, "n": 4096, "k": 1, "residual": True}, "xla"),
        ({"m": 64, "n": 4096, "k": 16, "residual": True}, "xla"),
        ({"m": 4096, "n": 32, "k": 4096}, "hopper"),
        ({"m": 1, "n": 4099, "k": 4096}, "xla"),
        ({"m": 1, "n": 4096, "k": 4096}, "hopper"),
        ({"m": 512, "n": 2, "k": 1024, "rhs_dtype": "int4"}, "xla"),
        ({"m": 1, "n": 4099, "k": 4096, "rhs_dtype": "int8"}, "hopper"),
    ],
)
def test_hopper_leaves_thin_products_to_the_library(sizes, implementation):
    call = Matmul(**sizes)
    (recorded,) = record(call.ours(), call.abstract_inputs())
    assert choose(recorded.problem, named("H200")).kernel.implementation == implementation
