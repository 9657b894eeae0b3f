"""One token's projections by its chosen experts, which reads no other expert's weights."""

from collections.abc import Callable

from jaxtyping import Array, ArrayLike, Float, Float32, Int32

from pallas_kernels.common import operands, samples
from pallas_kernels.common.dispatch import Implementation, uses_kernel
from pallas_kernels.common.matrix import Matrix
from pallas_kernels.common.samples import WeightFormat
from pallas_kernels.common.trials import Trial
from pallas_kernels.expert_matvec import reference
from pallas_kernels.gpu import limits


def why_unsupported(weights: Matrix, gate: Matrix | None) -> str | None:
    return limits.unsupported_bands(weights) or limits.unsupported_pair(weights, gate)


def project_experts(
    x: Float[Array, "#chosen in"],
    weights: Float[Array, "layers experts out in"] | Matrix,
    chosen: Int32[Array, " chosen"],
    *,
    layer: ArrayLike,
    gain: Float[Array, "layers in"] | None = None,
    eps: float = 1e-6,
    gate: Float[Array, "layers experts out in"] | Matrix | None = None,
    implementation: Implementation = "xla",
) -> Float32[Array, "chosen out"]:
    """Row `i` is `project` by expert `chosen[i]` of that layer. `x` has one row for all, or one for each.

    An id that is no expert's is clamped, as a kernel must not leave its buffers.
    """
    weights, gate = operands.gated_pair(weights, gate)
    if x.ndim != 2 or len(weights.shape) != 4 or chosen.ndim != 1:
        raise ValueError(
            "x must be [1 or chosen, in], weights [layers, experts, out, in] and chosen a vector; "
            f"got shapes {x.shape}, {weights.shape} and {chosen.shape}"
        )
    layers, _, _, channels = weights.shape
    operands.check_shape("x", x, (1 if len(x) == 1 else len(chosen), channels))
    if gain is not None:
        operands.check_shape("gain", gain, (layers, channels))
    run: Callable[..., Array] = reference.project_experts
    trial = Trial(project_experts, samples.one_tokens_experts, (WeightFormat.of(weights),))
    if uses_kernel("project_experts", implementation, why_unsupported(weights, gate), trial):
        from pallas_kernels.expert_matvec import kernel

        run = kernel.project_experts
    return run(x, weights, chosen, operands.layer_index(layer, layers), gain, eps, gate)
