"""Decode attention on Hopper."""

import jax
import jax.numpy as jnp

from pallas_kernels import operands, tiles
from pallas_kernels.hopper import cache_tiles, layouts
from pallas_kernels.hopper.attention import HEADS_PER_WARP, score_scale
from pallas_kernels.hopper.layouts import WARPS, Ref
from pallas_kernels.hopper.softmax import Partial
from pallas_kernels.hopper.split_attention import Block, split_attention
from pallas_kernels.key_values import KeyValues


def decode_attention(
    q: jax.Array, stack: KeyValues, layer: jax.Array, lengths: jax.Array, mask: jax.Array | None
) -> jax.Array:
    batch, q_heads, head_dim = q.shape
    operands.require(tiles.unsupported_head(head_dim, multiple=32))
    kv_heads = stack.keys.shape[2]
    group = q_heads // kv_heads
    padding = -group % WARPS if group > HEADS_PER_WARP else 0
    grouped = jnp.pad(q.reshape(batch, kv_heads, group, head_dim), [(0, 0), (0, 0), (0, padding), (0, 0)])
    stack = cache_tiles.with_aligned_scales(stack)
    out = split_attention(_begin, grouped, stack, layer, lengths, mask, group + padding, q.dtype)
    return out[:, :, :group].reshape(q.shape)


def _begin(block: Block, q_gmem: Ref) -> int:
    shape = block.queries_smem.shape
    layout = layouts.by_row(*shape)
    block.queries_smem[...] = layouts.load_float32(q_gmem.at[block.row, block.head], layout) * score_scale(shape[1])
    block.extra_part_smem.store(Partial.empty(shape, layout))
    return -1
