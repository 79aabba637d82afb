"""Keeps the kernels' results under `jax.checkpoint`, so that a forward kernel is not run a second time."""

from collections.abc import Callable
from typing import Any, Literal

import jax
from jax.ad_checkpoint import checkpoint_name

from pallas_kernels.dispatch.primitive import kernel_p

type Family = Literal["attention", "matmul"]


def keepable[T](results: T, family: Family) -> T:
    """Marks results that were computed in plain JAX, without the primitive, for `checkpoint_policy`."""
    return jax.tree.map(lambda x: checkpoint_name(x, f"pallas_kernels.{family}"), results)


def checkpoint_policy(attention: bool = True, matmul: bool = False) -> Callable[..., bool]:
    """A `jax.checkpoint` policy that keeps the results of these kernels and recomputes everything else.

    Args:
        attention: keep each attention's output and softmax statistics.
        matmul: keep the results of `matmul`, `dot_general`, `gated_matmul` and `ragged_dot`. JAX's own
            `dots_saveable` does not see them.

    Combine it with others through `jax.checkpoint_policies.save_from_both_policies`.
    """
    kept = {"attention": attention, "matmul": matmul}
    for name, value in kept.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False; got {value!r}.")
    names = [f"pallas_kernels.{family}" for family, keep in kept.items() if keep]
    is_marked = jax.checkpoint_policies.save_only_these_names(*names)

    def policy(primitive: Any, *types: Any, **params: Any) -> bool:
        if primitive is kernel_p:
            return attention if "attention" in params["call"].problem.operation else matmul
        return is_marked(primitive, *types, **params)

    return policy
