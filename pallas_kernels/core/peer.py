"""The record of a peer: another library's form of a workload, which the benchmark times beside ours."""

import dataclasses
import functools
import importlib.util
import sys
import types
from collections.abc import Callable
from typing import Any

import jax
from absl import flags, logging

from pallas_kernels.core.workload import Inputs, Workload


@dataclasses.dataclass(frozen=True)
class Peer:
    about: str
    forward: Callable[..., jax.Array]
    """It takes the call and its inputs."""
    adapt: Callable[[Any], Workload] = lambda call: call
    """The call that it runs in place of ours."""
    is_yardstick: bool = False
    """It computes something else, so its numbers are not compared."""
    autotunes: bool = False
    """XLA times matmuls on the device while it compiles this peer, so no other timing may run then."""
    needs: str | None = None
    """"cuda", or a module."""
    compiler_options: dict[str, Any] | None = None
    is_ours: bool = False
    """`forward` also takes the `implementation` that our call names."""
    torch_layout: Callable[[Any, Inputs], Inputs] | None = None
    """If given, `forward` works on PyTorch's tensors. This lays them out, in JAX and outside the timing."""

    def is_available(self, platform: str) -> bool:
        if self.needs in (None, "cuda"):
            return self.needs in (None, platform)
        return platform != "cpu" and importlib.util.find_spec(str(self.needs)) is not None


def refuse(call: Workload, *options: str) -> None:
    if used := [option for option in options if getattr(call, option)]:
        raise NotImplementedError(f"it has no {' or '.join(used)}")


def with_options(**options: Any) -> Callable[[Any], Workload]:
    return lambda call: dataclasses.replace(call, **options)


@functools.cache
def import_tokamax() -> Any:
    if importlib.util.find_spec("xprof") is None:  # tokamax imports it, but only its own benchmarks use it.
        sys.modules["xprof.cli.tools"] = tools = types.ModuleType("xprof.cli.tools")
        vars(tools)["get_kernel_stats_tool"] = None
    tokamax = importlib.import_module("tokamax")
    flags.FLAGS.mark_as_parsed()  # Or it parses our command line as its own.
    logging.get_absl_logger().addFilter(lambda record: "Autotuning cache miss" not in record.getMessage())
    return tokamax
