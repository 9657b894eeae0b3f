"""Attention with its weights spelled out: the form that can be differentiated, read and edited."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32

from pallas_kernels.common.multiply import product
from qwen3_jax.model.context import Context
from qwen3_jax.model.hooks import Hooks

_QUERY_BLOCK = 512


def attention_within(q: Array, k: Array, v: Array, context: Context, reach: Array | None, hooks: Hooks) -> Array:
    """With no cache: each token attends to the earlier ones of its segment, up to `reach` tokens back."""
    tokens, real, segments = jnp.arange(q.shape[1]), context.real, context.segment_ids
    keys, values = k.swapaxes(1, 2), jnp.where(real[..., None, None], v, 0).swapaxes(1, 2)
    assert segments is not None

    def attend_from(queries: Array, indices: Array) -> Array:
        mask = (
            causal(indices, tokens, reach) & real[:, indices, None] & (segments[:, indices, None] == segments[:, None])
        )
        return dense_attention(queries, keys, values, mask, hooks)

    if len(tokens) <= _QUERY_BLOCK or hooks.wants("attention_weights"):
        return attend_from(q, tokens)
    return _in_blocks(attend_from, q, _QUERY_BLOCK)


def dense_attention(
    q: Float[Array, "batch time q_heads head_dim"],
    keys: Float[Array, "batch kv_heads slots head_dim"],
    values: Float[Array, "batch kv_heads slots head_dim"],
    mask: Bool[Array, "batch time slots"],
    hooks: Hooks,
) -> Float32[Array, "batch time q_heads head_dim"]:
    batch, time, q_heads, head_dim = q.shape
    groups = q.reshape(batch, time, keys.shape[1], -1, head_dim)
    scores = product("bthgd,bhsd->bhgts", groups, keys, q.dtype) * head_dim**-0.5
    mask = mask[:, None, None]
    # A finite floor keeps the gradient of a padding token, which sees nothing, free of NaN.
    weights = jnp.where(mask, jax.nn.softmax(jnp.where(mask, scores, jnp.finfo(jnp.float32).min)), 0)
    weights = hooks("attention_weights", weights.reshape(batch, q_heads, time, -1)).reshape(scores.shape)
    return product("bhgts,bhsd->bthgd", weights, values, q.dtype).reshape(q.shape)


def causal(queries: Array, keys: Array, reach: Array | None) -> Bool[Array, "... queries keys"]:
    distance = queries[..., None] - keys
    return distance >= 0 if reach is None else (distance >= 0) & (distance < reach)


def _in_blocks(attend: Callable[[Array, Array], Array], q: Array, block: int) -> Array:
    """`attend(queries, their indices)`, a block of tokens at a time, so that no `[time, time]` array is ever held."""
    batch, time, *rest = q.shape
    blocks = -(-time // block)
    indices = jnp.minimum(jnp.arange(blocks * block), time - 1).reshape(blocks, block)
    out = jax.lax.map(jax.checkpoint(lambda tokens: attend(q[:, tokens], tokens)), indices)
    return out.swapaxes(0, 1).reshape(batch, -1, *rest)[:, :time]
