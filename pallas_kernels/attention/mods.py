"""A user's `score_mod` or `mask_mod`, traced once into a form that a kernel can evaluate on a block."""

import dataclasses
from collections.abc import Sequence

import jax


@dataclasses.dataclass(frozen=True)
class Mod:
    """What is left of the function once all that depends on only batch and head has been computed outside.

    Those values arrive as side operands, so a kernel never indexes a table by batch or head, and neither
    `vmap` nor sharding can change them. Mods compare by their text, so equal layers share a kernel.
    """

    text: str
    operands: tuple[str, ...]
    """The side operands that it reads."""

    @property
    def obstacle(self) -> str | None:
        """Why it is not elementwise arithmetic on scalars, which is all that a Pallas kernel can lower."""
        raise NotImplementedError

    def __call__(self, arguments: Sequence[jax.Array], operands: Sequence[jax.Array]) -> jax.Array:
        """Evaluates it elementwise on ([score,] query position, key position) and its operands' values.

        Each is a scalar or broadcasts to the block's shape, and a table keeps its own axes at the end.
        """
        raise NotImplementedError
