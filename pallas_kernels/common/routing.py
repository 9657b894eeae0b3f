"""Choosing each token's experts, and sorting the tokens by expert, in plain JAX."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32

from pallas_kernels.common.device import profile

_MOST_COUNTED_CHOICES = 2048
"""Past this, sorting them by expert is less work than a GPU saves in launches."""
_MOST_COMPARISONS = 2**25
"""Past this, a sort is faster than counting."""
_MOST_COUNTED_ROWS = 8
"""With more, counting gains nothing, and XLA takes ever longer to compile it: over a minute for 4,096 rows."""


def route(
    scores: Float32[Array, "tokens experts"], chosen: int, normalized: bool
) -> tuple[Int32[Array, "tokens chosen"], Float32[Array, "tokens chosen"]]:
    """The reference of `expert_route.route`."""
    best, experts = lax.platform_dependent(
        scores,
        cuda=functools.partial(top_k_by_counting, k=chosen),
        default=functools.partial(top_k_by_sorting, k=chosen),
    )
    peak = best[:, :1]
    total = lax.exp((best if normalized else scores) - peak).sum(-1, keepdims=True)
    return experts, lax.exp(best - peak) / total


class Assignment(NamedTuple):
    owners: Int32[Array, " blocks"]
    """Each block's expert, or the count of experts if it is empty."""
    places: Int32[Array, "tokens chosen"]
    """Where each choice went, counting through all blocks' rows."""


def in_blocks(chosen: Int32[Array, "tokens chosen"], experts: int, rows: int) -> Assignment:
    """Packs the choices into equal blocks of one expert each. There are enough for any routing, so none is dropped."""
    choices, flat = chosen.size, chosen.reshape(-1)
    index = jnp.arange(choices)
    if rows == 1:
        return Assignment(flat, index.reshape(chosen.shape))

    blocks = jnp.arange((choices + min(experts, choices) * (rows - 1)) // rows)
    by_counting = profile().platform == "gpu" and choices <= _MOST_COUNTED_CHOICES
    owners, places = (_pack_by_counting if by_counting else _pack_by_sorting)(flat, blocks, experts, rows)
    return Assignment(owners, places.reshape(chosen.shape))


def _pack_by_sorting(flat: Array, blocks: Array, experts: int, rows: int) -> Assignment:
    index, counts, order = jnp.arange(len(flat)), jnp.bincount(flat, length=experts), jnp.argsort(flat)
    padding = -counts % rows
    places = jnp.zeros_like(index).at[order].set(index + (padding.cumsum() - padding)[flat[order]], unique_indices=True)
    return Assignment((blocks[:, None] * rows >= (counts + padding).cumsum()).sum(-1), places)


def _pack_by_counting(flat: Array, blocks: Array, experts: int, rows: int) -> Assignment:
    """Compares every choice with every other, in a third of the launches of a sort."""
    is_same_and_earlier = (flat == flat[:, None]) & jnp.tri(len(flat), dtype=bool)
    row = (is_same_and_earlier.sum(-1) - 1) % rows
    block = ((row == 0) & (is_same_and_earlier | (flat < flat[:, None]))).sum(-1) - 1
    return Assignment(jnp.where(block == blocks[:, None], flat, experts).min(-1), block * rows + row)


def top_k_by_sorting(x: Float32[Array, "batch width"], k: int) -> tuple[Array, Array]:
    """`lax.top_k` as a tuple, since the branches of `platform_dependent` must return the same structure."""
    values, places = lax.top_k(x, k)
    return values, places


def top_k_by_counting(x: Float32[Array, "batch width"], k: int) -> tuple[Array, Array]:
    """Ranks each value by counting those ahead of it: more work than a sort, but two launches and fully parallel."""
    if len(x) > _MOST_COUNTED_ROWS or x.size * x.shape[-1] > _MOST_COMPARISONS:
        return top_k_by_sorting(x, k)
    index = jnp.arange(x.shape[-1], dtype=jnp.int32)
    keys = jnp.where(jnp.isnan(x), jnp.inf, x)  # As in a sort, a NaN comes first, so that it is not lost.
    own, other = keys[:, :, None], keys[:, None, :]
    ranks = ((other > own) | ((other == own) & (index < index[:, None]))).sum(-1, dtype=jnp.int32)
    places = jnp.where(ranks[:, None, :] == jnp.arange(k)[:, None], index, 0).max(-1)
    return jnp.take_along_axis(x, places, axis=1, mode="promise_in_bounds"), places
