"""The rows' `delta`, as `preprocess` gives it, but made by single warps of the backward kernel.

The interpreter has no warps, so a kernel must leave this out when it is interpreted.
"""

import itertools
from typing import Any

import jax
from jax.experimental import pallas as pl
from jaxlib.mlir import ir

from pallas_kernels.backends.mosaic.common import lanes, ptx
from pallas_kernels.backends.mosaic.common.indexing import Index, Ref
from pallas_kernels.backends.mosaic.tma.tiles import CHUNK_BYTES
from pallas_kernels.ops.attention import visibility, work
from pallas_kernels.ops.attention.hopper.schedule import select
from pallas_kernels.ops.attention.problem import AttentionProblem

SOURCES = ("out", "out_error", "d_out")
_PIECE = 8
"""The columns that a lane loads at once."""
_ROW_LANES = 4
_STEP = _PIECE * _ROW_LANES
_ROWS_AT_ONCE = lanes.COUNT // _ROW_LANES
_HINTS = (".cs", ".cs", "")
"""Of the sources, only `d_out` is read again."""
_FEWEST_KEYS = 2000
"""That a query sees on average. With fewer, the spare warps fall behind the main loop."""

# One statement with a rolled loop, or the compilers would spend more registers than a spare warp has.
_ROW_SUM = """{{
    .reg .pred p<{steps}>;
    .reg .b64 offset, at;
    .reg .b32 left, a, b, x<{words}>;
    .reg .b16 half<2>;
    mov.b64 offset, $4; mov.b32 left, $5; mov.b32 $0, 0;
    again: .pragma "nounroll";
    {loads}
    {terms}
    add.s64 offset, offset, {stride}; sub.s32 left, left, {columns};
    setp.gt.s32 p0, left, 0;
    @p0 bra again;
    shfl.sync.bfly.b32 a, $0, 1, 31, -1; add.f32 $0, $0, a;
    shfl.sync.bfly.b32 a, $0, 2, 31, -1; add.f32 $0, $0, a;
}}"""
_LOAD = """
    setp.gt.s32 p{step}, left, {column}; add.s64 at, ${source}, offset;
    @p{step} ld.global{hint}.v4.b32 {{x{0}, x{1}, x{2}, x{3}}}, [at + {offset}];"""
_TERM = "{} {} sub.f32 a, a, b; {} @p{step} fma.rn.f32 $0, a, b, $0;"
_WIDEN = {
    "bfloat16": ("shl.b32 {0}, x{1}, 16;", "and.b32 {0}, x{1}, 0xFFFF0000;"),
    "float16": tuple(f"mov.b32 {{{{half0, half1}}}}, x{{1}}; cvt.f32.f16 {{0}}, half{i};" for i in (0, 1)),
}


def suits(problem: AttentionProblem) -> bool:
    """Otherwise XLA makes it, in a pass of its own."""
    is_readable = problem.value_dim % _PIECE == 0 and all(
        problem.has(name) and problem.inputs[name].dtype.itemsize == 2 for name in SOURCES
    )
    is_needed_outside = problem.has("d_log_sum") or "sinks" in problem.auxiliary_gradients
    if not is_readable or is_needed_outside or visibility.is_irregular(problem) or problem.has("key_lengths"):
        return False
    return work.steps(problem, visibility.Blocking(128, 128))[1] * 128 >= _FEWEST_KEYS


def compute(refs: dict[str, Ref], corner: tuple[Any, Any, Index], rows: int, *, in_flight: int) -> None:
    """Fills rows of "delta", from a batch element, head and row on. Those past the queries' length get 0.

    A lane has about `in_flight` loads under way at a time, of four registers each.
    """
    sources, (_, queries, _, width) = [refs[name] for name in SOURCES], refs["out"].shape
    text = _row_sum(sources, min(max(in_flight // len(sources), 1), pl.cdiv(width, _STEP)))

    def prefetch(_: Any, *values: Any) -> None:
        *arrays, batch, head, first = values
        for row in range(0, rows, lanes.COUNT):
            offset = ptx.row_offset(sources[0], (batch, (first + row + ptx.lane()).min(queries - 1), head))
            for array, column in itertools.product(arrays, range(0, 2 * width, CHUNK_BYTES)):
                ptx.emit(f"prefetch.global.L2 [$0 + {column}];", ptx.address(array) + offset)

    def add_up(_: Any, target: ir.Value, *values: Any) -> None:
        *arrays, batch, head, first, length = values
        row, column = first + (ptx.lane() >> 2), (ptx.lane() & (_ROW_LANES - 1)) * _PIECE
        offset = ptx.row_offset(sources[0], (batch, row, head)) + ptx.wide(column * 2)
        left = (row < length.min(queries)).select(width - column, ptx.integer(ptx.register(0)))
        (total,) = ptx.emit(text, *map(ptx.address, arrays), offset, left, results=[32])
        ptx.emit(
            "st.global.b32 [$0], $1;",
            ptx.address(target) + ptx.row_offset(refs["delta"], (batch, head, row)),
            total,
        )

    ptx.call(prefetch, inputs=sources, indices=corner)
    batch, head, first = corner

    @pl.loop(first, first + rows, step=_ROWS_AT_ONCE)
    def sum_rows(row: jax.Array) -> None:
        length = select(refs["query_lengths"], batch, head)[0] if "query_lengths" in refs else queries
        ptx.call(add_up, refs=[refs["delta"]], inputs=sources, indices=[batch, head, row, length])


def _row_sum(sources: list[Ref], steps: int) -> str:
    """PTX whose operands are the sum, the sources' addresses, a lane's offset and its remaining columns."""
    loads, terms, registers = [], [], itertools.batched(itertools.count(), _PIECE // 2)
    for step in range(steps):
        pieces = [next(registers) for _ in sources]
        place = {"step": step, "column": step * _STEP, "offset": 2 * step * _STEP}
        loads += [_LOAD.format(*x, source=i + 1, hint=_HINTS[i], **place) for i, x in enumerate(pieces)]
        for words, half in itertools.product(zip(*pieces, strict=True), (0, 1)):
            parts = zip(sources, "abb", words, strict=True)
            widened = (_WIDEN[x.dtype.name][half].format(name, word) for x, name, word in parts)
            terms.append(_TERM.format(*widened, step=step))
    return _ROW_SUM.format(
        steps=steps,
        words=len(loads) * _PIECE // 2,
        loads="".join(loads),
        terms="\n".join(terms),
        stride=2 * steps * _STEP,
        columns=steps * _STEP,
    )
