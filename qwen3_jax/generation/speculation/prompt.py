"""What a draft starts from."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from qwen3_jax import sharding
from qwen3_jax.backends import Choice
from qwen3_jax.cache import Cache
from qwen3_jax.generation.chunks import Progress, read_in_chunks
from qwen3_jax.generation.prefill import no_residual, read_chunk
from qwen3_jax.generation.speculation.draft import Draft, Memory, Text, map_rows
from qwen3_jax.generation.speculation.pace import Pace
from qwen3_jax.generation.speculation.round import Drafting
from qwen3_jax.inputs import Ints, namespace
from qwen3_jax.model import Decoder


# Keeping the unused model makes the memory appear on its devices.
@jax.jit(static_argnums=(2, 3), keep_unused=True)
@sharding.on_mesh
def empty_memory(model: Decoder, draft: Draft, batch: int, capacity: int) -> Memory:
    return draft.empty(batch, capacity)


@jax.jit(donate_argnames="memory")
@sharding.on_mesh
def read_residuals(
    model: Decoder, draft: Draft, memory: Memory, residuals: Array, firsts: Array, counts: Array
) -> Memory:
    return draft.read(memory, residuals, firsts, counts)


def read_prompt_with(
    draft: Draft,
    memory: Memory,
    model: Decoder,
    choice: Choice,
    tokens: Ints,
    lengths: Ints,
    cache: Cache,
    progress: Progress | None,
) -> tuple[Array, Cache, Memory]:
    """`read_prompt`, in which the draft reads the target's residual streams of each chunk."""

    def read(carry: tuple, chunks: list[Ints], counts: Ints) -> tuple[tuple, None]:
        last, cache, memory, done = carry
        arguments = model, choice, chunks[0], counts, last, cache, draft.layers
        last, cache, residuals = read_chunk(*arguments, token_count=chunks[0].size)
        return (last, cache, read_residuals(model, draft, memory, residuals, done, counts), done + counts), None

    first = no_residual(model, cache), cache, memory, np.zeros(cache.batch, np.int32)
    return read_in_chunks(read, first, [tokens], lengths, progress=progress)[0][:3]


def first_drafting(model: Decoder, tokens: Ints, lengths: Ints, memory: Memory, capacity: int, n: int) -> Drafting:
    """With `n` rows for each prompt."""
    fitting = tokens[:, :capacity]
    padded = namespace(tokens).pad(fitting, ((0, 0), (0, capacity - fitting.shape[1])))
    prompt, pace = _repeated(model, (Text(padded, lengths), Pace.first(len(tokens))), n)
    return Drafting(prompt, pace, memory if n == 1 else _repeated(model, memory, n))


@jax.jit(static_argnums=2, keep_unused=True)
@sharding.on_mesh
def _repeated(model: Decoder, tree: Memory, n: int) -> Memory:
    return map_rows(lambda axis, leaf: jnp.repeat(leaf, n, axis).copy(), tree)
