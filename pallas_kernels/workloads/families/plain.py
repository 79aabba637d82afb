"""Sizes with no `model_type`: a causal model with a gated MLP, whose layers all have attention."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

from pallas_kernels.workloads import reading
from pallas_kernels.workloads.families import blocks
from pallas_kernels.workloads.families.config import ACTIVATION_NAMES, Config
from pallas_kernels.workloads.models import Heads, Length, Linear, Model, Part

_LANGUAGE_PARTS = ("text_config", "llm_config", "language_config")
SPELLINGS = {
    "width": ("hidden_size", "n_embd", "d_model", "n_embed", "dim"),
    "heads": ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads"),
    "kv_heads": (
        "num_key_value_heads",
        "num_kv_heads",
        "n_head_kv",
        "n_kv_heads",
        "kv_n_heads",
        "multi_query_group_num",
    ),
    "dim": ("head_dim", "d_kv", "kv_channels"),
    "mlp": (
        "intermediate_size_mlp",
        "dense_intermediate_size",
        "intermediate_size",
        "n_inner",
        "ffn_dim",
        "d_ff",
        "ffn_hidden_size",
        "hidden_dim",
        "decoder_ffn_dim",
    ),
    "experts": ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"),
    "experts_per_token": (
        "num_experts_per_tok",
        "num_experts_per_token",
        "experts_per_token",
        "moe_top_k",
        "moe_topk",
        "moe_k",
        "top_k_experts",
    ),
    "expert_mlp": ("moe_intermediate_size", "expert_ffn_hidden_size", "intermediate_size"),
    "shared_experts": ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts"),
    "shared_mlp": (
        "shared_expert_intermediate_size",
        "shared_intermediate_size",
        "moe_shared_expert_intermediate_size",
    ),
    "query_rank": ("q_lora_rank",),
    "kv_rank": ("kv_lora_rank",),
    "rotary_dim": ("qk_rope_head_dim",),
    "vocabulary": ("vocab_size", "padded_vocab_size"),
    "layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "window": ("sliding_window",),
    "positions": ("max_position_embeddings", "n_positions", "max_seq_len"),
}
"""The names that each size may have."""
_NEVER_ZERO = ("width", "heads", "kv_heads", "dim", "mlp", "vocabulary", "layers", "positions")
"""For the other sizes, 0 says that the model has no such part."""
_ACTIVATION_KEYS = (
    "hidden_activation",
    "hidden_act",
    "activation_function",
    "feed_forward_proj",
    "activation",
)
_GATED_ACTIVATIONS = {"swiglu": "silu", "geglu": "gelu_new", "gated-gelu": "gelu_new", "reglu": "relu"}


def nested_part(outer: Mapping[str, Any]) -> Mapping[str, Any]:
    """The settings of the language model, or of the vision model if there is no other."""
    has_own_sizes = any(outer.get(key) is not None for key in SPELLINGS["heads"])
    names = _LANGUAGE_PARTS if has_own_sizes else (*_LANGUAGE_PARTS, "vision_config")
    return next((outer[name] for name in names if isinstance(outer.get(name), dict)), {})


def read(outer: Mapping[str, Any]) -> Model:
    sections = [outer[name] for name in ("attn_config", "ffn_config") if isinstance(outer.get(name), dict)]
    given = {
        key: x for part in (*sections, outer, nested_part(outer)) for key, x in part.items() if x is not None
    }
    keys = {ours: key for ours, names in SPELLINGS.items() for key in names[::-1] if key in given}
    keys = {ours: key for ours, key in keys.items() if given[key] != 0 or ours in _NEVER_ZERO}
    sizes = {ours: reading.size(_same_in_all_layers(given[key]), key) for ours, key in keys.items()}
    for needed in ("width", "heads"):
        if needed not in sizes:
            raise ValueError(f"it has no model_type, and lacks {SPELLINGS[needed][0]!r}.")
    c = _as_llama(given, keys, sizes)
    causal = str(given.get("use_bidirectional_attention")).lower() not in ("true", "1", "all")
    layers = len(c.layers())
    expert_layers = _count_expert_layers(given, sizes)
    shared = blocks.mlp(c, "shared_mlp", name="shared experts") if c.optional("shared_mlp") else []
    parts = [
        *_attention(c, causal, layers),
        *blocks.mlp(c, "mlp") * (layers - expert_layers),
        *([*blocks.experts(c), *shared] * expert_layers if expert_layers else []),
    ]
    has_logits = "vocabulary" in sizes and (causal or blocks.has_logits(c))
    patches = "vocabulary" not in sizes and _patches(given)
    spelled = _spellings(given, keys)
    return Model(
        parts=collections.Counter(_respelled(x, spelled) if isinstance(x, Linear) else x for x in parts),
        vocabulary=_respelled(blocks.logits(c), spelled) if has_logits else None,
        length=Length(patches or sizes.get("positions")),
        decodes=causal,
    )


def _as_llama(given: Mapping[str, Any], keys: Mapping[str, str], sizes: Mapping[str, int]) -> Config:
    """Under the names that `blocks` reads."""
    ratio = reading.positive(given.get("mlp_ratio", 4), "mlp_ratio")
    mlp = sizes.get("mlp", round(ratio * sizes["width"]))
    expert_mlp = sizes.get("expert_mlp", mlp)
    is_latent = "qk_nope_head_dim" in given
    settings = {
        "num_hidden_layers": 1,
        **{SPELLINGS[ours][0]: size for ours, size in sizes.items()},
        **({"num_key_value_heads": 1} if blocks.is_multi_query(Config(given, given)) else {}),
        "mlp": mlp,
        "moe_intermediate_size": expert_mlp,
        "shared_mlp": sizes.get("shared_mlp", sizes.get("shared_experts", 0) * expert_mlp),
        "hidden_act": _activation(given),
        **{
            key: given.get(key)
            for key in (
                "architectures",
                "tie_word_embeddings",
                "layer_types",
                "use_sliding_window",
                "attn_logit_softcapping",
            )
        },
        **{
            key: given.get(key) for key in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim") if is_latent
        },
    }
    return Config(settings, settings)


def _activation(given: Mapping[str, Any]) -> str:
    """Its name in `transformers`."""
    key = next((key for key in _ACTIVATION_KEYS if key in given), "hidden_act")
    spelled = str(given.get(key, "silu")).strip().lower()
    name = _GATED_ACTIVATIONS.get(spelled, spelled.removeprefix("gated-"))
    if name not in ACTIVATION_NAMES:
        known = ", ".join([*ACTIVATION_NAMES, *_GATED_ACTIVATIONS])
        raise ValueError(f"{key} must be one of {known}, got {given[key]!r:.40}.")
    return name


def _attention(c: Config, causal: bool, layers: int) -> list[Part]:
    """The projections of every layer, and heads for each kind of window."""
    options: dict[str, Any] = {"causal": causal, "soft_cap": blocks.soft_cap(c)}
    if is_latent := c.get("qk_nope_head_dim") is not None:
        dim = c.size("qk_nope_head_dim", least=0) + c.size("qk_rope_head_dim", least=0)
        c = c.with_settings(head_dim=dim, v_head_dim=c.size("v_head_dim"))
    query, key, value, heads, out = blocks.attention(c, qkv_bias=False, out_bias=False, **options)
    assert isinstance(heads, Heads)
    linears = [query, key, value, out]
    if is_latent and c.optional("kv_lora_rank"):
        parts = list(blocks.latent_attention(c, **options))
        linears = [part for part in parts if isinstance(part, Linear)]
        heads = dataclasses.replace(heads, latent=next(x.latent for x in parts if isinstance(x, Heads)))
    elif is_latent:
        linears[:1] = blocks.latent_query(c, heads.heads * heads.dim)
    window = blocks.sliding_window(c) if causal else None
    kinds = c.get("layer_types") if isinstance(c.get("layer_types"), list) else None
    windows = [window if "sliding" in str(kind) else None for kind in kinds or ["sliding"] * layers]
    return [dataclasses.replace(heads, window=x) for x in windows] + linears * layers


def _spellings(given: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, str]:
    """For each name of `_as_llama`, the file's setting that it comes from."""
    keys = {
        "mlp": "mlp_ratio" if "mlp_ratio" in given else "intermediate_size",
        "kv_heads": keys["heads"],
        **keys,
    }
    keys = {"expert_mlp": keys["mlp"], **keys}
    return {"shared_mlp": keys["expert_mlp"], **keys} | {
        SPELLINGS[ours][0]: key for ours, key in keys.items()
    }


def _respelled(linear: Linear, names: Mapping[str, str]) -> Linear:
    return dataclasses.replace(
        linear, settings=tuple(dict.fromkeys(names.get(key, key) for key in linear.settings))
    )


def _same_in_all_layers(value: Any) -> Any:
    """Some configs list a size once for each layer."""
    return value[0] if isinstance(value, list) and value and value.count(value[0]) == len(value) else value


def _count_expert_layers(given: Mapping[str, Any], sizes: Mapping[str, int]) -> int:
    if (experts := sizes.get("experts", 1)) == 1:
        return 0
    if "experts_per_token" not in sizes:
        raise ValueError(f"it has {experts} experts, but lacks 'num_experts_per_tok'.")
    expert_layers = _expert_layers(given, sizes.get("layers", 1))
    if not expert_layers and "layers" not in sizes:
        raise ValueError("it lacks 'num_hidden_layers', which tells how many layers have experts.")
    return expert_layers


def _expert_layers(config: Mapping[str, Any], layers: int) -> int:
    """How many layers have experts. There are several ways to say which."""

    def setting(*names: str, otherwise: int) -> int:
        return next((reading.size(config[x], x, otherwise) for x in names if x in config), otherwise)

    def listed(name: str) -> set[int]:
        return set(reading.sizes(config.get(name, []), name, least=0))

    for name in ("mlp_layer_types", "moe_layer_freq"):
        if isinstance(config.get(name), list):
            return sum(kind not in ("dense", 0) for kind in config[name][:layers])
    if "moe_layers" in config:
        return sum(layer < layers for layer in listed("moe_layers"))
    first = setting("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index", otherwise=0)
    # These settings give experts to the last layer of each period, and the next ones to one at an offset.
    period = setting("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval", otherwise=1)
    offset = period - 1
    if period == 1:
        period = setting("moe_layer_freq", "expert_layer_period", otherwise=1)
        offset = setting("expert_layer_offset", otherwise=0)
    return len(
        {layer for layer in range(first, layers) if layer % period == offset} - listed("mlp_only_layers")
    )


def _patches(given: Mapping[str, Any]) -> int | None:
    """A vision transformer's tokens, with its class token."""
    if "patch_size" not in given or "image_size" not in given:
        return None
    image, patch = (reading.size(given[key], key) for key in ("image_size", "patch_size"))
    return (image // patch) ** 2 + 1
