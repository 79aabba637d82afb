"""What a pattern hands to the planner."""

import abc
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from pallas_kernels.analysis.matching.axes import is_float
from pallas_kernels.analysis.matching.graph import MismatchError, Node, Value
from pallas_kernels.analysis.matching.score_matrices import is_differentiated
from pallas_kernels.core.kernel import Priority

DIFFERENTIATED = "it is already differentiated: accelerate the loss, inside jax.grad"


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `accelerate`, which every operation takes."""

    implementation: str | None
    compute_dtype: np.dtype | None

    @property
    def compute_dtype_unless_fp8(self) -> np.dtype | None:
        """For attention and the loss, since FP8 applies to products alone."""
        return (
            self.compute_dtype if self.compute_dtype is not None and self.compute_dtype.itemsize > 1 else None
        )


class Recipe(abc.ABC):
    """A call of one operation, without its arrays. It is hashable, so equal layers are traced once."""

    kind: ClassVar[str]
    judges_gradient: ClassVar[bool] = False
    """Whether its backward pass can be slower than the original's where its forward pass is not."""

    @abc.abstractmethod
    def __call__(self, operands: Sequence[jax.Array], options: Options) -> jax.Array: ...

    @abc.abstractmethod
    def describe(self) -> str: ...

    @abc.abstractmethod
    def size_objection(self) -> str | None:
        """Why a kernel is not known to win at this size."""

    def narrows(self, options: Options) -> bool:
        """Whether `compute_dtype` alone makes it faster, even on the library that the original calls."""
        return False

    @property
    @abc.abstractmethod
    def least_priority(self) -> Priority:
        """What a kernel needs in order to beat the original code."""


@dataclasses.dataclass(frozen=True)
class Match:
    recipe: Recipe
    operands: Sequence[Value]
    nodes: Sequence[Node]
    """Those that it replaces, in order. Only the last one's output is read by others."""

    @property
    def root(self) -> Node:
        return self.nodes[-1]


def nodes_between(first: Node, root: Node, operands: Iterable[Value], what: str) -> list[Node]:
    """All that depends on `first` up to `root`, if nothing else needs any of it."""
    found, pending = {first, root}, [first]
    while pending:
        node = pending.pop()
        users = [user for value in node.outputs for user in value.users]
        if late := [user for user in users if user.index > root.index]:
            if is_differentiated(first):
                raise MismatchError(DIFFERENTIATED)
            raise MismatchError(f"its {what} are used again, at {late[0].place()}")
        if node.equation.effects or any(value.is_result for value in node.outputs):
            raise MismatchError(f"its {what} are also returned")
        pending += [user for user in users if user not in found]
        found.update(users)
    if any(value.node in found for value in operands):
        raise MismatchError(f"its {what} also decide its mask, bias or other inputs")
    return sorted(found, key=lambda node: node.index)


def check_floats(*products: Node) -> None:
    dtypes = [x.dtype for node in products for x in (*node.inputs[:2], node.output)]
    if others := [dtype for dtype in dtypes if not is_float(dtype)]:
        raise MismatchError(f"it multiplies in {others[0]}")


def check_sizes(*values: Any) -> None:
    if not all(isinstance(size, int) for value in values for size in value.shape):
        raise MismatchError("kernels are built for fixed sizes, not symbolic ones")
    if any(0 in value.shape for value in values):
        raise MismatchError("it is empty")
