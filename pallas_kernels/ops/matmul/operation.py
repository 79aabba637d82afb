"""Registers matmul, and the cast of its factors to FP8."""

from pallas_kernels.backends import TPU, TRITON
from pallas_kernels.backends.mosaic.ampere import AMPERE
from pallas_kernels.backends.mosaic.hopper import HOPPER
from pallas_kernels.core.backend import XLA
from pallas_kernels.core.operation import Operation
from pallas_kernels.dispatch.registry import register
from pallas_kernels.ops.matmul import peers, reference, workload
from pallas_kernels.ops.matmul.float8 import problem as float8

MATMUL = Operation(
    name="matmul",
    kernels={
        HOPPER: [f"{__package__}.hopper.kernel:KERNEL"],
        AMPERE: [f"{__package__}.ampere.kernel:KERNEL"],
        TRITON: [f"{__package__}.triton.kernel:KERNEL"],
        TPU: [f"{__package__}.tpu.kernel:KERNEL"],
        XLA: [f"{__package__}.xla:KERNEL"],
    },
    checkpoint_family="matmul",
    other_derivatives="pass implementation='xla', with no config, no reproducible and no 8-bit compute_dtype",
    forward_mode="Each product but expert_mlp also has it on the kernels, with forward_mode=True.",
    sample=reference.sample,
    error=reference.error,
    workload=workload.Matmul,
    reference=workload.expected,
    peers=peers.PEERS,
)
FLOAT8_CAST = Operation(
    name="float8_cast",
    kernels={HOPPER: [f"{__package__}.float8.hopper:KERNEL"], XLA: [f"{__package__}.float8.problem:KERNEL"]},
    sample=float8.sample,
    error=float8.error,
)
register(MATMUL, FLOAT8_CAST)
