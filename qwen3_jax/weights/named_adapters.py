"""Several LoRA adapters over one model, of which each row of a batch has one or none."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from pallas_kernels.common.matrix import LowRank
from qwen3_jax.cache import place_like
from qwen3_jax.errors import Qwen3Error, prefixed
from qwen3_jax.model import Decoder, Lora
from qwen3_jax.model.parameters.lora import VOCABULARY, check_finite, check_lora, low_rank_updates


@dataclasses.dataclass(frozen=True, eq=False)
class NamedAdapters:
    names: tuple[str, ...] = ()
    updates: dict[str, LowRank] = dataclasses.field(default_factory=dict)
    """By the path of each weight. The adapters lie side by side along the rank, each padded to the largest."""

    @classmethod
    def of(cls, model: Decoder, adapters: Mapping[str, Lora]) -> Self:
        for name, lora in adapters.items():
            with prefixed(f"adapter {name!r}"):
                check_lora(lora, model.config)
                check_finite(lora)  # Its NaN would reach the other adapters' rows.
                changes = [f"replaces {tensor} as a whole" for tensor in lora.replaced]
                if changes := changes + [f"adapts {module}" for module in VOCABULARY if module in lora.factors]:
                    raise Qwen3Error(
                        f"it {changes[0]}, so it cannot share a batch with other adapters. "
                        "Load it by itself, with adapter="
                    )
        placed = place_like(list(adapters.values()), model.final_norm.gain.get_value())
        each = [low_rank_updates(lora.factors, lora.rslora, model.config) for lora in placed]
        return cls(tuple(adapters), _side_by_side(each, model.dtype) if each else {})

    def chosen(self, names: Sequence[str | None]) -> Bool[np.ndarray, "rows adapters"]:
        return np.array([[name == own for own in self.names] for name in names])

    def applied(self, model: Decoder, name: str) -> Decoder:
        """With that one in every row."""
        return model.with_updates(self.updates, jnp.asarray(self.chosen([name])))


@jax.jit(static_argnums=1)
def _side_by_side(adapters: list[dict[str, LowRank]], dtype: np.dtype) -> dict[str, LowRank]:
    def joined(path: str) -> LowRank:
        widest = max((each[path] for each in adapters if path in each), key=lambda update: update.a.shape[1])
        nothing = jax.tree.map(jnp.zeros_like, widest)
        padded = [jax.tree.map(_over, nothing, each.get(path, nothing)) for each in adapters]
        a, b = zip(*padded, strict=True)
        return LowRank(jnp.concatenate(a, axis=1).astype(dtype), jnp.concatenate(b, axis=2).astype(dtype))

    return {path: joined(path) for path in sorted(set().union(*adapters))}


def _over(zeros: jax.Array, factor: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice(zeros, factor, (0, 0, 0))
