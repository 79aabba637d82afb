"""Heads too wide for a flash kernel's registers: blocks of scores pass through memory between matmul kernels.

Past a head dim of 256, a score's products take longer than its trip through memory. One block of scores
exists at a time.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.backends.mosaic.ampere import AMPERE
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.kernel import Kernel, Priority
from pallas_kernels.core.problem import Arrays
from pallas_kernels.dispatch import registry
from pallas_kernels.ops.attention import lookups, scores, softmax
from pallas_kernels.ops.attention.backward import centres_keys, key_centre, postprocess, preprocess
from pallas_kernels.ops.attention.problem import (
    FEW_QUERIES,
    MAIN_OPERANDS,
    WIDEST_FUSED_HEAD,
    AttentionProblem,
)
from pallas_kernels.ops.attention.xla.forward import attend_rows, batch_invariant
from pallas_kernels.ops.attention.xla.kernel import ranked
from pallas_kernels.ops.attention.xla.tiling import Block, Config, Tiling, add_at, take_row
from pallas_kernels.ops.matmul.problem import MatmulProblem, plain_product

_BLOCKS = (256, 512, 1024, 2048, 4096)
_TILE = 128
"""Blocks start at whole tiles of the kernels."""
_MOST_SCORES = 2**26
"""Of a block. The backward pass holds up to 12 bytes for each."""


class KernelTiling(Tiling):
    narrows = True

    def __init__(
        self, matmul: Kernel, chip: Chip, config: Config, problem: AttentionProblem, inputs: Arrays
    ) -> None:
        super().__init__(problem, config, inputs, multiple=_TILE)
        self.problem = problem  # JAX does not differentiate through these blocks, so the mods stay as traced.
        self._matmul, self.chip = matmul, chip

    def multiply(
        self,
        lhs: jax.Array,
        rhs: jax.Array,
        summed: tuple[int, int],
        total: jax.Array | None = None,
        final_scale: float | None = None,
    ) -> jax.Array:
        """With a `final_scale`, the result is multiplied by it and rounded to the operands' dtype."""
        inputs = {
            name: x.astype(self.problem.dtype).reshape(-1, *x.shape[2:])
            for name, x in (("lhs", lhs), ("rhs", rhs))
        }
        inputs |= {} if total is None else {"residual": total.reshape(-1, *total.shape[2:])}
        left, right = (("k", own) if at == 2 else (own, "k") for at, own in zip(summed, "mn", strict=True))
        product = plain_product(inputs, left, right, ("m", "n"), precision=None)
        product = product if final_scale is None else product.scaled_and_rounded(final_scale)
        out = self._matmul.run(product, self._config(product), self.chip, inputs)["out"]
        return out.reshape(*lhs.shape[:2], *out.shape[1:])

    def _config(self, product: MatmulProblem) -> object:
        """Without split-K, both passes get the same bits of a score."""
        return next(x for x in self._matmul.configs(product, self.chip) if x.splits == 1)

    @property
    def finishes_keys(self) -> bool:
        """Whether a block has the only term of its keys' gradients, which then need no float32 sums."""
        return self.rows == 1 and self.problem.scale is not None

    def over_queries(self, by_key: jax.Array, rows: jax.Array, scale: float = 1.0) -> jax.Array:
        """The transpose of a block, times a row for each of its queries. It is scaled if it is finished."""
        final_scale = scale if self.finishes_keys else None
        return self.multiply(self.grouped(by_key), self.grouped(rows), (2, 2), final_scale=final_scale)


class Recomputed(NamedTuple):
    """Of a block of scores."""

    weights: jax.Array
    """After dropout."""
    d_dots: jax.Array
    d_bias: jax.Array | None


class WideAttention(Kernel[AttentionProblem, Config]):
    def priority(self, problem: AttentionProblem, chip: Chip) -> Priority | None:
        is_wide = max(problem.dim, problem.value_dim) > WIDEST_FUSED_HEAD
        return Priority.NATIVE if is_wide else None

    def refusal(self, problem: AttentionProblem, chip: Chip) -> str | None:
        past = f"past head dim {WIDEST_FUSED_HEAD}"
        if problem.queries <= FEW_QUERIES:
            return f"{past} it takes more than {FEW_QUERIES} queries, not {problem.queries}"
        if problem.dtype not in (jnp.bfloat16, jnp.float16):
            return f"{past} it takes bfloat16 and float16, not {problem.dtype}"
        if lookups.learned(problem) or (problem.score_mod and not problem.score_mod.in_kernel):
            return f"{past} it takes no score_mod with tables or learned values"
        return None

    def configs(self, problem: AttentionProblem, chip: Chip) -> list[Config]:
        configs = ranked(problem, chip, _BLOCKS, _MOST_SCORES)
        longest = not problem.has_fixed_bits and softmax.keys_between_promotions(problem)
        return [config for config in configs if not longest or config.block_k <= longest]

    def run(self, problem: AttentionProblem, config: Config, chip: Chip, inputs: Arrays) -> Arrays:
        tiling = functools.partial(KernelTiling, registry.kernels("matmul", self.backend)[0], chip, config)
        if problem.is_backward:
            return _backward(tiling(problem, inputs), self.recomputer)
        return batch_invariant(lambda part, own: attend_rows(tiling(part, own)), problem, inputs)

    def recomputer(self, tiling: KernelTiling, rows: Arrays) -> Callable[[Block], Recomputed]:
        """`rows` are those of `preprocess`. Here each block has its own part of them."""
        return functools.partial(_recompute, tiling)


class AmpereWide(WideAttention):
    name = "ampere/Wide"
    backend = AMPERE


ON_AMPERE = AmpereWide()


def _backward(
    tiling: KernelTiling, recomputer: Callable[[KernelTiling, Arrays], Callable[[Block], Recomputed]]
) -> Arrays:
    problem, inputs = tiling.problem, tiling.inputs
    rows = preprocess(problem, inputs)
    arrays = {name: inputs[name] for name in (*MAIN_OPERANDS, *problem.auxiliary_operands)}
    arrays |= {name: x if name == "row_max" else x[..., None] for name, x in rows.items()}
    cut = tiling.cut(arrays) | {"d_out": tiling.cut({"out": inputs["d_out"]})["out"]}
    if centres_keys(problem):
        cut["key_centre"] = key_centre(problem, inputs)[None, None, :, :, None]
    (counts, column), recompute = tiling.visits(), recomputer(tiling, rows)

    def add_row(sums: Arrays, row: jax.Array) -> tuple[Arrays, Arrays]:
        own = take_row(cut, row)

        def add_block(visit: jax.Array, both: tuple[Arrays, jax.Array]) -> tuple[Arrays, jax.Array]:
            (sums, d_query), at = both, column(row, visit)
            block = tiling.block(own, row, at)
            terms = _gradients(tiling, block, recompute(block), d_query)
            return add_at(sums, row, at, terms), terms["query"]

        sums, d_query = lax.fori_loop(0, counts[row], add_block, (sums, tiling.per_row(problem.dim)))
        dtype = jnp.float32 if problem.scale is None else problem.dtype
        return sums, {"out": (d_query * scores.late_scale(problem)).astype(dtype)}

    names = ("key", "value", *{"bias"}.intersection(problem.auxiliary_gradients))
    finished = ("key", "value") if tiling.finishes_keys else ()
    zeros = {x: jnp.zeros(inputs[x].shape, problem.dtype if x in finished else jnp.float32) for x in names}
    nothing: Arrays = tiling.cut(zeros)
    sums, by_row = lax.scan(add_row, nothing, lax.iota(jnp.int32, tiling.rows))
    (sums,) = jax.linear_transpose(tiling.cut, zeros)(sums)
    sums["query"] = tiling.join(by_row)["out"]
    if not finished:
        sums["key"] *= scores.late_scale(problem)
    return postprocess(problem, inputs, rows, {f"d_{name}": x for name, x in sums.items()})


def _recompute(tiling: KernelTiling, block: Block) -> Recomputed:
    problem, (query, key, value, d_out) = tiling.problem, map(block.read, (*MAIN_OPERANDS, "d_out"))
    scored = scores.from_dots(problem, block, tiling.dots(query, key), partial=True)
    weights = scores.probabilities(problem, scored.values - block.read("row_max"), block.read("log2_sum"))
    d_weights = tiling.dots(d_out, value)
    d_bias, d_dots = scores.gradients(problem, block, scored, weights, d_weights, block.read("delta"))
    return Recomputed(scores.after_dropout(problem, block, weights), d_dots, d_bias)


def _gradients(tiling: KernelTiling, block: Block, found: Recomputed, d_query: jax.Array) -> Arrays:
    """One block's terms. That of the queries is added to `d_query`."""
    key = block.read("key") - block.read("key_centre") if centres_keys(tiling.problem) else block.read("key")
    total = tiling.multiply(tiling.grouped(found.d_dots), key, (3, 2), tiling.grouped(d_query))
    terms = {
        "query": total.reshape(d_query.shape),
        "key": tiling.over_queries(found.d_dots, block.read("query"), scores.late_scale(tiling.problem)),
        "value": tiling.over_queries(found.weights, block.read("d_out")),
    }
    if found.d_bias is not None and "bias" in tiling.problem.auxiliary_gradients:
        shared = [axis for axis, size in enumerate(block.read("bias").shape) if size == 1]
        terms["bias"] = found.d_bias.sum(shared, keepdims=True)
    return terms
