"""Running each token through its chosen experts, at a cost in proportion to those.

`lax.ragged_dot` would say this in a line, but on a CPU it multiplies every token by every expert.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.common.routing import in_blocks
from qwen3_jax.model.linear import project
from qwen3_jax.model.params import Params

_MAX_BLOCK = 512
# An accelerator is kept busy by several blocks at a time, at the price of a copy of their experts' weights.
_BLOCKS_AT_ONCE = 64


class ExpertLinear(nnx.Module):
    def __init__(self, weight: Float[Array, "*layers experts out in"]):
        self.weight = nnx.Param(weight)

    def __call__(self, x: Float32[Array, "rows in"], expert: Int32[Array, ""]) -> Float32[Array, "rows out"]:
        return project_by_one_of(x, self.weight[...], expert)


class Experts(nnx.Module):
    def __init__(self, count: int, params: Params):
        self.count = count
        self.gate = ExpertLinear(**params["gate"])
        self.up = ExpertLinear(**params["up"])
        self.down = ExpertLinear(**params["down"])

    def __call__(
        self, x: Float32[Array, "tokens hidden"], chosen: Int32[Array, "tokens chosen"]
    ) -> Float32[Array, "tokens chosen hidden"]:
        def run(block: tuple[Array, Array]) -> Float32[Array, "block hidden"]:
            expert, rows = block[0], x[block[1]]
            return self.down(jax.nn.silu(self.gate(rows, expert)) * self.up(rows, expert), expert)

        owners, tokens, places, _ = in_blocks(chosen, self.count, block_rows(chosen.size, self.count))
        at_once = None if jax.default_backend() == "cpu" else min(_BLOCKS_AT_ONCE, len(owners))
        return lax.map(run, (owners, tokens), batch_size=at_once).reshape(-1, x.shape[-1])[places]


def block_rows(choices: int, experts: int) -> int:
    """About an expert's fair share, so that padding less than doubles the work."""
    return min(-(-choices // experts), _MAX_BLOCK)


def project_by_one_of(
    x: Float32[Array, "rows in"], stack: Float[Array, "matrices out in"], index: Int32[Array, ""]
) -> Float32[Array, "rows out"]:
    if jax.default_backend() == "cpu":
        # Without the barrier, jax 0.10 widens a whole bfloat16 stack to float32 ahead of the loop.
        stack, index = lax.optimization_barrier((stack, index))
    elif len(x) == 1:
        # Unlike a matrix product, this fuses with the lookup, so that the matrix is not copied first.
        return (stack[index].astype(jnp.float32) * x).sum(-1)[None]
    return project(x, stack[index])
