"""Attention of a chunk of tokens to a cache that already holds them."""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float

from pallas_kernels.common import operands, samples
from pallas_kernels.common.dispatch import Implementation, uses_kernel
from pallas_kernels.common.key_values import KeyValues
from pallas_kernels.common.samples import CacheFormat, Tokens
from pallas_kernels.common.trials import Trial
from pallas_kernels.gpu import card, limits
from pallas_kernels.prefill_attention import reference

_FEW_TOKENS = 128
"""Up to this many in all rows together, they would leave most of the GPU idle, so the context is split instead."""
_FEW_IN_A_ROW = 16
_LARGE_TILE_HEADS = (64, 128)


def why_unsupported(group: int, head_dim: int, dtype: DTypeLike, cache_dtype: DTypeLike) -> str | None:
    """Why no kernel can take such queries and such a cache; None if one can. Every other size is free."""
    dtype, cache_dtype = jnp.dtype(dtype), jnp.dtype(cache_dtype)
    if dtype not in (jnp.bfloat16, jnp.float16):
        return f"the prefill attention kernel needs bfloat16 or float16 queries, got {dtype}"
    if cache_dtype not in (dtype, jnp.int8):
        return f"the prefill attention kernel needs a {dtype} or int8 cache for {dtype} queries, got {cache_dtype}"
    return None if head_dim in _LARGE_TILE_HEADS else limits.unsupported_new_token(group, head_dim)


def tokens_like(batch: int, time: int, dtype: DTypeLike) -> Tokens:
    """For a trial of the form that these take."""
    return Tokens(_FEW_IN_A_ROW if _are_few(batch, time) else 200, jnp.dtype(dtype).name)


def _are_few(batch: int, time: int) -> bool:
    return time <= _FEW_IN_A_ROW or batch * time <= _FEW_TOKENS


def prefill_attention(
    q: Float[Array, "batch time q_heads head_dim"],
    kv: KeyValues,
    offsets: ArrayLike,
    counts: ArrayLike,
    *,
    layer: ArrayLike | None = None,
    window: ArrayLike | None = None,
    keep_first: int = 0,
    causal: ArrayLike = True,
    implementation: Implementation = "xla",
) -> Float[Array, "batch time q_heads head_dim"]:
    """Token `t` of a row attends to slots `0..offsets + t`; tokens from `counts` on are padding and give zeros.

    With a `window`, it attends only to that many slots up to its own, and to the first `keep_first`.
    Unless it is `causal`, it also attends to the chunk's later tokens, as far ahead as any window reaches back.
    What lies in the slots from `offsets + counts` on, NaN included, never reaches the output, which has q's type.
    """
    stack, layer = operands.as_stack(kv, layer)
    if q.ndim != 4:
        raise ValueError(f"q must be [batch, time, q_heads, head_dim], got shape {q.shape}")
    operands.check_queries(q, stack)
    offsets, counts = operands.per_row("offsets", offsets, len(q)), operands.per_row("counts", counts, len(q))
    batch, time, q_heads, head_dim = q.shape
    group = q_heads // stack.keys.shape[2]
    reason = why_unsupported(group, head_dim, q.dtype, stack.keys.dtype)
    why_no_split = limits.unsupported_new_token(group, head_dim)
    if not isinstance(causal, bool):
        reason = "the kernel needs a bool for causal"
    elif window is not None:
        reason = "the kernel has no window"
    elif not causal:
        reason = reason or why_no_split
    traits = tokens_like(batch, time, q.dtype), group, CacheFormat.of(stack), causal is not False
    trial = Trial(prefill_attention, samples.prefill_queries, traits)
    if uses_kernel("prefill_attention", implementation, reason, trial):
        from pallas_kernels.prefill_attention import kernel, split

        fits = head_dim in _LARGE_TILE_HEADS or card.current().has_wgmma
        if (_are_few(batch, time) and not why_no_split) or not (fits and causal):
            return split.prefill_attention(q, stack, layer, offsets, counts, causal=bool(causal))
        return kernel.prefill_attention(q, stack, layer, offsets, counts)
    masks: dict = {"window": window, "keep_first": keep_first, "causal": causal}
    return reference.prefill_attention(q, stack, layer, offsets, counts, **masks)
