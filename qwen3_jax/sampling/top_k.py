"""The few largest of a vocabulary's logits, without sorting it."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float32, Int32, UInt32

from pallas_kernels.common.routing import top_k_by_counting, top_k_by_sorting

Top = tuple[Float32[Array, "batch k"], Int32[Array, "batch k"]]

_BLOCK, _ARGMAX_BLOCK = 64, 256


def argmax(x: Float32[Array, "batch width"]) -> tuple[Float32[Array, " batch"], Int32[Array, " batch"]]:
    """Each row's largest value and its first place. NaN counts as the largest."""
    blocks = _in_blocks(x, _ARGMAX_BLOCK)
    places = jnp.arange(blocks[0].size, dtype=jnp.int32).reshape(blocks.shape[1:])
    return _largest(*_largest(blocks, jnp.broadcast_to(places, blocks.shape)))


def top_k(x: Float32[Array, "batch width"], k: int) -> Top:
    """As `lax.top_k`, but for the order of ties. On a GPU that one sorts the whole row, at many times the cost."""
    if not 0 < k * _BLOCK < x.shape[-1]:
        return top_k_by_sorting(x, k)
    # Without the barrier, a slice of the result makes a CPU sort the whole row too.
    return lax.platform_dependent(
        x, cuda=functools.partial(by_blocks, k=k), default=lambda x: lax.optimization_barrier(top_k_by_sorting(x, k))
    )


def by_blocks(x: Float32[Array, "batch width"], k: int) -> Top:
    """The k largest values all lie in the k blocks with the largest maxima."""
    (batch, width), blocks = x.shape, _in_blocks(x, _BLOCK)
    _, best_blocks = top_k_by_counting(blocks.max(-1), k)
    values, places = top_k_by_counting(_take(blocks, best_blocks[..., None]).reshape(batch, -1), k)
    return values, jnp.minimum(_take(best_blocks, places // _BLOCK) * _BLOCK + places % _BLOCK, width - 1)


def ordinals(x: Float32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """Whole numbers in the same order, and with the same ties."""
    bits = jnp.where(x == 0, 0, x).view(jnp.uint32)
    return jnp.where(bits >> 31, ~bits, bits | np.uint32(1 << 31))


def quantile(x: UInt32[Array, "batch width"], weights: Array, total: Array) -> UInt32[Array, "batch 1"]:
    """Each row's least value at which the weights of those up to it exceed `total`. It is found bit by bit."""

    def with_bit(bit: Array, found: Array) -> Array:
        trial = found | np.uint32(1 << 31) >> bit.astype(jnp.uint32)
        return jnp.where(jnp.where(x < trial, weights, 0).sum(1, keepdims=True) <= total, trial, found)

    return lax.fori_loop(0, 32, with_bit, jnp.zeros_like(x[:, :1]))


def _in_blocks(x: Array, size: int) -> Float32[Array, "batch blocks size"]:
    return jnp.pad(x, ((0, 0), (0, -x.shape[-1] % size)), constant_values=-jnp.inf).reshape(len(x), -1, size)


def _largest(values: Array, places: Array) -> tuple[Array, Array]:
    return lax.reduce((values, places), (np.float32(-np.inf), np.int32(0)), _larger, (values.ndim - 1,))


def _larger(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
    (a, a_place), (b, b_place) = left, right
    a_wins = (a > b) | (a != a) | ((a == b) & (a_place < b_place))
    return lax.select(a_wins, a, b), lax.select(a_wins, a_place, b_place)


def _take(x: Array, places: Array) -> Array:
    return jnp.take_along_axis(x, places, axis=1, mode="promise_in_bounds")
