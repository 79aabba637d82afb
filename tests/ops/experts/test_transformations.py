"""The layer under JAX's transformations, and on meshes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import pallas_kernels as pk
from pallas_kernels.dispatch.recording import record
from pallas_kernels.ops.experts.peers import PEERS
from pallas_kernels.ops.experts.workload import Experts
from tests.support.comparing import assert_close
from tests.support.experts import NAMES, arguments, converted, gradients_of, layer
from tests.support.meshes import collectives, cpu_mesh
from tests.support.programs import kernel_calls
from tests.support.rules import clipping_in_training, clipping_its_gradient, rounding

pytestmark = pytest.mark.usefixtures("on_the_cpu")

GIVEN = arguments((2, 8), 2, 8, 8, 16, "float32", biases=True)
PARAMETERS = NAMES[3:]
BOTH_WAYS = pytest.mark.parametrize("implementation", [None, pytest.param("xla", marks=pytest.mark.slow)])


def plain(**named):
    return layer(GIVEN).plain(*(named[name] for name in NAMES))


@functools.cache
def expected():
    return gradients_of(plain, GIVEN)


@pytest.mark.quick
@BOTH_WAYS
def test_expert_parallelism_in_shard_map_on_eight_devices(implementation):
    mesh = jax.make_mesh((8,), ("experts",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    specs = {name: P("experts") if name in PARAMETERS else P() for name in NAMES}

    @jax.shard_map(mesh=mesh, in_specs=(specs,), out_specs=P())
    def run(own):
        first = jax.lax.axis_index("experts") * len(own["w_gate"])
        return jax.lax.psum(
            pk.expert_mlp(**own, group_offset=first, implementation=implementation), "experts"
        )

    assert_close(gradients_of(lambda **named: run(named), GIVEN), expected())


def placed(mesh, named, tokens, matrices):
    e, d, f = matrices
    specs = dict.fromkeys(NAMES[:3], P(tokens)) | {
        "w_gate": P(e, d, f),
        "w_up": P(e, d, f),
        "w_down": P(e, f, d),
    }
    specs |= {"b_gate": P(e, f), "b_up": P(e, f), "b_down": P(e)}
    return {name: jax.device_put(x, jax.NamedSharding(mesh, specs[name])) for name, x in named.items()}


@pytest.mark.parametrize(
    ("kind", "tokens", "matrices", "gathers", "implementation"),
    [
        ("explicit", "data", ("model", None, None), False, None),
        pytest.param("explicit", "data", (None, None, "model"), False, None, marks=pytest.mark.slow),
        pytest.param("explicit", "data", ("model", None, None), False, "xla", marks=pytest.mark.slow),
        pytest.param("explicit", "data", (None, None, None), False, None, marks=pytest.mark.slow),
        pytest.param("explicit", "data", ("data", None, "model"), True, None, marks=pytest.mark.slow),
        pytest.param("explicit", "data", (None, "model", "data"), True, None, marks=pytest.mark.slow),
        ("automatic", "data", ("model", None, None), False, None),
        pytest.param("automatic", "data", (None, None, "model"), False, None, marks=pytest.mark.slow),
        pytest.param("automatic", "data", ("data", "model", None), True, None, marks=pytest.mark.slow),
        pytest.param("automatic", "data", ("model", None, None), True, "xla", marks=pytest.mark.slow),
        pytest.param("mixed", "data", ("model", None, None), False, None, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_meshes(kind, tokens, matrices, gathers, implementation):
    mesh, run = cpu_mesh(kind), functools.partial(pk.expert_mlp, implementation=implementation)
    named = placed(mesh, GIVEN, tokens, matrices)
    with jax.set_mesh(mesh):
        got = gradients_of(run, named)
        assert gathers or "all-gather" not in collectives(jax.jit(run).lower(**named).compile())
    assert_close(got, expected())
    assert kind == "automatic" or got[0].sharding.spec[0] == tokens


WITH_CALLS = {
    "custom_jvp": lambda slope, y: jax.nn.softplus(slope * y),
    "custom_vjp": lambda slope, y: slope * clipping_its_gradient(slope * y),
    "cond": lambda slope, y: jax.lax.cond(slope > 1, jnp.sin, jnp.cos, slope * y),
    "remat": lambda slope, y: jax.checkpoint(jnp.tanh)(slope * y),
}


@BOTH_WAYS
@pytest.mark.parametrize("kind", ["explicit", pytest.param("automatic", marks=pytest.mark.slow), "manual"])
@pytest.mark.parametrize(
    "call", [pytest.param(x, marks=[pytest.mark.slow] * (x != "custom_jvp")) for x in WITH_CALLS]
)
def test_an_activation_with_calls_and_a_learned_slope_trains_on_a_mesh(call, kind, implementation):
    def loss(tokens, slope):
        activation, matrices = functools.partial(WITH_CALLS[call], slope), [GIVEN[x] for x in PARAMETERS[:3]]
        return pk.expert_mlp(*tokens, *matrices, activation=activation, implementation=implementation).sum()

    def summed(tokens, slope):
        return jax.lax.psum(loss(tokens, slope), "data")

    def gradients(loss, tokens, slope):
        return jax.jit(jax.grad(lambda x, slope: loss((x, *tokens[1:]), slope), (0, 1)))(tokens[0], slope)

    tokens, slope = tuple(GIVEN[name] for name in NAMES[:3]), jnp.float32(1.5)
    with jax.set_mesh(cpu_mesh("automatic" if kind == "manual" else kind)):
        split = jax.shard_map(summed, in_specs=(P("data"), P()), out_specs=P()) if kind == "manual" else loss
        got = gradients(split, jax.device_put(tokens, P("data")), jax.device_put(slope, P()))
    assert_close(got, gradients(loss, tokens, slope), 1e-5)


def normalized(scale, y):
    return scale[None] * y * jax.lax.rsqrt((y * y).mean(-1, keepdims=True) + 1e-6)


@BOTH_WAYS
@pytest.mark.parametrize("kind", ["explicit", pytest.param("mixed", marks=pytest.mark.slow)])
def test_a_gate_that_no_kernel_takes_may_close_over_learned_arrays_on_a_mesh(kind, implementation):
    def run(scale, named):
        activation = functools.partial(normalized, scale)
        return pk.expert_mlp(**named, activation=activation, implementation=implementation)

    def gradients(scale, named):
        def loss(scale, floats):
            return (run(scale, named | floats) ** 2).sum()

        floats = {name: x for name, x in named.items() if name != "experts"}
        return jax.jit(jax.value_and_grad(loss, (0, 1)))(scale, floats)

    mesh, scale = cpu_mesh(kind), np.linspace(0.5, 1.5, 16, dtype="float32")
    with jax.set_mesh(mesh):
        sharded = jax.device_put(scale, P()), placed(mesh, GIVEN, "data", ("model", None, None))
        got = gradients(*sharded)
        assert kind == "mixed" or "all-gather" not in collectives(jax.jit(run).lower(*sharded).compile())
    assert_close(got, gradients(scale, GIVEN), 1e-5)


DOUBLE = jnp.float32([2])
doubling = jax.custom_vjp(lambda x: x * DOUBLE[0])
doubling.defvjp(lambda x: (2 * x, None), lambda _, d_out: (2 * d_out,))
UNUSUAL = {
    "a straight-through estimator": lambda y: rounding(y) * y,
    "a rule that clips": lambda y: clipping_its_gradient(y) ** 2,
    "a rule's closure": lambda y: jnp.sin(doubling(y)),
    "a loop of scalars": lambda y: y * jax.lax.fori_loop(0, 2, lambda _, x: 1.1 * x, 1.0),
    "a call without results": lambda y: jax.checkpoint(lambda _: None)(y) or jnp.sin(y),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", UNUSUAL)
def test_a_mesh_changes_no_second_derivative_of_an_activation(name):
    def loss(x):
        given = (GIVEN[each] for each in NAMES[1:6])
        return (pk.expert_mlp(x, *given, activation=UNUSUAL[name], implementation="xla") ** 2).sum()

    second = jax.jit(jax.grad(lambda x: (jax.grad(loss)(x) ** 2).sum()))
    with jax.set_mesh(cpu_mesh("explicit")):
        got = second(jax.device_put(GIVEN["x"], P("data")))
    assert_close(got, second(GIVEN["x"]), 1e-5)


@pytest.mark.slow
def test_training_on_an_automatic_mesh_sees_the_value_that_a_rule_returns():
    def loss(x):
        given = (GIVEN[each] for each in NAMES[1:6])
        return (pk.expert_mlp(x, *given, activation=clipping_in_training) ** 2).sum()

    with jax.set_mesh(cpu_mesh("automatic")):
        got = jax.jit(jax.value_and_grad(loss))(jax.device_put(GIVEN["x"], P("data")))
    assert_close(got, jax.jit(jax.value_and_grad(loss))(GIVEN["x"]), 1e-5)


def test_a_rule_on_a_learned_scalar_sees_its_whole_cotangent():
    def d_slope(multiply):
        def loss(slope):
            return multiply(lambda y: clipping_its_gradient(slope) * y * y).sum()

        return jax.jit(jax.grad(loss))(1.5)

    x, w = GIVEN["x"], GIVEN["w_gate"][0]

    def split(activation):
        def share(x):
            return pk.matmul(x, w, activation=activation)

        return jax.shard_map(share, mesh=cpu_mesh("automatic"), in_specs=P("data"), out_specs=P("data"))(x)

    assert d_slope(split) == d_slope(lambda activation: activation(x @ w)) == np.float32(0.1)


@pytest.mark.slow
@pytest.mark.parametrize("block", [(1, 4, 4), (8, 8, 8), (3, 6, 6)], ids=str)
@pytest.mark.parametrize("kind", ["explicit", "automatic"])
def test_quantized_experts_are_split_only_between_blocks(kind, block):
    named = converted(GIVEN, lambda w: pk.quantize(w, "int8", block))
    mesh = cpu_mesh(kind)
    sharded = placed(mesh, GIVEN, None, ("data", None, "model"))
    for name in ("w_gate", "w_up", "w_down"):
        q, scales = named[name], jax.NamedSharding(mesh, P())
        values = jax.device_put(q.values, sharded[name].sharding)
        sharded[name] = pk.Quantized(values, jax.device_put(q.scale, scales), block)
    assert_close(gradients_of(pk.expert_mlp, sharded), gradients_of(pk.expert_mlp, named))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["explicit", "automatic"])
def test_each_device_multiplies_its_own_share_and_a_gates_scalar_gets_the_whole_gradient(kind):
    def loss(slope, named):
        return jax.checkpoint(functools.partial(pk.expert_mlp, activation=lambda g: jnp.tanh(slope * g)))(
            **named
        ).sum()

    named = placed(cpu_mesh(kind), GIVEN, "data", ("model", None, None))
    assert_close(jax.jit(jax.grad(loss))(0.5, named), jax.jit(jax.grad(loss))(0.5, GIVEN))
    assert {(x.problem.m, x.problem.groups) for x in record(loss, 0.5, named)} == {(16, 2)}


@BOTH_WAYS
@pytest.mark.parametrize("is_sharded", [False, True])
def test_vmap_routes_each_batch_apart(is_sharded, implementation):
    def run(x, experts, weights, **shared):
        own = functools.partial(pk.expert_mlp, **shared, implementation=implementation)
        return jax.vmap(own)(x, experts, weights)

    mesh = cpu_mesh("explicit") if is_sharded else None
    with jax.set_mesh(mesh):
        got = gradients_of(run, placed(mesh, GIVEN, "data", ("model", None, None)) if mesh else GIVEN)
    assert_close(got, expected())


@BOTH_WAYS
def test_scan_over_checkpointed_layers(implementation):
    def run(x, **others):
        @functools.partial(jax.checkpoint, policy=pk.checkpoint_policy(matmul=True))
        def step(x, own):
            return pk.expert_mlp(x, **own, implementation=implementation), None

        return jax.lax.scan(step, x, jax.tree.map(lambda each: each[None], others))[0]

    assert_close(gradients_of(run, GIVEN), expected())


@pytest.mark.parametrize(("keeps", "forward"), [(False, 4), (True, 2)])
def test_the_checkpoint_policy_spares_both_products(keeps, forward):
    def loss(x):
        return jnp.sin(pk.expert_mlp(**GIVEN | {"x": x})).sum()

    saving = jax.checkpoint(loss, policy=pk.checkpoint_policy(matmul=keeps))
    assert kernel_calls(jax.value_and_grad(saving), GIVEN["x"])["matmul.forward"] == forward


def test_it_keeps_under_half_as_much_as_the_composed_layer_between_the_passes():
    call = Experts(tokens=16384, width=2048, hidden=768, experts=128, top_k=8, backward=True)
    inputs = call.abstract_inputs()

    def kept_bytes(run):
        program = jax.make_jaxpr(lambda inputs: jax.vjp(functools.partial(run, call), inputs)[1])(
            inputs
        ).jaxpr
        kept = [x.aval for x in set(program.outvars) - set(program.invars)]
        return sum(x.size * x.dtype.itemsize for x in kept)

    with jax.numpy_dtype_promotion("standard"):
        ours, composed = kept_bytes(Experts.forward), kept_bytes(PEERS["ours-composed"].forward)
    assert 0 < ours < composed / 2


def test_forward_mode_needs_xla():
    def tangent(run):
        own = {name: x for name, x in GIVEN.items() if name != "experts"}
        return jax.jit(lambda own: jax.jvp(lambda own: run(**GIVEN | own), (own,), (own,)))(own)

    assert_close(tangent(functools.partial(pk.expert_mlp, implementation="xla")), tangent(plain))
    with pytest.raises(TypeError, match="implementation='xla'"):
        tangent(pk.expert_mlp)


@pytest.mark.slow
def test_gradients_of_gradients():
    def second(run):
        def first(**named):
            return jax.grad(lambda x: (run(**named | {"x": x}) ** 2).sum())(named["x"])

        return gradients_of(first, GIVEN)

    assert_close(second(pk.expert_mlp), second(plain))


@pytest.mark.slow
def test_an_export_may_leave_the_token_count_open():
    specs = jax.export.symbolic_args_specs([GIVEN[name] for name in NAMES[:3]], "b, t, _")
    shared = {name: GIVEN[name] for name in PARAMETERS}
    exported = jax.export.export(jax.jit(functools.partial(pk.expert_mlp, **shared)))(*specs)
    np.testing.assert_allclose(exported.call(*(GIVEN[x] for x in NAMES[:3])), expected()[0], atol=1e-4)
