"""What the "triton" kernels are chosen for, and that they build for chips that are not here."""

import dataclasses
import functools
import pathlib
import re
import subprocess
import sys

import jax
import pytest

import pallas_kernels as pk
from pallas_kernels.core import chip as chips
from pallas_kernels.dispatch.choice import choose
from pallas_kernels.dispatch.lowering import run_kernel
from pallas_kernels.dispatch.recording import record
from scripts import options_table
from tests.backends.triton import compile_models
from tests.backends.triton.models import SAMPLE, problems
from tests.backends.triton.spills import spill_bytes
from tests.support.offline import compile_for_gpu, pretending

pytestmark = pytest.mark.triton

ROOT = pathlib.Path(__file__).parents[3]
without_a_gpu = pytest.mark.skipif(jax.default_backend() == "gpu", reason="it is about absent chips")


def run_python(*arguments):
    command = [sys.executable, *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.mark.parametrize(
    ("chip", "model", "implementation"),
    [("MI300X", "vit", "triton"), ("MI300X", "llama-3-mlp", "xla"), ("A100", "gemma-4", "ampere")],
)
def test_it_is_the_default_on_amd_alone(chip, model, implementation):
    chosen = {choose(each, chips.named(chip)).kernel.implementation for each in problems(model)}
    assert chosen == {implementation}


def test_it_gets_what_ampere_refuses():
    query, cache = options_table.array(1, 1, 8, 512), options_table.array(1, 1024, 2, 512)
    with pretending("A100"):
        (call,) = pk.explain(pk.flash_attention, query, cache, cache)
    assert call.implementation == "triton"


@pytest.mark.quick
@pytest.mark.cuda_plugin
def test_a_mask_of_one_block_compiles():
    def step(x, mask):
        return jax.grad(lambda x: pk.flash_attention(x, x, x, mask=mask, implementation="triton").sum())(x)

    arguments = jax.ShapeDtypeStruct((2, 6, 4, 16), "float32"), jax.ShapeDtypeStruct((2, 1, 6, 6), "bool")
    assert "triton" in compile_for_gpu(step, *arguments).hlo


def test_only_a_real_fall_warns(caplog):
    choose(problems("gpt-2")[0], chips.H100)
    assert not caplog.text
    assert choose(problems("gemma-4")[-1], chips.named("MI300X")).kernel.implementation == "xla"
    assert "no block of head dim 512 fits in 64 KiB" in caplog.text


@without_a_gpu
@pytest.mark.parametrize(
    ("chip", "models"),
    [
        pytest.param(
            "A100", ["llama-3-decoding", "qwen-3-experts"], marks=[pytest.mark.cuda_plugin, pytest.mark.slow]
        ),
        pytest.param("L4", ["gemma-2"], marks=[pytest.mark.cuda_plugin, pytest.mark.quick]),
        pytest.param("B200", ["t5"], marks=[pytest.mark.cuda_plugin, pytest.mark.slow]),
        pytest.param("RTX PRO 6000", ["gpt-2"], marks=[pytest.mark.cuda_plugin, pytest.mark.slow]),
        ("MI300X", [*SAMPLE, "gpt-2"]),
    ],
)
def test_models_build(chip, models):
    """In a process of its own, which keeps the first architecture that it compiles for."""
    report = run_python("-m", "tests.backends.triton.compile_models", chip, *models).stdout
    assert len(re.findall("compiled|lowered", report)) == sum(len(problems(name)) for name in models)


@without_a_gpu
@pytest.mark.cuda_plugin
def test_the_search_for_hopper_instructions_finds_them_on_hopper():
    (problem,) = options_table.matmul(trains=False)()
    choice = choose(problem, chips.H100, implementation="triton", knobs=(("block_m", 64),))
    run = functools.partial(run_kernel, choice.kernel, problem, choice.config, chips.H100)
    assert compile_models.HOPPER_ONLY.search(compile_models.compiled_ptx(run, problem.inputs, chips.H100))


@without_a_gpu
@pytest.mark.cuda_plugin
@pytest.mark.parametrize(
    ("chip", "heads"),
    [
        ("H100", ["float32,72,default"]),
        pytest.param(
            "H100",
            ["float32,96,default", "float32,160,default", "float32,72,highest", "float32,96,highest"],
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "A100",
            ["float32,64,default", "float32,72,default", "bfloat16,160,default"],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_default_attention_configs_spill_less_than_a_threads_registers(chip, heads):
    spills = run_python("-m", "tests.backends.triton.spills", chip, *heads).stdout
    found = [int(count) for count in re.findall(r"(\d+) bytes", spills)]
    assert len(found) >= 3 * len(heads) and max(found) < 4 * 255, spills


@without_a_gpu
@pytest.mark.cuda_plugin
@pytest.mark.slow
def test_float32_experts_without_tensor_cores_spill_less_than_a_threads_registers():
    product = functools.partial(pk.ragged_dot, precision="highest", implementation="triton")

    def step(x, w, sizes):
        out, pull_back = jax.vjp(lambda w: product(x, w, sizes), w)
        return out, pull_back(out)

    factors = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((65536, 512), (8, 512, 256)))
    with pretending("H100"):
        choices = record(step, *factors, jax.ShapeDtypeStruct((8,), "int32"))
    for choice in choices:
        run = functools.partial(run_kernel, choice.kernel, choice.problem, choice.config, chips.H100)
        ((_, count),) = spill_bytes(compile_models.compiled_ptx(run, choice.problem.inputs, chips.H100))
        assert int(count) < 4 * 255, choice


@pytest.mark.parametrize("platform", ["cuda", "rocm"])
@pytest.mark.parametrize("model", ["llama-3", "qwen-3-experts"])
def test_an_unknown_card_gets_a_config(platform, model):
    card = dataclasses.replace(chips.unknown(platform), kind="A card of the future")
    assert {choose(problem, card).kernel.implementation for problem in problems(model)} == {"triton"}


@pytest.mark.cuda_plugin
@without_a_gpu
def test_the_table_of_options_is_in_step_with_the_kernels():
    text = options_table.PAGE.read_text(encoding="utf-8")
    assert text == options_table.page(), "run `python -m scripts.options_table`"


@pytest.mark.parametrize(("platform", "kind", "cores"), [("cuda", "NVIDIA L4", 58), ("rocm", "gfx942", 304)])
def test_an_export_holds_the_kernel_once_its_check_is_off(platform, kind, cores):
    attend = jax.jit(lambda x: pk.flash_attention(x, x, x, implementation="triton"))
    unstable = [jax.export.DisabledSafetyCheck.custom_call("__gpu$xla.gpu.triton")]
    device = jax.sharding.AbstractDevice(kind, num_cores=cores, platform="gpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        export = jax.export.export(attend, platforms=[platform], disabled_checks=unstable)
        assert "xla.gpu.triton" in export(options_table.array(1, 1024, 8, 64)).mlir_module()
