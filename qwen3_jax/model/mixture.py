"""A mixture of experts in the place of the MLP: a router sends each token to a few of many small MLPs."""

import jax
from flax import nnx
from jaxtyping import Array, Float, Float32

from pallas_kernels.common.operands import Implementation
from pallas_kernels.common.routing import route
from pallas_kernels.expert_matmul import apply_experts
from qwen3_jax.config import ExpertsConfig
from qwen3_jax.model.linear import Linear
from qwen3_jax.model.mlp import MLP
from qwen3_jax.model.params import Params

_EXPERT_MATRICES = ("gate", "up", "down")


class Mixture(nnx.Module):
    def __init__(self, shape: ExpertsConfig, params: Params):
        self.shape = shape
        self.router = Linear(**params["router"])
        self.experts = nnx.Dict({name: Linear(**params["experts"][name]) for name in _EXPERT_MATRICES})
        self.shared = MLP("swiglu", params["shared"]) if shape.shared_size else None
        self.shared_gate = Linear(**params["shared_gate"]) if shape.shared_size else None

    def __call__(
        self, x: Float[Array, "batch time hidden"], implementation: Implementation
    ) -> Float32[Array, "batch time hidden"]:
        rows = x.reshape(-1, x.shape[-1])
        chosen, shares = route(self.router(rows), self.shape.chosen, self.shape.normalized)
        matrices = (self.experts[name].matrix for name in _EXPERT_MATRICES)
        outputs = apply_experts(rows, chosen, *matrices, implementation=implementation)
        y = (shares[..., None] * outputs).sum(1)
        if self.shared is not None and self.shared_gate is not None:
            y += jax.nn.sigmoid(self.shared_gate(rows)) * self.shared(rows)
        return y.reshape(x.shape)
