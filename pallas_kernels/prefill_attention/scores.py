"""The online softmax of scores that the tensor cores have made, with a row for each query."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.gpu import layouts
from pallas_kernels.gpu.attention.cuda_cores import score_scale
from pallas_kernels.gpu.attention.softmax import NO_PEAK
from pallas_kernels.gpu.tensor_cores import PRODUCT


class Softmax(NamedTuple):
    """The state after a tile. Scores are in units of log 2."""

    peak: Float[Array, " tokens"]  # the greatest score so far
    total: Float[Array, " tokens"]  # the sum of all weights, `2 ** (score - peak)`
    weights: Float[Array, "tokens slots"]  # this tile's, which have yet to meet its values


def no_scores(queries: int) -> list[Array]:
    """The peak and the total before the first tile."""
    return [layouts.full([queries], value, PRODUCT.reduce(1)) for value in (NO_PEAK, 0)]


def weigh(scores: Array, peak: Array, total: Array, head_dim: int) -> tuple[Softmax, Array]:
    """One step of the online softmax. Also gives the factor by which earlier weights decay."""
    scale = score_scale(head_dim)
    new_peak = jnp.maximum(peak, scores.max(axis=1) * scale)
    weights = jnp.exp2(scores * scale - across(new_peak, scores))
    decay = jnp.exp2(peak - new_peak)
    return Softmax(new_peak, total * decay + weights.sum(axis=1), weights), decay


def across(per_token: Array, like: Array) -> Array:
    return layouts.spread(per_token, [0], like.shape, PRODUCT)
