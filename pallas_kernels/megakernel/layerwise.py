"""A decode step as one operation after another. With their references, it is the megakernel's reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from pallas_kernels.attention_step import attention_step
from pallas_kernels.key_values import KeyValues
from pallas_kernels.matmul import project
from pallas_kernels.megakernel.weights import Weights
from pallas_kernels.operands import Implementation
from pallas_kernels.position import Position


def decode_token(
    w: Weights, token: jax.Array, stack: KeyValues, position: Position, implementation: Implementation
) -> tuple[jax.Array, KeyValues]:
    layers, batch, kv_heads, _, head_dim = stack.keys.shape
    # A single row is multiplied in float32; the tensor cores, which take a batch, want the weights' type.
    operand_dtype = jnp.float32 if batch == 1 else w.qkv.dtype
    linear = functools.partial(project, eps=w.eps, implementation=implementation)
    attend = functools.partial(attention_step, eps=w.eps, out_dtype=operand_dtype, implementation=implementation)

    def run_layer(carry: tuple[jax.Array, KeyValues], layer: ArrayLike) -> tuple[tuple[jax.Array, KeyValues], None]:
        x, stack = carry
        qkv = linear(x, w.qkv, layer=layer, gain=w.attention_gain, bias=w.qkv_bias)
        heads, stack = attend(qkv.reshape(batch, kv_heads, -1, head_dim), stack, layer, position, w.q_gain, w.k_gain)
        x = linear(heads.reshape(batch, -1), w.out, layer=layer, residual=x)
        activation = linear(x, w.up, layer=layer, gain=w.mlp_gain, gate=w.gate, out_dtype=operand_dtype)
        return (linear(activation, w.down, layer=layer, residual=x), stack), None

    x = w.embedding.at[token].get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False).astype(jnp.float32)
    # Unrolled, a token is one CUDA graph with constant layer indices. Each kernel is still compiled only once.
    (x, stack), _ = lax.scan(
        run_layer, (x, stack), np.arange(layers, dtype=np.int32), unroll=implementation == "pallas"
    )
    return linear(x, w.head, gain=w.final_gain), stack
