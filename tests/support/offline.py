"""Lowers and compiles for accelerators that are not there, and reports what ptxas found."""

import dataclasses
import functools
import os
import pathlib
import pickle
import re
import subprocess
import sys
import tempfile
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from pallas_kernels.backends.mosaic.common.launch import scratch_bytes
from pallas_kernels.core.chip import KIB, Chip, named
from pallas_kernels.dispatch.reuse import call_module

_ROOT = pathlib.Path(__file__).parents[2]


@dataclasses.dataclass(frozen=True)
class Report:
    """The lists have an entry for each Mosaic kernel that this process had not compiled before.

    Mosaic caches kernels by their hash, and a cached one writes no log. So check that a list is not empty.
    """

    compiled: jax.stages.Compiled | None
    """None if another process compiled it."""
    hlo: str = dataclasses.field(repr=False)
    log: str = dataclasses.field(repr=False)
    ptx: str = dataclasses.field(repr=False)
    sass: str = dataclasses.field(repr=False)
    """Empty without nvdisasm."""
    shared_bytes: list[int] = dataclasses.field(default_factory=list)
    """Of every Mosaic kernel of the program."""

    @property
    def targets(self):
        return re.findall(r"for '(sm_\w+)'", self.log)

    @property
    def registers(self):
        return [int(count) for count in re.findall(r"Used (\d+) registers", self.log)]

    @property
    def spill_bytes(self):
        return [int(count) for count in re.findall(r"stack frame, (\d+) bytes spill stores", self.log)]

    @property
    def serialized(self):
        """Whether ptxas made a wgmma wait for the one before it, which forfeits their overlap."""
        assert self.registers, "no new Mosaic kernel was compiled, so ptxas had nothing to say"
        return "serialized" in self.log


def _as_chip(chip):
    return chip if isinstance(chip, Chip) else named(chip)


def abstract_device(chip):
    chip = _as_chip(chip)
    # Pallas reads an AMD card's architecture from its kind.
    kind = chip.architecture if chip.platform == "rocm" else chip.kind
    platform = "gpu" if chip.platform == "cuda" else chip.platform
    return jax.sharding.AbstractDevice(device_kind=kind, num_cores=chip.cores, platform=platform)


def pretending(chip):
    """A context in which programs are traced for `chip`."""
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=abstract_device(chip))
    return jax.sharding.use_abstract_mesh(mesh)


def lower_for(fn, *args, chip="H100"):
    """Lowers with plain jaxlib, which finds overflowing shared memory and unsupported layouts."""
    specs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args)
    with pretending(chip):
        traced = jax.jit(lambda *args: fn(*args)).trace(*specs)
        return traced.lower(lowering_platforms=(_as_chip(chip).platform,))


@dataclasses.dataclass(frozen=True)
class MosaicKernel:
    name: str
    architecture: str
    """What it was lowered for, such as "sm_80"."""
    shared_bytes: int
    """What a block asks for. Neither Mosaic nor ptxas compares it with the chip's."""
    text: str = dataclasses.field(repr=False, compare=False, default="")


def mosaic_kernels(lowered):
    """The Mosaic kernels of a `Lowered`, an `Exported` or bytecode. It needs no CUDA plugin."""
    if isinstance(lowered, jax.export.Exported):
        lowered = lowered.mlir_module()
    text = lowered.as_text() if isinstance(lowered, jax.stages.Lowered) else lowered
    found = []
    with mlir.make_ir_context() as context:
        context.allow_unregistered_dialects = True
        program = ir.Module.parse(text)
        for call in _operations(program, "stablehlo.custom_call"):
            if call.attributes["call_target_name"].value == "mosaic_gpu_v2":
                kernel = ir.Module.parse(call.attributes["mhlo.backend_config"]["module"].value_bytes)
                about = kernel.operation.attributes
                digits = (about[f"mosaic_gpu.arch_{part}"].value for part in ("major", "minor"))
                (launch,) = _operations(kernel, "gpu.launch")
                dynamic = launch.operands[-1].owner.attributes["value"].value
                shared = dynamic + scratch_bytes(())
                found.append(
                    MosaicKernel(about["sym_name"].value, "sm_{}{}".format(*digits), shared, str(kernel))
                )
        context.allow_unregistered_dialects = False  # JAX uses it again.
    return found


def mosaic_architectures(lowered):
    return [kernel.architecture for kernel in mosaic_kernels(lowered)]


def _operations(module, name):
    found = []
    module.operation.walk(lambda op: (op.name.endswith(name) and found.append(op), ir.WalkResult.ADVANCE)[1])
    return found


@functools.cache
def absent_gpus(chip="H100", count=1):
    """Devices that can be compiled for but not run on. Mosaic keeps a process's first architecture."""
    chip = _as_chip(chip)
    major, minor = divmod(int(chip.architecture.removeprefix("sm_")), 10)
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    target = f"""
        platform_name: "CUDA"
        device_description_str: "{chip.kind}"
        runtime_version {{ major: 13 }}
        dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
            core_count: {chip.cores}
            fpus_per_core: 128
            clock_rate_ghz: 1.7
            threads_per_warp: 32
            threads_per_block_limit: 1024
            threads_per_core_limit: {2048 if minor == 0 and major < 12 else 1536}
            registers_per_block_limit: 65536
            registers_per_core_limit: 65536
            shared_memory_per_block: {48 * KIB}
            shared_memory_per_block_optin: {chip.scratch_bytes}
            shared_memory_per_core: {chip.scratch_bytes + KIB}
            block_dim_limit_x: {2**31 - 1}
            block_dim_limit_y: 65535
            block_dim_limit_z: 65535
            l2_cache_size: {chip.cache_bytes}
            memory_bandwidth: {int(chip.bandwidth)}
            device_memory_size: {80 * 10**9}
        }}"""
    return topologies.get_topology_desc(
        platform="cuda", target_config=target, topology=f"1x1x{count}"
    ).devices


def compile_for_gpu(fn, *args, chip="H100", owns_process=False):
    """Compiles `fn` down to machine code. Arguments may be abstract, or for sm_90 sharded over `absent_gpus`.

    Mosaic keeps a process's first architecture, so any other than sm_90 is compiled by a new process,
    unless it `owns_process`.
    """
    chip = _as_chip(chip)
    lowered = lower_on_absent_gpu(fn, *args, chip=chip)
    stays = owns_process or chip.architecture == "sm_90"
    report = _compile(lowered) if stays else _compile_in_new_process(lowered, chip)
    shared_bytes = [kernel.shared_bytes for kernel in mosaic_kernels(lowered)]
    assert max(shared_bytes, default=0) <= chip.scratch_bytes, f"{shared_bytes=} on {chip.kind}"
    return dataclasses.replace(report, shared_bytes=shared_bytes)


def lower_on_absent_gpu(fn, *args, chip="H100"):
    device = absent_gpus(chip)[0]
    alone = jax.NamedSharding(jax.sharding.Mesh(np.array([device]), ("gpu",)), jax.P())

    def placed(x):
        is_placed = isinstance(x, jax.ShapeDtypeStruct) and x.sharding is not None
        return x if is_placed else jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=alone)

    with jax.default_device(device):  # A bare Mosaic kernel takes its architecture from it.
        return jax.jit(lambda *args: fn(*args), keep_unused=True).lower(*jax.tree.map(placed, args))


def _compile(lowered):
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder):
        compiled = lowered.compile({"xla_backend_optimization_level": 3})  # As users do.
        log, ptx, sass = (
            "\n".join(path.read_text() for path in sorted(pathlib.Path(folder).glob(f"*.{suffix}")))
            for suffix in ("ptxas", "ptx", "sass_ctrl")
        )
    return Report(compiled, compiled.as_text(), log, ptx, sass)


def _compile_in_new_process(lowered, chip):
    inputs, outputs = (
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in jax.tree.leaves(each)]
        for each in (lowered.args_info, lowered.out_info)
    )
    request = pickle.dumps((mlir.module_to_bytecode(lowered.compiler_ir()), inputs, outputs, chip))
    with tempfile.TemporaryDirectory() as folder:
        answer = pathlib.Path(folder, "report")
        command = [sys.executable, "-c", f"import {__name__} as m; m._answer({str(answer)!r})"]
        environment = os.environ | {"JAX_PLATFORMS": "cpu"}
        child = subprocess.run(command, input=request, capture_output=True, cwd=_ROOT, env=environment)
        assert child.returncode == 0, f"compiling for {chip.kind} failed:\n{child.stderr.decode()[-4000:]}"
        return pickle.loads(answer.read_bytes())


def _answer(path):
    bytecode, inputs, outputs, chip = pickle.load(sys.stdin.buffer)
    program = Primitive("program")
    program.multiple_results = True
    program.def_abstract_eval(lambda *_: [jax.core.ShapedArray(x.shape, x.dtype) for x in outputs])
    mlir.register_lowering(program, lambda ctx, *xs: call_module(ctx.module_context, bytecode, "program", xs))
    with jax.enable_x64(True):
        report = _compile(lower_on_absent_gpu(program.bind, *inputs, chip=chip))
    pathlib.Path(path).write_bytes(pickle.dumps(dataclasses.replace(report, compiled=None)))
