"""With `forward_mode=True`, JAX differentiates the kernels' products in any mode and order."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import pallas_kernels as pk
from tests.integration.operations import OPERATIONS
from tests.ops.matmul.abstract import array
from tests.support import offline
from tests.support.comparing import assert_close, normal, with_gradients
from tests.support.meshes import AXIS_TYPES, cpu_mesh, place
from tests.support.products import IMPLEMENTATIONS, named

PRODUCTS = ["matmul", "gated_matmul", "dot_general", "ragged_dot"]


def mean_flow(fn):
    """The result, its tangent, and the gradients of a loss on both, of which the tangent is frozen."""

    def loss(*args):
        out, tangent = jax.jvp(fn, args, tuple(x[::-1] for x in args))
        return jnp.square(out - jax.lax.stop_gradient(tangent)).astype("float32").sum(), (out, tangent)

    return lambda *args: jax.grad(loss, range(len(args)), has_aux=True)(*args)


def second(fn):
    return lambda x, *rest: jax.hessian(lambda x: jnp.sin(fn(x, *rest) / 4).sum())(x)


def mapped(fn):
    """The other operands are shared, so their gradients are sums."""
    return with_gradients(lambda x, *rest: jax.vmap(lambda x: fn(x, *rest))(jnp.stack([x, -2 * x])))


@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize(
    "transform", [mean_flow, *(pytest.param(x, marks=pytest.mark.slow) for x in (second, mapped))]
)
@pytest.mark.parametrize("name", PRODUCTS)
def test_derivatives_are_those_of_plain_jax(name, transform):
    operation = OPERATIONS[name]
    ours = functools.partial(operation.ours, forward_mode=True)
    assert_close(*(jax.jit(transform(fn))(*operation.operands()) for fn in (ours, operation.plain)))


@pytest.mark.parametrize("implementation", [named(x, slow=True) for x in IMPLEMENTATIONS if x != "tpu"])
@pytest.mark.parametrize("name", ["matmul", "ragged_dot"])
def test_each_kernel_errs_at_most_twice_as_much_as_plain_jax(name, implementation):
    operation = OPERATIONS[name]
    args = operation.operands(jnp.bfloat16)
    ours = functools.partial(operation.ours, forward_mode=True, implementation=implementation, config={})
    with jax.default_matmul_precision("highest"):
        exact = jax.jit(mean_flow(operation.plain))(*map(np.float32, args))
    got, plain = (jax.jit(mean_flow(fn))(*args) for fn in (ours, operation.plain))
    for want, *results in zip(*map(jax.tree.leaves, (exact, got, plain)), strict=True):
        error, yardstick = (np.linalg.norm(np.float32(x) - want) for x in results)
        assert error <= 2 * yardstick


def test_all_five_products_run_on_hopper():
    with offline.pretending("H100"):
        step = mean_flow(functools.partial(pk.matmul, forward_mode=True))
        calls = pk.explain(step, array(2048, 1024), array(1024, 4096))
    assert {(call.implementation, call.pass_name) for call in calls} == {
        ("hopper", name) for name in ("forward", "lhs_gradient", "rhs_gradient")
    }


@pytest.mark.parametrize("size", [16.0, 2.0**-20])
def test_a_master_weights_gradient_is_not_rounded_to_the_compute_dtype(size):
    def loss(w):
        product = pk.matmul(jnp.full((512, 8), size), w, compute_dtype="float16", forward_mode=True)
        return size * product.sum()

    assert (jax.grad(loss)(jnp.full((8, 8), 1 / 16)) == 512 * size**2).all()


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("matmul", "float32", {"compute_dtype": "bfloat16"}),
        ("matmul", "float16", {"activation": jax.nn.gelu}),
        ("ragged_dot", "float32", {"compute_dtype": "bfloat16"}),
        ("ragged_dot", "bfloat16", {"preferred_element_type": "float32"}),
    ],
)
def test_the_gradients_keep_their_16_bit_kernels(name, dtype, options):
    sizes = [np.int32([512, 512])] * (name == "ragged_dot")
    x, w = array(1024, 512, dtype=dtype), array(*[2] * len(sizes), 512, 512, dtype=dtype)
    step = with_gradients(lambda x, w: getattr(pk, name)(x, w, *sizes, forward_mode=True, **options))
    with offline.pretending("H100"):
        assert [call.implementation for call in pk.explain(step, x, w)] == ["hopper"] * 3


def test_a_ragged_products_float32_cotangent_keeps_its_digits():
    """The cotangents of the two rows cancel but for what bfloat16 would round away."""
    x, w = jnp.ones((2, 8), jnp.bfloat16), jnp.ones((1, 8, 8), jnp.bfloat16)

    def loss(w):
        out = pk.ragged_dot(x, w, np.int32([2]), preferred_element_type="float32", forward_mode=True)
        return (out * np.float32([[1 + 2**-12], [-1]])).sum()

    assert (jax.grad(loss)(w) == 2**-12).all()


@pytest.mark.usefixtures("on_the_cpu")
def test_a_quantized_weight_is_frozen():
    x, w = normal((3, 32), (32, 8))
    packed = pk.quantize(w, "uint4", (16, 1))
    ours = mean_flow(lambda x: pk.einsum("td,dn->tn", x, packed, forward_mode=True))
    assert_close(jax.jit(ours)(x), jax.jit(mean_flow(lambda x: x @ packed.dequantize("float32")))(x))


@pytest.mark.slow
@pytest.mark.parametrize("kind", AXIS_TYPES)
def test_on_a_mesh(kind):
    args, mesh = normal((4, 8), (8, 16), (8, 16)), cpu_mesh(kind)
    step = jax.jit(with_gradients(functools.partial(pk.gated_matmul, forward_mode=True)))
    with jax.default_device(jax.devices("cpu")[0]):
        want = jax.jit(with_gradients(OPERATIONS["gated_matmul"].plain))(*args)
    with jax.set_mesh(mesh):
        assert_close(step(*place(mesh, args, (P("data"), P(None, "model"), P(None, "model")))), want)


def test_float8_is_refused():
    with pytest.raises(ValueError, match="no 8-bit compute_dtype"):
        pk.matmul(jnp.ones((2, 2)), jnp.ones((2, 2)), forward_mode=True, compute_dtype=jnp.float8_e4m3fn)
