"""Tokens through their chosen experts, with the experts' weights read in place."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Float32, Int32

from pallas_kernels import expert_matvec
from pallas_kernels.common import operands, samples
from pallas_kernels.common.dispatch import Implementation, uses_kernel
from pallas_kernels.common.matrix import Matrix
from pallas_kernels.common.mixed import Mixed, PartAt
from pallas_kernels.common.samples import Tokens, WeightFormat
from pallas_kernels.common.trials import Trial
from pallas_kernels.expert_matmul import reference
from pallas_kernels.gpu import limits, tiles
from pallas_kernels.matmul.reference import normalize


def why_unsupported(tokens: int, gate: Matrix, up: Matrix, down: Matrix, dtype: DTypeLike) -> str | None:
    """`dtype` is that of the tokens."""
    width, hidden = up.shape[-2:]
    if reason := limits.unsupported_precision(up, dtype) or limits.unsupported_precision(down, dtype):
        return reason
    if tokens == 1:
        return expert_matvec.why_unsupported(up, gate) or expert_matvec.why_unsupported(down, None)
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
    gate: Float[Array, "*layers experts width hidden"] | Matrix | Mixed,
    up: Float[Array, "*layers experts width hidden"] | Matrix | Mixed,
    down: Float[Array, "*layers experts hidden width"] | Matrix | Mixed,
    *,
    layer: ArrayLike | None,
    gain: Float[Array, "*layers hidden"] | None = None,
    eps: float = 1e-6,
    operand_dtype: DTypeLike | None = None,
    implementation: Implementation = "xla",
) -> Float32[Array, "tokens chosen hidden"]:
    """Each token's SwiGLU by each of its experts. `x` is first normalised and rounded as in `project`.

    The kernels need stacks, and a `layer`. With several tokens of bfloat16, they round the results to that too.
    If one stack is `Mixed`, all three are, in the same pattern.
    """
    if isinstance(gate, Mixed) or isinstance(up, Mixed) or isinstance(down, Mixed):
        options: dict = {"eps": eps, "operand_dtype": operand_dtype or jnp.bfloat16, "implementation": implementation}
        return _run_mixed(functools.partial(run_experts, x, chosen, **options), (gate, up, down), layer, gain)
    gate, up, down = map(operands.check_matrix, ("gate", "up", "down"), (gate, up, down))
    if len(up.shape) != (3 if layer is None else 4) or chosen.ndim != 2 or not chosen.size:
        raise ValueError(
            "up must be [layers, experts, width, hidden], and chosen must have a token and an expert for it; "
            f"got shapes {up.shape} and {chosen.shape}"
        )
    *layers, experts, width, hidden = up.shape
    operands.check_shape("x", x, (len(chosen), hidden))
    operands.check_shape("gate", gate, up.shape)
    operands.check_shape("down", down, (*layers, experts, hidden, width))
    dtype = operands.operand_type(up, operand_dtype)
    index = None if layer is None else operands.layer_index(layer, layers[0])
    reason = "the experts' kernels need stacks" if index is None else why_unsupported(len(x), gate, up, down, dtype)

    trial = Trial(run_experts, samples.experts, (Tokens.like(len(x), dtype, forms=(1, 16, 256)), WeightFormat.of(up)))
    if uses_kernel("run_experts", implementation, reason, trial):
        assert index is not None
        if len(x) == 1:
            project = functools.partial(expert_matvec.project_experts, layer=index, implementation="pallas")
            return project(project(x, up, chosen[0], gain=gain, eps=eps, gate=gate), down, chosen[0])[None]
        from pallas_kernels.expert_matmul import kernel

        return kernel.run_experts(x, chosen.clip(0, experts - 1), gate, up, down, index, gain, eps, dtype)
    gain, gate, up, down = operands.of_layer((gain, gate, up, down), index)
    x = jnp.asarray(x if gain is None else normalize(x, gain, eps), dtype)
    return reference.run_experts(x, chosen.clip(0, experts - 1), gate, up, down)


def _run_mixed(run: Callable[..., Array], stacks: tuple, layer: ArrayLike | None, gain: Array | None) -> Array:
    if layer is None or len({getattr(stack, "patterns", None) for stack in stacks}) > 1:
        raise ValueError("Mixed experts need a `layer`, and the same patterns in gate, up and down")

    def of_part(_: object, parts: list[PartAt]) -> Array:
        ((number, index, layers),) = parts
        return run(*(stack.parts[number] for stack in stacks), layer=index, gain=None if gain is None else gain[layers])

    return stacks[0].at_layer(layer, of_part)
