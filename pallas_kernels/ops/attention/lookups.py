"""How a mod's tables reach a kernel, and how their gradients come back. Plain JAX, around the kernel.

An index that depends only on the query, on the key or on their distance takes few values. XLA looks those up
beforehand, and the kernel reads a vector. For any other index the kernel gathers from the table itself.
`gathers` says whether a backend can do that, and read a vector by distance.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.core import elementwise
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention import coverage
from pallas_kernels.ops.attention.mods import Lookup, Mod, take
from pallas_kernels.ops.attention.problem import FEW_QUERIES, AttentionProblem

MARGIN = 320
"""Entries on each side of a vector by distance, for blocks that overhang the sequences."""
_BY_DISTANCE = "_by_distance"


def is_table(problem: AttentionProblem, name: str) -> bool:
    return problem.inputs[name].ndim > 4


def is_by_distance(name: str) -> bool:
    """Such a table has the entry of row i and key j at `origin + j - i`."""
    return name.endswith(_BY_DISTANCE)


def origin(problem: AttentionProblem) -> int:
    return problem.queries + MARGIN


def learned(problem: AttentionProblem) -> list[str]:
    """The operands of `score_mod` whose gradients this pass makes."""
    operands = problem.score_mod.operands if problem.score_mod else ()
    return [name for name in operands if name in problem.auxiliary_gradients]


def unsupported_reason(problem: AttentionProblem, *, gathers: bool = False) -> str | None:
    """Why a Pallas kernel cannot take the `score_mod`."""
    if not problem.score_mod:
        return None
    mod = problem.score_mod.for_kernels
    if mod.unsupported_reason or not (gathers or is_by_token(mod)):
        return mod.unsupported_reason or "score_mod looks up a table by both positions"
    if not learned(problem):
        return None
    if not gathers:
        return "it makes no gradient for an array that score_mod closes over"
    if problem.reproducible:
        return "it adds up the gradient of what score_mod closes over atomically, which is not reproducible"
    reason = mod.operand_slopes and mod.operand_slopes.unsupported_reason
    return f"the derivative of score_mod {reason}" if reason else None


def needs_dense_mask(problem: AttentionProblem, *, gathers: bool = False) -> bool:
    """Also where a table is as large as that mask, which a kernel reads faster."""
    if not problem.mask_mod:
        return False
    mod = problem.mask_mod.for_kernels
    sizes = [math.prod(problem.inputs[x.table].shape[4:]) for x in mod.lookups if x.by == "both"]
    is_large = any(not gathers or size >= problem.queries * problem.keys for size in sizes)
    return is_large or mod.unsupported_reason is not None


def is_by_token(mod: Mod) -> bool:
    return all(lookup.by not in ("distance", "both") for lookup in mod.lookups)


def hoisted(
    problem: AttentionProblem, inputs: Arrays, *, gathers: bool = False
) -> tuple[AttentionProblem, Arrays]:
    """The problem as a kernel takes it. A `mask_mod` that the kernel cannot evaluate becomes a dense mask."""
    if problem.mask_mod and needs_dense_mask(problem, gathers=gathers):
        problem, inputs = with_dense_mask(problem, inputs)
    for field in ("score_mod", "mask_mod"):
        if (mod := getattr(problem, field)) and mod.scalarized:
            problem, inputs = _with_hoisted(problem, inputs, field, gathers)
    return problem, inputs


def with_dense_mask(problem: AttentionProblem, inputs: Arrays) -> tuple[AttentionProblem, Arrays]:
    """In place of the `mask_mod`."""
    assert problem.mask_mod is not None
    mask = coverage.evaluate_mask_mod(problem, inputs, 0, problem.queries)
    inputs = {name: x for name, x in inputs.items() if name not in problem.mask_mod.operands}
    inputs["mask"] = mask & inputs["mask"] if "mask" in inputs else mask
    return dataclasses.replace(problem, mask_mod=None).with_operands(inputs), inputs


def hoisted_problem(problem: AttentionProblem, *, gathers: bool = False) -> AttentionProblem:
    """The problem that `hoisted` will give."""
    if all(mod is None or mod.in_kernel for mod in (problem.score_mod, problem.mask_mod)):
        return problem
    found = []
    jax.eval_shape(lambda inputs: found.append(hoisted(problem, inputs, gathers=gathers)[0]), problem.inputs)
    return found[0]


def run_hoisted(
    run: Callable[[AttentionProblem, Arrays], Arrays], problem: AttentionProblem, inputs: Arrays
) -> Arrays:
    """Runs a kernel that gathers. The transpose of `hoisted` adds up the tables' gradients, in float32."""
    if not learned(problem):
        return run(*hoisted(problem, inputs, gathers=True))
    inner = hoisted_problem(problem, gathers=True)

    def hoist(moving: Arrays) -> tuple[Arrays, Arrays]:
        _, operands = hoisted(problem, {**inputs, **moving}, gathers=True)
        return {name: operands[name] for name in learned(inner)}, operands

    moving = {name: inputs[name].astype(jnp.float32) for name in learned(problem)}
    _, pull_back, operands = jax.vjp(hoist, moving, has_aux=True)
    found = run(inner, operands)
    (gradients,) = pull_back({name: found[f"d_{name}"] for name in learned(inner)})
    found = {**found, **{f"d_{name}": x for name, x in gradients.items()}}
    return {name: found[name].astype(spec.dtype) for name, spec in problem.outputs.items()}


def _with_hoisted(
    problem: AttentionProblem, inputs: Arrays, field: str, gathers: bool
) -> tuple[AttentionProblem, Arrays]:
    whole: Mod = getattr(problem, field)
    mod, gradients = whole.for_kernels, set(problem.auxiliary_gradients)
    values = {name: inputs[name] for name in mod.operands if name in inputs}
    operands, left = dict(values), []
    # A cache's vectors would be as long as its page table, and a few queries read each entry only once.
    rather_gathers = gathers and (problem.has("page_table") or problem.queries <= FEW_QUERIES)
    specs = dict(zip(reversed(mod.operands), reversed(mod.value.program.in_avals), strict=False))
    for lookup in mod.lookups:
        spec = specs[lookup.operand]
        table, name = inputs[lookup.table].reshape(*inputs[lookup.table].shape[:4], -1), lookup.operand
        if lookup.by != "both":
            index = _index(problem, inputs, lookup, list(values.values()))
            values[name] = take(table, index).astype(spec.dtype)
        else:
            values[name] = jnp.zeros((), spec.dtype)
        can_gather = lookup.by != "head" and not lookup.index.unsupported_reason
        if lookup.by == "both" or (rather_gathers and can_gather):
            operands[name] = table.astype(spec.dtype)
            left.append(dataclasses.replace(lookup, table=name))
        elif lookup.by == "distance":
            operands[name := name + _BY_DISTANCE] = values[lookup.operand][:, :, None]
        else:
            operands[name] = values[name]
        gradients |= {name} if lookup.table in gradients else set()
    inputs = {name: x for name, x in inputs.items() if name not in whole.operands} | operands
    changes = {
        field: dataclasses.replace(mod, operands=tuple(operands), lookups=tuple(left)),
        "auxiliary_gradients": tuple(sorted(gradients & inputs.keys())),
    }
    return dataclasses.replace(problem, **changes).with_operands(inputs), inputs  # type: ignore[arg-type]


def _index(problem: AttentionProblem, inputs: Arrays, lookup: Lookup, operands: list[jax.Array]) -> jax.Array:
    """At every query, key or distance. Distances are from row 0, to keys on both sides of the real ones."""
    first = problem.offset + inputs.get("query_offset", jnp.int32(0))
    query = first + lax.broadcasted_iota(jnp.int32, (1, 1, problem.queries, 1), 2)
    key = lax.broadcasted_iota(jnp.int32, (1, 1, 1, problem.keys), 3)
    if lookup.by == "distance":
        count = origin(problem) + problem.keys + MARGIN
        query, key = first, lax.broadcasted_iota(jnp.int32, (1, 1, 1, count), 3) - origin(problem)
    specs = lookup.index.program.in_avals
    given = [None, query, key, *lax.stop_gradient(operands)][-len(specs) :]
    arguments = [
        x if is_read else jnp.zeros((), spec.dtype)
        for x, spec, is_read in zip(given, specs, lookup.index.inputs_read(0), strict=True)
    ]
    on_scalars = functools.partial(lookup.index.run, elementwise.bind)
    return elementwise.map_elements(lambda *x: jnp.asarray(on_scalars(*x)[0]), arguments, [0] * len(specs))
