"""From a router's scores to each token's experts."""

from jaxtyping import Array, Float32, Int32

from pallas_kernels.common import routing, samples
from pallas_kernels.common.dispatch import Implementation, uses_kernel
from pallas_kernels.common.trials import Trial

_MOST_CHOSEN, _MOST_EXPERTS = 32, 1024


def route(
    scores: Float32[Array, "tokens experts"], *, chosen: int, normalized: bool, implementation: Implementation = "xla"
) -> tuple[Int32[Array, "tokens chosen"], Float32[Array, "tokens chosen"]]:
    """Each token's best experts, and their shares: a softmax over only them if `normalized`, or else over all."""
    if scores.ndim != 2 or not 1 <= chosen <= scores.shape[1]:
        raise ValueError(f"scores must be [tokens, experts], with {chosen} experts to choose; got shape {scores.shape}")
    experts, reason = scores.shape[1], None
    if chosen > _MOST_CHOSEN or experts > _MOST_EXPERTS or experts % 4:
        most = f"{_MOST_CHOSEN} of a multiple of 4 experts up to {_MOST_EXPERTS}"
        reason = f"the router's kernel chooses up to {most}, got {chosen} of {experts}"
    if uses_kernel("route", implementation, reason, Trial(route, samples.scores, (experts, chosen, normalized))):
        from pallas_kernels.expert_route import kernel

        return kernel.route(scores, chosen, normalized)
    return routing.route(scores, chosen, normalized)
