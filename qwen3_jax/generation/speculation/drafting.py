"""What the loop carries for a draft, and how the draft learns of each token that the target reads.

A pass of the draft after each plain step would cost too much, so those tokens wait for more, or for a round.
"""

from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float32, Int32

from pallas_kernels.common.device import profile
from qwen3_jax.backends import Backend, run_on
from qwen3_jax.generation.speculation.draft import Draft, DraftCache, Span, Text
from qwen3_jax.generation.speculation.draft_length import Acceptance
from qwen3_jax.model import Decoder

Carry = TypeVar("Carry")

_LEAST_BACKLOG = 8
"""It holds the longest burst."""


class Drafting(NamedTuple):
    """Like `State`, all of it belongs to rows."""

    text: Text
    acceptance: Acceptance
    cache: DraftCache
    backlog: Span | None
    """What the target has read in plain steps, and the draft not yet."""

    @classmethod
    def first(cls, draft: Draft, hidden_size: int, text: Text, acceptance: Acceptance, cache: DraftCache) -> Self:
        if draft.searches_text:
            return cls(text, acceptance, cache, None)
        batch = len(text.lengths)
        time = max(profile().few_tokens // 2 // batch, _LEAST_BACKLOG)
        residuals = jnp.zeros((batch, time, len(draft.layers) * hidden_size), jnp.float32) if draft.layers else None
        backlog = Span(jnp.zeros((batch, time + 1), jnp.int32), residuals, *jnp.zeros((2, batch), jnp.int32))
        return cls(text, acceptance, cache, backlog)

    @property
    def room(self) -> Array | int:
        """For how many plain steps."""
        if self.backlog is None:
            return jnp.iinfo(jnp.int32).max
        return self.backlog.tokens.shape[1] - 1 - self.backlog.counts.max()

    def after_step(
        self, token: Array, moved: Bool[Array, " batch"], residuals: Float32[Array, "batch 1 features"] | None
    ) -> Self:
        """The rows that `moved` have read their last token, and have chosen this one."""
        tokens, backlog = jnp.stack([self.text.last, token], axis=1), self.backlog
        if backlog is not None:
            backlog = backlog._replace(
                tokens=_put(backlog.tokens, backlog.counts, tokens),
                residuals=None if backlog.residuals is None else _put(backlog.residuals, backlog.counts, residuals),
                counts=backlog.counts + moved,
            )
        return self._replace(text=continued(self.text, tokens, moved, token), backlog=backlog)

    def caught_up(self, draft: Draft, model: Decoder, backend: Backend, needed: ArrayLike = True) -> Self:
        if (backlog := self.backlog) is None:
            return self
        span, is_due = backlog._replace(firsts=self.text.lengths - 1 - backlog.counts), backlog.counts.any() & needed
        cache = when(is_due, lambda cache: extend(draft, model, backend, cache, span), self.cache)
        return self._replace(cache=cache, backlog=backlog._replace(counts=jnp.where(is_due, 0, backlog.counts)))


def extend(
    draft: Draft, model: Decoder, backend: Backend, cache: DraftCache, span: Span, proposed: Array | None = None
) -> DraftCache:
    def run(backend: Backend, draft: Draft, model: Decoder, *arguments: Array) -> DraftCache:
        return draft.extend(model, backend, *arguments)  # type: ignore[arg-type]

    return run_on(backend, run, draft, model, cache, span, proposed)


def continued(text: Text, tokens: Int32[Array, "batch time"], counts: Array, last: Array) -> Text:
    """With `counts` more, up to `last`. `tokens` start with what was last before."""
    whole = None if text.tokens is None else _put(text.tokens, text.lengths - 1, tokens)
    return Text(whole, text.lengths + counts, last)


def when(condition: Array, change: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """As a loop of at most one turn, since a branch may copy a cache that it passes on.

    It counts its turns, for the sake of `compiler._LOOPS_IN_GRAPHS`.
    """
    return lax.fori_loop(jnp.int32(0), jnp.int32(condition), lambda _, carry: change(carry), carry)


def _put(buffer: Array, firsts: Int32[Array, " batch"], entries: Array | None) -> Array:
    assert entries is not None
    places = jnp.arange(len(buffer))[:, None], firsts[:, None] + jnp.arange(entries.shape[1])
    return buffer.at[places].set(entries, mode="drop", unique_indices=True)
