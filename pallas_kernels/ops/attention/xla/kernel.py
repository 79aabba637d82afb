"""The blocked passes behind the kernel interface."""

import itertools
from collections.abc import Sequence

from jax.experimental import pallas as pl

from pallas_kernels.core.backend import XLA
from pallas_kernels.core.chip import MIB, Chip
from pallas_kernels.core.kernel import Kernel, Priority
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention import visibility, work
from pallas_kernels.ops.attention.problem import WIDEST_FUSED_HEAD, AttentionProblem
from pallas_kernels.ops.attention.xla.derivative import backward
from pallas_kernels.ops.attention.xla.forward import forward
from pallas_kernels.ops.attention.xla.tiling import Config

_BLOCKS = (64, 128, 256, 512, 1024)
_MOST_SCORES = 2**28
_FOR_ANY_SIZE = Config(256, 256)
_LEVEL_HEAD_DIM = 100
"""Without a mask, exact float32 gradients take as long here as in a kernel at about this head dim."""


class XlaAttention(Kernel[AttentionProblem, Config]):
    name = "xla/XlaAttention"
    backend = XLA
    is_library = True

    def priority(self, problem: AttentionProblem, chip: Chip) -> Priority:
        return Priority.SPECIALIST if _outruns_the_kernels(problem, chip) else Priority.FALLBACK

    def refusal(self, problem: AttentionProblem, chip: Chip) -> None:
        return None

    def configs(self, problem: AttentionProblem, chip: Chip) -> list[Config]:
        return ranked(problem, chip, _BLOCKS, _MOST_SCORES)

    def run(self, problem: AttentionProblem, config: Config, chip: Chip, inputs: Arrays) -> Arrays:
        return (backward if problem.is_backward else forward)(problem, config, inputs)


def _outruns_the_kernels(problem: AttentionProblem, chip: Chip) -> bool:
    """Whether wide heads are trained in exact float32, and few scores can be skipped.

    A kernel makes each product of six narrow ones, in small blocks. cuBLAS is faster on the float32 cores.
    """
    is_exact = problem.dtype == "float32" and problem.precision in ("highest", "F32_F32_F32")
    if not (is_exact and problem.is_paired and chip.capability) or problem.reproducible:
        return False
    if problem.is_symbolic or visibility.is_irregular(problem):  # The kernels may skip nearly everything.
        return False
    _, steps, _ = work.steps(problem, visibility.Blocking(64, 64))
    # An A100 has half as many float32 cores for each tensor core.
    level = _LEVEL_HEAD_DIM * (2 if chip.capability == 80 else 1)
    return max(problem.dim, problem.value_dim) * steps > level * pl.cdiv(problem.keys, 64)


def ranked(problem: AttentionProblem, chip: Chip, sizes: Sequence[int], most_scores: int) -> list[Config]:
    """The blocks with sides of these `sizes`."""
    # XLA rounds a product by its shape, and both passes must get the same scores.
    problem = (problem.forward_pass() if problem.is_backward else problem).as_ranked()
    every = [Config(*blocks) for blocks in itertools.product(sizes, repeat=2)]
    if problem.is_symbolic:
        return sorted(every, key=lambda config: config != _FOR_ANY_SIZE)
    legal = [config for config in every if _scores(problem, config) <= most_scores] or every[:1]
    by_cost = sorted(legal, key=lambda config: _cost(problem, config, chip))
    # On short sequences, several configs cut the same blocks. The repeats go last.
    distinct = {config.blocking(problem): config for config in reversed(by_cost)}.values()
    return sorted(by_cost, key=lambda config: config not in distinct)


def _scores(problem: AttentionProblem, config: Config) -> int:
    blocking = config.blocking(problem)
    return problem.batch * problem.heads * blocking.queries * blocking.keys


def _cost(problem: AttentionProblem, config: Config, chip: Chip) -> float:
    """In units of the time that one score takes."""
    blocking = config.blocking(problem)
    span = visibility.span(problem, {}, blocking)
    scores = _scores(problem, config)
    # Each step also reads a block of keys and rewrites a block of outputs.
    width = problem.value_dim / 2 if problem.value_dim > WIDEST_FUSED_HEAD else 32
    cost = scores * (1 + width / (blocking.queries * problem.group) + width / blocking.keys)
    if chip.platform == "cpu":
        per_step = 2**12 + cost * (1.5 if 4 * scores > 2 * MIB else 1.0)  # Beyond a core's own cache.
    else:
        per_step = 2**22 + cost  # A step launches several kernels, and waits for the host.
    return float((span.stop - span.first).sum()) * per_step


KERNEL = XlaAttention()
