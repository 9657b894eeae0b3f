"""A cache as kernels see it: `KeyValues` of refs, read a tile at a time and written a token at a time."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.common.key_values import KeyValues
from pallas_kernels.hopper import layouts
from pallas_kernels.hopper.layouts import Layout, Ref
from pallas_kernels.hopper.ring import Copy

_SCALES_ALIGNMENT = 8
"""The copy engine wants each row of float16 scales to start at a multiple of 16 bytes."""


def parts(kv: KeyValues) -> list[Any]:
    """Unlike `jax.tree.leaves`, does not look inside an indexed ref."""
    return [part for field in dataclasses.fields(kv) if (part := getattr(kv, field.name)) is not None]


def view(kv: KeyValues, of_part: Callable[[Ref], Ref]) -> KeyValues:
    return KeyValues(*map(of_part, parts(kv)))


def at(kv: KeyValues, *index: Any) -> KeyValues:
    return view(kv, lambda ref: ref.at[index])


def copies(head_gmem: KeyValues, first: jax.Array, tile_smem: KeyValues) -> list[Copy]:
    """For the tile of one head's tokens from `first` on. Past the capacity, the copy engine fills in zeros."""
    pairs = zip(parts(head_gmem), parts(tile_smem), strict=True)
    return [(source.at[pl.ds(first, destination.shape[0])], destination) for source, destination in pairs]


def with_aligned_scales(kv: KeyValues) -> KeyValues:
    """Copies the scales if the capacity is not a multiple of 8."""
    padding = [(0, 0)] * (kv.keys.ndim - 2) + [(0, -kv.capacity % _SCALES_ALIGNMENT)]
    return KeyValues(kv.keys, kv.values, *(jnp.pad(scales, padding) for scales in parts(kv)[2:]))


def updating(
    stack: KeyValues, launch: Callable[..., Any], result_types: Any = None, *others: jax.Array | None
) -> tuple[Any, ...]:
    """Calls `launch(stack, *others)` with refs, which it changes in place. Returns its result, then their new values.

    Unlike `jax.new_ref`, `run_state` leaves no effect behind, so this may run under `custom_jvp` and `custom_vmap`.
    """

    def run(refs: tuple) -> None:
        result_refs, *operands = refs
        for ref, result in zip(jax.tree.leaves(result_refs), jax.tree.leaves(launch(*operands)), strict=True):
            ref[...] = result

    state: tuple = (jax.tree.map(jnp.zeros_like, result_types), with_aligned_scales(stack), *others)
    results, updated, *rest = pl.run_state(run)(state)
    return results, view(updated, lambda part: part[:, :, :, : stack.capacity]), *rest


def encode(keys: jax.Array, values: jax.Array, like: KeyValues, layout: Layout) -> KeyValues:
    """`[rows, head_dim]` keys and values in the form in which the cache stores them."""
    if not like.quantized:
        return KeyValues(*(x.astype(jnp.float32).astype(like.keys.dtype) for x in (keys, values)))
    (keys, key_scales), (values, value_scales) = _quantize(keys, layout), _quantize(values, layout)
    return KeyValues(keys, values, key_scales, value_scales)


def decode(stored: KeyValues, layout: Layout) -> list[jax.Array]:
    """The float32 keys and values that attention would read back."""
    keys, values, *scales = (part.astype(jnp.float32) for part in parts(stored))
    if not stored.quantized:
        return [keys, values]
    return [x * layouts.spread(scale, [0], x.shape, layout) for x, scale in zip((keys, values), scales, strict=True)]


def store(slots_gmem: KeyValues, stored: KeyValues) -> None:
    for ref, part in zip(parts(slots_gmem), parts(stored), strict=True):
        layouts.store(ref, part)


def _quantize(x: jax.Array, layout: Layout) -> tuple[jax.Array, jax.Array]:
    x = x.astype(jnp.float32)
    scale = jnp.abs(x).max(axis=1) / 127
    scale = jnp.where(scale == 0, 1.0, scale)
    levels = jnp.clip(x / layouts.spread(scale, [0], x.shape, layout), -127.0, 127.0)
    levels = lax.round(levels, lax.RoundingMethod.TO_NEAREST_EVEN)
    return levels.astype(jnp.int8), jnp.minimum(scale, float(jnp.finfo(jnp.float16).max)).astype(jnp.float16)
