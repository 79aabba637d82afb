"""Self-tuning matmul and flash attention kernels for JAX, written in Pallas."""

from pallas_kernels.core import source as _source  # noqa: F401

# isort: split
from pallas_kernels.analysis.accelerate.api import accelerate
from pallas_kernels.analysis.explain import explain
from pallas_kernels.analysis.preflight.api import preflight, preflight_gemm
from pallas_kernels.analysis.preflight.rules import Finding
from pallas_kernels.core.quantized import Quantized, quantize
from pallas_kernels.dispatch.checkpoint import checkpoint_policy
from pallas_kernels.ops.attention.api import flash_attention
from pallas_kernels.ops.attention.page_writes import write_pages
from pallas_kernels.ops.attention.paged import paged_attention
from pallas_kernels.ops.attention.ring.api import ring_attention, zigzag
from pallas_kernels.ops.experts.api import expert_mlp
from pallas_kernels.ops.loss.api import linear_cross_entropy
from pallas_kernels.ops.matmul.api import dot_general, gated_matmul, matmul, ragged_dot
from pallas_kernels.ops.matmul.einsum import einsum
from pallas_kernels.store.mode import tuning_mode
from pallas_kernels.tuner.autotuning import autotune
from pallas_kernels.tuner.program import tune
from pallas_kernels.tuner.report import TuningReport

__version__ = "0.2.0"
__all__ = [
    "Finding",
    "Quantized",
    "TuningReport",
    "accelerate",
    "autotune",
    "checkpoint_policy",
    "dot_general",
    "einsum",
    "expert_mlp",
    "explain",
    "flash_attention",
    "gated_matmul",
    "linear_cross_entropy",
    "matmul",
    "paged_attention",
    "preflight",
    "preflight_gemm",
    "quantize",
    "ragged_dot",
    "ring_attention",
    "tune",
    "tuning_mode",
    "write_pages",
    "zigzag",
]
