"""What a kernel may know about the chip that it is built for."""

import dataclasses
from typing import Literal

KIB, MIB = 1 << 10, 1 << 20

type Platform = Literal["cpu", "cuda", "rocm", "tpu"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chip:
    """One kind of device. The rates are nominal: cost models rank with them, and nothing reports them."""

    kind: str
    """`device_kind` as `jax.devices()` gives it. Tuning results are stored under it."""
    platform: Platform
    architecture: str
    """Such as "sm_90", "gfx942" or "v5e". Empty where it is not known."""
    cores: int
    """Streaming multiprocessors, compute units or tensor cores."""
    scratch_bytes: int
    """Shared memory per block, or VMEM per core."""
    cache_bytes: int
    """The last-level cache."""
    flops: float
    """Dense 16-bit matrix operations per second."""
    bandwidth: float
    """Bytes per second to and from device memory."""
    interpreted: bool = False
    """A CPU stands in for the chip, and Pallas's interpreter runs the kernel."""


H100 = Chip(
    kind="NVIDIA H100 80GB HBM3",
    platform="cuda",
    architecture="sm_90",
    cores=132,
    scratch_bytes=227 * KIB,
    cache_bytes=50 * MIB,
    flops=989e12,
    bandwidth=3.35e12,
)
