"""All of a decode step's Gated DeltaNet between its two projections."""

from typing import NamedTuple

from jaxtyping import Array, ArrayLike, Bool, Float, Float32

from pallas_kernels.common import operands
from pallas_kernels.delta_step import reference

HEAD_DIM = 128
"""Of the keys and values that the kernels take."""


class DeltaState(NamedTuple):
    past: Float32[Array, "layers batch key_heads taps channels"]
    """The last inputs of the convolution, oldest first."""
    state: Float32[Array, "layers batch key_heads group key_dim value_dim"]


class DeltaWeights(NamedTuple):
    taps: Float32[Array, "layers key_heads width channels"]
    rate: Float32[Array, "layers key_heads group"]
    step_bias: Float32[Array, "layers key_heads group"]
    gain: Float[Array, "layers value_dim"]

    @property
    def key_heads(self) -> int:
        return self.taps.shape[1]

    def check(self, held: DeltaState) -> tuple[int, int]:
        """Returns how many numbers go into a key head, and how many come out."""
        layers, batch, heads, group, key_dim, value_dim = held.state.shape
        channels, width = 2 * key_dim + group * value_dim, self.taps.shape[2]
        for name, array, shape in (
            ("past", held.past, (layers, batch, heads, width - 1, channels)),
            ("taps", self.taps, (layers, heads, width, channels)),
            ("rate", self.rate, (layers, heads, group)),
            ("step_bias", self.step_bias, (layers, heads, group)),
            ("gain", self.gain, (layers, value_dim)),
        ):
            operands.check_shape(name, array, shape)
        return channels + group * (value_dim + 2), group * value_dim


def why_unsupported(key_dim: int, value_dim: int, conv_width: int) -> str | None:
    if (key_dim, value_dim) != (HEAD_DIM, HEAD_DIM) or conv_width < 2:
        found = f"heads of {key_dim} and {value_dim}, and a width of {conv_width}"
        return f"DeltaNet's kernel needs heads of {HEAD_DIM} and a convolution of width 2 or more, got {found}"
    return None


def delta_step(
    inputs: Float32[Array, "batch*key_heads rows"],
    past: Float32[Array, "layers batch key_heads taps channels"],
    state: Float32[Array, "layers batch key_heads group key_dim value_dim"],
    layer: ArrayLike,
    active: Bool[Array, " batch"],
    weights: DeltaWeights,
    *,
    eps: float,
    implementation: operands.Implementation = "xla",
) -> tuple[Float32[Array, "batch*key_heads group value_dim"], Array, Array]:
    """The heads' outputs, and `past` and `state`, which have taken in the token of each `active` row.

    A key head's inputs are its query and key, then its value heads' values, gates, strengths and steps.
    """
    layers, batch, heads, _, key_dim, value_dim = state.shape
    rows, _ = weights.check(DeltaState(past, state))
    operands.check_shape("inputs", inputs, (batch * heads, rows))
    operands.check_shape("active", active, (batch,))
    run = reference.delta_step
    if operands.wants_kernel(implementation):
        operands.require(why_unsupported(key_dim, value_dim, weights.taps.shape[2]))
        from pallas_kernels.delta_step import hopper

        run = hopper.delta_step
    return run(inputs, past, state, operands.layer_index(layer, layers), active, tuple(weights), eps)
