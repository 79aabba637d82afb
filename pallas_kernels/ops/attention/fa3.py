"""FlashAttention-3 as a peer, through `flash-attn3-jax`."""

import importlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from pallas_kernels.core.peer import refuse
from pallas_kernels.core.workload import Inputs
from pallas_kernels.ops.attention.workload import Attention

LIBRARY = "flash_attn3_jax"
_BACKWARD_BLOCK = 80
"""The queries of a block in its unmasked backward kernel, at the one head dim that it is built for."""


def attend(call: Attention, inputs: Inputs) -> jax.Array:
    """Its causal mask ends at the last key, as ours does here. Documents go in its packed form."""
    refuse(call, "soft_cap", "sinks", "alibi", "table", "bias", "uneven", "page_size", "cache_dtype")
    library = importlib.import_module(LIBRARY)
    operands = [inputs[x] for x in ("query", "key", "value")]
    window = (call.window - 1, 0) if call.window else (call.radius or -1,) * 2
    options: dict[str, Any] = {"is_causal": call.looks_back, "window_size": window}
    if not (call.documents or call.looks_back or call.radius):
        return _unmasked(*operands)
    if not call.documents:
        return library.flash_mha(*operands, **options)
    starts = np.unique([0, *call.documents]) + call.keys * np.arange(call.batch)[:, None]
    edges = np.append(starts, call.batch * call.keys).astype(np.int32)
    options |= dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), int(np.diff(edges).max()))
    packed = (x.reshape(-1, *x.shape[2:]) for x in operands)
    return library.flash_mha_varlen(*packed, jnp.asarray(edges), **options).reshape(call.out_shape)


@jax.custom_vjp
def _unmasked(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    """The kernels of `flash_mha`, with enough scratch.

    Version 0.2.3 sizes two buffers of row statistics for blocks of 128 queries. The backward kernel then
    writes past their ends, and its gradients are wrong.
    """
    return _forward(query, key, value)[0]


def _forward(*operands: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    kernel = importlib.import_module(f"{LIBRARY}.flash")._flash_mha_fwd
    out, log_sum_exp = kernel(*operands, 1 / math.sqrt(operands[0].shape[3]), False, (-1, -1))
    return out, (*operands, out, log_sum_exp)


def _backward(residuals: tuple[jax.Array, ...], d_out: jax.Array) -> tuple[jax.Array, ...]:
    (batch, queries, heads, dim), keys = residuals[0].shape, residuals[1].shape[1]
    statistics = jax.ShapeDtypeStruct((batch, heads, pl.align_to(queries, _BACKWARD_BLOCK)), jnp.float32)
    results = [*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in residuals[:3]), statistics, statistics]
    optional = {"max_seqlen_q": queries, "max_seqlen_k": keys, "softmax_scale": 1 / math.sqrt(dim)}
    attributes: dict[str, Any] = {
        **{f"{name}_val": x for name, x in optional.items()},
        **{f"{name}_has_value": True for name in optional},
        **dict.fromkeys(("is_causal", "deterministic"), False),
        **dict.fromkeys(("window_size_left", "window_size_right"), -1),
        "softcap": 0.0,
        "sm_margin": 0,
    }
    no_lengths = [jnp.zeros(0, jnp.int32)] * 4
    return tuple(jax.ffi.ffi_call("flash_mha_bwd", results)(d_out, *residuals, *no_lengths, **attributes)[:3])


_unmasked.defvjp(_forward, _backward)
