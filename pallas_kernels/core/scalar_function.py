"""A user's function, traced on scalars: the form in which activations and attention's mods reach a kernel."""

import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from pallas_kernels.core import elementwise


class ScalarFunction:
    """A jaxpr that compares by its text, so that equal layers share a kernel."""

    def __init__(self, program: core.ClosedJaxpr) -> None:
        self.program, self.jaxpr = program, program.jaxpr

    @classmethod
    def trace(cls, function: Callable[..., Any], scalars: Sequence[Any]) -> Self:
        return cls(jax.make_jaxpr(function)(*scalars))

    def run(self, apply: elementwise.Apply, *arguments: Any) -> list[Any]:
        """Evaluates it with `apply` for each equation."""
        return elementwise.run(self.program, apply, *arguments)

    def rewritten(self, apply: elementwise.Apply) -> Self:
        """Traces it again, with each equation replaced by what `apply` does."""
        # Its own types name the mesh that it was traced on, which need not be the current one.
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in self.program.in_avals]
        return self.trace(functools.partial(self.run, apply), types)

    def without_dead_code(self) -> Self:
        live, _ = partial_eval.dce_jaxpr(self.jaxpr, [True] * len(self.jaxpr.outvars), instantiate=True)
        return type(self)(core.ClosedJaxpr(live, self.program.consts))

    def inlined(self, *, is_transposed: bool = False) -> Self:
        """Without calls, branches or dead code. It loses its own derivatives."""
        apply = functools.partial(elementwise.bind_without_calls, is_transposed=is_transposed)
        return self.rewritten(apply).without_dead_code()

    def uses(self, *primitives: str) -> bool:
        """Whether it has one of these, also inside a call."""
        return not set(primitives).isdisjoint(_primitives(self.jaxpr))

    @property
    def has_rules(self) -> bool:
        """Whether a part of it has a derivative of its own."""
        return self.uses("custom_jvp_call", "custom_vjp_call")

    def inputs_read(self, *outputs: int) -> list[bool]:
        """For each input, whether one of these outputs depends on it."""
        return partial_eval.dce_jaxpr(self.jaxpr, [i in outputs for i in range(len(self.jaxpr.outvars))])[1]

    @functools.cached_property
    def unsupported_reason(self) -> str | None:
        """Why `on_blocks` cannot evaluate it, as a phrase without its subject."""
        return next(filter(None, map(elementwise.unsupported_reason, self.jaxpr.eqns)), None)

    def on_blocks(self, *blocks: jax.Array) -> list[jax.Array]:
        """Evaluates it elementwise inside a kernel. The arguments broadcast to the results' shape."""
        shape = jnp.broadcast_shapes(*map(jnp.shape, blocks))
        return [jnp.broadcast_to(x, shape) for x in self.run(elementwise.bind_on_blocks, *blocks)]

    @functools.cached_property
    def text(self) -> str:
        """The same in every process. Tuning keys hold a digest of it."""
        return "\n".join([str(self.jaxpr), *_array_digests(self.program)])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ScalarFunction) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return f"ScalarFunction({self.text!r})"


def _primitives(jaxpr: core.Jaxpr) -> Iterator[str]:
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for inner in core.jaxprs_in_params(equation.params):
            yield from _primitives(inner)


def _array_digests(program: core.ClosedJaxpr) -> Iterator[str]:
    """A jaxpr's text leaves out the arrays inside it."""
    pending = [program]
    while pending:
        current = pending.pop()
        atoms = [atom for equation in current.eqns for atom in equation.invars]
        literals = [atom.val for atom in atoms if isinstance(atom, core.Literal) and np.ndim(atom.val)]
        for array in (*getattr(current, "consts", ()), *literals):
            yield hashlib.sha256(np.asarray(array).tobytes()).hexdigest()
        for equation in current.eqns:
            pending += [x for x in jax.tree.leaves(equation.params) if isinstance(x, core.ClosedJaxpr)]
