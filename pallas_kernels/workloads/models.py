"""A transformer's sizes, from a Hugging Face `config.json`, and the calls that its layers make."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, Self

from pallas_kernels.workloads import families, reading
from pallas_kernels.workloads.calls import Attention, Call, Matmul

_LANGUAGE_PARTS = ("text_config", "llm_config", "language_config")
_KEYS = {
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
"""What each size is called in the configs of different model families."""
_NEVER_ZERO = ("width", "heads", "kv_heads", "dim", "mlp", "vocabulary", "layers", "positions")
"""For the other sizes, 0 says that the model has no such part."""
MOST_LAYERS = 10_000
_ACTIVATION_KEYS = (
    "hidden_activation",
    "hidden_act",
    "activation_function",
    "feed_forward_proj",
    "activation",
)


@dataclasses.dataclass(frozen=True)
class Projection:
    name: str
    call: Matmul
    count: int
    """How often one forward pass makes the call."""
    sizes: tuple[str, ...]
    """The fields of `Model` that decide its shape."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model:
    width: int
    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    mlp: int
    """The hidden width of the MLP in layers that have no experts."""
    layers: int = 1
    vocabulary: int | None = None
    expert_layers: int = 0
    experts: int = 0
    experts_per_token: int = 1
    expert_mlp: int = 0
    shared_mlp: int = 0
    """The hidden width of all shared experts together. Every token goes through them, as one MLP."""
    query_rank: int = 0
    kv_rank: int = 0
    """Latent attention projects down to these widths, and up again."""
    rotary_dim: int = 0
    """The part of a latent key that all heads share."""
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
        keys = {ours: key for ours, key in keys.items() if config[key] != 0 or ours in _NEVER_ZERO}
        found = {ours: reading.size(_same_in_all_layers(config[key]), key) for ours, key in keys.items()}
        for needed in ("width", "heads"):
            if needed not in found:
                raise ValueError(
                    f"it lacks {_KEYS[needed][0]!r}, so it is not a whole transformer's config. If it leaves "
                    "its family's defaults out, add them."
                )
        family = str(config.get("model_type", "")).lower()
        is_encoder = bool(families.ENCODERS.fullmatch(family))
        causal = not is_encoder and config.get("use_bidirectional_attention") is not True
        is_vision = is_encoder or "vocabulary" not in found  # A language model may take images too.
        gated = family == "modernbert" or not (is_encoder or families.UNGATED.fullmatch(family))
        usual = "silu" if gated and not family.startswith("gemma") else "gelu"
        activation = str(next((config[key] for key in _ACTIVATION_KEYS if key in config), usual)).lower()
        dtype_key = next((key for key in ("dtype", "torch_dtype") if config.get(key, "auto") != "auto"), None)
        cap = config.get("attn_logit_softcapping")
        ratio = reading.positive(config.get("mlp_ratio", 4), "mlp_ratio")
        found = {"mlp": round(ratio * found["width"])} | found
        if family == "qwen":  # The first Qwen counts the gate into its MLP's width.
            found["mlp"] = max(found["mlp"] // 2, 1)
        keys = {"mlp": "mlp_ratio" if "mlp_ratio" in config else "intermediate_size"} | keys
        keys = {"expert_mlp": keys["mlp"], "kv_heads": keys["heads"]} | keys
        return cls(
            width=found["width"],
            heads=found["heads"],
            **_head_sizes(config, found),
            **_expert_sizes(config, family, found),
            mlp=found["mlp"],
            layers=found.get("layers", 1),
            vocabulary=found.get("vocabulary") if causal or _has_logits(config) else None,
            windows=_windows(config, family, found.get("window") if causal else None),
            soft_cap=reading.positive(cap, "attn_logit_softcapping") if cap else None,
            sinks=family == "gpt_oss",
            causal=causal,
            gated=gated or activation.startswith("gated"),
            activation=next((name for name in ("gelu", "relu") if name in activation), "silu"),
            tied_embedding=reading.flag(
                config.get("tie_word_embeddings", bool(families.TIED.fullmatch(family))),
                "tie_word_embeddings",
            ),
            dtype=reading.dtype_name(config[dtype_key], dtype_key, reading.WIDE_DTYPES)
            if dtype_key
            else "bfloat16",
            sequence=(is_vision and _patches(config)) or found.get("positions"),
            keys={"shared_mlp": keys["expert_mlp"]} | keys,
        )

    def projections(self, tokens: int, backward: bool = False) -> Iterator[Projection]:
        """The products of each kind of layer, and the logits."""
        product = functools.partial(Matmul, m=tokens, dtype=self.dtype, backward=backward)

        def mlp(name: str, size: str, layers: int) -> Iterator[Projection]:
            hidden, sizes = getattr(self, size), ("width", size)
            up = product(
                n=hidden, k=self.width, activation=self.activation, gated=self.gated, bias=not self.gated
            )
            yield Projection(f"{name} up", up, layers, sizes)
            yield Projection(f"{name} down", product(n=self.width, k=hidden), layers, sizes)

        for name, n, k, sizes in self._around_attention():
            yield Projection(name, product(n=n, k=k), self.layers, sizes)
        if self.layers > self.expert_layers:
            yield from mlp("MLP", "mlp", self.layers - self.expert_layers)
        if layers := self.expert_layers:
            routed = functools.partial(product, m=tokens * self.experts_per_token, groups=self.experts)
            up, down = routed(n=self.expert_mlp, k=self.width), routed(n=self.width, k=self.expert_mlp)
            yield Projection("router", product(n=self.experts, k=self.width), layers, ("width", "experts"))
            yield Projection("experts up", up, layers * (1 + self.gated), ("width", "expert_mlp"))
            yield Projection("experts down", down, layers, ("width", "expert_mlp"))
            if self.shared_mlp:
                yield from mlp("shared experts", "shared_mlp", layers)
        if self.vocabulary:
            logits = product(n=self.vocabulary, k=self.width, transposed=self.tied_embedding)
            yield Projection("logits", logits, 1, ("width", "vocabulary"))

    def _around_attention(self) -> Iterator[tuple[str, int, int, tuple[str, ...]]]:
        """Each projection's name, n, k, and the sizes behind them."""
        if self.query_rank:
            yield "query down", self.query_rank, self.width, ("width", "query_rank")
            yield "query up", self.heads * self.dim, self.query_rank, ("query_rank", "heads")
        else:
            yield "query", self.heads * self.dim, self.width, ("width", "heads")
        if self.kv_rank:
            per_head = self.dim - self.rotary_dim + self.value_dim
            yield "key and value down", self.kv_rank + self.rotary_dim, self.width, ("width", "kv_rank")
            yield "key and value up", self.heads * per_head, self.kv_rank, ("kv_rank", "heads")
        else:
            yield "key", self.kv_heads * self.dim, self.width, ("width", "kv_heads")
            yield "value", self.kv_heads * self.value_dim, self.width, ("width", "kv_heads")
        yield "attention output", self.width, self.heads * self.value_dim, ("width", "heads")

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
        products = [each.call for each in self.projections(batch * length, backward)]
        return [*self.attentions(batch, length, length, backward), *products]

    def decoding_step(self, batch: int, context: int) -> list[Call]:
        products = [each.call for each in self.projections(batch)]
        return [*self.attentions(batch, 1, context), *products] if self.causal else []


def _flattened(outer: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of the language model, or of the vision model if there is no other."""
    has_own_sizes = any(outer.get(key) is not None for key in _KEYS["heads"])
    names = _LANGUAGE_PARTS if has_own_sizes else (*_LANGUAGE_PARTS, "vision_config")
    nested: Mapping[str, Any] = next((outer[name] for name in names if isinstance(outer.get(name), dict)), {})
    nested = {**families.omitted_settings(str(nested.get("model_type")).lower()), **nested}
    sections = [outer[name] for name in ("attn_config", "ffn_config") if isinstance(outer.get(name), dict)]
    return {name: x for part in (*sections, outer, nested) for name, x in part.items() if x is not None}


def _same_in_all_layers(value: Any) -> Any:
    """Some configs list a size once for each layer."""
    return value[0] if isinstance(value, list) and value and value.count(value[0]) == len(value) else value


def _head_sizes(config: Mapping[str, Any], found: Mapping[str, int]) -> dict[str, Any]:
    heads, width = found["heads"], found["width"]
    shares_one = config.get("multi_query") is True and not config.get("new_decoder_architecture")
    kv_heads = 1 if shares_one else found.get("kv_heads", heads)
    if heads % kv_heads:
        raise ValueError(f"its {heads} attention heads are not a multiple of its {kv_heads} key heads.")
    if "qk_nope_head_dim" in config:  # Latent attention: the keys are wider than the values.
        parts = {
            key: reading.size(config.get(key), key, 0) for key in ("qk_nope_head_dim", "qk_rope_head_dim")
        }
        value_dim = reading.size(config.get("v_head_dim"), "v_head_dim")
        latent = {name: found.get(name, 0) for name in ("query_rank", "kv_rank", "rotary_dim")}
        return {"kv_heads": kv_heads, "dim": sum(parts.values()), "value_dim": value_dim, **latent}
    dim = found.get("dim") or max(width // heads, 1)
    return {"kv_heads": kv_heads, "dim": dim, "value_dim": dim}


def _expert_sizes(config: Mapping[str, Any], family: str, found: Mapping[str, int]) -> dict[str, Any]:
    experts, per_token = found.get("experts", 1), found.get("experts_per_token", 1)
    if experts == 1:
        return {}
    if "experts_per_token" not in found:
        raise ValueError(f"it has {experts} experts, but lacks 'num_experts_per_tok'.")
    if per_token > experts:
        raise ValueError(f"it sends each token to {per_token} experts, but has only {experts}.")
    expert_layers = _expert_layers(config, found.get("layers", 1))
    if not expert_layers and "layers" not in found:
        raise ValueError("it lacks 'num_hidden_layers', which tells how many layers have experts.")
    hidden = found.get("expert_mlp", found["mlp"])
    shared = found.get("shared_experts", int(family.startswith("llama4")))  # Llama 4 always has one.
    return {
        "expert_layers": expert_layers,
        "experts": experts,
        "experts_per_token": per_token,
        "expert_mlp": hidden,
        "shared_mlp": found.get("shared_mlp", shared * hidden),
    }


def _expert_layers(config: Mapping[str, Any], layers: int) -> int:
    """How many layers have experts. Each family has its own way to say which."""

    def setting(*names: str, otherwise: int) -> int:
        return next((reading.size(config[x], x, otherwise) for x in names if x in config), otherwise)

    def listed(name: str) -> set[int]:
        return set(reading.sizes(config.get(name, []), name, least=0))

    if layers > MOST_LAYERS:
        raise ValueError(f"it has {layers} layers, and the most that can be read is {MOST_LAYERS}.")
    for name in ("mlp_layer_types", "moe_layer_freq"):
        if isinstance(config.get(name), list):
            return sum(kind not in ("dense", 0) for kind in config[name][:layers])
    if "moe_layers" in config:
        return sum(layer < layers for layer in listed("moe_layers"))
    first = setting("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index", otherwise=0)
    # Some families give experts to the last layer of each period, and the others to one at an offset.
    period = setting("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval", otherwise=1)
    offset = period - 1
    if period == 1:
        period = setting("moe_layer_freq", "expert_layer_period", otherwise=1)
        offset = setting("expert_layer_offset", otherwise=0)
    return len(
        {layer for layer in range(first, layers) if layer % period == offset} - listed("mlp_only_layers")
    )


def _windows(config: Mapping[str, Any], family: str, window: int | None) -> tuple[int | None, ...]:
    if not window or not reading.flag(config.get("use_sliding_window", True), "use_sliding_window"):
        return (None,)
    if isinstance(config.get("layer_types"), list) and config["layer_types"]:
        return tuple(
            dict.fromkeys(window if "sliding" in str(kind) else None for kind in config["layer_types"])
        )
    return (window, None) if family.startswith(("gemma", "gpt_oss", "cohere2")) else (window,)


def _has_logits(config: Mapping[str, Any]) -> bool:
    """Of an encoder. One that makes embeddings or classifies reads its vocabulary only by lookups."""
    return not config.get("architectures") or bool(families.WITH_LOGITS.search(str(config["architectures"])))


def _patches(config: Mapping[str, Any]) -> int | None:
    """A vision transformer's tokens. All but SigLIP add a class token."""
    if "patch_size" not in config or "image_size" not in config:
        return None
    side = reading.size(config["image_size"], "image_size") // reading.size(
        config["patch_size"], "patch_size"
    )
    return side**2 + ("siglip" not in str(config.get("model_type")))
