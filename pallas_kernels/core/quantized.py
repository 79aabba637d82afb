"""Arrays stored in few bits, with one scale for each block of elements."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels.core import stored_formats
from pallas_kernels.core.block_indexing import split_index
from pallas_kernels.core.mesh import left_to_compiler
from pallas_kernels.core.problem import is_symbolic

FORMATS = tuple(
    map(jnp.dtype, ["float8_e4m3fn", "float8_e5m2", "int8", "int4", "float4_e2m1fn", "uint8", "uint4"])
)
_NIBBLES = {jnp.dtype(jnp.int4): jnp.int8, jnp.dtype(jnp.uint4): jnp.uint8}
"""The integers of 4 bits, each with the byte that holds it."""


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class Quantized:
    """The array `(values - zero_point) * scale`, where one element of `scale` covers a block of `values`.

    `block_shape` gives the block's size along each axis; None or -1 is the whole axis. The last block of
    an axis may be short. `zero_point` is None, or integers or floats shaped like `scale`. It is a pytree of
    its arrays. Leading axes that `jax.vmap`, `jax.lax.scan` or stacking add to them, or take away, count as
    having blocks of 1. It can be transposed, and indexed in any way that leaves its blocks even.
    """

    values: jax.Array
    scale: jax.Array
    block_shape: tuple[int, ...]
    zero_point: jax.Array | None

    def __init__(
        self,
        values: ArrayLike,
        scale: ArrayLike,
        block_shape: Sequence[int | None],
        zero_point: ArrayLike | None = None,
    ) -> None:
        given = [values, scale] if zero_point is None else [values, scale, zero_point]
        values, *by_block = (x if hasattr(x, "shape") else jnp.asarray(x) for x in given)
        shape = jnp.shape(values)
        block = _checked_block(block_shape, shape)
        if set(count_blocks(shape, block)) <= {1}:
            by_block = [x if jnp.ndim(x) else jnp.reshape(x, (1,) * len(shape)) for x in by_block]
        self._fill(block, [values, *by_block])
        self.checked(takes_zero_point=True)

    def _fill(self, block_shape: tuple[int, ...], leaves: Sequence[Any]) -> None:
        named = dict(zip(("values", "scale", "zero_point"), leaves, strict=False))
        vars(self).update({"zero_point": None, **named}, block_shape=block_shape, _leaf_names=tuple(named))

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[int, ...]]:
        names = vars(self)["_leaf_names"]
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names], self.block_shape

    @classmethod
    def tree_unflatten(cls, block_shape: tuple[int, ...], leaves: Sequence[Any]) -> Self:
        # JAX puts placeholders and shardings in the leaves, so nothing can be checked here.
        self = object.__new__(cls)
        self._fill(block_shape, leaves)
        return self

    def checked(self, *, takes_zero_point: bool = False) -> Self:
        """Itself with one block size for each axis that it has now. Raises if the scales do not fit.

        It also raises on a zero point, unless the caller says that it applies one.
        """
        block = ((1,) * self.ndim + self.block_shape)[len(self.block_shape) :]
        if not jnp.issubdtype(self.scale.dtype, jnp.floating):
            raise TypeError(f"scale must be floating, not {self.scale.dtype}. Cast it to float32.")
        if self.scale.shape != count_blocks(self.shape, block):
            raise ValueError(
                f"scale has shape {self.scale.shape}, but values of shape {self.shape} in blocks of {block} "
                f"need one of shape {count_blocks(self.shape, block)}."
            )
        if (zero := self.zero_point) is not None:
            if not takes_zero_point:
                raise TypeError(
                    "This call takes no Quantized with a zero_point. Pass its .dequantize(dtype)."
                )
            if not any(jnp.issubdtype(zero.dtype, kind) for kind in (jnp.integer, jnp.floating)):
                raise TypeError(f"zero_point must be integers or floats, not {zero.dtype}.")
            if zero.shape != self.scale.shape:
                raise ValueError(
                    f"zero_point has shape {zero.shape}, but must have scale's, {self.scale.shape}."
                )
        return self.tree_unflatten(block, jax.tree.leaves(self))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def ndim(self) -> int:
        return self.values.ndim

    @property
    def dtype(self) -> jnp.dtype:
        """The dtype of `values`."""
        return self.values.dtype

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The array that it stands for."""

        def widen(x: Quantized) -> jax.Array:
            return dequantize(x.values, x.scale, x.block_shape, dtype, x.zero_point)

        return left_to_compiler(widen, jax.typeof(self.values).sharding, self.checked(takes_zero_point=True))

    def __getitem__(self, index: Any) -> Self:
        if index is ...:  # Flax reads its parameters so.
            return self
        block = self.checked(takes_zero_point=True).block_shape
        of_values, of_scale, block = split_index(index, self.shape, block)
        places = [of_values, of_scale, of_scale]
        pairs = zip(jax.tree.leaves(self), places, strict=False)
        return self.tree_unflatten(block, [_moved(x, operator.itemgetter(place)) for x, place in pairs])

    def transpose(self, *axes: Any) -> Self:
        """As an array's. It copies the values, so do it once, when the weights are loaded."""
        given = axes[0] if len(axes) == 1 and not isinstance(axes[0], int) else axes
        order = tuple(reversed(range(self.ndim)) if given is None or not len(given) else given)
        leaves = [_moved(x, lambda x: x.transpose(order)) for x in jax.tree.leaves(self)]
        block = self.checked(takes_zero_point=True).block_shape
        return self.tree_unflatten(tuple(block[axis] for axis in order), leaves)

    @property
    def T(self) -> Self:
        return self.transpose()

    @property
    def mT(self) -> Self:
        """With its last two axes swapped."""
        return self.transpose(*range(self.ndim - 2), -1, -2)

    # Each reader gives a weight [k, n], and keeps leading axes, such as that of the experts.

    @classmethod
    def from_gptq(
        cls,
        qweight: ArrayLike,
        qzeros: ArrayLike,
        scales: ArrayLike,
        g_idx: ArrayLike,
        *,
        bits: int = 4,
        checkpoint_format: str = "gptq",
        sort_rows: bool = False,
    ) -> Self:
        """A GPTQ layer's weight [k, n]. `bits` and `checkpoint_format` are its `quantization_config`'s.

        A `g_idx` that is out of order needs `sort_rows`, and the input's columns in the same stable order.
        """
        return cls(*stored_formats.gptq(qweight, qzeros, scales, g_idx, bits, checkpoint_format, sort_rows))

    @classmethod
    def from_awq(cls, qweight: ArrayLike, qzeros: ArrayLike, scales: ArrayLike) -> Self:
        """An AWQ layer's weight [k, n], stored in 4 bits as version "gemm"."""
        return cls(*stored_formats.awq(qweight, qzeros, scales))

    @classmethod
    def from_mxfp4(cls, blocks: ArrayLike, scales: ArrayLike) -> Self:
        """A weight [k, n], from bytes [n, k / 32, 16] or [n, k / 2], and e8m0 scales [n, k / 32]."""
        return cls(*stored_formats.mxfp4(blocks, scales))

    @classmethod
    def from_nvfp4(cls, weight: ArrayLike, weight_scale: ArrayLike, weight_scale_2: ArrayLike) -> Self:
        """A weight [k, n], from bytes [n, k / 2], e4m3 scales [n, k / 16], and a factor for all of those."""
        return cls(*stored_formats.nvfp4(weight, weight_scale, weight_scale_2))


def quantize(x: ArrayLike, dtype: DTypeLike, block_shape: Sequence[int | None]) -> Quantized:
    """Rounds `x` to `dtype`, scaling each block so that its largest magnitude is the dtype's largest.

    Args:
        x: a floating array.
        dtype: float8_e4m3fn, float8_e5m2, int8, int4 or float4_e2m1fn. Or uint8 or uint4, whose codes
            span the range of each block and of zero, with whole zero points in bfloat16.
        block_shape: the block's size along each axis, with None or -1 for a whole axis. For a matrix,
            (None, None) gives one scale, (1, None) one for each row, and (128, 128) one for each tile.

    The scales are float32. A block that holds a NaN or an infinity dequantizes to NaN.
    """
    if isinstance(x, Quantized):
        raise TypeError("x is already Quantized. To change its dtype or blocks, pass its .dequantize().")
    with contextlib.suppress(TypeError):
        dtype = jnp.dtype(dtype)
    if not isinstance(dtype, jnp.dtype) or dtype not in FORMATS:
        raise TypeError(f"dtype must be one of {', '.join(f.name for f in FORMATS)}, not {dtype}.")
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"x must be floating, not {x.dtype}. Wrap quantized values in Quantized instead.")
    block, sharding = _checked_block(block_shape, x.shape), jax.typeof(x).sharding
    of_scale = _sharding_of_blocks(x, block)
    if jnp.issubdtype(dtype, jnp.unsignedinteger):
        shifted = functools.partial(_with_zero_points, dtype=dtype, block=block)
        values, scale, zero = left_to_compiler(shifted, (sharding, of_scale, of_scale), x)
        return Quantized(values, scale, block, zero)
    rounded = functools.partial(_rounded, dtype=dtype, block=block)
    return Quantized(*left_to_compiler(rounded, (sharding, of_scale), x), block)


def largest_magnitudes(x: jax.Array, block: Sequence[int]) -> jax.Array:
    """Of each block of float32. A NaN counts as infinite."""
    return left_to_compiler(lambda x: _block_maxima(abs(x), block), _sharding_of_blocks(x, block), x)


def _sharding_of_blocks(x: jax.Array, block: Sequence[int]) -> Any:
    sharding = jax.typeof(x).sharding
    own = sharding.shard_shape(x.shape) if sharding.mesh.explicit_axes else x.shape
    shares = zip(sharding.spec.partitions, own, block, strict=False)
    return sharding.update(spec=jax.P(*(None if size % step else axes for axes, size, step in shares)))


def _rounded(x: jax.Array, dtype: jnp.dtype, block: Sequence[int]) -> tuple[jax.Array, jax.Array]:
    wide = x.astype(jnp.float32)
    scale = _scale_for(_block_maxima(jnp.abs(wide), block), largest_code(dtype))
    return in_units_of(scale, block, wide, dtype), scale


def _with_zero_points(x: jax.Array, dtype: jnp.dtype, block: Sequence[int]) -> tuple[jax.Array, ...]:
    wide, limit = x.astype(jnp.float32), largest_code(dtype)
    above, below = (_block_maxima(side, block) for side in (wide, -wide))
    scale = _scale_for(above / 2 + below / 2, limit / 2)
    zero = jnp.round(jnp.nan_to_num(below / scale))
    codes = jnp.round(jnp.nan_to_num(wide / spread(scale, block, x.shape))) + spread(zero, block, x.shape)
    return jnp.clip(codes, 0, limit).astype(dtype), scale, zero.astype(jnp.bfloat16)


def _scale_for(largest: jax.Array, limit: float) -> jax.Array:
    scale = jnp.where(largest == 0, 1.0, jnp.maximum(largest / limit, jnp.finfo(jnp.float32).tiny))
    return jnp.where(jnp.isfinite(largest), scale, jnp.nan)


def in_units_of(scale: jax.Array, block: Sequence[int], x: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """The values that stand for `x` under a float32 scale. They saturate, and NaN becomes zero."""
    scaled = jnp.nan_to_num(x.astype(jnp.float32) / spread(scale, block, x.shape))
    scaled = jnp.clip(scaled, -largest_code(dtype), largest_code(dtype))
    return (jnp.round(scaled) if jnp.issubdtype(dtype, jnp.integer) else scaled).astype(dtype)


def largest_code(dtype: jnp.dtype) -> float:
    return float(jnp.iinfo(dtype).max if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo(dtype).max)


def count_blocks(shape: Sequence[int], block: Sequence[int]) -> tuple[int, ...]:
    return tuple(-(-size // step) for size, step in zip(shape, block, strict=True))


def spread(scale: jax.Array, block: Sequence[int], shape: Sequence[int]) -> jax.Array:
    """Repeats each scale over its block, so that the result broadcasts to `shape`."""
    for axis, (step, size) in enumerate(zip(block, shape, strict=True)):
        if scale.shape[axis] not in (1, size):
            scale = repeat_along(scale, axis, step, size)
    return scale


def repeat_along(scale: jax.Array, axis: int, times: int, size: int) -> jax.Array:
    """A broadcast and a reshape: unlike a gather, they fuse into whatever reads the result."""
    before, after = scale.shape[:axis], scale.shape[axis + 1 :]
    copies = jnp.broadcast_to(jnp.expand_dims(scale, axis + 1), (*before, scale.shape[axis], times, *after))
    merged = copies.reshape(*before, scale.shape[axis] * times, *after)
    return merged if merged.shape[axis] == size else lax.slice_in_dim(merged, 0, size, axis=axis)


def dequantize(
    values: jax.Array,
    scale: jax.Array,
    block: Sequence[int],
    dtype: DTypeLike,
    zero_point: jax.Array | None = None,
) -> jax.Array:
    wide = dtype if jnp.dtype(dtype).itemsize > 4 else jnp.float32
    values = convert(values, wide)
    if zero_point is not None:
        values -= spread(convert(zero_point, wide), block, values.shape)
    return (values * spread(scale.astype(wide), block, values.shape)).astype(dtype)


def convert(values: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`astype`. On a GPU, some tilings that XLA tries for a transposing pass misread int4, but not bytes."""
    if values.dtype in _NIBBLES and values.dtype != dtype and values.ndim and values.size:
        values = lax.platform_dependent(
            values, cuda=_unpack_nibbles, rocm=_unpack_nibbles, default=lambda x: x.astype(_NIBBLES[x.dtype])
        )
    return values.astype(dtype)


def picked(x: jax.Array) -> jax.Array:
    """Marks a part of an array. Picking 4-bit integers must not join a transposing pass: see `convert`."""
    return lax.optimization_barrier(x) if x.dtype in _NIBBLES else x


def _moved(x: Any, move: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """Transposes or indexes `x`. Integers of 4 bits move as bytes, for the reason that `convert` gives."""
    x = jnp.asarray(x)
    if x.dtype not in _NIBBLES:
        return move(x)
    return lax.optimization_barrier(move(convert(x, _NIBBLES[x.dtype]))).astype(x.dtype)


def _unpack_nibbles(values: jax.Array) -> jax.Array:
    byte = _NIBBLES[values.dtype]
    if is_symbolic(values.size):
        # XLA cannot size a bitcast between widths. The barrier keeps this cast out of any transposing pass.
        return lax.optimization_barrier(values.astype(byte))
    *leading, length = values.shape
    even = jnp.pad(values, [*((0, 0) for _ in leading), (0, 1)]) if length % 2 else values
    pairs = lax.bitcast_convert_type(even.reshape(*leading, -1, 2), byte)[..., None]
    low_first = lax.expand_dims(jnp.array([4, 0], byte), range(values.ndim))
    return ((pairs << low_first) >> 4).reshape(even.shape)[..., :length]


def _block_maxima(magnitudes: jax.Array, block: Sequence[int]) -> jax.Array:
    """Or 0, if that is greater. A NaN counts as infinite, since a CPU's maximum may drop one."""
    counts, magnitudes = (
        count_blocks(magnitudes.shape, block),
        jnp.where(jnp.isnan(magnitudes), jnp.inf, magnitudes),
    )
    padding = [(0, n * step - size) for n, step, size in zip(counts, block, magnitudes.shape, strict=True)]
    if any(after != 0 for _, after in padding):
        magnitudes = jnp.pad(magnitudes, padding)
    split = magnitudes.reshape([size for pair in zip(counts, block, strict=True) for size in pair])
    return split.max(axis=range(1, split.ndim, 2), initial=0.0)


def _checked_block(block_shape: Sequence[int | None], shape: tuple[int, ...]) -> tuple[int, ...]:
    advice = f"Give a positive size, or None for the whole axis, for each axis of {shape}."
    try:
        sizes = [
            -1 if step is None else step if is_symbolic(step) else operator.index(step)
            for step in block_shape
        ]
    except TypeError:
        raise TypeError(f"block_shape is {block_shape!r}. {advice}") from None
    if len(sizes) != len(shape) or any(step == 0 or step < -1 for step in sizes):
        raise ValueError(f"block_shape is {block_shape!r}. {advice}")
    return tuple(max(size, 1) if step == -1 else step for step, size in zip(sizes, shape, strict=True))
