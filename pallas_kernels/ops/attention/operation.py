"""Registers attention, its tangent, attention over a paged or quantized cache, and that of a mixed batch."""

from pallas_kernels.backends import CUDNN, TPU, TRITON
from pallas_kernels.backends.mosaic.ampere import AMPERE
from pallas_kernels.backends.mosaic.hopper import HOPPER
from pallas_kernels.core.backend import XLA
from pallas_kernels.core.operation import Operation
from pallas_kernels.dispatch.registry import register
from pallas_kernels.ops.attention import peers, samples, spot_check, workload

_HOPPER_FORWARD = [f"{__package__}.hopper.kernel:DECODE", f"{__package__}.hopper.kernel:FORWARD"]
_HOPPER_BACKWARD = [
    f"{__package__}.hopper.kernel:{name}" for name in ("FEW_KEYS", "ALL_KEYS", "WIDE_FEW_KEYS", "BACKWARD")
]
_HOPPER_WIDE = [f"{__package__}.hopper.kernel:WIDE_FORWARD", f"{__package__}.hopper.wide_backward:KERNEL"]

ATTENTION = Operation(
    name="attention",
    kernels={
        HOPPER: [*_HOPPER_FORWARD, *_HOPPER_BACKWARD, *_HOPPER_WIDE],
        AMPERE: [
            f"{__package__}.{name}"
            for name in ("ampere.kernel:FEW_KEYS", "ampere.kernel:KERNEL", "wide:ON_AMPERE")
        ],
        TRITON: [f"{__package__}.triton.kernel:KERNEL"],
        TPU: [f"{__package__}.tpu.kernel:KERNEL"],
        CUDNN: [f"{__package__}.cudnn:KERNEL"],
        XLA: [f"{__package__}.xla.kernel:KERNEL"],
    },
    checkpoint_family="attention",
    forward_mode="flash_attention also has jax.jvp on its kernels, with forward_mode=True.",
    sample=samples.sample,
    error=spot_check.error,
    workload=workload.Attention,
    reference=workload.expected,
    peers=peers.PEERS,
    xla_note="Where cuDNN cannot run, attention's library is this package's own plain JAX, xla.",
)
CACHED_ATTENTION = Operation(
    name="cached_attention",
    kernels={
        HOPPER: _HOPPER_FORWARD,
        AMPERE: [f"{__package__}.ampere.kernel:KERNEL"],
        TRITON: [f"{__package__}.triton.kernel:KERNEL"],
        XLA: [f"{__package__}.xla.cached:KERNEL"],
    },
    checkpoint_family="attention",
    sample=samples.sample_cached,
    error=spot_check.cached_error,
)
MIXED_ATTENTION = Operation(
    name="mixed_attention",
    kernels={
        HOPPER: [f"{__package__}.hopper.mixed:KERNEL"],
        AMPERE: [f"{__package__}.ampere.mixed:KERNEL"],
        TRITON: [f"{__package__}.triton.mixed:KERNEL"],
        XLA: [f"{__package__}.xla.mixed:KERNEL"],
    },
    checkpoint_family="attention",
    sample=samples.sample_mixed,
    error=spot_check.mixed_error,
)
ATTENTION_TANGENT = Operation(
    name="attention_tangent",
    kernels={
        HOPPER: [f"{__package__}.hopper.kernel:TANGENT"],
        AMPERE: [f"{__package__}.ampere.kernel:TANGENT"],
        XLA: [f"{__package__}.xla.tangent:KERNEL"],
    },
    checkpoint_family="attention",
    other_derivatives="pass implementation='xla', or freeze the tangent with lax.stop_gradient under jit",
    xla_note=ATTENTION.xla_note,
    sample=samples.sample_tangent,
    error=spot_check.tangent_error,
)
register(ATTENTION, CACHED_ATTENTION, MIXED_ATTENTION, ATTENTION_TANGENT)
