"""The tiles of both kernels, and their launch. A tile is one or two key heads and a split of the queries."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.backends.mosaic.common.indexing import Index, Ref, divide
from pallas_kernels.backends.mosaic.common.launch import launch
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.problem import Arrays, Specs
from pallas_kernels.ops.attention.backward import sum_splits
from pallas_kernels.ops.attention.few_keys import FewKeysConfig, Steps
from pallas_kernels.ops.attention.hopper.backward.plan import CONSUMERS
from pallas_kernels.ops.attention.hopper.schedule import in_rotation
from pallas_kernels.ops.attention.problem import AttentionProblem


class Work(NamedTuple):
    """A block's `number`th tile."""

    number: jax.Array
    first_head: jax.Array
    """Among the key heads of all batch elements."""
    split: jax.Array


@dataclasses.dataclass(frozen=True)
class Tiling:
    problem: AttentionProblem
    config: FewKeysConfig
    steps: Steps
    heads_per_tile: int
    cores: int

    @property
    def key_heads(self) -> int:
        return self.problem.batch * self.problem.kv_heads

    @property
    def count(self) -> int:
        return pl.cdiv(self.key_heads, self.heads_per_tile) * self.config.query_splits

    @property
    def blocks(self) -> int:
        return min(self.cores, self.count)

    def each_tile[C](self, body: Callable[[Work, C], C], carry: C) -> tuple[jax.Array, C]:
        """Also returns the count of this block's tiles."""

        def tile(number: jax.Array, index: jax.Array, carry: C) -> C:
            heads, split = divide(index, self.config.query_splits)
            return body(Work(number, heads * self.heads_per_tile, split), carry)

        return in_rotation(self.count, self.blocks, tile, carry)

    def each_step[C](self, work: Work, body: Callable[[jax.Array, C], C], carry: C) -> C:
        return lax.fori_loop(*self.steps.bounds(self.config, work.split), body, carry)

    def key_head(self, work: Work, member: Index = 0) -> tuple[jax.Array, jax.Array]:
        """The batch element and key head of one of a tile's heads. One past the last repeats it."""
        return divide(jnp.minimum(work.first_head + member, self.key_heads - 1), self.problem.kv_heads)

    def gradient_head(self, work: Work, key_head: jax.Array) -> jax.Array:
        """In dK and dV, where each split has its own."""
        return key_head * self.config.query_splits + work.split

    def launch(
        self,
        body: Callable[[dict[str, Ref], Any], None],
        arrays: Arrays,
        scratch: Any,
        *,
        name: str,
        chip: Chip,
        sums: Specs | None = None,
    ) -> dict[str, jax.Array]:
        """Returns the main operands' gradients, and the `sums`."""
        problem, query = self.problem, arrays["query"]
        shape = problem.batch, problem.keys, problem.kv_heads * self.config.query_splits, query.shape[3]
        stored = dict.fromkeys(("d_key", "d_value"), jax.ShapeDtypeStruct(shape, problem.dtype))
        found = launch(
            body,
            arrays,
            {"d_query": jax.ShapeDtypeStruct(query.shape, problem.dtype), **stored},
            scratch,
            name=name,
            chip=chip,
            blocks=self.blocks,
            warpgroups=CONSUMERS + 1,
            sums=sums,
        )
        found |= {x: sum_splits(found[x], problem.outputs[x].shape).astype(problem.dtype) for x in stored}
        return found | {"d_query": found["d_query"][..., : problem.dim]}
