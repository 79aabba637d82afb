"""Compiles the "triton" kernels' default configs for real models, for one GPU that need not be there.

NVIDIA cards get machine code. JAX has no compiler for an absent AMD card, so that gets Triton's IR.
"""

import argparse
import functools
import pathlib
import re
import tempfile
import warnings

import jax

from pallas_kernels.core.chip import named
from pallas_kernels.dispatch.choice import choose, eligible
from pallas_kernels.dispatch.lowering import run_kernel
from tests.backends.triton.models import MODELS, SAMPLE, problems
from tests.support.offline import absent_gpus, lower_for

HOPPER_ONLY = re.compile(r"\b(wgmma|setmaxnreg)\b")


def compiled_ptx(function, specs, chip):
    """The PTX of the Triton kernels. XLA refuses one that needs more shared memory than the chip has."""
    device = absent_gpus(chip)[0]
    alone = jax.NamedSharding(jax.sharding.Mesh([device], ("gpu",)), jax.P())
    placed = {name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=alone) for name, x in specs.items()}
    with tempfile.TemporaryDirectory() as folder, jax.default_device(device):
        jax.jit(function).lower(placed).compile(
            {
                "xla_backend_optimization_level": 3,
                "xla_dump_to": folder,
                "xla_dump_emitter_re": "^(llvm|ptx)$",
            }
        )
        modules = [path.read_text() for path in pathlib.Path(folder).glob("*.ptx")]
    return "\n".join(text for text in modules if re.search(r"\.entry (attention|matmul)", text))


def check(problem, chip):
    """Raises unless the kernel builds, with nothing in it or in the default choice that is Hopper's."""
    assert choose(problem, chip).kernel.implementation != "hopper"
    choice = choose(problem, chip, implementation="triton")
    run = functools.partial(run_kernel, choice.kernel, problem, choice.config, chip)
    if chip.platform == "rocm":
        text = lower_for(run, dict(problem.inputs), chip=chip).as_text()
        assert "xla.gpu.triton" in text
        assert "inline_asm" not in text, "PTX in a kernel for AMD"
        return
    ptx = compiled_ptx(run, problem.inputs, chip)
    assert set(re.findall(r"\.target (sm_\d+)", ptx)) == {chip.architecture}
    assert not HOPPER_ONLY.search(ptx), "a Hopper instruction"


def outcome(problem, chip, implementation, check):
    if not eligible(problem, chip, implementation):
        return f"left to {choose(problem, chip).kernel.implementation}"
    try:
        check(problem, chip)
    except Exception as error:  # Pallas and XLA raise many kinds.
        return f"FAILED ({' '.join(repr(error).split())[:300]})"
    return "compiled" if chip.platform == "cuda" else "lowered"


def main(implementation="triton", check=check, about=__doc__):
    parser = argparse.ArgumentParser(description=about.splitlines()[0])
    parser.add_argument("chip", type=named)
    parser.add_argument("names", nargs="*", choices=MODELS)
    parser.add_argument("--sample", action="store_true", help="only a few models")
    options = parser.parse_intermixed_args()
    warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated")
    failed = False
    for name in options.names or (SAMPLE if options.sample else MODELS):
        outcomes = [
            f"{each.pass_name} {outcome(each, options.chip, implementation, check)}"
            for each in problems(name)
        ]
        print(f"{name} on {options.chip.architecture}: {', '.join(outcomes)}", flush=True)
        failed |= any("FAILED" in each for each in outcomes)
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
