"""`pk.accelerate`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.typing import DTypeLike

from pallas_kernels.analysis.accelerate import modules, trees
from pallas_kernels.analysis.accelerate.match import Options
from pallas_kernels.analysis.accelerate.plan import Plan
from pallas_kernels.analysis.accelerate.replay import Replay, bind
from pallas_kernels.analysis.matching.graph import PRODUCTS, Graph, has_compiler_settings
from pallas_kernels.core import compat
from pallas_kernels.core.precision import checked_compute_dtype
from pallas_kernels.dispatch.registry import check_implementation

_COMPILED = ("jit", "scan", "while", "cond")
"""Outside `jit`, JAX compiles these, and remembers them by their jaxprs."""
_TRACED = object()
"""Stands for a result's tracer, which must not outlive its trace."""


def accelerate[**P, R](
    fn: Callable[P, R], *, compute_dtype: DTypeLike | None = None, implementation: str | None = None
) -> Callable[P, R]:
    """The same function, with its attention, products and loss on this package's kernels.

    Code is replaced only where it is proven equal, in values and gradients, and where a kernel wins on the
    chip. `explain` lists what was replaced, and why the rest was not. Use it inside `jax.grad` and `jax.jit`:
    `jax.jit(jax.grad(pk.accelerate(loss)))`.

    Args:
        fn: any function that `jax.jit` could trace, or a Flax or Equinox module. Its arguments reach it as
            they are, so none has to be marked static.
        compute_dtype: as in `matmul`, for the replaced operations only. FP8 applies to products alone.
        implementation: replaces all that this implementation can run, whatever the size and the chip.
            "xla" works on a CPU, and has forward-mode and second derivatives.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function or a module, got {fn!r:.60}.")
    check_implementation(implementation)
    options = Options(implementation, checked_compute_dtype(compute_dtype, takes_float8=True))

    @functools.wraps(fn, updated=())
    def accelerated(*args: P.args, **kwargs: P.kwargs) -> R:
        return modules.call_through(functools.partial(_rewritten, options), fn, args, kwargs)

    return accelerated


def _rewritten(options: Options, program: Callable[[], Any]) -> Any:
    """The program closes over its arguments, so those that are not traced stay as they are."""
    leaves: list[Any] = []
    rebuilds: list[trees.Rebuild] = []

    def traced_results() -> list[jax.Array]:
        found, rebuild = trees.flatten(program())
        leaves.extend(_TRACED if isinstance(x, jax.core.Tracer) else x for x in found)
        rebuilds.append(rebuild)
        return [x for x in found if isinstance(x, jax.core.Tracer)]

    jaxpr = jax.make_jaxpr(traced_results)()
    if compat.is_staging():
        graph, bind_outermost = Graph(jaxpr), bind
    else:
        graph, bind_outermost = (
            Graph(jaxpr, is_opaque=_is_compiled),
            functools.partial(_bind_eagerly, options),
        )
    results = iter(Replay(Plan(graph, options), graph, bind_outermost).run())
    return rebuilds[0](jnp.asarray(next(results)) if x is _TRACED else x for x in leaves)


def _is_compiled(equation: core.JaxprEqn) -> bool:
    if equation.primitive.name == "jit" and has_compiler_settings(equation):
        return False
    return equation.primitive.name in _COMPILED and _has_products(equation)


def _has_products(equation: core.JaxprEqn) -> bool:
    inner = (each for jaxpr in core.jaxprs_in_params(equation.params) for each in jaxpr.eqns)
    name = equation.primitive.name
    return name in PRODUCTS or name.startswith("dot_product_attention") or any(map(_has_products, inner))


def _bind_eagerly(options: Options, equation: core.JaxprEqn, inputs: Sequence[Any]) -> Sequence[Any]:
    """What JAX would have compiled once is rewritten and compiled once too."""
    if not _is_compiled(equation):
        return bind(equation, inputs)
    return _compiled(options, equation.primitive, tuple(equation.params.items()))(*inputs)


@functools.lru_cache(maxsize=128)
def _compiled(options: Options, primitive: core.Primitive, items: tuple[tuple[str, Any], ...]) -> Any:
    params = dict(items)

    def accelerated(*inputs: Any) -> Any:
        return _rewritten(options, lambda: primitive.bind(*inputs, **primitive.get_bind_params(params)))

    return jax.jit(
        accelerated, donate_argnums=[i for i, x in enumerate(params.get("donated_invars", ())) if x]
    )
