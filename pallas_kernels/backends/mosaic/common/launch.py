"""Launches a Mosaic GPU kernel with explicit layouts and barriers, on a card or in the interpreter."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backends.mosaic.common import exact_math, interpreter
from pallas_kernels.backends.mosaic.common.indexing import Ref
from pallas_kernels.core import elementwise
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.problem import Arrays, Specs

_SCRATCH_ALIGNMENT = 1024
_BARRIER_BYTES = 8
_STATIC_BYTES = 16  # Mosaic declares these besides, and a launch fails if they do not fit.
# The race detector deals copies to these in rotation. Waiting for one copy counts as waiting for all earlier
# ones of its thread, so there must be more threads than copies in flight.
_INTERPRETER = plgpu.InterpretGPUParams(detect_races=True, num_tma_threads_per_device=256)


def launch(
    body: Callable[[dict[str, Ref], Any], None],
    inputs: Arrays,
    outputs: Specs,
    scratch: Any,
    *,
    name: str,
    chip: Chip,
    blocks: int,
    warpgroups: int,
    cluster: int | None = None,
    sums: Specs | None = None,
    updates: Arrays | None = None,
    scatters: bool = False,
    reduction_bytes: int = 0,
    approximates: bool = True,
) -> dict[str, jax.Array]:
    """Runs `body(refs, scratch)` on `blocks` blocks, or on that many clusters of `cluster` blocks.

    `refs` holds the inputs, the outputs and the `sums` by name. Sums start at zero, any block may add to them
    atomically, and they are returned with the outputs. `scratch` is any pytree of shared memory and barriers.
    `updates` are arrays that the kernel changes in place. They are in `refs`, and are returned, by name too.
    A kernel that `scatters` may write its outputs and updates with `gather_scatter`.
    A kernel with one consumer may reduce across its warps, through `reduction_bytes` more of shared memory.
    One that `approximates` has the hardware's `exp2`, `tanh` and the like. Users' functions get `exact_math`.
    """
    if scatters and chip.interpreted:  # There a scatter rewrites all of its target, which would be a race.
        outputs, sums = {}, {**outputs, **(sums or {})}
    # The interpreter has no atomics, so there each warpgroup adds to a copy of its own.
    copies = (blocks, warpgroups) if chip.interpreted else ()
    totals = {key: jax.new_ref(jnp.zeros((*copies, *x.shape), x.dtype)) for key, x in (sums or {}).items()}
    before = dict(updates or {}) if scatters and chip.interpreted else {}
    totals |= {key: jax.new_ref(jnp.broadcast_to(x, (*copies, *x.shape))) for key, x in before.items()}
    updated = {key: jax.new_ref(x) for key, x in (updates or {}).items() if key not in before}

    def kernel(*arguments: Any) -> None:
        *refs, allocated = arguments
        place = tuple(map(lax.axis_index, ("block", "warpgroup"))) if copies else ()
        own = {key: ref.at[place] if copies else ref for key, ref in totals.items()}
        rules = {} if chip.interpreted else exact_math.RULES
        with interpreter.tracing_for(chip.interpreted), elementwise.overriding(rules):
            body({**dict(zip([*inputs, *outputs], refs, strict=True)), **own, **updated}, allocated)

    results = plgpu.kernel(
        kernel,
        out_type=list(outputs.values()),
        scratch_types=[scratch],
        grid=(blocks,),
        grid_names=("block",),
        cluster=(cluster,) if cluster else (),
        cluster_names=("cluster",) if cluster else (),
        num_threads=warpgroups,
        thread_name="warpgroup",
        kernel_name=name,
        interpret=_INTERPRETER if chip.interpreted else None,
        compiler_params=plgpu.CompilerParams(
            approx_math=approximates,
            # Layouts and synchronisation are all explicit here, which also compiles faster.
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            unsafe_no_auto_barriers=True,
            reduction_scratch_bytes=reduction_bytes,
        ),
    )(*inputs.values())
    summed = {key: jax.freeze(ref) for key, ref in totals.items()}
    summed = {key: _joined(x, before.get(key)) if copies else x for key, x in summed.items()}
    return dict(zip(outputs, results, strict=True)) | summed | jax.tree.map(jax.freeze, updated)


def _joined(copies: jax.Array, before: jax.Array | None) -> jax.Array:
    """The sum of the warpgroups' copies. Those of an update count only where they were written."""
    if before is None:
        return copies.sum((0, 1))
    is_written = (copies != before) & ~(jnp.isnan(copies) & jnp.isnan(before))
    return jnp.where(is_written.any((0, 1)), copies.sum((0, 1), where=is_written), before)


def scratch_bytes(scratch: Mapping[str, Any] | Any) -> int:
    """The shared memory that `launch` allocates for `scratch`."""
    total = _STATIC_BYTES
    for leaf in jax.tree.leaves(scratch):
        if isinstance(leaf, plgpu.Barrier | plgpu.ClusterBarrier):
            total += _BARRIER_BYTES * math.prod(leaf.num_barriers)  # type: ignore[arg-type]
        else:
            size = math.prod(leaf.shape) * jax.dtypes.itemsize_bits(leaf.dtype) // 8
            total += pl.align_to(size, _SCRATCH_ALIGNMENT)
    return total
