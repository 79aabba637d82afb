"""XLA options for programs whose own speed matters less than the wait for them."""

import functools
from collections.abc import Callable
from typing import Any

import jax

NO_AUTOTUNING: dict[str, Any] = {"xla_gpu_autotune_level": 0}
"""Keeps XLA off the GPU while it compiles, where others may be timing."""
QUICK_COMPILATION = NO_AUTOTUNING | {"xla_gpu_enable_triton_gemm": False}
"""Also leaves products to cuBLAS, which needs no compiling."""


@functools.cache
def quick_jit[R](function: Callable[..., R]) -> Callable[..., R]:
    """`jax.jit` with a static first argument, for sample inputs and checks. It cannot be nested."""
    on_gpu = jax.jit(function, static_argnums=0, compiler_options=QUICK_COMPILATION)
    elsewhere = jax.jit(function, static_argnums=0)

    @functools.wraps(function)
    def run(*arguments: Any) -> R:
        return (on_gpu if jax.default_backend() == "gpu" else elsewhere)(*arguments)

    return run
