"""The Hopper kernel without running it: its choices and its machine code."""

import functools
import re

import jax
import pytest

import pallas_kernels as pk
from pallas_kernels.core.chip import named
from pallas_kernels.dispatch.choice import choose
from pallas_kernels.dispatch.recording import record
from pallas_kernels.ops.matmul.flat import flat_problem
from pallas_kernels.ops.matmul.hopper import cost
from pallas_kernels.ops.matmul.hopper.kernel import KERNEL
from pallas_kernels.ops.matmul.hopper.mainloop import shared_bytes
from pallas_kernels.ops.matmul.hopper.plan import Plan
from tests.ops.matmul.abstract import array, quantized, transposed, with_gradients
from tests.support.offline import compile_for_gpu, lower_for

H100 = named("H100")


def problem_of(function, *arguments):
    return flat_problem(record(function, *arguments)[0].problem)


def fused(a, b, bias, residual):
    return pk.matmul(a, b, bias=bias, activation=jax.nn.gelu, residual=residual)


E4M3, FAST = "float8_e4m3fn", "ANY_F8_ANY_F8_F32_FAST_ACCUM"
CALLS = {
    "plain": lambda: (pk.matmul, array(4096, 4096), array(4096, 4096)),
    "fused": lambda: (fused, array(16384, 1024), array(1024, 4096), array(4096), array(16384, 4096)),
    "gated": lambda: (
        functools.partial(jax.vjp, pk.gated_matmul),
        array(8192, 4096),
        *[array(4096, 14336)] * 2,
    ),
    "swapped": lambda: (pk.matmul, array(4917, 3584), array(3584, 4608)),
    "odd": lambda: (pk.matmul, array(8192, 768), array(768, 50257)),
    "deep": lambda: (pk.matmul, array(128, 14336), array(14336, 1024)),
    "ragged": lambda: (
        with_gradients(pk.ragged_dot), array(65536, 2048), array(128, 2048, 1536), array(128, dtype="int32")
    ),
    "int4": lambda: (pk.matmul, array(16, 4096), quantized(4096, 14336, "int4", (128, 1))),
    "uint4": lambda: (pk.matmul, array(16, 4096), quantized(4096, 14336, "uint4", (128, 1))),
    "nvfp4": lambda: (pk.matmul, array(16, 4096), quantized(4096, 14336, "float4_e2m1fn", (16, 1))),
    "integers": lambda: (transposed, *[quantized(4096, 4096, "int8", (1, None))] * 2),
    "float8": lambda: (transposed, *(quantized(8192, 8192, E4M3, (rows, 128)) for rows in (1, 128))),
    "float8-tensor": lambda: (transposed, *[quantized(8192, 8192, E4M3, (None, None))] * 2),
    "float32": lambda: (
        functools.partial(pk.matmul, implementation="hopper"), *[array(4096, 4096, dtype="float32")] * 2
    ),
}  # fmt: skip
FORMATS = ("uint4", "nvfp4", "integers")
NAMES = {
    "gated": ["matmul_forward_gated"],
    "ragged": [f"matmul_{each}_ragged" for each in ("forward", "lhs_gradient", "rhs_gradient")],
    **{name: ["matmul_forward_quantized"] for name in ("int4", "float8", "float8-tensor", *FORMATS)},
}
"""In profiles, where it is not "matmul_forward"."""


MARKS = dict.fromkeys(("plain", "int4"), pytest.mark.quick) | dict.fromkeys(("gated", "deep", "float8"), ())


@pytest.mark.cuda_plugin
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=MARKS.get(name, pytest.mark.slow)) for name in CALLS]
)
def test_default_configs_compile_to_clean_machine_code(name):
    report = compile_for_gpu(*CALLS[name]())
    assert not report.serialized
    assert max(report.spill_bytes) <= (64 if name == "fused" else 0)
    assert "wgmma.mma_async" in report.ptx and "cublas" not in report.hlo
    assert sorted(re.findall(r"\.entry (\w+)_mosaic_gpu_kernel", report.ptx)) == NAMES.get(
        name, ["matmul_forward"]
    )
    assert (".s32.s8.s8" in report.ptx) == (name == "integers")
    if name in FORMATS:  # Nothing is converted ahead of the kernel.
        assert " fusion(" not in report.hlo
    if name in ("int4", "float8"):  # They load from a slot, so every release of one comes behind a fence.
        releases = report.ptx.split("mbarrier.arrive.shared")[:-1]
        assert releases and all(x.rfind("fence.proxy.async") > x.rfind("ld.shared") >= 0 for x in releases)


@pytest.mark.parametrize(
    ("precision", "promotes"),
    [(None, True), ("ANY_F8_ANY_F8_F32", True), (FAST, False), ("ANY_F8_ANY_F8_ANY_FAST_ACCUM", False)],
)
def test_float8_sums_stay_on_the_tensor_cores_only_on_request(precision, promotes):
    x = quantized(512, 512, E4M3, (None, None))
    choice = default_for(functools.partial(transposed, precision=precision), x, x)
    assert Plan(flat_problem(choice.problem), choice.config).promotes == promotes
    # Stored results that lack this key were timed with fast accumulation.
    assert ("float32_sums" in choice.problem.signature()) == promotes


@pytest.mark.parametrize(
    "numbers", [(((left,), (right,)), ((), ())) for left in (0, 1) for right in (0, 1)], ids=str
)
def test_sides_in_eights_are_never_copied_in_any_layout(numbers):
    text = lower_for(
        lambda a, b: pk.dot_general(a, b, numbers), array(1000, 1000), array(1000, 1000)
    ).as_text()
    assert "mosaic_gpu" in text
    assert not re.search(r"stablehlo\.(pad|slice|transpose|convert)", text)


def test_of_an_odd_product_only_the_unaligned_factor_is_padded():
    text = lower_for(pk.matmul, array(1001, 768), array(768, 1003)).as_text()
    assert len(re.findall(r"stablehlo\.(pad|slice)", text)) == 1


@pytest.mark.parametrize("name", ["fused", "gated", "deep", "int4", "float8"])
def test_every_config_fits_in_shared_memory(name):
    problem = problem_of(*CALLS[name]())
    configs = KERNEL.configs(problem, H100)
    assert len(set(configs)) == len(configs)
    assert (
        max(shared_bytes(Plan(problem, config), 1) for config in configs if config.band == 8)
        <= H100.scratch_bytes
    )


def default_for(function, *arguments):
    return choose(record(function, *arguments)[0].problem, H100)


@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 1024, 16384), (100, 512, 65536), (768, 768, 20000), (1000, 1000, 1000)]
)
def test_the_cost_model_keeps_most_of_the_chip_busy(m, n, k):
    choice = default_for(pk.matmul, array(m, k), array(k, n))
    plan = Plan(flat_problem(choice.problem), choice.config)
    assert plan.scheduler.clusters(H100.cores) * plan.cluster >= H100.cores * 3 // 4


@pytest.mark.parametrize("m", [900, 1500, 2300, 3333, 5001, 7777])
def test_tiles_are_fitted_to_the_token_count(m):
    """The last row of tiles and the last wave together leave under an eighth of the chip's work empty."""
    choice = default_for(pk.matmul, array(m, 5120), array(5120, 3072))
    config, plan = choice.config, Plan(flat_problem(choice.problem), choice.config)
    paid = cost.count_waves(plan, H100) * H100.cores * config.block_m * config.block_n / config.splits
    assert m * 3072 >= 7 / 8 * paid


@pytest.mark.cuda_plugin
def test_the_tallest_tile_of_three_swapping_consumers_fits_their_registers():
    knobs = {"forward": {"swaps": True, "block_n": 192, "consumers": 3, "block_m": 200}}
    report = compile_for_gpu(functools.partial(pk.matmul, config=knobs), array(2200, 128), array(128, 2304))
    assert not report.serialized and report.spill_bytes == [0]


@pytest.mark.cuda_plugin
@pytest.mark.parametrize("rows", [40, pytest.param(4917, marks=pytest.mark.slow)])
def test_integers_are_fitted_only_to_the_heights_that_wgmma_has_for_them(rows):
    operands = [quantized(side, 4096, "int8", (1, None)) for side in (rows, 14336)]
    heights = {config.block_m for config in KERNEL.configs(problem_of(transposed, *operands), H100)}
    assert all(height <= 32 or height % 16 == 0 for height in heights)
    assert ".s32.s8.s8" in compile_for_gpu(transposed, *operands).ptx


@pytest.mark.parametrize(("rows", "unpacks"), [(1, True), (64, True), (8192, False)])
def test_weights_are_unpacked_in_the_kernel_while_memory_is_the_limit(rows, unpacks):
    weights = quantized(4096, 14336, "int4", (128, 1))
    assert default_for(pk.matmul, array(rows, 4096), weights).config.unpacks == unpacks


@pytest.mark.parametrize(
    ("dtype", "options", "implementation"),
    [("bfloat16", {}, "hopper"), ("float16", {"precision": "highest"}, "hopper"), ("float32", {}, "xla"),
     ("int8", {}, "xla"), ("bfloat16", {"precision": "BF16_BF16_F32"}, "hopper"),
     ("bfloat16", {"precision": "F16_F16_F32"}, "xla"), (E4M3, {}, "hopper"),
     (E4M3, {"precision": FAST}, "xla")],
)  # fmt: skip
def test_the_library_keeps_what_it_does_better(dtype, options, implementation):
    choice = default_for(functools.partial(pk.matmul, **options), *[array(512, 512, dtype=dtype)] * 2)
    assert (choice.kernel.implementation, choice.refusals) == (implementation, ())


@pytest.mark.parametrize(
    ("a", "b", "implementation"),
    [
        (array(100, 4096), array(4096, 5707), "xla"),
        (array(200, 4096), array(4096, 5707), "hopper"),
        (array(20000, 1001), array(1001, 128), "xla"),
        (array(8192, 24), array(24, 4096), "xla"),
        (array(8192, 32), array(32, 4096), "hopper"),
        (array(768, 18), quantized(18, 1024, "int8", (32, 1)), "xla"),
        (array(16, 4), quantized(4, 4096, "int4", (32, 1)), "xla"),
        (quantized(8, 32, E4M3, (1, None)), quantized(32, 512, E4M3, (None, 1)), "xla"),
        (quantized(8192, 32, E4M3, (1, None)), quantized(32, 512, E4M3, (None, 1)), "hopper"),
    ],
)
def test_the_library_keeps_products_that_do_not_repay_a_copy(a, b, implementation):
    choice = default_for(pk.matmul, a, b)
    assert (choice.kernel.implementation, choice.refusals) == (implementation, ())


@pytest.mark.parametrize(("k", "cluster"), [(992, 1), (984, 2)])
def test_a_cluster_shares_the_rows_that_start_inside_sectors(k, cluster):
    config = default_for(transposed, array(12544, k), array(2304, k)).config
    assert config.cluster_m * config.cluster_n == cluster


@pytest.mark.cuda_plugin
@pytest.mark.parametrize("activation", [jax.nn.gelu, jax.nn.silu])
def test_a_gates_gradients_take_one_pass_over_memory(activation):
    gated = with_gradients(functools.partial(pk.gated_matmul, activation=activation))
    report = compile_for_gpu(gated, array(2048, 256), *[array(256, 4096)] * 2)
    assert not re.search(r"= f32\[(1,)?2048,4096\]\S* fusion\(", report.hlo)


@pytest.mark.parametrize(
    ("rows", "columns", "implementation"),
    [(64, 2048, "ampere"), (16384, 2048, "hopper"), (64, 128, "ampere")],
)
def test_float32_experts_are_copied_only_for_many_rows(rows, columns, implementation):
    operands = array(rows, 1024, dtype="float32"), array(16, 1024, columns, dtype="float32")
    choice = default_for(pk.ragged_dot, *operands, array(16, dtype="int32"))
    assert (choice.kernel.implementation, choice.refusals) == (implementation, ())


@pytest.mark.parametrize(
    ("a", "options", "reason"),
    [
        (array(8, 8, dtype="float32"), {"precision": "highest"}, "TF32"),
        (array(8, 8, dtype="int8"), {}, "floats of up to 32 bits"),
        (array(2**31 - 8, 8), {}, "no side may be longer"),
    ],
)
def test_by_name_it_says_why_it_cannot_run(a, options, reason):
    with pytest.raises(ValueError, match=reason):
        lower_for(
            functools.partial(pk.matmul, implementation="hopper", **options), a, array(8, 8, dtype=a.dtype)
        )


@pytest.mark.cuda_plugin
def test_equal_layers_are_compiled_once():
    def model(x, weight):
        for _ in range(32):
            x = pk.matmul(x, weight)
        return x

    report = compile_for_gpu(model, array(200, 64), array(64, 64))
    assert report.hlo.count('custom_call_target="mosaic_gpu') == 32
    assert report.ptx.count(".entry") == 1
