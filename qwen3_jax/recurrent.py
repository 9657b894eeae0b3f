"""What a hybrid model's linear layers keep of the tokens that they have read. Its size is the same at any context."""

import dataclasses
import functools
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32

from qwen3_jax.config import DeltaNetConfig


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Recurrent:
    """Like a stacked `KeyValues`, each array starts with layers, batch and heads, so it shards in the same way."""

    conv: Float32[Array, "layers batch key_heads taps channels"]
    """The last inputs of the convolution, oldest first."""
    state: Float32[Array, "layers batch key_heads group key_dim value_dim"]

    @classmethod
    def empty(cls, shape: DeltaNetConfig, batch: int, layers: int | None = None) -> Self:
        heads = (layers or len(shape.layers), batch, shape.key_heads)
        conv = jnp.zeros((*heads, shape.conv_width - 1, shape.conv_channels), jnp.float32)
        return cls(conv, jnp.zeros((*heads, shape.group_size, shape.key_dim, shape.value_dim), jnp.float32))


@functools.cache
def recurrent_shapes(shape: DeltaNetConfig | None, batch: int) -> list[tuple[int, ...]]:
    """Of the arrays that a cache has for these layers."""
    empty = shape and jax.eval_shape(lambda: Recurrent.empty(shape, batch))
    return [leaf.shape for leaf in jax.tree.leaves(empty)]
