"""A whole decode step in one launch. Its reference is the model."""

from jaxtyping import Array, ArrayLike, Float32

from pallas_kernels.common import operands
from pallas_kernels.common.dispatch import uses_kernel
from pallas_kernels.common.key_values import KeyValues
from pallas_kernels.common.position import Position
from pallas_kernels.common.recurrent import Recurrent
from pallas_kernels.gpu import limits
from pallas_kernels.megakernel.weights import Weights


def decode_token(
    weights: Weights, token: ArrayLike, stack: KeyValues, position: Position, recurrent: Recurrent | None = None
) -> tuple[Float32[Array, "1 vocab"], KeyValues, Recurrent | None]:
    """Runs every layer and the head on `token`, `[1]`, and writes its slot of the cache, in place if that is donated.

    A hybrid also needs its `recurrent` state. An id outside the vocabulary gives NaN logits.
    """
    return decode_and_record(weights, token, stack, position, recurrent, record=False)[:3]


def decode_and_record(
    weights: Weights, token: ArrayLike, stack: KeyValues, position: Position, recurrent: Recurrent | None, record: bool
) -> tuple[Float32[Array, "1 vocab"], KeyValues, Recurrent | None, Float32[Array, "layers hidden"] | None]:
    """With `record`, it also gives the residual stream after each layer, as a draft wants it."""
    from pallas_kernels.megakernel import kernel

    uses_kernel("decode_token (the megakernel)", "pallas", limits.unsupported_rotation(position.rotated_dim), None)
    stack, _ = operands.as_stack(stack, layer=0)
    weights.check(stack, recurrent)
    position.check(stack.batch, 1, stack.keys.shape[-1])
    return kernel.decode_token(
        weights, operands.per_row("token", token, stack.batch), stack, recurrent, position, record=record
    )
