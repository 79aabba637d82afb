"""The two products of a chunk that differ from a plain one: the logits, and the sum of the weight gradient.

A chunk's logits are stored as the maximum of each block of columns, and their remainders below it. For 16-bit
factors the remainders are float16, which is most precise where the softmax is largest, at any size of logit.
Given a reference for each row, they are stored as exp(logit - reference), which the gradients multiply as is.
"""

import abc
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.core.padding import pad_to
from pallas_kernels.core.precision import sum_dtype
from pallas_kernels.core.problem import Arrays, PassName, Problem, Specs, bucket, is_symbolic
from pallas_kernels.ops.matmul.activation import Activation, trace_activation
from pallas_kernels.ops.matmul.contraction import Labels
from pallas_kernels.ops.matmul.problem import MatmulPass, MatmulProblem, plain_product

BLOCK = 128
"""The 16-bit columns that share their statistics. It is no knob, so tuning never changes the rounding."""


def block_width(dtype: jnp.dtype, columns: int) -> int:
    """No epilogue reduces wider logits, and XLA reduces whole rows fastest."""
    return BLOCK if dtype.itemsize == 2 or is_symbolic(columns) else columns


def weight_labels(vocabulary_axis: int) -> Labels:
    return ("width", "vocabulary") if vocabulary_axis else ("vocabulary", "width")


@dataclasses.dataclass(frozen=True, kw_only=True)
class HeadProduct(Problem):
    """A `MatmulProblem` and a step after it, which a kernel may fuse. Operands are named as the product's."""

    operation: ClassVar[str] = "loss"
    passes: ClassVar[type[PassName]] = MatmulPass

    precision: Any

    @property
    @abc.abstractmethod
    def product(self) -> MatmulProblem: ...

    @abc.abstractmethod
    def finish(self, product: jax.Array, inputs: Arrays) -> dict[str, jax.Array]:
        """`outputs` in plain JAX."""

    @abc.abstractmethod
    def _token_axis(self, name: str) -> int | None: ...

    def axes(self, name: str) -> tuple[None, ...]:
        return (None,) * {**self.inputs, **self.outputs}[name].ndim

    def product_inputs[T](self, inputs: Mapping[str, T]) -> dict[str, T]:
        return {name: inputs[name] for name in ("lhs", "rhs", "bias") if name in inputs}

    @property
    def dtype(self) -> jnp.dtype:
        return self.inputs["lhs"].dtype

    @property
    def flops(self) -> float:
        return self.product.flops

    @property
    def token_counts(self) -> tuple[str]:
        return self.product.token_counts

    def bucketed(self) -> Self:
        def resized(name: str, x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            axis = self._token_axis(name)
            return x.update(shape=tuple(max(8, bucket(n)) if i == axis else n for i, n in enumerate(x.shape)))

        return self.with_operands({name: resized(name, x) for name, x in self.operands})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Logits(HeadProduct):
    """lhs [1, tokens, width] times rhs, plus bias [1, 1, vocabulary], with labels [tokens].

    block_max, block_sum   [blocks, tokens]: a block's highest logit, and the sum of exp(remainder)
    label_logit            [tokens], or 0 if no column has the label
    remainders             [1, tokens, vocabulary], if it `keeps_remainders`
    remainder_sum          [blocks, tokens], if it `sums_remainders`
    exponentials           [1, tokens, vocabulary], if it has a reference [tokens]
    """

    pass_name: PassName = MatmulPass.FORWARD
    vocabulary_axis: int
    padding: int
    """How many last columns are outside the vocabulary. They are fewer than a block."""
    soft_cap: float | None
    keeps_remainders: bool
    sums_remainders: bool

    @functools.cached_property
    def product(self) -> MatmulProblem:
        labels = ("tokens", "width"), weight_labels(self.vocabulary_axis), ("tokens", "vocabulary")
        activation = self.soft_cap and _capping(self.soft_cap, sum_dtype(self.dtype))
        inputs = self.product_inputs(self.inputs)
        return plain_product(inputs, *labels, precision=self.precision, activation=activation)

    @property
    def columns(self) -> int:
        return self.inputs["rhs"].shape[1 + self.vocabulary_axis]

    @property
    def block(self) -> int:
        return block_width(self.dtype, self.columns)

    @property
    def stored(self) -> str | None:
        """The output with an element for each logit."""
        return "exponentials" if self.has("reference") else "remainders" if self.keeps_remainders else None

    @property
    def stored_dtype(self) -> jnp.dtype:
        return self.dtype if self.has("reference") or self.dtype.itemsize > 2 else jnp.dtype(jnp.float16)

    @property
    def outputs(self) -> Specs:
        tokens, dtype = self.inputs["lhs"].shape[1], sum_dtype(self.dtype)
        by_block = jax.ShapeDtypeStruct((pl.cdiv(self.columns, self.block), tokens), dtype)
        outputs = dict.fromkeys(
            ["block_max", "block_sum", *["remainder_sum"] * self.sums_remainders], by_block
        )
        outputs["label_logit"] = jax.ShapeDtypeStruct((tokens,), dtype)
        if self.stored:
            outputs[self.stored] = jax.ShapeDtypeStruct((1, tokens, self.columns), self.stored_dtype)
        return outputs

    def finish(self, product: jax.Array, inputs: Arrays) -> dict[str, jax.Array]:
        tokens, block, blocks = product.shape[1], self.block, pl.cdiv(self.columns, self.block)
        logits = pad_to(product[0], 1, block).reshape(tokens, blocks, block)
        is_inside = jnp.arange(blocks * block).reshape(blocks, block) < self.columns - self.padding
        if self.padding or is_symbolic(self.columns) or self.columns % block:
            logits = jnp.where(is_inside, logits, -jnp.inf)
        if block == BLOCK:
            block_max, block_sum = _in_two_passes(logits)
        else:
            block_max, block_sum = lax.platform_dependent(logits, cuda=_in_one_pass, default=_in_two_passes)
        remainders = logits - block_max[..., None]
        labels = inputs["labels"]
        picked = jnp.take_along_axis(product[0], labels[:, None], axis=1, mode="clip")[:, 0]
        outputs = {
            "block_max": block_max.T,
            "block_sum": block_sum.T,
            "remainder_sum": jnp.where(is_inside, remainders, 0).sum(2).T,
            "label_logit": jnp.where(labels < 0, 0, picked),
            "remainders": remainders.reshape(1, tokens, blocks * block)[..., : self.columns],
        }
        if self.has("reference"):
            exponentials = jnp.exp(logits - inputs["reference"][:, None, None])
            outputs["exponentials"] = exponentials.reshape(1, tokens, blocks * block)[..., : self.columns]
        return {name: outputs[name].astype(x.dtype) for name, x in self.outputs.items()}

    def signature(self) -> dict[str, int | str | bool]:
        options = {"keeps_remainders": self.keeps_remainders, "sums_remainders": self.sums_remainders}
        options["reference"] = self.has("reference")
        return self.product.signature() | {name: True for name, is_on in options.items() if is_on}

    def _token_axis(self, name: str) -> int | None:
        return {"lhs": 1, "labels": 0, "reference": 0}.get(name)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Accumulation(HeadProduct):
    """total [1, m, n] plus the product of lhs [1, tokens, m] and rhs [1, tokens, n], in place.

    If is_first [1] is not 0, the total is not read, so nothing has to zero it.
    """

    pass_name: PassName = MatmulPass.RHS_GRADIENT

    @functools.cached_property
    def product(self) -> MatmulProblem:
        return weight_gradient(self.product_inputs(self.inputs), self.precision)

    @property
    def outputs(self) -> Specs:
        return {"out": self.inputs["total"]}

    def finish(self, product: jax.Array, inputs: Arrays) -> dict[str, jax.Array]:
        return {"out": jnp.where(inputs["is_first"][0] != 0, product, inputs["total"] + product)}

    def signature(self) -> dict[str, int | str | bool]:
        return self.product.signature()

    def _token_axis(self, name: str) -> int | None:
        return 1 if name in ("lhs", "rhs") else None


def _in_two_passes(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Along the last axis: the highest logit, and the sum of exp(remainder)."""
    highest = jnp.maximum(logits.max(-1), jnp.finfo(logits.dtype).min)
    return highest, jnp.exp(logits - highest[..., None]).sum(-1)


def _in_one_pass(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The same, as an online softmax: long rows do not stay on the chip. A CPU would sum in one chain."""

    def merge(left: Any, right: Any) -> tuple[jax.Array, jax.Array]:
        leads, scale = left[0] > right[0], jnp.exp(-abs(left[0] - right[0]))
        upper, lower = jnp.where(leads, left[1], right[1]), jnp.where(leads, right[1], left[1])
        return jnp.maximum(left[0], right[0]), upper + lower * scale

    least, zero = jnp.finfo(logits.dtype).min, logits.dtype.type(0)
    counts = (logits != -jnp.inf).astype(logits.dtype)
    singles = jnp.maximum(logits, least), jnp.where(logits == jnp.inf, jnp.nan, counts)
    return lax.reduce(singles, (least, zero), merge, [logits.ndim - 1])


def weight_gradient(inputs: Any, precision: Any) -> MatmulProblem:
    labels = ("tokens", "rows"), ("tokens", "columns"), ("rows", "columns")
    return plain_product(inputs, *labels, precision=precision, pass_name=MatmulPass.RHS_GRADIENT)


@functools.cache
def _capping(cap: float, dtype: jnp.dtype) -> Activation:
    traced = trace_activation(lambda x: cap * jnp.tanh(x * (1 / cap)), jax.core.ShapedArray((1, 1), dtype))
    assert traced is not None
    return traced[0]
