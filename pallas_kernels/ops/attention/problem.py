"""One pass of attention, in the canonical form that every kernel takes.

Main operands:
    query [batch, queries, heads, dim]; key and value [batch, keys, kv heads, dim or value dim].

Every option that is an array is an *auxiliary operand*: it has the rank of the scores, [batch, heads,
queries, keys], with size 1 wherever it is constant. So a backend reads them all in one way.
    bias                                  floating
    mask                                  bool
    query_lengths, key_lengths            int32 [batch, 1, 1, 1], within 0 and the axis's size
    query_offset                          int32 [batch, 1, 1, 1]
    query_segments, key_segments          int32 [batch, 1, queries, 1] and [batch, 1, 1, keys]
    sinks                                 float32 [1, heads, 1, 1]
    scale                                 float32 [1, 1, 1, 1], only if it is traced
    dropout_seed_0, dropout_seed_1        uint32 [batch, heads, 1, 1]
    the `operands` of a `Mod`             [batch, heads, 1, 1], followed by a table's own axes
Under `vmap`, sinks and the scale may also vary with the batch, and the scale with the key head.

The forward pass gives `out` and, on request, each row's statistics as float32 [batch, heads, queries]:
    row_max    its highest score, in multiples of `scores.unit`. Added to `log_sum` it could swallow it.
    log_sum    log(sum(exp(score - row_max))), sinks included; `NO_WEIGHTS` in a row with neither key nor sink
For gradients it also gives `out_error`, in bfloat16: what rounding added to `out`, unless that is negligible.

The backward pass also takes those, `d_out` and perhaps `d_log_sum`. It gives `d_<name>` for the main operands
and for each name in `auxiliary_gradients`.
"""

import dataclasses
from collections.abc import Iterable
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.core.precision import sum_dtype
from pallas_kernels.core.problem import Pass, PassName, Problem, Specs, bucket
from pallas_kernels.ops.attention.mods import Mod

MAIN_OPERANDS = ("query", "key", "value")
STATISTICS = ("log_sum", "row_max")
OUTPUT = ("out", "out_error")
NO_WEIGHTS = float(np.finfo(np.float32).min)
"""In place of -inf, which `jax.debug_infs` would report."""
FEW_QUERIES = 16
"""Of a sequence. Up to so many, attention is decoding: it is bound by reading the keys and values."""
WIDEST_FUSED_HEAD = 256
"""The head dim up to which a tile's output fits in registers."""
_USUAL_BATCH, _USUAL_QUERIES, _USUAL_KEYS = 8, 2048, 4096
_SAME_FOR_ALL_HEADS = ("query_lengths", "key_lengths", "query_offset", "query_segments", "key_segments")
"""Kernels count on that, so `vmap` must not fold an axis of these into the heads."""


class AttentionPass(PassName):
    """The entries of a user's `config`."""

    FORWARD = Pass.FORWARD.value
    BACKWARD = Pass.BACKWARD.value
    TANGENT = "tangent"


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionProblem(Problem):
    operation: ClassVar[str] = "attention"
    passes: ClassVar[type[PassName]] = AttentionPass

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
    """Of float32 products: "default", "high", "highest" or a `DotAlgorithmPreset`'s name. Otherwise None."""
    reproducible: bool = False
    forward_mode: bool = False
    """Whether JAX differentiates the call by way of its tangent."""
    keeps_statistics: bool = False
    """Whether the caller reads them, so that they must be as accurate as float32 allows."""
    for_gradients: bool = False
    """Whether a backward pass follows this forward pass."""
    later_gradients: tuple[str, ...] = ()
    """That backward pass's `auxiliary_gradients`."""
    has_all_keys: bool = True
    """False where the softmax goes on over keys that another call has, as in ring attention."""
    auxiliary_gradients: tuple[str, ...] = ()

    @property
    def dtype(self) -> jnp.dtype:
        return self.inputs["query"].dtype

    @property
    def score_dtype(self) -> jnp.dtype:
        return sum_dtype(self.dtype)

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
        return self.pass_name is Pass.BACKWARD

    @property
    def has_unbounded_scores(self) -> bool:
        """Whether a score may be -inf where no mask hides it, or too large to survive a change of base."""
        return self.has("bias") or self.score_mod is not None

    @property
    def auxiliary_operands(self) -> Specs:
        others = (*MAIN_OPERANDS, *STATISTICS, *OUTPUT, "d_out", "d_log_sum")
        return {name: spec for name, spec in self.operands if name not in others}

    @property
    def outputs(self) -> Specs:
        if self.is_backward:
            return {f"d_{name}": self.inputs[name] for name in (*MAIN_OPERANDS, *self.auxiliary_gradients)}
        out = jax.ShapeDtypeStruct((self.batch, self.queries, self.heads, self.value_dim), self.dtype)
        per_row = jax.ShapeDtypeStruct((self.batch, self.heads, self.queries), self.score_dtype)
        statistics = STATISTICS if self.keeps_statistics or self.for_gradients else ()
        has_error = self.for_gradients and self.dtype != jnp.float64 and self.precision != "highest"
        error = {"out_error": out.update(dtype=jnp.bfloat16)} if has_error else {}
        return {"out": out, **error, **dict.fromkeys(statistics, per_row)}

    def axes(self, name: str) -> tuple[str | None, ...]:
        name = name.removeprefix("d_")
        if name in (*MAIN_OPERANDS, *OUTPUT):
            return ("batch", None, "heads", None)
        rank = 3 if name in STATISTICS else self.inputs[name].ndim
        return ("batch", None if name in _SAME_FOR_ALL_HEADS else "heads", *[None] * (rank - 2))

    def broadcasts(self, name: str) -> bool:
        return name in self.auxiliary_operands

    @property
    def is_consistent(self) -> bool:
        return self.inputs["key"].shape[:3] == self.inputs["value"].shape[:3]

    def forward_pass(self) -> Self:
        """The pass that gives this one its output and statistics."""
        inputs = {name: self.inputs[name] for name in (*MAIN_OPERANDS, *self.auxiliary_operands)}
        score_mod = self.score_mod and self.score_mod.in_training
        forward = dataclasses.replace(
            self, pass_name=Pass.FORWARD, for_gradients=True, auxiliary_gradients=(), score_mod=score_mod
        )
        return forward.with_operands(inputs)

    def backward_pass(self, differentiated: Iterable[str] = ()) -> Self:
        """The pass after this one, with the gradients of the auxiliary operands among `differentiated`."""
        forward = self.forward_pass()
        floats = {
            name for name, x in self.auxiliary_operands.items() if jnp.issubdtype(x.dtype, jnp.floating)
        }
        backward = dataclasses.replace(
            forward,
            pass_name=Pass.BACKWARD,
            keeps_statistics=False,
            for_gradients=False,
            later_gradients=(),
            auxiliary_gradients=tuple(sorted(floats.intersection(differentiated))),
        )
        return backward.with_operands({**forward.inputs, **forward.outputs, "d_out": forward.outputs["out"]})

    @property
    def is_paired(self) -> bool:
        return self.for_gradients or self.is_backward

    @property
    def leading_pass(self) -> Self | None:
        """The backward pass subtracts `row_max` from its own scores. At 1e6, a last bit is 6% of a weight."""
        return self.backward_pass(self.later_gradients) if self.for_gradients else None

    @property
    def needs_x64(self) -> bool:
        return super().needs_x64 or (self.score_mod is not None and self.score_mod.is_wide)

    @property
    def is_reproducible(self) -> bool:
        return self.reproducible

    def as_ranked(self) -> Self:
        """What a cost model is to see. Where the bits are fixed, that has one size for every batch."""
        if not self.has_fixed_bits or self.is_symbolic:
            return self
        queries = self.queries if self.queries <= FEW_QUERIES else _USUAL_QUERIES
        shapes: dict[str, tuple[int, ...]] = {"query": (_USUAL_BATCH, queries, self.heads, self.dim)}
        shapes |= {
            name: (_USUAL_BATCH, _USUAL_KEYS, *self.inputs[name].shape[2:]) for name in ("key", "value")
        }
        for name, spec in self.auxiliary_operands.items():
            _, heads, rows, columns, *table = spec.shape
            shapes[name] = (1, heads, queries if rows > 1 else 1, _USUAL_KEYS if columns > 1 else 1, *table)
        resized = self.with_operands({name: spec.update(shape=shapes[name]) for name, spec in self.operands})
        return dataclasses.replace(resized, offset=_USUAL_KEYS - queries if self.offset else 0)

    @property
    def flops(self) -> float:
        position = self.offset + np.arange(self.queries, dtype=np.int64)
        if self.has("query_offset"):  # Usually, the queries are the last tokens.
            position += max(self.keys - self.queries, 0)
        first = np.zeros_like(position) if self.before is None else np.maximum(position - self.before, 0)
        stop = self.keys if self.after is None else np.minimum(position + self.after + 1, self.keys)
        scores = self.batch * self.heads * float(np.maximum(stop - first, 0).sum())
        return scores * 2 * (self.dim + self.value_dim) * (2.5 if self.is_backward else 1)

    def signature(self) -> dict[str, int | str | bool]:
        sizes = ("batch", "queries", "keys", "heads", "kv_heads", "dim", "value_dim")
        signature = {"dtype": self.dtype.name, **{name: getattr(self, name) for name in sizes}}
        if (self.before, self.after) == (None, 0):
            signature["causal"] = True
        elif (self.before, self.after) != (None, None):
            signature["window"] = f"{self.before},{self.after}"
        options = {
            "offset": self.offset,
            "soft_cap": self.soft_cap is not None,
            "dropout": self.dropout_rate > 0,
            "score_mod": self.score_mod and self.score_mod.digest,
            "mask_mod": self.mask_mod and self.mask_mod.digest,
            "bias": self.has("bias") and f"{self.inputs['bias'].dtype.name}[{self._axes_of('bias')}]",
            "mask": self.has("mask") and f"[{self._axes_of('mask')}]",
            "segments": self.has("query_segments"),
            **{name: self.has(name) for name in ("query_lengths", "key_lengths", "query_offset", "sinks")},
            "precision": self.precision != "default" and self.precision,
            "reproducible": self.reproducible,
            "gradients": ",".join(self.auxiliary_gradients),
        }
        return signature | {name: value for name, value in options.items() if value}

    def _axes_of(self, name: str) -> str:
        """Such as "1hqk": the axes along which an auxiliary operand varies."""
        return "".join(
            axis if size > 1 else "1" for axis, size in zip("bhqk", self.inputs[name].shape, strict=True)
        )

    @property
    def token_counts(self) -> tuple[str, ...]:
        return "batch", "queries", "keys", "offset"

    def bucketed(self) -> Self:
        operands = {}
        for name, spec in self.operands:
            is_main = name.removeprefix("d_") in (*MAIN_OPERANDS, *OUTPUT)
            counts_tokens = (0, 1) if is_main else (0, 2, 3)
            shape = [bucket(size) if axis in counts_tokens else size for axis, size in enumerate(spec.shape)]
            operands[name] = jax.ShapeDtypeStruct(shape, spec.dtype)
        offset = bucket(self.offset) if self.offset >= 0 else -bucket(-self.offset)
        if self.offset and self.offset == self.keys - self.queries:
            offset = bucket(self.keys) - bucket(self.queries)
        return dataclasses.replace(self.with_operands(operands), offset=offset)
