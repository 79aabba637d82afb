"""What a Hugging Face config leaves unsaid, by its `model_type`."""

import re
from typing import Any

UNGATED = re.compile(
    r"gpt2|gpt_neox?|gptj|gpt_bigcode|bloom|falcon|opt|mpt|starcoder2|whisper|phi|m?t5|m?bart|codegen|nemotron"
    r"|marian|pegasus|persimmon|fuyu"
)
ENCODERS = re.compile(r".*bert.*|(vit|deit|beit|dinov\d|siglip|clip|electra|mpnet|esm|wav2vec2|wavlm).*")
TIED = re.compile(
    r"gemma.*|gpt2|gpt_neo|gpt_bigcode|bloom|falcon|opt|mpt|starcoder2|whisper|t5|m?bart|cohere2?"
)
"""Families whose logits use the embedding, unless the config says otherwise."""

WITH_LOGITS = re.compile(r"MaskedLM|PreTraining|LMHead|CTC")
"""The `architectures` of encoders that end in a product with the vocabulary."""

_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "max_position_embeddings",
    "sliding_window",
)
_USUAL_SIZES = {
    "gemma": (3072, 24576, 28, 16, 16, 256, 256000, 8192, None),
    "gemma2": (2304, 9216, 26, 8, 4, 256, 256000, 8192, 4096),
    "gemma3_text": (2304, 9216, 26, 8, 4, 256, 262208, 131072, 4096),
    "llama": (4096, 11008, 32, 32, None, None, 32000, 2048, None),
    "mistral": (4096, 14336, 32, 32, 8, None, 32000, 131072, 4096),
    "qwen2": (4096, 22016, 32, 32, 32, None, 151936, 32768, None),
    "qwen3": (4096, 22016, 32, 32, 32, 128, 151936, 32768, None),
}
_USUAL_OPTIONS: dict[str, dict[str, Any]] = {
    "gemma2": {"attn_logit_softcapping": 50.0},
    "qwen2": {"use_sliding_window": False},
    "qwen3": {"use_sliding_window": False},
}


def omitted_settings(family: str) -> dict[str, Any]:
    """The defaults of the family's class in `transformers`, which it may leave out of a nested config."""
    sizes = dict(zip(_SIZES, _USUAL_SIZES.get(family, ()), strict=False))
    return sizes | _USUAL_OPTIONS.get(family, {})
