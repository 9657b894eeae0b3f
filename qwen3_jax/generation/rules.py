"""What the decoding loop is told: how to choose tokens and when to end a row."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int32

from qwen3_jax import inputs
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.inputs import Ints
from qwen3_jax.model.hooks import as_pytree
from qwen3_jax.sampling import Logits, Sampling

LogitsFn = Callable[[Logits, Int32[Array, "batch new"], Int32[Array, ""]], Logits]
"""`logits_fn(logits, tokens, step)` gives the logits to choose from. `tokens[:, :step]` are the new tokens so far."""

_END_TOKENS_STEP = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rules:
    """How tokens are chosen and when a row ends. All of it is traced, so other values compile nothing."""

    sampling: Sampling
    key: Any
    max_new_tokens: Int32[ArrayLike, ""]
    eos_token_ids: Int32[Array, " padded"]
    allowed: Bool[ArrayLike, " vocab"] | None
    logits_fn: LogitsFn | None


def checked_rules(
    sampling: Sampling | None,
    key: ArrayLike | None,
    max_new_tokens: int,
    eos_token_ids: object,
    allowed: np.ndarray | None,
    logits_fn: LogitsFn | None,
    vocab_size: int,
) -> Rules:
    return Rules(
        _checked_sampling(sampling, key),
        key,
        np.int32(max_new_tokens),
        _padded_end_tokens(eos_token_ids, vocab_size),
        allowed,
        None if logits_fn is None else as_pytree("logits_fn", logits_fn, ("logits", "tokens", "step")),
    )


def _checked_sampling(sampling: Sampling | None, key: object) -> Sampling:
    sampling = Sampling() if sampling is None else sampling
    if not isinstance(sampling, Sampling):
        raise Qwen3Error(f"sampling must be a Sampling, such as Sampling(temperature=0.6), got {sampling!r}")
    if key is None:
        if inputs.traced(sampling.temperature) or sampling.temperature > 0:
            raise Qwen3Error("sampling with a temperature above 0, or a traced one, needs key=jax.random.key(seed)")
        return sampling
    if isinstance(key, np.ndarray | jax.Array):
        typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
        if key.shape == () if typed else (key.shape, key.dtype) == ((2,), np.uint32):
            return sampling
    raise Qwen3Error(f"key must be a single key, such as jax.random.key(0), got {key!r}")


def _padded_end_tokens(eos_token_ids: object, vocab_size: int) -> Ints:
    if isinstance(eos_token_ids, set | frozenset):
        eos_token_ids = list(eos_token_ids)
    ids = inputs.token_ids("eos_token_ids", () if eos_token_ids is None else eos_token_ids, vocab_size).reshape(-1)
    return inputs.namespace(ids).pad(ids, (0, _END_TOKENS_STEP - len(ids) % _END_TOKENS_STEP), constant_values=-1)
