"""A draft without weights: what followed the last time that the text ended as it does now."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from qwen3_jax.backends import Backend
from qwen3_jax.generation.speculation.draft import Draft, DraftCache, Text
from qwen3_jax.generation.speculation.picker import Drafted, Picker
from qwen3_jax.model import Decoder

_SHORTEST_MATCH, _LONGEST_MATCH = 2, 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LookupDraft(Draft):
    searches_text = True

    @property
    def usual_width(self) -> int:
        return 7

    def has_offer(self, text: Text) -> Bool[Array, " batch"]:
        return _matches(text).max(1) >= _SHORTEST_MATCH

    def propose(
        self, model: Decoder, backend: Backend, cache: DraftCache, text: Text, counts: Array, pick: Picker, width: int
    ) -> tuple[Drafted, DraftCache]:
        matches = _matches(text)
        longest = matches == matches.max(1, keepdims=True)
        first = jnp.where(longest, jnp.arange(matches.shape[1]), 0).max(1, keepdims=True) + 1
        # A match so near the end that its sequel runs out is a pattern that repeats.
        period = jnp.maximum(text.lengths[:, None] - first, 1)
        return text.at(first + jnp.arange(width) % period), cache


def _matches(text: Text) -> Int32[Array, "batch capacity"]:
    """For each earlier position, in how many tokens the text up to there ends as the whole text does."""
    assert text.tokens is not None
    capacity = text.tokens.shape[1]
    positions, last = jnp.arange(capacity), text.lengths[:, None] - 1
    ending = text.at(last - jnp.arange(_LONGEST_MATCH))
    shifted = jnp.pad(text.tokens, ((0, 0), (_LONGEST_MATCH, 0)), constant_values=-1)
    agrees, matches = positions < last, jnp.zeros_like(text.tokens)
    for back in range(_LONGEST_MATCH):
        agrees &= shifted[:, _LONGEST_MATCH - back :][:, :capacity] == ending[:, back, None]
        matches += agrees
    return matches
