"""Launches a kernel in which each thread block keeps a tile of queries: the forward pass, or its tangent."""

import functools
from collections.abc import Callable
from typing import Any

from pallas_kernels.backends.mosaic.ampere import thread_block
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.problem import Arrays, Specs
from pallas_kernels.ops.attention.ampere import operands
from pallas_kernels.ops.attention.problem import OUTPUT, AttentionProblem
from pallas_kernels.ops.attention.route import Grid, plan_tables

MATRICES = (*OUTPUT, "weighted", "d_out")
"""The results with a row for each token and head. The others have one number for each."""


def launch(
    body: Callable[..., None],
    problem: AttentionProblem,
    config: Any,
    chip: Chip,
    grid: Grid,
    inputs: Arrays,
    specs: Specs,
) -> Arrays:
    """`config` has a `blocking`, its `warpgroups` and their `scratch`."""
    found = thread_block.launch(
        functools.partial(body, problem, config, operands.algorithm(problem, chip), grid),
        operands.prepare(problem, inputs, config.blocking) | plan_tables(problem, inputs, config.blocking),
        {
            name: operands.as_matrix(spec) if name in MATRICES else spec.update(shape=(spec.size,))
            for name, spec in specs.items()
        },
        config.scratch(problem),
        name=f"attention_{problem.pass_name}",
        chip=chip,
        blocks=grid.size,
        warpgroups=config.warpgroups,
        approximates=operands.approximates(problem),
    )
    return {name: x.reshape(specs[name].shape) for name, x in found.items()}
