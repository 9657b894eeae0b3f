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
_MOST_SPLITS = 32
_MOST_SLOTS = 13
_SMALL_BUFFERS_KIB = 6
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

    # The buffers of `Scratch`, in 32-bit words. Pallas rounds each up to 1 KiB, and the vector is in whole tiles.
    parts = (128 // LANES_PER_TOKEN + 1) * group
    vector = math.ceil(max(columns for _, columns in shapes) / 1024) * 1024
    trace = 4 * TRACE_EVENTS_PER_LAYER * (layers + 1) if tuning.trace_folder else 0
    tile_tokens = tiles.TILE_BYTES // (2 * head_dim * jnp.dtype(cache_dtype).itemsize)
    scales = [_MOST_SLOTS * tile_tokens // 2] * 2 if jnp.dtype(cache_dtype) == jnp.int8 else []
    words = (vector, hidden, group * head_dim, parts, parts, parts * head_dim, trace, *scales)
    taken = 1024 * (sum(math.ceil(count / 256) for count in words) + _SMALL_BUFFERS_KIB)
    slots = min((device.SHARED_MEMORY_BYTES - taken) // tiles.TILE_BYTES, _MOST_SLOTS)
    if slots < 2:
        raise ValueError(f"the megakernel has no shared memory left for weights beside {taken} bytes of activations")
    matrices = (weights.qkv, weights.out, weights.gate, weights.up, weights.down)
    layer_bytes = sum(math.prod(matrix.shape[1:]) for matrix in matrices) * weights.qkv.dtype.itemsize
    small_layers = layer_bytes < 2 * kv_heads * splits * slots * tiles.TILE_BYTES
    return Plan(kv_heads, group, head_dim, splits, slots, tile_tokens, small_layers, tuning)
