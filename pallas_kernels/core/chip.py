"""What a kernel may know about the chip that it is built for."""

import dataclasses
import re
from typing import Any, Literal

from pallas_kernels.core import compat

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
    """Pallas's interpreter runs the kernel on a CPU, emulating this chip."""

    @property
    def is_gpu(self) -> bool:
        return self.platform in ("cuda", "rocm")

    @property
    def capability(self) -> int:
        """An NVIDIA card's compute capability, such as 89. It is 0 where unknown, and on other chips."""
        return int(self.architecture.removeprefix("sm_") or 0) if self.platform == "cuda" else 0

    def least_seconds(self, flops: float, bytes_moved: float) -> float:
        """The roofline time: the longer of compute and memory traffic, at the nominal rates."""
        return max(flops / self.flops, bytes_moved / self.bandwidth)


def _gpu(kind: str, arch: str, cores: int, cache_mib: int, tflops: float, tb_per_second: float) -> Chip:
    return Chip(
        kind=kind,
        platform="cuda" if arch.startswith("sm_") else "rocm",
        architecture=arch,
        cores=cores,
        scratch_bytes=_SHARED_MEMORY.get(arch, 64 * KIB),
        cache_bytes=cache_mib * MIB,
        flops=tflops * 1e12,
        bandwidth=tb_per_second * 1e12,
    )


def _tpu(kind: str) -> Chip:
    """From JAX's own table, which counts by core. Only a megacore chip has two cores in one device."""
    core = compat.tpu_core(kind)
    cores = 2 if core.chip_version.supports_megacore else 1
    return Chip(
        kind=kind,
        platform="tpu",
        architecture=str(core.chip_version),
        cores=cores,
        scratch_bytes=core.vmem_capacity_bytes,
        cache_bytes=0,
        flops=float(cores * core.bf16_ops_per_second),
        bandwidth=float(cores * core.mem_bw_bytes_per_second),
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
    "gfx950": 160 * KIB,
}
"""The most that one block may ask for, by architecture."""

_CARDS_BY_ARCHITECTURE = {
    "sm_80": {"a30", "a800"},
    "sm_86": {"a40", "a4000", "a5000", "a6000"},
    "sm_89": {"l20", "l40"},
    "sm_90": {"h800"},
    "sm_103": {"b300", "gb300"},
    "gfx950": {"mi350x"},
}
"""Cards outside `KNOWN_CHIPS`. A real device reports its architecture, but an `AbstractDevice` cannot."""

H100 = _gpu("NVIDIA H100 80GB HBM3", "sm_90", 132, 50, 989, 3.35)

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
    "V100": _gpu("Tesla V100-SXM2-16GB", "sm_70", 80, 6, 125, 0.9),
    "T4": _gpu("Tesla T4", "sm_75", 40, 4, 65, 0.32),
    "A100": _gpu("NVIDIA A100-SXM4-80GB", "sm_80", 108, 40, 312, 2.04),
    "A10": _gpu("NVIDIA A10", "sm_86", 72, 6, 125, 0.6),
    "A10G": _gpu("NVIDIA A10G", "sm_86", 80, 6, 70, 0.6),
    "RTX 3090": _gpu("NVIDIA GeForce RTX 3090", "sm_86", 82, 6, 71, 0.94),
    "L4": _gpu("NVIDIA L4", "sm_89", 58, 48, 121, 0.3),
    "L40S": _gpu("NVIDIA L40S", "sm_89", 142, 96, 362, 0.86),
    "RTX 4090": _gpu("NVIDIA GeForce RTX 4090", "sm_89", 128, 72, 165, 1.01),
    "H100": H100,
    "H100 PCIe": _gpu("NVIDIA H100 PCIe", "sm_90", 114, 50, 756, 2.0),
    "H100 NVL": _gpu("NVIDIA H100 NVL", "sm_90", 132, 50, 835, 3.9),
    "H200": _gpu("NVIDIA H200", "sm_90", 132, 50, 989, 4.8),
    "H200 NVL": _gpu("NVIDIA H200 NVL", "sm_90", 132, 50, 835, 4.8),
    "GH200": _gpu("NVIDIA GH200 480GB", "sm_90", 132, 50, 989, 4.0),
    "H20": _gpu("NVIDIA H20", "sm_90", 78, 60, 148, 4.0),
    "B200": _gpu("NVIDIA B200", "sm_100", 148, 126, 2250, 8.0),
    "GB200": _gpu("NVIDIA GB200", "sm_100", 152, 126, 2500, 8.0),
    "RTX 5090": _gpu("NVIDIA GeForce RTX 5090", "sm_120", 170, 96, 209, 1.79),
    "RTX PRO 6000": _gpu("NVIDIA RTX PRO 6000", "sm_120", 188, 128, 504, 1.79),
    "GB10": _gpu("NVIDIA GB10", "sm_121", 48, 24, 125, 0.27),
    "MI250X": _gpu("AMD Instinct MI250X", "gfx90a", 110, 8, 191, 1.6),
    "MI300X": _gpu("AMD Instinct MI300X", "gfx942", 304, 256, 1307, 5.3),
    "MI325X": _gpu("AMD Instinct MI325X", "gfx942", 304, 256, 1307, 6.0),
    "MI355X": _gpu("AMD Instinct MI355X", "gfx950", 256, 256, 2500, 8.0),
    "TPU v4": _tpu("TPU v4"),
    "TPU v5e": _tpu("TPU v5 lite"),
    "TPU v5p": _tpu("TPU v5"),
    "TPU v6e": _tpu("TPU v6 lite"),
    "TPU 7x": _tpu("TPU7x"),
}


def unknown(platform: str) -> Chip:
    """Values that are safe on any chip of the platform. Its `kind` is empty."""
    if platform == "cpu":
        return CPU
    if platform == "tpu":
        return dataclasses.replace(_tpu("TPU v4 lite"), kind="", architecture="")
    gpu = dataclasses.replace(_gpu("", "", 40, 4, 100, 0.5), scratch_bytes=48 * KIB)
    return gpu if platform == "rocm" else dataclasses.replace(gpu, platform="cuda")


def named(name: str) -> Chip:
    """A chip of `KNOWN_CHIPS`, by its short name ("H100", "v5e"), `device_kind` or architecture ("sm_89")."""
    chip = _look_up(name)
    if chip is None:
        raise ValueError(f"Unknown chip {name!r}. The known ones are {', '.join(KNOWN_CHIPS)}.")
    return chip


def kin_of(chip: Chip) -> list[str]:
    """The kinds of the other known chips that have its architecture and as many cores."""
    alike = (x for x in KNOWN_CHIPS.values() if (x.architecture, x.cores) == (chip.architecture, chip.cores))
    return [x.kind for x in alike if x.kind != chip.kind]


def describe(device: Any) -> Chip:
    """The chip of a `jax.Device` or an `AbstractDevice`. What the device reports overrides the table.

    A card that the table lacks, or a slice of one, gets a known chip's rates in proportion to its cores.
    """
    if device.platform == "cpu":
        return CPU
    listed, architecture = _look_up(device.device_kind), _architecture_of(device)
    cores = getattr(device, "core_count", None) or getattr(device, "num_cores", None)
    safe = listed or unknown(_platform_of(device))
    model = listed or _nearest_relative(architecture, cores) or safe
    share = (cores or model.cores) / model.cores
    reported_scratch = getattr(device, "shared_memory_per_block_optin", None)
    return dataclasses.replace(
        model,
        kind=device.device_kind,
        architecture=architecture or model.architecture,
        cores=cores or model.cores,
        scratch_bytes=reported_scratch or _SHARED_MEMORY.get(architecture, safe.scratch_bytes),
        cache_bytes=round(model.cache_bytes * share),
        flops=model.flops * share,
        bandwidth=model.bandwidth * share,
    )


def _nearest_relative(architecture: str, cores: int | None) -> Chip | None:
    """The known chip nearest in cores, of this architecture or else of NVIDIA's latest earlier one."""
    if architecture.startswith("sm_"):
        capability = int(architecture.removeprefix("sm_"))
        latest = max(chip.capability for chip in KNOWN_CHIPS.values() if chip.capability <= capability)
        architecture = f"sm_{latest}"
    relatives = [chip for chip in KNOWN_CHIPS.values() if architecture and chip.architecture == architecture]
    # The H20's tensor cores are throttled, so it says nothing of other cards.
    relatives = [chip for chip in relatives if chip is not KNOWN_CHIPS["H20"]]
    return min(relatives, key=lambda chip: abs(chip.cores - (cores or chip.cores)), default=None)


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z0-9_]+", text.lower()))


def _look_up(name: str) -> Chip | None:
    """By whole words, so that "L4" does not match "L40S", and the longest match, so that "H100 PCIe" wins."""
    words = _words(name)
    for chip in KNOWN_CHIPS.values():
        if words == _words(chip.kind):
            return chip
    if core := compat.tpu_core(name):
        same = (chip for chip in KNOWN_CHIPS.values() if chip.architecture == str(core.chip_version))
        return next(same, _tpu(name))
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
    if gfx := re.match(r"gfx\w+", reported):
        return gfx[0]
    words = _words(device.device_kind)
    return next((architecture for architecture, cards in _CARDS_BY_ARCHITECTURE.items() if cards & words), "")
