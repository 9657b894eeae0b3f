"""The SwiGLU feed-forward block."""

import jax
from flax import nnx
from jaxtyping import Array, Float32

from qwen3_jax.model.linear import Linear
from qwen3_jax.model.params import Params


class MLP(nnx.Module):
    def __init__(self, params: Params):
        self.gate = Linear(**params["gate"])
        self.up = Linear(**params["up"])
        self.down = Linear(**params["down"])

    def __call__(self, x: Float32[Array, "batch time hidden"]) -> Float32[Array, "batch time hidden"]:
        return self.down(jax.nn.silu(self.gate(x)) * self.up(x))
