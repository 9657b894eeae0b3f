"""From a step's logits to the loop's next state: each running row takes a token, and may end with it."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool

from qwen3_jax.generation.results import FinishReason
from qwen3_jax.generation.sampling_params import Biases, SamplingBatch
from qwen3_jax.generation.state import State, appended
from qwen3_jax.model.hooks import Activations, apply_to
from qwen3_jax.sampling import Logits, penalize, sample
from qwen3_jax.sampling.filters import Sample
from qwen3_jax.sampling.noise import token_keys
from qwen3_jax.sampling.penalties import IN_OUTPUT


def choose_token(
    params: SamplingBatch,
    state: State,
    logits: Logits,
    recorded: Activations,
    full: Bool[Array, " batch"],
    *,
    branch: bool,
    rows: ArrayLike = True,
) -> tuple[State, Bool[Array, " batch"]]:
    """Moves on those of `rows` that are running, and says which: none, if that needs a `branch` that it may not take.

    Each row counts its own tokens, so they need not keep in step.
    """
    wanted = state.running & rows
    token, sound, settled = draw(params, state, logits, branch=branch, rows=wanted)
    moved = wanted & settled

    endings = {
        FinishReason.NAN: ~sound,
        FinishReason.STOP: (token[:, None] == params.end_tokens).any(-1),
        FinishReason.LENGTH: state.generated + 1 >= params.max_new_tokens,
        FinishReason.CACHE_FULL: full,
    }
    reasons = state.output.finish_reasons
    for reason, applies in endings.items():
        reasons = jnp.where(moved & (reasons == FinishReason.RUNNING) & applies, np.int32(reason), reasons)

    output = appended(state.output, moved & sound, token, logits, recorded, params.logprobs)
    noted = jnp.where(moved, np.int32(IN_OUTPUT), np.int32(0))
    return State(
        generated=state.generated + moved,
        token=jnp.where(moved, token, state.token),
        history=state.history.at[jnp.arange(len(token)), token].add(noted, mode="drop", unique_indices=True),
        output=dataclasses.replace(output, finish_reasons=reasons),
    ), moved


def draw(params: SamplingBatch, state: State, logits: Logits, *, branch: bool, rows: ArrayLike = True) -> Sample:
    keys = None if params.keys is None else token_keys(params.keys, state.generated)
    return sample(adjusted(logits, params, state), params.sampling, keys, rows=rows, branch=branch)


def adjusted(logits: Logits, params: SamplingBatch, state: State) -> Logits:
    logits = _biased(logits, params.biases_before_penalties, state)
    logits = penalize(logits, params.sampling, state.history) if params.penalizes else logits
    logits = _biased(logits, params.biases, state)
    if params.logits_fn is not None:
        logits = apply_to(logits, "logits_fn", params.logits_fn, state.output.tokens, state.generated.max())
    if params.allowed is None:
        return logits
    bits = params.allowed[:, :, None] >> jnp.arange(32, dtype=jnp.uint32) & 1
    return jnp.where(bits.reshape(len(bits), -1)[:, : logits.shape[1]] == 1, logits, -jnp.inf)


def _biased(logits: Logits, biases: Biases | None, state: State) -> Logits:
    if biases is None:
        return logits
    values = jnp.where(state.generated[:, None] < biases.until, biases.values, 0)
    return logits.at[jnp.arange(len(logits))[:, None], biases.ids].add(values, mode="drop")
