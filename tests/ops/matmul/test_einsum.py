import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

import pallas_kernels as pk
from tests.support.comparing import assert_close, normal, with_gradients
from tests.support.meshes import cpu_mesh, place
from tests.support.programs import kernel_calls

SIZES = {"a": 3, "b": 4, "c": 5, "d": 2, "e": 6}


@pytest.mark.parametrize(
    ("subscripts", "products"),
    [
        ("abc,cde->abde", 1),
        ("abc,adc->dba", 1),
        ("ab,cb", 1),
        ("ab,bc,cd->da", 2),
        ("aab,bc->c", 1),
        ("a,b->ab", 1),
        ("aa", 0),
    ],
)
def test_values_and_gradients_are_jaxs(subscripts, products):
    operands = normal(*([SIZES[x] for x in each] for each in subscripts.split("->")[0].split(",")))
    ours, plain = (functools.partial(einsum, subscripts) for einsum in (pk.einsum, jnp.einsum))
    assert_close(jax.jit(with_gradients(ours))(*operands), jax.jit(with_gradients(plain))(*operands))
    assert kernel_calls(ours, *operands)["matmul.forward"] == products


@pytest.mark.quick
def test_it_takes_all_that_jaxs_takes():
    public = {name for name in inspect.signature(jnp.einsum).parameters if name[0] != "_"}
    assert public <= set(inspect.signature(pk.einsum).parameters)
    x, w = normal((2, 1, 3, 4), (5, 4, 6), dtype=jnp.bfloat16)
    for arguments in (("...ab,...bc->...ac", x, w), (x, [..., 0, 1], w, [..., 1, 2], [..., 2, 0])):
        options = {"preferred_element_type": jnp.float32, "optimize": False}
        assert_close(pk.einsum(*arguments, **options), jnp.einsum(*arguments, **options))
    with pytest.raises(NotImplementedError, match="reduction_order='linear'"):
        pk.einsum("ab->a", w[0], reduction_order="linear")
    with pytest.raises(ValueError, match="implementation='fast' is unknown"):
        pk.einsum("ab->a", w[0], implementation="fast")


def test_the_options_reach_the_product():
    x = jax.ShapeDtypeStruct((256, 256), jnp.float32)
    options = {"implementation": "hopper", "compute_dtype": "bfloat16"}
    (default,) = pk.explain(functools.partial(pk.einsum, "ab,cb->ac", **options), x, x)
    (pinned,) = pk.explain(functools.partial(pk.einsum, "ab,cb->ac", **options, config=default.config), x, x)
    assert (default.implementation, default.source, pinned.source) == ("hopper", "cost model", "config")


def test_the_options_count_without_a_product():
    x = np.float32([[1 + 2**-10], [2**-12]])
    for arguments in (("ab->b", x), (x, [0, 1], [1])):
        got = pk.einsum(*arguments, compute_dtype="bfloat16")
        np.testing.assert_array_equal(got, np.float32([1 + 2**-12]), strict=True)
    assert jax.grad(lambda x: pk.einsum("ab->", x, compute_dtype="bfloat16"))(x).dtype == np.float32
    with pytest.raises(ValueError, match="config has an entry 'bogus'"):
        pk.einsum("ab->b", x, config={"bogus": {}})
    with pytest.raises(ValueError, match="this einsum has none"):
        pk.einsum("ab->b", x, compute_dtype="float8_e4m3fn")
    with pytest.raises(TypeError, match="real floats, not int32"):
        pk.einsum("ab->b", np.int32(x), compute_dtype="bfloat16")


def test_reproducible_reaches_the_product():
    x = jax.ShapeDtypeStruct((256, 256), jnp.bfloat16)
    for flag in (True, False):
        fn = functools.partial(pk.einsum, "ab,bc", reproducible=flag, implementation="xla")
        assert ("while" in jax.jit(fn).lower(x, x).as_text()) == flag  # The loop over tiles of rows.


def test_out_sharding():
    with jax.set_mesh(mesh := cpu_mesh("explicit")):
        x, w = place(mesh, normal((4, 8), (8, 6)), (jax.P("data", "model"), jax.P("model")))
        got, want = (f("ab,bc->ca", x, w, out_sharding=jax.P(None, "data")) for f in (pk.einsum, jnp.einsum))
    assert got.sharding == want.sharding
    assert_close(got, want)


@jax.default_matmul_precision("highest")
def test_a_quantized_operand():
    x, w = normal((3, 32), (32, 2, 8))
    packed = pk.quantize(w, "int8", (32, 1, 1))
    assert_close(
        pk.einsum("td,dhe->hte", x, packed), jnp.einsum("td,dhe->hte", x, packed.dequantize("float32"))
    )
    with pytest.raises(ValueError, match="must go into a product as it is"):
        pk.einsum("td,dhe->te", x, packed)


def test_linens_hooks():
    (x,) = normal((2, 6, 8))
    hooks = dict.fromkeys(("qk_attn_weights_einsum_cls", "attn_weights_value_einsum_cls"), lambda: pk.einsum)
    ours, plain = (linen.MultiHeadDotProductAttention(2, **each) for each in (hooks, {}))
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        variables = jax.jit(plain.init)(jax.random.key(0), x)
        assert_close(jax.jit(ours.apply)(variables, x), jax.jit(plain.apply)(variables, x))
        assert kernel_calls(ours.apply, variables, x) == {"matmul.forward": 2}


@pytest.mark.nnx
def test_nnxs_einsum():
    from flax import nnx

    x = np.ones((2, 4), "float32")
    ours, plain = (
        nnx.Einsum("td,dhe->the", (4, 2, 3), einsum_op=f, rngs=nnx.Rngs(0)) for f in (pk.einsum, jnp.einsum)
    )
    assert_close(ours(x), plain(x))
    assert kernel_calls(lambda x: ours(x), x) == {"matmul.forward": 1}
