"""The attention of a decode step in plain JAX."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.common.key_values import KeyValues
from pallas_kernels.common.position import Position
from pallas_kernels.decode_attention.reference import decode_attention
from pallas_kernels.kv_write.reference import write_kv


def attention_step(
    qkv: jax.Array,
    stack: KeyValues,
    layer: jax.Array,
    position: Position,
    q_gain: jax.Array | None,
    k_gain: jax.Array | None,
    eps: float,
    out_dtype: DTypeLike,
) -> tuple[jax.Array, KeyValues]:
    batch, _, _, head_dim = qkv.shape
    cos, sin = position.cos[:, None, None], position.sin[:, None, None]

    def rotate(x: jax.Array, gain: jax.Array | None) -> jax.Array:
        if gain is not None:
            x = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + eps) * gain[layer].astype(jnp.float32)
        low, high, unturned = jnp.split(x, [position.rotated_dim // 2, position.rotated_dim], axis=-1)
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin, unturned], axis=-1)

    q, k, v = jnp.split(qkv.astype(jnp.float32), [qkv.shape[2] - 2, qkv.shape[2] - 1], axis=2)
    q, k = rotate(q, q_gain), rotate(k, k_gain)
    stack = write_kv(stack, layer, k.swapaxes(1, 2), v.swapaxes(1, 2), position.slots, jnp.ones(batch, jnp.int32))
    out = decode_attention(q.reshape(batch, -1, head_dim), stack, layer, position.lengths, None)
    return out.reshape(q.shape).astype(out_dtype), stack
