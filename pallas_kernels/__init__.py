"""Self-tuning matmul and flash attention kernels for JAX, written in Pallas."""

from pallas_kernels.attention.api import flash_attention
from pallas_kernels.attention.paged import paged_attention
from pallas_kernels.attention.ring.api import ring_attention, zigzag
from pallas_kernels.dispatch.checkpoint import checkpoint_policy
from pallas_kernels.dispatch.explain import explain
from pallas_kernels.matmul.api import dot_general, gated_matmul, matmul, ragged_dot
from pallas_kernels.matmul.quantized import Quantized, quantize
from pallas_kernels.preflight.api import preflight, preflight_gemm
from pallas_kernels.preflight.rules import Finding
from pallas_kernels.tuner.autotuning import autotune
from pallas_kernels.tuner.mode import tuning_mode
from pallas_kernels.tuner.outcome import TuningReport
from pallas_kernels.tuner.program import tune

__version__ = "0.1.0"
__all__ = [
    "Finding",
    "Quantized",
    "TuningReport",
    "autotune",
    "checkpoint_policy",
    "dot_general",
    "explain",
    "flash_attention",
    "gated_matmul",
    "matmul",
    "paged_attention",
    "preflight",
    "preflight_gemm",
    "quantize",
    "ragged_dot",
    "ring_attention",
    "tune",
    "tuning_mode",
    "zigzag",
]
