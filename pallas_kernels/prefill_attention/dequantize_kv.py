"""Rewrites one layer of a cache in the form that the attention kernel reads. Only slots that are in use cost time."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int32

from pallas_kernels.common.key_values import PAGE_STEP, KeyValues
from pallas_kernels.gpu import layouts
from pallas_kernels.gpu.attention import cache_tiles
from pallas_kernels.gpu.attention.cache_tiles import CachedHead
from pallas_kernels.gpu.layouts import Ref
from pallas_kernels.gpu.tiles import ROW_GROUP, round_up

_BLOCK_SLOTS = PAGE_STEP
_MOST_BLOCKS = 64
"""For a head of a row. They take its slots in turn."""


def is_plain(stack: KeyValues) -> bool:
    return not stack.quantized and stack.page_size % ROW_GROUP == 0


def dequantize_layer(
    stack: KeyValues, layer: Int32[Array, ""], lengths: Int32[Array, " batch"], dtype: jnp.dtype
) -> KeyValues:
    """A stack of that layer on the same pages, for which `is_plain` holds. Slots from `lengths` on are undefined."""
    _, pages, kv_heads, page_size, head_dim = stack.keys.shape
    slots = min(_BLOCK_SLOTS, 1 << (page_size.bit_length() - 1))
    if (table := stack.page_table) is not None:  # The pieces of a prompt have the same pages, and the last needs most.
        is_covered = (table[:-1] == table[1:]).all(1) & (lengths[:-1] <= lengths[1:])
        lengths = jnp.where(jnp.append(is_covered, False), 0, lengths)
    plain = jax.ShapeDtypeStruct((1, pages, kv_heads, round_up(page_size, ROW_GROUP), head_dim), dtype)
    keys, values = plgpu.kernel(
        functools.partial(_kernel, slots),
        out_type=[plain, plain],
        grid=(stack.batch, kv_heads, min(pl.cdiv(stack.capacity, slots), _MOST_BLOCKS)),
        grid_names=("row", "head", "block"),
        compiler_params=layouts.COMPILER_PARAMS,
        kernel_name="dequantize_layer",
    )(stack, layer[None], jnp.minimum(lengths, stack.capacity))
    return KeyValues(keys, values, page_table=table)


def _kernel(slots: int, stack: KeyValues, layer_gmem: Ref, lengths_gmem: Ref, keys_gmem: Ref, values_gmem: Ref) -> None:
    """Slots on a page that rows share, or just before an odd capacity, are written twice, with the same bits."""
    row, head, block = map(lax.axis_index, ("row", "head", "block"))
    layout = layouts.by_row(slots, keys_gmem.shape[-1])

    @pl.loop(block * slots, lengths_gmem[row], step=_MOST_BLOCKS * slots)
    def _(first: jax.Array) -> None:
        start = jnp.minimum(first, stack.capacity - slots)
        mine, (page, place) = CachedHead(stack, layer_gmem[0], row, head).slots(start, slots), stack.locate(row, start)
        keys = cache_tiles.load_as(keys_gmem.dtype, mine.keys, mine.key_scales, layout)
        values = cache_tiles.load_as(keys_gmem.dtype, mine.values, mine.value_scales, layout)
        layouts.store(keys_gmem.at[0, page, head, pl.ds(place, slots)], keys)
        layouts.store(values_gmem.at[0, page, head, pl.ds(place, slots)], values)
