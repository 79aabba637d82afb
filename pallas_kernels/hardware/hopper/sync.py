"""Ways to share the work: turns on the tensor cores within a block, and a queue of tiles across blocks."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from pallas_kernels.hardware.hopper import interpreter, layouts, ptx
from pallas_kernels.hardware.hopper.launch import Ref

_FIRST_TURN_BARRIER = 8  # of 16 named barriers. Mosaic owns 0, and one for each warpgroup.
_WAY_BARRIER = 15
_TWO_WARPGROUPS = 256


class Turns:
    """Consumers issue their products in rotation, so that one's softmax runs under another's products.

    It only shapes the timing and guards no data, so the interpreter leaves it out.
    """

    def __init__(self, consumer: jax.Array, consumers: int) -> None:
        self._rotates = consumers > 1 and not interpreter.is_active()
        is_last = consumer == consumers - 1
        self._own = _FIRST_TURN_BARRIER + consumer
        self._next = jnp.where(is_last, _FIRST_TURN_BARRIER, self._own + 1)
        pl.when(is_last)(self.hand_over)

    def wait(self) -> None:
        if self._rotates:
            _named_barrier("sync", self._own)

    def hand_over(self) -> None:
        if self._rotates:
            _named_barrier("arrive", self._next)


def give_way(is_due: jax.Array) -> None:
    """If `is_due`, waits for another consumer's `wave_on`. Like `Turns` it guards no data."""
    _named_barrier_if(is_due, "sync")


def wave_on(is_due: jax.Array) -> None:
    _named_barrier_if(is_due, "arrive")


def _named_barrier_if(is_due: jax.Array, action: str) -> None:
    """Under a predicate, because a branch would make ptxas wait for the wgmmas in flight."""
    barrier = f"bar.{action} {_WAY_BARRIER}, {_TWO_WARPGROUPS}"
    text = f"{{ .reg .pred p; setp.ne.s32 p, $0, 0; @p {barrier}; }}"
    if not interpreter.is_active():
        ptx.call(lambda _, flag: ptx.emit(text, flag) or None, indices=[is_due])


def _named_barrier(action: str, number: jax.Array) -> None:
    @plgpu.inline_mgpu(arg_types=(layouts.SCALAR,))
    def barrier(_: Any, name: mgpu.FragmentedArray) -> None:
        text, void = f"bar.{action} $0, {_TWO_WARPGROUPS};", ir.Type.parse("!llvm.void")
        llvm.inline_asm(void, [name.registers.item()], text, "r", has_side_effects=True)

    barrier(number)


_TAKE_TICKET = """{
    .reg .pred elected;
    mov.b32 $0, 0;
    elect.sync _|elected, 0xffffffff;
    @elected atom.relaxed.gpu.add.s32 $0, [$1], 1;
    redux.sync.add.s32 $0, $0, 0xffffffff;
}"""


def next_ticket(counter: Ref | None, previous: jax.Array, blocks: int) -> jax.Array:
    """The next tile for this block's producer, whose first one was the block's own index.

    With a zeroed int32 `counter` in global memory, tiles go to whichever block asks first, which evens
    out tiles of any cost. Without one they are dealt in rotation.
    """
    if counter is None or interpreter.is_active():
        return previous + blocks

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(),),
        return_type=plgpu.ShapeDtypeStruct((), jnp.dtype(jnp.int32), layouts.SCALAR),
    )
    def take(_: Any, ref: ir.Value) -> mgpu.FragmentedArray:
        i32, pointer = ir.IntegerType.get_signless(32), mgpu.utils.memref_ptr(ref)
        taken = llvm.inline_asm(i32, [pointer], _TAKE_TICKET, "=&r,l", has_side_effects=True)
        return mgpu.FragmentedArray.splat(taken, (), is_signed=True)

    return take(counter) + blocks
