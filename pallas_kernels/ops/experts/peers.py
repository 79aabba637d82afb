"""The same layer as users compose it, and yardsticks that do comparable work."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.core.peer import Peer, refuse, with_options
from pallas_kernels.core.quantized import Quantized
from pallas_kernels.core.workload import Inputs
from pallas_kernels.ops.experts.workload import Experts
from pallas_kernels.ops.matmul.api import ragged_dot
from pallas_kernels.ops.matmul.workload import Matmul, plain_matmul

_MLP_UP = 14336, 4096
"""The n and k of a product that XLA runs at its best."""


def _composed(product: Callable[..., jax.Array], call: Experts, inputs: Inputs) -> jax.Array:
    experts = inputs["experts"].ravel()
    order, sizes = jnp.argsort(experts), jnp.bincount(experts, length=call.experts)

    def linear(rows: jax.Array, name: str) -> jax.Array:
        out = product(rows, inputs[f"w_{name}"], sizes)
        return out + inputs[f"b_{name}"][experts[order]] if call.bias else out

    outputs = call.mlp(inputs["x"][order // call.top_k], linear)[jnp.argsort(order)]
    weighted = outputs.reshape(call.tokens, call.top_k, -1).astype(jnp.float32) * inputs["weights"][..., None]
    return weighted.sum(1).astype(call.dtype)


def _stock_product(lhs: jax.Array, rhs: jax.Array | Quantized, sizes: jax.Array) -> jax.Array:
    return lax.ragged_dot(lhs, rhs.dequantize(lhs.dtype) if isinstance(rhs, Quantized) else rhs, sizes)


def _of_equal_flops(call: Experts) -> Matmul:
    one_row = Matmul(m=1, n=_MLP_UP[0], k=_MLP_UP[1], dtype=call.dtype, backward=call.backward)
    return dataclasses.replace(one_row, m=max(round(call.flops / one_row.flops), 1))


def _only_the_chosen(call: Experts) -> Experts:
    return dataclasses.replace(call, experts=len(np.unique(call.choices)))


def _read(call: Experts, inputs: Inputs) -> jax.Array:
    refuse(call, "backward", "weight_dtype")
    return jnp.stack([x.max() for name, x in inputs.items() if name.startswith("w_")])


_plain = with_options(weight_dtype=None, scale_block=None, compute_dtype=None, collapsed=False)

PEERS = {
    "ours-composed": Peer("composed from our ragged_dot", functools.partial(_composed, ragged_dot)),
    "xla": Peer("XLA", functools.partial(_composed, _stock_product), autotunes=True),
    "xla-mlp-up": Peer(
        "a dense XLA product of equal FLOPs", plain_matmul, _of_equal_flops, is_yardstick=True, autotunes=True
    ),
    "xla-read": Peer("XLA reading the chosen experts once", _read, _only_the_chosen, is_yardstick=True),
    "ours-plain": Peer("our plain case", Experts.forward, _plain, is_yardstick=True, is_ours=True),
}
