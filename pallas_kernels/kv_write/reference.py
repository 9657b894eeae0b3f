"""The cache write in plain JAX: the kernel's reference, and the implementation on every other device."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Float16, Int8, Int32

from pallas_kernels.common.key_values import KeyValues


def quantize(x: Float[Array, "*tokens head_dim"]) -> tuple[Int8[Array, "*tokens head_dim"], Float16[Array, "*tokens"]]:
    x = x.astype(jnp.float32)
    scale = jnp.abs(x).max(-1) / 127
    scale = jnp.where(scale == 0, 1, scale)
    levels = jnp.round(jnp.clip(x / scale[..., None], -127, 127))
    return levels.astype(jnp.int8), jnp.minimum(scale, float(jnp.finfo(jnp.float16).max)).astype(jnp.float16)


def write_kv(
    stack: KeyValues,
    layer: Int32[Array, ""],
    keys: Float[Array, "batch time kv_heads head_dim"],
    values: Float[Array, "batch time kv_heads head_dim"],
    starts: Int32[Array, " batch"],
    counts: Int32[Array, " batch"],
) -> KeyValues:
    keys, values = keys.swapaxes(1, 2), values.swapaxes(1, 2)
    if stack.quantized:
        (keys, key_scales), (values, value_scales) = quantize(keys), quantize(values)
        new = KeyValues(keys, values, key_scales, value_scales)
    else:
        new = KeyValues(keys.astype(stack.keys.dtype), values.astype(stack.values.dtype))
    tokens = jnp.arange(new.capacity)
    return stack.write(layer, jnp.where(tokens < counts[:, None], starts[:, None] + tokens, stack.capacity), new)
