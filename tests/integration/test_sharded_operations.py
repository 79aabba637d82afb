import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import pallas_kernels as pk
from tests.integration.operations import OPERATIONS, plain_attention
from tests.support import offline
from tests.support.comparing import assert_close, normal, with_gradients
from tests.support.meshes import collectives, cpu_mesh, place

HEADS = P("data", None, "model")
both_kinds = pytest.mark.parametrize("kind", ["automatic", "explicit"])


def run_sharded(mesh, fn, args, specs):
    placed = place(mesh, args, specs)
    with jax.set_mesh(mesh):
        compiled = jax.jit(fn).lower(*placed).compile()
        return compiled(*placed), set(collectives(compiled))


def check(mesh, fn, plain, args, specs):
    got, sent = run_sharded(mesh, with_gradients(fn), args, specs)
    assert_close(got, jax.jit(with_gradients(plain))(*args))
    return sent


@pytest.mark.quick
@both_kinds
def test_attention_by_batch_and_heads_sends_nothing(kind):
    attend = functools.partial(pk.flash_attention, is_causal=True)
    args = normal((2, 8, 8, 8), (2, 8, 4, 8), (2, 8, 4, 8))
    assert not check(cpu_mesh(kind), attend, plain_attention, args, [HEADS] * 3)


def with_every_side_operand(query, key, value, sinks, bias, **options):
    """All that depends on the global batch or head index."""
    slopes = np.linspace(0.5, 2, 8, dtype=np.float32)
    return pk.flash_attention(
        query,
        key,
        value,
        bias,
        sinks=sinks,
        key_value_seq_lengths=np.array([5, 8], np.int32),
        segment_ids=np.array([[0] * 3 + [1] * 5, [0] * 6 + [1] * 2], np.int32),
        score_mod=lambda score, batch, head, *_: (
            score * jnp.asarray(slopes)[head] + batch.astype(score.dtype)
        ),
        dropout_rate=0.25,
        dropout_rng=jax.random.key(0),
        return_residual=True,
        **options,
    )


@pytest.mark.parametrize(
    ("kind", "implementation"),
    [
        ("automatic", None),
        ("explicit", None),
        pytest.param("mixed", None, marks=pytest.mark.slow),
        pytest.param("automatic", "xla", marks=pytest.mark.slow),
        pytest.param("explicit", "xla", marks=pytest.mark.slow),
    ],
)
def test_options_mean_the_same_when_sharded_and_replicated_gradients_are_summed(kind, implementation):
    attend = functools.partial(with_every_side_operand, implementation=implementation)
    args = normal((2, 8, 8, 8), (2, 8, 1, 8), (2, 8, 1, 8), (8,), (8, 8))
    specs = [HEADS, P("data"), P("data"), P("model"), P()]
    assert check(cpu_mesh(kind), attend, attend, args, specs) == {"all-reduce"}


@both_kinds
def test_attention_on_a_sharded_sequence_is_right(kind):
    attention = OPERATIONS["flash_attention"]
    specs = [P("data", "model"), P(None, "data"), P(), P(None, None, "model")]
    check(cpu_mesh(kind), attention.ours, attention.plain, attention.operands(), specs)


def mlp(ours, x, gate, up, down, bias):
    """Columns of the first products and the contraction of the second are sharded, as in Megatron."""
    rows = P("data") if jax.typeof(x).sharding.mesh.explicit_axes else None
    if ours:
        return pk.matmul(
            pk.gated_matmul(x, gate, up), down, bias=bias, activation=jnp.tanh, out_sharding=rows
        )
    return jnp.tanh((jax.nn.silu(x @ gate) * (x @ up)) @ down + bias[None, None])


MLP_SHAPES = (2, 4, 8), (8, 16), (8, 16), (16, 8), (8,)


@pytest.mark.parametrize("kind", ["automatic", "explicit", "mixed"])
def test_a_tensor_parallel_mlp_only_sums(kind):
    specs = [P("data"), P(None, "model"), P(None, "model"), P("model"), P()]
    sent = check(
        cpu_mesh(kind), *(functools.partial(mlp, ours) for ours in (True, False)), normal(*MLP_SHAPES), specs
    )
    assert sent == {"all-reduce"}


@both_kinds
def test_rows_and_columns_send_nothing(kind):
    a, b = normal((8, 4), (4, 16))
    got, sent = run_sharded(cpu_mesh(kind), pk.matmul, [a, b], [P("data"), P(None, "model")])
    assert_close(got, a @ b)
    assert not sent
    assert got.addressable_shards[0].data.shape == (4, 4)


@both_kinds
def test_fully_sharded_weights_are_gathered_and_the_rows_stay(kind):
    mesh, args, specs = cpu_mesh(kind), normal((8, 64), (64, 128)), [P("data"), P("data")]
    check(mesh, pk.matmul, jnp.matmul, args, specs)
    rows = jax.NamedSharding(mesh, P("data"))
    with jax.set_mesh(mesh):
        calls = pk.explain(jax.jit(with_gradients(pk.matmul), out_shardings=rows), *place(mesh, args, specs))
    assert [call.shapes["lhs"][1] for call in calls] == [4, 4, 4]


def _paged(query, pages):
    return pk.paged_attention(query, pages, pages, np.array([[3, 0], [1, 2]]), np.array([3, 8]))


def _with_slopes(x, slopes):
    return pk.flash_attention(x, x, x, score_mod=lambda score, _, head, *__: score * slopes[head])


def _rounded(x):
    return x * pk.quantize(jax.lax.stop_gradient(x), jnp.int8, (4, 5)).dequantize()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "shapes", "specs"),
    [
        (_paged, [(2, 1, 4, 8), (4, 4, 4, 8)], [HEADS, P("data", None, "model")]),
        (jax.vmap(_paged, (0, None)), [(3, 2, 1, 4, 8), (4, 4, 4, 8)], [P(None, "data"), P()]),
        (_with_slopes, [(2, 8, 4, 8), (4,)], [HEADS, P("model")]),
        (_rounded, [(8, 16)], [P("data", "model")]),
        (lambda x: pk.flash_attention(x, x, x), [(3, 2, 8, 4, 8)], [P(None, "data")]),
        (
            functools.partial(OPERATIONS["ragged_dot"].ours, implementation="xla"),
            OPERATIONS["ragged_dot"].shapes,
            [P("data"), P(None, None, "model")],
        ),
    ],
    ids=[
        "pages",
        "pages under vmap",
        "a mod's table",
        "quantize",
        "second batch axis",
        "ragged_dot in plain JAX",
    ],
)
def test_explicit_axes_that_jax_could_not_reshape_or_index(fn, shapes, specs):
    check(cpu_mesh("explicit"), fn, fn, normal(*shapes), specs)


def test_page_tables_mapped_over_an_explicit_axis_share_one_pool():
    tables = np.int32([[[3, 0]], [[1, 2]]])

    def attend(tables, query, pages):
        return jax.vmap(lambda x, table: pk.paged_attention(x, pages, pages, table, np.int32([7])))(
            query, tables
        )

    def sharded(query, pages):
        return attend(jax.reshard(tables, P("data")), query, pages)

    args = normal((2, 1, 1, 4, 8), (4, 4, 4, 8))
    check(cpu_mesh("explicit"), sharded, functools.partial(attend, tables), args, [P("data"), P()])


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_experts_with_a_sharded_contraction_only_sum(implementation):
    experts = OPERATIONS["ragged_dot"]
    ours = functools.partial(experts.ours, out_sharding=P(), implementation=implementation)
    specs = [P(None, "model"), P(None, "model")]
    assert check(cpu_mesh("explicit"), ours, experts.plain, experts.operands(), specs) == {"all-reduce"}


@pytest.mark.parametrize(
    ("activation", "implementation"),
    [(jnp.tanh, "xla"), (jax.nn.softmax, None)],
    ids=["plain JAX", "unfused"],
)
def test_addends_may_be_sharded_unlike_the_product(activation, implementation):
    def ours(a, b, bias, residual):
        return pk.matmul(
            a, b, bias=bias, activation=activation, residual=residual, implementation=implementation
        )

    def plain(a, b, bias, residual):
        return activation(a @ b + bias[None]) + residual

    args, specs = normal((8, 4), (4, 16), (16,), (8, 16)), [P("data"), P(), P("data"), P("model", "data")]
    check(cpu_mesh("explicit"), ours, plain, args, specs)


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_only_the_residual_may_be_on_the_mesh(implementation):
    mesh, args = cpu_mesh("explicit"), normal((8, 4), (4, 16), (8, 16))
    a, b, residual = jnp.asarray(args[0]), jnp.asarray(args[1]), *place(mesh, args[2:], [P("data")])
    with jax.set_mesh(mesh):
        got = jax.jit(functools.partial(pk.matmul, implementation=implementation))(a, b, residual=residual)
    assert_close(got, args[0] @ args[1] + args[2])


@both_kinds
@pytest.mark.parametrize("name", ["flash_attention", "ragged_dot"])
def test_vmap_over_a_sharded_axis_in_plain_jax_gathers_nothing(kind, name):
    operation = OPERATIONS[name]
    axes = (0, *[None] * (len(operation.shapes) - 1))
    fns = (
        jax.vmap(fn, axes)
        for fn in (functools.partial(operation.ours, implementation="xla"), operation.plain)
    )
    args = normal((2, *operation.shapes[0]), *operation.shapes[1:])
    assert check(cpu_mesh(kind), *fns, args, [P("data" if axis == 0 else None) for axis in axes]) == {
        "all-reduce"
    }


def _layer(x, w_gate, w_up, w_down, **options):
    experts = np.arange(8, dtype=np.int32).reshape(4, 2) % 3
    return pk.expert_mlp(x, experts, np.full((4, 2), 0.1, np.float32), w_gate, w_up, w_down, **options)


def _loss(x, w, bias, **options):
    return pk.linear_cross_entropy(x, w, np.arange(4, dtype=np.int32), bias=bias, **options)


_WITH_WEIGHTS = {name: (each.ours, each.shapes) for name, each in OPERATIONS.items()} | {
    "expert_mlp": (_layer, ((4, 8), (3, 8, 4), (3, 8, 4), (3, 4, 8))),
    "linear_cross_entropy": (_loss, ((4, 8), (8, 16), (16,))),
}


@pytest.mark.parametrize(
    ("name", "kind", "implementation"),
    [
        *((name, "explicit", None) for name in ("flash_attention", "matmul", "linear_cross_entropy")),
        ("ragged_dot", "explicit", "xla"),
        ("expert_mlp", "explicit", None),
        ("expert_mlp", "mixed", "xla"),
    ],
)
def test_per_example_gradients_over_an_explicit_axis_take_weights_on_no_mesh(name, kind, implementation):
    fn, (shape, *others) = _WITH_WEIGHTS[name]
    mesh, (x, *weights) = cpu_mesh(kind), normal((2, *shape), *others)
    gradients = jax.grad(lambda weights, x: fn(x, *weights, implementation=implementation).sum())
    per_example = jax.jit(jax.vmap(gradients, (None, 0)))
    with jax.set_mesh(mesh):
        got = per_example(weights, jax.device_put(x, P("data")))
    assert_close(got, per_example(weights, x))


@pytest.mark.parametrize("name", ["matmul", "linear_cross_entropy", "expert_mlp"])
def test_vmap_gathers_weights_that_are_stored_in_shards_over_its_own_axis(name):
    fn, (shape, *others) = _WITH_WEIGHTS[name]
    mesh, (x, *weights) = cpu_mesh("explicit"), normal((2, *shape), *others)

    @jax.jit
    @jax.grad
    def gradients(weights, x):
        return (jax.vmap(lambda x: fn(x, *weights))(x) ** 2).sum()

    spec = {"matmul": P("data"), "linear_cross_entropy": P(None, "data"), "expert_mlp": P(None, None, "data")}
    with jax.set_mesh(mesh):
        got = gradients([jax.device_put(weights[0], spec[name]), *weights[1:]], jax.device_put(x, P("data")))
    assert_close(got, gradients(weights, x))


def test_the_expert_layer_runs_eagerly_over_explicit_axes():
    mesh, args = cpu_mesh("explicit"), normal(*_WITH_WEIGHTS["expert_mlp"][1])
    with jax.set_mesh(mesh):
        got = _layer(jax.device_put(args[0], P("data")), *args[1:])
    assert_close(got, jax.jit(_layer)(*args))


def test_a_weight_may_be_marked_as_reduced():
    def product(x, weight):
        return pk.matmul(x, jax.reshard(weight, P(reduced={"data"})))

    check(cpu_mesh("explicit"), product, jnp.matmul, normal((8, 4), (4, 16)), [P("data"), P()])


@both_kinds
@pytest.mark.parametrize(
    ("name", "specs"),
    [
        ("ragged_dot", [P("data"), P(None, None, "model")]),
        ("matmul", [P(None, "model"), P(None, "data"), P()]),
    ],
)
def test_other_shardings_of_products_are_right(kind, name, specs):
    operation = OPERATIONS[name]
    check(cpu_mesh(kind), operation.ours, operation.plain, operation.operands(), specs)


@both_kinds
@pytest.mark.parametrize("block", [4, 5, 16], ids=["whole blocks", "short last block", "one block"])
def test_quantized_weights_keep_their_scales_when_sharded(kind, block):
    x, weight = normal((4, 8), (8, 16))
    quantized = pk.quantize(weight, jnp.int8, (4, block))

    def product(x, values):
        return pk.matmul(x, pk.Quantized(values, quantized.scale, quantized.block_shape))

    got, _ = run_sharded(cpu_mesh(kind), product, [x, quantized.values], [P("data"), P(None, "model")])
    assert_close(got, x @ np.asarray(quantized.dequantize(jnp.float32)))


@pytest.mark.parametrize("check_vma", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["flash_attention", "matmul", "dot_general", "gated_matmul"])
def test_inside_shard_map_replicated_inputs_get_summed_gradients(name, check_vma):
    operation = OPERATIONS[name]
    split = 3 if name == "flash_attention" else 1
    specs = (*[P("data")] * split, *[P()] * (len(operation.shapes) - split))
    fn = jax.shard_map(operation.ours, in_specs=specs, out_specs=P("data"), check_vma=check_vma)
    assert check(cpu_mesh("explicit"), fn, operation.plain, operation.operands(), specs) == {"all-reduce"}


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_inside_shard_map_each_device_runs_its_own_experts(implementation):
    def ours(x, weights):
        return pk.ragged_dot(x, weights, np.int32([3, 5]), implementation=implementation)

    def plain(x, weights):
        return jnp.concatenate(
            [jax.lax.ragged_dot(x, own, np.int32([3, 5])) for own in jnp.split(weights, 2)]
        )

    specs = P(), P("data")
    fn = jax.shard_map(ours, in_specs=specs, out_specs=P("data"))
    assert check(cpu_mesh("explicit"), fn, plain, normal((8, 4), (4, 4, 16)), specs) == {"all-reduce"}


@pytest.mark.cuda_plugin
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit], ids=str)
def test_the_hopper_kernels_compile_for_two_gpus_without_a_gather(kind):
    mesh = jax.sharding.Mesh(offline.absent_gpus("H100", 2), ("model",), axis_types=(kind,))

    def spec(shape, *axes):
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=jax.NamedSharding(mesh, P(*axes)))

    def layer(x, weight):
        project = (((2,), (0,)), ((), ()))
        heads = pk.dot_general(x, weight, project, implementation="hopper")
        return pk.flash_attention(heads, heads, heads, is_causal=True, implementation="hopper")

    args = spec((1, 512, 256)), spec((256, 4, 64), None, "model")
    report = offline.compile_for_gpu(layer, *args)
    assert report.hlo.count('custom_call_target="mosaic_gpu') >= 2
    assert not collectives(report.compiled)


@pytest.mark.parametrize("kind", ["explicit", "automatic"])
def test_a_gate_gathers_fully_sharded_weights_and_leaves_the_tokens_in_place(kind):
    mesh, arrays = cpu_mesh(kind), normal((16, 8), (8, 32), (8, 32))
    with jax.set_mesh(mesh):
        args = place(mesh, arrays, (P("data"), P("data", "model"), P("data", "model")))
        compiled = jax.jit(pk.gated_matmul).lower(*args).compile()
        got = compiled(*args)
    assert set(collectives(compiled)) == {"all-gather"}
    assert_close(got, pk.gated_matmul(*arrays))
