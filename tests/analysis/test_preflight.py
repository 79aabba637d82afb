import functools
import inspect
import json
import re

import jax
import jax.numpy as jnp
import pytest

import pallas_kernels as pk
from pallas_kernels.analysis.matching import graph
from pallas_kernels.cli import main
from tests.support.meshes import cpu_mesh


def array(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, dtype)


def kinds(findings):
    return [finding.kind for finding in findings]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arguments", "expected", "advice"),
    [
        ((8192, 4096, 4096, "bfloat16"), [], ""),
        ((8191, 4096, 4096, jnp.float16), [], ""),  # Rows need no alignment.
        ((8192, 4096, 4096, "f16"), [], ""),
        ((8192, 4096, 4096, "float64"), ["precision"], "bfloat16"),
        ((0, 4099, 4099, "bfloat16"), [], ""),
        ((8192, 4099, 4099, "BF16"), ["unaligned"], "Pad 4099 to 4160 (at least 4104, or trim it to 4096)."),
        ((8192, 4096, 4096, jnp.float32), ["precision"], "bfloat16"),
        ((1, 14336, 4096, "bfloat16"), ["few_rows"], "Batch about 256 rows"),
        ((128 * 67, 512, 8192, "bfloat16"), ["last_wave"], "as m=8448 does"),
    ],
)
def test_a_products_faults(arguments, expected, advice):
    findings = pk.preflight_gemm(*arguments, chip="H100")
    assert kinds(findings) == expected
    assert all(advice in finding.fix and finding.wasted_microseconds > 0 for finding in findings)


def test_following_the_advice_clears_the_finding():
    assert not pk.preflight_gemm(8192, 4160, 4160, "bfloat16", chip="H100")
    assert not pk.preflight_gemm(8448, 512, 8192, "bfloat16", chip="H100")


def test_costs_depend_on_the_precision_and_the_card():
    def waste(**options):
        return pk.preflight_gemm(8192, 4096, 4096, "float32", **options)[0].wasted_microseconds

    assert waste(chip="H100", precision="highest") > 5 * waste(chip="H100")
    assert waste(chip="L4") > 5 * waste(chip="H100")
    with jax.default_matmul_precision("highest"):
        assert waste(chip="H100") == waste(chip="H100", precision="highest")


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        ((-1, 8, 8, "float32"), {}, "m must be at least 0"),
        ((8, 8.5, 8, "float32"), {}, "n must be an int"),
        ((8, 8, 8, "float7"), {}, "dtype must be one of"),
        ((8, 8, 8, "float32"), {"chip": 100}, "chip must be a name"),
        ((8, 8, 8, "float32"), {"chip": "H1000"}, "Unknown chip"),
    ],
)
def test_bad_arguments_are_named(arguments, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        pk.preflight_gemm(*arguments, **options)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x @ x.mT,
        lambda x: pk.flash_attention(x, x, x),
        lambda x: jax.lax.map(lambda each: each @ each.mT, x),
    ],
    ids=["product", "kernel", "loop"],
)
def test_a_symbolic_size_is_named(fn):
    with pytest.raises(ValueError, match=r"size 'b' at .*test_preflight.py.* is symbolic"):
        pk.preflight(fn, array(*jax.export.symbolic_shape("b, 16, 2, 8"), dtype="float32"))


@pytest.mark.quick
def test_findings_come_worst_first_with_the_users_line_and_the_loops_count():
    line = inspect.currentframe().f_lineno

    def model(x, odd, stacked):
        y = jnp.einsum("btd,df->btf", x, odd)
        return y, jax.lax.scan(jax.checkpoint(lambda h, w: (h @ w, None)), x.astype("float32"), stacked)

    arguments = array(2, 4096, 4096), array(4096, 4099), array(32, 4096, 4096, dtype="float32")
    findings = pk.preflight(jax.jit(model), *arguments, chip="H100")
    assert [(each.kind, each.count) for each in findings] == [("precision", 32), ("unaligned", 1)]
    assert [each.place.split(" in ")[0] for each in findings] == [f"{__file__}:{line + x}" for x in (4, 3)]


def test_two_calls_of_one_cached_function_get_their_own_lines():
    def model(x, y, w):
        first = jnp.einsum("md,df->mf", x, w)
        second = jnp.einsum("md,df->mf", y, w)
        return first, second

    findings = pk.preflight(model, array(8192, 4096), array(8192, 4096), array(4096, 4099), chip="H100")
    assert len({finding.place for finding in findings}) == 2


def test_our_own_matmul_pays_less_for_odd_sides_and_vmap_counts_as_rows():
    odd = array(8192, 4099), array(4099, 4099)
    ours, plain = (pk.preflight(fn, *odd, chip="H100")[0] for fn in (pk.matmul, jnp.matmul))
    assert ours.wasted_microseconds < plain.wasted_microseconds / 5
    assert kinds(pk.preflight(pk.matmul, array(4096), array(4096, 4096), chip="H100")) == ["few_rows"]
    for fn in (pk.matmul, jnp.matmul):
        assert not pk.preflight(jax.vmap(fn, (0, None)), array(8192, 4096), array(4096, 4096), chip="H100")


def test_advice_suits_the_chip_and_the_algorithm():
    (padded,) = pk.preflight_gemm(8192, 4096, 4104, "bfloat16", chip="TPU v5e")
    assert padded.fix == "Widen 4104 to 4224, which takes no longer, or trim it to 4096."
    assert "to float16" in pk.preflight_gemm(8192, 4096, 4096, "float32", chip="T4")[0].fix
    one_pass = jax.lax.DotAlgorithmPreset.BF16_BF16_F32
    assert not pk.preflight_gemm(8192, 4096, 4096, "float32", precision=one_pass, chip="H100")


def test_a_dot_algorithm_costs_its_passes_whether_preset_or_custom():
    def waste(precision, dtype="float32"):
        findings = pk.preflight_gemm(8448, 4096, 4096, dtype, precision=precision, chip="H100")
        return sum(each.wasted_microseconds for each in findings if each.kind == "precision")

    preset, narrow, wide = jax.lax.DotAlgorithmPreset, jnp.bfloat16, jnp.float32
    assert waste(jax.lax.DotAlgorithm(narrow, narrow, wide)) == 0
    assert waste(jax.lax.DotAlgorithm(wide, wide, wide)) == waste(preset.F32_F32_F32) == waste("highest")
    six_passes = jax.lax.DotAlgorithm(narrow, narrow, wide, num_primitive_operations=6)
    assert waste(six_passes) == waste(preset.BF16_BF16_F32_X6) == waste(preset.TF32_TF32_F32_X3)
    assert waste(six_passes) == pytest.approx(5 * waste(None))  # TF32 takes two passes' time.
    assert waste(preset.F32_F32_F32, "bfloat16") == waste("highest")
    assert waste("highest", "bfloat16") == 0


def test_bfloat16_is_slow_on_cards_whose_tensor_cores_lack_it():
    assert "to float16" in pk.preflight_gemm(8192, 4096, 4096, "bfloat16", chip="T4")[0].fix
    assert "to float16" in pk.preflight(pk.flash_attention, *[array(2, 2048, 8, 64)] * 3, chip="T4")[0].fix
    assert not pk.preflight_gemm(8192, 4096, 4096, "float16", chip="T4")


def sharded(mesh, shape, *spec, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(*spec)))


@pytest.mark.parametrize(
    ("product", "lhs", "rhs", "share"),
    [
        (jnp.matmul, ("data", None), (None, "model"), "[4096, 4104] @ [4104, 1026]"),
        (pk.matmul, ("data", None), (None, "model"), "[4096, 4104] @ [4104, 1026]"),
        (jnp.matmul, ("data", None), ("data", "model"), "[4096, 4104] @ [4104, 1026]"),
        (jax.vmap(pk.matmul, (0, None)), ("data", None), (None, "model"), "[4096, 4104] @ [4104, 1026]"),
        (
            functools.partial(jnp.matmul, out_sharding=jax.P()),
            (None, "model"),
            ("model",),
            "[8192, 1026] @ [1026, 4104]",
        ),
    ],
)
def test_explicit_mesh_axes_give_one_devices_share(product, lhs, rhs, share):
    with jax.set_mesh(mesh := cpu_mesh("explicit")):
        factors = sharded(mesh, (8192, 4104), *lhs), sharded(mesh, (4104, 4104), *rhs)
        assert pk.preflight(product, *factors, chip="H100")[0].message.startswith(share)


def test_sharded_attention_wastes_one_devices_time(caplog):
    def waste(kind):
        with jax.set_mesh(mesh := cpu_mesh(kind)):
            x = sharded(mesh, (2, 2048, 8, 64), "data", None, "model", dtype="float32")
            return pk.preflight(pk.flash_attention, x, x, x, chip="H100")[0].wasted_microseconds

    share = waste("explicit")
    assert not caplog.text
    assert waste("automatic") == pytest.approx(8 * share)
    assert "judges whole arrays" in caplog.text


@pytest.mark.parametrize(
    "product", [jax.lax.ragged_dot, functools.partial(pk.ragged_dot, implementation="xla")]
)
def test_a_plain_ragged_product_counts_its_rows_by_group(product):
    arguments = array(64, 4099), array(8, 4099, 4096), array(8, dtype="int32")
    messages = {x.kind: x.message for x in pk.preflight(product, *arguments, chip="H100")}
    assert "[64, 4099] @ [4099, 4096]" in messages["unaligned"]
    assert "only 8 rows for each group" in messages["few_rows"]


@pytest.mark.parametrize("product", [jax.lax.ragged_dot, pk.ragged_dot])
def test_a_layer_of_experts_is_flagged_unless_it_is_expert_mlp(product):
    x, experts, w = array(8192, 2048), array(8192, 4, dtype="int32"), array(16, 2048, 2048)

    def composed(x, experts, w):
        rows = jnp.take(x, jnp.argsort(experts.ravel()) // 4, axis=0)
        sizes = jnp.bincount(experts.ravel(), length=16)
        return product(jax.nn.silu(product(rows, w, sizes)), w, sizes).astype("float32").sum()

    def fused(x, experts, w):
        return pk.expert_mlp(x, experts, x[:, :4], w, w, w).astype("float32").sum()

    (finding,) = pk.preflight(jax.grad(composed), x, experts, w, chip="H100")
    assert finding.kind == "expert_layer" and finding.count == 1 and "pk.expert_mlp" in finding.fix
    assert pk.preflight(jax.grad(fused, (0, 2)), x, experts, w, chip="H100") == []


def test_weights_on_the_left_give_the_findings_of_weights_on_the_right():
    def model(x, first, second, third, *, layer):
        hidden = jax.nn.relu(layer(first, x))
        return layer(second, hidden), layer(third, hidden)

    left, right = (
        pk.preflight(model, array(4096), *[array(4096, 4096)] * 3, layer=layer, chip="H100")
        for layer in (lambda w, x: w @ x, lambda w, x: x @ w)
    )
    assert [(x.message, x.count) for x in left] == [(x.message, x.count) for x in right]
    assert kinds(left) == ["few_rows", "shared_input"]


def test_a_narrow_layers_gradient_is_no_small_batch():
    step = jax.grad(lambda x, w: (x @ w).sum(), (0, 1))
    assert not pk.preflight(step, array(8192, 4096), array(4096, 32), chip="H100")


def test_gated_and_quantized_weights_cost_what_is_read():
    x, w = array(1, 4096), array(4096, 14336)
    packed = jax.eval_shape(lambda w: pk.quantize(w, "int4", (128, 1)), w)
    programs = (pk.matmul, x, w), (pk.gated_matmul, x, w, w), (pk.matmul, x, packed)
    plain, gated, quantized = (pk.preflight(*each, chip="H100")[0] for each in programs)
    assert gated.wasted_microseconds == 2 * plain.wasted_microseconds
    assert quantized.wasted_microseconds < plain.wasted_microseconds / 2
    assert "quantize" not in quantized.fix


def test_decoding_is_told_to_use_flash_attention_and_a_narrow_cache():
    def findings(attend, dtype):
        shapes = array(32, 1, 32, 128, dtype=dtype), *[array(32, 4096, 8, 128, dtype=dtype)] * 2
        with jax.numpy_dtype_promotion("standard"):
            return pk.preflight(attend, *shapes, chip="H100")

    assert kinds(findings(jax.nn.dot_product_attention, "bfloat16")) == ["score_matrix"]
    (wide,) = findings(pk.flash_attention, "float32")
    assert wide.wasted_microseconds > 160  # 537 MB fewer, at no more than 3.35 TB/s.
    assert wide.place == "flash_attention"


@pytest.mark.nnx
def test_an_abstract_flax_module_can_be_the_function():
    from flax import nnx

    layer = nnx.eval_shape(lambda: nnx.Linear(4099, 4096, use_bias=False, rngs=nnx.Rngs(0)))
    findings = pk.preflight(layer, array(8192, 4099, dtype="float32"), chip="H100")
    assert set(kinds(findings)) == {"unaligned", "precision"}
    assert findings[0].place.endswith("in Linear.__call__")


def by_hand(q, k, v):
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) / 8), v)


@pytest.mark.parametrize(
    ("attend", "count"),
    [
        (by_hand, 1),
        (lambda *qkv: jax.nn.dot_product_attention(*qkv, is_causal=True), 1),
        (jax.grad(lambda *qkv: by_hand(*qkv).astype("float32").sum()), 1),
        (pk.flash_attention, 0),
        (lambda *qkv: pk.flash_attention(*qkv, implementation="xla"), 0),
    ],
)
def test_attention_that_builds_its_scores(attend, count):
    with jax.numpy_dtype_promotion("standard"):
        findings = pk.preflight(attend, *[array(2, 2048, 8, 64)] * 3, chip="H100")
    assert ["16 x 2048 x 2048" in each.message for each in findings if each.kind == "score_matrix"] == [
        True
    ] * count


def test_a_softmax_over_the_vocabulary_is_not_attention():
    def loss(w, x):
        return jax.nn.log_softmax(x @ w)[:, 0].astype("float32").sum()

    assert not pk.preflight(jax.grad(loss, (0, 1)), array(256, 32768), array(32768, 256), chip="H100")


@pytest.mark.nnx
@pytest.mark.parametrize("flax_is_in_site_packages", [True, False])
def test_a_flax_attention_layer(flax_is_in_site_packages, monkeypatch):
    from flax import nnx

    if not flax_is_in_site_packages:
        monkeypatch.setattr(graph, "_INSTALLED", re.compile(r"-packages/(?!flax/)"))
    layer = nnx.eval_shape(
        lambda: nnx.MultiHeadAttention(8, 1024, dtype=jnp.bfloat16, decode=False, rngs=nnx.Rngs(0))
    )
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        findings = pk.preflight(
            lambda layer, x: layer(x), layer, array(4, 2048, 1024, dtype="float32"), chip="H100"
        )
    assert kinds(findings) == ["score_matrix", "shared_input"]
    assert "one [1024, 3072] matrix" in findings[1].fix
    assert all(finding.place.startswith(__file__) for finding in findings)


def test_products_of_different_inputs_or_branches_are_not_joined():
    def model(x, first, second, flag):
        return (x @ first) @ second, jax.lax.cond(flag, lambda: x @ first, lambda: x @ second)

    assert not pk.preflight(
        model, array(8192, 4096), *[array(4096, 4096)] * 2, array(dtype=bool), chip="H100"
    )


def test_the_command_names_the_setting_and_fails_only_on_what_matters(tmp_path, capsys):
    config = {"hidden_size": 4096, "num_attention_heads": 32, "head_dim": 128, "intermediate_size": 14336}
    path = tmp_path / "config.json"
    path.write_text(json.dumps(config))
    assert main(["preflight", str(tmp_path), "--chip", "H100"]) == 0
    assert "No findings" in capsys.readouterr().out
    path.write_text(json.dumps(config | {"hidden_size": 4099}))
    assert main(["preflight", str(path), "--chip", "h200", "--json"]) == 1
    printed = json.loads(capsys.readouterr().out)
    assert (printed["chip"], printed["passes"]) == ("NVIDIA H200", False)
    assert printed["findings"][0]["place"] == "config.json, MLP up (hidden_size, intermediate_size)"
    assert main(["preflight", str(path), "--fail-above", "90"]) == 0
    assert main(["preflight", str(tmp_path / "absent.json")]) == 2
