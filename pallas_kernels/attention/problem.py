"""One pass of attention, in the canonical form that every kernel takes.

Main operands:
    query [batch, queries, heads, dim]; key and value [batch, keys, kv heads, dim or value dim].

Every option that is an array is a *side operand*: it has the rank of the scores, [batch, heads, queries,
keys], with size 1 wherever it is constant. So a backend reads them all in one way.
    bias                                  floating
    mask                                  bool
    query_lengths, key_lengths            int32 [batch, 1, 1, 1], within 0 and the axis's size
    query_offset                          int32 [batch, 1, 1, 1]
    query_segments, key_segments          int32 [batch, 1, queries, 1] and [batch, 1, 1, keys]
    sinks                                 float32 [1, heads, 1, 1]
    scale                                 float32 [1, 1, 1, 1], only if it is traced
    dropout_seed_0, dropout_seed_1        uint32 [batch, heads, 1, 1]
    the `operands` of a `Mod`             [batch, heads, 1, 1], followed by a table's own axes

The forward pass gives `out` and, on request, each row's statistics as float32 [batch, heads, queries]:
    log_sum    log(sum(exp(score - row_max))), sinks included; -inf where a row has neither key nor sink
    row_max    only with `has_unbounded_scores`, and zero otherwise. At -1e9 it would swallow `log_sum`.

The backward pass also takes those, `d_out` and perhaps `d_log_sum`. It gives `d_<name>` for the main operands
and for each name in `side_gradients`.
"""

import dataclasses
from typing import ClassVar, Self

import jax
import jax.numpy as jnp

from pallas_kernels.attention.mods import Mod
from pallas_kernels.dispatch.interface import Arrays, Problem, Specs

MAIN_OPERANDS = ("query", "key", "value")
STATISTICS = ("log_sum", "row_max")


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionProblem(Problem):
    operation: ClassVar[str] = "attention"

    scale: float | None
    """None if it is traced, and so an operand."""
    before: int | None = None
    """A query sees at most this many keys before its own position."""
    after: int | None = None
    """And at most this many after it: 0 is causal."""
    offset: int = 0
    """The position of query row 0, to which the operand `query_offset` adds."""
    soft_cap: float | None = None
    dropout_rate: float = 0.0
    score_mod: Mod | None = None
    mask_mod: Mod | None = None
    precision: str | None = None
    """Of float32 products, as `lax.dot_general` takes it. None for other dtypes."""
    reproducible: bool = False
    keeps_statistics: bool = False
    side_gradients: tuple[str, ...] = ()

    def has(self, operand: str) -> bool:
        return operand in self.inputs

    @property
    def dtype(self) -> jnp.dtype:
        return self.inputs["query"].dtype

    @property
    def batch(self) -> int:
        return self.inputs["query"].shape[0]

    @property
    def queries(self) -> int:
        return self.inputs["query"].shape[1]

    @property
    def heads(self) -> int:
        return self.inputs["query"].shape[2]

    @property
    def dim(self) -> int:
        return self.inputs["query"].shape[3]

    @property
    def keys(self) -> int:
        return self.inputs["key"].shape[1]

    @property
    def kv_heads(self) -> int:
        return self.inputs["key"].shape[2]

    @property
    def value_dim(self) -> int:
        return self.inputs["value"].shape[3]

    @property
    def group(self) -> int:
        """Query heads per key head."""
        return self.heads // self.kv_heads

    @property
    def is_backward(self) -> bool:
        return self.pass_name == "backward"

    @property
    def has_unbounded_scores(self) -> bool:
        """Whether a score may be -inf, or too large to survive a change of base."""
        return self.has("bias") or self.score_mod is not None

    @property
    def side_operands(self) -> Specs:
        others = (*MAIN_OPERANDS, *STATISTICS, "out", "d_out", "d_log_sum")
        return {name: spec for name, spec in self.operands if name not in others}

    @property
    def outputs(self) -> Specs:
        if self.is_backward:
            return {f"d_{name}": self.inputs[name] for name in (*MAIN_OPERANDS, *self.side_gradients)}
        out = jax.ShapeDtypeStruct((self.batch, self.queries, self.heads, self.value_dim), self.dtype)
        per_row = jax.ShapeDtypeStruct(
            (self.batch, self.heads, self.queries), jnp.promote_types(self.dtype, jnp.float32)
        )
        statistics = STATISTICS[: 1 + self.has_unbounded_scores] if self.keeps_statistics else ()
        return {"out": out, **dict.fromkeys(statistics, per_row)}

    def axes(self, name: str) -> tuple[str | None, ...]:
        name = name.removeprefix("d_")
        if name in (*MAIN_OPERANDS, "out"):
            return ("batch", None, "heads", None)
        rank = 3 if name in STATISTICS else self.inputs[name].ndim
        return ("batch", "heads", *[None] * (rank - 2))

    @property
    def flops(self) -> float:
        raise NotImplementedError

    def signature(self) -> dict[str, int | str | bool]:
        raise NotImplementedError

    def bucketed(self) -> Self:
        raise NotImplementedError

    def sample(self, key: jax.Array) -> Arrays:
        raise NotImplementedError

    def error(self, inputs: Arrays, outputs: Arrays) -> float:
        raise NotImplementedError
