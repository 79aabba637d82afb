"""The benchmark's cases. They are samples: no kernel or rule knows of them."""

import dataclasses
import difflib
import fnmatch
import random
import re
from collections.abc import Sequence
from typing import Any

from pallas_kernels.bench import drawn
from pallas_kernels.core.workload import Workload
from pallas_kernels.dispatch import registry
from pallas_kernels.ops.attention.workload import Attention
from pallas_kernels.ops.experts.workload import Experts
from pallas_kernels.ops.loss.workload import Loss
from pallas_kernels.ops.matmul.workload import Matmul

PASSES = ("forward", "training")
"""Training is the forward and the backward pass together."""


@dataclasses.dataclass(frozen=True)
class Case:
    group: str
    name: str
    call: Workload
    baseline: tuple[str, ...]
    """The ratio is to the fastest of these peers that gives the right result."""
    others: tuple[str, ...] = ()
    """Peers that are shown beside it."""

    @property
    def pass_name(self) -> str:
        return PASSES[self.call.backward]


def _trained(case: Case) -> Case:
    """cuDNN refuses odd lengths in training, unless they are padded by hand."""
    is_odd = isinstance(case.call, Attention) and case.call.queries % 8 and case.baseline == CUDNN
    call = dataclasses.replace(case.call, backward=True)
    return dataclasses.replace(case, call=call, baseline=_PADDED if is_odd else case.baseline)


def _both_passes(*cases: Case) -> list[Case]:
    return [each for case in cases for each in (case, _trained(case))]


def _attention(batch: int, tokens: int, heads: int, kv_heads: int, dim: int, **options: Any) -> Attention:
    options = {"causal": True} | options
    return Attention(
        batch=batch, queries=tokens, keys=tokens, heads=heads, kv_heads=kv_heads, dim=dim, **options
    )


def _decoding(batch: int, keys: int, **options: Any) -> Attention:
    return Attention(batch=batch, queries=1, keys=keys, heads=32, kv_heads=8, dim=128, **options)


def _serving(**options: Any) -> Attention:
    sizes = {"batch": 64, "queries": 1, "keys": 4096, "heads": 32, "kv_heads": 8, "dim": 128, "page_size": 64}
    options = sizes | options
    return Attention(**options)


def _product(m: int, n: int, k: int, **options: Any) -> Matmul:
    return Matmul(m=m, n=n, k=k, **options)


CUDNN, XLA, TOKAMAX = ("cudnn",), ("xla",), ("tokamax-mosaic", "tokamax-triton")
_PADDED, _OWN = ("cudnn", "cudnn-padded"), ("ours-plain",)
_FLASH, _FA3_FORWARD = ("fa3", *TOKAMAX), ("fa3-fwd",)
_DENSE_64, _DENSE_128 = ("fa2", *TOKAMAX), ("fa2", *_FLASH)
_DOCUMENTS = (0, 300, 1700, 2100, 4500, 5000, 6900, 7700)
_FP4 = "float4_e2m1fn"
_FP8: dict[str, Any] = {"transposed": True, "lhs_dtype": "float8_e4m3fn", "rhs_dtype": "float8_e4m3fn"}

_ATTENTION = [
    *_both_passes(
        Case("dense", "full-4k-d128", _attention(4, 4096, 16, 16, 128, causal=False), CUDNN, _DENSE_128),
        Case("dense", "causal-1k-d128", _attention(16, 1024, 16, 16, 128), CUDNN, _DENSE_128),
        Case("dense", "causal-4k-d128", _attention(4, 4096, 16, 16, 128), CUDNN, _DENSE_128),
        Case("dense", "causal-16k-d128", _attention(1, 16384, 16, 16, 128), CUDNN, _DENSE_128),
        Case("dense", "full-4k-d64", _attention(4, 4096, 32, 32, 64, causal=False), CUDNN, _DENSE_64),
        Case("dense", "causal-4k-d64", _attention(4, 4096, 32, 32, 64), CUDNN, _DENSE_64),
        Case("dense", "gqa-8k", _attention(2, 8192, 32, 8, 128), CUDNN, _DENSE_128),
        Case("variants", "causal-4k-d256", _attention(4, 4096, 8, 8, 256), CUDNN, TOKAMAX),
        Case("variants", "window-8k", _attention(2, 8192, 32, 8, 128, window=1024), CUDNN, TOKAMAX),
        Case(
            "variants",
            "packed-8k",
            _attention(2, 8192, 32, 8, 128, documents=_DOCUMENTS),
            CUDNN,
            ("cudnn-packed", *_FLASH),
        ),
        Case(
            "variants",
            "packed-8k-mask",
            _attention(2, 8192, 32, 8, 128, documents=_DOCUMENTS, dense_mask=True),
            CUDNN,
        ),
        Case("variants", "softcap-8k", _attention(2, 8192, 32, 16, 128, soft_cap=50.0), TOKAMAX),
        Case("variants", "vit-577", _attention(64, 577, 16, 16, 64, causal=False), CUDNN, TOKAMAX),
        Case("variants", "bias-2k", _attention(8, 2048, 16, 16, 64, causal=False, bias=True), TOKAMAX, CUDNN),
        Case("variants", "alibi-4k", _attention(4, 4096, 16, 16, 128, alibi=True), _OWN),
    ),
    Case(
        "variants",
        "reproducible-4k",
        _attention(4, 4096, 16, 16, 128, reproducible=True, backward=True),
        _OWN,
    ),
    *_both_passes(
        Case("dtypes", "f32-2k", _attention(8, 2048, 16, 16, 64, dtype="float32"), XLA),
        Case("dtypes", "f32-d72", _attention(32, 1024, 16, 16, 72, causal=False, dtype="float32"), XLA),
    ),
    *_both_passes(
        Case("vision", "video-32k", _attention(1, 32760, 12, 12, 128, causal=False), CUDNN, _FLASH),
        Case("vision", "bert-128", _attention(256, 128, 12, 12, 64, causal=False), CUDNN),
        Case("vision", "dit-256", _attention(128, 256, 16, 16, 72, causal=False), CUDNN),
        *(
            Case(
                "vision",
                f"cross-{keys}",
                Attention(batch=8, queries=4096, keys=keys, heads=16, kv_heads=16, dim=64),
                CUDNN,
            )
            for keys in (64, 256)
        ),
        Case("vision", "swin-49", _attention(4096, 49, 4, 4, 32, causal=False, bias=True), XLA),
        Case("vision", "table-2k", _attention(8, 2048, 16, 16, 64, causal=False, table=128), _OWN),
        Case("vision", "jvp-2k", _attention(8, 2048, 16, 16, 64, causal=False, tangent=True), XLA),
        Case("vision", "vae-512", _attention(4, 4096, 1, 1, 512, causal=False), XLA),
        Case("vision", "gemma-512", _attention(1, 8192, 16, 2, 512), XLA),
    ),
    Case("decode", "decode-b32-8k", _decoding(32, 8192), CUDNN, TOKAMAX),
    Case("decode", "decode-b1-64k", _decoding(1, 65536), CUDNN, TOKAMAX),
    Case("decode", "decode-ragged", _decoding(64, 8192, uneven=True), CUDNN, TOKAMAX),
    Case("decode", "decode-pages-64", _decoding(64, 8192, uneven=True, page_size=64), _OWN, ("cudnn-paged",)),
    Case("decode", "decode-pages-16", _decoding(64, 8192, uneven=True, page_size=16), _OWN, ("cudnn-paged",)),
    Case("decode", "decode-b32-8k-fp8", _decoding(32, 8192, cache_dtype="float8_e4m3fn"), ("cudnn-bf16",)),
]

_LATENT: dict[str, Any] = {"latent": True, "kv_heads": 1, "dim": 576, "value_dim": 512}
_SERVING = [
    Case("serving", "mixed-1k", _serving(queries=1024, prompts=1), _FA3_FORWARD, ("ours-split",)),
    Case("serving", "mixed-decoding", _serving(prompts=64), ("ours-split",)),
    Case("serving", "mixed-prompts", _serving(batch=4, queries=4096, prompts=4), ("ours-split",)),
    Case("serving", "latent-128", _serving(heads=128, **_LATENT), _FA3_FORWARD, ("ours-xla",)),
    Case("serving", "latent-16", _serving(heads=16, **_LATENT), _FA3_FORWARD, ("ours-xla",)),
    Case("serving", "decode-pages-1", _decoding(64, 8192, uneven=True, page_size=1), _OWN),
    Case("serving", "decode-ragged-reproducible", _decoding(64, 8192, uneven=True, reproducible=True), _OWN),
]

_MATMUL = [
    *(Case("plain", f"cube-{side}", _product(side, side, side), XLA) for side in (1024, 2048, 4096, 8192)),
    Case("plain", "mlp-up", _product(8192, 14336, 4096), XLA),
    Case("plain", "mlp-down", _product(8192, 4096, 14336), XLA),
    *_both_passes(
        Case("fused", "bias-gelu", _product(16384, 4096, 1024, bias=True, activation="gelu"), XLA),
        Case("fused", "swiglu", _product(8192, 14336, 4096, gated=True, activation="silu"), XLA),
        Case(
            "shapes", "moe-up", _product(65536, 1536, 2048, groups=128), ("xla-dense",), ("tokamax-mosaic",)
        ),
    ),
    Case("shapes", "decode-16", _product(16, 14336, 4096), XLA),
    Case("shapes", "decode-128", _product(128, 4096, 14336), XLA),
    Case("shapes", "odd-4099", _product(4099, 4099, 4099), ("xla-padded",), XLA),
    Case("shapes", "vocab-50257", _product(8192, 50257, 768), ("xla-padded",), XLA),
    Case(
        "dtypes",
        "decode-16-int4",
        _product(16, 14336, 4096, rhs_dtype="int4", scale_block=128),
        ("xla-bf16",),
    ),
    *(
        Case(
            "dtypes",
            f"decode-16-{name}",
            _product(16, 14336, 4096, rhs_dtype=dtype, scale_block=block),
            ("xla-bf16",),
        )
        for name, dtype, block in (("uint4", "uint4", 128), ("mxfp4", _FP4, 32), ("nvfp4", _FP4, 16))
    ),
    Case(
        "dtypes",
        "int8-4096",
        _product(4096, 4096, 4096, transposed=True, lhs_dtype="int8", rhs_dtype="int8"),
        ("xla-unscaled",),
        XLA,
    ),
    Case("dtypes", "fp8-8192", _product(8192, 8192, 8192, **_FP8), ("xla", "xla-cublas"), ("xla-unscaled",)),
    Case("dtypes", "fp8-8192-blocks", _product(8192, 8192, 8192, **_FP8, scale_block=128), ("xla-unscaled",)),
    Case(
        "dtypes",
        "fp8-train",
        _product(16384, 4096, 4096, compute_dtype="float8_e4m3fn", backward=True),
        ("xla-bf16",),
    ),
    Case("dtypes", "f32-4096", _product(4096, 4096, 4096, dtype="float32"), XLA),
]

_MLP_UP, _COMPOSED = ("xla-mlp-up",), ("ours-composed",)


def _qwen3(tokens: int, **options: Any) -> Experts:
    return Experts(tokens=tokens, width=2048, hidden=768, experts=128, top_k=8, **options)


_GPT_OSS = Experts(
    tokens=16384, width=2880, hidden=2880, experts=32, top_k=4, activation="clamped", bias=True
)
_MIXTRAL = Experts(tokens=8192, width=4096, hidden=14336, experts=8, top_k=2)

_EXPERTS = [
    *_both_passes(
        Case("experts", "moe-qwen3", _qwen3(16384), _MLP_UP, _COMPOSED),
        Case("experts", "moe-gpt-oss", _GPT_OSS, _MLP_UP, _COMPOSED),
        Case("experts", "moe-mixtral", _MIXTRAL, _MLP_UP, _COMPOSED),
        Case("experts", "moe-collapsed", _qwen3(16384, collapsed=True), _OWN),
    ),
    Case("experts", "moe-fp8", _qwen3(16384, compute_dtype="float8_e4m3fn", backward=True), _OWN),
    Case("experts", "moe-decode", _qwen3(32), ("xla-read",), _COMPOSED),
    Case("experts", "moe-decode-mxfp4", _qwen3(32, weight_dtype=_FP4, scale_block=32), _OWN),
    Case("experts", "moe-decode-fp8", _qwen3(32, weight_dtype="float8_e4m3fn", scale_block=128), _OWN),
]

_LOSS = _both_passes(
    Case("loss", "loss-llama3", Loss(tokens=16384, width=4096, vocabulary=128256), XLA),
    Case("loss", "loss-small", Loss(tokens=16384, width=1024, vocabulary=151936), XLA),
)

_SMALL = [
    *_both_passes(
        Case("small", "small-causal-1k", _attention(1, 1024, 4, 4, 64, dtype="float32"), XLA),
        Case("small", "small-causal-4k", _attention(1, 4096, 4, 4, 64, dtype="float32"), XLA),
    ),
    Case(
        "small",
        "small-bias-gelu",
        _product(512, 1024, 256, bias=True, activation="gelu", dtype="float32"),
        XLA,
    ),
]

_MODELS = {
    # heads, kv heads, head dim, window, width, MLP width
    "llama3-8b": (32, 8, 128, None, 4096, 14336),
    "qwen2.5-7b": (28, 4, 128, None, 3584, 18944),
    "qwen3-8b": (32, 8, 128, None, 4096, 12288),
    "gemma2-9b": (16, 8, 256, 4096, 3584, 14336),
    "gemma3-27b": (32, 16, 128, 1024, 5376, 21504),
    "gpt-oss-20b": (64, 8, 64, 128, 2880, 2880),
    "phi3-mini": (32, 32, 96, 2047, 3072, 8192),
    "falcon-7b": (71, 1, 64, None, 4544, 18176),
    "gpt2": (12, 12, 64, None, 768, 3072),
    "siglip": (16, 16, 72, None, 1152, 4304),
}


def _drawn_from_models() -> list[Case]:
    """For each model, attention in both passes and two products, at uneven token counts.

    Soft caps, sinks and experts are left out: stock JAX has no fast form of them to compare with.
    """
    draw, cases = random.Random(0), []
    for model, (heads, kv_heads, dim, window, width, mlp) in _MODELS.items():
        for backward in (False, True):
            batch, tokens = draw.randint(1, 4), draw.randint(700, 7000)
            seen = window if window and window < tokens else None
            call = _attention(batch, tokens, heads, kv_heads, dim, window=seen, causal=model != "siglip")
            name = f"{model}-attention-{batch}x{tokens}"
            case = Case("models", name, call, CUDNN)
            cases.append(_trained(case) if backward else case)
        sides = {"qkv": ((heads + 2 * kv_heads) * dim, width), "out": (width, heads * dim)}
        sides |= {"up": (mlp, width), "down": (width, mlp)}
        for layer in draw.sample(sorted(sides), 2):
            tokens = draw.randint(300, 12000)
            cases.append(Case("models", f"{model}-{layer}-{tokens}", _product(tokens, *sides[layer]), XLA))
    return cases


CASES = [*_ATTENTION, *_SERVING, *_MATMUL, *_EXPERTS, *_LOSS, *_SMALL, *_drawn_from_models()]

GROUPS = {
    "dense": "Dense attention",
    "variants": "Attention variants",
    "vision": "Video, short sequences and wide heads",
    "decode": "Decoding",
    "serving": "Serving",
    "plain": "Plain matmul",
    "fused": "Fused matmul",
    "shapes": "Experts, few rows and odd sides",
    "dtypes": "Other dtypes",
    "experts": "The mixture-of-experts layer",
    "loss": "The loss head",
    "models": "Model shapes at uneven token counts",
    "drawn": "Calls drawn with a seed",
    "small": "Small cases",
}


_AMPERE_BASELINES = {
    "dense": "fa2",
    **dict.fromkeys(("softcap-8k", "window-8k", "packed-8k"), "ours-xla"),
    "moe-up": "ours-dense",
}
"""By group or case. On Hopper the usual ones use wgmma, which the cards that "ampere" is for lack."""


def for_implementation(case: Case, implementation: str | None) -> Case:
    """The case, with the baseline that this implementation is held against."""
    peer = _AMPERE_BASELINES.get(case.group) or _AMPERE_BASELINES.get(case.name)
    if implementation != "ampere" or peer is None:
        return case
    others = tuple(name for name in (*case.baseline, *case.others) if name != peer)
    return dataclasses.replace(case, baseline=(peer,), others=others)


def custom(name: str, call: Workload) -> Case:
    """A user's own shape, beside the operation's usual library."""
    peers = [name for name, peer in registry.OPERATIONS[call.op].peers.items() if not peer.is_yardstick]
    return Case("custom", name, call, tuple(peers[:1]), tuple(peers[1:]))


def drawn_with(seed: int) -> list[Case]:
    """Each beside the fastest form that stock JAX has for it."""
    stock = {"attention": (*CUDNN, *XLA, "xla-by-hand")}
    numbered = enumerate(drawn.calls(seed))
    return [Case("drawn", f"drawn-{seed}-{i:03}", call, stock.get(call.op, XLA)) for i, call in numbered]


def _sets(case: Case) -> tuple[str, ...]:
    """The names that select it along with others."""
    if case.group == "drawn":
        return (case.name.rpartition("-")[0],)
    return (case.group,) if case.group in ("models", "small") else (case.group, case.call.op, "all")


def select(patterns: Sequence[str]) -> list[Case]:
    """By group, operation, "all", "drawn-SEED", or name with wildcards. ":training" keeps that pass."""
    chosen = []
    for pattern in patterns:
        name, _, pass_name = pattern.lower().partition(":")
        seed = re.match(r"drawn-(\d{1,9})(-|$)", name)
        matches = [
            case
            for case in (drawn_with(int(seed[1])) if seed else CASES)
            if (name in _sets(case) or fnmatch.fnmatchcase(case.name, name))
            and pass_name in ("", case.pass_name)
        ]
        if not matches:
            sets = list(dict.fromkeys(each for case in CASES for each in _sets(case)))
            close = difflib.get_close_matches(name, {*sets, *(case.name for case in CASES)}) or sets
            raise ValueError(f"No case matches {pattern!r}. Try {', '.join(close)}, or see --list.")
        chosen += matches
    return list(dict.fromkeys(chosen))
