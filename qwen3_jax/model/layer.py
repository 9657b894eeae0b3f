"""One layer: mix the tokens, then transform each, and add both to the residual stream."""

from flax import nnx
from jaxtyping import Array, Float32

from qwen3_jax.cache import Cache
from qwen3_jax.config import ModelConfig
from qwen3_jax.model.attention import Attention
from qwen3_jax.model.context import Context, Place
from qwen3_jax.model.delta_net import GatedDeltaNet
from qwen3_jax.model.hooks import Hooks
from qwen3_jax.model.mixture import Mixture
from qwen3_jax.model.mlp import MLP
from qwen3_jax.model.norm import Norm
from qwen3_jax.model.params import Params

Residual = Float32[Array, "batch time hidden"]


class Layer(nnx.Module):
    """Every layer at once: each parameter has a leading layer axis, which `scan_layers` takes off."""

    def __call__(
        self, x: Residual, context: Context, cache: Cache | None, place: Place, hooks: Hooks
    ) -> tuple[Residual, Cache | None]:
        mix = self.attention if self.delta_net is None else self.delta_net
        mixed, cache = mix(self.attention_norm.operand(x), context, cache, place, hooks)
        x += hooks("attention", mixed)
        normed = self.mlp_norm.operand(x)
        transformed = self.mlp(normed, context.kernels.experts) if isinstance(self.mlp, Mixture) else self.mlp(normed)
        x += hooks("mlp", transformed)
        return hooks("residual", x), cache

    def __init__(self, config: ModelConfig, params: Params):
        self.attention_norm = Norm(config.norm, config.norm_eps, **params["attention_norm"])
        self.attention = Attention(config, params["attention"])
        self.delta_net = GatedDeltaNet(config, params["delta_net"]) if config.delta_net else None
        self.mlp_norm = Norm(config.norm, config.norm_eps, **params["mlp_norm"])
        self.mlp = Mixture(config.experts, params["mlp"]) if config.experts else MLP(config.activation, params["mlp"])
