"""Tokens through their chosen experts, with the experts' weights read in place."""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Float32, Int32

from pallas_kernels.common import limits, operands, tiles
from pallas_kernels.common.matrix import Matrix
from pallas_kernels.expert_matmul import reference


def why_unsupported(gate: Matrix, up: Matrix, down: Matrix, dtype: DTypeLike) -> str | None:
    """`dtype` is that of the tokens."""
    width, hidden = up.shape[-2:]
    if any(not matrix.quantized and matrix.dtype != dtype for matrix in (gate, up, down)):
        return f"the experts' kernel needs weights of the tokens' type, {jnp.dtype(dtype)}, or levels"
    if jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float16):
        return f"the experts' kernel needs bfloat16 or float16 weights, got {jnp.dtype(dtype)}"
    if hidden % 128 or width % 64:
        return f"the experts' kernel needs multiples of 128 channels and of 64 in an expert, got {hidden} and {width}"
    return (
        limits.unsupported_pair(up, gate)
        or limits.unsupported_block(up, tiles.EXPERT_WEIGHT_ROWS)
        or limits.unsupported_block(down, tiles.EXPERT_WEIGHT_ROWS)
    )


def run_experts(
    x: Float[Array, "tokens hidden"],
    chosen: Int32[Array, "tokens chosen"],
    gate: Float[Array, "layers experts width hidden"] | Matrix,
    up: Float[Array, "layers experts width hidden"] | Matrix,
    down: Float[Array, "layers experts hidden width"] | Matrix,
    *,
    layer: ArrayLike,
    operand_dtype: DTypeLike = jnp.bfloat16,
    implementation: operands.Implementation = "xla",
) -> Float32[Array, "tokens chosen hidden"]:
    """Each token's SwiGLU by each of its experts. What is multiplied is first rounded as in `project`."""
    gate, up, down = map(operands.check_matrix, ("gate", "up", "down"), (gate, up, down))
    if len(up.shape) != 4 or chosen.ndim != 2 or not chosen.size:
        raise ValueError(
            "up must be [layers, experts, width, hidden], and chosen must have a token and an expert for it; "
            f"got shapes {up.shape} and {chosen.shape}"
        )
    layers, experts, width, hidden = up.shape
    operands.check_shape("x", x, (len(chosen), hidden))
    operands.check_shape("gate", gate, up.shape)
    operands.check_shape("down", down, (layers, experts, hidden, width))
    index = operands.layer_index(layer, layers)
    matrices = (stack.at(index) for stack in (gate, up, down))
    x = jnp.asarray(x, operands.operand_type(up, operand_dtype))
    return apply_experts(x, chosen.clip(0, experts - 1), *matrices, implementation=implementation)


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
    operands.require(why_unsupported(gate, up, down, x.dtype))
    from pallas_kernels.expert_matmul import hopper

    return hopper.run_experts(x, chosen, gate, up, down)
