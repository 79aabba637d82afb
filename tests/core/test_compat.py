"""A test for each function of `compat`, which fails if JAX moves or changes the private name behind it."""

import ast
import importlib.metadata
import inspect
import pathlib
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.mosaic import gpu as mgpu
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

import pallas_kernels as pk
from pallas_kernels.core import compat
from tests.support import offline
from tests.support.meshes import cpu_mesh

pytestmark = pytest.mark.quick
ONE = np.float32(1)


def identity(observe=lambda context: None):
    """A new primitive, whose lowering rule shows its module context to `observe`."""
    primitive = Primitive("identity")
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, lambda ctx, x: (observe(ctx.module_context), [x])[1])
    return primitive


def test_every_function_has_a_test():
    names = [name for name, x in vars(compat).items() if getattr(x, "__module__", "") == compat.__name__]
    assert "eager_rule" in names
    assert [name for name in names if name[0] != "_" and f"test_{name}" not in globals()] == []


def private_names(path):
    """Private modules that a file imports, and private attributes of the names that it takes from JAX."""
    nodes, from_jax = list(ast.walk(ast.parse(path.read_text(encoding="utf-8")))), set()
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            name = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
            if name.startswith("jax"):
                from_jax.add(alias.asname or alias.name)
                yield from [name] * ("._" in name)
    for node in nodes:
        if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr, re.IGNORECASE):
            yield from [ast.unparse(node)] * (ast.unparse(node).partition(".")[0] in from_jax)


def test_no_other_module_uses_a_private_name():
    own = pathlib.Path(compat.__file__)
    assert {"jax._src.config", "jax_config._check_vma"} <= set(private_names(own))
    might_be_private = re.compile(rb"(?<!self)\._|import _").search  # Parsing every file takes seconds.
    suspects = [path for path in own.parents[1].rglob("*.py") if might_be_private(path.read_bytes())]
    assert [(path, name) for path in suspects if path != own for name in private_names(path)] == []


def test_eager_rule():
    lowerings = []
    primitive = identity(lowerings.append)
    primitive.def_impl(compat.eager_rule(primitive))
    assert ([primitive.bind(ONE), primitive.bind(ONE + ONE)], len(lowerings)) == ([1, 2], 1)


def test_request_devices_for_lowering():
    devices = []
    primitive = identity(lambda context: devices.append(context.axis_context.device_assignment))
    compat.request_devices_for_lowering(primitive)
    jax.jit(primitive.bind).lower(ONE)
    assert list(devices[0]) == jax.devices()[:1]


def test_register_pruning():
    pair, seen = Primitive("pair"), []
    pair.multiple_results = True
    pair.def_abstract_eval(lambda x: [x, x])
    mlir.register_lowering(pair, lambda ctx, x: [x, x])
    compat.register_pruning(pair, lambda used, equation: (seen.append(list(used)), equation)[1])
    assert jax.jit(lambda x: (pair.bind(x), pair.bind(x)[1])[1])(ONE) == 1
    assert seen and all(used == [False, True] for used in seen)


def test_unchecked_varying_axes():
    def add_up(x):
        return jax.lax.scan(lambda total, each: (total + each, None), np.float32(0), x)[0][None]

    def checked_and_unchecked(x):
        with pytest.raises(TypeError, match="varying"):
            add_up(x)
        with compat.unchecked_varying_axes():
            return add_up(x)

    mesh = jax.sharding.AbstractMesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
    split = jax.shard_map(checked_and_unchecked, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))
    assert jax.eval_shape(split, np.ones(4, np.float32)).shape == (2,)


def test_mapped_mesh_axes():
    mesh, seen = cpu_mesh("explicit"), []
    with jax.set_mesh(mesh):
        jax.vmap(lambda x: seen.append(compat.mapped_mesh_axes()))(jax.device_put(np.ones(2), jax.P("data")))
        assert (seen, compat.mapped_mesh_axes()) == ([{"data"}], set())


def test_distributed_client():
    from jax._src.lib import _jax

    assert compat.distributed_client() is None
    used = {
        "blocking_key_value_get_bytes",
        "key_value_set_bytes",
        "key_value_dir_get_bytes",
        "wait_at_barrier",
    }
    assert used <= set(dir(_jax.DistributedRuntimeClient))


def test_tpu_core():
    core = compat.tpu_core("TPU v5 lite")
    assert (core.vmem_capacity_bytes, core.chip_version.supports_megacore) == (128 << 20, False)
    assert core.bf16_ops_per_second > core.mem_bw_bytes_per_second > 0
    assert compat.tpu_core("NVIDIA H200") is None


def test_triton_lowering():
    assert hasattr(compat.triton_lowering(), "CompilerParams") == (jax.__version_info__ < (0, 12, 2))


def test_complete_cache_key():
    compat.complete_cache_key()
    assert "jax.experimental.pallas.tpu" in sys.modules


def test_cudnn_attention():
    cudnn = compat.cudnn_attention()
    assert {"q_offsets", "kv_offsets"} <= set(inspect.signature(cudnn.dot_product_attention).parameters)
    assert list(inspect.signature(cudnn.paged_attention).parameters)[5:7] == ["page_table_k", "page_table_v"]


def test_has_cudnn():
    plugins = [f"jax-cuda{version}-plugin" for version in (12, 13)]
    assert compat.has_cudnn() == any(list(importlib.metadata.distributions(name=name)) for name in plugins)


def cudnn_arguments(monkeypatch, private_name, function, *more, **options):
    """What JAX's function would get, by the names of its parameters."""
    signature = inspect.signature(getattr(compat.cudnn_attention(), private_name))

    def bind(*args, **kwargs):
        return signature.bind(*args, **kwargs).arguments

    bind.__signature__ = signature
    monkeypatch.setattr(compat.cudnn_attention(), private_name, bind)
    options |= {"bias": "b", "lengths": ("m", "n"), "scale": 0.5, "is_causal": True, "window": 7}
    got = function(np.zeros(1, np.float32), "k", "v", *more, **options)
    assert [got[name] for name in ("key", "value", "bias", "q_seqlen", "kv_seqlen")] == [*"kvbmn"]
    assert (got["mask_type"].name, got["sliding_window_length"]) == ("PADDING_CAUSAL", 7)
    return got


def test_cudnn_forward(monkeypatch):
    name = "_dot_product_attention_fwd_impl"
    assert cudnn_arguments(monkeypatch, name, compat.cudnn_forward, keeps_statistics=True)["is_training"]


def test_cudnn_backward(monkeypatch):
    got = cudnn_arguments(monkeypatch, "_dot_product_attention_bwd_impl", compat.cudnn_backward, *"lod")
    assert [got[name] for name in ("activation", "fwd_output", "grad_output")] == [*"lod"]


def test_interpreter_device():
    device = compat.interpreter_device()
    assert (device.platform, device.client.device_count()) == ("cpu", 32)
    assert device not in jax.devices("cpu")


def test_interpreter_threads_on(monkeypatch):
    from jax._src.pallas.mosaic.interpret import thread_map

    assert "submit(_run_jaxpr," in inspect.getsource(thread_map)
    seen, device = [], compat.interpreter_device()
    monkeypatch.setattr(thread_map, "_run_jaxpr", lambda: seen.append(jax.config.jax_default_device))
    with compat.interpreter_threads_on(device):
        thread_map._run_jaxpr()
    thread_map._run_jaxpr()
    assert seen == [device, None]


def test_interpreter_found_race(monkeypatch):
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    state = inspect.get_annotations(gpu_callbacks.get_races, eval_str=True)["return"]
    monkeypatch.setattr(gpu_callbacks, "_races", state)  # The class holds its fields' defaults.
    assert compat.interpreter_found_race() is False
    monkeypatch.setattr(gpu_callbacks, "_races", None)
    assert compat.interpreter_found_race() is False


def test_lower_to_module():
    modules, jaxpr = [], jax.make_jaxpr(lambda x: jax.lax.sin(x))(ONE)

    def lower(context):
        modules.append(compat.lower_to_module(jaxpr, like=context).operation.get_asm(enable_debug_info=True))

    primitive = identity(lower)
    jax.jit(primitive.bind).lower(ONE)
    assert "@main" in modules[0] and "stablehlo.sine" in modules[0]
    assert "test_compat.py" not in modules[0]


@pytest.mark.parametrize("forward_compatible", [False, True])
def test_lower_for_cuda(forward_compatible):
    seen, table = [], jnp.asarray(np.arange(4096, dtype=np.float32))
    primitive = Primitive("observe")
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, lambda ctx, x: (seen.append(ctx.is_forward_compat()), [x])[1], "cuda")
    traced = jax.jit(lambda x: primitive.bind(x) * table).trace(ONE)
    module = compat.lower_for_cuda(traced, forward_compatible=forward_compatible)
    assert seen == [forward_compatible]
    assert len(ir.SymbolTable(module.operation)["main"].type.inputs) == 1


def test_CallsPythonError(monkeypatch):
    monkeypatch.setattr(mlir.ModuleContext, "get_backend", lambda *_, **__: jax.devices()[0].client)
    traced = jax.jit(lambda x: jax.pure_callback(np.negative, jax.typeof(x), x)).trace(ONE)
    with pytest.raises(compat.CallsPythonError):
        compat.lower_for_cuda(traced, forward_compatible=False)


def test_mosaic_target():
    for capability, expected in {80: (8, 0), 89: (8, 9), 121: (12, 1)}.items():
        with compat.mosaic_target(capability, cores=2):
            assert mgpu.utils._infer_arch() == expected


def test_has_mosaic_target():
    with compat.mosaic_target(90, cores=2):
        assert compat.has_mosaic_target()
    with offline.pretending("H100"):
        assert not compat.has_mosaic_target()


def test_flags_set_to():
    before = jax.config.values
    wanted = before | {"jax_default_matmul_precision": "highest", "jax_traceback_in_locations_limit": 3}
    with compat.flags_set_to(wanted):
        assert jax.config.values == wanted != before
    assert jax.config.values == before


def test_read_only_ref_type():
    fields = vars(compat.read_only_ref_type())
    assert fields in ({"transforms": ()}, {"transforms": (), "read": True, "write": False})


@pytest.mark.skipif((0, 11, 2) < jax.__version_info__ < (0, 12, 2), reason="the change is in this range")
def test_tma_counts_packed_elements():
    assert compat.tma_counts_packed_elements() == (jax.__version_info__ >= (0, 12, 2))


def narrow_loads():
    """The Mosaic module of a forward kernel whose heads end inside a chunk."""
    x = jax.ShapeDtypeStruct((1, 256, 3, 72), jnp.bfloat16)
    (kernel,) = offline.mosaic_kernels(offline.lower_for(pk.flash_attention, x, x, x))
    return kernel.text


def test_tma_descriptor():
    text = narrow_loads()
    assert text.count("callee = @mosaic_gpu_init_tma_desc") == 7  # Two boxes of each operand, and the output.
    assert "@elected cp.async.bulk.tensor.4d" in text


def test_barrier_address():
    assert "@elected mbarrier.expect_tx" in narrow_loads()


def test_from_registers():
    with mlir.make_ir_context(), ir.Location.unknown():
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            seven = mgpu.FragmentedArray.splat(mgpu.c(7, ir.IntegerType.get_signless(32)), (), is_signed=True)
            made = compat.from_registers(seven.registers, seven.layout, is_signed=False)
            assert (made.registers.item(), made.layout) == (seven.registers.item(), seven.layout)
            assert made.is_signed is False


def test_current_flags():
    with jax.default_device(jax.devices()[0]), jax.default_matmul_precision("high"):
        flags = compat.current_flags()
    assert flags.keys() == jax.config.values.keys()
    assert (flags["jax_default_device"], flags["jax_default_matmul_precision"]) == (None, "high")


def test_jaxlib_version():
    assert compat.jaxlib_version().startswith(importlib.metadata.version("jaxlib"))


def test_ptx_version():
    version = compat.ptx_version()
    if not compat.has_cudnn():
        assert version is None
        return
    ask = mgpu.fragmented_array.mgpu_lib._mosaic_gpu_ext._get_ptxas_isa_version
    hits, x = ask.cache_info().hits, jax.ShapeDtypeStruct((128, 128), jnp.bfloat16)
    offline.lower_for(lambda x: pk.matmul(x, x, implementation="hopper"), x)
    assert version >= 80 and ask.cache_info().hits > hits and ask.cache_info().misses == 1


@pytest.mark.parametrize("name", ["bool", "int4", "uint8", "int32", "float8_e4m3fn", "bfloat16", "float32"])
def test_dtype_of(name):
    with mlir.make_ir_context():
        assert compat.dtype_of(mlir.dtype_to_ir_type(jnp.dtype(name))) == jnp.dtype(name)


def test_scan_operand_counts():
    def fn(shared, x):
        return jax.lax.scan(lambda c, y: ((c[0] * shared + y, -c[1]), y), (x, x), jnp.ones((3, 2)))

    (scan,) = (
        each for each in jax.make_jaxpr(fn)(ONE, np.ones(2, "float32")).eqns if "length" in each.params
    )
    assert compat.scan_operand_counts(scan.params) == (1, 2)


def test_is_staging():
    seen = []

    def fn(x):
        seen.append(compat.is_staging())
        return x

    for transformed in (fn, jax.grad(fn), jax.jit(fn), jax.jit(jax.grad(fn))):
        transformed(ONE)
    assert seen == [False, False, True, True]


def test_on_profiler_stop(tmp_path, monkeypatch):
    from jax._src import profiler

    monkeypatch.setattr(profiler, "_profile_state", type(profiler._profile_state)())
    stops = []
    compat.on_profiler_stop(lambda: stops.append(None))
    for count in range(2):
        with jax.profiler.trace(tmp_path):
            assert len(stops) == count
    assert len(stops) == 2


def test_has_profiler_server(monkeypatch):
    from jax._src import profiler

    monkeypatch.setattr(profiler._profiler, "start_server", lambda *_: object())
    assert not compat.has_profiler_server()
    jax.profiler.start_server(0)
    assert compat.has_profiler_server()
    jax.profiler.stop_server()
    assert not compat.has_profiler_server()
