"""DSpark: DFlash in which each slot proposes the token after it, and a Markov head ties each choice to the last."""

import dataclasses
from typing import Any, ClassVar

import jax
from jaxtyping import Array

from pallas_kernels.common.matrix import Matrix
from qwen3_jax.config.drafts import DSparkConfig
from qwen3_jax.generation.speculation.kinds.dflash import DFlash, left_to_right
from qwen3_jax.generation.speculation.picker import BlockLogits, Drafted, Picker
from qwen3_jax.model.blocks.block import Residual
from qwen3_jax.model.context import Compute


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class DSpark(DFlash):
    config: DSparkConfig = dataclasses.field(metadata={"static": True})

    TENSORS: ClassVar[dict[str, str]] = DFlash.TENSORS | {
        "markov/previous": "markov_head.markov_w1.weight",
        "markov/next/weight": "markov_head.markov_w2.weight",
    }
    UNREAD: ClassVar[tuple[str, ...]] = ("embed_tokens.", "lm_head.", "confidence_head.")
    """The first two are frozen copies of the target's. The last could cut a block short, which here saves no time."""
    _SILENT_SLOTS: ClassVar[int] = 0

    @classmethod
    def shapes(cls, config: Any) -> dict[str, tuple[int, ...]]:
        table = config.layers.vocab_size, config.markov_rank
        markov = dict.fromkeys(("markov/previous", "markov/next/weight"), table) if config.markov_rank else {}
        return super().shapes(config) | markov

    def _choose(self, x: Residual, logits: BlockLogits, last: Array, pick: Picker, compute: Compute) -> Drafted:
        if not self.config.markov_rank:
            return super()._choose(x, logits, last, pick, compute)
        scores, previous = pick.with_noise(logits), Matrix.of(self.params["markov/previous"])
        add_bias = self._linear("markov/next", compute)

        def choose(place: int, token: Array) -> Array:
            return pick.best(add_bias(previous.lookup(token), residual=scores[:, place]))

        return left_to_right(last, logits.shape[1], choose)
