"""A whole decode step: from a few tokens of each row to the logits after each."""

from typing import Literal

from jaxtyping import Array, ArrayLike, Float32, Int32

from pallas_kernels.common import operands
from pallas_kernels.common.key_values import KeyValues
from pallas_kernels.common.position import Position
from pallas_kernels.common.recurrent import Recurrent
from pallas_kernels.decode import layerwise
from pallas_kernels.decode.layerwise import Decoded
from pallas_kernels.decode.weights import Weights

Implementation = operands.Implementation | Literal["megakernel"]


def decode_token(
    weights: Weights, token: ArrayLike, stack: KeyValues, position: Position, *, implementation: Implementation = "xla"
) -> tuple[Float32[Array, "batch vocab"], KeyValues]:
    """Runs every layer and the head on `token`, `[batch]`, and writes its slot of the cache, in place if donated.

    `"megakernel"` does so in one launch, at batch 1; `"pallas"` in six launches a dense layer.
    An id outside the vocabulary gives NaN logits.
    """
    stack, _ = operands.as_stack(stack, layer=0)
    tokens = operands.per_row("token", token, stack.batch)[:, None]
    decoded = decode_tokens(weights, tokens, stack, None, position, implementation)
    return decoded.x[:, 0], decoded.stack


def decode_tokens(
    weights: Weights,
    tokens: Int32[Array, "batch tokens"],
    stack: KeyValues,
    recurrent: Recurrent | None,
    position: Position,
    implementation: Implementation,
) -> Decoded:
    """`decode_token` for several tokens a row, and for hybrids, whose state takes in those that are written."""
    if implementation not in ("xla", "pallas", "megakernel"):
        raise ValueError(f"implementation must be 'xla', 'pallas' or 'megakernel', got {implementation!r}")
    if implementation != "megakernel":
        decoded = run_layers(weights, tokens, stack, recurrent, position, implementation)
        return decoded._replace(x=layerwise.unembed(weights, decoded.x, implementation))
    from pallas_kernels.decode.megakernel import hopper

    position = _checked(weights, tokens, stack, recurrent, position)
    return Decoded(*hopper.decode_token(weights, tokens, stack, recurrent, position))


def run_layers(
    weights: Weights,
    tokens: Int32[Array, "batch tokens"],
    stack: KeyValues,
    recurrent: Recurrent | None,
    position: Position,
    implementation: operands.Implementation,
) -> Decoded:
    """`decode_tokens` up to the residual stream after the last layer."""
    position = _checked(weights, tokens, stack, recurrent, position)
    return layerwise.run_layers(weights, tokens, stack, recurrent, position, implementation)


def _checked(
    weights: Weights, tokens: Array, stack: KeyValues, recurrent: Recurrent | None, position: Position
) -> Position:
    operands.as_stack(stack, layer=0)
    operands.check_shape("tokens", tokens, (stack.batch, *tokens.shape[1:2]))
    weights.check(stack, recurrent)
    return position.checked(stack.batch, tokens.shape[1], stack.keys.shape[-1])
