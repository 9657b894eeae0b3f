"""The chosen experts' projections in plain JAX."""

import jax
import jax.numpy as jnp

from pallas_kernels.common.matrix import Matrix
from pallas_kernels.common.multiply import multiply
from pallas_kernels.matmul.reference import normalize


def project_experts(
    x: jax.Array,
    weights: Matrix,
    chosen: jax.Array,
    layer: jax.Array,
    gain: jax.Array | None,
    eps: float,
    gate: Matrix | None,
) -> jax.Array:
    x = x.astype(jnp.float32) if gain is None else normalize(x, gain[layer], eps)

    def project(choice: tuple[jax.Array, jax.Array]) -> jax.Array:
        row, expert = choice
        out = multiply(row, weights.at(layer).at(expert))
        return out if gate is None else out * jax.nn.silu(multiply(row, gate.at(layer).at(expert)))

    rows = jnp.broadcast_to(x, (len(chosen), x.shape[1]))
    return jax.lax.map(project, (rows, chosen.clip(0, weights.shape[1] - 1)))
