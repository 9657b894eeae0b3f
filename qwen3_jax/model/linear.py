"""Multiplying by a weight."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Float32


class Linear(nnx.Module):
    def __init__(self, weight: Float[Array, "*layers out in"], bias: Float[Array, "*layers out"] | None = None):
        self.weight = nnx.Param(weight)
        self.bias = None if bias is None else nnx.Param(bias)

    def __call__(self, x: Float32[Array, "*tokens in"]) -> Float32[Array, "*tokens out"]:
        y = project(x, self.weight[...])
        return y if self.bias is None else y + self.bias[...]


def project(x: Float32[Array, "*tokens in"], weight: Float[Array, "out in"]) -> Float32[Array, "*tokens out"]:
    """`x @ weight.T`, summed in float32."""
    # Left to itself, a GPU multiplies float32 in TF32.
    precision = "highest" if weight.dtype == jnp.float32 else None
    x = x.astype(weight.dtype)
    return jnp.einsum("...i,oi->...o", x, weight, precision=precision, preferred_element_type=jnp.float32)
