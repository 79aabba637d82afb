"""Reads a Hugging Face config by its `model_type`. A family that is not listed here is refused.

`defaults.json` holds the defaults of each family's class in `transformers`, and the names that it treats as
one. `tests/workloads/record_models.py` writes it.
"""

import dataclasses
import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pallas_kernels.workloads import reading
from pallas_kernels.workloads.families import decoders, encoders, gemma, gpt, hybrids, plain
from pallas_kernels.workloads.families.config import Config, UnknownModelError
from pallas_kernels.workloads.models import Heads, Model

FAMILIES = decoders.FAMILIES | gemma.FAMILIES | gpt.FAMILIES | hybrids.FAMILIES | encoders.FAMILIES
SAME_AS = {"kimi_k2": "deepseek_v3"}
"""`transformers` loads these as another family."""
LANGUAGE_MODELS = {
    **dict.fromkeys(("llava", "llava_next", "idefics3", "smolvlm"), "llama"),
    **dict.fromkeys(("llava_onevision", "internvl"), "qwen2"),
    **{name: f"{name}_text" for name in ("gemma3", "gemma4", "llama4", "qwen3_5", "qwen3_5_moe")},
    **{name: f"{name}_text" for name in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")},
    "mistral3": "mistral",
    "kimi_k25": "deepseek_v3",
}
"""Families whose `text_config` is read, with the family of one that names none."""
TWO_TOWERS = ("clip", "siglip")


def read_config(given: Mapping[str, Any]) -> Model:
    family = _model_type(given)
    if family is None:
        part = plain.nested_part(given)
        model = read_config(part) if _model_type(part) else plain.read(given)
    elif family in LANGUAGE_MODELS:
        part = _language_part(given, family)
        model = read_config(part)
    elif family in TWO_TOWERS:
        part, model = {}, encoders.two_towers(*(_tower(given, family, x) for x in ("text", "vision")))
    else:
        part, model = {}, _read(given, SAME_AS.get(family, family))
    for config in (part, given):
        for key in ("dtype", "torch_dtype"):
            if config.get(key) not in (None, "auto"):
                return dataclasses.replace(
                    model, dtype=reading.dtype_name(config[key], key, reading.WIDE_DTYPES)
                )
    return model


def _model_type(given: Mapping[str, Any]) -> str | None:
    return None if given.get("model_type") in (None, "") else str(given["model_type"]).strip().lower()


@functools.cache
def _classes() -> dict[str, Any]:
    return json.loads(Path(__file__).with_name("defaults.json").read_bytes())


def _config(given: Mapping[str, Any], family: str) -> Config:
    return Config(given, *_classes()[SAME_AS.get(family, family)])


def _read(given: Mapping[str, Any], family: str) -> Model:
    if family not in FAMILIES:
        raise UnknownModelError(f"its model_type {family!r:.60} is not one of the families that are read.")
    c = _config(given, family)
    _check_spelling(c, family)
    c.require(add_cross_attention=False, block_configs=None)
    if family != "gemma4_text":
        c.require(per_layer_config={})
    model = FAMILIES[family](c)
    if any(isinstance(part, Heads) and part.causal for part in model.parts):
        c.require(is_causal=True)
    if c.is_built_as("Classification", "QuestionAnswering"):
        return dataclasses.replace(model, vocabulary=None, decodes=False)
    return model


def _check_spelling(c: Config, family: str) -> None:
    """Some models shipped with code and names of their own, which the class would replace by defaults."""
    if family in ("bloom", "falcon") and "n_embed" in c.given:  # Their classes still read this older name.
        c = c.with_settings(hidden_size=c.given["n_embed"], n_embed=None)
    for keys in (plain.SPELLINGS[size] for size in ("width", "heads", "layers")):
        foreign = [key for key in keys if c.given.get(key) is not None and c.get(key) is None]
        if foreign and (own := c.name(keys[0])) not in c.given:
            raise UnknownModelError(f"it has {foreign[0]}, where {family} configs have {own}.")


def _language_part(given: Mapping[str, Any], family: str) -> dict[str, Any]:
    outer = _config(given, family)
    if given.get("text_config") is not None:
        part = {"model_type": LANGUAGE_MODELS[family], **outer.section("text_config").given}
    elif family in ("qwen2_vl", "qwen2_5_vl"):  # Their first configs were flat.
        part = {**given, "model_type": LANGUAGE_MODELS[family]}
    else:
        raise ValueError("it lacks 'text_config', which holds the sizes of its language model.")
    if LANGUAGE_MODELS[family] == f"{family}_text":
        part["model_type"] = LANGUAGE_MODELS[family]
    if _model_type(part) not in (*FAMILIES, *SAME_AS):
        name = part["model_type"]
        raise UnknownModelError(
            f"its text_config's model_type {name!r:.60} is not one of those that are read."
        )
    inner = _config(part, str(_model_type(part))).with_defaults(tie_word_embeddings=False)
    # The outer config says whether the logits use the embedding, but some classes ask the inner one.
    asked = [outer, inner] if family in ("llava", "llava_onevision", "qwen2_vl", "qwen2_5_vl") else [outer]
    tied = any(c.flag("tie_word_embeddings") for c in ([inner] if family == "llama4" else asked))
    return part | {"tie_word_embeddings": tied}


def _tower(given: Mapping[str, Any], family: str, name: str) -> Model:
    outer = Config(given, {})
    older = outer.section(f"{name}_config_dict").given
    return _read(older or outer.section(f"{name}_config").given, f"{family}_{name}_model")
