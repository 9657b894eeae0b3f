"""One block's part of the megakernel's projections: it receives a whole vector, and sends its own rows of the next."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.hopper import l2_cache, layouts, projection
from pallas_kernels.hopper.layouts import Ref
from pallas_kernels.hopper.projection import ROWS, Projection, Vector
from pallas_kernels.hopper.ring import Ring
from pallas_kernels.megakernel import mailbox
from pallas_kernels.megakernel.buffers import COPIES, Scratch, box_shapes
from pallas_kernels.megakernel.plan import Plan
from pallas_kernels.megakernel.weights import Weights
from pallas_kernels.tiles import TILE_ROWS

_MOST_RECEIVED = 96 * 128
"""A longer vector is received in pieces, so that it fits in the registers."""

_COPY_BY_WARP = layouts.tiled([COPIES, 1], [1, TILE_ROWS])


class Block:
    """Each of a block's two warpgroups makes its own, with its own end of the ring."""

    def __init__(
        self, plan: Plan, weights_gmem: Weights, token_gmem: Ref, mail_gmem: Ref, logits_gmem: Ref, smem: Scratch
    ) -> None:
        self.plan, self.weights, self.smem = plan, weights_gmem, smem
        self.token_gmem, self.logits_gmem = token_gmem, logits_gmem
        self.index, self.layers = lax.axis_index("block"), weights_gmem.qkv.shape[0]
        self.mail = mailbox.boxes(mail_gmem, box_shapes(plan, weights_gmem))
        self.ring = Ring(smem.barriers, copies=2 + len(smem.scales), in_flight=plan.tiles_in_flight)
        self.weight_slots, self.cache_slots = smem.slots

    def share(self, *matrices_gmem: Ref) -> Projection:
        return Projection(matrices_gmem, self.index, self.plan.blocks, self.ring, self.weight_slots)

    def own_copy(self, box: Ref) -> Ref:
        return box.at[lax.rem(self.index, COPIES)]

    def prefetch_vectors(self, layer: jax.Array) -> None:
        """Gains are read with plain loads, which would otherwise queue behind the weights at the memory."""
        w = self.weights
        for vectors in (w.attention_gain, w.qkv_bias, w.q_gain, w.k_gain, w.mlp_gain):
            if vectors is not None:
                l2_cache.prefetch(vectors.at[layer])

    def embed(self, to: Ref) -> None:
        token, vocab = self.token_gmem[0], self.weights.embedding.shape[0]
        row: Ref = self.weights.embedding.at[jnp.clip(token, 0, vocab - 1)]
        factor = jnp.where((token >= 0) & (token < vocab), 1.0, jnp.nan)

        def band(rows: pl.Slice) -> None:
            self._send_residual(to, rows, layouts.load_float32(row.at[rows], ROWS) * factor, 0)

        self.share(self.weights.down.at[0]).each_band(band)

    @jax.named_scope("receive")
    def receive(self, box: Ref, layer: jax.Array) -> Vector:
        box = self.own_copy(box)
        for start in range(0, box.shape[0], _MOST_RECEIVED):
            size = min(_MOST_RECEIVED, box.shape[0] - start)
            piece = pl.ds(start, size)
            [self.smem.vector[piece]] = mailbox.receive([box.at[piece]], [layouts.flat(size)], layer)
        return Vector(self.smem.vector)

    @jax.named_scope("receive_normed")
    def receive_normed(self, box: Ref, layer: jax.Array | int, gain_gmem: Ref) -> Vector:
        layout = layouts.flat(gain_gmem.shape[0])
        gain = layouts.load(gain_gmem, layout)  # Asked for first, so that it arrives during the wait.
        [x] = mailbox.receive([self.own_copy(box)], [layout], layer)
        return projection.stage_normed(x, gain, self.weights.eps, self.smem.vector, self.smem.squares)

    def project(
        self,
        name: str,
        layer: jax.Array,
        x: Vector,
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
            self._send(to, rows, out, layer)

        with jax.named_scope(name):
            self.share(*(stack.at[layer] for stack in stacks)).multiply(x, finish)

    def project_onto_residual(
        self, name: str, layer: jax.Array, x: Vector, stack: Ref, *, to: Ref, to_layer: jax.Array
    ) -> None:
        def finish(rows: pl.Slice, product: jax.Array) -> None:
            self._send_residual(to, rows, layouts.load(self.smem.residual.at[rows], ROWS) + product, to_layer)

        with jax.named_scope(name):
            self.share(stack.at[layer]).multiply(x, finish)

    @jax.named_scope("head")
    def unembed(self, x: Vector) -> None:
        def finish(rows: pl.Slice, product: jax.Array) -> None:
            self.logits_gmem[0, rows] = product

        self.share(self.weights.head).multiply(x, finish)

    def _send(self, to: Ref, rows: pl.Slice, x: jax.Array, layer: jax.Array | int) -> None:
        """Gathers the band first: every write to a line that others are polling is slow, however small."""
        self.smem.band[...] = x
        band = layouts.load(self.smem.band, _COPY_BY_WARP.reduce(0))
        copies = layouts.spread(band, [1], (COPIES, TILE_ROWS), _COPY_BY_WARP)
        mailbox.send(to.at[:, rows], copies, _COPY_BY_WARP, layer)

    def _send_residual(self, to: Ref, rows: pl.Slice, x: jax.Array, layer: jax.Array | int) -> None:
        """A block owns the same rows of the residual stream throughout, so it keeps them for its next sum."""
        self._send(to, rows, x, layer)
        self.smem.residual[rows] = x
