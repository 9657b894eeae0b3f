"""The angles of the rotary position embeddings, with each kind of scaling."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int

from qwen3_jax.config import ModelConfig, RopeScaling

Angles = Float32[Array, "*tokens pairs"]


def angles_at(positions: Int[Array, "*tokens"], config: ModelConfig) -> tuple[Angles, Angles]:
    """Their cosines and sines."""
    angles = positions[..., None].astype(jnp.float32) * frequencies(config)
    magnitude = config.rope_scaling.magnitude if config.rope_scaling else 1.0
    return jnp.cos(angles) * magnitude, jnp.sin(angles) * magnitude


def frequencies(config: ModelConfig) -> Float32[np.ndarray, " pairs"]:
    """Radians a token, for each pair of channels."""
    plain = config.rope_theta ** -(np.arange(0, config.rotated_dim, 2) / config.rotated_dim)
    if (scaling := config.rope_scaling) is None:
        return plain.astype(np.float32)
    match scaling.kind:
        case "linear":
            slowed = np.ones_like(plain)
        case "llama3":
            turns = scaling.original_context * plain / (2 * math.pi)
            slowed = (scaling.high_freq_factor - turns) / (scaling.high_freq_factor - scaling.low_freq_factor)
        case "yarn":
            slowed = _yarn_ramp(config, scaling)
    slowed = slowed.clip(0, 1)
    return (plain * (1 - slowed) + plain / scaling.factor * slowed).astype(np.float32)


def _yarn_ramp(config: ModelConfig, scaling: RopeScaling) -> np.ndarray:
    """0 at the pair that turns `beta_fast` times over the original context, and 1 at the one for `beta_slow`."""

    def pair_with(turns: float) -> float:
        return config.rotated_dim / 2 * math.log(scaling.original_context / (2 * math.pi * turns), config.rope_theta)

    first, last = pair_with(scaling.beta_fast), pair_with(scaling.beta_slow)
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, config.rotated_dim - 1)
    return (np.arange(config.rotated_dim // 2) - first) / (last - first or 1e-3)
