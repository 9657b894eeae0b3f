"""One block's part of each step of the megakernel."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.hopper import cache_tiles, layouts, new_token, projection, softmax
from pallas_kernels.hopper.attention import Attention
from pallas_kernels.hopper.layouts import Ref
from pallas_kernels.hopper.projection import ROWS, Projection
from pallas_kernels.hopper.ring import Ring, share
from pallas_kernels.hopper.softmax import Partial
from pallas_kernels.key_values import KeyValues
from pallas_kernels.megakernel import mailbox
from pallas_kernels.megakernel.plan import Plan
from pallas_kernels.megakernel.weights import Weights
from pallas_kernels.position import Position

_MOST_RECEIVED = 96 * 128
"""A longer vector is received in pieces, so that it fits in the registers."""


def box_shapes(plan: Plan, weights: Weights) -> dict[str, tuple[int, ...]]:
    partials = Partial.shapes(plan.kv_heads, plan.splits, plan.group, plan.head_dim)
    return {
        "layer_input": (weights.out.shape[1],),
        "qkv": (weights.qkv.shape[1],),
        **partials._asdict(),
        "heads": (plan.kv_heads * plan.group * plan.head_dim,),
        "mlp_input": (weights.out.shape[1],),
        "activation": (weights.gate.shape[1],),
    }


class Scratch(NamedTuple):
    """A block's shared memory. `make_plan` budgets for it."""

    slots: Ref
    """The ring's slots, both as tiles of weights and as tiles of keys and values."""
    scales: Sequence[Ref]
    barriers: Sequence[Ref]
    vector: Ref
    residual: Ref
    queries: Ref
    parts: Partial

    @staticmethod
    def types(plan: Plan, weights: Weights, stack: KeyValues) -> "Scratch":
        attention = _attention(plan, stack)
        hidden, q_rows = weights.out.shape[1:]
        cache_slots = plgpu.SMEM((plan.slots, 2, plan.tile_tokens, plan.head_dim), stack.keys.dtype)
        return Scratch(
            slots=plgpu.RefUnion(projection.tile_slots(plan.slots, weights.qkv.dtype), cache_slots),
            scales=[plgpu.SMEM((plan.slots, plan.tile_tokens), s.dtype) for s in cache_tiles.parts(stack)[2:]],
            barriers=Ring.barriers(plan.slots, copies=len(cache_tiles.parts(stack))),
            vector=projection.vector_buffer(max(hidden, q_rows, weights.gate.shape[1]), weights.qkv.dtype),
            residual=plgpu.SMEM((hidden,), jnp.float32),
            queries=plgpu.SMEM((plan.group, plan.head_dim), jnp.float32),
            parts=attention.partial_buffers(attention.streams + 1),
        )


class Block:
    """Owns some rows of every matrix, and one split of one KV head's context. Each warpgroup makes its own."""

    def __init__(
        self,
        plan: Plan,
        weights_gmem: Weights,
        token_gmem: Ref,
        position_gmem: Position,
        cache_gmem: KeyValues,
        mail_gmem: Ref,
        logits_gmem: Ref,
        smem: Scratch,
    ) -> None:
        self.plan, self.weights, self.smem = plan, weights_gmem, smem
        self.token_gmem, self.position_gmem, self.logits_gmem = token_gmem, position_gmem, logits_gmem
        self.cache_gmem = cache_gmem
        self.layers = weights_gmem.qkv.shape[0]
        self.mail = mailbox.boxes(mail_gmem, box_shapes(plan, weights_gmem))
        self.ring = Ring(
            smem.barriers, copies=len(cache_tiles.parts(cache_gmem)), in_flight=plan.tuning.tiles_in_flight
        )
        self.weight_slots, self.cache_slots = smem.slots
        self.index = lax.axis_index("block")
        self.head, self.split = lax.div(self.index, plan.splits), lax.rem(self.index, plan.splits)
        self.slot, self.length = position_gmem.slots[0], jnp.clip(position_gmem.lengths[0], 0, cache_gmem.capacity)
        self.cache_turns = share(lax.div(self.length + plan.tile_tokens - 1, plan.tile_tokens), self.split, plan.splits)

    def share(self, *matrices_gmem: Ref) -> Projection:
        return Projection(matrices_gmem, self.index, self.plan.blocks, self.ring, self.weight_slots)

    def embed(self, to: Ref) -> None:
        token, vocab = self.token_gmem[0], self.weights.embedding.shape[0]
        row = self.weights.embedding.at[jnp.clip(token, 0, vocab - 1)]
        factor = jnp.where((token >= 0) & (token < vocab), 1.0, jnp.nan)
        self.share(self.weights.down.at[0]).each_band(
            lambda rows: mailbox.send(to.at[rows], layouts.load_float32(row.at[rows], ROWS) * factor, ROWS, 0)
        )

    @jax.named_scope("receive")
    def receive(self, box: Ref, layer: jax.Array) -> None:
        """Makes what is in `box` the vector of the next projection."""
        for start in range(0, box.shape[0], _MOST_RECEIVED):
            piece = pl.ds(start, min(_MOST_RECEIVED, box.shape[0] - start))
            [self.smem.vector[piece]] = mailbox.receive([box.at[piece]], [layouts.flat(piece.size)], layer)

    @jax.named_scope("receive_normed")
    def receive_normed(self, box: Ref, layer: jax.Array | int, gain_gmem: Ref) -> None:
        """Keeps what is in `box` as the residual, and makes its norm the vector of the next projection."""
        layout = layouts.flat(box.shape[0])
        gain = layouts.load(gain_gmem, layout)  # Asked for first, so that it arrives during the wait.
        [x] = mailbox.receive([box], [layout], layer)
        self.smem.residual[...] = x
        self.smem.vector[: x.size] = projection.rms_norm(x, gain, self.weights.eps)

    def project(
        self,
        name: str,
        layer: jax.Array,
        stacks: Sequence[Ref],
        *,
        to: Ref,
        bias: Ref | None = None,
        combine: Callable[..., jax.Array] = lambda product: product,
    ) -> None:
        def finish(rows: pl.Slice, *products: jax.Array) -> None:
            out = combine(*products)
            if bias is not None:
                out += layouts.load_float32(bias.at[layer, rows], ROWS)
            mailbox.send(to.at[rows], out, ROWS, layer)

        with jax.named_scope(name):
            self.share(*(stack.at[layer] for stack in stacks)).multiply(self.smem.vector, finish)

    def project_onto_residual(self, name: str, layer: jax.Array, stack: Ref, *, to: Ref, to_layer: jax.Array) -> None:
        def finish(rows: pl.Slice, product: jax.Array) -> None:
            mailbox.send(to.at[rows], layouts.load(self.smem.residual.at[rows], ROWS) + product, ROWS, to_layer)

        with jax.named_scope(name):
            self.share(stack.at[layer]).multiply(self.smem.vector, finish)

    @jax.named_scope("head")
    def unembed(self) -> None:
        def finish(rows: pl.Slice, product: jax.Array) -> None:
            self.logits_gmem[0, rows] = product

        self.share(self.weights.head).multiply(self.smem.vector, finish)

    def fetch_cache(self, layer: jax.Array) -> None:
        head_gmem = cache_tiles.at(self.cache_gmem, layer, 0, self.head)

        def fetch(turn: jax.Array) -> None:
            self.ring.fill(lambda slot: cache_tiles.copies(head_gmem, self._first_token(turn), self._cache_tile(slot)))

        self.ring.each(self.cache_turns, fetch)

    def attend(self, layer: jax.Array) -> None:
        """Sends this split's part of its KV head's attention."""
        plan, w, smem, position = self.plan, self.weights, self.smem, self.position_gmem
        attention = _attention(plan, self.cache_gmem)
        with jax.named_scope("receive_qkv"):
            rotation = new_token.Rotation.load(w.q_gain, w.k_gain, layer, position.cos.at[0], position.sin.at[0], w.eps)
            box = self.mail["qkv"].reshape(plan.kv_heads, plan.group + 2, plan.head_dim).at[self.head]
            [qkv] = mailbox.receive([box], [new_token.heads_layout(plan.head_dim)], layer)

        def visible(slot: jax.Array) -> jax.Array:
            return (slot < self.length) & (slot != self.slot)

        with jax.named_scope("attend"):
            head_gmem, is_writer = cache_tiles.at(self.cache_gmem, layer, 0, self.head), self.split == plan.splits - 1
            new_token.admit(
                qkv, rotation, head_gmem, self.slot, is_writer, smem.queries, smem.parts.at(attention.streams)
            )
            queries = attention.load_queries(smem.queries)

            def add_tile(turn: jax.Array, state: Partial) -> Partial:
                with self.ring.take() as slot:
                    return attention.attend(state, queries, self._cache_tile(slot), self._first_token(turn), visible)

            part = attention.merge(self.ring.loop(self.cache_turns, add_tile, attention.start()), smem.parts)
            boxes = self._partial_boxes.at(self.head, self.split)
            for box, value, layout in zip(boxes, part, Partial.layouts(attention.merged_layout, 2), strict=True):
                mailbox.send(box, value, layout, layer)

    @jax.named_scope("merge_splits")
    def merge_splits(self, layer: jax.Array, to: Ref) -> None:
        """A KV head's blocks take its query heads in turn."""
        plan = self.plan
        layout = softmax.across_splits(plan.splits, plan.head_dim)
        heads = to.reshape(plan.kv_heads, plan.group, plan.head_dim).at[self.head]

        @pl.loop(self.split, plan.group, step=plan.splits)
        def _(query: jax.Array) -> None:
            boxes = self._partial_boxes.at(self.head, slice(None), pl.ds(query, 1))
            whole = softmax.merge(Partial(*mailbox.receive(boxes, Partial.layouts(layout, 3), layer)), layout)
            mailbox.send(heads.at[pl.ds(query, 1)], softmax.normalize(whole, layout.reduce(0)), layout.reduce(0), layer)

    @property
    def _partial_boxes(self) -> Partial:
        return Partial(*(self.mail[name] for name in Partial._fields))

    def _first_token(self, turn: jax.Array) -> jax.Array:
        return (turn * self.plan.splits + self.split) * self.plan.tile_tokens

    def _cache_tile(self, slot: jax.Array) -> KeyValues:
        keys, values = self.cache_slots.at[slot, 0], self.cache_slots.at[slot, 1]
        return KeyValues(keys, values, *(scales.at[slot] for scales in self.smem.scales))


def _attention(plan: Plan, stack: KeyValues) -> Attention:
    return Attention(plan.group, plan.head_dim, stack.keys.dtype, plan.tuning.lanes_per_token)
