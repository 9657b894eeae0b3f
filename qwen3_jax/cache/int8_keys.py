"""Keeping a few large key channels from using up the range of an int8 cache, which has one scale for a whole key."""

import warnings

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32

from qwen3_jax import inputs
from qwen3_jax.config import ModelConfig

_MAX_EXPONENT = 8
# Keys vary by a few units from token to token. From this bias on, one int8 step is half a unit or more.
_LARGE_BIAS = 64


def key_balance(config: ModelConfig, gains: Float[Array, "layers head_dim"]) -> Float32[Array, "layers head_dim"]:
    """For each channel, the power of two nearest to how far `k_norm`'s gain there stands above the median.

    Dividing keys by it and multiplying queries by it changes no score. The two channels that RoPE mixes share a factor.
    """
    scale = gains.astype(jnp.float32) + (config.norm == "rms_plus_one")
    turning, still = jnp.split(jnp.abs(scale), [config.rotated_dim], axis=-1)
    pairs = jnp.maximum(*jnp.split(turning, 2, axis=-1))
    sizes = jnp.concatenate([pairs, pairs, still], axis=-1)
    exponents = jnp.nan_to_num(jnp.round(jnp.log2(sizes / jnp.median(sizes, axis=-1, keepdims=True))))
    return jnp.ldexp(1.0, exponents.clip(-_MAX_EXPONENT, _MAX_EXPONENT).astype(jnp.int32))


def warn_of_large_key_bias(config: ModelConfig, qkv_bias: Float[Array, "layers qkv_rows"]) -> None:
    if config.qk_norm or not inputs.known(rows := inputs.on_host(qkv_bias)):
        return
    heads = rows.reshape(len(rows), config.num_kv_heads, -1, config.head_dim)
    largest = np.abs(heads[:, :, config.group_size].astype(np.float32)).max(axis=(1, 2))
    if largest.max() >= _LARGE_BIAS:
        warnings.warn(
            f"this model's key bias reaches {largest.max():.0f} in layer {largest.argmax()}, which is too large for an "
            "int8 cache: the keys' other channels lose most of their precision. Leave kv_dtype unset, or measure the "
            "cost with `qwen3-jax perplexity`",
            stacklevel=3,
        )
