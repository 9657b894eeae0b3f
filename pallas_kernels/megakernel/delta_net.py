"""One block's part of the megakernel's Gated DeltaNet: a few columns of the states of one key head."""

import functools
from collections.abc import Callable

import jax
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu import copies, layouts
from pallas_kernels.gpu.delta import BY_THREAD, Columns, Convolution, vector_at
from pallas_kernels.gpu.layouts import LANES, WARPS, Ref
from pallas_kernels.gpu.matmul.projection import Vector, swiglu
from pallas_kernels.gpu.tiles import DELTA_HEAD_DIM
from pallas_kernels.megakernel import mailbox
from pallas_kernels.megakernel.block import Block
from pallas_kernels.megakernel.plan import STATE_COLUMNS

_STRIPS = DELTA_HEAD_DIM // STATE_COLUMNS
# A warp holds whole columns, so their sums never leave it.
_STATE = layouts.tiled(warps=[1, WARPS], lanes=[LANES, 1], vector=STATE_COLUMNS // WARPS)
_SCALAR = layouts.tiled([1], [1])


class DeltaNetShare:
    """All strips of a key head read its convolution's past, so the new past goes to a buffer of its own."""

    def __init__(self, block: Block, past_gmem: Ref, new_past_gmem: Ref, state_gmem: Ref, active: jax.Array) -> None:
        self.block, self.weights, self.active = block, block.weights.delta_net.mixing, active
        self.past_gmem, self.new_past_gmem, self.state_gmem = past_gmem, new_past_gmem, state_gmem
        self.heads, self.group = self.state_gmem.shape[2:4]

    def prefetch(self, layer: jax.Array) -> None:
        """What `advance` reads with plain loads. Each strip asks for a part of what its key head's strips need."""
        self.block.prefetch(layer, self.weights.gain)

        @self._each_strip
        def _(head: jax.Array, strip: jax.Array) -> None:
            for member in range(self.group):
                rows = pl.ds(strip * STATE_COLUMNS, STATE_COLUMNS)
                copies.prefetch(self.state_gmem.at[layer, 0, head, member, rows])
            pl.when(strip == 0)(lambda: copies.prefetch(self.past_gmem.at[layer, 0, head]))
            pl.when(strip == 1)(lambda: copies.prefetch(self.weights.taps.at[layer, head]))

    @jax.named_scope("delta_rule")
    def advance(self, layer: jax.Array, inputs_box: Ref, to: Ref) -> None:
        self._each_strip(functools.partial(self._advance_strip, layer, self._by_head(inputs_box), to))

    @jax.named_scope("receive_gated")
    def receive_gated(self, layer: jax.Array, inputs_box: Ref, box: Ref) -> Vector:
        """The heads' outputs, normed and gated. Only here is the whole of a head in one place."""
        shape = (self.heads, self.group, DELTA_HEAD_DIM)
        layout = layouts.tiled([WARPS if self.heads % WARPS == 0 else 1, 1, 1], [1, 1, LANES], 2)
        gain = layouts.load_float32(self.weights.gain.at[layer], layout.reduce((0, 1)))
        gates_box = self._by_head(inputs_box).at[
            :, pl.ds((2 + self.group) * DELTA_HEAD_DIM, self.group * DELTA_HEAD_DIM)
        ]
        [gates] = mailbox.receive([gates_box.reshape(*shape)], [layout], layer)
        factor = swiglu(gates, layouts.spread(gain, [2], shape, layout))
        [out] = mailbox.receive([self.block.own_copy(box).reshape(*shape)], [layout], layer)
        scale = lax.rsqrt((out * out).sum(axis=2) * (1 / DELTA_HEAD_DIM) + self.block.weights.eps)
        vector = self.block.smem.vector
        gated = out * factor * layouts.spread(scale, [0, 1], shape, layout)
        layouts.store(vector.at[: out.size].reshape(*shape), gated)
        return Vector(vector)

    def _advance_strip(self, layer: jax.Array, inputs_box: Ref, to: Ref, head: jax.Array, strip: jax.Array) -> None:
        group, staged, own = self.group, self.block.smem.convolved, pl.ds(strip * STATE_COLUMNS, STATE_COLUMNS)
        past, taps = self.past_gmem.at[layer, 0, head], self.weights.taps.at[layer, head]
        states = [self.state_gmem.at[layer, 0, head, member, :, own] for member in range(group)]

        # These are asked for first, so that they arrive during the wait.
        convolutions = [Convolution.load(past, taps, number) for number in range(2 + group)]
        held = [Columns.load(state, _STATE, self.weights, (layer, head, i)) for i, state in enumerate(states)]
        boxes = [vector_at(inputs_box.at[head], number) for number in range(2 + group)]
        boxes += [inputs_box.at[head, pl.ds((2 + 2 * group) * DELTA_HEAD_DIM + i, 1)] for i in range(2 * group)]
        received = mailbox.receive(boxes, [BY_THREAD] * (2 + group) + [_SCALAR] * (2 * group), layer)
        vectors, scalars = received[: 2 + group], [x.sum() for x in received[2 + group :]]

        for number, (convolve, x) in enumerate(zip(convolutions, vectors, strict=True)):
            staged[number] = convolve(x)
        for member, (columns, state_gmem) in enumerate(zip(held, states, strict=True)):
            v = layouts.load(staged.at[2 + member, own], _STATE.reduce(0))
            out, state = columns.advance(staged.at[0], staged.at[1], v, *scalars[member::group])
            first = (head * group + member) * DELTA_HEAD_DIM + strip * STATE_COLUMNS
            self.block.send(to, pl.ds(first, STATE_COLUMNS), out, layer)
            pl.when(self.active)(functools.partial(layouts.store, state_gmem, state))
        for number, (convolution, x) in enumerate(zip(convolutions, vectors, strict=True)):
            after, new_past = convolution.after(x, self.active), self.new_past_gmem.at[layer, 0, head]
            pl.when(strip == number % _STRIPS)(functools.partial(after.store, new_past, number))

    def _each_strip(self, body: Callable[[jax.Array, jax.Array], None]) -> None:
        @pl.loop(self.block.index, self.heads * _STRIPS, step=self.block.plan.blocks)
        def _(job: jax.Array) -> None:
            body(lax.div(job, _STRIPS), lax.rem(job, _STRIPS))

    def _by_head(self, inputs_box: Ref) -> Ref:
        return self.block.own_copy(inputs_box).reshape(self.heads, -1)
