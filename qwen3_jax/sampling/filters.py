"""The temperature, the filters and the draw."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float32, Int32, PRNGKeyArray

from qwen3_jax.sampling.options import Logits, Sampling
from qwen3_jax.sampling.top_k import argmax, top_k

# A top_k below this is served from this many candidates; anything else takes an exact path over the whole vocabulary.
_CANDIDATES = 64


class Sample(NamedTuple):
    token: Int32[Array, " batch"]
    sound: Bool[Array, " batch"]
    """False if a logit is NaN or all are -inf, in which case the token means nothing."""
    settled: Bool[Array, ""]
    """False if the tokens could not be chosen without a branch, and none was allowed."""


def sample(
    logits: Logits, sampling: Sampling, key: PRNGKeyArray | None, *, rows: ArrayLike = True, branch: bool = True
) -> Sample:
    """A token for each of `rows`. Without a key, the program holds nothing but the greedy choice.

    A GPU waits for the host at each branch. Without one, only greedy choices and a small `top_k` can be served; they
    give the same tokens either way.
    """
    peak, best = argmax(logits)
    sound = peak > -jnp.inf
    if key is None:
        return Sample(best, sound, jnp.array(True))

    def among(values: Array, ids: Array) -> Array:
        return _draw(jnp.where(kept(values, sampling), _scaled(values, values[:, :1], sampling), -jnp.inf), ids, key)

    def unsorted() -> Array:
        scaled = _scaled(logits, peak[:, None], sampling)
        return _draw(jnp.where(jnp.exp(scaled) >= sampling.min_p, scaled, -jnp.inf), None, key)

    vocab, greedy = logits.shape[-1], _is_greedy(sampling)
    values, ids = top_k(logits, min(_CANDIDATES, vocab))
    # If the last candidate passes top_k, as in a long tie, then so may tokens that are not among the candidates.
    last = values[:, -1:]
    all_in_hand = ((last < _kth(values, sampling.top_k)) | (last == -jnp.inf)).all(where=(sound & rows)[:, None])
    if not branch:
        return Sample(jnp.where(greedy, best, among(values, ids)), sound, greedy | all_in_hand)
    needs_no_order = ((sampling.top_k == 0) | (sampling.top_k >= vocab)) & (sampling.top_p >= 1)
    path = jnp.where(greedy, 0, jnp.where(all_in_hand, 1, jnp.where(needs_no_order, 2, 3)))
    paths = [lambda: best, lambda: among(values, ids), unsorted, lambda: among(*lax.top_k(logits, vocab))]
    return Sample(lax.switch(path, paths), sound, jnp.array(True))


def may_need_no_branch(sampling: Sampling) -> Bool[Array, ""]:
    return _is_greedy(sampling) | ((sampling.top_k > 0) & (sampling.top_k < _CANDIDATES))


def _is_greedy(sampling: Sampling) -> Bool[Array, ""]:
    # Devices flush smaller numbers to zero.
    return jnp.less(sampling.temperature, np.finfo(np.float32).tiny)


def kept(values: Float32[Array, "batch candidates"], sampling: Sampling) -> Bool[Array, "batch candidates"]:
    """Which of these logits, in falling order, pass the filters. They must include all that pass `top_k`."""
    in_top_k = values >= _kth(values, sampling.top_k)
    weights = jnp.where(in_top_k, jnp.exp(_scaled(values, values[:, :1], sampling)), 0)
    tails = _tail_sums(weights)
    in_top_p = (tails > (1 - sampling.top_p) * tails[:, :1]) | (sampling.top_p >= 1)
    return (in_top_k & in_top_p & (weights >= sampling.min_p)) | (jnp.arange(values.shape[-1]) == 0)


def _kth(values: Array, k: Any) -> Float32[Array, "batch 1"]:
    """The k-th of these falling values; -inf if `top_k` is off or reaches past them."""
    kth = lax.dynamic_slice_in_dim(values, k - 1, 1, axis=1, allow_negative_indices=False)
    return jnp.where((k >= 1) & (k <= values.shape[-1]), kth, -jnp.inf)


def _scaled(logits: Array, peak: Array, sampling: Sampling) -> Array:
    # Taking off the peak first keeps a tiny temperature from overflowing.
    return jnp.where(logits == peak, 0, (logits - peak) / sampling.temperature)


def _tail_sums(weights: Array) -> Array:
    """Each weight plus all that follow it."""
    width = weights.shape[-1]
    if width > _CANDIDATES:
        return lax.cumsum(weights, axis=1, reverse=True)
    return jnp.where(jnp.arange(width) >= jnp.arange(width)[:, None], weights[:, None], 0).sum(-1)


def _draw(scaled: Array, ids: Array | None, key: PRNGKeyArray) -> Int32[Array, " batch"]:
    drawn = jax.random.categorical(key, scaled).astype(jnp.int32)
    return drawn if ids is None else jnp.take_along_axis(ids, drawn[:, None], axis=1)[:, 0]
