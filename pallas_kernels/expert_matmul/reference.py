"""Each token through its chosen experts in plain JAX, at a cost in proportion to those.

`lax.ragged_dot` would say this in a line, but on a CPU it multiplies every token by every expert.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.common import routing
from pallas_kernels.common.device import profile
from pallas_kernels.common.matrix import Matrix
from pallas_kernels.common.multiply import GPU_FEW_TOKENS, multiply

_MOST_BLOCK_ROWS = 512


class Experts(NamedTuple):
    gate: Matrix
    up: Matrix
    down: Matrix

    def __call__(self, x: Float[Array, "rows hidden"]) -> Float32[Array, "rows hidden"]:
        """Of a single expert."""
        return multiply((jax.nn.silu(multiply(x, self.gate)) * multiply(x, self.up)).astype(x.dtype), self.down)


def run_experts(
    x: Float[Array, "tokens hidden"], chosen: Int32[Array, "tokens chosen"], routed: Experts, shared: Experts | None
) -> Float32[Array, "tokens chosen hidden"]:
    def run(block: tuple[Array, Array]) -> Float32[Array, "rows hidden"]:
        return Experts(*(matrix.at(block[0]) for matrix in routed))(x[block[1]])

    experts = routed.up.shape[0]
    rows = block_rows(chosen.size, experts)
    owners, places = routing.in_blocks(chosen, experts, rows)
    tokens = jnp.zeros(len(owners) * rows, jnp.int32).at[places].set(jnp.arange(len(x))[:, None], unique_indices=True)
    widens = rows > GPU_FEW_TOKENS and any(matrix.quantized for matrix in routed)
    # Weights that must be dequantized go one expert at a time: they are there to save memory.
    at_once = None if widens or not (most := profile().expert_blocks) else min(most, len(owners))
    out = lax.map(run, (owners.clip(max=experts - 1), tokens.reshape(-1, rows)), batch_size=at_once).reshape(
        -1, x.shape[-1]
    )[places]
    return out if shared is None else jnp.concatenate([out, shared(x)[:, None]], axis=1)


def block_rows(choices: int, experts: int) -> int:
    """About an expert's fair share, so that padding less than doubles the work."""
    return min(-(-choices // experts), _MOST_BLOCK_ROWS)
