"""Writes the table of refused options in docs/hardware.md, by asking the kernels.

python -m scripts.options_table
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import pallas_kernels as pk
from benchmarks.generate import BLOCK
from pallas_kernels.core.chip import named
from pallas_kernels.core.problem import Problem
from pallas_kernels.dispatch.choice import eligible
from pallas_kernels.dispatch.recording import record

PAGE = Path(__file__).parents[1] / "docs/hardware.md"
CHIPS = {"hopper": "H100", "ampere": "L4", "triton": "L4", "tpu": "TPU v6e", "cudnn": "A100", "xla": "CPU"}

type Example = Callable[[], list[Problem]]


def array(*shape: int, dtype: Any = jnp.bfloat16) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def ints(*shape: int) -> jax.ShapeDtypeStruct:
    return array(*shape, dtype=jnp.int32)


def example(function: Callable[..., Any], *, trains: bool = True, **arguments: Any) -> Example:
    """The problems of one call, and of its gradients by every floating array among `arguments`."""

    def step(arguments: dict[str, Any]) -> Any:
        arrays = {name: x for name, x in arguments.items() if trains and isinstance(x, jax.Array)}
        trained = {name: x for name, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.floating)}
        if not trained:
            return function(**arguments)
        results, pull_back = jax.vjp(lambda trained: function(**arguments | trained), trained)
        return results, pull_back(results)

    return lambda: [choice.problem for choice in record(step, arguments)]


def attention(dim: int = 64, value_dim: int = 0, dtype: Any = jnp.bfloat16, **options: Any) -> Example:
    query, key = (array(2, 256, heads, dim, dtype=dtype) for heads in (4, 2))
    value = array(2, 256, 2, value_dim or dim, dtype=dtype)
    return example(pk.flash_attention, query=query, key=key, value=value, **options)


def decoding(pages: Any, **options: Any) -> Example:
    usual = {"query": array(2, 1, 4, pages.shape[-1]), "value_pages": pages, "page_table": ints(2, 8)}
    return example(
        pk.paged_attention, trains=False, key_pages=pages, key_value_seq_lengths=ints(2), **usual | options
    )


def quantized(dtype: Any, block: tuple[int | None, ...], *shape: int) -> pk.Quantized:
    return jax.eval_shape(lambda x: pk.quantize(x, dtype, block), array(*shape))


def matmul(dtype: Any = jnp.bfloat16, **options: Any) -> Example:
    factors = dict.fromkeys("ab", array(256, 256, dtype=dtype))
    return example(pk.matmul, **factors | options)


def by_distance(score: jax.Array, batch: jax.Array, head: jax.Array, *positions: jax.Array) -> jax.Array:
    return score + jnp.arange(256.0)[abs(positions[0] - positions[1])]


def examples() -> dict[str, dict[str, Example]]:
    square = array(256, 256)
    return {
        "Attention": {
            "bfloat16, causal, grouped heads": attention(is_causal=True),
            "float16": attention(dtype=jnp.float16),
            "float32": attention(dtype=jnp.float32),
            'float32 at `"highest"`': attention(dtype=jnp.float32, precision="highest"),
            "head dim 256": attention(256),
            "head dim 512": attention(512),
            "keys of 192, values of 128": attention(192, 128),
            "causal window": attention(local_window_size=(63, 0)),
            "window on both sides": attention(local_window_size=(63, 63)),
            "lengths": attention(query_seq_lengths=ints(2), key_value_seq_lengths=ints(2)),
            "`query_offset`": attention(is_causal=True, query_offset=ints(2)),
            "`segment_ids`": attention(segment_ids=ints(2, 256)),
            "`mask`": attention(mask=array(256, 256, dtype=bool)),
            "`bias`": attention(bias=square),
            "`logits_soft_cap`": attention(logits_soft_cap=30.0),
            "`sinks`": attention(sinks=array(4)),
            "traced `scale`": attention(scale=array(dtype=jnp.float32)),
            "dropout": attention(dropout_rate=0.1, dropout_rng=array(2, dtype=jnp.uint32)),
            "`score_mod`": attention(
                score_mod=lambda score, b, h, query, key: jnp.where(query > key, score, 0)
            ),
            "`score_mod` with a table": attention(score_mod=by_distance),
            "`mask_mod`": attention(mask_mod=lambda b, h, query, key: query // 16 >= key // 16),
            "`return_residual`": attention(return_residual=True),
            "`reproducible`": attention(reproducible=True),
            "paged cache": decoding(array(16, 64, 2, 64)),
            "mixed batch": decoding(array(16, 64, 2, 64), query=array(256, 4, 64), query_starts=ints(3)),
            "latent cache of 576": decoding(array(16, 64, 1, 576), value_pages=None, value_dim=512),
            "int8 cache": decoding(quantized(jnp.int8, (1, 1, 1, None), 16, 64, 2, 64)),
            "int4 cache": decoding(quantized(jnp.int4, (1, 1, 1, None), 16, 64, 2, 64)),
        },
        "Products": {
            "bfloat16": matmul(),
            "float16": matmul(jnp.float16),
            "float32": matmul(jnp.float32),
            'float32 at `"highest"`': matmul(jnp.float32, precision="highest"),
            "bias, activation, residual": matmul(bias=array(256), activation=jax.nn.gelu, residual=square),
            "`gated_matmul`": example(pk.gated_matmul, x=square, w_gate=square, w_up=square),
            "`ragged_dot`": example(pk.ragged_dot, lhs=square, rhs=array(4, 256, 256), group_sizes=ints(4)),
            "`expert_mlp`": example(
                pk.expert_mlp,
                x=square,
                experts=ints(256, 2),
                weights=array(256, 2),
                **dict.fromkeys(("w_gate", "w_up", "w_down"), array(4, 256, 256)),
            ),
            "int8 weights": matmul(b=quantized(jnp.int8, (None, 1), 256, 256)),
            "FP8 weights in blocks": matmul(b=quantized(jnp.float8_e4m3fn, (128, 128), 256, 256)),
            "int4 weights": matmul(b=quantized(jnp.int4, (128, 1), 256, 256)),
            "uint4 weights with zero points": matmul(b=quantized(jnp.uint4, (128, 1), 256, 256)),
        },
    }


def refused_passes(problems: list[Problem], implementation: str) -> set[str]:
    chip = named(CHIPS[implementation])
    return {problem.pass_name for problem in problems if not eligible(problem, chip, implementation)}


def cell(options: dict[str, list[Problem]], implementation: str) -> str:
    refused = {option: refused_passes(problems, implementation) for option, problems in options.items()}
    if all("forward" in passes for passes in refused.values()):
        return "All"
    wholly = [option for option, passes in refused.items() if "forward" in passes]
    gradients = [option for option, passes in refused.items() if passes and option not in wholly]
    return "; ".join([*wholly, *(f"gradients with {option}" for option in gradients)]) or "None"


def page() -> str:
    """What the page should hold."""
    sections = {
        title: {option: make() for option, make in rows.items()} for title, rows in examples().items()
    }
    lines = [["Refuses", *sections], ["---"] * (1 + len(sections))]
    for name, chip in CHIPS.items():
        lines.append([f'`"{name}"` on {chip}', *(cell(options, name) for options in sections.values())])
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return BLOCK.sub(lambda match: match[1] + table + match[3], PAGE.read_text(encoding="utf-8"))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
