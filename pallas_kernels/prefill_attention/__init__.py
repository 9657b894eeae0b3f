"""Causal attention of a chunk of tokens to a cache that already holds them."""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float

from pallas_kernels.common import operands
from pallas_kernels.common.key_values import KeyValues
from pallas_kernels.prefill_attention import reference


def why_unsupported(head_dim: int, dtype: DTypeLike, cache_dtype: DTypeLike) -> str | None:
    """Why the kernel cannot take such queries and such a cache; None if it can. Every other size is free."""
    dtype, cache_dtype = jnp.dtype(dtype), jnp.dtype(cache_dtype)
    if dtype not in (jnp.bfloat16, jnp.float16):
        return f"the prefill attention kernel needs bfloat16 or float16 queries, got {dtype}"
    if cache_dtype not in (dtype, jnp.int8):
        return f"the prefill attention kernel needs a {dtype} or int8 cache for {dtype} queries, got {cache_dtype}"
    if head_dim not in (64, 128):
        return f"the prefill attention kernel needs a head_dim of 64 or 128, got {head_dim}"
    return None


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
        operands.require(why_unsupported(q.shape[-1], q.dtype, stack.keys.dtype))
        from pallas_kernels.prefill_attention import hopper

        return hopper.prefill_attention(q, stack, layer, offsets, counts)
    return reference.prefill_attention(q, stack, layer, offsets, counts)
