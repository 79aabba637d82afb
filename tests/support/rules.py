"""Elementwise functions whose own derivative rules differ from what JAX would derive."""

import jax
import jax.numpy as jnp

rounding = jax.custom_jvp(lambda x: jnp.round(x))
rounding.defjvp(lambda primals, tangents: (jnp.round(*primals), *tangents))


def with_backward(rule):
    """The identity, whose gradient is `rule(x, d_out)`."""
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, x), lambda x, d_out: (rule(x, d_out),))
    return identity


reversed_gradient = with_backward(lambda _, d_out: -d_out)
clipping_its_gradient = with_backward(lambda _, d_out: jnp.clip(d_out, -0.1, 0.1))

sign_within_a_deviation = jax.custom_jvp(lambda x: jnp.sign(x))
sign_within_a_deviation.defjvps(lambda tangent, _, x: jnp.where(abs(x) < jnp.std(x), tangent, 0))

clipping_in_training = jax.custom_vjp(lambda x: x)
clipping_in_training.defvjp(lambda x: (jnp.clip(x, -1, 1), None), lambda _, d_out: (d_out,))
