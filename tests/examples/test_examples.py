"""The examples on real weights, against what Hugging Face's implementation gave in `reference.json`."""

import json
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import pytest

pytest.importorskip("flax.nnx", exc_type=ImportError)

from examples import generate, serve, train
from pallas_kernels.store import folders
from pallas_kernels.tuner import search

pytestmark = pytest.mark.nnx

REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_text())


@pytest.fixture(autouse=True)
def _settings():
    with (
        jax.default_matmul_precision("highest"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


@pytest.fixture(params=[pytest.param(x, marks=[pytest.mark.slow] * ("gpt2" not in x)) for x in REFERENCE])
def name(request):
    try:
        files = ["config.json", "model.safetensors", "tokenizer.json"]
        huggingface_hub.snapshot_download(request.param, allow_patterns=files, etag_timeout=3)
    except (huggingface_hub.errors.LocalEntryNotFoundError, huggingface_hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"the weights cannot be downloaded: {type(error).__name__}")
    return request.param


def test_logits_equal_hugging_faces(name):
    want = REFERENCE[name]
    model, tokenizer = generate.load(name, "float32")
    assert tokenizer.encode(want["text"]).ids == want["tokens"]
    tokens = np.array([want["tokens"]])
    (logits,) = jax.jit(lambda model: model(tokens, np.arange(tokens.size)[None]))(model)
    got = {
        "best_logits": np.take_along_axis(np.asarray(logits), np.array(want["best_tokens"]), axis=1),
        "log_sum_exp": jax.nn.logsumexp(logits, axis=1),
        "mean": np.asarray(logits, np.float64).mean(axis=1),
    }
    for statistic, values in got.items():
        np.testing.assert_allclose(values, want[statistic], rtol=0, atol=1e-3, err_msg=statistic)


def test_greedy_generation_gives_hugging_faces_tokens(name, capsys):
    want = REFERENCE[name]
    generate.main(
        [want["text"], "--model", name, "--tokens", str(len(want["generated"])), "--dtype", "float32"]
    )
    tokenizer = generate.load_tokenizer(huggingface_hub.hf_hub_download(name, "tokenizer.json"))
    assert capsys.readouterr().out == tokenizer.decode(want["tokens"] + want["generated"]) + "\n"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M"], indirect=True)
def test_the_server_gives_hugging_faces_tokens_among_other_requests(name):
    want = REFERENCE[name]
    server = serve.Server(generate.load(name, "float32")[0], pages=32, slots=3, sizes=(4, 16))
    server.submit(want["tokens"][::-1], 3)
    requests = []
    while len(requests) < 2 or server.running:
        if len(requests) < 2:
            requests.append(server.submit(want["tokens"], len(want["generated"])))
        server.step()
    assert [request.tokens for request in requests] == [want["tokens"] + want["generated"]] * 2


@pytest.mark.parametrize(
    ("architecture", "setting"),
    [
        ("gpt2", {"activation_function": "relu"}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("llama", {"hidden_act": "gelu"}),
    ],
    ids=str,
)
def test_a_variant_that_would_give_other_logits_is_refused(architecture, setting):
    config = {"hidden_size": 8, "num_attention_heads": 2, "tie_word_embeddings": True, **setting}
    with pytest.raises(ValueError, match=next(iter(setting))):
        generate.ARCHITECTURES[architecture](config, read=None)


def test_training_follows_the_stock_model_and_tunes_online(monkeypatch, tmp_path):
    monkeypatch.setenv("PALLAS_KERNELS_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(search.BREADTHS, "quick", 2)
    arguments = "--steps 20 --batch 2 --length 128 --width 64 --layers 1 --dtype float32".split()  # noqa: SIM905
    ours, stock = train.main(arguments), train.main([*arguments, "--stock"])
    np.testing.assert_allclose(ours, stock, rtol=1e-3)
    assert ours[-1] < 0.8 * ours[0]
    assert "attention" in {result.operation for result in folders.user().results()}
