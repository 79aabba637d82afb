"""How often one run of a program makes each call. JAX lowers equal calls once, so the jaxpr has to tell."""

import collections
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core
from jax.interpreters import partial_eval

_MARK = "kernel call "


def equations(jaxpr: core.Jaxpr, count: int = 1) -> Iterator[tuple[core.JaxprEqn, int]]:
    """Each with the times that it is sure to run, so none in a `while_loop` or a `cond`."""
    for step in jaxpr.eqns:
        yield step, count
        if step.primitive.name not in ("while", "cond"):
            for inner in core.jaxprs_in_params(step.params):
                yield from equations(inner, count * step.params.get("length", 1))


def site(call: Any, types: Sequence[Any]) -> Hashable:
    """What the primitive's equation and its lowering have in common."""
    return call, tuple(each.shape for each in types)


def by_site(jaxpr: core.Jaxpr) -> collections.Counter[Hashable]:
    """Of what JAX will lower: it first drops unused calls and outputs."""
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    counts: collections.Counter[Hashable] = collections.Counter()
    for step, count in equations(live):
        if step.primitive.name == "pallas_kernel":
            counts[site(step.params["call"], [each.aval for each in step.invars])] += count
    return counts


def mark[T](results: T, number: int) -> T:
    """Stands for a kernel inside one site, which may loop over several."""
    first, *others = jax.tree.leaves(results)
    return jax.tree.unflatten(
        jax.tree.structure(results), [checkpoint_name(first, f"{_MARK}{number}"), *others]
    )


def marks(function: Callable[..., Any], *operands: jax.Array) -> tuple[collections.Counter[int], Any]:
    """The count of each `mark` in the function, and its results."""
    traced = jax.make_jaxpr(function)(*operands)
    counts: collections.Counter[int] = collections.Counter()
    for step, count in equations(traced.jaxpr):
        if step.primitive.name == "name" and step.params["name"].startswith(_MARK):
            counts[int(step.params["name"].removeprefix(_MARK))] += count
    return counts, core.jaxpr_as_fun(traced)(*operands)
