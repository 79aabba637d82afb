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
    "sliding_window": None,
    "torch_dtype": "float16",
}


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
