"""Other people's layers and models, as they are installed."""

import json
from pathlib import Path

import equinox as eqx
import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import linen
from penzai import pz
from penzai.models.transformer.variants import llamalike_common

import pallas_kernels as pk
from tests.analysis.accelerate.checks import check, reasons, replaced, rewrites
from tests.support.comparing import assert_close, normal

(X,) = normal((2, 12, 16))
IDS = np.int32([[1] * 5 + [2] * 4 + [0] * 3, [1] * 12])
KEY = jax.random.key(0)


def test_linens_attention_with_its_masks():
    layer = linen.MultiHeadDotProductAttention(num_heads=2)

    def fn(variables, x, ids):
        padding, documents = (
            linen.make_attention_mask(ids > 0, ids > 0),
            linen.make_attention_mask(ids, ids, jnp.equal),
        )
        return layer.apply(
            variables, x, mask=linen.combine_masks(linen.make_causal_mask(ids), padding, documents)
        )

    found = check(fn, jax.jit(layer.init)(KEY, X), X, IDS)
    assert replaced(found, "attention")[0].endswith("causal, segments, hidden rows, a mask array")
    assert replaced(found, "product") == ["float32[24, 16] @ [16, 16], a bias"] * 4


@pytest.mark.slow
def test_linens_dropout_keeps_its_pattern():
    layer = linen.MultiHeadDotProductAttention(num_heads=2, dropout_rate=0.3, deterministic=False)
    found = check(
        lambda variables, x: layer.apply(variables, x, rngs={"dropout": KEY}), jax.jit(layer.init)(KEY, X), X
    )
    assert "dropout" in reasons(found, "attention")[0]


def test_equinoxs_attention_and_mlp():
    layers = (
        eqx.nn.MultiheadAttention(2, 16, use_output_bias=True, key=KEY),
        eqx.nn.MLP(16, 16, 32, 1, key=KEY),
    )
    arrays, rest = eqx.partition(layers, eqx.is_array)

    def fn(arrays, x):
        attend, mlp = eqx.combine(arrays, rest)
        x = jax.vmap(lambda x: attend(x, x, x, jnp.tril(jnp.ones((12, 12), bool))))(x)
        return jax.vmap(jax.vmap(mlp))(x)

    found = check(fn, arrays, X)
    assert replaced(found, "attention") == ["query float32[2, 12, 2, 8], key [2, 12, 2, 8], causal"]
    assert "float32[24, 16] @ [16, 32], a bias, an activation" in replaced(found)
    assert not reasons(found)


@pytest.mark.slow
def test_an_equinox_module_can_be_the_function_or_an_argument():
    mlp = eqx.nn.MLP(16, 4, 32, 1, key=KEY)
    assert_close(pk.accelerate(mlp, implementation="xla")(X[0, 0]), mlp(X[0, 0]))

    def loss(mlp, x):
        return jax.vmap(mlp)(x).sum()

    got, want = (
        eqx.filter_jit(eqx.filter_grad(fn))(mlp, X[0])
        for fn in (pk.accelerate(loss, implementation="xla"), loss)
    )
    assert_close(got, want)


def test_penzais_llama():
    config = llamalike_common.LlamalikeTransformerConfig(
        num_kv_heads=2,
        query_head_multiplier=2,
        embedding_dim=16,
        projection_dim=8,
        mlp_hidden_dim=32,
        num_decoder_blocks=1,
        vocab_size=40,
        mlp_variant="swiglu",
        tie_embedder_and_logits=True,
        attn_logits_soft_cap=5.0,
    )
    model, parameters = pz.unbind_params(
        llamalike_common.build_llamalike_transformer(config, KEY), freeze=True
    )

    def fn(parameters, tokens):
        logits = pz.bind_variables(model, parameters)(pz.nx.wrap(tokens, "batch", "seq"))
        return logits.unwrap("batch", "seq", "vocabulary")

    found = check(fn, parameters, IDS)
    assert replaced(found, "attention") == [
        "query float32[2, 12, 4, 8], key [2, 12, 2, 8], a soft cap, causal"
    ]
    assert any(each.endswith("a gate") for each in replaced(found)) and not reasons(found)


@pytest.fixture
def nnx():
    from flax import nnx

    return nnx


@pytest.mark.nnx
def test_nnx_modules_are_trained_and_keep_their_state(nnx):
    class Block(nnx.Module):
        def __init__(self, rngs):
            self.attention = nnx.MultiHeadAttention(
                4, 16, num_kv_heads=2, use_bias=False, decode=False, rngs=rngs
            )
            self.norm, self.dropout = nnx.BatchNorm(16, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)

        def __call__(self, x):
            x = self.dropout(self.norm(self.attention(x, mask=nnx.make_causal_mask(x[..., 0]))))
            self.sow(nnx.Intermediate, "mean", x.mean())
            return (x * X).sum()

    def train(wrap):
        model = Block(nnx.Rngs(0))
        step = nnx.jit(nnx.value_and_grad(wrap(lambda model, x: model(x))))
        results = step(model, X), wrap(model)(X), wrap(model.__call__)(X)
        return results, nnx.state(model, nnx.Not(nnx.RngKey))

    assert_close(train(lambda fn: pk.accelerate(fn, implementation="xla")), train(lambda fn: fn))
    found = pk.explain(pk.accelerate(lambda model, x: model(x), implementation="xla"), Block(nnx.Rngs(0)), X)
    assert "causal" in replaced(found.replacements, "attention")[0] and not found.near_misses


@pytest.mark.nnx
def test_a_dict_of_nnx_layers_runs_in_its_own_order(nnx):
    layers = {name: nnx.Linear(16, 16, rngs=nnx.Rngs(seed)) for seed, name in enumerate(["up", "down"])}

    def fn(layers, x):
        return {name: (x := layer(x)) for name, layer in layers.items()}

    got, want = pk.accelerate(fn)(layers, X), fn(layers, X)
    assert_close(list(got.values()), list(want.values()))


@pytest.mark.nnx
@pytest.mark.parametrize("container", ["Dict", "data"])
def test_layers_inside_an_nnx_module_keep_their_order(nnx, container):
    class Stack(nnx.Module):
        def __init__(self):
            layers = {name: nnx.Linear(16, 16, rngs=nnx.Rngs(i)) for i, name in enumerate(["up", "down"])}
            self.layers = getattr(nnx, container)(layers)

        def __call__(self, x):
            return [x := layer(x) for layer in self.layers.values()]

    model = Stack()
    want = model(X)
    assert_close(pk.accelerate(model)(X), want)
    assert list(model.layers) == ["up", "down"]
    assert list(pk.accelerate(lambda _: Stack())(model).layers) == ["up", "down"]


@pytest.mark.nnx
@pytest.mark.slow
def test_nnxs_decode_cache_advances(nnx):
    def decode(wrap):
        layer = nnx.MultiHeadAttention(2, 16, decode=True, rngs=nnx.Rngs(0))
        layer.init_cache(X.shape)
        step = nnx.jit(wrap(lambda layer, x: (layer(x), layer)))
        outputs = [step(layer, X[:, i : i + 1]) for i in range(3)]
        assert outputs[0][1] is layer
        return [out for out, _ in outputs]

    assert_close(decode(lambda fn: pk.accelerate(fn, implementation="xla")), decode(lambda fn: fn))


def gpt2(weights, tokens):
    """In stock JAX."""

    def dense(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(name, x):
        return jax.nn.standardize(x, epsilon=1e-5) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: tokens.shape[1]]
    for layer in (f"h.{i}" for i in range(12)):
        heads = dense(f"{layer}.attn.c_attn", norm(f"{layer}.ln_1", x)).reshape(*tokens.shape, 36, 64)
        attended = linen.dot_product_attention(*jnp.split(heads, 3, 2), mask=linen.make_causal_mask(tokens))
        x += dense(f"{layer}.attn.c_proj", attended.reshape(x.shape))
        x += dense(f"{layer}.mlp.c_proj", jax.nn.gelu(dense(f"{layer}.mlp.c_fc", norm(f"{layer}.ln_2", x))))
    return norm("ln_f", x) @ weights["wte.weight"].T


@pytest.mark.slow
def test_gpt2_on_its_published_weights():
    name = "openai-community/gpt2"
    try:
        stored = safetensors.numpy.load_file(huggingface_hub.hf_hub_download(name, "model.safetensors"))
    except (huggingface_hub.errors.LocalEntryNotFoundError, huggingface_hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"the weights cannot be downloaded: {type(error).__name__}")
    weights = {key: jnp.asarray(x) for key, x in stored.items() if not key.endswith(".attn.bias")}
    reference = json.loads((Path(__file__).parents[2] / "examples/reference.json").read_text())[name]
    tokens = np.array([reference["tokens"]])

    found = rewrites(gpt2, weights, tokens, implementation="xla")
    assert (len(replaced(found, "attention")), len(replaced(found, "product")), reasons(found)) == (
        12,
        49,
        [],
    )
    (logits,) = jax.jit(pk.accelerate(gpt2, implementation="xla"))(weights, tokens)
    best = np.take_along_axis(np.asarray(logits), np.array(reference["best_tokens"]), axis=1)
    np.testing.assert_allclose(best, reference["best_logits"], rtol=0, atol=1e-3)

    def loss(weights):
        return optax.softmax_cross_entropy_with_integer_labels(
            gpt2(weights, tokens[:, :-1]), tokens[:, 1:]
        ).mean()

    got, want = (
        jax.jit(jax.value_and_grad(fn))(weights) for fn in (pk.accelerate(loss, implementation="xla"), loss)
    )
    assert_close(got, want, 3e-4)
