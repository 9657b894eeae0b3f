"""The projections of a decode step: a few rows times one layer's weights, with the steps around them fused."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float

from pallas_kernels.common import operands, tiles
from pallas_kernels.matmul import reference

MAX_BATCH = 128


def why_unsupported(batch: int, features: int, channels: int, dtype: DTypeLike) -> str | None:
    """Why the kernel cannot multiply `batch` rows by `[features, channels]` weights of this type; None if it can."""
    if batch == 1:
        return tiles.unsupported_matrix(features, channels)
    if jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float16):
        return f"the matmul kernel needs bfloat16 or float16 weights, got {jnp.dtype(dtype)}"
    if not 1 <= batch <= MAX_BATCH:
        return f"the matmul kernel needs a batch of 1 to {MAX_BATCH}, got {batch}"
    if features % 8 or channels % 64:
        return f"the matmul kernel needs a multiple of 8 rows and of 64 columns, got {features} by {channels}"
    return None


def project(
    x: Float[Array, "batch in"],
    weights: Float[Array, "*layers out in"],
    *,
    layer: ArrayLike | None = None,
    gain: Float[Array, "*layers in"] | None = None,
    eps: float = 1e-6,
    bias: Float[Array, "*layers out"] | None = None,
    gate: Float[Array, "*layers out in"] | None = None,
    residual: Float[Array, "batch out"] | None = None,
    out_dtype: DTypeLike = jnp.float32,
    implementation: operands.Implementation = "xla",
) -> Float[Array, "batch out"]:
    """`residual + silu(h @ gate.T) * (h @ weights.T + bias)`, without the terms that are not given.

    `h` is `x`, RMS-normalised in float32 if there is a `gain`, and rounded to the weights' type (the kernel for
    a single row does not round it). Sums are float32.
    With `layer`, the weights, gain, bias and gate are stacks, of which that layer is read in place.
    """
    if x.ndim != 2 or weights.ndim != (2 if layer is None else 3):
        raise ValueError(
            "x must be [batch, in], and weights [out, in] or a stack of those with `layer`; "
            f"got shapes {x.shape} and {weights.shape}, and layer={layer}"
        )
    *layers, features, channels = weights.shape
    for name, array, shape in (
        ("x", x, (len(x), channels)),
        ("gain", gain, (*layers, channels)),
        ("bias", bias, (*layers, features)),
        ("gate", gate, weights.shape),
        ("residual", residual, (len(x), features)),
    ):
        if array is not None:
            operands.check_shape(name, array, shape)
    if gate is not None and gate.dtype != weights.dtype:
        raise ValueError(f"gate must have the weights' type, {weights.dtype}, got {gate.dtype}")

    if layer is None:
        weights, gain, bias, gate = jax.tree.map(lambda leaf: leaf[None], (weights, gain, bias, gate))
    run = reference.project
    if operands.wants_kernel(implementation):
        operands.require(why_unsupported(len(x), features, channels, weights.dtype))
        from pallas_kernels.matmul import hopper, matvec

        # A single row is multiplied on the CUDA cores, which need no reduction across blocks.
        run = matvec.project if len(x) == 1 else hopper.project
    return run(
        x,
        weights,
        None if layer is None else operands.layer_index(layer, len(weights)),
        gain=gain,
        eps=eps,
        bias=bias,
        gate=gate,
        residual=None if residual is None else residual.astype(jnp.float32),
        out_dtype=jnp.dtype(out_dtype),
    )
