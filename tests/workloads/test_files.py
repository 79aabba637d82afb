import json
import os
import pathlib
import re
import shlex

import pytest

from pallas_kernels import cli
from pallas_kernels.ops.attention.workload import Attention
from pallas_kernels.ops.matmul.workload import Matmul
from pallas_kernels.workloads import files, reading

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
PLAIN = CONFIG | {"model_type": None}
EXPERTS = PLAIN | {"num_experts": 4, "num_experts_per_tok": 2}


@pytest.fixture
def read(tmp_path):
    def read(content, **overrides):
        path = tmp_path / "config.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return files.read_calls(path, overrides)

    return read


def test_a_config_gives_one_layers_calls_and_the_logits(read):
    product = {"m": 256, "dtype": "float16"}
    assert read(CONFIG, tokens=["256"], decode=["0"], forms=[]) == [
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
        CONFIG | {"model_type": "Llama"},
        PLAIN | {"intermediate_size": [1408] * 4, "num_experts": 0, "shared_expert_intermediate_size": 0},
        {"model": CONFIG},
    ],
)
def test_files_read_the_same_however_they_were_saved(read, saved):
    assert read(saved) == read(CONFIG)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "Expecting value: line 1 column 1"),
        (b"{\n// Ours\n}", "line 2 column 1"),
        ('{"name": "café"}'.encode("latin-1"), "'utf-8' codec can't decode byte 0xe9"),
        pytest.param(b"[" * 1_000_000, "while decoding a JSON array", id="deep"),
        ({"calls": [{"op": "matmul", "m": 1, "n": 1, "k": 1, "scale_block": 1}]}, "scale_block needs"),
        (b"[]", "must hold a JSON object"),
        ({"text_config": {"hidden_size": 2560}}, "lacks 'num_attention_heads'"),
        (CONFIG | {"model_type": "mamba"}, "its model_type 'mamba' is not one of"),
        (PLAIN | {"num_experts": 16}, "lacks 'num_experts_per_tok'"),
        ({"model": CONFIG, "forms": ["pakced"]}, "Did you mean 'packed'"),
        ({"model": CONFIG, "forms": [], "page_sizes": 16}, 'needs "paged"'),
        ({"model": CONFIG, "page_sizes": [0]}, "page_sizes must be a whole number"),
        (
            {"calls": [{"op": "attention", "queries": 8, "heads": 1, "dim": 8, "radius": 2, "causal": 1}]},
            "radius",
        ),
        (
            {"calls": [{"op": "attention", "queries": 8, "heads": 1, "dim": 8, "offset_only": 1}]},
            "needs uneven",
        ),
        (CONFIG | {"hidden_size": -1}, "hidden_size must be a whole number"),
        (CONFIG | {"intermediate_size": 0}, "intermediate_size must be a whole number"),
        (CONFIG | {"num_key_value_heads": 3}, "not a multiple"),
        (EXPERTS | {"num_experts_per_tok": 8}, "8 experts, but has only 4"),
        (EXPERTS | {"first_k_dense_replace": 3}, "lacks 'num_hidden_layers'"),
        (EXPERTS | {"decoder_sparse_step": 0}, "decoder_sparse_step must be a whole number"),
        (CONFIG | {"intermediate_size": [64, 128]}, "intermediate_size must be a whole number"),
        (CONFIG | {"torch_dtype": "int3"}, "torch_dtype must be one of"),
        ({"model": CONFIG, "token": 5}, "Did you mean 'tokens'"),
        ({"model": "absent.json"}, "absent.json: [Errno 2] No such file"),
        ({"calls": [{"op": "matmul", "m": 1, "n": 1}]}, "call 1: matmul needs k"),
        ({"calls": [{"op": "conv"}]}, 'whose "op" is'),
        ({"calls": [], "tokens": 8}, "only apply to a model"),
        ({"calls": []}, "holds no calls"),
        ({"about": "Ours", "call": [{"op": "matmul"}]}, "Did you mean 'calls'"),
        ({"Model": CONFIG, "tokens": 8}, "Did you mean 'model'"),
        (b'{"calls": [', "config.json: Expecting value: line 1 column 12"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(read, content, cause):
    with pytest.raises(ValueError, match=r"config\.json: ") as raised:
        read(content)
    assert cause in str(raised.value)


def test_a_workload_without_prefill_has_the_tokens_of_its_decoding(tmp_path):
    path = tmp_path / "workload.json"
    path.write_text(json.dumps({"model": CONFIG, "tokens": 0, "decode": [1, 4]}))
    assert files.read_model_and_tokens(path)[1] == 4
    path.write_text(json.dumps({"model": CONFIG, "tokens": 0, "decode": 0}))
    with pytest.raises(ValueError, match="leave no step"):
        files.read_model_and_tokens(path)


def test_settings_that_are_not_read_give_a_warning(tmp_path, read, caplog):
    read(CONFIG | {"tokens": [512], "training": True})
    assert "its tokens, training are ignored" in caplog.text
    read(CONFIG | {"quantization_config": {"quant_method": "fp8"}})
    assert "its weights count as unquantized" in caplog.text
    (tmp_path / "config.json").write_text(json.dumps({"model": CONFIG, "calls": [{"op": "matmul"}]}))
    files.read_model(tmp_path)
    assert 'not its "calls"' in caplog.text


@pytest.mark.parametrize(
    ("workload", "warning"),
    [
        ({"model": CONFIG | {"context": 512}}, "its context are ignored"),
        ({"model": CONFIG, "forms": "loss"}, "no call without training"),
        ({"model": {"model_type": "bert"}, "decode": 8}, "decode is ignored"),
    ],
)
def test_a_setting_without_effect_gives_a_warning(read, caplog, workload, warning):
    read({"model": {"model_type": "bert"}})
    assert not caplog.records
    read(workload)
    assert warning in caplog.text


def test_the_dtype_is_the_language_models_or_else_the_usual_one(read):
    nested = {"model_type": "llava", "dtype": "float32", "text_config": CONFIG}
    assert [read(x)[0].dtype for x in (nested, CONFIG | {"torch_dtype": "auto"})] == ["float16", "bfloat16"]


def test_forms_are_all_by_default_and_may_be_listed_or_spelled_as_a_flag(read):
    assert read(CONFIG) == read(CONFIG, forms="All") != read(CONFIG, forms="none") == read(CONFIG, forms=[])
    paged = read(CONFIG, forms="packed, paged", page_sizes="16+48", context=100)
    assert paged == read(
        {"model": CONFIG, "forms": ["packed", "paged"], "page_sizes": [16, 48], "context": 100}
    )
    assert [(x.page_size, x.keys) for x in paged if getattr(x, "page_size", None)] == [(16, 112), (48, 144)]


def test_the_page_on_models_has_a_workload_and_commands_that_are_read(read):
    page = (TUNING.parent / "docs/models.md").read_text(encoding="utf-8")
    (workload,) = re.findall("```json\n(.*?)```", page, re.DOTALL)
    assert read(workload.encode())[-1] == Matmul(m=8192, n=64, k=2048)
    commands = re.findall("(?m)^pallas-kernels (.*)", page)
    assert commands and all(cli.parser().parse_args(shlex.split(x, comments=True)).run for x in commands)


def test_training_adds_to_the_calls_of_inference(read):
    assert set(read(CONFIG)) < set(read(CONFIG, training=True))


def test_preflight_reads_a_workloads_tokens_and_refuses_a_misspelt_key(tmp_path):
    path = tmp_path / "workload.json"
    path.write_text(json.dumps({"model": CONFIG, "tokens": [16, 64]}))
    assert files.read_model_and_tokens(path)[1] == 64
    path.write_text(json.dumps({"model": CONFIG, "dtpe": "float32"}))
    with pytest.raises(ValueError, match="dtpe"):
        files.read_model(path)


def test_preflight_reads_a_pipe(capsys):
    output, source = os.pipe()
    with open(source, "w", encoding="utf-8") as file:
        json.dump({"model": CONFIG, "tokens": 64}, file)
    with open(output, "rb"):
        cli.main(["preflight", f"/dev/fd/{output}", "--chip", "H100", "--json"])
    assert json.loads(capsys.readouterr().out)["tokens"] == 64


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
