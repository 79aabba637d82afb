"""A matrix product as the dispatcher sees it: how it is sharded, and the key that it is tuned under."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from pallas_kernels.core.precision import sum_dtype
from pallas_kernels.core.problem import Arrays, PassName, describe_operands
from pallas_kernels.core.quantized import count_blocks
from pallas_kernels.ops.matmul import epilogue, tuning_key
from pallas_kernels.ops.matmul.activation import times
from pallas_kernels.ops.matmul.contraction import Labels, operands_for, parts_of
from pallas_kernels.ops.matmul.flat import flat_problem
from pallas_kernels.ops.matmul.product import Product, is_float8

_TYPICAL_ROWS = 128


class MatmulPass(PassName):
    FORWARD = "forward"
    LHS_GRADIENT = "lhs_gradient"
    RHS_GRADIENT = "rhs_gradient"


@dataclasses.dataclass(frozen=True, kw_only=True)
class MatmulProblem(Product):
    operation: ClassVar[str] = "matmul"
    passes: ClassVar[type[PassName]] = MatmulPass

    pass_name: PassName = MatmulPass.FORWARD
    compute_dtype: jnp.dtype | None = None
    """What `rounding.py` turns the factors into. No kernel sees a problem that has one."""

    @property
    def computes_in_float8(self) -> bool:
        return self.compute_dtype is not None and is_float8(self.compute_dtype)

    @property
    def unfused_dtype(self) -> jnp.dtype:
        """Of a product ahead of a separate epilogue: the result's, as in XLA, unless it could overflow."""
        is_narrow = self.out_dtype.itemsize == 1 or self.out_dtype == jnp.float16
        return self.accumulator_dtype if is_narrow and self.has_epilogue else self.out_dtype

    def axes(self, name: str) -> tuple[str | None, ...]:
        return tuple(label if self._can_split(label) else None for label in self.labels(name))

    def broadcasts(self, name: str) -> bool:
        return True

    @property
    def is_consistent(self) -> bool:
        """Whether each factor is shared only along "batch", and has one scale or one for each block."""
        inputs = self.gathered.inputs
        for factor in ("lhs", *self.rhs_names):
            shape = inputs[factor].shape
            if shape[1:] != tuple(self.sizes[label] for label in self.labels(factor)[1:]):
                return False
            if block := self.block(factor):
                counts = zip(inputs[f"{factor}_scale"].shape, count_blocks(shape, block), strict=True)
                if any(count not in (1, blocks) for count, blocks in counts):
                    return False
        by_block = [parts_of("lhs")[1:], parts_of("rhs")[1:] + parts_of("up")[1:]]
        return all(len({inputs[x].shape[1:] for x in names if x in inputs}) <= 1 for names in by_block)

    def around_sum(
        self, inputs: Arrays, run: Callable[[Self, Arrays], Arrays], add_up: Callable[[jax.Array], jax.Array]
    ) -> Arrays:
        """With the contraction split among devices, the epilogue has to wait for the sum."""
        # An 8-bit result is too narrow to add partial sums in.
        dtype = self.accumulator_dtype if self.out_dtype.itemsize == 1 else self.unfused_dtype
        bare = dataclasses.replace(self, activation=None, keeps_products=False, out_dtype=dtype)
        products = []
        for rhs in self.rhs_names:
            own = operands_for(rhs, inputs)
            products.append(add_up(run(bare.with_operands(own), own)["out"]).astype(self.accumulator_dtype))
        outputs = epilogue.finish_whole(self, products, inputs)
        return {name: jnp.broadcast_to(x, self.outputs[name].shape) for name, x in outputs.items()}

    def _can_split(self, label: str) -> bool:
        if label in ("group", self.ragged):
            return False
        for factor in ("lhs", *self.rhs_names):
            block, labels = self.block(factor), self.labels(factor)
            if block is not None and label in labels:
                axis = labels.index(label)
                count = self.inputs[f"{factor}_scale"].shape[axis]
                if count not in (0, 1) and count * block[axis] != self.sizes[label]:
                    return False  # The short last block would end up in the middle.
        return True

    def signature(self) -> dict[str, int | str | bool]:
        return tuning_key.signature(self)

    @property
    def token_counts(self) -> tuple[str]:
        return ("k" if self.pass_name is MatmulPass.RHS_GRADIENT else "m",)

    def as_ranked(self) -> Self:
        """The flat problem for which a config is chosen, by a kernel whose tiles decide its order of sums."""
        flat = flat_problem(self)
        if not self.reproducible:
            return flat
        one = flat.with_operands({name: x.update(shape=(1, *x.shape[1:])) for name, x in flat.operands})
        typical = tuning_key.resized(one, "m", _TYPICAL_ROWS * one.groups)
        return dataclasses.replace(typical, keeps_products=self.activation is not None)

    def scaled_and_rounded(self, scale: float) -> Self:
        """A bare product, times `scale` and in the dtype of its factors."""
        return dataclasses.replace(
            self, out_dtype=self.dtype, activation=None if scale == 1 else times(scale)
        )

    def bucketed(self) -> Self:
        return tuning_key.bucketed(self, *self.token_counts)


def plain_product(inputs: Any, lhs: Labels, rhs: Labels, out: Labels, **options: Any) -> MatmulProblem:
    """With a result in `sum_dtype`. `inputs` have the batch axis, and the labels lack it."""
    return MatmulProblem(
        operands=describe_operands(inputs),
        lhs_axes=("batch", *lhs),
        rhs_axes=("batch", *rhs),
        out_axes=("batch", *out),
        out_dtype=sum_dtype(inputs["lhs"].dtype),
        **options,
    )
