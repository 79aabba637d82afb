"""`jax.export` with sizes left open."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

import pallas_kernels as pk
from tests.integration.operations import plain_attention
from tests.support import offline
from tests.support.comparing import assert_close, normal, with_gradients

# The lengths t and s take two blocks, of which the last is short.
SIZES = {"b": 3, "t": 270, "s": 261, "h": 2, "d": 8, "e": 4, "m": 10, "k": 16, "n": 6, "p": 5}
GROUPS = np.int32([3, 0, 5])


def operands(shapes):
    return normal(*([eval(size, dict(SIZES)) for size in shape.split(",")] for shape in shapes))


def exported(fn, *shapes, **options):
    return export.export(jax.jit(fn), **options)(*export.symbolic_args_specs(operands(shapes), list(shapes)))


def causal(*args, **options):
    return pk.flash_attention(*args, is_causal=True, **options)


def with_every_option(x, bias, sinks):
    batch, length, *_ = x.shape
    return pk.flash_attention(
        *(x, x, x, bias, bias > -1),
        query_seq_lengths=length - jnp.arange(batch),
        key_value_seq_lengths=length - 2 * jnp.arange(batch),
        query_offset=length // 9,
        local_window_size=length // 2,
        segment_ids=jnp.arange(length) // 100,
        sinks=sinks,
        dropout_rate=0.2,
        dropout_rng=jax.random.key(0),
        score_mod=lambda score, batch, head, i, j: score + 0.01 * ((i - j) * head).astype(score.dtype),
        mask_mod=lambda batch, head, i, j: (i + j + batch) % 3 > 0,
        return_residual=True,
    )


def paged(query, keys, values):
    batch, (pages, page_size, *_) = query.shape[0], keys.shape
    table = (jnp.arange(batch)[:, None] + jnp.arange(pages)[None]) % pages
    keys = pk.quantize(lax.stop_gradient(keys), jnp.int8, (None, None, 1, None))
    return pk.paged_attention(query, keys, values, table, page_size + jnp.arange(batch))


def quantized(x, w):
    return pk.matmul(x, pk.quantize(lax.stop_gradient(w), jnp.int4, (4, None)))


def ragged(lhs, rhs, ragged_dot=pk.ragged_dot):
    return ragged_dot(lhs, rhs, GROUPS)


NUMBERS = (((1, 3), (2, 0)), ((0,), (1,)))
CALLS = {  # Ours; what it must equal, or None for ours at fixed sizes; the shapes.
    "attention": (causal, plain_attention, "b,t,2*h,d", "b,s,h,d", "b,s,h,e"),
    "attention's batch in plain JAX": (
        functools.partial(causal, implementation="xla"),
        plain_attention,
        *["b,8,2,8"] * 3,
    ),
    "attention's options": (with_every_option, None, "b,t,h,8", "1,h,t,t", "h"),
    "paged": (paged, None, "b,1,h,d", "p,e,h,d", "p,e,h,d"),
    "matmul": (
        lambda a, b, bias: pk.matmul(a, b, bias=bias, activation=jnp.tanh),
        lambda a, b, bias: jnp.tanh(a @ b[None] + bias[None, None, None]),
        *("b,1,m,k", "p,k,n", "n"),
    ),
    "gated_matmul": (pk.gated_matmul, lambda x, g, u: jax.nn.silu(x @ g) * (x @ u), "b,m,k", "k,n", "k,n"),
    "dot_general": (
        *(functools.partial(fn, dimension_numbers=NUMBERS) for fn in (pk.dot_general, lax.dot_general)),
        *("b,k,m,e", "e,b,k,n"),
    ),
    "ragged_dot": (ragged, functools.partial(ragged, ragged_dot=lax.ragged_dot), "m,k", "3,k,n"),
    "quantized": (quantized, None, "m,k", "k,n"),
    "vmap": (jax.vmap(pk.matmul, (0, None)), jnp.matmul, "b,8", "8,4"),
    "zigzag": (lambda x: pk.zigzag(x, 2, inverse=True), None, "b,4*n"),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.quick] * (name in ("attention", "vmap"))) for name in CALLS],
)
def test_values_and_gradients(name):
    ours, plain, *shapes = CALLS[name]
    args = operands(shapes)
    got = jax.jit(exported(with_gradients(ours), *shapes).call)(*args)
    assert_close(got, jax.jit(with_gradients(plain or ours))(*args))


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in ("matmul", "vmap"))) for name in CALLS],
)
def test_in_x64_mode(name):
    with jax.enable_x64(), jax.numpy_dtype_promotion("standard"):
        test_values_and_gradients(name)


@pytest.mark.slow
def test_one_saved_export_serves_every_platform_and_size_with_its_gradient():
    saved = exported(lambda x: causal(x, x, x), "b,t,2,8", platforms=("cpu", "cuda", "rocm", "tpu"))
    restored = export.deserialize(saved.serialize(vjp_order=1))
    for x in normal((2, 1, 2, 8), (1, 512, 2, 8)):
        got, want = (
            jax.jit(with_gradients(fn))(x) for fn in (restored.call, lambda x: plain_attention(x, x, x))
        )
        assert_close(got, want)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_a_sharded_batch_is_left_to_the_compiler(kind, implementation):
    """JAX cannot load symbolic sizes inside a `shard_map`."""
    mesh = jax.make_mesh((2,), ("data",), (kind,), devices=jax.devices("cpu")[:2])
    sharding = jax.NamedSharding(mesh, jax.P("data"))
    x = jax.ShapeDtypeStruct(export.symbolic_shape("2*b,t,2,8"), "float32", sharding=sharding)
    with jax.set_mesh(mesh):
        saved = export.export(
            jax.jit(lambda x: causal(x, x, x, implementation=implementation)), platforms=["cpu"]
        )(x)
    assert saved.nr_devices == 2 and "manual_computation" not in saved.mlir_module()


SQUARES = {
    "attention": lambda x, **options: causal(x, x, x, **options),
    "matmul": lambda x, **options: pk.matmul(x, x, **options),
}


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("name", SQUARES)
def test_kernels_need_fixed_sizes_and_say_so(name, mapped, caplog):
    def for_h100(implementation):
        def fn(x):
            return SQUARES[name](x.astype(jnp.bfloat16), implementation=implementation)

        with offline.pretending("H100"):
            return exported(jax.vmap(fn) if mapped else fn, "b,2,64,64", platforms=["cuda"]).mlir_module()

    assert "mosaic" not in for_h100(None)
    assert f"{name} falls back to 'xla': kernels are built for fixed sizes" in caplog.text
    with pytest.raises(ValueError, match=r"'hopper' cannot run .*\bb,.* fixed sizes, not symbolic ones"):
        for_h100("hopper")


def test_what_must_be_fixed_is_named():
    with pytest.raises(TypeError, match="number of groups must be fixed"):
        exported(lambda a, b, sizes: pk.ragged_dot(a, b, sizes.astype(int)), "8,4", "p,4,4", "p")
    with pytest.raises(TypeError, match="ring_attention needs fixed sizes"):
        exported(jax.vmap(lambda x: pk.ring_attention(x, x, x, axis_name="i"), axis_name="i"), "2,b,8,2,8")
