"""Every private JAX name and version check, each with its reason and a test in `tests/core/`."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from jax._src import config as jax_config
from jax._src import core as jax_core
from jax._src import dispatch as jax_dispatch
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import partial_eval


def eager_rule(primitive: Primitive) -> Callable[..., Any]:
    """Runs a primitive outside `jit` as JAX runs its own: compiled once for each set of shapes."""
    return functools.partial(jax_dispatch.apply_primitive, primitive)


def request_devices_for_lowering(primitive: Primitive) -> None:
    """JAX tells a lowering rule the devices only if its primitive is on this list."""
    jax_dispatch.prim_requires_devices_during_lowering.add(primitive)


def register_pruning(primitive: Primitive, prune: Callable[[list[bool], JaxprEqn], JaxprEqn]) -> None:
    """Dead code elimination calls `prune` with the outputs in use. JAX 0.12 added an argument between."""

    def rule(used: list[bool], *others: Any) -> tuple[list[bool], JaxprEqn | None]:
        return [any(used)] * len(others[-1].invars), prune(used, others[-1]) if any(used) else None

    partial_eval.dce_rules[primitive] = rule


def unchecked_varying_axes() -> contextlib.AbstractContextManager[Any]:
    """Switches off `shard_map`'s `check_vma`, which Pallas's interpreters and plain loop carries fail."""
    return jax_config._check_vma(False)


def mapped_mesh_axes() -> frozenset[Any]:
    """The explicit mesh axes that a `vmap` around the caller maps over. `shard_map` refuses them."""
    return jax_core.get_axis_env().explicit_mesh_axis_names


def distributed_client() -> Any:
    """The key-value store of `jax.distributed`, or None. Unlike a collective, it works while lowering."""
    from jax._src import distributed

    return distributed.global_state.client


def tpu_core(device_kind: str) -> Any:
    """JAX's `TpuInfo` for one core of such a device, or None. Only its look-up by kind is private."""
    from jax._src import tpu_info

    version = tpu_info.chip_version_from_device_kind(device_kind)
    return version and tpu_info.get_tpu_info_for_chip(version, 1)


def triton_lowering() -> Any:
    """Pallas's Triton module, or None. JAX 0.12.2 removed it."""
    try:
        return importlib.import_module("jax.experimental.pallas.triton")
    except ImportError:
        return None


def complete_cache_key() -> None:
    """Importing Pallas's TPU module adds an option to `jit`'s cache key, so earlier traces are lost."""
    with contextlib.suppress(ImportError):
        importlib.import_module("jax.experimental.pallas.tpu")


def cudnn_attention() -> Any:
    """JAX's private cuDNN module. The benchmark's packed and paged peers have no public form."""
    from jax._src.cudnn import fused_attention_stablehlo

    return fused_attention_stablehlo


def has_cudnn() -> bool:
    """Whether JAX's CUDA plugin is installed. Its attention calls need it even to be traced."""
    return cudnn_attention().cuda_versions is not None


def cudnn_forward(*main: Any, keeps_statistics: bool, **options: Any) -> Any:
    """cuDNN's forward pass: the output and perhaps the log-sum-exp, which `jax.nn` rounds to 16 bits."""
    return _call_cudnn(
        cudnn_attention()._dot_product_attention_fwd_impl, main, {"is_training": keeps_statistics}, **options
    )


def cudnn_backward(*main_and_results: Any, **options: Any) -> Any:
    """Takes query, key, value, log-sum-exp, output and cotangent. `jax.vjp` would redo the forward pass."""
    results = dict(zip(("activation", "fwd_output", "grad_output"), main_and_results[3:], strict=True))
    return _call_cudnn(
        cudnn_attention()._dot_product_attention_bwd_impl, main_and_results[:3], results, **options
    )


def _call_cudnn(
    function: Callable[..., Any],
    main: Any,
    own: dict[str, Any],
    *,
    bias: Any,
    lengths: Any,
    scale: float,
    is_causal: bool,
    window: int | None,
    wants_bias_gradient: bool = False,
) -> Any:
    unused = jax.numpy.zeros(0, main[0].dtype)
    mask = "_".join(["PADDING"] * (lengths is not None) + ["CAUSAL"] * is_causal) or "NO_MASK"
    if "score_mod" in inspect.signature(function).parameters:  # New in JAX 0.12.
        own = own | {"score_mod": None, "score_mod_args": ()}
    return function(
        *main,
        unused if bias is None else bias,
        *(lengths or (unused, unused)),
        *[unused] * 4,  # The offsets of a packed layout, and page tables.
        scale=scale,
        seed=0,
        dropout_rate=0.0,
        variadic_args=(bias is not None, wants_bias_gradient),
        mask_type=cudnn_attention().MaskType[mask],
        layout=cudnn_attention().AttentionLayout.BTNH.value,
        sliding_window_length=window,
        **own,
    )


@functools.cache
def interpreter_device() -> Any:
    """A CPU device of a client of our own, whose thread pool has room for every warpgroup of a cluster.

    An interpreted warpgroup that waits at a barrier holds a thread of the pool. The pool is as large as the
    machine's cores or the client's devices, so on a small machine JAX's own client would deadlock.
    """
    from jax._src.lib import xla_client

    client: Any = xla_client.make_cpu_client(num_devices=32)
    return client.local_devices()[0]


@contextlib.contextmanager
def interpreter_threads_on(device: Any) -> Iterator[None]:
    """Mosaic's interpreter runs each warpgroup from a new thread, which has no default device."""
    from jax._src.pallas.mosaic.interpret import thread_map

    original = thread_map._run_jaxpr

    def run_on_device(*args: Any) -> None:
        with jax.default_device(device):
            original(*args)
            jax.effects_barrier()  # JAX takes a warpgroup for finished as soon as it is dispatched.

    thread_map._run_jaxpr = run_on_device  # type: ignore[assignment]
    try:
        yield
    finally:
        thread_map._run_jaxpr = original


def interpreter_found_race() -> bool:
    """In the Mosaic kernel that has just finished. JAX 0.11.2 only prints the races that it finds."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    # An empty product launches no kernel, so the detector may not exist yet.
    return gpu_callbacks._races is not None and gpu_callbacks.get_races().races_found


def lower_to_module(jaxpr: Any, like: Any) -> Any:
    """A module of its own, for the platform and mesh of the module context `like`. `jit` would reset both.

    It has no tracebacks. The partitioner of JAX 0.11.2 reads their numbers in the outer program's table, and
    can then loop for ever.
    """
    from jax._src.interpreters import mlir

    with jax_config.include_full_tracebacks_in_locations(True), jax_config.traceback_in_locations_limit(0):
        return mlir.build_mlir_module_helper(
            jaxpr,
            name="per_device",
            platforms=like.platforms,
            backend=like.backend,
            axis_context=like.axis_context,
        )


class CallsPythonError(Exception):
    """A module has a host callback, which only the program that it was lowered in can make."""


def lower_for_cuda(traced: jax.stages.Traced, *, forward_compatible: bool) -> Any:
    """A module whose constants stay inside it. A `forward_compatible` one is lowered as an export is."""
    from jax._src.interpreters import mlir

    parameters = mlir.LoweringParameters(for_export=forward_compatible, hoist_constants_as_args=False)
    lowered: Any = traced.lower(lowering_platforms=("cuda",), _private_parameters=parameters)
    if lowered._lowering.compile_args["host_callbacks"]:
        raise CallsPythonError
    return lowered.compiler_ir()


@dataclasses.dataclass(frozen=True)
class _MosaicTarget(jax.sharding.AbstractDevice):
    compute_capability: str


def mosaic_target(capability: int, cores: int, like: str = "") -> contextlib.AbstractContextManager[Any]:
    """Makes Mosaic trace and lower for this architecture, whatever devices the process has.

    Mosaic takes a plain `AbstractDevice` for sm_90, but believes one that has a compute capability, unless
    the default device is of the same kind. No device is of the kind given here. Calls that are lowered
    under it are for a chip of this architecture, with the rates of the card that `like` names.
    """
    _leave_kernels_unnumbered()
    device = _MosaicTarget(
        f"{like} sm_{capability}".lstrip(), cores, "cuda", f"{capability // 10}.{capability % 10}"
    )
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


def has_mosaic_target() -> bool:
    return isinstance(jax.sharding.get_abstract_mesh().abstract_device, _MosaicTarget)


@functools.cache
def _leave_kernels_unnumbered() -> None:
    """JAX 0.11.2 hashes a kernel with its dump name, which counts the kernels lowered so far.

    Under `mosaic_target` the name is blanked, as JAX 0.12 does, and Mosaic gives one when it compiles.
    """
    from jax.experimental.mosaic.gpu import dialect
    from jax.extend.mlir import ir

    if jax.__version_info__ >= (0, 12):
        return
    original = dialect.get_or_set_dump_options

    def get_dump_options(module: Any) -> Any:
        options = original(module)
        if has_mosaic_target():
            module.operation.attributes["mosaic_gpu.dump_basename"] = ir.UnitAttr.get(module.context)
        return options

    dialect.get_or_set_dump_options = get_dump_options


def current_flags() -> dict[str, Any]:
    """This thread's `jax.config.values`, less its device and what `shard_map` has set."""
    return jax.config.values | {"jax_default_device": None, "check_vma": False}


@contextlib.contextmanager
def flags_set_to(values: Mapping[str, Any]) -> Iterator[None]:
    """Sets entries of `jax.config.values` for this thread. Few flags have a public context manager."""
    current = jax.config.values
    with contextlib.ExitStack() as stack:
        for name, state in list(jax_config.config_states.items()):
            if name in values and values[name] != current[name]:
                stack.enter_context(state(values[name]))
        yield


def jaxlib_version() -> str:
    """With the commit, which alone tells two builds from source apart."""
    from jaxlib import version

    return f"{version.__version__} {version._git_hash}"


@functools.cache
def ptx_version() -> int | None:
    """The latest PTX that ptxas takes, or None without it. Mosaic chooses its narrow casts by that.

    Mosaic runs ptxas to ask at every such cast, bools included. From here on it is given the first answer.
    """
    from jax.experimental.mosaic.gpu import fragmented_array

    if fragmented_array.mgpu_lib is None:
        return None
    extension = fragmented_array.mgpu_lib._mosaic_gpu_ext
    extension._get_ptxas_isa_version = functools.cache(extension._get_ptxas_isa_version)
    try:
        return extension._get_ptxas_isa_version()
    except RuntimeError:  # A kernel that needs the answer meets the same error.
        return None


def dtype_of(element_type: Any) -> Any:
    """The inverse of `mlir.dtype_to_ir_type`."""
    from jax._src.interpreters import mlir

    known = (dtype for dtype in mlir._dtype_to_ir_type if dtype != jax.dtypes.float0)
    return next(dtype for dtype in known if mlir.dtype_to_ir_type(dtype) == element_type)


def read_only_ref_type() -> Any:
    """For a kernel's input in `inline_mgpu`. JAX 0.12 must be told that it is only read; 0.11.2 cannot."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    return plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()


def tma_counts_packed_elements() -> bool:
    """Whether Mosaic takes a TMA column of 4-bit values in elements. JAX 0.11.2 passes it on as bytes."""
    from jax.experimental.mosaic.gpu import launch_context

    return hasattr(launch_context, "SubBytePackingTransform")


def tma_descriptor(context: Any, array: Any, box: tuple[int, ...], swizzle: int) -> Any:
    """Its 64-bit address. Mosaic's own copies refuse a box that is narrower than its swizzle."""
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import llvm

    pointer = context._get_tma_desc(array, (), None, box, swizzle, None)
    return llvm.ptrtoint(ir.IntegerType.get_signless(64), pointer)


def barrier_address(barrier: Any) -> jax.Array:
    """Of `barriers.at[index]` in shared memory, for one warp. `inline_mgpu` takes no barriers."""
    (index,) = barrier.transforms[0].indices
    return _first_barrier_address().bind(barrier.ref) + 8 * index


@functools.cache
def _first_barrier_address() -> Primitive:
    from jax._src.pallas.mosaic_gpu import core, lowering
    from jax.experimental.mosaic import gpu as mgpu
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import llvm

    primitive = Primitive("barrier_address")
    primitive.def_abstract_eval(lambda _: jax.core.ShapedArray((), jax.numpy.int32))

    @lowering.register_lowering_rule(primitive, *core.LANExWARP_SEMANTICS)
    def _(_: Any, barriers: Any) -> Any:
        address = llvm.ptrtoint(ir.IntegerType.get_signless(32), barriers[0].get_ptr())
        return mgpu.FragmentedArray.splat(address, (), is_signed=True)

    return primitive


def from_registers(registers: Any, layout: Any, *, is_signed: bool | None = None) -> Any:
    """A Mosaic array made of one thread's registers. Its constructor has only private arguments."""
    from jax.experimental.mosaic import gpu as mgpu

    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=is_signed)


def scan_operand_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a `scan` equation's inputs are constants, and how many are carried."""
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)


def is_staging() -> bool:
    """Whether primitives are being collected into a program, as under `jit`, and not run one by one."""
    return jax.extend.core.unsafe_am_i_under_a_jit_DO_NOT_USE()


def on_profiler_stop(callback: Callable[[], None]) -> None:
    """Calls it whenever a `jax.profiler` trace ends."""
    from jax._src import profiler

    state: Any = profiler._profile_state
    reset = state.reset

    def call_and_reset() -> None:
        callback()
        reset()

    state.reset = call_and_reset


def has_profiler_server() -> bool:
    """Whether `jax.profiler.start_server` lets another program take a trace at any time."""
    from jax._src import profiler

    return profiler._profiler_server is not None
