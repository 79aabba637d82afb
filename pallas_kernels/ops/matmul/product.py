"""What a contraction computes: its dtypes and precision, its epilogue, and so its outputs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.core.precision import name_of
from pallas_kernels.core.problem import Specs, is_symbolic
from pallas_kernels.ops.matmul.activation import Activation
from pallas_kernels.ops.matmul.contraction import ADDENDS, Contraction


def is_float8(dtype: jnp.dtype) -> bool:
    """Whether it is any float that is stored in a byte or less."""
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize == 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Product(Contraction):
    out_dtype: jnp.dtype
    precision: Any = None
    """As `lax.dot_general` takes it, with the default of the moment filled in. None is the fastest."""
    fast_accumulation: bool = False
    """Whether FP8 tensor cores may keep the whole sum, in their own few bits. Gradients do not inherit it."""
    activation: Activation | None = None
    keeps_products: bool = False
    """Whether the outputs hold the activation's inputs, `product` and `up_product`, beside `out`."""
    reproducible: bool = False
    """Whether every row must be summed in one order, whatever the shape. Gradients do not inherit it."""

    @property
    def is_reproducible(self) -> bool:
        return self.reproducible

    @property
    def has_fixed_bits(self) -> bool:
        return self.reproducible

    @functools.cached_property
    def dtype(self) -> jnp.dtype:
        """The nominal dtype of the factors: that of one that is not quantized, or else bfloat16."""
        plain = [self.inputs[name].dtype for name in ("lhs", "rhs") if self.block(name) is None]
        return plain[0] if plain else jnp.dtype(jnp.bfloat16)

    @property
    def accumulator_dtype(self) -> jnp.dtype:
        widest = self.out_dtype if self.out_dtype.itemsize > self.dtype.itemsize else self.dtype
        if jnp.issubdtype(self.out_dtype, jnp.inexact) and not jnp.issubdtype(widest, jnp.inexact):
            widest = self.out_dtype
        is_narrow = jnp.issubdtype(widest, jnp.floating) and widest.itemsize < 4
        return jnp.dtype(jnp.float32) if is_narrow else widest

    @functools.cached_property
    def kept_dtype(self) -> jnp.dtype:
        """The dtype in which the factors are multiplied, unless both stay in 8 bits."""
        return self.dtype if self.dtype.itemsize > 1 else jnp.dtype(jnp.bfloat16)

    @property
    def saved_dtype(self) -> jnp.dtype:
        """The dtype of `product` and `up_product`: as precise as the result, and with the range of the sums.

        In float16, a product could overflow that the activation or the gate brings back into range.
        """
        is_enough = self.kept_dtype != jnp.float16 and self.kept_dtype.itemsize >= self.out_dtype.itemsize
        return self.kept_dtype if is_enough else self.accumulator_dtype

    @property
    def has_epilogue(self) -> bool:
        return self.activation is not None or any(map(self.has, (*ADDENDS, "up")))

    @property
    def is_quantized(self) -> bool:
        return self.lhs_block is not None or self.rhs_block is not None

    @property
    def has_zero_points(self) -> bool:
        return self.has("lhs_zero") or self.has("rhs_zero")

    @property
    def sums_integers(self) -> bool:
        """Whether it is an exact sum of int8 products, which fits in int32 and is scaled afterwards."""
        factors = ("lhs", *self.rhs_names)
        if self.has_zero_points or self.ragged_role == "k" or is_symbolic(self.k) or self.k >= 1 << 17:
            return False
        return all(
            self.inputs[name].dtype == jnp.int8 and self._has_one_scale_along_k(name) for name in factors
        )

    @property
    def scales_after_sum(self) -> bool:
        """Whether every implementation multiplies two quantized factors as they are, and so rounds none."""
        are_float8 = all(
            is_float8(self.inputs[name].dtype) and self._has_one_scale_along_k(name)
            for name in ("lhs", *self.rhs_names)
        )
        return not (self.ragged or self.has_zero_points) and (are_float8 or self.sums_integers)

    @property
    def has_float16_range(self) -> bool:
        """Whether the factors are multiplied as float16, so that no sum can overflow."""
        return self.kept_dtype == jnp.float16 or self.precision_name.startswith("F16")

    def may_leave_range(self, factor: str, scale_waits: Callable[[str], bool]) -> bool:
        """Whether its bare codes would meet values that have the range of the sums, as `scaling` explains.

        `scale_waits` says whether an implementation applies a quantized factor's scales after multiplying.
        """
        other = "rhs" if factor == "lhs" else "lhs"
        is_narrow = scale_waits(other) if self.block(other) else self.inputs[other].dtype.itemsize == 1
        return bool(self.block(factor)) and scale_waits(factor) and not (is_narrow or self.has_float16_range)

    def _has_one_scale_along_k(self, factor: str) -> bool:
        if (scale := self.inputs.get(f"{factor}_scale")) is None:
            return False
        return all(
            size == 1 for x, size in zip(self.labels(factor), scale.shape, strict=True) if self.role(x) == "k"
        )

    @property
    def is_plain(self) -> bool:
        """Whether it is a bare product, such as the vendor's library does well."""
        return not (self.has_epilogue or self.is_quantized or self.ragged)

    @property
    def precision_name(self) -> str:
        return name_of(self.precision)

    @property
    def outputs(self) -> Specs:
        shape = tuple(self.sizes[label] for label in self.out_axes)
        kept = ("product", "up_product")[: len(self.rhs_names)] if self.keeps_products else ()
        return {
            "out": jax.ShapeDtypeStruct(shape, self.out_dtype),
            **dict.fromkeys(kept, jax.ShapeDtypeStruct(shape, self.saved_dtype)),
        }

    @property
    def profile_name(self) -> str:
        """The name of its kernel in a profile, such as "matmul_forward_gated"."""
        kinds = {"gated": self.has("up"), "ragged": self.ragged, "quantized": self.is_quantized}
        return "_".join([self.operation, self.pass_name, *filter(kinds.get, kinds)])
