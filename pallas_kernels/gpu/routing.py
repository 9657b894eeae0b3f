"""One token's experts and their shares. Every warp finds the same, with ties going to the first, as in plain JAX."""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import layouts
from pallas_kernels.gpu.layouts import LANES, Layout


def in_each_warp(count: int) -> Layout:
    """For a vector of so many experts or choices."""
    lanes = math.gcd(count, LANES)
    return layouts.tiled([1], [lanes], math.gcd(count // lanes, 4))


def choose(scores: Array, wanted: int, lanes: int = LANES) -> tuple[Array, Array]:
    """The best experts, in the first of so many `lanes`; and for each expert, whether it is among them."""
    count = len(scores)
    keys, place = _in_order(scores), count - plgpu.broadcasted_iota(jnp.int32, (count,), 0, layout=in_each_warp(count))
    choice = plgpu.broadcasted_iota(jnp.int32, (lanes,), 0, layout=in_each_warp(lanes))
    chosen = choice * 0
    for turn in range(wanted):
        winner = jnp.where(keys == keys.max(), place, 0).max()
        chosen, keys = jnp.where(choice == turn, count - winner, chosen), jnp.where(place == winner, 0, keys)
    return chosen, keys == 0


def shares(scores: Array, is_chosen: Array, normalized: bool) -> Array:
    """For each expert."""
    weights = jnp.exp(scores - scores.max())
    return weights / (jnp.where(is_chosen, weights, 0.0) if normalized else weights).sum()


def _in_order(scores: Array) -> Array:
    """Positive integers that sort as the scores do, but for their last bit, which in the megakernel is a stamp.

    A warp finds the greatest integer in one instruction, and even among NaN it finds one. None is negative, because
    Mosaic takes the result of a `where` for unsigned.
    """
    size = (lax.bitcast_convert_type(scores, jnp.int32) & 0x7FFFFFFF) >> 1
    return 2**30 + jnp.where(scores < 0, -size, size)
