"""Every private JAX name and version check, each with its reason."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from jax._src import config as jax_config
from jax._src import dispatch as jax_dispatch
from jax.extend.core import Primitive


def eager_rule(primitive: Primitive) -> Callable[..., Any]:
    """Runs a primitive outside `jit` as JAX runs its own: compiled once for each set of shapes."""
    return functools.partial(jax_dispatch.apply_primitive, primitive)


def request_devices_for_lowering(primitive: Primitive) -> None:
    """JAX tells a lowering rule the devices only if its primitive is on this list."""
    jax_dispatch.prim_requires_devices_during_lowering.add(primitive)


def unchecked_varying_axes() -> contextlib.AbstractContextManager[Any]:
    """Switches off `shard_map`'s `check_vma`, which Pallas's interpreters and plain loop carries fail."""
    return jax_config._check_vma(False)


def distributed_client() -> Any:
    """The key-value store of `jax.distributed`, or None. Unlike a collective, it works while lowering."""
    from jax._src import distributed

    return distributed.global_state.client


def cudnn_attention() -> Any:
    """JAX's private cuDNN module. The benchmark's packed and paged peers have no public form."""
    from jax._src.cudnn import fused_attention_stablehlo

    return fused_attention_stablehlo
