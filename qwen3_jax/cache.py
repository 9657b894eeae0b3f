"""The keys and values of the tokens that a model has read."""

import dataclasses
import math
from typing import TYPE_CHECKING, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float32, Int32

from pallas_kernels import KeyValues
from qwen3_jax import inputs, int8_keys, sharding
from qwen3_jax.dtypes import resolve_kv_dtype
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.memory import require_memory
from qwen3_jax.ring import Ring

if TYPE_CHECKING:
    from qwen3_jax.model import Decoder


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    """A pytree, made by `model.init_cache`. Functions return a new one, and leave the one that they were given."""

    kv: KeyValues
    lengths: Int32[Array, " batch"]
    """How many tokens each row has read. In a streaming cache this goes on past the capacity."""
    key_balance: Float32[Array, "layers head_dim"] | None = None
    """In an int8 cache, the powers of two that the keys were divided by; queries are multiplied by them."""
    window: int | None = dataclasses.field(default=None, metadata={"static": True})
    keep_first: int = dataclasses.field(default=0, metadata={"static": True})

    @property
    def batch(self) -> int:
        return self.kv.keys.shape[1]

    @property
    def capacity(self) -> int:
        return self.kv.capacity

    @property
    def dtype(self) -> np.dtype:
        return self.kv.keys.dtype

    @property
    def nbytes(self) -> int:
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    @property
    def ring(self) -> Ring | None:
        return None if self.window is None else Ring(self.window, self.keep_first)

    def copy(self) -> Self:
        """The same contents in new buffers, which outlive the donation of these."""
        return _copy(self)

    def grow(self, capacity: int) -> Self:
        """A copy with room for `capacity` tokens a row."""
        if self.window is not None:
            raise Qwen3Error(f"a cache with window={self.window} never fills, so it cannot grow")
        capacity = inputs.whole_number("capacity", capacity, least=self.capacity)
        require_memory(f"a cache of capacity {capacity}", _bytes_on_a_device(self) * capacity // self.capacity)
        return _pad(self, capacity - self.capacity)

    def repeat(self, times: int) -> Self:
        """A copy with each row `times` times over: row `i` becomes the rows from `i * times` on."""
        times = inputs.whole_number("times", times)
        require_memory(f"a cache of batch {self.batch * times}", _bytes_on_a_device(self) * times)
        return _repeat(self, times)

    def truncate(self, lengths: ArrayLike) -> Self:
        """This cache with only each row's first `lengths` tokens. It shares this one's buffers."""
        kept, held = inputs.integers("lengths", lengths), inputs.on_host(self.lengths)
        if kept.shape not in ((), held.shape):
            raise Qwen3Error(f"lengths must be one number, or one for each of {self.batch} rows, got {kept.shape}")
        if not inputs.known(kept, held):
            return dataclasses.replace(self, lengths=jnp.clip(kept, 0, held).astype(jnp.int32))
        if ((kept < 0) | (kept > held)).any():
            raise Qwen3Error(f"lengths must lie between 0 and the cache's {held.tolist()}, got {kept.tolist()}")
        if ((held > self.capacity) & (kept < held) & (kept > self.keep_first)).any():
            raise Qwen3Error(
                f"a cache with window={self.window} has dropped tokens that it would need to go back from "
                f"{held.tolist()} to {kept.tolist()}; start a new one"
            )
        kept = np.broadcast_to(kept, held.shape).astype(np.int32)
        return dataclasses.replace(self, lengths=place_like(kept, self.lengths))


def place_like(value: np.ndarray, old: Array) -> Array:
    """`value` where `old` is. `jit` compiles again for an argument that is placed otherwise than the last time."""
    return jax.device_put(value, old.sharding if not inputs.traced(old) and getattr(old, "committed", False) else None)


def new_cache(
    model: "Decoder", batch: int, capacity: int | None, kv_dtype: DTypeLike | None, window: int | None, keep_first: int
) -> Cache:
    config, dtype = model.config, resolve_kv_dtype(kv_dtype, model.dtype)
    batch, keep_first = inputs.whole_number("batch", batch), inputs.whole_number("keep_first", keep_first, least=0)
    if (capacity is None) == (window is None):
        raise Qwen3Error(f"a cache needs either a capacity or a window, got capacity={capacity} and window={window}")
    if window is None:
        capacity = inputs.whole_number("capacity", capacity)
        if keep_first:
            raise Qwen3Error(f"keep_first={keep_first} needs a window; without one, the cache keeps every token")
    else:
        window = inputs.whole_number("window", window)
        capacity = keep_first + window
        if capacity > config.max_context:
            raise Qwen3Error(f"window plus keep_first is {capacity}, but the model's context is {config.max_context}")
        if keep_first and config.sliding_window is not None:
            raise Qwen3Error("keep_first must be 0 for this model, whose own sliding_window hides the first tokens")

    slot_bytes = config.head_dim * dtype.itemsize + (2 if dtype == jnp.int8 else 0)
    nbytes = 2 * config.num_layers * batch * config.num_kv_heads * capacity * slot_bytes
    require_memory(
        f"a cache of batch {batch} and capacity {capacity}", nbytes // sharding.cache_ways(model.mesh, batch)
    )
    if dtype == jnp.int8:
        int8_keys.warn_of_large_key_bias(model)
    return _empty(model, batch, capacity, dtype, window, keep_first)


# Keeping the unused model makes the cache appear on the model's device.
@jax.jit(static_argnums=(1, 2, 3, 4, 5), keep_unused=True)
@sharding.on_mesh
def _empty(model: "Decoder", batch: int, capacity: int, dtype: np.dtype, window: int | None, keep_first: int) -> Cache:
    config, quantized = model.config, dtype == jnp.int8
    slots = (config.num_layers, batch, config.num_kv_heads, capacity)
    vectors = jnp.zeros((*slots, config.head_dim), dtype)
    scales = jnp.zeros(slots, jnp.float16) if quantized else None
    balance = int8_keys.key_balance(model) if quantized else None
    return Cache(KeyValues(vectors, vectors, scales, scales), jnp.zeros(batch, jnp.int32), balance, window, keep_first)


@jax.jit
def _copy(cache: Cache) -> Cache:
    return jax.tree.map(jnp.copy, cache)


@jax.jit(static_argnums=1)
def _pad(cache: Cache, slots: int) -> Cache:
    def pad(leaf: Array) -> Array:
        return jnp.pad(leaf, [(0, slots if axis == 3 else 0) for axis in range(leaf.ndim)])

    return dataclasses.replace(_copy(cache), kv=jax.tree.map(pad, cache.kv))


@jax.jit(static_argnums=1)
def _repeat(cache: Cache, times: int) -> Cache:
    return sharding.run_sharded(jax.typeof(cache.kv.keys).sharding.mesh, _repeat_rows, cache, times)


def _repeat_rows(cache: Cache, times: int) -> Cache:
    kv = jax.tree.map(lambda leaf: jnp.repeat(leaf, times, axis=1), cache.kv)
    return dataclasses.replace(_copy(cache), kv=kv, lengths=jnp.repeat(cache.lengths, times))


def _bytes_on_a_device(cache: Cache) -> int:
    return cache.nbytes // (1 if inputs.traced(cache) else len(cache.kv.keys.sharding.device_set))
