"""A mixture of experts in the place of the MLP: a router sends each token to a few of many small MLPs."""

import jax
from flax import nnx

from pallas_kernels.expert_matmul import can_share, run_experts
from pallas_kernels.expert_route import route
from qwen3_jax.config import ExpertsConfig
from qwen3_jax.model.blocks.block import BlockInputs, Residual
from qwen3_jax.model.blocks.mlp import MLP
from qwen3_jax.model.linear import Linear
from qwen3_jax.model.parameters.paths import Params

_EXPERT_MATRICES = ("gate", "up", "down")


class Mixture(nnx.Module):
    def __init__(self, shape: ExpertsConfig, params: Params):
        self.shape = shape
        self.router = Linear(**params["router"])
        self.experts = nnx.Dict({name: Linear(**params["experts"][name]) for name in _EXPERT_MATRICES})
        self.shared = MLP("swiglu", params["shared"]) if shape.shared_size else None
        self.shared_gate = Linear(**params["shared_gate"]) if shape.shared_size else None

    def __call__(self, inputs: BlockInputs, cache: None = None) -> tuple[Residual, None]:
        x, norm, layer, compute = inputs.x, inputs.norm, inputs.layer.mlp, inputs.context.compute
        rows = x.reshape(-1, x.shape[-1])
        chosen, shares = route(
            self.router(rows, layer, compute, norm=norm),
            chosen=self.shape.chosen,
            normalized=self.shape.normalized,
            implementation=compute.implementation,
        )
        rows, fused_norm = norm.fused(rows, layer)
        routed = [self.experts[name].matrix for name in _EXPERT_MATRICES]
        shared = self._shared_among(routed)
        outputs = run_experts(
            rows,
            chosen,
            *routed,
            layer=layer,
            shared=shared,
            **fused_norm,
            operand_dtype=compute.dtype,
            implementation=compute.implementation,
        )
        y = (shares[..., None] * outputs[:, : self.shape.chosen]).sum(1).reshape(x.shape)
        if self.shared is not None and self.shared_gate is not None:
            for_all = outputs[:, -1].reshape(x.shape) if shared else self.shared(inputs._replace(residual=None))[0]
            y += jax.nn.sigmoid(self.shared_gate(x, layer, compute, norm=norm)) * for_all
        return y if inputs.residual is None else inputs.residual + y, cache

    def _shared_among(self, routed: list) -> list | None:
        """The shared expert's matrices, if it can run as one more of the routed ones."""
        if self.shared is None:
            return None
        linears = [getattr(self.shared, name) for name in _EXPERT_MATRICES]
        matrices = [linear.matrix for linear in linears]
        is_plain = all(linear.update is None and linear.bias is None for linear in linears)
        return matrices if is_plain and can_share(routed, matrices) else None
