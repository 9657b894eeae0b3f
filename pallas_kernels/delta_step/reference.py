"""One token's Gated DeltaNet in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

UNIT_EPS = 1e-6


def delta_step(
    inputs: Array, past: Array, state: Array, layer: Array, active: Array, weights: tuple[Array, ...], eps: float
) -> tuple[Array, Array, Array]:
    taps, rate, step_bias, gain = (stack[layer] for stack in weights)
    heads, group, key_dim, value_dim = state.shape[2:]
    qkv, gate, strength, step = jnp.split(inputs, np.cumsum([taps.shape[-1], group * value_dim, group]), axis=-1)
    line = jnp.concatenate([past[layer, 0], qkv[:, None]], axis=1)
    q, k, v = jnp.split(jax.nn.silu((line * taps).sum(1)), [key_dim, 2 * key_dim], axis=-1)
    q, k = ((x * lax.rsqrt((x * x).sum(-1, keepdims=True) + UNIT_EPS))[:, None, :, None] for x in (q, k))

    new = state[layer, 0] * jnp.exp(-rate * jax.nn.softplus(step + step_bias))[..., None, None]
    new += k * (jax.nn.sigmoid(strength)[..., None] * (v.reshape(heads, group, -1) - (k * new).sum(2)))[:, :, None]
    out = (q * new).sum(2) * key_dim**-0.5
    out *= lax.rsqrt((out * out).mean(-1, keepdims=True) + eps) * gain * jax.nn.silu(gate.reshape(out.shape))

    def put(stack: Array, entry: Array) -> Array:
        return stack.at[layer, 0].set(jnp.where(active[0], entry, stack[layer, 0]))

    return out, put(past, line[:, 1:]), put(state, new)
