"""Which models the megakernel runs, and their parameters under its names. No matrix is copied."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float32, Int32

from pallas_kernels import KeyValues, Position, Weights
from pallas_kernels.gpu import card, limits
from pallas_kernels.gpu.card import Card
from pallas_kernels.megakernel import decode_and_record
from pallas_kernels.megakernel.plan import Tuning, make_plan
from pallas_kernels.megakernel.weights import DeltaNetWeights, ExpertWeights
from qwen3_jax.cache import Cache
from qwen3_jax.model import Decoder
from qwen3_jax.model.blocks.delta_net import GatedDeltaNet
from qwen3_jax.model.blocks.mixture import Mixture
from qwen3_jax.model.parameters.paths import has_mixed, is_quantized


def run(
    model: Decoder, token: Int32[Array, " 1"], position: Position, cache: Cache, record: bool
) -> tuple[Float32[Array, "1 1 vocab"], Cache, Float32[Array, "layers 1 1 hidden"] | None]:
    """With `record`, it also gives the residual streams."""
    arguments = weights_of(model, cache), token, cache.kv, position, cache.recurrent
    logits, kv, recurrent, streams = decode_and_record(*arguments, record)
    after = dataclasses.replace(cache, kv=kv, recurrent=recurrent)
    return logits[None], after, None if streams is None else streams[:, None, None]


def why_unsupported(model: Decoder, batch: int, records: bool) -> str | None:
    config = model.config
    cannot = {
        "read or edit activations": model.edits or records,
        "run a model that has no head": not config.has_head,
        "apply an adapter that is not merged": model.updates,
        "run a sharded model": model.mesh is not None,
        "apply the config's sliding_window": config.sliding_window is not None,
        "add a bias to anything but q, k and v": config.out_bias or config.mlp_bias or config.head_bias,
        "compute LayerNorm or GELU": config.norm == "layer" or config.activation != "swiglu",
        "read a stack whose matrices differ in format": model.quantized and has_mixed(model),
        "read a quantized gate of a shared expert": is_quantized(getattr(model.layers.mlp, "shared_gate", None)),
    }
    if feature := next((feature for feature, is_needed in cannot.items() if is_needed), None):
        return f"the megakernel cannot {feature}"
    leaves, tree = jax.tree.flatten(model)
    return _unsupported_sizes(tree, tuple((leaf.shape, leaf.dtype) for leaf in leaves), batch, card.current())


# Cached, since each call of `decode_step` chooses a back end, and this takes as long as a step.
@functools.lru_cache(maxsize=64)
def _unsupported_sizes(
    tree: Any, leaves: tuple[tuple[tuple[int, ...], np.dtype], ...], batch: int, _: Card
) -> str | None:
    model = tree.unflatten(jax.ShapeDtypeStruct(*leaf) for leaf in leaves)
    config, delta = model.config, model.config.delta_net
    # An int8 cache needs the most shared memory, so if it has a plan, any cache has.
    shape = (1, batch, config.num_kv_heads, 1, config.head_dim)
    values: Any = jax.ShapeDtypeStruct(shape, np.int8)
    scales: Any = jax.ShapeDtypeStruct(shape[:-1], np.float16)
    try:
        make_plan(jax.eval_shape(weights_of, model, None), batch, KeyValues(values, values, scales, scales), Tuning())
    except ValueError as reason:
        return str(reason)
    in_delta_net = delta and limits.unsupported_delta_net(delta.key_dim, delta.value_dim, delta.conv_width)
    return in_delta_net or limits.unsupported_rotation(config.rotated_dim)


def weights_of(model: Decoder, cache: Cache | None) -> Weights:
    layers = model.layers_for(cache)
    attention, mixture = layers.attention, layers.mlp if isinstance(layers.mlp, Mixture) else None
    q_gain, k_gain = attention.gains
    return Weights(
        embedding=model.embedding.get_value(),
        attention_gain=layers.attention_norm.scale,
        qkv=_matrix(attention.qkv),
        qkv_bias=None if attention.qkv.bias is None else attention.qkv.bias.get_value(),
        q_gain=q_gain,
        k_gain=k_gain,
        out=_matrix(attention.out),
        mlp_gain=layers.mlp_norm.scale,
        **_swiglu(layers.mlp if mixture is None else mixture.shared),
        final_gain=model.final_norm.scale,
        head=_matrix(model.lm_head),
        eps=model.config.norm_eps,
        attention_gate=model.config.attention_gate,
        experts=None if mixture is None else _experts(mixture),
        delta_net=None if layers.delta_net is None else _delta_net(layers.delta_net),
        dtype=model.dtype,
    )


def _matrix(linear: Any) -> Any:
    return None if linear is None else linear.weight.get_value()


def _swiglu(mlp: Any) -> dict[str, Any]:
    return {name: _matrix(getattr(mlp, name, None)) for name in ("gate", "up", "down")}


def _experts(mixture: Mixture) -> ExpertWeights:
    return ExpertWeights(
        router=_matrix(mixture.router),
        **_swiglu(mixture.experts),
        shared_gate=_matrix(mixture.shared_gate),
        chosen=mixture.shape.chosen,
        normalized=mixture.shape.normalized,
    )


def _delta_net(stack: GatedDeltaNet) -> DeltaNetWeights:
    return DeltaNetWeights(
        layers=stack.shape.layers, inputs=_matrix(stack.inputs), mixing=stack.weights, out=_matrix(stack.out)
    )
