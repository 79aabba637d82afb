"""The primitive's static parameter: a problem, the axes that `vmap` added, and the user's options."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, Self

import jax

from pallas_kernels.core.backend import Backend
from pallas_kernels.core.knobs import KnobsByPass
from pallas_kernels.core.problem import Problem, Specs
from pallas_kernels.dispatch.recording import Recorder
from pallas_kernels.store.mode import Mode


@dataclasses.dataclass(frozen=True, repr=False)
class KernelCall:
    problem: Problem
    backend: Backend | None = None
    """The one that the user named."""
    config: KnobsByPass = ()
    mode: Mode | None = None
    """The tuning mode is read while tracing: a `with` inside `jit` has ended by the time of lowering."""
    recorder: Recorder | None = None
    site: Hashable = None
    """For the recorder: the program's own equation, of which this call is one device's share."""
    compiles_ahead: bool = True
    """Not once XLA's compiler lowers it, which would compile the same kernels at the same time."""
    mapped_axes: int = 0
    """Every operand has this many leading axes, each of the mapped size, or of size 1 if it is shared."""
    contracted_over: tuple[str, ...] = ()
    """The mesh axes that split a label which no output has, or a composite problem's joint label."""

    def __repr__(self) -> str:
        return f"{self.problem.operation}.{self.problem.pass_name}"

    @property
    def input_names(self) -> list[str]:
        return [name for name, _ in self.problem.operands]

    def on(self, operands: Sequence[Any]) -> Self:
        """The same call on operands of other shapes, such as one device's share."""
        specs = [jax.ShapeDtypeStruct(x.shape[self.mapped_axes :], x.dtype) for x in operands]
        return dataclasses.replace(self, problem=self.problem.with_operands(self.name_inputs(specs)))

    def name_inputs[T](self, operands: Sequence[T]) -> dict[str, T]:
        return dict(zip(self.input_names, operands, strict=True))

    def mapped_shape(self, operands: Sequence[Any]) -> tuple[int, ...]:
        return jax.lax.broadcast_shapes(*(x.shape[: self.mapped_axes] for x in operands))

    def outputs(self, operands: Sequence[Any]) -> Specs:
        leading = self.mapped_shape(operands)
        outputs = self.problem.outputs
        return {name: jax.ShapeDtypeStruct((*leading, *x.shape), x.dtype) for name, x in outputs.items()}

    def axes(self, name: str) -> tuple[str | None, ...]:
        """As `Problem.axes`. A mapped axis is one more label, so sharding needs no rule of its own for it."""
        labels = (label if self._can_split(label) else None for label in self.problem.axes(name))
        return (*(f"mapped_{level}" for level in range(self.mapped_axes)), *labels)

    def _can_split(self, label: str | None) -> bool:
        """Not if an aliased output would be summed over devices: that counts its old contents many times."""
        if not (aliased := self.problem.aliases.values()):
            return True
        sizes = {
            name: dict(zip(self.problem.axes(name), x.shape, strict=True)).get(label, 1)
            for name, x in self.problem.operands
        }
        return all(size in (1, sizes[name]) for name in aliased for size in sizes.values())
