"""Runs on a CPU the PTX that Mosaic emits for a card, and checks its memory accesses as it goes.

    with emulator.emulating("A100") as chip:
        out = pk.flash_attention(q, k, v, implementation="ampere")
        outputs = run_kernel(kernel, problem, config, chip, inputs)

`pytest --emulate A100` runs tests that way. It needs JAX's CUDA plugin, but no GPU.

These raise `jax.errors.JaxRuntimeError`, which quotes the instruction and the Python line that emitted it:

- A race between warps in shared memory, or between blocks in global memory.
- Reading what `cp.async` copied before its wait, or another thread's copy before the barrier after that.
- An access that is out of bounds or misaligned, a write to an input, or too much shared memory for the card.
- A barrier that never opens, or a warp-wide instruction that only part of a warp reaches.
- An instruction that it lacks, such as TMA, `mbarrier` or `wgmma`. To add one, see `decoding.py`.

Whatever was never written holds NaNs. As on a card, float32 products default to TF32. It cannot show:

- Speed or bank conflicts, or faults in ptxas's machine code, which is not run.
- A card's rounding: `mma` sums in float64, and `.approx` instructions are correctly rounded.
- Races between the lanes of a warp, which run in lockstep.
- Missing fences or waits between blocks, which run in turn. After `atom` or an acquiring load, a block is no
  longer checked against the others.
"""

import contextlib
from unittest import mock

import jax

from pallas_kernels.core.chip import Chip, named
from pallas_kernels.dispatch import choice
from tests.support.emulator.errors import Fault, Unsupported
from tests.support.emulator.lowering import lowering_for

__all__ = ["Fault", "Unsupported", "chip", "emulates", "emulating"]

BACKENDS = ("ampere",)
"""Those whose instructions the emulator has. The others stay in their interpreters."""

# JAX's caches are keyed by this, so no program is reused for another chip or for the interpreter.
_emulated = jax.make_user_context()


def chip():
    """The chip of the innermost `emulating`, or None. Under `--emulate` it is set once tests run."""
    return _emulated.value


def emulates(implementation):
    return chip() is not None and implementation in BACKENDS


@contextlib.contextmanager
def emulating(chip):
    """Kernels that are lowered for a CPU in this context run as on `chip`, a `Chip` or its name."""
    chip = chip if isinstance(chip, Chip) else named(chip)
    usual = choice._chip_for

    def chip_for(backend, actual):
        is_emulated = actual.platform == "cpu" and backend is not None and backend.name in BACKENDS
        return chip if is_emulated else usual(backend, actual)

    with _emulated(chip), lowering_for(chip), mock.patch.object(choice, "_chip_for", chip_for):
        yield chip
