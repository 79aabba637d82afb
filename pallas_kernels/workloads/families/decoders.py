"""Llama, and the language models that differ from it in a few settings."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from pallas_kernels.ops.experts.workload import CLAMPED
from pallas_kernels.workloads.families import blocks
from pallas_kernels.workloads.families.config import Config
from pallas_kernels.workloads.models import Linear, Model, Part

type Family = Callable[[Config], Model]
type PerLayer[T] = Callable[[Config, int], T]
FULL, SLIDING, CHUNKED = "full_attention", "sliding_attention", "chunked_attention"


def _dense(c: Config, layer: int) -> list[Linear]:
    return blocks.mlp(c, bias=c.flag("mlp_bias"))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decoder:
    """Llama, and how a family differs from it. A bias is fixed, or the name of the setting that adds it."""

    feed_forward: PerLayer[Iterable[Linear]] = _dense
    slides: PerLayer[bool] = lambda c, layer: True
    """Whether a layer has the `sliding_window`, if there is one and `layer_types` does not say."""
    qkv_bias: bool | str = "attention_bias"
    out_bias: bool | str = "attention_bias"
    mlp_bias: bool | str = "mlp_bias"
    logits_bias: bool | str = False
    sinks: bool = False

    def __call__(self, c: Config) -> Model:
        c = c.with_settings(mlp_bias=_flag(c, self.mlp_bias))
        layers = enumerate(self.masks(c))
        model = blocks.language_model(c, (x for layer, mask in layers for x in self.layer(c, layer, mask)))
        logits = model.vocabulary and blocks.logits(c, bias=_flag(c, self.logits_bias))
        return dataclasses.replace(model, vocabulary=logits)

    def layer(self, c: Config, layer: int, mask: dict[str, Any]) -> list[Part]:
        return [*self.attention(c, **mask), *self.feed_forward(c, layer)]

    def attention(self, c: Config, **options: Any) -> Iterable[Part]:
        if c.get("kv_lora_rank") is not None:
            return blocks.latent_attention(c, **options)
        options["soft_cap"] = blocks.soft_cap(c)
        biases = {"qkv_bias": _flag(c, self.qkv_bias), "out_bias": _flag(c, self.out_bias)}
        return blocks.attention(c, **biases, **{"sinks": self.sinks, "alibi": c.flag("alibi")} | options)

    def masks(self, c: Config) -> list[dict[str, Any]]:
        """What each layer's queries see, as options of `Heads`."""
        window = blocks.sliding_window(c)
        usual = [SLIDING if window and self.slides(c, layer) else FULL for layer in c.layers()]
        causal = c.with_defaults(is_causal=True).flag("is_causal")
        limit = {"window" if causal else "radius": window}
        kinds = c.layer_types(usual, (FULL, SLIDING))
        return [{"causal": causal, **(limit if kind == SLIDING else {})} for kind in kinds]


def is_sliding(mask: dict[str, Any]) -> bool:
    return "window" in mask or "radius" in mask


def _flag(c: Config, setting: bool | str) -> bool:
    return c.flag(setting) if isinstance(setting, str) else setting


def global_every(period: int, key: str | None = None) -> PerLayer[bool]:
    """Every `period`-th layer has global attention, and the rest slide. The setting `key` overrides it."""
    return lambda c, layer: (layer + 1) % (c.with_defaults(**{key: period}).size(key) if key else period) != 0


def any_head_dim(family: Family) -> Family:
    """Most models take a `head_dim` even if their class does not list it."""
    return lambda c: family(c.with_defaults(head_dim=None))


def _sparse(c: Config, layer: int) -> list[Linear]:
    return blocks.experts(c)


def qwen_experts(c: Config, layer: int) -> list[Linear]:
    period = c.with_defaults(decoder_sparse_step=1).size("decoder_sparse_step")
    if layer in c.listed("mlp_only_layers") or not c.optional("num_experts") or (layer + 1) % period:
        return blocks.mlp(c)
    if not c.optional(key := "shared_expert_intermediate_size"):
        return blocks.experts(c)
    return [
        *blocks.experts(c),
        *blocks.mlp(c, key, name="shared experts"),
        blocks.in_proj(c, "shared gate", 1),
    ]


def deepseek_experts(c: Config, layer: int) -> list[Linear]:
    c.require(moe_layer_freq=1)
    return _dense(c, layer) if layer < c.size("first_k_dense_replace", least=0) else with_shared_experts(c)


def with_shared_experts(c: Config) -> list[Linear]:
    """Every token goes through the shared ones, as one MLP."""
    if not (count := c.optional("n_shared_experts")):
        return blocks.experts(c)
    shared = blocks.mlp(
        c, "moe_intermediate_size", times=count, bias=c.flag("mlp_bias"), name="shared experts"
    )
    return [*blocks.experts(c), *shared]


def _has_rope(c: Config, layer: int) -> bool:
    """Despite its name, `no_rope_layers` holds 1 for a layer with rotary positions."""
    if not (listed := c.listed("no_rope_layers")):
        return (layer + 1) % c.size("no_rope_layer_interval") != 0
    if layer >= len(listed):
        raise ValueError(f"no_rope_layers must list its {len(c.layers())} layers, but has {len(listed)}.")
    return bool(listed[layer])


def _mistral(c: Config) -> Model:
    """With `layer_types`, `transformers` loads it as a Ministral."""
    return LLAMA(c.with_defaults(layer_types=None))


def _llama4(c: Config) -> Model:
    chunk, step = c.optional("attention_chunk_size"), c.size("interleave_moe_layer_step")
    sparse = c.layers()[step - 1 :: step] if c.get("moe_layers") is None else c.listed("moe_layers")
    usual = [CHUNKED if chunk and _has_rope(c, layer) else FULL for layer in c.layers()]
    parts: list[Part] = []
    for layer, kind in enumerate(c.layer_types(usual, (FULL, CHUNKED))):
        parts += LLAMA.attention(c, chunk=chunk if kind == CHUNKED else None)
        if layer in sparse:
            parts += [*blocks.experts(c), *blocks.mlp(c, name="shared experts")]
        else:
            parts += blocks.mlp(c, "intermediate_size_mlp")
    return blocks.language_model(c, parts)


def _mimo_v2_flash(c: Config) -> Model:
    """Its windowed layers have sinks, and twice the key heads."""
    if (before := c.with_defaults(sliding_window_size=None).optional("sliding_window_size")) is not None:
        c = c.with_settings(sliding_window=before + 1)
    family = Decoder(slides=lambda c, layer: layer > 0 and (layer + 1) % 6 != 0, out_bias=False)
    masks, kv_heads = family.masks(c), c.size("num_key_value_heads")
    usual = ["sparse" if layer else "dense" for layer in c.layers()]
    feed_forwards = c.layer_types(usual, ("dense", "sparse"), "mlp_layer_types")
    c.require(
        hybrid_layer_pattern=[int(is_sliding(mask)) for mask in masks],
        moe_layer_freq=[int(kind == "sparse") for kind in feed_forwards],
        swa_num_attention_heads=c.get("num_attention_heads"),
        swa_num_key_value_heads=2 * kv_heads,
        swa_head_dim=c.get("head_dim"),
        swa_v_head_dim=c.get("v_head_dim"),
        add_swa_attention_sink_bias=True,
        add_full_attention_sink_bias=False,
        n_shared_experts=0,
    )
    parts: list[Part] = []
    for mask, kind in zip(masks, feed_forwards, strict=True):
        slides = is_sliding(mask)
        own = c.with_settings(num_key_value_heads=2 * kv_heads) if slides else c
        parts += family.attention(own, sinks=slides, **mask)
        parts += blocks.experts(c) if kind == "sparse" else blocks.mlp(c)
    return blocks.language_model(c, parts)


def _dbrx(c: Config) -> Model:
    ffn = c.section("ffn_config", ffn_hidden_size=3584, moe_num_experts=4, moe_top_k=1, ffn_act_fn=None)
    c = c.with_settings(
        num_key_value_heads=c.section("attn_config", kv_n_heads=1).size("kv_n_heads"),
        ffn_hidden_size=ffn.size("ffn_hidden_size"),
        hidden_act=ffn.section("ffn_act_fn", name="silu").get("name"),
        num_experts=ffn.size("moe_num_experts"),
        num_experts_per_tok=ffn.size("moe_top_k"),
    )
    return MIXTRAL(c)


def _after_max_window_layers(c: Config, layer: int) -> bool:
    return layer >= c.size("max_window_layers", least=0)


LLAMA = Decoder()
MIXTRAL = Decoder(feed_forward=_sparse)
QWEN2 = Decoder(qkv_bias=True, slides=_after_max_window_layers)
DEEPSEEK = Decoder(feed_forward=deepseek_experts)

_WITH_ANY_HEAD_DIM: dict[str, Family] = {
    **dict.fromkeys(("llama", "ministral", "ministral3", "olmo", "olmo2", "granite", "cohere"), LLAMA),
    **dict.fromkeys(("phi3", "qwen3_vl_text"), LLAMA),
    **dict.fromkeys(("mixtral", "olmoe", "granitemoe"), MIXTRAL),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), DEEPSEEK),
    **dict.fromkeys(("qwen3_moe", "qwen3_vl_moe_text"), Decoder(feed_forward=qwen_experts)),
    "mistral": _mistral,
    "qwen2": QWEN2,
    "qwen2_moe": Decoder(
        feed_forward=qwen_experts,
        qkv_bias="qkv_bias",
        slides=lambda c, layer: layer % 2 == 0 and not _after_max_window_layers(c, layer),
    ),
    "qwen3": Decoder(slides=_after_max_window_layers),
    "llama4_text": _llama4,
    "gpt_oss": Decoder(
        feed_forward=lambda c, layer: blocks.experts(c, bias=True, activation=CLAMPED),
        slides=global_every(2),
        sinks=True,
    ),
    "mimo_v2_flash": _mimo_v2_flash,
    "olmo3": Decoder(slides=global_every(4)),
    "cohere2": Decoder(slides=global_every(4, "sliding_window_pattern")),
    "smollm3": Decoder(slides=lambda c, layer: not _has_rope(c, layer)),
    "glm4": Decoder(out_bias=False),
    "glm4_moe": Decoder(feed_forward=deepseek_experts, out_bias=False),
    "phimoe": Decoder(feed_forward=_sparse, logits_bias="lm_head_bias"),
}
FAMILIES: dict[str, Family] = {
    **{name: any_head_dim(family) for name, family in _WITH_ANY_HEAD_DIM.items()},
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text"), QWEN2),
    "stablelm": Decoder(qkv_bias="use_qkv_bias"),
    "dbrx": _dbrx,
}
