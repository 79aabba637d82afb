"""`expert_mlp`'s arguments, and what its backward pass keeps and does."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.core.problem import bytes_of
from pallas_kernels.dispatch.recording import record
from tests.support.comparing import assert_close
from tests.support.experts import NAMES, arguments, converted, gradients_of, layer
from tests.support.products import clamped_gate, normal
from tests.support.programs import kernel_calls

pytestmark = pytest.mark.usefixtures("on_the_cpu")

SMALL = functools.partial(arguments, (6,), 2, 3, 8, 4, "float32", biases=True)
BOTH_WAYS = pytest.mark.parametrize("implementation", [None, pytest.param("xla", marks=pytest.mark.slow)])


def plain(named):
    return lambda **changed: layer(named).plain(*((named | changed)[name] for name in NAMES))


@pytest.mark.quick
@BOTH_WAYS
def test_a_choice_outside_the_experts_adds_nothing_whatever_its_weight(implementation):
    experts = np.array([[0, -1], [3, 2], [-7, 2**31 - 1], [1, 1], [-(2**31), 0], [2, 0]], np.int32)
    named = SMALL(experts=experts)
    is_served = (experts >= 0) & (experts < 3)
    poisoned = named | {"weights": np.where(is_served, named["weights"], np.float32(np.nan))}
    got = gradients_of(functools.partial(pk.expert_mlp, implementation=implementation), poisoned)
    assert_close(got, gradients_of(plain(named), named))
    assert not got[0][2].any() and not got[1]["weights"][~is_served].any()


@pytest.mark.parametrize(("dtype", "outside"), [("uint8", 255), ("int8", -128), ("int64", 2**32 + 1)])
def test_choices_may_be_any_integers(dtype, outside):
    named = SMALL()
    experts = named["experts"].astype(dtype)
    experts[0, 0], named["experts"][0, 0] = outside, -1
    with jax.enable_x64():
        got = jax.jit(pk.expert_mlp)(**named | {"experts": experts})
    assert_close(got, jax.jit(plain(named))())


def test_a_traced_offset_does_not_wrap_round_to_an_expert():
    named = SMALL()
    named["experts"] = named["experts"].astype(np.int64)
    named["experts"][0] = 2**40
    with jax.enable_x64():
        run = jax.jit(lambda offset: pk.expert_mlp(**named, group_offset=offset))
        assert run(0).any() and not run(2**32).any() and not run(-(2**32)).any()


@pytest.mark.parametrize("sizes", [((0,), 2), ((3, 0), 2), ((), 2), ((4,), 0)], ids=str)
def test_empty_sides_and_a_single_token(sizes):
    tokens, k = sizes
    named = arguments(tokens, 2, 3, 8, 4, "float32")
    named |= {name: named[name][..., :k] for name in ("experts", "weights")}
    out = jax.jit(pk.expert_mlp)(**named)
    assert_close(out, jax.jit(plain(named))() if named["experts"].size else np.zeros_like(named["x"]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["x", "weights", "w_up", "w_down", "b_gate", "b_down"])
def test_each_argument_can_be_trained_alone(name):
    named = SMALL()
    assert_close(gradients_of(pk.expert_mlp, named, [name]), gradients_of(plain(named), named, [name]))


def test_many_choices_are_sorted_as_few_are():
    named = arguments((600,), 2, 3, 8, 4, "float32")
    named["experts"][::7, 0] = -1
    assert_close(gradients_of(pk.expert_mlp, named), gradients_of(plain(named), named))


def test_frozen_experts_cost_no_product():
    named = SMALL()
    calls = kernel_calls(jax.grad(lambda x: pk.expert_mlp(**named | {"x": x}).sum()), named["x"])
    assert calls == {"matmul.forward": 2, "matmul.lhs_gradient": 3}


@BOTH_WAYS
def test_a_gates_scalars_are_trained_even_if_it_is_singular_at_zero(implementation):
    named = SMALL(b_gate=None, b_up=None)
    named["experts"][0] = -1

    def gradient(run):
        def loss(c):
            product = layer(named, gate_fn=lambda g, u: u * jnp.log(c * g * g))
            return getattr(product, run)(*product.arguments, **options.get(run, {})).sum()

        return jax.jit(jax.grad(loss))(0.5)

    options = {"ours": {"implementation": implementation}}
    assert_close(gradient("ours"), gradient("plain"))


@BOTH_WAYS
def test_the_backward_pass_keeps_only_the_gates_inputs_and_adds_by_no_scatter(implementation):
    tokens, k, f = 300, 4, 24
    named = arguments((tokens,), k, 8, 32, f, biases=True)
    trained = {name: x for name, x in named.items() if name != "experts"}

    def run(trained):
        return pk.expert_mlp(**named | trained, gate_fn=clamped_gate, implementation=implementation)

    kept = jax.tree.leaves(jax.eval_shape(lambda trained: jax.vjp(run, trained)[1], trained))
    routing = 4 * 4 * tokens * k
    assert sum(map(bytes_of, kept)) <= sum(map(bytes_of, named.values())) + 2 * tokens * k * f * 2 + routing
    program = jax.jit(jax.grad(lambda trained: run(trained).sum())).lower(trained).as_text()
    scatters = re.findall(r'"stablehlo.scatter".*?stablehlo.return', program, re.DOTALL)
    assert scatters and not any("stablehlo.add" in each for each in scatters)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("bfloat16", 2e-2), pytest.param("float8_e4m3fn", 0.15, marks=pytest.mark.slow)]
)
def test_a_compute_dtype_rounds_inside_and_keeps_the_gradients_dtypes(dtype, tolerance):
    named = arguments((40,), 2, 3, 136, 16, "float32", biases=True)
    run = functools.partial(pk.expert_mlp, compute_dtype=dtype)
    got, exact = gradients_of(run, named), gradients_of(plain(named), named)
    assert_close(got, exact, tolerance)
    assert np.abs(got[0] - exact[0]).max() > tolerance / 20 * np.abs(exact[0]).max()
    choices = record(lambda named: gradients_of(run, named), named)
    factors = {each.problem.inputs["rhs"].dtype.name for each in choices if each.problem.m > 2}
    assert factors == {dtype}


def test_tokens_and_matrices_promote_but_weights_and_biases_do_not():
    named = arguments(biases=True, b_gate=normal((4, 16), "float32"))
    assert jax.eval_shape(lambda: pk.expert_mlp(**named)).dtype == jnp.bfloat16
    wide = converted(named, np.float32)
    assert jax.eval_shape(lambda: pk.expert_mlp(**wide)).dtype == jnp.float32
    assert jax.eval_shape(lambda: pk.expert_mlp(**wide, compute_dtype="bfloat16")).dtype == jnp.float32


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"experts": np.zeros((5, 2), np.int32)}, ValueError, r"experts \[..., k\], but they are \(6, 8\)"),
        ({"experts": np.zeros((6, 2), np.float32)}, TypeError, "experts must be integers"),
        ({"weights": np.zeros((6, 1), np.float32)}, ValueError, "must have that of experts"),
        ({"weights": np.zeros((6, 2), np.int32)}, TypeError, "weights must be floats"),
        ({"x": np.zeros((6, 4), np.float32)}, ValueError, "with x's d of 4"),
        ({"x": pk.Quantized(np.zeros((6, 8), np.int8), 1.0, (6, 8))}, TypeError, "x cannot be Quantized"),
        ({"w_up": np.zeros((3, 8, 5), np.float32)}, ValueError, "They must be alike"),
        ({"w_down": np.zeros((3, 8, 4), np.float32)}, ValueError, r"must be \[e, f, d\] = \(3, 4, 8\)"),
        ({"w_down": np.zeros((3, 4, 8), np.int8)}, TypeError, "Wrap quantized values"),
        ({"w_down": None}, TypeError, "w_down must be an array"),
        ({"b_down": np.zeros(8, np.float32)}, ValueError, r"b_down has shape \(8,\)"),
        ({"w_up": None}, ValueError, "b_up needs w_up"),
        ({"w_up": None, "gate_fn": jnp.add}, ValueError, "gate_fn needs w_up"),
        ({"gate_fn": jnp.add, "activation": jnp.tanh}, ValueError, "takes no activation"),
        ({"gate_fn": lambda g, u: g[:, :2]}, ValueError, "gate_fn must keep"),
        ({"group_offset": -1}, ValueError, "must not be negative"),
        ({"group_offset": np.arange(2)}, TypeError, "one integer"),
        ({"group_offset": None}, TypeError, "group_offset must be one integer, not None"),
        ({"gate_fn": jax.nn.gelu}, TypeError, "Pass it as activation"),
        ({"compute_dtype": "int8"}, TypeError, "compute_dtype must be"),
        ({"preferred_element_type": "int32"}, TypeError, "preferred_element_type must be floats"),
        ({"implementation": "fast"}, ValueError, "is unknown"),
        ({"config": {"backward": {}}}, ValueError, "backward"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: pk.expert_mlp(**SMALL() | changes))
