"""Where the token of a decode step goes."""

import dataclasses

import jax
from jaxtyping import Array, Float32, Int32

from pallas_kernels.common import operands


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Position:
    slots: Int32[Array, " batch"]
    """The cache slot that is written: one below `lengths`, or one outside the cache to write nothing."""
    lengths: Int32[Array, " batch"]
    """How many slots are attended to, the written one included."""
    cos: Float32[Array, "batch pairs"]
    """Channel `i` of a head turns with channel `i + pairs`."""
    sin: Float32[Array, "batch pairs"]
    rope_dim: int | None = dataclasses.field(default=None, metadata={"static": True})
    """How many of a head's channels turn, if not all."""

    @property
    def rotated_dim(self) -> int:
        return 2 * self.cos.shape[-1]

    def check(self, batch: int, head_dim: int) -> None:
        if self.rope_dim is not None and self.rope_dim not in range(2, head_dim + 1, 2):
            raise ValueError(f"rope_dim must be even and from 2 to {head_dim}, got {self.rope_dim}")
        for name in ("slots", "lengths"):
            operands.check_shape(name, getattr(self, name), (batch,))
        for name in ("cos", "sin"):
            operands.check_shape(name, getattr(self, name), (batch, (self.rope_dim or head_dim) // 2))
