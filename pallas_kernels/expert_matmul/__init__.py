"""Tokens through their chosen experts, with the experts' weights read in place."""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Float32, Int32

from pallas_kernels.common import operands
from pallas_kernels.common.matrix import Matrix
from pallas_kernels.expert_matmul import reference


def why_unsupported(hidden: int, width: int, dtype: DTypeLike) -> str | None:
    if jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float16):
        return f"the experts' kernel needs bfloat16 or float16 weights, got {jnp.dtype(dtype)}"
    if hidden % 128 or width % 64:
        return f"the experts' kernel needs multiples of 128 channels and of 64 in an expert, got {hidden} and {width}"
    return None


def run_experts(
    x: Float[Array, "tokens hidden"],
    chosen: Int32[Array, "tokens chosen"],
    gate: Float[Array, "layers experts width hidden"],
    up: Float[Array, "layers experts width hidden"],
    down: Float[Array, "layers experts hidden width"],
    *,
    layer: ArrayLike,
    implementation: operands.Implementation = "xla",
) -> Float32[Array, "tokens chosen hidden"]:
    """Each token's SwiGLU by each of its experts. What is multiplied is first rounded to the weights' type."""
    layers, experts, width, hidden = up.shape
    operands.check_shape("x", x, (len(chosen), hidden))
    operands.check_shape("gate", gate, up.shape)
    operands.check_shape("down", down, (layers, experts, hidden, width))
    if not chosen.size:
        raise ValueError(f"chosen must have a token and an expert for it, got shape {chosen.shape}")
    index = operands.layer_index(layer, layers)
    matrices = (Matrix(stack).at(index) for stack in (gate, up, down))
    return apply_experts(
        jnp.asarray(x, up.dtype), chosen.clip(0, experts - 1), *matrices, implementation=implementation
    )


def apply_experts(
    x: Float[Array, "tokens hidden"],
    chosen: Int32[Array, "tokens chosen"],
    gate: Matrix,
    up: Matrix,
    down: Matrix,
    *,
    implementation: operands.Implementation,
) -> Float32[Array, "tokens chosen hidden"]:
    """`run_experts` in the type of `x`, for one layer's matrices and ids that are known to be experts'."""
    if not operands.wants_kernel(implementation):
        return reference.run_experts(x, chosen, gate, up, down)
    for matrix in (gate, up, down):
        operands.require(why_unsupported(up.shape[2], up.shape[1], matrix.dtype))
    from pallas_kernels.expert_matmul import hopper

    return hopper.run_experts(x, chosen, gate, up, down)
