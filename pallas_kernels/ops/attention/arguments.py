"""Checks the arguments of `flash_attention`, and brings them into the form that `problem.py` describes."""

import dataclasses
import functools
import math
import numbers
import operator
import textwrap
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.core.mesh import left_to_compiler
from pallas_kernels.core.precision import canonical_precision, checked_compute_dtype, name_of, sum_dtype
from pallas_kernels.core.problem import Arrays, broadcasts, describe_operands, is_symbolic
from pallas_kernels.dispatch.sharding import gathered
from pallas_kernels.ops.attention import tracing
from pallas_kernels.ops.attention.problem import AttentionProblem
from pallas_kernels.ops.attention.softmax import rounded

type Shaped = jax.Array | jax.ShapeDtypeStruct

_MAX_POSITION = 1 << 28  # Kernels add positions, offsets and windows in int32.
_MAX_SOFT_CAP = 1e30  # Kernels multiply by scale / cap and by cap * log2(e) in float32.


@dataclasses.dataclass(frozen=True)
class SharedDropout:
    """In place of `dropout_rng`: one pattern for every batch element and head, as in Flax by default."""

    key: jax.Array


class AttentionCall:
    """One call of attention, built up an option at a time. Each method takes the user's raw arguments."""

    def __init__(self, query: Any, key: Any, value: Any, compute_dtype: Any = None) -> None:
        main = {"query": query, "key": key, "value": value}
        main = {name: array(name, x, jnp.floating) for name, x in main.items()}
        self.set_sizes(**main, compute_dtype=compute_dtype)
        self.inputs = {name: self.main_operand(x) for name, x in main.items()}

    def set_sizes(self, query: Shaped, key: Shaped, value: Shaped, compute_dtype: Any) -> None:
        self.row_shape, self.dtype = query.shape[:-1], query.dtype
        """The shape of the user's log-sum-exp, and the dtype of their output."""
        self.batch_shape = _check_main_operands(query, key, value)
        self.compute_dtype = _compute_dtype(compute_dtype, query, key, value)
        self.batch = math.prod(self.batch_shape)
        self.queries, self.heads, self.dim = (1, *query.shape)[-3:]
        self.keys = (1, *key.shape)[-3]
        self.score_dtype = sum_dtype(self.compute_dtype)
        self.options: dict[str, Any] = {}

    def finish(self) -> tuple[AttentionProblem, Arrays]:
        return AttentionProblem(operands=describe_operands(self.inputs), **self.options), self.inputs

    def main_operand(self, x: jax.Array) -> jax.Array:
        x = rounded(x, self.compute_dtype)
        return gathered(x, range(1, x.ndim - 3)).reshape(self.batch, *(1, *x.shape)[-3:])

    def results(self, out: jax.Array, log_sum_exp: jax.Array | None) -> Any:
        """In the user's shapes and dtypes."""
        if out.dtype == jnp.float16 != self.dtype:
            # XLA would cancel the casts, and keep more of a subnormal.
            out = lax.optimization_barrier(out)
        out = out.astype(self.dtype).reshape(*self.row_shape, out.shape[-1])
        if log_sum_exp is None:
            return out
        return out, log_sum_exp.astype(sum_dtype(self.dtype)).swapaxes(1, 2).reshape(self.row_shape)

    def set_arithmetic(self, precision: Any, reproducible: Any) -> None:
        name = _precision(precision)
        self.options["precision"] = name if self.compute_dtype == jnp.float32 else None
        self.options["reproducible"] = flag("reproducible", reproducible)

    def set_scale(self, scale: Any) -> None:
        if scale is None and is_symbolic(self.dim):
            self.set_scale(lax.rsqrt(jnp.asarray(self.dim, self.score_dtype)))
        elif scale is None:
            self.options["scale"] = 1 / math.sqrt(self.dim)
        elif isinstance(scale, jax.core.Tracer):
            if scale.size != 1:
                raise TypeError(
                    f"scale must be one number, but has shape {scale.shape}. Scale the query instead."
                )
            self.options["scale"] = None
            self.inputs["scale"] = (
                array("scale", scale, jnp.number).astype(self.score_dtype).reshape(1, 1, 1, 1)
            )
        else:
            self.options["scale"] = _number("scale", scale)

    def set_soft_cap(self, cap: Any) -> None:
        if cap is not None:
            self.options["soft_cap"] = _number("logits_soft_cap", cap)
            if not 0 < self.options["soft_cap"] <= _MAX_SOFT_CAP:
                raise ValueError(
                    f"logits_soft_cap must be positive and at most {_MAX_SOFT_CAP}, but got {cap}."
                    " None switches it off."
                )

    def set_bias(self, bias: Any) -> None:
        if bias is not None:
            bias = array("bias", bias, jnp.number, "Pass a bool array as mask.")
            if bias.dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
                bias = bias.astype(self.score_dtype)
            self.inputs["bias"] = self._per_score("bias", bias)

    def set_mask(self, mask: Any) -> None:
        if mask is not None:
            advice = "For a mask of 0 and 1 pass `mask != 0`; pass an additive one as bias."
            self.inputs["mask"] = self._per_score("mask", array("mask", mask, jnp.bool_, advice))

    def _per_score(self, name: str, x: jax.Array, columns: str = "keys") -> jax.Array:
        full = (*self.batch_shape, self.heads, self.queries, getattr(self, columns))
        if not broadcasts(x.shape, full):
            raise ValueError(
                f"{name} must broadcast to [batch, heads, queries, {columns}] = {full}, but has shape"
                f" {x.shape}. Axes are matched from the right: give [batch, queries, {columns}] as"
                f" {name}[:, None]."
            )
        x = lax.expand_dims(x, range(len(full) - x.ndim))
        if math.prod(x.shape[:-3]) != 1:
            x = jnp.broadcast_to(x, (*self.batch_shape, *x.shape[-3:]))
        return gathered(x, range(1, x.ndim - 3)).reshape(math.prod(x.shape[:-3]), *x.shape[-3:])

    def _per_batch(self, name: str, x: Any, *trailing: int) -> jax.Array:
        """Integers of shape [batch, *trailing]."""
        x, full = array(name, x, jnp.integer), (*self.batch_shape, *trailing)
        if not broadcasts(x.shape, full) or x.shape[x.ndim - len(trailing) :] != trailing:
            axes = "[batch, length]" if trailing else "[batch]"
            raise ValueError(f"{name} must have shape {axes} = {full}, but has shape {x.shape}.")
        x = gathered(jnp.broadcast_to(x, full), range(1, len(self.batch_shape)))
        return x.reshape(self.batch, *trailing)

    def set_lengths(self, query_lengths: Any, key_lengths: Any) -> None:
        for operand, name, lengths, size in (
            ("query_lengths", "query_seq_lengths", query_lengths, self.queries),
            ("key_lengths", "key_value_seq_lengths", key_lengths, self.keys),
        ):
            if lengths is not None:
                lengths = self._per_batch(name, positions(name, lengths))
                self.inputs[operand] = clip(lengths, 0, size)[:, None, None, None]

    def set_segments(self, query_ids: Any, key_ids: Any, ring: str | tuple[str, ...] = ()) -> None:
        """`ring` is the mesh axis along which other devices have the rest of the sequence."""
        if query_ids is None:
            if key_ids is not None:
                raise ValueError(
                    "key_value_segment_ids was given without segment_ids. Pass the queries' too."
                )
            return
        if key_ids is None and self.queries != self.keys:
            raise ValueError(
                f"With {self.queries} queries and {self.keys} keys, segment_ids cannot serve both."
                " Pass key_value_segment_ids too."
            )
        of_queries = self._per_batch("segment_ids", query_ids, self.queries)
        of_keys = (
            of_queries if key_ids is None else self._per_batch("key_value_segment_ids", key_ids, self.keys)
        )
        _check_no_ids_merge(query_ids, key_ids)
        if 8 in (of_queries.itemsize, of_keys.itemsize):  # Kernels compare 32 bits.
            every = lax.all_gather(of_keys, ring, axis=1, tiled=True) if ring else of_keys

            def ranked(ids: jax.Array) -> jax.Array:
                return left_to_compiler(_ranks, jax.typeof(ids).sharding, ids, every)

            of_queries = ranked(of_queries)
            of_keys = of_queries if key_ids is None else ranked(of_keys)
        self.inputs["query_segments"] = of_queries.astype(jnp.int32)[:, None, :, None]
        self.inputs["key_segments"] = of_keys.astype(jnp.int32)[:, None, None, :]

    def set_offset(self, offset: Any) -> None:
        if isinstance(offset, numbers.Integral) and not isinstance(offset, bool):
            if abs(int(offset)) > _MAX_POSITION:
                raise ValueError(f"query_offset must be within ±{_MAX_POSITION}, but got {offset}.")
            self.options["offset"] = int(offset)
        elif offset is not None:
            offset = self._per_batch("query_offset", positions("query_offset", offset))
            self.inputs["query_offset"] = clip(offset, -_MAX_POSITION, _MAX_POSITION)[:, None, None, None]

    def set_reach(self, is_causal: Any, window: Any, mask_mod: Callable[..., Any] | None) -> None:
        """What a query sees by position. Follows `set_offset`."""
        before, after = window_sides(window)
        if isinstance(before, jax.Array) or isinstance(after, jax.Array):
            mask_mod, before, after = _within_window(before, after, mask_mod), None, None
        if flag("is_causal", is_causal):
            after = 0
        # A limit that hides nothing should cost nothing, unless padding would then change the bits.
        is_known = "query_offset" not in self.inputs and not is_symbolic(self.queries, self.keys)
        if is_known and not self.options.get("reproducible"):
            offset = self.options.get("offset", 0)
            before = None if before is None or before >= offset + self.queries - 1 else before
            after = None if after is None or offset + after >= self.keys - 1 else after
        self.options |= {"before": before, "after": after}
        if mask_mod is not None:
            self.options["mask_mod"], operands = tracing.trace_mask_mod(mask_mod, self.batch, self.heads)
            self.inputs |= operands

    def set_score_mod(self, score_mod: Callable[..., Any] | None) -> None:
        if score_mod is not None:
            mod, operands = tracing.trace_score_mod(score_mod, self.batch, self.heads, self.score_dtype)
            self.options["score_mod"] = mod
            self.inputs |= operands

    def set_sinks(self, sinks: Any) -> None:
        if sinks is not None:
            sinks = array("sinks", sinks, jnp.number)
            if sinks.shape != (self.heads,):
                raise ValueError(
                    f"sinks must have shape [heads] = ({self.heads},), but has shape {sinks.shape}."
                )
            self.inputs["sinks"] = sinks.astype(self.score_dtype)[None, :, None, None]

    def set_dropout(self, rate: Any, rng: Any) -> None:
        rate = _number("dropout_rate", rate)
        if not 0 <= rate < 1:
            raise ValueError(f"dropout_rate must be at least 0 and below 1, but got {rate}.")
        if not rate:
            return
        key, shape = (rng.key, (1, 1)) if isinstance(rng, SharedDropout) else (rng, (self.batch, self.heads))
        if key is None:
            raise ValueError(f"dropout_rate={rate} needs a dropout_rng, such as jax.random.key(0).")
        try:
            seeds = jax.random.bits(key, (*shape, 1, 1, 2), jnp.uint32)
        except (TypeError, ValueError) as error:
            raise TypeError(f"dropout_rng must be one key from jax.random.key, but got {key!r}.") from error
        self.options["dropout_rate"] = rate
        self.inputs |= {"dropout_seed_0": seeds[..., 0], "dropout_seed_1": seeds[..., 1]}


def _check_no_ids_merge(*ids: Any) -> None:
    """Without x64, JAX keeps only the low bits of NumPy's 64-bit integers."""
    arrays = [x for x in jax.tree.leaves(ids) if isinstance(x, np.ndarray)]
    if arrays and not jax.enable_x64.value and np.result_type(*{x.dtype for x in arrays}).itemsize > 4:
        distinct = np.unique(np.concatenate([x.astype(np.int64).ravel() for x in arrays]))
        if np.unique(distinct.astype(np.int32)).size < distinct.size:
            raise ValueError(
                "Some segment ids differ only past their 32nd bit, and JAX would make them equal. Number the"
                " segments from 0, as np.unique(..., return_inverse=True) does, or enable x64."
            )


def _ranks(ids: jax.Array, among: jax.Array) -> jax.Array:
    """Small numbers in the order of the ids. Each id in `among` has one that no other id gets."""
    ids, among = ids.astype(jnp.int64), among.astype(jnp.int64)
    if is_symbolic(among.shape[1]):  # `searchsorted` needs its length.
        own, others = ids[..., None], among[:, None]
        return (others < own).sum(-1) + (others <= own).sum(-1)
    search, known = functools.partial(jnp.searchsorted, method="sort"), jnp.sort(among)
    return jax.vmap(search)(known, ids) + jax.vmap(functools.partial(search, side="right"))(known, ids)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(
            f"{name} must be True or False, but got {value!r}. Under jit, make it a static argument."
        )
    return bool(value)


def _compute_dtype(requested: Any, query: Shaped, key: Shaped, value: Shaped) -> np.dtype:
    if (dtype := checked_compute_dtype(requested, takes_float8=False)) is not None:
        return dtype
    if not query.dtype == key.dtype == value.dtype:
        raise ValueError(
            f"query, key and value must have one dtype, not {query.dtype}, {key.dtype} and {value.dtype}."
            " Pass compute_dtype, or give quantized keys and values their scale with pk.Quantized."
        )
    return np.dtype(jnp.bfloat16) if query.dtype.itemsize == 1 else query.dtype  # Exact for 8-bit floats.


def _precision(precision: Any) -> str:
    canonical = canonical_precision(precision)
    if isinstance(canonical, lax.DotAlgorithm):
        raise TypeError(
            f"precision cannot be a custom algorithm, but got {precision}. Use a DotAlgorithmPreset."
        )
    return name_of(canonical)


def _number(name: str, value: Any) -> float:
    if isinstance(value, jax.core.Tracer) or not _is_one_real(value):
        advice = " Under jit, make it a static argument." if isinstance(value, jax.core.Tracer) else ""
        raise TypeError(f"{name} must be one Python number, but got {value!r}.{advice}")
    number = float(np.reshape(value, ()))
    if not math.isfinite(number):
        raise ValueError(f"{name} must be finite, but got {value}.")
    return number


def _is_one_real(value: Any) -> bool:
    x = np.asarray(value)
    return x.size == 1 and any(jnp.issubdtype(x.dtype, kind) for kind in (jnp.integer, jnp.floating))


def array(name: str, value: Any, kind: Any, advice: str = "") -> jax.Array:
    try:
        x = jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array, but got {textwrap.shorten(repr(value), 80)}.") from error
    if not jnp.issubdtype(x.dtype, kind) or jnp.iscomplexobj(x):
        wanted = {
            jnp.floating: "floats",
            jnp.number: "real numbers",
            jnp.integer: "integers",
            jnp.bool_: "bools",
        }
        advice = advice or "Convert it with astype."
        raise ValueError(f"{name} must hold {wanted[kind]}, but has dtype {x.dtype}. {advice}")
    return x


def positions(name: str, value: Any) -> jax.Array:
    """Lengths, offsets or pages. Those on the host are clamped to int32 first, since JAX would wrap them."""

    def clamped(x: Any) -> Any:
        limits = np.iinfo(np.int32)
        if isinstance(x, np.ndarray | np.integer) and x.dtype in (np.int64, np.uint64):
            return np.clip(x, max(limits.min, np.iinfo(x.dtype).min), limits.max)
        return min(max(x, limits.min), limits.max) if isinstance(x, int) else x

    return array(name, jax.tree.map(clamped, value), jnp.integer)


def clip(x: jax.Array, low: int, high: int) -> jax.Array:
    limits = jnp.iinfo(x.dtype)
    return jnp.clip(x, max(low, limits.min), jax.core.min_dim(high, limits.max)).astype(jnp.int32)


def _check_main_operands(query: Shaped, key: Shaped, value: Shaped) -> tuple[int, ...]:
    """Returns the batch axes, of which there is at least one."""
    shapes = f"query {query.shape}, key {key.shape} and value {value.shape}"
    if min(query.ndim, key.ndim, value.ndim) < 2:
        raise ValueError(f"query, key and value must be [batch, length, heads, dim], but got {shapes}.")
    of_query, of_key, of_value = ((1,) * (4 - x.ndim) + x.shape for x in (query, key, value))
    if not of_query[:-3] == of_key[:-3] == of_value[:-3]:
        raise ValueError(f"The batch axes must be equal, but got {shapes}. Use jnp.broadcast_to.")
    if of_key[-3:-1] != of_value[-3:-1]:
        raise ValueError(f"key and value must have the same length and heads, but got {shapes}.")
    if of_query[-1] != of_key[-1] or of_key[-1] == 0:
        raise ValueError(f"query and key must have the same head dim, of at least 1, but got {shapes}.")
    if of_key[-2] == 0 or of_query[-2] % of_key[-2] != 0:
        raise ValueError(
            f"The {of_query[-2]} heads of query must be a multiple of the {of_key[-2]} heads of key."
            f" Got {shapes}, read as [batch, length, heads, dim]."
        )
    return of_query[:-3]


def window_sides(window: Any) -> tuple[Any, Any]:
    """How far a query sees to each side: None, an int, or a traced int32."""
    is_pair = isinstance(window, tuple | list) or np.ndim(window) == 1
    sides = tuple(window) if is_pair else (window, window)
    if len(sides) != 2:
        raise ValueError(f"local_window_size must be an int or a pair (before, after), but got {window!r}.")
    return _window_side(sides[0], window), _window_side(sides[1], window)


def _window_side(side: Any, window: Any) -> int | jax.Array | None:
    if side is None:
        return None
    side = jnp.asarray(side) if is_symbolic(side) else side
    if isinstance(side, bool):
        raise TypeError(f"local_window_size must hold ints, but got {window!r}. None switches it off.")
    if isinstance(side, jax.core.Tracer) and not side.shape and jnp.issubdtype(side.dtype, jnp.integer):
        return clip(jnp.asarray(side), -2 * _MAX_POSITION, 2 * _MAX_POSITION)
    try:
        reach = operator.index(side)
    except TypeError:
        raise TypeError(f"local_window_size must be an int or a pair of ints, but got {window!r}.") from None
    if reach < 0:
        raise ValueError(
            f"local_window_size cannot be negative, but got {window!r}. None leaves a side open."
        )
    return min(reach, 2 * _MAX_POSITION)


def _within_window(before: Any, after: Any, mask_mod: Callable[..., Any] | None) -> Callable[..., Any]:
    """A traced window cannot be part of a problem, but a `mask_mod` can close over it."""
    before, after = (2 * _MAX_POSITION if reach is None else reach for reach in (before, after))

    def combined(batch: jax.Array, head: jax.Array, query: jax.Array, key: jax.Array) -> jax.Array:
        is_near = (key >= query - before) & (key <= query + after)
        return is_near if mask_mod is None else is_near & mask_mod(batch, head, query, key)

    return combined
