"""The megakernel: one launch for a token, with a block on each multiprocessor from the embedding to the logits.

In each block, one warpgroup computes. The other fetches, in the same order, the weights and cached tokens that the
first will need. Those do not depend on an activation, so it runs ahead and memory stays busy while blocks wait.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Float32, Int32

from pallas_kernels.common import dispatch
from pallas_kernels.common.key_values import KeyValues
from pallas_kernels.common.matrix import Matrix
from pallas_kernels.common.position import Position
from pallas_kernels.common.recurrent import Recurrent
from pallas_kernels.gpu import layouts, limits
from pallas_kernels.gpu.attention import cache_tiles
from pallas_kernels.gpu.layouts import Ref
from pallas_kernels.gpu.matmul import projection
from pallas_kernels.gpu.matmul.projection import Vector
from pallas_kernels.gpu.matmul.row_bands import Bands
from pallas_kernels.megakernel import mailbox
from pallas_kernels.megakernel.attention import AttentionShare
from pallas_kernels.megakernel.block import Block
from pallas_kernels.megakernel.buffers import Scratch, box_shapes
from pallas_kernels.megakernel.delta_net import DeltaNetShare
from pallas_kernels.megakernel.mixture import MixtureShare
from pallas_kernels.megakernel.plan import TRACE_EVENTS_PER_LAYER, Plan, Tuning, make_plan
from pallas_kernels.megakernel.weights import Weights


def _compute(block: Block, attention: AttentionShare, delta_net: DeltaNetShare, mixture: MixtureShare) -> None:
    w, mail = block.weights, block.mail

    def run_layer(layer: Array) -> None:
        x = block.receive_normed(mail["layer_input"], layer, w.attention_gain.at[layer])
        block.by_kind(layer, functools.partial(run_attention, x, layer), functools.partial(run_delta_net, x, layer))
        x = block.receive_normed(mail["mlp_input"], layer, w.mlp_gain.at[layer])
        (run_mixture if w.experts else run_mlp)(x, layer)
        block.record_residual(layer)

    def run_attention(x: Vector, layer: Array, index: Array) -> None:
        block.project("qkv", index, x, [w.qkv], bias=w.qkv_bias, to=mail["qkv"])
        attention.attend(index, mail["qkv"])
        attention.merge_splits(index, mail["qkv"], to=mail["heads"])
        x = block.receive(mail["heads"], index)
        block.project_onto_residual("out", index, x, w.out, to=mail["mlp_input"], to_layer=layer)

    def run_mlp(x: Vector, layer: Array) -> None:
        block.project("gate_up", layer, x, [w.gate, w.up], combine=projection.swiglu, to=mail["activation"])
        x = block.receive(mail["activation"], layer)
        block.project_onto_residual("down", layer, x, w.down, to=mail["layer_input"], to_layer=layer + 1)

    def run_delta_net(x: Vector, layer: Array, index: Array) -> None:
        block.project("delta_inputs", index, x, [w.delta_net.inputs], to=mail["delta_inputs"])
        delta_net.advance(index, mail["delta_inputs"], to=mail["delta_heads"])
        x = delta_net.receive_gated(index, mail["delta_inputs"], mail["delta_heads"])
        block.project_onto_residual("delta_out", index, x, w.delta_net.out, to=mail["mlp_input"], to_layer=layer)

    def run_mixture(x: Vector, layer: Array) -> None:
        block.project("router", layer, x, [w.experts.router], to=mail["scores"])
        mixture.activate_shared(layer, x, to=mail["activation"])
        mixture.route(layer, mail["scores"])
        mixture.activate(layer, x, to=mail["activation"])
        mixture.project_onto_residual(layer, block.receive(mail["activation"], layer), to=mail["layer_input"])

    block.embed(to=mail["layer_input"])
    block.ring.each(w.layers, run_layer)
    block.unembed(block.receive_normed(mail["layer_input"], w.layers, w.final_gain))


def _fetch(block: Block, attention: AttentionShare, delta_net: DeltaNetShare, mixture: MixtureShare) -> None:
    w = block.weights

    def fetch_layer(layer: Array) -> None:
        block.prefetch(layer, w.attention_gain, w.mlp_gain, w.experts and w.experts.shared_gate)
        block.by_kind(layer, fetch_attention, fetch_delta_net)
        (mixture.fetch if w.experts else fetch_mlp)(layer)

    def fetch_attention(index: Array) -> None:
        block.prefetch(index, w.qkv_bias, w.q_gain, w.k_gain)
        block.share(w.qkv.at(index)).fetch()
        attention.fetch(index)
        block.share(w.out.at(index)).fetch()

    def fetch_mlp(layer: Array) -> None:
        block.share(w.gate.at(layer), w.up.at(layer)).fetch()
        block.share(w.down.at(layer)).fetch()

    def fetch_delta_net(index: Array) -> None:
        delta_net.prefetch(index)
        block.share(w.delta_net.inputs.at(index)).fetch()
        block.share(w.delta_net.out.at(index)).fetch()

    if block.plan.small_layers:
        block.ring.pause = jnp.where(attention.is_short, block.plan.tuning.small_layer_pause_cycles, 0)
    block.ring.each(w.layers, fetch_layer)
    block.ring.unthrottle()
    block.share(w.head).fetch()
    block.ring.drain()


def _kernel(
    plan: Plan,
    weights_gmem: Weights,
    embedded_gmem: Ref,
    position_gmem: Position,
    past_gmem: Ref,
    cache_gmem: KeyValues,
    mail_gmem: Ref,
    state_gmem: Ref,
    results_gmem: tuple[Ref, Ref, Ref],
    smem: Scratch,
) -> None:
    logits_gmem, new_past_gmem, streams_gmem = results_gmem

    def play(role: Callable[[Block, AttentionShare, Any, Any], None]) -> None:
        block = Block(plan, weights_gmem, embedded_gmem, mail_gmem, logits_gmem, streams_gmem, smem)
        attention = AttentionShare(block, position_gmem, cache_gmem)
        delta_net = weights_gmem.delta_net and DeltaNetShare(
            block, past_gmem, new_past_gmem, state_gmem, attention.writes
        )
        role(block, attention, delta_net, weights_gmem.experts and MixtureShare(block))

    pl.when(lax.axis_index("role") == 0)(lambda: play(_fetch))
    pl.when(lax.axis_index("role") == 1)(lambda: play(_compute))


def decode_token(
    weights: Weights,
    token: Int32[Array, " 1"],
    stack: KeyValues,
    recurrent: Recurrent | None,
    position: Position,
    tuning: Tuning | None = None,
    record: bool = False,
) -> tuple[Float32[Array, "1 vocab"], KeyValues, Recurrent | None, Float32[Array, "layers hidden"] | None]:
    past, matrices = (recurrent.conv, recurrent.state) if recurrent else (None, None)
    if recurrent:
        *_, key_dim, value_dim = recurrent.state.shape
        dispatch.require(limits.unsupported_delta_net(key_dim, value_dim, recurrent.conv.shape[3] + 1))
    plan = make_plan(weights, token.size, stack, tuning or Tuning())
    params = layouts.COMPILER_PARAMS
    if plan.tuning.trace_folder:
        events = TRACE_EVENTS_PER_LAYER * (weights.layers + 1)
        params = params.replace(profile_dir=plan.tuning.trace_folder, profile_space=events // 2)
    logits_type = jax.ShapeDtypeStruct((1, weights.head.shape[0]), jnp.float32)
    streams_type = jax.ShapeDtypeStruct((weights.layers, weights.head.shape[1]), jnp.float32) if record else None
    result_types = (logits_type, None if past is None else jax.ShapeDtypeStruct(past.shape, past.dtype), streams_type)
    kernel = plgpu.kernel(
        functools.partial(_kernel, plan),
        out_type=[result_types],
        scratch_types=[Scratch.types(plan, stack)],
        grid=(plan.blocks,),
        grid_names=("block",),
        num_threads=2,
        thread_name="role",
        compiler_params=params,
        kernel_name="megakernel",
    )
    in_bands = {path: Bands.of(matrix).in_boxes() for path, matrix in weights.matrices.items()}
    inputs = (weights.with_matrices(in_bands | {"embedding": None}), Matrix.of(weights.embedding).lookup(token[0]))
    mail = mailbox.empty(box_shapes(plan))
    (logits, past, streams), stack, _, matrices = cache_tiles.updating(
        stack, lambda *refs: kernel(*inputs, position, past, *refs)[0], result_types, mail, matrices
    )
    return logits, stack, recurrent and Recurrent(past, matrices), streams
