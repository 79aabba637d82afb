import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.store import folders

X = np.arange(8, dtype=np.float32)
pytestmark = pytest.mark.usefixtures("fake")


@pytest.fixture(autouse=True)
def _clock_that_reads_the_result(fake, monkeypatch):
    """A config's cost is the result's first element, too small to exceed the tolerance."""

    def record(watch, calls):
        watch.microseconds += [float(watch()._latest["000"][0]) * 1e6] * calls

    monkeypatch.setattr(fake, "_record", record)


def scale(x, config):
    if config.get("illegal"):
        raise ValueError("the block does not divide the array")
    return (config.get("factor", 2) * jnp.asarray(x)).at[0].set(config["cost"] * 1e-6)


def cost(result):
    return round(float(result[0]) * 1e6)


@pytest.mark.quick
def test_it_runs_the_first_config_that_traces_until_it_is_tuned():
    configs = [{"illegal": True}, {"cost": 9}, {"cost": 5}, {"cost": 1, "factor": 3}]
    jitted = jax.jit(pk.autotune(configs)(scale))
    assert cost(jitted(X)) == 9
    (outcome,) = pk.tune(jitted, X).outcomes
    assert sorted(trial.verdict.split(":")[0] for trial in outcome.trials if not trial.microseconds) == [
        "did not compile",
        "wrong",
    ]
    assert cost(jitted(X)) == cost(pk.autotune(configs)(scale)(X)) == 5
    assert cost(pk.autotune(configs[1:])(scale)(X)) == 9  # Other configs make it another kernel.
    assert cost(jitted(X[:4])) == 9


def test_online_mode_tries_all_configs_under_jit_and_grad():
    kernel = pk.autotune([{"cost": each} for each in (9, 8, 7, 6, 5, 4)])(scale)
    with pk.tuning_mode("online"):
        np.testing.assert_array_equal(jax.jit(jax.grad(lambda x: kernel(x).sum()))(X)[1:], 2)
    assert cost(kernel(X)) == 4


def test_a_reference_overrules_a_wrong_first_config_on_the_given_sample():
    configs, seen = [{"cost": 1, "factor": 3}, {"cost": 5}], []

    def sample(key, shape):
        seen.append(shape.shape)
        return [X]

    kernel = pk.autotune(configs, reference=lambda x: 2 * np.asarray(x), sample=sample)(scale)
    pk.tune(kernel, X)
    assert (cost(kernel(X)), seen[0]) == (5, (8,))


@dataclasses.dataclass(frozen=True)
class Tile:
    shape: tuple


@pytest.mark.parametrize("configs", [[9, 5], [Tile((9, 1)), Tile((5, 1))], [(9, 1), (5, 1)]])
def test_configs_of_any_plain_kind_reach_the_kernel_as_they_are(configs):
    @pk.autotune(configs)
    def kernel(arrays, *, config):
        assert config in configs
        return jnp.arange(8.0) + np.ravel(getattr(config, "shape", config))[0].item() * 1e-6 + 0 * arrays["x"]

    pk.tune(kernel, {"x": X})
    assert cost(kernel({"x": X})) == 5
    assert len(folders.user().results()) == 1


def test_closures_over_different_values_do_not_share_results():
    def make(offset):
        return pk.autotune([{"cost": 9}, {"cost": 5}])(lambda x, config: scale(x, config) + 0 * offset)

    pk.tune(make(1), X)
    assert (cost(make(1)(X)), cost(make(2)(X))) == (5, 9)


def test_arguments_that_are_not_arrays_stay_static_and_tell_problems_apart():
    @pk.autotune([9, 5])
    def kernel(x, size, *, config, step=abs, factor=1.0):
        return scale(step(x[:size]), {"cost": config, "factor": float(factor)})

    def negate(x):
        return -x

    pk.tune(kernel, X, 4, step=negate, factor=2.0)
    np.testing.assert_array_equal(kernel(X, 4, step=negate, factor=3.0)[1:], -3 * X[1:4])
    assert cost(kernel(X, 4, factor=2.0)) == 9
    assert [cost(kernel(X, size, step=negate, factor=3.0)) for size in (4, 5)] == [5, 9]
    with pytest.raises(TypeError, match=r"Argument step of .*kernel must be an array or hashable"):
        kernel(X, 4, step=set())


def test_explain_lists_it_and_a_config_pins_it():
    kernel = pk.autotune([{"cost": 9}, {"cost": 5}])(scale)

    def explained(**options):
        return [(call.config["cost"], call.source) for call in pk.explain(kernel, X, **options)]

    assert not pk.tune(kernel, X, config={"cost": 7}).outcomes
    assert explained() == [(9, "the first config that traces")]
    pk.tune(kernel, X)
    assert explained() + explained(config={"cost": 7}) == [(5, "your tuning results"), (7, "config")]
    assert cost(kernel(X, config={"cost": 7})) == 7


def test_a_reference_of_another_shape_is_named():
    kernel = pk.autotune([{"cost": 9}, {"cost": 5}], reference=lambda x: 2 * x[None])(scale)
    assert "reference gives arrays of shapes [(1, 8)]" in pk.tune(kernel, X).outcomes[0].explanation


def test_a_kernel_may_take_a_random_key():
    configs = [{"cost": 5}, {"cost": 3}]
    noisy = pk.autotune(configs)(lambda key, x, config: scale(x + jax.random.normal(key, x.shape), config))
    (outcome,) = pk.tune(noisy, jax.random.key(0), jnp.ones(4)).outcomes
    assert outcome.winner.config == {"cost": 3}


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2])
def test_a_float8_result_may_be_one_step_off_but_not_half(dtype):
    next_after_one = 1 + float(jnp.finfo(dtype).eps)
    kernel = pk.autotune([1.0, next_after_one, 0.5, 0.0])(lambda x, config: jnp.array([1, config], dtype))
    (outcome,) = pk.tune(kernel, X).outcomes
    assert {trial.config["config"] for trial in outcome.trials if trial.microseconds} == {1.0, next_after_one}


def test_over_a_thousand_arrays_keep_their_order():
    kernel = pk.autotune([9, 5])(lambda arrays, config: arrays[101].reshape(2, 4))
    np.testing.assert_array_equal(kernel([X[:1]] * 101 + [X] + [X[:1]] * 899), X.reshape(2, 4))


def test_bad_configs_are_refused():
    with pytest.raises(ValueError, match="configs is empty"):
        pk.autotune([])
    with pytest.raises(TypeError, match="reference must be a function"):
        pk.autotune([9, 5], reference=2 * X)
    with pytest.raises(TypeError, match="must be a list"):
        pk.autotune({"block": [64, 128]})
    with pytest.raises(TypeError, match="Use plain data"):
        pk.autotune([{"step": lambda x: x}])
    with pytest.raises(ValueError, match="does not divide"):
        pk.autotune([{"illegal": True}])(scale)(X)
