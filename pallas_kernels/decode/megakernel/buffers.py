"""The megakernel's memory: each block's own, and the boxes through which blocks reach each other."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import tiles
from pallas_kernels.common.key_values import KeyValues
from pallas_kernels.decode.megakernel.plan import Plan
from pallas_kernels.hopper import projection
from pallas_kernels.hopper.attention import HeadAttention
from pallas_kernels.hopper.layouts import WARPS, Ref
from pallas_kernels.hopper.ring import Ring
from pallas_kernels.hopper.softmax import Partial

COPIES = WARPS
"""Of each vector that every block waits for, so that fewer poll the same lines of the L2 cache. A warp writes one."""


def box_shapes(plan: Plan) -> dict[str, tuple[int, ...]]:
    parts = Partial.shapes(plan.kv_heads, plan.splits, plan.group, plan.head_dim)._asdict()
    return {name: (COPIES, size) for name, size in plan.messages.items()} | parts


def attention_for(plan: Plan, stack: KeyValues) -> HeadAttention:
    return HeadAttention(plan.group, plan.head_dim, stack.keys.dtype, plan.lanes_per_token)


class Scratch(NamedTuple):
    """A block's shared memory. From `vector` on, these are the plan's `buffers`."""

    slots: Ref
    """The ring's slots, both as tiles of weights and as tiles of keys and values."""
    scales: Sequence[Ref]
    barriers: Sequence[Ref]
    routed: Ref
    """The consumer has filled `chosen`."""
    vector: Ref
    squares: Ref
    residual: Ref
    band: Ref
    queries: Ref
    peaks: Ref
    totals: Ref
    weighted: Ref
    convolved: Ref = None
    chosen: Ref = None
    shares: Ref = None

    @property
    def parts(self) -> Partial:
        return Partial(self.peaks, self.totals, self.weighted)

    @staticmethod
    def types(plan: Plan, weights_dtype: jnp.dtype, stack: KeyValues) -> "Scratch":
        cache_parts = stack.stored
        slot_tokens = tiles.tile_tokens(plan.head_dim, stack.keys.dtype)  # A small page fills only a part of these.
        cache_slots = plgpu.SMEM((plan.slots, 2, slot_tokens, plan.head_dim), stack.keys.dtype)
        return Scratch(
            slots=plgpu.RefUnion(projection.tile_slots(plan.slots, weights_dtype), cache_slots),
            scales=[plgpu.SMEM((plan.slots, plan.scales_per_slot), scales.dtype) for scales in cache_parts[2:]],
            barriers=Ring.barriers(plan.slots, copies=len(cache_parts)),
            routed=plgpu.Barrier() if "chosen" in plan.buffers else None,
            **{
                name: plgpu.SMEM(shape, jnp.int32 if name == "chosen" else jnp.float32)
                for name, shape in plan.buffers.items()
            },
        )
