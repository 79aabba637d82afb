"""The same product through other libraries, and yardsticks that do comparable work."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.core.peer import Peer, import_tokamax, refuse, with_options
from pallas_kernels.core.workload import Inputs
from pallas_kernels.ops.matmul.workload import Matmul, plain_matmul


def _xla(call: Matmul, inputs: Inputs) -> jax.Array:
    if call.groups:
        return lax.ragged_dot(
            inputs["lhs"], inputs["rhs"], inputs["group_sizes"], preferred_element_type=call.out_dtype
        )
    return plain_matmul(call, {name: _dequantized(x, call.dtype) for name, x in inputs.items()})


def _dequantized(x: Any, dtype: str) -> jax.Array:
    """A single scale is applied in the one form that XLA turns into a cuBLAS FP8 product."""
    if not hasattr(x, "dequantize"):
        return x
    if x.scale.size > 1 or x.zero_point is not None:
        return x.dequantize(dtype)
    return x.values.astype(dtype) * x.scale.reshape(()).astype(dtype)


def _xla_padded(call: Matmul, inputs: Inputs) -> jax.Array:
    refuse(call, "groups", "lhs_dtype", "rhs_dtype")
    padded = {name: jnp.pad(x, [(0, -size % 64) for size in x.shape]) for name, x in inputs.items()}
    # Without the barriers XLA may undo the padding.
    return lax.optimization_barrier(plain_matmul(call, lax.optimization_barrier(padded)))[: call.m, : call.n]


def _xla_unscaled(call: Matmul, inputs: Inputs) -> jax.Array:
    lhs, rhs = inputs["lhs"].values, inputs["rhs"].values
    dtype = jnp.int32 if lhs.dtype == jnp.int8 else call.dtype
    return lax.dot_general(lhs, rhs, call.dimension_numbers, preferred_element_type=dtype).astype(call.dtype)


def _tokamax(implementation: str, call: Matmul, inputs: Inputs) -> jax.Array:
    if not call.groups:
        raise NotImplementedError("it has no dense product")
    operands = inputs["lhs"], inputs["rhs"], inputs["group_sizes"]
    return import_tokamax().ragged_dot(*operands, implementation=implementation)


_xla_peer = functools.partial(Peer, autotunes=True)
_unquantized = with_options(lhs_dtype=None, rhs_dtype=None, scale_block=None, compute_dtype=None)

PEERS = {
    "xla": _xla_peer("XLA", _xla),
    # With its own Triton products allowed, XLA multiplies scaled FP8 in 16 bits.
    "xla-cublas": _xla_peer(
        "XLA, held to cuBLAS", _xla, needs="cuda", compiler_options={"xla_gpu_enable_triton_gemm": False}
    ),
    "xla-padded": _xla_peer("XLA, padded by hand", _xla_padded),
    "xla-unscaled": _xla_peer("XLA without scales", _xla_unscaled, is_yardstick=True),
    "xla-bf16": _xla_peer("XLA on bf16 weights", _xla, _unquantized, is_yardstick=True),
    "xla-dense": _xla_peer("one dense XLA product", _xla, with_options(groups=None), is_yardstick=True),
    "ours-dense": Peer(
        "one dense product of ours",
        Matmul.forward,
        with_options(groups=None),
        is_yardstick=True,
        is_ours=True,
    ),
    "tokamax-mosaic": Peer("tokamax Mosaic", functools.partial(_tokamax, "mosaic"), needs="tokamax"),
    "tokamax-triton": Peer("tokamax Triton", functools.partial(_tokamax, "triton"), needs="tokamax"),
}
