"""Compiles the "ampere" kernels' default configs for real models, for one card that need not be there."""

import functools

from pallas_kernels.dispatch.choice import choose
from pallas_kernels.dispatch.lowering import run_kernel
from tests.backends.triton.compile_models import HOPPER_ONLY, main
from tests.support.offline import compile_for_gpu

MOST_SPILLED_BYTES = 256


def check(problem, chip):
    """Raises unless the kernel builds for the chip, within its shared memory and nearly its registers."""
    assert choose(problem, chip).kernel.implementation not in ("hopper", "triton")
    choice = choose(problem, chip, implementation="ampere")
    run = functools.partial(run_kernel, choice.kernel, problem, choice.config, chip)
    report = compile_for_gpu(run, dict(problem.inputs), chip=chip, owns_process=True)
    assert {target.removesuffix("a") for target in report.targets} <= {chip.architecture}
    assert not HOPPER_ONLY.search(report.ptx), "a Hopper instruction"
    assert max(report.spill_bytes, default=0) <= MOST_SPILLED_BYTES, f"it spills {report.spill_bytes} bytes"


if __name__ == "__main__":
    main("ampere", check, __doc__)
