"""A user's activation, traced once into a form that a kernel can evaluate on a block."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from pallas_kernels.dispatch.sharding import vary_together
from pallas_kernels.hardware import elementwise

type Faster = Mapping[str, Callable[..., jax.Array]]
"""By name, a backend's own forms of some primitives, for when their last argument is a block of floats."""

_MOVES = frozenset({"broadcast_in_dim", "reshard", "pvary"})
"""Steps that appear on arrays but not on scalars, and change no value."""


@dataclasses.dataclass(frozen=True)
class Activation:
    """An elementwise function of a product. It compares by its text, so equal layers share a kernel."""

    text: str
    program: core.ClosedJaxpr = dataclasses.field(compare=False, repr=False)
    """From a product and the scalars that the function closes over to its value, with its own derivatives."""

    @property
    def operands(self) -> tuple[str, ...]:
        """The names under which those scalars reach a kernel."""
        return tuple(f"constant_{i}" for i in range(len(self.program.in_avals) - 1))

    @functools.cached_property
    def _arithmetic(self) -> core.ClosedJaxpr:
        inlined = functools.partial(elementwise.run, self.program, elementwise.bind_without_calls)
        flat = jax.make_jaxpr(inlined)(*self.program.in_avals)
        return jax.make_jaxpr(functools.partial(elementwise.run, flat, _bind_rewritten))(*flat.in_avals)

    @property
    def steps(self) -> int:
        """A measure of its cost."""
        return len(self._arithmetic.eqns)

    @property
    def obstacle(self) -> str | None:
        """Why a Pallas kernel cannot evaluate it."""
        reasons = filter(None, map(elementwise.obstacle, self._arithmetic.eqns))
        return next((f"the activation {reason}" for reason in reasons), None)

    def on_block(self, block: jax.Array, constants: Sequence[jax.Array], faster: Faster) -> jax.Array:
        """Its value inside a kernel, which needs it to have no `obstacle`."""

        def bind(equation: core.JaxprEqn, arguments: list[Any]) -> Sequence[Any]:
            on_floats = all(x.dtype == block.dtype for x in arguments)
            if equation.primitive.name in faster and on_floats and jnp.ndim(arguments[-1]):
                return [faster[equation.primitive.name](*arguments)]
            return elementwise.bind_on_blocks(equation, arguments)

        (value,) = elementwise.run(self._arithmetic, bind, block, *constants)
        return jnp.broadcast_to(value, block.shape)

    def on_array(self, array: jax.Array, constants: Sequence[jax.Array]) -> jax.Array:
        """Its value outside a kernel, where it may be differentiated."""
        scalars = [constant.reshape(()) if constant.size == 1 else constant for constant in constants]

        def function(*arguments: jax.Array) -> jax.Array:
            return elementwise.run(self.program, _bind_varying, *arguments)[0]

        return elementwise.map_elements(function, [array, *scalars], [0] * (1 + len(scalars)))


def trace_activation(
    function: Callable[[jax.Array], jax.Array], product: jax.core.ShapedArray
) -> tuple[Activation, list[jax.Array]] | None:
    """The function and the scalars that it closes over, or None unless it is elementwise."""
    if not callable(function):
        raise TypeError(f"activation must be a function such as jax.nn.gelu, not {function!r}.")

    def in_same_dtype(x: jax.Array) -> jax.Array:
        return jnp.asarray(function(x)).astype(x.dtype)

    whole = jax.make_jaxpr(in_same_dtype)(product)
    if whole.out_avals[0].shape != product.shape:
        raise ValueError(
            f"activation must keep its argument's shape, but turned {product.shape} into "
            f"{whole.out_avals[0].shape}. Apply it to the result instead."
        )
    if whole.effects or any(jnp.ndim(x) for x in whole.consts):
        return None
    try:
        element = product.update(shape=(), sharding=product.sharding.update(spec=jax.P()))
        scalar = jax.make_jaxpr(in_same_dtype)(element)
    except (IndexError, TypeError, ValueError):
        return None  # It needs an axis.
    # `x - x.mean()` also runs on a scalar, but not by the same steps.
    if list(_steps(scalar.jaxpr)) != list(_steps(whole.jaxpr)):
        return None
    jaxpr = scalar.jaxpr.replace(constvars=[], invars=[*scalar.jaxpr.invars, *scalar.jaxpr.constvars])
    return Activation(str(jaxpr), core.ClosedJaxpr(jaxpr, [])), [jnp.asarray(x) for x in scalar.consts]


def _steps(jaxpr: core.Jaxpr) -> Iterator[tuple[str, str]]:
    """Each primitive with whatever names an axis or may come from a size."""
    for equation in jaxpr.eqns:
        if equation.primitive.name not in _MOVES:
            literals = [atom.val for atom in equation.invars if isinstance(atom, core.Literal)]
            is_select = equation.primitive.name == "select_n"  # It takes literals only when they are scalars.
            yield equation.primitive.name, str(([] if is_select else literals, equation.params.get("axes")))
        for inner in core.jaxprs_in_params(equation.params):
            yield from _steps(inner)


def _bind_varying(equation: core.JaxprEqn, arguments: list[Any]) -> Sequence[Any]:
    """Inside `shard_map`, a constant may by now vary over more axes than when it was traced."""
    if equation.primitive.name == "jit":
        return elementwise.run(equation.params["jaxpr"], _bind_varying, *arguments)
    return elementwise.bind_on_one_device(equation, vary_together(arguments))


def _erfc(x: jax.Array) -> jax.Array:
    """Abramowitz and Stegun, formula 7.1.26: the absolute error is under 1.5e-7."""
    t = 1 / (1 + 0.3275911 * abs(x))
    series = 0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)))
    tail = t * series * jnp.exp(-x * x)
    return jax.lax.select(x < 0, 2 - tail, tail)


def _erf(x: jax.Array) -> jax.Array:
    # Near zero the subtraction would cancel, and three terms of the series are exact to float32.
    series = 1.1283791671 * x * (1 - x * x * (1 / 3 - x * x / 10))
    return jax.lax.select(abs(x) < 1 / 8, series, 1 - _erfc(x))


def _expm1(x: jax.Array) -> jax.Array:
    return jax.lax.select(abs(x) < 1 / 32, x * (1 + x * (1 / 2 + x * (1 / 6 + x / 24))), jnp.exp(x) - 1)


_REWRITTEN = {"erf": _erf, "erfc": _erfc, "expm1": _expm1}
"""What the exact GELU and the ELUs need, in primitives that every backend lowers."""


def _bind_rewritten(equation: core.JaxprEqn, arguments: list[Any]) -> Sequence[Any]:
    rewritten = _REWRITTEN.get(equation.primitive.name)
    return elementwise.bind(equation, arguments) if rewritten is None else [rewritten(*arguments)]
