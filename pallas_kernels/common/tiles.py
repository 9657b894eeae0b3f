"""The kernels' tiles, and the shapes that they allow."""

import jax.numpy as jnp
from jax.typing import DTypeLike

ROW_GROUP = 8
"""The tensor cores and the copy engine take the rows of an operand in groups of this many."""
TILE_ROWS = 8
TILE_BYTES = 16 * 1024
SQUARES = 4 * 128
"""A norm keeps at most this many partial sums: a vector's worth for each thread."""
MOST_COLUMNS = 47 * 1024
"""The float32 vector shares a block's memory with at least two tiles."""
EXPERT_WEIGHT_ROWS = 128
"""That a block of the experts' kernel multiplies, of all matrices together: as many as its accumulators hold."""
DELTA_HEAD_DIM = 128
"""Of the keys and values that DeltaNet's kernels take: a channel for each thread."""


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def tile_tokens(head_dim: int, dtype: DTypeLike) -> int:
    """How many tokens' keys and values take the bytes of a tile."""
    return TILE_BYTES // (2 * head_dim * jnp.dtype(dtype).itemsize)


def unsupported_head(head_dim: int, multiple: int) -> str | None:
    if head_dim % multiple or head_dim > 256:
        return f"head_dim must be a multiple of {multiple} up to 256, got {head_dim}"
    return None


def unsupported_new_token(group: int, head_dim: int) -> str | None:
    """For the kernels that rotate the new token's heads themselves."""
    if group > 8:
        return f"at most 8 query heads may share a KV head, got {group}"
    return unsupported_head(head_dim, multiple=64)


def unsupported_rotation(rotated_dim: int) -> str | None:
    """For the same kernels, in which a lane holds both members of a pair."""
    return f"RoPE must turn a multiple of 64 channels, got {rotated_dim}" if rotated_dim % 64 else None


def unsupported_delta_net(key_dim: int, value_dim: int, conv_width: int) -> str | None:
    if (key_dim, value_dim) != (DELTA_HEAD_DIM, DELTA_HEAD_DIM) or conv_width < 2:
        found = f"heads of {key_dim} and {value_dim}, and a width of {conv_width}"
        return f"DeltaNet's kernel needs heads of {DELTA_HEAD_DIM} and a convolution of width 2 or more, got {found}"
    return None
