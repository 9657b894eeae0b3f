"""The projection in plain JAX: the kernel's reference, and the implementation on every other device."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from pallas_kernels.common.matrix import Matrix
from pallas_kernels.common.multiply import multiply


def normalize(x: Float[Array, "batch in"], gain: Float[Array, " in"], eps: float) -> Float[Array, "batch in"]:
    x = x.astype(jnp.float32)
    return x * lax.rsqrt(jnp.mean(x * x, axis=1, keepdims=True) + eps) * gain.astype(jnp.float32)


def project(
    x: Float[Array, "batch in"],
    weights: Matrix,
    layer: Int32[Array, ""] | None,
    *,
    gain: Float[Array, "layers in"] | None,
    eps: float,
    bias: Float[Array, "layers out"] | None,
    gate: Matrix | None,
    residual: Float[Array, "batch out"] | None,
    operand_dtype: jnp.dtype,
    out_dtype: jnp.dtype,
) -> Float[Array, "batch out"]:
    index = 0 if layer is None else layer
    x = (x if gain is None else normalize(x, gain[index], eps)).astype(operand_dtype)
    out = multiply(x, weights.at(index))
    if bias is not None:
        out += bias[index].astype(jnp.float32)
    if gate is not None:
        out *= jax.nn.silu(multiply(x, gate.at(index)))
    if residual is not None:
        out += residual
    return out.astype(out_dtype)
