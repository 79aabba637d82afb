import collections

import jax
import jax.numpy as jnp
import pytest

import pallas_kernels as pk
from pallas_kernels.dispatch.recording import count
from tests.support.meshes import cpu_mesh


def passes(function, *arguments):
    found = collections.Counter()
    for choice, calls in count(function, *arguments).items():
        found[str(choice.problem.pass_name)] += calls
    return found


def layers(x, policy=None):
    layer = jax.checkpoint(lambda x: jnp.sin(pk.flash_attention(x, x, x)), policy=policy)
    return jax.lax.scan(lambda x, _: (layer(x), None), x, length=7)[0].sum()


def test_a_recomputed_pass_counts_twice():
    x, step = jax.ShapeDtypeStruct((2, 16, 4, 8), jnp.float32), jax.value_and_grad(layers)
    assert passes(step, x) == {"forward": 14, "backward": 7}
    assert passes(step, x, pk.checkpoint_policy()) == {"forward": 7, "backward": 7}


@pytest.mark.parametrize("kind", ["explicit", "automatic"])
def test_a_sharded_call_counts_as_on_one_device(kind):
    with jax.set_mesh(mesh := cpu_mesh(kind)):
        placement = jax.NamedSharding(mesh, jax.P("data", None, "model"))
        x = jax.ShapeDtypeStruct((2, 16, 4, 8), jnp.float32, sharding=placement)
        assert passes(layers, x) == {"forward": 7}


def test_each_chunk_of_a_loss_head_counts():
    def loss(x, w):
        return pk.linear_cross_entropy(x, w, jnp.zeros(40, jnp.int32), chunk_size=8)

    x, w = jnp.ones((40, 16)), jnp.ones((16, 32))
    assert list(count(jax.grad(loss, (0, 1)), x, w).values()) == [5, 5, 5]
