"""How many tokens to draft: the count that promises the most for its cost, given how often a row's were right."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

_FIRST_HITS, _FIRST_MISSES = np.float32(3), np.float32(0.5)
"""A row starts out hopeful, and so does each try after a pause."""
_DECAY = 0.85
_SHORTEST_PAUSE, _LONGEST_PAUSE = 4, 256
_PROVEN_HITS = 6


class Costs(NamedTuple):
    """In plain steps."""

    round: Float32[Any, ""]
    token: Float32[Any, ""]
    """More, for each drafted token."""

    def speeds(self, rate: Float32[Any, " batch"], width: int) -> Float32[Any, "batch width"]:
        """Against plain steps, with each count from 1 up, if that share of the drafted tokens is right."""
        counts = np.arange(1, width + 1, dtype=np.float32)
        return (1 + (rate[:, None] ** counts).cumsum(1)) / (self.round + counts * self.token)


class Acceptance(NamedTuple):
    """How a row's draft has fared."""

    hits: Float32[Any, " batch"]
    """Drafted tokens that were kept. Those of earlier rounds count for less."""
    misses: Float32[Any, " batch"]
    """Rounds that ended at a wrong one."""
    resumes_at: Int32[Any, " batch"]
    """The count of new tokens up to which the row does not draft."""
    pause: Int32[Any, " batch"]
    """How long its next pause would be. They double, so a draft that is never right is soon hardly tried."""

    @classmethod
    def first(cls, batch: int) -> Self:
        values = _FIRST_HITS, _FIRST_MISSES, np.int32(0), np.int32(_SHORTEST_PAUSE)
        return cls(*(np.full(batch, value) for value in values))

    def best(self, costs: Costs, width: int) -> tuple[Int32[Array, " batch"], Float32[Array, " batch"]]:
        """The count, and its speed against plain steps."""
        speeds = self._speeds(costs, width)
        return width - jnp.argmax(speeds[:, ::-1], axis=1).astype(jnp.int32), speeds.max(1)

    def after(self, costs: Costs, width: int, drafted: Array, accepted: Array, generated: Array) -> "Acceptance":
        decay = jnp.where(drafted > 0, np.float32(_DECAY), np.float32(1))
        seen = self._replace(hits=self.hits * decay + accepted, misses=self.misses * decay + (accepted < drafted))
        loses = (accepted < drafted) & (seen._speeds(costs, width).max(1) <= 1)
        pause = jnp.where(seen.hits >= _PROVEN_HITS, _SHORTEST_PAUSE, self.pause)
        return Acceptance(
            jnp.where(loses, _FIRST_HITS, seen.hits),
            jnp.where(loses, _FIRST_MISSES, seen.misses),
            jnp.where(loses, generated + pause, self.resumes_at),
            jnp.where(loses, jnp.minimum(2 * pause, _LONGEST_PAUSE), pause),
        )

    def _speeds(self, costs: Costs, width: int) -> Float32[Array, "batch width"]:
        return costs.speeds(self.hits / (self.hits + self.misses), width)
