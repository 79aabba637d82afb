"""What is in a traced program."""

import collections

import jax
from jax.extend.core import subjaxprs

from pallas_kernels.dispatch.primitive import kernel_p


def kernel_calls(fn, *args):
    """Counts the kernel calls by "operation.pass". A loop's body counts once."""

    def walk(jaxpr):
        yield from (repr(eqn.params["call"]) for eqn in jaxpr.eqns if eqn.primitive is kernel_p)
        for inner in subjaxprs(jaxpr):
            yield from walk(inner)

    return collections.Counter(walk(jax.make_jaxpr(fn)(*args).jaxpr))
