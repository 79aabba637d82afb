"""The JAX settings that kernels are traced under, and XLA options that shorten compilation."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import jax

from pallas_kernels.core.problem import Problem, is_symbolic

NO_AUTOTUNING: dict[str, Any] = {"xla_gpu_autotune_level": 0}
"""Keeps XLA off the GPU while it compiles, where others may be timing."""
QUICK_COMPILATION = NO_AUTOTUNING | {"xla_gpu_enable_triton_gemm": False}
"""Also leaves products to cuBLAS, which needs no compiling."""


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def plain_settings(problem: Problem, mapped_shape: tuple[Any, ...] = ()) -> Iterator[None]:
    """JAX's default promotion rules, with x64 only where it is needed: it would widen a kernel's indices."""
    has_int64_sizes = jax.enable_x64.value and (problem.is_symbolic or is_symbolic(*mapped_shape))
    with (
        jax.enable_x64(problem.needs_x64 or has_int64_sizes),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield
