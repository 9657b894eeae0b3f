"""What the tokens so far do to the logits, before the temperature and the filters."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Int32

from qwen3_jax.sampling.options import Logits, Sampling, as_columns

History = Int32[Array, "batch vocab"]
"""For each id, `IN_PROMPT` if the prompt has it, plus `IN_OUTPUT` for each time that it was generated."""

IN_PROMPT, IN_OUTPUT = 1, 2


def penalize(logits: Logits, sampling: Sampling, history: History) -> Logits:
    """Elementwise, so that it fuses into whichever pass reads the logits first."""
    columns, times = as_columns(sampling), history // IN_OUTPUT
    repeated = jnp.where(logits < 0, logits * columns.repetition_penalty, logits / columns.repetition_penalty)
    cost = columns.presence_penalty + columns.frequency_penalty * times.astype(jnp.float32)
    return jnp.where(history > 0, repeated, logits) - jnp.where(times > 0, cost, 0)


def has_penalty(sampling: Sampling) -> Any:
    """For each row, if it has a value for each."""
    return (sampling.repetition_penalty != 1) | (sampling.presence_penalty != 0) | (sampling.frequency_penalty != 0)
