"""Many tokens through their chosen experts, on the tensor cores, with the experts' weights read in place."""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Float32, Int32

from pallas_kernels.common import operands, routing
from pallas_kernels.expert_matmul import reference

_BLOCK_ROWS = (8, 16, 32, 64, 128)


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
    project = reference.project_blocks
    if operands.wants_kernel(implementation):
        operands.require(why_unsupported(hidden, width, up.dtype))
        from pallas_kernels.expert_matmul import hopper

        project = hopper.project_blocks

    rows = next((rows for rows in _BLOCK_ROWS if rows * experts >= chosen.size), _BLOCK_ROWS[-1])
    blocks, index = routing.in_blocks(chosen.clip(0, experts - 1), experts, rows), operands.layer_index(layer, layers)
    activations = project(x.astype(up.dtype)[blocks.tokens], (up, gate), index, blocks.owners, blocks.used, up.dtype)
    out = project(activations, (down,), index, blocks.owners, blocks.used, jnp.dtype(jnp.float32))
    return out.reshape(-1, hidden)[blocks.places]
