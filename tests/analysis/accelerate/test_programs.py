"""Control flow, transformations, meshes and arguments around what is replaced."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name, print_saved_residuals

import pallas_kernels as pk
from pallas_kernels.analysis.accelerate import products, verdict
from pallas_kernels.core.chip import H100
from tests.analysis.accelerate.checks import array, check, on, reasons, replaced, rewrites
from tests.support.comparing import assert_close, normal
from tests.support.meshes import collectives, cpu_mesh, place
from tests.support.programs import kernel_calls

X, W = normal((2, 8, 16), (16, 16))
W = W / 4
POLICIES = jax.checkpoint_policies


def layer(x, w):
    return jax.nn.gelu(x @ w) + x


def block(x, w):
    heads = (x @ w).reshape(*x.shape[:2], -1, 4)
    return jax.nn.dot_product_attention(heads, heads, heads, is_causal=True).reshape(*x.shape[:2], -1)


AROUND = {
    "jit": lambda x, w: jax.jit(lambda x: (x, 2.0, layer(x, w)))(x),
    "a match across jits": lambda x, w: jax.jit(jax.nn.gelu)(jax.jit(jnp.matmul)(x, w)) + x,
    "scan": lambda x, w: lax.scan(
        lambda c, s: (layer(c, w) * s, (c.sum(), s)), x, jnp.arange(3.0), reverse=True
    ),
    "scan over weights": lambda x, w: lax.scan(
        lambda c, w: (layer(c, w), None), x, jnp.stack([w, -w]), unroll=2
    ),
    "cond": lambda x, w: lax.cond(x[0, 0, 0] > 0, layer, lambda x, w: -x, x, w),
    "switch": lambda x, w: lax.switch(jnp.argmax(w[0]) * 0 + 1, [jnp.sin, lambda x: layer(x, w), jnp.cos], x),
    "checkpoint": jax.checkpoint(layer),
    "checkpoint by argument": jax.checkpoint(layer, prevent_cse=(True, False)),
    "vmap": jax.vmap(layer, (0, None)),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.quick] * (x in ("scan", "checkpoint"))) for x in AROUND]
)
def test_it_looks_inside(name):
    (description,) = replaced(check(AROUND[name], X, W))
    assert description.endswith("an activation, a residual")


def test_it_looks_inside_both_parts_of_a_while():
    def fn(x, w):
        return lax.while_loop(
            lambda c: (c[0] < 3) & ((c[1] @ w).sum() < 1e9), lambda c: (c[0] + 1, layer(c[1], w)), (0, x)
        )

    assert len(replaced(rewrites(fn, X, W, implementation="xla"))) == 2
    assert_close(jax.jit(pk.accelerate(fn, implementation="xla"))(X, W), jax.jit(fn)(X, W))


def test_a_mapped_condition_keeps_its_loop():
    fn = jax.vmap(lambda x: lax.while_loop(lambda x: x.sum() < 0, lambda x: x @ W, x))
    assert reasons(rewrites(fn, X, implementation="xla")) == [
        "it is inside a while_loop whose condition vmap maps"
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", AROUND)
def test_outside_jit(name):
    def total(fn):
        return jax.value_and_grad(lambda w: sum(jnp.sum(x) for x in jax.tree.leaves(fn(X, w))))(W)

    assert_close(total(pk.accelerate(AROUND[name], implementation="xla")), total(AROUND[name]))


def test_a_users_derivative_rule_is_kept():
    @jax.custom_vjp
    def product(x, w):
        return x @ w

    product.defvjp(lambda x, w: (x @ w, None), lambda _, g: (g, jnp.ones_like(W)))

    @jax.custom_jvp
    def relu(x):
        return jnp.maximum(x, 0)

    relu.defjvps(lambda tangent, _, x: 3 * tangent)
    found = check(lambda x, w: relu(product(x, w) @ w), X, W)
    assert replaced(found) == ["float32[16, 16] @ [16, 16]"]
    assert reasons(found) == ["it is inside a function with its own derivative rule"]


@pytest.mark.parametrize("function", [jnp.tanh, jax.nn.relu])
def test_a_users_rule_for_a_function_of_jaxs_is_kept(function):
    straight_through = jax.custom_jvp(function)
    straight_through.defjvps(lambda tangent, *_: tangent)
    assert replaced(check(lambda x, w: straight_through(x @ w), X, W)) == ["float32[16, 16] @ [16, 16]"]


@pytest.mark.slow
def test_no_tracer_leaks():
    with jax.checking_leaks():
        assert replaced(rewrites(lambda x, w: AROUND["scan"](block(x, w), w), X, W, implementation="xla"))


def test_a_weak_result_stays_weak():
    fast = pk.accelerate(lambda: jnp.full((4, 4), 1.0) @ jnp.full((4, 4), 2.0), implementation="xla")
    assert jax.eval_shape(fast).weak_type


def test_x64_inside_the_function_is_left_alone():
    def fn(x, w):
        with jax.enable_x64():
            return (x.astype("float64") @ w.astype("float64")).astype("float32")

    assert "x64 is enabled only inside" in reasons(rewrites(fn, X, W, implementation="xla"))[0]


def test_symbolic_sizes_are_left_alone():
    def fn(x, w):
        mask = lax.slice(jnp.arange(x.shape[1]), [x.shape[1] - 16], [x.shape[1]]) > 2
        w = jax.nn.softmax(jnp.where(mask, w @ w, -1e9)) @ w
        return x.reshape(-1, 16) @ w + x.reshape(-1, 16)

    x = array(*jax.export.symbolic_shape("b, t, 16", constraints=["t >= 16"]), dtype="float32")
    found = rewrites(fn, x, W, implementation="xla")
    assert replaced(found, "attention")
    assert reasons(found) == ["kernels are built for fixed sizes, not symbolic ones"]


def test_arguments_and_results_need_not_be_arrays():
    def fn(inputs, mode, *, depth, table):
        x = inputs["x"]
        for _ in range(depth if mode == "deep" and table[0] else 0):
            x = layer(x, inputs["w"])
        return {"out": x, "mode": mode, "depth": depth, "nothing": None, "one": jnp.float32(1)}

    got, want = (
        f({"x": jnp.asarray(X), "w": W}, "deep", depth=2, table=np.ones(1))
        for f in (pk.accelerate(fn, implementation="xla"), fn)
    )
    assert_close(got.pop("out"), want.pop("out"))
    assert got == want and type(got["depth"]) is int and isinstance(got["one"], jax.Array)


def test_returned_dicts_keep_their_order():
    def fn(x, w):
        return [{"out": x @ w, 1: collections.defaultdict(list, up=x, down=w)}]

    (got,) = pk.accelerate(fn, implementation="xla")(X, W)
    assert list(got) == ["out", 1] and list(got[1]) == ["up", "down"] and got[1]["missing"] == []
    assert_close([got["out"], got[1]["up"], got[1]["down"]], [X @ W, X, W])


def test_effects_happen_once_and_in_order():
    seen = []

    def fn(x, w):
        total = jax.new_ref(0.0)
        jax.debug.callback(lambda: seen.append("before"), ordered=True)
        y = x @ w
        jax.debug.callback(lambda y: seen.append(y.shape), y, ordered=True)
        total[...] += y.sum()
        return jax.nn.relu(y), total[...]

    got = jax.jit(pk.accelerate(fn, implementation="xla"))(X, W)
    jax.effects_barrier()
    assert seen == ["before", X.shape]
    assert_close(got, fn(X, W))


def test_a_jitted_function_is_rewritten_and_compiled_once():
    fast = pk.accelerate(jax.jit(layer), implementation="xla")
    assert_close(fast(X, W), layer(X, W))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pallas_kernels.analysis.accelerate.plan.Judge.objection", None)
        assert_close(fast(X + 1, W), layer(X + 1, W))
        with pytest.raises(TypeError, match="not callable"):
            fast(X[:1], W)


@pytest.mark.slow
def test_plain_jax_has_forward_mode_and_second_derivatives():
    def curvature(fn):
        return jax.jit(lambda w: jax.jvp(jax.grad(lambda w: (fn(X, w) ** 2).sum()), (w,), (w,)))(W)

    assert_close(curvature(pk.accelerate(block, implementation="xla")), curvature(block))


@pytest.mark.slow
def test_the_kernels_primitive_gives_the_same_under_vmap():
    query, key = normal((2, 1, 128, 2, 16), (1, 128, 1, 16), dtype=jnp.bfloat16)
    attend = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    with on("H100"):
        mapped = jax.vmap(pk.accelerate(attend), (0, None, None))
        assert kernel_calls(mapped, query, key, key) == {"attention.forward": 1}
        got = jax.jit(mapped)(query, key, key)
    assert_close(got, jax.vmap(attend, (0, None, None))(query, key, key), 2e-2)


def big_layer(x, w):
    heads = checkpoint_name(x @ w, "heads").reshape(*x.shape[:2], -1, 128)
    attended = jax.nn.dot_product_attention(heads, heads, heads).reshape(x.shape)
    return jnp.sin(jax.nn.gelu(jnp.sin(attended) @ w) @ w).astype("float32").sum()


@pytest.mark.parametrize(
    ("policy", "matmuls", "attentions"),
    [
        (None, 6, 2),
        (POLICIES.dots_saveable, 3, 1),
        (POLICIES.dots_with_no_batch_dims_saveable, 3, 2),
        (POLICIES.offload_dot_with_no_batch_dims("device", "pinned_host"), 3, 2),
        (POLICIES.save_only_these_names("heads"), 5, 2),
        (POLICIES.everything_saveable, 3, 1),
    ],
)
def test_a_policy_saves_what_it_saved(policy, matmuls, attentions):
    step = jax.value_and_grad(pk.accelerate(jax.checkpoint(big_layer, policy=policy)), (0, 1))
    with on("H100"):
        calls = kernel_calls(step, array(2, 1024, 1024), array(1024, 1024))
    assert (calls["matmul.forward"], calls["attention.forward"]) == (matmuls, attentions)


def test_saving_products_saves_no_more_than_it_did(capsys):
    def saved(wrap):
        mlp = jax.checkpoint(lambda x, w: jnp.sin(jax.nn.gelu(x @ w) @ w), policy=POLICIES.dots_saveable)
        with on("H100"):
            print_saved_residuals(wrap(mlp), array(2048, 1024), array(1024, 1024))
        return sorted(line.split()[0] for line in capsys.readouterr().out.splitlines())

    assert saved(pk.accelerate) == saved(lambda fn: fn)


@pytest.mark.parametrize("kind", [pytest.param("automatic", marks=pytest.mark.slow), "explicit"])
def test_a_sharded_program_gives_the_same_and_sends_no_more(kind):
    with jax.set_mesh(mesh := cpu_mesh(kind)):
        x, w = place(mesh, (X, W), (jax.P("data"), jax.P(None, "model")))
        assert len(replaced(check(block, x, w))) == 2
        fast, plain = (
            jax.jit(fn).lower(x, w).compile() for fn in (pk.accelerate(block, implementation="xla"), block)
        )
    assert collectives(fast) == collectives(plain)
    assert fast.output_shardings.is_equivalent_to(plain.output_shardings, 3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["automatic", "explicit", "mixed", "manual"])
def test_the_kernels_primitive_on_a_mesh(kind, monkeypatch):
    monkeypatch.setattr(verdict, "current_chip", lambda: H100)
    monkeypatch.setattr(products, "SHORTEST_SIDE", 1)
    monkeypatch.setattr(products, "FEWEST_MULTIPLICATIONS", 1)

    def model(x, w, ids):
        heads = (x @ w).reshape(*x.shape[:2], -1, 16)
        mask = (ids[:, None, :, None] == ids[:, None, None, :]) & (ids[:, None, None, :] > 0)
        out = jax.nn.dot_product_attention(heads, heads, heads, mask=mask, is_causal=True)
        return out.reshape(*x.shape[:2], -1) * (jax.nn.silu(x @ w) * (x @ (w * 2)))

    x, w = normal((2, 128, 32), (32, 64), dtype=jnp.bfloat16)
    specs = jax.P("data"), jax.P(None, "model"), jax.P("data")
    with jax.set_mesh(mesh := cpu_mesh(kind.replace("manual", "explicit"), (2, 2))):
        args = place(mesh, (x, w / 8, np.tile(np.arange(128) // 50, (2, 1))), specs)
        if kind == "manual":
            model = jax.shard_map(model, in_specs=specs, out_specs=jax.P("data", None, "model"))
        found = check(model, *args, implementation=None, tolerance=3e-2)
    assert len(replaced(found)) == len(found) == 3


def test_a_sum_over_explicit_axes_is_left_to_xla():
    fn = functools.partial(jnp.matmul, out_sharding=jax.P("data"))
    with jax.set_mesh(mesh := cpu_mesh("explicit", (2, 2))):
        x, w = place(mesh, (X, W), (jax.P("data", None, "model"), jax.P("model")))
        found = rewrites(fn, x, w, implementation="xla")
    assert reasons(found) == ["both its factors split its sum over explicit mesh axes"]


def test_a_partly_manual_mesh_is_left_to_xla():
    mesh = cpu_mesh("automatic")
    fn = jax.shard_map(
        layer, mesh=mesh, in_specs=(jax.P("data"), jax.P()), out_specs=jax.P("data"), axis_names={"data"}
    )
    (reason,) = reasons(rewrites(fn, array(2, 128, 128), array(128, 128), implementation="hopper"))
    assert "cannot split a kernel over automatic mesh axes" in reason


def test_shard_map_constraints_and_a_jits_shardings_keep_their_effect():
    mesh = cpu_mesh("automatic")
    by_column = jax.NamedSharding(mesh, jax.P(None, None, "model"))
    specs = {"in_specs": (jax.P("data"), jax.P(None, "model")), "out_specs": jax.P("data", None, "model")}
    assert len(replaced(check(jax.shard_map(block, mesh=mesh, **specs), X, W))) == 2

    def constrained(x, w):
        return jax.nn.relu(lax.with_sharding_constraint(x @ w, by_column))

    for fn in (constrained, jax.jit(layer, out_shardings=by_column)):
        assert replaced(rewrites(fn, X, W, implementation="xla"))
        assert jax.jit(pk.accelerate(fn, implementation="xla"))(X, W).sharding.is_equivalent_to(by_column, 3)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"fn": 3}, "fn must be a function"),
        ({"fn": layer, "compute_dtype": "int8"}, "compute_dtype must be"),
        ({"fn": layer, "implementation": "fast"}, "implementation='fast' is unknown"),
    ],
)
def test_bad_arguments_are_named_at_once(arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        pk.accelerate(**arguments)
