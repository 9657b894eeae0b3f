"""Attention over a cache one tile of slots at a time, in plain JAX. Both attention references are built on it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Float32, Int32

from pallas_kernels.common.key_values import KeyValues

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
        kv = jax.tree.map(lambda leaf: _read_tile(leaf, layer, first, tile), stack)

        scores = product("bhqd,bhsd->bhqs", q, kv.keys, q.dtype) * q.shape[-1] ** -0.5
        if kv.quantized:
            scores *= kv.key_scales[:, :, None]
        scores = jnp.where(mask, scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)

        values = kv.values * kv.value_scales[..., None].astype(jnp.float32) if kv.quantized else kv.values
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


def _read_tile(leaf: Array, layer: Array, first: Array, tile: int) -> Array:
    _, batch, kv_heads, _, *rest = leaf.shape
    starts = [jnp.int32(index) for index in (layer, 0, 0, first, *(0 for _ in rest))]
    return lax.dynamic_slice(leaf, starts, (1, batch, kv_heads, tile, *rest), allow_negative_indices=False)[0]


def product(formula: str, left: Array, right: Array, dtype: jnp.dtype) -> Array:
    """Operands in `dtype`, sums in float32. The precision keeps float32 operands out of TF32."""
    left, right = left.astype(dtype), right.astype(dtype)
    precision = "highest" if dtype == jnp.float32 else None
    return jnp.einsum(formula, left, right, precision=precision, preferred_element_type=jnp.float32)
