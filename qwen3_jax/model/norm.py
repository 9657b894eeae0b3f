"""RMSNorm."""

from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Float32


class RMSNorm(nnx.Module):
    def __init__(self, gain: Float[Array, "*layers width"], eps: float):
        self.gain = nnx.Param(gain)
        self.eps = eps

    def __call__(self, x: Float32[Array, "*tokens width"]) -> Float32[Array, "*tokens width"]:
        return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + self.eps) * self.gain[...]
