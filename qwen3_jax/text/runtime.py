"""A model, and how the user asked for it to be run."""

import dataclasses
from typing import Any, Self

import numpy as np

from qwen3_jax.model import Decoder
from qwen3_jax.text.batching import capacity_for


@dataclasses.dataclass(frozen=True, kw_only=True)
class Runtime:
    model: Decoder
    backend: str
    kv_dtype: np.dtype | None
    window: int | None
    keep_first: int
    progress: bool
    steps_per_second: dict[int, float] = dataclasses.field(default_factory=dict)
    """As last seen at each batch size. It sizes the next call's first chunks."""

    def with_model(self, model: Decoder) -> Self:
        return dataclasses.replace(self, model=model)

    def cache_options(self, tokens: int, batch: int) -> dict[str, Any]:
        """The keywords for a cache that can read this many tokens in each row."""
        if self.window is not None:
            return {"kv_dtype": self.kv_dtype, "window": self.window, "keep_first": self.keep_first}
        return {"kv_dtype": self.kv_dtype, "capacity": capacity_for(tokens, batch, self.model.config.max_context)}
