"""The two ways in which tokens pass through the model into a cache. Every function of this package is made of them."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int32

from qwen3_jax.backends import fused_step
from qwen3_jax.backends.choice import Choice, choose_backend, run_on
from qwen3_jax.cache import Cache
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.model import Decoder, cpu_matvec
from qwen3_jax.model.activations import Activations
from qwen3_jax.model.layer import Held
from qwen3_jax.model.spans import Chunk, Step


def vocab_size(model: Decoder) -> int:
    """The first thing that each public function asks of its model, so it is here that anything else is refused."""
    if not isinstance(model, Decoder):
        raise Qwen3Error(f"model must be a Decoder, such as llm.model, got {type(model).__name__}")
    return model.config.vocab_size


def choose(backend: str, model: Decoder, batch: int, record: tuple[str, ...] = ()) -> Choice:
    needs_module = None
    if model.edits or record:
        needs_module = "reading or editing activations"
    elif model.config.sliding_window is not None:
        needs_module = "the config's sliding_window"
    return choose_backend(backend, model, batch, needs_module=needs_module)


def token_limit(model: Decoder, cache: Cache) -> int:
    """How many tokens a row of this cache can read."""
    return min(cache.capacity, model.config.max_context) if cache.window is None else np.iinfo(np.int32).max


def read_chunk(
    model: Decoder, choice: Choice, tokens: Int32[Array, "batch time"], counts: Int32[Array, " batch"], cache: Cache
) -> tuple[Float32[Array, "batch time hidden"], Cache]:
    """Appends each row's first `counts` tokens. Those that do not fit are dropped, and give NaN."""
    return run_on(choice, _read_chunk, model, tokens, counts, cache)


def _read_chunk(choice: Choice, model: Decoder, tokens: Array, counts: Array, cache: Cache) -> tuple[Array, Cache]:
    starts, index = cache.lengths, jnp.arange(tokens.shape[1])
    room = (token_limit(model, cache) - starts).clip(0)
    counts = jnp.minimum(counts, room)
    span = Chunk(
        starts[:, None] + index,
        starts,
        counts,
        cache.key_balance,
        cache.ring,
        choice.attention,
        choice.prefill_attention(model, cache.dtype),
        choice.experts(model),
    )
    x, held, _ = model.run_layers(model.embed(tokens), span, Held(cache.kv, cache.recurrent))
    x = jnp.where((index < room[:, None])[..., None], x, jnp.nan)
    return x, dataclasses.replace(cache, **held._asdict(), lengths=starts + counts)


def decode(
    model: Decoder,
    choice: Choice,
    token: Int32[Array, " batch"],
    active: Bool[Array, " batch"],
    cache: Cache,
    record: tuple[str, ...] = (),
) -> tuple[Float32[Array, "batch vocab"], Cache, Activations]:
    """Appends a token to each active row, which must have room. The other rows stay, and their logits mean nothing."""
    return run_on(choice, functools.partial(_decode, record=record), model, token, active, cache)


def _decode(
    choice: Choice, model: Decoder, token: Array, active: Array, cache: Cache, record: tuple[str, ...]
) -> tuple[Array, Cache, Activations]:
    positions = cache.lengths
    slots = jnp.where(active, cache.ring.slot(positions) if cache.ring else positions, cache.capacity)
    lengths = jnp.minimum(positions + 1, cache.capacity)
    recorded: Activations = {}
    span = Step(
        positions[:, None],
        slots,
        lengths,
        active[:, None],
        cache.key_balance,
        cache.ring,
        choice.attention,
        choice.experts(model),
    )
    held = Held(cache.kv, cache.recurrent)
    if not choice.fused:
        x, held, recorded = model.run_layers(model.embed(token[:, None]), span, held, record=record)
        logits = unembed_last(model, x[:, 0])
    else:
        logits, held = fused_step.decode(model, choice, token, span, held)
    return logits, dataclasses.replace(cache, **held._asdict(), lengths=positions + active), recorded


def unembed_last(model: Decoder, x: Float32[Array, "batch hidden"]) -> Float32[Array, "batch vocab"]:
    """`model.unembed`, for one token a row."""
    if not cpu_matvec.suits(x, model.mesh):
        return model.unembed(x)
    head = model.embedding if model.head is None else model.head
    logits = cpu_matvec.project(model.final_norm(x), head[...])
    return logits if model.head_bias is None else logits + model.head_bias[...]
