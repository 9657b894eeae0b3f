"""A decode step as fused kernels, which read the module's parameters in place."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

from pallas_kernels import KeyValues, Position, decode_token
from qwen3_jax.backend import Choice, kernel_weights
from qwen3_jax.model import Decoder


def decode(
    model: Decoder,
    choice: Choice,
    token: Int32[Array, " batch"],
    kv: KeyValues,
    slots: Int32[Array, " batch"],
    lengths: Int32[Array, " batch"],
    cos: Float32[Array, "batch half_head_dim"],
    sin: Float32[Array, "batch half_head_dim"],
    key_balance: Float32[Array, "layers head_dim"] | None,
) -> tuple[Float32[Array, "batch vocab"], KeyValues]:
    weights = kernel_weights(model)
    q_gain, k_gain = balanced_gains(weights.q_gain, weights.k_gain, key_balance)
    weights = dataclasses.replace(weights, q_gain=q_gain, k_gain=k_gain)
    position = Position(slots, lengths, cos, sin)
    return decode_token(
        weights, token, kv, position, implementation="megakernel" if choice.name == "megakernel" else "pallas"
    )


def balanced_gains(
    q_gain: Array | None, k_gain: Array | None, key_balance: Float32[Array, "layers head_dim"] | None
) -> tuple[Array | None, Array | None]:
    """Both members of a RoPE pair have the same factor, so it can come before the rotation, in the gains."""
    if key_balance is None:
        return q_gain, k_gain
    assert q_gain is not None
    assert k_gain is not None
    return q_gain.astype(jnp.float32) * key_balance, k_gain.astype(jnp.float32) / key_balance
