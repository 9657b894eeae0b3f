"""`decode_step`: one token of each row, for a loop of one's own."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float32

from qwen3_jax import inputs, sharding
from qwen3_jax.backends import Choice, choose_backend, compiler
from qwen3_jax.cache import Cache
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.generation.capacity import given_cache, writable_cache
from qwen3_jax.generation.step import step_within_limit
from qwen3_jax.interrupts import interruptible
from qwen3_jax.model import Decoder, vocab_size


@interruptible()
def decode_step(
    model: Decoder, token: ArrayLike, cache: Cache, *, backend: str = "auto", donate: bool = False
) -> tuple[Float32[Array, "batch vocab"], Cache]:
    """Appends one token to each row, and gives the logits after it. `cache` stays valid unless `donate`."""
    # Checking the values waits for the step before, so all that needs no value is done first, while that step runs.
    vocab, choice = vocab_size(model), choose_backend(backend, model, given_cache(cache).batch)
    leaves, structure = jax.tree.flatten(model)
    inputs.start_reading(token, cache.lengths)

    token = inputs.token_ids("token", token, vocab)
    if token.ndim != 1 or not token.size:
        raise Qwen3Error(f"token must be [batch], one id for each row, got shape {token.shape}")
    cache = writable_cache(model, cache, token[:, None], np.ones(len(token), np.int32), 0, donate=donate)
    return _run(structure, leaves, choice, token, cache)


@compiler.jit(static_argnames=("structure", "choice"), donate_argnames="cache")
def _run(structure: Any, leaves: list[Array], choice: Choice, token: Array, cache: Cache) -> tuple[Array, Cache]:
    return _decode_step(jax.tree.unflatten(structure, leaves), choice, token, cache)


@sharding.on_mesh
def _decode_step(model: Decoder, choice: Choice, token: Array, cache: Cache) -> tuple[Array, Cache]:
    logits, cache = step_within_limit(model, choice, token[:, None], jnp.ones_like(token), cache, head=True)
    return logits[:, 0], cache
