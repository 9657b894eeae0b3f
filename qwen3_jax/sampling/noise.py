"""The randomness of a draw. It depends on a row's key, its token's index and the candidate's id, and on nothing else.

So a row draws the same tokens in any batch, and however its candidates were found or ordered.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float32, Int32, UInt32

Keys = UInt32[Array, "batch 2"]

_BELOW_ONE = np.nextafter(np.float32(1), np.float32(0))


@functools.partial(jax.jit, static_argnums=1)
def row_keys(key: ArrayLike, batch: int) -> Keys:
    return jax.random.bits(key, (batch, 2), jnp.uint32)


def token_keys(keys: Keys, index: Int32[Array, " batch"]) -> Keys:
    """For each row's new token number `index`."""
    return jax.random.key_data(jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(keys, impl="threefry2x32"), index))


def gumbel(keys: Keys, ids: Int32[Array, "#batch candidates"]) -> Float32[Array, "batch candidates"]:
    """Added to logits, it makes the largest a draw from their softmax."""
    bits = _scrambled(_scrambled(ids.astype(jnp.uint32) + keys[:, :1]) ^ keys[:, 1:])
    # The winners come from the numbers next to 0, where float32 is finest.
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, _BELOW_ONE)
    return -jnp.log(-jnp.log1p(-uniform))


def _scrambled(bits: Array) -> Array:
    """MurmurHash3's last step. For a whole vocabulary, JAX's own generator would take several times as long."""
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return bits ^ bits >> 16
