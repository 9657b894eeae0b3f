"""The three kinds of span that the layers run on, each with its own answer to "which token attends to which?"."""

import dataclasses
from typing import ClassVar, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Float32, Int32

import pallas_kernels
from pallas_kernels import KeyValues
from pallas_kernels.common.operands import Implementation
from pallas_kernels.prefill_attention import reference
from qwen3_jax import inputs
from qwen3_jax.cache.window import Ring
from qwen3_jax.config import ModelConfig
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.model.activations import Tap
from qwen3_jax.model.dense_attention import dense_attention, dense_cached_attention, in_blocks

Queries = Float[Array, "batch time q_heads head_dim"]
NewKeys = Float32[Array, "batch time kv_heads head_dim"]

_QUERY_BLOCK = 512


class Span(Protocol):
    @property
    def positions(self) -> Int32[Array, "batch time"]: ...

    @property
    def key_balance(self) -> Float32[Array, "layers head_dim"] | None: ...

    @property
    def real(self) -> Bool[Array, "batch time"]:
        """False for padding, which comes after a row's real tokens."""

    @property
    def segment_ids(self) -> Int32[Array, "batch time"] | None: ...

    @property
    def experts(self) -> Implementation:
        """What runs the tokens through their experts."""

    def attend(
        self, q: Queries, k: NewKeys, v: NewKeys, kv: KeyValues | None, tap: Tap, window: Array | None
    ) -> tuple[Queries, KeyValues | None]:
        """Caches `k` and `v` in layer `tap.index`, and attends. `window` is that layer's sliding window."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Whole:
    """Whole sequences, with no cache."""

    positions: Int32[Array, "batch time"]
    segment_ids: Int32[Array, "batch time"]
    real: Bool[Array, "batch time"]
    key_balance: None = None
    experts: ClassVar[Implementation] = "xla"

    @classmethod
    def over(
        cls,
        x: Array,
        config: ModelConfig,
        lengths: ArrayLike | None,
        positions: ArrayLike | None,
        segment_ids: ArrayLike | None,
    ) -> Self:
        """The span of a residual stream, from a user's arguments."""
        if x.ndim != 3 or x.shape[-1] != config.hidden_size:
            raise Qwen3Error(f"x must be [batch, time, {config.hidden_size}], as embed gives it, got shape {x.shape}")
        batch, time, _ = x.shape
        lengths = inputs.row_lengths(lengths, batch, time)
        tokens = np.broadcast_to(np.arange(time, dtype=np.int32), (batch, time))
        segments = inputs.per_token("segment_ids", tokens * 0 if segment_ids is None else segment_ids, batch, time)
        if positions is None:
            xp = inputs.namespace(segments)
            opens = segments != xp.roll(segments, 1, axis=1)
            positions = tokens - xp.maximum.accumulate(xp.where(opens, tokens, 0), axis=1)
        positions, real = inputs.per_token("positions", positions, batch, time), tokens < lengths[:, None]
        if inputs.known(positions, real) and (needed := positions[real].max() + 1) > config.max_context:
            raise Qwen3Error(f"the input spans {needed} positions, but the model's context is {config.max_context}")
        if config.delta_net and inputs.known(segments, real):
            _check_unbroken(segments, real)
        return cls(positions, segments, real)

    def attend(
        self, q: Queries, k: NewKeys, v: NewKeys, kv: KeyValues | None, tap: Tap, window: Array | None
    ) -> tuple[Queries, None]:
        tokens = jnp.arange(q.shape[1])
        keys, values = k.swapaxes(1, 2), jnp.where(self.real[..., None, None], v, 0).swapaxes(1, 2)

        def attend_from(queries: Array, indices: Array) -> Array:
            mask = _causal(indices, tokens, window) & self.real[:, indices, None]
            mask &= self.segment_ids[:, indices, None] == self.segment_ids[:, None]
            return dense_attention(queries, keys, values, mask, tap)

        if len(tokens) <= _QUERY_BLOCK or tap.wants("attention_weights"):
            return attend_from(q, tokens), None
        return in_blocks(attend_from, q, _QUERY_BLOCK), None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Chunk:
    """Each row's next `counts` tokens, after the `starts` that it has in the cache."""

    positions: Int32[Array, "batch time"]
    starts: Int32[Array, " batch"]
    counts: Int32[Array, " batch"]
    key_balance: Float32[Array, "layers head_dim"] | None
    ring: Ring | None = dataclasses.field(metadata={"static": True})
    write: Implementation = dataclasses.field(metadata={"static": True})
    attention: Implementation = dataclasses.field(metadata={"static": True})
    experts: Implementation = dataclasses.field(metadata={"static": True})
    segment_ids: None = None

    @property
    def real(self) -> Bool[Array, "batch time"]:
        return jnp.arange(self.positions.shape[1]) < self.counts[:, None]

    def attend(
        self, q: Queries, k: NewKeys, v: NewKeys, kv: KeyValues | None, tap: Tap, window: Array | None
    ) -> tuple[Queries, KeyValues]:
        assert kv is not None
        if self.ring is None:
            kv = pallas_kernels.write_kv(kv, k, v, self.starts, self.counts, layer=tap.index, implementation=self.write)
            return self._read(q, kv, tap.index, self.starts, tap, window), kv
        # Written straight into the ring, the chunk's last tokens would replace keys that its first ones still need.
        line, offsets = self.ring.unroll(kv, tap.index, self.starts, room=q.shape[1])
        line = pallas_kernels.write_kv(line, k, v, offsets, self.counts, layer=0)
        window = jnp.minimum(self.ring.window, self.ring.window if window is None else window)
        mixed = self._read(q, line, jnp.int32(0), offsets, tap, window)
        return mixed, self.ring.roll_up(line, kv, tap.index, self.starts, self.counts)

    def _read(self, q: Queries, kv: KeyValues, layer: Array, offsets: Array, tap: Tap, window: Array | None) -> Queries:
        keep_first = self.ring.keep_first if self.ring else 0
        if tap.wants("attention_weights"):
            tokens, slots = jnp.arange(q.shape[1]), jnp.arange(kv.capacity)
            own_slots = jnp.where(tokens < self.counts[:, None], offsets[:, None] + tokens, -1)
            mask = _causal(own_slots, slots, window) | (_causal(own_slots, slots, None) & (slots < keep_first))
            return dense_cached_attention(q, kv, layer, mask, tap)
        if window is not None:
            return reference.prefill_attention(q, kv, layer, offsets, self.counts, window=window, keep_first=keep_first)
        return pallas_kernels.prefill_attention(q, kv, offsets, self.counts, layer=layer, implementation=self.attention)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Step:
    """One token for each row, which goes into `slots` and attends to the first `lengths` slots."""

    positions: Int32[Array, "batch 1"]
    slots: Int32[Array, " batch"]
    lengths: Int32[Array, " batch"]
    real: Bool[Array, "batch 1"]
    key_balance: Float32[Array, "layers head_dim"] | None
    ring: Ring | None = dataclasses.field(metadata={"static": True})
    implementation: Implementation = dataclasses.field(metadata={"static": True})
    experts: Implementation = dataclasses.field(metadata={"static": True})
    segment_ids: None = None

    def attend(
        self, q: Queries, k: NewKeys, v: NewKeys, kv: KeyValues | None, tap: Tap, window: Array | None
    ) -> tuple[Queries, KeyValues]:
        assert kv is not None
        layer, implementation, ones = tap.index, self.implementation, jnp.ones_like(self.slots)
        kv = pallas_kernels.write_kv(kv, k, v, self.slots, ones, layer=layer, implementation=implementation)
        held = self.ring.held(self.positions[:, 0] + 1) if self.ring else jnp.arange(kv.capacity)[None]
        recent = None if window is None else self.positions - held < window
        if tap.wants("attention_weights"):
            filled = jnp.arange(kv.capacity) < self.lengths[:, None]
            mask = filled if recent is None else filled & recent
            return dense_cached_attention(q, kv, layer, mask[:, None], tap), kv
        mixed = pallas_kernels.decode_attention(
            q[:, 0], kv, self.lengths, layer=layer, mask=recent, implementation=implementation
        )
        return mixed[:, None], kv


def _check_unbroken(segments: np.ndarray, real: np.ndarray) -> None:
    for row, (ids, kept) in enumerate(zip(segments, real, strict=True)):
        if np.count_nonzero(np.diff(ids[kept])) >= len(np.unique(ids[kept])):
            raise Qwen3Error(
                f"row {row} of segment_ids comes back to an earlier id, but this model's linear layers start afresh "
                "at each change of id. Keep each segment's tokens together"
            )


def _causal(queries: Array, keys: Array, window: Array | None) -> Bool[Array, "... queries keys"]:
    distance = queries[..., None] - keys
    return distance >= 0 if window is None else (distance >= 0) & (distance < window)
