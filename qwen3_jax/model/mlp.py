"""The feed-forward block: SwiGLU, or the classic one with GELU and no gate."""

import jax
from flax import nnx
from jaxtyping import Array, Float, Float32

from qwen3_jax.config import Activation
from qwen3_jax.model.linear import Linear
from qwen3_jax.model.params import Params


class MLP(nnx.Module):
    def __init__(self, activation: Activation, params: Params):
        self.activation = activation
        self.gate = Linear(**params["gate"]) if activation == "swiglu" else None
        self.up = Linear(**params["up"])
        self.down = Linear(**params["down"])

    def __call__(self, x: Float[Array, "*tokens hidden"]) -> Float32[Array, "*tokens hidden"]:
        if self.gate is None:
            activation = jax.nn.gelu(self.up(x), approximate=self.activation == "gelu_tanh")
        else:
            activation = jax.nn.silu(self.gate(x)) * self.up(x)
        return self.down(activation.astype(x.dtype))
