"""A few tokens' Gated DeltaNet in plain JAX, one after another."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.common.delta_rule import delta_rule, unit
from pallas_kernels.common.recurrent import DeltaWeights


def delta_step(
    inputs: Array, past: Array, state: Array, layer: Array, counts: Array, weights: DeltaWeights, eps: float
) -> tuple[Array, Array, Array]:
    taps, rate, step_bias, gain = (jnp.asarray(stack)[layer] for stack in weights)
    batch, heads, group, key_dim, value_dim = state.shape[1:]
    sizes = [taps.shape[-1], group * value_dim, group]

    def take_in(before: tuple[Array, Array], token: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
        inputs, index = token
        qkv, gate, strength, step = jnp.split(inputs, np.cumsum(sizes), axis=-1)
        line = jnp.concatenate([before[0], qkv[:, :, None]], axis=2)
        q, k, v = jnp.split(jax.nn.silu((line * taps).sum(2, keepdims=True)), [key_dim, 2 * key_dim], axis=-1)

        v, gate = (part.reshape(batch, heads, group, 1, value_dim) for part in (v, gate))
        strength, log_decay = jax.nn.sigmoid(strength), -rate * jax.nn.softplus(step + step_bias)
        out, new = delta_rule(unit(q) * key_dim**-0.5, unit(k), v, strength[..., None], log_decay[..., None], before[1])
        out *= lax.rsqrt((out * out).mean(-1, keepdims=True) + eps) * gain * jax.nn.silu(gate)

        def if_real(after: Array, before: Array) -> Array:
            return jnp.where((index < counts).reshape(batch, *[1] * (after.ndim - 1)), after, before)

        return jax.tree.map(if_real, (line[:, :, 1:], new), before), out[..., 0, :]

    past, state, tokens = jnp.asarray(past), jnp.asarray(state), (inputs.swapaxes(0, 1), jnp.arange(inputs.shape[1]))
    (new_past, new_state), out = lax.scan(take_in, (past[layer], state[layer]), tokens)
    return out.swapaxes(0, 1), past.at[layer].set(new_past), state.at[layer].set(new_state)
