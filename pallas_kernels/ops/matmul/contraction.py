"""The axes of a matrix product, and the sizes that follow from them.

Axes carry labels, as in an einsum, so that any of them may be sharded. A label's role follows from where it
appears: in both factors and the result (batch), in the result and one factor (m, n), or in both factors
alone (k). Every operand starts with the axis "batch", which is there for `vmap` and may have size 1.

    lhs, rhs                       the factors
    up                             a second rhs, for activation(lhs @ rhs) * (lhs @ up)
    lhs_scale, rhs_scale, up_scale float32, one for each block of a quantized factor, or size 1 along an axis
    lhs_zero, rhs_zero, up_zero    zero points, shaped like the scales
    bias, residual, constant_<i>   the result's rank, with size 1 wherever they are constant
    up_bias                        added to lhs @ up. In a ragged product each group has its own biases
    group_sizes                    int32 [batch, group], which divides the axis `ragged` into groups
    lhs_rows, rhs_rows             int32 [batch, ragged]: a plain factor is gathered along the axis `ragged`
    group_start                    int32 [batch], where the first group starts if not at 0

`flat.py` turns any contraction into one with a single axis for each role.
"""

import dataclasses
import functools
import math
from typing import Literal, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.core.problem import Arrays, Problem
from pallas_kernels.core.quantized import dequantize

type Role = Literal["batch", "group", "m", "n", "k"]
type Labels = tuple[str, ...]

FACTORS = ("lhs", "rhs", "up")
ROWS_OF = {"lhs": "lhs_rows", "rhs": "rhs_rows"}
GROUPING = ("group_sizes", "group_start")
BIAS_OF = {"rhs": "bias", "up": "up_bias"}
ADDENDS = (*BIAS_OF.values(), "residual")


def parts_of(factor: str) -> tuple[str, str, str]:
    """The operands that a factor may have."""
    return factor, f"{factor}_scale", f"{factor}_zero"


def factor_of(name: str) -> str:
    """The factor that a scale or a zero point belongs to. Any other name stays."""
    return name.removesuffix("_scale").removesuffix("_zero")


def is_by_block(name: str) -> bool:
    return factor_of(name) != name


@dataclasses.dataclass(frozen=True, kw_only=True)
class Contraction(Problem):
    lhs_axes: Labels
    rhs_axes: Labels
    out_axes: Labels
    ragged: str | None = None
    """The label of the axis that `group_sizes` divides. Indices outside the groups give or add zeros.

    What an epilogue makes of those zeros is left open.
    """
    lhs_block: tuple[int, ...] | None = None
    """How many elements share a scale, along each axis of a quantized factor."""
    rhs_block: tuple[int, ...] | None = None

    def labels(self, name: str) -> Labels:
        """The axes of an input or output."""
        if name in GROUPING:
            return ("batch", "group") if name == "group_sizes" else ("batch",)
        if name in ROWS_OF.values():
            return self.labels(name.removesuffix("_rows"))[:2]
        if factor_of(name) in FACTORS:
            return self.lhs_axes if name.startswith("lhs") else self.rhs_axes
        if name in BIAS_OF.values() and "group" in self.rhs_axes:
            return ("batch", "group", *self.out_axes[1:])
        return self.out_axes

    def with_batch_axis(self, arrays: Arrays) -> dict[str, jax.Array]:
        """Adds "batch" to arrays that lack it, by a reshape: shardings propagate through that both ways."""
        return {
            name: x if x.ndim == len(self.labels(name)) else x.reshape(1, *x.shape)
            for name, x in arrays.items()
        }

    def block(self, factor: str) -> tuple[int, ...] | None:
        return self.lhs_block if factor == "lhs" else self.rhs_block

    @property
    def gathers(self) -> bool:
        return any(map(self.has, ROWS_OF.values()))

    @functools.cached_property
    def gathered(self) -> Self:
        """The same product of what `gather` gives."""
        return self.with_operands(jax.eval_shape(gather, dict(self.inputs))) if self.gathers else self

    def dequantized(self, inputs: Arrays, factor: str, dtype: DTypeLike) -> jax.Array:
        block, (values, scale, zero) = self.block(factor), parts_of(factor)
        assert block is not None
        return dequantize(inputs[values], inputs[scale], block, dtype, inputs.get(zero))

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        """The size of each label."""
        if self.gathers:
            return self.gathered.sizes
        sizes: dict[str, int] = {}
        for name, spec in self.operands:
            for label, size in zip(self.labels(name), spec.shape, strict=True):
                if sizes.get(label, 1) == 1 and (label == "batch" or not is_by_block(name)):
                    sizes[label] = size
        return sizes

    def role(self, label: str) -> Role:
        if label == "group":
            return "group"
        if label not in self.out_axes:
            return "k"
        if label not in self.lhs_axes:
            return "n"
        if label not in self.rhs_axes or (label == "batch" and self._batch_is_more_rows):
            return "m"
        return "batch"

    @functools.cached_property
    def _batch_is_more_rows(self) -> bool:
        """Whether `vmap` mapped only the rows, so that one tall product can replace many short ones."""
        mapped = {name for name, spec in self.operands if spec.shape[0] != 1}
        others = set(self.lhs_axes[1:]) & set(self.rhs_axes) & set(self.out_axes)
        # The flat problem must give the same answer, and it no longer shows axes of size 1.
        has_batch = any(self.sizes[label] != 1 for label in others)
        rows_lead = not (self.lhs_transposed or has_batch or self.ragged)
        return rows_lead and "lhs" in mapped and mapped <= {*parts_of("lhs"), "residual"}

    def in_role(self, role: Role) -> Labels:
        """The labels of one role, in the order in which they are merged."""
        return tuple(
            x for x in dict.fromkeys((*self.out_axes, *self.lhs_axes, *self.rhs_axes)) if self.role(x) == role
        )

    def extent(self, role: Role) -> int:
        return self._extents[role]

    @functools.cached_property
    def _extents(self) -> dict[Role, int]:
        """A cost model asks for these thousands of times."""
        roles: tuple[Role, ...] = ("batch", "group", "m", "n", "k")
        return {role: math.prod(self.sizes[label] for label in self.in_role(role)) for role in roles}

    @property
    def batch(self) -> int:
        return self.extent("batch")

    @property
    def groups(self) -> int:
        return self.extent("group")

    @property
    def m(self) -> int:
        return self.extent("m")

    @property
    def n(self) -> int:
        return self.extent("n")

    @property
    def k(self) -> int:
        return self.extent("k")

    @functools.cached_property
    def lhs_transposed(self) -> bool:
        """Whether lhs is stored as [k, m]."""
        return self._minor_role(self.lhs_axes) == "m"

    @functools.cached_property
    def rhs_transposed(self) -> bool:
        """Whether rhs is stored as [n, k]."""
        return self._minor_role(self.rhs_axes) == "k"

    def _minor_role(self, labels: Labels) -> Role:
        return next((role for role in map(self.role, reversed(labels[1:])) if role in ("m", "n", "k")), "k")

    @property
    def ragged_role(self) -> Role | None:
        """It is "m" where each group of rows has its own rhs, and "k" where each group has its own result."""
        return None if self.ragged is None else self.role(self.ragged)

    @property
    def rhs_names(self) -> tuple[str, ...]:
        return ("rhs", "up") if self.has("up") else ("rhs",)

    def scale_depth(self, factor: str) -> int | None:
        """In a flat problem, how many k share a scale. None if all do, or if there is no scale."""
        block, axis = self.block(factor), self.labels(factor).index("k")
        return None if block is None or self.inputs[f"{factor}_scale"].shape[axis] == 1 else block[axis]

    @property
    def flops(self) -> float:
        return 2.0 * self.batch * self.m * self.n * self.k * len(self.rhs_names)


def gather(inputs: Arrays) -> dict[str, jax.Array]:
    """With any rows picked from their factor. Both have the batch axis, or both lack it."""
    arrays = dict(inputs)
    for factor, name in ROWS_OF.items():
        if (rows := arrays.pop(name, None)) is not None:
            arrays[factor] = jnp.take_along_axis(
                arrays[factor], rows[..., None], -2, "promise_in_bounds", wrap_negative_indices=False
            )
    return arrays


def operands_for(rhs: str, inputs: Arrays, *, with_bias: bool = False) -> dict[str, jax.Array]:
    """The operands of lhs times one of `rhs_names`, which is renamed "rhs"."""
    sources = {name: name for name in (*parts_of("lhs"), *ROWS_OF.values(), *GROUPING)}
    sources |= dict(zip(parts_of("rhs"), parts_of(rhs), strict=True))
    sources |= {"bias": BIAS_OF[rhs]} if with_bias else {}
    return {name: inputs[source] for name, source in sources.items() if source in inputs}
