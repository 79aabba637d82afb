"""Gemma 1 to 4."""

import dataclasses
import functools
from typing import Any

from pallas_kernels.workloads import reading
from pallas_kernels.workloads.families import blocks
from pallas_kernels.workloads.families.config import Config, UnknownModelError
from pallas_kernels.workloads.families.decoders import LLAMA, Decoder, Family, global_every, is_sliding
from pallas_kernels.workloads.models import Linear, Model, Part


def _gemma(c: Config, family: Decoder) -> Model:
    c.require(use_bidirectional_attention=False)  # Its effect depends on the attention backend.
    return family(c.with_settings(hidden_act="gelu_new") if c.get("hidden_act") == "gelu" else c)


def _gemma3(c: Config) -> Model:
    if c.flag("use_bidirectional_attention"):
        c = c.with_settings(is_causal=False, sliding_window=c.size("sliding_window") // 2)
    family = Decoder(slides=global_every(6, "sliding_window_pattern"))
    return family(c.with_settings(attn_logit_softcapping=None))  # Its attention never applies one.


def _gemma4(c: Config) -> Model:
    if c.get("use_bidirectional_attention") == "all":
        c = c.with_settings(is_causal=False, sliding_window=c.size("sliding_window") // 2 + 1)
    family, layers = Decoder(slides=global_every(6)), c.layers()
    *masks, last = family.masks(c)
    parts: list[Part] = []
    if extra := c.optional(extra_key := "hidden_size_per_layer_input"):
        parts.append(blocks.in_proj(c, "layer inputs", len(layers) * extra, extra_key))
    for layer, mask in enumerate([*masks, {"causal": last["causal"]}]):  # The last one is always global.
        is_global = not is_sliding(mask)
        own = c.with_settings(**_gemma4_heads(c, layer, is_global))
        query, key, value, *rest = family.attention(own, **mask)
        assert isinstance(query, Linear) and isinstance(key, Linear)
        reuses_keys = layer >= len(layers) - c.size("num_kv_shared_layers", least=0)
        if reuses_keys:
            parts += [dataclasses.replace(query, joined=None), *rest]
        elif is_global and c.flag("attention_k_eq_v"):
            parts += [dataclasses.replace(query, joined=query.n + key.n), key, *rest]
        else:
            parts += [query, key, value, *rest]
        parts += blocks.mlp(c, times=2 if reuses_keys and c.flag("use_double_wide_mlp") else 1)
        if c.flag("enable_moe_block"):
            parts += blocks.experts(c)
        if extra:
            parts.append(blocks.in_proj(c, "layer input gate", extra, extra_key))
            parts.append(blocks.out_proj(c, "layer input", extra, extra_key, residual=False))
    return blocks.language_model(c, parts)


def _gemma4_heads(c: Config, layer: int, is_global: bool) -> dict[str, Any]:
    """The settings in which a layer differs. `transformers` saves them by layer, and first did by kind."""
    if "per_layer_config" in c.given:
        layers = c.section("per_layer_config")
        key = next((key for key in layers.given if reading.size(key, "a layer", least=0) == layer), "")
        settings = dict(layers.section(key).given)
        if unread := settings.keys() - {"head_dim", "num_key_value_heads"}:
            raise UnknownModelError(f"its per_layer_config sets {min(unread)!r:.40}, which is not read.")
        return settings
    if not is_global:
        return {}
    c = c.with_defaults(global_head_dim=512, num_global_key_value_heads=None)
    kv_heads = c.flag("attention_k_eq_v") and c.optional("num_global_key_value_heads")
    return {"head_dim": c.size("global_head_dim"), **({"num_key_value_heads": kv_heads} if kv_heads else {})}


FAMILIES: dict[str, Family] = {
    "gemma": functools.partial(_gemma, family=LLAMA),
    "gemma2": functools.partial(_gemma, family=Decoder(slides=global_every(2))),
    "gemma3_text": _gemma3,
    "gemma4_text": _gemma4,
}
