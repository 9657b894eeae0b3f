"""RMSNorm and LayerNorm."""

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Float32

from qwen3_jax.config import NormKind


class Norm(nnx.Module):
    def __init__(
        self,
        kind: NormKind,
        eps: float,
        gain: Float[Array, "*layers width"],
        bias: Float[Array, "*layers width"] | None = None,
    ):
        self.kind, self.eps = kind, eps
        self.gain = nnx.Param(gain)
        self.bias = None if bias is None else nnx.Param(bias)

    @property
    def scale(self) -> Float[Array, "*layers width"]:
        """The gain stays as the checkpoint has it, since adding 1 in a 16-bit type would round it."""
        return 1 + self.gain[...].astype(jnp.float32) if self.kind == "rms_plus_one" else self.gain[...]

    def __call__(self, x: Float32[Array, "*tokens width"]) -> Float32[Array, "*tokens width"]:
        if self.kind == "layer":
            x -= x.mean(-1, keepdims=True)
        y = x * lax.rsqrt((x * x).mean(-1, keepdims=True) + self.eps) * self.scale
        return y if self.bias is None else y + self.bias[...]

    def operand(self, x: Float32[Array, "*tokens width"]) -> Float[Array, "*tokens width"]:
        """The norm of `x` in the gain's type, which is the one that activations are multiplied in."""
        return self(x).astype(self.gain.dtype)
