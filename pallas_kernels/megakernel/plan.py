"""How the megakernel divides a model among blocks and spends shared memory, or why it cannot. Needs no Mosaic."""

import dataclasses
import math
import os

import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels import device, tiles
from pallas_kernels.megakernel.weights import Weights


@dataclasses.dataclass(frozen=True)
class Tuning:
    """Messages between blocks queue behind requests for weights, so the fetching is held to what memory can serve."""

    tiles_in_flight: int = 3
    small_layer_tiles_in_flight: int = 2
    """Where a layer is so small that the messages, not the bytes, set its time."""
    small_layer_pause_cycles: int = 1000
    """After each request, while the context is short."""
    trace_folder: str = ""
    """If set, each launch writes there a trace of every block's phases."""


@dataclasses.dataclass(frozen=True)
class Plan:
    kv_heads: int
    group: int
    head_dim: int
    splits: int
    """Blocks for each KV head."""
    slots: int
    tile_tokens: int
    """Tokens whose keys and values fill one slot."""
    small_layers: bool
    """Whether a block's share of a layer's weights is little more than its ring holds."""
    tuning: Tuning

    @property
    def blocks(self) -> int:
        return self.kv_heads * self.splits

    @property
    def tiles_in_flight(self) -> int:
        return self.tuning.small_layer_tiles_in_flight if self.small_layers else self.tuning.tiles_in_flight


LANES_PER_TOKEN = 16
_MOST_SPLITS = 64
"""One warpgroup merges a head's splits in its registers."""
_MOST_SLOTS = 13
_THREADS = 128
_BUFFER_ALIGNMENT = 1024
_TILE_OF_VECTOR_BYTES = 4096
_SMALL_BUFFERS_BYTES = 6 * 1024
"""Barriers, a band's results, a norm's squares, and Mosaic's scratch for reductions."""

TRACE_EVENTS_PER_LAYER = 24


def make_plan(weights: Weights, batch: int, head_dim: int, cache_dtype: DTypeLike, tuning: Tuning) -> Plan:
    """Raises `ValueError` with the reason if the kernel cannot run. Reads only the shapes and types of `weights`."""
    if batch != 1:
        raise ValueError(f"the megakernel decodes one sequence at a time, got a batch of {batch}")
    if "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE" in os.environ:
        raise ValueError("the megakernel needs the whole GPU, and CUDA_MPS_ACTIVE_THREAD_PERCENTAGE gives it a part")
    layers, hidden, q_rows = weights.out.shape
    kv_heads = (weights.qkv.shape[1] - q_rows) // (2 * head_dim)
    group = q_rows // (kv_heads * head_dim)
    shapes = weights.matrix_shapes
    for reason in (tiles.unsupported_new_token(group, head_dim), *(tiles.unsupported_matrix(*s) for s in shapes)):
        if reason:
            raise ValueError(reason)
    if head_dim not in (64, 128):
        raise ValueError(f"the megakernel needs a head_dim of 64 or 128, got {head_dim}")

    # Blocks wait for each other, so all must be resident at once. And each must own rows of every matrix: a block
    # that nobody waits for could fall so far behind that it misses a message.
    most_blocks = min(device.multiprocessors(), *(rows // tiles.TILE_ROWS for rows, _ in shapes))
    splits = min(most_blocks // kv_heads, _MOST_SPLITS)
    if splits < 1:
        raise ValueError(f"the megakernel needs a block for each of {kv_heads} KV heads, and can have {most_blocks}")

    tile_tokens = tiles.TILE_BYTES // (2 * head_dim * jnp.dtype(cache_dtype).itemsize)
    parts = (_THREADS // LANES_PER_TOKEN + 1) * group
    buffer_bytes = [  # Those of `Scratch`, but for the ring.
        _round_up(4 * max(columns for _, columns in shapes), _TILE_OF_VECTOR_BYTES),
        *(4 * floats for floats in (hidden, group * head_dim, parts, parts, parts * head_dim)),
        *[2 * _MOST_SLOTS * tile_tokens] * (2 if jnp.dtype(cache_dtype) == jnp.int8 else 0),
        16 * TRACE_EVENTS_PER_LAYER * (layers + 1) if tuning.trace_folder else 0,
    ]
    taken = sum(_round_up(size, _BUFFER_ALIGNMENT) for size in buffer_bytes) + _SMALL_BUFFERS_BYTES
    slots = min((device.SHARED_MEMORY_BYTES - taken) // tiles.TILE_BYTES, _MOST_SLOTS)
    if slots < 2:
        raise ValueError(f"the megakernel has no shared memory left for weights beside {taken} bytes of activations")
    matrices = (weights.qkv, weights.out, weights.gate, weights.up, weights.down)
    layer_bytes = sum(math.prod(matrix.shape[1:]) for matrix in matrices) * weights.qkv.dtype.itemsize
    small_layers = layer_bytes < 2 * kv_heads * splits * slots * tiles.TILE_BYTES
    return Plan(kv_heads, group, head_dim, splits, slots, tile_tokens, small_layers, tuning)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
