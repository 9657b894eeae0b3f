"""Reading a prompt into a cache."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float32

from qwen3_jax import inputs, sharding
from qwen3_jax.backends import Backend, choose_backend, compiler
from qwen3_jax.cache import Cache, place_like
from qwen3_jax.generation.capacity import given_cache, writable_cache
from qwen3_jax.generation.chunks import Progress, scan_chunks
from qwen3_jax.generation.step import step_within_limit, token_limit
from qwen3_jax.inputs import Ints
from qwen3_jax.interrupts import interruptible
from qwen3_jax.model import Decoder, vocab_size

_LastAndCache = tuple[Float32[Array, "batch hidden"], Cache]


@interruptible()
def prefill(
    model: Decoder,
    tokens: ArrayLike,
    cache: Cache,
    lengths: ArrayLike | None = None,
    *,
    backend: str = "auto",
    donate: bool = False,
    chunk_size: int | None = None,
    progress: Progress | None = None,
) -> tuple[Float32[Array, "batch vocab"], Cache]:
    """Appends `[batch, time]` tokens, padded on the right, and gives the logits after each row's last.

    `cache` stays valid unless `donate`, which saves its copy. Long prompts are read in chunks that suit the device,
    or of `chunk_size`; outside a trace, `progress(done, total)` is called after each.
    """
    tokens, lengths = inputs.prompt(tokens, lengths, vocab_size(model))
    chosen = choose_backend(backend, model, len(tokens))
    if chunk_size is not None:
        inputs.whole_number("chunk_size", chunk_size)
    inputs.optional_function("progress", progress)
    cache = writable_cache(model, given_cache(cache), tokens, lengths, 0, donate=donate)
    last, cache = prefill_prompt(model, chosen, tokens, lengths, cache, chunk_size=chunk_size, progress=progress)
    return _unembed(model, last), cache


def prefill_prompt(
    model: Decoder,
    backend: Backend,
    tokens: Ints,
    counts: Ints,
    cache: Cache,
    *,
    chunk_size: int | None = None,
    progress: Progress | None = None,
) -> _LastAndCache:
    """The residual stream at each row's last token, and the cache, whose old buffers are used up."""

    def read(carry: _LastAndCache, chunks: list[Ints], counts: Ints) -> tuple[_LastAndCache, None]:
        return _prefill_chunk(model, backend, chunks[0], counts, *carry, token_count=chunks[0].size), None

    last = no_residual(model, cache)
    held = inputs.on_host(cache.lengths)
    (last, cache), _ = scan_chunks(read, (last, cache), [tokens], counts, chunk_size=chunk_size, progress=progress)
    inputs.remember(cache.lengths, (held + counts).clip(max=token_limit(model, cache)))
    return last, cache


def no_residual(model: Decoder, cache: Cache) -> Float32[Array, "batch hidden"]:
    """Zeros in the place of what `prefill_prompt` gives."""
    return place_like(np.zeros((cache.batch, model.config.hidden_size), np.float32), cache.lengths)


@compiler.jit(static_argnames="backend", donate_argnames="cache")
@sharding.on_mesh
def _prefill_chunk(
    model: Decoder, backend: Backend, tokens: Array, counts: Array, last: Array, cache: Cache
) -> _LastAndCache:
    x, cache, _ = step_within_limit(model, backend, tokens, counts, cache, head=False)
    newest = jnp.take_along_axis(x, (counts - 1).clip(0)[:, None, None], axis=1)[:, 0]
    return jnp.where(counts[:, None] > 0, newest, last), cache


_unembed = jax.jit(Decoder.unembed)
