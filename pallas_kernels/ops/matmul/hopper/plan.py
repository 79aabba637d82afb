"""The knobs of the Hopper kernel, and all that follows from them and the problem."""

import dataclasses
import functools

import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS
from pallas_kernels.backends.mosaic.hopper.unpack import Packing, least_headroom
from pallas_kernels.backends.mosaic.tma.tiles import chunk_width
from pallas_kernels.core.quantized import FORMATS
from pallas_kernels.ops.matmul.contraction import ADDENDS
from pallas_kernels.ops.matmul.mosaic.plan import FLOAT8S, HALVES, MosaicPlan
from pallas_kernels.ops.matmul.problem import MatmulProblem
from pallas_kernels.ops.matmul.scheduler import RaggedKInBlocks, Scheduler, scheduler_for

SCALE_DEPTH = 128
"""Scales that vary along k are applied at least this often."""
MATRIX_REGISTERS = 192
"""The registers that a consumer thread can give to matrices before its addresses and epilogue spill."""
MOST_DEFERRING_STEPS = 4
_STAGGER = 3


@dataclasses.dataclass(frozen=True)
class HopperConfig:
    block_m: int
    block_n: int
    """The tile of the result that a block works on at a time."""
    consumers: int = 2
    """The warpgroups that multiply. They cooperate on each tile, unless `ping_pong`."""
    ping_pong: bool = False
    """Ping-pong: two consumers take whole tiles in turn, so one's epilogue overlaps the other's main loop."""
    cluster_m: int = 1
    cluster_n: int = 1
    """Two blocks whose tiles are neighbours along m, or along n, share an operand by TMA multicast."""
    stages: int = 4
    band: int = 8
    """The raster group: tiles are taken column by column within so many rows of clusters, for reuse in L2."""
    splits: int = 1
    """Split-K: parts of k that are multiplied separately, and then added in a fixed order."""
    defers_stores: bool = False
    """A finished tile waits in registers, and is stored under the first products of the next."""
    unpacks: bool = False
    """Quantized weights are converted inside the kernel, and not in a pass ahead of it."""
    swaps: bool = False
    """Swap A and B: the kernel computes the transposed product, so `block_m` may be any multiple of 8."""
    scales_weights: bool = False
    """Unpacked 4-bit floats are scaled in registers, so that blocks of k need no sums of their own."""


@dataclasses.dataclass(frozen=True)
class Plan(MosaicPlan[HopperConfig]):
    rounds_ahead = True
    loads_with_tma = True

    # What the tensor cores multiply.

    @functools.cached_property
    def is_float8(self) -> bool:
        """Whether both factors go to the tensor cores as 8-bit floats."""
        problem = self.problem
        if problem.ragged and not (problem.lhs_block and problem.rhs_block):
            return False
        return not (self.config.unpacks or problem.has_zero_points) and all(
            problem.inputs[name].dtype in FLOAT8S and (problem.scale_depth(name) or 0) % SCALE_DEPTH == 0
            for name in ("lhs", "rhs")
        )

    @functools.cached_property
    def is_in_bytes(self) -> bool:
        """As those, or as 8-bit integers."""
        return self.is_float8 or (self.problem.sums_integers and not self.config.unpacks)

    @functools.cached_property
    def dtype(self) -> jnp.dtype:
        return self.problem.inputs["lhs"].dtype if self.is_in_bytes else self.problem.kept_dtype

    def keeps_values(self, factor: str) -> bool:
        return self.is_in_bytes or (self.config.unpacks and factor != "lhs")

    def dtype_of(self, factor: str) -> jnp.dtype:
        return self.problem.inputs[factor].dtype if self.keeps_values(factor) else self.dtype

    @functools.cached_property
    def lhs_transposed(self) -> bool:
        """wgmma needs k as the minor axis, except in 16 bits."""
        if self.problem.ragged is not None:
            return self.problem.ragged == "k" and not self.is_float8
        return self.problem.lhs_transposed and self.dtype in HALVES and not self.config.unpacks

    @functools.cached_property
    def rhs_transposed(self) -> bool:
        if self.problem.ragged == "k":
            return self.is_float8
        return self.problem.rhs_transposed or self.dtype not in HALVES

    @property
    def packing(self) -> Packing:
        return Packing(self.dtype_of("rhs"), k_is_minor=self.rhs_transposed, headroom=self.headroom)

    # Scales.

    def _varies(self, factor: str) -> bool:
        """In 8 bits, both factors' scales are applied together. One alone could overflow the sums."""
        factors = ("lhs", *self.problem.rhs_names) if self.is_in_bytes else (factor,)
        return any(map(super()._varies, factors))

    @property
    def headroom(self) -> float:
        if self.config.scales_weights:
            return 1.0
        return max(super().headroom, least_headroom(self.dtype_of("rhs"), self.dtype))

    @property
    def scale_depth(self) -> int:
        depths = (self.problem.scale_depth(name) or SCALE_DEPTH for name in self.scaled_at_each_step)
        return min([SCALE_DEPTH, *depths])

    @property
    def scale_rows(self) -> int:
        return self.config.splits * self.scheduler.steps * self.block_k // self.scale_depth

    @property
    def promotes(self) -> bool:
        """Whether each step of an 8-bit product is added up outside the tensor cores, in full float32.

        They cut every term off 13 bits below the running sum, so a long sum of one sign comes out too small.
        """
        is_long = self.problem.k > self.block_k and not self.problem.fast_accumulation
        return self.is_float8 and (bool(self.scaled_at_each_step) or is_long)

    # The division of the work.

    @functools.cached_property
    def block_k(self) -> int:
        return self.packing.block_k * self.team_size if self.config.unpacks else chunk_width(self.dtype)

    @functools.cached_property
    def scheduler(self) -> Scheduler:
        problem, config = self.problem, self.config
        return (RaggedKInBlocks if problem.ragged == "k" and self.is_float8 else scheduler_for(problem))(
            shape=(problem.batch * problem.groups, problem.m, problem.n, problem.k),
            tile=(config.block_m, config.block_n, self.block_k),
            cluster=(config.cluster_m, config.cluster_n),
            raster_group=config.band,
            k_splits=config.splits,
        )

    @property
    def cluster(self) -> int:
        return self.config.cluster_m * self.config.cluster_n

    @property
    def teams(self) -> int:
        """Sets of consumers that work on different tiles."""
        return 2 if self.config.ping_pong else 1

    @property
    def team_size(self) -> int:
        return self.config.consumers // self.teams

    @property
    def stagger(self) -> int:
        """The steps by which one of two cooperating consumers leads, so that epilogues overlap products.

        The leader runs on loaded stages, so there must be more stages than that, and more steps than stages.
        """
        config = self.config
        is_direct_pair = self.team_size == 2 and not (config.unpacks or self.promotes)
        has_room = config.stages > _STAGGER and self.scheduler.steps > config.stages + MOST_DEFERRING_STEPS
        return _STAGGER if is_direct_pair and has_room and self.problem.ragged != "k" else 0

    @property
    def consumer_tile(self) -> tuple[int, int]:
        """One consumer's part of a tile."""
        rows, columns = self.config.block_m, self.config.block_n
        if self.config.unpacks or self.config.swaps:
            return rows, columns // self.team_size
        return rows // self.team_size, columns

    def swap_ab[T](self, along_m: T, along_n: T) -> tuple[T, T]:
        """Reorders a pair from the result's axes to the accumulator's, or back."""
        return (along_n, along_m) if self.config.swaps else (along_m, along_n)

    @property
    def accumulator_shape(self) -> tuple[int, int]:
        return self.swap_ab(*self.consumer_tile)

    @property
    def mma_blocks(self) -> int:
        """The blocks of 64 rows, one wgmma each, in a consumer's accumulator."""
        return pl.cdiv(self.accumulator_shape[0], WARPGROUP_ROWS)

    @property
    def sum_registers(self) -> int:
        """The registers of a consumer thread that hold sums."""
        products = len(self.problem.rhs_names)
        if self.config.unpacks:
            return self.config.block_m * (products + 1)
        return (self.mma_blocks + self.promotes) * self.accumulator_shape[1] * products // 2


def can_swap(plan: Plan) -> bool:
    """Whether A and B may be swapped.

    stmatrix transposes 16-bit results only, and addends and scales along k are read untransposed.
    An lhs stored as [k, m] comes in whole chunks of m, so it would gain nothing.
    """
    problem = plan.problem
    addends = [problem.inputs[name] for name in ADDENDS if problem.has(name)]
    is_narrow = all(x.dtype in HALVES for x in plan.outputs.values())
    return is_narrow and not (plan.lhs_transposed or plan.promotes) and all(x.shape[-2] == 1 for x in addends)


def ways_to_unpack(problem: MatmulProblem) -> list[bool]:
    """The values of `scales_weights` with which the kernel can convert the weights."""
    stored, depth = problem.inputs["rhs"].dtype, problem.scale_depth("rhs") or SCALE_DEPTH
    if (
        not (problem.rhs_block and stored in FORMATS and problem.kept_dtype in HALVES)
        or problem.ragged == "k"
    ):
        return []
    scales_sums = depth in (32, 64) or depth % SCALE_DEPTH == 0
    scales_weights = depth in (16, 32, 64) and stored == jnp.float4_e2m1fn and not problem.has("rhs_zero")
    return [False] * scales_sums + [True] * scales_weights
