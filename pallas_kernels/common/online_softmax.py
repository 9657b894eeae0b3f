"""Attention over a cache one tile of slots at a time, in plain JAX. Both attention references are built on it."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Float32, Int32

from pallas_kernels.common.key_values import KeyValues
from pallas_kernels.common.multiply import product

Visible = Callable[[Int32[Array, " tile"]], Bool[Array, "batch #queries tile"]]
"""Given some slots, says which of them each query attends to."""

_Sums = tuple[Array, Array, Array]


def attend_in_tiles(
    q: Float[Array, "batch kv_heads queries head_dim"],
    stack: KeyValues,
    layer: Int32[Array, ""],
    visible: Visible,
    *,
    tile: int,
    stop: ArrayLike,
    start: ArrayLike = 0,
) -> Float32[Array, "batch kv_heads queries head_dim"]:
    """Reads only the tiles that overlap slots `start..stop`. A query that sees no slot gives zeros."""
    tile = min(tile, stack.capacity)

    def add_tile(index: ArrayLike, sums: _Sums) -> _Sums:
        peak, total, out = sums
        # The last tile is moved back to end at the capacity, so it leaves out what the one before has covered.
        first = jnp.minimum(index * tile, stack.capacity - tile)
        slots = first + jnp.arange(tile)
        mask = (visible(slots) & (slots >= index * tile))[:, None]
        kv = _read_tile(stack, layer, first, tile)

        scores = product("bhqd,bhsd->bhqs", q, kv.keys, q.dtype) * q.shape[-1] ** -0.5
        if kv.key_scales is not None:
            scores *= kv.key_scales[:, :, None]
        scores = jnp.where(mask, scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)

        values = kv.values if kv.value_scales is None else kv.values * kv.value_scales[..., None].astype(jnp.float32)
        # A weight of zero is not enough to leave a slot out, as it may hold NaN.
        values = jnp.where(mask.any(2)[..., None], values, 0)
        out = out * decay + product("bhqs,bhsd->bhqd", weights, values, q.dtype)
        return new_peak, total * decay + weights.sum(-1, keepdims=True), out

    nothing = jnp.zeros_like(q[..., :1], jnp.float32)
    sums = (nothing + jnp.finfo(jnp.float32).min, nothing, jnp.zeros_like(q, jnp.float32))
    if tile == stack.capacity:
        _, total, out = add_tile(0, sums)
    else:
        tiles = (jnp.minimum(stop, stack.capacity) + tile - 1) // tile
        _, total, out = lax.fori_loop(jnp.maximum(start, 0) // tile, tiles, add_tile, sums)
    return out / jnp.where(total == 0, 1, total)


def _read_tile(stack: KeyValues, layer: Array, first: Array, tile: int) -> KeyValues:
    if stack.page_table is not None:
        return stack.read(layer, first + jnp.arange(tile)[None])

    def sliced(part: Array) -> Array:
        _, batch, kv_heads, _, *rest = part.shape
        starts = [jnp.int32(index) for index in (layer, 0, 0, first, *(0 for _ in rest))]
        return lax.dynamic_slice(part, starts, (1, batch, kv_heads, tile, *rest), allow_negative_indices=False)[0]

    return stack.map(sliced)
