"""What the tokens so far do to the logits, before the temperature and the filters."""

import jax.numpy as jnp
from jaxtyping import Array, Bool

from qwen3_jax.sampling.options import Logits, Sampling


def penalize(
    logits: Logits, sampling: Sampling, seen: Bool[Array, "batch vocab"], generated: Bool[Array, "batch vocab"]
) -> Logits:
    """Elementwise, so that it fuses into whichever pass reads the logits first."""
    repeated = jnp.where(logits < 0, logits * sampling.repetition_penalty, logits / sampling.repetition_penalty)
    return jnp.where(seen, repeated, logits) - jnp.where(generated, sampling.presence_penalty, 0)
