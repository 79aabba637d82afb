"""The part of a kernel's plan that does not depend on its instructions: its operands, tiles and outputs."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import ClassVar, Protocol

import jax
import jax.numpy as jnp

from pallas_kernels.core.problem import Specs
from pallas_kernels.ops.matmul import epilogue, scaling
from pallas_kernels.ops.matmul.problem import MatmulProblem
from pallas_kernels.ops.matmul.scheduler import Scheduler, WorkTile

HALVES = (jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16))
FLOAT8S = (jnp.dtype(jnp.float8_e4m3fn), jnp.dtype(jnp.float8_e5m2))
STORABLE = (*HALVES, jnp.dtype(jnp.float32))
_HEADROOM = 4.0**7
"""Divided by this, an integer code times the least bfloat16 is still exact, as a subnormal float32."""


class _Config(Protocol):
    @property
    def block_n(self) -> int: ...
    @property
    def splits(self) -> int: ...


@dataclasses.dataclass(frozen=True)
class MosaicPlan[C: _Config](abc.ABC):
    """How a kernel computes a flat problem."""

    problem: MatmulProblem
    config: C

    rounds_ahead: ClassVar[bool] = False
    """Whether float32 is rounded to TF32 before the kernel."""
    loads_with_tma: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def scheduler(self) -> Scheduler: ...

    @abc.abstractmethod
    def dtype_of(self, factor: str) -> jnp.dtype:
        """In which the factor reaches the kernel."""

    @abc.abstractmethod
    def keeps_values(self, factor: str) -> bool:
        """Whether the kernel applies the factor's scales. Otherwise it is dequantized ahead."""

    @property
    @abc.abstractmethod
    def lhs_transposed(self) -> bool:
        """Whether the kernel gets lhs as [k, m]."""

    @property
    @abc.abstractmethod
    def rhs_transposed(self) -> bool:
        """Whether the kernel gets rhs as [n, k]."""

    @property
    @abc.abstractmethod
    def scale_depth(self) -> int:
        """The k for each row of the scales that the kernel loads with each step."""

    @property
    @abc.abstractmethod
    def scale_rows(self) -> int:
        """How many such rows it needs."""

    @property
    def width(self) -> int:
        """The columns of a tile's product. A gate's two weights lie side by side."""
        return self.config.block_n * len(self.problem.rhs_names)

    @property
    def may_split(self) -> bool:
        """Whether split-K is open to the problem."""
        problem = self.problem
        splits_groups = problem.ragged == "m" and not problem.is_quantized
        return not problem.reproducible and (problem.ragged is None or splits_groups)

    @property
    def expected_tiles(self) -> float:
        """Of clusters, if there are any. On average, half of a group's last tile is empty."""
        scheduler, problem = self.scheduler, self.problem
        if problem.ragged != "m":
            return scheduler.most_tiles
        groups = min(problem.groups, problem.m)
        return max(groups, problem.m / scheduler.height + groups / 2) * scheduler.columns * scheduler.k_splits

    @property
    def expected_steps(self) -> float:
        scheduler, problem = self.scheduler, self.problem
        if problem.ragged != "k":
            return scheduler.steps
        return max(1, problem.k / problem.groups / scheduler.block_k + 0.5)

    def shifts_codes(self, factor: str) -> bool:
        """Whether the factor's codes take the power of two of their scales, as `scaling` explains.

        With short blocks that would slow the main loop, so there a fixed `headroom` keeps the sums in range.
        FP8 codes span too many powers of two for that.
        """
        codes, is_blocked = self.dtype_of(factor), factor in self.scaled_at_each_step
        has_headroom = (
            is_blocked
            and codes not in FLOAT8S
            and self.scale_depth << jax.dtypes.itemsize_bits(codes) <= _HEADROOM
        )
        return self._may_leave_range(factor) and not has_headroom

    @staticmethod
    def exponent_of(scale: jax.Array) -> jax.Array:
        """The conversions need it even, and at most zero. Products with whole codes are always exact."""
        return scaling.exponent_of(scale, most=0) & -2

    @property
    def headroom(self) -> float:
        """A fixed power of four by which unpacked codes and their zero points fall short in the loop."""
        is_needed = self.problem.has("rhs_zero") or not self.shifts_codes("rhs")
        return _HEADROOM if is_needed and self._may_leave_range("rhs") else 1.0

    def rest_of(self, factor: str, scale: jax.Array) -> jax.Array:
        """The part of a scale that the codes did not take."""
        if not self.shifts_codes(factor):
            return scale
        return scaling.shifted(scale.astype(jnp.float32), -self.exponent_of(scale))

    def _may_leave_range(self, factor: str) -> bool:
        """The other factor counts as bare codes only if its scales are applied along with this one's."""
        return self.problem.may_leave_range(
            factor, lambda name: self.keeps_values(name) and self._varies(name) == self._varies(factor)
        )

    def _scaled(self, varying: bool) -> tuple[str, ...]:
        factors = ("lhs", *self.problem.rhs_names)
        kept = [name for name in factors if self.keeps_values(name) and self.problem.has(f"{name}_scale")]
        return tuple(name for name in kept if self._varies(name) == varying)

    def _varies(self, factor: str) -> bool:
        """Zero points are applied at each step, and their scales come with them."""
        return self.problem.scale_depth(factor) is not None or self.problem.has(f"{factor}_zero")

    @functools.cached_property
    def scaled_at_each_step(self) -> tuple[str, ...]:
        return self._scaled(varying=True)

    @functools.cached_property
    def loaded_with_each_step(self) -> dict[str, jnp.dtype]:
        """The scales and zero points, with the dtypes in which they reach the kernel."""
        loaded = {f"{name}_scale": jnp.dtype(jnp.float32) for name in self.scaled_at_each_step}
        for name in filter(self.problem.has, [f"{name}_zero" for name in self.scaled_at_each_step]):
            dtype = self.problem.inputs[name].dtype
            loaded[name] = jnp.dtype(
                jnp.bfloat16 if dtype == jnp.bfloat16 or dtype.itemsize == 1 else jnp.float32
            )
        return loaded

    @functools.cached_property
    def scaled_at_the_end(self) -> tuple[str, ...]:
        return self._scaled(varying=False)

    @functools.cached_property
    def fuses_epilogue(self) -> bool:
        """Whether the kernel applies the epilogue. Otherwise it stores float32 products, and XLA does."""
        activation = self.problem.activation
        can_activate = activation is None or activation.unsupported_reason is None
        return self.config.splits == 1 and self.problem.out_dtype in STORABLE and can_activate

    @functools.cached_property
    def outputs(self) -> Specs:
        """What the kernel stores. Groups and splits count as more of the batch."""
        problem, batch = self.problem, self.scheduler.matrices
        dtypes = {name: x.dtype for name, x in problem.outputs.items()}
        if not self.fuses_epilogue:
            dtypes = dict.fromkeys(map(partial_name, problem.rhs_names), jnp.dtype(jnp.float32))
        # A store can stop at a group's end only in an array of one matrix, so there splits are more rows.
        shape = (1, batch * problem.m, problem.n) if problem.ragged == "m" else (batch, problem.m, problem.n)
        return {name: jax.ShapeDtypeStruct(shape, x) for name, x in dtypes.items()}

    def finish(
        self, work: WorkTile, products: Sequence[jax.Array], read: Callable[[str], jax.Array]
    ) -> dict[str, jax.Array]:
        """A block of each of `outputs`. As `epilogue.finish`, but it first applies the last scales."""
        scaled = []
        for name, product in zip(self.problem.rhs_names, products, strict=True):
            factors = [factor for factor in ("lhs", name) if factor in self.scaled_at_the_end]
            scales = [self.rest_of(factor, read(f"{factor}_scale")) for factor in factors]
            if work.is_outside is not None:  # Its zeros would not stop a NaN in the scale of padding.
                scales = [jnp.where(work.is_outside, 0, scale) for scale in scales]
            scaled.append(scaling.scaled(product, scales))
        if self.fuses_epilogue:
            return epilogue.finish(self.problem, scaled, read)
        return dict(zip(map(partial_name, self.problem.rhs_names), scaled, strict=True))


def partial_name(factor: str) -> str:
    return f"{factor}_partial"
