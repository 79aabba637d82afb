"""A mixed batch on a backend's own kernels: one launch decodes, and another takes the prompts' tiles.

Decoding is bound by memory and wants its keys split among the cores. A prompt is bound by arithmetic and
wants large tiles. Which launch takes a sequence follows from its own count of queries, on the device.
"""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any

from pallas_kernels.core.chip import Chip
from pallas_kernels.core.kernel import Kernel
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention import cache
from pallas_kernels.ops.attention.cache import CachedAttention
from pallas_kernels.ops.attention.mixed.problem import MixedAttention
from pallas_kernels.ops.attention.mixed.tiles import Cut
from pallas_kernels.ops.attention.problem import FEW_QUERIES, NO_WEIGHTS

_DECODING_ROWS = 16
"""Of queries times grouped heads. So many cost a decoding kernel little more than one."""


@dataclasses.dataclass(frozen=True)
class MixedConfig:
    few: int
    """A sequence with at most this many queries is decoded."""
    tile: int
    """The queries in a tile of the others."""


class MixedKernel(Kernel[MixedAttention, MixedConfig]):
    has_cost_model = False

    @abc.abstractmethod
    def kernel_for(self, tiled: CachedAttention, *, decodes: bool) -> Kernel[Any, Any]: ...

    def tile_sizes(self, problem: MixedAttention) -> Sequence[int]:
        """The likeliest first."""
        return 128, 64

    def config_for(self, tiled: CachedAttention, chip: Chip, *, decodes: bool) -> Any:
        """A prompt's keys are not split, since each split would take the memory of all tiles' outputs."""
        ranked = self.kernel_for(tiled, decodes=decodes).configs(tiled, chip)
        usable = [config for config in ranked if decodes or config.key_splits == 1]
        return next((each for each in usable if decodes or each.blocking.queries <= tiled.queries), usable[0])

    def run_tiles(self, tiled: CachedAttention, chip: Chip, inputs: Arrays, *, decodes: bool) -> Arrays:
        config = self.config_for(tiled, chip, decodes=decodes)
        return self.kernel_for(tiled, decodes=decodes).run(tiled, config, chip, inputs)

    def unreadable_reason(self, problem: MixedAttention) -> str | None:
        """Why the cache is copied first. The kernels would copy it once for each tile."""
        return None

    def refusal(self, problem: MixedAttention, chip: Chip) -> str | None:
        for cut in _cuts(self._as_read(problem), self.configs(problem, chip)[0]):
            tiled = cut.tiled_problem()
            if reason := self.kernel_for(tiled, decodes=cut.fewest == 1).refusal(tiled, chip):
                return reason
        return None

    def configs(self, problem: MixedAttention, chip: Chip) -> list[MixedConfig]:
        counts = [1 << power for power in range(FEW_QUERIES.bit_length())]
        usual = max(few for few in counts if few == 1 or few * problem.group <= _DECODING_ROWS)
        counts.sort(key=lambda few: few != usual)
        return [MixedConfig(few, tile) for tile in self.tile_sizes(self._as_read(problem)) for few in counts]

    def slow_path(self, problem: MixedAttention) -> str | None:
        reason = self.unreadable_reason(problem)
        return reason and f"reads a copy of the whole cache, which is slow: {reason}"

    def run(self, problem: MixedAttention, config: MixedConfig, chip: Chip, inputs: Arrays) -> Arrays:
        if self.unreadable_reason(problem):
            problem, inputs = cache.repaged(problem), cache.repage(problem, inputs)
        return self.run_cuts(problem, _cuts(problem, config), chip, inputs)

    def run_cuts(self, problem: MixedAttention, cuts: list[Cut], chip: Chip, inputs: Arrays) -> Arrays:
        outputs: dict[str, Any] = {name: NO_WEIGHTS if name == "log_sum" else 0 for name in problem.outputs}
        for cut in cuts:
            tiled, operands = cut.tiled(inputs)
            found = self.run_tiles(tiled, chip, operands, decodes=cut.fewest == 1)
            outputs = {name: cut.joined(inputs, found[name], others) for name, others in outputs.items()}
        return outputs

    def _as_read(self, problem: MixedAttention) -> MixedAttention:
        return cache.repaged(problem) if self.unreadable_reason(problem) else problem


def _cuts(problem: MixedAttention, config: MixedConfig) -> list[Cut]:
    if problem.is_symbolic:
        return [Cut(problem, config.tile, 1, problem.queries)]
    decoded = Cut(problem, config.few, 1, config.few)
    prompts = Cut(problem, config.tile, config.few + 1, problem.queries)
    return [decoded, prompts] if problem.queries > config.few else [decoded]
