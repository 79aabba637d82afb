"""The blocks that layers are made of. Each gives its weights, and its attention if it has any."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from pallas_kernels.workloads import reading
from pallas_kernels.workloads.families.config import Config
from pallas_kernels.workloads.models import Heads, Length, Linear, Model, Part

_WIDTH, _HEADS, _KV_HEADS = "hidden_size", "num_attention_heads", "num_key_value_heads"
_MLP = ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "hidden_dim", "d_ff")
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")


def linear(c: Config, name: str, n: int, k: int, *keys: str, **options: Any) -> Linear:
    """`keys` are the settings that decide its shape, which `preflight` names in its findings."""
    if not 0 < min(n, k) <= max(n, k) <= reading.MOST_SIZE:
        raise ValueError(f"its {name} weight would have the shape [{k}, {n}].")
    return Linear(name, n, k, tuple(dict.fromkeys(map(c.name, keys))), **options)


def in_proj(c: Config, name: str, n: int, *keys: str, **options: Any) -> Linear:
    """A projection from `hidden_size` to `n`."""
    return linear(c, name, n, c.size(_WIDTH), _WIDTH, *keys, **options)


def out_proj(c: Config, name: str, k: int, *keys: str, **options: Any) -> Linear:
    """A projection from `k` back to `hidden_size`, at the end of a block."""
    return linear(c, name, c.size(_WIDTH), k, _WIDTH, *keys, **{"residual": True} | options)


def attention(
    c: Config, *, qkv_bias: bool, out_bias: bool, gates_output: bool = False, **options: Any
) -> list[Part]:
    """Query, key and value, the heads, and the output. `options` are those of `Heads`."""
    heads = c.size(_HEADS)
    kv_key = _HEADS if c.get(_KV_HEADS) is None else _KV_HEADS
    kv_heads = c.size(kv_key)
    dim = c.size(_WIDTH) // heads if c.get("head_dim") is None else c.size("head_dim")
    value_dim = c.optional("v_head_dim") or dim
    queries = heads * dim * (2 if gates_output else 1)
    joined = None if options.get("cross") else queries + kv_heads * (dim + value_dim)
    of_keys = {"bias": qkv_bias, "in_source": options.get("cross", False)}
    return [
        in_proj(c, "query", queries, _HEADS, bias=qkv_bias, joined=joined),
        in_proj(c, "key", kv_heads * dim, kv_key, **of_keys),
        in_proj(c, "value", kv_heads * value_dim, kv_key, **of_keys),
        Heads(heads=heads, kv_heads=kv_heads, dim=dim, value_dim=value_dim, **options),
        out_proj(c, "attention output", heads * value_dim, _HEADS, bias=out_bias),
    ]


def is_multi_query(c: Config) -> bool:
    """Whether all heads share one key head. Falcon's newer architecture overrides the setting."""
    return c.flag("multi_query") and not c.flag("new_decoder_architecture")


def sliding_window(c: Config) -> int | None:
    is_switched_on = c.get("use_sliding_window") is None or c.flag("use_sliding_window")
    return c.optional("sliding_window") if is_switched_on else None


def soft_cap(c: Config) -> float | None:
    cap = c.get("attn_logit_softcapping")
    return reading.positive(cap, "attn_logit_softcapping") if cap else None


def latent_attention(c: Config, **options: Any) -> Iterator[Part]:
    """DeepSeek's. Queries and keys go down to a rank and up again, and all heads share the rotary key."""
    heads, rank, bias = c.size(_HEADS), c.size("kv_lora_rank"), c.flag("attention_bias")
    own, rotary = c.size("qk_nope_head_dim", least=0), c.size("qk_rope_head_dim", least=0)
    value_dim = c.size("v_head_dim")
    yield from latent_query(c, heads * (own + rotary))
    yield in_proj(c, "key and value down", rank + rotary, "kv_lora_rank", bias=bias)
    yield linear(c, "key and value up", heads * (own + value_dim), rank, "kv_lora_rank", _HEADS)
    latent = rank + rotary, rank
    yield Heads(heads=heads, kv_heads=heads, dim=own + rotary, value_dim=value_dim, latent=latent, **options)
    yield out_proj(c, "attention output", heads * value_dim, _HEADS, bias=bias)


def latent_query(c: Config, width: int) -> list[Linear]:
    if not (rank := c.optional("q_lora_rank")):
        return [in_proj(c, "query", width, _HEADS)]
    down = in_proj(c, "query down", rank, "q_lora_rank", bias=c.flag("attention_bias"))
    return [down, linear(c, "query up", width, rank, "q_lora_rank", _HEADS)]


def mlp(
    c: Config,
    key: str | None = None,
    *,
    gated: bool = True,
    bias: bool = False,
    times: int = 1,
    name: str = "MLP",
) -> list[Linear]:
    """`times` as wide as the setting `key`. A null width is four times the model's."""
    key = key or c.name(*_MLP)
    hidden = times * (4 * c.size(_WIDTH) if c.get(key) is None else c.size(key))
    return [
        in_proj(c, f"{name} up", hidden, key, activation=c.activation(), gated=gated, bias=bias),
        out_proj(c, f"{name} down", hidden, key, bias=bias),
    ]


def experts(
    c: Config,
    *,
    gated: bool = True,
    bias: bool = False,
    activation: str | None = None,
    width_key: str = _WIDTH,
) -> list[Linear]:
    """The router and the routed experts. By default they have the config's activation."""
    count, per_token = c.size(*_EXPERTS), c.size("num_experts_per_tok", "top_k_experts")
    if per_token > count:
        raise ValueError(f"it sends each token to {per_token} experts, but has only {count}.")
    key = c.name("moe_intermediate_size", *_MLP)
    width, hidden, routed = c.size(width_key), c.size(key), {"experts": count, "experts_per_token": per_token}
    return [
        in_proj(c, "router", count, c.name(*_EXPERTS), bias=bias),
        linear(
            c,
            "experts up",
            hidden,
            width,
            width_key,
            key,
            gated=gated,
            bias=bias,
            activation=activation or c.activation(),
            **routed,
        ),
        linear(c, "experts down", width, hidden, width_key, key, **routed),
    ]


def in_source(parts: Iterable[Part]) -> Iterator[Part]:
    return (dataclasses.replace(part, in_source=True) for part in parts)


def logits(c: Config, *, bias: bool = False, width_key: str = _WIDTH) -> Linear:
    options = {
        "bias": bias,
        "transposed": c.with_defaults(tie_word_embeddings=False).flag("tie_word_embeddings"),
    }
    return linear(c, "logits", c.size("vocab_size"), c.size(width_key), width_key, "vocab_size", **options)


def language_model(c: Config, parts: Iterable[Part]) -> Model:
    """Its layers' `parts`, and the logits."""
    counts = collections.Counter(parts)
    decodes = all(part.causal for part in counts if isinstance(part, Heads))
    length = Length(c.optional("max_position_embeddings", "max_seq_len"))
    vocabulary = logits(c) if decodes or has_logits(c) else None
    return Model(parts=counts, vocabulary=vocabulary, length=length, decodes=decodes)


def has_logits(c: Config) -> bool:
    """Whether an encoder has a language-model head. One that embeds or classifies has none."""
    heads = ("MaskedLM", "CausalLM", "PreTraining", "LMHead", "CTC")
    return not c.given.get("architectures") or c.is_built_as(*heads)
