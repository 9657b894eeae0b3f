"""The megakernel's memory: each block's own, and the boxes through which blocks reach each other."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.hopper import cache_tiles, projection
from pallas_kernels.hopper.attention import Attention
from pallas_kernels.hopper.layouts import WARPS, Ref
from pallas_kernels.hopper.ring import Ring
from pallas_kernels.hopper.softmax import Partial
from pallas_kernels.key_values import KeyValues
from pallas_kernels.megakernel.plan import LANES_PER_TOKEN, Plan
from pallas_kernels.megakernel.weights import Weights
from pallas_kernels.tiles import TILE_ROWS

COPIES = WARPS
"""Of each vector that every block waits for, so that fewer poll the same lines of the L2 cache. A warp writes one."""


def box_shapes(plan: Plan, weights: Weights) -> dict[str, tuple[int, ...]]:
    return {
        "layer_input": (COPIES, weights.out.shape[1]),
        "qkv": (COPIES, weights.qkv.shape[1]),
        **Partial.shapes(plan.kv_heads, plan.splits, plan.group, plan.head_dim)._asdict(),
        "heads": (COPIES, plan.kv_heads * plan.group * plan.head_dim),
        "mlp_input": (COPIES, weights.out.shape[1]),
        "activation": (COPIES, weights.gate.shape[1]),
    }


def attention_for(plan: Plan, stack: KeyValues) -> Attention:
    return Attention(plan.group, plan.head_dim, stack.keys.dtype, LANES_PER_TOKEN)


class Scratch(NamedTuple):
    """A block's shared memory. `make_plan` budgets for it."""

    slots: Ref
    """The ring's slots, both as tiles of weights and as tiles of keys and values."""
    scales: Sequence[Ref]
    barriers: Sequence[Ref]
    vector: Ref
    squares: Ref
    residual: Ref
    band: Ref
    queries: Ref
    parts: Partial

    @staticmethod
    def types(plan: Plan, weights: Weights, stack: KeyValues) -> "Scratch":
        attention, cache_parts = attention_for(plan, stack), cache_tiles.parts(stack)
        hidden, q_rows = weights.out.shape[1:]
        cache_slots = plgpu.SMEM((plan.slots, 2, plan.tile_tokens, plan.head_dim), stack.keys.dtype)
        return Scratch(
            slots=plgpu.RefUnion(projection.tile_slots(plan.slots, weights.qkv.dtype), cache_slots),
            scales=[plgpu.SMEM((plan.slots, plan.tile_tokens), scales.dtype) for scales in cache_parts[2:]],
            barriers=Ring.barriers(plan.slots, copies=len(cache_parts)),
            vector=projection.vector_buffer(max(hidden, q_rows, weights.gate.shape[1]), weights.qkv.dtype),
            squares=projection.squares_buffer(),
            residual=plgpu.SMEM((hidden,), jnp.float32),
            band=plgpu.SMEM((TILE_ROWS,), jnp.float32),
            queries=plgpu.SMEM((plan.group, plan.head_dim), jnp.float32),
            parts=attention.partial_buffers(attention.streams + 1),
        )
