"""Multiplying by a weight, in the form that each device is fast at."""

import jax.numpy as jnp
from flax import nnx
from jax import lax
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
    if x.size == x.shape[-1]:
        return lax.platform_dependent(x, weight, cpu=_multiply_and_sum, default=_dot)
    return _dot(x, weight)


def _dot(x: Array, weight: Array) -> Array:
    # Left to itself, a GPU multiplies float32 in TF32.
    precision = "highest" if weight.dtype == jnp.float32 else None
    x = x.astype(weight.dtype)
    return jnp.einsum("...i,oi->...o", x, weight, precision=precision, preferred_element_type=jnp.float32)


def _multiply_and_sum(x: Array, weight: Array) -> Array:
    return (weight.astype(jnp.float32) * x[..., None, :]).sum(-1)
