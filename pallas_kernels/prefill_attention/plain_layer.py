"""Rewrites one layer of a cache in the form that the attention kernel reads. Only slots that are in use cost time."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int32

from pallas_kernels.common.key_values import KeyValues
from pallas_kernels.hopper import layouts
from pallas_kernels.hopper.layouts import Ref

_SLOT_GROUP = 8
"""The copy engine moves the slots of a tensor-core operand in groups of this many."""

_BLOCK_SLOTS = 64


def is_plain(stack: KeyValues) -> bool:
    return not stack.quantized and stack.capacity % _SLOT_GROUP == 0


def plain_layer(
    stack: KeyValues, layer: Int32[Array, ""], lengths: Int32[Array, " batch"], dtype: jnp.dtype
) -> KeyValues:
    """A stack of that one layer, for which `is_plain` holds. Slots from `lengths` on are undefined."""
    _, batch, kv_heads, capacity, head_dim = stack.keys.shape
    slots = min(_BLOCK_SLOTS, 1 << (capacity.bit_length() - 1))
    plain = jax.ShapeDtypeStruct((1, batch, kv_heads, capacity + -capacity % _SLOT_GROUP, head_dim), dtype)
    keys, values = plgpu.kernel(
        functools.partial(_kernel, slots),
        out_type=[plain, plain],
        grid=(batch, kv_heads, pl.cdiv(capacity, slots)),
        grid_names=("row", "head", "slots"),
        compiler_params=layouts.COMPILER_PARAMS,
        kernel_name="plain_layer",
    )(stack, layer[None], lengths)
    return KeyValues(keys, values)


def _kernel(slots: int, stack: KeyValues, layer_gmem: Ref, lengths_gmem: Ref, keys_gmem: Ref, values_gmem: Ref) -> None:
    row, first = lax.axis_index("row"), lax.axis_index("slots") * slots
    # Rather than pass the capacity, the last block goes back and writes some slots a second time, with the same bits.
    mine = row, lax.axis_index("head"), pl.ds(jnp.minimum(first, stack.capacity - slots), slots)
    layout = layouts.by_row(slots, keys_gmem.shape[-1])

    def read(stored_gmem: Ref, scales_gmem: Ref | None) -> Array:
        x = layouts.load_float32(stored_gmem.at[layer_gmem[0], *mine], layout)
        if scales_gmem is not None:
            scales = layouts.load_float32(scales_gmem.at[layer_gmem[0], *mine], layout.reduce(1))
            x *= layouts.spread(scales, [0], x.shape, layout)
        return x.astype(keys_gmem.dtype)

    @pl.when(first < lengths_gmem[row])
    def _() -> None:
        keys, values = read(stack.keys, stack.key_scales), read(stack.values, stack.value_scales)
        keys_gmem[0, *mine], values_gmem[0, *mine] = keys, values
