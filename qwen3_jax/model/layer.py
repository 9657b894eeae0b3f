"""One layer: mix the tokens, then transform each, and add both results to the residual stream."""

import dataclasses
from typing import cast

from flax import nnx

from pallas_kernels import KeyValues
from qwen3_jax.cache import Cache
from qwen3_jax.config import ModelConfig
from qwen3_jax.model.blocks.attention.module import Attention
from qwen3_jax.model.blocks.block import BlockCache, BlockInputs, Residual
from qwen3_jax.model.blocks.delta_net import GatedDeltaNet
from qwen3_jax.model.blocks.mixture import Mixture
from qwen3_jax.model.blocks.mlp import MLP
from qwen3_jax.model.context import Context, LayerIndex
from qwen3_jax.model.hooks import Hooks
from qwen3_jax.model.norm import Norm
from qwen3_jax.model.parameters.paths import Params
from qwen3_jax.model.sharded import run_block


class Layer(nnx.Module):
    """Every layer at once: each parameter has a leading layer axis, and `index` says which layer runs.

    Its blocks are written in the fused operations of `pallas_kernels`, each of which runs its kernel where it can.
    """

    def __call__(
        self, x: Residual, cache: Cache | None, context: Context, index: LayerIndex, hooks: Hooks
    ) -> tuple[Residual, Cache | None]:
        def add(site: str, part: str, norm: Norm, x: Residual, state: BlockCache) -> tuple[Residual, BlockCache]:
            """`x + block(norm(x))`. The block's last projection does the sum, unless a hook must come before it."""
            hooked = hooks.wants(site)
            inputs = BlockInputs(x, norm, None if hooked else x, context, index, hooks)
            y, state = self.run_block(part, inputs, state)
            return x + hooks(site, y) if hooked else y, state

        kv, recurrent = (None, None) if cache is None else (cache.kv, cache.recurrent)
        if self.delta_net is None:  # In a hybrid, `scan_layers` leaves each layer only its own one of the two.
            x, kv = add("attention", "attention", self.attention_norm, x, kv)
        else:
            x, recurrent = add("attention", "delta_net", self.attention_norm, x, recurrent)
        x, _ = add("mlp", "mlp", self.mlp_norm, x, None)
        return hooks("residual", x), cache and dataclasses.replace(cache, kv=cast(KeyValues, kv), recurrent=recurrent)

    def run_block(self, part: str, inputs: BlockInputs, cache: BlockCache) -> tuple[Residual, BlockCache]:
        return run_block(part, getattr(self, part), inputs, cache)

    def __init__(self, config: ModelConfig, params: Params):
        self.attention_norm = Norm(config.norm, config.norm_eps, **params["attention_norm"])
        self.attention = Attention(config, params["attention"])
        self.delta_net = GatedDeltaNet(config, params["delta_net"]) if config.delta_net else None
        self.mlp_norm = Norm(config.norm, config.norm_eps, **params["mlp_norm"])
        self.mlp = Mixture(config.experts, params["mlp"]) if config.experts else MLP(config.activation, params["mlp"])
