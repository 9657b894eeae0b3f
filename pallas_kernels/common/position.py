"""Where the tokens of a step go."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

from pallas_kernels.common import operands
from pallas_kernels.common.key_values import KeyValues


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Position:
    """A row's tokens go into the slots from `slots` up to `lengths`, and each attends to those up to its own.

    A single token attends to all `lengths` slots, so it may also go into an earlier one, as in a window that wraps.
    """

    slots: Int32[Array, " batch"]
    """The first slot that is written, or one outside the cache to write nothing."""
    lengths: Int32[Array, " batch"]
    """How many slots are attended to, the written ones included."""
    cos: Float32[Array, "batch *tokens pairs"]
    """Channel `i` of a head turns with channel `i + pairs`. A single token needs no axis of its own."""
    sin: Float32[Array, "batch *tokens pairs"]
    rope_dim: int | None = dataclasses.field(default=None, metadata={"static": True})
    """How many of a head's channels turn, if not all."""

    @property
    def rotated_dim(self) -> int:
        return 2 * self.cos.shape[-1]

    @property
    def tokens(self) -> int:
        return self.cos.shape[1] if self.cos.ndim == 3 else 1

    def counts(self, kv: KeyValues) -> Int32[Array, " batch"]:
        """How many of each row's tokens are written. The others are padding."""
        wanted = 1 if self.tokens == 1 else jnp.clip(self.lengths - self.slots, 0, self.tokens)
        return jnp.where(kv.has(jnp.arange(kv.batch), self.slots), wanted, 0).astype(jnp.int32)

    def checked(self, batch: int, tokens: int, head_dim: int) -> "Position":
        """This position, with an axis for the tokens."""
        if self.rope_dim is not None and self.rope_dim not in range(2, head_dim + 1, 2):
            raise ValueError(f"rope_dim must be even and from 2 to {head_dim}, got {self.rope_dim}")
        for name in ("slots", "lengths"):
            operands.check_shape(name, getattr(self, name), (batch,))
        pairs = (self.rope_dim or head_dim) // 2
        shape = (batch, pairs) if tokens == 1 and self.cos.ndim != 3 else (batch, tokens, pairs)
        for name in ("cos", "sin"):
            operands.check_shape(name, getattr(self, name), shape)
        cos, sin = (angles.reshape(batch, tokens, pairs) for angles in (self.cos, self.sin))
        return dataclasses.replace(self, cos=cos, sin=sin)
