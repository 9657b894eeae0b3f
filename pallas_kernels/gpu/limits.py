"""The shapes that the kernels take. Each function gives the reason against its arguments, or None."""

import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.common.matrix import Matrix
from pallas_kernels.common.mixed import Stack, matrices_of
from pallas_kernels.gpu import card
from pallas_kernels.gpu.matmul.tiling import Cut
from pallas_kernels.gpu.tiles import CHUNK_BYTES, DELTA_HEAD_DIM, MOST_BLOCK_ROWS, TILE_ROWS

_MOST_SCALING_BYTES = 104 * 1024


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


def unsupported_quantization(matrix: Matrix) -> str | None:
    """For every kernel. None for plain weights."""
    if not matrix.quantized:
        return None
    if matrix.values.dtype not in (jnp.uint8, jnp.int8, jnp.float8_e4m3fn):
        return f"quantized weights must be int8, float8_e4m3fn, or pairs in uint8, got {matrix.values.dtype}"
    group, row = CHUNK_BYTES, 2 * CHUNK_BYTES * matrix.packing
    if matrix.group_size % group or matrix.shape[-1] % row:
        found = f"{matrix.group_size} and {matrix.shape[-1]}"
        return f"these quantized weights need a multiple of {group} in a group and of {row} in a row, got {found}"
    return None


def unsupported_precision(matrix: Matrix, dtype: DTypeLike) -> str | None:
    """`dtype` is that of the activations."""
    if matrix.quantized and jnp.dtype(dtype) == jnp.float32:
        return "the kernels multiply quantized weights by 16 bits of each activation, and these are float32"
    return None


def stored_alike(first: Stack, second: Stack) -> bool:
    def storage(stack: Stack) -> tuple:
        return getattr(stack, "patterns", None), [*map(Cut.of, matrices_of(stack))]

    return storage(first) == storage(second)


def unsupported_pair(weights: Stack, gate: Stack | None) -> str | None:
    if gate is not None and not stored_alike(gate, weights):
        return "a gate must be stored as its weights are, with the same type and groups"
    return None


def unsupported_block(matrix: Matrix, rows: int) -> str | None:
    """For the kernels of several tokens, in which a block holds the scales and offsets of so many whole rows."""
    cut = Cut.of(matrix)
    if cut.scaling_bytes_of(rows) > min(
        _MOST_SCALING_BYTES, card.current().room - cut.least_ring_bytes(rows, MOST_BLOCK_ROWS)
    ):
        return f"{matrix.groups} groups in a row are too many for shared memory"
    return unsupported_quantization(matrix)


def unsupported_bands(matrix: Matrix) -> str | None:
    """For the kernels of a single token."""
    rows, columns = matrix.shape[-2:]
    if rows % TILE_ROWS or columns % 32:
        return f"weights need a multiple of {TILE_ROWS} rows and of 32 columns, got {rows} by {columns}"
    if Cut.of(matrix).most_slots < 2:
        return f"a row of {columns} columns, with any scales, leaves too little shared memory"
    return unsupported_quantization(matrix)
