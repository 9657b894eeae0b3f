"""Gated DeltaNet's arrays: what a hybrid model's linear layers keep of earlier tokens, and their small weights."""

import dataclasses
from typing import NamedTuple

import jax
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.common import operands


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Recurrent:
    """Its size is the same at any context. Each array starts with layers, batch and heads, as `KeyValues` does."""

    conv: Float32[Array, "layers batch key_heads taps channels"]
    """The last inputs of the convolution, oldest first."""
    state: Float32[Array, "layers batch key_heads group key_dim value_dim"]
    places: Int32[Array, " rows"] | None = None
    """Which of the states each row of a step has, as `delta_step` takes them. Without these, each has its own."""

    def at_places(self, places: Int32[Array, " rows"] | None) -> "Recurrent":
        return dataclasses.replace(self, places=places)


class DeltaWeights(NamedTuple):
    taps: Float32[Array, "layers key_heads width channels"]
    rate: Float32[Array, "layers key_heads group"]
    step_bias: Float32[Array, "layers key_heads group"]
    gain: Float[Array, "layers value_dim"]

    @property
    def key_heads(self) -> int:
        return self.taps.shape[-3]

    def check(self, recurrent: Recurrent) -> tuple[int, int]:
        """Returns how many numbers go into a key head, and how many come out."""
        layers, batch, heads, group, key_dim, value_dim = recurrent.state.shape
        channels, width = 2 * key_dim + group * value_dim, self.taps.shape[2]
        for name, array, shape in (
            ("past", recurrent.conv, (layers, batch, heads, width - 1, channels)),
            ("taps", self.taps, (layers, heads, width, channels)),
            ("rate", self.rate, (layers, heads, group)),
            ("step_bias", self.step_bias, (layers, heads, group)),
            ("gain", self.gain, (layers, value_dim)),
        ):
            operands.check_shape(name, array, shape)
        return channels + group * (value_dim + 2), group * value_dim
