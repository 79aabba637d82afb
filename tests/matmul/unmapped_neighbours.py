"""Multiplies arrays that have no memory mapped around them. It needs XLA_PYTHON_CLIENT_ALLOCATOR=platform."""

import time

import jax
import numpy as np

import pallas_kernels as pk
from tests.support.products import normal

GAP = np.zeros(64 << 20, np.uint8)


def isolated(*arrays):
    spaced = [GAP, *(x for array in arrays for x in (array, GAP))]
    placed = [jax.block_until_ready(jax.device_put(x)) for x in spaced]
    for gap in placed[::2]:
        gap.delete()
    time.sleep(1)  # Another thread unmaps them.
    return placed[1::2]


def main():
    lhs, rhs, sizes = normal((4096, 2048)), normal((2, 2048, 2048), scale=0.02), np.int32([3, 4000])
    part_chunks = {"forward": {"block_m": 128, "block_n": 96}}
    programs = [
        (lambda a, b: pk.matmul(a, b, implementation="hopper", config=part_chunks), rhs[0]),
        (jax.grad(lambda a, b: pk.ragged_dot(a, b, sizes, implementation="hopper")[2, 5], (0, 1)), rhs),
    ]
    for program, weights in programs:
        compiled = jax.jit(program).lower(lhs, weights).compile()
        assert all(np.float32(x).any() for x in jax.tree.leaves(compiled(*isolated(lhs, weights))))


if __name__ == "__main__":
    main()
