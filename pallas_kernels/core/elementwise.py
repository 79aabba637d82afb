"""Interprets a jaxpr that was traced on scalars: as it is, on whole blocks in a kernel, or under `vmap`."""

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

type Values = dict[core.Var, Any]
type Apply = Callable[[core.JaxprEqn, list[Any]], Sequence[Any]]
type Rules = Mapping[str, Callable[..., jax.Array]]
"""A backend's own forms of primitives, by name. A rule's arguments all have one shape."""

_RULES: contextvars.ContextVar[Rules] = contextvars.ContextVar("rules")
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr"}
CALL_BODIES = _CALLS | {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
"""The parameter that holds the body of each kind of call."""
INLINED_BODIES = CALL_BODIES | {"remat2": "jaxpr"}
"""Those that `bind_without_calls` inlines."""
LOOKUPS = ("dynamic_slice", "gather")
_RESHAPES = ("reduce_sum", "broadcast_in_dim", "reshape")
_KERNEL_DTYPES = ("bool", "int32", "uint32", "float32")

# What Mosaic GPU, Mosaic TPU and Triton all lower.
_NATIVE = frozenset(
    {"add", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "square", "select_n"}
    | {"eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not"}
    | {"exp", "exp2", "log", "tanh", "logistic", "sqrt", "rsqrt", "sin", "cos"}
)


def _integer_power(x: jax.Array, *, y: int) -> jax.Array:
    power = functools.reduce(lax.mul, [x] * abs(y)) if y else lax.full_like(x, 1)
    return exactly(lax.div, lax.full_like(x, 1), power) if y < 0 else power


def _log1p(x: jax.Array, **_: Any) -> jax.Array:
    # Near zero, 1 + x would round most of x away, and six terms of the series are exact to float32.
    series = x - x * x * (1 / 2 - x * (1 / 3 - x * (1 / 4 - x * (1 / 5 - x / 6))))
    return jnp.where(abs(x) < 1 / 16, series, exactly(lax.log, 1 + x))


def _shift(shift: Callable[..., jax.Array], x: jax.Array, count: jax.Array) -> jax.Array:
    """XLA shifts every bit out for a count outside 0 to 31. A kernel's compiler may assume there is none."""
    is_inside = count & np.invert(np.asarray(31, count.dtype)) == 0
    shifted = shift(x, lax.select(is_inside, count, lax.full_like(count, 31)))
    if shift is lax.shift_right_arithmetic:
        return shifted
    return lax.select(is_inside, shifted, lax.full_like(x, 0))


def _convert(x: jax.Array, *, new_dtype: np.dtype, **_: Any) -> jax.Array:
    if new_dtype == np.bool_:
        return x != lax.full_like(x, 0)
    if x.dtype == np.bool_:
        return lax.select(x, lax.full(x.shape, 1, new_dtype), lax.full(x.shape, 0, new_dtype))
    return lax.convert_element_type(x, new_dtype)


# What one of them lacks or leaves undefined, in terms of the above.
_REWRITTEN: Mapping[str, Callable[..., jax.Array]] = {
    "add_any": lax.add,
    "clamp": lambda low, x, high: exactly(lax.min, exactly(lax.max, x, low), high),
    "convert_element_type": _convert,
    "copy": lambda x: x,
    "integer_pow": _integer_power,
    "log1p": _log1p,
    "one_minus_square": lambda x, **_: (1 - x) * (1 + x),
    "pvary": lambda x, **_: x,
    "shift_left": functools.partial(_shift, lax.shift_left),
    "shift_right_arithmetic": functools.partial(_shift, lax.shift_right_arithmetic),
    "shift_right_logical": functools.partial(_shift, lax.shift_right_logical),
    "stop_gradient": lambda x: x,
}


@contextlib.contextmanager
def overriding(rules: Rules) -> Iterator[None]:
    """While a kernel is traced, `bind_on_blocks` uses `rules` where its compiler would differ from XLA.

    Only users' functions go through that, so a kernel's own arithmetic keeps its fast instructions.
    """
    token = _RULES.set(rules)
    try:
        yield
    finally:
        _RULES.reset(token)


def exactly(function: Callable[..., jax.Array], *arguments: jax.Array) -> jax.Array:
    """Calls the backend's rule for a `lax` function that is named as its primitive, or else the function."""
    return _RULES.get({}).get(function.__name__, function)(*arguments)


def read(values: Values, atom: Any) -> Any:
    """The value of a variable or a literal."""
    return np.asarray(atom.val, atom.aval.dtype) if hasattr(atom, "val") else values[atom]


def run_equations(equations: Iterable[core.JaxprEqn], values: Values, apply: Apply) -> Values:
    """`values`, extended by the result of each equation."""
    values = dict(values)
    for equation in equations:
        results = apply(equation, [read(values, atom) for atom in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return values


def run(program: core.ClosedJaxpr, apply: Apply, *arguments: Any) -> list[Any]:
    jaxpr = program.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *arguments], strict=True))
    values = run_equations(jaxpr.eqns, values, apply)
    return [read(values, atom) for atom in jaxpr.outvars]


def bind(equation: core.JaxprEqn, arguments: list[Any]) -> Sequence[Any]:
    """Applies the equation unchanged, except that a call to a jitted function is inlined."""
    primitive = equation.primitive
    if primitive.name in _CALLS:
        return run(equation.params[_CALLS[primitive.name]], bind, *arguments)
    results = primitive.bind(*arguments, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def bind_on_one_device(equation: core.JaxprEqn, arguments: list[Any]) -> Sequence[Any]:
    """Drops what the equation says about the caller's mesh, which a kernel does not see."""
    if equation.primitive.name in ("pvary", "reshard"):
        return arguments
    if equation.primitive.name in _RESHAPES and _is_on_scalars(equation):
        return arguments  # Under a mesh, autodiff moves a scalar between shardings in this way.
    unsharded = {name: None for name in ("sharding", "out_sharding") if name in equation.params}
    return bind(equation.replace(params=equation.params | unsharded), arguments)


def _is_on_scalars(equation: core.JaxprEqn) -> bool:
    atoms: list[Any] = [*equation.invars, *equation.outvars]
    return not any(atom.aval.shape for atom in atoms)


def bind_without_calls(
    equation: core.JaxprEqn, arguments: list[Any], *, is_transposed: bool = False, taken: Any = True
) -> Sequence[Any]:
    """Inlines all calls and branches. Custom derivatives are lost, so differentiate a program first.

    If the result `is_transposed`, a branch reads zeros unless it is `taken`, so its NaN reach no gradient.
    """
    name = equation.primitive.name
    apply = functools.partial(bind_without_calls, is_transposed=is_transposed, taken=taken)
    if name == "cond":
        index, *operands = arguments

        def branch(number: int, body: core.ClosedJaxpr) -> list[Any]:
            here = taken & (index == number) if is_transposed else True
            guarded = (x if jnp.ndim(x) else _zero_unless(here, x) for x in operands)
            return run(body, functools.partial(apply, taken=here), *guarded)

        first, *others = itertools.starmap(branch, enumerate(equation.params["branches"]))
        for number, results in enumerate(others, start=1):
            first = [lax.select(index == number, new, old) for new, old in zip(results, first, strict=True)]
        return first
    if name in ("empty", "empty2"):  # Autodiff's filler for another branch's residuals.
        filler: Any = equation.outvars[0].aval
        return [np.zeros(filler.shape, filler.dtype)]
    if name in INLINED_BODIES:
        return run(equation.params[INLINED_BODIES[name]], apply, *arguments)
    if name in LOOKUPS:  # Guarding the table itself would copy it for each element.
        return [_zero_unless(taken, x) for x in bind_on_one_device(equation, arguments)]
    return bind_on_one_device(equation, [_zero_unless(taken, x) if jnp.ndim(x) else x for x in arguments])


def _zero_unless(taken: Any, x: Any) -> Any:
    is_guarded = taken is not True and jnp.issubdtype(x.dtype, jnp.floating)
    return lax.select(taken, x, lax.full_like(x, 0)) if is_guarded else x


def bind_on_blocks(equation: core.JaxprEqn, arguments: list[Any]) -> Sequence[Any]:
    """Applies a supported equation to blocks. Kernels do not broadcast by themselves."""
    shape = jnp.broadcast_shapes(*map(jnp.shape, arguments))
    arguments = [jnp.broadcast_to(x, shape) for x in arguments]
    name = equation.primitive.name
    if rule := _RULES.get({}).get(name):
        return [rule(*arguments)]
    if name in _REWRITTEN:
        return [_REWRITTEN[name](*arguments, **equation.params)]
    if name == "ne" and arguments[0].dtype == np.bool_:  # A TPU cannot compare masks.
        return [lax.bitwise_xor(*arguments)]
    return bind(equation, arguments)


def is_elementwise(equation: core.JaxprEqn) -> bool:
    """Whether it is one of those that kernels have."""
    return equation.primitive.name in _NATIVE or equation.primitive.name in _REWRITTEN


def unsupported_reason(equation: core.JaxprEqn) -> str | None:
    """Why a kernel cannot apply the equation to blocks, as a phrase without its subject."""
    name = equation.primitive.name
    inputs: list[Any] = [atom.aval for atom in equation.invars]
    outputs: list[Any] = [variable.aval for variable in equation.outvars]
    if name in LOOKUPS:
        return "looks up a table by position"
    if not is_elementwise(equation):
        return f"uses the primitive {name!r}"
    if not _is_on_scalars(equation):
        return "computes with arrays, not scalars"
    if name == "rem" and jnp.issubdtype(outputs[0].dtype, jnp.floating):
        return "takes the remainder of floats"
    if name == "select_n" and inputs[0].dtype != np.bool_:
        return "selects by an integer"
    if str(outputs[0].dtype) not in _KERNEL_DTYPES:
        return f"computes in {outputs[0].dtype}"
    return None


def map_elements(function: Callable[..., Any], arguments: Sequence[Any], own_ranks: Sequence[int]) -> Any:
    """Maps `function` over all but each argument's last `own_ranks` axes, without copying what broadcasts."""
    arrays = [jnp.asarray(x) for x in arguments]
    leading = [x.shape[: x.ndim - rank] for x, rank in zip(arrays, own_ranks, strict=True)]
    shape = jnp.broadcast_shapes(*leading)
    for axis in range(-1, -len(shape) - 1, -1):
        mapped = [0 if len(sizes) >= -axis and sizes[axis] != 1 else None for sizes in leading]
        function = jax.vmap(function, tuple(mapped), axis_size=shape[axis])
    squeezed = [
        lax.squeeze(x, [axis for axis, size in enumerate(sizes) if size == 1])
        for x, sizes in zip(arrays, leading, strict=True)
    ]
    return function(*squeezed)
