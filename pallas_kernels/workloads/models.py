"""A transformer's sizes, from a Hugging Face `config.json`, and the calls that one of its layers makes."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any, Self

from pallas_kernels.workloads import reading
from pallas_kernels.workloads.calls import Attention, Call, Matmul

_LANGUAGE_PARTS = ("text_config", "llm_config", "language_config")
_UNGATED = re.compile(
    r"gpt2|gpt_neox?|gptj|gpt_bigcode|bloom|falcon|opt|mpt|starcoder2|whisper|phi|m?t5|m?bart|codegen|nemotron"
)
_ENCODERS = re.compile(r".*bert.*|(vit|deit|beit|dinov\d|siglip|clip|electra|mpnet|esm).*")
_TIED = re.compile(
    r"gemma.*|gpt2|gpt_neo|gpt_bigcode|bloom|falcon|opt|mpt|starcoder2|whisper|t5|m?bart|cohere2?"
)
"""Families whose logits use the embedding, unless the config says otherwise."""

_KEYS = {
    "width": ("hidden_size", "n_embd", "d_model", "n_embed", "dim"),
    "heads": ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads"),
    "kv_heads": ("num_key_value_heads", "num_kv_heads", "n_head_kv", "kv_n_heads", "multi_query_group_num"),
    "dim": ("head_dim", "d_kv", "kv_channels"),
    "mlp": (
        "intermediate_size",
        "n_inner",
        "ffn_dim",
        "d_ff",
        "ffn_hidden_size",
        "hidden_dim",
        "decoder_ffn_dim",
    ),
    "expert_mlp": ("moe_intermediate_size",),
    "experts": ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"),
    "experts_per_token": ("num_experts_per_tok", "experts_per_token", "moe_top_k", "moe_k"),
    "vocabulary": ("vocab_size", "padded_vocab_size"),
    "layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "window": ("sliding_window",),
    "positions": ("max_position_embeddings", "n_positions", "max_seq_len"),
}
"""What each size is called in the configs of different model families."""
_ZERO_IS_NONE = ("experts", "experts_per_token", "expert_mlp", "window")
_ACTIVATION_KEYS = (
    "hidden_activation",
    "hidden_act",
    "activation_function",
    "feed_forward_proj",
    "activation",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model:
    width: int
    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    mlp: int
    """The hidden width of the MLP, or of each expert."""
    layers: int = 1
    vocabulary: int | None = None
    experts: int | None = None
    experts_per_token: int = 1
    windows: tuple[int | None, ...] = (None,)
    """One for each kind of layer."""
    soft_cap: float | None = None
    sinks: bool = False
    causal: bool = True
    gated: bool = True
    activation: str = "silu"
    tied_embedding: bool = False
    dtype: str = "bfloat16"
    sequence: int | None = None
    """The most tokens that a sequence has, if the config says."""
    keys: Mapping[str, str] = dataclasses.field(default_factory=dict, compare=False)
    """The config's own name for each size."""

    @classmethod
    def from_config(cls, outer: Mapping[str, Any]) -> Self:
        config = _flattened(outer)
        keys = {ours: key for ours, names in _KEYS.items() for key in names[::-1] if key in config}
        keys = {ours: key for ours, key in keys.items() if config[key] != 0 or ours not in _ZERO_IS_NONE}
        found = {ours: reading.size(config[key], key) for ours, key in keys.items()}
        for needed in ("width", "heads"):
            if needed not in found:
                raise ValueError(f"it lacks {_KEYS[needed][0]!r}, so it is not a whole transformer's config.")
        family = str(config.get("model_type", "")).lower()
        is_encoder = bool(_ENCODERS.fullmatch(family))
        gated = family == "modernbert" or not (is_encoder or _UNGATED.fullmatch(family))
        usual = "silu" if gated else "gelu"
        activation = str(next((config[key] for key in _ACTIVATION_KEYS if key in config), usual)).lower()
        dtype_key = next((key for key in ("dtype", "torch_dtype") if key in config), None)
        cap = config.get("attn_logit_softcapping")
        return cls(
            width=found["width"],
            heads=found["heads"],
            **_head_sizes(config, found),
            mlp=found.get("expert_mlp") or found.get("mlp") or 4 * found["width"],
            layers=found.get("layers", 1),
            vocabulary=found.get("vocabulary"),
            experts=found.get("experts"),
            experts_per_token=found.get("experts_per_token", 1),
            windows=_windows(config, family, found.get("window")),
            soft_cap=reading.positive(cap, "attn_logit_softcapping") if cap else None,
            sinks=family == "gpt_oss",
            causal=not is_encoder,
            gated=gated or activation.startswith("gated"),
            activation=next((name for name in ("gelu", "relu") if name in activation), "silu"),
            tied_embedding=reading.flag(
                config.get("tie_word_embeddings", bool(_TIED.fullmatch(family))), "tie_word_embeddings"
            ),
            dtype=reading.dtype_name(config[dtype_key], dtype_key, reading.WIDE_DTYPES)
            if dtype_key
            else "bfloat16",
            sequence=_patches(config) or found.get("positions"),
            keys=keys | {"mlp": keys.get("expert_mlp") or keys.get("mlp", "intermediate_size")},
        )

    def products(self, tokens: int, backward: bool = False) -> dict[str, Matmul]:
        """One layer's, by name, and the logits."""
        product = functools.partial(Matmul, m=tokens, dtype=self.dtype, backward=backward)
        products = {
            "query": product(n=self.heads * self.dim, k=self.width),
            "key": product(n=self.kv_heads * self.dim, k=self.width),
            "value": product(n=self.kv_heads * self.value_dim, k=self.width),
            "attention output": product(n=self.width, k=self.heads * self.value_dim),
        }
        if self.experts:
            routed = functools.partial(product, m=tokens * self.experts_per_token, groups=self.experts)
            products["router"] = product(n=self.experts, k=self.width)
            products["experts up"] = routed(n=self.mlp, k=self.width)
            products["experts down"] = routed(n=self.width, k=self.mlp)
        else:
            up = functools.partial(product, n=self.mlp, k=self.width, activation=self.activation)
            products["MLP up"] = up(gated=self.gated, bias=not self.gated)
            products["MLP down"] = product(n=self.width, k=self.mlp)
        if self.vocabulary:
            products["logits"] = product(n=self.vocabulary, k=self.width, transposed=self.tied_embedding)
        return products

    def attentions(self, batch: int, queries: int, keys: int, backward: bool = False) -> list[Attention]:
        is_decoding = queries < keys
        return [
            Attention(
                batch=batch,
                queries=queries,
                keys=keys,
                heads=self.heads,
                kv_heads=self.kv_heads,
                dim=self.dim,
                value_dim=None if self.value_dim == self.dim else self.value_dim,
                causal=self.causal and queries > 1,
                window=window if window and window < keys else None,
                soft_cap=self.soft_cap,
                sinks=self.sinks,
                uneven=is_decoding,
                dtype=self.dtype,
                backward=backward,
            )
            for window in self.windows
        ]

    def step(self, tokens: int, backward: bool = False) -> list[Call]:
        """Prefill or training on about so many tokens, in sequences as long as the model allows."""
        length = min(tokens, self.sequence or tokens)
        batch = tokens // length
        products = self.products(batch * length, backward)
        return [*self.attentions(batch, length, length, backward), *products.values()]

    def decoding_step(self, batch: int, context: int) -> list[Call]:
        keys = min(context, self.sequence or context)
        return [*self.attentions(batch, 1, keys), *self.products(batch).values()] if self.causal else []


def _flattened(outer: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of the language model, or of the vision model if there is no other."""
    has_own_sizes = any(outer.get(key) is not None for key in _KEYS["heads"])
    names = _LANGUAGE_PARTS if has_own_sizes else (*_LANGUAGE_PARTS, "vision_config")
    nested: Mapping[str, Any] = next((outer[name] for name in names if isinstance(outer.get(name), dict)), {})
    sections = [outer[name] for name in ("attn_config", "ffn_config") if isinstance(outer.get(name), dict)]
    return {name: x for part in (*sections, outer, nested) for name, x in part.items() if x is not None}


def _head_sizes(config: Mapping[str, Any], found: Mapping[str, int]) -> dict[str, Any]:
    heads, width = found["heads"], found["width"]
    shares_one = config.get("multi_query") is True and not config.get("new_decoder_architecture")
    kv_heads = 1 if shares_one else found.get("kv_heads", heads)
    if heads % kv_heads:
        raise ValueError(f"its {heads} attention heads are not a multiple of its {kv_heads} key heads.")
    if "qk_nope_head_dim" in config:  # Latent attention: the keys are wider than the values.
        parts = {key: reading.size(config.get(key), key) for key in ("qk_nope_head_dim", "qk_rope_head_dim")}
        value_dim = reading.size(config.get("v_head_dim"), "v_head_dim")
        return {"kv_heads": kv_heads, "dim": sum(parts.values()), "value_dim": value_dim}
    dim = found.get("dim") or max(width // heads, 1)
    return {"kv_heads": kv_heads, "dim": dim, "value_dim": dim}


def _windows(config: Mapping[str, Any], family: str, window: int | None) -> tuple[int | None, ...]:
    if not window or not reading.flag(config.get("use_sliding_window", True), "use_sliding_window"):
        return (None,)
    if isinstance(config.get("layer_types"), list) and config["layer_types"]:
        return tuple(
            dict.fromkeys(window if "sliding" in str(kind) else None for kind in config["layer_types"])
        )
    return (window, None) if family.startswith(("gemma", "gpt_oss", "cohere2")) else (window,)


def _patches(config: Mapping[str, Any]) -> int | None:
    """A vision transformer's tokens. All but SigLIP add a class token."""
    if "patch_size" not in config or "image_size" not in config:
        return None
    side = reading.size(config["image_size"], "image_size") // reading.size(
        config["patch_size"], "patch_size"
    )
    return side**2 + ("siglip" not in str(config.get("model_type")))
