"""A whole decode step: from a token to the next one's logits."""

from typing import Literal

from jaxtyping import Array, ArrayLike, Float32

from pallas_kernels.common import operands
from pallas_kernels.common.key_values import KeyValues
from pallas_kernels.common.position import Position
from pallas_kernels.decode import layerwise
from pallas_kernels.decode.weights import Weights
from pallas_kernels.delta_step import DeltaState

Implementation = operands.Implementation | Literal["megakernel"]


def decode_token(
    weights: Weights, token: ArrayLike, stack: KeyValues, position: Position, *, implementation: Implementation = "xla"
) -> tuple[Float32[Array, "batch vocab"], KeyValues]:
    """Runs every layer and the head on `token`, `[batch]`, and writes its slot of the cache, in place if donated.

    `"megakernel"` does so in one launch, at batch 1; `"pallas"` in six launches a dense layer.
    An id outside the vocabulary gives NaN logits.
    """
    return decode_with_state(weights, token, stack, None, position, implementation)[:2]


def decode_with_state(
    weights: Weights,
    token: ArrayLike,
    stack: KeyValues,
    state: DeltaState | None,
    position: Position,
    implementation: Implementation,
) -> tuple[Float32[Array, "batch vocab"], KeyValues, DeltaState | None]:
    """`decode_token` for hybrids too. Their `state` takes the token in if its slot lies in the cache."""
    if implementation not in ("xla", "pallas", "megakernel"):
        raise ValueError(f"implementation must be 'xla', 'pallas' or 'megakernel', got {implementation!r}")
    stack, _ = operands.as_stack(stack, layer=0)
    _, batch, _, _, head_dim = stack.keys.shape
    token = operands.per_row("token", token, batch)
    weights.check(stack, state)
    position.check(batch, head_dim)
    if implementation == "megakernel":
        from pallas_kernels.decode.megakernel import hopper

        return hopper.decode_token(weights, token, stack, state, position)
    return layerwise.decode_token(weights, token, stack, state, position, implementation)
