"""Attention of a mixed batch over a paged cache.

The query and the output are [1, tokens, heads, dim], and the statistics [1, heads, tokens]. Otherwise it is a
`CachedAttention` in which a sequence may have all the `queries`, with `query_lengths` and `query_offset`, and
    query_starts    int32 [batch, 1, 1, 1]: each sequence's first row. Sequences lie in order and in range.
    mask            bool [1, heads, tokens, tokens], among the rows. A query sees all earlier keys.
"""

import dataclasses
from typing import ClassVar, Self

import jax

from pallas_kernels.core.problem import Specs, bucket
from pallas_kernels.ops.attention import cache


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixedAttention(cache.CachedAttention):
    operation: ClassVar[str] = "mixed_attention"

    @property
    def batch(self) -> int:
        return self.inputs["query_starts"].shape[0]

    @property
    def outputs(self) -> Specs:
        return {name: spec.update(shape=(1, *spec.shape[1:])) for name, spec in super().outputs.items()}

    def axes(self, name: str) -> tuple[str | None, ...]:
        """Only the running program knows which rows are a sequence's, so the batch cannot be split."""
        labels = (None,) * 4 if name == "query_starts" else super().axes(name)
        return tuple(None if label == "batch" else label for label in labels)

    @property
    def flops(self) -> float:
        """As if each token saw all that it could."""
        seen = self.keys if self.before is None else min(self.before + 1, self.keys)
        return 2.0 * self.queries * self.heads * seen * (self.dim + self.value_dim)

    def bucketed(self) -> Self:
        batch, tokens = bucket(self.batch), bucket(self.queries)
        operands = {}
        for name, spec in cache.plain(self).operands:
            sequences = batch if spec.shape[0] == self.batch else 1
            if name == "query":
                shape = (1, tokens, *spec.shape[2:])
            elif name in cache.CACHED:
                shape = (batch, bucket(self.keys), *spec.shape[2:])
            elif name == "mask":
                shape = (*spec.shape[:2], *(tokens if size > 1 else 1 for size in spec.shape[2:]))
            else:
                shape = (sequences, *spec.shape[1:])
            operands[name] = jax.ShapeDtypeStruct(shape, spec.dtype)
        return self._resized(cache.plain(self).with_operands(operands))
