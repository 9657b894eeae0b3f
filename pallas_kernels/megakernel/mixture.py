"""One block's part of the megakernel's mixture of experts.

Here alone the producer cannot run ahead: it waits until the consumer has put the chosen experts in shared memory.
"""

import dataclasses

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import layouts, routing, tiles
from pallas_kernels.gpu.layouts import Ref
from pallas_kernels.gpu.matmul.projection import Projection, Vector, swiglu
from pallas_kernels.megakernel import mailbox
from pallas_kernels.megakernel.block import Block
from pallas_kernels.megakernel.plan import overhang


class MixtureShare:
    """The activations are one vector: each chosen expert's, then the shared expert's, all times their shares."""

    def __init__(self, block: Block) -> None:
        self.block, self.experts, self.ring = block, block.weights.experts, block.ring
        self.width = self.experts.gate.rows
        self.shared_start = self.experts.chosen * self.width

    def fetch(self, layer: jax.Array) -> None:
        block, w = self.block, self.block.weights
        block.share(self.experts.router.at(layer)).fetch()
        if w.gate is not None:
            block.share(w.gate.at(layer), w.up.at(layer)).fetch()
        plgpu.barrier_wait(block.smem.routed)
        self.ring.each(self.experts.chosen, lambda choice: self._gate_up(layer, choice).fetch())
        self.ring.each(self.experts.chosen, lambda choice: self._down(layer, choice).fetch())
        if w.down is not None:
            block.share(w.down.at(layer)).fetch()

    def activate_shared(self, layer: jax.Array, x: Vector, to: Ref) -> None:
        """Does nothing if there is no shared expert."""
        if self.experts.shared_gate is None:
            return
        w, hidden = self.block.weights, self.experts.shared_gate.shape[2]
        layout = layouts.flat(hidden)
        row = layouts.load_float32(self.experts.shared_gate.at[layer, 0], layout)
        score = (row * layouts.load(x.smem.at[:hidden], layout)).sum() * x.scale()
        share = layouts.sigmoid(score)

        def finish(rows: pl.Slice, gate: jax.Array, up: jax.Array) -> None:
            self.block.send(to, _shifted(rows, self.shared_start), swiglu(gate, up) * share, layer)

        self.block.share(w.gate.at(layer), w.up.at(layer)).multiply(x, finish)

    @jax.named_scope("route")
    def route(self, layer: jax.Array, scores_box: Ref) -> None:
        """Every block finds the same experts."""
        smem = self.block.smem
        [scores] = mailbox.receive(
            [self.block.own_copy(scores_box)], [routing.in_each_warp(scores_box.shape[1])], layer
        )
        chosen, is_chosen = routing.choose(scores, self.experts.chosen)
        layouts.store(smem.chosen, chosen)
        plgpu.barrier_arrive(smem.routed)
        layouts.store(smem.shares, routing.shares(scores, is_chosen, self.experts.normalized))

    @jax.named_scope("experts_gate_up")
    def activate(self, layer: jax.Array, x: Vector, to: Ref) -> None:
        def run_expert(choice: jax.Array) -> None:
            def finish(rows: pl.Slice, gate: jax.Array, up: jax.Array) -> None:
                share = self.block.smem.shares[self.block.smem.chosen[choice]]
                self.block.send(to, _shifted(rows, choice * self.width), swiglu(gate, up) * share, layer)

            self._gate_up(layer, choice).multiply(x, finish)

        self.ring.each(self.experts.chosen, run_expert)

    @jax.named_scope("experts_down")
    def project_onto_residual(self, layer: jax.Array, x: Vector, to: Ref) -> None:
        block, down = self.block, self.block.weights.down
        # Past an expert's last column its tile has zeros, so what follows its activations need only be finite.
        if padding := overhang(block.plan.cuts):
            layouts.clear(x.smem.at[pl.ds(block.plan.messages["activation"], padding)])

        def add(projection: Projection, start: jax.Array | int) -> None:
            part = x.smem.at[pl.ds(start, projection.cut.padded_columns)]
            projection.multiply(Vector(part, is_padded=True), block.add_to_residual)

        self.ring.each(self.experts.chosen, lambda choice: add(self._down(layer, choice), choice * self.width))
        if down is not None:
            add(block.share(down.at(layer)), self.shared_start)
        block.send_residual(to, layer + 1)

    def _gate_up(self, layer: jax.Array, choice: jax.Array) -> Projection:
        """An expert may have fewer bands than there are blocks, so each begins where the one before it ended."""
        expert, blocks = self.block.smem.chosen[choice], self.block.plan.blocks
        turn = lax.rem(self.block.index + choice * (-(self.width // tiles.TILE_ROWS) % blocks), blocks)
        share = self.block.share(self.experts.gate.at(layer, expert), self.experts.up.at(layer, expert))
        return dataclasses.replace(share, block=turn)

    def _down(self, layer: jax.Array, choice: jax.Array) -> Projection:
        return self.block.share(self.experts.down.at(layer, self.block.smem.chosen[choice]))


def _shifted(rows: pl.Slice, by: jax.Array | int) -> pl.Slice:
    return pl.ds(rows.start + by, rows.size)
