"""Each token through its chosen experts in plain JAX, at a cost in proportion to those.

`lax.ragged_dot` would say this in a line, but on a CPU it multiplies every token by every expert.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.common import routing
from pallas_kernels.common.device import profile
from pallas_kernels.common.matrix import Matrix
from pallas_kernels.common.multiply import GPU_FEW_TOKENS, multiply

_MOST_BLOCK_ROWS = 512


def run_experts(
    x: Float[Array, "tokens hidden"], chosen: Int32[Array, "tokens chosen"], gate: Matrix, up: Matrix, down: Matrix
) -> Float32[Array, "tokens chosen hidden"]:
    def run(block: tuple[Array, Array]) -> Float32[Array, "rows hidden"]:
        expert, rows = block[0], x[block[1]]
        activation = jax.nn.silu(multiply(rows, gate.at(expert))) * multiply(rows, up.at(expert))
        return multiply(activation.astype(x.dtype), down.at(expert))

    experts = up.shape[0]
    rows = block_rows(chosen.size, experts)
    owners, places, _ = routing.in_blocks(chosen, experts, rows)
    tokens = jnp.zeros(len(owners) * rows, jnp.int32).at[places].set(jnp.arange(len(x))[:, None], unique_indices=True)
    widens = rows > GPU_FEW_TOKENS and any(matrix.quantized for matrix in (gate, up, down))
    # Weights that must be dequantized go one expert at a time: they are there to save memory.
    at_once = None if widens or not (most := profile().expert_blocks) else min(most, len(owners))
    return lax.map(run, (owners, tokens.reshape(-1, rows)), batch_size=at_once).reshape(-1, x.shape[-1])[places]


def block_rows(choices: int, experts: int) -> int:
    """About an expert's fair share, so that padding less than doubles the work."""
    return min(-(-choices // experts), _MOST_BLOCK_ROWS)
