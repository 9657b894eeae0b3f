"""Reading a prompt with a draft, before the loop."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from qwen3_jax import sharding
from qwen3_jax.backends import Backend, compiler
from qwen3_jax.cache import Cache
from qwen3_jax.generation.chunks import Progress, scan_chunks
from qwen3_jax.generation.speculation.draft import Draft, DraftCache, Span, Text, map_rows
from qwen3_jax.generation.speculation.draft_length import Acceptance
from qwen3_jax.generation.speculation.drafting import Drafting, extend
from qwen3_jax.generation.step import FOR_DRAFT, step_within_limit
from qwen3_jax.inputs import Ints, namespace
from qwen3_jax.model import Decoder


# Keeping the unused model makes the memory appear on its devices.
@jax.jit(static_argnums=(2, 3), keep_unused=True)
@sharding.on_mesh
def empty_draft_cache(model: Decoder, draft: Draft, batch: int, capacity: int) -> DraftCache:
    return draft.empty(batch, capacity)


def prefill_with_draft(
    model: Decoder, backend: Backend, draft: Draft, tokens: Ints, lengths: Ints, cache: Cache, progress: Progress | None
) -> tuple[Cache, DraftCache]:
    """Both read all but each row's last token, which is left to the loop."""

    def read(carry: tuple, chunks: list[Ints], counts: Ints) -> tuple[tuple, None]:
        *caches, done = carry
        caches = _prefill_chunk(model, backend, draft, *chunks, done, counts, *caches, token_count=chunks[0].size)
        return (*caches, done + counts), None

    first = cache, empty_draft_cache(model, draft, cache.batch, cache.capacity), np.zeros(cache.batch, np.int32)
    if tokens.shape[1] == 1:
        return first[:2]
    return scan_chunks(read, first, [tokens[:, :-1], tokens[:, 1:]], lengths - 1, progress=progress)[0][:2]


@compiler.jit(static_argnames="backend", donate_argnames=("cache", "draft_cache"))
@sharding.on_mesh
def _prefill_chunk(
    model: Decoder,
    backend: Backend,
    draft: Draft,
    tokens: Array,
    following: Array,
    firsts: Array,
    counts: Array,
    cache: Cache,
    draft_cache: DraftCache,
) -> tuple[Cache, DraftCache]:
    _, cache, recorded = step_within_limit(model, backend, tokens, counts, cache, head=False, layers=draft.layers)
    span = Span(jnp.concatenate([tokens[:, :1], following], axis=1), recorded.get(FOR_DRAFT), firsts, counts)
    return cache, extend(draft, model, backend, draft_cache, span)


def first_drafting(
    model: Decoder, draft: Draft, prompt: Text, draft_cache: DraftCache, capacity: int, n: int
) -> Drafting:
    """With `n` rows for each prompt."""
    tokens = prompt.tokens[:, :capacity] if draft.searches_text and prompt.tokens is not None else None
    if tokens is not None:
        tokens = namespace(tokens).pad(tokens, ((0, 0), (0, capacity - tokens.shape[1])))
    return _first_drafting(model, draft, prompt._replace(tokens=tokens), draft_cache, n)


@jax.jit(static_argnums=4, keep_unused=True)
@sharding.on_mesh
def _first_drafting(model: Decoder, draft: Draft, prompt: Text, draft_cache: DraftCache, n: int) -> Drafting:
    rows = prompt, Acceptance.first(len(prompt.lengths)), draft_cache
    repeated = map_rows(lambda axis, leaf: jnp.repeat(leaf, n, axis).copy(), rows)
    return Drafting.first(draft, model.config.hidden_size, *repeated)
