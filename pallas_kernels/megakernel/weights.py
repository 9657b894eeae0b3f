"""The weights of a dense decoder, as `decode_token` takes them."""

import dataclasses

import jax
from jaxtyping import Array, Float

from pallas_kernels import operands
from pallas_kernels.key_values import KeyValues


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Weights:
    """The rows of `qkv` are ordered `[kv_heads, group + 2, head_dim]`: each KV head's queries, its key, its value."""

    embedding: Float[Array, "vocab hidden"]
    attention_gain: Float[Array, "layers hidden"]
    qkv: Float[Array, "layers qkv_rows hidden"]
    qkv_bias: Float[Array, "layers qkv_rows"] | None = None
    q_gain: Float[Array, "layers head_dim"] | None = None
    k_gain: Float[Array, "layers head_dim"] | None = None
    out: Float[Array, "layers hidden q_rows"]
    mlp_gain: Float[Array, "layers hidden"]
    gate: Float[Array, "layers mlp hidden"]
    up: Float[Array, "layers mlp hidden"]
    down: Float[Array, "layers hidden mlp"]
    final_gain: Float[Array, " hidden"]
    head: Float[Array, "vocab hidden"]
    """The embedding again, if the two are tied."""
    eps: float = dataclasses.field(default=1e-6, metadata={"static": True})

    @property
    def matrix_shapes(self) -> list[tuple[int, ...]]:
        """Each projection's rows and columns."""
        return [matrix.shape[-2:] for matrix in (self.qkv, self.out, self.gate, self.down, self.head)]

    def check(self, stack: KeyValues) -> None:
        layers, _, kv_heads, _, head_dim = stack.keys.shape
        (vocab, hidden), mlp, q_rows = self.embedding.shape, self.gate.shape[1], self.out.shape[-1]
        if q_rows % (kv_heads * head_dim):
            raise ValueError(f"out must have a multiple of {kv_heads} * {head_dim} columns, got {q_rows}")
        qkv_rows = q_rows + 2 * kv_heads * head_dim
        matrices = {
            "qkv": (layers, qkv_rows, hidden),
            "out": (layers, hidden, q_rows),
            "gate": (layers, mlp, hidden),
            "up": (layers, mlp, hidden),
            "down": (layers, hidden, mlp),
            "head": (vocab, hidden),
        }
        vectors = {
            "attention_gain": (layers, hidden),
            "qkv_bias": (layers, qkv_rows),
            "q_gain": (layers, head_dim),
            "k_gain": (layers, head_dim),
            "mlp_gain": (layers, hidden),
            "final_gain": (hidden,),
        }
        for name, shape in (matrices | vectors).items():
            if (array := getattr(self, name)) is not None:
                operands.check_shape(name, array, shape)
        types = {getattr(self, name).dtype for name in matrices}
        if len(types) > 1 or self.qkv.dtype not in operands.STORAGE_TYPES:
            raise ValueError(
                f"the matrices must all be bfloat16, all float16 or all float32, got {sorted(map(str, types))}"
            )
