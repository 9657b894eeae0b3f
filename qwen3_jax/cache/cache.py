"""The keys and values of the tokens that a model has read."""

import dataclasses
import math
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float32, Int32

from pallas_kernels import KeyValues
from pallas_kernels.common.recurrent import Recurrent
from qwen3_jax import inputs, sharding
from qwen3_jax.cache.window import Window
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.memory import require_memory

Tree = TypeVar("Tree")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A point in a cache's past, from `cache.snapshot`. It holds no keys or values."""

    lengths: Int32[Array, " batch"]
    recurrent: Recurrent | None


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
    recurrent: Recurrent | None = None
    """The state of a hybrid model's linear layers. Then `kv` has only the other layers."""

    @property
    def batch(self) -> int:
        return self.kv.batch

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
    def streaming_window(self) -> Window | None:
        return None if self.window is None else Window(self.window, self.keep_first)

    def copy(self) -> Self:
        """The same contents in new buffers, which outlive the donation of these."""
        refuse_donated(self)
        copied = _copy(self)
        inputs.remember(copied.lengths, inputs.on_host(self.lengths))
        return copied

    def grow(self, capacity: int) -> Self:
        """A copy with room for `capacity` tokens a row."""
        refuse_donated(self)
        if self.window is not None:
            raise Qwen3Error(f"a cache with window={self.window} never fills, so it cannot grow")
        capacity = inputs.whole_number("capacity", capacity, least=self.capacity)
        slot_bytes = dataclasses.replace(self, recurrent=None).nbytes // self.capacity
        needed = self.nbytes + slot_bytes * (capacity - self.capacity)
        require_memory(f"a cache of capacity {capacity}", needed // self._parts(self.batch))
        return _pad(self, capacity - self.capacity)

    def repeat(self, times: int) -> Self:
        """A copy with each row `times` times over: row `i` becomes the rows from `i * times` on."""
        refuse_donated(self)
        times = inputs.whole_number("times", times)
        batch = self.batch * times
        require_memory(f"a cache of batch {batch}", self.nbytes * times // self._parts(batch))
        return _repeat(self, times)

    def truncate(self, lengths: ArrayLike) -> Self:
        """This cache with only each row's first `lengths` tokens. It shares this one's buffers.

        A hybrid model's state cannot unlearn tokens, so each row keeps all or none. `restore` goes back further.
        """
        refuse_donated(self)
        cut = self._with_lengths(lengths)
        if self.recurrent is None:
            return cut
        kept, held = inputs.on_host(cut.lengths), inputs.on_host(self.lengths)
        if not inputs.known(kept, held) or ((kept > 0) & (kept < held)).any():
            raise Qwen3Error(
                "a hybrid model's cache has a recurrent state, so truncate can only keep all of a row or none of it, "
                "and only outside a trace. To go back, take cache.snapshot() beforehand and pass it to cache.restore"
            )
        return cut if kept.all() else dataclasses.replace(cut, recurrent=_forget(self.recurrent, kept == 0))

    def snapshot(self) -> Snapshot:
        """What `restore` needs to come back to this point. It outlives the donation of this cache."""
        refuse_donated(self)
        return _copy(Snapshot(self.lengths, self.recurrent))

    def restore(self, snapshot: Snapshot) -> Self:
        """This cache as it was at `snapshot`, since when it must only have been appended to. It shares its `kv`."""
        refuse_donated(self)
        shapes = jax.tree.map(jnp.shape, Snapshot(self.lengths, self.recurrent))
        if not isinstance(snapshot, Snapshot) or jax.tree.map(jnp.shape, snapshot) != shapes:
            raise Qwen3Error("snapshot must come from cache.snapshot(), of a cache with this model and batch")
        if inputs.traced(self, snapshot):
            raise Qwen3Error("restore cannot check a snapshot under a trace; call it outside your jit")
        return dataclasses.replace(self._with_lengths(snapshot.lengths), recurrent=_copy(snapshot).recurrent)

    def _parts(self, batch: int) -> int:
        """Into how many parts this cache's mesh splits a cache of so many rows."""
        return sharding.cache_ways(sharding.mesh_of(self.kv.keys), batch)

    def _with_lengths(self, lengths: ArrayLike) -> Self:
        kept, held = inputs.integers("lengths", lengths), inputs.on_host(self.lengths)
        if kept.shape not in ((), held.shape):
            raise Qwen3Error(f"lengths must be one number, or one for each of {self.batch} rows, got {kept.shape}")
        if not inputs.known(kept, held):
            if self.window is not None:
                raise Qwen3Error(
                    f"a cache with window={self.window} may have dropped tokens, so it cannot go back under a trace"
                )
            return dataclasses.replace(self, lengths=jnp.clip(kept, 0, held).astype(jnp.int32))
        if ((kept < 0) | (kept > held)).any():
            raise Qwen3Error(f"lengths must lie between 0 and the cache's {held.tolist()}, got {kept.tolist()}")
        if ((held > self.capacity) & (kept < held) & (kept > self.keep_first)).any():
            raise Qwen3Error(
                f"a cache with window={self.window} has dropped tokens that it would need to go back from "
                f"{held.tolist()} to {kept.tolist()}; start a new one"
            )
        kept = np.broadcast_to(kept, held.shape).astype(np.int32)
        inputs.remember(lengths := place_like(kept, self.lengths), kept)
        return dataclasses.replace(self, lengths=lengths)


def was_donated(cache: Cache) -> bool:
    keys = cache.kv.keys
    return isinstance(keys, jax.Array) and not inputs.traced(keys) and keys.is_deleted()


def refuse_donated(cache: Cache) -> None:
    if was_donated(cache):
        raise Qwen3Error("this cache was donated to an earlier call; use the one that that call returned")


def place_like(value: Any, old: Array) -> Any:
    """`value` where `old` is. `jit` compiles again for an argument that is placed otherwise than the last time."""
    return jax.device_put(value, old.sharding if not inputs.traced(old) and getattr(old, "committed", False) else None)


@jax.jit
def _copy(tree: Tree) -> Tree:
    return jax.tree.map(jnp.copy, tree)


@jax.jit
def _forget(recurrent: Recurrent, rows: Bool[Array, " batch"]) -> Recurrent:
    def cleared(recurrent: Recurrent) -> Recurrent:
        return jax.tree.map(lambda leaf: jnp.where(rows.reshape(-1, *[1] * (leaf.ndim - 2)), 0, leaf), recurrent)

    return sharding.run_sharded(jax.typeof(recurrent.state).sharding.mesh, cleared, recurrent)


@jax.jit(static_argnums=1)
def _pad(cache: Cache, slots: int) -> Cache:
    def pad(leaf: Array) -> Array:
        return jnp.pad(leaf, [(0, slots if axis == 3 else 0) for axis in range(leaf.ndim)])

    return dataclasses.replace(_copy(cache), kv=jax.tree.map(pad, cache.kv))


@jax.jit(static_argnums=1)
def _repeat(cache: Cache, times: int) -> Cache:
    return sharding.run_sharded(jax.typeof(cache.kv.keys).sharding.mesh, _repeat_rows, cache, times)


def _repeat_rows(cache: Cache, times: int) -> Cache:
    kv, recurrent = jax.tree.map(lambda leaf: jnp.repeat(leaf, times, axis=1), (cache.kv, cache.recurrent))
    return dataclasses.replace(_copy(cache), kv=kv, recurrent=recurrent, lengths=jnp.repeat(cache.lengths, times))
