"""The cached keys and values that the attention operations read and `write_kv` fills."""

import dataclasses

import jax
from jaxtyping import Array, Float16, Shaped


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KeyValues:
    """Keys and values of one layer, or of a whole stack of layers.

    Operations take the stack and a layer index, because XLA would copy a sliced operand.
    An int8 cache has a scale for each token and head: a key is `keys * key_scales[..., None]`.
    """

    keys: Shaped[Array, "*layers batch kv_heads capacity head_dim"]
    values: Shaped[Array, "*layers batch kv_heads capacity head_dim"]
    key_scales: Float16[Array, "*layers batch kv_heads capacity"] | None = None
    value_scales: Float16[Array, "*layers batch kv_heads capacity"] | None = None

    @property
    def capacity(self) -> int:
        return self.keys.shape[-2]

    @property
    def quantized(self) -> bool:
        return self.key_scales is not None
