"""What a program does to its scores before the softmax, and which of that a kernel may skip."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_kernels.analysis.accelerate.flash import FILL_SPACING, EmptyRows, Masking
from pallas_kernels.analysis.matching.axes import View, is_rounding, is_widening
from pallas_kernels.analysis.matching.conditions import Reader, all_of, negated, terms_of
from pallas_kernels.analysis.matching.expressions import Expression, constant
from pallas_kernels.analysis.matching.graph import MismatchError
from pallas_kernels.analysis.matching.softmax import unknown_step
from pallas_kernels.analysis.matching.visibility import classify

BETWEEN = "between its scores and its softmax"


class Bias(NamedTuple):
    view: View
    factor: float = 1.0


class Mask(NamedTuple):
    visible: Expression
    fill: float
    """What a hidden score becomes, or has added."""
    hides: bool
    """Whether no meaningful score is as low as the fill."""
    as_bias: Bias | None = None
    """If it is added. Gradients then pass through hidden scores."""


def hides(fill: float, dtype: np.dtype) -> bool:
    return fill * float(jnp.finfo(dtype).eps) <= -FILL_SPACING


def _may_round_away(term: Bias | Mask) -> bool:
    """Whether adding it may erase a 16-bit score, and not a float32 one."""
    return isinstance(term, Bias) or (term.as_bias is not None and not hides(term.fill, np.dtype("float32")))


@dataclasses.dataclass
class Scores:
    """Follows the steps from the product to the softmax, in order."""

    reader: Reader
    factor: float = 1.0
    factor_in_cap: float | None = None
    traced_factors: list[tuple[View, int]] = dataclasses.field(default_factory=list)
    """With their exponents."""
    terms: list[Bias | Mask] = dataclasses.field(default_factory=list)
    narrow_dtype: np.dtype | None = None
    """Set if the scores are rounded to 16 bits with all their biases in them."""
    is_partly_narrow: bool = False
    """Whether they were rounded with only some. One bias cannot stand for those and for the later ones."""

    def apply(self, step: View, side: int) -> None:
        """The scores are input `side` of the primitive that makes `step`."""
        name, dtype = step.node.name, step.value.dtype
        if dtype.itemsize == 2 and (self.terms or name in ("add", "sub")):
            self.narrow_dtype, self.is_partly_narrow = dtype, False
        if is_rounding(step.node):
            self._change_fills(1.0, dtype)
        elif name == "mul" or (name, side) == ("div", 0):
            self._scale(step.operand(1 - side), 1 if name == "mul" else -1, dtype)
        elif name == "add" or (name, side) == ("sub", 0):
            earlier = list(self.terms)
            self.add(Bias(step.operand(1 - side), 1.0 if name == "add" else -1.0), dtype)
            if dtype.itemsize > 2 and any(isinstance(term, Bias) for term in self.terms[len(earlier) :]):
                self.is_partly_narrow |= self.narrow_dtype is not None and any(map(_may_round_away, earlier))
                self.narrow_dtype = None
        elif name == "tanh" and not self.terms and self.factor_in_cap is None:
            self.factor_in_cap, self.factor = self.factor, 1.0
        elif name == "tanh":
            raise MismatchError("its soft cap follows a bias, a mask or another cap")
        elif name == "select_n" and side and step.node.inputs[0].dtype == bool:
            fill = constant(step.node.inputs[3 - side])
            if fill is None or not fill < math.inf:
                raise MismatchError("its hidden scores are not set to a constant number")
            condition = self.reader.condition(step.operand())
            self.terms.append(Mask(condition if side == 2 else negated(condition), fill, hides(fill, dtype)))
        else:
            raise MismatchError(unknown_step(step, BETWEEN))

    def _scale(self, other: View, exponent: int, dtype: np.dtype) -> None:
        number = constant(other.value)
        if number is None:
            if (scalar := other.source()).axes:
                raise MismatchError("its scores are scaled by an array, not by one number")
            if self.terms or self.factor_in_cap is not None:
                raise MismatchError("a traced scale follows its soft cap, bias or mask")
            self.traced_factors.append((scalar, exponent))
        elif 0 < number < math.inf:
            self.factor *= number**exponent
            self._change_fills(number**exponent, dtype)
        else:
            raise MismatchError(f"its scores are scaled by {number}")

    def _change_fills(self, factor: float, dtype: np.dtype) -> None:
        def scaled(bias: Bias) -> Bias:
            return bias._replace(factor=bias.factor * factor)

        def changed(mask: Mask) -> Mask:
            with np.errstate(over="ignore"):
                fill = float(np.asarray(mask.fill * factor).astype(dtype))
            # An added fill that overflows is -inf, which the scaled array would not be.
            if mask.as_bias and math.isinf(fill) and not math.isinf(mask.fill):
                raise MismatchError(f"its mask overflows in {dtype}")
            as_bias = mask.as_bias and scaled(mask.as_bias)
            return mask._replace(fill=fill, hides=mask.hides and fill < -1000, as_bias=as_bias)

        self.terms = [scaled(term) if isinstance(term, Bias) else changed(term) for term in self.terms]

    def add(self, bias: Bias, dtype: np.dtype) -> None:
        view = bias.view.source(is_widening)
        if (two := self.reader.two_valued(view)) is not None:
            if_false, if_true = (x * bias.factor for x in (two.if_false, two.if_true))
            if if_false == if_true == 0:
                return
            fill = min(if_false, if_true)
            if max(if_false, if_true) == 0 and hides(fill, dtype):
                visible = two.condition if if_true == 0 else negated(two.condition)
                self.terms.append(Mask(visible, fill, True, bias._replace(view=view)))
                return
        if view.value.made_by == "add" and any(map(self.reader.two_valued, view.operands())):
            for each in view.operands():
                self.add(bias._replace(view=each), view.value.dtype)
        else:
            self.terms.append(bias._replace(view=view))

    def scale_and_cap(self) -> tuple[float, float | None]:
        if self.factor_in_cap is None:
            return self.factor, None
        return self.factor_in_cap * self.factor, self.factor

    def resolve(self, zeroed_unless: Sequence[Expression] = ()) -> tuple[Masking, list[Bias]]:
        """Skipping a hidden key is exact only in a row that has a higher score.

        `zeroed_unless` has the conditions of `where`s that set hidden weights to zero.
        """
        if self.is_partly_narrow:
            raise MismatchError("a float32 bias follows a 16-bit one, which may round its scores away")
        masks = [term for term in self.terms if isinstance(term, Mask)]
        is_only_masked = len(masks) == len(self.terms) and all(mask.hides for mask in masks)
        whole = self._masking(masks, None)
        if zeroed_unless:
            conditions = set(terms_of(whole.condition))
            if not is_only_masked or any(set(terms_of(each)) != conditions for each in zeroed_unless):
                raise MismatchError("some weights are dropped after its softmax, as by dropout")
            return dataclasses.replace(whole, empty_rows="zero"), []
        if is_only_masked and not (whole.visibility.may_hide_rows or whole.visibility.by_row):
            return whole, []

        has_finite_fill = any(not mask.as_bias and mask.fill > -math.inf for mask in masks)
        terms = [
            term.as_bias
            if isinstance(term, Mask) and term.as_bias and (has_finite_fill or term.fill > -math.inf)
            else term
            for term in self.terms
        ]
        masks = [term for term in terms if isinstance(term, Mask)]
        biases = [term for term in terms if isinstance(term, Bias)]
        if not has_finite_fill:
            return self._masking(masks, "nan"), biases
        if len({mask.fill for mask in masks}) > 1:
            raise MismatchError(
                "its masks fill in different numbers, which matters in a row that sees no key"
            )
        if terms[: len(biases)] != biases:
            raise MismatchError("a bias is added after its mask, which matters in a row that sees no key")
        all_hide = all(mask.hides for mask in masks)
        if all_hide and not biases:
            return self._masking(masks, "mean"), []
        return dataclasses.replace(
            self._masking(masks, None), fill=masks[0].fill, fill_hides=all_hide
        ), biases

    def _masking(self, masks: Sequence[Mask], empty_rows: EmptyRows) -> Masking:
        condition = all_of([mask.visible for mask in masks])
        return Masking(condition, classify([condition], self.reader), empty_rows)
