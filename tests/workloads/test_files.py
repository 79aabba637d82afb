import json
import pathlib

import pytest

from pallas_kernels.workloads import files, reading
from pallas_kernels.workloads.calls import Attention, Matmul
from pallas_kernels.workloads.models import Model

TUNING = pathlib.Path(__file__).parents[2] / "tuning"
CONFIG = {
    "model_type": "llama",
    "hidden_size": 512,
    "intermediate_size": 1408,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 1000,
    "max_position_embeddings": 8192,
    "sliding_window": None,
    "torch_dtype": "float16",
}
EXPERTS = CONFIG | {"num_experts": 4, "num_experts_per_tok": 2}


@pytest.fixture
def read(tmp_path):
    def read(content, **overrides):
        path = tmp_path / "config.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return files.read_calls(path, overrides)

    return read


def test_a_config_gives_one_layers_calls_and_the_logits(read):
    product = {"m": 256, "dtype": "float16"}
    assert read(CONFIG, tokens=["256"], decode=["0"]) == [
        Attention(batch=1, queries=256, keys=256, heads=8, kv_heads=2, dim=64, causal=True, dtype="float16"),
        Matmul(n=512, k=512, **product),
        Matmul(n=128, k=512, **product),
        Matmul(n=1408, k=512, gated=True, activation="silu", **product),
        Matmul(n=512, k=1408, **product),
        Matmul(n=1000, k=512, **product),
    ]


@pytest.mark.parametrize(
    "saved",
    [
        json.dumps(CONFIG, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        json.dumps(CONFIG).encode("utf-16"),
        CONFIG | {"torch_dtype": "torch.Float16"},
        CONFIG | {"torch_dtype": None, "dtype": "FP16"},
        CONFIG | {"hidden_size": "512", "vocab_size": 1000.0},
        {"model_type": "llava", "text_config": CONFIG, "vision_config": {"hidden_size": 64}},
        {"model_type": "llava", "torch_dtype": "float16", "text_config": CONFIG | {"torch_dtype": None}},
        CONFIG | {"vision_config": {"model_type": "qwen2_vl", "hidden_size": 64, "intermediate_size": 96}},
        CONFIG | {"intermediate_size": [1408] * 4, "num_experts": 0, "shared_expert_intermediate_size": 0},
        {"model": CONFIG},
    ],
)
def test_files_read_the_same_however_they_were_saved(read, saved):
    assert read(saved) == read(CONFIG)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b'{"hidden_size": 512,\n}', "not valid JSON at line"),
        ('{"name": "café"}'.encode("latin-1"), "Save the file as UTF-8"),
        (b'{"tokens": [1, 2,]}', "remove the comma"),
        (b"{\n// Ours\n}", "line 2, column 1: JSON has no comments"),
        ({"calls": [{"op": "matmul", "m": 1, "n": 1, "k": 1, "scale_block": 1}]}, "scale_block needs"),
        (b"[]", "must hold a JSON object"),
        (b'{"hidden_size": 1, "hidden_size": 2}', "'hidden_size' twice"),
        ({"model_type": "gemma3", "text_config": {"hidden_size": 2560}}, "lacks 'num_attention_heads'"),
        (CONFIG | {"hidden_size": -1}, "hidden_size must be a whole number"),
        (CONFIG | {"intermediate_size": 0}, "intermediate_size must be a whole number"),
        (CONFIG | {"num_key_value_heads": 3}, "not a multiple"),
        (EXPERTS | {"num_experts_per_tok": 8}, "8 experts, but has only 4"),
        (EXPERTS | {"first_k_dense_replace": 3}, "lacks 'num_hidden_layers'"),
        (EXPERTS | {"decoder_sparse_step": 0}, "decoder_sparse_step must be a whole number"),
        (CONFIG | {"intermediate_size": [64, 128]}, "intermediate_size must be a whole number"),
        (CONFIG | {"torch_dtype": "int3"}, "torch_dtype must be one of"),
        ({"model": CONFIG, "token": 5}, "Did you mean 'tokens'"),
        ({"model": "absent.json"}, "absent.json: it cannot be read"),
        ({"calls": [{"op": "matmul", "m": 1, "n": 1}]}, "call 1: matmul needs k"),
        ({"calls": [{"op": "conv"}]}, 'whose "op" is'),
        ({"calls": [], "tokens": 8}, "only apply to a model"),
        ({"calls": []}, "holds no calls"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(read, content, cause):
    with pytest.raises(ValueError, match=r"config\.json: ") as raised:
        read(content)
    assert cause in str(raised.value)


@pytest.mark.parametrize(
    ("config", "want"),
    [
        ({"model_type": "xlm-roberta"}, {"causal": False, "gated": False, "activation": "gelu"}),
        ({"model_type": "bloom"}, {"gated": False, "activation": "gelu", "tied_embedding": True}),
        ({"model_type": "falcon_h1"}, {"gated": True, "activation": "silu"}),
        ({"model_type": "t5", "feed_forward_proj": "gated-gelu"}, {"gated": True, "activation": "gelu"}),
        ({"model_type": "chatglm", "multi_query_group_num": 2}, {"kv_heads": 2}),
        (
            {"attn_config": {"kv_n_heads": 2}, "ffn_config": {"moe_num_experts": 16, "moe_top_k": 4}},
            {"kv_heads": 2, "experts": 16, "experts_per_token": 4},
        ),
    ],
)
def test_model_families(config, want):
    model = Model.from_config({"hidden_size": 512, "num_attention_heads": 8} | config)
    assert {name: getattr(model, name) for name in want} == want


DEEPSEEK_V3 = {
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "first_k_dense_replace": 3,
    "moe_layer_freq": 1,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "vocab_size": 129280,
}
QWEN2_MOE = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 5632,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "decoder_sparse_step": 1,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "vocab_size": 151936,
}
LLAMA4_MAVERICK = {
    "model_type": "llama4_text",
    "hidden_size": 5120,
    "intermediate_size": 8192,
    "intermediate_size_mlp": 16384,
    "num_local_experts": 128,
    "num_experts_per_tok": 1,
    "interleave_moe_layer_step": 2,
    "num_hidden_layers": 48,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "vocab_size": 202048,
}


@pytest.mark.parametrize(
    ("config", "billions", "active_billions"),
    [(DEEPSEEK_V3, 671.0, 37.6), (QWEN2_MOE, 14.3, 2.7), ({"text_config": LLAMA4_MAVERICK}, 400.7, 17.2)],
)
def test_the_products_of_expert_models_add_up_to_their_parameters(config, billions, active_billions):
    model = Model.from_config(config)
    total = active = model.vocabulary * model.width
    for each in model.projections(tokens=1):
        total += each.count * each.call.flops / 2 / each.call.m * (each.call.groups or 1)
        active += each.count * each.call.flops / 2
    assert (round(total / 1e9, 1), round(active / 1e9, 1)) == (billions, active_billions)


@pytest.mark.parametrize(
    ("layout", "expert_layers"),
    [
        ({}, 7),
        ({"first_k_dense_replace": 1, "moe_layer_freq": 2}, 3),
        ({"decoder_sparse_step": 2, "mlp_only_layers": [0, 1]}, 2),
        ({"moe_layers": [6], "interleave_moe_layer_step": 1}, 1),
        ({"expert_layer_period": 4, "expert_layer_offset": 3}, 1),
        ({"mlp_layer_types": ["dense"] * 2 + ["sparse"] * 5}, 5),
        ({"moe_layer_freq": [0] + [1] * 6}, 6),
    ],
)
def test_layers_without_experts_have_a_dense_mlp(layout, expert_layers):
    model = Model.from_config(EXPERTS | {"num_hidden_layers": 7} | layout)
    counts = {each.name: each.count for each in model.projections(tokens=1)}
    assert (counts["experts down"], counts.get("MLP down", 0)) == (expert_layers, 7 - expert_layers)


def test_a_nested_config_gets_the_defaults_that_it_leaves_out():
    gemma = {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "sliding_window": 1024,
    }
    model = Model.from_config({"model_type": "gemma3", "text_config": gemma})
    assert (model.heads, model.kv_heads, model.dim, model.vocabulary) == (8, 4, 256, 262208)
    assert (model.activation, model.windows) == ("gelu", (1024, None))
    mistral = Model.from_config({"text_config": {"model_type": "mistral", "sliding_window": None}})
    assert (mistral.width, mistral.kv_heads, mistral.mlp, mistral.windows) == (4096, 8, 14336, (None,))


@pytest.mark.parametrize(
    "changes, want",
    [
        ({"model_type": "minicpmv", "image_size": 448, "patch_size": 14}, {"sequence": 8192}),
        ({"model_type": "beit", "image_size": 224, "patch_size": 16}, {"sequence": 197}),
        ({"model_type": "xlm-roberta", "architectures": ["XLMRobertaModel"]}, {"vocabulary": None}),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, {"vocabulary": 1000}),
        ({"model_type": "chatglm", "architectures": ["ChatGLMModel"]}, {"vocabulary": 1000}),
        (
            {"model_type": "gemma3_text", "use_bidirectional_attention": True},
            {"causal": False, "gated": True},
        ),
        ({"model_type": "wav2vec2"}, {"causal": False, "gated": False}),
        ({"model_type": "qwen"}, {"mlp": 704}),
        ({"text_config": {"model_type": "qwen2", "sliding_window": 32768}}, {"windows": (None,)}),
    ],
)
def test_what_a_config_only_implies(changes, want):
    model = Model.from_config(CONFIG | changes)
    assert {name: getattr(model, name) for name in want} == want


def test_a_workload_without_prefill_has_the_tokens_of_its_decoding(tmp_path):
    path = tmp_path / "workload.json"
    path.write_text(json.dumps({"model": CONFIG, "tokens": 0, "decode": [1, 4]}))
    assert files.read_tokens(path) == 4
    path.write_text(json.dumps({"model": CONFIG, "tokens": 0, "decode": 0}))
    with pytest.raises(ValueError, match="leave no step"):
        files.read_tokens(path)


def test_settings_that_are_not_read_give_a_warning(tmp_path, read, caplog):
    read(CONFIG | {"tokens": [512], "training": True})
    assert "its tokens, training are ignored" in caplog.text
    (tmp_path / "config.json").write_text(json.dumps({"model": CONFIG, "calls": [{"op": "matmul"}]}))
    files.read_model(tmp_path)
    assert 'not its "calls"' in caplog.text


def test_experts_need_their_count_per_token():
    assert Model.from_config(CONFIG | {"num_experts": 16, "top_k_experts": 8}).experts_per_token == 8
    with pytest.raises(ValueError, match="lacks 'num_experts_per_tok'"):
        Model.from_config(CONFIG | {"num_experts": 16})


def test_an_automatic_dtype_is_the_usual_one():
    assert Model.from_config(CONFIG | {"torch_dtype": "auto"}).dtype == "bfloat16"


def test_training_adds_to_the_calls_of_inference(read):
    assert set(read(CONFIG)) < set(read(CONFIG, training=True))


def test_preflight_reads_a_workloads_tokens_and_refuses_a_misspelt_key(tmp_path):
    path = tmp_path / "workload.json"
    path.write_text(json.dumps({"model": CONFIG, "tokens": [16, 64]}))
    assert files.read_tokens(path) == 64
    path.write_text(json.dumps({"model": CONFIG, "dtpe": "float32"}))
    with pytest.raises(ValueError, match="dtpe"):
        files.read_model(path)


def test_only_the_default_context_is_cut_to_the_models_length(read):
    short = CONFIG | {"max_position_embeddings": 1024}
    assert [read(short, tokens=[0], **flags)[0].keys for flags in ({}, {"context": 4096})] == [1024, 4096]


def test_a_workloads_dtype_applies_to_its_model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model": CONFIG, "dtype": "f32"}))
    assert files.read_model(tmp_path).dtype == "float32"


def test_a_huge_file_is_refused_without_being_parsed(read, monkeypatch):
    monkeypatch.setattr(reading, "MOST_FILE_BYTES", 10)
    with pytest.raises(ValueError, match="it is over"):
        read(CONFIG)


def test_flags_and_entries_give_the_same_calls():
    fused = Matmul(m=8, n=16, k=32, bias=True, activation="gelu", dtype="float32")
    assert reading.call_from_flag("matmul", "8X16x32, bias, activation = GELU,dtype=f32") == fused
    packed = Attention(batch=1, queries=64, keys=64, heads=2, kv_heads=2, dim=8, documents=(0, 20))
    assert (
        reading.call_from_flag("attention", "queries=64,heads=2,dim=8,documents=0+20,causal=false") == packed
    )
    assert [reading.call_from_entry(json.loads(json.dumps(x.to_entry()))) for x in (fused, packed)] == [
        fused,
        packed,
    ]
    with pytest.raises(ValueError, match="Did you mean 'causal'"):
        reading.call_from_flag("attention", "queries=64,heads=2,dim=8,casual")


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("llama3-8b", Matmul(m=8192, n=14336, k=4096, gated=True, activation="silu", backward=True)),
        ("qwen3-30b-a3b", Matmul(m=256, n=768, k=2048, groups=128)),
        ("gpt2", Matmul(m=8192, n=50257, k=768, transposed=True, backward=True)),
        (
            "vit-l-16",
            Attention(batch=64, queries=577, keys=577, heads=16, kv_heads=16, dim=64, backward=True),
        ),
        (
            "gemma2-9b",
            Attention(
                batch=32,
                queries=1,
                keys=8192,
                heads=16,
                kv_heads=8,
                dim=256,
                window=4096,
                soft_cap=50,
                uneven=True,
            ),
        ),
        (
            "gpt-oss-20b",
            Attention(batch=32, queries=1, keys=8192, heads=64, kv_heads=8, dim=64, sinks=True, uneven=True),
        ),
    ],
)
def test_the_shipped_workloads_hold_what_marks_their_models(name, call):
    assert call in files.read_calls(TUNING / f"{name}.json", {})
