"""The linear map from the tangents of some inputs to those of the results.

It takes a forward pass's inputs and `d_<name>` for each that moves, and gives `d_out` and perhaps
`d_log_sum`. Its transpose is the backward pass, for whose sake it also takes the forward pass's outputs.
"""

import dataclasses
from typing import ClassVar, Self

from pallas_kernels.core.problem import Arrays, Pass, Specs
from pallas_kernels.ops.attention.problem import MAIN_OPERANDS, AttentionPass, AttentionProblem


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionTangent(AttentionProblem):
    operation: ClassVar[str] = "attention_tangent"

    @classmethod
    def of(cls, problem: AttentionProblem, operands: Arrays) -> Self:
        own = problem.as_type(cls).with_operands(operands)
        return dataclasses.replace(
            own, pass_name=AttentionPass.TANGENT, for_gradients=False, later_gradients=()
        )

    @property
    def linear_inputs(self) -> tuple[str, ...]:
        return tuple(name for name in self.inputs if name.startswith("d_"))

    @property
    def moving(self) -> tuple[str, ...]:
        return tuple(name.removeprefix("d_") for name in self.linear_inputs)

    @property
    def auxiliary_operands(self) -> Specs:
        return {name: x for name, x in super().auxiliary_operands.items() if name not in self.linear_inputs}

    @property
    def outputs(self) -> Specs:
        return {f"d_{name}": x for name, x in super().outputs.items() if name in ("out", "log_sum")}

    def broadcasts(self, name: str) -> bool:
        return super().broadcasts(name.removeprefix("d_"))

    @property
    def is_consistent(self) -> bool:
        main = (name for name in self.moving if name in MAIN_OPERANDS)
        return super().is_consistent and all(
            self.inputs[x].shape == self.inputs[f"d_{x}"].shape for x in main
        )

    @property
    def why_not_in_kernels(self) -> str | None:
        others = ", ".join(name for name in self.moving if name not in MAIN_OPERANDS)
        return f"it takes tangents of query, key and value, but none of {others}" if others else None

    def primal(self) -> AttentionProblem:
        inputs = {name: self.inputs[name] for name in (*MAIN_OPERANDS, *self.auxiliary_operands)}
        return dataclasses.replace(self.as_type(AttentionProblem), pass_name=Pass.FORWARD).with_operands(
            inputs
        )

    def transposed(self) -> AttentionProblem:
        return self.primal().backward_pass(self.moving)

    @property
    def multiplied(self) -> int:
        """The summed depths of the products that each score takes part in."""
        of_dots = 1 + self.has("d_query") + self.has("d_key")
        return of_dots * self.dim + (2 + self.has("d_value")) * self.value_dim

    @property
    def flops(self) -> float:
        return super().flops * self.multiplied / (self.dim + self.value_dim)

    def signature(self) -> dict[str, int | str | bool]:
        return super().signature() | {"tangents": ",".join(self.moving)}
