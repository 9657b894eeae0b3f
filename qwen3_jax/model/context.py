"""Where the tokens of one pass stand: in their text, among padding and segments, and in a cache."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from pallas_kernels import Position
from pallas_kernels.common.operands import Implementation
from qwen3_jax.cache import Cache
from qwen3_jax.cache.window import Window
from qwen3_jax.config import ModelConfig
from qwen3_jax.model.rope import angles_at

_STATIC = {"static": True}


class Place(NamedTuple):
    """Which layer this is."""

    layer: Any
    among_its_kind: Any
    """Counts only the layers with the same kind of attention, as their weights and their cache do."""


class Kernels(NamedTuple):
    """What runs each of the module's operations that has a kernel."""

    cache: Implementation = "xla"
    """The write, and a single token's attention."""
    prefill_attention: Implementation = "xla"
    experts: Implementation = "xla"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """It is the same for every layer, and each of its arrays starts with the batch."""

    token_positions: Int32[Array, "batch time"]
    real: Bool[Array, "batch time"]
    """False for padding, which comes after a row's real tokens."""
    position: Position
    """The tokens' slots and RoPE angles, as the kernels take them."""
    segment_ids: Int32[Array, "batch time"] | None = None
    window: Window | None = dataclasses.field(default=None, metadata=_STATIC)
    """That of a streaming cache."""
    kernels: Kernels = dataclasses.field(default=Kernels(), metadata=_STATIC)
    sharded: bool = dataclasses.field(default=False, metadata=_STATIC)

    @classmethod
    def of_sequences(cls, config: ModelConfig, positions: Array, real: Array, segment_ids: Array | None) -> Self:
        """Whole sequences, with no cache."""
        lengths = real.sum(1, dtype=jnp.int32)
        return cls(positions, real, Position(0 * lengths, lengths, *angles_at(positions, config)), segment_ids)

    @classmethod
    def after(
        cls, config: ModelConfig, cache: Cache, counts: Int32[Array, " batch"], time: int, kernels: Kernels
    ) -> Self:
        """Each row's next `counts` tokens, padded to `time`, after those that it has in the cache."""
        held, window, index = cache.lengths, cache.streaming_window, jnp.arange(time)
        if time == 1:
            slots = jnp.where(counts > 0, window.slot(held) if window else held, cache.capacity)
            # An idle row writes nothing, and reads a single slot.
            lengths = jnp.where(counts > 0, jnp.minimum(held + 1, cache.capacity), 1)
        else:  # With a window, these are slots of the layer that `Window.unroll` gives.
            slots = jnp.minimum(held, cache.capacity)
            lengths = slots + counts
        positions = held[:, None] + index
        position = Position(slots, lengths, *angles_at(positions, config), config.rope_dim)
        return cls(positions, index < counts[:, None], position, window=window, kernels=kernels)
