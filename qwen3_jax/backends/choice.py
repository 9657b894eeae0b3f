"""The one place that picks a back end, and says why."""

import dataclasses

from pallas_kernels import decode
from pallas_kernels.common.operands import Implementation
from qwen3_jax.backends import obstacles
from qwen3_jax.cache import Cache
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.model import Decoder
from qwen3_jax.model.context import Kernels


@dataclasses.dataclass(frozen=True)
class Choice:
    """A back end that can run. Hashable, so that it can be a static argument."""

    name: str
    reason: str = dataclasses.field(default="", compare=False)
    by_name: bool = False
    """Whether the caller asked for it, in which case nothing else may run."""
    fused: bool = False
    """Whether fused kernels run a single token's step, in place of the module."""

    def fused_kernels(
        self, model: Decoder, cache: Cache, time: int, *, only_logits: bool
    ) -> decode.Implementation | None:
        """What runs a step of `time` tokens a row in place of the module, if anything does."""
        if not self.fused or obstacles.to_fused_steps(model, cache.batch * time)[0]:
            return None
        if time == 1:
            return "megakernel" if self.name == "megakernel" and only_logits else "pallas"
        return None if cache.window or obstacles.to_prefill_kernel(model, cache.dtype) else "pallas"

    def module_kernels(self, model: Decoder, cache: Cache) -> Kernels:
        best: Implementation = "xla" if self.name == "xla" else "pallas"
        return Kernels(
            cache=best,
            prefill_attention="xla" if obstacles.to_prefill_kernel(model, cache.dtype) else best,
            experts="xla" if obstacles.to_experts_kernel(model) else best,
        )


def choose_backend(requested: str, model: Decoder, batch: int, *, records: bool = False) -> Choice:
    """`records` says whether the call keeps activations, which only the module's own layers can give."""
    if requested not in ("auto", "xla", "pallas", "megakernel"):
        raise Qwen3Error(f"backend must be 'auto', 'xla', 'pallas' or 'megakernel', got {requested!r}")
    if requested == "xla":
        return Choice("xla", "it was asked for")

    no_kernels = obstacles.to_any_kernel(model)
    not_fused, no_megakernel = (no_kernels,) * 2 if no_kernels else obstacles.to_fused_steps(model, batch, records)
    if requested != "auto":
        if obstacle := no_megakernel if requested == "megakernel" else no_kernels:
            raise Qwen3Error(f"backend {requested!r} cannot run: {obstacle}. Use backend='auto'")
        return Choice(requested, "it was asked for", by_name=True, fused=not not_fused)
    if no_kernels:
        return Choice("xla", no_kernels)
    if no_megakernel:
        return Choice("pallas", no_megakernel, fused=not not_fused)
    return Choice("megakernel", "it is the fastest at batch 1 on a Hopper GPU", fused=True)
