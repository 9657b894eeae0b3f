"""Where a streaming cache keeps each token."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from pallas_kernels import KeyValues


@dataclasses.dataclass(frozen=True)
class Ring:
    """The first `keep_first` tokens stay in their slots; the later ones take turns in the `window` slots after them.

    Keys keep the rotation of their true position, and attention does not care in which order they lie.
    """

    window: int
    keep_first: int = 0

    @property
    def capacity(self) -> int:
        return self.keep_first + self.window

    def slot(self, positions: Int32[Array, "*tokens"]) -> Int32[Array, "*tokens"]:
        turning = self.keep_first + (positions - self.keep_first) % self.window
        return jnp.where(positions < self.keep_first, positions, turning)

    def held(self, lengths: Int32[Array, " batch"]) -> Int32[Array, "batch capacity"]:
        """The position that each slot holds after `lengths` tokens; for a slot still empty, the one it will get."""
        slots, newest = jnp.arange(self.capacity), jnp.maximum(lengths, self.capacity)[:, None] - 1
        return jnp.where(slots < self.keep_first, slots, newest - (newest - slots) % self.window)

    def unroll(self, stack: KeyValues, layer: Array, lengths: Array, room: int) -> tuple[KeyValues, Array]:
        """One layer with its tokens in order and `room` more slots, and how many tokens each row has there."""
        places = jnp.arange(self.capacity + room)
        positions = jnp.where(places < self.keep_first, places, places + self._dropped(lengths))
        line = jax.tree.map(lambda leaf: _take_slots(leaf[layer], self.slot(positions))[None], stack)
        return line, jnp.minimum(lengths, self.capacity)

    def roll_up(self, line: KeyValues, stack: KeyValues, layer: Array, lengths: Array, added: Array) -> KeyValues:
        """The way back from `unroll`, once each row has `added` more tokens."""
        positions = self.held(lengths + added)
        places = jnp.where(positions < self.keep_first, positions, positions - self._dropped(lengths))
        return jax.tree.map(lambda old, new: old.at[layer].set(_take_slots(new[0], places)), stack, line)

    def _dropped(self, lengths: Array) -> Int32[Array, "batch 1"]:
        return jnp.maximum(lengths - self.capacity, 0)[:, None]


def _take_slots(leaf: Array, slots: Int32[Array, "batch slots"]) -> Array:
    return jax.vmap(lambda row, taken: row[:, taken])(leaf, slots)
