"""GPT-2, and the other language models whose MLP has no gate."""

import dataclasses
from typing import Any

from pallas_kernels.workloads import reading
from pallas_kernels.workloads.families import blocks
from pallas_kernels.workloads.families.config import MOST_LAYERS, Config
from pallas_kernels.workloads.families.decoders import FULL, SLIDING, Decoder, Family, any_head_dim
from pallas_kernels.workloads.models import Linear, Model, Part


def _ungated(c: Config, layer: int) -> list[Linear]:
    return blocks.mlp(c, gated=False, bias=c.flag("mlp_bias"))


GPT2 = Decoder(feed_forward=_ungated, qkv_bias=True, out_bias=True, mlp_bias=True)
GPTJ = Decoder(feed_forward=_ungated, mlp_bias=True, logits_bias=True)


def _always_causal(family: Family) -> Family:
    """Its attention has its own code, in which `is_causal` may have no effect."""
    return lambda c: family(c.with_settings(is_causal=True))


def _gpt_neo(c: Config) -> Model:
    runs = c.get("attention_types") or [[["global", "local"], 12]]
    if not isinstance(runs, list) or not all(isinstance(x, list) and len(x) == 2 and x[0] for x in runs):
        raise ValueError(f'attention_types must be like [[["global", "local"], 12]], got {runs!r:.60}.')
    kinds: list[str] = []
    for run, repeats in runs:
        names = [
            {"global": FULL, "local": SLIDING}.get(str(x), str(x))
            for x in (run if isinstance(run, list) else [run])
        ]
        kinds += names * min(reading.size(repeats, "attention_types", least=0), MOST_LAYERS)
    c.with_settings(attention_types=kinds).layer_types(
        [FULL] * len(c.layers()), (FULL, SLIDING), "attention_types"
    )
    return dataclasses.replace(GPT2, qkv_bias=False)(
        c.with_settings(layer_types=kinds, sliding_window=c.size("window_size"))
    )


def _gpt_bigcode(c: Config) -> Model:
    return GPT2(c.with_settings(num_key_value_heads=1 if c.flag("multi_query") else None))


def _with_older_width(c: Config) -> Config:
    width = c.with_defaults(n_embed=None).optional("n_embed")
    return c.with_settings(hidden_size=width) if width else c


def _bloom(c: Config) -> Model:
    return GPT2(_with_older_width(c).with_settings(alibi=True, hidden_act="gelu_new"))


def _falcon(c: Config) -> Model:
    c = _with_older_width(c).with_settings(
        num_key_value_heads=1 if blocks.is_multi_query(c) else c.optional("num_kv_heads")
    )
    return Decoder(feed_forward=_ungated, qkv_bias="bias", out_bias="bias", mlp_bias="bias")(c)


def _mpt(c: Config) -> Model:
    c.require(expansion_ratio=4, no_bias=True)
    c.section("attn_config").require(attn_type="multihead_attention", alibi=True)
    return Decoder(feed_forward=_ungated)(c.with_settings(alibi=True, hidden_act="gelu"))


def _opt(c: Config) -> Model:
    biases: dict[str, Any] = dict.fromkeys(("qkv_bias", "out_bias", "mlp_bias"), "enable_bias")
    model, key = Decoder(feed_forward=_ungated, **biases)(c), "word_embed_proj_dim"
    if (width := c.optional(key)) in (None, c.size("hidden_size")):
        return model
    assert width
    ends = blocks.out_proj(c, "input", width, key, residual=False), blocks.in_proj(c, "output", width, key)
    parts: dict[Part, int] = {**model.parts, **dict.fromkeys(ends, 1)}
    return dataclasses.replace(model, parts=parts, vocabulary=blocks.logits(c, width_key=key))


FAMILIES: dict[str, Family] = {
    **dict.fromkeys(("gpt2", "persimmon"), GPT2),
    **dict.fromkeys(("gptj", "codegen"), _always_causal(GPTJ)),
    "gpt_neo": _always_causal(_gpt_neo),
    "gpt_neox": Decoder(feed_forward=_ungated, mlp_bias=True),
    "gpt_bigcode": _gpt_bigcode,
    "bloom": _always_causal(_bloom),
    "falcon": _always_causal(_falcon),
    "mpt": _always_causal(_mpt),
    "opt": _opt,
    "phi": any_head_dim(dataclasses.replace(GPT2, logits_bias=True)),
    "nemotron": Decoder(feed_forward=_ungated),
    "starcoder2": any_head_dim(
        Decoder(feed_forward=_ungated, qkv_bias="use_bias", out_bias="use_bias", mlp_bias="use_bias")
    ),
}
