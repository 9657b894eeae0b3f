"""Prefill attention in plain JAX: the kernel's reference, and the implementation on every other device."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int32

from pallas_kernels.common.device import profile
from pallas_kernels.common.key_values import KeyValues
from pallas_kernels.common.online_softmax import attend_in_tiles


def prefill_attention(
    q: Float[Array, "batch time q_heads head_dim"],
    stack: KeyValues,
    layer: Int32[Array, ""],
    offsets: Int32[Array, " batch"],
    counts: Int32[Array, " batch"],
    *,
    window: ArrayLike | None = None,
    keep_first: int = 0,
    causal: ArrayLike = True,
) -> Float[Array, "batch time q_heads head_dim"]:
    batch, time, q_heads, head_dim = q.shape
    kv_heads, counts = stack.keys.shape[2], jnp.minimum(counts, time)[:, None]
    tile = profile().prefill_tile
    block = min(tile, time)
    blocks = -(-time // block)

    def attend_block(first: Array, queries: Array) -> Array:
        tokens = first + jnp.tile(jnp.arange(block), q_heads // kv_heads)
        real, own_slots = tokens < counts, (offsets[:, None] + tokens)[..., None]
        last = jnp.where(real, offsets[:, None] + jnp.where(causal, tokens, counts - 1), -1)[..., None]

        def visible(slots: Array) -> Array:
            return (slots <= last) & (window is None or (abs(own_slots - slots) < window) | (slots < keep_first))

        start = 0 if window is None or keep_first else offsets.min() + first + 1 - window
        groups = queries.reshape(batch, kv_heads, -1, head_dim)
        out = attend_in_tiles(groups, stack, layer, visible, tile=tile, start=start, stop=last.max() + 1)
        return jnp.where(real[:, None, :, None], out, 0).astype(q.dtype).reshape(queries.shape)

    padded = jnp.pad(q, ((0, 0), (0, blocks * block - time), (0, 0), (0, 0)))
    by_block = padded.reshape(batch, blocks, block, q_heads, head_dim).transpose(1, 0, 3, 2, 4)
    out = lax.map(lambda inputs: attend_block(*inputs), (jnp.arange(blocks) * block, by_block))
    return out.transpose(1, 0, 3, 2, 4).reshape(padded.shape)[:, :time]
