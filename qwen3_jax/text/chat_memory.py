"""A chat's cache, and which tokens it holds."""

import dataclasses

import numpy as np

from qwen3_jax.cache import Cache
from qwen3_jax.text.runtime import Runtime


@dataclasses.dataclass(frozen=True)
class Memory:
    cache: Cache
    tokens: list[int]
    """What the cache holds. It may hold more after these: the device runs ahead of a stop string or an interrupt."""

    @classmethod
    def of(cls, cache: Cache | None, tokens: list[int]) -> "Memory | None":
        return None if cache is None else cls(cache, tokens[: _length(cache)])

    def copy(self) -> "Memory":
        return Memory(self.cache.copy(), self.tokens)


def reuse(memory: Memory | None, runtime: Runtime, prompt: list[int], new_tokens: int) -> tuple[Cache | None, int]:
    """A cache with the longest start of `prompt` that is known and room for the rest, and the length of that start."""
    if memory is None:
        return None, 0
    cache, kept = memory.cache, _common_prefix(memory.tokens, prompt[:-1])  # The last token gives the first logits.
    if cache.window is not None:
        if kept < _length(cache) > cache.capacity:  # A ring that has wrapped cannot go back.
            return None, 0
    elif (needed := len(prompt) + new_tokens) > cache.capacity:
        cache = cache.grow(runtime.cache_options(needed, 1)["capacity"])
    return cache.truncate(kept), kept


def _length(cache: Cache) -> int:
    return int(np.asarray(cache.lengths)[0])


def _common_prefix(first: list[int], second: list[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
