"""Causal attention of a chunk of tokens to a cache that already holds them."""

from jaxtyping import Array, ArrayLike, Float

from pallas_kernels import operands
from pallas_kernels.key_values import KeyValues
from pallas_kernels.prefill_attention import reference


def prefill_attention(
    q: Float[Array, "batch time q_heads head_dim"],
    kv: KeyValues,
    offsets: ArrayLike,
    counts: ArrayLike,
    *,
    layer: ArrayLike | None = None,
    implementation: operands.Implementation = "xla",
) -> Float[Array, "batch time q_heads head_dim"]:
    """Token `t` of a row attends to slots `0..offsets + t`; tokens from `counts` on are padding and give zeros.

    What lies in the slots from `offsets + counts` on, NaN included, never reaches the output, which has q's type.
    """
    stack, layer = operands.as_stack(kv, layer)
    if q.ndim != 4:
        raise ValueError(f"q must be [batch, time, q_heads, head_dim], got shape {q.shape}")
    operands.check_queries(q, stack)
    offsets, counts = operands.per_row("offsets", offsets, len(q)), operands.per_row("counts", counts, len(q))
    if operands.wants_kernel(implementation):
        from pallas_kernels.prefill_attention import hopper

        return hopper.prefill_attention(q, stack, layer, offsets, counts)
    return reference.prefill_attention(q, stack, layer, offsets, counts)
