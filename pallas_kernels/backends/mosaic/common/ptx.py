"""Per-thread integer arithmetic and inline PTX, for use inside `plgpu.inline_mgpu`."""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from pallas_kernels.backends.mosaic.common import layouts
from pallas_kernels.backends.mosaic.common.indexing import WARPGROUP_ROWS, Index, Ref
from pallas_kernels.core import compat

type Integer = Any
"""A scalar `mgpu.FragmentedArray`, for its operators. Unlike Pallas's scalars it may differ by thread."""

INT32 = plgpu.ShapeDtypeStruct((), np.dtype(np.int32), layouts.SCALAR)
"""What a `call` returns if its function gives an `Integer`."""

_CONSTRAINTS = {1: "b", 16: "h", 32: "r", 64: "l"}


def call(
    function: Callable[..., Any],
    *,
    transformed: Sequence[tuple[Ref, plgpu.RefType]] = (),
    refs: Sequence[Ref] = (),
    inputs: Sequence[Ref] = (),
    matrices: Sequence[jax.Array] = (),
    per_row: Sequence[jax.Array] = (),
    indices: Sequence[Index] = (),
    returns: Any = None,
) -> Any:
    """Runs `function(context, *transformed, *refs, *inputs, *matrices, *per_row, *indices)` when lowering."""
    types = (
        *[ref_type for _, ref_type in transformed],
        *[plgpu.RefType()] * len(refs),
        *[compat.read_only_ref_type()] * len(inputs),
        *[layouts.MATRIX] * len(matrices),
        *[layouts.PER_ROW] * len(per_row),
        *[layouts.SCALAR] * len(indices),
    )
    values = (*matrices, *per_row, *map(jax.numpy.int32, indices))
    arguments = (*(ref for ref, _ in transformed), *refs, *inputs, *values)
    return plgpu.inline_mgpu(arg_types=types, return_type=returns)(function)(*arguments)


def integer(value: ir.Value) -> Integer:
    return mgpu.FragmentedArray.splat(value, (), is_signed=True)


def register(value: Integer | ir.Value | int) -> ir.Value:
    if isinstance(value, int):
        return mgpu.c(value, ir.IntegerType.get_signless(32))
    return value.registers.item() if isinstance(value, mgpu.FragmentedArray) else value


def wide(value: Integer) -> Integer:
    return value.astype(ir.IntegerType.get_signless(64), is_signed=True)


def thread() -> Integer:
    """The thread's index in its warpgroup."""
    return integer(mgpu.thread_idx()) & 127


def lane() -> Integer:
    return thread() & 31


def matrix_position() -> tuple[Integer, Integer]:
    """The row and column of the thread's first element in `layouts.MATRIX`."""
    index = thread()
    return (index >> 5) * 16 + (index >> 2 & 7), (index & 3) * 2


def pair_offsets(shape: tuple[int, ...]) -> list[tuple[int, int]]:
    """The row and column of each of a thread's pairs in `layouts.MATRIX`, from its `matrix_position`."""
    places = np.ndindex(shape[0] // WARPGROUP_ROWS, shape[1] // 8, 2)
    return [(WARPGROUP_ROWS * band + 8 * half, 8 * strip) for band, strip, half in places]


def address(ref: ir.Value) -> Integer:
    """The address of the first element: 32 bits in shared memory, and 64 in global memory."""
    bits = 32 if mgpu.utils.is_smem_ref(ref.type) else 64
    return integer(llvm.ptrtoint(ir.IntegerType.get_signless(bits), mgpu.utils.memref_ptr(ref)))


def row_offset(array: Ref, indices: Sequence[Integer]) -> Integer:
    """In bytes, of the place that these indices have along the first axes."""
    offset = wide(indices[0])
    for index, size in zip(indices[1:], array.shape[1:], strict=False):
        offset = offset * size + wide(index)
    return offset * (math.prod(array.shape[len(indices) :]) * array.dtype.itemsize)


def emit(
    text: str, *operands: Any, results: Sequence[int] = (), pure: bool = False, early_results: bool = True
) -> list[ir.Value]:
    """Inline PTX. `results` has the width in bits of $0, $1, ...; the operands are numbered after them.

    Without `early_results`, the text must read all its operands before it writes a result.
    """
    values = [register(operand) for operand in operands]
    types = [ir.IntegerType.get_signless(bits) for bits in results]
    constraints = [f"={'&' * early_results}{_CONSTRAINTS[bits]}" for bits in results]
    constraints += [_CONSTRAINTS[_bits(value.type)] for value in values]
    if len(types) > 1:
        returned: ir.Type = llvm.StructType.get_literal(types)
    else:
        returned = types[0] if types else ir.Type.parse("!llvm.void")
    clobbers = [] if pure else ["~{memory}"]
    result = llvm.inline_asm(
        returned, values, text, ",".join(constraints + clobbers), has_side_effects=not pure
    )
    if len(types) > 1:
        return [llvm.extractvalue(each, result, [i]) for i, each in enumerate(types)]
    return [result] * len(types)  # type: ignore[list-item]


def run(text: str, *operands: Index, at: Ref | None = None, returns: bool = False, pure: bool = False) -> Any:
    """Runs PTX on, in order: an int32 result if it `returns` one, any address `at`, and scalar `operands`."""

    def lower(_: Any, *values: Any) -> Integer | None:
        values = values if at is None else (address(values[0]), *values[1:])
        results = emit(text, *values, results=[32] * returns, pure=pure)
        return integer(results[0]) if returns else None

    return call(lower, refs=[] if at is None else [at], indices=operands, returns=INT32 if returns else None)


def load(
    function: Callable[..., Sequence[ir.Value]],
    shape: tuple[int, ...],
    dtype: Any,
    layout: Any,
    **operands: Any,
) -> jax.Array:
    """As `call`, for a function that gives this thread's registers of an array. Only their width matters."""

    def assemble(_: Any, *values: Any) -> mgpu.FragmentedArray:
        own = layout.to_mgpu()
        register_type = own.registers_element_type(mgpu.utils.dtype_to_ir_type(dtype))
        registers = np.fromiter((llvm.bitcast(register_type, each) for each in function(*values)), object)
        return compat.from_registers(
            registers.reshape(own.registers_shape(shape)), own, is_signed=mgpu.utils.is_signed(dtype)
        )

    return call(assemble, returns=plgpu.ShapeDtypeStruct(shape, np.dtype(dtype), layout), **operands)


def elements(array: mgpu.FragmentedArray) -> list[ir.Value]:
    """The elements that this thread holds."""
    return [element for each in array.registers.flat for element in split_pair(each)]


def split_pair(pair: ir.Value) -> list[ir.Value]:
    """The elements of one register, which need not be two."""
    return [vector.extract(pair, [], [i]) for i in range(pair.type.shape[0])]


def as_integer(value: ir.Value) -> ir.Value:
    """The bits of an element or of a register, as `emit` takes them."""
    return mgpu.utils.bitcast(value, ir.IntegerType.get_signless(_bits(value.type)))


def assemble(words: Sequence[ir.Value], shape: tuple[int, int], dtype: Any) -> mgpu.FragmentedArray:
    """A matrix in `layouts.MATRIX`, from the bits of this thread's elements or of its pairs."""
    element, layout = mgpu.utils.dtype_to_ir_type(dtype), layouts.MATRIX.to_mgpu()
    pair = ir.VectorType.get((2,), element)
    if words[0].type.width == _bits(pair):
        pairs = [mgpu.utils.bitcast(word, pair) for word in words]
    else:
        singles = [mgpu.utils.bitcast(word, element) for word in words]
        pairs = [vector.from_elements(pair, singles[i : i + 2]) for i in range(0, len(words), 2)]
    registers = np.fromiter(pairs, object).reshape(layout.registers_shape(shape))
    return compat.from_registers(registers, layout, is_signed=mgpu.utils.is_signed(dtype))


def _bits(kind: ir.Type) -> int:
    """Mosaic counts a predicate as a byte."""
    return kind.width if isinstance(kind, ir.IntegerType) else mgpu.bitwidth(kind)


def float_literal(value: float) -> str:
    return f"0f{struct.pack('>f', value).hex()}"
