"""What JAX can do to a forward pass. Each takes a function of one float array, and that array."""

import jax
import jax.numpy as jnp


def loss(f):
    return lambda x: jnp.sin(f(x).astype(jnp.float32)).sum()


def along(f, x):
    return jax.jvp(f, (x,), (jnp.flip(x, 1),))[1]


def several(x):
    return jnp.stack([x, jnp.flip(x, -1)], axis=1)


TRANSFORMATIONS = {
    "value": lambda f, x: f(x),
    "grad": lambda f, x: jax.grad(loss(f))(x),
    "grad with remat": lambda f, x: jax.grad(jax.checkpoint(loss(f)))(x),
    "jvp": along,
    "jvp of grad": lambda f, x: along(jax.grad(loss(f)), x),
    "grad of jvp": lambda f, x: jax.grad(lambda x: along(loss(f), x))(x),
    "grad of grad": lambda f, x: jax.grad(lambda x: jnp.square(jax.grad(loss(f))(x)).sum())(x),
    "vmap of grad": lambda f, x: jax.vmap(jax.grad(loss(f)), 1)(several(x)),
    "grad of vmap": lambda f, x: jax.grad(loss(jax.vmap(f, 1)))(several(x)),
}
