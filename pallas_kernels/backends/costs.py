"""What fits on a GPU and roughly how long it takes, for ranking configs with a program for each tile.

The constants come from Triton on Hopper. Other chips enter by their memory, cores, warp size and rates.
"""

import dataclasses
import math

from jax.experimental import pallas as pl

from pallas_kernels.core.chip import KIB, Chip

_SMALLEST_BLOCK = 16  # that tensor cores take
_REGISTERS = 255
_SPILL_SLOWDOWN = 8  # when blocks alone overflow the registers: ptxas may then keep only 32 of them
# Rates of one core:
_CACHE_BYTES_PER_SECOND = 60e9
_SCALARS_PER_SECOND = 200e9
# In seconds:
_LATENCY = 0.4e-6
_SYNCHRONISING = 0.05e-6
_STARTING = 2e-6
_LAUNCHING = 3e-6


def warp_size(chip: Chip) -> int:
    """AMD's data-centre cards run 64 threads in step; its Radeons and all of NVIDIA's run 32."""
    return 64 if chip.platform == "rocm" and not chip.architecture.startswith("gfx1") else 32


def block_sizes(size: int, largest: int) -> list[int]:
    """The powers of two worth trying for an axis of `size`."""
    most = min(largest, max(_SMALLEST_BLOCK, pl.next_power_of_2(size)))
    return [1 << power for power in range(_SMALLEST_BLOCK.bit_length() - 1, most.bit_length())]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loop:
    """A kernel's main loop, as the cost model sees it."""

    warps: int
    stages: int
    shared_bytes: float
    register_words: float
    """The registers of all threads together."""
    flops: float
    """FLOPs of one step, counted as 16-bit products."""
    streamed_bytes: float
    """Bytes loaded in one step."""
    scalar_operations: float = 0
    """Elementwise operations in one step, between its products."""
    warp_words: float = 0
    """The registers that one warp needs at once, where warps hold copies of the same blocks."""
    comfortable_registers: int = 224
    """By the estimate. Beyond it, ptxas starts to spill inside the loop."""

    def registers(self, chip: Chip) -> float:
        """Registers per thread, with some for addresses."""
        return self.register_words / (self.warps * warp_size(chip)) + 32

    def fits(self, chip: Chip) -> bool:
        """A few spilled registers only cost time. Many also take minutes to compile."""
        return self.shared_bytes + 2 * KIB <= chip.scratch_bytes and self.registers(chip) <= 1.4 * _REGISTERS

    def seconds(self, chip: Chip, programs: float, steps: float, longest: float) -> float:
        """An estimate that is good for ranking. Programs take `steps` on average, and at most `longest`."""
        registers = self.registers(chip)
        register_file = 1 << (17 if chip.platform == "rocm" else 16)
        most_occupancy = min(
            register_file // (self.warps * warp_size(chip) * min(registers, _REGISTERS)),
            chip.scratch_bytes // (self.shared_bytes + KIB),
            32 // self.warps,
        )
        occupancy = max(1, min(most_occupancy, math.ceil(programs / chip.cores)))

        # Each of a core's four tensor cores needs a warp.
        multiplying = self.flops * chip.cores / chip.flops * max(1, 4 / (self.warps * occupancy))
        reading = self.streamed_bytes / _CACHE_BYTES_PER_SECOND
        others = self.scalar_operations / _SCALARS_PER_SECOND
        waiting = _LATENCY / (self.stages - 0.5) ** 2 + _SYNCHRONISING
        # Programs that share a core fill each other's gaps, but never all of them.
        busy = max(multiplying, reading, others) + (multiplying + reading + others) / 4
        step = max(occupancy * busy, busy + others + waiting) + waiting / 4
        step *= max(1, registers / self.comfortable_registers) ** 3
        if (overflow := self.warp_words / warp_size(chip) / _REGISTERS) > 1:
            step *= _SPILL_SLOWDOWN * overflow**3

        waves = programs / (chip.cores * occupancy)
        if longest < steps + 1:
            return math.ceil(waves) * (steps * step + _STARTING)
        return max(waves * (steps * step + _STARTING) + steps * step / 4, longest * step)


def merging_seconds(splits: int, elements: int, chip: Chip) -> float:
    """The cost of split-K: writing float32 partial sums, and reducing them in another kernel."""
    return 0 if splits == 1 else _LAUNCHING + 8 * splits * elements / chip.bandwidth
