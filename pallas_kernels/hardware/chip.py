"""What a kernel may know about the chip that it is built for."""

import dataclasses
import re
from typing import Any, Literal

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

    @property
    def capability(self) -> int:
        """An NVIDIA card's compute capability, such as 89. It is 0 where unknown, and on other chips."""
        return int(self.architecture.removeprefix("sm_") or 0) if self.platform == "cuda" else 0

    def least_seconds(self, flops: float, bytes_moved: float) -> float:
        """The roofline: what the arithmetic or the memory takes at the nominal rates."""
        return max(flops / self.flops, bytes_moved / self.bandwidth)


def _nvidia(kind: str, sm: int, cores: int, cache_mib: int, tflops: float, tb_per_second: float) -> Chip:
    return Chip(
        kind=kind,
        platform="cuda",
        architecture=f"sm_{sm}",
        cores=cores,
        scratch_bytes=_SHARED_MEMORY[f"sm_{sm}"],
        cache_bytes=cache_mib * MIB,
        flops=tflops * 1e12,
        bandwidth=tb_per_second * 1e12,
    )


def _amd(kind: str, gfx: str, cores: int, cache_mib: int, tflops: float, tb_per_second: float) -> Chip:
    return Chip(
        kind=kind,
        platform="rocm",
        architecture=gfx,
        cores=cores,
        scratch_bytes=64 * KIB,
        cache_bytes=cache_mib * MIB,
        flops=tflops * 1e12,
        bandwidth=tb_per_second * 1e12,
    )


def _tpu(kind: str, generation: str, cores: int, vmem_mib: int, tflops: float, tb_per_second: float) -> Chip:
    return Chip(
        kind=kind,
        platform="tpu",
        architecture=generation,
        cores=cores,
        scratch_bytes=vmem_mib * MIB,
        cache_bytes=0,
        flops=tflops * 1e12,
        bandwidth=tb_per_second * 1e12,
    )


_SHARED_MEMORY = {
    "sm_70": 96 * KIB,
    "sm_75": 64 * KIB,
    "sm_80": 163 * KIB,
    "sm_86": 99 * KIB,
    "sm_87": 163 * KIB,
    "sm_89": 99 * KIB,
    "sm_90": 227 * KIB,
    "sm_100": 227 * KIB,
    "sm_103": 227 * KIB,
    "sm_120": 99 * KIB,
    "sm_121": 99 * KIB,
}
"""The most that one block may ask for, by compute capability."""

H100 = _nvidia("NVIDIA H100 80GB HBM3", 90, 132, 50, 989, 3.35)

CPU = Chip(
    kind="cpu",
    platform="cpu",
    architecture="",
    # Fixed, so that hosts of different sizes choose alike.
    cores=8,
    scratch_bytes=1 * MIB,
    cache_bytes=32 * MIB,
    flops=5e11,
    bandwidth=5e10,
)

KNOWN_CHIPS: dict[str, Chip] = {
    "CPU": CPU,
    "V100": _nvidia("Tesla V100-SXM2-16GB", 70, 80, 6, 125, 0.9),
    "T4": _nvidia("Tesla T4", 75, 40, 4, 65, 0.32),
    "A100": _nvidia("NVIDIA A100-SXM4-80GB", 80, 108, 40, 312, 2.04),
    "A10": _nvidia("NVIDIA A10", 86, 72, 6, 125, 0.6),
    "A10G": _nvidia("NVIDIA A10G", 86, 80, 6, 70, 0.6),
    "RTX 3090": _nvidia("NVIDIA GeForce RTX 3090", 86, 82, 6, 71, 0.94),
    "L4": _nvidia("NVIDIA L4", 89, 58, 48, 121, 0.3),
    "L40S": _nvidia("NVIDIA L40S", 89, 142, 96, 362, 0.86),
    "RTX 4090": _nvidia("NVIDIA GeForce RTX 4090", 89, 128, 72, 165, 1.01),
    "H100": H100,
    "H100 PCIe": _nvidia("NVIDIA H100 PCIe", 90, 114, 50, 756, 2.0),
    "H100 NVL": _nvidia("NVIDIA H100 NVL", 90, 132, 50, 835, 3.9),
    "H200": _nvidia("NVIDIA H200", 90, 132, 50, 989, 4.8),
    "H200 NVL": _nvidia("NVIDIA H200 NVL", 90, 132, 50, 835, 4.8),
    "GH200": _nvidia("NVIDIA GH200 480GB", 90, 132, 50, 989, 4.0),
    "B200": _nvidia("NVIDIA B200", 100, 148, 126, 2250, 8.0),
    "GB200": _nvidia("NVIDIA GB200", 100, 152, 126, 2500, 8.0),
    "RTX 5090": _nvidia("NVIDIA GeForce RTX 5090", 120, 170, 96, 209, 1.79),
    "RTX PRO 6000": _nvidia("NVIDIA RTX PRO 6000", 120, 188, 128, 504, 1.79),
    "MI250X": _amd("AMD Instinct MI250X", "gfx90a", 110, 8, 191, 1.6),
    "MI300X": _amd("AMD Instinct MI300X", "gfx942", 304, 256, 1307, 5.3),
    "MI325X": _amd("AMD Instinct MI325X", "gfx942", 304, 256, 1307, 6.0),
    "TPU v4": _tpu("TPU v4", "v4", 2, 16, 275, 1.23),
    "TPU v5e": _tpu("TPU v5 lite", "v5e", 1, 128, 197, 0.82),
    "TPU v5p": _tpu("TPU v5", "v5p", 2, 64, 459, 2.46),
    "TPU v6e": _tpu("TPU v6 lite", "v6e", 1, 128, 920, 1.64),
    "TPU 7x": _tpu("TPU7x", "7x", 1, 64, 1155, 3.7),
}


def unknown(platform: str) -> Chip:
    """Values that are safe on any chip of the platform. Its `kind` is empty."""
    if platform == "cpu":
        return CPU
    if platform == "tpu":
        return _tpu("", "", 1, 16, 100, 0.6)
    gpu = dataclasses.replace(_amd("", "", 40, 4, 100, 0.5), scratch_bytes=48 * KIB)
    return gpu if platform == "rocm" else dataclasses.replace(gpu, platform="cuda")


def named(name: str) -> Chip:
    """A chip of `KNOWN_CHIPS`, by its short name ("H100", "v5e"), `device_kind` or architecture ("sm_89")."""
    chip = _look_up(name)
    if chip is None:
        raise ValueError(f"Unknown chip {name!r}. The known ones are {', '.join(KNOWN_CHIPS)}.")
    return chip


def describe(device: Any) -> Chip:
    """The chip of a `jax.Device` or an `AbstractDevice`. What the device reports overrides the table."""
    if device.platform == "cpu":
        return CPU
    chip = _look_up(device.device_kind) or unknown(_platform_of(device))
    architecture = _architecture_of(device) or chip.architecture
    reported_cores = getattr(device, "core_count", None) or getattr(device, "num_cores", None)
    reported_scratch = getattr(device, "shared_memory_per_block_optin", None)
    return dataclasses.replace(
        chip,
        kind=device.device_kind,
        architecture=architecture,
        cores=reported_cores or chip.cores,
        scratch_bytes=reported_scratch or _SHARED_MEMORY.get(architecture, chip.scratch_bytes),
    )


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z0-9_]+", text.lower()))


def _look_up(name: str) -> Chip | None:
    """By whole words, so that "L4" does not match "L40S", and the longest match, so that "H100 PCIe" wins."""
    words = _words(name)
    for chip in KNOWN_CHIPS.values():
        if words == _words(chip.kind):
            return chip
    matches = [short for short in KNOWN_CHIPS if _words(short) <= words]
    if matches:
        return KNOWN_CHIPS[max(matches, key=len)]
    return next((chip for chip in KNOWN_CHIPS.values() if chip.architecture in words), None)


def _platform_of(device: Any) -> str:
    """Devices of both vendors call their platform "gpu"."""
    if device.platform != "gpu":
        return device.platform
    hints = f"{device.device_kind} {getattr(device, 'compute_capability', '')}"
    return "rocm" if re.search("AMD|Radeon|gfx", hints) else "cuda"


def _architecture_of(device: Any) -> str:
    """From a compute capability such as "9.0", "9.0a" or "gfx942:sramecc+"."""
    reported = str(getattr(device, "compute_capability", device.device_kind))
    if numbers := re.match(r"(\d+)\.(\d+)", reported):
        return f"sm_{numbers[1]}{numbers[2]}"
    return gfx[0] if (gfx := re.match(r"gfx\w+", reported)) else ""
