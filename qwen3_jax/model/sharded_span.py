"""Attention on a mesh: each device caches and attends for its own rows and heads, with no communication."""

import dataclasses
from typing import Any, ClassVar

import jax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float32, Int32

from pallas_kernels import KeyValues
from pallas_kernels.common.operands import Implementation
from qwen3_jax import sharding
from qwen3_jax.model.activations import Tap
from qwen3_jax.model.spans import NewKeys, Queries, Span


@dataclasses.dataclass(frozen=True)
class ShardedSpan:
    """Runs a span under `shard_map`, since the compiler cannot split a kernel. Use it inside `sharding.on_mesh`."""

    span: Span
    experts: ClassVar[Implementation] = "xla"
    """Their kernel runs on one device."""

    @property
    def positions(self) -> Int32[Array, "batch time"]:
        return self.span.positions

    @property
    def key_balance(self) -> Float32[Array, "layers head_dim"] | None:
        return self.span.key_balance

    @property
    def real(self) -> Bool[Array, "batch time"]:
        return self.span.real

    @property
    def segment_ids(self) -> Int32[Array, "batch time"] | None:
        return self.span.segment_ids

    def attend(
        self, q: Queries, k: NewKeys, v: NewKeys, kv: KeyValues | None, tap: Tap, window: Array | None
    ) -> tuple[Queries, KeyValues | None]:
        if tap.wants("attention_weights"):
            # A user's function is given every row and head. That path is plain JAX, which the compiler can split.
            return self.span.attend(q, k, v, kv, tap, window)

        def local(span: Span, q: Array, k: Array, v: Array, kv: KeyValues | None, layer: Array, window: Any) -> tuple:
            return span.attend(q, k, v, kv, Tap(layer, layer, span.positions, {}, ()), window)

        mesh = jax.sharding.get_abstract_mesh()
        rows, heads = sharding.batch_and_head_axes(mesh, len(q))
        by_head, cache = P(rows, None, heads), sharding.cache_spec(mesh, len(q))
        # The balance has been applied already, and is a span's only array that does not start with the batch.
        span = dataclasses.replace(self.span, key_balance=None)  # type: ignore[type-var]
        return jax.shard_map(
            local,
            in_specs=(P(rows), by_head, by_head, by_head, cache, P(), P()),
            out_specs=(by_head, cache),
            check_vma=False,  # Kernels do not say how their results vary over the mesh.
        )(span, q, k, v, kv, tap.index, window)
