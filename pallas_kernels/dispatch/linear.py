"""Derivatives of the kernels' primitive. It has some only for a problem that is linear in some inputs."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir

from pallas_kernels.dispatch import sharding
from pallas_kernels.dispatch.call import KernelCall
from pallas_kernels.dispatch.registry import OPERATIONS

type Bind = Callable[..., Sequence[jax.Array]]

# A second derivative that fails only if it is used: `jax.grad` also traces those that `stop_gradient` drops.
_missing_p = Primitive("missing_derivative")
_missing_p.multiple_results = True


def jvp(bind: Bind, primals: Any, tangents: Any, *, call: KernelCall) -> tuple[Any, Any]:
    if call.problem.linear_factors:
        return _product_rule(bind, primals, tangents, call)
    if not call.problem.linear_inputs:
        _refuse(operation=call.problem.operation)
    outputs = bind(call, *primals)
    moving = {name: x for name, x in call.name_inputs(tangents).items() if not isinstance(x, ad.Zero)}
    if moving.keys() <= set(linear := call.problem.linear_inputs):
        pairs = zip(call.input_names, primals, tangents, strict=True)
        return outputs, bind(
            call, *(ad.instantiate_zeros(dx) if name in linear else x for name, x, dx in pairs)
        )
    types = tuple(map(jax.typeof, outputs))
    return outputs, _missing_p.bind(*moving.values(), types=types, operation=call.problem.operation)


def transpose(bind: Bind, cotangents: Any, *operands: Any, call: KernelCall) -> list[jax.Array | None]:
    inputs = call.name_inputs(operands)
    if call.problem.linear_factors:
        return _transpose_product(bind, ad.instantiate_zeros(*cotangents), inputs, call)
    known = {name: x for name, x in inputs.items() if name not in call.problem.linear_inputs}
    known |= dict(zip(call.problem.outputs, map(ad.instantiate_zeros, cotangents), strict=True))
    problem = call.problem.transposed().with_operands(known)
    backward = dataclasses.replace(call, problem=problem)
    found = bind(backward, *sharding.vary_together([known[name] for name in backward.input_names]))
    gradients = dict(zip(problem.outputs, found, strict=True))
    return [
        _summed(gradients[name], x.aval) if ad.is_undefined_primal(x) else None for name, x in inputs.items()
    ]


def _product_rule(bind: Bind, primals: Any, tangents: Any, call: KernelCall) -> tuple[Any, Any]:
    inputs = call.name_inputs(primals)
    moving = {name: x for name, x in call.name_inputs(tangents).items() if not isinstance(x, ad.Zero)}
    if not moving.keys() <= set(call.problem.linear_factors):
        _refuse(operation=call.problem.operation)
    terms = (bind(call, *(inputs | {name: x}).values())[0] for name, x in moving.items())
    return bind(call, *primals), [functools.reduce(jax.lax.add, terms)]


def _transpose_product(
    bind: Bind, cotangent: jax.Array, inputs: dict[str, Any], call: KernelCall
) -> list[jax.Array | None]:
    (factor,) = (name for name, x in inputs.items() if ad.is_undefined_primal(x))
    problem, sources = call.problem.transposed_by(factor)
    known = inputs | {"out": cotangent}
    operands = [known[sources[name]] for name, _ in problem.operands]
    (gradient,) = bind(dataclasses.replace(call, problem=problem), *sharding.vary_together(operands))
    return [_summed(gradient, x.aval) if name == factor else None for name, x in inputs.items()]


def _summed(gradient: jax.Array, like: Any) -> jax.Array:
    """Over the axes along which the input is shared."""
    shared = [axis for axis, size in enumerate(like.shape) if size != gradient.shape[axis]]
    spec = jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=like.sharding)
    return sharding.like(gradient.sum(shared, keepdims=True), spec)


def _refuse(*_: Any, operation: str, **__: Any) -> NoReturn:
    raise TypeError(
        f"The {operation} kernels have a first derivative only. For higher ones, "
        f"{OPERATIONS[operation].other_derivatives}."
    )


def _transpose_missing(cotangents: Any, *tangents: Any, **params: Any) -> list[None]:
    if not all(isinstance(x, ad.Zero) for x in cotangents):
        _refuse(**params)
    return [None] * len(tangents)


def _map_missing(tangents: Any, axes: Any, *, types: Any, operation: str) -> Any:
    size = next(x.shape[axis] for x, axis in zip(tangents, axes, strict=True) if axis is not None)
    mapped = tuple(unmapped_aval(size, 0, each) for each in types)
    return _missing_p.bind(*tangents, types=mapped, operation=operation), [0] * len(types)


_missing_p.def_abstract_eval(lambda *_, types, operation: types)
_missing_p.def_impl(_refuse)
mlir.register_lowering(_missing_p, _refuse)
ad.primitive_jvps[_missing_p] = _refuse
ad.primitive_transposes[_missing_p] = _transpose_missing
batching.primitive_batchers[_missing_p] = _map_missing
