"""What the public products mean, on the implementations that need no interpreter."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_kernels as pk
from pallas_kernels.core.chip import CPU
from pallas_kernels.dispatch import checks
from pallas_kernels.dispatch.recording import record
from tests.support import offline, products
from tests.support.comparing import assert_close
from tests.support.products import assert_accurate, normal

both_routes = pytest.mark.parametrize("implementation", [None, "xla"])
f32 = functools.partial(normal, dtype=np.float32)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((1, 64), (64, 33)), ((2, 4), (4, 8)), ((33, 1), (1, 5)), ((4, 0), (0, 4)), ((0, 8), (8, 8)),
        ((8,), (8, 3)), ((3, 8), (8,)), ((8,), (8,)), ((8,), (2, 8, 3)),
        ((2, 3, 8), (8, 5)), ((3, 8), (2, 8, 5)), ((2, 1, 3, 8), (1, 4, 8, 5)), ((2, 4, 3, 8), (4, 8, 5)),
    ],
    ids=str,
)  # fmt: skip
def test_every_rank_of_jnp_matmul(a, b):
    assert_accurate(products.matmul(normal(a), normal(b, seed=1)), gradients=True)


@pytest.mark.parametrize(
    ("lhs", "rhs", "numbers"),
    [
        ((2, 5, 8), (8, 3, 4), (((2,), (0,)), ((), ()))),
        ((2, 5, 3, 4), (3, 4, 8), (((2, 3), (0, 1)), ((), ()))),
        ((2, 5, 3, 4), (4, 8, 3), (((3, 2), (0, 2)), ((), ()))),
        ((2, 5, 3, 4), (2, 6, 3, 4), (((3,), (3,)), ((0, 2), (0, 2)))),
        ((5, 8), (3, 8, 4), (((1,), (1,)), ((), ()))),
        ((8, 5), (6, 8), (((0,), (1,)), ((), ()))),
        ((5,), (3,), (((), ()), ((), ()))),
        ((4, 2), (4, 2), (((0,), (0,)), ((1,), (1,)))),
        ((), (3,), (((), ()), ((), ()))),
    ],
    ids=str,
)
@both_routes
def test_every_form_of_dot_general(lhs, rhs, numbers, implementation):
    product = products.dot_general(normal(lhs), normal(rhs, seed=1), numbers)
    assert_accurate(product, gradients=True, implementation=implementation)


@pytest.mark.parametrize(
    ("a", "b", "wanted"),
    [
        ("bfloat16", "float32", None), ("bfloat16", "float16", None), ("int8", "int8", "int32"),
        ("int32", "float32", None), ("bool", "bool", None), ("complex64", "float32", None),
        ("bfloat16", "bfloat16", "float32"), ("float8_e4m3fn", "float8_e5m2", "float32"),
        ("float32", "float32", "bfloat16"),
    ],
)  # fmt: skip
def test_dtypes_follow_lax(a, b, wanted):
    lhs, rhs = (np.round(f32(shape)).astype(jnp.dtype(x)) for shape, x in (((5, 8), a), ((8, 3), b)))
    numbers = (((1,), (0,)), ((), ()))
    with jax.numpy_dtype_promotion("standard"):
        want = lax.dot_general(lhs, rhs, numbers, preferred_element_type=wanted)
        got = pk.dot_general(lhs, rhs, numbers, preferred_element_type=wanted)
    np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize(
    ("value", "dtype", "wanted"),
    [(2**17, "float16", "float32"), (257, "bfloat16", "float32"), (2**17, "float16", "bfloat16")],
)
@both_routes
def test_integers_are_not_rounded_to_the_other_operand(value, dtype, wanted, implementation):
    a, b = np.int32([[value, -256]]), jnp.ones((2, 1), dtype)
    with jax.numpy_dtype_promotion("standard"):
        got = pk.matmul(a, b, preferred_element_type=wanted, implementation=implementation)
    np.testing.assert_array_equal(got, jnp.full((1, 1), value - 256.0, wanted), strict=True)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (np.float64(3), np.complex64(1 + 2j)),
        (jnp.dtype("float8_e4m3fn").type(3), np.complex64(1 + 2j)),
        (np.int8(3), np.uint8(5)),
    ],
    ids=lambda x: x.dtype.name,
)
def test_operands_that_lax_promotes_in_its_own_way(a, b):
    operands = np.full((1, 1), a), np.full((1, 1), b), (((1,), (0,)), ((), ()))
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        np.testing.assert_array_equal(pk.dot_general(*operands), lax.dot_general(*operands), strict=True)


def test_float64_stays_float64():
    a, b = normal((5, 64), np.float64), normal((64, 3), np.float64)
    with jax.enable_x64():
        np.testing.assert_allclose(pk.matmul(a, b, activation=jnp.tanh), np.tanh(a @ b), rtol=1e-12)


@pytest.mark.quick
@pytest.mark.parametrize("bias", [(12,), (), (5, 1), (2, 1, 12)], ids=str)
@both_routes
def test_whole_epilogue(bias, implementation):
    a, b, residual = normal((2, 5, 16)), normal((16, 12), scale=0.25), normal((5, 12), seed=3)
    product = products.matmul(a, b, f32(bias), residual, jax.nn.gelu)
    assert_accurate(product, gradients=True, implementation=implementation)


@pytest.mark.parametrize(
    "activation",
    [
        jax.nn.softmax,
        lambda x: x - x.mean(),
        lambda x: x / x.size,
        lambda x: x * np.arange(6, dtype="f")[None],
        jnp.flip,
        lambda x: jnp.roll(x, 1),
        lambda x: jnp.cumsum(x).reshape(x.shape),
        lambda x: x + lax.iota("float32", x.size).reshape(x.shape),
        lambda x: jnp.tanh(x) ** x.ndim,
        lambda x: lax.select(x > 0, x, jnp.full_like(x, x.size)),
        lambda x: x * {2: 0.5}[x.ndim],
    ],
)
def test_activation_that_is_not_elementwise_sees_the_whole_result(activation):
    a, b, residual = f32((5, 8)), f32((8, 6)), f32((5, 6))
    want = activation(jnp.matmul(a, b, precision="highest")) + residual
    got = pk.matmul(a, b, activation=activation, residual=residual, precision="highest")
    np.testing.assert_allclose(got, want, atol=1e-5)


def test_the_usual_activations_are_fused():
    names = "celu elu gelu hard_silu hard_tanh leaky_relu log_sigmoid mish relu relu6 selu silu softplus"
    others = [functools.partial(jax.nn.gelu, approximate=False), lambda x: jnp.where(x > 0, x**2, 0)]
    for activation in [*(getattr(jax.nn, name) for name in names.split()), *others]:
        (choice,) = record(functools.partial(pk.matmul, activation=activation), A, B)
        assert choice.problem.activation is not None, activation


def test_a_custom_gradient_that_is_not_elementwise_sees_the_whole_cotangent():
    a, b = f32((5, 8)), f32((8, 6))
    normalized = jax.custom_vjp(lambda x: x)
    normalized.defvjp(lambda x: (x, None), lambda _, g: (g / jnp.sqrt((g * g).sum()),))
    with jax.default_matmul_precision("highest"):
        got = jax.grad(lambda a: pk.matmul(a, b, activation=normalized).sum())(a)
    np.testing.assert_allclose(got, np.ones((5, 6)) @ b.T / np.sqrt(30), atol=1e-5)


def test_activation_keeps_its_own_derivative_and_its_closure_gets_one():
    a, b = f32((5, 8)), f32((8, 6))

    @jax.custom_jvp
    def rounded(x):
        return jnp.round(x)

    rounded.defjvp(lambda primals, tangents: (rounded(*primals), tangents[0]))

    def loss(multiply, a, beta):
        return multiply(a, lambda x: rounded(x) * jax.nn.sigmoid(beta * x)).sum()

    with jax.default_matmul_precision("highest"):
        got = jax.grad(loss, (1, 2))(lambda a, f: pk.matmul(a, b, activation=f), a, 0.7)
        want = jax.grad(loss, (1, 2))(lambda a, f: f(a @ b), a, 0.7)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), got, want)


def test_second_derivatives_and_forward_mode():
    a, b = f32((5, 8), scale=0.3), f32((8, 6))

    def curvature(multiply):
        slope = jax.grad(lambda a: multiply(a).sum())
        return jax.jit(jax.grad(lambda a: (slope(a) ** 2).sum()))(a)

    ours = functools.partial(pk.matmul, b=b, activation=jnp.tanh, precision="highest")
    plain = lambda a: jnp.tanh(jnp.matmul(a, b, precision="highest"))  # noqa: E731
    np.testing.assert_allclose(curvature(ours), curvature(plain), atol=1e-4)
    got = jax.jvp(functools.partial(ours, implementation="xla"), (a,), (a,))
    np.testing.assert_allclose(got, jax.jvp(plain, (a,), (a,)), atol=1e-5)


@pytest.mark.parametrize("sizes", [[3, 0, 9, 8], [0, 0, 20, 0], [2, 5, 0, 1], [0, 0, 0, 0]], ids=str)
@both_routes
def test_ragged(sizes, implementation):
    product = products.ragged(normal((20, 8)), normal((4, 8, 6)), sizes)
    assert_accurate(product, gradients=True, implementation=implementation)


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_shares_of_the_groups_add_up_to_the_whole(implementation):
    lhs, rhs, sizes = normal((20, 8), "float32"), normal((4, 8, 6), "float32"), np.array([3, 7, 0, 6])

    def share(held, offset):
        return pk.ragged_dot(lhs, held, sizes, group_offset=offset, implementation=implementation)

    shares = jax.jit(jax.vmap(share))(rhs.reshape(2, 2, 8, 6), np.array([[0], [2]]))
    np.testing.assert_allclose(shares.sum(0), jax.lax.ragged_dot(lhs, rhs, sizes), atol=1e-5)
    assert not shares[0, 10:].any() and not shares[1, :10].any()
    assert not jax.jit(share)(rhs, 9).any()


def test_a_gate_may_close_over_a_scalar_or_need_whole_rows():
    x, w = normal((5, 8), "float32"), normal((2, 8, 6), "float32")

    def ours(x, w_gate, w_up, gate_fn):
        return pk.gated_matmul(x, w_gate, w_up, gate_fn=gate_fn)

    def gradients(multiply, gate):
        loss = lambda x, w, c: (multiply(x, *w, lambda g, u: gate(g, u, c)) ** 2).sum()  # noqa: E731
        return jax.jit(jax.grad(loss, (0, 1, 2)))(x, w, 0.7)

    for gate in (lambda g, u, c: jnp.minimum(g, c) * (u + c), lambda g, u, c: jax.nn.softmax(c * g) + u):
        wanted = gradients(lambda x, w_gate, w_up, gate_fn: gate_fn(x @ w_gate, x @ w_up), gate)
        assert_close(gradients(ours, gate), wanted)


def test_ragged_sizes_out_of_range_are_cut():
    lhs, rhs = normal((20, 8)), normal((4, 8, 6))
    got = pk.ragged_dot(lhs, rhs, np.array([-3, 12, 2**31 - 1, 5]))
    np.testing.assert_array_equal(got, pk.ragged_dot(lhs, rhs, np.array([0, 12, 8, 0])))


@pytest.mark.parametrize("in_axes", [(0, None, None), (None, 0, None), (None, None, 0), (1, 2, 0)], ids=str)
def test_vmap(in_axes):
    shapes = [(5, 8), (8, 6), (6,)]
    arguments = [f32(s if i is None else (*s[:i], 3, *s[i:])) for s, i in zip(shapes, in_axes, strict=True)]

    def mapped(layer):
        value_and_grad = jax.value_and_grad(lambda *xs: (layer(*xs) ** 2).sum(), (0, 1, 2))
        with jax.default_matmul_precision("highest"):
            return jax.jit(jax.vmap(value_and_grad, in_axes))(*arguments)

    got = mapped(lambda a, b, bias: pk.matmul(a, b, bias=bias, activation=jnp.tanh))
    want = mapped(lambda a, b, bias: jnp.tanh(a @ b + bias[None]))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), got, want)


def test_vmap_over_vectors_is_one_tall_product():
    (choice,) = record(jax.vmap(pk.matmul, (0, None)), normal((40, 8)), normal((8, 6)))
    assert (choice.problem.batch, choice.problem.m) == (1, 40)


@pytest.mark.parametrize(
    ("a_spec", "b_spec", "out_spec"),
    [
        (("d", "m", None), (None, None), None),
        (("d", None, None), (None, "m"), None),
        (("d", None, "m"), ("m", None), ("d", None, None)),
    ],
    ids=["sequence", "column", "row"],
)
@both_routes
def test_explicit_sharding_gathers_nothing(a_spec, b_spec, out_spec, implementation):
    mesh = jax.make_mesh((2, 2), ("d", "m"), devices=jax.devices("cpu")[:4])
    a, b, numbers = f32((2, 4, 8)), f32((8, 6)), (((2,), (0,)), ((), ()))

    def run(dot_general, **options):
        def loss(a, b):
            y = dot_general(a, b, numbers, out_sharding=out_spec and jax.P(*out_spec), **options)
            return (y**2).sum(), y

        with jax.set_mesh(mesh):
            arguments = jax.device_put(a, jax.P(*a_spec)), jax.device_put(b, jax.P(*b_spec))
            compiled = jax.jit(jax.grad(loss, (0, 1), has_aux=True)).lower(*arguments).compile()
            return jax.tree.leaves(compiled(*arguments)), compiled.as_text()

    (got, text), (want, _) = run(pk.dot_general, implementation=implementation), run(lax.dot_general)
    assert "all-gather" not in text
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
        assert ours.sharding.is_equivalent_to(theirs.sharding, ours.ndim)


@both_routes
@pytest.mark.parametrize("is_manual", [False, True])
@pytest.mark.parametrize("activation", [jax.nn.gelu, jax.nn.softplus, jax.nn.hard_swish])
def test_activations_with_calls_and_constants_train_on_a_mesh(activation, is_manual, implementation):
    mesh = jax.make_mesh((2,), ("d",), devices=jax.devices("cpu")[:2])
    a, b = f32((4, 8)), f32((8, 6))

    def layer(a):
        return pk.gated_matmul(a, b, b, activation=activation, implementation=implementation)

    with jax.set_mesh(mesh):
        split = jax.shard_map(layer, out_specs=jax.P("d")) if is_manual else layer
        got = jax.jit(jax.grad(lambda a: (split(a) ** 2).sum()))(jax.device_put(a, jax.P("d")))
    want = jax.grad(lambda a: ((activation(a @ b) * (a @ b)) ** 2).sum())(a)
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("options", [{"preferred_element_type": jnp.float32}, {"precision": "highest"}])
def test_few_terms_of_quantized_weights_are_not_rounded_where_that_would_show(options):
    x, w = jnp.asarray(f32((32, 64)), jnp.bfloat16), pk.quantize(f32((64, 256)), "int8", (None, 1))
    got, want = pk.matmul(x, w, **options), np.float64(x) @ np.float64(w.dequantize(jnp.float32))
    np.testing.assert_allclose(np.float64(got), want, rtol=float(jnp.finfo(got.dtype).eps) / 2, atol=2e-5)


@both_routes
def test_shard_map_sums_the_gradient_of_shared_weights(implementation):
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
    a, b = f32((4, 8)), f32((8, 6))

    def layer(a, b, gain):
        return pk.matmul(a, b, activation=lambda x: jax.nn.relu6(gain * x), implementation=implementation)

    split = jax.shard_map(layer, mesh=mesh, in_specs=(jax.P("d"), jax.P(), jax.P()), out_specs=jax.P("d"))
    got = jax.jit(jax.grad(lambda *shared: split(a, *shared).sum(), (0, 1)))(b, np.float32(2))
    want = jax.grad(lambda b, gain: jax.nn.relu6(gain * (a @ b)).sum(), (0, 1))(b, np.float32(2))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), got, want)


@pytest.mark.parametrize(("keeps", "forward_calls"), [(False, 2), (True, 1)])
def test_checkpoint_policy_keeps_the_product(keeps, forward_calls):
    def loss(a, b):
        return (pk.matmul(a, b, activation=jax.nn.gelu) ** 2).sum()

    kept = jax.checkpoint(loss, policy=pk.checkpoint_policy(matmul=keeps))
    text = str(jax.make_jaxpr(jax.value_and_grad(kept))(f32((4, 8)), f32((8, 6))))
    assert text.count("pallas_kernel[") == forward_calls + 1


def test_equal_layers_are_one_problem():
    def model(x, w):
        return functools.reduce(lambda x, _: pk.matmul(x, w, activation=lambda y: y * 2), range(3), x)

    assert len({choice.problem for choice in record(model, normal((4, 8)), normal((8, 8)))}) == 1


@pytest.mark.parametrize(
    ("given", "ambient", "name"),
    [(None, None, "default"), (None, "highest", "highest"), ("default", "highest", "default"),
     (("high", "default"), None, "high"), (None, "BF16_BF16_F32_X3", "BF16_BF16_F32_X3")],
)  # fmt: skip
def test_precision_is_settled_while_tracing(given, ambient, name):
    def multiply(a):
        with jax.default_matmul_precision(ambient):
            return pk.matmul(a, a, precision=given)

    (choice,) = record(multiply, f32((8, 8)))
    assert choice.problem.precision_name == name


A, B = normal((4, 8)), normal((8, 6))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pk.matmul(A, A), TypeError, "contracting dimensions"),
        (lambda: pk.matmul([[1.0]], B), TypeError, "a must be an array"),
        (lambda: pk.matmul(A, B, bias=A), ValueError, r"bias has shape \(4, 8\)"),
        (lambda: pk.matmul(A, B, residual=normal((2, 4, 6))), ValueError, "residual has shape"),
        (lambda: pk.matmul(A, B, activation="gelu"), TypeError, "activation must be a function"),
        (lambda: pk.matmul(A, B, activation=jnp.sum), ValueError, "must keep its argument's shape"),
        (lambda: pk.matmul(A.astype("i"), B.astype("i"), activation=jnp.tanh), TypeError, "floating result"),
        (lambda: pk.matmul(A.astype("i"), B.astype("i"), bias=0.5), TypeError, "bias is float32"),
        (lambda: pk.matmul(A, B, activation=lambda x: x.astype("F")), TypeError, "into complex64"),
        (lambda: pk.matmul(A, B, config={"backward": {}}), ValueError, "lhs_gradient"),
        (lambda: pk.matmul(A, B, implementation="cudnn"), ValueError, "no matmul kernel"),
        (lambda: pk.matmul(A, B, precision="ANY_F8_ANY_F8_F32"), ValueError, "needs two FP8 operands"),
        (lambda: pk.gated_matmul(A, B, B[:, :4]), ValueError, "must be alike"),
        (lambda: pk.ragged_dot(A, B, np.array([4])), ValueError, r"rhs \[groups, k, n\]"),
        (lambda: pk.ragged_dot(A, B[None], np.array([2, 2])), ValueError, "rhs has 1 groups"),
        (lambda: pk.ragged_dot(A, B[None], np.array([4]), group_offset=1), ValueError, "lists all groups"),
        (lambda: pk.ragged_dot(A, B[None], np.array([4]), group_offset=-1), ValueError, "not be negative"),
        (lambda: pk.ragged_dot(A, B[None], np.array([4]), group_offset=0.0), TypeError, "one integer"),
        (lambda: pk.gated_matmul(A, B, B, activation=jnp.tanh, gate_fn=jnp.add), ValueError, "whole gate"),
        (lambda: pk.gated_matmul(A, B, B, gate_fn=jax.nn.gelu), TypeError, "gate_fn must take both"),
        (lambda: pk.gated_matmul(A, B, B, gate_fn=jnp.tanh), TypeError, "gate_fn must take both"),
        (lambda: pk.gated_matmul(A, B, B, gate_fn="swiglu"), TypeError, "gate_fn must be a function"),
        (lambda: pk.ragged_dot(A, B[None], np.array([4.0])), TypeError, "must be integers"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_gradient_of_a_scan_keeps_no_copy_of_the_weights():
    def loss(x, weights):
        return lax.scan(lambda x, w: (pk.gated_matmul(x, w, w), None), x, weights)[0].sum()

    x, weights = normal((2, 256), np.float32), normal((8, 256, 256), np.float32)
    compiled = jax.jit(jax.grad(loss, (0, 1))).lower(x, weights).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < weights.nbytes * 0.75


def test_xla_adds_a_gates_two_gradients_without_a_float32_copy():
    def loss(x, w):
        return pk.gated_matmul(x, w, w).sum()

    x, w = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(64, 384), (384, 8)])
    text = offline.lower_for(jax.grad(loss), x, w, chip="A100").as_text()
    assert "64x384xbf16" in text and "64x384xf32" not in text


def _problems():
    def loss(x, w, experts, sizes):
        x = pk.gated_matmul(pk.matmul(x, w, bias=w[0], residual=x), w, w)
        x = pk.matmul(x, pk.quantize(lax.stop_gradient(w), "int4", (16, 1)))
        return pk.ragged_dot(x.reshape(-1, 40), experts, sizes).astype("float32").sum()

    arguments = normal((3, 100, 40)), normal((40, 40)), normal((4, 40, 24)), np.zeros(4, np.int32)
    return list(dict.fromkeys(choice.problem for choice in record(jax.grad(loss, (0, 1, 2)), *arguments)))


@pytest.mark.slow
def test_problems_check_their_own_samples():
    from pallas_kernels.ops.matmul.xla import KERNEL

    for problem in _problems():
        inputs = checks.sample(problem, jax.random.key(0))
        outputs = jax.jit(functools.partial(KERNEL.run, problem, None, CPU))(inputs)
        assert checks.error(problem, inputs, outputs) < 1, problem
        spoiled = outputs["out"].at[..., -1, 3].multiply(0).at[..., -1, 5].add(2)
        assert checks.error(problem, inputs, {**outputs, "out": spoiled}) > 1, problem


def test_nearby_token_counts_share_a_bucket():
    for problem in _problems():
        signature = problem.bucketed().signature()
        assert sorted(signature[side] for side in "mnk")[-1] == 384, signature
        assert problem.bucketed().bucketed() == problem.bucketed()
        if problem.activation is None:
            assert pickle.loads(pickle.dumps(problem)) == problem


def test_a_custom_dot_algorithm_goes_to_xla():
    algorithm = lax.DotAlgorithm(jnp.float32, jnp.float32, jnp.float32)
    a = jax.ShapeDtypeStruct((256, 256), jnp.float32)
    product = functools.partial(pk.matmul, precision=algorithm)
    with offline.pretending("H200"):
        assert pk.explain(product, a, a)[0].implementation == "xla"
    assert "accumulation_type = f32" in offline.lower_for(product, a, a).as_text()
