"""`Sampling`: the values that say how a token is chosen."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32

from qwen3_jax import inputs
from qwen3_jax.errors import Qwen3Error

Logits = Float32[Array, "batch vocab"]

_FLOAT32 = np.finfo(np.float32)
_RANGES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "temperature": ("a number from 0 (greedy) up", lambda value: 0 <= value <= float(_FLOAT32.max)),
    "top_k": ("a whole number from 0 (off) up", lambda value: 0 <= value < math.inf and value == int(value)),
    "top_p": ("a number from 0 to 1 (off)", lambda value: 0 <= value <= 1),
    "min_p": ("a number from 0 (off) to 1", lambda value: 0 <= value <= 1),
    "repetition_penalty": (
        "a number above 0 (1 is off)",
        lambda value: float(_FLOAT32.tiny) <= value <= float(_FLOAT32.max),
    ),
    "presence_penalty": ("a finite number (0 is off)", lambda value: abs(value) <= float(_FLOAT32.max)),
    "frequency_penalty": ("a finite number (0 is off)", lambda value: abs(value) <= float(_FLOAT32.max)),
}


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to choose a token, with the names and meanings of `transformers`. The default is greedy.

    The penalties come first, then the temperature and the filters in the order below.
    A pytree whose leaves have fixed types, so that another value compiles nothing.
    """

    temperature: float = 0.0
    top_k: int = 0
    """Keeps the k likeliest tokens, and any that tie with the last of them."""
    top_p: float = 1.0
    """Keeps the fewest likeliest tokens whose probabilities add up to this."""
    min_p: float = 0.0
    """Keeps the tokens that are at least this fraction as likely as the likeliest."""
    repetition_penalty: float = 1.0
    """Divides the logit of each token in the prompt or the output by this, or multiplies it if it is negative."""
    presence_penalty: float = 0.0
    """Is subtracted from the logit of each token in the output."""
    frequency_penalty: float = 0.0
    """Is subtracted from it once for each time that the token is there."""

    def __post_init__(self) -> None:
        for name, (wanted, allowed) in _RANGES.items():
            value, dtype = getattr(self, name), np.int32 if name == "top_k" else np.float32
            if inputs.traced(value) and jnp.shape(value) == ():
                object.__setattr__(self, name, jnp.asarray(value, dtype))
                continue
            if isinstance(value, np.generic | np.ndarray | jax.Array) and value.shape == ():
                value = value.item()
            if not isinstance(value, int | float) or isinstance(value, bool) or not allowed(value):
                raise Qwen3Error(f"{name} must be {wanted}, got {value!r}")
            object.__setattr__(self, name, dtype(min(value, 2**31 - 1) if name == "top_k" else value))

    def tree_flatten(self) -> tuple[list[Any], None]:
        return [getattr(self, name) for name in _RANGES], None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: list[Any]) -> Self:
        # JAX also builds pytrees from placeholders, which would not pass the checks.
        sampling = object.__new__(cls)
        vars(sampling).update(zip(_RANGES, leaves, strict=True))
        return sampling


def by_row(rows: Sequence[Sampling]) -> Sampling:
    """One whose values are arrays, with an entry for each of these."""
    return Sampling.tree_unflatten(None, [np.array([getattr(row, name) for row in rows]) for name in _RANGES])


def as_columns(sampling: Sampling) -> Sampling:
    """With values that broadcast against `[batch, vocab]`."""
    return jax.tree.map(lambda value: jnp.reshape(value, (-1, 1)), sampling)
