"""Settings for the whole suite. They are made before JAX starts a backend."""

import collections
import gc
import os
import re
import tempfile

# Several test processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# No test reads or writes the user's own tuning results.
_tuning_cache = tempfile.TemporaryDirectory(prefix="pallas-kernels-tests-")
os.environ["PALLAS_KERNELS_CACHE_DIR"] = _tuning_cache.name
os.environ.pop("PALLAS_KERNELS_TUNING", None)

import hypothesis  # noqa: E402
import jax  # noqa: E402
import pytest  # noqa: E402
from jax.experimental.compilation_cache import compilation_cache  # noqa: E402

from pallas_kernels.core import (  # noqa: E402
    compat,
    notices,
)
from pallas_kernels.ops.attention import plan  # noqa: E402
from pallas_kernels.store import kernel_cache  # noqa: E402

gc.set_threshold(100_000)  # Tracing makes many small objects, and few cycles.
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
# Many tests compile the same reference. Each process has a folder of its own, as writes are not atomic.
_compiled = tempfile.TemporaryDirectory(prefix="pallas-kernels-compiled-")
jax.config.update("jax_compilation_cache_dir", _compiled.name)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.03)
# Tests patch kernels, which no cache key would notice. The fixture `kernel_cache_folder` turns it on.
_CACHE_LIMITS = {
    "MOST_IN_MEMORY": kernel_cache.MOST_IN_MEMORY,
    "MOST_BYTES_ON_DISK": kernel_cache.MOST_BYTES_ON_DISK,
}
vars(kernel_cache).update(dict.fromkeys(_CACHE_LIMITS, 0))

# Most tests are so short that no masked block would be skipped. `short_calls_mask_every_block` undoes this.
_SHORT, plan._SHORT = plan._SHORT, 0

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow without a GPU")
    parser.addoption("--card", action="store_true", help="leave out the tests that never use a GPU")
    parser.addoption("--emulate", metavar="CHIP", help='run the PTX of "ampere" kernels as on this chip')


_ON_THE_HOST = re.compile(
    r"tests/(workloads/|store/|dispatch/|backends/(tpu/|mosaic/test_emulator|triton/test_(chips|without))"
    r"|bench/test_(lowering|generated)|analysis/accelerate/test_(choice|lowering)"
    r"|integration/test_(scripts|requirements|signatures|processes|sharded_operations|ring_attention)"
    r"|ops/attention/test_(plan|problem))|[\[-]tpu[\]-]"
)


def pytest_collection_modifyitems(config, items):
    def uses_a_card(item):
        is_pinned = item.get_closest_marker("cuda_plugin") or "on_the_cpu" in item.fixturenames
        return item.get_closest_marker("gpu") or not (is_pinned or _ON_THE_HOST.search(item.nodeid))

    if config.option.card:
        config.hook.pytest_deselected(items=[item for item in items if not uses_a_card(item)])
        items[:] = filter(uses_a_card, items)


@pytest.fixture(autouse=True, scope="session")
def _emulation(request):
    if (chip := request.config.option.emulate) is None:
        yield
        return
    if jax.default_backend() != "cpu" or not compat.has_cudnn():
        pytest.exit("--emulate needs JAX_PLATFORMS=cpu and JAX's CUDA plugin", pytest.ExitCode.USAGE_ERROR)
    from tests.support import emulator

    with emulator.emulating(chip):
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    if item.get_closest_marker("slow") and jax.default_backend() != "gpu" and not item.config.option.slow:
        pytest.skip("slow without a GPU; pass --slow")
    if item.get_closest_marker("triton") and compat.triton_lowering() is None:
        pytest.skip("this JAX has no Triton lowering; pass --oldest")
    if item.get_closest_marker("nnx"):
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    if item.get_closest_marker("cuda_plugin") and not compat.has_cudnn():
        pytest.skip("needs JAX's CUDA plugin and ptxas, but no GPU")


def pytest_unconfigure():
    _tuning_cache.cleanup()
    _compiled.cleanup()


@pytest.fixture
def kernel_cache_folder(monkeypatch, tmp_path):
    for name, limit in _CACHE_LIMITS.items():
        monkeypatch.setattr(kernel_cache, name, limit)
    monkeypatch.setattr(kernel_cache, "_recent", collections.OrderedDict())
    with compat.flags_set_to({"jax_compilation_cache_dir": str(tmp_path / "cache")}):
        yield tmp_path / "cache" / kernel_cache.FOLDER_NAME
    compilation_cache.reset_cache()  # JAX may have opened its own cache there.


@pytest.fixture
def short_calls_mask_every_block(monkeypatch):
    monkeypatch.setattr(plan, "_SHORT", _SHORT)


@pytest.fixture
def on_the_cpu():
    """For comparisons to float32's last digits, which a GPU's TF32 would miss."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(autouse=True)
def _fresh_warnings(monkeypatch):
    monkeypatch.setattr(notices, "_given", set())
