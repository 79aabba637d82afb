"""The factor whose rows the kernel gathers, such as the tokens of a mixture-of-experts layer."""

import dataclasses
from typing import Self

import jax

from pallas_kernels.backends.mosaic.common.indexing import Index, Ref
from pallas_kernels.backends.mosaic.hopper import row_gather
from pallas_kernels.backends.mosaic.tma.tiles import Tile
from pallas_kernels.ops.matmul.contraction import ROWS_OF
from pallas_kernels.ops.matmul.problem import MatmulProblem
from pallas_kernels.ops.matmul.scheduler import WorkTile

_FEWEST_ROWS, _WIDEST = 4096, 2048


def is_worthwhile(flat: MatmulProblem, problem: MatmulProblem) -> bool:
    """Whether gathering in the kernel beats a copy that XLA makes first.

    Each tile of the other side gathers the rows again, which slows the main loop by up to a tenth. A copy
    costs the same however wide that side is, and next to nothing for few rows.
    """
    rows, other = (
        (flat.m, flat.n) if flat.ragged == "m" else (flat.k, flat.m if problem.has("rhs_rows") else flat.n)
    )
    return flat.ragged is not None and rows >= _FEWEST_ROWS and other <= _WIDEST


@dataclasses.dataclass(frozen=True)
class Gather:
    """Its rows run along the axis that the groups divide: they are a tile's m, or a step's k."""

    factor: str
    array: Ref
    numbers: Ref
    buffer: Ref

    @classmethod
    def of(cls, refs: dict[str, Ref], buffers: dict[str, Ref]) -> Self | None:
        found = (cls(x, refs[x], refs[rows].at[0], buffers[x]) for x, rows in ROWS_OF.items() if rows in refs)
        return next(found, None)

    def read_rows(self, work: WorkTile, k: Index, warp: Index) -> list[jax.Array]:
        first = work.row if work.k_end is None else k
        return row_gather.read_rows(self.numbers, first, self.buffer.shape[2], warp)

    def start(self, work: WorkTile, k: Index, rows: list[jax.Array], warp: Index, slot: Index) -> None:
        if work.k_end is None:
            assert work.row_end is not None
            inside, column = work.row_end - work.row, k
        else:
            inside, column = work.k_end - k, work.row if self.factor == "lhs" else work.column
        row_gather.start(Tile.of(self.buffer, slot), self.array, rows, inside, column, warp)
