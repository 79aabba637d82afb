"""Self-tuning matmul and flash attention kernels for JAX, written in Pallas."""

from pallas_kernels.dispatch.checkpoint import checkpoint_policy

__all__ = [
    "checkpoint_policy",
]
