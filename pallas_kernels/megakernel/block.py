"""One block's part of the megakernel's projections: it receives a whole vector, and sends its own rows of the next."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu import copies, layouts
from pallas_kernels.gpu.layouts import Ref
from pallas_kernels.gpu.matmul import projection, row_bands
from pallas_kernels.gpu.matmul.plain_matvec import ROWS
from pallas_kernels.gpu.matmul.projection import Projection, Vector
from pallas_kernels.gpu.matmul.row_bands import Bands
from pallas_kernels.gpu.ring import Ring
from pallas_kernels.megakernel import mailbox
from pallas_kernels.megakernel.buffers import COPIES, Scratch, box_shapes
from pallas_kernels.megakernel.plan import Plan
from pallas_kernels.megakernel.weights import Weights

_MOST_RECEIVED = 96 * 128
"""A longer vector is received in pieces, so that it fits in the registers."""


class Block:
    """Each of a block's two warpgroups makes its own, with its own end of the ring."""

    def __init__(
        self,
        plan: Plan,
        weights_gmem: Weights,
        embedded_gmem: Ref,
        mail_gmem: Ref,
        logits_gmem: Ref,
        streams_gmem: Ref,
        smem: Scratch,
    ) -> None:
        self.plan, self.smem = plan, smem
        self.weights: Any = weights_gmem  # Its leaves are refs, and the plan has settled which parts it has.
        self.embedded_gmem, self.logits_gmem, self.streams_gmem = embedded_gmem, logits_gmem, streams_gmem
        self.index = lax.axis_index("block")
        self.mail = mailbox.boxes(mail_gmem, box_shapes(plan))
        self.ring = Ring(smem.barriers, copies=2 + len(smem.scales), in_flight=plan.tiles_in_flight)
        self.weight_slots, [self.cache_slots] = row_bands.slots_of(smem.slots)

    def share(self, *matrices: Bands) -> Projection:
        return Projection(matrices, self.index, self.plan.blocks, self.ring, self.weight_slots, self.smem.partial_sums)

    def own_copy(self, box: Ref) -> Ref:
        return box.at[lax.rem(self.index, COPIES)]

    def by_kind(
        self, layer: jax.Array, attention: Callable[[jax.Array], None], delta_net: Callable[[jax.Array], None]
    ) -> None:
        """Calls the one that this layer has, with the layer's index among those of its kind."""
        if self.weights.delta_net is None:
            attention(layer)
            return
        earlier = sum((jnp.int32(layer > other) for other in self.weights.kv_layers), jnp.int32(0))
        attends = functools.reduce(operator.or_, (layer == other for other in self.weights.kv_layers))
        self.ring.either(attends, lambda: attention(earlier), lambda: delta_net(layer - earlier))

    def prefetch(self, layer: jax.Array, *stacks: Ref | None) -> None:
        """For vectors that are read with plain loads, which would otherwise queue behind the weights at the memory."""
        for vectors in stacks:
            if vectors is not None:
                copies.prefetch(vectors.at[layer])

    def embed(self, to: Ref) -> None:
        self._each_residual_band(
            lambda rows: self._set_residual(to, rows, layouts.load(self.embedded_gmem.at[rows], ROWS), 0)
        )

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
        stacks: Sequence[Bands],
        *,
        to: Ref,
        bias: Ref | None = None,
        combine: Callable[..., jax.Array] = lambda product: product,
    ) -> None:
        def finish(rows: pl.Slice, *products: jax.Array) -> None:
            out = combine(*products)
            if bias is not None:
                out += layouts.load_float32(bias.at[layer, rows], ROWS)
            self.send(to, rows, out, layer)

        with jax.named_scope(name):
            self.share(*(stack.at(layer) for stack in stacks)).multiply(x, finish)

    def project_onto_residual(
        self, name: str, layer: jax.Array, x: Vector, stack: Bands, *, to: Ref, to_layer: jax.Array
    ) -> None:
        def finish(rows: pl.Slice, product: jax.Array) -> None:
            self._set_residual(to, rows, self._residual(rows) + product, to_layer)

        with jax.named_scope(name):
            self.share(stack.at(layer)).multiply(x, finish)

    def add_to_residual(self, rows: pl.Slice, x: jax.Array) -> None:
        layouts.store(self._residual_smem(rows), self._residual(rows) + x)

    def send_residual(self, to: Ref, layer: jax.Array) -> None:
        self._each_residual_band(lambda rows: self.send(to, rows, self._residual(rows), layer))

    def record_residual(self, layer: jax.Array) -> None:
        """If the caller wants it. No block waits for this."""
        if self.streams_gmem is not None:
            self._each_residual_band(
                lambda rows: layouts.store(self.streams_gmem.at[layer, rows], self._residual(rows))
            )

    @jax.named_scope("head")
    def unembed(self, x: Vector) -> None:
        def finish(rows: pl.Slice, product: jax.Array) -> None:
            layouts.store(self.logits_gmem.at[0, rows], product)

        self.share(self.weights.head).multiply(x, finish)

    def send(self, to: Ref, rows: pl.Slice, x: jax.Array, layer: jax.Array | int) -> None:
        """Gathers the band first: every write to a line that others are polling is slow, however small."""
        band, copy_by_warp = self.smem.band.at[: x.size], layouts.tiled([COPIES, 1], [1, x.size])
        layouts.store(band, x)
        repeated = layouts.spread(layouts.load(band, copy_by_warp.reduce(0)), [1], (COPIES, x.size), copy_by_warp)
        mailbox.send(to.at[:, rows], repeated, copy_by_warp, layer)

    def _each_residual_band(self, body: Callable[[pl.Slice], None]) -> None:
        """A block owns the same rows of the residual stream throughout, so it keeps them for its next sum."""
        self.share(self.weights.out.at(0)).each_band(body)

    def _residual(self, rows: pl.Slice) -> jax.Array:
        return layouts.load(self._residual_smem(rows), ROWS)

    def _residual_smem(self, rows: pl.Slice) -> Ref:
        return self.smem.residual.at[row_bands.rows_of(lax.div(rows.start, rows.size * self.plan.blocks))]

    def _set_residual(self, to: Ref, rows: pl.Slice, x: jax.Array, layer: jax.Array | int) -> None:
        self.send(to, rows, x, layer)
        layouts.store(self._residual_smem(rows), x)
