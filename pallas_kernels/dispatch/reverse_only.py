"""Makes forward mode through a `custom_vjp` fail with advice, in place of JAX's own message."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from pallas_kernels.dispatch.registry import OPERATIONS

# Both are the identity. The guard marks its tangent, and reverse mode transposes the mark away, so only
# forward mode ever runs or maps one. A `custom_jvp` cannot be the guard: `grad` of `vmap` would map its mark.
_guard_p = Primitive("reverse_only")
_tangent_p = Primitive("reverse_only_tangent")


def reverse_only[T](arrays: T, operation: str) -> T:
    """The same arrays, to be passed to the operation's `custom_vjp`."""

    def guard(x: jax.Array) -> jax.Array:
        may_move = isinstance(x, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.inexact)
        return _guard_p.bind(x, operation=operation) if may_move else x

    return jax.tree.map(guard, arrays)


def _guard_jvp(primals: Any, tangents: Any, *, operation: str) -> tuple[jax.Array, jax.Array]:
    """The primal is not guarded again, so that `scan` sees that a residual is its own input."""
    return primals[0], _tangent_p.bind(tangents[0], operation=operation)


def _refuse(*_: Any, operation: str) -> NoReturn:
    raise TypeError(
        f"The {operation} kernels have no forward mode, which jax.jvp, jax.jacfwd and jax.hessian need. "
        f"For those, {OPERATIONS[operation].other_derivatives}. {OPERATIONS[operation].forward_mode}".strip()
    )


_guard_p.def_abstract_eval(lambda x, operation: x)
_guard_p.def_impl(lambda x, operation: x)
mlir.register_lowering(_guard_p, lambda ctx, x, operation: [x])
ad.primitive_jvps[_guard_p] = _guard_jvp
batching.defvectorized(_guard_p)

_tangent_p.def_abstract_eval(lambda x, operation: x)
_tangent_p.def_impl(_refuse)
mlir.register_lowering(_tangent_p, _refuse)
ad.primitive_transposes[_tangent_p] = lambda cotangent, _, operation: [cotangent]
ad.primitive_jvps[_tangent_p] = _refuse
batching.primitive_batchers[_tangent_p] = _refuse
