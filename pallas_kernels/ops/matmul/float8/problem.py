"""One pass over a matrix that gives its FP8 copies for sums along either axis.

    x            [*outer, *inner, A, 128, B, 128], where the rows are `inner`, A and 128
    rows         as x, with a scale for each 128 of a row
    columns      [*outer, B, 128, *inner, A, 128]: x transposed, as FP8 tensor cores need it
    <name>_scale as <name>, without its last axis

The blocks have axes of their own, so that no device gets a part of one.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.core.backend import XLA
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.kernel import Kernel, Priority
from pallas_kernels.core.problem import Arrays, Problem, Specs
from pallas_kernels.ops.matmul.float8.scales import DTYPE, magnitudes, scale_and_inverse

BLOCK = 128


@dataclasses.dataclass(frozen=True, kw_only=True)
class Float8Cast(Problem):
    operation: ClassVar[str] = "float8_cast"
    is_auxiliary: ClassVar[bool] = True

    inner_axes: int
    is_square: bool
    """Whether all rows of a block of 128 x 128 get the same scale, as a weight's do."""
    copies: tuple[str, ...]
    """Of "rows" and "columns"."""

    @property
    def x(self) -> jax.ShapeDtypeStruct:
        return self.inputs["x"]

    @property
    def outer_axes(self) -> int:
        return self.x.ndim - 4 - self.inner_axes

    def order(self, copy: str) -> list[int]:
        """The axes of x, as this copy has them."""
        axes, outer = list(range(self.x.ndim)), self.outer_axes
        return axes if copy == "rows" else [*axes[:outer], *axes[-2:], *axes[outer:-2]]

    @property
    def matrices(self) -> tuple[int, int, int]:
        """Their number, rows and columns."""
        shape, outer = self.x.shape, self.outer_axes
        return math.prod(shape[:outer]), math.prod(shape[outer:-2]), math.prod(shape[-2:])

    @property
    def outputs(self) -> Specs:
        outputs = {}
        for copy in self.copies:
            shape = tuple(self.x.shape[axis] for axis in self.order(copy))
            outputs[copy] = jax.ShapeDtypeStruct(shape, DTYPE)
            outputs[f"{copy}_scale"] = jax.ShapeDtypeStruct(shape[:-1], jnp.float32)
        return outputs

    def axes(self, name: str) -> tuple[str | None, ...]:
        rank, order = self.x.ndim, self.order("rows" if name == "x" else name.removesuffix("_scale"))
        labels = tuple(None if axis in (rank - 3, rank - 1) else f"axis_{axis}" for axis in order)
        return labels[:-1] if name.endswith("_scale") else labels

    def needing_only(self, outputs: frozenset[str]) -> Self:
        copies = tuple(copy for copy in self.copies if outputs & {copy, f"{copy}_scale"})
        return self if copies == self.copies else dataclasses.replace(self, copies=copies)

    @property
    def flops(self) -> float:
        return 0.0

    def signature(self) -> dict[str, int | str | bool]:
        sizes = dict(zip(("batch", "m", "n"), self.matrices, strict=True))
        return {
            **sizes,
            "dtype": self.x.dtype.name,
            "square": self.is_square,
            "copies": "+".join(self.copies),
        }

    def bucketed(self) -> Self:
        return self


def widened(x: jax.Array) -> jax.Array:
    """To float32. On a GPU, XLA would cancel this cast against one to 16 bits, and so skip a rounding."""
    return (lax.optimization_barrier(x) if x.dtype.itemsize < 4 else x).astype(jnp.float32)


def in_plain_jax(problem: Float8Cast, inputs: Arrays) -> Arrays:
    x, outputs = widened(inputs["x"]), {}
    for copy in problem.copies:
        blocked = (-3, -1) if problem.is_square else (-1,) if copy == "rows" else (-3,)
        scale, inverse = scale_and_inverse(magnitudes(x).max(blocked, keepdims=True))
        inverse = lax.optimization_barrier(inverse)  # Or XLA may choose it anew for each element.
        outputs[copy] = (x * inverse).astype(DTYPE).transpose(problem.order(copy))
        outputs[f"{copy}_scale"] = jnp.broadcast_to(scale, x.shape).transpose(problem.order(copy))[..., 0]
    return lax.optimization_barrier(outputs)  # Without it XLA may skip the rounding.


def sample(problem: Float8Cast, key: jax.Array) -> Arrays:
    return {"x": jax.random.normal(key, problem.x.shape, problem.x.dtype)}


def error(problem: Float8Cast, inputs: Arrays, outputs: Arrays) -> jax.Array:
    """Every kernel gives the same bits."""
    differs = [(outputs[name] != x).any() for name, x in in_plain_jax(problem, inputs).items()]
    return jnp.where(jnp.stack(differs).any(), jnp.inf, 0)


@dataclasses.dataclass(frozen=True)
class NoKnobs:
    pass


class XlaCast(Kernel[Float8Cast, NoKnobs]):
    name = "xla/Float8Cast"
    backend = XLA
    is_library = True

    def priority(self, problem: Float8Cast, chip: Chip) -> Priority | None:
        return Priority.LIBRARY

    def refusal(self, problem: Float8Cast, chip: Chip) -> None:
        return None

    def configs(self, problem: Float8Cast, chip: Chip) -> Sequence[NoKnobs]:
        return [NoKnobs()]

    def run(self, problem: Float8Cast, config: NoKnobs, chip: Chip, inputs: Arrays) -> Arrays:
        return in_plain_jax(problem, inputs)


KERNEL = XlaCast()
