"""Tests whether a score_mod's `custom_vjp` is linear. The backward pass can only multiply by a slope."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from pallas_kernels.core.scalar_function import ScalarFunction
from pallas_kernels.ops.attention.mods import floats_among

_ZERO_IF_ALL_ARE = frozenset(
    {"add", "add_any", "sub", "select_n", "max", "min", "clamp", "pad", "concatenate", "scatter-add"}
)


def has_slopes(function: Callable[..., Any], scalars: Sequence[jax.ShapeDtypeStruct]) -> bool:
    """Whether its gradients are multiples of the cotangent. Those of a rule that clips or adds are not."""
    floats = floats_among(scalars)

    def pull_back(d_out: jax.Array, *values: jax.Array) -> list[jax.Array]:
        gradients = jax.vjp(function, *values)[1](d_out)
        return [gradients[i] for i in floats]

    def transpose_back(*values: jax.Array) -> Any:
        transposed = jax.linear_transpose(lambda d_out: pull_back(d_out, *values), values[0])
        return transposed([values[i] for i in floats])

    try:
        jax.eval_shape(transpose_back, *scalars)
    except (AssertionError, NotImplementedError):  # How JAX refuses to transpose what is not linear.
        return False
    return _has_no_offset(ScalarFunction.trace(pull_back, [scalars[0], *scalars]).inlined().program)


def _has_no_offset(affine: core.ClosedJaxpr) -> bool:
    """Whether its results are zero where its first argument is. JAX transposes a sum without checking."""
    constants = zip(affine.jaxpr.constvars, affine.consts, strict=True)
    known = ((variable, x) for variable, x in constants if not isinstance(x, jax.core.Tracer))
    zeros = {affine.jaxpr.invars[0], *(variable for variable, x in known if not np.any(np.asarray(x)))}

    def is_zero(atom: Any) -> bool:
        return not np.any(atom.val) if isinstance(atom, core.Literal) else atom in zeros

    def floats(atoms: Sequence[Any]) -> list[Any]:
        return [atom for atom in atoms if jnp.issubdtype(atom.aval.dtype, jnp.floating)]

    for equation in affine.eqns:
        name = equation.primitive.name
        terms = equation.invars if name == "convert_element_type" else floats(equation.invars)
        if (all if name in _ZERO_IF_ALL_ARE else any)(map(is_zero, terms)):
            zeros.update(floats(equation.outvars))
    return all(map(is_zero, affine.jaxpr.outvars))
