"""All of a decode step's attention between its two projections."""

from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float

from pallas_kernels.attention_step import reference
from pallas_kernels.common import operands
from pallas_kernels.common.key_values import KeyValues
from pallas_kernels.common.position import Position


def attention_step(
    qkv: Float[Array, "batch tokens kv_heads group_plus_2 head_dim"],
    stack: KeyValues,
    layer: ArrayLike,
    position: Position,
    q_gain: Float[Array, "layers head_dim"] | None,
    k_gain: Float[Array, "layers head_dim"] | None,
    *,
    eps: float,
    out_dtype: DTypeLike,
    implementation: operands.Implementation = "xla",
) -> tuple[Float[Array, "batch tokens q_heads head_dim"], KeyValues]:
    """Normalises q and k by head (if there are gains), rotates them, writes k and v, and attends to the cache."""
    stack, layer = operands.as_stack(stack, layer)
    tokens, (_, _, kv_heads, _, head_dim) = qkv.shape[1], stack.keys.shape
    operands.check_shape("qkv", qkv, (stack.batch, tokens, kv_heads, *qkv.shape[3:4], head_dim))
    position = position.checked(stack.batch, tokens, head_dim)
    if operands.wants_kernel(implementation):
        from pallas_kernels.attention_step import hopper

        return hopper.attention_step(qkv, stack, layer, position, q_gain, k_gain, eps, out_dtype)
    return reference.attention_step(qkv, stack, layer, position, q_gain, k_gain, eps, out_dtype)
