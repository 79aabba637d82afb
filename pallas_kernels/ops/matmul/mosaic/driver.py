"""The plain JAX around a kernel: empty products, batches of ragged ones, and the reduction after split-K."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from pallas_kernels.core.chip import Chip
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.matmul import epilogue
from pallas_kernels.ops.matmul.contraction import ROWS_OF
from pallas_kernels.ops.matmul.flat import flat_problem, one_by_one, run_flat
from pallas_kernels.ops.matmul.mosaic.plan import FLOAT8S, STORABLE, MosaicPlan, partial_name
from pallas_kernels.ops.matmul.problem import MatmulProblem

LONGEST_SIDE = 2**31 - 2**16
"""Coordinates are 32-bit, and a tile may overhang. Offsets within an array are 64-bit."""


def unsupported_reason(problem: MatmulProblem) -> str | None:
    if problem.dtype not in (*STORABLE, *FLOAT8S) or problem.accumulator_dtype != jnp.float32:
        return f"it multiplies floats of up to 32 bits, not {problem.dtype} into {problem.out_dtype}"
    if max(problem.batch * problem.groups, problem.m, problem.n, problem.k) > LONGEST_SIDE:
        return f"no side may be longer than {LONGEST_SIDE}"
    return None


def launched(problem: MatmulProblem) -> MatmulProblem:
    """The flat problem of one launch. Only `vmap` makes a batch of ragged products, and it runs as a loop."""
    flat = flat_problem(problem)
    if flat.ragged is None:
        return flat
    return flat.with_operands({name: x.update(shape=(1, *x.shape[1:])) for name, x in flat.operands})


def run[P: MosaicPlan[Any]](
    multiply: Callable[[P, Chip, Arrays], Arrays],
    plan: P,
    chip: Chip,
    problem: MatmulProblem,
    inputs: Arrays,
    *,
    gathers: bool,
) -> Arrays:
    """`plan` is for the `launched` problem, and `multiply` computes its outputs.

    If it `gathers`, it gets a factor and its rows apart, and the copy in the flat inputs is never made.
    """
    pairs = [pair for pair in ROWS_OF.items() if pair[1] in inputs and gathers and problem.batch == 1]
    apart = {name: inputs[name] for pair in pairs for name in pair}

    def once(inputs: Arrays) -> Arrays:
        return _finished(plan, multiply(plan, chip, {**inputs, **apart}), inputs)

    def run_all(flat: MatmulProblem, inputs: Arrays) -> Arrays:
        if 0 in flat.sizes.values():
            zeros = [jnp.zeros(flat.outputs["out"].shape, jnp.float32)] * len(flat.rhs_names)
            return epilogue.finish_whole(flat, zeros, inputs)
        return once(inputs) if flat.ragged is None else one_by_one(once, flat.batch, inputs)

    return run_flat(problem, inputs, run_all)


def _finished(plan: MosaicPlan[Any], outputs: Arrays, inputs: Arrays) -> Arrays:
    problem, shape = plan.problem, plan.problem.outputs["out"].shape
    if plan.fuses_epilogue:
        return {name: x.reshape(shape) for name, x in outputs.items()}
    parts = [outputs[partial_name(name)].reshape(plan.config.splits, *shape) for name in problem.rhs_names]
    # Unlike a reduction, a chain of sums has a fixed order, and fuses with the epilogue into one pass.
    products = [functools.reduce(lax.add, list(part)) for part in parts]
    return epilogue.finish_whole(problem, products, inputs)
