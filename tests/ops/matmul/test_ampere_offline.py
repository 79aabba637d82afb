"""The Ampere kernel without running it: its choices and its machine code."""

import functools
import re

import jax
import pytest

import pallas_kernels as pk
from pallas_kernels.backends.mosaic.common.launch import scratch_bytes
from pallas_kernels.core.chip import named
from pallas_kernels.dispatch.recording import record
from pallas_kernels.ops.matmul.ampere import mainloop
from pallas_kernels.ops.matmul.ampere.configs import plan_for
from pallas_kernels.ops.matmul.ampere.kernel import KERNEL
from pallas_kernels.ops.matmul.mosaic.driver import launched
from tests.ops.matmul import abstract
from tests.ops.matmul.abstract import array, quantized, with_gradients
from tests.support.offline import compile_for_gpu, lower_for, pretending

CHIPS = ("A100", "A10", "L4", "B200", "RTX 5090")
matmul, gated_matmul, ragged_dot, transposed = (
    functools.partial(function, implementation="ampere")
    for function in (pk.matmul, pk.gated_matmul, pk.ragged_dot, abstract.transposed)
)


def fused(a, b, bias, residual):
    return matmul(a, b, bias=bias, activation=jax.nn.gelu, residual=residual)


def float32(precision):
    return with_gradients(functools.partial(matmul, precision=precision)), *[
        array(4096, 4096, dtype="float32")
    ] * 2


def experts(rows):
    return array(rows, 2048), array(128, 2048, 1536), array(128, dtype="int32")


CALLS = {
    "training": lambda: (with_gradients(matmul), array(8192, 4096), array(4096, 14336)),
    "fused": lambda: (fused, array(16383, 1024), array(1024, 4096), array(4096), array(16383, 4096)),
    "gated": lambda: (functools.partial(jax.vjp, gated_matmul), array(8191, 4096), *[array(4096, 14336)] * 2),
    "odd-float16": lambda: (matmul, array(8192, 768, dtype="float16"), array(768, 50257, dtype="float16")),
    "one-row": lambda: (matmul, array(1, 4096), array(4096, 4096)),
    "ragged": lambda: (with_gradients(ragged_dot), *experts(65536)),
    "ragged-decoding": lambda: (ragged_dot, *experts(256)),
    "int4": lambda: (matmul, array(16, 4096), quantized(4096, 14336, "int4", (128, 1))),
    "fp4": lambda: (transposed, array(64, 4096), quantized(14336, 4096, "float4_e2m1fn", (1, 32))),
    "int8": lambda: (matmul, array(512, 4096), quantized(4096, 14336, "int8", (None, 1))),
    "e4m3": lambda: (transposed, array(16, 4096), quantized(14336, 4096, "float8_e4m3fn", (128, 128))),
    "e5m2": lambda: (matmul, array(16, 4096), quantized(4096, 14336, "float8_e5m2", (None, None))),
    "uint4": lambda: (matmul, array(16, 4096), quantized(4096, 14336, "uint4", (128, 1))),
    "integers": lambda: (transposed, *[quantized(4096, 4096, "int8", (1, None))] * 2),
    "tf32": lambda: float32(None),
    "highest": lambda: float32("highest"),
    "highest-in-runs": lambda: (
        functools.partial(matmul, precision="highest"),
        *(array(*shape, dtype="float32") for shape in ((1024, 8192), (8192, 1024))),
    ),
}


def default_for(chip, function, *arguments):
    with pretending(chip):
        choice = record(function, *arguments)[0]
    return plan_for(launched(choice.problem), choice.config, choice.chip)


@pytest.mark.cuda_plugin
@pytest.mark.parametrize(
    ("chip", "names"),
    [
        ("L4", ("gated", "e4m3")),
        *(pytest.param(chip, tuple(CALLS), marks=pytest.mark.slow) for chip in CHIPS),
    ],
    ids=lambda x: x if isinstance(x, str) else len(x),
)
def test_default_configs_compile_and_hardly_spill(chip, names):
    calls = [CALLS[name]() for name in names]
    report = compile_for_gpu(
        lambda arguments: [call[0](*own) for call, own in zip(calls, arguments, strict=True)],
        [call[1:] for call in calls],
        chip=chip,
    )
    assert len(report.spill_bytes) >= len(names)
    # On sm_100, the epilogue of "fused" spills three registers, once for each tile.
    assert sum(report.spill_bytes) <= (16 if chip == "B200" else 0), report.log
    assert "cublas" not in report.hlo


@pytest.mark.parametrize("name", ["gated", "fp4", "highest"])
def test_every_config_fits_in_shared_memory(name):
    problem, chip = default_for("L4", *CALLS[name]()).problem, named("L4")
    configs = [*KERNEL.configs(problem, chip), *KERNEL.other_configs(problem, chip, {"stages": 9})]
    needs = [scratch_bytes(mainloop.allocate(plan_for(problem, config, chip))) for config in configs]
    assert chip.scratch_bytes // 2 < max(needs) <= chip.scratch_bytes


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1024, 16384), (100, 512, 65536), (256, 256, 65536)])
def test_split_k_keeps_most_of_the_chip_busy(m, n, k):
    plan = default_for("A100", matmul, array(m, k), array(k, n))
    assert plan.scheduler.most_tiles >= named("A100").cores * 3 // 4


@pytest.mark.parametrize(("rows", "unpacks"), [(1, True), (64, True), (8192, False)])
def test_weights_are_unpacked_in_the_kernel_while_memory_is_the_limit(rows, unpacks):
    weights = quantized(4096, 14336, "int4", (128, 1))
    assert default_for("A100", matmul, array(rows, 4096), weights).config.unpacks == unpacks


@pytest.mark.parametrize("name", ["int4", pytest.param("training", marks=pytest.mark.slow)])
def test_aligned_operands_are_not_copied(name):
    function, *arguments = CALLS[name]()
    unsplit = functools.partial(function, config={"forward": {"splits": 1}}) if name == "int4" else function
    text = lower_for(unsplit, *arguments, chip="A100").as_text()
    assert "mosaic_gpu" in text
    assert not re.search(r"stablehlo\.(pad|slice|transpose|convert)", text)


@pytest.mark.parametrize(
    ("a", "b", "options", "reason"),
    [
        (array(8, 8, dtype="int8"), (8, 8), {}, "floats of up to 32 bits"),
        (
            array(8, 8),
            (8, 8),
            {"precision": "F16_F16_F32"},
            "does not multiply bfloat16 at precision F16_F16_F32",
        ),
        (array(2**16, 2**15, 8), (2**16, 8, 8), {}, "rows in its whole batch"),
        (array(8, 8), (8, 8), {"config": {"forward": {"block_m": 48}}}, "block_m=48"),
    ],
)
def test_it_says_why_it_cannot_run(a, b, options, reason):
    with pytest.raises(ValueError, match=reason):
        lower_for(functools.partial(matmul, **options), a, array(*b, dtype=a.dtype), chip="A100")
