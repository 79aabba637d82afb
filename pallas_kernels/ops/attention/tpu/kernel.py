"""The TPU passes behind the kernel interface."""

import functools
import itertools

from pallas_kernels.backends import TPU, tpu
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.kernel import Kernel, Priority
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention import lookups, visibility
from pallas_kernels.ops.attention.problem import FEW_QUERIES, AttentionProblem
from pallas_kernels.ops.attention.tpu import backward, forward
from pallas_kernels.ops.attention.tpu.grid import table_words
from pallas_kernels.ops.attention.tpu.layout import Config, Layout

_BLOCKS = (128, 256, 512, 1024)
_SCORE_SECONDS = 5e-12  # The softmax, on the vector unit.


class TpuAttention(Kernel[AttentionProblem, Config]):
    name = "tpu/TpuAttention"
    backend = TPU

    def priority(self, problem: AttentionProblem, chip: Chip) -> Priority | None:
        """A few queries would be padded to 128, and read their keys once for each head of a group."""
        return Priority.PORTABLE if problem.queries > FEW_QUERIES else Priority.ON_REQUEST

    def refusal(self, problem: AttentionProblem, chip: Chip) -> str | None:
        if chip.platform != "tpu":
            return "it needs a TPU"
        if reason := tpu.unfit_product(problem.dtype, problem.precision):
            return reason
        if reason := lookups.unsupported_reason(problem):
            return reason
        if "scale" in problem.auxiliary_gradients:
            return "it makes no gradient for a traced scale"
        if not _legal_configs(problem, chip):
            return "no block size fits both the chip's VMEM and its scalar memory"
        return None

    def configs(self, problem: AttentionProblem, chip: Chip) -> list[Config]:
        ranked = problem.as_ranked()
        return sorted(
            _legal_configs(problem, chip), key=lambda config: _seconds(Layout(ranked, config), chip)
        )

    def run(self, problem: AttentionProblem, config: Config, chip: Chip, inputs: Arrays) -> Arrays:
        problem, inputs = lookups.hoisted(problem, inputs)
        return (backward if problem.is_backward else forward).run(Layout(problem, config), chip, inputs)


@functools.lru_cache(maxsize=256)
def _legal_configs(problem: AttentionProblem, chip: Chip) -> tuple[Config, ...]:
    problem = lookups.hoisted_problem(problem)

    def fits(config: Config) -> bool:
        layout = Layout(problem, config)
        pipelines = (backward if problem.is_backward else forward).pipelines(layout, chip)
        return table_words(layout) <= tpu.TABLE_WORDS and all(pipeline.fits(chip) for pipeline in pipelines)

    return tuple(filter(fits, itertools.starmap(Config, itertools.product(_BLOCKS, repeat=2))))


def _seconds(layout: Layout, chip: Chip) -> float:
    """For one head. Large blocks spread a step's fixed cost, and small ones waste less beside a diagonal."""
    span = visibility.span(layout.problem, {}, layout.blocking)
    visits, width = span.stop - span.first, layout.problem.dim + layout.problem.value_dim
    compute = layout.queries * layout.keys * (2 * width / chip.flops + _SCORE_SECONDS)
    copy = layout.keys * width * layout.problem.dtype.itemsize / chip.bandwidth
    # Segments and masks hide blocks that `span` cannot see, and smaller blocks follow them more closely.
    coarseness = 1 + visibility.is_irregular(layout.problem) * (layout.queries + layout.keys) / 2048
    return float(
        visits.sum() * max(compute, copy) * coarseness + visits.size * visits.max() * tpu.STEP_SECONDS
    )


KERNEL = TpuAttention()
