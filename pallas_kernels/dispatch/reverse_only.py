"""Makes forward mode through a `custom_vjp` fail with advice, in place of JAX's own message."""

import functools
from typing import Any, NoReturn

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

# The identity on tangents. Reverse mode transposes it away, so only forward mode ever runs it.
_tangent_p = Primitive("reverse_only")


def reverse_only[T](arrays: T, operation: str) -> T:
    """The same arrays, to be passed to the operation's `custom_vjp`."""
    return _guard(operation, arrays)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _guard(operation: str, arrays: Any) -> Any:
    return arrays


@functools.partial(_guard.defjvp, symbolic_zeros=True)
def _guard_jvp(operation: str, primals: Any, tangents: Any) -> tuple[Any, Any]:
    def mark(x: Any) -> Any:
        return x if isinstance(x, SymbolicZero) else _tangent_p.bind(x, operation=operation)

    return primals[0], jax.tree.map(mark, tangents[0])


def _refuse(*_: Any, operation: str) -> NoReturn:
    raise TypeError(
        f"The {operation} kernels have no forward mode, which jax.jvp, jax.jacfwd and jax.hessian need. "
        "Pass implementation='xla', and to a product no config."
    )


_tangent_p.def_abstract_eval(lambda x, operation: x)
_tangent_p.def_impl(_refuse)
mlir.register_lowering(_tangent_p, _refuse)
ad.deflinear2(_tangent_p, lambda cotangent, _, operation: [cotangent])
batching.defvectorized(_tangent_p)
