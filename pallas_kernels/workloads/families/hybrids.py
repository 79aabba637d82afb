"""Language models that mix attention with linear attention, state spaces or convolutions.

Those layers' projections are products like any other. Their recurrences are no call of this package.
"""

import functools
from collections.abc import Callable, Iterable, Iterator

from pallas_kernels.workloads import reading
from pallas_kernels.workloads.families import blocks, decoders
from pallas_kernels.workloads.families.config import MOST_LAYERS, Config
from pallas_kernels.workloads.families.decoders import FULL, LLAMA, Family, PerLayer
from pallas_kernels.workloads.models import Linear, Model, Part

LINEAR = "linear_attention"


def _qwen3_next(c: Config, feed_forward: PerLayer[Iterable[Linear]], joins_inputs: bool) -> Model:
    """Gated DeltaNet, and attention whose query projection also gives a gate for its output."""
    period = c.with_defaults(full_attention_interval=4).size("full_attention_interval")
    usual = [LINEAR if (layer + 1) % period else FULL for layer in c.layers()]
    heads, keys = c.size("linear_num_value_heads"), ("linear_num_key_heads", "linear_num_value_heads")
    key_width = c.size("linear_num_key_heads") * c.size("linear_key_head_dim")
    value_width = heads * c.size("linear_value_head_dim")
    inputs, gates = (2 * key_width + value_width, value_width), (heads, heads)
    widths = (sum(inputs), sum(gates)) if joins_inputs else (*inputs, *gates)
    delta_net = [blocks.in_proj(c, "linear attention input", width, *keys) for width in widths]
    delta_net.append(blocks.out_proj(c, "linear attention output", value_width, keys[1]))
    parts: list[Part] = []
    for layer, kind in enumerate(c.layer_types(usual, (FULL, LINEAR))):
        parts += LLAMA.attention(c, gates_output=True) if kind == FULL else delta_net
        parts += feed_forward(c, layer)
    return blocks.language_model(c, parts)


def _kimi_linear(c: Config) -> Model:
    """Its own config counts layers from 1."""
    linear = c.section(
        "linear_attn_config",
        head_dim=c.get("linear_head_dim"),
        num_heads=c.get("linear_num_heads"),
        full_attn_layers=None,
    )
    listed = linear.get("full_attn_layers") is not None
    full = [number - 1 for number in linear.listed("full_attn_layers")] if listed else c.layers()[4::4]
    mixers = c.layer_types([FULL if layer in full else LINEAR for layer in c.layers()], (FULL, LINEAR))
    first = c.with_defaults(first_k_dense_replace=1).size("first_k_dense_replace", least=0)
    usual = ["dense" if layer < first else "sparse" for layer in c.layers()]
    c.require(moe_layer_freq=1)
    heads, dim, key = linear.size("num_heads"), linear.size("head_dim"), "linear_attn_config"
    delta_attention = [
        *[blocks.in_proj(c, "linear attention input", width, key) for width in (*[heads * dim] * 3, heads)],
        *[blocks.in_proj(c, "linear attention gate down", dim, key)] * 2,
        *[blocks.linear(c, "linear attention gate up", heads * dim, dim, key)] * 2,
        blocks.out_proj(c, "linear attention output", heads * dim, key),
    ]
    parts: list[Part] = []
    for mixer, kind in zip(mixers, c.layer_types(usual, ("dense", "sparse"), "mlp_layer_types"), strict=True):
        parts += LLAMA.attention(c) if mixer == FULL else delta_attention
        parts += decoders.with_shared_experts(c) if kind == "sparse" else blocks.mlp(c)
    return blocks.language_model(c.with_settings(tie_word_embeddings=False), parts)


def _lfm2(c: Config) -> Model:
    c = c.with_defaults(block_ff_dim=c.get("intermediate_size"))
    key = "block_ff_dim" if "block_ff_dim" in c.given else "intermediate_size"
    hidden = c.size(key)
    if c.flag("block_auto_adjust_ff_dim"):
        hidden = 2 * hidden // 3
        if (factor := c.get("block_ffn_dim_multiplier")) is not None:
            hidden = int(reading.positive(factor, "block_ffn_dim_multiplier") * hidden)
            hidden += -hidden % c.size("block_multiple_of")
    mlp = blocks.mlp(c.with_settings(**{key: hidden}, hidden_act="silu"), key)
    return _with_convolutions(c, lambda layer: mlp)


def _lfm2_moe(c: Config) -> Model:
    if c.get("layer_types") is None:
        raise ValueError("it lacks 'layer_types', which tells which layers have attention.")
    c, dense_layers = c.with_settings(hidden_act="silu"), c.size("num_dense_layers", least=0)
    return _with_convolutions(c, lambda layer: blocks.mlp(c) if layer < dense_layers else blocks.experts(c))


def _with_convolutions(c: Config, feed_forward: Callable[[int], list[Linear]]) -> Model:
    full = c.layers() if c.get("full_attn_idxs") is None else c.listed("full_attn_idxs")
    width, bias = c.size("hidden_size"), c.flag("conv_bias")
    convolution = [
        blocks.in_proj(c, "convolution input", 3 * width, bias=bias),
        blocks.out_proj(c, "convolution output", width, bias=bias),
    ]
    usual = [FULL if layer in full else LINEAR for layer in c.layers()]
    parts: list[Part] = []
    for layer, kind in enumerate(c.layer_types(usual, (FULL, LINEAR))):
        parts += [*(LLAMA.attention(c) if kind == FULL else convolution), *feed_forward(layer)]
    tied = c.with_defaults(tie_embedding=c.get("tie_word_embeddings")).flag("tie_embedding")
    return blocks.language_model(c.with_settings(tie_word_embeddings=tied), parts)


def _mamba2(c: Config, inner: int, state: int, heads_key: str, in_bias: bool, out_bias: bool) -> list[Linear]:
    """One product gives the gate, the input, B, C, and each head's step."""
    return [
        blocks.in_proj(c, "Mamba input", 2 * inner + 2 * state + c.size(heads_key), heads_key, bias=in_bias),
        blocks.out_proj(c, "Mamba output", inner, heads_key, bias=out_bias),
    ]


def _nemotron_h(c: Config) -> Model:
    """Each layer is one block alone."""
    letters = {"M": LINEAR, "E": "moe", "*": FULL, "-": "mlp"}
    listed = c.get("layer_types")
    if listed is None and "hybrid_override_pattern" not in c.given and "num_hidden_layers" in c.given:
        raise ValueError("it lacks 'layers_block_type', which tells what each of its layers is.")
    if listed is None:
        listed = [letters.get(x, x) for x in str(c.given.get("hybrid_override_pattern", "ME*-"))]
    if not isinstance(listed, list) or not 0 < len(listed) <= MOST_LAYERS:
        raise ValueError(f"{c.name('layer_types')} must list 1 to {MOST_LAYERS} layers, got {listed!r:.60}.")
    kinds = c.layer_types(listed, tuple(letters.values()))
    groups = c.with_defaults(mamba_n_groups=c.get("n_groups")).size("mamba_n_groups")
    inner, state = c.size("mamba_num_heads") * c.size("mamba_head_dim"), groups * c.size("ssm_state_size")
    bias = c.flag("mlp_bias")

    def block(kind: str) -> Iterator[Part]:
        if kind == LINEAR:
            yield from _mamba2(c, inner, state, "mamba_num_heads", c.flag("use_bias"), c.flag("use_bias"))
        elif kind == FULL:
            yield from blocks.attention(c, qkv_bias=False, out_bias=False)
        elif kind == "mlp":
            yield from blocks.mlp(c, gated=False, bias=bias)
        else:
            if latent := c.optional(key := "moe_latent_size"):
                yield blocks.in_proj(c, "experts' input", latent, key, bias=bias)
                yield blocks.out_proj(c, "experts' output", latent, key, bias=bias)
            yield from blocks.experts(c, gated=False, width_key=key if latent else "hidden_size")
            key = "moe_shared_expert_intermediate_size"
            yield from blocks.mlp(c, key, gated=False, bias=bias, name="shared experts")

    parts = (part for kind in kinds for part in block(kind))
    return blocks.language_model(c.with_settings(tie_word_embeddings=False), parts)


def _falcon_h1(c: Config) -> Model:
    """Every layer has Mamba beside its attention."""
    inner = c.optional("mamba_d_ssm") or c.size("mamba_expand") * c.size("hidden_size")
    state = c.size("mamba_n_groups") * c.size("mamba_d_state")
    mamba = _mamba2(c, inner, state, "mamba_n_heads", c.flag("mamba_proj_bias"), c.flag("projectors_bias"))
    return blocks.language_model(c, [*mamba, *LLAMA.layer(c, 0, {})] * len(c.layers()))


def _jamba(c: Config) -> Model:
    attends = c.layers()[c.size("attn_layer_offset", least=0) :: c.size("attn_layer_period")]
    routes = c.layers()[c.size("expert_layer_offset", least=0) :: c.size("expert_layer_period")]
    width, bias = c.size("hidden_size"), c.flag("mamba_proj_bias")
    inner = c.size("mamba_expand") * width
    rank = -(-width // 16) if c.get("mamba_dt_rank") == "auto" else c.size("mamba_dt_rank")
    mamba = [
        blocks.in_proj(c, "Mamba input", 2 * inner, "mamba_expand", bias=bias),
        blocks.linear(
            c, "Mamba state", rank + 2 * c.size("mamba_d_state"), inner, "mamba_dt_rank", "mamba_d_state"
        ),
        blocks.linear(c, "Mamba step", inner, rank, "mamba_dt_rank", bias=True),
        blocks.out_proj(c, "Mamba output", inner, "mamba_expand", bias=bias),
    ]
    parts: list[Part] = []
    for layer in c.layers():
        parts += LLAMA.attention(c) if layer in attends else mamba
        parts += blocks.experts(c) if layer in routes and c.size("num_experts") > 1 else blocks.mlp(c)
    return blocks.language_model(c, parts)


_FAMILIES: dict[str, Family] = {
    "qwen3_next": functools.partial(_qwen3_next, feed_forward=decoders.qwen_experts, joins_inputs=True),
    "qwen3_5_text": functools.partial(_qwen3_next, feed_forward=LLAMA.feed_forward, joins_inputs=False),
    "qwen3_5_moe_text": functools.partial(
        _qwen3_next, feed_forward=decoders.qwen_experts, joins_inputs=False
    ),
    "kimi_linear": _kimi_linear,
    "lfm2": _lfm2,
    "lfm2_moe": _lfm2_moe,
    "nemotron_h": _nemotron_h,
    "falcon_h1": _falcon_h1,
    "jamba": _jamba,
}
FAMILIES = {name: decoders.any_head_dim(family) for name, family in _FAMILIES.items()}
