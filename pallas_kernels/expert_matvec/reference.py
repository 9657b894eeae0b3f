"""The chosen experts' projections in plain JAX."""

import jax
import jax.numpy as jnp

from pallas_kernels.matmul.reference import normalize


def project_experts(
    x: jax.Array,
    weights: jax.Array,
    chosen: jax.Array,
    layer: jax.Array,
    gain: jax.Array | None,
    eps: float,
    gate: jax.Array | None,
) -> jax.Array:
    x = x.astype(jnp.float32) if gain is None else normalize(x, gain[layer], eps)

    def times(stack: jax.Array) -> jax.Array:
        return (stack[layer, chosen].astype(jnp.float32) * x[:, None]).sum(-1)

    return times(weights) if gate is None else jax.nn.silu(times(gate)) * times(weights)
