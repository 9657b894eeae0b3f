"""The temperature, the filters and the draw. Each sampling value is one for all rows, or one for each."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float32, Int32

from pallas_kernels.common.device import profile
from qwen3_jax.sampling.noise import Keys, gumbel
from qwen3_jax.sampling.options import Logits, Sampling, as_columns
from qwen3_jax.sampling.top_k import argmax, ordinals, quantile, top_k

# A top_k below this is served from this many candidates; anything else takes an exact path over the whole vocabulary.
_CANDIDATES = 64
_TINY = np.finfo(np.float32).tiny
"""Devices flush smaller numbers to zero."""
MOST_RANKED_ROWS = 64
"""With more, finding the candidates costs more than a branch does, so it is done only behind one."""


class Sample(NamedTuple):
    token: Int32[Array, " batch"]
    sound: Bool[Array, " batch"]
    """False if a logit is NaN or all are -inf, in which case the token means nothing."""
    settled: Bool[Array, ""]
    """False if the tokens could not be chosen without a branch, and none was allowed."""


def sample(
    logits: Logits, sampling: Sampling, keys: Keys | None, *, rows: ArrayLike = True, branch: bool = True
) -> Sample:
    """A token for each of `rows`. Without `keys`, the program holds nothing but the greedy choice.

    A GPU waits for the host at each branch. Without one, `top_p` and `top_k` can be served only if `top_k` and the
    batch are small; the tokens are the same either way.
    """
    if keys is None:
        peak, best = argmax(logits)
        return Sample(best, peak > -jnp.inf, jnp.array(True))
    draw = functools.partial(_draw, logits, sampling, keys, rows, branch)
    if branch and not profile().waits_at_branches:
        return lax.cond((is_greedy(sampling) | ~jnp.asarray(rows)).all(), lambda: sample(logits, sampling, None), draw)
    return draw()


def _draw(logits: Logits, sampling: Sampling, keys: Keys, rows: ArrayLike, branch: bool) -> Sample:
    vocab, columns, peak = logits.shape[-1], as_columns(sampling), logits.max(-1)
    scaled = _scaled(logits, peak[:, None], columns)
    lowest = jnp.where(is_greedy(columns), -jnp.inf, jnp.log(columns.min_p))
    noise = jnp.where(is_greedy(columns), 0, gumbel(keys, jnp.arange(vocab)[None]))
    drawn, unranked = argmax(jnp.where(scaled < lowest, -jnp.inf, scaled) + noise)
    sound = (peak > -jnp.inf) & (drawn > -jnp.inf)  # On a CPU, `max` may pass over a NaN.
    ranked = _needs_ranks(sampling, vocab) & sound & rows

    def from_candidates() -> tuple[Array, Array]:
        values, ids = top_k(logits, min(_CANDIDATES, vocab))
        scaled = jnp.where(kept_in_order(values, sampling), _scaled(values, values[:, :1], columns), -jnp.inf)
        place = jnp.argmax(scaled + gumbel(keys, ids), axis=1, keepdims=True)
        # If the last candidate passes top_k, as in a long tie, then so may tokens that are not among the candidates.
        last = values[:, -1:]
        all_in_hand = ((last < _kth(values, columns.top_k)) | (last == -jnp.inf)).all(where=ranked[:, None])
        return jnp.where(ranked, jnp.take_along_axis(ids, place, axis=1)[:, 0], unranked), all_in_hand

    def from_all() -> Array:
        scores = _scaled(logits, peak[:, None], columns) + gumbel(keys, jnp.arange(vocab)[None])
        return jnp.where(ranked, argmax(jnp.where(kept(logits, sampling), scores, -jnp.inf))[1], unranked)

    def exactly() -> Array:
        token, all_in_hand = from_candidates()
        return lax.cond(all_in_hand, lambda: token, from_all)

    if branch:
        return Sample(lax.cond(ranked.any(), exactly, lambda: unranked), sound, jnp.array(True))
    token, settled = from_candidates() if len(logits) <= MOST_RANKED_ROWS else (unranked, ~ranked.any())
    return Sample(token, sound, settled)


def may_need_no_branch(sampling: Sampling, vocab_size: int) -> Bool[Array, " batch"]:
    """For a `Sampling` with a value for each row."""
    is_small = (sampling.top_k > 0) & (sampling.top_k < _CANDIDATES) & (jnp.size(sampling.top_k) <= MOST_RANKED_ROWS)
    return ~_needs_ranks(sampling, vocab_size) | is_small


def _needs_ranks(sampling: Sampling, vocab_size: int) -> Bool[Array, " #batch"]:
    return ~is_greedy(sampling) & (((sampling.top_k > 0) & (sampling.top_k < vocab_size)) | (sampling.top_p < 1))


def is_greedy(sampling: Sampling) -> Bool[Array, " #batch"]:
    return jnp.less(sampling.temperature, _TINY)


def kept(logits: Logits, sampling: Sampling) -> Bool[Array, "batch vocab"]:
    """Which logits pass the filters. Of a tie at `top_p`'s edge, the lower ids do.

    It sorts nothing, since a GPU's sort cannot be a part of a loop that runs without the host.
    """
    columns, vocab, (peak, best) = as_columns(sampling), logits.shape[-1], argmax(logits)
    has_top_k = jnp.logical_and(columns.top_k > 0, columns.top_k < vocab)
    order, too_low = ordinals(logits), jnp.where(has_top_k, vocab - columns.top_k, 0)
    kth = lax.cond(
        has_top_k.any(), lambda: quantile(order, jnp.ones_like(too_low), too_low), lambda: jnp.zeros_like(order[:, :1])
    )
    weights = jnp.where(order >= kth, jnp.exp(_scaled(logits, peak[:, None], columns)), 0)
    edge = quantile(order, weights, dropped := (1 - columns.top_p) * weights.sum(1, keepdims=True))
    tied = lax.cumsum(jnp.where(order == edge, weights, 0), axis=1, reverse=True)
    tails = weights.sum(1, where=order < edge, keepdims=True) + tied
    in_top_p = (order > edge) | ((order == edge) & (tails > dropped)) | (columns.top_p >= 1)
    return ((order >= kth) & in_top_p & (weights >= columns.min_p)) | (jnp.arange(vocab) == best[:, None])


def kept_in_order(values: Float32[Array, "batch few"], sampling: Sampling) -> Bool[Array, "batch few"]:
    """`kept` of a few logits in falling order, which must include all that pass `top_k`."""
    columns, places = as_columns(sampling), jnp.arange(values.shape[-1])
    in_top_k = values >= _kth(values, columns.top_k)
    weights = jnp.where(in_top_k, jnp.exp(_scaled(values, values[:, :1], columns)), 0)
    tails = jnp.where(places >= places[:, None], weights[:, None], 0).sum(-1)
    in_top_p = (tails > (1 - columns.top_p) * tails[:, :1]) | (columns.top_p >= 1)
    return (in_top_k & in_top_p & (weights >= columns.min_p)) | (places == 0)


def _kth(values: Array, k: ArrayLike) -> Float32[Array, "batch 1"]:
    """The k-th of these falling values; -inf if `top_k` is off or reaches past them."""
    return jnp.where(jnp.arange(1, values.shape[-1] + 1) == k, values, -jnp.inf).max(1, keepdims=True)


def _scaled(logits: Array, peak: Array, columns: Sampling) -> Array:
    # Taking off the peak first keeps a tiny temperature from overflowing.
    return jnp.where(logits == peak, 0, (logits - peak) * (1 / jnp.clip(columns.temperature, _TINY, 0.5 / _TINY)))
