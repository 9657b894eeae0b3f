"""The module's parameters under the kernels' names. No matrix is copied."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float32

from pallas_kernels import Weights
from pallas_kernels.common.recurrent import DeltaWeights
from pallas_kernels.decode.weights import DeltaNetWeights, ExpertWeights
from qwen3_jax.model import Decoder
from qwen3_jax.model.delta_net import GatedDeltaNet
from qwen3_jax.model.mixture import Mixture


def fused_weights(model: Decoder, key_balance: Float32[Array, "layers head_dim"] | None = None) -> Weights:
    layers, attention = model.layers, model.layers.attention
    mixture = layers.mlp if isinstance(layers.mlp, Mixture) else None
    q_gain, k_gain = (None if norm is None else norm.scale for norm in (attention.q_norm, attention.k_norm))
    if key_balance is not None:  # Both members of a RoPE pair have the same factor, so it can come before RoPE.
        q_gain, k_gain = q_gain * key_balance, k_gain / key_balance  # type: ignore[operator]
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
        head=(model.embedding if model.head is None else model.head).get_value(),
        eps=model.config.norm_eps,
        attention_gate=model.config.attention_gate,
        experts=None if mixture is None else _experts(mixture),
        delta_net=None if layers.delta_net is None else _delta_net(layers.delta_net),
        operand_dtype=model.dtype,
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
    params = (stack.conv, stack.log_rate, stack.step_bias)
    conv, log_rate, step_bias = (param[...].astype(jnp.float32) for param in params)
    by_head = (len(conv), stack.shape.key_heads, -1)
    taps = conv.reshape(*by_head, stack.shape.conv_width).mT
    mixing = DeltaWeights(taps, jnp.exp(log_rate).reshape(by_head), step_bias.reshape(by_head), stack.norm.scale)
    return DeltaNetWeights(
        layers=stack.shape.layers, inputs=_matrix(stack.inputs), mixing=mixing, out=_matrix(stack.out)
    )
