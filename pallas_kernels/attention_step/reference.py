"""The attention of a decode step in plain JAX."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.common.key_values import KeyValues
from pallas_kernels.common.position import Position
from pallas_kernels.common.rope import rotate
from pallas_kernels.decode_attention.reference import decode_attention
from pallas_kernels.kv_write.reference import write_kv
from pallas_kernels.prefill_attention.reference import prefill_attention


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
    batch, tokens, _, _, head_dim = qkv.shape

    def rotated(x: jax.Array, gain: jax.Array | None) -> jax.Array:
        if gain is not None:
            x = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + eps) * gain[layer].astype(jnp.float32)
        return rotate(x.reshape(batch, tokens, -1, head_dim), position.cos, position.sin)

    qkv, counts = qkv.astype(jnp.float32), position.counts(stack)
    q, k, v = rotated(qkv[:, :, :, :-2], q_gain), rotated(qkv[:, :, :, -2], k_gain), qkv[:, :, :, -1]
    stack = write_kv(stack, layer, k, v, position.slots, counts)
    if tokens == 1:
        return decode_attention(q[:, 0], stack, layer, position.lengths, None)[:, None].astype(out_dtype), stack
    return prefill_attention(q.astype(out_dtype), stack, layer, position.slots, counts), stack
