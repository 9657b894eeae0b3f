"""The megakernel: one launch for a token, with a block on each multiprocessor from the embedding to the logits.

In each block, one warpgroup computes. The other fetches, in the same order, the weights and cached tokens that the
first will need. None of those depend on an activation, so it runs ahead and memory stays busy while blocks wait.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.hopper import cache_tiles, layouts, projection
from pallas_kernels.key_values import KeyValues
from pallas_kernels.megakernel import mailbox
from pallas_kernels.megakernel.block import Block, Scratch, box_shapes
from pallas_kernels.megakernel.plan import TRACE_EVENTS_PER_LAYER, Plan, Tuning, make_plan
from pallas_kernels.megakernel.weights import Weights
from pallas_kernels.position import Position


def _compute(block: Block) -> None:
    w, mail = block.weights, block.mail

    def run_layer(layer: jax.Array) -> None:
        block.receive_normed(mail["layer_input"], layer, w.attention_gain.at[layer])
        block.project("qkv", layer, [w.qkv], bias=w.qkv_bias, to=mail["qkv"])
        block.attend(layer)
        block.merge_splits(layer, to=mail["heads"])
        block.receive(mail["heads"], layer)
        block.project_onto_residual("out", layer, w.out, to=mail["mlp_input"], to_layer=layer)
        block.receive_normed(mail["mlp_input"], layer, w.mlp_gain.at[layer])
        block.project("gate_up", layer, [w.gate, w.up], combine=projection.swiglu, to=mail["activation"])
        block.receive(mail["activation"], layer)
        block.project_onto_residual("down", layer, w.down, to=mail["layer_input"], to_layer=layer + 1)

    block.embed(to=mail["layer_input"])
    block.ring.each(block.layers, run_layer)
    block.receive_normed(mail["layer_input"], block.layers, w.final_gain)
    block.unembed()


def _fetch(block: Block) -> None:
    w = block.weights

    def fetch_layer(layer: jax.Array) -> None:
        block.share(w.qkv.at[layer]).fetch()
        block.fetch_cache(layer)
        block.share(w.out.at[layer]).fetch()
        block.share(w.gate.at[layer], w.up.at[layer]).fetch()
        block.share(w.down.at[layer]).fetch()

    block.ring.each(block.layers, fetch_layer)
    block.share(w.head).fetch()
    block.ring.drain()


def _kernel(plan: Plan, *refs: layouts.Ref) -> None:
    role = lax.axis_index("role")
    pl.when(role == 0)(lambda: _fetch(Block(plan, *refs)))
    pl.when(role == 1)(lambda: _compute(Block(plan, *refs)))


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
    boxed = dataclasses.replace(weights, **{name: projection.in_boxes(getattr(weights, name)) for name in matrices})
    mail = mailbox.empty(box_shapes(plan, boxed))
    return cache_tiles.updating(stack, functools.partial(launch, boxed, token, position), logits_type, mail)
