"""The megakernel: one launch for a token, with a block on each multiprocessor from the embedding to the logits.

In each block, one warpgroup computes. The other fetches, in the same order, the weights and cached tokens that the
first will need. None of those depend on an activation, so it runs ahead and memory stays busy while blocks wait.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.hopper import cache_tiles, layouts, projection
from pallas_kernels.hopper.layouts import Ref
from pallas_kernels.key_values import KeyValues
from pallas_kernels.megakernel import mailbox
from pallas_kernels.megakernel.block import Block
from pallas_kernels.megakernel.buffers import Scratch, box_shapes
from pallas_kernels.megakernel.plan import TRACE_EVENTS_PER_LAYER, Plan, Tuning, make_plan
from pallas_kernels.megakernel.split import Split
from pallas_kernels.megakernel.weights import Weights
from pallas_kernels.position import Position


def _compute(block: Block, attention: Split) -> None:
    w, mail = block.weights, block.mail

    def run_layer(layer: jax.Array) -> None:
        x = block.receive_normed(mail["layer_input"], layer, w.attention_gain.at[layer])
        block.project("qkv", layer, x, [w.qkv], bias=w.qkv_bias, to=mail["qkv"])
        attention.attend(layer, mail["qkv"])
        attention.merge_splits(layer, to=mail["heads"])
        x = block.receive(mail["heads"], layer)
        block.project_onto_residual("out", layer, x, w.out, to=mail["mlp_input"], to_layer=layer)
        x = block.receive_normed(mail["mlp_input"], layer, w.mlp_gain.at[layer])
        block.project("gate_up", layer, x, [w.gate, w.up], combine=projection.swiglu, to=mail["activation"])
        x = block.receive(mail["activation"], layer)
        block.project_onto_residual("down", layer, x, w.down, to=mail["layer_input"], to_layer=layer + 1)

    block.embed(to=mail["layer_input"])
    block.ring.each(block.layers, run_layer)
    block.unembed(block.receive_normed(mail["layer_input"], block.layers, w.final_gain))


def _fetch(block: Block, attention: Split) -> None:
    w = block.weights

    def fetch_layer(layer: jax.Array) -> None:
        block.prefetch_vectors(layer)
        block.share(w.qkv.at[layer]).fetch()
        attention.fetch(layer)
        block.share(w.out.at[layer]).fetch()
        block.share(w.gate.at[layer], w.up.at[layer]).fetch()
        block.share(w.down.at[layer]).fetch()

    if block.plan.small_layers:
        block.ring.pause = jnp.where(attention.is_short, block.plan.tuning.small_layer_pause_cycles, 0)
    block.ring.each(block.layers, fetch_layer)
    block.ring.unthrottle()
    block.share(w.head).fetch()
    block.ring.drain()


def _kernel(
    plan: Plan,
    weights_gmem: Weights,
    token_gmem: Ref,
    position_gmem: Position,
    cache_gmem: KeyValues,
    mail_gmem: Ref,
    logits_gmem: Ref,
    smem: Scratch,
) -> None:
    def play(role: Callable[[Block, Split], None]) -> None:
        block = Block(plan, weights_gmem, token_gmem, mail_gmem, logits_gmem, smem)
        role(block, Split(block, position_gmem, cache_gmem))

    pl.when(lax.axis_index("role") == 0)(lambda: play(_fetch))
    pl.when(lax.axis_index("role") == 1)(lambda: play(_compute))


def decode_token(
    weights: Weights, token: jax.Array, stack: KeyValues, position: Position, tuning: Tuning | None = None
) -> tuple[jax.Array, KeyValues]:
    layers, batch, _, _, head_dim = stack.keys.shape
    plan = make_plan(weights, batch, head_dim, stack.keys.dtype, tuning or Tuning())
    params = layouts.COMPILER_PARAMS
    if plan.tuning.trace_folder:
        events = TRACE_EVENTS_PER_LAYER * (layers + 1)
        params = params.replace(profile_dir=plan.tuning.trace_folder, profile_space=events // 2)
    logits_type = jax.ShapeDtypeStruct((1, weights.head.shape[0]), jnp.float32)
    launch = plgpu.kernel(
        functools.partial(_kernel, plan),
        out_type=logits_type,
        scratch_types=[Scratch.types(plan, weights, stack)],
        grid=(plan.blocks,),
        grid_names=("block",),
        num_threads=2,
        thread_name="role",
        compiler_params=params,
        kernel_name="megakernel",
    )
    matrices = ("qkv", "out", "gate", "up", "down", "head")
    changes: dict[str, Any] = {name: projection.in_boxes(getattr(weights, name)) for name in matrices}
    boxed = dataclasses.replace(weights, **changes)
    mail = mailbox.empty(box_shapes(plan, boxed))
    return cache_tiles.updating(stack, functools.partial(launch, boxed, token, position), logits_type, mail)
