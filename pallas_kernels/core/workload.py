"""One call of a public function, described by sizes and options. It makes its own inputs."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.core.problem import bytes_of

type Inputs = dict[str, Any]
type Forward = Callable[[Inputs], jax.Array]

NOISE = jax.ShapeDtypeStruct((4_194_301,), np.float32)
"""Its length is prime, so that no two rows of an input start at the same place in it."""


@functools.cache
def standard_noise() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(NOISE.shape, np.float32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload(abc.ABC):
    """The fields of a subclass are the options of its entries in a workload file, and of its flag."""

    op: ClassVar[str]
    """The name of its `Operation`."""
    example: ClassVar[str]
    """A value of its command-line flag, for help and errors."""
    positional: ClassVar[tuple[str, ...]] = ()
    """The sizes that the flag also takes without names, as in 64x32x16."""

    dtype: str = "bfloat16"
    highest_precision: bool = False
    """Sets `jax.default_matmul_precision`, for our call and for its peers."""
    backward: bool = False
    """Whether to compute the gradients too."""

    @classmethod
    def implied_options(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Values for required fields that a user may leave out."""
        return {}

    @classmethod
    def built_in(cls, platform: str) -> list[Self]:
        """What `pallas-kernels tune` tunes when it is given nothing. It should take about a minute."""
        return []

    @abc.abstractmethod
    def operands(self, noise: jax.Array) -> Inputs:
        """Inputs cut from `noise`, a vector of standard normal numbers. It can be traced."""

    @abc.abstractmethod
    def forward(self, inputs: Inputs, implementation: str | None = None) -> jax.Array:
        """The call, as a user of this package writes it."""

    @property
    @abc.abstractmethod
    def out_shape(self) -> tuple[int, ...]: ...

    @property
    @abc.abstractmethod
    def flops(self) -> float: ...

    @property
    def narrowest_dtype(self) -> str:
        """What the call itself rounds to."""
        return self.dtype

    def inputs(self, noise: jax.Array) -> Inputs:
        cotangent = {"cotangent": self._normal(noise, 99, self.out_shape)} if self.backward else {}
        return self.operands(noise) | cotangent

    def abstract_inputs(self) -> Inputs:
        return jax.eval_shape(self.inputs, NOISE)

    def program(self, forward: Forward) -> Callable[[Inputs], Inputs]:
        """`forward`, with the gradients of its floating operands if the call has a backward pass."""

        if self.highest_precision:
            forward = jax.default_matmul_precision("highest")(forward)

        def with_gradients(inputs: Inputs) -> Inputs:
            varied = {
                name: x
                for name, x in inputs.items()
                if not name.endswith("tangent")
                and isinstance(x, jax.Array)
                and jnp.issubdtype(x.dtype, jnp.floating)
            }
            out, pullback = jax.vjp(lambda varied: forward(inputs | varied), varied)
            (gradients,) = pullback(inputs["cotangent"].astype(out.dtype))
            return {"out": out, **{f"d_{name}": gradient for name, gradient in gradients.items()}}

        return with_gradients if self.backward else lambda inputs: {"out": forward(inputs)}

    def ours(self, implementation: str | None = None) -> Callable[[Inputs], Inputs]:
        return self.program(functools.partial(self.forward, implementation=implementation))

    @property
    def bytes_moved(self) -> float:
        """Each input read once and each result written once."""
        inputs = self.abstract_inputs()
        results = jax.eval_shape(self.program(lambda _: jnp.zeros(self.out_shape, self.dtype)), inputs)
        return sum(map(bytes_of, jax.tree.leaves((inputs, results))))

    def to_entry(self) -> dict[str, Any]:
        """As a workload file holds it. Options at their defaults are left out."""
        fields = [field for field in dataclasses.fields(self) if getattr(self, field.name) != field.default]
        return {"op": self.op, **{field.name: getattr(self, field.name) for field in fields}}

    def _normal(self, noise: jax.Array, index: int, shape: tuple[int, ...], scale: float = 1.0) -> jax.Array:
        """Reuses the noise, since compiling a random generator takes longer than timing a case."""
        places = jnp.arange(math.prod(shape), dtype=jnp.uint32) + np.uint32(index * 40_009)
        return (noise[places % np.uint32(len(noise))].reshape(shape) * scale).astype(self.dtype)
