"""The call of `flash_attention` that stands for matched attention, rows without keys included."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.analysis.accelerate.match import Options, Recipe
from pallas_kernels.analysis.matching.axes import Layout
from pallas_kernels.analysis.matching.conditions import KEY, LARGEST_OFFSET, QUERY, all_of, operands_of
from pallas_kernels.analysis.matching.expressions import Expression, evaluate
from pallas_kernels.analysis.matching.visibility import Visibility
from pallas_kernels.core.kernel import Priority
from pallas_kernels.core.precision import sum_dtype
from pallas_kernels.ops.attention.api import flash_attention

type EmptyRows = Literal["zero", "mean", "nan"] | None
"""What the original gives for a row that sees no key, or None if that needs no care."""

FEWEST_KEYS = 128
"""With fewer, most of a kernel's block of scores is padding."""
WIDEST_HEAD = 256
"""No wider one has been timed."""
FILL_SPACING = 32
"""A fill hides a score if floats of its size are this far apart. Real scores are never that coarse."""
_HIDDEN = 2.0**126
"""In a bias, it marks a score that the mask replaces."""
_ENLARGED = 2.0**16
_LOWEST_ENLARGED = -(2.0**120)
"""An enlarged bias stays finite, and above a dtype's lowest number."""


@dataclasses.dataclass(frozen=True)
class Masking:
    condition: Expression
    visibility: Visibility
    empty_rows: EmptyRows
    fill: float | None = None
    """Set if hidden scores may have weight. They are then set to this, as the original sets them."""
    fill_hides: bool = False
    """Whether `fill` is below every meaningful score."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flash(Recipe):
    kind = "attention"
    judges_gradient = True

    main: tuple[Layout, Layout, Layout]
    auxiliary: tuple[tuple[int, Layout], ...]
    """The other operands by their numbers, laid out to broadcast to [*batch, heads, queries, keys]."""
    result: Layout
    dtype: np.dtype
    result_dtype: np.dtype
    precision: Any
    scale: float
    traced_factors: tuple[tuple[int, int], ...]
    soft_cap: float | None
    biases: tuple[tuple[int, float], ...]
    narrow_dtype: np.dtype | None
    """Of the original's scores, if they have 16 bits once the biases are added."""
    masking: Masking
    was_fused: bool = False
    """Whether the original is cuDNN's kernel."""

    @property
    def least_priority(self) -> Priority:
        return Priority.NATIVE if self.was_fused else Priority.PORTABLE

    def size_objection(self) -> str | None:
        keys, widest = self.main[1].shape[-3], max(layout.shape[-1] for layout in self.main)
        query, key, value = self.main
        rows = query.shape[-3] * query.shape[-2] // key.shape[-2]
        if rows < widest and any(math.prod(x.split) < math.prod(x.shape) for x in (key, value)):
            return "its keys or values would be copied for each few queries"
        if widest > WIDEST_HEAD:
            return f"its head dim is {widest}, and kernels are used up to {WIDEST_HEAD}"
        return f"it has {keys} keys, and kernels are used from {FEWEST_KEYS}" if keys < FEWEST_KEYS else None

    def describe(self) -> str:
        query, key, _ = (list(layout.shape) for layout in self.main)
        parts = ["a soft cap"] * (self.soft_cap is not None) + ["a bias"] * bool(self.biases)
        parts += (
            self.masking.visibility.describe() if self.masking.fill is None else ["a mask that fills scores"]
        )
        return ", ".join([f"query {self.dtype}{query}", f"key {key}", *parts])

    def __call__(self, operands: Sequence[jax.Array], options: Options) -> jax.Array:
        query, key, value = (f(x).astype(self.dtype) for f, x in zip(self.main, operands, strict=False))
        inputs = {number: f(x) for (number, f), x in zip(self.auxiliary, operands[3:], strict=True)}
        wide = sum_dtype(self.dtype)
        factors = (inputs[number].reshape(()).astype(wide) ** power for number, power in self.traced_factors)
        attend = functools.partial(
            flash_attention,
            scale=math.prod(factors, start=self.scale),
            logits_soft_cap=self.soft_cap,
            precision=self.precision,
            compute_dtype=options.compute_dtype_unless_fp8,
            implementation=options.implementation,
        )
        bias, masking = self._bias(inputs, wide), self.masking
        if bias is not None and self.narrow_dtype is not None:
            highest = _highest_fill(self.narrow_dtype, min(abs(x) for _, x in self.biases))
            bias = _absorbing_scores(self.narrow_dtype, bias, highest)
            if masking.fill is not None and _LOWEST_ENLARGED < masking.fill <= highest:
                masking = dataclasses.replace(masking, fill=max(masking.fill * _ENLARGED, _LOWEST_ENLARGED))
        call = _MaskedAttention(attend, query, key, value, inputs, masking)
        out = call.skipping(bias) if self.masking.fill is None else call.filling(bias, wide)
        return self.result(out.astype(self.result_dtype))

    def _bias(self, inputs: Mapping[int, jax.Array], wide: np.dtype) -> jax.Array | None:
        if [factor for _, factor in self.biases] == [1]:
            return inputs[self.biases[0][0]]
        terms = [inputs[number].astype(wide) * factor for number, factor in self.biases]
        return functools.reduce(jnp.add, terms) if terms else None


@dataclasses.dataclass
class _MaskedAttention:
    """Calls `flash_attention` with a mask: by skipping the hidden keys, or by filling in their scores."""

    attend: Callable[..., Any]
    query: jax.Array
    key: jax.Array
    value: jax.Array
    inputs: Mapping[int, jax.Array]
    masking: Masking

    def skipping(self, bias: jax.Array | None) -> jax.Array:
        """Hidden keys have no weight, except in a row that has no others."""
        seen, empty_rows = self.masking.visibility, self.masking.empty_rows
        is_one_row = (seen.low, seen.high) == (None, None) and not (seen.segments or seen.by_row)
        if empty_rows == "mean" and is_one_row and self._type_of(self.masking.condition).shape[-2] == 1:
            return self._with_one_mask_for_all_queries()
        may_be_empty = empty_rows in ("mean", "nan") and (seen.may_hide_rows or bias is not None)
        out = self.attend(
            self.query, self.key, self.value, bias, return_residual=may_be_empty, **self._masks()
        )
        empties = [~self._dense(all_of(seen.by_row)).swapaxes(-3, -2)] if seen.by_row else []
        if may_be_empty:
            out, log_sum_exp = out
            empties.append(_has_no_weights(log_sum_exp))
        if not empties:
            return out
        filler: Any = math.nan if empty_rows == "nan" else 0.0
        if empty_rows == "mean":
            wide = sum_dtype(out.dtype)
            mean = self.value.mean(-3, wide, keepdims=True).astype(out.dtype)
            group = out.shape[-2] // mean.shape[-2]
            filler = jnp.broadcast_to(mean[..., None, :], (*mean.shape[:-1], group, mean.shape[-1]))
            filler = filler.reshape(*mean.shape[:-2], *out.shape[-2:])
        return jnp.where(functools.reduce(jnp.logical_or, empties), filler, out)

    def _with_one_mask_for_all_queries(self) -> jax.Array:
        """A zero query that sees every key gets the mean of the values, with no second pass over a cache."""
        seen = self.masking.visibility
        visible = self._dense(self.masking.condition)
        is_empty = ~visible.any(-1, keepdims=True)
        query = jnp.where(is_empty.swapaxes(-3, -2), 0, self.query)
        mask = visible | is_empty if seen.dense or seen.by_position else None
        lengths = self._lengths()
        if lengths is not None:
            lengths = jnp.where(is_empty.any((-3, -2, -1)), self.key.shape[-3], lengths)
        return self.attend(query, self.key, self.value, mask=mask, key_value_seq_lengths=lengths)

    def filling(self, bias: jax.Array | None, wide: np.dtype) -> jax.Array:
        """A visible score may be as low as the fill, so hidden ones stay in the softmax."""
        options = self._filling_options(bias, wide)
        if bias is None:
            return self.attend(self.query, self.key, self.value, **options)
        out, log_sum_exp = self.attend(self.query, self.key, self.value, return_residual=True, **options)
        return jnp.where(_has_no_weights(log_sum_exp), math.nan, out)

    def _filling_options(self, bias: jax.Array | None, wide: np.dtype) -> dict[str, Any]:
        condition, fill = self.masking.condition, self.masking.fill
        assert fill is not None
        operands = [self.inputs[number] for number in operands_of(condition)]
        if any(x.shape[-2:] != (1, 1) or x.dtype.itemsize > 4 for x in operands):
            # A `score_mod` cannot read an array, so the mask travels in the bias.
            bias = jnp.zeros((), jnp.bfloat16) if bias is None else bias
            bias = bias if bias.dtype == jnp.bfloat16 else bias.astype(wide)
            return {
                "bias": jnp.where(self._dense(condition), bias, _HIDDEN),
                "score_mod": lambda score, *_: jnp.where(score > _HIDDEN / 2, fill, score),
            }
        is_visible = self._as_mod(condition, 0)
        options = {"bias": bias, "score_mod": lambda score, *at: jnp.where(is_visible(*at), score, fill)}
        if bias is not None and self.masking.fill_hides:
            # Blocks are skipped in each head whose rows all have a score far above the fill.
            is_safe = (self._dense(condition) & (bias.astype(wide) > fill / 2)).any(-1, keepdims=True)
            needs_all = self._by_head(~is_safe.all(-2, keepdims=True))
            options["mask_mod"] = lambda *at: is_visible(*at) | needs_all(*at[:2])
        return options

    def _masks(self) -> dict[str, Any]:
        seen = self.masking.visibility
        low, high = seen.low, seen.high
        offset = max(low or 0, 0) if high is None else high  # A window must include its query's position.
        masks: dict[str, Any] = {
            "query_offset": offset,
            "local_window_size": (
                None if low is None else offset - low,
                None if high is None else high - offset,
            ),
            "key_value_seq_lengths": self._lengths(),
        }
        if seen.segments:
            rows, columns = (self.inputs[number] for number in seen.segments)
            batch = self.query.shape[:-3]
            masks["segment_ids"] = jnp.broadcast_to(rows[..., 0, :, 0], self.query.shape[:-2])
            masks["key_value_segment_ids"] = jnp.broadcast_to(
                columns[..., 0, 0, :], (*batch, self.key.shape[-3])
            )
        if seen.by_position:
            masks["mask_mod"] = self._as_mod(all_of(seen.by_position), offset)
        if seen.dense:
            masks["mask"] = self._dense(all_of(seen.dense))
        return masks

    def _lengths(self) -> jax.Array | None:
        if (length := self.masking.visibility.length) is None:
            return None
        number, extra = length
        return jnp.clip(self.inputs[number][..., 0, 0, 0], -2 * LARGEST_OFFSET, 2 * LARGEST_OFFSET) + extra

    def _dense(self, condition: Expression) -> jax.Array:
        """It has size 1 along each axis that it does not depend on."""
        rank = self.query.ndim
        positions = {
            QUERY.name: lax.broadcasted_iota(
                np.int32, (*[1] * (rank - 2), self.query.shape[-3], 1), rank - 2
            ),
            KEY.name: lax.broadcasted_iota(np.int32, (*[1] * (rank - 1), self.key.shape[-3]), rank - 1),
        }
        found = jnp.asarray(evaluate(condition, {**self.inputs, **positions}))
        return lax.expand_dims(found, range(rank - found.ndim))

    def _type_of(self, condition: Expression) -> Any:
        return jax.eval_shape(lambda: self._dense(condition))

    def _by_head(self, x: jax.Array) -> Callable[[jax.Array, jax.Array], jax.Array]:
        """Looks up an array that is constant within a head, by a mod's indices."""
        if math.prod(x.shape[:-3]) > 1:
            x = jnp.broadcast_to(x, (*self.query.shape[:-3], *x.shape[-3:]))
        table = x.reshape(-1, x.shape[-3])
        return lambda batch, head: table[batch if len(table) > 1 else 0, head if table.shape[1] > 1 else 0]

    def _as_mod(self, condition: Expression, offset: int) -> Callable[..., jax.Array]:
        tables = {number: self._by_head(self.inputs[number]) for number in operands_of(condition)}

        def is_visible(batch: jax.Array, head: jax.Array, query: jax.Array, key: jax.Array) -> jax.Array:
            scalars: dict[Any, jax.Array] = {name: table(batch, head) for name, table in tables.items()}
            scalars |= {QUERY.name: query - offset if offset else query, KEY.name: key}
            return jnp.asarray(evaluate(condition, scalars))

        return is_visible


def _highest_fill(dtype: np.dtype, factor: float) -> float:
    """That rounds a score of `dtype` away. `factor` is what the original multiplies the sum by afterwards."""
    return -FILL_SPACING * min(max(factor, 1 / 8), 1) / float(jnp.finfo(dtype).eps)


def _absorbing_scores(dtype: np.dtype, bias: jax.Array, highest_fill: float) -> jax.Array:
    """Adding a bias such as -1e4 rounds 16-bit scores away, so a row that sees no key gets equal weights.

    A kernel's scores are float32, so for the same effect it needs such a bias 65536 times as large.
    Lower biases are enlarged too, or -1e4 could sink below a mask's -1e9 and show what that hides.
    """
    bias = bias if bias.dtype == jnp.bfloat16 else bias.astype(np.float32)
    rounded = lax.reduce_precision(lax.stop_gradient(bias), 8, jnp.finfo(dtype).nmant)
    is_fill = (rounded <= highest_fill) & (rounded > _LOWEST_ENLARGED)
    enlarged = jnp.maximum(rounded * _ENLARGED, _LOWEST_ENLARGED)
    return jnp.where(is_fill, enlarged + (bias - lax.stop_gradient(bias)), bias)


def _has_no_weights(log_sum_exp: jax.Array) -> jax.Array:
    return jnp.isneginf(lax.stop_gradient(log_sum_exp))[..., None]
