"""A mixture of experts in the place of the MLP: a router sends each token to a few of many small MLPs."""

import jax
from flax import nnx
from jaxtyping import Array, Float32

from pallas_kernels.common.routing import route
from qwen3_jax.config import ExpertsConfig
from qwen3_jax.model.experts import Experts
from qwen3_jax.model.linear import Linear
from qwen3_jax.model.mlp import MLP
from qwen3_jax.model.params import Params


class Mixture(nnx.Module):
    def __init__(self, shape: ExpertsConfig, params: Params):
        self.shape = shape
        self.router = Linear(**params["router"])
        self.experts = Experts(shape.count, params["experts"])
        self.shared = MLP("swiglu", params["shared"]) if shape.shared_size else None
        self.shared_gate = Linear(**params["shared_gate"]) if shape.shared_size else None

    def __call__(self, x: Float32[Array, "batch time hidden"]) -> Float32[Array, "batch time hidden"]:
        rows = x.reshape(-1, x.shape[-1])
        chosen, shares = route(self.router(rows), self.shape.chosen, self.shape.normalized)
        y = (shares[..., None] * self.experts(rows, chosen)).sum(1)
        if self.shared is not None and self.shared_gate is not None:
            y += jax.nn.sigmoid(self.shared_gate(rows)) * self.shared(rows)
        return y.reshape(x.shape)
