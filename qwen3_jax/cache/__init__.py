"""What a model keeps of the tokens that it has read. Knows a config and some gains, but no `Decoder`."""

from qwen3_jax.cache.cache import Cache, Snapshot, place_like, refuse_donated, was_donated
from qwen3_jax.cache.empty import empty_cache

__all__ = ["Cache", "Snapshot", "empty_cache", "place_like", "refuse_donated", "was_donated"]
