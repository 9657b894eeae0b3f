"""What a hybrid model's linear layers keep of the tokens that they have read. Its size is the same at any context."""

import dataclasses

import jax
from jaxtyping import Array, Float32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Recurrent:
    """Like a stacked `KeyValues`, each array starts with layers, batch and heads, so it shards in the same way."""

    conv: Float32[Array, "layers batch key_heads taps channels"]
    """The last inputs of the convolution, oldest first."""
    state: Float32[Array, "layers batch key_heads group key_dim value_dim"]
