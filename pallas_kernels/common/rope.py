"""Rotary position embeddings, half-split: channel `i` turns with channel `i + pairs`. Any further ones stay."""

import jax.numpy as jnp
from jaxtyping import Array, Float32


def rotate(
    x: Float32[Array, "*tokens heads head_dim"],
    cos: Float32[Array, "*tokens pairs"],
    sin: Float32[Array, "*tokens pairs"],
) -> Float32[Array, "*tokens heads head_dim"]:
    cos, sin, pairs = cos[..., None, :], sin[..., None, :], cos.shape[-1]
    low, high, *rest = jnp.split(x, [pairs] if 2 * pairs == x.shape[-1] else [pairs, 2 * pairs], axis=-1)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin, *rest], axis=-1)
