"""A user's activation, and the test of whether it is elementwise and so can run inside a kernel."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from pallas_kernels.core import elementwise
from pallas_kernels.core.scalar_function import ScalarFunction
from pallas_kernels.dispatch.replay import bind_varying
from pallas_kernels.ops.matmul import rewrites

_MOVES = frozenset({"broadcast_in_dim", "reshard", "pvary"})
"""Steps that appear on arrays but not on scalars, and change no value."""

_POINTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e bitcast_convert_type
    cbrt ceil clamp clz complex conj convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp
    exp2 expm1 floor ge gt igamma igammac imag integer_pow is_finite le lgamma log log1p log2 logistic lt max
    min mul name ne neg nextafter not one_minus_square or polygamma polynomial population_count pow real
    reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin
    sinh sqrt square stop_gradient sub tan tanh xor zeta pvary reshard""".split()  # noqa: SIM905
)
_CALLS = frozenset(
    {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2", "cond"}
)


@dataclasses.dataclass(frozen=True)
class Activation:
    """An elementwise function of a product, or a gate: one of two products."""

    function: ScalarFunction
    """From the products and the scalars that it closes over to its value, with its own derivatives."""
    products: int = 1
    avoids_tanh: bool = False
    """In `on_array`. XLA would store a tanh that two results need, but computes a logistic in place."""

    @property
    def operands(self) -> tuple[str, ...]:
        """The names under which those scalars reach a kernel."""
        return tuple(f"constant_{i}" for i in range(len(self.function.jaxpr.invars) - self.products))

    @functools.cached_property
    def without_calls(self) -> "Activation":
        """It loses its own derivatives, but runs on any mesh. A call remembers the mesh of its trace."""
        return Activation(self.function.rewritten(elementwise.bind_without_calls), self.products)

    @functools.cached_property
    def in_training(self) -> "Activation":
        """Under `jax.grad`, a function with its own rule has the value that this rule returns."""
        if not self.function.has_rules:
            return self
        types: list[Any] = self.function.program.in_avals
        run = functools.partial(self.function.run, elementwise.bind)
        with jax.sharding.use_abstract_mesh(types[0].sharding.mesh):
            value = ScalarFunction.trace(lambda *scalars: jax.vjp(run, *scalars)[0], types)
        return dataclasses.replace(self, function=value.without_dead_code())

    @functools.cached_property
    def _arithmetic(self) -> ScalarFunction:
        return self.without_calls.function.rewritten(rewrites.bind_special)

    @functools.cached_property
    def _for_kernels(self) -> ScalarFunction:
        # A kernel cannot capture the scalar arrays that a jitted function closes over, but takes literals.
        literals = [np.asarray(x) for x in self._arithmetic.program.consts]
        function = ScalarFunction(core.ClosedJaxpr(self._arithmetic.jaxpr, literals))
        return function.rewritten(rewrites.tanh_to_logistic()).without_dead_code()

    @property
    def steps(self) -> int:
        """Its number of primitives, as a measure of its cost. Tuning keys hold it."""
        return len(self._arithmetic.jaxpr.eqns)

    @property
    def unsupported_reason(self) -> str | None:
        """Why a Pallas kernel cannot evaluate it."""
        reason = self._arithmetic.unsupported_reason
        return reason and f"the activation {reason}"

    def on_block(self, *blocks_and_constants: jax.Array) -> jax.Array:
        """Its value inside a kernel, which needs it to have no `unsupported_reason`."""
        return self._for_kernels.on_blocks(*blocks_and_constants)[0]

    def on_array(self, *arrays_and_constants: jax.Array) -> jax.Array:
        """Its value outside a kernel, where it may be differentiated."""
        arrays, constants = arrays_and_constants[: self.products], arrays_and_constants[self.products :]
        scalars = [constant.reshape(()) if constant.size == 1 else constant for constant in constants]
        apply = rewrites.tanh_to_logistic(bind_varying) if self.avoids_tanh else bind_varying
        function = functools.partial(self.function.run, apply)
        return elementwise.map_elements(function, [*arrays, *scalars], [0] * len(arrays_and_constants))[0]


def trace_activation(
    function: Callable[..., jax.Array], product: jax.core.ShapedArray, products: int = 1
) -> tuple[Activation, list[jax.Array]] | None:
    """The function and the scalars that it closes over, or None unless it is elementwise."""
    name, example = ("activation", "jax.nn.gelu") if products == 1 else ("gate_fn", "lambda g, u: g * u")
    if not callable(function):
        raise TypeError(f"{name} must be a function such as {example}, not {function!r}.")

    def trace(function: Callable[..., Any], argument: jax.core.ShapedArray) -> core.ClosedJaxpr:
        return jax.make_jaxpr(function)(*[argument] * products)

    def in_same_dtype(x: jax.Array, *up: jax.Array) -> jax.Array:
        value = jnp.asarray(function(x, *up))
        if jnp.iscomplexobj(value) and not jnp.iscomplexobj(x):
            raise TypeError(f"{name} turned {x.dtype} into {value.dtype}. Apply it to the result instead.")
        return value.astype(x.dtype)

    try:
        whole = trace(in_same_dtype, product)
    except Exception as error:
        if products == 2 and _runs_on(function, product):
            raise TypeError(
                f"gate_fn must take both products, as {example} does, but this function takes one. "
                "Pass it as activation instead."
            ) from error
        raise
    if whole.out_avals[0].shape != product.shape:
        raise ValueError(
            f"{name} must keep its argument's shape, but turned {product.shape} into "
            f"{whole.out_avals[0].shape}. Apply it to the result instead."
        )
    if whole.effects or not _is_pointwise(whole.jaxpr):
        return None

    def pulled_back(argument: jax.core.ShapedArray) -> core.ClosedJaxpr:
        """Without calls, whose residuals differ between arrays and scalars."""
        program = ScalarFunction(trace(lambda *xs: jax.vjp(in_same_dtype, *xs)[1](xs[0]), argument))
        return program.inlined().program

    element = product.update(shape=(), sharding=product.sharding.update(spec=jax.P()))
    try:
        scalar = trace(in_same_dtype, element)
        traces = [(whole, scalar)]
        if ScalarFunction(whole).has_rules and jnp.issubdtype(product.dtype, jnp.inexact):
            # A rule may read the whole array, as one that clips a gradient's norm does.
            traces.append((pulled_back(product), pulled_back(element)))
    except Exception:  # It ran on the array, so it needs an axis. After the kernel, any function is right.
        return None
    for on_array, on_scalar in traces:
        # `x / x.size` is pointwise and also runs on a scalar, but not by the same steps.
        if not _is_pointwise(on_array.jaxpr) or list(_steps(on_array.jaxpr)) != list(_steps(on_scalar.jaxpr)):
            return None
    jaxpr = scalar.jaxpr.replace(constvars=[], invars=[*scalar.jaxpr.invars, *scalar.jaxpr.constvars])
    activation = Activation(ScalarFunction(core.ClosedJaxpr(jaxpr, [])), products)
    return activation, [jnp.asarray(x) for x in scalar.consts]


@functools.cache
def times(factor: float) -> Activation:
    return Activation(
        ScalarFunction.trace(lambda x: x * float(factor), [jax.ShapeDtypeStruct((), "float32")])
    )


def _runs_on(function: Callable[..., Any], argument: jax.core.ShapedArray) -> bool:
    try:
        jax.make_jaxpr(lambda x: function(x))(argument)
    except Exception:
        return False
    return True


def _is_pointwise(jaxpr: core.Jaxpr) -> bool:
    """Whether each step treats every element alike and on its own. An unknown primitive does not."""

    def has_axes(atoms: Sequence[Any]) -> bool:
        return any(getattr(atom.aval, "shape", ()) for atom in atoms)

    def is_pointwise(equation: core.JaxprEqn) -> bool:
        name = equation.primitive.name
        if has_axes([atom for atom in equation.invars if isinstance(atom, core.Literal)]):
            return False
        is_scalar = not has_axes([*equation.invars, *equation.outvars])
        if name == "custom_vjp_call" and (is_scalar or equation.params["num_consts"]):
            return False  # Its rule must see a scalar's whole cotangent, and has none for its closure.
        if bodies := list(core.jaxprs_in_params(equation.params)):
            return name in _CALLS and bool(equation.outvars) and all(map(_is_pointwise, bodies))
        if name == "broadcast_in_dim" and not is_scalar:
            return not has_axes(equation.invars)
        return name in _POINTWISE or is_scalar

    return not has_axes(jaxpr.constvars) and all(map(is_pointwise, jaxpr.eqns))


def _steps(jaxpr: core.Jaxpr) -> Iterator[tuple[str, str]]:
    """Each primitive with the numbers that it is given, since they may come from a size."""
    broadcast: dict[Any, str | None] = {}

    def number(atom: Any) -> str | None:
        return str(atom.val) if isinstance(atom, core.Literal) else broadcast.get(atom)

    for equation in jaxpr.eqns:
        if equation.primitive.name in _MOVES:
            broadcast[equation.outvars[0]] = number(equation.invars[0])
            continue
        settings = [x for x in equation.params.values() if isinstance(x, int | float)]
        yield equation.primitive.name, str((list(map(number, equation.invars)), settings))
        for inner in core.jaxprs_in_params(equation.params):
            yield from _steps(inner)
    yield "return", str(list(map(number, jaxpr.outvars)))
