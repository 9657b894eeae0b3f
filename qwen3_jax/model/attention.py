"""Grouped-query attention, from the projections in to the projection out."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Float32

from pallas_kernels import KeyValues
from pallas_kernels.common.rope import rotate
from qwen3_jax.cache import Cache
from qwen3_jax.config import ModelConfig
from qwen3_jax.model.cached_attention import cached_attention
from qwen3_jax.model.context import Context, Place
from qwen3_jax.model.hooks import Hooks
from qwen3_jax.model.linear import Linear
from qwen3_jax.model.norm import Norm
from qwen3_jax.model.params import Params
from qwen3_jax.model.sequence_attention import attention_within
from qwen3_jax.model.sharded_attention import on_each_device


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, params: Params):
        self.config = config
        self.qkv = Linear(**params["qkv"])
        self.q_norm = Norm(config.norm, config.norm_eps, **params["q_norm"]) if config.qk_norm else None
        self.k_norm = Norm(config.norm, config.norm_eps, **params["k_norm"]) if config.qk_norm else None
        self.out = Linear(**params["out"])

    def __call__(
        self, x: Float[Array, "batch time hidden"], context: Context, cache: Cache | None, place: Place, hooks: Hooks
    ) -> tuple[Float32[Array, "batch time hidden"], Cache | None]:
        batch, time, _ = x.shape
        config, group = self.config, self.config.group_size
        heads = self.qkv(x).reshape(batch, time, config.num_kv_heads, -1, config.head_dim)
        q = heads[:, :, :, :group].reshape(batch, time, config.num_heads, config.head_dim)
        k, v = heads[:, :, :, group], heads[:, :, :, group + 1]
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = (rotate(part, context.position.cos, context.position.sin) for part in (q, k))

        index, reach = place.among_its_kind, self._reach(place.layer)
        if cache and cache.key_balance is not None:
            q, k = q * cache.key_balance[index], k / cache.key_balance[index]
        kv = cache.kv if cache else None
        mixed, kv = on_each_device(_attend, context, hooks, kv)(q.astype(x.dtype), k, v, kv, index, reach)
        if config.attention_gate:
            mixed *= jax.nn.sigmoid(heads[:, :, :, group + 2 :].reshape(mixed.shape))
        return self.out(mixed.reshape(batch, time, -1).astype(x.dtype)), cache and dataclasses.replace(cache, kv=kv)

    def _reach(self, layer: Array | int) -> Array | None:
        """This layer's sliding window. The layers share one program, so a layer without one gets an endless one."""
        if self.config.sliding_window is None:
            return None
        return jnp.array([window or jnp.iinfo(jnp.int32).max for window in self.config.layer_windows])[layer]


def _attend(
    context: Context,
    q: Array,
    k: Array,
    v: Array,
    kv: KeyValues | None,
    layer: Array,
    reach: Array | None,
    hooks: Hooks,
) -> tuple[Array, KeyValues | None]:
    if kv is None:
        return attention_within(q, k, v, context, reach, hooks), None
    return cached_attention(q, k, v, kv, layer, context, reach, hooks)
