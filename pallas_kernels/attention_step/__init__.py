"""All of a decode step's attention between its two projections."""

from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float

from pallas_kernels.attention_step import reference
from pallas_kernels.common import operands
from pallas_kernels.common.key_values import KeyValues
from pallas_kernels.common.position import Position


def attention_step(
    qkv: Float[Array, "batch kv_heads group_plus_2 head_dim"],
    stack: KeyValues,
    layer: ArrayLike,
    position: Position,
    q_gain: Float[Array, "layers head_dim"] | None,
    k_gain: Float[Array, "layers head_dim"] | None,
    *,
    eps: float,
    out_dtype: DTypeLike,
    implementation: operands.Implementation = "xla",
) -> tuple[Float[Array, "batch kv_heads group head_dim"], KeyValues]:
    """Normalises q and k by head (if there are gains), rotates them, writes k and v, and attends to the cache."""
    stack, layer = operands.as_stack(stack, layer)
    _, batch, kv_heads, _, head_dim = stack.keys.shape
    operands.check_shape("qkv", qkv, (batch, kv_heads, *qkv.shape[2:3], head_dim))
    position.check(batch, head_dim)
    if operands.wants_kernel(implementation):
        from pallas_kernels.attention_step import hopper

        return hopper.attention_step(qkv, stack, layer, position, q_gain, k_gain, eps, out_dtype)
    return reference.attention_step(qkv, stack, layer, position, q_gain, k_gain, eps, out_dtype)
