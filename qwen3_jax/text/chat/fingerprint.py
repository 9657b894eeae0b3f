"""Telling one model's weights from another's. Saved chats hold the result, so it must never change."""

import hashlib

import jax
import jax.numpy as jnp
from jax import lax

from qwen3_jax.model import Decoder


def model_fingerprint(model: Decoder) -> str:
    """The same on every device, and for a bfloat16 checkpoint whether or not it was widened to float32."""
    sums = jax.device_get(_checksums(model.params))
    lines = [
        f"{jax.tree_util.keystr(path, simple=True, separator='/')} {leaf.shape} {checksum}"
        for (path, leaf), checksum in zip(jax.tree.leaves_with_path(model.params), jax.tree.leaves(sums), strict=True)
    ]
    return hashlib.sha256("\n".join(sorted(lines)).encode()).hexdigest()


@jax.jit
def _checksums(params: dict) -> dict:
    def checksum(weights: jax.Array) -> jax.Array:
        # Sums of integers wrap exactly, in whatever order a device adds them. A widened bfloat16 has an empty
        # lower half, which the shift fills, and the odd factors make the order of the values count.
        bits = lax.bitcast_convert_type(weights.astype(jnp.float32), jnp.uint32)
        bits ^= bits >> 16
        for axis in range(weights.ndim):
            bits *= 2 * lax.broadcasted_iota(jnp.uint32, weights.shape, axis) + 1
        return bits.sum(dtype=jnp.uint32)

    return jax.tree.map(checksum, params)
