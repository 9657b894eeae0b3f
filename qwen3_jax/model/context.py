"""What a layer is told of a pass: how it runs, where its tokens stand, and which layer this is."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32

from pallas_kernels import Position
from pallas_kernels.common.dispatch import Implementation
from qwen3_jax.cache import Cache
from qwen3_jax.cache.window import Window
from qwen3_jax.config import ModelConfig
from qwen3_jax.model.rope import angles_at

_STATIC = {"static": True}

Index = Any
"""Into the layer axis of stacked weights, or None where `lax.scan` has sliced that axis off."""


class LayerIndex(NamedTuple):
    number: Int32[Array, ""]
    cache: Int32[Array, ""]
    """Into the KV cache or the recurrent state. A hybrid stacks attention and DeltaNet apart."""
    mixer: Index
    """Into the weights of attention or of DeltaNet."""
    mlp: Index


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Compute:
    """How a pass runs its operations."""

    dtype: np.dtype = dataclasses.field(metadata=_STATIC)
    """What activations are rounded to before they multiply a weight."""
    implementation: Implementation = dataclasses.field(metadata=_STATIC)
    sharded: bool = dataclasses.field(metadata=_STATIC)
    row_adapters: Bool[Array, "batch adapters"] | None = None
    """If several adapters lie side by side along the rank: which of them each row has."""

    def outside_shard_map(self) -> "Compute":
        """For an operation that the compiler must split over the mesh, which it cannot do to a kernel."""
        return dataclasses.replace(self, implementation="xla") if self.sharded else self


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """It is the same for every layer, and each of its arrays starts with the batch."""

    token_positions: Int32[Array, "batch time"]
    counts: Int32[Array, " batch"]
    """Each row's real tokens. Padding comes after them."""
    position: Position
    """The tokens' slots and RoPE angles, as the kernels take them."""
    compute: Compute
    segment_ids: Int32[Array, "batch time"] | None = None
    window: Window | None = dataclasses.field(default=None, metadata=_STATIC)
    """That of a streaming cache."""

    @property
    def real(self) -> Bool[Array, "batch time"]:
        return jnp.arange(self.token_positions.shape[1]) < self.counts[:, None]

    @classmethod
    def at(cls, config: ModelConfig, positions: Array, counts: Array, compute: Compute, **fields: Any) -> Self:
        """Tokens at these positions, which in a cache are also their slots."""
        position = Position(positions[:, 0], positions[:, 0] + counts, *angles_at(positions, config))
        return cls(positions, counts, position, compute, **fields)

    @classmethod
    def after(
        cls, config: ModelConfig, cache: Cache, counts: Int32[Array, " batch"], time: int, compute: Compute
    ) -> Self:
        """Each row's next `counts` tokens, padded to `time`, after those that it has in the cache."""
        held, window = cache.lengths, cache.streaming_window
        capacity = window.capacity if window else cache.capacity  # A window's last page may have slots to spare.
        if time == 1:
            slots = jnp.where(counts > 0, window.slot(held) if window else held, cache.capacity)
            # An idle row writes nothing, and reads a single slot.
            lengths = jnp.where(counts > 0, jnp.minimum(held + 1, capacity), 1)
        else:  # With a window, these are slots of the layer that `Window.unroll` gives.
            slots = jnp.minimum(held, capacity)
            lengths = slots + counts
        positions = held[:, None] + jnp.arange(time)
        return cls(positions, counts, Position(slots, lengths, *angles_at(positions, config)), compute, window=window)
