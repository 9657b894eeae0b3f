"""Tokens through their chosen experts, with the experts' weights read in place."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Float32, Int32

from pallas_kernels import expert_matvec
from pallas_kernels.common import operands, samples
from pallas_kernels.common.dispatch import Implementation, uses_kernel
from pallas_kernels.common.matrix import Matrix
from pallas_kernels.common.mixed import Mixed, PartAt, Stack
from pallas_kernels.common.samples import Tokens, WeightFormat
from pallas_kernels.common.trials import Trial
from pallas_kernels.expert_matmul import reference
from pallas_kernels.expert_matmul.reference import Experts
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
        return f"the experts' kernel needs weights of the tokens' type, {jnp.dtype(dtype)}, or quantized ones"
    if jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float16):
        return f"the experts' kernel needs bfloat16 or float16 weights, got {jnp.dtype(dtype)}"
    if hidden % 128 or width % 64:
        return f"the experts' kernel needs multiples of 128 channels and of 64 in an expert, got {hidden} and {width}"
    return (
        limits.unsupported_pair(up, gate)
        or limits.unsupported_block(up, tiles.EXPERT_WEIGHT_ROWS)
        or limits.unsupported_block(down, tiles.EXPERT_WEIGHT_ROWS)
    )


def can_share(routed: Sequence[Stack], shared: Sequence[Stack]) -> bool:
    """Whether the kernel can run these matrices of a shared expert in its launches for those of the routed ones."""
    pairs = zip(routed, shared, strict=True)
    return all(limits.stored_alike(many, one) and many.shape[-2] == one.shape[-2] for many, one in pairs)


def run_experts(
    x: Float[Array, "tokens hidden"],
    chosen: Int32[Array, "tokens chosen"],
    gate: Float[Array, "*layers experts width hidden"] | Matrix | Mixed,
    up: Float[Array, "*layers experts width hidden"] | Matrix | Mixed,
    down: Float[Array, "*layers experts hidden width"] | Matrix | Mixed,
    *,
    layer: ArrayLike | None,
    shared: Sequence[Any] | None = None,
    gain: Float[Array, "*layers hidden"] | None = None,
    eps: float = 1e-6,
    operand_dtype: DTypeLike | None = None,
    implementation: Implementation = "xla",
) -> Float32[Array, "tokens chosen hidden"]:
    """Each token's SwiGLU by each of its experts. `x` is first normalised and rounded as in `project`.

    `shared` is the gate, up and down of an expert that all tokens have. Its result comes after the chosen ones'.
    The kernels need stacks, and a `layer`. With several tokens of bfloat16, they round the results to that too.
    If one stack is `Mixed`, all are, in the same pattern.
    """
    if isinstance(gate, Mixed) or isinstance(up, Mixed) or isinstance(down, Mixed):
        options: dict = {"eps": eps, "operand_dtype": operand_dtype or jnp.bfloat16, "implementation": implementation}
        return _run_mixed(
            functools.partial(run_experts, x, chosen, **options), (gate, up, down, *(shared or ())), layer, gain
        )
    up = operands.check_matrix("up", up)
    if len(up.shape) != (3 if layer is None else 4) or chosen.ndim != 2 or not chosen.size:
        raise ValueError(
            "up must be [layers, experts, width, hidden], and chosen must have a token and an expert for it; "
            f"got shapes {up.shape} and {chosen.shape}"
        )
    *layers, experts, _, hidden = up.shape
    operands.check_shape("x", x, (len(chosen), hidden))
    gate, up, down = routed = _checked((gate, up, down), (*layers, experts), hidden)
    for_all = None if shared is None else _checked(shared, layers, hidden, "the shared ")
    dtype = operands.operand_type(up, operand_dtype)
    index = None if layer is None else operands.layer_index(layer, layers[0])
    reason = "the experts' kernels need stacks" if index is None else why_unsupported(len(x), gate, up, down, dtype)
    if for_all is not None and not can_share(routed, for_all):
        reason = "the experts' kernel takes a shared expert only if it is like the others"

    form = Tokens.like(len(x), dtype, forms=(1, 2) if chosen.size <= experts else (1, 16, 256))
    trial = Trial(run_experts, samples.experts, (form, WeightFormat.of(up)))
    if uses_kernel("run_experts", implementation, reason, trial):
        assert index is not None
        if len(x) == 1:
            from pallas_kernels.expert_matvec.kernel import project_experts

            inward, outward = (for_all[:2], for_all[2:]) if for_all else ((), ())
            activations = project_experts(x, up, chosen[0], index, gain, eps, gate, inward)
            return project_experts(activations, down, chosen[0], index, None, eps, None, outward)[None]
        from pallas_kernels.expert_matmul import kernel

        return kernel.run_experts(x, chosen, routed, for_all, index, gain, eps, dtype)
    gain, routed, for_all = operands.of_layer((gain, routed, for_all), index)
    x = jnp.asarray(x if gain is None else normalize(x, gain, eps), dtype)
    return reference.run_experts(x, chosen.clip(0, experts - 1), routed, for_all)


def _checked(matrices: Sequence[Array | Matrix], stack: Sequence[int], hidden: int, prefix: str = "") -> Experts:
    names = [prefix + name for name in Experts._fields]
    experts = Experts(*map(operands.check_matrix, names, matrices))
    inward = experts.up.shape[-2], hidden
    for name, matrix, sides in zip(names, experts, (inward, inward, inward[::-1]), strict=True):
        operands.check_shape(name, matrix, (*stack, *sides))
    return experts


def _run_mixed(run: Callable[..., Array], stacks: tuple, layer: ArrayLike | None, gain: Array | None) -> Array:
    if layer is None or len({getattr(stack, "patterns", None) for stack in stacks}) > 1:
        raise ValueError("Mixed experts need a `layer`, and the same patterns in all their matrices")

    def of_part(_: object, parts: list[PartAt]) -> Array:
        ((number, index, layers),) = parts
        own = [stack.parts[number] for stack in stacks]
        return run(*own[:3], shared=own[3:] or None, layer=index, gain=None if gain is None else gain[layers])

    return stacks[0].at_layer(layer, of_part)
