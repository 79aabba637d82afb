"""What the Triton kernels share: guarded loads and stores, products at each precision, and the launch.

A kernel gets whole arrays and indexes them itself, so no operand is padded, transposed or copied.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.core import compat, elementwise
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.problem import Arrays, Problem, Specs

type Ref = Any
type Refs = dict[str, Ref]

plt = compat.triton_lowering()

DTYPES = tuple(map(jnp.dtype, ("bfloat16", "float16", "float32")))
SMALLEST_BLOCK = 16
"""The least size of each side of a product."""

_READABLE = frozenset(
    {"bool", "int8", "int32", "uint32", "float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32"}
)
_PASSES = {
    "BF16_BF16_F32": 1,
    "F16_F16_F32": 1,
    "TF32_TF32_F32": 2,
    "BF16_BF16_F32_X3": 3,
    "BF16_BF16_F32_X6": 6,
    "TF32_TF32_F32_X3": 6,
    "BF16_BF16_F32_X9": 9,
    "F32_F32_F32": 16,
}
"""The algorithms for float32 that Triton lowers, with their cost in 16-bit products."""


def is_superseded(chip: Chip) -> bool:
    """On NVIDIA cards it gets only what "ampere" refuses, so that a newer JAX changes little there."""
    return chip.capability >= 80


def runs_ptx(chip: Chip) -> bool:
    return chip.platform == "cuda" and not chip.interpreted


def ptx(instruction: str, x: jax.Array) -> jax.Array:
    """Applies an instruction from one 32-bit register to another to each element."""
    spec = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return plt.elementwise_inline_asm(
        f"{instruction} $0, $1;", args=[x], constraints="=r,r", pack=1, result_shape_dtypes=[spec]
    )[0]


def unsupported_reason(problem: Problem, chip: Chip, dtype: jnp.dtype, precision: str) -> str | None:
    """Why no Triton kernel can take a problem."""
    if 0 < chip.capability < 80:
        return f"XLA compiles Triton kernels for sm_80 and later, not {chip.architecture}"
    if dtype not in DTYPES:
        return f"it takes bfloat16, float16 and float32, not {dtype}"
    algorithms = {"float32": _PASSES, "bfloat16": ["BF16_BF16_F32"]}.get(dtype.name, [])
    if precision not in ("default", "high", "highest", *algorithms):
        return f"it does not multiply {dtype} by the algorithm {precision}"
    for name, spec in (*problem.operands, *problem.outputs.items()):
        if spec.dtype.name not in _READABLE:
            return f"it does not read {spec.dtype}, the dtype of {name}"
        if spec.dtype.name.startswith("float8") and chip.capability < 89:
            return f"Triton reads {spec.dtype} only on sm_89 and later"
        # Pallas widens its offsets beyond 2^32 bytes, but they are signed.
        if spec.dtype.itemsize == 1 and 2**31 < math.prod(spec.shape) <= 2**32:
            return f"Pallas cannot address {name}, which has between 2^31 and 2^32 one-byte elements"
    return None


def missing_lowering() -> str | None:
    """The refusal for a JAX without Triton. Check it last: an older JAX cures no other refusal."""
    if plt is None:
        return (
            f"JAX {jax.__version__} has no Triton lowering; this package's triton extra installs one that has"
        )
    return None


def divide(x: jax.Array, divisor: jax.Array | int) -> tuple[jax.Array, jax.Array]:
    """`divmod` of numbers that are not negative."""
    return lax.div(x, jnp.int32(divisor)), lax.rem(x, jnp.int32(divisor))


def _on_magnitudes(operation: Callable[..., jax.Array], x: jax.Array, y: jax.Array) -> jax.Array:
    """`lax.div` or `lax.rem`, by way of unsigned integers.

    Triton takes the quotients of an aligned run of integers to be equal, and their remainders to ascend. It
    then computes only the first of each run, which is wrong if they are negative.
    """
    if x.dtype != jnp.int32:
        return operation(x, y)
    magnitude = operation(abs(x).astype(jnp.uint32), abs(y).astype(jnp.uint32)).astype(jnp.int32)
    return lax.select((x ^ y if operation is lax.div else x) < 0, -magnitude, magnitude)


def _keeping_nan(operation: Callable[..., jax.Array], x: jax.Array, y: jax.Array) -> jax.Array:
    """Pallas lowers `lax.max` and `lax.min` to forms that drop a NaN, so a ReLU would hide one."""
    if x.dtype != jnp.float32:
        return operation(x, y)
    return lax.select((x == x) & (y == y), operation(x, y), lax.full_like(x, jnp.nan))


_RULES: elementwise.Rules = {
    "div": functools.partial(_on_magnitudes, lax.div),
    "rem": functools.partial(_on_magnitudes, lax.rem),
    "max": functools.partial(_keeping_nan, lax.max),
    "min": functools.partial(_keeping_nan, lax.min),
}


@dataclasses.dataclass(frozen=True)
class Index:
    """Positions along one axis of an array: one for each row of a block, or one for each column."""

    values: jax.Array
    axis: Literal[0, 1]
    inside: jax.Array | None = None
    """Which of them may be touched. None is all, and generates no code."""

    @classmethod
    def span(cls, start: jax.Array | int, count: int, axis: Literal[0, 1]) -> Self:
        return cls(start + lax.iota(jnp.int32, count), axis)

    @classmethod
    def block(cls, number: jax.Array | int, count: int, axis: Literal[0, 1], size: int) -> Self:
        """One of the blocks of an axis of `size`. The last may be short."""
        index = cls.span(number * count, count, axis)
        return index.below(size) if size % count else index

    def where(self, condition: jax.Array) -> Self:
        return dataclasses.replace(self, inside=condition if self.inside is None else self.inside & condition)

    def below(self, limit: jax.Array | int) -> Self:
        return self.where(self.values < limit)

    def along(self, axis: Literal[0, 1]) -> Self:
        return dataclasses.replace(self, axis=axis)

    def map(self, function: Callable[[jax.Array], jax.Array]) -> Self:
        return dataclasses.replace(self, values=function(self.values))

    def spread(self, vector: jax.Array) -> jax.Array:
        """A value for each position, in the shape that broadcasts against the block."""
        return jnp.expand_dims(vector, 1 - self.axis)


type Position = Index | jax.Array | int


def gather(ref: Ref, *positions: Position, other: float = 0) -> jax.Array:
    """A scalar, a vector or a whole block, with `other` wherever an index is not inside."""
    if not _indices(positions):
        return ref[positions]
    view, mask = _view(ref, positions)
    return plt.load(view, mask=mask, other=None if mask is None else jnp.full((), other, ref.dtype))


def load(ref: Ref, *positions: Position, other: float = 0) -> jax.Array:
    """As `gather`, with a vector made the row or column that broadcasts against the block."""
    found = gather(ref, *positions, other=other)
    return _indices(positions)[0].spread(found) if found.ndim == 1 else found


def load_shared(ref: Ref, *positions: Position) -> jax.Array:
    """As `load`, from an array that has size 1 wherever it is constant."""
    return load(ref, *(at if size > 1 else 0 for at, size in zip(positions, ref.shape, strict=True)))


def store(ref: Ref, value: jax.Array, *positions: Position) -> None:
    """`value` has the shape that `load` or `gather` would give."""
    if not _indices(positions):
        ref[positions] = value.astype(ref.dtype)
        return
    view, mask = _view(ref, positions)
    plt.store(view, value.astype(ref.dtype).reshape(view.shape), mask=mask)


def _indices(positions: Sequence[Position]) -> list[Index]:
    return [at for at in positions if isinstance(at, Index)]


def _view(ref: Ref, positions: Sequence[Position]) -> tuple[Ref, jax.Array | None]:
    """A single row or column is addressed as a vector, which Triton can lay out to suit its users."""
    indices = _indices(positions)
    is_matrix = len({index.axis for index in indices}) == 2

    def shaped(index: Index, vector: jax.Array) -> jax.Array:
        return index.spread(vector) if is_matrix else vector

    view = ref.at[tuple(shaped(at, at.values) if isinstance(at, Index) else at for at in positions)]
    masks = [shaped(index, index.inside) for index in indices if index.inside is not None]
    mask = jnp.broadcast_to(functools.reduce(operator.and_, masks), view.shape) if masks else None
    return view, mask


@dataclasses.dataclass(frozen=True)
class Multiplier:
    """Matrix products with float32 sums, for operands that stand for `dtype`."""

    chip: Chip
    dtype: jnp.dtype
    algorithm: str | None
    """A `DotAlgorithmPreset`'s name, for float32."""

    @classmethod
    def of(cls, chip: Chip, dtype: jnp.dtype, precision: str, *, highest: str = "F32_F32_F32") -> Self:
        """As in XLA, "default" and "high" are TF32. AMD's matrix cores multiply float32 as it is."""
        if dtype.itemsize < 4:
            return cls(chip, dtype, None)
        levels = {"default": "TF32_TF32_F32", "high": "TF32_TF32_F32", "highest": highest}
        if chip.platform == "rocm" or chip.interpreted:
            levels = dict.fromkeys(levels, "F32_F32_F32")
        return cls(chip, dtype, levels.get(precision, precision))

    @property
    def passes(self) -> int:
        """Its cost, in 16-bit products."""
        return 1 if self.algorithm is None else _PASSES[self.algorithm]

    def operand(self, x: jax.Array) -> jax.Array:
        """Casts an operand, and rounds it to TF32 where the tensor cores would truncate. Call it once."""
        x = x.astype(jnp.float32).astype(self.dtype) if x.dtype != self.dtype else x
        if self.algorithm != "TF32_TF32_F32" or not runs_ptx(self.chip):
            return x
        return ptx("cvt.rna.tf32.f32", x)

    @property
    def narrowed(self) -> jnp.dtype:
        """What the algorithm casts its operands to."""
        narrow = {"BF16_BF16_F32": jnp.bfloat16, "F16_F16_F32": jnp.float16}
        return jnp.dtype(narrow.get(self.algorithm or "", jnp.float32))

    def __call__(self, lhs: jax.Array, rhs: jax.Array, contracted: tuple[int, int] = (1, 0)) -> jax.Array:
        numbers = (((contracted[0],), (contracted[1],)), ((), ()))
        precision: Any = self.algorithm or lax.Precision.DEFAULT
        if self.chip.interpreted:  # A CPU has few of the algorithms.
            lhs, rhs = (x.astype(self.narrowed).astype(jnp.float32) for x in (lhs, rhs))
            precision = lax.Precision.HIGHEST
        return lax.dot_general(lhs, rhs, numbers, precision, jnp.float32)


def launch(
    body: Callable[[Refs], None],
    inputs: Arrays,
    outputs: Specs,
    *,
    name: str,
    chip: Chip,
    grid: tuple[int, ...],
    warps: int,
    stages: int,
) -> dict[str, jax.Array]:
    """Runs `body(refs)` for each point of `grid`, whose first axis varies fastest."""

    def kernel(input_refs: Refs, *output_refs: Ref) -> None:
        with elementwise.overriding(_RULES):
            body(input_refs | dict(zip(outputs, output_refs, strict=True)))

    results = pl.pallas_call(
        kernel,
        out_shape=list(outputs.values()),
        grid=grid,
        name=name,
        interpret=chip.interpreted,
        compiler_params=plt.CompilerParams(num_warps=warps, num_stages=stages),
    )(dict(inputs))
    return dict(zip(outputs, results, strict=True))
