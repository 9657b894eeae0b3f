"""The attention of a decode step on Hopper: decode attention that also takes in the new token."""

import functools

import jax
from jax.typing import DTypeLike

from pallas_kernels.common import operands, tiles
from pallas_kernels.common.key_values import KeyValues
from pallas_kernels.common.position import Position
from pallas_kernels.hopper import cache_tiles, layouts, new_token
from pallas_kernels.hopper.split_attention import Block, split_attention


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
    group, head_dim = qkv.shape[2] - 2, qkv.shape[3]
    operands.require(tiles.unsupported_new_token(group, head_dim) or tiles.unsupported_rotation(position.rotated_dim))
    inputs = (qkv, position.slots, position.cos, position.sin, q_gain, k_gain)
    begin = functools.partial(_begin, eps)
    return cache_tiles.updating(
        stack,
        lambda refs: split_attention(begin, inputs, refs, layer, position.lengths, None, group, out_dtype),
        jax.ShapeDtypeStruct((*qkv.shape[:2], group, head_dim), out_dtype),
    )


def _begin(eps: float, block: Block, inputs_gmem: tuple) -> jax.Array:
    qkv, slots, cos, sin, q_gain, k_gain = inputs_gmem
    slot = slots[block.row]
    rotation = new_token.Rotation.load(q_gain, k_gain, block.layer, cos.at[block.row], sin.at[block.row], eps)
    heads = layouts.load_float32(qkv.at[block.row, block.head], rotation.layout)
    new_token.admit(
        heads, rotation, block.head_gmem, slot, block.is_last_split, block.queries_smem, block.extra_part_smem
    )
    return slot
