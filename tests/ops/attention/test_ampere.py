"""What is particular to the Ampere kernels: their configs, their PTX and their machine code."""

import contextlib
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.backends.mosaic.common.launch import scratch_bytes
from pallas_kernels.core.chip import named
from pallas_kernels.dispatch.lowering import run_kernel
from pallas_kernels.dispatch.recording import record
from pallas_kernels.ops.attention.ampere.kernel import KERNEL
from pallas_kernels.ops.attention.problem import AttentionProblem
from tests.backends.tpu.models import array
from tests.backends.triton import models
from tests.ops.attention.caches import PER_HEAD, PER_TOKEN, CacheCase, Storage
from tests.ops.attention.harness import ON_GPU, Case, inputs, ints, normal
from tests.support import emulator, offline

CHIPS = ("A100", "A10", "L4", "B200", "RTX 5090")


def config(forward, backward):
    """From the values of the knobs, in their order."""
    names = {
        "forward": "block_q block_k warpgroups stages heads_per_tile key_splits",
        "backward": "tile_k block_q key_warpgroups key_stages tile_q block_k query_warpgroups query_stages"
        " group_splits key_sweeps",
    }
    return {
        name: dict(zip(names[name].split(), values, strict=False))
        for name, values in {"forward": forward, "backward": backward}.items()
    }


def busy(queries=300, keys=330, **sizes):
    """Every tile overhangs, and the operands vary by batch element, by query and by key."""
    return Case(
        inputs(2, queries, keys, heads=4, kv_heads=2, **sizes)
        | {"is_causal": True, "query_offset": ints(keys - queries, -3), "sinks": normal((4,))}
        | {"segment_ids": np.int32(normal((2, queries)) > 1)}
        | {"key_value_segment_ids": np.int32(normal((2, keys)) > 1)}
    )


CENTRED = Case(inputs(1, 300, heads=2, kv_heads=1, dim=48) | {"is_causal": True})
CONFIGS = {
    "two-warpgroups": (busy(dim=24), config((128, 64, 2, 2, 1, 1), (128, 64, 2, 1, 0, 0, 0, 0, 1))),
    "two-bands": (busy(dim=24), config((128, 16, 1, 1, 1, 4), (128, 32, 1, 2, 128, 16, 1, 1, 2))),
    "both": (busy(dim=16), config((256, 128, 2, 1, 1, 2), (256, 16, 2, 2, 256, 32, 2, 2, 1))),
    "packed-heads": (busy(70, dim=16), config((128, 32, 2, 2, 2, 1), (64, 128, 1, 1, 64, 128, 1, 2, 2))),
    "split-warps": (busy(11, dim=16), config((16, 128, 1, 3, 2, 2), (64, 16, 1, 1, 64, 16, 1, 1, 1))),
    "centred-halves": (CENTRED, config((64, 32, 1, 1, 1, 1), (128, 64, 2, 2, 0))),
    "centred-apart": (CENTRED, config((64, 64, 1, 2, 1, 1), (64, 32, 1, 1, 128, 32, 2, 1))),
    "two-sweeps": (
        Case(inputs(1, 130, heads=1, dim=144)),
        config((64, 16, 1, 1, 1, 1), (64, 64, 1, 1, 0, 0, 0, 0, 1, 2)),
    ),
    "float32": (busy(dim=20, dtype=np.float32), config((128, 32, 1, 2), (128, 64, 2, 1, 0))),
    "float32-capped": (
        Case(inputs(1, 130, dim=16, dtype=np.float32) | {"precision": "highest", "logits_soft_cap": 3.0}),
        config((64, 32, 1, 1, 1, 2), (64, 32, 1, 1, 64, 32, 1, 1)),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_no_config_changes_the_function(name):
    case, knobs = CONFIGS[name]
    case.check("ampere", config=knobs)


@pytest.mark.slow
@pytest.mark.parametrize("block_q", [16, 64])
@pytest.mark.parametrize(
    ("dtype", "storage"),
    [
        (np.float32, Storage(16, jnp.float8_e4m3fn, PER_TOKEN)),
        (np.float16, Storage(None, jnp.float4_e2m1fn, (1, 1, 1, 32))),
        (jnp.bfloat16, Storage(7, jnp.int8, (None, None, 1, 16))),
        (jnp.bfloat16, Storage(1, jnp.int4, PER_HEAD)),
    ],
)
def test_every_format_of_cache(dtype, storage, block_q, caplog):
    arguments = inputs(2, 2, 112, heads=6, kv_heads=2, dtype=dtype) | {"key_value_seq_lengths": ints(112, 37)}
    CacheCase(arguments, storage).check("ampere", block_q=block_q)
    assert "copy" not in caplog.text


@pytest.mark.slow
def test_scales_for_too_few_columns():
    CacheCase(inputs(1, 1, 70, dim=32), Storage(None, jnp.int8, (1, 1, 1, 8))).check("ampere")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dim", "dtype", "columns", "warning"),
    [
        (96, "int4", 32, None),
        (80, "int8", 80, None),
        (32, "int8", 8, "8 columns of the keys share a scale"),
        (80, "int4", 80, "a key of 80 int4 is not a multiple of 16 bytes"),
    ],
)
def test_a_pool_is_read_in_place_or_a_warning_says_why_not(dim, dtype, columns, warning, caplog):
    def step(query, pages, scale, table, lengths):
        stored = pk.Quantized(pages, scale, (1, 1, 1, columns))
        return pk.paged_attention(query, stored, stored, table, lengths, implementation="ampere")

    pool = array(999, 5, 2, dim, dtype=dtype), array(999, 5, 2, dim // columns, dtype="float32")
    arguments = array(256, 1, 64, dim), *pool, models.ints(256, 2**16), models.ints(256)
    lines = offline.lower_for(step, *arguments, chip="A100").as_text().splitlines()
    steps = {
        line.split("stablehlo.")[1].split()[0]
        for line in lines
        if f"xi{dtype[3]}>" in line and "= " in line and "stablehlo." in line
    }
    assert (steps <= {"reshape", "custom_call"}) == (warning is None), steps
    assert warning in caplog.text if warning else "copy" not in caplog.text


@pytest.mark.cuda_plugin
@pytest.mark.slow
def test_ties_of_tf32_round_alike_before_and_in_the_kernel():
    arrays = inputs(1, 64, heads=1, dim=16, dtype=np.float32)
    case = Case(arrays | {"value": arrays["value"] + 100})
    case.cotangents = np.full_like(arrays["query"], 1 + 2**-11), case.cotangents[1]
    with contextlib.nullcontext() if ON_GPU else emulator.emulating("A100"):
        case.check("ampere")


@pytest.mark.slow
def test_the_gradient_of_a_bias_of_keys_takes_linear_memory():
    def loss(bias, x):
        return pk.flash_attention(x, x, x, bias=bias, is_causal=True, implementation="ampere").sum()

    x = array(1, 2**17, 16, 64)
    text = offline.lower_for(jax.grad(loss), array(1, 16, 1, 2**17), x, chip="A100").as_text()
    sizes = [math.prod(map(int, shape.split("x"))) for shape in re.findall(r"tensor<([\dx]+)x\D", text)]
    assert max(sizes) == x.size


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 2, 70, 70), (1, 1, 1, 70), (2, 1, 70, 1)])
def test_a_float64_bias(shape):
    case = Case(inputs(2, 70, dim=16) | {"bias": normal(shape, np.float64), "sinks": normal((2,))})
    with jax.enable_x64():
        function, arguments = case.program("ampere")
        assert offline.mosaic_kernels(offline.lower_for(function, *arguments, chip="A100"))


@pytest.mark.cuda_plugin
@pytest.mark.skipif(ON_GPU, reason="the other tests run the PTX there")
def test_the_ptx_of_both_passes():
    with emulator.emulating("A100"):
        Case(inputs(1, 100, heads=1, dim=32) | {"is_causal": True}).check(
            "ampere", config=config((64, 32, 1, 2, 1, 1), (64, 64, 1, 1, 0))
        )


def caches():
    def step(query, pages, table, lengths, scale):
        stored = pages if pages.dtype == query.dtype else pk.Quantized(pages, scale, (1, 1, 1, 128))
        return pk.paged_attention(query, stored, stored, table, lengths)

    for dtype in (jnp.bfloat16, jnp.float8_e4m3fn, jnp.int8, jnp.int4):
        pages, scale = array(4096, 16, 8, 128, dtype=dtype), array(4096, 16, 8, 1, dtype=jnp.float32)
        arguments = array(16, 1, 32, 128), pages, models.ints(16, 256), models.ints(16), scale
        yield record(step, *arguments)[0].problem


def problems(names):
    found = (
        problem for name in names for problem in (caches() if name == "caches" else models.problems(name))
    )
    return [x for x in found if isinstance(x, AttentionProblem) and x.dim <= 256]


# As many as one process compiles within a test's time.
NAMES = [*models.MODELS, "caches"]
SHARES = 6


@pytest.mark.cuda_plugin
@pytest.mark.parametrize(
    ("chip", "names"),
    [
        pytest.param("L4", ["llama-3-decoding"], id="sample"),
        *(
            pytest.param(chip, NAMES[share::SHARES], marks=pytest.mark.slow, id=f"{chip}-{share}")
            for chip in CHIPS
            for share in range(SHARES)
        ),
    ],
)
def test_real_models_defaults_fit_and_hardly_spill(chip, names):
    card, chosen = named(chip), problems(names)

    def run(operands):
        pairs = zip(chosen, operands, strict=True)
        return [run_kernel(KERNEL, x, KERNEL.configs(x, card)[0], card, own) for x, own in pairs]

    report = offline.compile_for_gpu(run, [dict(x.inputs) for x in chosen], chip=chip)
    assert report.spill_bytes and max(report.spill_bytes) <= 256, report.log


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma-2", "siglip"])
def test_the_largest_config_takes_no_more_shared_memory_than_the_chip_has(name):
    chip = named("L4")

    def need(problem, each):
        kernels = each.sweeps if problem.is_backward else [each]
        return max(scratch_bytes(kernel.scratch(problem)) for kernel in kernels)

    for problem in problems([name]):
        largest = max(KERNEL.configs(problem, chip), key=functools.partial(need, problem))
        run = functools.partial(run_kernel, KERNEL, problem, largest, chip)
        kernels = offline.mosaic_kernels(offline.lower_for(run, dict(problem.inputs), chip=chip))
        assert chip.scratch_bytes // 2 < max(kernel.shared_bytes for kernel in kernels) <= chip.scratch_bytes


def test_reproducible_gradients_add_nothing_atomically():
    def configs(reproducible):
        def loss(x):
            return pk.flash_attention(x, x, x, reproducible=reproducible).sum()

        return KERNEL.configs(record(jax.grad(loss), array(2, 1024, 8, 64))[1].problem, named("A100"))

    assert any(not each.tile_q for each in configs(False)) and all(each.tile_q for each in configs(True))


def test_decoding_reads_a_groups_keys_once_and_fills_the_chip():
    (problem,), chip = problems(["qwen-2.5-decoding"]), named("A100")
    default = KERNEL.configs(problem, chip)[0]
    assert default.heads_per_tile >= problem.group
    assert problem.kv_heads * default.key_splits >= chip.cores // 2


@pytest.mark.parametrize(
    ("x", "reason"),
    [
        (array(1, 64, 1, 512, dtype=jnp.float32), "head dims up to 256"),
        (array(1, 64, 1, 256, dtype=jnp.float32), "fits in 99 KiB"),
        (array(2**11, 2**12, 2**8, 8), "would have to number"),
    ],
)
def test_it_says_why_it_cannot_run(x, reason):
    with pytest.raises(ValueError, match=reason):
        offline.lower_for(
            jax.grad(lambda x: pk.flash_attention(x, x, x, implementation="ampere").sum()), x, chip="L4"
        )
