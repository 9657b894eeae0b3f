"""How a draft chooses its tokens: with the target's rules and the target's noise, so that the two agree most."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

from qwen3_jax.generation.next_token import adjusted, draw
from qwen3_jax.generation.sampling_params import SamplingBatch
from qwen3_jax.generation.state import State
from qwen3_jax.sampling.filters import MOST_RANKED_ROWS
from qwen3_jax.sampling.noise import gumbel, token_keys
from qwen3_jax.sampling.penalties import IN_OUTPUT
from qwen3_jax.sampling.top_k import argmax

Drafted = Int32[Array, "batch width"]
BlockLogits = Float32[Array, "batch width candidates"]


class Picker(NamedTuple):
    params: SamplingBatch
    state: State

    def next(self, logits: Float32[Array, "batch vocab"], drafted: Drafted, place: Array) -> Int32[Array, " batch"]:
        """The token after the first `place` of `drafted`. A guess need not be exact, so it takes no slow branch.

        With many rows it takes that all the same, as the filters would otherwise be left out.
        """
        places = jnp.broadcast_to(place, (len(logits), 1))
        return draw(*supposing(*self, drafted, places), logits, branch=len(logits) > MOST_RANKED_ROWS).token

    def adjusted(self, logits: BlockLogits) -> BlockLogits:
        """With each row's biases, and its penalties for the tokens before the block."""
        supposed = supposing(*self, None, _places(logits))
        return adjusted(logits.reshape(-1, logits.shape[2]), *supposed).reshape(logits.shape)

    def with_noise(self, logits: BlockLogits, ids: Array | None = None) -> BlockLogits:
        """The `best` of these is a draw at the row's temperature, also after more has been added to them.

        It leaves out top-k and top-p, which would take a dozen launches at each place. `ids` are the candidates'.
        """
        params, state = supposing(*self, None, _places(logits))
        if params.keys is None:
            return logits
        ids = jnp.arange(logits.shape[2])[None] if ids is None else ids.reshape(-1, ids.shape[2])
        noise = gumbel(token_keys(params.keys, state.generated), ids) * jnp.reshape(
            params.sampling.temperature, (-1, 1)
        )
        return logits + noise.reshape(logits.shape)

    def best(self, scores: Float32[Array, "*places candidates"]) -> Int32[Array, "*places"]:
        return argmax(scores.reshape(-1, scores.shape[-1]))[1].reshape(scores.shape[:-1])


def supposing(
    params: SamplingBatch, state: State, drafted: Drafted | None, places: Int32[Array, "batch places"]
) -> tuple[SamplingBatch, State]:
    """A row for each of `places`, as it would be if the drafted tokens before that place were right.

    Their output is empty, with room for one token.
    """
    (batch, count), vocab = places.shape, state.history.shape[1]

    def spread(leaf: Array) -> Array:
        return jnp.repeat(leaf, count, axis=0) if len(leaf) == batch else leaf

    one_token = jax.tree.map(lambda leaf: leaf if leaf.ndim == 1 else jnp.zeros_like(leaf[:, :1]), state.output)
    output = dataclasses.replace(one_token, lengths=jnp.zeros_like(state.output.lengths))
    params, state, drafted = jax.tree.map(spread, (params, dataclasses.replace(state, output=output), drafted))
    history = state.history
    if drafted is not None:
        history = noting(history, jnp.where(jnp.arange(drafted.shape[1]) < places.reshape(-1, 1), drafted, vocab))
    return params, dataclasses.replace(state, generated=state.generated + places.ravel(), history=history)


def noting(history: Array, tokens: Int32[Array, "batch count"]) -> Array:
    return history.at[jnp.arange(len(tokens))[:, None], tokens].add(IN_OUTPUT, mode="drop")


def _places(logits: BlockLogits) -> Int32[Array, "batch width"]:
    return jnp.broadcast_to(jnp.arange(logits.shape[1], dtype=jnp.int32), logits.shape[:2])
