"""`ring_attention`, and the order of tokens for its zigzag layout."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels.core.problem import is_symbolic
from pallas_kernels.dispatch.sharding import align, vary_together
from pallas_kernels.ops.attention import arguments
from pallas_kernels.ops.attention.ring import passes
from pallas_kernels.ops.attention.ring.schedule import LAYOUTS, Ring, chunks_by_device


def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: str | tuple[str, ...],
    layout: str = "contiguous",
    scale: float | None = None,
    is_causal: bool = False,
    local_window_size: int | tuple[int | None, int | None] | None = None,
    segment_ids: ArrayLike | None = None,
    key_value_segment_ids: ArrayLike | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    return_residual: bool = False,
    precision: lax.PrecisionLike = None,
    compute_dtype: DTypeLike | None = None,
    reproducible: bool = False,
    implementation: str | None = None,
    config: Mapping[str, Mapping[str, Any]] | None = None,
) -> Any:
    """`flash_attention` on a sequence that is split among devices. Call it inside `jax.shard_map`.

    Keys and values pass from device to device while the kernels run, so each device needs memory only in
    proportion to its own share, in both passes.

    Args:
        query: This device's share: [batch, queries / devices, heads, dim]. Likewise `key`, `value` and the
            segment ids.
        axis_name: The mesh axis that the sequence is split over.
        layout: With "contiguous", device i holds the i-th part of the sequence. With "zigzag" it holds the
            i-th part of the array that `zigzag` returns, which evens out the work under `is_causal`.

    The other arguments are those of `flash_attention`, with positions counted along the whole sequence.
    `implementation="xla"` adds forward-mode and second derivatives, but its gradient keeps all keys.
    """
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be 'contiguous' or 'zigzag', but got {layout!r}.")
    try:
        devices = lax.axis_size(axis_name)
    except NameError:
        raise ValueError(
            f"axis_name={axis_name!r} is not an axis here. Call ring_attention inside a jax.shard_map that "
            "splits the sequence over that axis."
        ) from None

    call = arguments.AttentionCall(query, key, value, compute_dtype)
    call.set_arithmetic(precision, reproducible)
    call.set_scale(scale)
    call.set_soft_cap(logits_soft_cap)
    call.set_segments(segment_ids, key_value_segment_ids, axis_name)
    call.set_offset(jnp.int32(0))  # An unknown offset keeps the limits that hide nothing of one share.
    call.set_reach(is_causal, local_window_size, None)
    call.set_sinks(sinks)
    call.options["keeps_statistics"] = arguments.flag("return_residual", return_residual)
    del call.inputs["query_offset"]
    problem, inputs = call.finish()
    if problem.scale is None or problem.mask_mod is not None:
        raise TypeError(
            "ring_attention needs scale and local_window_size as Python numbers, not traced ones."
        )
    if 0 in (problem.batch, problem.heads, problem.queries, problem.keys):
        raise ValueError(
            f"ring_attention needs at least one query and key, but got {dict(problem.operands)}."
        )
    if problem.is_symbolic:  # Inside `shard_map`, JAX would export it but fail to load it.
        raise TypeError(
            f"ring_attention needs fixed sizes, not symbolic ones, but got {dict(problem.operands)}. "
            "Export each size on its own."
        )
    if layout == "zigzag" and (problem.queries % 2 or problem.keys % 2):
        raise ValueError(
            f"The zigzag layout gives each device two equal chunks, but it has {problem.queries} queries and "
            f"{problem.keys} keys. Pad the sequence to a multiple of {2 * devices}."
        )
    if (problem.before, problem.after) == (None, None):
        layout = "contiguous"  # The order does not matter, and whole shares make larger kernels.

    ring = Ring(devices, layout, problem.queries, problem.keys, problem.before, problem.after)
    inputs, _ = vary_together((align(problem, inputs), lax.axis_index(axis_name)))
    return call.results(
        *passes.attend(passes.RingCall(problem, ring, axis_name, implementation, config), inputs)
    )


def zigzag[T](arrays: T, devices: int, *, axis: int = 1, inverse: bool = False) -> T:
    """Reorders the tokens of an array, or of a pytree of them, for `ring_attention(layout="zigzag")`.

    Do it once per batch, before the sequence is split: to the tokens, and alike to their positions, segment
    ids and labels. NumPy arrays stay on the host. `inverse=True` restores the usual order.
    """
    if not isinstance(devices, int | np.integer) or devices < 1:
        raise ValueError(f"devices must be the size of the ring's mesh axis, but got {devices!r}.")

    def reorder(x: Any) -> Any:
        if not -np.ndim(x) <= axis < np.ndim(x) or x.shape[axis] % (2 * devices) != 0:
            raise ValueError(
                f"Axis {axis} of an array of shape {np.shape(x)} must hold the tokens, and be a multiple of "
                f"{2 * devices}: two chunks for each of the {devices} devices."
            )
        numbers: Any = jnp if is_symbolic(x.shape[axis]) else np
        chunks = numbers.arange(x.shape[axis]).reshape(2 * devices, -1)
        order = chunks[chunks_by_device("zigzag", devices)].ravel()
        return x.take(numbers.argsort(order) if inverse else order, axis=axis)

    return jax.tree.map(reorder, arrays)
