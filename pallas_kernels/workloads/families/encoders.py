"""Encoders of text, images and sound, alone or before a decoder."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any

from pallas_kernels.workloads import reading
from pallas_kernels.workloads.families import blocks
from pallas_kernels.workloads.families.config import Config
from pallas_kernels.workloads.families.decoders import FULL, SLIDING, Family, any_head_dim
from pallas_kernels.workloads.models import Length, Linear, Model, Part


def _layers(c: Config, *, gated: bool = False, **options: Any) -> list[Part]:
    """BERT's. `options` are those of `blocks.attention`."""
    qkv_bias = c.get("qkv_bias") is None or c.flag("qkv_bias")
    attention = blocks.attention(c, **{"qkv_bias": qkv_bias, "out_bias": True, "causal": False} | options)
    return [*attention, *blocks.mlp(c, gated=gated, bias=True)] * len(c.layers())


def _without_key_bias(parts: Iterable[Part]) -> list[Part]:
    return [
        dataclasses.replace(x, bias=False) if isinstance(x, Linear) and x.name == "key" else x for x in parts
    ]


def _masked_model(
    c: Config,
    parts: list[Part],
    *,
    reserved: int = 0,
    width_key: str = "hidden_size",
    biases: tuple[bool, bool] = (True, True),
) -> Model:
    """With a masked-LM head: a dense layer, then the logits. The first `reserved` positions are unused."""
    length = Length(c.size("max_position_embeddings", least=reserved + 1) - reserved)
    if not blocks.has_logits(c):
        return Model(parts=collections.Counter(parts), length=length, decodes=False)
    head = blocks.in_proj(c, "head", c.size(width_key), width_key, bias=biases[0])
    logits = blocks.logits(c, bias=biases[1], width_key=width_key)
    return dataclasses.replace(blocks.language_model(c, [*parts, head]), vocabulary=logits, length=length)


def _bert(c: Config) -> Model:
    return _masked_model(c, _layers(c, causal=c.flag("is_decoder")))


def _roberta(c: Config) -> Model:
    """Its positions start after the padding token's."""
    reserved = c.size("pad_token_id", least=0) + 1
    return _masked_model(c, _layers(c, causal=c.flag("is_decoder")), reserved=reserved)


def _mpnet(c: Config) -> Model:
    return _masked_model(c, _layers(c, bias=True), reserved=2)


def _electra(c: Config) -> Model:
    parts, key = _layers(c, causal=c.flag("is_decoder")), "embedding_size"
    if c.size(key) != c.size("hidden_size"):
        parts.append(blocks.out_proj(c, "input", c.size(key), key, bias=True, residual=False))
    if c.is_built_as("PreTraining"):  # The discriminator, which has no logits.
        c = c.with_settings(architectures=["ElectraModel"])
    return _masked_model(c, parts, width_key=key)


def _modernbert(c: Config) -> Model:
    period = c.with_defaults(global_attn_every_n_layers=3).size("global_attn_every_n_layers")
    radius = c.with_defaults(sliding_window=None).optional("sliding_window") or c.size("local_attention") // 2
    bias = c.flag("attention_bias")
    parts: list[Part] = []
    for kind in c.layer_types([SLIDING if layer % period else FULL for layer in c.layers()], (FULL, SLIDING)):
        own_radius = radius if kind == SLIDING else None
        parts += blocks.attention(c, qkv_bias=bias, out_bias=bias, causal=False, radius=own_radius)
        parts += blocks.mlp(c, bias=c.flag("mlp_bias"))
    return _masked_model(c, parts, biases=(c.flag("classifier_bias"), c.flag("decoder_bias")))


def _image_model(c: Config, parts: list[Part], extra_tokens: int) -> Model:
    """The size of an image or a patch is one side, or a height and a width."""
    image, patch = ((reading.sizes(c.get(key), key) * 2)[:2] for key in ("image_size", "patch_size"))
    patches = math.prod(side // step for side, step in zip(image, patch, strict=False))
    if not (image and patch and patches):
        raise ValueError(f"its image_size {c.get('image_size')} holds no patch_size {c.get('patch_size')}.")
    length = Length(patches + extra_tokens, is_fixed=True)
    return Model(parts=collections.Counter(parts), length=length, decodes=False)


def _vit(c: Config, extra_tokens: int = 1) -> Model:
    return _image_model(c, _layers(c), extra_tokens)


def _beit(c: Config) -> Model:
    bias = c.flag("use_relative_position_bias") or c.flag("use_shared_relative_position_bias")
    return _image_model(c, _without_key_bias(_layers(c, bias=bias)), 1)


def _dinov2(c: Config) -> Model:
    hidden = int(c.size("hidden_size") * reading.positive(c.get("mlp_ratio"), "mlp_ratio"))
    if gated := c.flag("use_swiglu_ffn"):
        c, hidden = c.with_settings(hidden_act="silu"), (2 * hidden // 3 + 7) // 8 * 8
    extra_tokens = 1 + (c.optional("num_register_tokens") or 0)
    return _image_model(c, _layers(c.with_settings(intermediate_size=hidden), gated=gated), extra_tokens)


def _text_tower(c: Config, causal: bool) -> Model:
    length = Length(c.size("max_position_embeddings"))
    return Model(parts=collections.Counter(_layers(c, causal=causal)), length=length, decodes=False)


def two_towers(text: Model, image: Model) -> Model:
    parts = dict(zip(blocks.in_source(image.parts), image.parts.values(), strict=True))
    return dataclasses.replace(text, parts={**text.parts, **parts}, source=image.length)


def _wav2vec2(c: Config) -> Model:
    c.require(add_adapter=False, adapter_attn_dim=None)
    if not (channels := c.listed("conv_dim")):
        raise ValueError("conv_dim must list the widths of its convolutions.")
    parts = [blocks.out_proj(c, "input", channels[-1], "conv_dim", bias=True, residual=False), *_layers(c)]
    has_logits = blocks.has_logits(c) and not c.is_built_as("PreTraining")
    logits = blocks.logits(c, bias=True) if has_logits else None
    return Model(parts=collections.Counter(parts), vocabulary=logits, decodes=False)


def _stacks(
    encoder: Config, decoder: Config, *, gated: bool = False, biases: bool = True, position_bias: bool = False
) -> tuple[list[Part], list[Part]]:
    """The encoder's layers and the decoder's."""

    def attention(c: Config, **options: Any) -> list[Part]:
        return blocks.attention(c, qkv_bias=biases, out_bias=biases, **options)

    first, second = (blocks.mlp(c, gated=gated, bias=biases) for c in (encoder, decoder))
    encoding = [*attention(encoder, causal=False, bias=position_bias), *first]
    decoding = [
        *attention(decoder, bias=position_bias),
        *attention(decoder, causal=False, cross=True),
        *second,
    ]
    return encoding * len(encoder.layers()), decoding * len(decoder.layers())


def _encoder_decoder(
    c: Config, encoding: list[Part], decoding: list[Part], source: Length, length: Length
) -> Model:
    if c.is_built_as("EncoderModel", "TokenClassification", "AudioClassification"):
        return Model(parts=collections.Counter(encoding), length=source, decodes=False)
    c.require(is_encoder_decoder=True, is_decoder=False)
    parts = collections.Counter([*blocks.in_source(encoding), *decoding])
    return Model(parts=parts, vocabulary=blocks.logits(c), length=length, source=source)


def _t5(c: Config) -> Model:
    """It has no longest sequence, but its first configs give the length that it was trained at."""
    *gate, activation = str(c.get("feed_forward_proj")).split("-")
    gated, length = gate == ["gated"], Length(c.with_defaults(n_positions=None).optional("n_positions"))
    c = c.with_settings(hidden_act="gelu_new" if gated and activation == "gelu" else activation)
    decoder = c.with_settings(num_hidden_layers=c.optional("num_decoder_layers") or len(c.layers()))
    stacks = _stacks(c, decoder, gated=gated, biases=False, position_bias=True)
    return _encoder_decoder(c.with_defaults(tie_word_embeddings=True), *stacks, length, length)


def _bart_stacks(c: Config) -> tuple[list[Part], list[Part]]:
    encoder, decoder = (
        c.renaming(num_hidden_layers=layers, num_attention_heads=heads, intermediate_size=hidden)
        for layers, heads, hidden in (
            ("encoder_layers", "encoder_attention_heads", "encoder_ffn_dim"),
            ("decoder_layers", "decoder_attention_heads", "decoder_ffn_dim"),
        )
    )
    return _stacks(encoder, decoder)


def _bart(c: Config) -> Model:
    length = Length(c.size("max_position_embeddings"))
    return _encoder_decoder(c, *_bart_stacks(c), length, length)


def _marian(c: Config) -> Model:
    own = not c.flag("share_encoder_decoder_embeddings") and c.optional("decoder_vocab_size")
    return _bart(c.with_settings(vocab_size=own) if own else c)


def _whisper(c: Config) -> Model:
    """Its class takes `num_key_value_heads` for the encoder's heads. It never groups heads."""
    heads = c.get("encoder_attention_heads")
    c.require(num_key_value_heads=heads)
    c = c.with_settings(encoder_attention_heads=heads, num_key_value_heads=None)
    encoding, decoding = map(_without_key_bias, _bart_stacks(c))
    source = Length(c.size("max_source_positions"), is_fixed=True)
    return _encoder_decoder(c, encoding, decoding, source, Length(c.size("max_target_positions")))


FAMILIES: dict[str, Family] = {
    **dict.fromkeys(("bert", "distilbert"), _bert),
    **dict.fromkeys(("roberta", "xlm-roberta", "camembert"), _roberta),
    "mpnet": _mpnet,
    "electra": _electra,
    "modernbert": _modernbert,
    "vit": any_head_dim(_vit),
    "clip_vision_model": _vit,
    "deit": any_head_dim(functools.partial(_vit, extra_tokens=2)),
    "siglip_vision_model": functools.partial(_vit, extra_tokens=0),
    "beit": any_head_dim(_beit),
    **dict.fromkeys(("dinov2", "dinov2_with_registers"), any_head_dim(_dinov2)),
    "clip_text_model": functools.partial(_text_tower, causal=True),
    "siglip_text_model": functools.partial(_text_tower, causal=False),
    **dict.fromkeys(("wav2vec2", "hubert"), _wav2vec2),
    **dict.fromkeys(("t5", "mt5"), _t5),
    **dict.fromkeys(("bart", "mbart", "pegasus"), _bart),
    "marian": _marian,
    "whisper": _whisper,
}
