"""Every public operation on small operands, beside the same function in plain JAX."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels as pk
from tests.support.comparing import normal


@dataclasses.dataclass(frozen=True)
class Operation:
    ours: Callable
    plain: Callable
    shapes: tuple

    def operands(self, dtype=np.float32):
        return normal(*self.shapes, dtype=dtype)


def plain_attention(query, key, value, bias=None, *, is_causal=True):
    key, value = (jnp.repeat(x, query.shape[2] // x.shape[2], axis=2) for x in (key, value))
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) * query.shape[-1] ** -0.5
    scores = scores if bias is None else scores + bias
    if is_causal:
        scores = jnp.where(np.tri(*scores.shape[2:], dtype=bool)[None, None], scores, -jnp.inf)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), value)


_GROUPS = np.array([3, 0, 5], np.int32)
_TWO_AXES = (((2, 3), (0, 1)), ((), ()))

OPERATIONS = {
    "flash_attention": Operation(
        lambda *args, **options: pk.flash_attention(*args, is_causal=True, **options),
        plain_attention,
        ((2, 8, 4, 8), (2, 8, 2, 8), (2, 8, 2, 8), (1, 4, 8, 8)),
    ),
    "matmul": Operation(
        lambda a, b, bias, **options: pk.matmul(a, b, bias=bias, activation=jax.nn.gelu, **options),
        lambda a, b, bias: jax.nn.gelu(a @ b + bias[None, None]),
        ((2, 4, 8), (8, 16), (16,)),
    ),
    "dot_general": Operation(
        lambda a, b, **options: pk.dot_general(a, b, _TWO_AXES, **options),
        lambda a, b: jax.lax.dot_general(a, b, _TWO_AXES),
        ((2, 4, 4, 8), (4, 8, 16)),
    ),
    "gated_matmul": Operation(
        pk.gated_matmul, lambda x, gate, up: jax.nn.silu(x @ gate) * (x @ up), ((4, 8), (8, 16), (8, 16))
    ),
    "ragged_dot": Operation(
        lambda a, b, **options: pk.ragged_dot(a, b, _GROUPS, **options),
        lambda a, b: jnp.einsum("mk,mkn->mn", a, b[np.repeat(np.arange(3), _GROUPS)]),
        ((8, 4), (3, 4, 16)),
    ),
}
