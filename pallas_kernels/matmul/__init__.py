"""The projections of a step: rows times one layer's weights, with the steps around them fused."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float

from pallas_kernels.common import operands, samples
from pallas_kernels.common.dispatch import Implementation, uses_kernel
from pallas_kernels.common.matrix import LowRank, Matrix
from pallas_kernels.common.mixed import Mixed
from pallas_kernels.common.samples import Tokens, WeightFormat
from pallas_kernels.common.trials import Trial
from pallas_kernels.gpu import limits
from pallas_kernels.gpu.matmul.tiling import Cut
from pallas_kernels.gpu.tiles import MOST_BLOCK_ROWS
from pallas_kernels.matmul import mixed, reference
from pallas_kernels.matmul.plan import BLOCK_FEATURES, SMALL_MATRIX

_MOST_RANK = 768
_MOST_QUANTIZED_ROWS = 1024
"""More rows pay for a widened copy of the weights, with which cuBLAS is faster."""
_MANY_FEATURES, _SHORT_ROW_BYTES = 32768, 512
"""The kernel for a single row takes half a microsecond for a band of features, however short they are."""


def why_no_matvec(weights: Matrix, gate: Matrix | None, dtype: DTypeLike) -> str | None:
    """Why the kernel for a single row, which holds all of it in shared memory, cannot take these weights."""
    unsupported = limits.unsupported_precision(weights, dtype) or limits.unsupported_pair(weights, gate)
    return unsupported or limits.unsupported_bands(weights)


def why_unsupported(batch: int, weights: Matrix, gate: Matrix | None, dtype: DTypeLike, rank: int = 0) -> str | None:
    """Why the kernel cannot multiply `batch` rows of this type by these weights and an adapter of this rank."""
    if reason := limits.unsupported_precision(weights, dtype) or limits.unsupported_pair(weights, gate):
        return reason
    if rank > _MOST_RANK:
        return f"the matmul kernel takes adapters up to a rank of {_MOST_RANK} for a matrix, got {rank}"
    return None if _is_matvec(batch, weights, gate, dtype, rank) else _why_no_blocks(batch, weights, gate, dtype)


def _is_matvec(batch: int, weights: Matrix, gate: Matrix | None, dtype: DTypeLike, rank: int) -> bool:
    if batch != 1 or rank or limits.unsupported_bands(weights):
        return False
    is_narrow = weights.shape[-2] >= _MANY_FEATURES and Cut.of(weights).row_bytes <= _SHORT_ROW_BYTES
    return not is_narrow or _why_no_blocks(batch, weights, gate, dtype) is not None


def _why_no_blocks(batch: int, weights: Matrix, gate: Matrix | None, dtype: DTypeLike) -> str | None:
    features, channels = weights.shape[-2:]
    if jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float16):
        return f"the matmul kernel needs bfloat16 or float16 weights, got {jnp.dtype(dtype)}"
    if not weights.quantized and weights.dtype != dtype:
        return f"the matmul kernel needs weights of the activations' type, {jnp.dtype(dtype)}, got {weights.dtype}"
    if not 1 <= batch <= (most := _most_rows(weights)):
        return f"the matmul kernel needs a batch of 1 to {most:,} for these weights, got {batch:,}"
    if features % 8 or channels % 64:
        return f"the matmul kernel needs a multiple of 8 rows and of 64 columns, got {features} by {channels}"
    return limits.unsupported_block(weights, BLOCK_FEATURES * (1 if gate is None else 2))


def _most_rows(weights: Matrix) -> int:
    """With more, cuBLAS is faster. A small matrix's product is short beside the launches that the kernel saves."""
    if weights.quantized:
        return _MOST_QUANTIZED_ROWS
    return MOST_BLOCK_ROWS * (2 if math.prod(weights.shape[-2:]) <= SMALL_MATRIX else 1)


def project(
    x: Float[Array, "batch in"],
    weights: Float[Array, "*layers out in"] | Matrix | Mixed,
    *,
    layer: ArrayLike | None = None,
    gain: Float[Array, "*layers in"] | None = None,
    eps: float = 1e-6,
    bias: Float[Array, "*layers out"] | None = None,
    gate: Float[Array, "*layers out in"] | Matrix | Mixed | None = None,
    residual: Float[Array, "batch out"] | None = None,
    update: LowRank | None = None,
    gate_update: LowRank | None = None,
    operand_dtype: DTypeLike | None = None,
    out_dtype: DTypeLike = jnp.float32,
    implementation: Implementation = "xla",
) -> Float[Array, "batch out"]:
    """`residual + silu(h @ gate.T) * (h @ weights.T + bias)`, without the terms that are not given.

    `h` is `x`, RMS-normalised in float32 if there is a `gain`, and rounded to `operand_dtype`: by default the weights'
    type, or bfloat16 if they are quantized. For a single row or a single output it may go unrounded. Sums are float32.
    An adapter's `update` and `gate_update` count as added to the weights and to the gate.
    With `layer`, all those are stacks, as the gain and the bias are, of which that layer is read in place.
    """
    if isinstance(weights, Mixed) or isinstance(gate, Mixed):
        added: dict = {"update": update, "gate_update": gate_update, "bias": bias, "residual": residual}
        how: dict = {"operand_dtype": operand_dtype, "out_dtype": out_dtype, "implementation": implementation}
        return mixed.project(project, x, weights, layer=layer, gain=gain, eps=eps, gate=gate, **added, **how)
    weights, gate = operands.gated_pair(weights, gate)
    operand_dtype = operands.operand_type(weights, operand_dtype)
    if x.ndim != 2 or len(weights.shape) != (2 if layer is None else 3):
        raise ValueError(
            "x must be [batch, in], and weights [out, in] or a stack of those with `layer`; "
            f"got shapes {x.shape} and {weights.shape}, and layer={layer}"
        )
    *layers, features, channels = weights.shape
    if weights.quantized and 2 * channels == x.shape[1]:
        raise ValueError("x is twice as wide as the weights. If they have 4 bits, cast only the leaves of a float type")
    for name, array, shape in (
        ("x", x, (len(x), channels)),
        ("gain", gain, (*layers, channels)),
        ("bias", bias, (*layers, features)),
        ("residual", residual, (len(x), features)),
    ):
        if array is not None:
            operands.check_shape(name, array, shape)
    updates, rank = (update, gate_update), 0
    for a, b in filter(None, updates):
        operands.check_shape("an update's a", a, (*layers, b.shape[-1], channels))
        operands.check_shape("an update's b", b, (*layers, features, b.shape[-1]))
        rank = max(rank, b.shape[-1])
    if gate is None and gate_update is not None:
        raise ValueError("a gate_update needs a gate")
    operands.check_layer(layer, weights.shape[0])

    run: Callable[..., Array] = reference.project
    is_matvec = _is_matvec(len(x), weights, gate, operand_dtype, rank)
    tokens = Tokens.like(len(x), operand_dtype, forms=(1,) if is_matvec else (16, 32, 64, 2 * MOST_BLOCK_ROWS))
    trial = Trial(project, samples.projection, (tokens, WeightFormat.of(weights), 16 * bool(rank)))
    if uses_kernel("project", implementation, why_unsupported(len(x), weights, gate, operand_dtype, rank), trial):
        from pallas_kernels.matmul import kernel, matvec

        # For a single row, each block takes whole rows of the weights, so nothing is added up across blocks.
        run = matvec.project if is_matvec else kernel.project
        if layer is None:
            terms = (weights, gain, bias, gate, updates)
            weights, gain, bias, gate, updates = jax.tree.map(lambda leaf: leaf[None], terms)
        else:
            layer = operands.layer_index(layer, layers[0])
    return run(
        x,
        weights,
        layer,
        gain=gain,
        eps=eps,
        bias=bias,
        gate=gate,
        updates=updates,
        residual=None if residual is None else residual.astype(jnp.float32),
        operand_dtype=operand_dtype,
        out_dtype=jnp.dtype(out_dtype),
    )
