"""One token's Gated DeltaNet for one key head, whose vectors have a channel for each thread.

The columns of a state do not depend on each other, so a block may hold any of them, in any layout.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.delta_rule import UNIT_EPS
from pallas_kernels.common.recurrent import DeltaWeights
from pallas_kernels.gpu import layouts
from pallas_kernels.gpu.layouts import LANES, WARPS, Layout, Ref
from pallas_kernels.gpu.matmul.projection import swiglu
from pallas_kernels.gpu.tiles import DELTA_HEAD_DIM

BY_THREAD = layouts.tiled([WARPS], [LANES])
_IN_EACH_WARP = layouts.tiled([1], [LANES], DELTA_HEAD_DIM // LANES)


def vector_at(row: Ref, number: Array | int) -> Ref:
    return row.at[pl.ds(number * DELTA_HEAD_DIM, DELTA_HEAD_DIM)]


def _dot(first_smem: Ref, second_smem: Ref) -> Array:
    return (layouts.load(first_smem, _IN_EACH_WARP) * layouts.load(second_smem, _IN_EACH_WARP)).sum()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Convolution:
    """Of one vector of a key head: its query, its key, or one of its values."""

    past: Sequence[Array]
    taps: Sequence[Array]

    @staticmethod
    def load(past_gmem: Ref, taps_gmem: Ref, number: Array | int) -> "Convolution":
        past, taps = (
            [layouts.load(vector_at(rows.at[row], number), BY_THREAD) for row in range(rows.shape[0])]
            for rows in (past_gmem, taps_gmem)
        )
        return Convolution(past, taps)

    def __call__(self, x: Array) -> Array:
        first, *rest = (value * tap for value, tap in zip([*self.past, x], self.taps, strict=True))
        return swiglu(sum(rest, first), 1.0)

    def after(self, x: Array, active: Array | None = None) -> "Convolution":
        """With a past that has moved on by `x`, unless the token is not `active`."""
        past = [*self.past[1:], x]
        if active is not None:
            past = [jnp.where(active, new, old) for new, old in zip(past, self.past, strict=True)]
        return dataclasses.replace(self, past=past)

    def store(self, past_gmem: Ref, number: int) -> None:
        for row, vector in enumerate(self.past):
            layouts.store(vector_at(past_gmem.at[row], number), vector)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Columns:
    """Some columns of one value head's state, with that head's constants."""

    state: Array
    layout: Layout = dataclasses.field(metadata={"static": True})
    rate: Array
    step_bias: Array

    @staticmethod
    def load(state_gmem: Ref, layout: Layout, weights_gmem: DeltaWeights, head: tuple) -> "Columns":
        return Columns(layouts.load(state_gmem, layout), layout, weights_gmem.rate[head], weights_gmem.step_bias[head])

    def advance(self, q_smem: Ref, k_smem: Ref, v: Array, strength: Array, step: Array) -> tuple[Array, Array]:
        """These columns of the output and of the new state. `q` and `k` are not of unit length yet."""
        shape, layout = self.state.shape, self.layout

        def down_the_rows(ref: Ref) -> Array:
            return layouts.spread(layouts.load(ref, layout.reduce(1)), (0,), shape, layout)

        zeros = layouts.full(v.shape, 0, layout.reduce(0))
        strength = layouts.sigmoid(zeros + strength)
        decay = jnp.exp(-self.rate * _softplus(zeros + step + self.step_bias))
        q_scale, k_scale = (lax.rsqrt(_dot(ref, ref) + UNIT_EPS) for ref in (q_smem, k_smem))

        recalled, answer = ((self.state * down_the_rows(ref)).sum(axis=0) * decay for ref in (k_smem, q_smem))
        change = strength * (v - recalled * k_scale) * k_scale
        out = (answer + change * _dot(q_smem, k_smem)) * (q_scale * DELTA_HEAD_DIM**-0.5)
        kept, written = (layouts.spread(x, (1,), shape, layout) for x in (decay, change))
        return out, self.state * kept + down_the_rows(k_smem) * written


def _softplus(x: Array) -> Array:
    """The hardware's logarithm is too coarse near 1 for the small steps of heads with a long memory."""
    small = jnp.exp(-jnp.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small * (1 / 4))))
    return jnp.maximum(x, 0) + jnp.where(small < 0.03, series, jnp.log(1 + small))
