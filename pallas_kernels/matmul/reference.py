"""The projection in plain JAX: the kernel's reference, and the implementation on every other device."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from pallas_kernels.common.matrix import LowRank, Matrix
from pallas_kernels.common.multiply import multiply, product
from pallas_kernels.common.operands import of_layer


def normalize(x: Float[Array, "*tokens in"], gain: Float[Array, " in"], eps: float) -> Float[Array, "*tokens in"]:
    """RMSNorm, in float32."""
    x = x.astype(jnp.float32)
    return x * _inverse_rms(x, eps) * gain.astype(jnp.float32)


def _inverse_rms(x: Float[Array, "*tokens in"], eps: float) -> Float[Array, "*tokens 1"]:
    return lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)


def project(
    x: Float[Array, "batch in"],
    weights: Matrix,
    layer: Int32[Array, ""] | None,
    *,
    gain: Float[Array, "*layers in"] | None,
    eps: float,
    bias: Float[Array, "*layers out"] | None,
    gate: Matrix | None,
    updates: tuple[LowRank | None, LowRank | None],
    residual: Float[Array, "batch out"] | None,
    operand_dtype: jnp.dtype,
    out_dtype: jnp.dtype,
) -> Float[Array, "batch out"]:
    weights, gain, bias, gate, (update, gate_update) = of_layer((weights, gain, bias, gate, updates), layer)
    if gain is not None and gate is None and weights.shape[0] == 1:  # In this order, both sums share a launch.
        x = x.astype(jnp.float32)
        out, gated = _adapted(x * gain.astype(jnp.float32), weights, update) * _inverse_rms(x, eps), None
    else:
        x = (x if gain is None else normalize(x, gain, eps)).astype(operand_dtype)
        out, gated = _adapted(x, weights, update), None if gate is None else _adapted(x, gate, gate_update)
    return finish(out, gated, bias=bias, residual=residual).astype(out_dtype)


def finish(out: Array, gate: Array | None = None, *, bias: Array | None, residual: Array | None) -> Array:
    """From the float32 products to the result."""
    if bias is not None:
        out += bias.astype(jnp.float32)
    if gate is not None:
        out *= jax.nn.silu(gate)
    return out if residual is None else out + residual


def low_rank(x: Float[Array, "batch in"], update: LowRank) -> Float[Array, "batch out"]:
    return product("tr,or->to", product("ti,ri->tr", x, update.a, x.dtype), update.b, x.dtype)


def _adapted(x: Float[Array, "batch in"], matrix: Matrix, update: LowRank | None) -> Float[Array, "batch out"]:
    return multiply(x, matrix) if update is None else multiply(x, matrix) + low_rank(x, update)
