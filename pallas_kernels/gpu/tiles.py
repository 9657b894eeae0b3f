"""The sizes of the kernels' tiles."""

import jax.numpy as jnp
from jax.typing import DTypeLike

MOST_BLOCK_ROWS = 128
"""Of the tokens that a block of a projection multiplies."""
ROW_GROUP = 8
"""The tensor cores and the copy engine take the rows of an operand in groups of this many."""
CHUNK_BYTES = 16
"""Of a row, as the tensor cores load it and as a thread copies it."""
TILE_ROWS = 8
TILE_BYTES = 16 * 1024
SQUARES = 4 * 128
"""A norm keeps at most this many partial sums: a vector's worth for each thread."""
EXPERT_WEIGHT_ROWS = 128
"""That a block of the experts' kernel multiplies, of all matrices together: as many as its accumulators hold."""
DELTA_HEAD_DIM = 128
"""Of the keys and values that DeltaNet's kernels take: a channel for each thread."""
DELTA_CHUNK = 64
"""Tokens that DeltaNet's kernels for prompts take at once: the rows of one operand of the tensor cores."""


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def tile_tokens(head_dim: int, dtype: DTypeLike) -> int:
    """How many tokens' keys and values take the bytes of a tile."""
    return TILE_BYTES // (2 * head_dim * jnp.dtype(dtype).itemsize)
