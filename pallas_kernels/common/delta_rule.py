"""The gated delta rule for one token, in plain JAX."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32

Keys = Float32[Array, "batch key_heads time key_dim"]
Values = Float32[Array, "batch key_heads group time value_dim"]
Scalars = Float32[Array, "batch key_heads group time"]
State = Float32[Array, "batch key_heads group key_dim value_dim"]

UNIT_EPS = 1e-6


def delta_rule(
    q: Keys, k: Keys, v: Values, strength: Scalars, log_decay: Scalars, state: State
) -> tuple[Values, State]:
    """For one token. Each value head, of the group that shares a query and a key, updates and reads its `state`:

        state *= exp(log_decay)
        state += outer(k, strength * (v - k @ state))
        out = q @ state

    The output is worked out from the old state, so that both products take one pass over it.
    """
    q, k, decay = q[..., None], k[..., None], jnp.exp(log_decay)[..., None]
    recalled, answer = (decay * (state * vector).sum(-2, keepdims=True) for vector in (k, q))
    change = strength[..., None] * (v - recalled)
    return answer + (q * k).sum(-2, keepdims=True) * change, decay * state + k * change


def unit(x: Array) -> Array:
    return x * lax.rsqrt((x * x).sum(-1, keepdims=True) + UNIT_EPS)
