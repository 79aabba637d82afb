"""Applies the equations of a user's traced function where the mesh is no longer that of their trace."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.sharding import AbstractMesh

from pallas_kernels.core import compat, elementwise
from pallas_kernels.core.mesh import mesh_of
from pallas_kernels.dispatch.sharding import vary_together

_CALLS = frozenset({*elementwise.INLINED_BODIES, "cond"})


def bind_varying(equation: core.JaxprEqn, arguments: list[Any]) -> Sequence[Any]:
    """Applies an equation whose arguments may by now vary over more axes than when it was traced."""
    if compat.has_mosaic_target():  # A kernel's own module has no mesh, but a call remembers the caller's.
        return elementwise.bind_without_calls(equation, arguments)
    if equation.primitive.name == "jit":
        return elementwise.run(equation.params["jaxpr"], bind_varying, *arguments)
    if equation.primitive.name not in _CALLS:
        return elementwise.bind_on_one_device(equation, vary_together(arguments))
    if _is_as_traced(equation, arguments):
        return elementwise.bind_on_one_device(equation, arguments)
    return _rebuilt(equation)(*vary_together(arguments))


def _is_as_traced(call: core.JaxprEqn, arguments: list[Any]) -> bool:
    """If so, the mesh and the casts inside the call still fit them."""
    now, then = list(map(jax.typeof, arguments)), _types(call.invars)
    varies_alike = all(x.manual_axis_type == y.manual_axis_type for x, y in zip(now, then, strict=True))
    return varies_alike and mesh_of(now) == _traced_mesh(call)


def _traced_mesh(call: core.JaxprEqn) -> AbstractMesh:
    return _types(call.outvars)[0].sharding.mesh


def _types(atoms: Sequence[Any]) -> list[Any]:
    return [atom.aval for atom in atoms]


def _replay(program: core.ClosedJaxpr, *arguments: Any) -> list[Any]:
    """Every result varies as the arguments do, as branches and derivative rules must."""
    return vary_together((elementwise.run(program, bind_varying, *arguments), arguments))[0]


def _rebuilt(call: core.JaxprEqn) -> Callable[..., Sequence[Any]]:
    """The call for the current mesh, with the derivative that it had."""
    name, params = call.primitive.name, call.params
    if name == "cond":
        branches = [functools.partial(_replay, branch) for branch in params["branches"]]
        return lambda index, *operands: jax.lax.switch(index, branches, *operands)
    if name == "remat2":
        return functools.partial(_replay, params["jaxpr"])

    def value(*xs: Any) -> list[Any]:
        return _replay(params["call_jaxpr"], *xs)

    def original(*xs: Any) -> list[Any]:
        return list(elementwise.bind(call, list(xs)))

    def by_rule(function: Callable[..., Any], *values: Any, seeded: Sequence[Any] = ()) -> list[Any]:
        """A rule can only be traced on the call's own mesh. `seeded` are the atoms that have a tangent."""
        with jax.sharding.use_abstract_mesh(_traced_mesh(call)):
            tangents = [each.to_tangent_aval() for each in _types(seeded)]
            program = jax.make_jaxpr(function)(_types(call.invars), tangents)
        return _replay(program, *values)

    def jvp(xs: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        results = by_rule(functools.partial(jax.jvp, original), *xs, *tangents, seeded=call.invars)
        return results[: len(call.outvars)], results[len(call.outvars) :]

    def forward(*xs: Any) -> tuple[list[Any], Sequence[Any]]:
        return by_rule(lambda xs, _: jax.vjp(original, *xs)[0], *xs), xs

    def backward(xs: Sequence[Any], d_out: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(by_rule(lambda xs, d: jax.vjp(original, *xs)[1](d), *xs, *d_out, seeded=call.outvars))

    if name == "custom_vjp_call":
        with_vjp = jax.custom_vjp(value)
        with_vjp.defvjp(forward, backward)
        return with_vjp
    with_jvp = jax.custom_jvp(value)
    with_jvp.defjvp(jvp)
    return with_jvp
