"""One layer: mix the tokens, then transform each, and add both to the residual stream."""

from typing import NamedTuple

from flax import nnx
from jaxtyping import Array, Float32

from pallas_kernels import KeyValues
from pallas_kernels.common.recurrent import Recurrent
from qwen3_jax.config import ModelConfig
from qwen3_jax.model.activations import Tap
from qwen3_jax.model.attention import Attention
from qwen3_jax.model.delta_net import GatedDeltaNet
from qwen3_jax.model.mixture import Mixture
from qwen3_jax.model.mlp import MLP
from qwen3_jax.model.norm import Norm
from qwen3_jax.model.params import Params
from qwen3_jax.model.rope import Rotation
from qwen3_jax.model.spans import Span

Residual = Float32[Array, "batch time hidden"]


class Held(NamedTuple):
    """What the layers hold of earlier tokens: the arrays of a cache that they read and write, if there is one."""

    kv: KeyValues | None = None
    recurrent: Recurrent | None = None


class Layer(nnx.Module):
    """Every layer at once: each parameter has a leading layer axis, which `scan_layers` takes off."""

    def __call__(self, x: Residual, rotate: Rotation, span: Span, held: Held, tap: Tap) -> tuple[Residual, Held]:
        kv, recurrent = held
        if self.delta_net is None:
            mixed, kv = self.attention(self.attention_norm(x), rotate, span, kv, tap)
        else:
            mixed, recurrent = self.delta_net(self.attention_norm(x), span, recurrent, tap.index)
        x += tap("attention", mixed)
        x += tap("mlp", self.mlp(self.mlp_norm(x)))
        return tap("residual", x), Held(kv, recurrent)

    def __init__(self, config: ModelConfig, params: Params):
        self.attention_norm = Norm(config.norm, config.norm_eps, **params["attention_norm"])
        self.attention = Attention(config, params["attention"])
        self.delta_net = GatedDeltaNet(config, params["delta_net"]) if config.delta_net else None
        self.mlp_norm = Norm(config.norm, config.norm_eps, **params["mlp_norm"])
        self.mlp = Mixture(config.experts, params["mlp"]) if config.experts else MLP(config.activation, params["mlp"])
