"""Attention with its weights spelled out: the form that can be differentiated, read and edited."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32

from pallas_kernels import KeyValues
from pallas_kernels.common.online_softmax import product
from qwen3_jax.model.activations import Tap


def dense_attention(
    q: Float[Array, "batch time q_heads head_dim"],
    keys: Float[Array, "batch kv_heads slots head_dim"],
    values: Float[Array, "batch kv_heads slots head_dim"],
    mask: Bool[Array, "batch time slots"],
    tap: Tap,
) -> Float32[Array, "batch time q_heads head_dim"]:
    batch, time, q_heads, head_dim = q.shape
    groups = q.reshape(batch, time, keys.shape[1], -1, head_dim)
    scores = product("bthgd,bhsd->bhgts", groups, keys, q.dtype) * head_dim**-0.5
    mask = mask[:, None, None]
    # A finite floor keeps the gradient of a padding token, which sees nothing, free of NaN.
    weights = jnp.where(mask, jax.nn.softmax(jnp.where(mask, scores, jnp.finfo(jnp.float32).min)), 0)
    weights = tap("attention_weights", weights.reshape(batch, q_heads, time, -1)).reshape(scores.shape)
    return product("bhgts,bhsd->bthgd", weights, values, q.dtype).reshape(q.shape)


def dense_cached_attention(
    q: Float[Array, "batch time q_heads head_dim"],
    stack: KeyValues,
    layer: Array,
    mask: Bool[Array, "batch time capacity"],
    tap: Tap,
) -> Float32[Array, "batch time q_heads head_dim"]:
    def read(levels: Array, scales: Array | None) -> Array:
        stored = levels[layer] if scales is None else levels[layer] * scales[layer][..., None].astype(jnp.float32)
        return jnp.where(mask.any(1)[:, None, :, None], stored, 0)

    return dense_attention(q, read(stack.keys, stack.key_scales), read(stack.values, stack.value_scales), mask, tap)


def in_blocks(attend: Callable[[Array, Array], Array], q: Array, block: int) -> Array:
    """`attend(queries, their indices)`, a block of tokens at a time, so that no `[time, time]` array is ever held."""
    batch, time, *rest = q.shape
    blocks = -(-time // block)
    indices = jnp.minimum(jnp.arange(blocks * block), time - 1).reshape(blocks, block)
    out = jax.lax.map(jax.checkpoint(lambda tokens: attend(q[:, tokens], tokens)), indices)
    return out.swapaxes(0, 1).reshape(batch, -1, *rest)[:, :time]
