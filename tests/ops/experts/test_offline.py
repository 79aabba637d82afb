"""The layer at real models' sizes, compiled for a card that is not there."""

import functools
import re

import jax
import pytest

import pallas_kernels as pk
from pallas_kernels.core.problem import bytes_of
from tests.ops.matmul.abstract import array
from tests.support.offline import absent_gpus, compile_for_gpu
from tests.support.products import clamped_gate

pytestmark = pytest.mark.cuda_plugin


def operands(tokens, k, count, d, f, convert=lambda w: w):
    matrices = (jax.eval_shape(convert, array(count, *shape)) for shape in ((d, f), (d, f), (f, d)))
    return array(tokens, d), array(tokens, k, dtype="int32"), array(tokens, k, dtype="float32"), *matrices


def gpt_oss(x, experts, weights, *matrices):
    biases = dict.fromkeys(("b_gate", "b_up", "b_down"), x[:1].repeat(matrices[0].shape[0], axis=0))
    return pk.expert_mlp(x, experts, weights, *matrices, gate_fn=clamped_gate, **biases)


@pytest.mark.slow
@pytest.mark.parametrize("implementation", [None, "ampere"])
@pytest.mark.parametrize(
    ("dtype", "block"),
    [
        ("float4_e2m1fn", (1, 32, 1)),
        ("float8_e4m3fn", (1, 128, 128)),
        ("uint4", (1, 64, 1)),
        ("int4", (1, 24, 1)),
    ],
    ids=str,
)
def test_one_token_makes_no_pass_over_the_other_experts(dtype, block, implementation):
    given = operands(1, 2, 256, 3072, 1536, lambda w: pk.quantize(w, dtype, block))
    report = compile_for_gpu(functools.partial(pk.expert_mlp, implementation=implementation), *given)
    chosen = 3 * 2 * 3072 * 1536 * 2 if block[1] == 24 else 0  # No kernel unpacks such blocks.
    assert report.compiled.memory_analysis().temp_size_in_bytes < 1.5 * chosen + (2 << 20)


@pytest.mark.slow
def test_gpt_oss_decodes_from_mxfp4_in_two_kernels():
    mxfp4 = functools.partial(pk.quantize, dtype="float4_e2m1fn", block_shape=(1, 32, 1))
    report = compile_for_gpu(gpt_oss, *operands(16, 4, 32, 2880, 2880, mxfp4))
    names = sorted(re.findall(r"\.entry (\w+)_mosaic_gpu_kernel", report.ptx))
    assert names == ["matmul_forward_gated_ragged_quantized", "matmul_forward_ragged_quantized"]
    assert not report.serialized and max(report.spill_bytes) <= 16
    assert report.compiled.memory_analysis().temp_size_in_bytes < 2 << 20


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["A100", "L4"])
def test_ampere_gathers_the_tokens_inside_the_first_product(chip):
    run = functools.partial(pk.expert_mlp, implementation="ampere")
    report = compile_for_gpu(run, *operands(16384, 8, 128, 2048, 768), chip=chip)
    assert report.spill_bytes == [0, 0]
    made = re.findall(
        r"= bf16\[(?:1,)?131072,(?:1,)?2048\]\S* ([\w-]+)\(", report.hlo[report.hlo.index("ENTRY") :]
    )
    assert "custom-call" in made and "fusion" not in made  # Only the experts' outputs have that shape.


@pytest.mark.slow
def test_a_stack_of_layers_holds_only_each_gates_inputs_between_the_passes():
    x, experts, *others = operands(16384, 8, 128, 2048, 768)

    def temporary_bytes(layers):
        def loss(x, experts, *others):
            for _ in range(layers):
                x = pk.expert_mlp(x, experts, *others)
            return x.astype("float32").sum()

        report = compile_for_gpu(jax.value_and_grad(loss, (0, 2)), x, experts, *others)
        assert not any(report.spill_bytes) and "serialized" not in report.log
        return report.compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(3) - temporary_bytes(2) < 1.05 * (2 * experts.size * 768 * 2 + bytes_of(x))


@pytest.mark.slow
def test_the_kernels_train_on_each_cards_own_tokens_under_automatic_axes():
    mesh = jax.sharding.Mesh(absent_gpus(count=2), ("data",))
    specs = [jax.P("data")] * 3 + [jax.P()] * 3
    given = [
        x.update(sharding=jax.NamedSharding(mesh, spec))
        for x, spec in zip(operands(512, 2, 4, 256, 128), specs, strict=True)
    ]
    report = compile_for_gpu(jax.grad(lambda *xs: pk.expert_mlp(*xs).astype("float32").sum(), (0, 3)), *given)
    assert "bf16[1,512,128]" in report.hlo and "mosaic_gpu" in report.hlo and "all-gather" not in report.hlo
